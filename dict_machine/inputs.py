"""From what a model sent to the values of an action's inputs.

Models quote numbers, wrap objects in strings and fill unused inputs with null. What has one clear
meaning is converted. The rest is refused by name, with all the faults at once.

json_inputs.py checks an input that is an object, or has a JSON Schema of its own.
"""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from difflib import get_close_matches
from itertools import islice
from typing import (
    Any,
)

from dict_machine.errors import MAX_INTEGER, excerpt, invalid, nearest
from dict_machine.json_inputs import (
    BOUND_NAMES,
    MAX_JSON_TEXT,
    Schema,
    bound_names,
    bounds_text,
    checked_json,
    misfits,
)
from ledger import brief

MAX_TEXT = 100_000  # characters in one text input
MAX_ITEMS = 1_000  # items in one list input
MAX_DEPTH = 50  # levels of nesting, in a state or an input

# Gemini CLI, Cline, n8n, Letta and OpenHands add these to every call, by themselves.
CLIENT_KEYS = {"wait_for_previous", "task_progress", "toolCallId", "chatInput"}
CLIENT_KEYS |= {"request_heartbeat", "inner_thoughts", "security_risk"}
N8N_KEYS = {"sessionId", "action"}  # Without n8n's other keys beside them, these are mistakes.
NAME_INPUT: Schema = {"type": "string", "default": None, "maxLength": 200}  # a session, or a key

NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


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
            raise ValueError(f"is nested more than {MAX_DEPTH} deep") from None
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


def checked_value(schema: Schema, value: object) -> Any:
    """The value as the action wants it, or a ValueError that says what it must be."""
    if "json" in schema:
        return checked_json(schema["json"], value)
    result = CONVERTERS[schema["type"]](value)
    if "enum" in schema:
        return as_choice(result, schema["enum"])
    size = len(result) if schema["type"] in BOUND_NAMES else result
    low, high = bound_names(schema["type"])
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


def required_inputs(schemas: Mapping[str, Schema]) -> list[str]:
    """An input with a "default" gets that if it is left out. An "optional" one stays left out."""
    return [name for name, schema in schemas.items() if not {"default", "optional"} & schema.keys()]


def is_absent(name: str, value: object) -> bool:
    """Whether this is how a model fills an optional input that it has no use for."""
    if isinstance(value, str) and re.fullmatch(r"(.*_)?id|session|idempotency_key", name):
        return value.strip().lower() in ("", "null", "none")
    return value in (None, "")


def is_meant(schema: Schema, value: object) -> bool:
    """Where an input's own JSON Schema allows null or "", that is a value like any other."""
    if "json" not in schema:
        return False
    return value not in (None, "") or not any(misfits(schema["json"], value))


def optional_value(name: str, schema: Schema, given: Mapping[str, Any]) -> Any:
    """Models fill an unused input with null or "". But where that is a value, it was meant."""
    value, default = given.get(name), schema["default"]
    is_free_text = schema.get("type") == "string" and "enum" not in schema
    if name not in given:
        return default
    if value is None:
        return None if "nullable" in schema else default
    if default and is_free_text:
        return "" if value == "" and not schema.get("minLength") else checked_value(schema, value)
    if default and schema.get("type") == "array":
        return checked_value(schema, value)
    return default if is_absent(name, value) else checked_value(schema, value)


def advice_on(name: str, schemas: Mapping[str, Schema], owners: Mapping[str, str]) -> str:
    """What to do about an input that is not one. `owners` maps others' inputs to their actions."""
    if name not in owners and (misspelt := nearest(name, schemas)):
        return misspelt
    known = f" The inputs are {', '.join(schemas)}." if schemas else " There are none."
    for meant in get_close_matches(name, owners, n=1, cutoff=0.8):
        return f"{known} Leave it out: '{meant}' goes with '{owners[meant]}', a step of its own."
    return known


def checked_inputs(
    schemas: Mapping[str, Schema], given: Mapping[str, Any], owners: Mapping[str, str] | None = None
) -> dict[str, Any]:
    """Every input, converted or defaulted. Otherwise a refusal with all the faults at once."""
    values, faults = {}, {}
    for name, schema in schemas.items():
        value = given.get(name)
        try:
            if name in given and is_meant(schema, value):
                values[name] = checked_value(schema, value)
            elif "default" in schema:
                values[name] = optional_value(name, schema, given)
            elif "optional" in schema:
                continue
            elif value is not None:
                values[name] = checked_value(schema, value)
            elif "enum" in schema:
                choices = ", ".join(map(str, schema["enum"]))
                faults[name] = f"is required for this action: one of {choices}."
            else:
                faults[name] = "is required."
        except ValueError as error:
            faults[name] = f"{error}; got {brief(excerpt(value))}."
    ignored = CLIENT_KEYS | (N8N_KEYS if {"toolCallId", "chatInput"} & given.keys() else set())
    strays = (name for name in given if name not in schemas and name not in ignored)
    for name in islice((excerpt(str(name)) for name in strays if given[name] is not None), 20):
        faults[name] = "is not an input." + advice_on(name, schemas, owners or {})
    if faults:
        raise invalid(faults)
    return values


def merged_inputs(inputs: object, beside: Mapping[str, Any]) -> dict[str, Any]:
    """A step's inputs, whether they came in `inputs`, in a JSON string, or beside `action`."""
    try:
        merged = {} if inputs in (None, "", "null") else dict(from_json(inputs, dict, "an object"))
    except ValueError as error:
        raise invalid({"inputs": f"{error}."}) from None
    for name, value in beside.items():
        if merged.get(name) is None:
            merged[name] = value
        elif value not in (None, merged[name]) and name not in CLIENT_KEYS:
            raise invalid({excerpt(name): "was given twice, with different values."})
    return merged


def example_value(name: str, schema: Schema, state: Mapping[str, Any]) -> Any:
    if schema.get("suggest") in state:
        return state[schema["suggest"]]
    if "json" in schema or schema.get("anyOf"):
        return example_value(name, schema["json"] if "json" in schema else schema["anyOf"][0], {})
    if schema.get("enum"):
        return schema["enum"][0]
    kind = schema.get("type", "string")
    low, high = map(schema.get, bound_names(kind))
    if kind == "object":
        fields = schema.get("properties", {})
        return {k: example_value(k, fields.get(k, {}), {}) for k in schema.get("required", [])}
    if kind == "array":
        return [example_value(name, schema.get("items", {}), {})] * (low or 1)
    if kind == "string":
        return f"<{name}>".ljust(low or 0, ".")[:high]
    if kind == "boolean":
        return False
    return low if low is not None else min(1, 1 if high is None else high)


def example_inputs(schemas: Mapping[str, Schema], state: Mapping[str, Any]) -> dict[str, Any]:
    return {name: example_value(name, schemas[name], state) for name in required_inputs(schemas)}
