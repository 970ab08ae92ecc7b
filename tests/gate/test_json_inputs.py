"""Inputs that are objects, or have a JSON Schema: what arrives, and what a model is shown."""

import json
from pathlib import Path
from typing import Annotated, Any, Literal, NotRequired, TypedDict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dict_machine import START, Input, Machine, MachineError, Output, takes
from dict_machine.inputs import MAX_JSON_DEPTH, MAX_JSON_TEXT, checked_inputs, example_inputs
from dict_machine.serving.describe import Agent, graph_json, tool_list


class Edit(TypedDict):
    old: Annotated[str, "What to find"]
    new: str
    count: "NotRequired[Annotated[int, Input(minimum=1)]]"
    mode: NotRequired[Literal["word", "line"] | None]


class Tree(TypedDict):
    children: list["Tree"]


def echo(
    state,
    meta: dict | None = None,
    edits: Annotated[list[Edit], Input("In order", maximum=2)] | None = None,
    scores: dict[str, float] | None = None,
    tree: Tree | None = None,
    text: Annotated[str, Input(schema={"type": "string"})] | None = None,
):
    inputs = {"meta": meta, "edits": edits, "scores": scores, "tree": tree, "text": text}
    return {name: value for name, value in inputs.items() if value is not None}


NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/Node"}, "n": {"enum": [1, 2]}}}
AWKWARD = {
    "$defs": {"Node": NODE},
    "properties": {
        "content": {"type": "string"},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}], "default": None},
        "lines": {"type": "integer", "default": 3, "maximum": 9},
        "node": {"anyOf": [{"$ref": "#/$defs/Node"}, {"type": "null"}], "description": "A chain"},
        "id": {"type": ["string", "integer", "null"]},
        "tags": {"type": "array"},
        "shape": {"oneOf": [{"type": "boolean"}, {"type": "array", "items": {"type": "number"}}]},
        "anything": True,
    },
    "required": ["content"],
}


@takes(AWKWARD)
def raw(state, /, **inputs: Any):
    return inputs


def machine_of(*actions):
    reads = [action.__name__ for action in actions]
    return Machine("json-agent", {START: []}, actions, reads=reads)


MACHINE = machine_of(echo, raw)


@pytest.fixture
def gate(home):
    with MACHINE.open(home) as gate:
        yield gate


def nested(depth):
    return {"a": nested(depth - 1)} if depth else 0


UNCHANGED = [
    ("echo", {"meta": {"": "", "blank": "\n", "none": None, "digits": "7", "list": [[], {}]}}),
    ("echo", {"meta": {}, "edits": [], "text": ""}),
    ("echo", {"edits": [{"old": " ", "new": ""}, {"old": "a", "new": "b", "mode": None}]}),
    ("echo", {"scores": {"a": 1.0, "b": 0.5}, "tree": {"children": [{"children": []}]}}),
    ("echo", {"meta": nested(MAX_JSON_DEPTH)}),
    ("raw", {"content": "\n"}),
    ("raw", {"content": "", "note": "", "id": "null", "anything": ""}),
    ("raw", {"content": '{"a": 1}', "note": None, "node": None, "id": "7"}),
    ("raw", {"content": "é\0\r\n" * 100_000, "tags": list(range(5000))}),
    ("raw", {"content": "x", "node": {"next": {"next": {"n": 1}}}, "shape": [1, 2.5]}),
]


@pytest.mark.parametrize(("action", "inputs"), UNCHANGED, ids=range(len(UNCHANGED)))
def test_a_value_arrives_unchanged_and_what_is_left_out_stays_out(gate, action, inputs):
    arrived = gate.step(action, inputs)["output"]
    assert json.dumps(arrived, sort_keys=True) == json.dumps(inputs, sort_keys=True)


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@given(JSON)
def test_any_json_passes_a_schema_that_allows_it(value):
    inputs = {"content": "", "anything": value}
    assert repr(checked_inputs(MACHINE.schemas["raw"], inputs)) == repr(inputs)


KEYWORDS = "type items properties required anyOf oneOf allOf enum $ref minimum description const"
SCHEMAS = st.recursive(
    st.sampled_from([None, True, 1, "#", "string", "array", "object", "integer", "null"]),
    lambda inner: (
        st.lists(inner, max_size=2) | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner)
    ),
    max_leaves=8,
)


@pytest.mark.slow
@given(SCHEMAS, JSON)
def test_no_schema_however_odd_crashes_a_description_or_a_check(gate, schema, value):
    @takes({"properties": {"it": schema}, "required": ["it"]})
    def odd(state, it): ...

    machine = machine_of(odd)
    assert shown_tools(machine, True)["odd"]["inputSchema"]["required"] == ["it"]
    assert list(example_inputs(machine.schemas["odd"], {})) == ["it"]
    reply = type(gate)(machine, gate.ledger).step("odd", {"it": value})
    assert reply.get("error") in (None, "validation_failed")


def test_what_models_wrap_or_quote_is_understood(gate):
    sent = {"content": "x", "lines": "4", "node": '{"n": 1}'}
    assert gate.step("raw", sent)["output"] == {"content": "x", "lines": 4, "node": {"n": 1}}


REFUSED = [
    ("echo", {"meta": [1]}, "meta: must be an object"),
    ("echo", {"edits": [{"old": "a"}]}, "edits: at [0] must have 'new'"),
    ("echo", {"edits": '[{"old": "a", "new": true}]'}, "at [0].new must be text"),
    ("echo", {"edits": [{"old": "a", "new": "", "cuont": 1}]}, "must not have 'cuont'"),
    ("echo", {"edits": [{"old": "a", "new": "", "count": 0}]}, "count must be at least 1"),
    ("echo", {"edits": [{"old": "a", "new": "", "mode": "x"}]}, "one of word, line"),
    ("echo", {"edits": [{"old": "a", "new": ""}] * 3}, "at most 2 items"),
    ("echo", {"scores": {"a": True}}, "at .a must be a finite number"),
    ("echo", {"meta": {"a": float("nan")}}, "no NaN"),
    ("echo", {"meta": {"\ud800": 1}}, "lone surrogate"),
    ("echo", {"meta": {1: 1, "1": 2}}, "only text as keys"),
    ("echo", {"meta": nested(MAX_JSON_DEPTH + 1)}, "nested more than 40 deep"),
    ("echo", {"meta": "[" * 100_000}, "nested more than 40 deep"),
    ("raw", {"content": "x" * MAX_JSON_TEXT}, "at most 5,000,000 characters"),
    ("raw", {"content": None}, "content: must be text"),
    ("raw", {}, "content: is required"),
    ("raw", {"content": "x", "tags": None}, "tags: must be a list"),
    ("raw", {"content": "x", "shape": ""}, "shape: must be true or false"),
    ("raw", {"content": "x", "lines": 10}, "must be at most 9"),
    ("raw", {"content": "x", "node": {"n": 3}}, "at .n must be one of 1, 2"),
    ("raw", {"content": "x", "notes": "a"}, "Did you mean 'note'?"),
]


@pytest.mark.parametrize(("action", "inputs", "words"), REFUSED, ids=range(len(REFUSED)))
def test_a_value_that_does_not_fit_is_refused_by_its_place(gate, action, inputs, words):
    reply = gate.step(action, inputs)
    assert reply["error"] == "validation_failed"
    assert words in reply["message"]
    assert gate.ledger.verify()["ok"]


def test_a_yes_is_for_that_object_alone_and_a_file_is_not_sent_back(home):
    def save(state, file: dict):
        return Output(file["text"][:2])

    graph, file = {START: ["save"], "save": ["save"]}, {"path": "a", "text": "ab" * 150_000}
    with Machine("a", graph, [save], effects={"save"}, approvals={"save": True}).open(home) as gate:
        gate.approve(gate.step("save", {"file": file})["approval"], by="test")
        assert gate.step("save", {"file": dict(reversed(file.items()))})["output"] == "ab"
        gate.approve(gate.step("save", {"file": file})["approval"], by="test")
        assert gate.step("save", {"file": file | {"path": "b"}})["error"] == "awaiting_approval"
        shown = gate.get_session()
    assert shown["history"][0]["inputs_cut_short"]
    assert len(json.dumps(shown)) < 10_000


def shown_tools(machine, per_action):
    tools = tool_list(Agent(machine, Path(), (), {}, {}), per_action, False)
    return {tool["name"]: tool for tool in tools}


def test_a_tool_for_an_action_has_no_form_that_clients_reject():
    tools = shown_tools(MACHINE, per_action=True)
    shown = tools["raw"]["inputSchema"]["properties"]
    assert tools["raw"]["inputSchema"]["required"] == ["content"]
    for form in "$ref", "$defs", '"null"', "oneOf", '"type": [', '"enum": [1', '"default": null':
        assert form not in json.dumps(tools)
    assert shown["note"] == {"type": "string", "description": "string, optional"}
    assert shown["lines"]["description"] == "integer, at most 9, default 3"
    assert shown["tags"]["items"] == {}
    assert shown["node"]["properties"] == {
        "next": {"type": "object"},
        "n": {"description": "One of [1, 2]."},
    }
    assert tools["echo"]["inputSchema"]["properties"]["edits"]["items"]["required"] == [
        "old",
        "new",
    ]


def test_step_spells_out_each_object():
    about = shown_tools(MACHINE, per_action=False)["step"]["description"]
    edit = "{old: string - What to find; new: string; count: integer, at least 1, optional;"
    assert f"edits: list of {edit} mode: word|line, optional}}, at most 2 items" in about
    assert "scores: object of number" in about
    assert "id: string or integer, optional" in about
    assert json.loads(graph_json(MACHINE))["actions"][1]["required_inputs"] == ["content"]


def test_references_that_multiply_are_written_out_only_so_far():
    def level(number):
        return {"properties": {name: {"$ref": f"#/$defs/{number + 1}"} for name in "abc"}}

    @takes(level(0) | {"$defs": {str(number): level(number) for number in range(30)}})
    def wide(state, /, **inputs): ...

    assert len(json.dumps(shown_tools(machine_of(wide), per_action=True))) < 200_000


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ({"properties": {"session": {}}}, "session, which is the gate's own"),
        ({"properties": {"effect_key": {}}}, "effect_key, which is the gate's own"),
        ({"properties": {"state": {}}}, r"Write `def bad\(state, /, \*\*inputs\)`"),
        ({"properties": ["a"]}, "needs the JSON Schema of an object"),
    ],
)
def test_an_authors_mistake_is_named(schema, words):
    @takes(schema)
    def bad(state, **inputs): ...

    with pytest.raises(MachineError, match=words):
        machine_of(bad)
