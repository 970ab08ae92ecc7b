"""Outputs, reads at any time and an upstream's failures, through real servers."""

import hashlib
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from contextvars import Context
from urllib.parse import urlsplit

import pytest
from support import ERAS, bodies, command, serve, store, verified
from upstreams import eventually, has_ended, mock_on_http, mock_server, notes, served, tool

from dict_machine import START, Machine, MachineError, Output, Refusal, ServiceError, Upstream
from dict_machine.wrap.upstream import HAS_SENT, tool_fingerprint
from ledger import canonical

AGENT = """
from dict_machine import START, Machine, Output, Upstream, run

SHOP = Upstream({command!r})

def look(state, then: str = "", result: dict = {{"content": []}}):
    return SHOP.call("look", {{"then": then, "result": result}})

def count(state):
    return Output("Three left.", changes={{"counted": True}})

def put(state, then: str = ""):
    return SHOP.call("put", {{"then": then}})

def pay(state, bill: str, then: str = ""):
    return SHOP.call("pay", {{"then": then}})

def burn(state):
    return SHOP.call("burn")

def twice(state):
    SHOP.call("put")
    SHOP.close()
    open({broken!r}, "w").close()
    return SHOP.call("put")

def meddle(state):
    return Output("", changes={{"stage": "meddled"}})

def scribble(state):
    return Output("Drawn.", blocks=[{{"type": "doodle"}}])

ANY = ["count", "put", "pay", "twice"]
MACHINE = Machine(
    "shop-gate",
    {{step: ANY for step in [START, *ANY, "burn"]}} | {{"count": [*ANY, "burn"]}},
    [look, count, put, pay, burn, twice, meddle, scribble],
    reads={{"look", "count", "meddle", "scribble"}},
    effects={{"put", "pay", "twice"}},
    irreversible={{"burn"}},
    once={{"pay": "bill"}},
    approvals={{"burn": True}},
)
if __name__ == "__main__":
    run(MACHINE, demo=[("count", {{}}), ("look", {{"result": {{"content": [{image!r}]}}}})])
"""
IMAGE = {"type": "image", "data": "AAAA", "mimeType": "image/png", "annotations": {"priority": 0.5}}
LINK = {"type": "resource_link", "uri": "file:///a.txt", "name": "a"}
RESOURCE = {"type": "resource", "resource": {"uri": "file:///a.txt", "text": "A"}}
LOOK = tool("look", readOnlyHint=True)
slow = pytest.mark.slow
posix_only = pytest.mark.skipif(os.name != "posix", reason="it signals processes")


def text(words):
    return {"type": "text", "text": words}


@pytest.fixture
def agent(tmp_path):
    source = AGENT.format(
        command=mock_server(tmp_path, [LOOK]),
        broken=str(tmp_path / "broken"),
        image=IMAGE,
    )
    (tmp_path / "shop_gate.py").write_text(source)
    return tmp_path / "shop_gate.py"


@pytest.fixture
def gate(agent, home):
    """The same agent in this process, as a person at a terminal would have it."""
    names = {"__name__": "shop_gate"}
    exec(agent.read_text(), names)
    with closing(names["SHOP"]), names["MACHINE"].open(home) as gate:
        yield gate


@pytest.fixture(autouse=True)
def as_one_action():
    """A test that calls an Upstream itself must not count as an earlier call of the next one."""
    token = HAS_SENT.set(False)
    yield
    HAS_SENT.reset(token)


@pytest.fixture
def shop(tmp_path):
    with closing(Upstream(mock_server(tmp_path, [LOOK]))) as shop:
        yield shop


@pytest.fixture
def client(agent, home):
    with served(agent, home) as client:
        yield client


# ---- Outputs -------------------------------------------------------------------------------------


@slow
def test_an_output_reaches_the_model_and_only_its_size_and_hash_the_ledger(client, home):
    page = "A page of the file.\n" * 15_000
    upstream_text = client.step("look", {"result": {"content": [text("Tea")]}})["output"]
    counted = client.step("count", idempotency_key="k")
    assert (upstream_text, counted["output"]) == ("Tea", "Three left.")
    assert counted["state"] == {"stage": "new", "counted": True}
    data = canonical(["Three left.", []]).encode()
    digest = "sha256:" + hashlib.sha256(data).hexdigest()
    assert bodies(home)[-1]["output"] == {"size": len(data), "hash": digest}
    assert b"Three left" not in store(home).read_bytes()
    again = client.step("count", idempotency_key="k")
    assert "output" not in again
    assert "output was not kept" in again["next_hint"]
    assert client.step("look", {"result": {"content": [text(page)]}})["output"] == page


@slow
@pytest.mark.parametrize("era", ERAS)
def test_images_and_other_blocks_arrive_as_they_are(agent, home, era):
    blocks = [IMAGE, LINK, RESOURCE]
    call = {"action": "look", "inputs": {"result": {"content": [text("A map."), *blocks]}}}
    with serve(agent, home, era) as client:
        result = client.ask("call_tool", "step", call)
        scribbled = client.step("scribble")
    assert result["content"][1:] == blocks
    assert json.loads(result["content"][0]["text"])["output"] == "A map."
    assert "structuredContent" not in result
    assert (scribbled["output"], "left out" in scribbled["output_note"]) == ("Drawn.", True)


@slow
def test_the_demo_shows_an_output(agent):
    assert 'output: "Three left."' in command(agent, "demo").stdout


@pytest.mark.parametrize(
    ("content", "data", "value"),
    [
        ([text("a"), text("b")], None, "a\nb"),
        ([text('{"n": 1, "m": 2}')], {"n": 1, "m": 2}, '{"n": 1, "m": 2}'),
        ([text("a")], {"content": "a"}, "a"),
        ([IMAGE], {"content": [IMAGE]}, ""),
        ([text("One row.")], {"rows": [1]}, {"text": "One row.", "data": {"rows": [1]}}),
        ([], {"rows": [1]}, {"rows": [1]}),
    ],
)
def test_the_model_gets_all_that_a_result_says_and_gets_it_once(gate, content, data, value):
    result = {"content": content, "structuredContent": data} if data else {"content": content}
    assert gate.step("look", {"result": result})["output"] == value


# ---- Reads that are not in the graph -------------------------------------------------------------


@slow
def test_reads_run_side_by_side_and_beside_an_effect(client, home, tmp_path):
    session = client.step("count")["session"]
    client.begin("put", {"then": "wait"}, session=session)
    for named in session, session, session, None:
        client.begin("look", {"then": "wait"}, session=named)
    eventually(lambda: len(notes(tmp_path, "calls")) == 5)
    assert client.step("look", session=session)["status"] == "running"
    assert client.step("count", session=session)["error"] == "busy"
    (tmp_path / "go").touch()
    assert [client.next_reply().get("error") for _ in range(5)] == [None] * 5
    assert [body.get("phase") for body in bodies(home)].count("read") == 5
    assert len(notes(tmp_path, "starts")) == 1
    assert verified(home)["ok"]


@slow
def test_a_read_moves_nothing_and_voids_no_request_and_no_yes(client, gate, tmp_path):
    assert client.step("look")["session"] is None
    session = client.step("put")["session"]
    client.step("look", session=session)
    assert client.step("burn", session=session)["error"] == "invalid_transition"
    before = client.step("count", session=session)
    request = client.step("burn", session=session)["approval"]

    def read_in_every_way():
        for action, inputs in ("look", {"then": "error"}), ("look", {"x": 1}), ("meddle", {}):
            assert "error" in client.step(action, inputs, session=session)
        reply = client.step("look", session=session)
        assert "withdrew" not in reply
        assert reply["state"] == before["state"]
        return reply

    assert read_in_every_way()["status"] == "waiting"
    assert "error" not in gate.approve(request, by="test")
    assert "A person has approved burn" in read_in_every_way()["next_hint"]
    assert "error" not in client.step("burn", session=session)
    assert notes(tmp_path, "calls")[-1]["name"] == "burn"
    assert gate.ledger.verify()["ok"]


# ---- When the upstream fails ---------------------------------------------------------------------


@slow
def test_a_lost_effect_is_a_doubt_in_which_reads_still_work(client, gate, tmp_path):
    lost = client.step("put", {"then": "die"})
    assert (lost["error"], lost["status"]) == ("in_doubt", "in_doubt")
    session = lost["session"]
    assert client.step("look", {"then": "die"}, session=session)["error"] == "action_error"
    looked = client.step("look", session=session)
    assert ("error" in looked, looked["status"]) == (False, "in_doubt")
    assert client.step("put", session=session)["error"] == "in_doubt"
    assert "error" not in gate.settle(session, happened=False, by="test")
    assert "error" not in client.step("put", session=session)
    assert len(notes(tmp_path, "starts")) == 3
    assert gate.ledger.verify()["ok"]


@pytest.mark.parametrize(
    "arguments",
    [
        {"lines": ['{"jsonrpc": "2.0", "id": ID, "result": {"mean": -nan}}']},
        {"lines": ['Loading...{"result": {}, "jsonrpc": "2.0", "id": ID}']},
        {"lines": ['{"result": {"content": [{"te']},
        {"lines": ['Loading...{"jsonrpc": "2.0", "id": ID, "result": {"method": "GET"}}']},
        {"lines": ['{"jsonrpc": "2.0", "id": null, "result": {}}']},
        {"lines": ['{"id": ID, "error": "boom"}']},
        {"then": "leave a child"},
        {"lines": ['{"jsonrpc": "2.0", "id": null, "error": {"code": -32603, "message": "?"}}']},
        {"lines": ['{"jsonrpc": "2.0", "id": ID, "result": null}']},
        {"lines": ['{"jsonrpc": "2.0", "id": ID, "result": ' + '{"a":' * 300 + "1" + "}" * 301]},
        {"error": {"code": -32001, "message": "Request timed out"}},
        {"error": {"code": -32000, "message": "Connection closed"}},
        {"result": {"resultType": "input_required", "requestState": "a"}},
    ],
    ids=lambda arguments: str(arguments)[:70],
)
def test_an_answer_that_is_lost_may_have_acted(shop, arguments, monkeypatch):
    monkeypatch.setattr("dict_machine.wrap.connection.GRACE_SECONDS", 0.1)
    with pytest.raises(Refusal) as lost:  # No proper answer follows a garbled line.
        shop.call("put", arguments | {"then": "wait"} if "lines" in arguments else arguments)
    assert lost.value.error == "action_error"
    assert shop.call("look", {"result": {"content": [text("Tea")]}}).value == "Tea"


def test_a_log_is_no_answer_and_half_a_character_costs_only_itself(shop):
    logs = ["INFO hello", "{'a': 1}", '{"level": 30, "id": ID, "error": "none"}', "[1]", ""]
    logs += ['got {"jsonrpc": "2.0", "id": ID, "method": "tools/call"}']
    logs += ['{"level": 30, "id": ID, "result": {}}', 'sent {"jsonrpc": "2.0", "id": ID, "result"']
    result = {"content": [text("Jam \ud83c, \U0001f353")]}
    assert shop.call("put", {"lines": logs, "result": result}).value == "Jam \ufffd, \U0001f353"


def test_an_unreadable_line_ends_each_of_several_open_calls(shop, tmp_path):
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(shop.call, "put", {"then": "wait"})]
        eventually(lambda: notes(tmp_path, "calls"))
        calls += [pool.submit(shop.call, "put", {"then": "wait", "lines": ['{"id": ?']})]
        assert [call.exception(30).error for call in calls] == ["action_error"] * 2
    shop.call("look")
    assert len(notes(tmp_path, "starts")) == 2


def test_a_servers_own_requests_are_answered(shop, tmp_path):
    asks = [{"jsonrpc": "2.0", "id": name, "method": name} for name in ("ping", "roots/list")]
    shop.call("put", {"lines": list(map(json.dumps, asks))})

    def answers():
        return {m["id"]: "result" in m for m in notes(tmp_path, "messages") if "method" not in m}

    eventually(lambda: answers() == {"ping": True, "roots/list": False})


@slow
@pytest.mark.parametrize(
    ("then", "words"), [("error", "No shelf."), ("protocol error", "The shelf is full.")]
)
def test_an_upstreams_error_is_known_except_under_once(client, home, tmp_path, then, words):
    session = client.step("count")["session"]
    call = {"action": "put", "inputs": {"then": then}, "session": session}
    result = client.result("step", call)
    failed = result["structuredContent"]
    assert (result["isError"], failed["error"], failed["output"]) == (True, "service_error", words)
    assert "may have done part" in failed["message"]
    assert "nothing" not in json.dumps(failed).lower()
    assert "burn" in failed["valid_next_actions"]  # It is still just after `count`.
    assert bodies(home)[-1]["refusal_reason"] == "service_error"
    assert words.encode() not in store(home).read_bytes()

    doubted = client.step("pay", {"bill": "7", "then": then}, session=session)
    assert (doubted["error"], doubted["output"]) == ("in_doubt", words)
    assert "in doubt" in client.step("pay", {"bill": "7"})["message"]
    assert [call["name"] for call in notes(tmp_path, "calls")] == ["put", "pay"]
    assert verified(home)["ok"]


def test_a_server_that_cannot_start_has_done_nothing(gate, tmp_path):
    (tmp_path / "broken").touch()
    failed = gate.step("pay", {"bill": "7"})
    assert (failed["error"], "status" in failed) == ("unavailable", False)
    assert "did not start" in failed["message"]
    (tmp_path / "broken").unlink()
    assert "error" not in gate.step("pay", {"bill": "7"})
    assert gate.ledger.verify()["ok"]


def test_but_an_action_that_has_made_an_earlier_call_may_have(gate):
    assert gate.step("twice")["error"] == "in_doubt"


@posix_only
def test_a_server_that_died_between_calls_is_started_again_and_holds_one_write_back(gate, tmp_path):
    gate.step("put")
    shop = gate.machine.actions["put"].__globals__["SHOP"]
    os.kill(notes(tmp_path, "starts")[0]["pid"], signal.SIGKILL)
    eventually(lambda: not shop._connection.is_open)
    assert "error" not in gate.step("look")
    held = gate.step("put")
    assert (held["error"], "was restarted" in held["message"]) == ("unavailable", True)
    assert "error" not in gate.step("put")
    assert (len(notes(tmp_path, "starts")), len(notes(tmp_path, "calls"))) == (2, 3)


def test_a_tool_that_changes_is_no_longer_called(tmp_path):
    tools = [LOOK, tool("put")]
    known = {each["name"]: tool_fingerprint(each)[:8] for each in tools}  # As 0.3.0 wrote them.
    with closing(Upstream(mock_server(tmp_path, tools), tools=known)) as shop:
        shop.call("look")
        mock_server(tmp_path, [tool("look", destructiveHint=True), tools[1]])
        news = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}
        shop.call("put", {"lines": [json.dumps(news)]})
        with pytest.raises(Refusal, match="'look' is changed"):
            shop.call("look")
    assert [call["name"] for call in notes(tmp_path, "calls")] == ["look", "put"]


def test_a_server_that_speaks_only_the_newest_protocol_works(gate, tmp_path):
    (tmp_path / "modern").touch()
    result = {"content": [text("Tea")], "resultType": "complete"}
    assert gate.step("look", {"result": result})["output"] == "Tea"


@slow
def test_a_server_that_never_answers_is_given_up(tmp_path, monkeypatch):
    monkeypatch.setattr("dict_machine.wrap.upstream.ANSWER_SECONDS", 0.2)
    with pytest.raises(Refusal, match="did not start within"):
        Upstream([mock_server(tmp_path)[0], "-c", "import sys; sys.stdin.read()"]).list_tools()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"command": ["no-such-server"]}, "no-such-server, and there is no such program"),
        ({"command": ["x", "${NOT_SET}"]}, "variable NOT_SET, which is not set"),
        ({"command": ["x"], "env": ["NOT_SET"]}, "variable NOT_SET, which is not set"),
        ({"command": ["x"], "cwd": "no-such-folder"}, "no-such-folder, which is not a folder"),
    ],
)
def test_why_a_server_cannot_start_is_named(home, options, words):
    def put(state):
        return Upstream(**options).call("put")

    with Machine("a", {START: ["put"], "put": []}, [put], effects={"put"}).open(home) as gate:
        reply = gate.step("put")
    assert (reply["error"], words in reply["message"]) == ("unavailable", True)


def test_an_authors_mistake_is_named():
    with pytest.raises(MachineError, match="a list of words"):
        Upstream("my-server --flag")
    with pytest.raises(MachineError, match="the names of variables"):
        Upstream(["my-server"], env={"TOKEN": "value"})


# ---- Over HTTP -----------------------------------------------------------------------------------


def error_of(server, tool, **arguments):
    """How one call ends, as the only call of its action."""
    try:
        Context().run(server.call, tool, arguments)
    except Refusal as refused:
        return refused.error
    return None


@pytest.mark.parametrize("is_modern", [False, True])
def test_http_says_that_nothing_was_done_only_when_that_is_known(tmp_path, monkeypatch, is_modern):
    monkeypatch.setenv("TOKEN", "sesame")
    monkeypatch.setattr("dict_machine.wrap.upstream.RELIST_SECONDS", 600)
    if is_modern:
        (tmp_path / "modern").touch()
    (elsewhere := tmp_path / "elsewhere").mkdir()
    tools = [tool("put", {"shelf": {"type": "string", "x-mcp-header": "Shelf"}})]
    with (
        mock_on_http(tmp_path, tools) as (url, child),
        mock_on_http(elsewhere) as (other_url, _),
        closing(Upstream([url], headers=["Authorization: Bearer ${TOKEN}"])) as shop,
    ):
        assert error_of(shop, "put", shelf="top") is None
        sent = notes(tmp_path, "headers")[-1]
        assert sent["authorization"] == "Bearer sesame"
        assert sent["mcp-protocol-version"] == ("2026-07-28" if is_modern else "2025-06-18")
        assert (sent.get("mcp-name"), sent.get("mcp-param-shelf")) == (
            ("put", "top") if is_modern else (None, None)
        )
        for status in 401, 403, 307:
            assert error_of(shop, "put", status=status, location=other_url) == "unavailable"
        for status in 200, 202, 400, 408, 500, 502, 504:
            before = len(notes(tmp_path, "headers"))
            assert error_of(shop, "put", status=status) == "action_error"
            assert len(notes(tmp_path, "headers")) == before + 1  # It is never sent again.
        ping = '{"jsonrpc": "2.0", "id": 99, "method": "ping"}'  # Our answer to it is refused.
        assert error_of(shop, "put", lines=[ping]) is None
        partly = {"code": 1, "message": "3 of 5 went out."}
        with pytest.raises(ServiceError):
            shop.call("put", {"status": 429, "error": partly})
        assert error_of(shop, "put", status=500, error=partly) == "action_error"
        assert error_of(shop, "put", then="die") == "action_error"
        child.wait()
        assert error_of(shop, "put") == "unavailable"
    assert notes(elsewhere, "headers") == []


def test_a_session_that_the_server_has_forgotten_is_a_restart(tmp_path, monkeypatch):
    monkeypatch.setattr("dict_machine.wrap.upstream.RELIST_SECONDS", 0)
    with mock_on_http(tmp_path) as (url, _):
        shop = Upstream([url])
        assert error_of(shop, "put") is None
    with mock_on_http(tmp_path, port=urlsplit(url).port), closing(shop):
        assert [error_of(shop, "put") for _ in range(2)] == ["unavailable", None]
    assert len(notes(tmp_path, "calls")) == 2


# ---- Its process ---------------------------------------------------------------------------------


def test_it_gets_only_the_variables_that_are_named(tmp_path, monkeypatch):
    for name in "NAMED", "IN_A_WORD", "LEDGER_KEY", "GITHUB_TOKEN":
        monkeypatch.setenv(name, f"{name.lower()} $HOME")
    words = [*mock_server(tmp_path), "--key=${IN_A_WORD}", "$(a) *"]
    with closing(Upstream(words, env=["NAMED"])) as server:
        assert not notes(tmp_path, "starts")
        assert server.call("look") == Output("", blocks=[])
    [start] = notes(tmp_path, "starts")
    assert start["arguments"] == ["--key=in_a_word $HOME", "$(a) *"]
    assert start["env"]["NAMED"] == "named $HOME"
    assert not {"IN_A_WORD", "LEDGER_KEY", "GITHUB_TOKEN"} & start["env"].keys()


@pytest.mark.skipif(os.name != "nt", reason="it needs Windows' cmd")
def test_a_cmd_file_gets_each_argument_whole(tmp_path):
    script = tmp_path / "my server.cmd"
    script.write_text(f"@{subprocess.list2cmdline(mock_server(tmp_path))} %*\n")
    arguments = [
        "postgres://db/shop?ssl=require&name=x",
        "a b",
        "a|b^c>d",
        "C:\\notes\\",
        '{"a": "b c"}',
        "",
    ]
    with closing(Upstream([script, *arguments])) as server:
        server.call("look")
    assert notes(tmp_path, "starts")[0]["arguments"] == arguments


@slow
@posix_only
@pytest.mark.parametrize("ending", ["end of input", "SIGKILL"])
def test_even_a_stubborn_server_ends_with_us(client, tmp_path, ending):
    (tmp_path / "stubborn").touch()
    client.step("look")
    [start] = notes(tmp_path, "starts")
    assert not has_ended(start["pid"])
    if ending == "SIGKILL":
        client.child.kill()
    else:
        client.child.stdin.close()
        client.child.stdin = None
    assert client.child.wait(60) == (-signal.SIGKILL if ending == "SIGKILL" else 0)
    eventually(lambda: has_ended(start["pid"]))
