"""What may happen next in a session, and the running of an action. To say no is to raise."""

import inspect
from collections.abc import Coroutine, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from dict_machine.errors import Refusal, agents_code, excerpt, invalid, nearest, refusal
from dict_machine.inputs import NAME_INPUT, checked_inputs, is_absent, merged_inputs
from dict_machine.machine import Guard, State, Workflow, as_state
from dict_machine.once import check_once
from dict_machine.session import Session, call_key, history_of, is_irreversible, load
from ledger import START, Entry, Ledger, LedgerError, brief, digest, printable, shorten, trusted


class Attempt(NamedTuple):
    """A call as its caller sent it. Any part may be nonsense."""

    action: object
    inputs: Mapping[str, Any]
    session: object = None
    idempotency_key: object = None
    unreadable: Refusal | None = None  # Why the inputs could not be read, if they could not.

    @property
    def name(self) -> str:
        return printable(shorten(self.action, 100)) if isinstance(self.action, str) else "?"


class Call(NamedTuple):
    """A step that has passed the checks."""

    session: Session
    action: str
    inputs: dict[str, Any]
    state: State  # The action's own copy.
    is_effect: bool
    irreversible: bool
    idempotency_key: str | None = None
    once: str | None = None  # Its mark, if it may be taken only once.
    waits: bool = False  # Whether a person has yet to be asked.
    exempt: bool = False  # Whether its approval rule found that it needs none.
    approval: int | None = None  # The seq of the request that a person approved.
    effect_key: str | None = None
    intent: int | None = None  # The seq that announced it, once one has.
    is_repeat: bool = False  # Whether an earlier try of it is in doubt.

    @property
    def marks(self) -> Entry:
        """What its intent and its step say of it, beside the action and the inputs."""
        names = "irreversible", "idempotency_key", "once", "exempt", "approval", "intent"
        return {name: getattr(self, name) or None for name in names}


Outcome = State | Refusal  # What an action changed, or why it did not.


def check_step(ledger: Ledger, session: Session, attempt: Attempt, key: str | None) -> Call:
    """All that stands between an attempt and its action."""
    if repeat := repeat_of_doubt(session, attempt):
        return repeat
    check_at_rest(session)
    machine, state = session.machine, session.state
    action = check_edge(session, attempt.action)
    inputs = check_inputs(machine, action, attempt)
    once = check_once(machine, ledger, action, state, inputs)
    is_effect, irreversible = action in machine.effects, action in machine.irreversible
    call = Call(session, action, inputs, state, is_effect, irreversible, key, once)
    if action in machine.repeatable:  # The same for every try of this step, and for no other.
        step = [session.handle, session.position_seq, action, inputs]
        call = call._replace(effect_key=digest(step))
    return with_approval(session, call)


# ---- Edges and guards ----------------------------------------------------------------------------


def check_edge(session: Session, action: object) -> str:
    """The gate itself: the action's name if it may be taken now, and otherwise a refusal."""
    machine = session.machine
    if not isinstance(action, str) or not action.strip():
        raise invalid({"action": "is required, as text."})
    if action not in machine.actions:
        message = f"There is no action {brief(excerpt(action))}.{nearest(action, machine.actions)}"
        raise refusal("unknown_action", message, known_actions=list(machine.actions))
    if reason := why_over(session):
        raise refusal("invalid_transition", reason)
    edges = machine.edges[session.position]
    if action not in edges:
        when = "first" if session.position == START else f"after '{session.position}'"
        raise refusal("invalid_transition", f"'{action}' cannot come {when}.")
    if refused := guard_refusal(edges[action], action, session):
        raise refused
    return action


def why_stranded(machine: Workflow, position: str) -> str | None:
    if machine.edges.get(position):
        return None
    return f"The graph has changed, and no longer goes on from '{position}'."


def why_over(session: Session) -> str | None:
    """Why no step at all can follow, if none can."""
    if session.erased:
        return "This session has been erased."
    if session.continued_in and session.topic:  # Its successor may be a rival's.
        return "This session is closed. Another has taken over its work."
    if session.continued_in:
        return f"This session is closed. It was continued in session {session.continued_in}."
    if session.finished:
        return f"This session finished with '{session.position}'."
    return why_stranded(session.machine, session.position)


def guard_refusal(guard: Guard | None, action: str, session: Session) -> Refusal | None:
    """What stands in the way of a guarded edge: nothing, the guard's no, or its crash."""
    if guard is None:
        return None
    name = guard.__name__
    try:
        with agents_code(f"The guard '{name}' on '{action}'"):
            answer = guard(session.state)
            if not isinstance(answer, bool | None):  # Or `return "too early"` would open the edge.
                raise TypeError(f"a guard must return True or False, not {answer!r:.60}")
        why = inspect.getdoc(guard) or f"It returned {answer}."
    except Refusal as refused:
        if refused.error == "action_error":
            return refused
        answer, why = False, str(refused)
    message = f"The guard '{name}' says no to '{action}': {why}"
    return None if answer else refusal("invalid_transition", message, guard=name)


def ways_on(session: Session) -> dict[str, Refusal | None]:
    """Each edge from where the session stands, and the refusal that taking it would get."""
    if session.intent and session.status == "in_doubt":
        return {session.intent["action"]: None} if can_repeat(session) else {}
    if session.running or why_over(session):
        return {}
    edges = session.machine.edges[session.position]
    return {action: guard_refusal(guard, action, session) for action, guard in edges.items()}


# ---- Inputs and idempotency keys -----------------------------------------------------------------


def read_step(
    machine: Workflow, action: object, inputs: object, beside: Mapping[str, Any], **names: object
) -> Attempt:
    """A step's arguments, sorted out. `names` are its session and its idempotency key."""
    try:
        given = merged_inputs(inputs, beside)
        own = machine.schemas.get(action, {}) if isinstance(action, str) else {}
        for name in names.keys() & given.keys() - own.keys():  # Models put these among the inputs.
            misplaced = given.pop(name)
            if is_absent(name, names[name]):
                names[name] = misplaced
            elif not is_absent(name, misplaced) and misplaced != names[name]:
                raise invalid({name: "was given twice, with different values."})
    except Refusal as refused:
        return Attempt(action, {"inputs": inputs, **beside}, **names, unreadable=refused)
    return Attempt(action, given, **names, unreadable=None)


def check_key(attempt: Attempt) -> str | None:
    name = "idempotency_key"
    key: str | None = checked_inputs({name: NAME_INPUT}, {name: attempt.idempotency_key})[name]
    if key and not key.isprintable():
        raise invalid({name: "must not hold control characters."})
    return key


def check_inputs(machine: Workflow, action: str, attempt: Attempt) -> dict[str, Any]:
    if attempt.unreadable:  # Only now: a wrong step matters more than its inputs.
        raise attempt.unreadable
    owners = {name: owner for owner, schemas in machine.schemas.items() for name in schemas}
    return checked_inputs(machine.schemas[action], attempt.inputs, owners)


def is_same_call(machine: Workflow, attempt: Attempt, earlier: Entry) -> bool:
    action = earlier["action"]
    if attempt.action != action or action not in machine.actions:
        return False
    try:
        return bool(check_inputs(machine, action, attempt) == earlier["inputs"])
    except Refusal:
        return False


def owner_of_key(ledger: Ledger, session: Session, attempt: Attempt, key: str) -> Session:
    """The session of a keyed call: its own or, if it named none, the one that has had that key."""
    earlier = ledger.entry(session.keys[key]) if key in session.keys else None
    for entry in [] if session.last else ledger.matching("idempotency_key", key):
        if trusted(entry)["refused"] or not entry["session"]:
            continue
        owner = load(session.machine, ledger, entry["session"])
        is_request = entry.get("phase") == "request" and entry["seq"] > owner.position_seq
        if "changed" in entry or is_request or entry["seq"] == (owner.intent or {}).get("seq"):
            session, earlier = owner, entry
            break
    if earlier and not is_same_call(session.machine, attempt, earlier):
        use = "by a call that is now erased" if "erased_by" in earlier else "for another call"
        raise invalid({"idempotency_key": f"was used at seq {earlier['seq']}, {use}."})
    return session


# ---- Effects that are running, or in doubt -------------------------------------------------------


def in_doubt(seq: int, action: str, inputs: Mapping[str, Any], cause: str = "") -> Refusal:
    message = f"'{action}' began at seq {seq}, with {brief(inputs, 500)}, and may have acted."
    attempt = {"seq": seq, "action": action, "inputs": as_state(inputs)}
    return refusal("in_doubt", f"{message} {cause}".strip(), attempt=attempt)


def check_at_rest(session: Session) -> None:
    if not (intent := session.intent):
        return
    if session.running:
        raise refusal("busy", f"'{intent['action']}' (seq {intent['seq']}) is still running.")
    if session.status == "in_doubt":
        cause = "Nothing else can follow until that is known."
        raise in_doubt(intent["seq"], intent["action"], intent["inputs"], cause)


def can_repeat(session: Session) -> bool:
    """Whether its effect was given a key, so that the outside service would act only once."""
    intent = session.intent or {}
    return "effect_key" in intent and intent["action"] in session.machine.repeatable


def repeat_of_doubt(session: Session, attempt: Attempt) -> Call | None:
    """The call that is in doubt, if this is it again. It passed its checks the first time."""
    if not (session.intent and session.status == "in_doubt" and can_repeat(session)):
        return None
    if not is_same_call(session.machine, attempt, session.intent):
        return None
    return call_of(session, session.intent)._replace(is_repeat=True)


def call_of(session: Session, intent: Entry) -> Call:
    return Call(
        session,
        intent["action"],
        intent["inputs"],
        session.state,
        is_effect=True,
        irreversible=True,
        idempotency_key=intent.get("idempotency_key"),
        once=intent.get("once"),
        approval=intent.get("approval"),
        effect_key=intent.get("effect_key"),
        intent=intent["seq"],
    )


def resumed(ledger: Ledger, call: Call) -> Call:
    """An effect's call, in its session as that stands now that the effect has run."""
    with suppress(Refusal):
        session = load(call.session.machine, ledger, call.session.handle)
        if session.intent and session.intent["seq"] == call.intent:
            return call._replace(session=session)
    raise LedgerError(f"Its intent is no longer open in {ledger.path}.")


def check_in_doubt(session: Session, seq: int | None = None) -> Entry:
    """The intent that a person may settle."""
    if session.running:
        check_at_rest(session)
    if not session.intent or session.status != "in_doubt":
        raise refusal(
            "not_in_doubt", f"Session {session.handle} is {session.status}, not in doubt."
        )
    if seq not in (None, session.intent["seq"]):
        raise refusal("not_in_doubt", f"Another try has followed seq {seq}. Look into that one.")
    return session.intent


def check_settlement(happened: bool, changes: State | None) -> State:
    if not isinstance(happened, bool):
        raise invalid({"happened": "must be true or false."})
    if changes and not happened:
        raise invalid({"changes": "go only with something that happened."})
    try:
        return as_state({} if changes is None else changes)
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid({"changes": f"{error}."}) from None


# ---- Approvals -----------------------------------------------------------------------------------


def with_approval(session: Session, call: Call) -> Call:
    """The call, with whether it needs a person, and what one has said of it."""
    if (rule := session.machine.approvals.get(call.action)) is None:
        return call
    if decision := session.decisions.get(call_key(call.action, call.inputs)):
        if decision["phase"] == "approval":
            return call._replace(approval=decision["approval"])
        reason = decision["inputs"].get("reason")
        message = f"{decision['by']} rejected this call" + (f": {reason}" if reason else ".")
        raise refusal("rejected", message, approval=decision["approval"], reason=reason)
    if rule is not True:
        with agents_code(f"The approval rule '{rule.__name__}'", call.inputs):
            needed = rule(session.state, as_state(call.inputs))
            if not isinstance(needed, bool):  # Or a forgotten `return` would wave it through.
                raise TypeError(f"it must return True or False, not {needed!r:.60}")
        if not needed:
            return call._replace(exempt=True)
    request = session.request
    if request and (request["action"], request["inputs"]) == (call.action, call.inputs):
        raise awaiting_approval(request)
    return call._replace(waits=True)


def awaiting_approval(request: Entry) -> Refusal:
    message = f"'{request['action']}' needs a person's approval. Request {request['seq']} waits."
    return refusal("awaiting_approval", message, approval=request["seq"])


def check_waiting(machine: Workflow, ledger: Ledger, seq: int) -> Session:
    """The session in which request `seq` still waits for a decision."""
    entry = ledger.entry(seq) if type(seq) is int else None
    if entry is None or trusted(entry).get("phase") != "request":
        raise refusal("not_waiting", f"seq {excerpt(seq)} is not a request for approval.")
    session = load(machine, ledger, entry["session"])
    if session.status == "waiting" and session.request and session.request["seq"] == seq:
        return session
    later = ledger.own_entries(session.handle, seq)
    decision = next((entry for entry in later if entry.get("approval") == seq), None)
    fate = f"{decision['by']} chose to {decision['action']} it" if decision else "it was withdrawn"
    raise refusal("not_waiting", f"Request {seq} no longer waits: {fate}.")


# ---- Forks ---------------------------------------------------------------------------------------


def check_fork_point(ledger: Ledger, session: Session | None, seq: int) -> str:
    """The session to fork, if `seq` is a step of it. With none named, it is that step's own."""
    if session:
        history = history_of(ledger, session.handle)
        target = next((entry for entry in history if entry["seq"] == seq), None)
        missing = f"seq {seq} is not in the history of session {session.handle}."
    else:
        target, missing = ledger.entry(seq), f"No step has seq {seq}."
    if target is None or not (target["session"] or target["refused"]):
        raise refusal("unknown_sequence_id", missing)
    if target["refused"] or ("phase" in target and "changed" not in target):
        what = "was refused" if target["refused"] else "is not a step"
        raise refusal("cannot_fork_to_refusal", f"seq {seq} {what}. Fork at an accepted step.")
    return session.handle if session else str(target["session"])


def check_fork(session: Session, undone: Sequence[Entry]) -> None:
    check_at_rest(session)
    if session.continued_in or session.erased:
        raise refusal("cannot_fork", why_over(session) or "")
    for entry in undone:
        if "changed" in entry and is_irreversible(session.machine, entry):
            step = f"'{entry['action']}' (seq {entry['seq']})"
            raise refusal("cannot_fork", f"That would undo {step}: it is irreversible.")


# ---- Running an action ---------------------------------------------------------------------------


def perform(machine: Workflow, call: Call) -> Outcome:
    """Run the action. It works on copies, so a failure leaves no trace in the state."""
    inputs = as_state(call.inputs) | ({"effect_key": call.effect_key} if call.effect_key else {})
    try:
        with agents_code(f"'{call.action}'", call.inputs):
            update = machine.actions[call.action](call.state, **inputs)
            if isinstance(update, Coroutine):
                update = awaited(update)
        with agents_code(f"Storing what '{call.action}' returned"):
            return as_state(update)
    except Refusal as refused:
        return meaning_of(refused, call)


def meaning_of(refused: Refusal, call: Call) -> Refusal:
    """An action's own Refusal is its word that this try did nothing. A crash is no such word."""
    crashed = refused.error == "action_error"
    if call.intent and (call.is_repeat or (crashed and call.irreversible)):
        cause = str(refused) if crashed else f"This repeat was refused: {refused}"
        return in_doubt(call.intent, call.action, call.inputs, cause)
    if crashed and call.irreversible:
        warning = "(It may have acted before it failed. Ask the user before you try again.)"
        return refusal(message=f"{refused} {warning}", **refused.fields)
    return refused


def awaited(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Its result, from a thread of its own: the caller's may have an event loop running."""
    import asyncio
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()
