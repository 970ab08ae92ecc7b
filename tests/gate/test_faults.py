"""Crashes, rivals and broken stores, against real server processes."""

import os
import random
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress

import pytest
from support import COFFEE, KEY, ORDER, bodies, command, sql, store, verified, walk, wire

WRITERS = 8


def order_through_kills(home, writer, kills):
    """Place orders through a series of doomed servers. A call with no answer is sent again."""
    calls = [("reset_session", {}), *ORDER]
    chance, answers = random.Random(writer), []
    for _ in range(kills):
        with wire(COFFEE, home) as client, suppress(ConnectionError):
            threading.Timer(chance.uniform(0, 0.6), client.child.kill).start()
            while True:
                action, inputs = calls[len(answers) % len(calls)]
                if action == "reset_session":
                    reply = client.call(action)
                else:
                    session, key = answers[-1]["session"], f"{writer}-{len(answers)}"
                    reply = client.step(action, inputs, session=session, idempotency_key=key)
                assert "error" not in reply, reply
                answers.append(reply)
    return answers


@pytest.mark.slow
def test_no_kill_loses_or_doubles_a_step(home, coffee, full):
    kills = 100 if full else 16
    with ThreadPoolExecutor(WRITERS) as pool:
        runs = pool.map(lambda n: order_through_kills(home, n, kills // WRITERS), range(WRITERS))
        answers = [reply for run in runs for reply in run]
    assert len(answers) > kills
    assert verified(home, *(reply["receipt"] for reply in answers))["problems"] == []
    steps = {}
    for entry in bodies(home):
        steps.setdefault(entry["session"], []).append(entry["action"])
    for session, (_, *taken) in steps.items():
        assert taken == [action for action, _ in ORDER[: len(taken)]]
        if rest := ORDER[len(taken) :]:
            assert walk(coffee, rest, session)["state"]["stage"] == "fulfilled"


@pytest.mark.slow
def test_rivals_pay_for_an_order_once(home, coffee):
    with ExitStack() as stack, ThreadPoolExecutor(4) as pool:
        rivals = list(pool.map(stack.enter_context, [wire(COFFEE, home) for _ in range(4)]))

        def pay(rival, start):
            session = start["session"]
            if rivals.index(rival) % 2:
                session = rival.call("fork_at", sequence_id=start["seq"], session=session)[
                    "session"
                ]
            return "error" not in rival.step(*ORDER[2], session=session)

        for _ in range(25):
            coffee.reset_session()
            assert sum(pool.map(pay, rivals, [walk(coffee, ORDER[:1])] * 4)) == 1
    assert verified(home)["ok"]


@pytest.fixture
def handle(coffee):
    session = walk(coffee, ORDER[:1])["session"]
    coffee.ledger.close()
    return session


def assert_nothing_happens(client, home, handle, cause):
    before = store(home).read_bytes()
    result = client.result("step", {"action": "cancel", "session": handle})
    reply = result["structuredContent"]
    assert result["isError"]
    assert (reply["error"], reply["seq"], reply["receipt"]) == ("ledger_error", None, None)
    assert cause in reply["message"]
    assert store(home).read_bytes() == before


def assert_carries_on(client, home, handle):
    assert client.step("cancel", session=handle)["seq"] == 2
    assert verified(home)["ok"]


def patched(data, at, new):
    return data[:at] + new + data[at + len(new) :]


BREAKAGES = {
    "not a database": lambda data: b"Dear diary," * 500,
    "malformed": lambda data: data[:4096] + b"\xff" * (len(data) - 4096),
    # This byte of the header makes a file read-only to SQLite, even for root.
    "readonly": lambda data: patched(data, 18, b"\x03"),
    "from a newer version": lambda data: patched(data, 60, (5).to_bytes(4)),
    "not a ledger": lambda data: patched(data, 60, (0).to_bytes(4)),
}


@pytest.mark.parametrize("cause", BREAKAGES)
@pytest.mark.slow
def test_a_broken_store_is_left_alone_until_it_is_mended(home, handle, cause):
    sound = store(home).read_bytes()
    store(home).write_bytes(BREAKAGES[cause](sound))
    with wire(COFFEE, home) as client:
        assert_nothing_happens(client, home, handle, cause)
        if cause != "readonly":
            assert cause in command(COFFEE, "sessions", "ls", "--home", home, code=1).stderr
            assert cause in command(COFFEE, "verify", "--home", home, code=1).stdout
        store(home).write_bytes(sound)
        assert_carries_on(client, home, handle)


@pytest.mark.parametrize("room", [0, 5000, 20_000])
@pytest.mark.slow
def test_a_disk_that_takes_no_more(home, handle, room):
    resource = pytest.importorskip("resource")
    if not hasattr(resource, "prlimit"):
        pytest.skip("only Linux can limit another process's files")
    with wire(COFFEE, home) as client:
        limit = client.child.pid, resource.RLIMIT_FSIZE
        usual = resource.prlimit(*limit)
        resource.prlimit(*limit, (room, usual[1]))
        assert_nothing_happens(client, home, handle, "disk")
        resource.prlimit(*limit, usual)
        assert_carries_on(client, home, handle)


@pytest.mark.slow
def test_a_lock_that_is_held_too_long(home, handle):
    with wire(COFFEE, home) as client:
        with closing(sqlite3.connect(store(home), isolation_level=None)) as rival:
            rival.execute("BEGIN IMMEDIATE")
            reply = client.step("cancel", session=handle)
        assert reply["error"] == "ledger_error" and "stayed locked" in reply["message"]
        assert_carries_on(client, home, handle)


@pytest.mark.slow
def test_the_wrong_key_writes_nothing(home):
    with wire(COFFEE, home, LEDGER_KEY=KEY) as right:
        handle = walk(right, ORDER[:1])["session"]
        for key in "", "ff" * 16:
            with wire(COFFEE, home, LEDGER_KEY=key) as wrong:
                assert_nothing_happens(wrong, home, handle, "key")
                assert wrong.call("reset_session")["error"] == "ledger_error"
        assert right.step("cancel")["seq"] == 2
    assert "intact" in command(COFFEE, "verify", "--home", home, LEDGER_KEY=KEY).stdout


@pytest.mark.skipif(os.name != "posix", reason="Windows cannot replace an open file")
@pytest.mark.slow
def test_a_store_that_is_replaced_under_a_server_is_the_one_written_to(home, handle):
    backup = store(home).read_bytes()
    with wire(COFFEE, home) as client:
        client.step(*ORDER[1], session=handle)
        store(home).unlink()
        store(home).write_bytes(backup)
        assert_carries_on(client, home, handle)
        assert sql(home, "SELECT count(*) FROM entries") == [(2,)]
