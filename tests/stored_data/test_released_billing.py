"""A store that release c03940a left in the middle of its work opens whole, and goes on.

In c03940a/, write.py made the store with billing_agent.py, and said.json is what the release said.
"""

import json
import runpy
import shutil
from datetime import datetime, timedelta

import pytest
from support import ROOT, bodies, command, store

from dict_machine.pending import pending_items

RELEASED = ROOT / "tests/stored_data/c03940a"
AGENT = RELEASED / "billing_agent.py"
SAID = json.loads((RELEASED / "said.json").read_text())
NAMED = SAID["named"]
WRITTEN = datetime.fromisoformat(SAID["sessions"][0]["updated"])


@pytest.fixture
def billing(home):
    home.mkdir()
    shutil.copy(RELEASED / "billing.sqlite3", store(home))
    return runpy.run_path(AGENT)


@pytest.fixture
def gate(billing, home, monkeypatch):
    monkeypatch.setattr("ledger.utc_now", lambda: WRITTEN + timedelta(minutes=1))
    with billing["MACHINE"].open(home) as gate:
        gate.caller.default = "none"
        yield gate
        assert gate.ledger.verify([SAID["head"]])["problems"] == []


def test_it_reads_as_the_release_read_it_and_reading_changes_nothing(gate, home):
    before = store(home).read_bytes()
    for said in SAID["sessions"]:
        reply = gate.get_session(said["session"])
        assert reply["status"] == said["status"]
        assert reply["state"] == gate.machine.initial | said["state"]
    found = {
        item.session.session_id: item.status for item in pending_items(gate.machine, gate.ledger)
    }
    expected = {"waiting": "waiting", "approved": "approved", "in doubt": "in_doubt"}
    assert found == {NAMED[name]: status for name, status in expected.items()}
    decided = json.loads(command(AGENT, "approvals", "--decided", "--json", "--home", home).stdout)
    for row, said in zip(decided, SAID["decided"], strict=True):
        assert row.items() >= (said | {"outcome": row["outcome"]}).items()  # That one has aged.
    assert store(home).read_bytes() == before


@pytest.mark.parametrize("sums", [{}, {"amount": 100}, {"amount": 100.0, "fee": "2"}])
@pytest.mark.parametrize("invoice", ["I-1", "I-2", "I-3", "I-4"])
def test_its_marks_stop_a_default_however_it_is_spelt_even_once_erased(gate, invoice, sums):
    assert gate.step("charge", {"invoice": invoice} | sums)["error"] == "already_done"
    assert "error" not in gate.step("charge", {"invoice": invoice, "amount": 101})


def test_its_requests_and_its_doubt_go_on(gate, billing, home):
    before = bodies(home)
    assert gate.step("refund", session=NAMED["rejected"])["reason"] == "Too late."
    gate.approve(gate.step("refund", {"amount": 250}, NAMED["waiting"])["approval"], by="me")
    for name in "waiting", "approved":
        assert gate.step("refund", {"amount": 250}, NAMED[name])["state"]["stage"] == "refunded"
    lost = gate.step("send", to="di")
    assert (lost["error"], lost["session"]) == ("in_doubt", NAMED["in doubt"])
    assert billing["BANK"]["calls"] == ["A-1", "A-2"]
    assert bodies(home)[: len(before)] == before


def test_its_keys_answer_retries_and_erasing_now_leaves_only_their_hash(gate, billing, home):
    key = "ann@example.com-1"
    assert gate.step("send", to="ann", idempotency_key=key)["replayed"]
    for name, text in ("with a key", key), ("with a key, erased", "job-2"):
        command(AGENT, "sessions", "erase", NAMED[name], "--yes", "--home", home)
        assert text.encode() not in store(home).read_bytes()
    for to, used in ("ann", key), ("bob", "job-2"):
        assert "now erased" in gate.step("send", to=to, idempotency_key=used)["message"]
    assert billing["BANK"]["calls"] == []
