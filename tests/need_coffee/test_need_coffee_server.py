"""The MCP server, through the SDK's client."""

import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from mcp import MCPError
from need_coffee_support import (
    ROOT,
    SCRIPT,
    CoffeeWire,
    cli,
    connected,
    failed,
    jsonl,
    ok,
    replay,
    report,
    serving,
    sql,
    stored_bytes,
)
from support import ERAS, NEW, OLD, process

import need_coffee

IDS = {"agent_id": "bot/1", "run_id": "fix tests/é"}
FAILURE = IDS | {"event_type": "tool_error", "signature": "pytest-same-assertion"}


@pytest.fixture(scope="module")
def servers(tmp_path_factory):
    """One server for each era, since starting one takes longer than any test here."""
    path = tmp_path_factory.mktemp("served") / "store" / "coffee.sqlite3"
    with connected(OLD, path) as old, connected(NEW, path) as new:
        yield path, {OLD: old, NEW: new}


@pytest.fixture
def client(servers, request, monkeypatch):
    path, clients = servers
    monkeypatch.setenv("AGENT_NEED_COFFEE_DB", str(path))
    shutil.rmtree(path.parent, ignore_errors=True)
    return clients[getattr(request, "param", NEW)]


@pytest.mark.parametrize("client", ERAS, indirect=True)
def test_a_loop_a_break_and_a_review(client):
    client.call("report_event", **IDS | {"run_id": "earlier"})
    for _ in range(3):
        reply = client.call("report_event", **FAILURE)
    state, recovery = reply["state"], reply["recovery"]
    assert (reply["event_id"], state["status"]) == (4, "stuck")
    assert (recovery["severity"], recovery["action"]) == ("high", "create_checkpoint")
    assert state["dominant_failure_signature"] == "pytest-same-assertion"
    assert state["repeated_failure_count"] == state["failure_events"] == 3
    assert (state["loop_score"], state["friction_score"]) == (0.6, 0.6)
    assert client.call("get_state", **IDS) == state
    assert client.call("recommend_recovery", **IDS)["recovery"] == recovery

    pause = client.call("take_break", **IDS, goal="green", next_action="bisect")
    after = pause["state_after_break"]
    assert (pause["recovery"]["action"], pause["recovery"]["checkpoint_prompt"]) == ("continue", "")
    assert (after["status"], after["total_events"], after["loop_score"]) == ("steady", 0, 0)
    assert after["last_checkpoint"] == pause["checkpoint"]
    assert pause["checkpoint"]["next_action"] == "bisect"

    prompt = client.ask("get_prompt", "coffee_recovery_review", IDS)
    review = prompt["messages"][0]["content"]["text"]
    assert "exactly one next action" in review
    assert '"next_action": "bisect"' in review
    assert json.loads(client.read("coffee://agents/bot%2F1/state")) == after
    timeline = json.loads(client.read("coffee://runs/fix%20tests%2F%C3%A9/timeline"))
    kinds = [event["event_type"] for event in timeline["events"]]
    assert (kinds, timeline["omitted"]) == (["tool_error"] * 3 + ["coffee_break"], 0)
    assert json.loads(client.read("coffee://runs/nobody/timeline"))["events"] == []
    assert len(client.ask("list_resource_templates")["resourceTemplates"]) == 2
    prompts = client.ask("list_prompts")["prompts"]
    assert [listed["name"] for listed in prompts] == ["coffee_recovery_review"]
    with pytest.raises(MCPError, match="'runid' is not an argument"):
        client.ask("get_prompt", "coffee_recovery_review", {"runid": "x"})

    empty = client.call("take_break", **IDS)
    assert empty["checkpoint"] == pause["checkpoint"]
    assert client.call("clear_run", **IDS) == {"status": "cleared", **IDS}
    assert client.call("get_state", **IDS)["last_event_at"] is None
    assert sql("SELECT run_id FROM events") == [("earlier",)]
    assert b"bisect" not in stored_bytes()


def test_a_break_does_not_answer_for_the_person(client):
    for _ in range(5):
        client.call("report_event", **FAILURE)
    recovery = client.call("take_break", **IDS, goal="green")["recovery"]
    assert recovery["action"] == "ask_human"
    assert "coffee_take_break" not in str(recovery)


def test_arguments_are_checked_by_name(client):
    wrong = [
        {"sucess": False},
        {"action": "ran pytest"},
        {
            "task_progres": "",
        },
        {"success": "maybe"},
        {"tokens": -1},
        {"tokens": 1.5},
        {"tokens": True},
        {"retries": 10**30},
        {"latency_ms": "NaN"},
        {"message": ["a"]},
        {"message": "x" * 2_000_001},
        {"run_id": "x" * 501},
    ]
    for arguments in wrong:
        reply = client.call("report_event", **arguments)
        assert reply["error"] == "invalid_arguments"
        assert reply["message"].startswith(repr(*arguments))
    quoted = {"success": "false", "tokens": "3", "wait_for_previous": True}
    quoted |= {
        "task_progress": "- [x] tests",
        "toolCallId": "c1",
        "action": "send",
        "retries": None,
    }
    reply = client.call("report_event", **quoted, message="x" * 2_000_000)
    assert (reply["event_id"], reply["state"]["failure_events"]) == (1, 1)
    assert reply["state"]["total_tokens"] == 3
    assert len(stored_bytes()) < 100_000


def test_null_means_absent(client):
    nulls = dict.fromkeys(need_coffee.EVENT) | {"run_id": "null", "signature": "None"}
    state = client.call("report_event", **nulls)["state"]
    assert (state["agent_id"], state["run_id"], state["success_events"]) == (
        "default",
        "default",
        1,
    )
    assert sql("SELECT signature FROM events") == [("",)]


@pytest.mark.parametrize(("client", "code"), [(OLD, -32002), (NEW, -32602)], indirect=["client"])
def test_what_does_not_exist_gets_the_code_that_its_era_gives(client, code):
    with pytest.raises(MCPError, match="The tools are coffee_report_event") as tool:
        client.call("brew")
    with pytest.raises(MCPError, match="The resources are") as resource:
        client.read("coffee://elsewhere")
    assert (tool.value.code, resource.value.code) == (-32602, code)


@pytest.mark.slow
def test_the_server_answers_as_replay_does_and_keeps_the_newest_events(client, full):
    events = [ok("Read", f"f{n}", f"text {n}") for n in range(200)]
    events += [failed("sh", "make", "no")] * 5 + [{"event_type": "coffee_break"}]
    events += [failed("sh", "make", "no"), {"event_type": "user_message"}]
    for n, (event, expected) in enumerate(zip(events, replay(events), strict=True)):
        reply = client.call("report_event", **event) if full or n > 190 else report(**event)
        assert expected.items() <= (reply["state"] | reply["recovery"]).items()
    timeline = json.loads(client.read("coffee://runs/default/timeline"))
    assert [event["event_id"] for event in timeline["events"]] == list(range(9, 209))
    assert timeline["omitted"] == 8
    assert cli("timeline", "default", "--limit", 1)[0].startswith("207 earlier events")


def test_the_skill_names_only_what_exists(client):
    skill = (ROOT / "skills" / "agent-need-coffee" / "SKILL.md").read_text(encoding="utf-8")
    assert re.match(r"---\nname: agent-need-coffee\ndescription: .+\n---\n", skill)
    tools = {tool["name"]: tool for tool in client.ask("list_tools")["tools"]}
    destructive = [name for name in tools if tools[name]["annotations"]["destructiveHint"]]
    assert destructive == ["coffee_clear_run"]
    for name, arguments in re.findall(r"^(coffee_\w+) (\{.*?\})$", skill, re.M | re.S):
        assert not client.result(name, json.loads(arguments))["isError"]
    reply = client.call("recommend_recovery")
    known = {*tools, *need_coffee.NEXT_STEPS, *reply, *reply["state"], *reply["recovery"]}
    for tool in tools.values():
        known |= set(tool["inputSchema"]["properties"])
    types = tools["coffee_report_event"]["inputSchema"]["properties"]["event_type"]
    known |= set(re.findall(r"\w+", types["description"]))
    named = set(re.findall(r"`([a-z_]+)`", skill))
    assert {*tools, *need_coffee.NEXT_STEPS} <= named <= known
    assert sql("SELECT count(*) FROM events") == [(2,)]


WITHOUT_MIDDLEWARE = """
import mcp.server, need_coffee

class Server(mcp.server.Server):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self.hidden = vars(self).pop("middleware")

    async def run(self, *arguments):
        self.middleware = self.hidden
        await super().run(*arguments)

mcp.server.Server = Server
need_coffee.serve()
"""


@pytest.mark.slow
def test_it_serves_on_an_sdk_without_the_provisional_middleware_list():
    with process("-c", WITHOUT_MIDDLEWARE) as child:
        assert CoffeeWire(child).call("get_state")["status"] == "steady"


@pytest.mark.slow
def test_a_line_past_the_limit_is_refused_in_little_memory(full):
    call = '"method":"tools/call","params":{"name":"coffee_report_event","arguments":{"id":5,"a":"'
    with serving() as server:
        for start, end, expected in [
            ('{"jsonrpc":"2.0","id":7,', '"}}}', 7),
            ("{", '"}},"jsonrpc":"2.0","id":"last"}', "last"),
            ("{", '","id":6}}}', None),
        ]:
            server.child.stdin.write(start + call)
            server.child.stdin.writelines(["x" * 1_000_000] * (300 if full else 32))
            reply = server.send(end)
            assert (reply["id"], reply["error"]["code"]) == (expected, -32600)
            assert "over 32,000,000 bytes" in reply["error"]["message"]
        if sys.platform == "linux":
            status = Path(f"/proc/{server.child.pid}/status").read_text()
            assert int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) < 200_000
        longest = "\N{GRINNING FACE}" * (2_000_000 if full else 20)  # 12 bytes each, as JSON
        assert server.call("report_event", message=longest)["event_id"] == 1


@pytest.mark.slow
def test_fed_from_a_file_it_answers_every_request(full):
    hello = {"protocolVersion": OLD, "capabilities": {}, "clientInfo": {"name": "", "version": ""}}
    call = {"name": "coffee_report_event", "arguments": {}}
    for count in range(1, 60 if full else 20, 6):
        requests = [{"id": 0, "method": "initialize", "params": hello}]
        requests += [{"id": n + 1, "method": "tools/call", "params": call} for n in range(count)]
        given = jsonl({"jsonrpc": "2.0", **request} for request in requests)
        output, _ = cli("serve", stdin=given, command=[sys.executable, SCRIPT])
        answered = [
            reply["id"] for reply in map(json.loads, output.splitlines()) if reply["result"]
        ]
        assert sorted(answered) == list(range(count + 1))
