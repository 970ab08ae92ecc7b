"""Annotations as newer Pythons let an author write them."""

import runpy
import sys

import pytest

from dict_machine import MachineError

AGENT = """
from typing import TYPE_CHECKING
from dict_machine import START, Machine

if TYPE_CHECKING:
    from dict_machine import Gate, Reply, State

def pay(state: State, order_id: str, *, effect_key: str) -> State:
    return {"paid": order_id}

def is_new(state: State) -> bool:
    return state["stage"] == "new"

def is_large(state: State, inputs: State) -> bool:
    return False

def exact_id(state: State, inputs: State) -> str:
    return inputs["order_id"]

def start(gate: Gate, topic: str) -> Reply:
    return gate.begin("start", {}, topic)

MACHINE = Machine(
    "m", {START: [("pay", is_new)], "pay": []}, [pay],
    approvals={"pay": is_large}, once={"pay": exact_id},
)
"""
ALIASES = """
from typing import Annotated, Literal
from dict_machine import START, Input, Machine

type Size = Literal["small", "large"]
type Cups = Annotated[int, Input("How many", minimum=1)]
type Order = dict[str, object]

def order(state: Order, size: Size, cups: Cups, more: list[Size], spare: Size | None = None):
    return {"order": [size, cups, more, spare]}

MACHINE = Machine("m", {START: ["order"], "order": []}, [order])
"""
FUTURE = "from __future__ import annotations\n"


def from_python(*version):
    return pytest.mark.skipif(sys.version_info < version, reason="this Python is too old for it")


each_lazy_form = pytest.mark.parametrize(
    "top",
    [pytest.param(FUTURE, id="as text"), pytest.param("", marks=from_python(3, 14), id="lazy")],
)


def loaded(folder, source):
    (folder / "agent.py").write_text(source)
    return runpy.run_path(folder / "agent.py")


@each_lazy_form
def test_the_state_a_guard_a_rule_and_a_tool_may_name_types_that_are_not_there(tmp_path, home, top):
    agent = loaded(tmp_path, top + AGENT)
    with agent["MACHINE"].open(home) as gate:
        assert "error" not in gate.use(agent["start"], topic="owls")
        assert gate.step("pay", order_id="A-1")["state"]["paid"] == "A-1"


@each_lazy_form
def test_an_input_whose_type_is_not_there_is_named(tmp_path, top):
    with pytest.raises(MachineError, match="'order_id' of 'pay' has an annotation that cannot be"):
        loaded(tmp_path, top + AGENT.replace("order_id: str", "order_id: Reply"))


@from_python(3, 12)
@pytest.mark.parametrize("top", ["", FUTURE], ids=["plain", "as text"])
def test_a_type_statement_names_an_inputs_type(tmp_path, home, top):
    with loaded(tmp_path, top + ALIASES)["MACHINE"].open(home) as gate:
        refused = gate.step("order", size="huge", cups=0, more=["huge"], spare="huge")
        assert list(refused["details"]) == ["size", "cups", "more", "spare"]
        reply = gate.step("order", size="Large", cups="2", more=["small"])
    assert reply["state"]["order"] == ["large", 2, ["small"], None]
