"""A call in its two forms: an Attempt as it was sent, and a Call that has passed the checks."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from dict_machine.errors import Refusal, invalid
from dict_machine.inputs import NAME_INPUT, checked_inputs, is_absent, merged_inputs
from dict_machine.machine import Workflow
from dict_machine.session import Session
from ledger import Entry, printable, shorten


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

    @property
    def names_a_session(self) -> bool:
        return not is_absent("session", self.session)


class Call(NamedTuple):
    """A call that has passed the checks."""

    session: Session
    action: str
    inputs: dict[str, Any]
    kind: str
    idempotency_key: str | None = None
    once: str | None = None  # Its mark, if it may be taken only once.
    effect_key: str | None = None
    waits: bool = False  # Whether a person has yet to be asked.
    exempt: bool = False  # Whether its approval rule found that it needs none.
    approval: int | None = None  # The seq of the request that a person approved.
    intent: Entry | None = None  # The entry that announced it, once one has.
    began_after: int | None = None  # The seq of its session's last step at that time.
    is_repeat: bool = False  # Whether an earlier try of it is in doubt.

    @property
    def is_free_read(self) -> bool:
        return self.action in self.session.machine.free_reads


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
    if attempt.idempotency_key is None:
        return None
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


def with_defaults(machine: Workflow, action: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Recorded inputs, and the default of any input that their action has gained since."""
    schemas = machine.schemas[action].items()
    return {name: schema["default"] for name, schema in schemas if "default" in schema} | {**inputs}


def is_same_call(machine: Workflow, attempt: Attempt, earlier: Entry) -> bool:
    action = machine.name_now(earlier["action"])
    if attempt.action != action or action not in machine.actions:
        return False
    try:
        inputs = check_inputs(machine, action, attempt)
    except Refusal:
        return False
    return inputs == with_defaults(machine, action, earlier["inputs"])
