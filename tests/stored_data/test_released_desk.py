"""A refund desk that release aa8cf74 left in the middle of its work opens whole, and goes on.

In aa8cf74/, write.py made the store with desk_agent.py, and said.json is what the release said.
"""

import json
import runpy
import shutil
from datetime import datetime, timedelta

import pytest
from support import ROOT, bodies, command, sql, store

from dict_machine.pending import pending_items
from ledger import FORMAT_VERSION

RELEASED = ROOT / "tests/stored_data/aa8cf74"
AGENT = RELEASED / "desk_agent.py"
SAID = json.loads((RELEASED / "said.json").read_text())["desk"]
NAMED = SAID["named"]
WRITTEN = datetime.fromisoformat(SAID["sessions"][0]["updated"])
SMALL, LARGE = ("refund", {"amount": 40}), ("refund", {"amount": 250})


@pytest.fixture
def desk(home):
    home.mkdir()
    shutil.copy(RELEASED / "desk.sqlite3", store(home))
    return runpy.run_path(AGENT)


@pytest.fixture
def gate(desk, home, monkeypatch):
    """A gate on that store, a minute later. Whatever a test does, the old entries must stand."""
    monkeypatch.setattr("ledger.utc_now", lambda: WRITTEN + timedelta(minutes=1))
    before = bodies(home)
    with desk["MACHINE"].open(home) as gate:
        yield gate
        assert gate.ledger.verify([SAID["head"]])["problems"] == []
    assert bodies(home)[: len(before)] == before


def new_refund(gate, order):
    gate.current = None
    gate.step("look_up", {"order_id": order})
    return gate.step(*SMALL)


def what_is_open(gate):
    return {
        item.session.session_id: item.status for item in pending_items(gate.machine, gate.ledger)
    }


def test_it_reads_as_the_release_read_it_and_reading_changes_nothing(gate, home):
    before = store(home).read_bytes()
    for said in SAID["sessions"]:
        reply = gate.get_session(said["session"])
        assert reply["status"] == said["status"]
        assert reply["state"] == gate.machine.initial | said["state"]
    expected = {"waiting": "waiting", "approved": "approved", "in doubt": "in_doubt"}
    assert what_is_open(gate) == {NAMED[name]: status for name, status in expected.items()}
    assert store(home).read_bytes() == before
    gate.reset_session()  # The first write builds today's indexes.
    assert what_is_open(gate) == {NAMED[name]: status for name, status in expected.items()}
    assert sql(home, "PRAGMA user_version") == [(FORMAT_VERSION,)]


@pytest.mark.slow
def test_no_command_that_only_looks_changes_it(desk, home):
    before = store(home).read_bytes()
    listed = json.loads(command(AGENT, "sessions", "ls", "--json", "--home", home).stdout)
    for row, said in zip(listed, SAID["sessions"], strict=True):
        lapsed = said | {"status": said["status"].replace("waiting", "open")}  # By the real clock.
        assert row in (row | said, row | lapsed)
    assert "intact" in command(AGENT, "verify", "--anchor", SAID["head"], "--home", home).stdout
    assert NAMED["in doubt"] in command(AGENT, "approvals", "--home", home).stdout
    command(AGENT, "doctor", "--home", home)
    assert store(home).read_bytes() == before


def test_the_waiting_request_can_be_approved(gate, desk):
    request = gate.get_session(NAMED["waiting"])["approval"]
    assert gate.step(*LARGE)["approval"] == request
    gate.approve(request, by="me")
    assert gate.step(*LARGE)["state"] == {"order_id": "A-3", "stage": "refunded"}
    assert len(desk["BANK"]["keys"]) == 1


def test_the_unused_yes_pays_and_the_no_holds(gate):
    assert gate.step(*LARGE, NAMED["approved"])["state"]["stage"] == "refunded"
    assert gate.step(*LARGE, NAMED["rejected"])["error"] == "rejected"


def test_the_unused_yes_can_be_taken_back(gate):
    request, _ = gate.ledger.history(NAMED["approved"])[-2:]
    gate.reject(request["seq"], by="me")
    assert gate.step(*LARGE, NAMED["approved"])["error"] == "rejected"


def test_the_request_the_yes_and_the_key_lapse(gate, desk, monkeypatch):
    monkeypatch.setattr("ledger.utc_now", lambda: WRITTEN + timedelta(hours=25))
    assert what_is_open(gate) == {NAMED["in doubt"]: "in_doubt"}
    assert gate.step(*LARGE, NAMED["approved"])["error"] == "awaiting_approval"
    assert gate.step(*SMALL, NAMED["in doubt"])["error"] == "in_doubt"
    assert desk["BANK"]["keys"] == []


def test_the_doubt_is_repeated_with_its_key(gate, desk):
    assert "is in doubt" in new_refund(gate, "a-7")["message"]
    assert gate.step(*SMALL, NAMED["in doubt"])["state"]["stage"] == "refunded"
    assert desk["BANK"]["keys"] == [SAID["effect_key"]]
    assert "was accepted" in new_refund(gate, "a-7")["message"]


@pytest.mark.parametrize(("happened", "error"), [(True, "already_done"), (False, None)])
def test_the_doubt_can_be_settled(gate, happened, error):
    assert "error" not in gate.settle(NAMED["in doubt"], happened=happened, by="me")
    assert new_refund(gate, "a-7").get("error") == error


@pytest.mark.parametrize("order", ["A-1", "a-1", " A-1 ", "Erased-2", "erased-2", "ERASED-2 "])
def test_its_marks_count_in_other_spellings_even_if_erased(gate, order):
    assert new_refund(gate, order)["error"] == "already_done"
    assert "error" not in new_refund(gate, "A-9")


def test_what_stood_still_stands_and_a_failed_search_is_no_doubt(gate):
    for name in "paid", "stamped":
        first = gate.ledger.history(NAMED[name])[0]
        assert gate.fork_at(first["seq"], NAMED[name])["error"] == "cannot_fork"
    assert gate.step("search", session=NAMED["search failed"])["state"]["stage"] == "searched"
