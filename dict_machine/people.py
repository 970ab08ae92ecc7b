"""Where a person decides: at a terminal, or in the client that the model is using."""

import json
import sys
import unicodedata
from collections.abc import Mapping
from typing import Any, NamedTuple

from dict_machine.errors import Refusal
from dict_machine.gate import Gate
from dict_machine.machine import Reply, State, Workflow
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

# ---- At a terminal -------------------------------------------------------------------------------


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


# ---- In the client -------------------------------------------------------------------------------


class Dialog(NamedTuple):
    """How a client puts a question to its user."""

    lines: int | None = None  # How many it shows in a small window, if it cuts off the rest.
    answers_alone: bool = False  # Whether it may answer, with no form filled in, for nobody.


DIALOGS = {"claude-code": Dialog(lines=4), "codex-mcp-client": Dialog(13, answers_alone=True)}
DIALOG_COLUMNS = 74
# Codex can accept a form with no field by itself, and with no default takes a stray Enter for yes.
APPROVAL_FORM = {
    "type": "object",
    "properties": {
        "approve": {
            "type": "boolean",
            "title": "Approve",
            "description": "Set this to approve. Left as it is, it rejects.",
            "default": False,
        }
    },
    "required": ["approve"],
}


def folded(line: str) -> list[str]:
    """The line in pieces that fit a dialog. Each later piece is marked, and so can pose as none."""
    pieces, width = [""], 0
    for char in line:
        columns = 2 if unicodedata.east_asian_width(char) in "WF" else 1
        if width + columns > DIALOG_COLUMNS:
            pieces, width = [*pieces, "| "], 2
        pieces[-1], width = pieces[-1] + char, width + columns
    return pieces


def question_for(client: str, request: Entry, state: State) -> str | None:
    """What to ask in this client; or None if it could not show all of it, and so must not ask."""
    if (room := DIALOGS.get(client, Dialog()).lines) is None:
        return "\n".join([f"Approve request {request['seq']}?", *question_lines(request, state)])
    call = f"Approve {request['action']}({', '.join(exact_pairs(request['inputs']))})?"
    lines = [call, f"State: {', '.join(exact_pairs(state))}"]
    pieces = [piece for line in lines for piece in folded(line[: (room + 1) * DIALOG_COLUMNS])]
    return "\n".join(pieces) if len(pieces) <= room else None


def meaning_of_answer(client: str, action: str, form: Mapping[str, Any] | None) -> bool | None:
    """True for a person's yes, False for their no, and None if nobody is known to have answered."""
    is_a_persons = not DIALOGS.get(client, Dialog()).answers_alone
    if action == "accept":
        approves = (form or {}).get("approve", is_a_persons or None)
        return approves if isinstance(approves, bool) else None
    return False if action == "decline" and is_a_persons else None
