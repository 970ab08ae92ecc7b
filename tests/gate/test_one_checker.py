"""Every value is converted, defaults too, and then one checker judges it by its own JSON type."""

import json
from typing import Annotated, Any, Literal, TypedDict

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dict_machine import START, Input, Machine, Refusal, takes
from dict_machine.inputs import checked_inputs, example_inputs
from dict_machine.schemas import input_schemas

REFUSED = "refused"


def arrives(annotation, *value, **default):
    """What an action gets for a parameter with this annotation, as JSON text."""

    def action(state, it): ...

    action.__annotations__["it"] = annotation
    action.__defaults__ = tuple(default.values())
    try:
        return json.dumps(checked_inputs(input_schemas(action), dict(zip(["it"], value)))["it"])  # noqa: B905
    except Refusal:
        return REFUSED


def arrives_in_an_object(annotation, value):
    got = arrives(TypedDict("Holder", {"it": annotation}), {"it": value})
    return got if got == REFUSED else json.dumps(json.loads(got)["it"])


def with_schema(schema):
    return Annotated[Any, Input(schema=schema)]


def bounded(annotation):
    return Annotated[annotation, Input(minimum=1, maximum=3)]


SCALARS = st.sampled_from([str, int, float, bool, Literal["a", "oat_milk"], Literal[1, 2]])
ANNOTATIONS = st.recursive(
    SCALARS | st.sampled_from([str, int, float, int | str]).map(bounded),
    lambda inner: st.one_of(
        inner.map(lambda kind: kind | None),
        inner.map(lambda kind: list[kind]),
        inner.map(lambda kind: bounded(list[kind] | None)),
    ),
    max_leaves=3,
)
# Blank text is left out: it is refused as a whole input, but is a value inside an object.
WORDS = st.sampled_from(["a", "Oat Milk", "true", "2", " 2.5", "-7", "long text", "[1]", '["a"]'])
NUMBERS = st.integers(-2, 5) | st.sampled_from([0.5, 2.0, 3.5, 5000, -5000])
VALUES = st.recursive(WORDS | NUMBERS | st.booleans() | st.none(), st.lists, max_leaves=5)


@settings(max_examples=300)
@given(ANNOTATIONS, VALUES)
def test_an_annotation_means_the_same_as_a_parameter_in_an_object_and_as_a_default(kind, value):
    got = arrives(kind, value)
    assert arrives_in_an_object(kind, value) == got
    if got != REFUSED:
        assert arrives(kind, default=value) == got
        assert arrives(kind, json.loads(got)) == got


def obeys(keyword, bound, value):
    """JSON Schema's own meaning of one keyword."""
    is_number = type(value) in (int, float)
    if keyword == "const":
        return value == bound and type(value) is not bool
    if keyword.endswith(("Length", "Items")):
        applies = type(value) is (str if keyword.endswith("Length") else list)
        return not applies or (len(value) >= bound if "min" in keyword else len(value) <= bound)
    return (
        not is_number
        or {
            "minimum": value >= bound,
            "maximum": value <= bound,
            "exclusiveMinimum": value > bound,
            "exclusiveMaximum": value < bound,
        }[keyword]
    )


KEYWORDS = "const minimum maximum exclusiveMinimum exclusiveMaximum minLength maxLength minItems"
EVERY_TYPE = ["string", "number", "boolean", "array", "null"]
PLACES = {
    "alone": lambda rule: rule,
    "beside several types": lambda rule: rule | {"type": EVERY_TYPE},
    "beside choices": lambda rule: rule | {"anyOf": [{"type": kind} for kind in EVERY_TYPE]},
    "in a choice": lambda rule: {"oneOf": [rule, {"type": "object"}]},
    "in one of two parts": lambda rule: {"allOf": [{"description": "Any"}, rule]},
    "by reference": lambda rule: {"$ref": "#/$defs/rule", "$defs": {"rule": rule}},
}


@settings(max_examples=300)
@given(
    st.sampled_from([*KEYWORDS.split(), "maxItems"]),
    st.integers(0, 3),
    st.sampled_from(list(PLACES)),
    st.sampled_from(["items", "prefixItems"]),
    VALUES,
)
def test_a_bound_is_applied_wherever_it_stands(keyword, bound, place, holder, value):
    schema = PLACES[place]({keyword: bound})
    definitions = {"$defs": schema.pop("$defs", {})}
    outer = {holder: schema if holder == "items" else [schema]} | definitions
    expected = json.dumps([value]) if obeys(keyword, bound, value) else REFUSED
    assert arrives(with_schema(outer), [value]) == expected


@pytest.mark.parametrize(
    ("schema", "wrong", "right"),
    [
        ({"maximum": 9}, 5000, 3),
        ({"anyOf": [{"type": "integer"}, {"type": "null"}], "maximum": 9}, 5000, 3),
        ({"type": "number", "exclusiveMinimum": 0}, -5000, 20),
        ({"type": "number", "minimum": 0, "exclusiveMinimum": True}, 0, 20),
        ({"type": "number", "const": 20}, 99, 20),
        ({"enum": [0, 1, 2]}, True, 1),
        ({"maxProperties": 1}, {"a": 1, "b": 2}, {"a": 1}),
        ({"propertyNames": {"maxLength": 1}}, {"ab": 1}, {"a": 1}),
        ({"allOf": [{"maximum": 9}], "maximum": 9999}, 5000, 3),
        ({"$ref": "#/$defs/n", "$defs": {"n": {"maximum": 9}}, "maximum": 9999}, 5000, 3),
        ({"anyOf": [{"maximum": 9}], "oneOf": [{"type": "number"}]}, 5000, 3),
        ({"maximum": 9, "items": {"$ref": "#"}}, [[[5000]]], [[[3]]]),
        ({"type": "string", "pattern": r"^\p{L}+$"}, 1, "1"),
    ],
)
def test_what_the_model_is_shown_is_applied(schema, wrong, right):
    assert arrives(with_schema(schema), wrong) == REFUSED
    assert arrives(with_schema(schema), right) == json.dumps(right)


class Tree(TypedDict):
    cups: Annotated[int, Input(maximum=9)]
    more: "Tree | None"


def tree(depth, cups):
    return {"cups": 1, "more": tree(depth - 1, cups)} if depth else {"cups": cups, "more": None}


def test_an_annotation_holds_at_every_level_of_a_tree():
    assert arrives(Tree, tree(30, "3")) == json.dumps(tree(30, 3))
    assert arrives(Tree, tree(30, 5000)) == arrives(Tree, tree(900, 3)) == REFUSED


def test_a_value_is_not_converted_to_escape_the_bound_of_its_own_type():
    assert arrives(Annotated[int | str, Input(maximum=9)], 5000) == REFUSED


def test_every_part_of_a_whole_schema_applies():
    parts = [{"properties": {"n": rule}} for rule in ({"type": "integer"}, {"maximum": 9})]
    schemas = input_schemas(takes({"allOf": parts})(lambda state, /, **inputs: {}))
    with pytest.raises(Refusal, match="at most 9"):
        checked_inputs(schemas, {"n": 5000})


def test_a_default_is_converted_as_a_sent_value_is():
    assert arrives(float, default=100) == arrives(float, 100) == "100.0"


def test_a_choice_called_none_is_a_choice(home):
    def insure(state, cover_id: Literal["none", "full"] = "full"):
        return {"cover": cover_id}

    with Machine("cover", {START: ["insure"], "insure": []}, [insure]).open(home) as gate:
        sent = {"cover_id": "none"}, {"cover_id": "None"}, {"cover_id": "null"}, {}
        covers = [gate.step("insure", inputs)["state"]["cover"] for inputs in sent]
    assert covers == ["none", "none", "full", "full"]


@pytest.mark.parametrize("empty", ["", None])
def test_an_input_with_its_own_schema_is_never_left_out_for_the_model(empty):
    rule = {"type": "string", "minLength": 1}
    archive = takes({"properties": {"customer": rule}})(lambda state, /, **inputs: {})
    with pytest.raises(Refusal, match="customer: must be"):
        checked_inputs(input_schemas(archive), {"customer": empty})
    assert arrives(with_schema(rule), empty, default="everybody") == REFUSED


@pytest.mark.parametrize("rule", [{"exclusiveMinimum": 5}, {"const": 7}, {"maximum": -2}])
def test_the_example_in_a_hint_fits(rule):
    action = takes({"properties": {"n": rule | {"type": "number"}}, "required": ["n"]})
    schemas = input_schemas(action(lambda state, n: {}))
    assert checked_inputs(schemas, example_inputs(schemas, {}))
