"""An effect acts at most once for a step and for a `once` value, or its session is in doubt."""

import asyncio
import json
import shutil
from datetime import timedelta

import pytest
from shop import (
    AN_EFFECT,
    FIVE,
    GRAPH,
    LARGE,
    ONCE,
    REFUND_FIRST,
    Shop,
    case,
    deny,
    is_large,
    look_up,
    time_passes,
)
from support import ORDER, bodies, store, verified

from dict_machine import Gate, Machine, Refusal
from dict_machine.callers import Caller

FINAL = {"final": {"refund"}}


def afresh(gate, *call, **named):
    """The call, from a caller that has lost its session."""
    gate.current = None
    return gate.step(*call, **named)


def refund_of(gate, order, name="refund"):
    case(gate, order)
    return gate.step(name, FIVE[1])


# ---- Doubt ---------------------------------------------------------------------------------------


@pytest.mark.parametrize("error", [TimeoutError(), SystemExit(), asyncio.CancelledError(), None])
def test_only_the_same_call_follows_a_doubt(home, error):
    shop = Shop("keyed", **ONCE)
    shop.bank = lambda: {"not json": {1}}
    if error:
        shop.will(error)
    with shop.open(home) as gate:
        reply = refund_of(gate, "A-1")
        assert (reply["error"], reply["status"]) == ("in_doubt", "in_doubt")
        assert reply["attempt"] == {"seq": 2, "action": "refund", "inputs": {"amount": 5}}
        assert reply["valid_next_actions"] == ["refund"]
        for other in gate.step("deny"), gate.step("refund", {"amount": 6}), gate.fork_at(1):
            assert other["error"] == "in_doubt"
        shop.will(Refusal("The card has expired."))
        assert gate.step(*FIVE)["error"] == "in_doubt"
        shop.bank = dict
        assert gate.step("refund", {"amount": "5.00"})["valid_next_actions"] == []
    assert len(shop.calls) == 3 and len(set(shop.calls)) == 1 and verified(home)["ok"]


@pytest.mark.parametrize("happened", [True, False])
def test_a_person_settles_a_doubt_that_has_no_key(home, happened):
    shop = Shop(**ONCE).will(TimeoutError())
    with shop.open(home) as gate:
        session = case(gate)
        for _ in range(2):
            reply = gate.step(*FIVE, idempotency_key="k")
            assert (reply["error"], reply["valid_next_actions"]) == ("in_doubt", [])
        assert refund_of(gate, "A-1")["error"] == "already_done"
        found = {"happened": happened, "changes": {"id": 7} if happened else None, "by": "the lead"}
        assert gate.settle(session, **found, intent=1)["error"] == "not_in_doubt"
        assert gate.settle(session, **found)["state"].get("id") == (7 if happened else None)
        assert gate.settle(session, **found)["error"] == "not_in_doubt"
        shop.bank = dict
        assert gate.step(*FIVE, session, "k").get("replayed", False) == happened
    assert len(shop.calls) == (1 if happened else 2) and verified(home)["ok"]


def test_a_doubt_can_be_repeated_after_its_action_gains_an_optional_input(home):
    def refund(case, amount: float, memo: str = "none given", *, effect_key: str):
        return {"memo": memo, "key": effect_key}

    shop = Shop("keyed").will(TimeoutError())
    with shop.open(home) as gate:
        session = refund_of(gate, "A-1")["session"]
    with Machine("shop", GRAPH, [look_up, refund, deny]).open(home) as gate:
        assert gate.step(*FIVE, session, memo="another")["error"] == "in_doubt"
        state = gate.step(*FIVE, session)["state"]
    assert (state["memo"], state["key"]) == ("none given", shop.calls[0]) and verified(home)["ok"]


# ---- Effect keys ---------------------------------------------------------------------------------


def test_the_same_call_has_another_effect_key_in_another_session(home):
    shop = Shop("keyed", REFUND_FIRST)
    with shop.open(home) as gate:
        afresh(gate, *FIVE)
        afresh(gate, *FIVE)
        assert shop.calls[0] not in json.dumps([gate.get_session(), shop.machine.schemas])
    assert len(set(shop.calls)) == 2


def test_the_same_call_has_another_effect_key_at_the_next_step(home):
    shop = Shop("keyed", REFUND_FIRST)
    with shop.open(home) as gate:
        gate.step(*FIVE)
        gate.step(*FIVE)
    assert len(set(shop.calls)) == 2


def test_a_repeat_is_offered_for_23_hours_from_the_first_try(home, monkeypatch):
    shop = Shop("keyed").will(TimeoutError())
    with shop.open(home) as gate:
        session = refund_of(gate, "A-1")["session"]
        time_passes(monkeypatch, hours=22, minutes=59)
        assert "Repeat that same call" in gate.step(*FIVE)["next_hint"]
        time_passes(monkeypatch, minutes=2)
        reply = gate.step(*FIVE)
        assert (reply["error"], reply["valid_next_actions"]) == ("in_doubt", [])
        assert "Repeat" not in reply["next_hint"] and "settle" in reply["next_hint"]
        assert "error" not in gate.settle(session, happened=True, by="me")
    assert len(shop.calls) == 2


@pytest.mark.parametrize(("lifetime", "tries"), [(None, 2), (timedelta(days=399), 1)])
def test_the_author_says_how_long_a_key_lasts(home, monkeypatch, lifetime, tries):
    shop = Shop("keyed", key_lifetime=lifetime).will(TimeoutError())
    with shop.open(home) as gate:
        refund_of(gate, "A-1")
        time_passes(monkeypatch, days=400)
        gate.step(*FIVE)
    assert len(shop.calls) == tries


# ---- `once` --------------------------------------------------------------------------------------


@pytest.mark.parametrize("other", ["a-1", " A-1 ", "A-1\u200b", "\uff21-\uff11", "A\u20111"])
def test_another_spelling_is_the_same_value(home, other):
    with Shop(**ONCE).open(home) as gate:
        refund_of(gate, "A-1")
        assert refund_of(gate, other)["error"] == "already_done"
        assert "error" not in refund_of(gate, "A-11")


@pytest.mark.parametrize("other", ["41", 41.0])
def test_a_number_is_the_same_value_as_its_digits(home, other):
    with Shop(**ONCE).open(home) as gate:
        for order, error in (41, None), (other, "already_done"):
            gate.begin("start", {}, state={"customer": order})
            gate.step("look_up", {"order_id": "A-1"})
            with Shop(once={"refund": "customer"}).open(home) as rival:
                assert rival.step(*FIVE, gate.current).get("error") == error


def test_what_a_function_returns_is_compared_exactly_and_older_marks_count(home):
    def exact_id(case, inputs):
        return case["order_id"]

    with Shop(**ONCE).open(home) as gate:
        refund_of(gate, "aB")
    with Shop(once={"refund": exact_id}).open(home) as gate:
        errors = [refund_of(gate, order).get("error") for order in ("aB", "Ab", "Ab")]
    assert errors == ["already_done", None, "already_done"]


def test_a_call_that_has_no_once_value_does_not_run(home):
    shop = Shop(once={"refund": "order"})
    with shop.open(home) as gate:
        assert "once for each 'order', but this call has none" in refund_of(gate, "A-1")["message"]
    assert shop.calls == []


def test_once_goes_by_the_input_that_an_action_acts_on(home):
    def refund(case, order_id: str):
        return {}

    with Machine("shop", GRAPH, [look_up, refund, deny], **ONCE).open(home) as gate:
        for order, error in ("A-1", None), ("A-2", "already_done"):
            case(gate, order)
            assert gate.step("refund", {"order_id": "A-1"}).get("error") == error


def test_once_holds_for_final_steps_older_steps_and_erased_steps(home):
    with Shop(**FINAL).open(home) as gate:
        for order in "A-1", "A-2":
            refund_of(gate, order)
    with Shop(**FINAL, **ONCE).open(home) as gate:
        for order, earlier in ("A-2", 4), ("A-1", 2), ("A-3", None):
            assert refund_of(gate, order).get("earlier_seq") == earlier
        assert [entry["action"] for entry in bodies(home)].count("mark_once") == 2
        with gate.ledger.writing():
            gate.ledger.erase([entry["seq"] for entry in bodies(home)], "forget", {})
        assert gate.step(*FIVE, gate.current)["message"] == "This session has been erased."
        assert bodies(home)[-1]["inputs"] == {}
        for order in "A-1", "A-3":
            assert refund_of(gate, order)["error"] == "already_done"
    assert verified(home)["ok"]


def test_once_holds_for_a_doubt_from_before_it_was_declared(home):
    with Shop(**AN_EFFECT).will(TimeoutError()).open(home) as gate:
        doubted = refund_of(gate, "A-1")["session"]
    with Shop(**ONCE).open(home) as gate:
        assert "is in doubt at seq 2" in refund_of(gate, "A-1")["message"]
        gate.settle(doubted, happened=True, by="me")
        assert "was accepted" in gate.step(*FIVE)["message"]


def test_once_sees_what_an_older_agent_does_during_an_effect(home):
    def meanwhile():
        with Shop(**AN_EFFECT).open(home) as older:
            return {"theirs": refund_of(older, "A-2")["seq"]}

    shop = Shop(**ONCE)
    shop.bank = meanwhile
    with shop.open(home) as gate:
        theirs = refund_of(gate, "A-1")["state"]["theirs"]
        assert refund_of(gate, "A-2")["earlier_seq"] == theirs


@pytest.mark.parametrize("declared", [ONCE, AN_EFFECT], ids=["with once", "before once"])
def test_a_late_payment_marks_the_order_that_it_paid_and_no_other(home, declared):
    shop = Shop(**declared)
    with shop.open(home) as gate:
        session = case(gate, "A-1")
        with shop.hanging() as hang:
            hang(gate, *FIVE)
            gate.settle(session, happened=False, by="me")
            gate.step("look_up", {"order_id": "B-2"})
        gate.settle(session, happened=True, by="me")
    with Shop(**ONCE).open(home) as gate:
        assert refund_of(gate, "A-1")["error"] == "already_done"
        assert "error" not in refund_of(gate, "B-2")


def test_once_does_no_more_work_in_a_larger_store(home):
    with Shop(**FINAL, **ONCE).open(home) as gate:

        def work_of(order):
            instructions = []
            case(gate, order)
            gate.ledger._connect().set_progress_handler(lambda: instructions.append(1), 1)
            assert "error" not in gate.step(*FIVE)
            gate.ledger._connect().set_progress_handler(None, 1)
            return len(instructions)

        work_of("first")
        few = work_of("second")
        with gate.ledger.writing():
            for order in range(300):
                work_of(str(order))
        assert work_of("last") < 1.2 * few


# ---- Renaming ------------------------------------------------------------------------------------


def called(name, form="plain", **more):
    return Shop(form, name=name, once={name: "order_id"}, **more)


def test_a_new_once_action_is_refused_while_the_store_has_marks_of_one_that_is_gone(home):
    with called("refund").open(home) as gate:
        refund_of(gate, "A-1")
    shop = called("repay")
    with shop.open(home) as gate:
        for order in "A-1", "A-2":
            assert 'renamed={"refund": "repay"}' in refund_of(gate, order, "repay")["message"]
    assert shop.calls == []
    with called("repay", renamed={"refund": None}).open(home) as gate:
        assert "error" not in refund_of(gate, "A-1", "repay")


def test_renamed_carries_over_marks_positions_doubts_and_requests(home):
    graph = GRAPH | {"refund": ["deny"]}
    before = called("refund", "keyed", graph=graph, approvals={"refund": is_large})
    with before.open(home) as gate:
        paid = refund_of(gate, "A-1")["session"]
        case(gate, "A-2")
        waiting = gate.step(*LARGE)
        before.will(TimeoutError())
        doubted = refund_of(gate, "A-3")["session"]
    renamed = {"renamed": {"refund": "repay"}, "approvals": {"repay": is_large}}
    after = called("repay", "keyed", graph=graph, **renamed)
    with after.open(home) as gate:
        for order in "a-1", "A-3":
            assert refund_of(gate, order, "repay")["error"] == "already_done"
        assert "error" not in gate.step("deny", session=paid)
        assert "error" not in gate.step("repay", FIVE[1], doubted)
        gate.approve(waiting["approval"], by="me")
        assert "error" not in gate.step("repay", LARGE[1], waiting["session"])
    assert after.calls[0] == before.calls[-1] and verified(home)["ok"]


def test_marks_outlast_a_second_rename_that_forgets_the_first(home):
    with called("refund").open(home) as gate:
        refund_of(gate, "A-1")
    with called("repay", renamed={"refund": "repay"}).open(home) as gate:
        refund_of(gate, "A-2", "repay")
    with called("pay_back", renamed={"repay": "pay_back"}).open(home) as gate:
        errors = [refund_of(gate, f"A-{n}", "pay_back").get("error") for n in (1, 2, 3)]
    assert errors == ["already_done", "already_done", None]


# ---- Retries that have lost their session --------------------------------------------------------


def test_a_first_step_that_is_in_doubt_is_not_run_again_in_a_new_session(home):
    shop = Shop(graph=REFUND_FIRST, **AN_EFFECT).will(TimeoutError())
    with shop.open(home) as gate:
        first, again = afresh(gate, *FIVE), afresh(gate, "refund", {"amount": "5"})
        assert (again["error"], again["session"]) == ("in_doubt", first["session"])
        assert len(shop.calls) == 1
        assert afresh(gate, "refund", {"amount": 6})["session"] != first["session"]


def test_a_first_step_finds_its_doubt_although_the_initial_state_has_changed(home):
    for day in "Monday", "Tuesday":
        shop = Shop(graph=REFUND_FIRST, initial={"day": day}, **AN_EFFECT).will(TimeoutError())
        with shop.open(home) as gate:
            assert gate.step(*FIVE)["attempt"]["seq"] == 1


def test_a_first_step_that_is_running_is_not_run_again(home):
    def meanwhile():
        with shop.open(home) as rival:
            return {"rival": rival.step(*FIVE)["error"]}

    shop = Shop(graph=REFUND_FIRST, **AN_EFFECT)
    shop.bank = meanwhile
    with shop.open(home) as gate:
        assert gate.step(*FIVE)["state"]["rival"] == "busy"


def test_retries_of_a_first_step_share_one_request_and_its_yes(home):
    with Shop(graph=REFUND_FIRST, approvals={"refund": True}).open(home) as gate:
        first = afresh(gate, *FIVE)
        assert afresh(gate, *FIVE)["approval"] == first["approval"]
        gate.approve(first["approval"], by="me")
        paid = afresh(gate, *FIVE)
        assert "error" not in paid and paid["session"] == first["session"]


@pytest.mark.parametrize("default", ["last", "only"])
def test_a_job_that_resets_and_reuses_its_keys_pays_once(coffee, home, default):
    for is_rerun in False, True:
        gate = Gate(coffee.machine, coffee.ledger, Caller(default))
        gate.reset_session()
        for action, inputs in ORDER[:3]:
            reply = gate.step(action, inputs, idempotency_key=action)
            assert ("error" in reply, "replayed" in reply) == (False, is_rerun)
    assert [entry["action"] for entry in bodies(home)].count("pay") == 1
    assert "was used at seq 4" in gate.step("pay", {"amount": 9}, idempotency_key="pay")["message"]


@pytest.mark.parametrize("key", ["first", "second"])
@pytest.mark.parametrize("is_named", [True, False])
def test_the_key_of_each_try_of_a_step_gets_its_answer(home, key, is_named):
    shop = Shop("keyed", REFUND_FIRST).will(TimeoutError())
    with shop.open(home) as gate:
        session = gate.step(*FIVE, idempotency_key="first")["session"]
        shop.bank = dict
        paid = gate.step(*FIVE, idempotency_key="second")
        again = afresh(gate, *FIVE, session if is_named else None, key)
    assert (again["seq"], len(shop.calls)) == (paid["seq"], 2)


def test_a_key_outlasts_a_wrong_settlement(home):
    shop = Shop(graph=REFUND_FIRST, **AN_EFFECT)
    with shop.open(home) as gate:
        with shop.hanging() as hang:
            session = hang(gate, *FIVE, idempotency_key="k")["session"]
            gate.settle(session, happened=False, by="me")
        gate.settle(session, happened=True, by="me")
        assert afresh(gate, *FIVE, idempotency_key="k")["replayed"]
        with gate.ledger.writing():
            gate.ledger.erase([entry["seq"] for entry in bodies(home)], "erase", {})
    assert len(shop.calls) == 1 and verified(home)["problems"] == []


# ---- Backups -------------------------------------------------------------------------------------


def test_an_idle_server_reads_a_restored_store_afresh(home, tmp_path):
    shop = Shop(**ONCE)
    with shop.open(home) as idle:
        refund_of(idle, "A-1")
        shutil.copy(store(home), tmp_path / "backup")
        refund_of(idle, "A-2")
        shutil.copy(tmp_path / "backup", store(home))
        with shop.open(home) as other:
            receipt = refund_of(other, "A-3")["receipt"]
        assert "no longer holds entry 6" in refund_of(idle, "A-3")["message"]
    assert len(shop.calls) == 3
    assert verified(home, receipt)["ok"]


@pytest.mark.parametrize("has_the_session", [True, False])
@pytest.mark.parametrize("answer", [dict, lambda: 1 / 0], ids=["pays", "crashes"])
def test_a_restore_during_an_effect_leaves_it_in_doubt(home, tmp_path, has_the_session, answer):
    def restore():
        shutil.copy(tmp_path / "backup", store(home))
        return answer()

    shop = Shop(**AN_EFFECT)
    shop.bank = restore
    with shop.open(home) as gate:
        session = case(gate)
        shutil.copy(store(home), tmp_path / "backup")
        if not has_the_session:
            session = case(gate)
        assert gate.step(*FIVE, session)["error"] == "in_doubt"
    with shop.open(home) as gate:
        assert gate.step(*FIVE, session)["error"] == "in_doubt"
        gate.settle(session, happened=True, by="me")
        assert gate.get_session(session)["status"] == ("finished" if has_the_session else "open")
        assert "error" in gate.step(*FIVE, session)
    assert len(shop.calls) == 1 and verified(home)["ok"]
