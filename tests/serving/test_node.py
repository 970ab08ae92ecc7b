"""Clients on Node.js 22 or later: npm install --prefix tests/node && pytest -m node"""

import json
import re
import sys

import pytest
from support import COFFEE, ORDER, ROOT, TICKET, TRIAGE, call, serve_http, verified

pytestmark = pytest.mark.node

CONFORMANCE = ROOT / "tests/node/node_modules/@modelcontextprotocol/conformance/dist/index.js"
SCENARIOS = [
    "server-initialize",
    "ping",
    "tools-list",
    "resources-list",
    "prompts-list",
    "server-sse-multiple-streams",
    "dns-rebinding-protection",
]


def node(*arguments, cwd):
    return call("node", *arguments, cwd=cwd, timeout=120)


@pytest.mark.parametrize(("agent", "steps"), [(COFFEE, ORDER), (TRIAGE, TICKET)])
def test_the_typescript_client_finishes_through_a_kill_and_refusals(tmp_path, home, agent, steps):
    script = [steps[0], steps[-1], (steps[1][0], {}), *steps[1:]]
    server = sys.executable, agent, "serve", "--home", home
    replies = json.loads(
        node(ROOT / "tests/node/drive.js", json.dumps(script), *server, cwd=tmp_path)
    )
    errors = [reply.get("error") for reply in replies]
    assert errors == [None, "invalid_transition", "validation_failed"] + [None] * len(steps[1:])
    assert len({reply["session"] for reply in replies}) == 1
    assert replies[-1]["valid_next_actions"] == []
    assert verified(home, replies[-1]["receipt"])["ok"]


@pytest.mark.parametrize("agent", [COFFEE, TRIAGE])
def test_the_general_conformance_scenarios_pass(tmp_path, home, agent):
    with serve_http(agent, home, "--no-token") as (url, _):
        for scenario in SCENARIOS:
            shown = node(CONFORMANCE, "server", "--url", url, "--scenario", scenario, cwd=tmp_path)
            assert re.search(r"Passed: ([1-9]\d*)/\1, 0 failed", shown), shown
