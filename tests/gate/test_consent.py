"""A step that needs approval runs only after a person's explicit, recent yes, not taken back."""

import json
import os
import re
import runpy
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from datetime import timedelta
from functools import partial

import pytest
from mcp import types
from shop import FIVE, ONCE, SERVED, SHOP, Shop, case, locked, time_passes
from support import (
    ERAS,
    NEW,
    bodies,
    command,
    connect,
    environment,
    process,
    serve,
    serve_http,
    sql,
    store,
    verified,
    wire,
)

from dict_machine import START, Machine
from dict_machine.pending import pending_items
from dict_machine.serving.dialogs import classify_answer, dialog_text
from examples.refund_agent import META
from ledger import Ledger, chain_hash, os_user, verify_file

AGENT = """
from dict_machine import START, Machine, Refusal, run

def pay(case, amount: float, memo: str = ""):
    if memo == "refuse":
        raise Refusal("Not today.")
    if memo == "crash":
        raise OSError
    return {"paid": amount}

def send(case, *, effect_key: str):
    raise OSError

def note(case):
    return {}

def done(case):
    return {}

def is_large(case, inputs):
    return inputs["amount"] > 100

ON = ["pay", "send", "note", "done"]
GRAPH = {START: ON, "pay": ON, "send": ON, "note": ON, "done": []}
MACHINE = Machine(
    "till", GRAPH, [pay, send, note, done],
    final={"pay"}, irreversible={"send"}, approvals={"pay": is_large, "send": True},
)
if __name__ == "__main__":
    run(MACHINE)
"""
LARGE = "pay", {"amount": 250}
needs_pty = pytest.mark.skipif(os.name != "posix", reason="it needs a pseudo-terminal")


@pytest.fixture
def agent(tmp_path):
    (tmp_path / "till.py").write_text(AGENT)
    return tmp_path / "till.py"


@pytest.fixture
def machine(agent):
    return runpy.run_path(agent)["MACHINE"]


@pytest.fixture
def gate(machine, home):
    with machine.open(home) as gate:
        yield gate


def test_an_approval_is_for_one_call_once(gate, home):
    assert "error" not in gate.step("pay", {"amount": 100})
    first, again = gate.step(*LARGE), gate.step(*LARGE)
    assert (first["error"], first["status"], first["approval"]) == (
        "awaiting_approval",
        "waiting",
        2,
    )
    assert again["approval"] == gate.get_session()["approval"] == 2
    assert "Tell the user" in first["next_hint"] and "note" in first["valid_next_actions"]
    assert "error" not in gate.approve(2, by="the lead")
    assert gate.step("pay", {"amount": 251})["error"] == "awaiting_approval"
    assert gate.step(*LARGE)["state"]["paid"] == 250
    assert gate.step(*LARGE)["error"] == "awaiting_approval"
    decision = bodies(home)[3]
    assert (decision["by"], decision["user"], decision["approval"]) == ("the lead", os_user(), 2)
    assert verified(home)["ok"]


@pytest.mark.parametrize("move", [lambda gate: gate.step("note"), lambda gate: gate.fork_at(1)])
def test_moving_on_withdraws_a_request_and_an_approval(gate, move):
    gate.step("note")
    seq = gate.step(*LARGE)["approval"]
    move(gate)
    assert "withdrawn" in gate.approve(seq, by="me")["message"]
    gate.approve(gate.step(*LARGE)["approval"], by="me")
    move(gate)
    assert gate.step(*LARGE)["error"] == "awaiting_approval"


@pytest.mark.parametrize("memo", ["refuse", "crash"])
def test_a_run_that_fails_uses_its_approval_up(gate, memo):
    call = "pay", {"amount": 250, "memo": memo}
    gate.approve(gate.step(*call)["approval"], by="me")
    assert gate.step(*call)["error"] in ("validation_failed", "action_error")
    assert gate.step(*call)["error"] == "awaiting_approval"


def test_an_approval_holds_for_the_repeat_of_a_doubt(gate, home):
    gate.approve(gate.step("send")["approval"], by="me")
    assert [gate.step("send")["attempt"]["seq"] for _ in range(2)] == [3, 5]
    gate.settle(gate.current, happened=True, by="me")
    assert verified(home)["ok"]


def test_a_tool_can_neither_ask_for_an_approval_nor_use_one(gate, home):
    def pay(gate, amount: int):
        return gate.step("pay", {"amount": amount})

    assert "error" not in gate.use(pay, amount=5)
    assert "no tool may take it" in gate.use(pay, amount=250)["message"]
    gate.approve(gate.step(*LARGE)["approval"], by="me")
    assert "no tool may take it" in gate.use(pay, amount=250)["message"]
    assert gate.step(*LARGE)["state"]["paid"] == 250


def test_a_rejection_outlasts_other_requests(gate):
    gate.reject(gate.step(*LARGE)["approval"], by="the lead", reason="Too much.")
    gate.step("pay", {"amount": 249})
    reply = gate.step(*LARGE)
    assert (reply["error"], reply["message"]) == (
        "rejected",
        "the lead rejected this call: Too much.",
    )
    assert "the lead chose to reject it" in gate.approve(1, by="me")["message"]
    for seq, by in (2, "me"), (10**30, "me"), ("3", "me"), (3, " "):
        assert "error" in gate.approve(seq, by=by)


def listed(gate):
    return [(item.status, item.entry["seq"]) for item in pending_items(gate.machine, gate.ledger)]


def test_a_yes_can_be_taken_back_until_it_is_used(gate, home):
    seq = gate.step(*LARGE)["approval"]
    gate.approve(seq, by="me")
    assert "error" not in gate.reject(seq, by="me") and listed(gate) == []
    assert gate.step(*LARGE)["error"] == "rejected"
    seq = gate.step("pay", {"amount": 200})["approval"]
    gate.approve(seq, by="me")
    used = gate.step("pay", {"amount": 200})["seq"]
    assert f"was used at seq {used}" in gate.reject(seq, by="me")["message"]
    assert verified(home)["ok"]


def test_a_request_lapses_after_a_day(gate, monkeypatch):
    seq = gate.step(*LARGE)["approval"]
    time_passes(monkeypatch, hours=23, minutes=59)
    assert listed(gate) == [("waiting", seq)]
    time_passes(monkeypatch, minutes=2)
    assert "it has lapsed" in gate.approve(seq, by="me")["message"]
    assert listed(gate) == [] and gate.get_session()["status"] == "open"
    afresh = gate.step(*LARGE)["approval"]
    assert afresh > seq and "error" not in gate.approve(afresh, by="me")
    assert "error" not in gate.step(*LARGE)


@pytest.mark.parametrize(("hours", "error"), [(23, None), (25, "awaiting_approval")])
def test_a_yes_lapses_a_day_after_it_was_given(gate, monkeypatch, hours, error):
    seq = gate.step(*LARGE)["approval"]
    time_passes(monkeypatch, hours=20)
    gate.approve(seq, by="me")
    time_passes(monkeypatch, hours=hours)
    assert listed(gate) == ([] if error else [("approved", seq)])
    assert gate.step(*LARGE).get("error") == error


YEARS, DAY = timedelta(days=999), timedelta(days=1)


@pytest.mark.parametrize(
    ("then", "now", "pays"),
    [(None, None, True), (YEARS, YEARS, True), (None, DAY, False), (DAY, None, False)],
)
def test_an_old_yes_pays_only_if_both_lifetimes_allow_it(home, monkeypatch, then, now, pays):
    with Shop(approvals={"refund": True}, approval_lifetime=then).open(home) as gate:
        session = case(gate)
        gate.approve(gate.step(*FIVE)["approval"], by="me")
    time_passes(monkeypatch, days=400)
    with Shop(approvals={"refund": True}, approval_lifetime=now).open(home) as gate:
        assert ("error" not in gate.step(*FIVE, session)) == pays


@pytest.mark.parametrize("call", [("pay", {"amount": 200}), ("note", {})])
def test_a_reply_says_what_it_withdrew(gate, call):
    seq = gate.step(*LARGE)["approval"]
    reply = gate.step(*call)
    assert reply["withdrew"] == [seq] and f"withdrew request {seq}" in reply["next_hint"]
    assert ("waiting", seq) not in listed(gate) and "withdrew" not in gate.step("fly")


def test_a_request_that_could_never_run_is_not_listed(home):
    with Shop(**ONCE, approvals={"refund": True}).open(home) as gate:
        for _ in range(2):
            seq = gate.step(*FIVE, case(gate))["approval"]
        assert len(listed(gate)) == 2
        gate.approve(seq, by="me")
        gate.step(*FIVE)
        assert listed(gate) == []


@pytest.mark.slow
def test_a_call_that_is_cancelled_while_it_waits_for_the_lock_does_nothing(home, tmp_path):
    def notify(**message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=client.child.stdin)
        client.request("ping", {})  # Its answer shows that the server has read that far.

    with wire(SHOP, home, BANK=str(tmp_path / "bank")) as client:
        session = client.step("look_up", {"order_id": "A-1"})["session"]
        arguments = {"action": "refund", "amount": 5, "session": session}
        with locked(home):
            notify(id=9, method="tools/call", params={"name": "step", "arguments": arguments})
            notify(method="notifications/cancelled", params={"requestId": 9})
            client.request("ping", {})
        assert "error" not in client.step("deny", session=session)
    assert len(bodies(home)) == 2 and not (tmp_path / "bank").exists()


@pytest.mark.slow
@pytest.mark.parametrize("era", ERAS)
def test_nor_does_one_that_is_cancelled_over_http(home, tmp_path, era):
    bank = tmp_path / "bank"
    with serve_http(SHOP, home, BANK=str(bank)) as (url, _), connect(url, era) as client:
        session = client.step("look_up", {"order_id": "A-1"})["session"]
        arguments = {"action": "refund", "amount": 5, "session": session}
        with locked(home):
            reply = client.portal.start_task_soon(client.client.call_tool, "step", arguments)
            time.sleep(1)
            reply.cancel()
            time.sleep(2)  # Nothing tells a client that its cancellation has arrived.
        assert "error" not in client.step("deny", session=session)
    assert not bank.exists()


def test_a_rule_that_answers_nothing_lets_nothing_through(home):
    def act(state):
        return {}

    def forgetful(state, inputs): ...

    machine = Machine("m", {START: ["act"], "act": []}, [act], approvals={"act": forgetful})
    with machine.open(home) as gate:
        assert "must return True or False" in gate.step("act")["message"]


def test_rival_approvers_leave_one_decision(machine, gate, home):
    def decide(verb):
        with machine.open(home) as rival:
            return "error" not in getattr(rival, verb)(seq, by="me")

    with ThreadPoolExecutor(8) as pool:
        for amount in range(101, 106):
            seq = gate.step("pay", {"amount": amount})["approval"]
            assert sum(pool.map(decide, ["approve" if amount % 2 else "reject"] * 8)) == 1


class Terminal:
    """A command with a terminal on its stdin, stopped at its y/N."""

    def __init__(self, agent, home, *words, typed=""):
        self.keyboard, stdin = os.openpty()
        os.write(self.keyboard, typed.encode())
        line = [sys.executable, agent, *map(str, words), "--home", home]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
        self.child = subprocess.Popen(line, stdin=stdin, env=environment(), **pipes)
        os.close(stdin)
        self.shown = ""
        while not self.shown.endswith(("[y/N] ", "later] ")) and (
            char := self.child.stdout.read(1)
        ):
            self.shown += char

    def answer(self, keys):
        os.write(self.keyboard, keys.encode())
        self.shown += self.child.communicate(timeout=60)[0]
        os.close(self.keyboard)
        return self.child.returncode


@needs_pty
def test_rivals_at_terminals_and_a_kill_leave_one_decision(agent, gate, home):
    gate.step(*LARGE)
    killed, silent, winner = (Terminal(agent, home, "approve", 1) for _ in range(3))
    loser = Terminal(agent, home, "approve", 1)
    assert "input amount=250.0" in winner.shown and 'state stage="new"' in winner.shown
    killed.child.kill()
    assert killed.answer("") != 0 and silent.answer("\n") == 1
    assert (winner.answer("y\n"), loser.answer("y\n")) == (0, 1)
    assert "no longer waits" in loser.shown
    assert [entry.get("phase") for entry in bodies(home)] == ["request", "approval"]
    assert gate.step(*LARGE)["state"]["paid"] == 250


@needs_pty
@pytest.mark.slow
def test_the_terminal_shows_who_asked_approved_and_settled(agent, gate, home):
    def run(*words, **more):
        return command(agent, *words, "--home", home, **more)

    gate.step("send")
    assert json.loads(run("status", "--json").stdout)["waiting"] == 1
    assert "\x1b[33mWAITING for approval" in run("watch", "--once", FORCE_COLOR="1").stdout
    assert "Request 1 is waiting" in run("approvals").stdout
    assert "not a terminal" in run("approve", 1, stdin="y\n", code=1).stderr
    gate.approve(1, by="the lead")
    gate.step("send")
    assert "not a terminal" in run("settle", "last", "--not-happened", stdin="y\n", code=1).stderr
    assert "not JSON" in run("settle", "last", "--happened", "--changes", "{", code=1).stderr
    assert (
        Terminal(agent, home, "settle", "last", "--happened", "--changes", '{"id": 7}').answer(
            "y\n"
        )
        == 0
    )
    assert gate.get_session()["state"]["id"] == 7
    for words in ["sessions", "show"], ["report"], ["logs"]:
        story = f"requested by {os_user()}.*approved by the lead.*begun by.*DOUBT.*settled by"
        assert re.search(story, run(*words).stdout, re.DOTALL)


@needs_pty
def test_in_play_only_a_person_at_a_terminal_can_approve(agent, home):
    assert "not a terminal" in command(agent, "play", stdin="pay 250\ny\n").stdout
    play = Terminal(agent, home, "play", typed="pay 250\n")
    assert play.answer("y\nquit\n") == 0 and '"paid": 250.0' in play.shown


def answering(asked, action, content=None, name="a-client"):
    async def on_question(context, params):
        asked.append(params.message)
        return types.ElicitResult(action=action, content=content)

    hello = types.Implementation(name=name, version="1")
    return {"elicitation_callback": on_question, "client_info": hello}


@pytest.mark.parametrize("era", ERAS)
def test_the_clients_user_is_asked_at_once(agent, home, era):
    answers = [
        (("accept", {"approve": True}), None),
        (("accept", {"approve": False}), "rejected"),
        (("decline", None), "rejected"),
        (("cancel", None), "awaiting_approval"),
        (("accept", None), "awaiting_approval"),
        (("accept", {}), "awaiting_approval"),
    ]
    asked = []

    async def on_question(context, params):
        action, content = answers[len(asked)][0]
        asked.append(params.message)
        return types.ElicitResult(action=action, content=content)

    options = answering([], "cancel") | {"elicitation_callback": on_question}
    with serve(agent, home, era, client=options) as client:
        for amount, (_, error) in enumerate(answers, 101):
            assert client.step("pay", {"amount": amount}).get("error") == error
            assert f"input amount={amount}.0" in asked[-1]
    request, approval, step = bodies(home)[:3]
    assert request["by"] == step["by"] == f"{os_user()} via a-client"
    assert (approval["by"], step["session"]) == (f"{os_user()} in a-client", request["session"])


@pytest.mark.parametrize(
    ("era", "flags"),
    [
        *[(era, []) for era in ERAS],
        *[pytest.param(era, ["--tool-per-action"], marks=pytest.mark.slow) for era in ERAS],
    ],
)
@pytest.mark.slow
def test_a_yes_to_a_dialog_that_is_out_of_date_runs_nothing(home, tmp_path, era, flags):
    async def on_question(context, params):
        with SERVED.open(home) as parallel:  # Even the same call is approved, for another order.
            parallel.step("look_up", {"order_id": "B-2"}, session)
            parallel.approve(parallel.step("refund", {"amount": 250})["approval"], by="another")
        return types.ElicitResult(action="accept", content={"approve": True})

    with SERVED.open(home) as gate:
        session = case(gate)
    options, bank = {"elicitation_callback": on_question}, tmp_path / "bank"
    with serve(SHOP, home, era, *flags, client=options, BANK=str(bank)) as client:
        call = partial(client.call if flags else client.step, "refund")
        assert call(amount=250, session=session)["error"] == "not_waiting"
    assert not bank.exists()


@pytest.mark.slow
def test_an_answer_with_an_unknown_request_state_runs_nothing(agent, gate, home):
    session = gate.step(*LARGE)["session"]
    params = {
        "name": "step",
        "arguments": {"action": "pay", "amount": 250, "session": session},
        "requestState": "from a server that has since stopped",
        "inputResponses": {"approval": {"action": "accept", "content": {"approve": True}}},
        "_meta": META,
    }
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    with process(agent, "serve", "--home", home) as server:
        print(json.dumps(request), file=server.stdin, flush=True)
        reply = json.loads(server.stdout.readline())["result"]["structuredContent"]
    assert reply["error"] == "not_waiting" and len(bodies(home)) == 1


@pytest.mark.slow
def test_a_no_in_the_dialog_takes_back_a_quicker_yes(agent, gate, home):
    async def on_question(context, params):
        gate.approve(1, by="somebody quicker")
        return types.ElicitResult(action="decline")

    with serve(agent, home, client={"elicitation_callback": on_question}) as client:
        assert client.step(*LARGE)["error"] == "rejected"
    assert [entry["phase"] for entry in bodies(home)[:3]] == ["request", "approval", "rejection"]


@pytest.mark.parametrize(
    ("client", "action", "form"),
    [
        ("codex-mcp-client", "accept", {}),
        ("codex-mcp-client", "decline", None),
        ("a-client", "accept", {"approve": "true"}),
        ("a-client", "accept", {"approve": 1}),
        ("a-client", "accept", {}),
        ("a-client", "accept", None),
    ],
)
def test_an_answer_that_may_not_be_a_persons_decides_nothing(client, action, form):
    assert classify_answer(client, action, form) is None


@pytest.mark.slow
def test_nobody_is_asked_over_http_or_when_it_is_switched_off(agent, home):
    yes = answering(asked := [], "accept", {"approve": True})
    with serve(agent, home, NEW, "--no-ask", client=yes) as client:
        assert client.step(*LARGE)["error"] == "awaiting_approval"
    with serve_http(agent, home) as (url, _):
        for era in ERAS:
            with connect(url, era, **yes) as client:
                assert client.step(*LARGE)["error"] == "awaiting_approval"
    assert asked == []


def test_no_input_forges_or_hides_part_of_a_question():
    memo = (
        'x"\n  input amount=1\x1b[2J\u202e\u200d\u2028\u3164\ufe0f\U000e0100'
        + " " * 80
        + "input amount=1"
        + "y" * 5000
    )
    request = {"seq": 1, "action": "pay", "inputs": {"amount": 250, "memo": memo}}
    lines = dialog_text("a-client", request, {"a\nb": 1}).splitlines()
    assert len(lines) == 5 and all(line.isprintable() and "  " not in line[2:] for line in lines)
    assert lines[3].isascii() and json.loads(lines[3].removeprefix("  input memo=")) == memo
    assert dialog_text("claude-code", request, {}) is None  # It would be cut, so it is not asked.
    request["inputs"]["memo"] = "語" * 60
    lines = dialog_text("claude-code", request, {"id": 7}).splitlines()
    assert [line[:2] for line in lines] == ["Ap", "| ", "| ", "St"]
    assert "".join(lines).count("語") == 60


# The audit trail


def test_verify_shows_that_the_rules_were_changed_and_put_back(agent, home):
    for source in AGENT, AGENT.replace("> 100", "> 999"), AGENT:
        agent.write_text(source)
        command(agent, "play", "--home", home, stdin="pay 250")
    assert ["definition" in entry for entry in bodies(home)] == [True, True, False]
    versions = json.loads(command(agent, "verify", "--json", "--home", home).stdout)["workflows"]
    assert [(version["first_seq"], version["last_seq"]) for version in versions] == [(1, 3), (2, 2)]
    assert "seq 2 to 2  changed: source" in command(agent, "verify", "--home", home).stdout


def rewritten(entries, file):
    """These entries as a sound chain, as someone with the key could write it."""
    prev, lines = "sha256:" + "0" * 64, []
    for entry in entries:
        entry = {name: value for name, value in entry.items() if value is not ...} | {"prev": prev}
        prev = chain_hash(prev, json.dumps(entry, sort_keys=True, separators=(",", ":")), None)
        lines.append(json.dumps(entry | {"hash": prev}))
    file.write_text("\n".join(lines))
    return [(problem["kind"], problem["seq"]) for problem in verify_file(file)["problems"]]


@pytest.mark.parametrize(
    ("seq", "change", "problems"),
    [
        (4, {}, []),
        (4, {"approval": ...}, [("unapproved", 4)]),
        (4, {"inputs": {"amount": 999, "memo": ""}}, [("unapproved", 4)]),
        (3, {"phase": "rejection"}, [("unapproved", 4)]),
        (1, {"exempt": ...}, [("unapproved", 1)]),
        (
            5,
            {"action": "pay", "approval": 2, "inputs": {"amount": 250, "memo": ""}},
            [("unapproved", 5)],
        ),
        (5, {"action": "done"}, [("off_graph", 6)]),
        (6, {"action": "send", "exempt": True}, [("unapproved", 6)]),
        (6, {"intent": 2}, [("off_graph", 6)]),
        (6, {"workflow": "0" * 12}, [("undefined", 6)]),
    ],
)
def test_verify_holds_each_step_to_its_rules(gate, home, tmp_path, seq, change, problems):
    gate.step("pay", {"amount": 1})
    gate.approve(gate.step(*LARGE)["approval"], by="me")
    for step in LARGE, ("note",), ("done",):
        gate.step(*step)
    entries = bodies(home)
    entries[seq - 1] |= change
    assert rewritten(entries, tmp_path / "export") == problems


def test_a_step_that_names_no_workflow_is_counted(agent, gate, home):
    session = gate.step("note")["session"]
    with closing(Ledger(store(home))) as bare, bare.writing():
        bare.append(session, "send", {}, changed={})
    assert "held to no graph: 1." in command(agent, "verify", "--home", home).stdout


def test_a_programs_own_records_are_no_steps_of_the_workflow(gate, home):
    gate.step("note")
    with gate.ledger.writing():
        gate.ledger.append("diary", "write", {}, initial={}, changed={"pages": 1})
    assert (verified(home)["ok"], verified(home)["unchecked_steps"]) == (True, 1)


def test_a_damaged_request_is_not_passed_over_in_silence(agent, gate, home):
    gate.step(*LARGE)
    sql(home, "UPDATE entries SET body = replace(body, '250', '25')")
    assert "is damaged" in command(agent, "approvals", "--home", home).stderr
