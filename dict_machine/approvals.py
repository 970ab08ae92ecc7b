"""Consent: a step runs only after a person's recent yes, to that call in that state."""

from dict_machine.calls import Call
from dict_machine.errors import Refusal, action_error, agents_code, excerpt, refusal
from dict_machine.machine import Workflow, as_state
from dict_machine.session import Session, load
from ledger import Entry, Ledger, canonical, has_passed, trusted


def with_approval(call: Call) -> Call:
    """The call, with whether it needs a person, and what one has said of it."""
    session = call.session
    if call.action not in session.machine.approvals:
        return call
    for request, answer in session.decisions:
        if answer["kind"] == "rejection" and asks_for(request, call):
            raise rejected(answer)
    for request, _ in session.approved:
        if asks_for(request, call):
            return call._replace(approval=request["seq"])
    if not needs_a_person(call):
        return call._replace(exempt=True)
    waiting = session.waiting
    if waiting and asks_for(waiting, call):
        raise awaiting_approval(waiting)
    return call._replace(waits=True)


def asks_for(request: Entry, call: Call) -> bool:
    """Inputs are compared as JSON, because in Python 1 == 1.0 == True."""
    action = call.session.machine.name_now(request["action"])
    return action == call.action and canonical(request["inputs"]) == canonical(call.inputs)


def needs_a_person(call: Call) -> bool:
    rule = call.session.machine.approvals[call.action]
    if rule is True:
        return True
    culprit = f"The approval rule '{rule.__name__}'"
    with agents_code(culprit, call.inputs):
        needed = rule(call.session.state, as_state(call.inputs))
    if not isinstance(needed, bool):  # Or a forgotten `return` would wave the call through.
        raise action_error(f"{culprit} must return True or False.", "TypeError")
    return needed


def awaiting_approval(request: Entry) -> Refusal:
    message = f"'{request['action']}' needs a person's approval. Request {request['seq']} waits."
    return refusal("awaiting_approval", message, approval=request["seq"])


def rejected(answer: Entry) -> Refusal:
    reason = answer["inputs"].get("reason")
    ending = f": {reason}" if reason else "."
    message = f"{answer['by']} rejected this call{ending}"
    return refusal("rejected", message, approval=answer["approval"], reason=reason)


def check_decidable(
    machine: Workflow, ledger: Ledger, seq: int, approves: bool
) -> tuple[Session, Entry]:
    """Request `seq` and its session, if it waits. A no also holds against a yes not yet used."""
    request = ledger.entry(seq) if type(seq) is int else None
    if request is None or trusted(request)["kind"] != "request":
        raise refusal("not_waiting", f"seq {excerpt(seq)} is not a request for approval.")
    session = load(machine, ledger, request["session"])
    decidable = [session.waiting] if approves else session.live_requests
    if any(entry and entry["seq"] == seq for entry in decidable):
        return session, request
    fate = fate_of(ledger, session, request)
    raise refusal("not_waiting", f"Request {seq} no longer waits: {fate}.")


def fate_of(ledger: Ledger, session: Session, request: Entry) -> str:
    later = ledger.own_entries(session.handle, request["seq"])
    for entry in reversed(later):
        if entry.get("approval") != request["seq"]:
            continue
        if entry["kind"] in ("approval", "rejection"):
            return f"{entry['by']} chose to {entry['action']} it"
        return f"its approval was used at seq {entry['seq']}"
    if has_passed(session.lapses(request)):
        return "it has lapsed"
    return "it was withdrawn"
