"""The commands by which a person decides: approvals, approve, reject and settle."""

import json
import sys

from dict_machine.approvals import check_decidable
from dict_machine.doubt import check_in_doubt, check_settlement
from dict_machine.errors import Refusal
from dict_machine.gate import Gate
from dict_machine.machine import Reply, Workflow
from dict_machine.pending import pending_items
from dict_machine.session import Session, load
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


def say_case(ledger: Ledger, session: Session, entry: Entry) -> None:
    waits = entry["kind"] == "request"
    title = "Request {} is waiting" if waits else "Seq {} is in doubt"
    origin = f"session {session.handle}, by {entry.get('by')}, at {entry['ts'][:19]}Z"
    say(f"{title.format(entry['seq'])}: {origin}", YELLOW if waits else RED)
    for line in question_lines(entry, session.state):
        say(line)
    if "effect_key" in entry:
        say(f"The service was sent the key {entry['effect_key']}.")
    if waits:
        return
    for ending in ledger.own_entries(session.handle):
        if entry["seq"] in (ending["seq"], ending.get("intent")) and "returned" in ending:
            say(f"The action returned {ending['returned']}")
    if session.alive:
        say("Its action is still at work, and may yet act.")
    elif entry["kind"] == "intent":
        say("A request that it sent, or a program that it started, may still be at work.")


def says_yes(ledger: Ledger, session: Session, entry: Entry, question: str) -> bool:
    if not (sys.stdin and sys.stdin.isatty()):  # Or a model could pipe in a "y".
        raise CommandError("Only a person may decide this, and standard input is not a terminal.")
    say_case(ledger, session, entry)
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
    items = [i for i in pending_items(machine, ledger) if i.status in ("waiting", "in_doubt")]
    if options.json:
        say_json([item.as_json() for item in items])
        return
    for status, session, entry, _ in items:
        say_case(ledger, session, entry)
        if status == "waiting":
            say(f"Decide with `approve {entry['seq']}` or `reject {entry['seq']}`.")
        else:
            say(f"Find out, then `settle {session.handle} --happened` or `--not-happened`.")
        say()
    if not items:
        say("Nothing is waiting, and nothing is in doubt.")


def agrees_to(machine: Workflow, ledger: Ledger, seq: int, approves: bool) -> bool:
    try:
        session, request = check_decidable(machine, ledger, seq, approves)
    except Refusal as refused:
        raise CommandError(str(refused)) from None
    verb = "Approve" if approves else "Reject"
    return says_yes(ledger, session, request, f"{verb} this {request['action']}?")


def approve_command(machine: Workflow, ledger: Ledger, options: Options) -> int:
    """Show a waiting call, and approve it if you say yes."""
    agreed = agrees_to(machine, ledger, options.seq, approves=True)
    reply = Gate(machine, ledger).approve(options.seq, by=os_user()) if agreed else None
    return conclude(reply, "Approved: the agent can repeat its call now.")


def reject_command(machine: Workflow, ledger: Ledger, options: Options) -> int:
    """Show a call that waits or has an unused approval, and reject it if you say yes."""
    gate, agreed = Gate(machine, ledger), agrees_to(machine, ledger, options.seq, approves=False)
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
    if says_yes(ledger, session, intent, f"Record that this {intent['action']} {fate}{setting}?"):
        found = {"happened": options.happened, "changes": changes, "intent": intent["seq"]}
        reply = Gate(machine, ledger).settle(session.handle, by=os_user(), **found)
    return conclude(reply, "Settled.")
