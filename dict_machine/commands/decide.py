"""The commands by which a person decides: approvals, approve, reject and settle."""

import json
import sys

from dict_machine.errors import Refusal
from dict_machine.gate import Gate
from dict_machine.machine import Reply, Workflow
from dict_machine.rules import check_in_doubt, check_settlement, check_waiting
from dict_machine.session import Session, load, pending
from dict_machine.text import exact_pairs, question_lines
from ledger import (
    RED,
    YELLOW,
    CommandError,
    Entry,
    Ledger,
    Options,
    os_user,
    printable,
    say,
    say_json,
)


def say_case(session: Session, entry: Entry) -> None:
    waits = entry["phase"] == "request"
    title = "Request {} is waiting" if waits else "Seq {} is in doubt"
    origin = f"session {session.handle}, by {entry.get('by')}, at {entry['ts'][:19]}Z"
    say(f"{title.format(entry['seq'])}: {origin}", YELLOW if waits else RED)
    for line in question_lines(entry, session.state):
        say(line)
    if "effect_key" in entry:
        say(f"The service was sent the key {entry['effect_key']}.")


def says_yes(session: Session, entry: Entry, question: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):  # Or a model could pipe in a "y".
        raise CommandError("Only a person may decide this, and standard input is not a terminal.")
    say_case(session, entry)
    try:
        return input(f"{printable(question)} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        print()
        return False


def conclude(reply: Reply | None, done: str) -> int:
    if reply and "error" in reply:
        raise CommandError(reply["message"])
    say(f"{done} It is on record as seq {reply['seq']}." if reply else "Left as it was.")
    return 0 if reply else 1


def approvals_command(machine: Workflow, ledger: Ledger, options: Options) -> None:
    """List what waits for a person's approval, and what is in doubt."""
    cases = [
        (session, entry)
        for session in pending(machine, ledger)
        if not session.running and (entry := session.request or session.intent)
    ]
    if options.json:
        names = "seq", "session", "action", "inputs", "by", "ts"
        rows = [{name: entry.get(name) for name in names} for _, entry in cases]
        for row, (session, _) in zip(rows, cases, strict=True):
            row.update(status=session.status, state=session.state)
        say_json(rows)
        return
    for session, entry in cases:
        say_case(session, entry)
        if session.request:
            say(f"Decide with `approve {entry['seq']}` or `reject {entry['seq']}`.")
        else:
            say(f"Find out, then `settle {session.handle} --happened` or `--not-happened`.")
        say()
    if not cases:
        say("Nothing is waiting, and nothing is in doubt.")


def agrees_to(verb: str, machine: Workflow, ledger: Ledger, seq: int) -> bool:
    try:
        session = check_waiting(machine, ledger, seq)
    except Refusal as refused:
        raise CommandError(str(refused)) from None
    request = session.request or {}
    return says_yes(session, request, f"{verb} this {request['action']}?")


def approve_command(machine: Workflow, ledger: Ledger, options: Options) -> int:
    """Show a waiting call, and approve it if you say yes."""
    agreed = agrees_to("Approve", machine, ledger, options.seq)
    reply = Gate(machine, ledger).approve(options.seq, by=os_user()) if agreed else None
    return conclude(reply, "Approved: the agent can repeat its call now.")


def reject_command(machine: Workflow, ledger: Ledger, options: Options) -> int:
    """Show a waiting call, and reject it if you say yes."""
    gate, agreed = Gate(machine, ledger), agrees_to("Reject", machine, ledger, options.seq)
    reply = gate.reject(options.seq, by=os_user(), reason=options.reason) if agreed else None
    return conclude(reply, "Rejected.")


def settle_command(machine: Workflow, ledger: Ledger, options: Options) -> int:
    """Show a call that is in doubt, and record whether it happened."""
    try:
        given = json.loads(options.changes or "{}")
    except (ValueError, RecursionError) as error:
        raise CommandError(f"--changes is not JSON: {error}.") from None
    try:
        changes = check_settlement(options.happened, given)
        session = load(machine, ledger, ledger.resolve(options.session))
        intent = check_in_doubt(session)
    except Refusal as refused:
        raise CommandError(str(refused)) from None
    fate = "happened" if options.happened else "did NOT happen, so that it may be taken again"
    setting = f", and set {', '.join(exact_pairs(changes))}" if changes else ""
    reply = None
    if says_yes(session, intent, f"Record that this {intent['action']} {fate}{setting}?"):
        found = {"happened": options.happened, "changes": changes, "intent": intent["seq"]}
        reply = Gate(machine, ledger).settle(session.handle, by=os_user(), **found)
    return conclude(reply, "Settled.")
