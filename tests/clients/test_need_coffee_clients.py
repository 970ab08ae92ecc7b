"""One `install`, in the real clients: npm install --prefix tests/clients && pytest -m clients"""

import json
import re
import shutil
import sys
import time
from contextlib import closing

import pytest
from need_coffee_support import SCRIPT

from clients import CLIENTS, DONE
from clients.drivers import merge_into

pytestmark = pytest.mark.clients

# It leaves a mark each time it runs, and a secret where the advice will quote it.
FAILING = """echo ran >> runs.txt
printf '=%.0s' $(seq 170); echo; echo 'FAIL: test_add'
echo 'AssertionError: -1 != 5 with password=plumcrumble'; echo 'FAILED (failures=1)'; exit 1
"""
BLOCKED, DENIED = "is blocked and needs you", "need-coffee denied"


@pytest.fixture(params=CLIENTS)
def client(request, tmp_path):
    with closing(CLIENTS[request.param](tmp_path)) as client:
        (client.project / "check.sh").write_text(FAILING)
        yield client


def only(*names):
    return pytest.mark.parametrize("client", names, indirect=True)


def install(client, *flags):
    client.python(SCRIPT, "install", client.name, *flags)
    client.trust_hooks()


def check(client, times=1, trimmings=""):
    """Gemini CLI has a loop detector of its own, which a reworded description gets past."""
    call = client.shell(f"sh check.sh{trimmings}")
    if client.name != "gemini":
        return [call] * times
    return [call._replace(arguments=call.arguments | {"description": str(n)}) for n in range(times)]


def times_run(client):
    return len((client.project / "runs.txt").read_text().split())


def runs(client):
    return json.loads(client.python(SCRIPT, "runs", "--json"))


def test_a_loop_is_advised_blocked_shown_and_lifted_by_the_person(client):
    install(client, "--enforce")
    pause = client.mcp("need-coffee", "coffee_take_break", goal="Mend add")
    replies = [*check(client, 5), *check(client, 1, " 2>&1"), "I give up."]
    script = client.model.script("Fix the tests.", replies)
    retry = client.model.script("Try once more.", [*check(client), pause])
    with client.terminal() as terminal:
        terminal.enter("Fix the tests.")
        terminal.wait_for("I give up.")
        terminal.wait_for(f'{DENIED} "')
        time.sleep(3)  # The person reads.
        assert len(re.findall(r"is\s+blocked\s+and\s+needs", terminal.screen())) == 2
        assert times_run(client) == 5
        terminal.enter("Try once more.")
        terminal.wait_for(DONE)
    assert times_run(client) == 6
    first = next(n for n, sent in enumerate(script.requests) if "coffee advises" in str(sent))
    assert first == 3
    assert script.saw("Save a checkpoint with coffee_take_break")
    assert script.saw('Quoted result: "AssertionError: -1 != 5 with password=[masked]"')
    assert script.saw("advises ask_human")
    assert DENIED in script.results[5]
    assert "Checkpoint saved" in retry.results[1]
    store = (client.home / ".agent_need_coffee").iterdir()
    assert not any(
        re.search(b"plumcrumble|check.sh|Assertion", file.read_bytes()) for file in store
    )
    doctor = client.python(SCRIPT, "doctor")
    assert re.search(f"{client.name}: .*it runs\n.*installed\n.*last call seen: 20", doctor)


def test_stop_ends_the_turn_or_at_least_denies(client):
    install(client, "--stop")
    script = client.run("Fix the tests.", check(client, 8))
    assert times_run(client) == 5
    assert len(script.requests) == (9 if client.name == "codex" else 5)


def test_a_healthy_run_with_a_background_build_is_silent(client):
    install(client, "--stop")
    build = "echo compiling | tee build.log; until [ -e go ]; do sleep 0.1; done; echo built"
    looks = [client.shell("tail -n 5 build.log"), client.read("build.log")] * 4
    if client.name == "claude-code":
        looks += [lambda results: client.read(re.search(r"/\S+\.output", results[0])[0])] * 4
    fix = client.edit("check.sh", "echo ran >> runs.txt", "exit 0")
    ending = [client.shell("touch go"), client.read("check.sh"), *check(client), fix]
    script = client.run("Build it.", [client.background(build), *looks, *ending, *check(client)])
    assert len(script.results) == len(looks) + 6
    assert not re.search("need-coffee(: | advises| denied)", f"{script.requests}{script.output}")
    assert [run["status"] for run in runs(client)] == ["steady"]


def test_a_blocked_subagents_parent_is_told(client):
    install(client, "--enforce")
    client.model.script("Look into it.", [*check(client, 5), client.report("All is well.")])
    script = client.run("Hand it over.", client.delegate("Look into it."))
    assert script.saw("a subagent is blocked")


@only("claude-code")
def test_edits_that_the_client_rejects_are_seen(client):
    install(client)
    edits = [client.edit("check.sh", f"absent {n}", "b") for n in range(8)]
    script = client.run("Edit it.", [client.read("check.sh"), *edits])
    assert script.saw("advises create_checkpoint")
    assert [(run["status"], run["failure_events"]) for run in runs(client)] == [("blocked", 8)]


@only("claude-code", "gemini")
def test_two_entries_count_a_call_once(client):
    install(client, "--enforce")
    install(client, "--project")
    script = client.run("Fix the tests.", check(client, 2))
    assert not script.saw("need-coffee advises")
    assert [run["failure_events"] for run in runs(client)] == [2]


@only("claude-code")
def test_a_task_notification_lifts_nothing(client):
    install(client, "--enforce")
    build = client.background("until [ -e go ]; do sleep 0.1; done")
    client.model.script("Fix the tests.", [build, *check(client, 5), "Waiting.", *check(client)])
    with client.terminal() as terminal:
        terminal.enter("Fix the tests.")
        terminal.wait_for("Waiting.")
        (client.project / "go").touch()
        terminal.wait_for(DONE)
        terminal.wait_for(DENIED)
    assert times_run(client) == 5


def test_a_slow_stop_hooks_retry_lifts_nothing(client):
    retry = json.dumps({"decision": "block", "reason": "Keep going."})
    command = f"cat > /dev/null; [ -e retried ] || {{ touch retried; sleep 3; echo '{retry}'; }}"
    end = "AfterAgent" if client.name == "gemini" else "Stop"
    client.add_hooks({end: [{"hooks": [{"type": "command", "command": command}]}]})
    install(client, "--enforce")
    script = client.run("Fix the tests.", [*check(client, 5), "I give up.", *check(client)])
    assert DENIED in script.results[5]


@only("claude-code")
def test_with_the_hook_alone_the_advice_names_no_tool(client):
    install(client)
    client.call(client.program, "mcp", "remove", "--scope", "user", "need-coffee")
    script = client.run("Fix the tests.", check(client, 3))
    assert script.saw("advises create_checkpoint")
    assert not script.saw("coffee_take_break")


def test_uninstall_restores_the_settings(client):
    def settings():
        files = [client.home / file for file in (client.hooks_file, client.servers_file)]
        found = [file.read_text() if file.exists() else None for file in files]
        if client.name == "claude-code":  # The rest of that file is the client's own notebook.
            found[1] = json.loads(found[1]).get("mcpServers", {})
        return found

    before = settings()
    for flags in [], ["--enforce"]:
        client.python(SCRIPT, "install", client.name, *flags)
    assert settings() != before
    client.python(SCRIPT, "uninstall", client.name)
    assert settings() == before
    assert not client.run("Fix the tests.", check(client, 3)).saw("need-coffee")
    assert runs(client) == []


@only("claude-code", "codex")
def test_a_checkpoint_saved_with_no_ids_comes_back_after_compaction(client):
    install(client)
    pause = client.mcp("need-coffee", "coffee_take_break", goal="Mend add")
    wait = client.shell("sleep 8")  # Codex does not wait for the server to start.
    saving = client.model.script("Fix the tests.", [wait, pause, "Saved."])
    with client.terminal() as terminal:
        terminal.enter("Fix the tests.")
        terminal.wait_for("Saved.")
        terminal.enter("/compact")
        terminal.wait_for("ompacted")
        script = client.model.script("Go on.", ["Going on."])
        terminal.enter("Go on.")
        terminal.wait_for("Going on.")
    assert "Checkpoint saved" in saving.results[1]
    assert script.saw("need-coffee kept your last checkpoint")


@pytest.mark.parametrize("gone", ["the file", "Python"])
def test_the_client_works_on_when_need_coffee_has_gone(client, gone, tmp_path):
    python = tmp_path / "environment"
    python.symlink_to(sys.prefix)
    copy = shutil.copy(SCRIPT, tmp_path / "coffee.py")
    client.call(python / "bin/python", copy, "install", client.name, "--stop")
    assert "serve" in (client.home / client.servers_file).read_text()
    client.trust_hooks()
    (python if gone == "Python" else copy).unlink()
    client.run("Fix the tests.", check(client))
    assert times_run(client) == 1


def test_doctor_knows_the_switch_that_turns_hooks_off(client):
    install(client)
    file, setting = {
        "claude-code": (client.hooks_file, {"disableAllHooks": True}),
        "gemini": (client.hooks_file, {"hooksConfig": {"enabled": False}}),
        "codex": (client.servers_file, "[features]\nhooks = false"),
    }[client.name]
    merge_into(client.home / file, setting)
    client.run("Fix the tests.", check(client))
    assert runs(client) == []
    with pytest.raises(AssertionError, match="switched off"):
        client.python(SCRIPT, "doctor")


@only("claude-code")
def test_a_running_client_does_not_undo_an_install(client):
    client.model.script("Fix the tests.", check(client))
    with client.terminal() as terminal:
        install(client)
        written = (client.home / client.servers_file).read_text()
        terminal.enter("Fix the tests.")
        terminal.wait_for(DONE)
        terminal.enter("/exit")
        time.sleep(3)
    rewritten = (client.home / client.servers_file).read_text()
    assert rewritten != written
    assert "need-coffee" in json.loads(rewritten)["mcpServers"]
