"""What users of 0.1.0 have, a store and pasted settings, goes on working."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from need_coffee_support import RELEASED, ROOT, cli, failed, ok, report, sql, store_file

BUILD = failed("sh", "make", "no rule for app")


@pytest.fixture(autouse=True)
def released_store():
    store_file().parent.mkdir()
    shutil.copy(RELEASED / "store.sqlite3", store_file())


def test_the_store_opens_whole():
    stored, shown = store_file().read_bytes(), json.loads((RELEASED / "shown.json").read_text())
    assert json.loads(cli("runs", "--json")[0]) == shown["runs"]
    assert json.loads(cli("timeline", "after a break", "--json")[0]) == shown["timeline"]
    assert store_file().read_bytes() == stored
    events = sql("SELECT * FROM events")
    report(message="the first write")
    assert (sql("SELECT * FROM events")[:-1], sql("PRAGMA user_version")) == (events, [(2,)])


@pytest.mark.parametrize(
    ("run_id", "events", "expected"),
    [
        ("two failures", [BUILD], {"action": "create_checkpoint", "severity": "high"}),
        ("stuck", [BUILD], {"action": "ask_human"}),
        ("stuck", [ok("sh", "make", "built")], {"action": "continue"}),
        ("despite edits", [ok("Edit", "size = 9", "saved"), BUILD], {"severity": "high"}),
        ("rate limited", [{"event_type": "rate_limit"}], {"cooldown_seconds": 240}),
        ("after a break", [BUILD], {"action": "ask_human"}),
    ],
)
def test_a_run_in_mid_loop_goes_on(run_id, events, expected):
    *_, reply = [report(**event, run_id=run_id) for event in events]
    assert expected.items() <= reply["recovery"].items()


def pasted_hook(moment, **fields):
    printed = (RELEASED / "config.txt").read_text()
    settings = json.loads(re.split("# Merge into .*", printed)[1])
    words = shlex.split(settings["hooks"][moment][0]["hooks"][0]["command"])
    command = [{"PYTHON": sys.executable, "FOLDER": str(ROOT)}.get(word, word) for word in words]
    payload = json.dumps({"session_id": "talk", "hook_event_name": moment, **fields})
    done = subprocess.run(command, input=payload, capture_output=True, text=True, check=True)
    assert done.stderr == ""
    return json.loads(done.stdout or "{}").get("hookSpecificOutput", {})


def test_the_pasted_hook_denies_is_lifted_and_advises():
    call = {"tool_name": "Bash", "tool_input": {"command": "make app 2>&1"}}
    assert pasted_hook("PreToolUse", **call)["permissionDecision"] == "deny"
    pasted_hook("UserPromptSubmit", prompt="Try again")
    assert pasted_hook("PreToolUse", **call) == {}
    *_, third = [pasted_hook("PostToolUseFailure", **call, error="Exit code 2") for _ in range(3)]
    assert "create_checkpoint" in third["additionalContext"]
