"""serve --wait in the real coding clients: a person approves, and the model carries on."""

import json
import time
from contextlib import ExitStack, closing

import pytest
from support import serve_http

from clients import CLIENTS
from clients.test_approval_clients import (
    PROMPT,
    REFUND,
    THE_END,
    assert_paid,
    assert_waiting,
    large_refund,
    payments,
)
from examples.refund_agent import MACHINE

pytestmark = pytest.mark.clients

ANY_CLIENT_ALLOWS = "50"  # seconds, as docs/run.md says


@pytest.fixture(params=CLIENTS)
def client(request, tmp_path):
    with closing(CLIENTS[request.param](tmp_path)) as client:
        yield client


@pytest.fixture(params=["stdio", "http"])
def store(request, client):
    """The store of a refund agent that the client can call, and that waits for a person."""
    home, flags = client.home / ".refund-agent", ("--wait", ANY_CLIENT_ALLOWS)
    with ExitStack() as stack:
        if request.param == "stdio":
            entry = client.python(REFUND, "config", client.name)
            entry = entry.replace('"serve",', '"serve", "{}", "{}",'.format(*flags))
        else:
            url, _ = stack.enter_context(serve_http(REFUND, home, "--no-token", *flags))
            entry = json.dumps({"mcpServers": {"refund-agent": {"type": "http", "url": url}}})
            if client.name == "codex":
                entry = f'[mcp_servers.refund-agent]\nurl = "{url}"\nrequired = true\n'
        if client.name == "codex":
            entry += 'default_tools_approval_mode = "approve"\n'
        client.add_servers(entry)
        yield home


def await_request(store):
    deadline = time.monotonic() + 90
    with MACHINE.open(store) as gate:
        while not gate.ledger.entry(2):
            assert time.monotonic() < deadline
            time.sleep(0.1)


def test_the_call_goes_ahead_when_a_person_approves_elsewhere(client, store):
    script = client.model.script(PROMPT, large_refund(client))
    with client.terminal() as terminal:
        terminal.enter(PROMPT)
        await_request(store)
        assert len(script.results) == 1
        with MACHINE.open(store) as gate:
            gate.approve(2, by="the lead")
        terminal.wait_for(THE_END)
    assert_paid(client, script.results[-1], "the lead")


@pytest.mark.parametrize("client", ["claude-code", "codex"], indirect=True)  # Gemini never says.
def test_nothing_runs_once_the_user_has_interrupted_the_call(client, store):
    client.model.script(PROMPT, large_refund(client))
    with client.terminal() as terminal:
        terminal.enter(PROMPT)
        await_request(store)
        terminal.press("Escape")
        time.sleep(2)
        with MACHINE.open(store) as gate:
            assert "error" not in gate.approve(2, by="the lead")
        time.sleep(2)
        assert payments(client) == []


def test_the_client_outlasts_the_wait(client, store):
    assert_waiting(client, client.run(PROMPT, large_refund(client)).results[-1])
