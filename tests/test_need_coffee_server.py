"""The MCP server, through the SDK's client."""

import asyncio
import json
import os
import re
import sys

import pytest
from mcp import Client, MCPError, StdioServerParameters
from need_coffee_support import ROOT, SCRIPT, cli, failed, ok, replay, sql, stored_bytes

import need_coffee

IDS = {"agent_id": "bot/1", "run_id": "fix tests/é"}
FAILURE = IDS | {"event_type": "tool_error", "signature": "pytest-same-assertion"}


def session(conversation, mode="auto"):
    async def run():
        server = StdioServerParameters(
            command=sys.executable, args=[str(SCRIPT), "serve"], env=dict(os.environ)
        )
        async with Client(server, mode=mode) as client:
            await conversation(client)

    asyncio.run(run())


async def call(client, tool, arguments):
    result = await client.call_tool(f"coffee_{tool}", arguments)
    assert json.loads(result.content[0].text) == result.structured_content
    assert result.is_error == ("error" in result.structured_content)
    return result.structured_content


async def resource(client, uri):
    return json.loads((await client.read_resource(uri)).contents[0].text)


@pytest.mark.parametrize(("mode", "era"), [("auto", "2026-07-28"), ("legacy", "2025-11-25")])
def test_a_loop_a_break_and_a_review(mode, era):
    async def conversation(client):
        assert client.protocol_version == era
        await call(client, "report_event", IDS | {"run_id": "earlier"})
        for _ in range(3):
            reply = await call(client, "report_event", FAILURE)
        state, recovery = reply["state"], reply["recovery"]
        assert (reply["event_id"], state["status"]) == (4, "stuck")
        assert (recovery["severity"], recovery["action"]) == ("high", "create_checkpoint")
        assert state["dominant_failure_signature"] == "pytest-same-assertion"
        assert state["repeated_failure_count"] == state["failure_events"] == 3
        assert (state["loop_score"], state["friction_score"]) == (0.6, 0.6)
        assert await call(client, "get_state", IDS) == state
        assert (await call(client, "recommend_recovery", IDS))["recovery"] == recovery

        pause = await call(client, "take_break", IDS | {"goal": "green", "next_action": "bisect"})
        after = pause["state_after_break"]
        assert pause["recovery"] == recovery
        assert (after["status"], after["total_events"], after["loop_score"]) == ("steady", 0, 0)
        assert after["last_checkpoint"] == pause["checkpoint"]
        assert pause["checkpoint"]["next_action"] == "bisect"

        review = (await client.get_prompt("coffee_recovery_review", IDS)).messages[0].content.text
        assert "exactly one next action" in review
        assert '"next_action": "bisect"' in review
        assert await resource(client, "coffee://agents/bot%2F1/state") == after
        timeline = await resource(client, "coffee://runs/fix%20tests%2F%C3%A9/timeline")
        kinds = [event["event_type"] for event in timeline["events"]]
        assert (kinds, timeline["omitted"]) == (["tool_error"] * 3 + ["coffee_break"], 0)
        assert (await resource(client, "coffee://runs/nobody/timeline"))["events"] == []
        assert len((await client.list_resource_templates()).resource_templates) == 2
        assert [p.name for p in (await client.list_prompts()).prompts] == ["coffee_recovery_review"]
        with pytest.raises(MCPError, match="The resources are"):
            await client.read_resource("coffee://elsewhere")
        with pytest.raises(MCPError, match="'runid' is not an argument"):
            await client.get_prompt("coffee_recovery_review", {"runid": "x"})

        empty = await call(client, "take_break", IDS)
        assert empty["checkpoint"] == pause["checkpoint"]
        assert await call(client, "clear_run", IDS) == {"status": "cleared", **IDS}
        assert (await call(client, "get_state", IDS))["last_event_at"] is None

    session(conversation, mode)
    assert sql("SELECT run_id FROM events") == [("earlier",)]
    assert b"bisect" not in stored_bytes()


def test_arguments_are_checked_by_name():
    wrong = [
        {"sucess": False},
        {"success": "maybe"},
        {"success": None},
        {"tokens": -1},
        {"tokens": 1.5},
        {"tokens": True},
        {"retries": 10**30},
        {"latency_ms": "NaN"},
        {"message": ["a"]},
        {"message": "x" * 2_000_001},
        {"run_id": "x" * 501},
    ]

    async def conversation(client):
        for arguments in wrong:
            reply = await call(client, "report_event", arguments)
            assert reply["error"] == "invalid_arguments"
            assert reply["message"].startswith(repr(*arguments))
        assert (await call(client, "brew", {}))["error"] == "unknown_tool"
        quoted = {"success": "false", "tokens": "3", "wait_for_previous": True}
        reply = await call(client, "report_event", quoted | {"message": "x" * 2_000_000})
        assert (reply["event_id"], reply["state"]["failure_events"]) == (1, 1)
        assert reply["state"]["total_tokens"] == 3

    session(conversation)
    assert len(stored_bytes()) < 100_000


def test_the_server_answers_as_replay_does_and_keeps_the_newest_events():
    events = [ok("Read", f"f{n}", f"text {n}") for n in range(200)]
    events += [failed("sh", "make", "no")] * 5 + [{"event_type": "coffee_break"}]
    events += [failed("sh", "make", "no"), {"event_type": "user_message"}]

    async def conversation(client):
        for event, expected in zip(events, replay(events), strict=True):
            reply = await call(client, "report_event", event)
            assert expected.items() <= (reply["state"] | reply["recovery"]).items()
        timeline = await resource(client, "coffee://runs/default/timeline")
        assert [event["event_id"] for event in timeline["events"]] == list(range(9, 209))
        assert timeline["omitted"] == 8

    session(conversation)
    assert cli("timeline", "default", "--limit", 1)[0].startswith("207 earlier events")


def test_the_skill_names_only_what_exists():
    skill = (ROOT / "skills" / "agent-need-coffee" / "SKILL.md").read_text(encoding="utf-8")
    assert re.match(r"---\nname: agent-need-coffee\ndescription: .+\n---\n", skill)

    async def conversation(client):
        tools = {tool.name: tool for tool in (await client.list_tools()).tools}
        assert [name for name, tool in tools.items() if tool.annotations.destructive_hint] == [
            "coffee_clear_run"
        ]
        for name, arguments in re.findall(r"^(coffee_\w+) (\{.*?\})$", skill, re.M | re.S):
            assert not (await client.call_tool(name, json.loads(arguments))).is_error
        reply = await call(client, "recommend_recovery", {})
        known = {*tools, *need_coffee.NEXT_STEPS, *reply, *reply["state"], *reply["recovery"]}
        for tool in tools.values():
            known |= set(tool.input_schema["properties"])
        types = tools["coffee_report_event"].input_schema["properties"]["event_type"]
        known |= set(re.findall(r"\w+", types["description"]))
        named = set(re.findall(r"`([a-z_]+)`", skill))
        assert {*tools, *need_coffee.NEXT_STEPS} <= named <= known

    session(conversation)
    assert sql("SELECT count(*) FROM events") == [(2,)]
