"""A step is accepted only along an edge, and its values arrive as they were meant."""

import functools

import pytest
from shop import FIVE, Shop, case
from support import ORDER, bodies, walk

from dict_machine import START, Machine, MachineError


def only(action):
    return Machine("m", {START: [action.__name__], action.__name__: []}, [action])


def test_a_step_off_the_graph_runs_nothing(home):
    shop = Shop()
    with shop.open(home) as gate:
        assert gate.step(*FIVE)["error"] == "invalid_transition"
        case(gate)
        gate.step("deny")
        assert gate.step(*FIVE)["error"] == "invalid_transition"
    assert shop.calls == []


def test_one_payment_buys_one_coffee(coffee):
    paid = walk(coffee, ORDER[:3])
    walk(coffee, ORDER[3:], paid["session"])
    assert coffee.fork_at(paid["seq"])["error"] == "cannot_fork"


def test_a_closed_session_does_not_serve_the_coffee_that_its_fork_serves(coffee):
    paid = walk(coffee, ORDER[:3])
    fork = coffee.fork_at(paid["seq"])["session"]
    walk(coffee, ORDER[3:], fork)
    assert coffee.step("fulfill", session=paid["session"])["error"] == "invalid_transition"
    assert coffee.fork_at(paid["seq"], paid["session"])["error"] == "cannot_fork"
    assert coffee.fork_at(paid["seq"], fork)["error"] == "cannot_fork"


def deploy(state, dry_run: bool = False):
    return {"dry_run": dry_run}


@functools.wraps(deploy)
def rehearse(state, dry_run: bool = True):
    return deploy(state, dry_run)


@pytest.mark.parametrize(
    "bound", [functools.update_wrapper(functools.partial(deploy, dry_run=True), deploy), rehearse]
)
def test_a_bound_value_that_would_be_lost_is_refused(bound):
    with pytest.raises(MachineError, match="deploy is a partial, or a wrapper"):
        only(bound)


@pytest.mark.parametrize(("given", "got"), [({"scope": ""}, ""), ({}, "everything")])
def test_empty_text_does_not_become_a_default(home, given, got):
    def purge(state, scope: str = "everything"):
        return {"scope": scope}

    with only(purge).open(home) as gate:
        assert gate.step("purge", given)["state"]["scope"] == got


def test_keys_that_would_merge_are_refused_by_name(home):
    shop = Shop()
    shop.bank = lambda: {"seats": {7: "Ann", "7": "Bo"}}
    with shop.open(home) as gate:
        case(gate)
        assert "two keys of one dict are both '7'" in gate.step(*FIVE)["message"]


def test_a_64_bit_id_reaches_a_client_as_text_and_stays_a_number_in_the_state(home):
    shop = Shop()
    shop.bank = lambda: {"ids": [2**63 - 1, 7]}
    with shop.open(home) as gate:
        case(gate)
        for reply in gate.step(*FIVE), gate.get_session():
            assert reply["state"]["ids"] == ["9223372036854775807", 7]
    assert bodies(home)[-1]["changed"] == {"ids": [2**63 - 1, 7]}


@pytest.mark.parametrize("given", [2**63 - 1, "9007199254740993"])
def test_a_number_that_would_be_rounded_reaches_no_action(home, given):
    def ban(state, user: int):
        return {"user": user}

    with only(ban).open(home) as gate:
        assert list(gate.step("ban", {"user": given})["details"]) == ["user"]
