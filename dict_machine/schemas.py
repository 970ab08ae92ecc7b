"""From a function's signature to a schema for each of its inputs.

An input that is an object, or has a JSON Schema of its own, keeps that schema under the key "json".
"""

import inspect
import math
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import partial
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

from dict_machine.errors import MachineError
from dict_machine.inputs import checked_value, required_inputs
from dict_machine.json_inputs import (
    BOUND_NAMES,
    Schema,
    bound_names,
    for_any_client,
    properties_of,
    spelt_out,
)

OWN_KEYWORDS = ("suggest", "nullable")  # What we note in a schema, and no client is shown.
OUTLINE = ("type", "enum", "default", "optional")  # What a reply repeats of a JSON Schema.

JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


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
