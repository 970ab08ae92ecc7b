"""What each address of the page shows. A view only reads."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import Any, NamedTuple, TypeVar

from dict_machine.commands.audit import SessionAudit
from dict_machine.commands.decide import TITLES, age_text, span_text
from dict_machine.commands.launch import typed_command
from dict_machine.machine import Machine
from dict_machine.pending import Item
from dict_machine.rules import open_actions
from dict_machine.serving.describe import Agent, declared
from dict_machine.session import Session, session_of
from dict_machine.text import call_text, outcome_text, phase_text, verdict
from dict_machine.web.graph import BADGES, Edge, graph_picture
from dict_machine.web.markup import Html, html_row, html_table, tag, values_table
from dict_machine.web.reader import PageReader
from ledger import START, Entry, damaged, digest, fault_text, stamp, utc_now

Listed = TypeVar("Listed")
DECISION_PHASES = ("approval", "rejection", "settlement")


class PageError(Exception):
    """An HTTP status, and a sentence for the person."""


class Visit(NamedTuple):
    agent: Agent
    ledger: PageReader
    query: dict[str, str]
    items: list[Item]  # All that is open in the store.
    token: str | None  # For the forms. It is None if the page only shows.

    @property
    def needs(self) -> list[Item]:
        """What needs a person: the doubts, and then the oldest request."""
        items = [item for item in self.items if item.status in ("in_doubt", "waiting")]
        return sorted(items, key=lambda item: (item.status != "in_doubt", item.entry["seq"]))

    def number(self, name: str, default: str = "") -> int:
        if not re.fullmatch("[1-9][0-9]{0,14}", text := self.query.get(name, default)):
            raise PageError(400, f"The {name} must be a whole number, from 1.")
        return int(text)

    def paged(self, things: Iterable[Listed], size: int = 50) -> tuple[list[Listed], Html]:
        """One page of a list, and the links to the pages beside it."""
        page = self.number("page", "1")
        shown = list(islice(things, (page - 1) * size, page * size + 1))
        beside = {"Previous page": page - 1, "Next page": (page + 1) * (len(shown) > size)}
        links = [link_to("", text, **self.query | {"page": n}) for text, n in beside.items() if n]
        return shown[:size], tag("p.bar", links)


def link_to(view: str, text: object, /, **query: object) -> Html:
    from urllib.parse import urlencode

    return tag("a", text, href=f"{view}?{urlencode(query)}")


def status_pill(status: str) -> Html:
    return tag(f"span.pill.{status.lower()}", status.lower().replace("_", " "))


def time_tag(time: str) -> Html:
    return tag("time.dim", time[:19].replace("T", " "))


def timeline_table(entries: Iterable[Entry]) -> Html:
    rows = [
        html_row(
            verdict(entry).lower(),
            link_to("entry", entry["seq"], seq=entry["seq"]),
            time_tag(entry["ts"]),
            status_pill(verdict(entry)),
            tag("code", call_text(entry, 300)),
            fault_text(entry) if damaged(entry) else outcome_text(entry, 300),
        )
        for entry in entries
    ]
    return html_table(["Seq", "Time (UTC)", "Result", "Call", "Outcome"], rows)


def nothing_yet(visit: Visit) -> Html:
    play = tag("code", typed_command(visit.agent, visit.ledger, "play"))
    where = (
        f"There are no entries in {visit.ledger.path}. If the server's are elsewhere, give --home."
    )
    advice = tag("p", "Connect a client, or take a step yourself in another terminal: ", play)
    return tag("section.card", tag("h2", "Nothing has happened yet"), advice, tag("p.dim", where))


# ---- Deciding ------------------------------------------------------------------------------------


def item_version(item: Item) -> str:
    """A form carries this, and decides nothing once it has changed."""
    return digest([item.status, item.entry["hash"], item.answer and item.answer["hash"]])


def decision_forms(visit: Visit, item: Item) -> Iterator[Html]:
    def form(*controls: object) -> Html:
        fields = {"token": visit.token, "seq": item.entry["seq"], "shown": item_version(item)}
        hidden = [tag("input", type="hidden", name=name, value=fields[name]) for name in fields]
        return tag("form", hidden, controls, method="post", action="decide")

    def button(choice: str, text: str, style: str = "plain") -> Html:
        return tag(f"button.{style}", text, name="choice", value=choice)

    if visit.token is None:
        yield tag("p.dim", "This page only shows. To decide here, start `web` in a terminal.")
    elif item.status == "in_doubt":
        about = "If it happened: what it set in the state, as JSON (optional)"
        changes = tag("textarea", name="changes", rows=1, placeholder=about, aria_label=about)
        yield form(
            button("happened", "Happened"), button("not_happened", "Did not happen"), changes
        )
    elif (
        item.status == "waiting"
    ):  # Enter sends the form that holds the text box, so it has its own.
        about = "Reason, which the agent is told"
        reason = tag("input", name="reason", placeholder=about, aria_label=about)
        yield form(button("approve", "Approve", "done"))
        yield form(reason, button("reject", "Reject", "refused"))
    elif item.status != "running":
        yield form(button("reject", "Take the approval back", "refused"))


def call_details(visit: Visit, entry: Entry) -> Iterator[object]:
    """A call, whole, with the state that it met and what came before it."""
    yield tag("h2", tag("code", entry["action"]))
    handle = entry["session"]
    session = link_to("session", handle, id=handle) if handle else "none"
    yield tag("p", f"By {entry.get('by')}, at ", time_tag(entry["ts"]), " UTC. Session: ", session)
    yield values_table("Inputs", entry["inputs"])
    before = [e for e in visit.ledger.history(handle or "") if e["seq"] < entry["seq"]]
    if before:
        yield values_table("State", session_of(visit.agent.machine, before).state)
        yield tag("h3", "Just before it"), timeline_table(before[-5:])


def item_card(visit: Visit, item: Item) -> Html:
    seq = item.entry["seq"]
    title = link_to("entry", TITLES[item.status][0].format(seq), seq=seq)
    parts = [tag("p", status_pill(item.status), " ", title), *call_details(visit, item.entry)]
    parts.append(tag("p.dim", age_text(item)))
    return tag(f"section.card.{item.status}", parts, decision_forms(visit, item))


def inbox_page(visit: Visit) -> Iterator[object]:
    yield tag("h1", "Needs you")
    others = [item for item in visit.items if item.status not in ("in_doubt", "waiting")]
    items, pager = visit.paged(visit.needs + others, 10)
    if not visit.ledger.newest():
        yield nothing_yet(visit)
    elif not visit.needs:
        advice = "A call that needs approval, or whose outcome is unknown, will appear here."
        yield tag("section.card.done", tag("h2", "Nothing is waiting"), tag("p", advice))
    yield [item_card(visit, item) for item in items], pager


def entry_page(visit: Visit) -> Iterator[object]:
    seq = visit.number("seq")
    if not (entry := visit.ledger.entry(seq)):
        raise PageError(404, f"There is no entry {seq}.")
    yield tag("h1", f"{'Request' if entry['kind'] == 'request' else 'Entry'} {seq}")
    history = visit.ledger.history(entry["session"] or "")
    for later in history:
        if later.get("phase") in DECISION_PHASES and seq == decided_seq(later):
            row = SessionAudit(history, visit.ledger.session(entry["session"])).decision_row(later)
            said = f"{row['decision'].capitalize()} by {row['decided_by']}"
            reason = tag("p", f"Reason: {row['reason']}") if row["reason"] else ""
            outcome = tag("p", f"Outcome: {row['outcome']}.")
            yield tag(f"section.card.{row['decision']}", tag("h2", said), outcome, reason)
    cards = [item_card(visit, item) for item in visit.items if item.entry["seq"] == seq]
    yield cards or tag("section.card", call_details(visit, entry))


def decided_seq(decision: Entry) -> Any:
    return decision.get("intent" if decision["phase"] == "settlement" else "approval")


def decisions_page(visit: Visit) -> Iterator[object]:
    yield tag("h1", "Decisions")
    found = visit.ledger.like(*(f'%"phase":"{phase}"%' for phase in DECISION_PHASES))
    decisions, pager = visit.paged(e for e in found if e.get("phase") in DECISION_PHASES)
    rows = []
    for decision in decisions:
        asked = visit.ledger.entry(decided_seq(decision) or 0) or decision
        link = link_to("entry", asked["seq"], seq=asked["seq"])
        reason = decision["inputs"].get("reason") if decision["kind"] == "rejection" else None
        said = phase_text(decision) + (f": {reason}" if reason else "")
        pill = status_pill("damaged" if damaged(decision) or damaged(asked) else decision["phase"])
        call = tag("code", call_text(asked))
        rows.append(html_row("plain", link, time_tag(decision["ts"]), pill, call, said))
    headings = ["Seq", "Decided (UTC)", "Decision", "Call", "Who"]
    yield html_table(headings, rows) if rows else tag("p", "Nothing has been decided."), pager


# ---- The live view -------------------------------------------------------------------------------


def has_no_order(machine: Machine) -> bool:
    """As in a wrapped server: any action may come first, and none limits what follows it."""
    first = machine.edges[START].keys()
    followers = [targets.keys() for action, targets in machine.edges.items() if action != START]
    return not any(followers) or all(targets == first for targets in followers)


def graph_marks(
    session: Session, history: Sequence[Entry], items: list[Item]
) -> dict[str | Edge, str]:
    steps = (session.machine.name_now(e["action"]) for e in history if e["kind"] == "step")
    path, here = [START, *steps], session.position
    marks: dict[str | Edge, str] = dict.fromkeys([*path, *pairwise(path)], "done")
    for action in open_actions(session):
        marks |= {action: "next", (here, action): "next"}
    marks[here] = "now"
    if history and history[-1]["refused"] and history[-1]["action"] != here:
        marks[history[-1]["action"]] = "refused"
    return marks | {item.entry["action"]: item.status for item in items if item.status in BADGES}


def allowed_line(label: str, session: Session) -> Html:
    return tag("p", label, tag("b", ", ".join(open_actions(session)) or "nothing"))


def live_page(visit: Visit) -> Iterator[object]:
    machine, ledger = visit.agent.machine, visit.ledger
    handle = next(ledger.sessions(), "")
    history, session, unordered = (
        ledger.history(handle),
        ledger.session(handle),
        has_no_order(machine),
    )
    recent = [e for e in ledger.newest(5) if unordered or e["session"] in (handle, None)]
    items = [item for item in visit.needs if unordered or item.session.session_id == handle][:3]
    pause = (
        link_to("live", "Resume") if "paused" in visit.query else link_to("live", "Pause", paused=1)
    )
    side = [
        tag(
            "p.bar",
            tag("span", link_to("session", handle, id=handle), " ", status_pill(session.status)),
            pause,
        )
    ]
    for item in items:
        title = tag("h2", TITLES[item.status][0].format(item.entry["seq"]))
        side.append(
            tag(f"section.card.{item.status}", title, tag("p", tag("code", call_text(item.entry))))
        )
    refusals = [e for e in recent if e["refused"] and e["refusal_reason"] != "awaiting_approval"]
    for refused in refusals[-1:]:
        title = tag("h2", "✕ Refused" if refused is recent[-1] else "✕ Refused earlier")
        parts = [
            title,
            tag("p", tag("code", call_text(refused))),
            tag("p", refused.get("message", "")),
        ]
        if not unordered and refused["session"]:
            then = session_of(machine, [e for e in history if e["seq"] <= refused["seq"]])
            parts.append(allowed_line("Allowed then: ", then))
        side.append(tag("section.card.refused", parts))
    if unordered:
        rows = [html_row("plain", tag("code", a), declared(machine, a)) for a in machine.actions]
        picture = html_table(["Tool", "Rules"], rows)
    else:
        picture = graph_picture(machine, graph_marks(session, history, items))
        side.append(allowed_line("May follow now: ", session))
    rows = [
        html_row("plain", status_pill(verdict(e)), tag("code", call_text(e, 30))) for e in recent
    ]
    side.append(tag("table", rows) if ledger.newest() else nothing_yet(visit))
    legend = "✓ taken   ● now   → may follow   ✕ refused"
    yield tag("div.live", tag("div", picture, tag("p.dim", legend)), tag("aside", side))


# ---- Browsing ------------------------------------------------------------------------------------


def mentions(entry: Entry, words: str) -> bool:
    fields = "session", "topic", "by", "action", "inputs", "initial", "changed", "appended"
    return words.casefold() in str([entry[name] for name in fields if name in entry]).casefold()


def found_sessions(visit: Visit, status: str, words: str) -> Iterator[str]:
    """The newest first. Each filter starts from the few entries that can lead to such a session."""
    ledger, seen = visit.ledger, {None}
    if not (status or words):
        yield from ledger.sessions()
        return
    entries: Iterable[Entry] = [item.entry for item in reversed(visit.items)]
    if words:  # The stored JSON escapes much else, so SQLite looks only for letters and digits.
        pattern = re.sub("[^A-Za-z0-9]+", "%", f" {words} ")
        entries = (entry for entry in ledger.like(pattern) if mentions(entry, words))
    elif status == "open":
        entries = ledger.unfinished(newest=True)
    elif status == "finished":
        entries = ledger.like('%"finished":true%')
    for entry in entries:
        if (handle := entry["session"]) not in seen:
            seen.add(handle)
            if not status or ledger.session(handle).status == status:
                yield handle


def session_row(ledger: PageReader, handle: str) -> Html:
    session, history = ledger.session(handle), ledger.history(handle)
    first = next((e for e in history if e["inputs"] and not e["refused"]), history[0])
    return html_row(
        "plain",
        link_to("session", session.topic or handle, id=handle),
        status_pill(session.status),
        tag("code", call_text(first, 40)),
        str(session.recorded.get("stage", session.position)),
        tag("span.dim", history[0].get("by", "")),
        "" if session.damaged else tag("time.dim", span_text(history[-1]["ts"]), " ago"),
        tag("span.pill.refused", session.refusals, " refused") if session.refusals else "",
    )


def sessions_page(visit: Visit) -> Iterator[object]:
    status, words = visit.query.get("status", ""), visit.query.get("q", "").strip()
    yield tag("h1", "Sessions")
    about = "An order number, a name or any other text"
    box = tag("input", type="search", name="q", value=words, placeholder=about, aria_label=about)
    yield tag(
        "form",
        box,
        tag("input", type="hidden", name="status", value=status),
        tag("button", "Search"),
    )
    filters = ["", "waiting", "in_doubt", "running", "open", "finished"]
    yield tag(
        "nav",
        (link_to("sessions", f.replace("_", " ") or "all", status=f, q=words) for f in filters),
    )
    handles, pager = visit.paged(found_sessions(visit, status, words))
    rows = [session_row(visit.ledger, handle) for handle in handles]
    headings = ["Session", "Status", "First inputs", "Stage", "Caller", "Last used", "Refusals"]
    if rows:
        yield html_table(headings, rows), pager
    else:
        yield tag("p", "No session matches.") if visit.ledger.newest() else nothing_yet(visit)


def session_page(visit: Visit) -> Iterator[object]:
    handle = visit.query.get("id", "")
    if not (history := visit.ledger.history(handle)):
        raise PageError(404, "There is no such session.")
    session = visit.ledger.session(handle)
    yield tag("h1", f"Session {session.topic or handle} ", status_pill(session.status))
    entries, pager = visit.paged(reversed(history), 100)
    yield timeline_table(reversed(entries)), pager
    yield values_table("State now", session.state)


def verify_page(visit: Visit) -> Iterator[object]:
    result = visit.ledger.verify()
    yield tag("h1", "Verify")
    yield tag("p", "The whole ledger was checked at ", time_tag(stamp(utc_now())), " UTC.")
    if not result["ok"]:
        problems = tag("ul", (tag("li", found["message"]) for found in result["problems"]))
        yield tag("section.card.damaged", tag("h2", "✕ It does not verify"), problems)
        return
    head = tag("p", "The newest hash is ", tag("code", result["head_hash"]))
    limit = "This cannot see a cut tail or a rewritten chain. `verify --anchor RECEIPT` can."
    title = tag("h2", f"✓ Intact: {result['entries']:,} entries")
    yield tag("section.card.done", title, head, tag("p.dim", limit))


PAGE_VIEWS: dict[str, Callable[[Visit], Iterator[object]]] = {
    "": inbox_page,
    "live": live_page,
    "sessions": sessions_page,
    "decisions": decisions_page,
    "verify": verify_page,
    "session": session_page,
    "entry": entry_page,
}
