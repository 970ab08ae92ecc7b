"""Promise 6: private stays private, and nothing else is lost."""

import asyncio
import json
import os
import sqlite3
import subprocess
import sys
import threading
import time
from contextlib import closing
from datetime import timedelta

import pytest
from support import COFFEE, ORDER, bodies, command, environment, serve, sql, store, verified, walk

import ledger
from dict_machine import START, Machine, Refusal
from ledger import LedgerError

SECRET, WORDS = "sk_test_invented_0000", "Jane Example, 4 Elm Road"
GRAPH = {START: ["look_up"], "look_up": ["pay"], "pay": []}


def look_up(case, who: str):
    return {"who": who}


def everything_in(home):
    return b"".join(file.read_bytes() for file in home.iterdir() if file.is_file())


def erase(gate, *seqs):
    with gate.ledger.writing():
        gate.ledger.erase(seqs, "erase", {})


# ---- Exceptions ----------------------------------------------------------------------------------


def fail():
    subprocess.run([sys.executable, "-Sc", "raise SystemExit(22)", SECRET], check=True)


def failing_machine(where):
    def pay(case):
        return fail() if where in ("plain", "effect", "read") else {}

    async def pay_later(case):
        await asyncio.sleep(0)
        fail()

    def guard(case):
        return fail()

    def rule(case, inputs):
        return fail()

    pay_later.__name__ = "pay"
    declared = {
        "effect": {"effects": {"pay"}},
        "read": {"reads": {"pay"}},
        "approval rule": {"approvals": {"pay": rule}},
        "once rule": {"once": {"pay": rule}},
    }
    graph = GRAPH | {"look_up": [("pay", guard)]} if where == "guard" else GRAPH
    actions = [look_up, pay_later if where == "async" else pay]
    return Machine("desk", graph, actions, on_topic=lambda *_: fail(), **declared.get(where, {}))


@pytest.mark.parametrize(
    "where",
    ["plain", "effect", "read", "async", "guard", "approval rule", "once rule", "tool", "topic"],
)
def test_an_exceptions_text_reaches_stderr_alone(home, where, capsys):
    def tool(gate):
        fail()

    with failing_machine(where).open(home) as gate:
        replies = [gate.step("look_up", {"who": "x"})]
        if where == "tool":
            replies.append(gate.use(tool))
        elif where == "topic":
            replies.append(gate.get_session(gate.begin("start", {}, topic="t")["session"]))
        else:
            replies.append(gate.step("pay"))
    line = fail.__code__.co_firstlineno + 1
    assert f"raised CalledProcessError at test_private.py:{line}" in replies[-1]["message"]
    assert SECRET not in json.dumps(replies) and SECRET.encode() not in everything_in(home)
    log = capsys.readouterr().err
    assert SECRET in log and f"line {line}, in fail" in log


def test_a_refusals_words_are_the_authors_and_stay(home, capsys):
    def pay(case):
        raise Refusal("The card has expired.")

    with Machine("desk", GRAPH, [look_up, pay], effects={"pay"}).open(home) as gate:
        gate.step("look_up", {"who": "x"})
        assert gate.step("pay")["message"] == bodies(home)[-1]["message"] == "The card has expired."
    assert capsys.readouterr().err == ""


CRASHING = """
from dict_machine import START, Machine, harmless, read_only, run

def divide(state):
    return {"x": 1 / 0}

def unsaid(gate): ...
@harmless
def claim(gate): ...
@read_only
def look(gate): ...

MACHINE = Machine("maths", {START: ["divide"], "divide": []}, [divide])
run(MACHINE, demo=[("divide", {})], tools=[unsaid, claim, look])
"""


@pytest.mark.parametrize("words", ["play", pytest.param("demo", marks=pytest.mark.slow)])
def test_a_student_sees_the_line_that_crashed(tmp_path, words):
    (tmp_path / "maths.py").write_text(CRASHING)
    line = [sys.executable, tmp_path / "maths.py", words]
    done = subprocess.run(line, input="divide", capture_output=True, text=True, env=environment())
    assert 'return {"x": 1 / 0}' in done.stderr and "maths.py:5" in done.stdout


@pytest.mark.slow
def test_a_tool_that_says_nothing_is_not_called_harmless(tmp_path, home):
    (tmp_path / "maths.py").write_text(CRASHING)
    with serve(tmp_path / "maths.py", home) as client:
        tools = client.ask("list_tools")["tools"][-3:]
    assert [{hint for hint, is_set in tool["annotations"].items() if is_set} for tool in tools] == [
        {"destructiveHint", "openWorldHint"},
        set(),
        {"readOnlyHint", "openWorldHint"},
    ]


# ---- Erasing -------------------------------------------------------------------------------------


def test_nothing_that_a_doubt_rests_on_can_be_erased(home):
    def pay(case, *, effect_key: str):
        raise TimeoutError

    with Machine("desk", GRAPH, [look_up, pay]).open(home) as gate:
        gate.fork_at(gate.step("look_up", {"who": WORDS})["seq"])
        session = gate.step("pay")["session"]
        with pytest.raises(LedgerError, match=f"{session} is in doubt"):
            erase(gate, 1)
        gate.settle(session, happened=False, by="me")
        erase(gate, 1)
    assert WORDS.encode() not in everything_in(home) and verified(home)["ok"]


@pytest.mark.parametrize("kind", ["reads", "effects"])
def test_a_session_cannot_be_erased_while_its_action_runs(home, kind):
    def pay(case):
        with machine.open(home) as other, pytest.raises(LedgerError, match="is running"):
            erase(other, 1)
        return {}

    machine = Machine("desk", GRAPH, [look_up, pay], **{kind: {"pay"}})
    with machine.open(home) as gate:
        walk(gate, [("look_up", {"who": WORDS}), ("pay", {})])


def test_an_action_that_outlives_its_settlement_writes_no_words_back(home):
    def pay(case, to: str):
        go.wait(60)
        return {"paid": to}

    go = threading.Event()
    machine = Machine("desk", GRAPH, [look_up, pay], effects={"pay"}, timeout=timedelta(0))
    with machine.open(home) as gate:
        session = gate.step("look_up", {"who": WORDS})["session"]
        gate.step("pay", {"to": WORDS})
        gate.settle(session, happened=False, by="me")
        erase(gate, 1, 2, 3, 4)
        go.set()
        deadline = time.monotonic() + 60
        while list(home.glob("*running*")) or len(bodies(home)) < 6:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        assert gate.get_session(session)["status"] == "in_doubt"  # It did happen, after all.
    assert WORDS.encode() not in everything_in(home)


KILLED_BEFORE_THE_REWRITE = """
import os, sys
from ledger import Ledger

Ledger._wipe = lambda self: os._exit(9)
ledger = Ledger(sys.argv[1])
with ledger.writing():
    ledger.erase([1], "erase", {})
"""


def test_an_erasure_that_is_cut_short_is_finished_before_it_shows(coffee, home):
    coffee.step("take_order", {"item": WORDS})
    command("-c", KILLED_BEFORE_THE_REWRITE, store(home), code=9)
    assert WORDS.encode() in everything_in(home)
    assert coffee.get_session()["status"] == "erased"
    assert WORDS.encode() not in everything_in(home) and verified(home)["ok"]


@pytest.mark.skipif(os.name == "nt", reason="there, a journal that a gate has open cannot go")
def test_an_erasure_reaches_a_store_that_another_program_keeps_in_wal_mode(coffee, home):
    coffee.reset_session()
    with closing(sqlite3.connect(store(home))) as viewer:
        viewer.execute("PRAGMA journal_mode = WAL")
        viewer.execute("SELECT count(*) FROM entries").fetchall()
        erase(coffee, coffee.step("take_order", {"item": WORDS})["seq"])
        assert WORDS.encode() not in everything_in(home)


def test_the_record_of_an_erasure_is_read_once_for_all_its_blanks(coffee, monkeypatch):
    with coffee.ledger.writing():
        erase(coffee, *[coffee.step("pay")["seq"] for _ in range(100)])
    decoded, decode = [], ledger.decode_row
    monkeypatch.setattr(ledger, "decode_row", lambda *row: decoded.append(row) or decode(*row))
    assert not any("fault" in entry for entry in coffee.ledger.entries())
    assert len(decoded) == 102


# ---- Exports -------------------------------------------------------------------------------------


@pytest.mark.slow
def test_an_export_replaces_only_an_export_that_it_extends(coffee, home, tmp_path):
    def export(*flags, code=0):
        before = file.read_bytes() if file.exists() else None
        done = command(COFFEE, "export", "-o", file, "--home", home, *flags, code=code)
        assert not code or (file.read_bytes() == before and "--force" in done.stderr)

    file = tmp_path / "ledger.jsonl"
    walk(coffee, ORDER[:2])
    export()
    walk(coffee, ORDER[2:])
    erase(coffee, 1)
    export()
    sound = file.read_text()
    for other in "My notes.\n", sound.replace("syrup", "cream"), sound + sound:
        file.write_text(other)
        export(code=1)
    export("--force")
    assert file.read_text() == sound
    for damage in (
        "UPDATE entries SET body = replace(body, 'syrup', 'cream')",
        "DELETE FROM entries",
    ):
        sql(home, f"{damage} WHERE seq IN (2, 5)")
        export(code=1)


def test_verify_suggests_that_numbers_may_have_been_respelt(coffee, tmp_path):
    walk(coffee, [("take_order", {"item": "tea", "qty": 2})])
    (file := tmp_path / "ledger.jsonl").write_text(next(coffee.ledger.export()).replace(".0}", "}"))
    [problem] = ledger.verify_file(file)["problems"]
    assert problem["kind"] == "edited" and "jq" in problem["message"]


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a cap on memory")
@pytest.mark.slow
def test_verify_under_a_memory_cap_gives_a_message(tmp_path):
    (file := tmp_path / "ledger.jsonl").write_text('{"seq":[' + "[]," * 5_000_000 + "0]}\n")
    line = 'ulimit -v 200000; exec "$0" -m ledger verify "$1"'
    done = subprocess.run(
        ["sh", "-c", line, sys.executable, file], capture_output=True, text=True, env=environment()
    )
    assert (done.returncode, done.stderr) == (1, "") and "too little memory" in done.stdout


def test_a_line_that_is_too_long_names_the_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger, "MAX_ENTRY_BYTES", 1000)
    (file := tmp_path / "ledger.jsonl").write_text("x" * 5000)
    [problem] = ledger.verify_file(file)["problems"]
    assert "64,000,000 bytes" in problem["message"]
