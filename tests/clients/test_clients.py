"""The real coding clients: npm install --prefix tests/clients && pytest -m clients"""

import json
import re
import sys
from contextlib import closing

import pytest
from support import COFFEE, ORDER, ROOT, TICKET, TRIAGE, bodies, serve_http, verified

from clients import CLIENTS, DONE
from clients.drivers import merge_into

pytestmark = pytest.mark.clients


@pytest.fixture(params=CLIENTS)
def client(request, tmp_path, monkeypatch):
    monkeypatch.setenv("DEVELOPERS_OWN", "private")
    with closing(CLIENTS[request.param](tmp_path)) as client:
        yield client


def order(client, server="coffee-agent", steps=ORDER):
    """A script for one order. Each step takes its session from the last reply, as a model must."""

    def step(action, inputs):
        def call(results):
            arguments = {"action": action, "inputs": inputs}
            if results:
                arguments["session"] = re.search(r'"session": ?"(\w+)"', results[-1])[1]
            return client.mcp(server, "step", **arguments)

        return call

    return [step(action, inputs) for action, inputs in steps]


def assert_order_recorded(client, script):
    store = client.home / ".coffee-agent"
    assert [body["action"] for body in bodies(store)] == [action for action, _ in ORDER]
    assert len({body["session"] for body in bodies(store)}) == 1
    receipt = re.search(r'"receipt": ?"([\w:]+)"', script.results[-1])[1]
    assert verified(store, receipt)["ok"]


def test_an_order_goes_through_headless(client):
    client.add_servers(client.python(COFFEE, "config", client.name))
    script = client.run("One latte, please.", [*order(client), "Here is your latte."])
    assert "Here is your latte." in script.output
    assert_order_recorded(client, script)


def test_a_ticket_goes_through_headless(client):
    client.python(TRIAGE, "import", ROOT / "examples/tickets.csv")
    client.add_servers(client.python(TRIAGE, "config", client.name))
    claim = client.mcp("triage-agent", "next_ticket")
    client.run("Work the queue.", [claim, *order(client, "triage-agent", TICKET), "It is done."])
    resolved = client.python(TRIAGE, "tickets", "--status", "resolved", "--json")
    assert [ticket["resolution"] for ticket in json.loads(resolved)] == ["Refunded."]


def test_the_line_that_a_shared_server_prints_connects_the_client(client):
    with serve_http(COFFEE, client.home / ".coffee-agent") as (url, server):
        lines = [server.stderr.readline() for _ in range(4)]
        [line] = [line for line in lines if f"{client.command} mcp add" in line]
        client.call("sh", "-c", line)
        if client.name == "codex":  # Its line exports the token, in the shell that will start it.
            client.env["COFFEE_AGENT_TOKEN"] = url.token
        if client.name == "claude-code":
            allowed = {"permissions": {"allow": ["mcp__coffee-agent"]}}
            merge_into(client.home / ".claude/settings.json", allowed)
        assert_order_recorded(client, client.run("One latte, please.", order(client)))


def test_an_order_goes_through_in_the_terminal(client):
    client.add_servers(client.python(COFFEE, "config", client.name))
    script = client.model.script("One latte, please.", order(client))
    with client.terminal() as terminal:
        terminal.enter("One latte, please.")
        terminal.wait_for(DONE)
    assert_order_recorded(client, script)


def test_a_script_uses_the_clients_own_tools_and_a_hook_speaks_to_the_model(client):
    event = "AfterTool" if client.name == "gemini" else "PostToolUse"
    answer = {"hookSpecificOutput": {"hookEventName": event, "additionalContext": "Drink water."}}
    hook = {"type": "command", "command": f"cat > /dev/null; echo '{json.dumps(answer)}'"}
    client.add_hooks({event: [{"hooks": [hook]}]})
    (client.project / "menu.txt").write_text("latte\n")
    helper = client.model.script("Count the cups.", [client.shell("seq 9"), client.report("Nine.")])
    script = client.run(
        "Change the menu.",
        [
            [client.shell("echo $((6 * 7)) cups"), client.read("menu.txt")],
            client.edit("menu.txt", "latte", "mocha"),
            client.background("until [ -e go ]; do sleep 0.1; done; touch gone"),
            client.shell("touch go; until [ -e gone ]; do sleep 0.1; done"),
            *client.delegate("Count the cups."),
        ],
    )
    assert "42 cups" in script.results[0]
    assert "latte" in script.results[1]
    assert (client.project / "menu.txt").read_text() == "mocha\n"
    assert (client.project / "gone").exists()
    assert "8\n9" in helper.results[0]
    assert "Nine." in script.results[-1]
    assert script.saw("Drink water.")


def test_a_client_has_none_of_our_variables_and_a_proxy_that_refuses(client):
    # The address is the model's own, so this would stay on loopback even without the proxy.
    url = f"http://localhost:{client.model.server_port}/elsewhere"
    fetch = f"{sys.executable} -c \"import urllib.request as r; r.urlopen('{url}')\""
    script = client.run("Look around.", [client.shell("env"), client.shell(fetch)])
    assert f"HOME={client.home}" in script.results[0]
    assert not script.saw("DEVELOPERS_OWN")
    assert "403" in script.results[1]
    assert url in client.model.refused
