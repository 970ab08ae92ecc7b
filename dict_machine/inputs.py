"""An action's inputs: from its signature to a schema, and from what a model sent to a value.

Models quote numbers, wrap objects in strings and fill unused inputs with null. What has one clear
meaning is converted. The rest is refused by name, with all the faults at once.

Part of coffee-agents 0.1.0. SPDX-License-Identifier: Apache-2.0
"""

import inspect
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from itertools import islice
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

from ledger import brief, shorten

__all__: list[str] = []  # Input, MachineError and Refusal are public through dict_machine.

Schema = dict[str, Any]

MAX_TEXT = 100_000  # characters in one text input
MAX_ITEMS = 1_000  # items in one list input
MAX_JSON_TEXT = 1_000_000  # characters in inputs that come as a JSON string
MAX_INTEGER = 2**53 - 1  # beyond this, JavaScript clients round

JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
BOUND_NAMES = {"string": ("minLength", "maxLength"), "array": ("minItems", "maxItems")}
NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


class MachineError(Exception):
    """A mistake in a workflow's definition, found when its Machine is built."""


class Refusal(Exception):
    """Raise this in an action or a guard to say no, in words that the model can act on."""

    def __init__(self, message: str, about: str | None = None) -> None:
        super().__init__(message)
        self.about = about  # The input that is to blame, if one is.
        self.fields: dict[str, Any] = {"error": "validation_failed"}


class Input(NamedTuple):
    """More about an input: `qty: Annotated[int, Input("Cups", minimum=1, maximum=100)]`.

    The bounds are on a number's value, or on the length of a text or a list. `suggest` names a key
    of the state that holds a good value, for hints that spell out a whole call.
    """

    description: str = ""
    minimum: float | None = None
    maximum: float | None = None
    suggest: str | None = None


def refusal(error: str, message: str, **fields: Any) -> Refusal:
    made = Refusal(message)
    made.fields = {"error": error, **fields}
    return made


def invalid(details: Mapping[str, str]) -> Refusal:
    """A refusal that lists what is wrong, input by input."""
    message = " ".join(f"{name}: {fault}" for name, fault in details.items())
    return refusal("validation_failed", message, reason=message, details=dict(details))


def nearest(name: object, known: Iterable[str]) -> str:
    matches = get_close_matches(str(name)[:100].lower(), list(known), n=1)
    return f" Did you mean '{matches[0]}'?" if matches else ""


# ---- From a signature to a schema ----------------------------------------------------------------


def bound_names(schema: Schema) -> tuple[str, str]:
    return BOUND_NAMES.get(schema["type"], ("minimum", "maximum"))


def with_notes(schema: Schema, notes: Iterable[object]) -> Schema:
    for note in notes:
        note = Input(note) if isinstance(note, str) else note
        if not isinstance(note, Input):
            raise TypeError(f"has the note {note!r}, which is neither text nor an Input(...)")
        kinds = (int,) if schema["type"] in BOUND_NAMES else (int, float)
        given = [bound for bound in (note.minimum, note.maximum) if bound is not None]
        numbers = all(type(bound) in kinds and math.isfinite(bound) for bound in given)
        if not (isinstance(note.description, str) and numbers and given == sorted(given)):
            raise TypeError('has an Input that is not like Input("text", minimum=1, maximum=9)')
        bounds = dict(zip(bound_names(schema), (note.minimum, note.maximum), strict=True))
        extras = {"description": note.description or None, **bounds, "suggest": note.suggest}
        schema = schema | {name: value for name, value in extras.items() if value is not None}
    return schema


def schema_of(annotation: Any) -> Schema:
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return with_notes(schema_of(parts[0]), parts[1:])
    if origin in (Union, UnionType) and len(parts) == 2 and NoneType in parts:
        [kind] = [part for part in parts if part is not NoneType]
        return schema_of(kind) | {"default": None}
    if origin is Literal and len(kinds := {type(part) for part in parts}) == 1:
        return schema_of(kinds.pop()) | {"enum": list(parts)}
    if origin is list and parts and (items := schema_of(parts[0]))["type"] != "array":
        return {"type": "array", "items": items}
    if isinstance(annotation, type) and annotation in JSON_TYPES:
        return {"type": JSON_TYPES[annotation]}
    raise TypeError(
        f"has the unsupported type {inspect.formatannotation(annotation)}. Use str, int, float,"
        " bool, Literal[...], a list[...] of one of these, or one of these | None"
    )


def input_schemas(function: Callable[..., Any]) -> dict[str, Schema]:
    """A schema for each parameter after the first. One with no "default" is required."""
    name = function.__name__
    parameters = list(inspect.signature(function).parameters.values())
    if not parameters or inspect.iscoroutinefunction(function):
        raise MachineError(f"'{name}' must be a plain function that starts `def {name}(state`.")
    try:
        annotations = get_type_hints(function, include_extras=True)
    except NameError as error:
        raise MachineError(f"An annotation of '{name}' cannot be read: {error}.") from None
    with suppress(TypeError):  # As it should be: the state's type is none of an input's.
        schema_of(annotations.get(first := parameters[0].name))
        raise MachineError(f"'{name}' gets the state first: write `def {name}(state, {first}`.")
    schemas = {}
    for parameter in parameters[1:]:
        where = f"The input '{parameter.name}' of '{name}'"
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise MachineError(f"{where} must be an ordinary named parameter.")
        if parameter.name not in annotations:
            raise MachineError(f"{where} needs a type, as in `{parameter.name}: str`.")
        if isinstance(parameter.default, Input):
            raise MachineError(f"{where} has Input as a default. Use Annotated[str, Input(...)].")
        try:
            schema = schema_of(annotations[parameter.name])
            if parameter.default is not parameter.empty:
                if parameter.default not in (None, "", []):
                    checked_value(schema, parameter.default)
                schema["default"] = parameter.default
        except TypeError as error:
            raise MachineError(f"{where} {error}.") from None
        except ValueError as error:
            raise MachineError(f"{where} has a default that does not fit: it {error}.") from None
        schemas[parameter.name] = schema
    return schemas


def required_inputs(schemas: Mapping[str, Schema]) -> list[str]:
    return [name for name, schema in schemas.items() if "default" not in schema]


def shown_schemas(schemas: Mapping[str, Schema]) -> dict[str, Schema]:
    return {
        name: {key: value for key, value in schema.items() if key != "suggest"}
        for name, schema in schemas.items()
    }


# ---- From what a model sent to a value -----------------------------------------------------------


def excerpt(value: object, depth: int = 3) -> Any:
    """Whatever a client sent, cut short and made safe to record and to send back."""
    if isinstance(value, str):
        return shorten(value, 500).encode("utf-8", "backslashreplace").decode()
    if isinstance(value, int) and abs(value) > MAX_INTEGER:
        return shorten(str(value), 100) if value.bit_length() < 10_000 else "(a huge number)"
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, dict) and depth:
        return {excerpt(str(k)): excerpt(v, depth - 1) for k, v in islice(value.items(), 20)}
    if isinstance(value, list | tuple) and depth:
        return [excerpt(item, depth - 1) for item in value[:20]]
    return value if isinstance(value, int | float | None) else f"({type(value).__name__})"


def as_string(value: object) -> str:
    if type(value) is int and abs(value) <= MAX_INTEGER:
        return str(value)
    if not isinstance(value, str):
        raise ValueError("must be text")
    if len(value) > MAX_TEXT:
        raise ValueError(f"must have at most {MAX_TEXT:,} characters")
    if not any(char.isprintable() and not char.isspace() for char in value):
        raise ValueError("must not be blank")
    if re.search("[\ud800-\udfff]", value):
        raise ValueError("must not hold a lone surrogate, which is half a character")
    return value


def as_number(value: object) -> float:
    if isinstance(value, str) and len(value) < 100 and NUMBER.fullmatch(value.strip()):
        value = float(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or value != value:
        raise ValueError("must be a finite number")
    if abs(value) > MAX_INTEGER:
        raise ValueError(f"must be a finite number, within {MAX_INTEGER:,} of zero")
    return float(value)


def as_integer(value: object) -> int:
    if isinstance(value, bool) or not (number := as_number(value)).is_integer():
        raise ValueError("must be a whole number")
    return int(number)


def as_boolean(value: object) -> bool:
    word = str(value).strip().lower() if isinstance(value, str | bool) else None
    if word not in ("true", "false"):
        raise ValueError("must be true or false")
    return word == "true"


def from_json(value: object, kind: type, what: str) -> Any:
    """The value, which models often wrap in a JSON string."""
    if isinstance(value, str):
        if len(value) > MAX_JSON_TEXT:
            raise ValueError(f"must have at most {MAX_JSON_TEXT:,} characters")
        try:
            value = json.loads(value)
        except RecursionError:
            raise ValueError("is nested too deeply") from None
        except ValueError as error:
            raise ValueError(f"must be {what}, but is malformed JSON ({error})") from None
    if not isinstance(value, kind):
        raise ValueError(f"must be {what}")
    return value


def as_choice(value: object, choices: Sequence[Any]) -> Any:
    def loosely(word: object) -> object:
        return re.sub(r"[\s_-]+", "_", word.strip().lower()) if isinstance(word, str) else word

    matches = [choice for choice in choices if loosely(choice) == loosely(value)]
    if value not in choices and len(matches) != 1:
        raise ValueError(f"must be one of {', '.join(map(str, choices))}")
    return value if value in choices else matches[0]


CONVERTERS: dict[str, Callable[[object], Any]] = {
    "string": as_string,
    "integer": as_integer,
    "number": as_number,
    "boolean": as_boolean,
    "array": lambda value: from_json(value, list, "a list"),
}


def bounds_text(schema: Schema) -> str:
    low, high = map(schema.get, bound_names(schema))
    unit = {"string": " characters", "array": " items"}.get(schema["type"], "")
    if low is None:
        return "" if high is None else f"at most {high}{unit}"
    return f"at least {low}{unit}" if high is None else f"{low} to {high}{unit}"


def checked_value(schema: Schema, value: object) -> Any:
    """The value as the action wants it, or a ValueError that says what it must be."""
    result = CONVERTERS[schema["type"]](value)
    if "enum" in schema:
        return as_choice(result, schema["enum"])
    size = len(result) if schema["type"] in BOUND_NAMES else result
    low, high = bound_names(schema)
    if not schema.get(low, size) <= size <= schema.get(high, size):
        raise ValueError(f"must be {bounds_text(schema)}")
    if schema["type"] != "array":
        return result
    if size > MAX_ITEMS:
        raise ValueError(f"must have at most {MAX_ITEMS:,} items")
    try:
        return [checked_value(schema["items"], item) for item in result]
    except ValueError as error:
        raise ValueError(f"has an item that {error}") from None


def checked_inputs(schemas: Mapping[str, Schema], given: Mapping[str, Any]) -> dict[str, Any]:
    """Every input, converted or defaulted. Otherwise a refusal with all the faults at once."""
    values, faults = {}, {}
    for name, schema in schemas.items():
        value = given.get(name)
        if "default" in schema and value in (None, ""):  # Models fill unused inputs with either.
            values[name] = schema["default"]
        elif value is None:
            faults[name] = "is required."
        else:
            try:
                values[name] = checked_value(schema, value)
            except ValueError as error:
                faults[name] = f"{error}; got {brief(excerpt(value))}."
    for name in islice((name for name in given if name not in schemas), 20):
        known = f" The inputs are {', '.join(schemas)}." if schemas else " There are none."
        faults[excerpt(str(name))] = "is not an input." + (nearest(name, schemas) or known)
    if faults:
        raise invalid(faults)
    return values


def merged_inputs(inputs: object, beside: Mapping[str, Any]) -> dict[str, Any]:
    """A step's inputs, whether they came in `inputs`, in a JSON string, or beside `action`."""
    try:
        inside = {} if inputs in (None, "", "null") else from_json(inputs, dict, "an object")
    except ValueError as error:
        raise invalid({"inputs": f"{error}."}) from None
    for name, value in beside.items():
        if name in inside and inside[name] != value:
            raise invalid({excerpt(name): "was given twice, with different values."})
    return {**inside, **beside}


def example_value(name: str, schema: Schema, state: Mapping[str, Any]) -> Any:
    if schema.get("suggest") in state:
        return state[schema["suggest"]]
    if "enum" in schema:
        return schema["enum"][0]
    low, high = map(schema.get, bound_names(schema))
    if schema["type"] == "array":
        return [example_value(name, schema["items"], {})] * (low or 1)
    if schema["type"] == "string":
        return f"<{name}>".ljust(low or 0, ".")[:high]
    if schema["type"] == "boolean":
        return False
    return low if low is not None else min(1, 1 if high is None else high)


def example_inputs(schemas: Mapping[str, Schema], state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: example_value(name, schemas[name], state) for name in required_inputs(schemas)}
