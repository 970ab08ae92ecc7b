"""Every effect that began is on record, no known outcome is dropped, and there is one status."""

import asyncio
import json
import shutil
import signal
from contextlib import ExitStack
from datetime import date, timedelta
from decimal import Decimal

import pytest
from shop import (
    AN_EFFECT,
    FIVE,
    LARGE,
    ONCE,
    SERVED,
    SHOP,
    Shop,
    case,
    is_large,
    locked,
    time_passes,
    wait_for,
)
from support import ERAS, bodies, command, connect, serve_http, sql, store, verified

from dict_machine import START, Machine, Output, Refusal, summarize
from dict_machine.pending import pending_items
from ledger import FORMAT_VERSION, LedgerError


def status_of(gate, session):
    """The status, which must be the same with the machine and without it."""
    status = gate.get_session(session)["status"]
    assert summarize(gate.ledger.history(session))["status"] == status
    return status


def test_an_effect_is_announced_and_runs_with_no_lock_held(home):
    def meanwhile():
        with shop.open(home) as rival:
            assert status_of(rival, session) == "running"
            for reply in rival.step("deny"), rival.step(*FIVE), rival.fork_at(1):
                assert (reply["error"], reply["valid_next_actions"]) == ("busy", [])
            assert rival.settle(session, happened=False, by="me")["error"] == "busy"
            case(rival)
            assert rival.step(*FIVE)["earlier_seq"] == 2
            assert [entry.get("phase") for entry in bodies(home)[:2]] == [None, "intent"]
        return {"stage": "refunded"}

    shop = Shop(**ONCE)
    shop.bank = meanwhile
    with shop.open(home) as gate:
        session = case(gate)
        assert gate.step(*FIVE)["state"]["stage"] == "refunded"
    assert verified(home)["ok"] and not list(home.glob("*running*"))


# ---- One status ----------------------------------------------------------------------------------


def test_every_command_gives_a_session_the_same_status(home):
    with Shop(**AN_EFFECT, approvals={"refund": is_large}).will(OSError()).open(home) as gate:
        statuses = {}
        for status, call in ("waiting", LARGE), ("in_doubt", FIVE), ("finished", ["deny"]):
            statuses[case(gate)] = status
            gate.step(*call)
            assert status_of(gate, gate.current) == status
    listed = json.loads(command(SHOP, "sessions", "ls", "--json", "--home", home).stdout)
    assert {row["session"]: row["status"] for row in listed} == statuses
    for row in json.loads(command(SHOP, "approvals", "--json", "--home", home).stdout):
        assert row["status"] == statuses.pop(row["session"])
    assert list(statuses.values()) == ["finished"]


def test_nothing_leads_a_model_or_a_person_away_from_a_doubt(home):
    with Shop(**AN_EFFECT).will(TimeoutError()).open(home) as gate:
        first = "look_up", {"order_id": "A-1"}, None, "k"
        session = gate.step(*first)["session"]
        gate.step(*FIVE)
        again = gate.step(*first)
        assert again["replayed"]
        assert (again["status"], again["valid_next_actions"]) == ("in_doubt", [])
        assert f'may have acted in session "{session}"' in gate.reset_session()["next_hint"]
        with pytest.raises(LedgerError, match="Settle it first"), gate.ledger.writing():
            gate.ledger.erase([1], "forget", {})


# ---- An effect that hangs ------------------------------------------------------------------------


def test_an_effect_that_hangs_is_in_doubt_until_it_ends(home):
    shop = Shop("keyed")
    with shop.open(home) as gate:
        session = case(gate)
        with shop.hanging() as hang:
            for reply in hang(gate, *FIVE), gate.step(*FIVE):
                assert (reply["error"], reply["valid_next_actions"]) == ("in_doubt", [])
                assert "Repeat" not in reply["next_hint"]
            assert status_of(gate, session) == "in_doubt"
            assert [item.status for item in pending_items(shop.machine, gate.ledger)] == [
                "in_doubt"
            ]
        assert status_of(gate, session) == "finished"
    assert len(shop.calls) == 1 and verified(home)["ok"] and not list(home.glob("*running*"))


@pytest.mark.parametrize(
    ("error", "status"), [(Refusal("No."), "open"), (OSError(), "in_doubt")], ids=repr
)
def test_once_a_hung_effect_has_failed_it_can_be_tried_again(home, error, status):
    shop = Shop("keyed").will(error)
    with shop.open(home) as gate:
        session = case(gate)
        with shop.hanging() as hang:
            hang(gate, *FIVE)
        assert status_of(gate, session) == status
        assert "error" not in gate.step(*FIVE)


@pytest.mark.parametrize(
    ("declared", "later"),
    [
        ({}, "in_doubt"),
        ({"timeout": None}, "running"),
        ({"timeout": timedelta(hours=2)}, "running"),
    ],
)
def test_an_effect_has_an_hour_unless_its_author_says_otherwise(home, monkeypatch, declared, later):
    def meanwhile():
        with shop.open(home) as rival:
            time_passes(monkeypatch, minutes=59)
            seen = [status_of(rival, session)]
            time_passes(monkeypatch, minutes=2)
            return {"seen": [*seen, status_of(rival, session)]}

    shop = Shop(**AN_EFFECT, **declared)
    shop.bank = meanwhile
    with shop.open(home) as gate:
        session = case(gate)
        assert gate.step(*FIVE)["state"]["seen"] == ["running", later]


def test_a_read_that_hangs_blocks_nothing_and_moves_nothing_when_it_ends(home):
    shop = Shop(reads={"refund"})
    with shop.open(home) as gate:
        session = case(gate)
        with shop.hanging() as hang:
            assert hang(gate, *FIVE)["error"] == "action_error"
            gate.step("look_up", {"order_id": "A-2"})
        assert status_of(gate, session) == "open" and bodies(home)[-1]["phase"] == "late"


def test_a_read_that_ends_after_a_fork_does_not_move_the_closed_session(home, monkeypatch):
    def meanwhile():
        time_passes(monkeypatch, hours=2)
        with shop.open(home) as rival:
            return {"fork": rival.fork_at(1)["session"]}

    shop = Shop(reads={"refund"})
    shop.bank = meanwhile
    with shop.open(home) as gate:
        case(gate)
        assert gate.step(*FIVE)["error"] == "ended_late"


# ---- Late outcomes -------------------------------------------------------------------------------


def test_an_action_that_copies_the_stores_folder_is_still_running(home, tmp_path):
    def back_up():
        shutil.copytree(home, tmp_path / "copy")
        return {"seen": command(SHOP, "sessions", "ls", "--json", "--home", home).stdout}

    shop = Shop(**AN_EFFECT)
    shop.bank = back_up
    with shop.open(home) as gate:
        case(gate)
        [row] = json.loads(gate.step(*FIVE)["state"]["seen"])
    assert row["status"] == "running"


@pytest.mark.parametrize("paid", [True, False])
@pytest.mark.parametrize("settled", [True, False])
def test_a_late_outcome_is_recorded_and_is_in_doubt_if_it_contradicts(home, settled, paid):
    shop = Shop(**AN_EFFECT).will(Refusal("Declined."))
    if paid:
        shop.bank = lambda: {"receipt": "re_77"}
    with shop.open(home) as gate:
        session = case(gate)
        with shop.hanging() as hang:
            hang(gate, *FIVE)
            gate.settle(session, happened=settled, by="me")
        assert (status_of(gate, session) == "in_doubt") == (settled != paid)
    assert ("re_77" if paid else "Declined.") in bodies(home)[-1]["message"]
    assert [entry["action"] for entry in bodies(home) if "changed" in entry].count(
        "refund"
    ) == settled
    assert verified(home)["ok"]


def test_a_late_outcome_does_not_close_the_intent_of_a_later_try(home):
    shop = Shop(**AN_EFFECT)
    with shop.open(home) as gate:
        session = case(gate)
        with shop.hanging() as hang:
            hang(gate, *FIVE)
            gate.settle(session, happened=False, by="me")
            shop.will(TimeoutError())
            second = gate.step(*FIVE)["attempt"]["seq"]
        assert gate.get_session()["attempt"]["seq"] == second
        gate.settle(session, happened=False, by="me")
        assert status_of(gate, session) == "in_doubt"


@pytest.mark.parametrize(("seq", "settled_as"), [(2, "finished"), (1, "open")])
def test_a_late_payment_puts_the_fork_of_its_session_in_doubt(home, seq, settled_as):
    shop = Shop(**AN_EFFECT)
    with shop.open(home) as gate:
        session = case(gate, "A-0")
        gate.step("look_up", {"order_id": "A-1"})
        with shop.hanging() as hang:
            hang(gate, *FIVE)
            gate.settle(session, happened=False, by="me")
            fork = gate.fork_at(seq)["session"]
        assert gate.step(*FIVE, fork)["error"] == "in_doubt"
        gate.settle(fork, happened=True, by="me")
        assert status_of(gate, fork) == settled_as  # It is a step only where it began.
        assert gate.fork_at(1, fork)["error"] == "cannot_fork"
    assert len(shop.calls) == 1 and verified(home)["ok"]


def test_a_late_payment_in_an_erased_session_is_a_doubt_that_can_be_settled(home):
    shop = Shop(**ONCE)
    shop.bank = lambda: {"card": "4242 4242"}
    with shop.open(home) as gate:
        session = case(gate)
        with shop.hanging() as hang:
            hang(gate, *FIVE)
            gate.settle(session, happened=False, by="me")
            with gate.ledger.writing():
                gate.ledger.erase([entry["seq"] for entry in bodies(home)], "erase", {})
        assert gate.step("deny")["error"] == status_of(gate, session) == "in_doubt"
        assert session in command(SHOP, "approvals", "--home", home).stdout
        gate.settle(session, happened=True, by="me")
        case(gate)
        assert gate.step(*FIVE)["error"] == "already_done"
    assert "4242 4242" not in json.dumps(bodies(home)) and verified(home)["ok"]


# ---- Outcomes that are hard to record ------------------------------------------------------------


@pytest.mark.parametrize(
    "result",
    [
        {"receipt": "re_77", "fee": Decimal("0.30")},
        {"receipt": "re_77", "day": date(2026, 1, 1)},
        {"receipt": "re_77", "rate": float("nan")},
        Output({"receipt": "re_77", "fee": Decimal("0.30")}),
        "re_77",
    ],
)
def test_what_an_effect_returned_is_on_record_as_text_if_need_be(home, result):
    shop = Shop(**AN_EFFECT)
    shop.bank = lambda: result
    with shop.open(home) as gate:
        case(gate)
        assert gate.step(*FIVE)["error"] == "in_doubt"
    assert "re_77" in bodies(home)[-1]["returned"]


@pytest.mark.parametrize("room", [10_000, 200_000])
def test_a_result_too_large_for_an_entry_is_told_and_kept_as_far_as_can_be(home, room, monkeypatch):
    monkeypatch.setattr("ledger.MAX_ENTRY_BYTES", room)
    shop = Shop(**AN_EFFECT)
    shop.bank = lambda: {"receipt": "re_77", "log": "x" * 500_000}
    with shop.open(home) as gate:
        case(gate)
        reply = gate.step(*FIVE)
        assert reply["error"] == gate.get_session()["status"] == "in_doubt"
        assert "re_77" in (reply["message"] if room == 10_000 else bodies(home)[-1]["returned"])


def test_an_outcome_outlasts_a_failure_to_record_it(home):
    def fill_the_disk():  # For this connection only, so the next try finds room.
        gate.ledger._connect().execute("PRAGMA max_page_count = 1")
        return {"receipt": "x" * 50_000}

    shop = Shop(**AN_EFFECT)
    shop.bank = fill_the_disk
    with shop.open(home) as gate:
        case(gate)
        assert "error" not in gate.step(*FIVE) and len(shop.calls) == 1


def test_an_outcome_that_a_locked_store_cannot_take_goes_to_stderr_too(home, monkeypatch, capsys):
    def lock_the_store():
        rivals.enter_context(locked(home))
        return {"receipt": "re_77"}

    monkeypatch.setattr("ledger.LOCK_WAIT_SECONDS", 0.01)
    shop = Shop(**AN_EFFECT)
    shop.bank = lock_the_store
    with shop.open(home) as gate, ExitStack() as rivals:
        case(gate)
        assert "re_77" in gate.step(*FIVE)["message"] and "re_77" in capsys.readouterr().err


def test_async_actions_share_one_event_loop(home):
    loops = []

    async def pay(state):
        loops.append(asyncio.get_running_loop())
        return {}

    for _ in range(2):
        with Machine("m", {START: ["pay"], "pay": []}, [pay]).open(home) as gate:
            assert "error" not in gate.step("pay")
    assert loops[0] is loops[1] and loops[0].is_running()


@pytest.mark.slow
@pytest.mark.parametrize("era", ERAS)
def test_a_caller_over_http_gets_its_reply_although_the_server_is_told_to_stop(home, tmp_path, era):
    bank, hold = tmp_path / "bank", tmp_path / "bank.hold"
    hold.touch()
    with SERVED.open(home) as gate:
        arguments = {"action": "refund", "amount": 5, "session": case(gate)}
    with serve_http(SHOP, home, BANK=str(bank)) as (url, child), connect(url, era) as client:
        client.ask("list_tools")
        reply = client.portal.start_task_soon(client.client.call_tool, "step", arguments)
        wait_for(bank.exists)
        child.send_signal(signal.SIGTERM)
        with pytest.raises(TimeoutError):
            reply.result(4)  # An HTTP server's usual patience is shorter.
        hold.unlink()
        assert reply.result(60).structured_content["state"]["stage"] == "refunded"


def test_reading_changes_nothing_and_the_first_write_stamps_the_format(home):
    with Shop().open(home) as gate:
        session = case(gate)
    sql(home, "PRAGMA user_version = 1")
    before = store(home).read_bytes()
    with Shop().open(home) as gate:
        assert gate.get_session()["sessions"] and status_of(gate, session) == "open"
        assert store(home).read_bytes() == before
        gate.step("deny")
    assert sql(home, "PRAGMA user_version") == [(FORMAT_VERSION,)]
