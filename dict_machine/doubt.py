"""Doubt: an effect began, and nobody knows whether it acted. A repeat or a person ends that."""

from collections.abc import Mapping
from typing import Any

from dict_machine.calls import Attempt, Call, check_key, is_same_call
from dict_machine.errors import Refusal, excerpt, invalid, refusal
from dict_machine.machine import State, as_state, for_a_client
from dict_machine.session import Session, deadline_after
from ledger import Entry, brief, canonical, has_passed

MAX_SHOWN_INPUTS = 20_000  # characters


def shown_inputs(entry: Entry) -> dict[str, Any]:
    """A call's inputs for a reply. A whole file is not sent back, unless a repeat would need it."""
    if "effect_key" in entry or len(canonical(entry["inputs"])) <= MAX_SHOWN_INPUTS:
        return {"inputs": for_a_client(entry["inputs"])}
    return {"inputs": excerpt(entry["inputs"]), "inputs_cut_short": True}


def attempt_of(session: Session, intent: Entry) -> dict[str, Any]:
    """The call that is running or in doubt, as a reply shows it."""
    action = session.machine.name_now(intent["action"])
    return {"seq": intent["seq"], "action": action, **shown_inputs(intent)}


def in_doubt(attempt: Mapping[str, Any], cause: str) -> Refusal:
    began = f"'{attempt['action']}' began at seq {attempt['seq']}"
    message = f"{began}, with {brief(attempt['inputs'], 500)}, and may have acted. {cause}"
    return refusal("in_doubt", message, attempt=attempt)


def check_at_rest(session: Session) -> None:
    running, doubt = session.running, session.doubt
    if running:
        raise refusal("busy", f"'{running['action']}' (seq {running['seq']}) is still running.")
    if doubt and doubt["kind"] == "contradiction":
        raise refusal("in_doubt", doubt["message"], attempt=attempt_of(session, doubt))
    if doubt:
        raise in_doubt(attempt_of(session, doubt), "Nothing else can follow until that is known.")


# ---- Repeating -----------------------------------------------------------------------------------


def can_repeat(session: Session) -> bool:
    """Whether the service would know a repeat of the doubt by its key, and so act only once."""
    machine, doubt = session.machine, session.doubt
    if doubt is None or "effect_key" not in doubt or session.alive or session.erased:
        return False
    action = machine.name_now(doubt["action"])
    if action not in machine.keyed:
        return False
    first_try = session.first_tries[doubt["effect_key"]]
    if has_passed(deadline_after(first_try["ts"], machine.key_lifetime)):
        return False
    return is_same_call(machine, Attempt(action, doubt["inputs"]), doubt)  # Its inputs still fit.


def repeat_of_doubt(session: Session, attempt: Attempt) -> Call | None:
    """The call that is in doubt, if this is it again. It passed its checks the first time."""
    doubt = session.doubt
    if doubt and can_repeat(session) and is_same_call(session.machine, attempt, doubt):
        key = check_key(attempt) or doubt.get("idempotency_key")
        return call_of(session, doubt)._replace(is_repeat=True, idempotency_key=key)
    return None


def call_of(session: Session, doubt: Entry) -> Call:
    return Call(
        session,
        session.machine.name_now(doubt["action"]),
        doubt["inputs"],
        "effect",
        idempotency_key=doubt.get("idempotency_key"),
        once=doubt.get("once"),
        effect_key=doubt.get("effect_key"),
        approval=doubt.get("approval"),
        intent=doubt,
    )


# ---- Settling ------------------------------------------------------------------------------------


def check_in_doubt(session: Session, seq: int | None = None) -> Entry:
    """The doubt that a person may settle. `seq` is the try that they looked into."""
    if session.running:
        check_at_rest(session)
    doubt = session.doubt
    if doubt is None:
        message = f"Session {session.handle} is {session.status}, not in doubt."
        raise refusal("not_in_doubt", message)
    if seq not in (None, doubt["seq"]):
        raise refusal("not_in_doubt", f"Another try has followed seq {seq}. Look into that one.")
    return doubt


def check_settlement(happened: bool, changes: State | None) -> State:
    if not isinstance(happened, bool):
        raise invalid({"happened": "must be true or false."})
    if changes is None:
        return {}
    if changes and not happened:
        raise invalid({"changes": "go only with something that happened."})
    try:
        return as_state(changes)
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid({"changes": f"{error}."}) from None
