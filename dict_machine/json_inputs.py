"""Inputs that a JSON Schema describes. Their values are checked, and then arrive unchanged.

Such a schema may be another server's, and may use any keyword. We check the common ones, and leave
the rest to whoever gets the value.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

from dict_machine.errors import excerpt
from ledger import brief

Schema = dict[str, Any]
Function = TypeVar("Function", bound=Callable[..., Any])

MAX_JSON_TEXT = 5_000_000  # characters in one such input, written as JSON
MAX_JSON_DEPTH = 40  # levels of nesting in it
MAX_REFERENCES = 200  # that are written out in one input's schema

PYTHON_TYPES: dict[str, tuple[type, ...]] = {
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
    "array": (list,),
    "object": (dict,),
    "null": (type(None),),
}
BOUND_NAMES = {"string": ("minLength", "maxLength"), "array": ("minItems", "maxItems")}
# The keywords that we read, each with the type that it must have. Any other form is ignored.
KEYWORD_TYPES: dict[str, Any] = {
    **dict.fromkeys(["anyOf", "oneOf", "allOf", "enum", "required"], list),
    **dict.fromkeys(["minimum", "maximum"], int | float),
    **dict.fromkeys(["minLength", "maxLength", "minItems", "maxItems"], int),
    "type": str | list,
    "$ref": str,
    "description": str,
    "properties": dict,
    "items": dict,
}


def takes(schema: Schema) -> Callable[[Function], Function]:
    """Describe all the inputs of `def action(state, /, **inputs)` with one JSON Schema.

    An optional input that the model leaves out is not among the `inputs`.
    """

    def mark(function: Function) -> Function:
        vars(function)["takes"] = schema
        return function

    return mark


def bound_names(kind: object) -> tuple[str, str]:
    return BOUND_NAMES.get(str(kind), ("minimum", "maximum"))


def bounds_text(schema: Schema) -> str:
    low, high = map(schema.get, bound_names(schema.get("type")))
    unit = {"string": " characters", "array": " items"}.get(schema.get("type", ""), "")
    if low is None:
        return "" if high is None else f"at most {high}{unit}"
    return f"at least {low}{unit}" if high is None else f"{low} to {high}{unit}"


# ---- One form for every schema -------------------------------------------------------------------


def with_each_part(schema: Schema, change: Callable[[Any], Schema]) -> Schema:
    """A copy in which every schema directly inside this one has been changed."""
    changed = dict(schema)
    for keyword in "items", "additionalProperties", "propertyNames", "contains", "not":
        if isinstance(schema.get(keyword), dict):
            changed[keyword] = change(schema[keyword])
    for keyword in "anyOf", "allOf", "prefixItems":
        if isinstance(schema.get(keyword), list):
            changed[keyword] = [change(part) for part in schema[keyword]]
    for keyword in "properties", "patternProperties":
        if isinstance(schema.get(keyword), dict):
            changed[keyword] = {name: change(part) for name, part in schema[keyword].items()}
    return changed


def referred_to(reference: str, root: Schema) -> Schema:
    """What a `$ref` points to. Nothing is fetched, so one that leads outside allows any value."""
    document, *path = reference.split("/")
    found: Any = root if document == "#" else {}
    for name in path:
        name = name.replace("~1", "/").replace("~0", "~")
        found = found.get(name) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else {}


def spelt_out(schema: object, root: Schema) -> Schema:
    """The same schema with no `$ref`, and with every choice written as `anyOf`."""
    allowance = iter(range(MAX_REFERENCES, 0, -1))

    def spell(part: object, inside: tuple[str, ...]) -> Schema:
        if not isinstance(part, dict):
            return {}
        part = {k: v for k, v in part.items() if isinstance(v, KEYWORD_TYPES.get(k, object))}
        if "$ref" in part:
            reference = part.pop("$ref")
            target = referred_to(reference, root)
            if reference in inside or not next(allowance, 0):  # A tree's schema has no end.
                target = {"type": target.get("type")}
            return spell(target | part, (*inside, reference))
        if len(part.get("allOf", [])) == 1:
            return spell(spell(part.pop("allOf")[0], inside) | part, inside)
        for keyword in "$schema", "$defs", "definitions", "discriminator":
            part.pop(keyword, None)
        if "required" in part:
            part["required"] = [name for name in part["required"] if isinstance(name, str)]
        if "oneOf" in part:
            part["anyOf"] = part.pop("oneOf")
        if isinstance(part.get("type"), list):
            notes = {key: part.pop(key) for key in ("description", "default") if key in part}
            part = notes | {"anyOf": [part | {"type": kind} for kind in part["type"]]}
        return with_each_part(part, lambda inner: spell(inner, inside))

    return spell(schema, ())


def properties_of(root: Schema) -> dict[str, Schema]:
    """The inputs that an object's schema lists. One that only some choices need is optional."""
    whole = referred_to(root["$ref"], root) | root if "$ref" in root else root
    listed = {name: spelt_out(part, root) for name, part in (whole.get("properties") or {}).items()}
    for keyword in "allOf", "anyOf", "oneOf":
        for choice in whole.get(keyword, []):
            for name, part in spelt_out(choice, root).get("properties", {}).items():
                if listed.setdefault(name, part) != part:
                    listed[name] = {"anyOf": [listed[name], part]}
    required = whole.get("required") or []
    optional = {name: {"json": part, "optional": True} for name, part in listed.items()}
    return optional | {name: {"json": listed.get(name, {})} for name in required}


# ---- Checking a value ----------------------------------------------------------------------------


def has_type(value: object, kind: str) -> bool:
    if kind == "integer" and isinstance(value, float):
        return value.is_integer()
    return kind not in PYTHON_TYPES or type(value) in PYTHON_TYPES[kind]


def misfits(schema: Schema, value: Any, path: str = "") -> Iterator[str]:
    """Each way in which a value does not fit, in words that follow the input's name."""
    where = f"at {path} " if path else ""
    if value is None and schema.get("nullable"):  # As OpenAPI says it.
        return
    choices = schema.get("anyOf", [])
    if choices and all(any(misfits(choice, value, path)) for choice in choices):
        nearest = [choice for choice in choices if has_type(value, choice.get("type", ""))]
        yield from misfits((nearest or choices)[0], value, path)
    if not has_type(value, schema.get("type", "")):
        yield f"{where}must be of the type {schema['type']}"
        return
    if value not in schema.get("enum", [value]):
        yield f"{where}must be one of {brief(schema['enum'], 500)}"
    if schema.get("type") in ("string", "array", "integer", "number"):
        size = len(value) if isinstance(value, str | list) else value
        low, high = bound_names(schema["type"])
        if not schema.get(low, size) <= size <= schema.get(high, size):
            yield f"{where}must be {bounds_text(schema)}"
    if isinstance(value, list) and "items" in schema and "prefixItems" not in schema:
        for number, item in enumerate(value):
            yield from misfits(schema["items"], item, f"{path}[{number}]")
    if isinstance(value, dict):
        for key in schema.get("required", []):
            if key not in value:
                yield f"{where}must have {key!r}"
        others = True if "patternProperties" in schema else schema.get("additionalProperties")
        for key, item in value.items():
            part = schema.get("properties", {}).get(key, others)
            if part is False:
                yield f"{where}must not have {excerpt(key)!r}"
            elif isinstance(part, dict):
                yield from misfits(part, item, f"{path}.{excerpt(key)}")


def plain_copy(value: object) -> Any:
    """The value as the ledger will give it back, if it is within the limits."""
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        nested = [item for item in level if isinstance(item, dict | list | tuple)]
        if any(not isinstance(key, str) for it in nested if isinstance(it, dict) for key in it):
            raise ValueError("must have only text as keys")
        level = [part for it in nested for part in (it.values() if isinstance(it, dict) else it)]
    if nested:
        raise ValueError(f"is nested more than {MAX_JSON_DEPTH} deep")
    try:
        text = json.dumps(value, allow_nan=False, ensure_ascii=False, separators=(",", ":"))
        text.encode()
    except (TypeError, ValueError):
        raise ValueError("must be JSON, with no NaN, infinity or lone surrogate") from None
    if len(text) > MAX_JSON_TEXT:
        raise ValueError(f"must have at most {MAX_JSON_TEXT:,} characters as JSON")
    return json.loads(text)


def checked_json(schema: Schema, value: object) -> Any:
    """The value, or a ValueError that says what it must be."""
    value = plain_copy(value)
    fault = next(misfits(schema, value), None)
    if fault and isinstance(value, str):  # Models quote numbers, and wrap objects in strings.
        with suppress(json.JSONDecodeError, RecursionError):
            meant = plain_copy(json.loads(value))
            if isinstance(meant, dict | list) or not any(misfits(schema, meant)):
                value, fault = meant, next(misfits(schema, meant), None)
    if fault:
        raise ValueError(fault)
    return value


# ---- What a client is shown ----------------------------------------------------------------------


def for_any_client(schema: Schema) -> Schema:
    """A schema that is spelt out, less the forms that some clients and model APIs reject."""
    shown = dict(schema)
    shown.pop("nullable", None)
    if shown.get("default", "") is None:
        del shown["default"]
    choices = [choice for choice in shown.pop("anyOf", []) if choice.get("type") != "null"]
    if len(choices) == 1:
        return for_any_client(choices[0] | shown)
    if choices:
        shown["anyOf"] = choices
    allowed = [choice for choice in shown.pop("enum", []) if choice is not None]
    if not all(isinstance(choice, str) for choice in allowed):
        words = f"One of {json.dumps(allowed)}. {shown.get('description', '')}"
        shown["description"] = words.strip()
    elif allowed:
        shown["enum"] = allowed
    if shown.get("type") == "array":
        shown.setdefault("items", {})
    return with_each_part(shown, for_any_client)
