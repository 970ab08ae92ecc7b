"""From a function's signature to a schema for each of its inputs, and what a client is shown."""

import inspect
import json
import math
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from types import NoneType, SimpleNamespace, UnionType
from typing import (
    Annotated,
    Any,
    Literal,
    NamedTuple,
    NotRequired,
    Required,
    TypeVar,
    Union,
    get_args,
    get_origin,
    get_type_hints,
)

from dict_machine.errors import MachineError
from dict_machine.inputs import (
    BOUNDS,
    RECURSION,
    VERBATIM,
    Schema,
    bound_names,
    checked_value,
    required_inputs,
)

Function = TypeVar("Function", bound=Callable[..., Any])

OWN_KEYWORDS = ("suggest", "nullable", VERBATIM, RECURSION)  # No client is shown these.
OUTLINE = ("type", "enum", "default", "optional")  # What a reply repeats of a JSON Schema.
PLAIN_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean"}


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


def takes(schema: Schema) -> Callable[[Function], Function]:
    """Describe all the inputs of `def action(state, /, **inputs)` with one JSON Schema.

    An optional input that the model leaves out is not among the `inputs`.
    """

    def mark(function: Function) -> Function:
        vars(function)["takes"] = schema
        return function

    return mark


# ---- From an annotation, wherever it stands ------------------------------------------------------


def with_bounds(schema: Schema, note: Input) -> Schema:
    if "anyOf" in schema:  # Each choice is measured in its own way.
        return schema | {"anyOf": [with_bounds(choice, note) for choice in schema["anyOf"]]}
    names = bound_names(schema.get("type", ""))
    pairs = zip(names, [note.minimum, note.maximum], strict=True)
    bounds = {name: bound for name, bound in pairs if bound is not None}
    kinds = (int, float) if names == bound_names("number") else (int,)
    given = list(bounds.values())
    are_numbers = all(type(bound) in kinds and math.isfinite(bound) for bound in given)
    if not (isinstance(note.description, str) and are_numbers and given == sorted(given)):
        raise TypeError('has an Input that is not like Input("text", minimum=1, maximum=9)')
    return schema | bounds


def annotated_schema(annotation: Any, notes: Iterable[object], inside: tuple[Any, ...]) -> Schema:
    inputs = []
    for note in notes:
        if not isinstance(note, str | Input):
            raise TypeError(f"has the note {note!r}, which is neither text nor an Input(...)")
        inputs.append(Input(note) if isinstance(note, str) else note)
    own = next((note.schema for note in inputs if note.schema is not None), None)
    if not isinstance(own, dict | None):
        raise TypeError('has a schema that is not a dict, as in {"type": "string"}')
    schema = type_schema(annotation, inside) if own is None else verbatim(spelt_out(own, own))
    for note in inputs:
        words = {"description": note.description, "suggest": note.suggest}
        schema = with_bounds(schema, note) | {name: text for name, text in words.items() if text}
    return schema


def type_schema(annotation: Any, inside: tuple[Any, ...] = ()) -> Schema:
    """An annotation as a JSON Schema. `inside` has the types around it, to stop a recursion."""
    origin, parts = get_origin(annotation), get_args(annotation)
    if annotation in inside:
        outline = {"type": "object"} if hasattr(annotation, "__required_keys__") else {}
        return outline | {RECURSION: cache(partial(type_schema, annotation))}
    if type(annotation).__name__ == "TypeAliasType":  # type Size = Literal["s", "m"]
        return type_schema(annotation.__value__, (*inside, annotation))
    if origin is Annotated:
        return annotated_schema(parts[0], parts[1:], inside)
    if origin in (Required, NotRequired):
        return type_schema(parts[0], inside)
    if origin in (Union, UnionType):
        choices = [type_schema(part, inside) for part in parts if part is not NoneType]
        schema = choices[0] if len(choices) == 1 else {"anyOf": choices}
        return schema | {"nullable": True} if NoneType in parts else schema
    if origin is Literal and len(kinds := {type(part) for part in parts}) == 1:
        return type_schema(kinds.pop()) | {"enum": list(parts)}
    if list in (annotation, origin):
        return {"type": "array", "items": type_schema(parts[0], inside) if parts else {}}
    if origin is dict and parts[:1] == (str,):
        return {"type": "object", "additionalProperties": type_schema(parts[1], inside) or True}
    if origin is dict:
        raise TypeError("has a dict whose keys are not text. Use dict[str, ...]")
    if annotation is dict:
        return {"type": "object"}
    if hasattr(annotation, "__required_keys__"):
        return typed_dict_schema(annotation, (*inside, annotation))
    if annotation in (Any, object, NoneType):
        return {"type": "null"} if annotation is NoneType else {}
    if isinstance(annotation, type) and annotation in PLAIN_TYPES:
        return {"type": PLAIN_TYPES[annotation]}
    raise TypeError(
        f"has the unsupported type {inspect.formatannotation(annotation)}. Use str, int, float,"
        " bool, Literal[...], dict, a TypedDict, a list[...] of one of these, or one of these"
        " | None"
    )


def typed_dict_schema(kind: Any, inside: tuple[Any, ...]) -> Schema:
    fields, required = get_type_hints(kind, include_extras=True), []
    for name, field in fields.items():
        mark = get_origin(field)  # Under postponed annotations, __required_keys__ misses these.
        if mark is Required or (name in kind.__required_keys__ and mark is not NotRequired):
            required.append(name)
    properties = {name: type_schema(field, inside) for name, field in fields.items()}
    closed = {"type": "object", "additionalProperties": False}
    return closed | {"properties": properties, "required": required}


def is_plain(schema: Schema) -> bool:
    item = schema.get("items", schema)
    return item.get("type") in PLAIN_TYPES.values() and VERBATIM not in schema | item


# ---- From a signature ----------------------------------------------------------------------------


def read_signature(function: Callable[..., Any], follow_wrapped: bool = True) -> inspect.Signature:
    """Its signature, even if an annotation names what is imported only for type checkers."""
    if sys.version_info >= (3, 14):
        from annotationlib import Format

        lazily = Format.FORWARDREF
        return inspect.signature(function, follow_wrapped=follow_wrapped, annotation_format=lazily)
    return inspect.signature(function, follow_wrapped=follow_wrapped)


def read_annotation(function: Callable[..., Any], parameter: inspect.Parameter) -> Any:
    holder = SimpleNamespace(__annotations__={"it": parameter.annotation})
    names = getattr(inspect.unwrap(function), "__globals__", {})
    return get_type_hints(holder, names, include_extras=True)["it"]


def check_nothing_is_bound(function: Any) -> None:
    """Refuse a partial or the like: the gate passes every input, overriding what it binds."""
    inner = read_signature(function).parameters
    while function is not None:
        outer = read_signature(function, follow_wrapped=False).parameters.values()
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
        rules = type_schema(read_annotation(function, parameter))
        schema = rules if is_plain(rules) else {"json": rules, "suggest": rules.get("suggest")}
        if rules.get("nullable"):
            schema["default"] = None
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
    parameters = [p for p in read_signature(function).parameters.values() if p.name not in hidden]
    if not parameters:
        raise MachineError(f"'{name}' must be a function that starts `def {name}(state`.")
    first, *inputs = parameters
    with suppress(TypeError, NameError):  # That is normal: State is no type for an input.
        if is_plain(type_schema(read_annotation(function, first))):
            advice = f"write `def {name}(state, {first.name}`"
            raise MachineError(f"'{name}' gets the state first: {advice}.")
    if hasattr(function, "takes"):
        return taken_schemas(function)
    return {parameter.name: parameter_schema(function, parameter) for parameter in inputs}


def taken_schemas(function: Any) -> dict[str, Schema]:
    """The inputs that @takes describes, which the function must be able to receive."""
    name = function.__name__
    try:
        schemas = object_inputs(function.takes)
    except (TypeError, AttributeError, RecursionError):
        raise MachineError(f"@takes on '{name}' needs the JSON Schema of an object.") from None
    if "effect_key" in schemas:
        raise MachineError(f"'{name}' has an input called effect_key, which is the gate's own.")
    signature = read_signature(function)
    own = ["effect_key"] if "effect_key" in signature.parameters else []
    try:
        for given in schemas, required_inputs(schemas):
            signature.bind({}, **dict.fromkeys([*given, *own]))
    except TypeError as error:
        advice = f"Write `def {name}(state, /, **inputs)`."
        raise MachineError(f"'{name}' does not fit its @takes: {error}. {advice}") from None
    return schemas


# ---- From a JSON Schema, which may be another server's and use any keyword -----------------------

MAX_REFERENCES = 200  # that are written out in one input's schema
EXCLUSIVE_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
# The keywords that we read, each with the type that it must have. Any other form is dropped.
KEYWORD_TYPES: dict[str, Any] = {
    **dict.fromkeys(["anyOf", "oneOf", "allOf", "enum", "required", "prefixItems"], list),
    **dict.fromkeys(["properties", "items", "propertyNames"], dict),
    **dict.fromkeys([name for kind in BOUNDS for name in bound_names(kind)], int),
    **dict.fromkeys([*EXCLUSIVE_BOUNDS, *EXCLUSIVE_BOUNDS.values()], int | float),
    "type": str | list,
    "$ref": str,
    "description": str,
    RECURSION: Callable,
}


def verbatim(schema: Schema) -> Schema:
    return schema | {VERBATIM: True}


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


def follow_reference(reference: str, root: Schema) -> Schema:
    """What a `$ref` points to. Nothing is fetched, so one that leads outside allows any value."""
    document, *path = reference.split("/")
    found: Any = root if document == "#" else {}
    for name in path:
        name = name.replace("~1", "/").replace("~0", "~")
        found = found.get(name) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else {}


def merge_schemas(one: Schema, other: Schema) -> Schema:
    """A schema with the rules of two. It is flat unless they share a keyword."""
    shared = one.keys() & other.keys() - {"description", "title", "default"}
    if all(one[keyword] == other[keyword] for keyword in shared):
        return one | other
    return other | {"allOf": [one, *other.get("allOf", [])]}


def spelt_out(schema: object, root: Schema) -> Schema:
    """The same schema with no `$ref`, and with every choice written as `anyOf`."""
    allowance = iter(range(MAX_REFERENCES, 0, -1))

    def spell(part: object, inside: tuple[str, ...]) -> Schema:
        if not isinstance(part, dict):
            return {}
        part = {k: v for k, v in part.items() if isinstance(v, KEYWORD_TYPES.get(k, object))}
        if "$ref" in part:
            reference = part.pop("$ref")
            target = follow_reference(reference, root)
            if reference in inside or not next(allowance, 0):  # A tree's schema has no end.
                next_level = cache(partial(spelt_out, target, root))
                target = {"type": target.get("type"), RECURSION: next_level}
            return merge_schemas(spell(target, (*inside, reference)), spell(part, inside))
        if len(part.get("allOf", [])) == 1:
            return merge_schemas(spell(part.pop("allOf")[0], inside), spell(part, inside))
        for keyword in "$schema", "$defs", "definitions", "discriminator":
            part.pop(keyword, None)
        if "required" in part:
            part["required"] = [name for name in part["required"] if isinstance(name, str)]
        for exclusive, inclusive in EXCLUSIVE_BOUNDS.items():  # Draft 4 has true or false there.
            if isinstance(part.get(exclusive), bool) and part.pop(exclusive) and inclusive in part:
                part[exclusive] = part.pop(inclusive)
        if "oneOf" in part:
            return merge_schemas(spell({"anyOf": part.pop("oneOf")}, inside), spell(part, inside))
        if isinstance(part.get("type"), list):
            notes = {key: part.pop(key) for key in ("description", "default") if key in part}
            part = notes | {"anyOf": [part | {"type": kind} for kind in part["type"]]}
        return with_each_part(part, lambda inner: spell(inner, inside))

    return spell(schema, ())


def object_inputs(root: Schema) -> dict[str, Schema]:
    """The inputs that an object's schema lists. One that only some choices need is optional."""
    whole = follow_reference(root["$ref"], root) | root if "$ref" in root else root
    listed = {name: spelt_out(part, root) for name, part in (whole.get("properties") or {}).items()}
    required = list(whole.get("required") or [])
    for part in (spelt_out(part, root) for part in whole.get("allOf", [])):
        required += part.get("required", [])
        for name, rules in part.get("properties", {}).items():
            listed[name] = merge_schemas(rules, listed.get(name, {}))
    by_choice: dict[str, Schema] = {}
    for choice in [*whole.get("anyOf", []), *whole.get("oneOf", [])]:
        for name, rules in spelt_out(choice, root).get("properties", {}).items():
            if by_choice.setdefault(name, rules) != rules:
                by_choice[name] = {"anyOf": [by_choice[name], rules]}
    listed |= {name: rules for name, rules in by_choice.items() if name not in listed}
    optional = {name: {"json": verbatim(part), "optional": True} for name, part in listed.items()}
    return optional | {name: {"json": verbatim(listed.get(name, {}))} for name in required}


# ---- What a client is shown ----------------------------------------------------------------------


def for_any_client(schema: Schema) -> Schema:
    """A schema that is spelt out, less the forms that some clients and model APIs reject."""
    shown = {name: value for name, value in schema.items() if name not in OWN_KEYWORDS}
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
