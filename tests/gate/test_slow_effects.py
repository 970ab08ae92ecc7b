"""An effect that takes its time on a real server, while other calls come and its client goes."""

import json
import signal
import sqlite3
import threading
import time

import pytest
from shop import wait_for
from support import ERAS, bodies, command, connect, process, serve, serve_http, store, wire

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
run(Machine("slow", GRAPH, [plain, slow], irreversible={"slow"}))
"""


@pytest.fixture
def slow(tmp_path):
    (tmp_path / "slow.py").write_text(SLOW)
    return tmp_path / "slow.py"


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
@pytest.mark.slow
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


@pytest.mark.slow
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
