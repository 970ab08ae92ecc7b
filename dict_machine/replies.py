"""What the model is told. Every reply, and every refusal, says what can happen next."""

import json
from collections.abc import Mapping
from itertools import islice
from typing import Any

from dict_machine.actions import Outcome, returned_text
from dict_machine.callers import Caller
from dict_machine.calls import Attempt, Call
from dict_machine.effects import can_repeat, in_doubt, shown_attempt, shown_inputs
from dict_machine.errors import Refusal, catch_user_errors, excerpt, refusal
from dict_machine.inputs import example_inputs
from dict_machine.machine import EFFECT_KINDS, Machine, Reply
from dict_machine.records import Ending
from dict_machine.rules import edge_refusals, open_actions, why_over
from dict_machine.schemas import shown_schemas
from dict_machine.session import Session, session_of, trusted_history, unknown_session
from dict_machine.text import brief, shorten
from dict_machine.values import as_state, for_a_client
from ledger import START, Entry, LedgerError, printable, receipt_of

SPELL_OUT_AT, GIVE_UP_AT = 3, 5  # refusals in a row
STREAK_WINDOW = 500  # entries, among which a caller's refusals in a row are looked for
GIVE_UP = "That is too many refusals in a row. Stop, and ask the user what to do."
NO_SESSION = "get_session lists the unfinished sessions, and reset_session starts a new one."
RECENT = 20  # entries, or sessions, that get_session shows
MAX_QUOTED_INPUTS = 2000  # characters, in a call that a hint gives back
MAX_OFFERS = 3  # sessions that a hint offers to a call that named none


# ---- Hints ---------------------------------------------------------------------------------------


def valid_call(caller: Caller, action: str, inputs: Mapping[str, Any], session: str | None) -> str:
    named = {"session": session} if session else {}
    if caller.per_action:
        return f"A valid call to {action}: {json.dumps({**inputs, **named})}"
    return f"A valid call to step: {json.dumps({'action': action, 'inputs': inputs, **named})}"


def example_call(caller: Caller, session: Session, action: str, session_id: str | None) -> str:
    inputs = example_inputs(session.machine.schemas[action], for_a_client(session.state))
    return valid_call(caller, action, inputs, session_id)


def doubt_hint(caller: Caller, session: str, repeatable: bool) -> str:
    command = caller.command(f"settle {session} --happened")
    ask = (
        "tell the user, and stop. A person must find out what happened, and then run"
        f" `{command}`, or the same with --not-happened."
    )
    if repeatable:
        repeat = f"Repeat that same call in session {session}: it cannot act twice."
        return f"{repeat} If it fails, {ask}"
    return f"Do not try again, in any session. Instead, {ask}"


def waiting_hint(caller: Caller, session: Session, seq: int) -> str:
    return (
        f"Tell the user that request {seq} waits for a person, and stop. You cannot decide for"
        f" them. They can approve it at a terminal with `{caller.command(f'approve {seq}')}`, or"
        " put reject for approve. Afterwards, repeat the same call in session"
        f' "{session.session_id}". Any other step withdraws the request.'
    )


def next_step_hint(caller: Caller, session: Session, allowed: list[str]) -> str:
    if session.running:
        return "Wait, then call get_session to see how it ended."
    if session.doubt:
        # If its result could not be kept, a repeat would only return the same again.
        is_worth_it = can_repeat(session) and "returned" not in (session.last or {})
        return doubt_hint(caller, session.session_id, is_worth_it)
    reason = why_over(session)
    if reason:
        return reason if session.topic else f"{reason} To start another, call reset_session."
    if session.waiting:
        return waiting_hint(caller, session, session.waiting["seq"])
    if not allowed and session.machine.edges[session.position]:
        return "No action is open now. Tell the user, or go back with fork_at."
    if not allowed:
        return ""
    actions, named = ", ".join(allowed), f'session "{session.session_id}"'
    if not session.session_id:
        return f"To begin a session, take one of: {actions}."
    if not caller.per_action:
        return f"Call step with {named} and one of: {actions}."
    if caller.default == "none" or len(caller.sessions.held) > 1:
        return f"Next, call one of these tools, with {named}: {actions}."
    return f"Next, call one of these tools: {actions}."


def build_hint(caller: Caller, session: Session, edges: Mapping[str, Refusal | None]) -> str:
    allowed = [action for action, refused in edges.items() if not refused]
    last, streak = session.last or {}, session.refusals_in_a_row
    must_accept_it = last.get("refusal_reason") in ("rejected", "already_done")
    parts = [f"This call withdrew request {seq}, which will not run." for seq in session.withdrawn]
    if streak >= GIVE_UP_AT and not session.running:
        parts.append(GIVE_UP)
    if must_accept_it:
        parts.append("Tell the user, and do not try to get round it. If they want something else:")
    parts.append(next_step_hint(caller, session, allowed))
    if session.machine.free_reads:
        parts.append(f"These are allowed at any time: {', '.join(session.machine.free_reads)}.")
    parts += [str(refused) for refused in edges.values() if refused]
    for request, _ in session.approved:
        call = f"{session.machine.name_now(request['action'])} {brief(request['inputs'], 500)}"
        parts.append(f"A person has approved {call}: repeat that call.")
    if allowed and streak and last.get("unasked"):
        parts.append(
            "No session was given, so this is a new one. To continue an earlier one, pass its"
            " session; get_session lists them."
        )
    if streak >= SPELL_OUT_AT and allowed and session.status == "open" and not must_accept_it:
        action = last["action"] if last["action"] in allowed else allowed[0]
        parts.append(example_call(caller, session, action, session.session_id))
    return " ".join(filter(None, parts))


# ---- Replies -------------------------------------------------------------------------------------


def common_reply_fields(
    caller: Caller, session: Session | None, entry: Entry | None = None
) -> Reply:
    """What every reply holds: which entry it is, and what can happen next."""
    reply: Reply = {
        "session": None,
        "seq": entry and entry["seq"],
        "receipt": entry and receipt_of(entry),
        "valid_next_actions": [],
        "next_action_schemas": {},
        "next_hint": NO_SESSION,
    }
    if session is None:
        return reply
    edges, schemas = edge_refusals(session), session.machine.schemas
    allowed = [action for action, refused in edges.items() if not refused]
    reply["session"] = session.session_id or None
    reply["valid_next_actions"] = allowed
    reply["next_action_schemas"] = {name: shown_schemas(schemas[name]) for name in allowed}
    reply["next_hint"] = build_hint(caller, session, edges)
    status = session.status
    if status in ("running", "in_doubt", "waiting"):
        reply["status"] = status
    if session.withdrawn:
        reply["withdrew"] = list(session.withdrawn)
    return reply


def shown_state(session: Session) -> Any:
    return for_a_client(session.machine.initial | session.recorded, sort_keys=True)


def accepted(caller: Caller, session: Session, entry: Entry | None = None) -> Reply:
    entry = entry or session.last or {}
    step = {"action": entry["action"], "state": shown_state(session)}
    return step | common_reply_fields(caller, session, entry)


def refused_reply(
    caller: Caller, name: str, refused: Refusal, session: Session | None, entry: Entry | None
) -> Reply:
    why = refused.fields | {"requested": name, "message": str(refused)}
    return why | common_reply_fields(caller, session, entry)


def outcome_reply(caller: Caller, ending: Ending, outcome: Outcome) -> Reply:
    session, entry, refused = ending
    if refused:
        reply = refused_reply(caller, entry["action"], refused, session, entry)
    else:
        reply = accepted(caller, session, entry)
    if outcome.output:
        reply["output"] = for_a_client(outcome.output.value)
    if outcome.output and outcome.output.blocks:
        reply["output_blocks"] = outcome.output.blocks
    return reply


def answered_again(caller: Caller, session: Session, seq: int) -> Reply:
    history = trusted_history(caller.ledger, session.session_id)
    until_then = [entry for entry in history if entry["seq"] <= seq]
    hint = (
        "This is the answer that the idempotency_key has had before: nothing new was done. To start"
        " new work, send a new key or none, and call reset_session if you need a new session."
    )
    now = {"session": session.session_id, "replayed": True, "next_hint": hint}
    if session.status in ("running", "in_doubt"):  # List the actions allowed now, not then.
        now = common_reply_fields(caller, session, until_then[-1]) | {"replayed": True}
        now["next_hint"] = f"Nothing new was done. {now['next_hint']}"
    if "output" in until_then[-1]:
        now["next_hint"] = f"{now['next_hint']} That step's output was not kept."
    return accepted(caller, session_of(session.machine, until_then)) | now


def warn_of_open_session(reply: Reply, old: Session) -> Reply:
    """Add what a model must know of the session that it has just left for a new one."""
    effect = old.running or old.doubt
    if effect:
        warning = f"""'{effect["action"]}' may have acted in session "{old.session_id}"."""
        warning += " Do not do it again here."
    elif old.topic and old.status == "open":
        warning = (
            f"This new session is not about {brief(old.topic)}, and nothing in it counts for that."
            f' That work is still open in session "{old.session_id}": go on there or, to start it'
            " again, call fork_at with that session and the first seq that get_session shows for"
            " it."
        )
    else:
        return reply
    return reply | {"next_hint": f"{warning} Otherwise: {reply['next_hint']}"}


# ---- When the ledger fails -----------------------------------------------------------------------


def not_recorded(caller: Caller, attempt: Attempt, error: LedgerError) -> Reply:
    refused = refusal("ledger_error", printable(str(error)))
    hint = (
        "Tell the user. Once the cause is mended, get_session shows what was recorded. Then the"
        " same call can be made again."
    )
    facts = {"session": excerpt(attempt.session), "next_hint": hint}
    return refused_reply(caller, attempt.name, refused, None, None) | facts


def outcome_not_recorded(caller: Caller, call: Call, outcome: Outcome, error: LedgerError) -> Reply:
    """The action has run, so the reply must say all that the ledger could not."""
    session_id = call.session.session_id or None
    if not (call.intent and call.kind in EFFECT_KINDS):
        return not_recorded(caller, Attempt(call.action, call.inputs, session_id), error)
    cause = f"How it ended could not be recorded: {printable(str(error))}"
    returned = returned_text(outcome)
    if returned:
        cause += f" It returned {shorten(returned, 1000)}."
    refused = in_doubt(shown_attempt(call.session, call.intent), cause)
    hint = doubt_hint(caller, call.session.session_id, repeatable=False)
    facts = {"session": session_id, "status": "in_doubt", "next_hint": hint}
    return refused_reply(caller, call.action, refused, None, None) | facts


# ---- When a call has no session, or a wrong one --------------------------------------------------


def lacks_session(caller: Caller, session: Session, refused: Refusal) -> bool:
    """Whether a step was out of order only because it came without its session."""
    is_new = bool(session.session_id) and not session.last
    has_no_edge = refused.error == "invalid_transition" and "guard" not in refused.fields
    return caller.default == "none" and is_new and has_no_edge


def session_missing(machine: Machine, action: str) -> Refusal:
    firsts = " or ".join(machine.edges[START])
    message = f"The session is missing. '{action}' needs the session of an earlier step"
    return refusal("invalid_transition", f"{message}; only {firsts} can begin without one.")


def session_offers(caller: Caller, attempt: Attempt, held: list[Session]) -> list[str]:
    """Spell out the caller's call for each of its sessions that allows it. It must choose."""
    offers = []
    for session in held:
        if attempt.name not in open_actions(session):
            continue
        inputs = excerpt(attempt.inputs)
        if inputs == attempt.inputs and len(json.dumps(inputs)) <= MAX_QUOTED_INPUTS:
            call = valid_call(caller, attempt.name, inputs, session.session_id)
        else:
            call = example_call(caller, session, attempt.name, session.session_id)
        state = brief(shown_state(session), 200)
        offers.append(f'If you meant session "{session.session_id}", with {state}, name it. {call}')
    return offers[-MAX_OFFERS:]


def keeps_missing_its_session(caller: Caller) -> bool:
    """Whether this caller's last few entries are all refusals of calls that had no session."""
    ledger = caller.ledger
    own = ledger.matching("by", caller.by, ledger.newest_seq() - STREAK_WINDOW, newest=True)
    newest = islice(own, GIVE_UP_AT)
    return sum(e["refused"] and (not e["session"] or "unasked" in e) for e in newest) == GIVE_UP_AT


def add_retry_hint(reply: Reply, caller: Caller, attempt: Attempt) -> Reply:
    """Add a call that works to the refusal of a call that found no session of its own."""
    parts = [reply["next_hint"]]
    if reply["error"] in ("unknown_session", "session_required", "invalid_transition"):
        if not attempt.names_a_session and reply["error"] == "unknown_session":
            caller.sessions.forget(caller.sessions.last)  # The store has been moved or restored.
        held = caller.held_sessions()
        usual = caller.usual_session_ids()
        default = next((s for s in held if [s.session_id] == usual), Session(caller.machine))
        ahead = common_reply_fields(caller, default)
        allowed = ahead["valid_next_actions"]
        if reply["error"] == "unknown_session":
            parts = ["Never make a session up; get_session lists the real ones."]
        if reply["error"] == "session_required":
            parts = ["Pass the session that you were given; get_session shows each."]
        offers = session_offers(caller, attempt, held)
        if allowed and not offers and len(usual) < 2:
            reply |= {name: ahead[name] for name in ("valid_next_actions", "next_action_schemas")}
            goal = f"go on in session {default.session_id}" if default.session_id else "begin"
            action = attempt.name if attempt.name in allowed else allowed[0]
            offers = [f"To {goal}, leave session out.", example_call(caller, default, action, None)]
        parts += offers
    if reply["seq"] and keeps_missing_its_session(caller):
        parts.insert(0, GIVE_UP)
    return reply | {"next_hint": " ".join(parts)}


# ---- get_session ---------------------------------------------------------------------------------


def history_item(entry: Entry) -> Any:
    names = "seq", "ts", "action", "inputs", "phase", "refused", "refusal_reason", "message"
    item = {name: entry[name] for name in names if name in entry}
    return for_a_client(item | shown_inputs(entry))


def session_with_history(caller: Caller, name: object) -> tuple[Session, list[Entry]]:
    history = trusted_history(caller.ledger, name)
    session = session_of(caller.machine, history)
    if not caller.may_see(session):
        raise unknown_session(name)
    return session, history


def session_in_full(caller: Caller, name: object) -> tuple[Session, Reply]:
    machine, ledger = caller.machine, caller.ledger
    session, history = session_with_history(caller, name)
    session.withdrawn = []  # Looking withdraws nothing.
    reply: Reply = {"status": session.status, "state": shown_state(session)}
    if machine.on_topic and session.topic and not session.erased:
        with catch_user_errors("on_topic", ["session"], passes=(LedgerError,)):
            reply |= for_a_client(as_state(machine.on_topic(ledger, session.topic)))
    effect = session.running or session.doubt
    if effect:
        reply["attempt"] = shown_attempt(session, effect)
    if session.waiting:
        reply["approval"] = session.waiting["seq"]
    recent = [history_item(entry) for entry in history[-RECENT:]]
    reply |= common_reply_fields(caller, session, session.last)
    return session, reply | {"history": recent, "earlier_entries": len(history) - len(recent)}


def unfinished_sessions(caller: Caller) -> Reply:
    machine, ledger = caller.machine, caller.ledger
    last_entries = islice(ledger.unfinished(newest=True, owner=caller.name), RECENT)
    histories = filter(None, (ledger.history(entry["session"]) for entry in last_entries))
    summaries = [session_of(machine, history).summary() for history in histories]
    hint = "Pass one of these sessions to continue it, or take a first action with none."
    if not summaries:
        hint = "No session is unfinished."
    listed = {"sessions": [excerpt(summary, depth=4) for summary in summaries]}
    return listed | common_reply_fields(caller, Session(machine)) | {"next_hint": hint}
