"""The gate in front of the real filesystem, git and `everything` servers, on scratch folders."""

import json
import os
import re
import shutil
import signal
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from support import ERAS, ROOT, call, command, verified
from upstreams import (
    PNG,
    RawClient,
    approve,
    edit,
    eventually,
    everything_server,
    filesystem_server,
    git_server,
    new_repository,
    open_items,
    relayed,
    served,
    text_of,
    wrap,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="it uses signals")]
GIT_GATE = ROOT / "examples/git_gate.py"
LISTS = ["tools/list", "resources/list", "resources/templates/list", "prompts/list"]


def noting_its_pid(server, file):
    return ["sh", "-c", 'echo $$ > "$0"; exec "$@"', str(file), *server]


def approved(client, agent, home, action, inputs, session=None):
    """Ask for a step and approve it, and return its session."""
    waiting = client.step(action, inputs, session=session)
    assert waiting["error"] == "awaiting_approval"
    code = f"with __import__('runpy').run_path({str(agent)!r})['MACHINE'].open({str(home)!r}) as g:"
    command("-c", f"{code} assert 'error' not in g.approve({waiting['approval']}, by='test')")
    return waiting["session"]


@contextmanager
def direct(server):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(server, encoding="utf-8", **pipes) as child:
        try:
            yield RawClient(child)
        finally:
            child.kill()


def tool_call(name, **arguments):
    return "tools/call", {"name": name, "arguments": arguments}


def filesystem_trial(folder):
    folder.mkdir()
    (folder / "dot.png").write_bytes(PNG)
    note = str(folder / "a note.txt")
    return filesystem_server(folder), [
        tool_call("read_text_file", path=note),
        tool_call("write_file", path=note, content="Thé \U0001f375\r\n\0" * 20_000),
        tool_call("read_text_file", path=note),
        tool_call("write_file", path=note, content="latte\nmocha\n"),
        tool_call("edit_file", path=note, edits=[{"oldText": "mocha", "newText": ""}]),
        tool_call("read_text_file", path=note, head="1"),
        tool_call("read_media_file", path=str(folder / "dot.png")),
        tool_call("create_directory", path=str(folder.parent / "outside")),
        tool_call("directory_tree", path=str(folder)),
        tool_call("list_allowed_directories"),
    ]


def git_trial(folder):
    (new_repository(folder) / "a.txt").write_text("a\n")
    where = {"repo_path": str(folder)}
    return git_server(folder), [
        tool_call("git_status", **where),
        tool_call("git_add", **where, files=["a.txt"]),
        tool_call("git_diff_staged", **where),
        tool_call("git_reset", **where),
        tool_call("git_checkout", **where, branch_name="missing"),
        tool_call("git_create_branch", **where, branch_name="tea", base_branch=None),
        tool_call("git_branch", **where, branch_type="local"),
        tool_call("git_log"),
    ]


def everything_trial(folder):
    folder.mkdir()
    prompt = {"type": "ref/prompt", "name": "completable-prompt"}
    slow = {"name": "trigger-long-running-operation", "arguments": {"duration": 0.2, "steps": 2}}
    return everything_server(), [
        tool_call("get-sum", a=1, b=2.5),
        tool_call("get-sum", a="one"),
        tool_call("get-tiny-image"),
        tool_call("get-annotated-message", messageType="error", includeImage=True),
        tool_call("get-resource-links", count=2),
        tool_call("get-structured-content", location="Chicago"),
        ("tools/call", slow | {"_meta": {"progressToken": "p"}}),
        ("resources/read", {"uri": "demo://resource/static/document/features.md"}),
        ("resources/read", {"uri": "demo://nothing"}),
        ("prompts/get", {"name": "args-prompt", "arguments": {"city": "Oslo"}}),
        ("completion/complete", {"ref": prompt, "argument": {"name": "department", "value": "E"}}),
    ]


def transcript(client, calls):
    """All that a client is told, less what 2026-07-28 adds to every result."""
    lists = [method for method in LISTS if method.partition("/")[0] in client.hello["capabilities"]]
    answers = [client.ask(method) for method in lists]
    answers += [client.ask(method, **params) for method, params in calls]
    for result in (answer["result"] for answer in answers if "result" in answer):
        if client.envelope:
            assert result.pop("resultType") == "complete"
            result.pop("ttlMs", None)
            result.pop("cacheScope", None)
    progress = [news for news in client.heard if news["method"] == "notifications/progress"]
    return client.hello.get("instructions"), lists, answers, progress


@pytest.mark.parametrize(
    "trial",
    [
        pytest.param(filesystem_trial, marks=pytest.mark.node),
        git_trial,
        pytest.param(everything_trial, marks=pytest.mark.node),
    ],
)
def test_a_real_server_says_the_same_through_the_gate(tmp_path, home, trial):
    file, folder = tmp_path / "my_gate.py", tmp_path / "data"
    server, calls = trial(folder)
    wrap(file, server)
    file.write_text(re.sub(r".*: True,\n", "", file.read_text()))
    with direct(server) as client:
        expected = transcript(client, calls)
    for era in ERAS:
        shutil.rmtree(folder)
        trial(folder)
        with relayed(file, home / era, server, era=era) as client:
            assert transcript(client, calls) == expected
        assert verified(home / era)["ok"]
    assert "tools" in command(file, "doctor", "--", *server).stdout


@pytest.mark.node
def test_the_filesystem_server_killed_in_mid_edit_leaves_a_doubt(home, tmp_path):
    file, pipe = tmp_path / "files_gate.py", tmp_path / "pipe"
    server = noting_its_pid(filesystem_server(tmp_path), tmp_path / "pid")
    wrap(file, server)
    os.mkfifo(pipe)  # To edit it, the server must first read it to its end.
    inputs = {"path": str(pipe), "edits": [{"oldText": "a", "newText": "b"}]}
    with relayed(file, home, server) as client:
        approve(file, home, client.says("edit_file", **inputs))
        editing = client.begin("edit_file", **inputs)
        with pipe.open("w"):  # This returns once the server has opened it.
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
            assert "may have acted" in text_of(client.finish(editing))
        assert "pipe" in client.says("list_directory", path=str(tmp_path))
    assert [item["inputs"] for item in open_items(file, home, "in_doubt")] == [inputs]


def test_git_commits_only_what_was_seen_and_a_kill_in_mid_commit_is_a_doubt(home, tmp_path):
    repo, file = new_repository(tmp_path / "repo"), tmp_path / "git_gate.py"
    server = noting_its_pid(git_server(repo), tmp_path / "pid")
    wrap(file, server)
    rule = {"git_commit": ["git_diff_staged", "repo_path"]}
    edit(file, "look_first={}", f"look_first={json.dumps(rule)}")
    for name in "ab":
        (repo / name).write_text(f"{name}\n")
    hook = repo / ".git/hooks/post-commit"
    hook.parent.mkdir(exist_ok=True)
    hook.write_text("#!/bin/sh\ntouch committed\nsleep 60\n")
    hook.chmod(0o755)
    where = {"repo_path": str(repo)}
    with relayed(file, home, server) as client:
        client.call("git_add", **where, files=["a"])
        client.call("git_diff_staged", **where)
        call("git", "add", "b", cwd=repo)
        assert "Call git_diff_staged" in client.says("git_commit", **where, message="Add")
        client.call("git_diff_staged", **where)
        committing = client.begin("git_commit", **where, message="Add")
        eventually(Path(repo, "committed").exists)
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
        assert "may have acted" in text_of(client.finish(committing))
        assert "Add" in client.says("git_log", **where)
        assert "may have acted" in client.says("git_commit", **where, message="Add")
    assert verified(home)["ok"]


def test_the_example_commits_only_what_was_seen_and_resets_only_after_a_yes(home, tmp_path):
    assert len(GIT_GATE.read_text().splitlines()) <= 60
    repo, message = new_repository(tmp_path / "repo"), {"message": "Add both"}
    for name in "abc":
        (repo / name).write_text(f"{name}\n")
    with served(GIT_GATE, home, GIT_GATE_REPO=str(repo)) as client:
        session = client.step("add", {"files": ["a"]})["session"]
        assert client.step("commit", message, session=session)["error"] == "invalid_transition"
        assert "+a" in client.step("diff_staged", session=session)["output"]
        client.step("add", {"files": ["b"]})  # In another session.
        assert "has changed" in client.step("commit", message, session=session)["message"]
        assert "+b" in client.step("diff_staged", session=session)["output"]
        assert "new file" in client.step("status", session=session)["output"]
        assert "error" not in client.step("commit", message, session=session)
        assert call("git", "log", "-1", "--format=%s", cwd=repo) == "Add both\n"

        client.step("add", {"files": ["c"]}, session=session)
        approved(client, GIT_GATE, home, "reset", {}, session)
        assert call("git", "status", "--short", cwd=repo) == "A  c\n"
        assert "error" not in client.step("reset", session=session)
        assert call("git", "status", "--short", cwd=repo) == "?? c\n"
    assert verified(home)["ok"]
