"""A large refund in the real coding clients. tests/clients says how to install and run them."""

import os
import re
import subprocess
import sys
from contextlib import closing

import pytest
from support import ROOT, bodies, verified

from clients import CLIENTS
from clients.drivers import merge_into
from ledger import os_user

pytestmark = pytest.mark.clients

REFUND = ROOT / "examples/refund_agent.py"
PROMPT, THE_END = "Refund order A-2.", "Over to you."
SMALL_WINDOW = 80, 24
QUESTION = [
    'Approve refund(order_id="A-2", amount=250.0)?',
    'State: order_id="A-2", paid=250.0, stage="found"',
]
DECLARED_NAMES = {
    "claude-code": "claude-code",
    "codex": "codex-mcp-client",
    "gemini": "gemini-cli-mcp-client",
}
YES = {"claude-code": ["Space", "Down", "Enter"], "codex": ["Up", "Enter"]}
NO = {"claude-code": ["Enter", "Enter"], "codex": ["Enter"]}  # Enter alone must never pay.

NOTICE_AGENT = """\
from dict_machine import START, Machine, run

def post(state, text: str):
    return {"stage": "posted"}

run(Machine("notice-agent", {START: ["post"], "post": []}, [post], approvals={"post": True}))
"""


@pytest.fixture
def client(request, tmp_path):
    with closing(CLIENTS[request.param](tmp_path)) as client:
        yield client


def in_clients(*names):
    return pytest.mark.parametrize("client", names, indirect=True)


def connect(client, agent=REFUND):
    """Add the entry that `config` prints, with what lets the client call its tools unasked."""
    entry = client.python(agent, "config", client.name)
    if client.name == "codex":
        entry += 'default_tools_approval_mode = "approve"\n'
    elif client.name == "gemini":
        entry = entry.replace('"command":', '"trust": true, "command":')
    else:
        allowed = {"permissions": {"allow": [f"mcp__{agent.stem.replace('_', '-')}"]}}
        merge_into(client.home / ".claude/settings.json", allowed)
    client.add_servers(entry)


def field(name, result):
    return re.search(rf'"{name}": ?"?(\w+)', result)[1]


def look_up(client):
    return client.mcp("refund-agent", "step", action="look_up", inputs={"order_id": "A-2"})


def refund(client, earlier_result):
    arguments = {"inputs": {"order_id": "A-2", "amount": 250}}
    arguments["session"] = field("session", earlier_result)
    return client.mcp("refund-agent", "step", action="refund", **arguments)


def large_refund(client):
    return [look_up(client), lambda results: refund(client, results[0]), THE_END]


def decisions(client, agent="refund-agent"):
    """What people have decided, and who did, according to a ledger that must be intact."""
    home = client.home / f".{agent}"
    assert verified(home)["ok"]
    entries = bodies(home)
    assert entries[0]["by"] == f"{os_user()} via {DECLARED_NAMES[client.name]}"
    return [(e["phase"], e["by"]) for e in entries if e.get("phase") in ("approval", "rejection")]


def payments(client):
    log = client.home / ".refund-agent/bank.log"
    return re.findall(r"paid (\S+) for", log.read_text()) if log.exists() else []


def shows(screen, lines):
    """Whether these are whole lines of the screen, one after another."""
    return "\n".join(["", *lines, ""]) in "\n".join(map(str.strip, screen.splitlines()))


def assert_waiting(client, result):
    assert field("error", result) == "awaiting_approval"
    assert (decisions(client), payments(client)) == ([], [])


def approve_at_a_terminal(client, result):
    keyboard, stdin = os.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(stdin) as terminal:
        keys.write(b"y\n")
        words = [sys.executable, REFUND, "approve", field("approval", result)]
        shown = subprocess.check_output(
            words, stdin=terminal, env=client.env, text=True, timeout=90
        )
    assert "amount=250.0" in shown
    assert 'order_id="A-2"' in shown
    assert payments(client) == []


def assert_paid(client, result, approver):
    assert field("stage", result) == "refunded"
    assert (decisions(client), payments(client)) == ([("approval", approver)], ["250.00"])


def answer_in_the_dialog(client, keys):
    """Ask for the refund, see the whole question, press the keys, and return the tool's result."""
    connect(client)
    script = client.model.script(PROMPT, large_refund(client))
    with client.terminal(size=SMALL_WINDOW) as terminal:
        terminal.enter(PROMPT)
        screen = terminal.wait_for("esc to cancel")
        assert shows(screen, QUESTION), screen
        assert payments(client) == []
        terminal.press(*keys)
        terminal.wait_for(THE_END)
    return script.results[-1]


@in_clients(*YES)
def test_the_person_sees_the_question_and_yes_pays(client):
    result = answer_in_the_dialog(client, YES[client.name])
    assert_paid(client, result, f"{os_user()} in {DECLARED_NAMES[client.name]}")


@in_clients(*NO)
def test_no_rejects(client):
    result = answer_in_the_dialog(client, NO[client.name])
    assert field("error", result) == "rejected"
    assert decisions(client) == [("rejection", f"{os_user()} in {DECLARED_NAMES[client.name]}")]
    assert payments(client) == []


@in_clients(*YES)
def test_escape_leaves_it_waiting(client):
    assert_waiting(client, answer_in_the_dialog(client, ["Escape"]))


@in_clients(*CLIENTS)
def test_headless_it_waits_for_approve(client):
    connect(client)
    waiting = client.run(PROMPT, large_refund(client), flags=[]).results[-1]
    assert_waiting(client, waiting)
    approve_at_a_terminal(client, waiting)
    [result] = client.run("It is approved.", [refund(client, waiting)], flags=[]).results
    assert_paid(client, result, os_user())


@pytest.mark.parametrize(
    ("client", "flags"),
    [
        ("gemini", []),
        ("codex", ["-a", "never"]),
        ("codex", ["-a", "never", "-s", "danger-full-access"]),
        ("codex", ["--dangerously-bypass-approvals-and-sandbox"]),
    ],
    indirect=["client"],
    ids=str,
)
def test_in_a_terminal_that_asks_nobody_it_waits_for_approve(client, flags):
    connect(client)
    script = client.model.script(PROMPT, large_refund(client))
    with client.terminal(flags) as terminal:
        terminal.enter(PROMPT)
        terminal.wait_for(THE_END)
        assert_waiting(client, waiting := script.results[-1])
        approve_at_a_terminal(client, waiting)
        again = client.model.script("It is approved.", [refund(client, waiting), "It is paid."])
        terminal.enter("It is approved.")
        terminal.wait_for("It is paid.")
    assert_paid(client, again.results[0], os_user())


@in_clients("codex")
@pytest.mark.parametrize(
    "flag", ["--config=approval_policy=never", "--dangerously-bypass-approvals-and-sandbox"]
)
def test_headless_codex_decides_nothing_by_itself(client, flag):
    connect(client)
    assert_waiting(client, client.run(PROMPT, large_refund(client), [flag]).results[-1])


@pytest.mark.parametrize(
    ("client", "complaint"),
    [
        ("claude-code", "you haven't granted it yet"),
        ("codex", "interactive approval is unavailable in exec mode"),
        ("gemini", 'Tool "mcp_refund-agent_step" not found'),
    ],
    indirect=["client"],
)
def test_headless_a_client_needs_permission_to_call_the_tool_at_all(client, complaint):
    client.add_servers(client.python(REFUND, "config", client.name))
    assert complaint in client.run(PROMPT, [look_up(client)], flags=[]).results[0]
    assert not (client.home / ".refund-agent").exists()


@pytest.mark.parametrize(
    ("client", "room"), [("claude-code", 4), ("codex", 13)], indirect=["client"]
)
def test_a_question_is_asked_only_if_the_dialog_can_show_it_whole(client, room):
    (agent := client.project / "notice_agent.py").write_text(NOTICE_AGENT)
    connect(client, agent)
    middle = ["| " + "x" * 72] * (room - 3)
    lines = ['Approve post(text="' + "x" * 55, *middle, "| " + "x" * 69 + '")?']
    longest = "x" * (55 + 72 * len(middle) + 69)  # With the state's line, it fills the room.

    def post(text):
        return client.mcp("notice-agent", "step", action="post", inputs={"text": text})

    too_long = client.model.script("Post the long one.", [post(longest + "x"), THE_END])
    client.model.script("Post the other.", [post(longest)])
    with client.terminal(size=SMALL_WINDOW) as terminal:
        terminal.enter("Post the long one.")
        terminal.wait_for(THE_END)
        assert field("error", too_long.results[0]) == "awaiting_approval"
        terminal.enter("Post the other.")
        screen = terminal.wait_for("esc to cancel")
    assert shows(screen, [*lines, 'State: stage="new"']), screen
    assert decisions(client, "notice-agent") == []
