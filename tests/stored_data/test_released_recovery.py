"""What users of need_coffee's releases have, a store and pasted settings, goes on working."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import pytest
from need_coffee_support import RELEASES, ROOT, cli, failed, ok, report, sql, store_file

import need_coffee

BUILD = failed("sh", "make", "no rule for app")
TRACE = "test_sum failed\nassert 1200 == 1250 on Python 3.11\n1 failed in 0.52s"
TESTS, READ = failed("sh", "pytest", TRACE), ok("read", "a.c", "int b = 1024;\nint a;")
MAKE = {"tool_name": "Bash", "tool_input": {"command": "make app 2>&1"}}


@pytest.fixture(params=RELEASES)
def release(request):
    """The folder of one release's files. Its store is in place."""
    store_file().parent.mkdir()
    shutil.copy(RELEASES[request.param] / "store.sqlite3", store_file())
    return RELEASES[request.param]


def only(*versions):
    return pytest.mark.parametrize("release", versions, indirect=True)


def test_the_store_opens_whole(release):
    stored, shown = store_file().read_bytes(), json.loads((release / "shown.json").read_text())
    for run in shown["runs"]:
        if run["run_id"] == "similar misses":
            run["loop_score"] = 3 / 12  # Its count stands, but the dead end has moved from 6.
    assert json.loads(cli("runs", "--json")[0]) == shown["runs"]
    for timeline in shown.get("timelines") or [shown["timeline"]]:
        assert json.loads(cli("timeline", timeline["run_id"], "--json")[0]) == timeline
    assert store_file().read_bytes() == stored
    events = sql("SELECT * FROM events")
    report(message="the first write")
    assert sql("SELECT * FROM events")[:-1] == events
    assert json.loads(cli("runs", "--json")[0])[1:] == shown["runs"]
    assert sql("PRAGMA user_version") == [(need_coffee.STORE_VERSION,)]


@pytest.mark.parametrize(
    ("release", "run_id", "events", "expected"),
    [
        ("0.1.0", "two failures", [BUILD], {"action": "create_checkpoint", "severity": "high"}),
        ("0.1.0", "stuck", [BUILD], {"action": "ask_human"}),
        ("0.1.0", "stuck", [ok("sh", "make", "built")], {"action": "continue"}),
        ("0.1.0", "despite edits", [ok("Edit", "size = 9", "saved"), BUILD], {"severity": "high"}),
        ("0.1.0", "rate limited", [{"event_type": "rate_limit"}], {"cooldown_seconds": 240}),
        ("0.1.0", "after a break", [BUILD], {"action": "ask_human"}),
        ("0.2.0", "two failures", [BUILD], {"action": "create_checkpoint", "severity": "high"}),
        ("0.2.0", "after a break", [BUILD], {"action": "ask_human"}),
        ("0.2.0", "other loops", [BUILD] * 3, {"severity": "high"}),
        ("0.3.0", "two failures", [BUILD], {"severity": "high"}),
        ("0.3.0", "long output", [TESTS], {"severity": "high"}),
        ("0.3.0", "long output", [failed("sh", "pytest", "a failed")], {"severity": "medium"}),
        ("0.3.0", "reading", [READ], {"severity": "high"}),
        ("0.3.0", "stuck", [BUILD], {"action": "ask_human"}),
        ("0.3.0", "despite edits", [ok("Edit", "size = 9", "saved"), TESTS], {"severity": "high"}),
        ("0.3.0", "one error", [BUILD | {"command": "make -j9"}], {"severity": "high"}),
        ("0.3.0", "similar misses", [failed("search", "make", "no page")], {"severity": "high"}),
        ("0.3.0", "rate limited", [{"event_type": "rate_limit"}], {"cooldown_seconds": 240}),
        ("0.3.0", "after a break", [BUILD], {"action": "ask_human"}),
    ],
    indirect=["release"],
)
def test_a_run_in_mid_loop_goes_on(release, run_id, events, expected):
    *_, reply = [report(**event, run_id=run_id) for event in events]
    assert expected.items() <= reply["recovery"].items()


def pasted_hook(release, moment, **fields):
    printed = (release / "config.txt").read_text()
    settings = json.loads(re.split("# Merge into .*", printed)[1])
    words = shlex.split(settings["hooks"][moment][0]["hooks"][0]["command"])
    command = [{"PYTHON": sys.executable, "FOLDER": str(ROOT)}.get(word, word) for word in words]
    payload = json.dumps({"session_id": "talk", "hook_event_name": moment, **fields})
    done = subprocess.run(command, input=payload, capture_output=True, text=True, check=True)
    assert done.stderr == ""
    return json.loads(done.stdout or "{}").get("hookSpecificOutput", {})


def test_the_pasted_hook_denies_is_lifted_and_advises(release):
    assert pasted_hook(release, "PreToolUse", **MAKE)["permissionDecision"] == "deny"
    pasted_hook(release, "UserPromptSubmit", prompt="Try again")
    assert pasted_hook(release, "PreToolUse", **MAKE) == {}
    for _ in range(3):
        answer = pasted_hook(release, "PostToolUseFailure", **MAKE, error="Exit code 2")
    assert "create_checkpoint" in answer["additionalContext"]


@only("0.3.0")
def test_the_hook_goes_on_counting_and_denying(release):
    failure = MAKE | {"session_id": "mid-loop", "error": f"Exit code 1\n{TRACE}"}
    answer = pasted_hook(release, "PostToolUseFailure", **failure)
    assert "the same result 3 times" in answer["additionalContext"]
    call = MAKE | {"tool_input": {"command": "make app", "dir_path": "web"}}
    answer = pasted_hook(release, "PreToolUse", **call, session_id="in a folder")
    assert answer["permissionDecision"] == "deny"


@only("0.2.0", "0.3.0")
def test_a_subagents_denial_and_a_checkpoint_still_stand(release):
    fetch = {"tool_name": "Fetch", "tool_input": {"url": "/a", "tries": 2}, "agent_id": "helper"}
    assert pasted_hook(release, "PreToolUse", **fetch)["permissionDecision"] == "deny"
    answer = pasted_hook(release, "SessionStart", source="compact")
    assert answer["additionalContext"].endswith('goal: "Build the app"')


@only("0.1.0", "0.2.0")
def test_nothing_that_a_release_without_expiry_stored_expires(release):
    pasted_hook(release, "PostToolUseFailure", **MAKE, error="Exit code 2")
    sql("UPDATE events SET created_at = '2020-01-01T00:00:00+00:00'")
    events = sql("SELECT * FROM events")
    pasted_hook(release, "UserPromptSubmit", session_id="a new one")
    assert sql("SELECT * FROM events")[:-1] == events
