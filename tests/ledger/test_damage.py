"""A store that is lost or damaged says so, and what is erased cannot be worked out again."""

import hashlib
import json
import os
import random
import re
import shutil
import sqlite3
import sys
from contextlib import closing, suppress

import pytest
from support import COFFEE, ORDER, ROOT, bodies, command, sql, store, verified, walk, wire

import coffee_agent
from dict_machine import START, Machine, run
from dict_machine.pending import pending_items
from ledger import Ledger, LedgerError, canonical

AGENT = """
from dict_machine import START, Machine, run
def refund(state, order_id: str): return {}
run(Machine("refunds", {START: ["refund"], "refund": []}, [refund], once={"refund": "order_id"}))
"""
LOSSES = {
    "deleted": lambda home: os.unlink(store(home)),
    "emptied": lambda home: os.truncate(store(home), 0),
    "restored": lambda home: shutil.copy(home.with_name("backup"), store(home)),
}
needs_posix = pytest.mark.skipif(os.name != "posix", reason="an open file cannot be deleted")


def refund(state, order_id: str):
    if order_id == "lost":
        raise TimeoutError
    return {}


def send(state, order_id: str):
    return refund(state, order_id)


def is_large(state, inputs):
    return inputs["order_id"].startswith("large")


GRAPH = {START: ["refund", "send"], "refund": [], "send": []}
RULES = {"once": {"refund": "order_id"}, "approvals": {"send": is_large}}
MACHINE = Machine("refunds", GRAPH, [refund, send], **RULES)


def call(gate, action, order_id, key=None):
    gate.current = None
    return gate.step(action, {"order_id": order_id}, idempotency_key=key)


# ---- Lost ----------------------------------------------------------------------------------------


@needs_posix
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("who_paid", ["this gate", "a gate before it", "a gate that it looked at"])
def test_a_gate_whose_store_is_lost_takes_no_effect_until_it_is_restarted(
    home, capsys, loss, who_paid
):
    with MACHINE.open(home) as first:
        call(first, "refund", "A-0")
        shutil.copy(store(home), home.with_name("backup"))
        with MACHINE.open(home) as onlooker:
            paid = call(first, "refund", "A-1")
            onlooker.get_session(paid["session"])
            with MACHINE.open(home) as later:
                gate = {"this gate": first, "a gate before it": later}.get(who_paid, onlooker)
                LOSSES[loss](home)
                gate.reset_session()  # What it writes meanwhile does not make it forget.
                for _ in range(2):
                    reply = call(gate, "refund", "A-1")
                    assert (reply["error"], reply["seq"]) == ("ledger_error", None)
    assert "no longer holds entry 4" in reply["message"] in capsys.readouterr().err
    with MACHINE.open(home) as restarted:
        assert "error" not in call(restarted, "refund", "A-2")


@needs_posix
def test_a_server_notices_too(home, tmp_path):
    (agent := tmp_path / "agent.py").write_text(AGENT)
    with MACHINE.open(home) as gate:
        call(gate, "refund", "A-1")
    with wire(agent, home) as client:
        LOSSES["deleted"](home)
        assert client.step("refund", {"order_id": "A-1"})["error"] == "ledger_error"


@needs_posix
def test_a_workflow_with_no_effects_carries_on(coffee, home):
    walk(coffee, ORDER)
    shutil.rmtree(home)
    coffee.current = None
    assert walk(coffee, ORDER)["seq"] == len(ORDER)


def test_a_callers_own_error_is_not_blamed_on_the_store(home):
    with closing(Ledger(store(home))) as ledger:
        for error in FileNotFoundError, sqlite3.OperationalError:
            with pytest.raises(error), ledger.writing():
                ledger.append("job", "build", {})
                raise error
        assert list(ledger.entries()) == []


# ---- Damaged -------------------------------------------------------------------------------------


def fill(home):
    with MACHINE.open(home) as gate:
        for number in range(5):
            call(gate, "refund", f"A-{number}")
        call(gate, "send", "A-1", key="job")
        call(gate, "send", "lost")
        call(gate, "send", "large, waits")
        gate.approve(call(gate, "send", "large, approved")["approval"], by="me")
        gate.reject(call(gate, "send", "large, rejected")["approval"], by="me")
        gate.begin("start", {}, topic="owls")


def answers(home):
    """What the gate says to each call that it has had before, and what it lists."""
    calls = [("refund", f"A-{number}") for number in range(5)]
    calls += [("send", "A-1", "job"), ("send", "lost")]
    calls += [("send", f"large, {fate}") for fate in ("waits", "approved", "rejected")]
    with MACHINE.open(home) as gate:
        said = [item.as_json() for item in pending_items(MACHINE, gate.ledger)]
        said += [gate.get_session(), list(gate.ledger.unfinished(with_topic=True))]
        for reply in [call(gate, *words) for words in calls]:
            said.append([reply.get(name) for name in ("error", "seq", "approval", "replayed")])
    return said


def flipped(data, position, bit=0):
    return data[:position] + bytes([data[position] ^ 1 << bit]) + data[position + 1 :]


def run_here(monkeypatch, home, *words):
    """A command's exit code. Anything else that it raises would have been a traceback."""
    monkeypatch.setattr(sys, "argv", ["agent", *words, "--home", str(home)])
    monkeypatch.setenv("REFUNDS_HOME", "")  # The command sets it.
    with pytest.raises(SystemExit) as ending:
        run(MACHINE)
    return ending.value.code


def test_each_flipped_bit_is_reported_or_changes_no_answer(tmp_path, monkeypatch, capsys, full):
    fill(tmp_path / "sound")
    data = store(tmp_path / "sound").read_bytes()
    expected, chance, reported = answers(tmp_path / "sound"), random.Random(1), 0
    in_use = [at for at in range(len(data)) if any(data[max(at - 2, 0) : at + 3])]
    by_page = [[at for at in in_use if at // 4096 == page] for page in range(len(data) // 4096)]
    flips = 400 if full else 40
    for number in range(flips):
        at, bit = chance.choice(chance.choice(by_page)), chance.randrange(8)
        capsys.readouterr()
        print("byte", at, "bit", bit)
        (home := tmp_path / str(number)).mkdir()
        store(home).write_bytes(flipped(data, at, bit))
        if run_here(monkeypatch, home, "verify") == 0:
            assert answers(home) == expected
        else:
            reported += 1
            for words in ["status"], ["sessions", "ls"], ["approvals", "--decided"], ["export"]:
                run_here(monkeypatch, home, *words)
            with suppress(LedgerError):
                answers(home)
            run_here(monkeypatch, home, "reindex")
        shutil.rmtree(home)
    assert reported > flips / 2


@pytest.mark.parametrize(
    ("name", "pattern"), [("by_once", rb"order_id=[0-9a-f]{32}"), ("pending", rb"intent")]
)
def test_a_damaged_index_is_told_from_a_damaged_entry_and_mended(home, tmp_path, name, pattern):
    fill(home)
    shutil.copytree(home, tmp_path / "sound")
    [(page,)] = sql(home, "SELECT rootpage FROM sqlite_master WHERE name = ?", name)
    data = store(home).read_bytes()
    found = list(re.compile(pattern).finditer(data, (page - 1) * 4096, page * 4096))
    for match in found:  # Some may be in freed space.
        data = flipped(data, match.end() - 1)
    store(home).write_bytes(data)
    assert [problem["kind"] for problem in verified(home)["problems"]] == ["index"]
    for check in "verify", "doctor":
        assert "`reindex`" in command(COFFEE, check, "--home", home, code=1).stdout
    command(ROOT / "ledger.py", "reindex", "--home", home)
    assert verified(home)["ok"] and answers(home) == answers(tmp_path / "sound")


def test_reindex_does_not_hide_an_entry_that_damage_has_cut_off(home):
    with coffee_agent.MACHINE.open(home) as gate:
        walk(gate, ORDER[:2])
    [(page,)] = sql(home, "SELECT rootpage FROM sqlite_master WHERE name = 'entries'")
    data = bytearray(store(home).read_bytes())
    data[(page - 1) * 4096 + 4] -= 1  # The number of rows on that page.
    store(home).write_bytes(data)
    assert [problem["kind"] for problem in verified(home)["problems"]] == ["file"]
    assert "would hide" in command(COFFEE, "reindex", "--home", home, code=1).stderr
    assert store(home).read_bytes() == data


def test_an_index_is_not_blamed_for_a_damaged_entry_that_it_disagrees_with(home):
    fill(home)
    data = store(home).read_bytes()
    store(home).write_bytes(re.sub(rb'(?<="once":"order_id=).', b"x", data))
    assert "restore a backup" in command(COFFEE, "doctor", "--home", home, code=1).stdout
    assert "would hide" in command(COFFEE, "reindex", "--home", home, code=1).stderr


# ---- Erased --------------------------------------------------------------------------------------


def test_what_was_erased_cannot_be_found_by_guessing(home):
    def fits(body):
        return kept.endswith(hashlib.sha256((body["prev"] + canonical(body)).encode()).hexdigest())

    with MACHINE.open(home) as gate:
        call(gate, "send", "large, born 1984-03-09", key="jane@example.com-1")
        assert b"jane@" not in store(home).read_bytes()
        [(label,)] = sql(home, "SELECT label FROM pending")
        [original] = bodies(home)
        with gate.ledger.writing():
            gate.ledger.erase([1], "erase", {})
    [(kept,)] = sql(home, "SELECT hash FROM entries WHERE seq = 1")
    salt = original.pop("salt")
    assert fits(original | {"salt": salt}) and not fits(original)  # The right guess is not enough.
    left = b"".join(file.read_bytes() for file in home.iterdir())
    assert len(salt) == 32 and not re.search(f"{salt}|{label}|1984-03".encode(), left)
    assert salt != json.loads(sql(home, "SELECT body FROM entries WHERE seq = 2")[0][0])["salt"]
