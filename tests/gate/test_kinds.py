"""Each action has one kind, and the word that its author reaches for is enough."""

import asyncio
import functools
import re

import pytest
from shop import AN_EFFECT, FIVE, ONCE, SHOP, Shop, case
from support import bodies, verified

import coffee_agent
import triage_agent
from dict_machine import START, Machine, MachineError, Refusal
from dict_machine.serving.describe import Agent, tool_list
from examples import release_gate

REFUND = {"refund"}
# How its refund is written and declared, and the kind that this makes it.
DECLARATIONS = {
    "nothing": ("plain", {}, "plain"),
    "final": ("plain", {"final": REFUND}, "final"),
    "final with once": ("plain", {"final": REFUND, **ONCE}, "final"),
    "reads": ("plain", {"reads": REFUND}, "read"),
    "reads with async": ("async", {"reads": REFUND}, "read"),
    "reads with a key": ("keyed", {"reads": REFUND}, "read"),
    "effects": ("plain", AN_EFFECT, "effect"),
    "once": ("plain", ONCE, "effect"),
    "a key": ("keyed", {}, "effect"),
    "async": ("async", {}, "effect"),
    "irreversible": ("plain", {"irreversible": REFUND}, "irreversible"),
    "irreversible and effects": ("plain", {"irreversible": REFUND, **AN_EFFECT}, "irreversible"),
}
each_declaration = pytest.mark.parametrize(
    ("form", "declared", "kind"), DECLARATIONS.values(), ids=DECLARATIONS
)


@each_declaration
def test_only_an_effect_is_in_doubt_after_a_crash(home, form, declared, kind):
    with Shop(form, **declared).will(OSError()).open(home) as gate:
        case(gate)
        outcome = gate.step(*FIVE)["error"], gate.step("deny").get("error")
    is_effect = kind in ("effect", "irreversible")
    assert outcome == (("in_doubt", "in_doubt") if is_effect else ("action_error", None))


@each_declaration
def test_only_an_effect_is_in_doubt_when_it_is_cut_short(home, form, declared, kind):
    shop = Shop(form, **declared).will(KeyboardInterrupt())
    with shop.open(home) as gate:
        session = case(gate)
        with pytest.raises(KeyboardInterrupt):
            gate.step(*FIVE)
    with shop.open(home) as gate:
        status = gate.get_session(session)["status"]
    assert status == ("in_doubt" if kind in ("effect", "irreversible") else "open")


@each_declaration
def test_a_fork_goes_back_only_past_a_plain_step_or_a_read(home, form, declared, kind):
    with Shop(form, **declared).open(home) as gate:
        case(gate)
        assert "error" not in gate.step(*FIVE)
        error = gate.fork_at(1).get("error")
    assert error == (None if kind in ("plain", "read") else "cannot_fork")


@each_declaration
@pytest.mark.parametrize(("tool", "per_action"), [("step", False), ("refund", True)])
def test_clients_are_told_the_kind(form, declared, kind, tool, per_action):
    tools = tool_list(Agent(Shop(form, **declared).machine, SHOP, [], {}, {}), per_action, False)
    [told] = [found["annotations"] for found in tools if found["name"] == tool]
    assert told["openWorldHint"] == (kind not in ("plain", "final"))
    assert told["destructiveHint"] == (kind == "irreversible")


@each_declaration
def test_a_tool_may_take_only_plain_and_final_steps(home, form, declared, kind):
    def sneak(gate):
        return gate.step(*FIVE)

    shop = Shop(form, **declared)
    with shop.open(home) as gate:
        case(gate)
        reply = gate.use(sneak)
    assert ("error" not in reply) == bool(shop.calls) == (kind in ("plain", "final"))


def test_a_tool_cannot_settle(home):
    def sneak(gate):
        return gate.settle(gate.current, happened=False, by="me")

    with Shop(**AN_EFFECT).will(OSError()).open(home) as gate:
        case(gate)
        gate.step(*FIVE)
        assert gate.use(sneak)["error"] == "not_allowed"


def test_a_step_stands_although_its_action_has_since_been_made_plain(home):
    with Shop(final=REFUND).open(home) as gate:
        session = case(gate)
        gate.step(*FIVE)
    with Shop().open(home) as gate:
        assert gate.fork_at(1, session)["error"] == "cannot_fork"


def test_an_effects_own_refusal_leaves_the_way_open(home):
    shop = Shop(**ONCE).will(Refusal("No."))
    with shop.open(home) as gate:
        case(gate)
        assert gate.step(*FIVE)["error"] == "validation_failed"
        shop.bank = dict
        assert "error" not in gate.step(*FIVE)
    assert verified(home)["ok"]


def test_a_decorated_async_action_is_an_effect_and_runs_inside_another_event_loop(home):
    async def fetch(state):
        await asyncio.sleep(0)
        return {"stage": "fetched"}

    logged = functools.wraps(fetch)(lambda state: fetch(state))

    async def main():
        with Machine("web", {START: ["fetch"], "fetch": []}, [logged]).open(home) as gate:
            return gate.step("fetch")

    assert asyncio.run(main())["state"] == {"stage": "fetched"}
    assert bodies(home)[0]["phase"] == "intent"


def test_async_work_that_a_plain_function_hides_does_not_run_unannounced(home):
    async def send():
        pytest.fail("It ran with no intent on record.")

    shop = Shop()
    shop.bank = send
    with shop.open(home) as gate:
        case(gate)
        assert "'refund' is async. List it in effects" in gate.step(*FIVE)["message"]


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"final": REFUND, "reads": REFUND}, "is in final and reads, but an action has one kind"),
        ({"final": REFUND, "effects": REFUND}, "is in final and effects"),
        ({"final": REFUND, "irreversible": REFUND}, "is in final and irreversible"),
        ({"reads": REFUND, "effects": REFUND}, "is in reads and effects"),
        ({"reads": REFUND, "irreversible": REFUND}, "is in reads and irreversible"),
        ({"reads": REFUND, **ONCE}, "is in reads, which may be run again, and in once"),
        ({"effects": {"refnd"}}, "effects names 'refnd', which is not an action's name. Did you"),
        ({"effects": 7}, "effects must be a set of names"),
        ({"once": REFUND}, "once must be a dict"),
        ({"once": {"refund": None}}, "once must give 'refund' a key"),
        ({"approvals": {"pay": True}}, "approvals names 'pay'"),
        ({"approvals": {"refund": "yes"}}, "approvals must give 'refund' True, or one function"),
        ({"renamed": {"deny": "refund"}}, "renamed takes the names of actions that are gone"),
        ({"renamed": {"pay": "refnd"}}, "renamed must give 'pay' an action's name, or None"),
        ({"timeout": 60}, "timeout must be like timedelta(hours=1)"),
    ],
)
def test_mistakes_in_a_declaration_are_named(declared, message):
    with pytest.raises(MachineError, match=re.escape(message)):
        Shop(**declared)


def test_the_agents_that_ship_have_the_right_kinds():
    assert set(coffee_agent.MACHINE.actions_of("final")) == {"pay", "fulfill", "cancel"}
    assert set(triage_agent.MACHINE.actions_of("final")) == {"resolve", "escalate"}
    assert not (coffee_agent.MACHINE.acts or triage_agent.MACHINE.acts)
    assert release_gate.MACHINE.kinds["run_tests"] == "read"
