"""From what a model sent to the values of an action's inputs: convert each, and then check it.

Models quote numbers, wrap objects in strings and fill unused inputs with null. What has one clear
meaning is converted. Then `misfits` alone judges the value, and a refusal names every fault.

A plain input is a text, a number, a boolean or a list of one of these, and is its own JSON Schema.
Any other input keeps its JSON Schema under the key "json".
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from itertools import islice
from typing import Any

from dict_machine.errors import excerpt, invalid, nearest
from dict_machine.text import brief
from dict_machine.values import MAX_INTEGER, levels_of, same_json

Schema = dict[str, Any]

MAX_TEXT = 100_000  # characters in a plain text
MAX_ITEMS = 1_000  # items in a plain list
MAX_JSON_TEXT = 5_000_000  # characters in any other input, written as JSON
MAX_JSON_DEPTH = 40  # levels of nesting in it

VERBATIM = "x-verbatim"  # It marks a JSON Schema that an author gave, whose value is not altered.
RECURSION = "x-recursion"  # Where a tree's schema stops, this function gives the next level.
NAME_INPUT: Schema = {"type": "string", "default": None, "maxLength": 200}  # a session, or a key

# Gemini CLI, Cline, n8n, Letta and OpenHands add these to every call, by themselves.
CLIENT_KEYS = {"wait_for_previous", "task_progress", "toolCallId", "chatInput"}
CLIENT_KEYS |= {"request_heartbeat", "inner_thoughts", "security_risk"}
N8N_KEYS = {"sessionId", "action"}  # Without n8n's other keys beside them, these are mistakes.


# ---- Converting: a value with no clear meaning is left as it is, for the checker -----------------

NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


def as_string(value: Any) -> Any:
    return str(value) if type(value) is int and abs(value) <= MAX_INTEGER else value


def as_number(value: Any) -> Any:
    if isinstance(value, str) and len(value) < 100 and NUMBER.fullmatch(value.strip()):
        value = int(value) if value.strip(" +-").isdigit() else float(value)
    return float(value) if has_type(value, "number") and abs(value) <= MAX_INTEGER else value


def as_integer(value: Any) -> Any:
    number = as_number(value)
    return int(number) if has_type(number, "integer") and abs(number) <= MAX_INTEGER else number


def as_boolean(value: Any) -> Any:
    word = value.strip().lower() if isinstance(value, str) else ""
    return {"true": True, "false": False}.get(word, value)


def unwrap_json(value: Any) -> Any:
    """The list or the object that a model has wrapped in a string."""
    if not (isinstance(value, str) and value.lstrip().startswith(("[", "{"))):
        return value
    if len(value) > MAX_JSON_TEXT:
        raise ValueError(f"must have at most {MAX_JSON_TEXT:,} characters")
    try:
        return json.loads(value)
    except RecursionError:
        raise ValueError(f"is nested more than {MAX_JSON_DEPTH} deep") from None
    except ValueError as error:
        raise ValueError(f"is malformed JSON ({error})") from None


def as_choice(value: Any, choices: Sequence[Any]) -> Any:
    def loosely(word: object) -> object:
        return re.sub(r"[\s_-]+", "_", word.strip().lower()) if isinstance(word, str) else word

    if value in choices:
        return value
    matches = [choice for choice in choices if loosely(choice) == loosely(value)]
    return matches[0] if len(matches) == 1 else value


def as_verbatim(schema: Schema, value: Any) -> Any:
    """The value itself, unless it is text that fits only when it is read as JSON."""
    if isinstance(value, str) and not fits(schema, value):
        with suppress(ValueError, RecursionError):
            meant = json.loads(value)
            if isinstance(meant, dict | list) or fits(schema, meant):
                return meant
    return value


CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "string": as_string,
    "integer": as_integer,
    "number": as_number,
    "boolean": as_boolean,
    "array": unwrap_json,
    "object": unwrap_json,
}


def closest_choices(schema: Schema, value: Any) -> list[Schema]:
    """The choices under `anyOf` that have the value's own type, or else all of them."""
    choices: list[Schema] = schema.get("anyOf", [])
    if value is None:  # A choice of any type may be nullable.
        return choices
    return [choice for choice in choices if has_type(value, choice.get("type", ""))] or choices


def convert(schema: Schema, value: Any) -> Any:
    """The value that the model meant, in the Python type that the annotation names."""
    if VERBATIM in schema:
        return as_verbatim(schema, value)
    if RECURSION in schema and isinstance(value, dict | list):
        return convert(schema[RECURSION](), value)
    for choice in closest_choices(schema, value):
        with suppress(ValueError):
            if fits(choice, meant := convert(choice, value)):
                return meant
    if schema.get("type") in CONVERTERS:
        value = CONVERTERS[schema["type"]](value)
    if "enum" in schema:
        return as_choice(value, schema["enum"])
    if isinstance(value, list) and schema.get("items"):
        return [convert(schema["items"], item) for item in value]
    if isinstance(value, dict) and "additionalProperties" in schema:
        return {key: convert(field_schema(schema, key) or {}, it) for key, it in value.items()}
    return value


# ---- Checking: each keyword applies to the values of its own JSON type ---------------------------

JSON_TYPES: dict[str, tuple[Any, str]] = {
    "string": (str, "text"),
    "boolean": (bool, "true or false"),
    "number": (int | float, "a finite number"),
    "integer": (int | float, "a whole number"),
    "array": (list, "a list"),
    "object": (dict, "an object"),
    "null": (type(None), "null"),
}
BOUNDS = {  # The keywords for the least and the most, and what they count.
    "number": ("minimum", "maximum", ""),
    "string": ("minLength", "maxLength", " characters"),
    "array": ("minItems", "maxItems", " items"),
    "object": ("minProperties", "maxProperties", " fields"),
}
BOUND_NAMES = {name for low, high, _ in BOUNDS.values() for name in (low, high)}
BOUND_NAMES |= {"exclusiveMinimum", "exclusiveMaximum"}


def has_type(value: Any, kind: str) -> bool:
    if kind not in JSON_TYPES:
        return True
    if isinstance(value, bool):  # To Python it is a number too.
        return kind == "boolean"
    if isinstance(value, float) and kind in ("number", "integer"):
        return math.isfinite(value) if kind == "number" else value.is_integer()
    return isinstance(value, JSON_TYPES[kind][0])


def bound_names(kind: str) -> tuple[str, str]:
    return BOUNDS.get(kind, BOUNDS["number"])[:2]


def bounds_of_kind(schema: Schema, kind: str) -> Iterator[str]:
    low, high, unit = BOUNDS[kind]
    words = {low: "at least", high: "at most"}
    if low in schema and high in schema:
        words = {}
        yield f"{schema[low]} to {schema[high]}{unit}"
    if kind == "number":
        words |= {"exclusiveMinimum": "more than", "exclusiveMaximum": "less than"}
    yield from (f"{word} {schema[name]}{unit}" for name, word in words.items() if name in schema)


def bounds_text(schema: Schema) -> str:
    return ", ".join(words for kind in BOUNDS for words in bounds_of_kind(schema, kind))


def is_within_bounds(schema: Schema, kind: str, value: Any) -> bool:
    low, high = bound_names(kind)
    size = value if kind == "number" else len(value)
    above = schema.get("exclusiveMinimum", -math.inf)
    below = schema.get("exclusiveMaximum", math.inf)
    if kind == "number" and not above < value < below:
        return False
    return bool(schema.get(low, size) <= size <= schema.get(high, size))


def field_schema(schema: Schema, key: str) -> Schema | None:
    """The schema for one key of an object, or None if that key is not allowed."""
    others = "patternProperties" in schema or schema.get("additionalProperties")
    found = schema.get("properties", {}).get(key, others)
    if found is False:
        return None
    return found if isinstance(found, dict) else {}


def choices_text(choices: Sequence[Any]) -> str:
    return ", ".join(choice if isinstance(choice, str) else brief(choice) for choice in choices)


def misfits(schema: Schema, value: Any, path: str = "") -> Iterator[str]:
    """Each way in which a value does not fit, in words that follow the input's name.

    A keyword that is not read here, such as `pattern`, is left to whoever gets the value.
    """
    where = f"at {path} " if path else ""
    if value is None and schema.get("nullable"):
        return
    if not has_type(value, schema.get("type", "")):
        yield f"{where}must be {JSON_TYPES[schema['type']][1]}"
        return
    for part in schema.get("allOf", []):
        yield from misfits(part, value, path)
    if RECURSION in schema:
        yield from misfits(schema[RECURSION](), value, path)
    faults = [next(misfits(choice, value, path), "") for choice in closest_choices(schema, value)]
    if faults and all(faults):
        yield faults[0]
    if "enum" in schema and not any(same_json(choice, value) for choice in schema["enum"]):
        yield f"{where}must be one of {choices_text(schema['enum'])}"
    if "const" in schema and not same_json(schema["const"], value):
        yield f"{where}must be {brief(schema['const'], 500)}"
    for kind in () if BOUND_NAMES.isdisjoint(schema) else BOUNDS:
        if has_type(value, kind) and not is_within_bounds(schema, kind, value):
            yield f"{where}must be {', '.join(bounds_of_kind(schema, kind))}"
    if isinstance(value, list):
        leading = schema.get("prefixItems", [])
        for number, item in enumerate(value if leading or schema.get("items") else ()):
            part = leading[number] if number < len(leading) else schema.get("items", {})
            yield from misfits(part, item, f"{path}[{number}]")
    if isinstance(value, dict):
        for key in schema.get("required", []):
            if key not in value:
                yield f"{where}must have {key!r}"
        for key, item in value.items():
            part = field_schema(schema, key)
            if part is None or not fits(schema.get("propertyNames", {}), key):
                yield f"{where}must not have {excerpt(key)!r}"
            elif part:
                yield from misfits(part, item, f"{path}.{excerpt(key)}")


def fits(schema: Schema, value: Any) -> bool:
    return not (schema and any(misfits(schema, value)))


def check_plain_limits(value: Any, may_be_blank: bool) -> None:
    if isinstance(value, list):
        if len(value) > MAX_ITEMS:
            raise ValueError(f"must have at most {MAX_ITEMS:,} items")
        for item in value:
            check_plain_limits(item, may_be_blank=False)
    elif isinstance(value, str):
        if len(value) > MAX_TEXT:
            raise ValueError(f"must have at most {MAX_TEXT:,} characters")
        if not (may_be_blank or any(char.isprintable() and not char.isspace() for char in value)):
            raise ValueError("must not be blank")
        if re.search("[\ud800-\udfff]", value):
            raise ValueError("must not hold a lone surrogate, which is half a character")
    elif value is not None and abs(value) > MAX_INTEGER:
        raise ValueError(f"must be a finite number, within {MAX_INTEGER:,} of zero")


def json_copy(value: object) -> Any:
    """The value as the ledger will give it back, if it is within the limits."""
    for depth, level in enumerate(levels_of(value), 1):
        if depth > MAX_JSON_DEPTH:
            raise ValueError(f"is nested more than {MAX_JSON_DEPTH} deep")
        if any(not isinstance(key, str) for it in level if isinstance(it, dict) for key in it):
            raise ValueError("must have only text as keys")
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
        text.encode()
    except (TypeError, ValueError):
        raise ValueError("must be JSON, with no NaN, infinity or lone surrogate") from None
    if len(text) > MAX_JSON_TEXT:
        raise ValueError(f"must have at most {MAX_JSON_TEXT:,} characters as JSON")
    return json.loads(text)


def json_rules(schema: Schema) -> Schema:
    rules: Schema = schema.get("json", schema)
    return rules


def checked_value(schema: Schema, value: object) -> Any:
    """One input's value as the action wants it, or a ValueError that says what it must be."""
    rules, is_plain = json_rules(schema), "json" not in schema
    try:
        value = convert(rules, value) if is_plain else json_copy(convert(rules, value))
        for fault in misfits(rules, value):
            raise ValueError(fault)
    except RecursionError:
        raise ValueError(f"is nested more than {MAX_JSON_DEPTH} deep") from None
    if is_plain:  # "" is allowed beside a default, since it is the only way to ask for no text.
        check_plain_limits(value, may_be_blank=value == "" and "default" in schema)
    return value


# ---- All the inputs of a call --------------------------------------------------------------------


def required_inputs(schemas: Mapping[str, Schema]) -> list[str]:
    """An input with a "default" gets that if it is left out. An "optional" one stays left out."""
    return [name for name, schema in schemas.items() if not {"default", "optional"} & schema.keys()]


def is_absent(name: str, value: object) -> bool:
    """Whether this is how a model fills an optional input that it has no use for."""
    if isinstance(value, str) and re.fullmatch(r"(.*_)?id|session|idempotency_key", name):
        return value.strip().lower() in ("", "null", "none")
    return value in (None, "")


def means_default(name: str, schema: Schema, value: object) -> bool:
    """Whether a null or a "" stands for the input's default, and is not a value of its own."""
    rules = json_rules(schema)
    if VERBATIM in rules or not is_absent(name, value):
        return False
    if value is None or "json" in schema or "enum" in rules:
        return not fits(rules, convert(rules, value))
    return not (schema["default"] and rules["type"] in ("string", "array"))


def recorded_value(schema: Schema, value: object) -> Any:
    """A value that has passed its check before, as the action wants it today."""
    with suppress(ValueError):
        return convert(json_rules(schema), value)
    return value


def stray_input_advice(name: str, schemas: Mapping[str, Schema], owners: Mapping[str, str]) -> str:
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
        if "default" in schema and (name not in given or means_default(name, schema, value)):
            values[name] = recorded_value(schema, schema["default"])
        elif name in given and (value is not None or {"json", "default"} & schema.keys()):
            try:
                values[name] = checked_value(schema, value)
            except ValueError as error:
                faults[name] = f"{error}; got {brief(excerpt(value))}."
        elif "enum" in schema:
            faults[name] = f"is required for this action: one of {choices_text(schema['enum'])}."
        elif "optional" not in schema:
            faults[name] = "is required."
    ignored = CLIENT_KEYS | (N8N_KEYS if {"toolCallId", "chatInput"} & given.keys() else set())
    strays = (name for name in given if name not in schemas and name not in ignored)
    for name in islice((excerpt(str(name)) for name in strays if given[name] is not None), 20):
        faults[name] = "is not an input." + stray_input_advice(name, schemas, owners or {})
    if faults:
        raise invalid(faults)
    return values


def merged_inputs(inputs: object, beside: Mapping[str, Any]) -> dict[str, Any]:
    """A step's inputs, whether they came in `inputs`, in a JSON string, or beside `action`."""
    try:
        unwrapped = {} if inputs in (None, "", "null") else unwrap_json(inputs)
    except ValueError as error:
        raise invalid({"inputs": f"{error}."}) from None
    if not isinstance(unwrapped, dict):
        raise invalid({"inputs": "must be an object."})
    merged = dict(unwrapped)
    for name, value in beside.items():
        if merged.get(name) is None:
            merged[name] = value
        elif value not in (None, merged[name]) and name not in CLIENT_KEYS:
            raise invalid({excerpt(name): "was given twice, with different values."})
    return merged


# ---- Examples, for a hint that spells out a call -------------------------------------------------


def example_value(name: str, schema: Schema) -> Any:
    if schema.get("anyOf"):
        return example_value(name, schema["anyOf"][0])
    if "const" in schema or schema.get("enum"):
        return schema["const"] if "const" in schema else schema["enum"][0]
    kind = schema.get("type", "string")
    low, high = map(schema.get, bound_names(kind))
    if kind == "object":
        fields = schema.get("properties", {})
        return {key: example_value(key, fields.get(key, {})) for key in schema.get("required", [])}
    if kind == "array":
        return [example_value(name, schema.get("items", {}))] * (low or 1)
    if kind == "string":
        return f"<{name}>".ljust(low or 0, ".")[:high]
    if kind == "boolean":
        return False
    candidates = [low, 1, high, schema.get("exclusiveMinimum", 0) + 1]
    return next((n for n in candidates if n is not None and fits(schema, n)), 0)


def example_inputs(schemas: Mapping[str, Schema], state: Mapping[str, Any]) -> dict[str, Any]:
    examples = {}
    for name in required_inputs(schemas):
        made_up = example_value(name, json_rules(schemas[name]))
        examples[name] = state.get(schemas[name].get("suggest", ""), made_up)
    return examples
