"""What the model is told. Every reply says what can happen next, and every refusal a way on."""

import json
from collections.abc import Mapping
from itertools import islice
from typing import Any

from dict_machine.errors import Refusal, agents_code, excerpt, refusal
from dict_machine.inputs import example_inputs, shown_schemas
from dict_machine.machine import Reply, Workflow, as_state
from dict_machine.rules import Attempt, Call, can_repeat, in_doubt, ways_on, why_over
from dict_machine.session import Session, history_of, observe, session_of, summary_of
from ledger import START, Entry, Ledger, LedgerError, brief, printable, receipt_of

SPELL_OUT_AT, GIVE_UP_AT = 3, 5  # refusals in a row
GIVE_UP = "That is too many refusals in a row. Stop, and ask the user what to do."
RECENT = 20  # entries, or sessions, that get_session shows
MAX_QUOTED_INPUTS = 2000  # characters, in a call that a hint gives back


class Caller:
    """Who is at the gate, and what it remembers of them between calls."""

    def __init__(self, client: str = "", stateless: bool = False, per_action: bool = False) -> None:
        self.client = client  # The name that an MCP client declared.
        self.stateless = stateless  # If so, `current` only informs hints, and is never acted on.
        self.per_action = per_action  # Whether each action is a tool, in place of `step`.
        self.current: str | None = None  # The session that it used last.


# ---- Hints ---------------------------------------------------------------------------------------


def open_actions(ways: Mapping[str, Refusal | None]) -> list[str]:
    return [action for action, refused in ways.items() if not refused]


def valid_call(caller: Caller, action: str, inputs: Mapping[str, Any], session: str | None) -> str:
    named = {"session": session} if session else {}
    if caller.per_action:
        return f"A valid call to {action}: {json.dumps({**inputs, **named})}"
    return f"A valid call to step: {json.dumps({'action': action, 'inputs': inputs, **named})}"


def example_call(caller: Caller, session: Session, action: str, handle: str | None) -> str:
    inputs = example_inputs(session.machine.schemas[action], session.state)
    return valid_call(caller, action, inputs, handle)


def settle_hint(session: str, repeatable: bool) -> str:
    ask = f"tell the user, and stop: a person must find out what happened, and `settle {session}`."
    if repeatable:
        return (
            f"Repeat that same call in session {session}: it cannot act twice. If it fails, {ask}"
        )
    return f"Do not try again, in any session. Instead, {ask}"


def next_step_hint(caller: Caller, session: Session, allowed: list[str]) -> str:
    if session.status == "running":
        return "Wait, then call get_session to see how it ended."
    if session.status == "in_doubt":
        return settle_hint(session.handle, can_repeat(session))
    if reason := why_over(session):
        return reason if session.topic else f"{reason} To start another, call reset_session."
    if request := session.request:
        return (
            f"Tell the user that request {request['seq']} waits for a person to approve or reject"
            " it, and stop. You cannot do that for them. Afterwards, repeat the same call in"
            f' session "{session.handle}". Any other step withdraws the request.'
        )
    if not allowed:
        return "No action is open now. Tell the user, or go back with fork_at."
    if not caller.per_action:
        return f'Call step with session "{session.handle}" and one of: {", ".join(allowed)}.'
    named = f', with session "{session.handle}"' if caller.stateless else ""
    return f"Next, call one of these tools{named}: {', '.join(allowed)}."


def hint_for(caller: Caller, session: Session, ways: Mapping[str, Refusal | None]) -> str:
    allowed = open_actions(ways)
    last, streak = session.last or {}, session.refusals_in_a_row
    parts = [GIVE_UP] if streak >= GIVE_UP_AT and not session.running else []
    if is_final := last.get("refusal_reason") in ("rejected", "already_done"):
        parts.append("Tell the user, and do not try to get round it. If they want something else:")
    parts.append(next_step_hint(caller, session, allowed))
    parts += [str(refused) for refused in ways.values() if refused]
    for call, decision in session.decisions.items():
        if decision["phase"] == "approval":
            parts.append(f"A person has approved {excerpt(call)}: repeat that call.")
    if allowed and streak and last.get("unasked"):
        parts.append(
            "No session was given, so this is a new one. To continue an earlier one, pass its"
            " session; get_session lists them."
        )
    if streak >= SPELL_OUT_AT and allowed and session.status == "open" and not is_final:
        action = last["action"] if last["action"] in allowed else allowed[0]
        parts.append(example_call(caller, session, action, session.handle))
    return " ".join(parts)


def resume_hint(caller: Caller, attempt: Attempt, recent: Session | None) -> str:
    """The caller's own call, in the session that it used last. It is offered, and never taken."""
    if not recent or recent.status != "open" or attempt.name not in open_actions(ways_on(recent)):
        return ""
    guess = f'You last used session "{recent.handle}". If you meant that one, name it.'
    inputs = excerpt(attempt.inputs)
    if inputs == attempt.inputs and len(json.dumps(inputs)) <= MAX_QUOTED_INPUTS:
        return f"{guess} {valid_call(caller, attempt.name, inputs, recent.handle)}"
    return f"{guess} {example_call(caller, recent, attempt.name, recent.handle)}"


# ---- Replies -------------------------------------------------------------------------------------


def outlook(caller: Caller, session: Session | None, entry: Entry | None = None) -> Reply:
    """What every reply holds: which entry it is, and what can happen next."""
    ways = ways_on(session) if session else {}
    allowed = open_actions(ways)
    schemas = session.machine.schemas if session else {}
    lost = "get_session lists the unfinished sessions, and reset_session starts a new one."
    reply = {
        "session": session.handle if session else None,
        "seq": entry["seq"] if entry else None,
        "receipt": receipt_of(entry) if entry else None,
        "valid_next_actions": allowed,
        "next_action_schemas": {name: shown_schemas(schemas[name]) for name in allowed},
        "next_hint": hint_for(caller, session, ways) if session else lost,
    }
    if session and session.status in ("running", "in_doubt", "waiting"):
        reply["status"] = session.status
    return reply


def accepted(caller: Caller, session: Session) -> Reply:
    entry = session.last or {}
    return {"action": entry["action"], "state": session.state} | outlook(caller, session, entry)


def answered_again(caller: Caller, ledger: Ledger, session: Session, seq: int) -> Reply:
    until_then = [entry for entry in history_of(ledger, session.handle) if entry["seq"] <= seq]
    hint = (
        "This is the answer that the idempotency_key has had before: nothing new was done. To start"
        " new work, send a new key or none, and call reset_session if you need a new session."
    )
    now = {"session": session.handle, "replayed": True, "next_hint": hint}
    if session.status in ("running", "in_doubt"):  # What was open then is not now.
        now = outlook(caller, session, until_then[-1]) | {"replayed": True}
        now["next_hint"] = f"Nothing new was done. {now['next_hint']}"
    return accepted(caller, session_of(session.machine, until_then)) | now


def refused_reply(
    caller: Caller, name: str, refused: Refusal, session: Session | None, entry: Entry | None
) -> Reply:
    why = refused.fields | {"requested": name, "message": str(refused)}
    return why | outlook(caller, session, entry)


def session_missing(machine: Workflow, action: str) -> Refusal:
    firsts = " or ".join(machine.edges[START])
    message = f"The session is missing. '{action}' needs the session of an earlier step"
    return refusal("invalid_transition", f"{message}; only {firsts} can begin without one.")


def left_behind_hint(old: Session) -> str | None:
    """What a model must know of the session that it has just left for a new one."""
    if old.intent and old.status in ("running", "in_doubt"):
        action = old.intent["action"]
        return f"""'{action}' may have acted in session "{old.handle}". Do not do it again here."""
    if not (old.topic and old.status == "open"):
        return None
    return (
        f"This new session is not about {brief(old.topic)}, and nothing in it counts for that."
        f' That work is still open in session "{old.handle}": go on there or, to start it again,'
        " call fork_at with that session and the first seq that get_session shows for it."
    )


def without_session(
    caller: Caller, machine: Workflow, attempt: Attempt, recent: Session | None
) -> Reply:
    """The way on from an unknown session: to go where a call that names none would go."""
    default = recent if recent and not caller.stateless else Session(machine, "")
    ahead = outlook(caller, default)
    allowed = ahead["valid_next_actions"]
    goal = f"go on in session {default.handle}" if default.last else "begin"
    hint = (
        f"Never make a session up; get_session lists the real ones. To {goal}, leave session out."
    )
    if caller.stateless and attempt.name not in allowed:
        hint += f" {resume_hint(caller, attempt, recent)}".rstrip()
    if not allowed:
        hint += f" {ahead['next_hint']}"
    elif "A valid call" not in hint:
        action = attempt.name if attempt.name in allowed else allowed[0]
        hint += f" {example_call(caller, default, action, None)}"
    offered = {name: ahead[name] for name in ("valid_next_actions", "next_action_schemas")}
    return offered | {"next_hint": hint}


def with_what_ran(refused: Refusal, ran: list[Call]) -> Refusal:
    """A tool's refusal, which must not read as if the irreversible had not been tried."""
    tried = [f"'{call.action}' ran in session {call.session.handle}" for call in ran]
    warning = f" Before that, {' and '.join(tried)}. That is not undone." if ran else ""
    return refusal(message=f"{refused}{warning}", **refused.fields)


def not_recorded(caller: Caller, attempt: Attempt, error: LedgerError, ran: list[Call]) -> Reply:
    """The reply when the ledger fails. `ran` holds the calls that may have acted meanwhile."""
    message = printable(str(error))
    session = ran[-1].session.handle if ran else excerpt(attempt.session)
    hint = "Once the cause is mended, get_session shows what was recorded."
    if ran and (call := ran[-1]).intent and call.irreversible:
        cause = f"How it ended could not be recorded: {message}"
        refused = in_doubt(call.intent, call.action, call.inputs, cause)
        facts = {"status": "in_doubt", "next_hint": settle_hint(session, bool(call.effect_key))}
    elif ran:
        names = ", ".join(f"'{call.action}'" for call in ran)
        refused = refusal("ledger_error", f"{message} But {names} has run, and may have acted.")
        facts = {"next_hint": f"Tell the user, and ask before you try again. {hint}"}
    else:
        refused = refusal("ledger_error", message)
        facts = {"next_hint": f"Tell the user. {hint} Then the same call can be made again."}
    return refused_reply(caller, attempt.name, refused, None, None) | facts | {"session": session}


def history_item(entry: Entry) -> Reply:
    names = "seq", "ts", "action", "inputs", "phase", "refused", "refusal_reason", "message"
    return {name: entry[name] for name in names if name in entry}


def session_in_full(caller: Caller, machine: Workflow, ledger: Ledger, name: object) -> Reply:
    history = history_of(ledger, name)
    session = observe(machine, ledger, history)
    reply: Reply = {"status": session.status, "state": session.state}
    if machine.on_topic and session.topic and not session.erased:
        with agents_code("on_topic", ["session"], passes=(LedgerError,)):
            reply |= as_state(machine.on_topic(ledger, session.topic))
    if session.intent and session.status in ("running", "in_doubt"):
        reply["attempt"] = {field: session.intent[field] for field in ("seq", "action", "inputs")}
    if session.request and session.status == "waiting":
        reply["approval"] = session.request["seq"]
    recent = [history_item(entry) for entry in history[-RECENT:]]
    reply |= outlook(caller, session, session.last)
    return reply | {"history": recent, "earlier_entries": len(history) - len(recent)}


def unfinished_sessions(caller: Caller, machine: Workflow, ledger: Ledger) -> Reply:
    last_entries = islice(ledger.unfinished(newest=True), RECENT)
    histories = filter(None, (ledger.history(entry["session"]) for entry in last_entries))
    sessions = [excerpt(summary_of(machine, ledger, history), depth=4) for history in histories]
    hint = "Pass one of these sessions to continue it, or take a first action with none."
    first = outlook(caller, Session(machine, ""))
    return {"sessions": sessions} | first | {"session": None, "next_hint": hint}
