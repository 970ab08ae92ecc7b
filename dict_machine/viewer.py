"""The commands that let a person read a ledger: sessions, watch, logs, status, report and export.

Whatever an entry holds came from a model or a customer, so it is always shown as text: it can
forge no row in a terminal, no cell in Markdown and no node in Mermaid.

Part of coffee-agents 0.1.0. SPDX-License-Identifier: Apache-2.0
"""

import argparse
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, islice, zip_longest
from pathlib import Path
from time import sleep

from ledger import (
    DIM,
    RED,
    Commands,
    Entry,
    Ledger,
    LedgerError,
    Options,
    add_command,
    add_verify_options,
    brief,
    canonical,
    create_private,
    damaged,
    fault_text,
    looks_like_a_store,
    printable,
    receipt_of,
    replay,
    say,
    say_json,
    shorten,
    summarize,
    verify_command,
    warn,
    with_progress,
)

__all__: list[str] = []

# ---- Entries as text ----------------------------------------------------------------------------


def say_table(rows: Sequence[Sequence[object]], width: int = 60) -> None:
    cells = [[shorten(printable(str(cell)), width) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(map(str.ljust, row, widths)).rstrip())


def call_text(entry: Entry, width: int = 60) -> str:
    inputs = ", ".join(f"{name}={brief(value, width)}" for name, value in entry["inputs"].items())
    return f"{entry['action']}({inputs})"


def outcome_text(entry: Entry, width: int = 60) -> str:
    """What came of an attempt: why it was refused, or what it changed."""
    if entry["refused"]:
        return f"{entry.get('refusal_reason')}: {shorten(entry.get('message') or '', 4 * width)}"
    if "continued_in" in entry:
        return f"continued in {entry['continued_in']}"
    if "inherits" in entry:
        return f"goes on from seq {entry['inherits']}"
    return " ".join(
        f"{name}{sign}{brief(value, width)}"
        for field, sign in (("changed", "="), ("appended", "+="))
        for name, value in (entry.get(field) or {}).items()
    )


def verdict(entry: Entry) -> str:
    if damaged(entry):
        return "DAMAGED"
    return "REFUSED" if entry["refused"] else "ok"


def say_entry(entry: Entry, *columns: str, outcome_below: bool = False) -> None:
    mark, outcome = verdict(entry), outcome_text(entry)
    colour = None if mark == "ok" else RED
    if mark == "DAMAGED":
        outcome = fault_text(entry)
    lead = "  ".join([f"{entry['seq']:>4}", *columns, f"{mark:<7}", ""])
    if outcome and outcome_below:
        say(lead + call_text(entry), colour)
        say(" " * len(lead) + "  " + outcome, colour or DIM)
    else:
        say(lead + call_text(entry) + (f"  -> {outcome}" if outcome else ""), colour)


def say_log_line(entry: Entry) -> None:
    say_entry(entry, entry["ts"][:19] + "Z", f"{entry['session'] or '-':<11}")


def session_name(summary: Entry) -> str:
    return f"{summary['session']}" + (f" ({summary['topic']})" if summary["topic"] else "")


def say_timeline(history: Sequence[Entry]) -> None:
    summary = summarize(history)
    say(f"session {session_name(summary)}: {summary['status']}")
    for entry in history:
        say_entry(entry, entry["ts"][11:19], outcome_below=True)
    say(f"state: {brief(summary['state'], 2000)}")


def markdown_text(text: str) -> str:
    """Text that stays text in a Markdown cell: no markup, HTML, link or mention."""
    markup = r"[\\`*\[\]<>|&~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", printable(text))


def mermaid_text(text: str) -> str:
    return re.sub(r"[^\w .]", lambda match: f"#{ord(match[0])};", printable(text))


# ---- The commands -------------------------------------------------------------------------------


def sessions_ls_command(ledger: Ledger, options: Options) -> None:
    """List the sessions, the most recently used first."""
    handles = ledger.sessions()
    shown = [summarize(ledger.history(handle)) for handle in islice(handles, options.limit)]
    if options.json:
        say_json(shown)
    elif shown:
        names = ["session", "status", "last_action", "steps", "refusals", "updated", "topic"]
        names = [name for name in names if any(row[name] is not None for row in shown)]
        rows = [["-" if row[name] is None else row[name] for name in names] for row in shown]
        say_table([names, *rows])
    else:
        say(f"There are no sessions yet in {ledger.path}.")
    if next(handles, None):
        warn(f"These are the newest {options.limit}. Add --all to list every session.")


def sessions_show_command(ledger: Ledger, options: Options) -> None:
    """Show every attempt in a session, and what it changed."""
    history = ledger.history(ledger.resolve(options.session))
    summary = summarize(history)
    remark = options.remark(summary)
    if options.json:
        entries = [entry | {"error": entry.get("refusal_reason")} for entry in history]
        say_json(summary | {"remark": remark, "entries": entries})
        return
    say_timeline(history)
    if remark:
        say(remark, RED)


def sessions_diff_command(ledger: Ledger, options: Options) -> None:
    """Compare the paths and the states of two sessions."""
    histories = [ledger.history(ledger.resolve(name)) for name in (options.a, options.b)]
    handles = [history[-1]["session"] for history in histories]
    for entry in filter(damaged, chain(*histories)):
        warn(fault_text(entry))
    paths = [[call_text(entry) for entry in history if "changed" in entry] for history in histories]
    a, b = map(replay, histories)
    differing = {
        name: [a.get(name), b.get(name)]
        for name in a | b
        if name not in a or name not in b or canonical(a[name]) != canonical(b[name])
    }
    if options.json:
        say_json({"sessions": handles, "paths": paths, "state": differing})
        return
    steps = [[f"step {n}", *pair] for n, pair in enumerate(zip_longest(*paths, fillvalue="-"), 1)]
    values = [[name, *map(brief, pair)] for name, pair in differing.items()]
    say_table([["", *handles], *steps, *values])
    if not differing:
        say("Their states are the same.")


def watch_command(ledger: Ledger, options: Options) -> None:
    """Show the newest entries, then each new one as it is written."""
    entries: Iterable[Entry] = ledger.newest(20)
    if not entries:
        warn(f"There are no entries yet in {ledger.path}.")
    last = 0
    while True:
        for entry in entries:
            say_log_line(entry)
            last = entry["seq"]
        if options.once:
            return
        sys.stdout.flush()
        sleep(0.2)
        try:
            entries = list(islice(ledger.entries(after=last), 10_000))
        except LedgerError as error:  # A long import, say. The tail outlasts it.
            warn(str(error))
            sleep(2)
            entries = []


def logs_command(ledger: Ledger, options: Options) -> None:
    """Print one line for each entry."""
    for entry in ledger.entries():
        if entry["refused"] or not options.refusals:
            say_log_line(entry)


def status_command(ledger: Ledger, options: Options) -> None:
    """Print totals, and the commonest refusals."""
    totals = dict.fromkeys(["entries", "sessions", "finished", "steps", "refusals", "damaged"], 0)
    refusals: Counter[tuple[str, str]] = Counter()
    for entry in with_progress(ledger.entries(), "reading entry"):
        totals["entries"] += 1
        totals["sessions"] += entry["session"] is not None and "follows" not in entry
        totals["finished"] += bool(entry.get("finished"))
        totals["damaged"] += damaged(entry)
        totals["steps"] += "changed" in entry
        if entry["refused"]:
            totals["refusals"] += 1
            refusals[entry["action"], entry.get("refusal_reason") or "?"] += 1
    commonest = [
        {"count": count, "action": action, "error": error}
        for (action, error), count in refusals.most_common(5)
    ]
    if options.json:
        say_json({"store": str(ledger.path), **totals, "commonest_refusals": commonest})
        return
    say(str(ledger.path))
    say_table(list(totals.items()))
    if commonest:
        say()
        say_table([["refused", "action", "error"], *(list(row.values()) for row in commonest)])


def report_command(ledger: Ledger, options: Options) -> None:
    """Write a session up in Markdown, with its path drawn in Mermaid."""
    history = ledger.history(ledger.resolve(options.session))
    summary = summarize(history)
    say("# " + markdown_text(f"Session {session_name(summary)}"))
    say()
    counts = f"Steps: {summary['steps']}. Refusals: {summary['refusals']}."
    say(markdown_text(f"Status: {summary['status']}. {counts} Receipt: {receipt_of(history[-1])}"))
    print("\n```mermaid\nflowchart TD\n    n0((start))")
    here = 0
    for entry in history:
        label = mermaid_text(f"{entry['seq']}. {entry['action']}")
        if entry["refused"]:
            reason = mermaid_text(str(entry.get("refusal_reason")))
            say(f'    n{here} -. "{reason}" .-> n{entry["seq"]}["{label}"]:::refused')
        else:
            say(f'    n{here} --> n{entry["seq"]}["{label}"]')
            here = entry["seq"]
    print("    classDef refused stroke:#c00,color:#c00\n```\n")
    print("| seq | time (UTC) | result | call | outcome |\n|---|---|---|---|---|")
    for entry in history:
        texts = call_text(entry, 2000), outcome_text(entry, 2000)
        cells = [str(entry["seq"]), entry["ts"][:19], verdict(entry), *texts]
        say("| " + " | ".join(map(markdown_text, cells)) + " |")


def last_entry(ledger: Ledger) -> Entry:
    if not (newest := ledger.newest()):
        raise LedgerError(f"There are no entries yet in {ledger.path}.")
    return newest[0]


def export_command(ledger: Ledger, options: Options) -> None:
    """Write the chain as ledger.jsonl."""
    last_entry(ledger)  # An empty export would look like a success.
    if options.output is None:
        sys.stdout.writelines(ledger.export())
        return
    target = options.output.resolve()
    if target.exists() and (not target.is_file() or looks_like_a_store(target)):
        raise LedgerError(f"{options.output} is a store or a folder. Name another file.")
    # An older export is evidence: it is replaced only by a whole new one.
    draft = target.with_name(f"{target.name}.{os.getpid()}.part")
    create_private(draft)
    try:
        with draft.open("w", encoding="utf-8", newline="\n") as file:
            file.writelines(with_progress(ledger.export(), "exporting entry"))
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def head_command(ledger: Ledger, options: Options) -> None:
    """Print the newest receipt, to keep elsewhere as an anchor."""
    say(receipt_of(last_entry(ledger)))


def count_option(text: str) -> int:
    if not re.fullmatch("[0-9]{1,9}", text):
        raise argparse.ArgumentTypeError("expected a whole number")
    return int(text)


def add_ledger_commands(commands: Commands) -> None:
    which = "a session, a unique prefix of one, its topic, or last (the default)"
    sessions = commands.add_parser("sessions", help="List, show or compare sessions.")
    sessions.add_argument("--home", default=argparse.SUPPRESS, help="the store's folder")
    views = sessions.add_subparsers(required=True, metavar="{ls,show,diff}")
    ls = add_command(views, "ls", sessions_ls_command, "--json")
    ls.add_argument("--limit", type=count_option, default=50, help="how many (default: 50)")
    ls.add_argument("--all", dest="limit", action="store_const", const=None, help="no limit")
    show = add_command(views, "show", sessions_show_command, "--json")
    show.add_argument("session", nargs="?", default="last", metavar="ID", help=which)
    diff = add_command(views, "diff", sessions_diff_command, "--json")
    diff.add_argument("a", metavar="A")
    diff.add_argument("b", metavar="B")
    add_command(commands, "watch", watch_command, "--once")
    add_command(commands, "logs", logs_command, "--refusals")
    add_command(commands, "status", status_command, "--json")
    report = add_command(commands, "report", report_command)
    report.add_argument("session", nargs="?", default="last", metavar="ID", help=which)
    export = add_command(commands, "export", export_command)
    export.add_argument("-o", "--output", type=Path, metavar="FILE", help="instead of stdout")
    add_command(commands, "head", head_command)
    add_verify_options(add_command(commands, "verify", verify_command))
