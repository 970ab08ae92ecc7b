"""A call acts in the session that its caller meant. The server never guesses between two."""

import json
import re

import pytest
from shop import FIVE, SHOP, Shop, case
from support import (
    COFFEE,
    ERAS,
    NEW,
    OLD,
    ORDER,
    TICKET,
    TRIAGE,
    command,
    connect,
    serve,
    serve_http,
)

from dict_machine import Gate


def by_step(client, action, inputs, **more):
    return client.step(action, inputs, **more)


def by_own_tool(client, action, inputs, **more):
    return client.call(action, **inputs, **more)


def assert_a_subagent_moves_nothing(client, take, bank):
    parents = take(client, "look_up", {"order_id": "A-1"})["session"]
    subagents = take(client, "look_up", {"order_id": "A-3"})["session"]
    assert parents != subagents
    lost = take(client, *FIVE)
    assert lost["error"] == "invalid_transition" and "A valid call to" in lost["next_hint"]
    assert not bank.exists()
    assert take(client, *FIVE, session=parents)["state"]["order_id"] == "A-1"
    assert bank.read_text() == "A-1\n"
    return lost


@pytest.mark.parametrize(
    ("era", "flags"),
    [
        (OLD, []),
        pytest.param(NEW, [], marks=pytest.mark.slow),
        pytest.param(OLD, ["--tool-per-action"], marks=pytest.mark.slow),
        (NEW, ["--tool-per-action"]),
    ],
)
def test_a_machine_that_acts_has_no_current_session(home, tmp_path, era, flags):
    bank, take = tmp_path / "bank", by_own_tool if flags else by_step
    with serve(SHOP, home, era, *flags, BANK=str(bank)) as client:
        lost = assert_a_subagent_moves_nothing(client, take, bank)
        tool, offered = re.findall(r"A valid call to (\w+): (\{.*?\"\})", lost["next_hint"])[-1]
        assert client.call(tool, **json.loads(offered))["state"]["order_id"] == "A-3"
        for tool in client.ask("list_tools")["tools"]:
            assert "session" in tool["inputSchema"]["properties"]


@pytest.mark.slow
@pytest.mark.parametrize("era", ERAS)
def test_nor_has_it_one_over_http(home, tmp_path, era):
    bank = tmp_path / "bank"
    with serve_http(SHOP, home, BANK=str(bank)) as (url, _), connect(url, era) as client:
        assert_a_subagent_moves_nothing(client, by_step, bank)


@pytest.mark.slow
def test_of_two_tickets_on_one_connection_a_step_must_name_one(home):
    tickets = "id,subject,body\nT-1,One,First\nT-2,Two,Second\n"
    command(TRIAGE, "import", "-", "--home", home, stdin=tickets)
    with serve(TRIAGE, home, OLD) as client:
        first, second = (client.call("next_ticket")["session"] for _ in range(2))
        reply = client.step(*TICKET[0])
        assert (reply["error"], reply["sessions"]) == ("session_required", [first, second])
        for step in TICKET:
            client.step(*step, session=second)
        assert client.step(*TICKET[0])["session"] == first


@pytest.mark.slow
def test_other_machines_keep_the_connections_session(home):
    with serve(COFFEE, home, OLD) as client:
        assert [client.step(*step).get("error") for step in ORDER] == [None] * len(ORDER)


@pytest.mark.parametrize("move", [Gate.reset_session, lambda gate: gate.fork_at(1)])
def test_a_reset_or_a_fork_lets_go_of_the_earlier_session(coffee, move):
    coffee.caller.default = "only"
    coffee.step(*ORDER[0])
    new = move(coffee)["session"]
    assert coffee.step(*ORDER[0])["session"] == new


def test_a_tools_result_does_not_move_the_current_session(home):
    def next_lecture(gate):
        return {"session": other}

    with Shop().open(home) as gate:
        other, own = case(gate, "A-3"), case(gate, "A-1")
        assert gate.use(next_lecture) == {"session": other}
        assert gate.step(*FIVE)["session"] == own


@pytest.mark.parametrize("default", ["last", "only", "none"])
def test_a_tools_steps_go_to_the_session_that_it_began(home, default):
    def open_case(gate, order_id: str):
        gate.begin("open_case", {}, topic=order_id, state={"by": "the tool"})
        return gate.step("look_up", {"order_id": order_id})

    with Shop().open(home) as gate:
        gate.caller.default = default
        for order in "A-1", "A-2":
            assert gate.use(open_case, order_id=order)["state"]["by"] == "the tool"


@pytest.mark.parametrize("default", ["only", "none"])
def test_a_tool_works_in_the_session_that_its_caller_named_and_guesses_none(home, default):
    def turn_down(gate):
        return {"current": gate.current, "reply": gate.step("deny")}

    with Shop().open(home) as gate:
        gate.caller.default = default
        sessions = [gate.reset_session()["session"], gate.begin("start", {})["session"]]
        for session in sessions:
            gate.step("look_up", {"order_id": "A-1"}, session)
        unnamed = gate.use(turn_down)
        assert unnamed["current"] is None and "error" in unnamed["reply"]
        named = gate.use(turn_down, session=sessions[0])
        assert named["current"] == named["reply"]["session"] == sessions[0]
