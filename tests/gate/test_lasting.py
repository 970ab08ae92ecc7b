"""A lasting approval covers one caller's calls of one action, until it ends. All are on record."""

import json
import runpy
from datetime import timedelta

import pytest
from shop import time_passes
from support import bodies, command, verified
from test_consent import Terminal, needs_pty, rewritten
from test_same_call import new_conversation

from dict_machine.approvals import still_waits
from dict_machine.machine import Target
from dict_machine.pending import pending_items

AGENT = """
from dict_machine import START, Machine, Refusal, run

def save(state, path: str):
    return {}

def delete(state, path: str):
    return {}

def may_save(state, inputs):
    if inputs["path"] == ".env":
        raise Refusal("Leave .env alone.")
    return True

MACHINE = Machine(
    "files", {START: ["save", "delete"], "save": [], "delete": []}, [save, delete],
    approvals={"save": may_save, "delete": True}, once={"save": "path"},
)
if __name__ == "__main__":
    run(MACHINE)
"""
HOUR, WAITS = timedelta(hours=1), "awaiting_approval"


@pytest.fixture
def agent(tmp_path):
    (tmp_path / "files.py").write_text(AGENT)
    return tmp_path / "files.py"


@pytest.fixture
def gate(agent, home):
    with runpy.run_path(agent)["MACHINE"].open(home) as gate:
        yield gate
    assert verified(home)["problems"] == []


def send(gate, path, action="save", name="ann"):
    return new_conversation(gate, name).step(action, path=path)


def fate(*call, **named):
    return send(*call, **named).get("error", "ran")


def listed(gate):
    return [(item.status, item.entry["seq"]) for item in pending_items(gate.machine, gate.ledger)]


def test_it_covers_that_caller_and_that_action_and_every_other_rule_still_holds(gate):
    seq, other = send(gate, "a")["approval"], send(gate, "b")["approval"]
    gate.approve(seq, by="me", lasts=HOUR)
    assert not still_waits(gate.machine, gate.ledger, other)
    assert [fate(gate, path) for path in "abc"] == ["ran"] * 3
    assert listed(gate) == [("lasting", seq)]
    assert (fate(gate, "d", name="bob"), fate(gate, "a", "delete")) == (WAITS, WAITS)
    assert (fate(gate, ".env"), fate(gate, "c")) == ("validation_failed", "already_done")


def test_a_rejected_call_stays_rejected(gate):
    gate.reject(send(gate, "b")["approval"], by="me")
    gate.approve(send(gate, "a")["approval"], by="me", lasts=HOUR)
    assert fate(gate, "b") == "rejected"
    ann = new_conversation(gate, "ann")
    elsewhere = ann.step("save", path="b", session=ann.reset_session()["session"])
    assert elsewhere["error"] == WAITS and still_waits(gate.machine, gate.ledger, elsewhere["seq"])


@pytest.mark.parametrize("end", ["time", "lifetime", "rejection", "erasure"])
def test_it_ends(gate, monkeypatch, end):
    seq = send(gate, "a")["approval"]
    gate.approve(seq, by="me", lasts=timedelta(days=9) if end == "lifetime" else HOUR)
    assert (fate(gate, "a"), fate(gate, "b")) == ("ran", "ran")
    if end == "rejection":
        assert "error" not in gate.reject(seq, by="me")
    elif end == "erasure":
        with gate.ledger.writing():
            gate.ledger.erase([seq], "erase", {})
    else:
        time_passes(monkeypatch, hours=24 if end == "lifetime" else 1)
    assert listed(gate) == [] and fate(gate, "c") == WAITS


@pytest.mark.parametrize("lasts", [timedelta(0), 3600])
def test_a_length_that_is_none_approves_nothing(gate, lasts):
    assert gate.approve(send(gate, "a")["approval"], by="me", lasts=lasts)["details"]["lasts"]
    assert fate(gate, "a") == WAITS


@pytest.mark.parametrize("lasts", [None, HOUR])
def test_an_approval_counts_for_one_target_whose_secret_is_not_recorded(gate, home, lasts):
    staging, production = Target("db", "db --password=one"), Target("db", "db --password=two")
    gate.machine.target = staging
    gate.approve(send(gate, "a")["approval"], by="me", lasts=lasts)
    gate.machine.target = production
    assert fate(gate, "a") == WAITS
    gate.machine.target = staging
    assert fate(gate, "a") == "ran" and "password" not in json.dumps(bodies(home))


@pytest.mark.parametrize(
    ("seq", "change"),
    [
        (2, {"covers_until": ...}),
        (2, {"covers_until": "2020-01-01T00:00:00.000+00:00"}),
        (1, {"by": "bob"}),
        (1, {"action": "delete"}),
        (3, {"approval": 2}),
    ],
)
def test_verify_checks_each_call_that_ran_under_one(gate, home, tmp_path, seq, change):
    gate.approve(send(gate, "a")["approval"], by="me", lasts=HOUR)
    send(gate, "b")
    entries = bodies(home)
    entries[seq - 1] |= change
    assert rewritten(entries, tmp_path / "export") == [("unapproved", 3)]


def test_the_auditor_sees_each_call_that_ran_under_one(gate, agent, home):
    gate.approve(seq := send(gate, "a")["approval"], by="me", lasts=HOUR)
    for path in "abc":
        send(gate, path)
    gate.reject(seq, by="me")
    words = "approvals", "--decided", "--home", home
    given, ended = json.loads(command(agent, *words, "--json").stdout)
    calls = [(call["inputs"]["path"], call["outcome"]) for call in given["covered_calls"]]
    assert calls == [("b", "it was done, at seq 6"), ("c", "it was done, at seq 8")]
    assert given["outcome"] == "it was done, at seq 4"
    assert ended["outcome"] == "its lasting approval was ended"
    assert 'save(path="c")' in command(agent, *words).stdout


@needs_pty
def test_approve_for_an_hour_says_what_it_covers(gate, agent, home):
    terminal = Terminal(agent, home, "approve", send(gate, "a")["approval"], "--for", "1h")
    assert "by ann, with any inputs and in every conversation" in terminal.shown
    assert terminal.answer("y\n") == 0 and fate(gate, "b") == "ran"
    assert "has a lasting approval" in command(agent, "approvals", "--home", home).stdout
    assert Terminal(agent, home, "reject", 1).answer("y\n") == 0 and fate(gate, "c") == WAITS
    assert "as in 90s" in command(agent, "approve", "--for", "soon", code=2).stderr


@needs_pty
def test_approve_with_no_seq_approves_exactly_what_it_showed(gate, agent, home):
    for path in "ab":
        send(gate, path)
    terminal = Terminal(agent, home, "approve")
    assert 'path="a"' in terminal.shown and "these 2 calls" in terminal.shown
    send(gate, "c")
    assert terminal.answer("y\n") == 0
    assert [fate(gate, path) for path in "abcd"] == ["ran", "ran", WAITS, WAITS]
