"""What each address of the page shows. A view only reads."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice, pairwise
from typing import NamedTuple, TypeVar

from dict_machine.approvals import check_decidable, lasting_text
from dict_machine.commands.audit import DECISION_PHASES, SessionAudit, decided_seq
from dict_machine.commands.decide import TITLES, age_text, case_notes, span_text
from dict_machine.commands.launch import typed_command
from dict_machine.errors import Refusal
from dict_machine.machine import Machine
from dict_machine.pending import Item
from dict_machine.rules import open_actions
from dict_machine.serving.describe import Agent, declared
from dict_machine.session import Session, applied, session_of
from dict_machine.text import (
    call_text,
    inputs_as_sent,
    outcome_text,
    phase_text,
    request_notes,
    verdict,
)
from dict_machine.web.graph import Marks, graph_picture
from dict_machine.web.markup import Html, card, html_table, page_link, pill, tag, values_table
from dict_machine.web.reader import PageReader
from ledger import START, Entry, damaged, digest, fault_text, stamp, utc_now

Listed = TypeVar("Listed")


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
        beside = {"Previous page": page - 1, "Next page": page + 1 if len(shown) > size else 0}
        links = [page_link("", text, **self.query | {"page": n}) for text, n in beside.items() if n]
        return shown[:size], tag("p.bar", links)


def time_tag(time: str) -> Html:
    return tag("time.dim", time[:19].replace("T", " "))


def entry_cells(entry: Entry, call: Entry, outcome: str) -> list[object]:
    link = page_link("entry", call["seq"], seq=call["seq"])
    word = {"approval": "approved", "rejection": "rejected"}.get(entry["kind"], verdict(entry))
    mark = pill("damaged" if damaged(entry) or damaged(call) else word)
    outcome = fault_text(entry) if damaged(entry) else outcome
    return [link, time_tag(entry["ts"]), mark, tag("code", call_text(call, 200)), outcome]


def timeline_table(entries: Iterable[Entry]) -> Html:
    rows = [entry_cells(entry, entry, outcome_text(entry, 200)) for entry in entries]
    return html_table(["Seq", "Time (UTC)", "Result", "Call", "Outcome"], rows)


def empty_store_card(visit: Visit) -> Html:
    play = tag("code", typed_command(visit.agent, visit.ledger, "play"))
    advice = "Connect a client, or take a step yourself in another terminal:"
    where = f"The store is {visit.ledger.path}. If the server has another, give --home."
    return card("plain", "Nothing has happened yet", advice, play, tag("span.dim", where))


# ---- Deciding ------------------------------------------------------------------------------------


def item_version(item: Item) -> str:
    """A digest of an item as it was shown. A form whose digest is out of date decides nothing."""
    return digest([item.status, item.entry["hash"], item.answer and item.answer["hash"]])


def decision_forms(visit: Visit, item: Item) -> Iterator[Html]:
    def form(*controls: object) -> Html:
        fields = {"token": visit.token, "seq": item.entry["seq"], "shown": item_version(item)}
        hidden = [tag("input", type="hidden", name=name, value=fields[name]) for name in fields]
        return tag("form", hidden, controls, method="post", action="decide")

    def button(choice: str, text: str) -> Html:
        return tag("button", text, name="choice", value=choice)

    if visit.token is None:
        yield tag("p.dim", "This page only shows. To decide here, start it in a terminal.")
    elif item.status == "in_doubt":
        about = "What it set, as JSON (optional)"
        box = tag("textarea", name="changes", rows=1, placeholder=about, aria_label=about)
        yield form(button("happened", "Happened"), button("not_happened", "Did not happen"), box)
    elif item.status == "waiting":
        about = "Reason, which the agent is told"
        box = tag("input", name="reason", placeholder=about, aria_label=about)
        warning = tag("small.dim", lasting_text(item.entry))
        yield form(button("approve", "Approve"))
        yield form(button("reject", "Reject"), box)  # Enter in the box sends this form, no other.
        yield form(button("approve_for_an_hour", "Approve this tool for an hour"), warning)
    elif item.status != "running":
        yield form(button("reject", "Take the approval back"))


def call_details(visit: Visit, entry: Entry) -> Iterator[object]:
    """A call, whole, with the state that it met and what came before it."""
    session_id = entry["session"] or ""
    origin = [f"By {entry.get('by')}, at ", time_tag(entry["ts"]), " UTC, in session "]
    yield tag("h2", tag("code", entry["action"]))
    yield tag(
        "p", origin, page_link("session", session_id, id=session_id) if session_id else "none"
    )
    yield [tag("p", note) for note in request_notes(entry)]
    yield values_table("Inputs", inputs_as_sent(entry))
    history = visit.ledger.history(session_id)
    so_far = [e for e in history if e["seq"] <= entry["seq"]]
    yield values_table("State", applied(so_far, visit.agent.machine.initial if history else {}))
    if around := so_far[-4:-1] + history[len(so_far) :][:2]:
        yield tag("h3", "Just before and after it"), timeline_table(around)


def item_card(visit: Visit, item: Item) -> Html:
    seq, notes = item.entry["seq"], [*case_notes(visit.ledger, item), age_text(item)]
    if any(request["seq"] == seq for request, _ in item.session.approved):
        notes.append("Unless the server holds its call open, the agent must repeat that call.")
    title = tag("p", page_link("entry", TITLES[item.status][0].format(seq), seq=seq))
    parts = title, call_details(visit, item.entry), (tag("p", note) for note in notes)
    return tag(f"section.card.{item.status}", parts, decision_forms(visit, item))


def inbox_page(visit: Visit) -> Iterator[object]:
    others = [item for item in visit.items if item.status not in ("in_doubt", "waiting")]
    items, pager = visit.paged(visit.needs + others, 10)
    yield tag("h1", "Needs you")
    if not visit.ledger.newest():
        yield empty_store_card(visit)
    elif not visit.needs:
        advice = "A call that needs approval, or whose outcome is unknown, will appear here."
        yield card("done", "Nothing is waiting", advice)
    yield [item_card(visit, item) for item in items], pager


def entry_page(visit: Visit) -> Iterator[object]:
    seq, ledger = visit.number("seq"), visit.ledger
    if not (entry := ledger.entry(seq)):
        raise PageError(404, f"There is no entry {seq}.")
    history, session = ledger.read_session(entry["session"] or "")
    decisions = [later for later in history if decided_seq(later) == seq]
    yield tag("h1", f"{'Request' if entry['kind'] == 'request' else 'Entry'} {seq}")
    if damaged(entry) or session.damaged:
        yield card("damaged", "Damaged", "An entry of this session fails its check. See Verify.")
    elif decisions:
        row = SessionAudit(history, session).decision_row(decisions[-1])
        title = f"{row['decision'].capitalize()} by {row['decided_by']}"
        reason = row["reason"] and f"Reason: {row['reason']}"
        yield card(row["decision"], title, f"Outcome: {row['outcome']}.", reason)
    elif entry["kind"] == "request":
        try:
            check_decidable(session.machine, ledger, seq, approves=True)
        except Refusal as refused:
            yield card("plain", str(refused))
    elif outcome := outcome_text(entry, 2000):
        yield card(verdict(entry).lower(), verdict(entry).capitalize(), outcome)
    cards = [item_card(visit, item) for item in visit.items if item.entry["seq"] == seq]
    yield cards or tag("section.card", call_details(visit, entry))


def decisions_page(visit: Visit) -> Iterator[object]:
    found = visit.ledger.like(*(f'%phase":"{phase}"%' for phase in DECISION_PHASES))
    decisions, pager = visit.paged(filter(decided_seq, found))
    rows = []
    for decision in decisions:
        reason = decision["kind"] == "rejection" and decision["inputs"].get("reason")
        said = phase_text(decision) + (f": {reason}" if reason else "")
        call = visit.ledger.entry(decided_seq(decision)) or decision
        rows.append(entry_cells(decision, call, said))
    headings = ["Seq", "Decided (UTC)", "Result", "Call", "Decision"]
    yield tag("h1", "Decisions")
    yield html_table(headings, rows) if rows else card("plain", "Nothing has been decided"), pager


# ---- The live view -------------------------------------------------------------------------------


def has_order(machine: Machine) -> bool:
    """Whether any action limits what may follow it. A wrapped server has no such order to draw."""
    followers = [targets.keys() for action, targets in machine.edges.items() if action != START]
    return any(followers) and any(targets != machine.edges[START].keys() for targets in followers)


def tool_rules(machine: Machine, tool: str) -> str:
    look = getattr(machine, "look_first", {}).get(tool)  # Only a Wrapper has this rule.
    return declared(machine, tool) + (f", only after {look[0]}" if look else "")


def graph_marks(history: Sequence[Entry], session: Session, items: Iterable[Item]) -> Marks:
    steps = (session.machine.name_now(e["action"]) for e in history if e["kind"] == "step")
    path, here = [START, *steps], session.position
    marks: Marks = dict.fromkeys([*path, *pairwise(path)], "done")
    for action in open_actions(session):
        marks |= {action: "next", (here, action): "next"}
    if history and history[-1]["kind"] == "refusal":
        marks[history[-1]["action"]] = "refused"
    return marks | {here: "now"} | {item.entry["action"]: item.status for item in items}


def allowed_text(label: str, session: Session) -> list[object]:
    return [label, tag("b", ", ".join(open_actions(session)) or "nothing")]


def refusal_card(visit: Visit, recent: list[Entry]) -> Iterator[Html]:
    """The latest refusal. It stays a few steps, as a model often retries before a reload."""
    refusals = [e for e in recent if e["kind"] == "refusal"]  # Not a doubt, which may have acted.
    refusals = [e for e in refusals if e.get("refusal_reason") != "awaiting_approval"]
    for refused in refusals[-1:]:
        machine, history = visit.agent.machine, visit.ledger.history(refused["session"] or "")
        lines = [tag("code", call_text(refused)), refused.get("message")]
        if history and has_order(machine):
            then = session_of(machine, [e for e in history if e["seq"] <= refused["seq"]])
            lines.append(allowed_text("What was allowed: ", then))
        has_run = refused.get("refusal_reason") in ("service_error", "action_error")
        title = "✕ Failed" if has_run else "✕ Refused"
        yield card("refused", title if refused is recent[-1] else f"{title} earlier", *lines)


def live_page(visit: Visit) -> Iterator[object]:
    machine, ledger, items = visit.agent.machine, visit.ledger, visit.needs[:3]
    session_id, recent = next(ledger.sessions(), ""), ledger.newest(5)
    history, session = ledger.read_session(session_id)
    name = page_link("session", f"Session {session.topic or session_id}", id=session_id)
    pause = (
        page_link("live", "Resume") if "paused" in visit.query else page_link("", "Pause", paused=1)
    )
    side: list[object] = [tag("p.bar", [name, pill(session.status)] if history else "", pause)]
    if has_order(machine):
        strays = [entry for entry in recent[-1:] if entry["refused"] and not entry["session"]]
        recent = history[-5:] + strays
        items = [item for item in visit.needs if item.entry["session"] == session_id]
        legend = tag("p.legend", "✓ taken   ● now   → may follow   ✕ refused   … waits")
        picture = [graph_picture(machine, graph_marks(history, session, items)), legend]
    else:
        tools = [[tag("code", tool), tool_rules(machine, tool)] for tool in machine.actions]
        picture = [html_table(["Tool", "Rules"], tools)]
    for item in items:
        title = TITLES[item.status][0].format(item.entry["seq"])
        side.append(card(item.status, title, tag("code", call_text(item.entry))))
    side += refusal_card(visit, recent) if ledger.newest() else [empty_store_card(visit)]
    if has_order(machine) and not (recent and recent[-1]["refused"]):
        side.append(tag("p", allowed_text("What may follow: ", session)))
    rows = [[pill(verdict(entry)), tag("code", call_text(entry, 30))] for entry in recent]
    yield tag("div.live", tag("div", picture), tag("aside", side, html_table([], rows)))


# ---- Browsing ------------------------------------------------------------------------------------


def search_entries(ledger: PageReader, words: str) -> Iterator[Entry]:
    """LIKE has a wildcard for each character that JSON escapes, so each hit is checked again."""
    fields = "session", "topic", "by", "action", "inputs", "initial", "changed", "appended"
    for entry in ledger.like(re.sub(r'[^ -~]|["\\]', "%", f"%{words}%")):
        if words.casefold() in str([entry[name] for name in fields if name in entry]).casefold():
            is_a_record = entry.get("topic") and not entry["session"]  # Such as a ticket's import.
            yield from ledger.matching("topic", entry["topic"]) if is_a_record else [entry]


def found_sessions(visit: Visit, status: str, words: str) -> Iterator[str]:
    """The newest first. Each filter starts from the few entries that can lead to such a session."""
    ledger, seen = visit.ledger, {None}
    entries: Iterable[Entry] = [item.entry for item in reversed(visit.items)]
    if words:
        entries = search_entries(ledger, words)
    elif status == "open":
        entries = ledger.unfinished(newest=True)
    elif status == "finished":
        entries = ledger.like('%finished":true%')
    for session_id in (entry["session"] for entry in entries):
        if session_id not in seen and status in ("", ledger.read_session(session_id)[1].status):
            yield session_id
        seen.add(session_id)


def session_cells(history: Sequence[Entry], session: Session) -> list[object]:
    first = next((e for e in history if e["inputs"] and not e["refused"]), history[0])
    return [
        page_link("session", session.topic or session.session_id, id=session.session_id),
        pill(session.status),
        tag("code", call_text(first, 40)),
        str(session.recorded.get("stage", session.position)),
        tag("span.dim", history[0].get("by", "")),
        "" if session.damaged else tag("time.dim", span_text(history[-1]["ts"]), " ago"),
        tag("span.pill.rejected", session.refusals, " refused") if session.refusals else "",
    ]


def sessions_page(visit: Visit) -> Iterator[object]:
    status, words = visit.query.get("status", ""), visit.query.get("q", "").strip()
    about = "An order number, a name or any other text"
    box = tag("input", type="search", name="q", value=words, placeholder=about, aria_label=about)
    filters = [
        page_link("", name.replace("_", " ") or "all", name == status, status=name, q=words)
        for name in ("", "waiting", "in_doubt", "running", "open", "finished")
    ]
    yield tag("h1", "Sessions"), tag("form", box, tag("button", "Search")), tag("nav", filters)
    found = found_sessions(visit, status, words) if status or words else visit.ledger.sessions()
    session_ids, pager = visit.paged(found)
    rows = [session_cells(*visit.ledger.read_session(session_id)) for session_id in session_ids]
    headings = ["Session", "Status", "First inputs", "Stage", "Caller", "Last used", "Refusals"]
    none = card("plain", "No session matches") if visit.ledger.newest() else empty_store_card(visit)
    yield html_table(headings, rows) if rows else none, pager


def session_page(visit: Visit) -> Iterator[object]:
    history, session = visit.ledger.read_session(visit.query.get("id", ""))
    if not history:
        raise PageError(404, "There is no such session.")
    entries, pager = visit.paged(reversed(history), 100)  # The first page has the newest.
    yield tag("h1", f"Session {session.topic or session.session_id} ", pill(session.status))
    yield timeline_table(reversed(entries)), pager, values_table("State now", session.state)


def verify_page(visit: Visit) -> Iterator[object]:
    result = visit.ledger.verify()
    when = ["The whole ledger was checked at ", time_tag(stamp(utc_now())), " UTC."]
    head = ["The newest hash is ", tag("code", result["head_hash"])]
    limit = "This cannot see a cut tail or a rewritten chain. The command verify --anchor can."
    yield tag("h1", "Verify")
    if result["ok"]:
        yield card("done", f"✓ Intact: {result['entries']:,} entries", when, head, limit)
    else:
        yield card("damaged", "✕ Failed", when, *(found["message"] for found in result["problems"]))


PAGE_VIEWS: dict[str, Callable[[Visit], Iterator[object]]] = {
    "": inbox_page,
    "live": live_page,
    "sessions": sessions_page,
    "decisions": decisions_page,
    "verify": verify_page,
    "session": session_page,
    "entry": entry_page,
}
