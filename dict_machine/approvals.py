"""Consent: a step runs only under a person's recent approval.

An approval covers one call, in one state, once. A lasting approval also covers that caller's later
calls of that action, with any inputs, until it ends.
"""

import os
from collections.abc import Iterator
from datetime import timedelta

from dict_machine.calls import Call, is_same_call
from dict_machine.errors import Refusal, action_error, catch_user_errors, excerpt, invalid, refusal
from dict_machine.machine import LONGEST_DURATION, Machine
from dict_machine.session import (
    Decision,
    Session,
    deadline_after,
    earliest_live_request,
    has_passed,
    load,
)
from dict_machine.text import inputs_as_sent
from dict_machine.values import State, as_state
from ledger import Entry, Ledger, digest, from_now, read_key_hash, trusted


def with_approval(ledger: Ledger, call: Call, by: str) -> Call:
    """The call with the approval that covers it. If it needs one and has none, it `waits`."""
    session, machine = call.session, call.session.machine
    if call.is_repeat or call.is_free_read or call.kind == "plain":  # No rule stands on these.
        return call
    for request, answer in session.rejected:
        if is_requested(request, call):
            raise rejection_refusal(answer)
    # Either of these may refuse the call, approved or not.
    rule_asks = approval_rule_asks(call)
    reason = machine.reason_to_ask(ledger, call.action, call.inputs)
    own_requests = [request for request in session.live_requests if is_requested(request, call)]
    for request in own_requests:  # It is the same work, even without its key.
        call = call._replace(key_hash=call.key_hash or read_key_hash(request))
    for request, _ in session.approved:
        if request in own_requests:  # What runs is what the person was shown.
            return call._replace(approval=request["seq"], inputs=inputs_as_sent(request))
    if not (rule_asks or reason):
        return call._replace(exempt=call.action in machine.approvals)
    if not reason and (seq := covering_request(machine, ledger, call.action, call.inputs, by)):
        return call._replace(approval=seq, lasting=True)
    if session.waiting and session.waiting in own_requests:
        raise awaiting_approval(session.waiting)
    return call._replace(waits=True, asked_because=reason)


def is_requested(request: Entry, call: Call) -> bool:
    machine = call.session.machine
    is_same = is_same_call(machine, call.action, call.inputs, request)
    return is_same and is_for_this_target(machine, request)


def approval_rule_asks(call: Call) -> bool:
    rule = call.session.machine.approvals.get(call.action, False)
    if isinstance(rule, bool):
        return rule
    culprit = f"The approval rule '{rule.__name__}'"
    with catch_user_errors(culprit, call.inputs):
        needed = rule(call.session.state, as_state(call.inputs))
    if not isinstance(needed, bool):  # A forgotten `return` must not skip the approval.
        raise action_error(f"{culprit} must return True or False.", "TypeError")
    return needed


def awaiting_approval(request: Entry) -> Refusal:
    message = f"'{request['action']}' needs a person's approval. Request {request['seq']} waits."
    if "asked_because" in request:
        message += f" {request['asked_because']}"
    return refusal("awaiting_approval", message, approval=request["seq"])


def rejection_refusal(answer: Entry) -> Refusal:
    reason = answer["inputs"].get("reason")
    ending = f": {reason}" if reason else "."
    message = f"{answer['by']} rejected this call{ending}"
    return refusal("rejected", message, approval=answer["approval"], reason=reason)


# ---- One target: an approval for staging does not count for production ---------------------------


def target_fields(machine: Machine, salt: str | None = None) -> Entry:
    """What a request records of the target that it is for."""
    if machine.target is None:
        return {}
    salt = salt or os.urandom(16).hex()
    hashed = digest([salt, machine.target.identity])
    return {"upstream": machine.target.label, "upstream_hash": f"{salt}:{hashed}"}


def is_for_this_target(machine: Machine, entry: Entry) -> bool:
    recorded = entry.get("upstream_hash")
    if recorded is None:
        return True
    return bool(target_fields(machine, recorded.partition(":")[0]).get("upstream_hash") == recorded)


# ---- Lasting approvals ---------------------------------------------------------------------------


def lasting_text(request: Entry) -> str:
    """What a person must be told before they give a lasting approval."""
    calls = f"every later call of '{request['action']}' by {request.get('by')}"
    return f"This also approves {calls}, with any inputs and in every conversation."


def cover_deadline(machine: Machine, lasts: object) -> str:
    if not isinstance(lasts, timedelta) or lasts <= timedelta(0):
        raise invalid({"lasts": "must be a length of time, such as timedelta(hours=1)."})
    limit = machine.approval_lifetime
    return from_now(min(lasts, LONGEST_DURATION if limit is None else limit))


def cover_end(machine: Machine, approval: Entry) -> str:
    """When a lasting approval ends: as recorded, or sooner if approval_lifetime is now shorter."""
    limit = deadline_after(approval["ts"], machine.approval_lifetime)
    return str(min(filter(None, [approval["covers_until"], limit])))


def lasting_approvals(machine: Machine, ledger: Ledger) -> Iterator[Decision]:
    """Each lasting approval that has not ended. One that is damaged or erased covers nothing."""
    for answer in ledger.pending(earliest_live_request(machine), ["lasting"]):
        if "covers_until" not in answer or "fault" in answer:
            continue
        request = ledger.entry(answer["approval"])
        if not request or "fault" in request or "erased_by" in request:
            continue
        if not has_passed(cover_end(machine, answer)):
            yield Decision(request, answer)


def covering_request(
    machine: Machine, ledger: Ledger, action: str, inputs: State, by: str
) -> int | None:
    """The seq of a request whose lasting approval covers this caller's call."""
    for request, _ in lasting_approvals(machine, ledger):
        is_alike = (machine.name_now(request["action"]), request["by"]) == (action, by)
        if is_alike and is_for_this_target(machine, request):
            return None if was_rejected(machine, ledger, action, inputs) else int(request["seq"])
    return None


def was_rejected(machine: Machine, ledger: Ledger, action: str, inputs: State) -> bool:
    """Look in every session, or else a fork could run a rejected call under a lasting approval."""
    since = earliest_live_request(machine)
    for answer in ledger.matching("action", "reject", newest=True):
        if answer["ts"] < since:
            break
        request = ledger.entry(answer["approval"]) if answer["kind"] == "rejection" else None
        if request and is_same_call(machine, action, inputs, request):
            return True
    return False


# ---- Deciding ------------------------------------------------------------------------------------


def check_decidable(
    machine: Machine, ledger: Ledger, seq: int, approves: bool
) -> tuple[Session, Entry]:
    """Request `seq` and its session, if it waits. A rejection can also take an approval back."""
    request = ledger.entry(seq) if type(seq) is int else None
    if request is None or trusted(request)["kind"] != "request":
        raise refusal("not_waiting", f"seq {excerpt(seq)} is not a request for approval.")
    session = load(machine, ledger, request["session"])
    decidable = [session.waiting]
    if not approves:
        decidable += [d.request for d in [*session.approved, *lasting_approvals(machine, ledger)]]
    if any(entry and entry["seq"] == seq for entry in decidable):
        return session, request
    fate = fate_of_request(ledger, session, request)
    raise refusal("not_waiting", f"Request {seq} no longer waits: {fate}.")


def still_waits(machine: Machine, ledger: Ledger, seq: int) -> bool:
    """False once a request is decided, withdrawn, lapsed or covered by a lasting approval."""
    try:
        _, request = check_decidable(machine, ledger, seq, approves=True)
    except Refusal:
        return False
    action = machine.name_now(request["action"])
    if not covering_request(machine, ledger, action, request["inputs"], request["by"]):
        return True
    return bool(machine.reason_to_ask(ledger, action, request["inputs"]))


def fate_of_request(ledger: Ledger, session: Session, request: Entry) -> str:
    later = ledger.own_entries(session.session_id, request["seq"])
    for entry in reversed(later):
        if entry.get("approval") != request["seq"]:
            continue
        if entry["kind"] in ("approval", "rejection"):
            return f"{entry['by']} chose to {entry['action']} it"
        return f"its approval was used at seq {entry['seq']}"
    if has_passed(session.lapses(request)):
        return "it has lapsed"
    return "it was withdrawn"
