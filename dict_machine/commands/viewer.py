"""The commands that only look: at the graph, at a store, or at an export."""

import os
import sys
from collections import Counter, deque
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import wraps
from itertools import chain, islice, zip_longest
from pathlib import Path
from time import sleep

from dict_machine.commands.options import (
    BARE_FILE_OPTION,
    FILE_OPTION,
    JSON_OPTION,
    SESSION_OPTION,
    Command,
    Family,
    Option,
    flag,
    one_of,
    option,
    whole_number,
)
from dict_machine.exported import ExportedLedger
from dict_machine.machine import Machine
from dict_machine.pending import Item, items_in, pending_items
from dict_machine.rules import why_stranded
from dict_machine.serving.describe import Agent, graph_dot, graph_mermaid, graph_text
from dict_machine.session import replay, session_of
from dict_machine.text import (
    brief,
    call_text,
    markdown_text,
    mermaid_text,
    outcome_text,
    say_log_line,
    say_table,
    say_timeline,
    session_name,
    verdict,
)
from ledger import (
    PENDING_KINDS,
    RED,
    YELLOW,
    Entry,
    Ledger,
    LedgerError,
    Options,
    add_verify_options,
    canonical,
    create_private,
    damaged,
    fault_text,
    file_links,
    looks_like_a_store,
    receipt_of,
    say,
    say_json,
    verify_command,
    warn,
    with_progress,
)

VIEWER_COMMANDS = Family()


@VIEWER_COMMANDS.add(
    "render",
    one_of(flag("--mermaid", "in Mermaid"), flag("--dot", "for Graphviz"), flag("--svg", "as SVG")),
)
def render_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """Draw the graph."""
    from dict_machine.web.graph import graph_svg

    draw = graph_mermaid if options.mermaid else graph_dot if options.dot else graph_text
    print((graph_svg if options.svg else draw)(agent.machine))


def limit_option(default: int | None) -> Option:
    about = f"how many of the newest (default: {default or 'all'})"
    return option("-n", "--limit", type=whole_number, default=default, help=about)


def reads_exports(view: Command) -> Command:
    """Let a command read a file in place of the store: named by --file, or instead of an ID."""

    @wraps(view)
    def view_store_or_file(agent: Agent, ledger: Ledger, options: Options) -> None:
        name = options.session or ""
        if name != "last" and os.path.isfile(name) and not ledger.find("topic", name):
            options.file, options.session = Path(name), None
        if options.file is None:
            view(agent, ledger, options)
            return
        kind = Ledger if looks_like_a_store(options.file) else ExportedLedger
        with closing(kind(options.file, ledger.key)) as file:
            for found in file.verify()["problems"][:1]:
                warn(f"{options.file} does not verify: {found['message']}.")
            view(agent, file, options)

    return view_store_or_file


def chosen_history(ledger: Ledger, options: Options) -> list[Entry]:
    return ledger.history(ledger.resolve(options.session or "last"))


def missing_text(count: int) -> str:
    entries = "1 entry is" if count == 1 else f"{count:,} entries are"
    return f"DAMAGED: {entries} missing from the ledger, from any session. Run verify."


def say_pending(item: Item) -> None:
    session_id, seq, call = item.session.session_id, item.entry["seq"], call_text(item.entry)
    if item.status == "in_doubt":
        what = f"seq {seq}, {call}, has no known outcome"
        say(f"IN DOUBT in session {session_id}: {what}. See `settle {session_id}`.", RED)
    elif item.status == "waiting":
        say(f"WAITING for approval in session {session_id}: {call}. See `approve {seq}`.", YELLOW)


@VIEWER_COMMANDS.add(
    "sessions ls",
    JSON_OPTION,
    FILE_OPTION,
    BARE_FILE_OPTION,
    limit_option(50),
    option("--all", dest="limit", action="store_const", const=None, help="no limit"),
)
@reads_exports
def sessions_ls_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """List the sessions, the most recently used first."""
    if options.session:
        raise LedgerError(f"There is no file '{options.session}'.")
    session_ids = ledger.sessions()
    histories = map(ledger.history, islice(session_ids, options.limit))
    shown = [session_of(agent.machine, history).summary() for history in histories]
    more = next(session_ids, None)
    if options.json:
        say_json(shown)
    elif shown:
        names = ["session", "status", "last_action", "steps", "refusals", "updated", "topic"]
        names = [name for name in names if any(row[name] is not None for row in shown)]
        rows = [["-" if row[name] is None else row[name] for name in names] for row in shown]
        say_table([names, *rows])
    elif not more:
        say(f"There are no sessions yet in {ledger.path}.")
    if more:
        warn(f"These are the newest {options.limit}. Add --all to list every session.")


@VIEWER_COMMANDS.add("sessions show", SESSION_OPTION, JSON_OPTION, FILE_OPTION)
@reads_exports
def sessions_show_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """Show every attempt in a session, and what it changed."""
    history = chosen_history(ledger, options)
    session = session_of(agent.machine, history)
    summary, missing, remark = session.summary(), ledger.count_missing(), None
    if summary["status"] == "open" and not options.file:  # A file may be another agent's.
        remark = why_stranded(agent.machine, session.position)
    if options.json:
        entries = [entry | {"error": entry.get("refusal_reason")} for entry in history]
        say_json(summary | {"remark": remark, "missing_entries": missing, "entries": entries})
        return
    say_timeline(summary, history)
    if remark:
        say(remark, RED)
    if session.doubt:
        say_pending(Item("in_doubt", session, session.doubt))
    if session.waiting:
        say_pending(Item("waiting", session, session.waiting))
    if missing:
        say(missing_text(missing), RED)


@VIEWER_COMMANDS.add(
    "sessions diff", option("a", metavar="A"), option("b", metavar="B"), JSON_OPTION
)
def sessions_diff_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """Compare the paths and the states of two sessions."""
    histories = [ledger.history(ledger.resolve(name)) for name in (options.a, options.b)]
    session_ids = [history[-1]["session"] for history in histories]
    for entry in filter(damaged, chain(*histories)):
        warn(fault_text(entry))
    paths = [[call_text(e) for e in history if e["kind"] == "step"] for history in histories]
    a, b = map(replay, histories)
    differing = {
        name: [a.get(name), b.get(name)]
        for name in a | b
        if name not in a or name not in b or canonical(a[name]) != canonical(b[name])
    }
    if options.json:
        say_json({"sessions": session_ids, "paths": paths, "state": differing})
        return
    steps = [[f"step {n}", *pair] for n, pair in enumerate(zip_longest(*paths, fillvalue="-"), 1)]
    values = [[name, *map(brief, pair)] for name, pair in differing.items()]
    say_table([["", *session_ids], *steps, *values])
    if not differing:
        say("Their states are the same.")


def newly_pending(machine: Machine, ledger: Ledger, begun: set[str]) -> Iterator[Item]:
    """What now needs a person in these sessions. One that runs stays: it may die with no entry."""
    for session_id in sorted(begun):
        history = ledger.history(session_id)
        session = session_of(machine, history) if history else None
        if not (session and session.running):
            begun.remove(session_id)
        if session:
            yield from items_in(ledger, session)


WATCH_OPTIONS = SESSION_OPTION, flag("--once", "do not wait for new entries"), limit_option(20)


@VIEWER_COMMANDS.add("watch", *WATCH_OPTIONS)
@VIEWER_COMMANDS.add("sessions tail", *WATCH_OPTIONS)
def watch_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """Show the newest entries, then each new one as it is written."""
    only = options.session and ledger.resolve(options.session)
    newest = ledger.newest(max(options.limit, 1))
    if not newest:
        warn(f"There are no entries yet in {ledger.path}.")
    last = newest[-1]["seq"] if newest else 0
    earlier = [entry for entry in ledger.history(only) if entry["seq"] <= last] if only else newest
    for entry in deque(earlier, options.limit):
        say_log_line(entry)
    begun = set()
    for item in pending_items(agent.machine, ledger):
        if only in (None, item.session.session_id):
            say_pending(item)
            if item.status == "running":
                begun.add(item.session.session_id)
    while not options.once:
        sys.stdout.flush()
        sleep(0.2)
        try:
            for entry in list(islice(ledger.entries(after=last), 10_000)):
                last = entry["seq"]
                if only in (None, entry["session"]):
                    say_log_line(entry)
                    if entry["kind"] in PENDING_KINDS and entry["session"]:
                        begun.add(entry["session"])
            for item in newly_pending(agent.machine, ledger, begun):
                say_pending(item)
        except LedgerError as error:  # The store may only be busy, as in a long import.
            warn(str(error))
            sleep(2)


@VIEWER_COMMANDS.add(
    "logs", SESSION_OPTION, flag("--refusals", "only the refusals"), FILE_OPTION, limit_option(None)
)
@reads_exports
def logs_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """Print one line for each entry."""
    entries = chosen_history(ledger, options) if options.session else ledger.entries()
    shown = (entry for entry in entries if entry["refused"] or not options.refusals)
    for entry in shown if options.limit is None else deque(shown, options.limit):
        say_log_line(entry)


@VIEWER_COMMANDS.add("status", JSON_OPTION)
def status_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """Print totals, what needs a person, and the commonest refusals."""
    totals = dict.fromkeys(["entries", "sessions", "finished", "steps", "refusals", "damaged"], 0)
    finished: set[str] = set()
    refusals: Counter[tuple[str, str]] = Counter()
    for entry in with_progress(ledger.entries(), "reading entry"):
        totals["entries"] += 1
        totals["sessions"] += entry["session"] is not None and "follows" not in entry
        if entry.get("finished"):
            finished.add(entry["session"])
        if entry["kind"] == "close":  # Its work is counted where it went on.
            finished.discard(entry["session"])
        totals["damaged"] += damaged(entry)
        totals["steps"] += entry["kind"] == "step"
        if entry["refused"]:
            totals["refusals"] += 1
            refusals[entry["action"], entry.get("refusal_reason") or "?"] += 1
    statuses = Counter(item.status for item in pending_items(agent.machine, ledger))
    totals |= {"finished": len(finished), "missing": ledger.count_missing()}
    totals |= {status: statuses[status] for status in ("running", "waiting", "in_doubt")}
    commonest = [
        {"count": count, "action": action, "error": error}
        for (action, error), count in refusals.most_common(5)
    ]
    if options.json:
        say_json({"store": str(ledger.path), **totals, "commonest_refusals": commonest})
        return
    say(str(ledger.path))
    say_table(list(totals.items()))
    if totals["missing"]:
        say(missing_text(totals["missing"]), RED)
    if commonest:
        say()
        say_table([["refused", "action", "error"], *(list(row.values()) for row in commonest)])


@VIEWER_COMMANDS.add("report", SESSION_OPTION, FILE_OPTION)
@reads_exports
def report_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """Write a session up in Markdown, with its path drawn in Mermaid."""
    history = chosen_history(ledger, options)
    summary = session_of(agent.machine, history).summary()
    say("# " + markdown_text(f"Session {session_name(summary)}"))
    say()
    counts = f"Steps: {summary['steps']}. Refusals: {summary['refusals']}."
    say(markdown_text(f"Status: {summary['status']}. {counts} Receipt: {receipt_of(history[-1])}"))
    if missing := ledger.count_missing():
        print(f"\n**{missing_text(missing)}**")
    print("\n```mermaid\nflowchart TD\n    n0((start))")
    here = 0
    for entry in history:
        phase = f" ({entry['phase']})" if "phase" in entry else ""
        label = mermaid_text(f"{entry['seq']}. {entry['action']}{phase}")
        if entry["refused"]:
            reason = mermaid_text(str(entry.get("refusal_reason")))
            say(f'    n{here} -. "{reason}" .-> n{entry["seq"]}["{label}"]:::refused')
        else:
            say(f'    n{here} --> n{entry["seq"]}["{label}"]')
            here = entry["seq"]
    print("    classDef refused stroke:#c00,color:#c00\n```\n")
    print("| seq | time (UTC) | result | call | outcome | by |\n|---|---|---|---|---|---|")
    for entry in history:
        texts = call_text(entry, 2000), outcome_text(entry, 2000), str(entry.get("by", "-"))
        cells = [str(entry["seq"]), entry["ts"][:19], verdict(entry), *texts]
        say("| " + " | ".join(map(markdown_text, cells)) + " |")


def last_entry(ledger: Ledger) -> Entry:
    if not (newest := ledger.newest()):
        raise LedgerError(f"There are no entries yet in {ledger.path}.")
    return newest[0]


def is_earlier_export(ledger: Ledger, file: Path) -> bool:
    """Whether a file is an earlier export of this chain, so that to replace it loses nothing."""
    entries = ledger.entries()
    for _, exported, stored_hash, fault in file_links(file, ledger.key):
        entry = next(entries, None)
        if entry is None or damaged(entry) or entry["hash"] != stored_hash:
            return False
        if fault not in (None, "no_key") and exported.get("erased_by") != entry.get("erased_by", 0):
            return False  # It was edited, which may be evidence too.
    return True


def write_atomically(target: Path, chunks: Iterable[bytes], is_private: bool = False) -> None:
    """After a crash or a full disk, the target is either as it was or complete."""
    draft = target.with_name(f"{target.name}.{os.urandom(4).hex()}.part")
    try:
        if is_private:
            create_private(draft)
        with draft.open("wb") as file:
            if target.exists() and not is_private:
                draft.chmod(target.stat().st_mode)
            file.writelines(chunks)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


@VIEWER_COMMANDS.add(
    "export",
    option("-o", "--output", type=Path, metavar="FILE", help="instead of stdout"),
    flag("--force", "replace any other file too"),
)
def export_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """Write the ledger as lines of JSON."""
    last_entry(ledger)  # An empty export would look like a success.
    if options.output is None:
        sys.stdout.writelines(ledger.export())
        return
    target = options.output.resolve()
    if target.exists() and (not target.is_file() or looks_like_a_store(target)):
        raise LedgerError(f"{options.output} is a store or a folder. Name another file.")
    # An older export is evidence: it is replaced only by a whole new one that has all of it.
    if target.exists() and not (options.force or is_earlier_export(ledger, target)):
        advice = "Name another file, or give --force to replace it."
        raise LedgerError(f"{options.output} is not an export that this chain extends. {advice}")
    lines = with_progress(ledger.export(), "exporting entry")
    write_atomically(target, map(str.encode, lines), is_private=True)


@VIEWER_COMMANDS.add("head")
def head_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """Print the newest receipt, to keep elsewhere as an anchor."""
    say(receipt_of(last_entry(ledger)))


@VIEWER_COMMANDS.add("verify", add_verify_options)
def verify_store_command(agent: Agent, ledger: Ledger, options: Options) -> int:
    """Check the whole store, or an exported file."""
    return verify_command(ledger, options)
