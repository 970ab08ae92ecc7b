"""examples/tiny_agent.py, under the SDK's client and the real `verify`."""

import ast
import json
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from mcp import MCPError, StdioServerParameters
from support import COFFEE, ERAS, NEW, ORDER, ROOT, Wire, command, connect, process, walk

import coffee_agent

TINY = ROOT / "examples/tiny_agent.py"


def tiny(folder, era=NEW, file=TINY):
    return connect(StdioServerParameters(command=sys.executable, args=[str(file)], cwd=folder), era)


def edited_copy(folder, old, new):
    source = TINY.read_text()
    assert source.count(old) == 1
    (folder / "mine.py").write_text(source.replace(old, new))
    return folder / "mine.py"


def sql(folder, query):
    with closing(sqlite3.connect(folder / "tiny_agent.sqlite3", isolation_level=None)) as db:
        return db.execute(query).fetchall()


def verify(folder, code=0):
    return command(COFFEE, "verify", folder / "tiny_agent.sqlite3", code=code).stdout


def test_it_is_small_stands_alone_and_has_the_coffee_graph():
    source = TINY.read_text()
    assert len(source.splitlines()) <= 160
    nodes = list(ast.walk(ast.parse(source)))
    modules = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    modules += [node.names[0].name for node in nodes if isinstance(node, ast.Import)]
    assert {module.partition(".")[0] for module in modules} - sys.stdlib_module_names == {"mcp"}
    [graph] = [n for n in nodes if isinstance(n, ast.Assign) and ast.unparse(n).startswith("GRAPH")]
    assert ast.literal_eval(graph.value) == coffee_agent.GRAPH


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.slow
def test_an_order_goes_along_the_graph_and_its_ledger_verifies(tmp_path, era):
    with tiny(tmp_path, era) as client:
        [tool] = client.ask("list_tools")["tools"]
        assert tool["name"] == "step"
        assert list(tool["inputSchema"]["properties"]) == ["action", "inputs", "session"]
        early = client.step("pay", {"amount": 5})
        assert early["error"] == "'pay' is not allowed after [start]."
        assert early["valid_next_actions"] == ["take_order"]
        session = walk(client, ORDER[:2], early["session"])["session"]
        assert walk(client, ORDER[:1])["session"] != session
    with tiny(tmp_path, era) as client:  # The order outlives the process.
        last = walk(client, ORDER[2:], session)
        assert client.step("fulfill", session=session)["valid_next_actions"] == []
    paid = {"item": "latte", "modifiers": ["syrup"], "total": 6, "paid_amount": 10, "change": 4}
    assert last == {"session": session, "state": paid, "valid_next_actions": []}
    assert "intact: 7 entries" in verify(tmp_path)

    sql(tmp_path, """UPDATE entries SET body = replace(body, '"amount":10', '"amount":1')""")
    assert "seq 5 was edited" in verify(tmp_path, code=1)


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.slow
def test_bad_input_is_refused_and_changes_no_order(tmp_path, era):
    amounts = [4.99, -5, True, "5", None, [5], 10**30]
    steps = [("pay", {"amount": amount}, "from 5 to 1000") for amount in amounts]
    steps += [("add_modifier", {"modifier": m}, "oat_milk") for m in ("tea", {}, [])]
    steps += [("pay", {}, "['amount']"), ("cancel", {"why": "é\0"}, "exactly these inputs: []")]
    steps += [(action, {}, "not allowed") for action in ("", "[start]", "'; DROP TABLE entries")]
    with tiny(tmp_path, era) as client:
        for item in " ", 7, None:
            assert "name of a drink" in client.step("take_order", {"item": item})["error"]
        session = walk(client, ORDER[:1])["session"]
        for action, inputs, reason in steps:
            reply = client.step(action, inputs, session=session)
            assert reason in reply["error"]
            assert reply["valid_next_actions"] == ["add_modifier", "pay", "cancel"]
        assert "no such session" in client.step(*ORDER[0], session="mine")["error"]
        for wrong in {"action": None}, {"action": []}, {"inputs": "latte"}, {"session": 7}:
            with pytest.raises(MCPError, match="inputs is an object"):
                client.result("step", {"action": "take_order"} | wrong)
        with pytest.raises(MCPError, match="only tool is step"):
            client.result("pay", {})
        assert walk(client, [("pay", {"amount": 5})], session)["state"]["change"] == 0
    assert f"intact: {len(steps) + 5} entries" in verify(tmp_path)


@pytest.mark.slow
def test_what_is_not_json_never_reaches_the_ledger(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with process(TINY) as child:
        client = Wire(child)
        session = walk(client, ORDER[:1])["session"]
        for amount in float("nan"), float("inf"):
            assert "a number" in client.step("pay", {"amount": amount}, session=session)["error"]
        surrogate = {"name": "step", "arguments": {"action": "\ud800"}}
        assert "error" in client.request("tools/call", surrogate)
        walk(client, ORDER[2:], session)
    for (body,) in sql(tmp_path, "SELECT body FROM entries"):
        json.loads(body, parse_constant=pytest.fail)
    assert "intact: 5 entries" in verify(tmp_path)


@pytest.mark.slow
def test_two_processes_share_one_chain_and_an_order_is_paid_once(tmp_path):
    # A slow payment leaves plenty of time for a rival to slip in.
    slow = edited_copy(tmp_path, "        amount = ", "        time.sleep(0.02)\n        amount = ")
    slow.write_text("import time\n" + slow.read_text())
    with (
        tiny(tmp_path, ERAS[0], slow) as one,
        tiny(tmp_path, ERAS[1], slow) as other,
        ThreadPoolExecutor() as pool,
    ):
        orders = list(pool.map(lambda client: walk(client, ORDER[:1]), [one, other] * 5))
        for order in orders:
            arguments = {"action": "pay", "inputs": {"amount": 5}, "session": order["session"]}
            calls = [pool.submit(client.step, **arguments) for client in (one, other)]
            assert sorted("error" in call.result() for call in calls) == [False, True]
    assert "intact: 30 entries" in verify(tmp_path)


@pytest.mark.slow
def test_the_graph_alone_decides_what_may_happen(tmp_path):
    mine = edited_copy(tmp_path, '"fulfill": [],', '"fulfill": ["refund"], "refund": [],')
    mine.write_text(mine.read_text().replace('["take_order"],', '["take_order", "pay"],'))
    with tiny(tmp_path, file=mine) as client:
        assert "refund" in json.dumps(client.ask("list_tools"))
        assert walk(client, [*ORDER, ("refund", {})])["valid_next_actions"] == []
        assert walk(client, ORDER[2:])["state"]["change"] == 10


@pytest.mark.slow
def test_a_crash_in_mid_payment_forgets_the_payment_as_its_last_comment_says(tmp_path):
    paid = '        return {"paid_amount"'
    crash = '        import os, pathlib; pathlib.Path("charged").touch(); os._exit(1)\n'
    with tiny(tmp_path, file=edited_copy(tmp_path, paid, crash + paid)) as client:
        session = walk(client, ORDER[:1])["session"]
        with pytest.raises(MCPError):
            client.step("pay", {"amount": 5}, session=session)
    assert (tmp_path / "charged").exists()
    assert "intact: 1 entr" in verify(tmp_path)
    with tiny(tmp_path) as client:
        assert "error" not in client.step("pay", {"amount": 5}, session=session)
