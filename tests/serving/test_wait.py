"""serve --wait: a call stays open until a person has decided, on each transport and protocol."""

import http.client
import json
import queue
import time
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from functools import partial
from urllib.parse import urlsplit

import pytest
from support import ERAS, HELLO, NEW, ROOT, bodies, command, connect, serve, serve_http, wire
from upstreams import as_a_person, eventually, mock_server, notes, tool

from dict_machine.wrap.new_file import gate_source
from examples.refund_agent import MACHINE, META

REFUNDS = ROOT / "examples/refund_agent.py"
LOOK_UP = "look_up", {"order_id": "A-2"}
LONG = "--wait", "600"
SEVERAL_LOOKS = 1  # seconds, in which a call that still waited would have gone ahead


@pytest.fixture
def person(home):
    with MACHINE.open(home) as gate:
        yield gate


@contextmanager
def client_of(transport, era, home, *flags, **options):
    with ExitStack() as stack:
        if transport == "stdio":
            yield stack.enter_context(serve(REFUNDS, home, era, *flags, client=options))
        else:
            url, _ = stack.enter_context(serve_http(REFUNDS, home, *flags))
            yield stack.enter_context(connect(url, era, **options))


def large_refund(session, amount=250):
    inputs = {"order_id": "A-2", "amount": amount}
    return {"action": "refund", "inputs": inputs, "session": session}


class OpenCall:
    """A large refund that has been sent, and whose progress says that it waits."""

    def __init__(self, client, session=None, amount=250):
        self.session, self.reports = session or client.step(*LOOK_UP)["session"], queue.Queue()
        arguments = large_refund(self.session, amount)
        call = partial(client.client.call_tool, "step", arguments, progress_callback=self.report)
        self.future = client.portal.start_task_soon(call)
        while "waits for a person" not in (message := self.reports.get(timeout=60)):
            pass
        self.seq = int(message.split()[1])

    async def report(self, progress, total, message):
        self.reports.put(message)

    def reply(self):
        return self.future.result(60).structured_content


def payments(home):
    return (home / "bank.log").read_text().count("paid") if (home / "bank.log").exists() else 0


def assert_an_approval_runs_nothing(person, home, seq):
    assert "error" not in person.approve(seq, by="the lead")
    time.sleep(SEVERAL_LOOKS)
    assert bodies(home)[-1].get("phase") == "approval"


@pytest.mark.slow
@pytest.mark.parametrize("era", ERAS)
@pytest.mark.parametrize("transport", ["stdio", "http"])
def test_a_waiting_call_follows_the_decision_and_holds_up_no_other(home, person, transport, era):
    async def never_asked(*_):
        pytest.fail("A dialog would keep the call from going ahead.")

    with client_of(transport, era, home, *LONG, elicitation_callback=never_asked) as client:
        cancelled = OpenCall(client, amount=210)
        cancelled.future.cancel()
        rejected, withdrawn = OpenCall(client, amount=220), OpenCall(client, amount=230)
        assert_an_approval_runs_nothing(person, home, cancelled.seq)

        person.reject(rejected.seq, by="the lead", reason="Too much.")
        assert (rejected.reply()["error"], rejected.reply()["reason"]) == ("rejected", "Too much.")

        approved = OpenCall(client, withdrawn.session)
        assert withdrawn.reply()["error"] == "not_waiting"
        assert not approved.future.done() and payments(home) == 0
        person.approve(approved.seq, by="the lead")
        assert approved.reply()["state"]["stage"] == "refunded"
    assert payments(home) == 1


@pytest.mark.slow
def test_two_calls_that_wait_for_one_approval_run_once(home, person):
    with client_of("http", NEW, home, *LONG) as client:
        first = OpenCall(client)
        second = OpenCall(client, first.session)
        person.approve(first.seq, by="the lead")
        assert sorted("error" in call.reply() for call in (first, second)) == [False, True]
    assert [entry.get("phase") for entry in bodies(home)].count("intent") == 1


@pytest.mark.slow
def test_a_lasting_approval_frees_the_callers_other_waiting_calls(home, person):
    with client_of("stdio", NEW, home, *LONG) as client:
        other = OpenCall(client, amount=210)
        first = OpenCall(client)
        first.future.cancel()
        time.sleep(SEVERAL_LOOKS)
        person.approve(first.seq, by="the lead", lasts=timedelta(hours=1))
        assert other.reply()["state"]["stage"] == "refunded"
    assert "210.00" in (home / "bank.log").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("era", ERAS)
def test_a_wrapped_server_waits_over_http_too(home, tmp_path, era):
    tools, file = [tool("drop")], tmp_path / "shop_gate.py"
    file.write_text(gate_source("shop-gate", tools))
    with (
        serve_http(file, home, *LONG, "--", *mock_server(tmp_path, tools)) as (url, _),
        connect(url, era) as client,
        as_a_person(file, home) as person,
    ):
        calls = []
        for seq in 1, 2:
            calls.append(client.portal.start_task_soon(client.client.call_tool, "drop", {"n": seq}))
            eventually(partial(person.ledger.entry, seq))
        person.reject(1, by="the lead")
        assert "rejected" in calls[0].result(60).content[0].text
        person.approve(2, by="the lead")
        assert not calls[1].result(60).is_error
    assert [call["arguments"] for call in notes(tmp_path, "calls")] == [{"n": 2}]


def test_when_the_time_is_up_the_request_still_waits(home, person):
    with wire(REFUNDS, home, "--wait", "0.3") as client:
        refund = large_refund(client.step(*LOOK_UP)["session"])
        began, reply = time.monotonic(), client.call("step", **refund)
        assert reply["error"] == "awaiting_approval" and time.monotonic() - began >= 0.3
        assert len(bodies(home)) == 2  # To wait records nothing.
        person.approve(reply["approval"], by="the lead")
        assert client.call("step", **refund)["state"]["stage"] == "refunded"


def request_line(session, **meta):
    params = {"name": "step", "arguments": large_refund(session)}
    params["_meta"] = {"progressToken": 1, **meta}
    return json.dumps({"jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": params})


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["the input ends", "a signal"])
def test_a_server_that_stops_answers_a_waiting_call_and_does_not_wait(home, ending):
    with wire(REFUNDS, home, *LONG) as client:
        report = client.send(request_line(client.step(*LOOK_UP)["session"]))
        assert report["method"] == "notifications/progress"
        if ending == "a signal":
            client.child.terminate()
            client.child.wait(60)
        assert "awaiting_approval" in client.child.communicate(timeout=60)[0]


@pytest.mark.slow
def test_progress_only_rises_from_the_wait_into_the_action(home, person):
    with wire(REFUNDS, home, *LONG, REFUND_AGENT_DELAY="1.5") as client:
        messages = [client.send(request_line(client.step(*LOOK_UP)["session"]))]
        while "result" not in messages[-1]:
            if "1 s of" in messages[-1]["params"]["message"]:
                person.approve(2, by="the lead")
            messages.append(json.loads(client.child.stdout.readline()))
    progress = [message["params"]["progress"] for message in messages[:-1]]
    assert progress == sorted(set(progress)) and progress[-1] >= 2


@pytest.mark.slow
@pytest.mark.parametrize("era", ERAS)
def test_nothing_runs_for_a_client_that_has_dropped_its_connection(home, person, era):
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    session = person.step(*LOOK_UP)["session"]
    with (
        serve_http(REFUNDS, home, "--no-token", *LONG) as (url, _),
        closing(http.client.HTTPConnection("127.0.0.1", urlsplit(url).port, timeout=60)) as wire,
    ):
        if era == NEW:
            headers |= {"Mcp-Method": "tools/call", "Mcp-Name": "step"}
        else:
            hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}
            wire.request("POST", "/mcp", json.dumps(hello), headers)
            (greeting := wire.getresponse()).read()
            headers["Mcp-Session-Id"] = greeting.headers["Mcp-Session-Id"]
        headers["Mcp-Protocol-Version"] = era
        wire.request("POST", "/mcp", request_line(session, **META if era == NEW else {}), headers)
        with wire.getresponse() as stream:
            assert any(b"waits for a person" in line for line in stream)
        wire.close()
        assert_an_approval_runs_nothing(person, home, 2)


@pytest.mark.parametrize("value", ["-1", "nan", "1h", ""])
def test_the_wait_is_a_number_of_seconds(value):
    assert "number of seconds" in command(REFUNDS, "serve", f"--wait={value}", code=2).stderr
