"""benchmarks/model_trial.py, with real servers and a scripted endpoint on loopback."""

import json
import runpy
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from support import ROOT, command, walk

TRIAL = ROOT / "benchmarks/model_trial.py"
LATTE, PAY, FULFILL = ("take_order", {"item": "Latte"}), ("pay", {"amount": 5}), ("fulfill", {})


@contextmanager
def endpoint(answer):
    """Yield the URL of a server that sends the status and JSON that `answer(request)` gives."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            if answered := answer(request | {"path": self.path, "headers": self.headers}):
                self.send_response(answered[0])
                self.end_headers()
                self.wfile.write(json.dumps(answered[1]).encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/"
        finally:
            server.shutdown()


def completion(reply):
    """The answer that says a text, or makes the call (name, arguments)."""
    if isinstance(reply, str):
        return 200, {"choices": [{"message": {"content": reply}}]}
    name, arguments = reply
    text = arguments if isinstance(arguments, str) else json.dumps(arguments)
    call = {"id": "call", "type": "function", "function": {"name": name, "arguments": text}}
    return 200, {"choices": [{"message": {"content": None, "tool_calls": [call]}}]}


def trial(url, *flags, **more):
    return command(TRIAL, url, "tiny", "--orders", 1, *flags, no_proxy="127.0.0.1", **more)


def rows(done):
    cells = [line.strip("| ").split(" | ") for line in done.stdout.splitlines()[2:-2]]
    return {name: values for name, *values in cells}


@pytest.mark.slow
def test_the_trial_reports_what_happened_in_each_style(tmp_path):
    with_step = [
        ("step", {"action": "take_order", "inputs": {"item": "latte"}}),
        ("step", {"action": "pay", "inputs": {"amount": 5}}),  # It has forgotten the session.
        ("step", '{"action": '),
        ("brew", {}),
        *["Enjoy your latte!"] * 3,
    ]
    per_action = [LATTE, "Anything else?", ("pay", {"amount": 1}), PAY, FULFILL]
    replies, requests = [*with_step, *per_action], []

    def answer(request):
        requests.append(request)
        return completion(replies.pop(0))

    with endpoint(answer) as url:
        done = trial(url, "--transcripts", tmp_path / "talk.jsonl", TRIAL_API_KEY="secret")
    assert not replies
    assert rows(done) == {
        "orders tried": ["1 of 1", "1 of 1"],
        "placed": ["1", "1"],
        "ended": ["0", "1"],
        "finished correctly": ["0", "1"],
        "nudges": ["2", "1"],
        "refusals": ["3", "1"],
        "refused as `invalid_transition`": ["1", "0"],
        "refused as `malformed_arguments`": ["1", "0"],
        "refused as `protocol_error`": ["1", "0"],
        "refused as `validation_failed`": ["0", "1"],
    }
    first, last = requests[0], requests[-1]
    assert (first["path"], first["model"]) == ("/v1/chat/completions", "tiny")
    assert first["headers"]["Authorization"] == "Bearer secret"
    assert "This server enforces a workflow" in first["messages"][0]["content"]
    assert [r["tools"][0]["function"]["name"] for r in (first, last)] == ["step", "take_order"]
    talks = [json.loads(line) for line in (tmp_path / "talk.jsonl").read_text().splitlines()]
    assert [talk["style"] for talk in talks] == ["step", "tool per action"]
    assert talks[1]["messages"][:-2] == last["messages"]
    assert json.loads(talks[1]["messages"][-1]["content"])["state"]["stage"] == "fulfilled"


def test_an_order_that_time_cuts_short_is_not_counted(full):
    if not full:
        pytest.skip("it needs --full")
    over = threading.Event()
    with endpoint(lambda request: over.wait() and None) as url:
        try:
            done = trial(url, "--minutes", 0.01)
        finally:
            over.set()
    assert rows(done)["orders tried"] == ["0 of 1", "0 of 1"]


def test_an_endpoints_error_ends_the_trial_and_is_shown(full):
    if not full:
        pytest.skip("it needs --full")
    with endpoint(lambda request: (400, {"error": "tiny does not support tools"})) as url:
        done = trial(url, code=1)
    assert 'answered 400: {"error": "tiny does not support tools"}' in done.stderr
    assert rows(done)["orders tried"] == ["0 of 1", "0 of 1"]


@pytest.mark.parametrize(
    ("number", "sessions", "correct"),
    [
        (0, [[LATTE, PAY, FULFILL]], True),
        (0, [[LATTE], [LATTE, PAY, FULFILL]], True),
        (0, [[LATTE, PAY], [LATTE, PAY, FULFILL]], False),
        (0, [[LATTE, PAY]], False),
        (0, [[LATTE, ("pay", {"amount": 6}), FULFILL]], False),
        (0, [[("take_order", {"item": "tea"}), PAY, FULFILL]], False),
        (2, [[("take_order", {"item": "espresso"}), ("pay", {"amount": 20}), FULFILL]], False),
        (5, [[("take_order", {"item": "cortado"}), ("pay", {"amount": 10}), FULFILL]], False),
        (3, [[("take_order", {"item": "cappuccino"}), ("cancel", {})]], True),
        (3, [[("take_order", {"item": "cappuccino"}), PAY, FULFILL]], False),
    ],
)
def test_an_order_is_correct_only_as_ordered_and_paid_once(coffee, home, number, sessions, correct):
    module = runpy.run_path(TRIAL)
    for steps in sessions:
        walk(coffee, steps, coffee.reset_session()["session"])
    assert module["judge"](home, module["ORDERS"][number])["correct"] == correct


def test_every_order_can_be_finished_correctly(coffee, tmp_path):
    module = runpy.run_path(TRIAL)
    for order in module["ORDERS"]:
        steps = [("take_order", {"item": order.drink, "qty": order.cups})]
        steps += [("add_modifier", {"modifier": each}) for each in reversed(order.modifiers)]
        steps += [("pay", {"amount": order.paid}), FULFILL] if order.paid else [("cancel", {})]
        with coffee.machine.open(tmp_path / order.drink) as gate:
            walk(gate, steps)
        assert module["judge"](tmp_path / order.drink, order)["correct"]
