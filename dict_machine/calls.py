"""A call in its two forms, as it was sent and as it passed the checks; and "the same call"."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dict_machine.errors import Refusal, excerpt, invalid
from dict_machine.inputs import (
    NAME_INPUT,
    checked_inputs,
    is_absent,
    json_copy,
    merged_inputs,
    recorded_value,
)
from dict_machine.machine import Machine
from dict_machine.session import Session
from dict_machine.text import shorten
from dict_machine.values import normalize_numbers, same_json
from ledger import Entry, digest, printable


class Attempt(NamedTuple):
    """A call as its caller sent it. Any part may be nonsense."""

    action: object
    inputs: Mapping[str, Any]
    session: object = None
    idempotency_key: str | None = None
    unreadable: Refusal | None = None  # Why the arguments could not be read, if they could not.

    @property
    def name(self) -> str:
        return printable(shorten(self.action, 100)) if isinstance(self.action, str) else "?"

    @property
    def names_a_session(self) -> bool:
        return not is_absent("session", self.session)

    @property
    def key_hash(self) -> str | None:
        """All that is recorded of the idempotency key, which may name a customer."""
        return self.idempotency_key and digest(self.idempotency_key)


class Call(NamedTuple):
    """A call that has passed the checks."""

    session: Session
    action: str
    inputs: dict[str, Any]
    kind: str
    key_hash: str | None = None
    once: str | None = None  # Its mark, if it may be taken only once.
    effect_key: str | None = None
    waits: bool = False  # Whether a person has yet to be asked...
    asked_because: str | None = None  # ...and why, if the reason is not its approval rule.
    exempt: bool = False  # Whether its approval rule found that it needs none.
    approval: int | None = None  # The seq of the request that a person approved.
    lasting: bool = False  # Whether that request was another call's, whose approval lasts.
    intent: Entry | None = None  # The entry that announced it, once one has.
    began_after: int | None = None  # The seq of its session's last step at that time.
    is_repeat: bool = False  # Whether an earlier try of it is in doubt.

    @property
    def is_free_read(self) -> bool:
        return self.action in self.session.machine.free_reads


def read_step(
    machine: Machine, action: object, inputs: object, beside: Mapping[str, Any], **names: object
) -> Attempt:
    """Separate a step's inputs from `names`, which are its session and its idempotency_key."""
    try:
        given = merged_inputs(inputs, beside)
        own = machine.schemas.get(action, {}) if isinstance(action, str) else {}
        misplaced = names.keys() & given.keys() - own.keys() if machine.repairs_inputs else ()
        for name in misplaced:  # Models put these among the inputs.
            value = given.pop(name)
            if is_absent(name, names[name]):
                names[name] = value
            elif not is_absent(name, value) and value != names[name]:
                raise invalid({name: "was given twice, with different values."})
        key = check_key(names["idempotency_key"])
    except Refusal as refused:
        return Attempt(action, {"inputs": inputs, **beside}, names["session"], None, refused)
    if action in machine.free_reads:  # It is always safe to run again.
        key = None
    return Attempt(action, given, names["session"], key)


def check_key(given: object) -> str | None:
    if given is None:
        return None
    name = "idempotency_key"
    key: str | None = checked_inputs({name: NAME_INPUT}, {name: given})[name]
    if key and not key.isprintable():
        raise invalid({name: "must not hold control characters."})
    return key


def check_inputs(machine: Machine, action: str, attempt: Attempt) -> dict[str, Any]:
    if attempt.unreadable:  # It is raised only now, so that a wrong action is reported first.
        raise attempt.unreadable
    if machine.repairs_inputs:
        owners = {name: owner for owner, schemas in machine.schemas.items() for name in schemas}
        return checked_inputs(machine.schemas[action], attempt.inputs, owners)
    inputs = {}
    for name, value in attempt.inputs.items():
        try:
            inputs[json_copy(name)] = json_copy(value)
        except ValueError as error:
            raise invalid({excerpt(name): f"{error}."}) from None
    return inputs


def inputs_today(machine: Machine, action: str, recorded: Mapping[str, Any]) -> dict[str, Any]:
    """Recorded inputs as the action takes them now, with the default of any that it has gained."""
    inputs = dict(recorded)
    schemas = machine.schemas.get(action, {}) if machine.repairs_inputs else {}
    for name, schema in schemas.items():
        if name in inputs or "default" in schema:
            inputs[name] = recorded_value(schema, inputs.get(name, schema.get("default")))
    return inputs


# ---- The same call -------------------------------------------------------------------------------


def call_identity(machine: Machine, action: str, inputs: Mapping[str, Any]) -> str:
    """Two calls are the same if they have one action, and inputs that are equal as JSON."""
    action = machine.name_now(action)
    return digest([action, normalize_numbers(inputs_today(machine, action, inputs))])


def is_same_call(machine: Machine, action: str, inputs: Mapping[str, Any], earlier: Entry) -> bool:
    recorded = call_identity(machine, earlier["action"], earlier["inputs"])
    return call_identity(machine, action, inputs) == recorded


def attempt_repeats(machine: Machine, attempt: Attempt, earlier: Entry) -> bool:
    """Whether an attempt, once its inputs are converted, is the same call as an entry's."""
    if attempt.name not in machine.actions:
        return False
    try:
        inputs = check_inputs(machine, attempt.name, attempt)
    except Refusal:
        return False
    return is_same_call(machine, attempt.name, inputs, earlier)


def call_label(session: Session, action: str, inputs: Mapping[str, Any]) -> str:
    """What the ledger's index knows a call by. It is the same in each session with that state."""
    # Only what differs from the start counts, since `initial` may hold something like today's date.
    start = session.machine.initial | session.default_start
    state = {
        name: value
        for name, value in session.recorded.items()
        if name not in start or not same_json(value, start[name])
    }
    identity = call_identity(session.machine, action, inputs)
    return digest([identity, normalize_numbers(state), session.topic])
