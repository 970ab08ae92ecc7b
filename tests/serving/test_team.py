"""A team on one server: who asked, who is told, who decided, and what an auditor learns."""

import json
import os
import queue
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from select import select

import pytest
from support import (
    COFFEE,
    ERAS,
    ORDER,
    ROOT,
    bodies,
    command,
    connect,
    environment,
    serve_http,
    walk,
    wire,
)
from test_http import status_of

import ledger
from dict_machine.pending import pending_items
from dict_machine.serving.tokens import named_tokens
from examples import refund_agent
from ledger import CommandError, os_user

pytestmark = pytest.mark.skipif(os.name != "posix", reason="it needs a terminal and file modes")

REFUNDS = ROOT / "examples/refund_agent.py"
TOKENS = {"support-bot": "s" * 24, "billing-bot": "b" * 24}
LOOK_UP, LARGE = ("look_up", {"order_id": "A-2"}), ("refund", {"order_id": "A-2", "amount": 250})


def private_file(path, text):
    path.touch(0o600)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


@pytest.fixture
def tokens(tmp_path):
    return private_file(tmp_path / "callers", "".join(f"{n} {t}\n" for n, t in TOKENS.items()))


def script_from_the_docs(name, folder):
    page = (ROOT / "docs/run.md").read_text()
    (folder / name).write_text(re.search(rf'(?s)title="{name}"\n(.*?)```', page)[1])
    return shlex.join([sys.executable, str(folder / name)])


@pytest.fixture
def webhook():
    """A chat service on loopback: its address, and the messages that it gets."""
    messages = queue.Queue()

    class Chat(BaseHTTPRequestHandler):
        def do_POST(self):
            messages.put(json.loads(self.rfile.read(int(self.headers["Content-Length"])))["text"])
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Chat) as chat:
        threading.Thread(target=chat.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{chat.server_port}", messages
        chat.shutdown()


def at_a_terminal(words):
    keyboard, stdin = os.openpty()
    with open(keyboard, "wb", buffering=0) as keys, open(stdin) as terminal:
        keys.write(b"y\n")
        return subprocess.check_output(words, stdin=terminal, env=environment(), text=True)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def test_two_agents_an_approver_and_an_auditor(home, tmp_path, tokens, webhook):
    flags = "--tokens", tokens, "--on-wait", script_from_the_docs("tell_chat.py", tmp_path)
    chat = {"WEBHOOK_URL": webhook[0], "no_proxy": "*"}
    with (
        serve_http(REFUNDS, home, *flags, **chat) as (url, server),
        connect(url, ERAS[0], token=TOKENS["support-bot"]) as support,
        connect(url, ERAS[1], token=TOKENS["billing-bot"]) as billing,
    ):
        session = support.step(*LOOK_UP)["session"]
        waiting = support.step(*LARGE, session=session)
        assert webhook[1].get(timeout=60).startswith("waiting, seq 2: support-bot via")

        told_to_run = shlex.split(re.search("`(.*?)`", waiting["next_hint"])[1])
        assert "Approved" in at_a_terminal([*told_to_run, "--by", "the duty manager"])
        assert billing.step(*LARGE, session=session)["error"] == "unknown_session"
        assert support.step(*LARGE, session=session)["state"]["stage"] == "refunded"
        again = billing.step(*LARGE, session=billing.step(*LOOK_UP)["session"])
        assert again["error"] == "already_done" and session not in json.dumps(again)

        tokens.write_text(f"billing-bot {TOKENS['billing-bot']}\n")
        answers = [status_of(url, {"Authorization": f"Bearer {t}"}) for t in TOKENS.values()]
        assert answers == [401, 200]
        server.terminate()
        log = server.stderr.read()
    assert log.count("(seq 2) waits for approval") == 1 and webhook[1].empty()

    command(REFUNDS, "export", "-o", export := tmp_path / "ledger.jsonl", "--home", home)
    assert not any(token in log + export.read_text() for token in TOKENS.values())
    asked = "approvals", "--decided", "--since", "2026-01-01", "--json", "--file", export
    [row] = json.loads(command(COFFEE, *asked).stdout)  # Any agent can read an export.
    assert row["asked_by"].startswith("support-bot") and row["inputs"] == LARGE[1]
    assert (row["decision"], row["decided_by"]) == ("approved", "the duty manager")
    assert (row["user"], row["outcome"]) == (os_user(), "it was done, at seq 6")


@pytest.mark.slow
@pytest.mark.parametrize("era", ERAS)
def test_a_named_caller_has_only_its_own_sessions(home, tokens, era):
    with (
        serve_http(COFFEE, home, "--tokens", tokens) as (url, _),
        connect(url, era, token=TOKENS["support-bot"]) as owner,
        connect(url, era, token=TOKENS["billing-bot"]) as other,
    ):
        session = owner.step(*ORDER[0], idempotency_key="k")["session"]
        assert other.call("get_session")["sessions"] == []
        for tool, more in ("get_session", {}), ("reset_session", {}), ("fork_at", {"seq": 1}):
            assert other.call(tool, session=session, **more)["error"] == "unknown_session"
        assert other.call("fork_at", sequence_id=1)["error"] == "unknown_sequence_id"
        with pytest.raises(Exception, match="There is no session"):
            other.read(f"coffee-agent://sessions/{session}/state")
        assert other.step(*ORDER[0], idempotency_key="k")["session"] != session
        fork = owner.call("fork_at", sequence_id=1, session=session)["session"]
        assert other.step(*ORDER[2], session=fork)["error"] == "unknown_session"
        assert walk(owner, ORDER[1:], fork)["state"]["stage"] == "fulfilled"


# ---- The file of tokens --------------------------------------------------------------------------


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_tokens_is_read_as_people_save_it(tmp_path, encoding):
    text = f"#Callers\r\n\r\n  zoë\t{'a' * 16}  # until May\r\nzoë {'#' * 16}"
    file = private_file(tmp_path / "callers", text.encode(encoding))
    assert named_tokens(file) == {b"a" * 16: "zoë", b"#" * 16: "zoë"}


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("bot secret", "too short"),
        ("a-secret-in-the-wrong-place bot", "too short"),
        ("bot " + "secret" * 4, "repeated"),
        ("secret" * 5, "expected a name"),
        ("bot: " + "secret" * 5, "expected a name"),
    ],
)
def test_a_bad_line_is_named_and_never_quoted(tmp_path, line, cause):
    file = private_file(tmp_path / "callers", f"first {'secret' * 4}\n\n{line}\n")
    with pytest.raises(CommandError, match=f"line 3: .*{cause}") as raised:
        named_tokens(file)
    assert "secret" not in str(raised.value).replace(str(file), "")


@pytest.mark.slow
def test_a_file_that_goes_bad_lets_nobody_in(home, tokens):
    header = {"Authorization": f"Bearer {TOKENS['support-bot']}"}
    with serve_http(COFFEE, home, "--tokens", tokens) as (url, _):
        for mode, status in (0o600, 200), (0o644, 401), (0o600, 200), (0o640, 401):
            tokens.chmod(mode)
            assert status_of(url, header) == status
    refused = command(COFFEE, "serve", "--transport", "http", "--tokens", tokens, code=1)
    assert "chmod 600" in refused.stderr


# ---- Notices -------------------------------------------------------------------------------------


@pytest.mark.slow
def test_each_request_and_doubt_is_told_once_through_a_crash(home, tmp_path):
    notices = tmp_path / "notices"
    flags = "--on-wait", shlex.join(["sh", "-c", f"cat >> {shlex.quote(str(notices))}"])

    def told():
        lines = notices.read_text().splitlines() if notices.exists() else []
        return sorted(map(json.loads, lines), key=lambda item: item["seq"])

    with wire(REFUNDS, home, *flags, REFUND_AGENT_DELAY="600") as client:
        session = client.step(*LOOK_UP)["session"]
        for amount in 200, 250, 250:  # The second withdraws the first, and the third is no news.
            client.step("refund", {"order_id": "A-2", "amount": amount}, session=session)
        eventually(lambda: len(told()) == 2)
        session = client.step("look_up", {"order_id": "A-1"})["session"]
        slow = {"action": "refund", "order_id": "A-1", "amount": 40, "session": session}
        call = {"id": 9, "method": "tools/call", "params": {"name": "step", "arguments": slow}}
        print(json.dumps({"jsonrpc": "2.0", **call}), file=client.child.stdin, flush=True)
        eventually((home / "bank.log").exists)
    with wire(REFUNDS, home, *flags) as first, wire(REFUNDS, home, *flags) as second:
        eventually(lambda: len(told()) == 3)
        for client in first, second:
            assert client.step("deny", {"reason": "No."}, session=session)["error"] == "in_doubt"
            client.child.communicate()
    listed = json.loads(command(REFUNDS, "approvals", "--json", "--home", home).stdout)
    assert [item["seq"] for item in told()] == [2, 3, 6] and told()[1:] == listed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("teller", "logged"),
    [
        ("no-such-program secret", "could not be run"),
        ("sh -c 'exit 3' secret", "failed with exit code 3"),
        ("sh -c 'sleep 600' secret", "was stopped after 10 seconds"),
    ],
)
def test_a_notice_that_fails_costs_the_step_nothing(home, teller, logged):
    with wire(REFUNDS, home, "--on-wait", teller) as client:
        reply = client.step(*LARGE, session=client.step(*LOOK_UP)["session"])
        log = client.child.communicate()[1]
    assert reply["error"] == "awaiting_approval" and logged in log and "secret" not in log


FLAKY_TELLER = """
import os, sys, time
folder = sys.argv[1]
outcome = "failed" if os.path.exists(folder + "/down") else "told"
with open(folder + "/tries", "a") as tries:
    print(outcome, time.time(), file=tries)
sys.exit(outcome == "failed")
"""


class FlakyService:
    """A notice command that fails until the file `down` is deleted."""

    def __init__(self, folder):
        self.down, self.log = folder / "down", folder / "tries"
        self.down.touch()
        self.log.touch()
        self.flags = "--on-wait", shlex.join([sys.executable, "-c", FLAKY_TELLER, str(folder)])

    def column(self, number):
        return [line.split()[number] for line in self.log.read_text().splitlines()]


@pytest.mark.slow
def test_a_failed_notice_is_tried_less_and_less_often_until_it_succeeds(desk, home, tmp_path):
    service = FlakyService(tmp_path)
    ask(desk)
    with wire(REFUNDS, home, *service.flags) as client:
        eventually(lambda: len(service.column(0)) == 2)
        service.down.unlink()
        eventually(lambda: "told" in service.column(0))
        log = client.child.communicate()[1]
    first, second, third = map(float, service.column(1))
    assert second - first >= 2 and third - second >= 4
    assert log.count("waits for approval") == 1 and log.count("failed with exit code 1") == 2


@pytest.mark.slow
def test_the_next_server_tells_of_what_still_waits_and_was_never_told(desk, home, tmp_path):
    service = FlakyService(tmp_path)
    decided, _ = ask(desk), ask(desk)

    def serve_until_it_has_looked(items):
        with wire(REFUNDS, home, *service.flags) as client:
            assert all("waits for approval" in client.child.stderr.readline() for _ in range(items))
            client.child.communicate()

    serve_until_it_has_looked(2)
    assert set(service.column(0)) == {"failed"}
    desk.reject(decided, by="the lead")
    service.down.unlink()
    serve_until_it_has_looked(1)
    serve_until_it_has_looked(1)
    assert service.column(0).count("told") == 1


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["kill", "terminate", "the time limit"])
def test_a_notice_and_its_children_end_with_the_server_or_in_time(desk, home, tmp_path, ending):
    os.mkfifo(pipe := tmp_path / "pipe")  # It stays open for as long as any of them lives.
    script = 'exec >"$0"; sleep 600 & echo begun' + ("; wait" if ending == "kill" else "")
    ask(desk)
    with (
        wire(REFUNDS, home, "--on-wait", shlex.join(["sh", "-c", script, str(pipe)])) as client,
        pipe.open() as output,
    ):
        assert output.readline() == "begun\n"
        assert not select([output], [], [], 0.5)[0]  # A child gets its time.
        if ending != "the time limit":
            getattr(client.child, ending)()
        assert select([output], [], [], 60)[0] and output.read() == ""


# ---- approvals -----------------------------------------------------------------------------------


@pytest.fixture
def desk(home, monkeypatch):
    monkeypatch.setenv("REFUND_AGENT_BANK", str(home / "bank.log"))
    with refund_agent.MACHINE.open(home) as gate:
        yield gate


def ask(gate):
    gate.current = None
    return gate.step(*LARGE, gate.step(*LOOK_UP)["session"])["approval"]


def test_approvals_never_says_that_nothing_waits_in_the_wrong_folder(home):
    for words in ["approvals"], ["approvals", "--json"], ["approvals", "--decided"], ["approve", 1]:
        done = command(REFUNDS, *words, "--home", home, code=1)
        assert "--home" in done.stderr and not done.stdout
    assert not home.exists()


def test_approvals_shows_ages_unused_yeses_and_running_effects(desk, home, monkeypatch):
    def bank(*_, **__):
        shown.append(command(REFUNDS, "approvals", "--home", home).stdout)
        return "re_1"

    now, shown = ledger.utc_now, []
    for hours in 30, 3:
        monkeypatch.setattr(ledger, "utc_now", lambda h=hours: now() - timedelta(hours=h))
        ask(desk)
    monkeypatch.setattr(ledger, "utc_now", now)
    desk.approve(ask(desk), by="the lead")
    monkeypatch.setattr(refund_agent, "bank_refund", bank)
    desk.current = None
    walk(desk, [("look_up", {"order_id": "A-1"}), ("refund", {"order_id": "A-1", "amount": 1})])
    assert re.findall(r"(?m)^(?:Request|Seq) (.*?):", shown[0]) == [
        "4 is waiting",
        "6 is approved, and not used yet",
        "9 is running",
    ]
    assert "It is 3 hours old. It lapses in 20 hours" in shown[0]
    assert "the lead approved it" in shown[0] and "will be in doubt in 59 minutes" in shown[0]


def test_listing_does_no_more_work_beside_abandoned_sessions(desk):
    def work():
        instructions = []
        desk.ledger._connect().set_progress_handler(lambda: instructions.append(1), 1)
        assert len(list(pending_items(desk.machine, desk.ledger))) == 1
        desk.ledger._connect().set_progress_handler(None, 1)
        return len(instructions)

    ask(desk)
    few = work()
    with desk.ledger.writing():
        for _ in range(500):
            desk.current = None
            desk.step(*LOOK_UP)
    assert 0 < work() < 1.2 * few


def test_the_auditor_learns_what_became_of_each_decision(desk, home, monkeypatch):
    def decided(*flags):
        return command(REFUNDS, "approvals", "--decided", *flags, "--home", home).stdout

    with monkeypatch.context() as past:
        past.setattr(ledger, "utc_now", lambda: datetime(2026, 1, 5, tzinfo=UTC))
        desk.approve(ask(desk), by="the lead")
    desk.approve(ask(desk), by="the lead")
    desk.approve(seq := ask(desk), by="the lead")
    desk.reject(seq, by="the manager", reason="A mistake.")
    desk.approve(ask(desk), by="the lead")
    desk.step(*LOOK_UP)
    desk.approve(ask(desk), by="the lead")
    monkeypatch.setattr(refund_agent, "bank_refund", lambda *_, **__: 1 / 0)
    desk.step(*LARGE)
    assert json.loads(decided("--json"))[-1]["outcome"] == "it is in doubt"
    settle = REFUNDS, "settle", "last", "--not-happened", "--by", "the clerk", "--home", home
    at_a_terminal([sys.executable, *settle])
    rows = json.loads(decided("--json"))
    assert [(row["decision"], row["decided_by"], row["outcome"]) for row in rows] == [
        ("approved", "the lead", "it lapsed, unused"),
        ("approved", "the lead", "it has not been used yet"),
        ("approved", "the lead", "it was taken back by the manager, at seq 10"),
        ("rejected", "the manager", "it did not run"),
        ("approved", "the lead", "the session moved on, and it was never used"),
        ("approved", "the lead", "it was settled as not happened, at seq 20"),
        ("settled", "the clerk", "it was settled as not happened, at seq 20"),
    ]
    assert json.loads(decided("--json", "--since", "2026-01-06")) == rows[1:]
    assert f"Rejected by the manager (OS user {os_user()})" in decided()
    unclear = command(REFUNDS, "approvals", "--decided", "--since", "01/02/2026", code=2)
    assert "year-month-day" in unclear.stderr


# ---- Two OS users --------------------------------------------------------------------------------

# It loads all that it needs first, since Python itself may be installed where only root can read.
AS_THE_AGENT = """
import asyncio, json, os, sys
from http.client import HTTPConnection
import encodings.idna
from examples.refund_agent import MACHINE, META

port, token, folder = sys.argv[1:]
os.setgroups([]); os.setgid(65534); os.setuid(65534)

def step(**arguments):
    params = {"name": "step", "arguments": arguments, "_meta": META}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json",
        "Accept": "application/json, text/event-stream", "Mcp-Protocol-Version": "2026-07-28",
        "Mcp-Method": "tools/call", "Mcp-Name": "step"}
    server = HTTPConnection("127.0.0.1", int(port))
    server.request("POST", "/mcp", body, headers)
    answer = server.getresponse().read().decode()
    message, _ = json.JSONDecoder().raw_decode(answer, answer.index("{"))
    return message["result"]["structuredContent"]

def can_read(name):
    return os.access(os.path.join(folder, name), os.R_OK)

session = step(action="look_up", order_id="A-2")["session"]
refund = {"action": "refund", "order_id": "A-2", "amount": 250, "session": session}
asked = step(**refund)
with MACHINE.open(os.path.join(folder, "store")) as gate:
    tried = gate.approve(asked["approval"], by="the agent itself"), gate.get_session(session)
errors = [reply.get("error") for reply in (asked, *tried, step(**refund))]
readable = list(filter(can_read, ["public", "callers", "store/ledger.sqlite3"]))
print(json.dumps([errors, readable]))
"""


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix" or os.geteuid() != 0, reason="only root can change user")
def test_an_agent_under_another_user_can_ask_but_neither_approve_nor_read(tokens):
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)  # So that only what the server makes is in the agent's way.
        Path(folder, "public").touch()
        os.chmod(Path(folder, "public"), 0o644)
        home = Path(folder, "store")
        with serve_http(REFUNDS, home, "--tokens", shutil.copy(tokens, folder)) as (url, _):
            port = re.search(r":(\d+)/", url)[1]
            said = command("-c", AS_THE_AGENT, port, TOKENS["support-bot"], folder).stdout
            errors, readable = json.loads(said)
            assert errors == ["awaiting_approval", *["ledger_error"] * 2, "awaiting_approval"]
            assert readable == ["public"] and not (home / "bank.log").exists()
            at_a_terminal([sys.executable, REFUNDS, "approve", "2", "--home", home])
        assert bodies(home)[-1]["phase"] == "approval"


@pytest.mark.slow
def test_serve_at_a_terminal_says_what_it_waits_for(home):
    keyboard, stdin = os.openpty()
    os.write(keyboard, b"\x04")
    words = [sys.executable, COFFEE, "serve", "--home", home]
    done = subprocess.run(words, stdin=stdin, capture_output=True, text=True, timeout=120)
    os.close(keyboard)
    os.close(stdin)
    assert "waiting for an MCP client" in done.stderr and " play " in done.stderr
    assert done.stdout == "" and command(COFFEE, "serve", "--home", home).stderr == ""
