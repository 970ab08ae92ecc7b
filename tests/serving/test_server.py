"""Real stdio servers, from source and vendored, under the SDK's client in both eras."""

import json
import sys
from pathlib import Path

import pytest
from mcp import MCPError
from support import (
    COFFEE,
    ERAS,
    NEW,
    OLD,
    ORDER,
    TICKET,
    TRIAGE,
    bodies,
    command,
    serve,
    verified,
    walk,
    wire,
)


@pytest.fixture(params=["source", pytest.param("vendored", marks=pytest.mark.slow)])
def copy_of(request, tmp_path):
    def copy_of(agent):
        if request.param == "source":
            return agent
        command(agent, "vendor", "-o", tmp_path / "one file.py")
        return tmp_path / "one file.py"

    return copy_of


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize(
    ("agent", "steps"),
    [(COFFEE, ORDER), pytest.param(TRIAGE, TICKET, marks=pytest.mark.slow)],
    ids=["c", "t"],
)
def test_an_agent_runs_to_its_end_through_refusals_and_a_kill(copy_of, home, agent, steps, era):
    agent = copy_of(agent)
    with wire(agent, home) as doomed:
        handle = walk(doomed, steps[:1])["session"]
    with serve(agent, home, era) as client:
        early = client.result("step", {"action": steps[-1][0], "session": handle})
        assert early["structuredContent"]["error"] == "invalid_transition"
        assert not early["isError"]
        last = walk(client, steps[1:], handle)
        assert (last["session"], last["valid_next_actions"]) == (handle, [])
        assert client.call("get_session", session=handle)["status"] == "finished"
        assert client.call("fork_at", sequence_id=1, session=handle)["error"] == "cannot_fork"
        assert client.call("reset_session")["state"] == {"stage": "new"}
    assert verified(home, last["receipt"])["ok"]


@pytest.mark.slow
def test_an_old_connection_has_a_current_session(copy_of, home):
    with serve(copy_of(COFFEE), home, OLD) as client:
        assert json.loads(client.read("theodosia://next")) == ["take_order"]
        first, second = (client.step(*step) for step in ORDER[:2])
        assert first["session"] == second["session"]
        assert json.loads(client.read("theodosia://state")) == second["state"]
        assert json.loads(client.read("theodosia://next")) == second["valid_next_actions"]
        assert [item["seq"] for item in json.loads(client.read("theodosia://history"))] == [1, 2]
        other = client.call("reset_session")["session"]
        client.read(f"coffee-agent://sessions/{first['session']}/state")
        assert client.call("get_session")["session"] == other
        client.call("get_session", session=first["session"])
        assert client.step("cancel")["sessions"] == [other, first["session"]]
        client.step("cancel", session=first["session"])
        assert client.step(*ORDER[0])["session"] == other


@pytest.mark.slow
def test_a_new_request_stands_alone(copy_of, home):
    with serve(copy_of(COFFEE), home, NEW) as client:
        first, second = (client.step(*step) for step in ORDER[:2])
        assert second["error"] == "invalid_transition" and second["session"] != first["session"]
        assert "this is a new one" in second["next_hint"] and "get_session" in second["next_hint"]
        listed = client.call("get_session")["sessions"]
        assert [row["session"] for row in listed] == [second["session"], first["session"]]
        assert client.call("fork_at", sequence_id=1)["state"] == first["state"]


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.slow
def test_the_server_describes_itself(copy_of, home, era):
    with serve(copy_of(COFFEE), home, era) as client:
        assert "valid_next_actions" in client.client.instructions
        tools = client.ask("list_tools")["tools"]
        text = json.dumps({"tools": tools}, separators=(",", ":"))
        assert [tool["name"] for tool in tools] == [
            "step",
            "get_session",
            "reset_session",
            "fork_at",
        ]
        assert "idempotency_key" not in text and len(text) <= 4000 and "1 to 100" in text
        assert not any(word in text for word in ("anyOf", "oneOf", "$ref", '"type":['))
        assert [tool["annotations"]["readOnlyHint"] for tool in tools] == [
            False,
            True,
            False,
            False,
        ]

        listed = [resource["uri"] for resource in client.ask("list_resources")["resources"]]
        graph, mermaid, dot = map(client.read, listed)
        assert {"from": "pay", "to": "fulfill", "condition": None} in json.loads(graph)[
            "transitions"
        ]
        assert "pay --> fulfill" in mermaid and '"pay" -> "fulfill"' in dot
        assert client.read("theodosia://graph/dot") == dot

        reply = walk(client, ORDER[:2])
        templates = client.ask("list_resource_templates")["resourceTemplates"]
        state, history = (client.read(t["uriTemplate"].format(**reply)) for t in templates)
        assert json.loads(state) == reply["state"]
        assert [item["action"] for item in json.loads(history)] == ["take_order", "add_modifier"]
        for uri in "coffee-agent://sessions/s1/state", "coffee-agent://state", "other://graph":
            with pytest.raises(MCPError, match="There is no"):
                client.read(uri)
        with pytest.raises(MCPError, match="The tools are step"):
            client.call("_append")


@pytest.mark.slow
def test_strict_errors_marks_refusals(home):
    with serve(COFFEE, home, NEW, "--strict-errors") as client:
        assert client.result("step", {"action": "pay"})["isError"]
        assert not client.result("step", {"action": "take_order", "item": "tea"})["isError"]


def test_nothing_that_a_client_sends_ends_the_server(copy_of, home):
    def step(arguments):
        params = '{"name":"step","arguments":' + arguments + "}"
        return client.send('{"jsonrpc":"2.0","id":1,"method":"tools/call","params":' + params + "}")

    with wire(copy_of(COFFEE), home) as client:
        for arguments in [
            "{}",
            '{"action":["pay"],"self":1}',
            '{"action":"take_order","inputs":{"item":"tea","qty":NaN}}',
            '{"action":"take_order","inputs":{"item":"tea","qty":' + "9" * 30 + "}}",
            r'{"action":"take_order","inputs":"{\"item\":\"\\ud800\",\"\\udc00\":1}"}',
            '{"action":"take_order","item":' + "[" * 100 + "]" * 100 + "}",
            '{"action":"take_order","item":"' + "x" * 5_000_000 + '"}',
            '{"action":"take_order","item":"tea","idempotency_key":{}}',
        ]:
            assert step(arguments)["result"]["structuredContent"]["error"] == "validation_failed"
        for arguments in r'{"action":"\ud800"}', '{"item":' + "[" * 5000 + "]" * 5000 + "}", "7":
            assert "error" in step(arguments)  # These never reach the gate.
        assert client.step(*ORDER[0], wait_for_previous=True)["state"]["item"] == "latte"
    assert len(json.dumps(bodies(home))) < 10_000


NOISY = """
import os
from dict_machine import START, Machine, run

def shout(state):
    print("in an action")
    os.write(1, b"below Python\\n")
    return {"stage": "heard"}

def crash(state):
    return {"x": 1 / 0}

def leave(gate=None):
    raise SystemExit

# The SDK calls this attribute provisional, so a server has to start without it.
import mcp.server
start = mcp.server.Server.__init__
def start_with_other_middleware(self, *arguments, **options):
    start(self, *arguments, **options)
    self.middleware = ()
mcp.server.Server.__init__ = start_with_other_middleware

GRAPH = {START: ["shout"], "shout": ["crash"], "crash": []}
run(Machine("noisy", GRAPH, [shout, crash]), tools=[leave], prompts=[leave])
"""


@pytest.mark.slow
def test_an_action_that_prints_or_crashes_leaves_the_protocol_whole(tmp_path, home):
    (tmp_path / "noisy.py").write_text(NOISY)
    with wire(tmp_path / "noisy.py", home, PYTHONUNBUFFERED="") as client:
        assert client.step("shout")["state"] == {"stage": "heard"}
        assert client.call("leave")["error_type"] == "SystemExit"
        assert "SystemExit" in client.request("prompts/get", {"name": "leave"})["error"]["message"]
        result = client.result("step", {"action": "crash"})
        assert result["isError"]
        assert result["structuredContent"]["error_type"] == "ZeroDivisionError"
        assert client.child.communicate()[0] == ""
        assert client.child.returncode == 0


@pytest.mark.slow
def test_a_line_past_the_limit_is_refused_in_little_memory(home, full):
    padding = "x" * (300_000_000 if full else 17_000_000)
    with wire(COFFEE, home) as client:
        for before, after in ('"id":7,', ""), ("", ',"id":7'):
            client.child.stdin.write('{"jsonrpc":"2.0",' + before + '"params":{"id":1,"a":"')
            client.child.stdin.write(padding)
            answer = client.send('"},"method":"tools/call"' + after + "}")
            assert answer["id"] == 7 and "at most 16,000,000 bytes" in answer["error"]["message"]
        assert "error" not in client.step(*ORDER[0])
        if (status := Path(f"/proc/{client.child.pid}/status")).exists():
            assert int(status.read_text().split("VmHWM:")[1].split()[0]) < 200_000  # kB


def call_with(item):
    arguments = '{"action":"take_order","item":' + item + "}"
    params = '{"name":"step","arguments":' + arguments + "}"
    return '{"jsonrpc":"2.0","id":7,"method":"tools/call","params":' + params + "}"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it caps the memory of another process")
def test_millions_of_small_values_are_refused_under_a_cap_on_memory(home):
    import resource

    with wire(COFFEE, home) as client:
        resource.prlimit(client.child.pid, resource.RLIMIT_AS, (1_500_000_000,) * 2)
        for value in "[]", "{}", "0", '""', '{"":{}}', "[" * 90 + "]" * 90:
            values = [value] * (15_000_000 // (len(value) + 1))
            answer = client.send(call_with(f"[{','.join(values)}]"))
            assert answer["id"] == 7 and "500,000 JSON values" in answer["error"]["message"]
        just_under, in_a_text = json.dumps([{}] * 499_000), json.dumps('[],\\"' * 2_000_000)
        for item in just_under, in_a_text:
            reply = client.send(call_with(item))["result"]["structuredContent"]
            assert reply["error"] == "validation_failed"
        assert "error" not in client.step(*ORDER[0])


def test_a_line_that_is_no_message_gets_an_error_and_the_server_goes_on(home):
    with wire(COFFEE, home) as client:
        for line, call_id, code, cause in [
            (call_with('"tea"')[:-1], 7, -32700, "Expecting ',' delimiter"),
            (call_with("'tea'"), 7, -32700, "Expecting value"),
            (call_with('"tea"') * 2, 7, -32700, "Extra data"),
            (call_with("[" * 200_000 + "]" * 200_000), 7, -32700, "nested"),
            ('{"jsonrpc":"2.0","id":12', None, -32700, "one line of JSON"),
            ('{"id":007,"method":"ping"}', None, -32700, "one line of JSON"),
            ('"' + '\\"' * 1_000_000, None, -32700, "Invalid control character"),
            ("hello", None, -32700, "one line of JSON"),
            ("[]", None, -32600, "one object"),
            ('{"jsonrpc":"2.0","id":"a"}', "a", -32600, "with a method"),
        ]:
            answer = client.send(line)
            assert (answer["id"], answer["error"]["code"]) == (call_id, code)
            assert cause in answer["error"]["message"]
        assert not home.exists()
        as_a_shell_may_send_it = "\r\n\ufeff" + call_with('"tea"')
        assert client.send(as_a_shell_may_send_it)["result"]["structuredContent"]["seq"] == 1


@pytest.mark.slow
def test_calls_sent_at_once_are_taken_in_order_and_answered_after_the_input_ends(home):
    with wire(COFFEE, home) as client:
        calls = [
            {"jsonrpc": "2.0", "id": number, "method": "tools/call"}
            | {"params": {"name": "step", "arguments": {"action": action, "inputs": inputs}}}
            for number, (action, inputs) in enumerate(ORDER)
        ]
        answers, _ = client.child.communicate("".join(json.dumps(call) + "\n" for call in calls))
    assert len(answers.splitlines()) == 4 and '"stage":"fulfilled"' in answers
