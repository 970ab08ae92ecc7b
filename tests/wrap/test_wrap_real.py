"""The gate in front of the real filesystem and git servers, on scratch folders."""

import base64
import os
import signal
from pathlib import Path

import pytest
from support import ROOT, bodies, call, command, store, verified
from upstreams import (
    PNG,
    eventually,
    filesystem_server,
    git_server,
    new_repository,
    served,
    wrap,
)

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.name != "posix", reason="it uses signals")]
GIT_GATE = ROOT / "examples/git_gate.py"


def noting_its_pid(server, file):
    return ["sh", "-c", 'echo $$ > "$0"; exec "$@"', str(file), *server]


def approved(client, agent, home, action, inputs, session=None):
    """Ask for a step and approve it, and return its session."""
    waiting = client.step(action, inputs, session=session)
    assert waiting["error"] == "awaiting_approval"
    code = f"with __import__('runpy').run_path({str(agent)!r})['MACHINE'].open({str(home)!r}) as g:"
    command("-c", f"{code} assert 'error' not in g.approve({waiting['approval']}, by='test')")
    return waiting["session"]


@pytest.fixture
def files(tmp_path):
    (folder := tmp_path / "files").mkdir()
    agent = tmp_path / "files_gate.py"
    wrap(agent, noting_its_pid(filesystem_server(folder), tmp_path / "pid"))
    return agent, folder


@pytest.mark.node
def test_the_filesystem_server_reads_writes_and_edits(files, home):
    agent, folder = files
    big, page = folder / "big.txt", "A line of a long file.\n" * 14_000
    big.write_text(page)
    (folder / "dot.png").write_bytes(PNG)
    with served(agent, home) as client:
        for _ in range(3):
            client.begin("read_text_file", {"path": str(big)})
        assert [client.next_reply()["output"] for _ in range(3)] == [page] * 3
        media = {"action": "read_media_file", "inputs": {"path": str(folder / "dot.png")}}
        _, image = client.result("step", media)["content"]
        assert (image["mimeType"], base64.b64decode(image["data"])) == ("image/png", PNG)
        assert b"A line of" not in store(home).read_bytes()
        assert store(home).stat().st_size < len(page)

        edits = [{"oldText": "\n", "newText": ""}]
        for action, inputs, result in [
            ("write_file", {"content": page * 2}, page * 2),
            ("write_file", {"content": ""}, ""),
            ("write_file", {"content": "\n"}, "\n"),
            ("edit_file", {"edits": edits}, ""),
        ]:
            inputs["path"] = str(big)
            session = approved(client, agent, home, action, inputs)
            listed = client.step("list_directory", {"path": str(folder)}, session=session)
            assert "big.txt" in listed["output"]
            assert "error" not in client.step(action, inputs, session=session)
            assert big.read_text() == result
        assert bodies(home)[-1]["inputs"] == {"path": str(big), "edits": edits}

        denied = client.step("create_directory", {"path": str(folder.parent / "outside")})
        assert (denied["error"], "Access denied" in denied["output"]) == ("service_error", True)
    assert verified(home)["ok"]
    assert "SERVER: 14 tools" in command(agent, "doctor").stdout


@pytest.mark.node
def test_the_filesystem_server_killed_in_mid_edit_leaves_a_doubt(files, home, tmp_path):
    agent, folder = files
    os.mkfifo(folder / "pipe")  # To edit it, the server must first read it to its end.
    inputs = {"path": str(folder / "pipe"), "edits": [{"oldText": "a", "newText": "b"}]}
    with served(agent, home) as client:
        session = approved(client, agent, home, "edit_file", inputs)
        client.begin("edit_file", inputs, session=session)
        with (folder / "pipe").open("w"):  # This returns once the server has opened it.
            os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
            assert client.next_reply()["error"] == "in_doubt"
        check_doubt(client, agent, home, session, "list_directory", {"path": str(folder)})


def check_doubt(client, agent, home, session, read, inputs):
    """The doubt is on record, and a read, from a new process, helps to look into it."""
    looked = client.step(read, inputs, session=session)
    assert (looked.get("error"), looked["status"]) == (None, "in_doubt")
    assert "in_doubt" in command(agent, "sessions", "ls", "--json", "--home", home).stdout
    assert verified(home)["ok"]
    return looked


def test_the_git_server_killed_in_mid_commit_leaves_a_doubt(home, tmp_path):
    repo, agent = new_repository(tmp_path / "repo"), tmp_path / "git_gate.py"
    wrap(agent, noting_its_pid(git_server(repo), tmp_path / "pid"))
    (repo / "a.txt").write_text("a\n")
    hook = repo / ".git/hooks/post-commit"
    hook.parent.mkdir(exist_ok=True)
    hook.write_text("#!/bin/sh\ntouch committed\nsleep 60\n")
    hook.chmod(0o755)
    where = {"repo_path": str(repo)}
    with served(agent, home) as client:
        session = client.step("git_add", where | {"files": ["a.txt"]})["session"]
        client.begin("git_commit", where | {"message": "Add a"}, session=session)
        eventually(Path(repo, "committed").exists)
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)
        assert client.next_reply()["error"] == "in_doubt"
        assert "Add a" in check_doubt(client, agent, home, session, "git_log", where)["output"]
        again = client.step("git_commit", where | {"message": "Add a"}, session=session)
        assert again["error"] == "in_doubt"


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
