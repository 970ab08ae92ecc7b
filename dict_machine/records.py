"""What the gate writes in the ledger, for each thing that can happen to a call."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from dict_machine.actions import Outcome, Output, has_acted, returned_text
from dict_machine.approvals import target_fields
from dict_machine.calls import Attempt, Call, call_label
from dict_machine.effects import doubted_call, in_doubt, remove_lock_file, shown_attempt
from dict_machine.errors import Refusal, excerpt, refusal
from dict_machine.machine import EFFECT_KINDS, STANDING_KINDS
from dict_machine.session import Session, deadline_in, difference, load
from dict_machine.values import State, key_order
from ledger import Entry, Ledger, canonical

MAX_REFUSED_INPUTS = 20_000  # bytes, beyond which nothing nested is recorded


def write(
    ledger: Ledger, session: Session, action: str, inputs: Mapping[str, Any], **details: Any
) -> Entry:
    """Append one entry to a session, and add it to that session's tally."""
    if not session.session_id:
        return ledger.append(None, action, inputs, **details)
    if session.erased:  # A late call must not put the erased text back.
        inputs, details["returned"] = {}, None
        if "message" in details:
            details["message"] = "This session has been erased, so no more is recorded of this."
    if not session.last and "initial" not in details:
        details |= {"initial": session.machine.initial, "unasked": True}
    if not session.first:
        details["owner"] = session.owner
        ledger.memo("sessions")[session.session_id] = session
    entry = ledger.append(session.session_id, action, inputs, **details)
    session.add([entry])
    return entry


def call_fields(call: Call) -> Entry:
    """What a call's intent and its step say of it, beside the action and the inputs."""
    return {
        "irreversible": call.kind in STANDING_KINDS or None,  # No fork may go back past it.
        "key_hash": call.key_hash,
        "once": call.once,
        "exempt": call.exempt or None,
        "approval": call.approval,
        "lasting": call.lasting or None,
        "intent": call.intent and call.intent["seq"],
    }


def output_fields(output: Output | None) -> Entry | None:
    if output is None:
        return None
    data = canonical([output.value, output.blocks]).encode()
    return {"size": len(data), "hash": "sha256:" + hashlib.sha256(data).hexdigest()}


# ---- Before an action ----------------------------------------------------------------------------


def record_refusal(
    ledger: Ledger, session: Session, attempt: Attempt, refused: Refusal, **details: Any
) -> Entry:
    inputs = excerpt(attempt.inputs)
    if len(json.dumps(inputs)) > MAX_REFUSED_INPUTS:
        inputs = excerpt(attempt.inputs, depth=1)
    details |= {"refusal_reason": refused.error, "message": str(refused)}
    return write(ledger, session, attempt.name, inputs, **details)


def write_pending(ledger: Ledger, call: Call, phase: str, **details: Any) -> Entry:
    """Append a request or an intent, which a person may be shown and a later call may repeat."""
    session, order = call.session, list(key_order(call.inputs))
    details["key_order"] = order if len(order) > 1 else None
    entry = write(ledger, session, call.action, call.inputs, phase=phase, **details)
    label = call_label(session, call.action, call.inputs)
    ledger.label_pending(entry, session.machine.signature.workflow, label)
    return entry


def record_request(ledger: Ledger, call: Call) -> Entry:
    machine = call.session.machine
    details = {"key_hash": call.key_hash, "asked_because": call.asked_because}
    details |= {"lapses": deadline_in(machine.approval_lifetime), **target_fields(machine)}
    return write_pending(ledger, call, "request", **details)


def record_intent(ledger: Ledger, call: Call) -> Entry:
    session, machine = call.session, call.session.machine
    if session.intent:  # An earlier try has died.
        remove_lock_file(ledger, session.intent)
    details = call_fields(call) | {"effect_key": call.effect_key}
    details["lapses"] = deadline_in(machine.timeout)
    details["upstream"] = machine.target and machine.target.label
    intent = write_pending(ledger, call, "intent", **details)
    session.alive = True
    return intent


# ---- After it ------------------------------------------------------------------------------------


def record_step(ledger: Ledger, call: Call, changes: State, **details: Any) -> Entry:
    session, initial = call.session, call.session.machine.initial
    recorded = session.recorded if session.last else initial
    gained = {key: value for key, value in initial.items() if key not in recorded}
    details |= difference(recorded, gained | changes) | call_fields(call)
    details["finished"] = session.machine.edges.get(call.action) == {} or None
    return write(ledger, session, call.action, call.inputs, topic=session.topic, **details)


class Ending(NamedTuple):
    """How an action's end was recorded."""

    session: Session
    entry: Entry
    refused: Refusal | None = None  # What to answer with, if it is no success.


def record_outcome(ledger: Ledger, call: Call, outcome: Outcome) -> Ending:
    session, output = call.session, output_fields(outcome.output)
    if outcome.refused is None and call.is_free_read:
        entry = write(ledger, session, call.action, call.inputs, phase="read", output=output)
        return Ending(session, entry)
    if outcome.refused is None:
        return Ending(session, record_step(ledger, call, outcome.changes, output=output))
    refused = classify_effect_failure(call, outcome.refused)
    details = {name: call_fields(call)[name] for name in ("intent", "approval", "lasting")}
    if call.kind in EFFECT_KINDS:
        details |= {"returned": outcome.returned, "overdue": outcome.overdue or None}
    attempt = Attempt(call.action, call.inputs)
    entry = record_refusal(ledger, session, attempt, refused, output=output, **details)
    return Ending(session, entry, refused)


def classify_effect_failure(call: Call, refused: Refusal) -> Refusal:
    """An effect that fails is in doubt, unless somebody has said how it ended."""
    if not (call.intent and call.kind in EFFECT_KINDS):
        return refused
    attempt = shown_attempt(call.session, call.intent)
    if refused.error == "action_error":
        return in_doubt(attempt, str(refused))
    if call.is_repeat:  # Whatever this try says, the first may have acted.
        return in_doubt(attempt, f"This repeat failed: {refused}")
    if refused.error == "service_error" and call.once:  # Another try could do a part twice.
        return in_doubt(attempt, str(refused))
    return refused


def record_ending(ledger: Ledger, call: Call, outcome: Outcome) -> Ending:
    """Record how a slow action ended. Anything may have happened to its session meanwhile."""
    call, intent = call._replace(session=reload_session(ledger, call)), call.intent
    still_open = call.session.intent
    if intent is None or (still_open and still_open["hash"] == intent["hash"]):
        return record_outcome(ledger, call, outcome)
    return record_late(ledger, call, intent, outcome)


def reload_session(ledger: Ledger, call: Call) -> Session:
    """A call's session as it stands now. A backup that has taken the store's place may lack it."""
    machine, session_id = call.session.machine, call.session.session_id
    if not ledger.has_session(session_id):
        return Session(machine, session_id, call.session.owner)
    return load(machine, ledger, session_id)


def recorded_verdict(ledger: Ledger, intent: Entry) -> bool | None:
    """Whether the record says that an intent, or a repeat of it, happened. None if it is silent."""
    seq = intent["seq"]
    for entry in ledger.own_entries(intent["session"], after=seq):
        if entry.get("intent") != seq:
            continue
        if entry["kind"] == "intent":
            seq = entry["seq"]
        elif entry["kind"] in ("step", "settlement"):
            return bool(entry["kind"] == "step")
    return None


def record_late(ledger: Ledger, call: Call, intent: Entry, outcome: Outcome) -> Ending:
    """An action has ended, but a person, a repeat or a backup has closed its intent meanwhile."""
    session, acted, returned = call.session, has_acted(call, outcome), returned_text(outcome)
    how = outcome.refused or f"It returned {excerpt(returned)}."
    story = f"'{call.action}' began at seq {intent['seq']}, and ended late. {how}"
    details = {"phase": "late", "intent": intent["seq"], "returned": returned, "message": story}
    details |= {"output": output_fields(outcome.output), "once": call.once}
    if (ledger.entry(intent["seq"]) or {}).get("hash") == intent["hash"]:
        on_record = recorded_verdict(ledger, intent)
    else:  # A restored backup lacks the intent, so any try that may have acted contradicts it.
        on_record, acted = False, acted is not False
    if call.kind not in EFFECT_KINDS or acted is None or on_record is None:
        refused = refusal("ended_late", f"{story} That is on record, and moved no session.")
        return Ending(session, write(ledger, session, call.action, call.inputs, **details), refused)
    if acted == on_record:
        entry = write(ledger, session, call.action, call.inputs, **details)
        return Ending(session, entry, outcome.refused)
    while session.continued_in and not session.erased:  # The doubt must stop a fork too.
        session = load(session.machine, ledger, session.continued_in)
    story += " That contradicts what was recorded meanwhile, so a person must look again."
    details |= {"message": story, "refusal_reason": "in_doubt", "irreversible": True}
    details |= {"key_hash": call.key_hash, "began_after": call.began_after}
    entry = write(ledger, session, call.action, call.inputs, **details)
    return Ending(session, entry, refusal("in_doubt", story, attempt=shown_attempt(session, entry)))


def record_settlement(
    ledger: Ledger, session: Session, doubt: Entry, changes: State | None, **person: Any
) -> Entry:
    """End a doubt. `changes` is None if the effect did not happen."""
    remove_lock_file(ledger, doubt)
    call, details = doubted_call(session, doubt), {"phase": "settlement", **person}
    if changes is None:
        return write(ledger, session, "settle", {"happened": False}, intent=doubt["seq"], **details)
    has_moved = doubt.get("began_after") not in (None, session.position_seq)
    if not (has_moved or session.continued_in or session.erased):
        return record_step(ledger, call, changes, **details)
    # The session has moved on, so this cannot be a step. It still counts for `once` and for forks.
    details |= call_fields(call) | {"happened": True, "returned": canonical(changes)}
    details["began_after"] = doubt.get("began_after")
    return write(ledger, session, call.action, call.inputs, **details)
