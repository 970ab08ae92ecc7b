"""A Wrapper as a client meets it, in front of a mock server."""

import json
import os
import signal
from datetime import timedelta

import pytest
from support import ERAS, NEW, OLD, bodies, command, connect, process, store, verified
from upstreams import (
    approve,
    as_a_person,
    edit,
    eventually,
    has_ended,
    mock_on_http,
    mock_server,
    notes,
    open_items,
    relayed,
    text_of,
    tool,
)

from dict_machine.wrap.new_file import gate_source
from ledger import utc_now

pytestmark = pytest.mark.slow
DONE = {"content": []}
FORMS = {"elicitation": {"form": {}}}
TOOLS = [
    tool("look", {"file": {"type": "string"}}, readOnlyHint=True),
    tool("put", destructiveHint=False),
    tool("set", destructiveHint=False, idempotentHint=True),
    tool("drop", {"file": {"type": "string"}, "force": {"type": "boolean"}}),
]
RULES = """
from dict_machine import Refusal

def is_forced(state, inputs):
    if inputs.get("file") == ".env":
        raise Refusal("Leave .env alone.")
    return inputs.get("force") is True

GATE ="""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "shop_gate.py").write_text(gate_source("shop-gate", TOOLS))
    return tmp_path / "shop_gate.py"


@pytest.fixture
def server(tmp_path):
    return mock_server(tmp_path, TOOLS)


@pytest.fixture
def client(file, home, server):
    with relayed(file, home, server) as client:
        yield client


def reached(folder, name):
    return [call["arguments"] for call in notes(folder, "calls") if call["name"] == name]


def messages(folder, method):
    return [message for message in notes(folder, "messages") if message.get("method") == method]


# ---- Passing things through ----------------------------------------------------------------------


@pytest.mark.parametrize("upstream_era", ERAS)
@pytest.mark.parametrize("era", ERAS)
def test_answers_pass_as_they_are_between_any_protocols(file, home, tmp_path, era, upstream_era):
    if upstream_era == NEW:
        (tmp_path / "modern").touch()
    caption, image = {"type": "text", "text": "A"}, {"type": "image", "data": "", "mimeType": "a/b"}
    results = [
        {"content": [caption, image, caption, image], "_meta": {"com.example/cost": 3}},
        {"content": [{"type": "doodle"}], "structuredContent": {"id": 2**70, "none": None}},
        {"content": [caption], "isError": True, "unheardOf": None},
    ]
    error = {"code": -32602, "message": "Invalid params", "data": {"did_you_mean": "Ellery"}}
    added = {"resultType": "complete"} if era == NEW else {}
    with relayed(file, home, mock_server(tmp_path, TOOLS), era=era) as client:
        assert client.ask("tools/list")["result"]["tools"] == TOOLS
        for result in results:
            sent = json.loads(json.dumps(result).replace(str(2**70), "7"))
            assert client.call("put", result=sent)["result"] == sent | added
        line = json.dumps({"jsonrpc": "2.0", "id": "ID", "result": results[1]})
        assert client.call("look", lines=[line])["result"] == results[1] | added
        bare = {"structuredContent": {"room": "RSV-60417"}}
        assert client.call("put", result=bare)["result"] == bare | DONE | added
        assert client.call("put", error=error)["error"] == error
        meta = {"progressToken": "p", "traceparent": "t"}
        client.ask("tools/call", name="look", arguments={}, _meta=meta)
    news = {"progressToken": "p", "progress": 1, "total": 2, "message": "Half way."}
    assert [each["params"] for each in client.heard] == [news]
    assert messages(tmp_path, "tools/call")[-1]["params"]["_meta"]["traceparent"] == "t"
    assert verified(home)["ok"]


def test_resources_and_prompts_are_recorded_and_can_be_kept_back(file, home, server, tmp_path):
    with relayed(file, home, server) as client:
        assert client.hello["instructions"] == "Use cents."
        assert client.ask("resources/read", uri="db://a")["result"] == {"asked": {"uri": "db://a"}}
        assert client.ask("prompts/get", name="audit")["result"] == {"asked": {"name": "audit"}}
        assert "error" in client.call("resources/read", uri="db://a")
    steps = [(body["action"], body["inputs"]) for body in bodies(home) if "output" in body]
    assert steps == [("resources/read", {"uri": "db://a"}), ("prompts/get", {"name": "audit"})]
    edit(file, "resources=True", "resources=False")
    with relayed(file, home, server) as client:
        assert "resources" not in client.hello["capabilities"]
        assert "error" in client.ask("resources/list")
        assert "error" in client.ask("resources/read", uri="db://a")
    assert len(messages(tmp_path, "resources/read")) == 1


def test_calls_run_side_by_side_and_only_a_read_is_cancelled(client, home, tmp_path):
    writes = [client.begin("put", then="wait", n=n) for n in range(4)]
    read = client.begin("look", then="wait")
    eventually(lambda: len(notes(tmp_path, "calls")) == 5)
    for number in writes.pop(), read:
        client.send(method="notifications/cancelled", params={"requestId": number})
    [cancelled] = eventually(lambda: messages(tmp_path, "notifications/cancelled"))
    [sent] = [m for m in messages(tmp_path, "tools/call") if m["params"]["name"] == "look"]
    assert cancelled["params"]["requestId"] == sent["id"]
    (tmp_path / "go").touch()
    assert [client.finish(write)["result"] for write in writes] == [DONE] * 3
    eventually(lambda: sum("finished" in body for body in bodies(home)) == 4)


def test_a_tool_that_changes_while_it_is_served_is_withheld(client, tmp_path):
    mock_server(tmp_path, [tool("look", destructiveHint=True), *TOOLS[1:]])
    news = {"jsonrpc": "2.0", "method": "notifications/tools/list_changed"}
    client.call("put", lines=[json.dumps(news)])
    assert "'look' is changed" in client.says("look")
    assert (client.tool_names(), client.heard) == (["put", "set", "drop"], [news])
    assert reached(tmp_path, "look") == []


def test_a_reads_inputs_can_be_erased(client, file, home):
    client.call("look", name="Zenobia Quillfeather")
    command(file, "sessions", "erase", bodies(home)[-1]["session"], "--yes", "--home", home)
    assert b"Zenobia" not in store(home).read_bytes()


# ---- Approvals and rules -------------------------------------------------------------------------


def test_requests_and_decisions_outlive_other_calls(client, file, home, tmp_path):
    waiting = [client.call("drop", n=n) for n in range(3)]
    assert all(answer["result"]["isError"] for answer in waiting)
    assert len(text_of(waiting[0]).splitlines()) == 2
    for answer in waiting[:2]:
        approve(file, home, text_of(answer))
    with as_a_person(file, home) as gate:
        gate.reject(open_items(file, home, "waiting")[0]["seq"], by="Ann", reason="It is needed.")
    client.call("put")
    assert [client.call("drop", n=n)["result"] for n in range(2)] == [DONE] * 2
    assert "Ann rejected this call: It is needed." in client.says("drop", n=2)
    assert "needs a person's approval" in client.says("drop", n=0)
    assert reached(tmp_path, "drop") == [{"n": 0}, {"n": 1}]


def test_an_approval_counts_only_for_its_own_upstream(file, home, server, tmp_path):
    flags = "--env", "DATABASE", "--label"
    with (
        relayed(file, home, server, *flags, "staging", DATABASE="first-value") as staging,
        relayed(file, home, server, *flags, "prod", DATABASE="second-value") as prod,
    ):
        said = staging.says("drop")
        assert "staging (python" in command(file, "approvals", "--home", home).stdout
        approve(file, home, said, lasts=timedelta(hours=1))
        assert "needs a person's approval" in prod.says("drop")
        assert reached(tmp_path, "drop") == []
        assert [staging.call("drop", n=n)["result"] for n in range(2)] == [DONE] * 2
    assert b"-value" not in store(home).read_bytes()


def test_a_client_that_can_ask_its_user_does(file, home, server, tmp_path):
    sent = {"sort": {"votes": "down", "age": "up"}}
    with relayed(file, home, server, era=NEW, capabilities=FORMS) as client:
        asked = client.call("drop", **sent)["result"]
        question = asked["inputRequests"]["approval"]["params"]["message"]
        assert '{"votes": "down", "age": "up"}' in question
        answer = {"approval": {"action": "accept", "content": {"approve": True}}}
        again = {"requestState": asked["requestState"], "inputResponses": answer}
        result = client.ask("tools/call", name="drop", arguments=sent, **again)["result"]
    assert result == DONE | {"resultType": "complete"}
    assert json.dumps(reached(tmp_path, "drop")) == json.dumps([sent])


def test_with_wait_a_call_goes_on_once_it_is_approved(file, home, server):
    with relayed(file, home, server, "--wait", "60") as client:
        dropping = client.begin("drop")
        [request] = eventually(lambda: open_items(file, home, "waiting"))
        approve(file, home, f"Request {request['seq']} waits")
        assert client.finish(dropping)["result"] == DONE


def test_a_rule_asks_runs_or_forbids_and_sees_only_the_right_types(file, home, server, tmp_path):
    edit(file, "\nGATE =", RULES)
    edit(file, '"drop": True,', '"drop": is_forced, "look": is_forced')
    with relayed(file, home, server) as client:
        assert client.call("drop", force=False)["result"] == DONE
        assert "at .force must be true or false" in client.says("drop", force="true")
        approve(file, home, client.says("drop", force=True), lasts=timedelta(hours=1))
        for name in "drop", "look":
            assert client.says(name, file=".env") == "Leave .env alone."
    assert notes(tmp_path, "calls") == [{"name": "drop", "arguments": {"force": False}}]


def test_a_write_needs_a_look_at_all_of_that_object_as_it_is_now(file, home, server, tmp_path):
    edit(file, "look_first={}", 'look_first={"drop": ("look", "file")}')
    refused, menu = 'Call look with exactly {"file": "menu"}', tmp_path / "menu"
    with relayed(file, home, server) as client, relayed(file, home, server) as other:

        def write(caller=client):
            return caller.says("drop", file="menu", text="tea")

        client.call("look", file="prices")
        client.call("look", file="menu", error={"code": -32001, "message": "Timed out."})
        assert refused in write()
        assert client.says("look", file="menu") == "No such file."
        assert refused in write(other)
        approve(file, home, write())
        menu.write_text("latte")
        assert refused in write()
        client.call("look", file="menu", head=1)
        assert refused in write()
        client.call("look", file="menu")
        client.call("look", file="menu", head=1)
        assert (write(), menu.read_text()) == ("tea", "tea")
    assert len(reached(tmp_path, "drop")) == 1
    assert [body.get("refusal_reason") for body in bodies(home)].count("look_first") == 4


def test_of_two_writes_after_one_look_only_one_runs(file, home, server, tmp_path):
    edit(file, "look_first={}", 'look_first={"put": ("look", "file")}')
    with relayed(file, home, server) as client:
        client.call("look", file="menu")
        writes = [client.begin("put", file="menu", text=text) for text in ("tea", "mate")]
        said = [text_of(client.finish(write)) for write in writes]
    assert sum("Call look" in each for each in said) == len(reached(tmp_path, "put")) == 1


def test_once_holds(file, home, server):
    edit(file, "look_first={}", 'once={"put": "order"}')
    with relayed(file, home, server) as client:
        assert client.call("put", order="A-1")["result"] == DONE
        assert client.call("put", order="A-1", note="Again.")["result"]["isError"]
        assert client.call("put", order="A-2")["result"] == DONE


def test_two_calls_that_wait_on_one_request_run_once(file, home, server, tmp_path):
    with relayed(file, home, server, "--wait", "60") as client:
        calls = [client.start("tools/call", name="drop", arguments={}, _meta={"progressToken": 1})]
        calls += [client.begin("drop")]
        client.call("put")  # By now both wait.
        approve(file, home, "Request 1 waits", lasts=timedelta(hours=1))
        results = [client.finish(call)["result"] for call in calls]
    assert results.count(DONE) == len(reached(tmp_path, "drop")) == 1
    progress = [news["params"]["progress"] for news in client.heard]
    assert progress == sorted(set(progress))


def test_look_first_with_a_misspelt_input_is_refused(file, home, server):
    edit(file, "look_first={}", 'look_first={"drop": ("look", "path")}')
    for name in "serve", "doctor":
        said = command(file, name, "--home", home, "--", *server, code=1).stderr
        assert "'path', which is no input of 'drop'" in said


# ---- When things go wrong ------------------------------------------------------------------------


def test_a_doubt_stops_its_call_everywhere_and_holds_its_tool_back(file, home, server, tmp_path):
    timed_out = {"error": {"code": -32001, "message": "Request timed out"}}
    with relayed(file, home, server) as client:
        approve(file, home, client.says("drop", **timed_out), lasts=timedelta(hours=1))
        assert "may have acted" in client.says("drop", **timed_out)
        assert client.call("look", **timed_out)["error"] == timed_out["error"]
        assert "is in doubt" in client.says("drop", reworded=True)
        assert client.call("put")["result"] == DONE
    with relayed(file, home, [*server, "a new token"]) as client:
        assert "--not-happened" in client.says("drop", **timed_out)
    [doubt] = open_items(file, home, "in_doubt")
    with as_a_person(file, home) as gate:
        assert "error" not in gate.settle(doubt["session"], happened=True, by="test")
    with relayed(file, home, server) as client:
        assert client.call("drop", reworded=True)["result"] == DONE
    assert reached(tmp_path, "drop") == [timed_out, {"reworded": True}]
    # Only the code is recorded, since an upstream's words may quote a password.
    assert any(e.get("message", "").endswith("with the error -32001.") for e in bodies(home))
    assert verified(home)["ok"]


def test_after_a_crash_in_one_write_the_next_is_told_of_the_restart(client):
    client.call("set", database="sandbox")
    assert "may have acted" in client.says("put", then="die")
    assert "was restarted" in client.says("set", row=1)


def test_a_read_that_never_ends_does_not_keep_the_gate_alive(client, tmp_path):
    client.begin("look", then="wait")
    eventually(lambda: reached(tmp_path, "look"))
    client.child.terminate()
    client.child.wait(60)


def test_the_repeat_of_a_failed_write_waits_for_a_person(client, file, home, monkeypatch):
    long = {"then": "error", "body": "A long report. " * 100}
    assert [client.says("set", then="error") for _ in range(2)] == ["No shelf."] * 2
    assert client.says("put", **long) == client.says("put", then="error") == "No shelf."
    client.call("look")
    said = client.says("put", **long)
    assert "This same call failed" in said
    with as_a_person(file, home) as gate, monkeypatch.context() as later:
        assert gate.machine.reason_to_ask(gate.ledger, "put", long)
        now = utc_now()
        later.setattr("ledger.utc_now", lambda: now + timedelta(minutes=61))
        assert gate.machine.reason_to_ask(gate.ledger, "put", long) is None
    approve(file, home, said)
    assert client.says("put", **long) == "No shelf."
    client.call("set")
    assert client.says("put", **long) == "No shelf."


@pytest.mark.skipif(os.name != "posix", reason="it signals a process")
def test_a_restart_holds_back_the_next_writes_and_uses_no_approval(client, file, home, tmp_path):
    client.call("put", database="sandbox")
    approve(file, home, client.says("drop"))
    os.kill(pid := notes(tmp_path, "starts")[0]["pid"], signal.SIGKILL)
    eventually(lambda: has_ended(pid))
    assert "was restarted" in client.says("drop")
    assert client.call("drop")["result"] == DONE


def test_an_http_upstream_killed_in_mid_write_leaves_a_doubt(file, home, tmp_path):
    with mock_on_http(tmp_path, TOOLS) as (url, child), relayed(file, home, [url]) as client:
        assert "HTTP 401" in client.says("put", status=401)
        putting = client.begin("put", then="wait")
        eventually(lambda: notes(tmp_path, "calls"))
        child.kill()
        child.wait()
        assert "may have acted" in text_of(client.finish(putting))
        assert "No call was carried out" in client.says("set")
    assert [item["inputs"] for item in open_items(file, home, "in_doubt")] == [{"then": "wait"}]


@pytest.mark.parametrize("era", [OLD, NEW])
def test_on_a_shared_server_each_caller_must_look_for_itself(file, home, server, tmp_path, era):
    edit(file, "look_first={}", 'look_first={"put": ("look", "file")}')
    tokens = {"ann": "a" * 32, "bob": "b" * 32}
    (tmp_path / "tokens").write_text("".join(f"{name} {tokens[name]}\n" for name in tokens))
    (tmp_path / "tokens").chmod(0o600)
    flags = "--transport", "http", "--port", "0", "--tokens", tmp_path / "tokens", "--home", home
    with process(file, "serve", *flags, "--", *server) as child:
        url = child.stderr.readline().split()[-1]
        with (
            connect(url, era, token=tokens["ann"]) as ann,
            connect(url, era, token=tokens["bob"]) as bob,
        ):
            ann.ask("call_tool", "look", {"file": "menu"})
            write = "call_tool", "put", {"file": "menu", "text": "tea"}
            assert "Call look" in bob.ask(*write)["content"][0]["text"]
            assert ann.ask(*write)["content"][0]["text"] == "tea"
