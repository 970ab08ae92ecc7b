"""The commands by which a person decides: approvals, approve, reject and settle."""

import argparse
import json
import re
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime, timedelta
from functools import partial

from dict_machine.approvals import check_decidable, lasting_text
from dict_machine.commands.audit import decision_rows, say_decision
from dict_machine.commands.launch import answers_yes, has_terminal, typed_command
from dict_machine.commands.options import (
    BARE_FILE_OPTION,
    FILE_OPTION,
    JSON_OPTION,
    SESSION_HELP,
    Family,
    flag,
    one_of,
    option,
    whole_number,
)
from dict_machine.commands.viewer import reads_exports
from dict_machine.effects import check_in_doubt, check_settlement
from dict_machine.errors import Refusal
from dict_machine.gate import Gate
from dict_machine.machine import Machine, Reply
from dict_machine.pending import Item, pending_items
from dict_machine.serving.describe import Agent
from dict_machine.session import load, session_of, tally_of
from dict_machine.text import exact_pairs, question_lines
from ledger import (
    GREEN,
    RED,
    YELLOW,
    CommandError,
    Ledger,
    Options,
    os_user,
    say,
    say_json,
    stamp,
    utc_now,
    warn,
)

DECIDE_COMMANDS = Family()
BY_OPTION = option("--by", metavar="NAME", help="who decides, beside the OS user")

TITLES = {
    "waiting": ("Request {} is waiting", YELLOW),
    "approved": ("Request {} is approved, and not used yet", GREEN),
    "lasting": ("Request {} has a lasting approval", GREEN),
    "running": ("Seq {} is running", None),
    "in_doubt": ("Seq {} is in doubt", RED),
}


def span_text(time: str) -> str:
    """How far a time is from now, in its largest unit."""
    seconds = int(abs((utc_now() - datetime.fromisoformat(time)).total_seconds()))
    for unit, length in ("days", 86400), ("hours", 3600), ("minutes", 60):
        if seconds >= 2 * length:
            return f"{seconds // length} {unit}"
    return "1 second" if seconds == 1 else f"{seconds} seconds"


def age_text(item: Item) -> str:
    age = f"It is {span_text(item.entry['ts'])} old"
    if item.answer:
        age += f", and {item.answer['by']} approved it {span_text(item.answer['ts'])} ago"
    if item.lapses is None:
        return f"{age}. It does not lapse."
    fate = "will be in doubt" if item.status == "running" else "lapses"
    return f"{age}. It {fate} in {span_text(item.lapses)}, at {item.lapses[:19]}Z."


def say_case(ledger: Ledger, item: Item) -> None:
    session, entry, (title, colour) = item.session, item.entry, TITLES[item.status]
    origin = f"session {session.session_id}, by {entry.get('by')}, at {entry['ts'][:19]}Z"
    say(f"{title.format(entry['seq'])}: {origin}", colour)
    for line in [*question_lines(entry, session.state), *case_notes(ledger, item)]:
        say(line)


def case_notes(ledger: Ledger, item: Item) -> Iterator[str]:
    """What a person should know beside the call itself."""
    session, entry = item.session, item.entry
    if item.status == "lasting":
        yield lasting_text(entry)
    if "effect_key" in entry:
        yield f"The service was sent the effect key {entry['effect_key']}."
    if item.status != "in_doubt":
        return
    for ending in ledger.own_entries(session.session_id):
        if entry["seq"] in (ending["seq"], ending.get("intent")) and "returned" in ending:
            yield f"The action returned {ending['returned']}"
    if entry["kind"] == "contradiction":
        yield entry["message"]
    elif session.alive:
        yield "Its action is still at work, and may yet act."
    else:
        yield "A message that it sent, or a program that it started, may still be at work."


def person_confirms(ledger: Ledger, items: Sequence[Item], *remarks: str, question: str) -> bool:
    if not has_terminal():
        raise CommandError("Only a person may decide this, and standard input is not a terminal.")
    for item in items:
        say_case(ledger, item)
    for remark in dict.fromkeys(remarks):
        say(remark, YELLOW)
    if not (agrees := answers_yes(question)):
        say("Left as it was.")
    return agrees


def report_decision(machine: Machine, reply: Reply, done: str) -> int:
    """Say whether the gate took a decision, and return the exit code."""
    if "error" in reply:
        warn(f"{machine.name}: {reply['message']}")
        return 1
    say(f"{done} It is on record as seq {reply['seq']}.")
    return 0


def advice_text(agent: Agent, ledger: Ledger, item: Item) -> str:
    command, seq = partial(typed_command, agent, ledger), item.entry["seq"]
    if item.status == "waiting":
        return f"Decide with `{command(f'approve {seq}')}`, or put reject for approve."
    if item.answer:
        return f"To take that back, run `{command(f'reject {seq}')}`."
    if item.status == "running":
        return "Wait for it to end."
    settle = command(f"settle {item.session.session_id} --happened")
    return f"Find out what happened. Then run `{settle}`, or the same with --not-happened."


@reads_exports
def list_decisions(agent: Agent, ledger: Ledger, options: Options) -> None:
    if options.session:
        raise CommandError(f"There is no file '{options.session}'.")
    check_store_exists(ledger)
    # A file may be another agent's, so only its own entries say when an approval lapses.
    add_up = tally_of if options.file else partial(session_of, agent.machine)
    rows = list(decision_rows(ledger, add_up, options.since or ""))
    if options.json:
        say_json(rows)
        return
    for row in rows:
        say_decision(row)
    if not rows:
        say("Nothing was decided in that time." if options.since else "Nothing has been decided.")


def check_store_exists(ledger: Ledger) -> None:
    """In the wrong folder, "Nothing is waiting" would be a lie."""
    if not ledger.newest():
        advice = "If the server keeps its store elsewhere, give --home."
        raise CommandError(f"There is no store with any entry at {ledger.path}. {advice}")


def date_option(text: str) -> str:
    try:
        time = datetime.fromisoformat(text.strip())
        return stamp(time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC))
    except (ValueError, OverflowError):
        expected = "expected year-month-day, as in 2026-12-01 or 2026-12-01T09:00, in UTC"
        raise argparse.ArgumentTypeError(expected) from None


@DECIDE_COMMANDS.add(
    "approvals",
    JSON_OPTION,
    flag("--decided", "list past decisions instead"),
    option("--since", type=date_option, metavar="DATE", help="with --decided"),
    FILE_OPTION,
    BARE_FILE_OPTION,
)
def approvals_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """List what waits, is approved, runs or is in doubt; or what people have decided."""
    if options.decided:
        list_decisions(agent, ledger, options)
        return
    if options.since or options.file or options.session:
        raise CommandError("A date or a file goes with --decided.")
    check_store_exists(ledger)
    items = list(pending_items(agent.machine, ledger))
    if options.json:
        say_json([item.as_json() for item in items])
        return
    for item in items:
        say_case(ledger, item)
        say(age_text(item))
        say(advice_text(agent, ledger, item))
        say()
    if not items:
        say("Nothing is waiting, and nothing is in doubt.")


def decider(options: Options) -> str:
    if options.by is None:
        return os_user()
    if not (options.by.strip() and options.by.isprintable() and len(options.by) <= 200):
        raise CommandError("--by takes a name, on one line, of at most 200 characters.")
    return str(options.by.strip())


def request_item(machine: Machine, ledger: Ledger, seq: int, approves: bool) -> Item:
    check_store_exists(ledger)
    try:
        session, request = check_decidable(machine, ledger, seq, approves)
    except Refusal as refused:
        raise CommandError(str(refused)) from None
    if session.waiting == request:
        return Item("waiting", session, request)
    return Item("approved" if request in session.live_requests else "lasting", session, request)


def duration_option(text: str) -> timedelta:
    found = re.fullmatch(r"([0-9]{1,5}(?:\.[0-9]+)?) ?([a-z]+)", text.strip().lower())
    for unit in "seconds", "minutes", "hours", "days":
        if found and float(found[1]) and unit.startswith(found[2]):
            return timedelta(**{unit: float(found[1])})
    raise argparse.ArgumentTypeError("expected a length of time, as in 90s, 30m, 1h or 1d")


@DECIDE_COMMANDS.add(
    "approve",
    option("seq", type=whole_number, nargs="?", metavar="SEQ", help="default: all that wait"),
    option(
        "--for",
        dest="lasts",
        type=duration_option,
        metavar="TIME",
        help="also approve that caller's later calls of that action, with any inputs, as in 1h",
    ),
    BY_OPTION,
)
def approve_command(agent: Agent, ledger: Ledger, options: Options) -> int:
    """Show a waiting call, or all of them, and approve what was shown if you say yes."""
    machine, by, lasts = agent.machine, decider(options), options.lasts
    if options.seq is None:
        check_store_exists(ledger)
        items = [item for item in pending_items(machine, ledger) if item.status == "waiting"]
    else:
        items = [request_item(machine, ledger, options.seq, approves=True)]
    if not items:
        raise CommandError("No request is waiting.")
    what = f"this {items[0].entry['action']}" if len(items) == 1 else f"these {len(items)} calls"
    remarks = []
    if lasts:
        what += f", and later ones for {min(lasts, machine.approval_lifetime or lasts)}"
        remarks = [lasting_text(item.entry) for item in items]
    if not person_confirms(ledger, items, *remarks, question=f"Approve {what}?"):
        return 1
    gate, done = Gate(machine, ledger), "Approved: the model can repeat its call now."
    # If one request was withdrawn meanwhile, the others still count.
    replies = (gate.approve(item.entry["seq"], by=by, lasts=lasts) for item in items)
    return max(report_decision(machine, reply, done) for reply in replies)


@DECIDE_COMMANDS.add(
    "reject",
    option("seq", type=whole_number, metavar="SEQ", help="the request's"),
    option("--reason", help="for the model, and the record"),
    BY_OPTION,
)
def reject_command(agent: Agent, ledger: Ledger, options: Options) -> int:
    """Show a call that waits or has an approval, and reject it or end that if you say yes."""
    by = decider(options)
    item = request_item(agent.machine, ledger, options.seq, approves=False)
    if not person_confirms(ledger, [item], question=f"Reject this {item.entry['action']}?"):
        return 1
    reply = Gate(agent.machine, ledger).reject(options.seq, by=by, reason=options.reason)
    return report_decision(agent.machine, reply, "Rejected.")


@DECIDE_COMMANDS.add(
    "settle",
    option("session", metavar="SESSION", help=SESSION_HELP),
    one_of(
        flag("--happened", "make it an accepted step"),
        option("--not-happened", dest="happened", action="store_false", help="reopen it"),
        required=True,
    ),
    option("--changes", metavar="JSON", help="what it set in the state, if it happened"),
    BY_OPTION,
)
def settle_command(agent: Agent, ledger: Ledger, options: Options) -> int:
    """Show a call that is in doubt, and record whether it happened."""
    by = decider(options)
    try:
        given = json.loads(options.changes or "{}")
    except (ValueError, RecursionError) as error:
        raise CommandError(f"--changes is not JSON: {error}.") from None
    try:
        changes = check_settlement(options.happened, given)
        session = load(agent.machine, ledger, ledger.resolve(options.session))
        intent = check_in_doubt(session)
    except Refusal as refused:
        raise CommandError(str(refused)) from None
    fate = "happened" if options.happened else "did NOT happen, so that it may be taken again"
    setting = f", and set {', '.join(exact_pairs(changes))}" if changes else ""
    question = f"Record that this {intent['action']} {fate}{setting}?"
    if not person_confirms(ledger, [Item("in_doubt", session, intent)], question=question):
        return 1
    found = {"happened": options.happened, "changes": changes, "intent": intent["seq"]}
    reply = Gate(agent.machine, ledger).settle(session.session_id, by=by, **found)
    return report_decision(agent.machine, reply, "Settled.")
