"""An action's inputs: from its signature to a schema, and from what a model sent to a value.

Models quote numbers, wrap objects in strings and fill unused inputs with null. What has one clear
meaning is converted. The rest is refused by name, with all the faults at once.

An input that is an object, or has a JSON Schema of its own, keeps that schema under the key "json".
json_inputs.py checks its value.
"""

import inspect
import json
import math
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from difflib import get_close_matches
from functools import partial
from itertools import islice
from types import NoneType, SimpleNamespace, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    NotRequired,
    Required,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from dict_machine.errors import MAX_INTEGER, MachineError, excerpt, invalid, nearest
from dict_machine.json_inputs import (
    BOUND_NAMES,
    MAX_JSON_TEXT,
    Schema,
    bound_names,
    bounds_text,
    checked_json,
    for_any_client,
    misfits,
    properties_of,
    spelt_out,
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

OWN_KEYWORDS = ("suggest", "nullable")  # What we note in a schema, and no client is shown.
OUTLINE = ("type", "enum", "default", "optional")  # What a reply repeats of a JSON Schema.

JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}
NUMBER = re.compile(r"[+-]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][+-]?[0-9]+)?")


class Input(NamedTuple):
    """More about an input: `qty: Annotated[int, Input("Cups", minimum=1, maximum=100)]`.

    The bounds are on a number's value, or on the length of a text or a list. `suggest` names a key
    of the state that holds a good value, for hints that spell out a whole call. `schema` is a JSON
    Schema that takes the place of the type: the value then arrives unchanged, even if it is blank.
    """

    description: str = ""
    minimum: float | None = None
    maximum: float | None = None
    suggest: str | None = None
    schema: Schema | None = None

    def __hash__(self) -> int:  # `Annotated[...] | None` needs one, and a dict has none.
        return hash(repr(self))


# ---- From a signature to a schema ----------------------------------------------------------------


def with_notes(schema: Schema, notes: Iterable[object]) -> Schema:
    for note in notes:
        note = Input(note) if isinstance(note, str) else note
        if not isinstance(note, Input):
            raise TypeError(f"has the note {note!r}, which is neither text nor an Input(...)")
        if "json" in schema:
            described = with_notes(schema["json"], [note._replace(suggest=None)])
            schema = schema | {"json": described, "suggest": note.suggest}
            continue
        kinds = (int,) if schema.get("type") in BOUND_NAMES else (int, float)
        given = [bound for bound in (note.minimum, note.maximum) if bound is not None]
        numbers = all(type(bound) in kinds and math.isfinite(bound) for bound in given)
        if not (isinstance(note.description, str) and numbers and given == sorted(given)):
            raise TypeError('has an Input that is not like Input("text", minimum=1, maximum=9)')
        bounds = dict(zip(bound_names(schema.get("type")), note[1:3], strict=True))
        extras = {"description": note.description or None, **bounds, "suggest": note.suggest}
        schema = schema | {name: value for name, value in extras.items() if value is not None}
    return schema


def is_object(annotation: Any) -> bool:
    return dict in (annotation, get_origin(annotation)) or hasattr(annotation, "__required_keys__")


def own_schema(notes: Iterable[object]) -> Schema | None:
    for note in notes:
        if isinstance(note, Input) and note.schema is not None:
            if not isinstance(note.schema, dict):
                raise TypeError('has a schema that is not a dict, as in {"type": "string"}')
            return spelt_out(note.schema, note.schema)
    return None


def json_schema_of(annotation: Any, inside: tuple[Any, ...] = ()) -> Schema:
    """The schema of an object, or of anything in one. `inside` has the TypedDicts around it."""
    if type(annotation).__name__ == "TypeAliasType":
        if annotation in inside:
            return {}
        return json_schema_of(annotation.__value__, (*inside, annotation))
    origin, parts = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        schema = own_schema(parts[1:])
        return with_notes(json_schema_of(parts[0], inside) if schema is None else schema, parts[1:])
    if origin in (Required, NotRequired):
        return json_schema_of(parts[0], inside)
    if origin in (Union, UnionType):
        return {"anyOf": [json_schema_of(part, inside) for part in parts]}
    if list in (annotation, origin):
        return {"type": "array", "items": json_schema_of(parts[0], inside) if parts else {}}
    if origin is dict and parts[:1] == (str,):
        return {"type": "object", "additionalProperties": json_schema_of(parts[1], inside) or True}
    if annotation is dict or annotation in inside:
        return {"type": "object"}
    if origin is dict:
        raise TypeError("has a dict whose keys are not text. Use dict[str, ...]")
    if is_object(annotation):
        return typed_dict_schema(annotation, (*inside, annotation))
    if annotation is NoneType:
        return {"type": "null"}
    return {} if annotation in (Any, object) else schema_of(annotation)


def typed_dict_schema(kind: Any, inside: tuple[Any, ...]) -> Schema:
    fields, required = get_type_hints(kind, include_extras=True), []
    for name, field in fields.items():
        mark = get_origin(field)  # Under postponed annotations, __required_keys__ misses these.
        if mark is Required or (name in kind.__required_keys__ and mark is not NotRequired):
            required.append(name)
    properties = {name: json_schema_of(field, inside) for name, field in fields.items()}
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": properties, "required": required}


def schema_of(annotation: Any) -> Schema:
    if type(annotation).__name__ == "TypeAliasType":  # type Size = Literal["s", "m"]
        return schema_of(annotation.__value__)
    origin, parts = get_origin(annotation), get_args(annotation)
    if is_object(annotation) or (origin is Annotated and own_schema(parts[1:]) is not None):
        return {"json": json_schema_of(annotation)}
    if origin is Annotated:
        return with_notes(schema_of(parts[0]), parts[1:])
    if origin in (Union, UnionType) and len(parts) == 2 and NoneType in parts:
        [kind] = [part for part in parts if part is not NoneType]
        return schema_of(kind) | {"default": None, "nullable": True}
    if origin is Literal and len(kinds := {type(part) for part in parts}) == 1:
        return schema_of(kinds.pop()) | {"enum": list(parts)}
    if origin is list and parts:
        items = schema_of(parts[0])
        if "json" in items:
            return {"json": json_schema_of(annotation)}
        if items["type"] != "array":
            return {"type": "array", "items": items}
    if isinstance(annotation, type) and annotation in JSON_TYPES:
        return {"type": JSON_TYPES[annotation]}
    raise TypeError(
        f"has the unsupported type {inspect.formatannotation(annotation)}. Use str, int, float,"
        " bool, Literal[...], dict, a TypedDict, a list[...] of one of these, or one of these"
        " | None"
    )


def signature_of(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    """Its signature, even if an annotation names what is imported only for type checkers."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        lazily = Format.FORWARDREF
        return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=lazily)
    return inspect.signature(function, follow_wrapped=follow_wrapped)


def annotation_of(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
    names = getattr(inspect.unwrap(function), "__globals__", {})
    return get_type_hints(holder, names, include_extras=True)["it"]


def check_nothing_is_bound(function: Any) -> None:
    """The gate passes every input, with the inner function's defaults, over any that was bound."""
    inner = signature_of(function).parameters
    while function is not None:
        outer = signature_of(function, follow_wrapped=False).parameters.values()
        shared = [p for p in outer if p.name in inner and p.default is not p.empty]
        rebinds = any(parameter.default != inner[parameter.name].default for parameter in shared)
        if rebinds or isinstance(function, partial):
            raise MachineError(
                f"{getattr(function, '__name__', 'An action')} is a partial, or a wrapper with"
                " other defaults, and what it binds would be lost. Write a `def` that calls it."
            )
        function = getattr(function, "__wrapped__", None)


def parameter_schema(function: Callable[..., Any], parameter: inspect.Parameter) -> Schema:
    where = f"The input '{parameter.name}' of '{function.__name__}'"
    if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
        raise MachineError(f"{where} must be an ordinary named parameter.")
    if parameter.annotation is parameter.empty:
        raise MachineError(f"{where} needs a type, as in `{parameter.name}: str`.")
    if isinstance(parameter.default, Input):
        raise MachineError(f"{where} has Input as a default. Use Annotated[str, Input(...)].")
    try:
        schema = schema_of(annotation_of(function, parameter))
        if parameter.default is not parameter.empty:
            if parameter.default not in (None, "", []):
                checked_value(schema, parameter.default)
            schema["default"] = parameter.default
    except NameError as error:
        raise MachineError(f"{where} has an annotation that cannot be read: {error}.") from None
    except TypeError as error:
        raise MachineError(f"{where} {error}.") from None
    except ValueError as error:
        raise MachineError(f"{where} has a default that does not fit: it {error}.") from None
    return schema


def input_schemas(function: Callable[..., Any], hidden: Collection[str] = ()) -> dict[str, Schema]:
    """A schema for each parameter after the first."""
    name = function.__name__
    parameters = [p for p in signature_of(function).parameters.values() if p.name not in hidden]
    if not parameters:
        raise MachineError(f"'{name}' must be a function that starts `def {name}(state`.")
    first, *inputs = parameters
    with suppress(TypeError, NameError):  # As it should be: the state's type is none of an input's.
        if "json" not in schema_of(annotation_of(function, first)):
            advice = f"write `def {name}(state, {first.name}`"
            raise MachineError(f"'{name}' gets the state first: {advice}.")
    if hasattr(function, "takes"):
        return taken_schemas(function)
    return {parameter.name: parameter_schema(function, parameter) for parameter in inputs}


def taken_schemas(function: Any) -> dict[str, Schema]:
    """The inputs that @takes describes, which the function must be able to receive."""
    name = function.__name__
    try:
        schemas = properties_of(function.takes)
    except (TypeError, AttributeError, RecursionError):
        raise MachineError(f"@takes on '{name}' needs the JSON Schema of an object.") from None
    if "effect_key" in schemas:
        raise MachineError(f"'{name}' has an input called effect_key, which is the gate's own.")
    signature = signature_of(function)
    own = ["effect_key"] if "effect_key" in signature.parameters else []
    try:
        for given in schemas, required_inputs(schemas):
            signature.bind({}, **dict.fromkeys([*given, *own]))
    except TypeError as error:
        advice = f"Write `def {name}(state, /, **inputs)`."
        raise MachineError(f"'{name}' does not fit its @takes: {error}. {advice}") from None
    return schemas


def required_inputs(schemas: Mapping[str, Schema]) -> list[str]:
    """An input with a "default" gets that if it is left out. An "optional" one stays left out."""
    return [name for name, schema in schemas.items() if not {"default", "optional"} & schema.keys()]


def shown_schema(schema: Schema) -> Schema:
    shown = {key: value for key, value in schema.items() if key not in (*OWN_KEYWORDS, "json")}
    return for_any_client(schema["json"]) | shown if "json" in schema else shown


def shown_schemas(schemas: Mapping[str, Schema]) -> dict[str, Schema]:
    """For every reply. A JSON Schema can fill pages, so only the list of tools has all of it."""
    shown = {}
    for name, schema in schemas.items():
        shown[name] = shown_schema(schema)
        if "json" in schema:
            shown[name] = {key: value for key, value in shown[name].items() if key in OUTLINE}
    return shown


# ---- From what a model sent to a value -----------------------------------------------------------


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
