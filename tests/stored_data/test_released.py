"""What release 1b6d4eb wrote, and what was written against it, still works.

In 1b6d4eb/, that release wrote the two stores, and said.json is what it said of them.
"""

import json
import shutil

import pytest
from support import COFFEE, KEY, ROOT, TICKET, TRIAGE, bodies, command, serve, sql, store, walk

import coffee_agent
import triage_agent

RELEASED = ROOT / "tests/stored_data/1b6d4eb"
SAID = json.loads((RELEASED / "said.json").read_text())
LIBRARY_AGENT = RELEASED / "library_agent.py"


@pytest.fixture
def restore(home, monkeypatch):
    def restore(name):
        home.mkdir()
        shutil.copy(RELEASED / f"{name}.sqlite3", store(home))
        if name == "keyed":
            monkeypatch.setenv("LEDGER_KEY", KEY)
        return SAID[name]

    return restore


def assert_still_says(rows, released_rows):
    assert len(rows) == len(released_rows)
    for row, released in zip(rows, released_rows, strict=True):
        assert row | released == row


@pytest.mark.parametrize(("name", "agent"), [("plain", COFFEE), ("keyed", TRIAGE)])
def test_a_released_store_reads_the_same_and_is_left_unchanged(restore, home, name, agent):
    said, before = restore(name), store(home).read_bytes()
    listed = command(agent, "sessions", "ls", "--json", "--home", home).stdout
    assert_still_says(json.loads(listed), said["sessions"])
    assert "intact" in command(agent, "verify", "--anchor", said["head"], "--home", home).stdout
    assert store(home).read_bytes() == before


def test_released_orders_go_on(restore, home):
    said, before = restore("plain"), bodies(home)
    paid = said["sessions"][0]["session"]
    with coffee_agent.MACHINE.open(home) as gate:
        again = gate.step("take_order", {"item": "café ☕", "qty": 2}, idempotency_key="first")
        assert again["seq"] == 2
        assert gate.fork_at(10, paid)["error"] == "cannot_fork"
        assert walk(gate, [("fulfill", {})], paid)["state"]["paid_amount"] == 5
        assert gate.ledger.verify([said["head"]])["ok"]
    assert bodies(home)[: len(before)] == before
    assert sql(home, "PRAGMA user_version") == [(4,)]  # No older program may misread it.


def test_a_released_queue_goes_on(restore, home):
    said = restore("keyed")
    listed = command(TRIAGE, "tickets", "--json", "--home", home).stdout
    assert_still_says(json.loads(listed), said["tickets"])
    with triage_agent.MACHINE.open(home) as gate:
        assert walk(gate, TICKET[1:], said["tickets"][1]["session"])["state"]["ticket_id"] == "T-2"
        assert gate.use(triage_agent.next_ticket)["ticket"]["id"] == "T-3"
        assert gate.ledger.verify([said["head"]])["ok"]


@pytest.mark.parametrize("vendored", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_released_agent_runs(tmp_path, home, vendored):
    agent = LIBRARY_AGENT
    if vendored:
        command(LIBRARY_AGENT, "vendor", "-o", agent := tmp_path / "one.py")
    with serve(agent, home) as client:
        session = client.call("reserve", title="Emma")["session"]
        assert client.call("get_session", session=session)["shelf"] == "E"
        walk(client, [("lend", {"days": "14"})], session)
        assert client.step("charge", {"till": "a"}, session=session)["guard"] == "is_back"
        session = client.call("hand_over", session=session)["session"]
        back = "give_back", {"condition": "torn", "desk": "morning"}
        state = walk(client, [back, ("charge", {"till": "a"})], session)["state"]
        assert (state["desk"], state["till"], state["title"]) == ("morning", "a", "Emma")
        assert client.ask("get_prompt", "greet")["messages"]
    assert command(agent, "approve", "--home", home).stdout == "approved\n"
    assert "Not approved." in command(agent, "approve", "--no", code=1).stderr
    assert "intact" in command(agent, "verify", "--home", home).stdout
