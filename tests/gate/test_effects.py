"""Actions that touch the world, from plain Python and on real servers."""

import asyncio
import functools
import json
import re
import signal
import sqlite3
import threading
import time

import pytest
from support import (
    ERAS,
    bodies,
    command,
    connect,
    process,
    serve,
    serve_http,
    sql,
    store,
    verified,
    wire,
)

from dict_machine import START, Machine, MachineError, Refusal
from ledger import LedgerError

GRAPH = {START: ["look_up"], "look_up": ["refund", "deny"], "refund": [], "deny": []}
FIVE = "refund", {"amount": 5}
FINAL = {"effects": (), "irreversible": (), "final": {"refund"}, "keyed": False}
A_READ = {"effects": (), "irreversible": (), "reads": {"refund"}, "once": {}}


class Shop:
    """A refund workflow whose bank does what each test says."""

    def __init__(self, keyed=True, **declared):
        self.calls, self.bank = [], lambda: {"stage": "refunded"}

        def look_up(case, order_id: str):
            return {"order_id": order_id}

        def refund(case, amount: float, *, effect_key: str):
            self.calls.append(effect_key)
            return self.bank()

        def unkeyed(case, amount: float):
            return refund(case, amount, effect_key=None)

        def deny(case):
            return {}

        unkeyed.__name__ = "refund"
        usual = {"irreversible": {"refund"}, "effects": {"refund"}, "once": {"refund": "order_id"}}
        actions = [look_up, refund if keyed else unkeyed, deny]
        self.machine = Machine("shop", GRAPH, actions, **usual | declared)

    def will(self, error):
        def bank():
            raise error

        self.bank = bank


def case(gate, order="A-1"):
    gate.current = None
    return gate.step("look_up", {"order_id": order})["session"]


def test_an_effect_is_announced_and_runs_with_no_lock_held(home):
    shop = Shop()

    def meanwhile():
        with shop.machine.open(home) as rival:
            assert rival.get_session(session)["status"] == "running"
            for reply in rival.step("deny"), rival.step(*FIVE), rival.fork_at(1):
                assert (reply["error"], reply["valid_next_actions"]) == ("busy", [])
            assert rival.settle(session, happened=False, by="me")["error"] == "busy"
            case(rival)
            assert rival.step(*FIVE)["earlier_seq"] == 2
            assert [entry.get("phase") for entry in bodies(home)[:2]] == [None, "intent"]
        return {"stage": "refunded"}

    shop.bank = meanwhile
    with shop.machine.open(home) as gate:
        session = case(gate)
        assert gate.step(*FIVE)["state"]["stage"] == "refunded"
        assert shop.calls[0] not in json.dumps([gate.get_session(), shop.machine.schemas])
    assert sql(home, "PRAGMA user_version") == [(3,)] and verified(home)["ok"]
    assert not list(home.glob("*running*"))


@pytest.mark.parametrize("error", [TimeoutError(), SystemExit(), asyncio.CancelledError(), None])
def test_only_the_same_call_follows_a_doubt(home, error):
    shop = Shop()
    shop.bank = lambda: {"not json": {1}}
    if error:
        shop.will(error)
    with shop.machine.open(home) as gate:
        case(gate)
        reply = gate.step(*FIVE)
        assert (reply["error"], reply["status"]) == ("in_doubt", "in_doubt")
        assert reply["attempt"] == {"seq": 2, "action": "refund", "inputs": {"amount": 5}}
        assert reply["valid_next_actions"] == ["refund"]
        for other in gate.step("deny"), gate.step("refund", {"amount": 6}), gate.fork_at(1):
            assert other["error"] == "in_doubt"
        shop.will(Refusal("The card has expired."))
        assert gate.step(*FIVE)["error"] == "in_doubt"
        shop.bank = dict
        assert gate.step("refund", {"amount": "5.00"})["valid_next_actions"] == []
        case(gate, "A-2")
        gate.step(*FIVE)
    assert len(set(shop.calls[:3])) == 1 and shop.calls[3] != shop.calls[0]
    assert verified(home)["ok"]


@pytest.mark.parametrize("happened", [True, False])
def test_a_person_settles_a_doubt_that_has_no_key(home, happened):
    shop = Shop(keyed=False)
    shop.will(TimeoutError())
    with shop.machine.open(home) as gate:
        session = case(gate)
        for _ in range(2):
            reply = gate.step(*FIVE, idempotency_key="k")
            assert (reply["error"], reply["valid_next_actions"]) == ("in_doubt", [])
        case(gate)
        assert gate.step(*FIVE)["error"] == "already_done"
        found = {"happened": happened, "changes": {"id": 7} if happened else None, "by": "the lead"}
        assert gate.settle(session, **found, intent=1)["error"] == "not_in_doubt"
        assert gate.settle(session, **found)["state"].get("id") == (7 if happened else None)
        assert gate.settle(session, **found)["error"] == "not_in_doubt"
        shop.bank = dict
        assert gate.step(*FIVE, session, "k").get("replayed", False) == happened
    assert len(shop.calls) == (1 if happened else 2) and verified(home)["ok"]


@pytest.mark.parametrize(
    ("declared", "error", "answer"),
    [({}, Refusal("No."), "validation_failed"), (A_READ, OSError(), "action_error")],
)
def test_a_refusal_or_a_reads_crash_leaves_the_way_open(home, declared, error, answer):
    shop = Shop(**declared)
    shop.will(error)
    with shop.machine.open(home) as gate:
        case(gate)
        reply = gate.step(*FIVE)
        assert (reply["error"], reply["valid_next_actions"]) == (answer, ["refund", "deny"])
        shop.bank = dict
        case(gate)
        assert "error" not in gate.step(*FIVE)


def test_once_holds_for_plain_steps_older_steps_and_erased_steps(home):
    with Shop(**FINAL, once={}).machine.open(home) as gate:
        for order in "A-1", "A-2":
            case(gate, order)
            gate.step(*FIVE)
    with Shop(**FINAL).machine.open(home) as gate:
        for order, earlier in ("A-2", 4), ("A-1", 2), ("A-3", None):
            case(gate, order)
            assert gate.step(*FIVE).get("earlier_seq") == earlier
        assert [entry["action"] for entry in bodies(home)].count("mark_once") == 2
        with gate.ledger.writing():
            gate.ledger.erase([entry["seq"] for entry in bodies(home)], "forget", {})
        assert gate.step(*FIVE)["message"] == "This session has been erased."
        assert bodies(home)[-1]["inputs"] == {}
        for order in "A-1", "A-3":
            case(gate, order)
            assert gate.step(*FIVE)["error"] == "already_done"
    assert verified(home)["ok"]


def test_once_holds_for_a_doubt_from_before_it_was_declared(home):
    shop = Shop(once={})
    shop.will(TimeoutError())
    with shop.machine.open(home) as gate:
        doubted = case(gate)
        gate.step(*FIVE)
    with Shop().machine.open(home) as gate:
        case(gate)
        assert "is in doubt at seq 2" in gate.step(*FIVE)["message"]
        gate.settle(doubted, happened=True, by="me")
        assert "was accepted" in gate.step(*FIVE)["message"]


def test_once_does_no_more_work_in_a_larger_store(home):
    with Shop(**FINAL).machine.open(home) as gate:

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


@pytest.mark.parametrize("room", [10_000, 200_000])
def test_a_result_too_large_for_an_entry_is_told_and_kept_as_far_as_can_be(home, room, monkeypatch):
    monkeypatch.setattr("ledger.MAX_ENTRY_BYTES", room)
    shop = Shop(keyed=False)
    shop.bank = lambda: {"receipt": "re_77", "log": "x" * 500_000}
    with shop.machine.open(home) as gate:
        case(gate)
        reply = gate.step(*FIVE)
        assert reply["error"] == gate.get_session()["status"] == "in_doubt"
        assert "re_77" in (reply["message"] if room == 10_000 else bodies(home)[-1]["returned"])


def test_an_outcome_outlasts_a_failure_to_record_it(home):
    def fill_the_disk():  # For this connection only, so the next try finds room.
        gate.ledger._connect().execute("PRAGMA max_page_count = 1")
        return {"receipt": "x" * 50_000}

    shop = Shop(keyed=False)
    shop.bank = fill_the_disk
    with shop.machine.open(home) as gate:
        case(gate)
        assert "error" not in gate.step(*FIVE) and len(shop.calls) == 1


def test_nothing_leads_a_model_or_a_person_away_from_a_doubt(home):
    shop = Shop(keyed=False)
    shop.will(TimeoutError())
    with shop.machine.open(home) as gate:
        first = "look_up", {"order_id": "A-1"}, None, "k"
        session = gate.step(*first)["session"]
        gate.step(*FIVE)
        again = gate.step(*first)
        assert (again["replayed"], again["status"], again["valid_next_actions"]) == (
            True,
            "in_doubt",
            [],
        )
        assert f'may have acted in session "{session}"' in gate.reset_session()["next_hint"]
        with pytest.raises(LedgerError, match="Settle it first"), gate.ledger.writing():
            gate.ledger.erase([1], "forget", {})


def test_once_sees_what_an_older_agent_does_during_an_effect(home):
    def meanwhile():
        with Shop(once={}).machine.open(home) as older:
            case(older, "A-2")
            return {"theirs": older.step(*FIVE)["seq"]}

    shop = Shop()
    shop.bank = meanwhile
    with shop.machine.open(home) as gate:
        case(gate)
        theirs = gate.step(*FIVE)["state"]["theirs"]
        case(gate, "A-2")
        assert gate.step(*FIVE)["earlier_seq"] == theirs


def test_once_goes_by_the_input_that_an_action_acts_on(home):
    def look_up(case, order_id: str):
        return {"order_id": order_id}

    def refund(case, order_id: str):
        return {}

    graph = {START: ["look_up"], "look_up": ["refund"], "refund": []}
    with Machine("shop", graph, [look_up, refund], once={"refund": "order_id"}).open(home) as gate:
        for order, error in ("A-1", None), ("A-2", "already_done"):
            case(gate, order)
            assert gate.step("refund", {"order_id": "A-1"}).get("error") == error


def test_a_tool_can_neither_run_an_effect_nor_settle(home):
    def sneak(gate):
        return {"step": gate.step(*FIVE), "settle": gate.settle("s", happened=False, by="me")}

    shop = Shop()
    with shop.machine.open(home) as gate:
        case(gate)
        reply = gate.use(sneak)
    assert "is an effect" in reply["step"]["message"] and shop.calls == []
    assert reply["settle"]["error"] == "not_allowed"


def test_an_async_action_runs_inside_another_event_loop(home):
    async def fetch(state):
        await asyncio.sleep(0)
        return {"stage": "fetched"}

    logged = functools.wraps(fetch)(lambda state: fetch(state))

    async def main():
        with Machine("web", {START: ["fetch"], "fetch": []}, [logged]).open(home) as gate:
            return gate.step("fetch")

    assert asyncio.run(main())["state"] == {"stage": "fetched"}
    assert bodies(home)[0]["phase"] == "intent"


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"effects": {"refnd"}}, "effects names 'refnd', which is not an action's name. Did you"),
        ({"effects": 7}, "effects must be a set of names"),
        ({"once": {"refund"}}, "once must be a dict"),
        ({"once": {"refund": None}}, "once must give 'refund' a key"),
        ({"approvals": {"pay": True}}, "approvals names 'pay'"),
        ({"approvals": {"refund": "yes"}}, "approvals must give 'refund' True, or one function"),
    ],
)
def test_mistakes_in_a_declaration_are_named(declared, message):
    with pytest.raises(MachineError, match=re.escape(message)):
        Shop(**declared)


SLOW = """
import asyncio, sqlite3, time
from pathlib import Path
from dict_machine import START, Machine, run

OWN = sqlite3.connect(":memory:")

def plain(state, own: bool = False):
    if own:
        OWN.execute("SELECT 1")
    return asyncio.run(asyncio.sleep(0, {"stage": "plain"}))

def slow(state, until: str):
    while not Path(until).exists():
        asyncio.run(asyncio.sleep(0.01))
    return {"stage": "done"}

GRAPH = {START: ["plain", "slow"], "plain": [], "slow": []}
run(Machine("slow", GRAPH, [plain, slow], effects={"slow"}, irreversible={"slow"}))
"""


@pytest.fixture
def slow(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW)
    return tmp_path / "slow.py"


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def has_intent(home):
    try:
        return store(home).exists() and any("phase" in entry for entry in bodies(home))
    except sqlite3.OperationalError:  # It is only just being made.
        return False


def assert_others_go_on(client, home, go):
    progress = threading.Event()

    async def on_progress(*_):
        progress.set()

    arguments = {"action": "slow", "inputs": {"until": str(go)}}
    effect = client.portal.start_task_soon(
        lambda: client.client.call_tool("step", arguments, progress_callback=on_progress)
    )
    assert progress.wait(60)
    wait_for(lambda: has_intent(home))
    session = bodies(home)[0]["session"]
    assert client.step("plain", session=session)["error"] == "busy"
    other = client.call("reset_session")["session"]
    assert client.step("plain", session=other)["state"] == {"stage": "plain"}
    assert client.call("get_session", session=session)["status"] == "running"
    go.touch()
    assert effect.result().structured_content["state"] == {"stage": "done"}


@pytest.mark.parametrize("era", ERAS)
def test_a_slow_effect_holds_up_nothing_on_stdio(slow, home, tmp_path, era):
    with serve(slow, home, era) as client:
        assert_others_go_on(client, home, tmp_path / "go")
        session = client.call("reset_session")["session"]
        assert "error" not in client.step("plain", {"own": True}, session=session)
        step = client.ask("list_tools")["tools"][0]
        assert step["annotations"]["openWorldHint"] and step["annotations"]["destructiveHint"]
        assert "irreversible effect" in step["description"]
        assert json.loads(client.read("slow://graph"))["actions"][1]["effect"]


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.slow
def test_a_slow_effect_holds_up_nothing_over_http(slow, home, tmp_path, era):
    with serve_http(slow, home) as (url, _), connect(url, era) as client:
        assert_others_go_on(client, home, tmp_path / "go")


def start_slow(client, home, go):
    arguments = {"action": "slow", "until": str(go), "idempotency_key": "k"}
    call = {"id": 9, "method": "tools/call", "params": {"name": "step", "arguments": arguments}}
    print(json.dumps({"jsonrpc": "2.0", **call}), file=client.child.stdin, flush=True)
    wait_for(lambda: has_intent(home))


@pytest.mark.slow
def test_an_effect_is_recorded_though_its_client_cancels_and_leaves(slow, home, tmp_path):
    with wire(slow, home) as client:
        start_slow(client, home, tmp_path / "go")
        cancel = {"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 9}}
        print(json.dumps(cancel), file=client.child.stdin)
        assert client.request("ping", {})["result"] == {}
        client.child.stdout.close()
        client.child.send_signal(signal.SIGTERM)
        time.sleep(0.1)
        (tmp_path / "go").touch()
        client.child.wait(60)
    assert bodies(home)[-1]["changed"] == {"stage": "done"}


def test_an_effect_keeps_its_place_among_calls_sent_at_once(slow, home):
    with wire(slow, home) as client:
        for _ in range(15):
            session = client.call("reset_session")["session"]
            calls = [
                ("step", {"action": "slow", "until": ".", "session": session}),
                ("step", {"action": "plain", "session": session}),
            ]
            for number, (name, arguments) in enumerate(calls):
                call = {"method": "tools/call", "params": {"name": name, "arguments": arguments}}
                print(json.dumps({"jsonrpc": "2.0", "id": number, **call}), file=client.child.stdin)
            client.child.stdin.flush()
            answers = [json.loads(client.child.stdout.readline()) for _ in calls]
            replies = {a["id"]: a["result"]["structuredContent"] for a in answers}
            assert "error" not in replies[0] and "error" in replies[1]


@pytest.mark.slow
def test_a_dead_runner_shows_at_once_and_its_key_finds_its_session(slow, home, tmp_path):
    with wire(slow, home) as client, process(slow, "watch", "--home", home) as watch:
        start_slow(client, home, tmp_path / "go")
        assert "begun by" in watch.stdout.readline()
        client.child.kill()
        assert "IN DOUBT" in watch.stdout.readline()
    with wire(slow, home) as client:
        reply = client.step("slow", {"until": str(tmp_path / "go")}, idempotency_key="k")
    assert (reply["error"], reply["attempt"]["seq"]) == ("in_doubt", 1)
    assert json.loads(command(slow, "status", "--json", "--home", home).stdout)["in_doubt"] == 1
    [row] = json.loads(command(slow, "approvals", "--json", "--home", home).stdout)
    assert (row["status"], row["session"]) == ("in_doubt", reply["session"])
    assert "slow: irreversible effect" in command(slow, "render").stdout
