"""What weak models and odd clients really send, and the way on that each gets."""

import json

import pytest
from mcp import MCPError
from support import COFFEE, ERAS, NEW, ORDER, bodies, connect, serve, serve_http, walk


def offered_call(reply):
    return json.loads(reply["next_hint"].rpartition("A valid call to step: ")[2])


def test_an_invented_session_gets_a_call_that_works(coffee):
    reply = coffee.step(*ORDER[0], session="order-1")
    assert reply["valid_next_actions"] == ["take_order"]
    assert "leave session out" in reply["next_hint"]
    session = coffee.step(**offered_call(reply))["session"]
    reply = coffee.step(*ORDER[1], session="order-1")
    assert coffee.step(**offered_call(reply))["session"] == session


@pytest.mark.slow
def test_a_forgotten_session_is_offered_and_never_assumed(home):
    with serve(COFFEE, home, NEW) as client:
        session = walk(client, ORDER[:1])["session"]
        for invented in None, None, "order-1":
            reply = client.step(*ORDER[2], session=invented)
            assert offered_call(reply) == {
                "action": "pay",
                "inputs": ORDER[2][1],
                "session": session,
            }
            assert invented or reply["message"].startswith("The session is missing")
        assert client.call("get_session", session=session)["state"]["stage"] == "ordered"
        with pytest.raises(MCPError, match="no current session"):
            client.read("theodosia://state")


@pytest.mark.slow
def test_over_http_nobody_is_offered_anothers_session(home):
    with serve_http(COFFEE, home) as (url, _), connect(url, NEW) as client:
        session = walk(client, ORDER[:1])["session"]
        reply = client.step(*ORDER[2])
    assert "session is missing" in reply["message"] and session not in json.dumps(reply)


def test_a_stray_input_is_pointed_to_its_action(coffee):
    reply = coffee.step("take_order", {"item": "tea", "modifiers": ["syrup"], "qtty": 2})
    assert "'modifier' goes with 'add_modifier'" in reply["details"]["modifiers"]
    assert "Did you mean 'qty'?" in reply["details"]["qtty"]


def test_a_missing_choice_lists_the_choices(coffee):
    walk(coffee, ORDER[:1])
    assert "one of extra_shot, oat_milk, syrup" in coffee.step("add_modifier")["message"]


def test_a_session_among_the_inputs_is_understood(coffee):
    session, other = walk(coffee, ORDER[:1])["session"], coffee.reset_session()["session"]
    walk(coffee, ORDER[:1], other)
    inputs = {"modifier": "syrup", "session": session}
    assert list(coffee.step("add_modifier", inputs, other)["details"]) == ["session"]
    assert coffee.step("add_modifier", inputs)["session"] == session


def test_a_sanity_bound_holds_but_is_not_shown(coffee):
    assert "1000000000" not in json.dumps(walk(coffee, ORDER[:1]))
    assert "far too much" in coffee.step("pay", {"amount": 2e9})["message"]


@pytest.mark.parametrize(
    "added",
    [
        {"task_progress": "- [x] Order"},
        {"toolCallId": "c1", "sessionId": "7", "chatInput": "A latte."},
        {"size": None},
    ],
)
def test_what_a_client_adds_is_ignored(coffee, added):
    def tool(gate):
        return {}

    replies = [
        coffee.step("take_order", {"item": "tea", **added}, **added),
        coffee.get_session(**added),
        coffee.fork_at(1, **added),
        coffee.reset_session(**added),
        coffee.use(tool, **added),
    ]
    assert [reply.get("error") for reply in replies] == [None] * 5


@pytest.mark.parametrize("name", ["sessionId", "sesion", "task_progres"])
def test_a_misspelling_is_still_refused(coffee, name):
    assert list(coffee.step(*ORDER[0], **{name: "s1"})["details"]) == [name]


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.slow
def test_each_action_can_be_a_tool(home, era):
    with serve(COFFEE, home, era, "--tool-per-action") as client:
        tools = {tool["name"]: tool for tool in client.ask("list_tools")["tools"]}
        assert tools["take_order"]["inputSchema"]["required"] == ["item"]
        assert tools["add_modifier"]["inputSchema"]["properties"]["modifier"]["enum"]
        assert not any(any(tools[action]["annotations"].values()) for action, _ in ORDER)
        with pytest.raises(MCPError, match="not 'step'"):  # It would get round a rule about `pay`.
            client.step(*ORDER[0])
        assert client.call("pay", amount=5)["message"] == "'pay' cannot come first."
        replies = [client.call(action, **inputs) for action, inputs in ORDER]
        assert "step" not in replies[0]["next_hint"]
    assert replies[-1]["state"]["stage"] == "fulfilled"
    assert len({entry["session"] for entry in bodies(home)}) == 1


@pytest.mark.slow
def test_over_http_an_actions_tool_takes_a_session(home):
    with serve_http(COFFEE, home, "--tool-per-action") as (url, _), connect(url, NEW) as client:
        assert "session" in client.ask("list_tools")["tools"][1]["inputSchema"]["properties"]
        session = client.call("take_order", item="tea")["session"]
        assert client.call("cancel")["error"] == "invalid_transition"
        assert client.call("cancel", session=session)["state"]["stage"] == "cancelled"
