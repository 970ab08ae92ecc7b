"""Order: what may happen next in a session. To say no is to raise a Refusal."""

import inspect
from collections.abc import Sequence

from dict_machine.calls import Attempt, Call, check_inputs
from dict_machine.effects import can_repeat, check_no_open_action, repeat_of_doubt
from dict_machine.errors import (
    Refusal,
    action_error,
    catch_user_errors,
    excerpt,
    invalid,
    nearest,
    refusal,
)
from dict_machine.machine import STANDING_KINDS, Guard, Machine
from dict_machine.once import check_once
from dict_machine.session import Session, trusted_history
from dict_machine.text import brief
from ledger import START, Entry, Ledger, digest


def check_step(ledger: Ledger, session: Session, attempt: Attempt) -> Call:
    """The call, if its session is at rest, and the edge, guard, inputs and `once` allow it."""
    machine = session.machine
    if attempt.action in machine.free_reads:  # It may be taken wherever the session stands.
        if session.erased:
            raise refusal("invalid_transition", "This session has been erased.")
        action = str(attempt.action)
    elif repeat := repeat_of_doubt(session, attempt):
        return repeat
    else:
        check_no_open_action(session)
        action = check_edge(session, attempt.action)
    inputs = check_inputs(machine, action, attempt)
    return Call(
        session,
        action,
        inputs,
        machine.kinds[action],
        key_hash=attempt.key_hash,
        once=check_once(ledger, session, action, inputs),
        effect_key=make_effect_key(session, action, inputs),
    )


def make_effect_key(session: Session, action: str, inputs: dict[str, object]) -> str | None:
    """The same for every try of this step, and for no other step."""
    if action not in session.machine.keyed:
        return None
    return digest([session.session_id, session.position_seq, action, inputs])


# ---- Edges and guards ----------------------------------------------------------------------------


def check_edge(session: Session, action: object) -> str:
    """The gate itself: the action's name if it may be taken now, and otherwise a refusal."""
    machine = session.machine
    if not isinstance(action, str) or not action.strip():
        raise invalid({"action": "is required, as text."})
    if action not in machine.actions:
        message = f"There is no action {brief(excerpt(action))}.{nearest(action, machine.actions)}"
        raise refusal("unknown_action", message, known_actions=list(machine.actions))
    reason = why_over(session)
    if reason:
        raise refusal("invalid_transition", reason)
    edges = machine.edges[session.position]
    if action not in edges:
        when = "first" if session.position == START else f"after '{session.position}'"
        raise refusal("invalid_transition", f"'{action}' cannot come {when}.")
    refused = guard_refusal(edges[action], action, session)
    if refused:
        raise refused
    return action


def why_over(session: Session) -> str | None:
    """Why no step at all can follow, if none can."""
    if session.erased:
        return "This session has been erased."
    if session.continued_in and session.topic:  # The new one may be another caller's.
        return "This session is closed. Another has taken over its work."
    if session.continued_in:
        return f"This session is closed. It was continued in session {session.continued_in}."
    if session.finished:
        return f"This session finished with '{session.position}'."
    return why_stranded(session.machine, session.position)


def why_stranded(machine: Machine, position: str) -> str | None:
    if position == START or machine.edges.get(position):
        return None
    return f"The graph has changed, and no longer goes on from '{position}'."


def guard_refusal(guard: Guard | None, action: str, session: Session) -> Refusal | None:
    """What stands in the way of a guarded edge: nothing, the guard's refusal, or its crash."""
    if guard is None:
        return None
    culprit = f"The guard '{guard.__name__}' on '{action}'"
    try:
        with catch_user_errors(culprit):
            answer = guard(session.state)
    except Refusal as refused:
        if refused.error == "action_error":
            return refused
        return guard_says_no(guard, action, str(refused))
    if answer is True:
        return None
    if answer is False or answer is None:
        return guard_says_no(guard, action, inspect.getdoc(guard) or f"It returned {answer}.")
    # Otherwise `return "too early"` would open the edge.
    return action_error(f"{culprit} must return True or False.", "TypeError")


def guard_says_no(guard: Guard, action: str, why: str) -> Refusal:
    message = f"The guard '{guard.__name__}' says no to '{action}': {why}"
    return refusal("invalid_transition", message, guard=guard.__name__)


def edge_refusals(session: Session) -> dict[str, Refusal | None]:
    """Each edge from where the session stands, and the refusal that taking it would get."""
    doubt = session.doubt
    if doubt and can_repeat(session):
        return {session.machine.name_now(doubt["action"]): None}
    if doubt or session.running or why_over(session):
        return {}
    edges = session.machine.edges[session.position]
    return {action: guard_refusal(guard, action, session) for action, guard in edges.items()}


def open_actions(session: Session) -> list[str]:
    return [action for action, refused in edge_refusals(session).items() if not refused]


# ---- Forks ---------------------------------------------------------------------------------------


def check_fork_point(ledger: Ledger, session: Session, seq: int) -> None:
    """A fork goes on from an accepted step of the session, or from its start."""
    kinds = {entry["seq"]: entry["kind"] for entry in trusted_history(ledger, session.session_id)}
    if seq not in kinds:
        message = f"seq {seq} is not in the history of session {session.session_id}."
        raise refusal("unknown_sequence_id", message)
    if kinds[seq] not in ("step", "start"):
        what = "was refused" if kinds[seq] == "refusal" else "is not a step"
        raise refusal("cannot_fork_to_refusal", f"seq {seq} {what}. Fork at an accepted step.")


def check_fork(session: Session, undone: Sequence[Entry]) -> None:
    check_no_open_action(session)
    if session.continued_in or session.erased:
        raise refusal("cannot_fork", why_over(session) or "")
    for entry in undone:
        has_happened = entry["kind"] == "step" or entry.get("happened")
        # What the entry recorded counts too, in case the machine has been edited since.
        must_stand = "irreversible" in entry or session.kind_of_action(entry) in STANDING_KINDS
        if has_happened and must_stand:
            step = f"'{entry['action']}' (seq {entry['seq']})"
            raise refusal("cannot_fork", f"That would undo {step}, which must stand.")
