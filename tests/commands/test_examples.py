"""The examples, on a real bank log and real git repositories."""

import os
import re
import shutil
import subprocess
import time

import pytest
from support import ROOT, bodies, command, verified, walk, wire

from dict_machine.serving.dialogs import dialog_text
from examples import refund_agent, release_gate

REFUNDS, RELEASES = ROOT / "examples/refund_agent.py", ROOT / "examples/release_gate.py"
posix_only = pytest.mark.skipif(os.name != "posix", reason="the commands are for a POSIX shell")


def in_claude_code(home, gate, waiting):
    """The question that its small dialog would show, or None if that would not fit."""
    request = bodies(home)[waiting["approval"] - 1]
    return dialog_text("claude-code", request, gate.get_session()["state"])


def vendored(agent, folder):
    command(agent, "vendor", "-o", folder / "one_file.py")
    return folder / "one_file.py"


# ---- Refunds -------------------------------------------------------------------------------------


@pytest.fixture
def bank(tmp_path, monkeypatch):
    monkeypatch.setenv("REFUND_AGENT_BANK", str(log := tmp_path / "bank" / "payments.log"))
    monkeypatch.delenv("REFUND_AGENT_DELAY", raising=False)
    return log


@pytest.fixture
def refunds(home, bank):
    with refund_agent.MACHINE.open(home) as gate:
        yield gate


@pytest.mark.slow
def test_the_refund_demo_pays_once_through_a_kill_as_one_file(home, tmp_path, bank):
    agent = vendored(REFUNDS, tmp_path)
    shown = command(agent, "demo", "--home", home).stdout
    answers = re.findall(r"(?m)^  (\w+): ", shown)
    assert answers == ["ok", "in_doubt", "ok", "ok", "already_done", "ok", "awaiting_approval"]
    [payment] = (home / "bank.log").read_text().splitlines()
    assert "paid 40.00 for A-1" in payment and payment in shown and not bank.exists()
    keys = [entry["effect_key"] for entry in bodies(home) if entry.get("phase") == "intent"]
    assert keys == [payment.split()[-1]] * 2
    assert "empty folder" in command(agent, "primer", "--home", home, code=1).stderr


def test_the_bank_acts_once_for_each_key(bank):
    ids = [refund_agent.bank_refund("A-1", 5, key) for key in ("a" * 32, "b" * 32, "a" * 32)]
    assert ids[0] == ids[2] != ids[1]
    assert [line.split()[0] for line in bank.read_text().splitlines()] == ids[:2]


def test_a_wrong_refund_never_reaches_the_bank(refunds, bank):
    assert "no such order" in refunds.step("look_up", {"order_id": "B-7"})["message"]
    refunds.step("look_up", {"order_id": "A-1"})
    for amount in 0, -5, 40.01, 0.015, "NaN":
        reply = refunds.step("refund", {"order_id": "A-1", "amount": amount})
        assert reply["error"] == "validation_failed" and "deny" in reply["valid_next_actions"]
    for blamed, wrong in {"effect_key": "mine", "order_id": "A-3"}.items():
        reply = refunds.step("refund", {"order_id": "A-1", "amount": 5, blamed: wrong})
        assert list(reply["details"]) == [blamed]
    assert not bank.exists()


def test_no_spelling_of_an_order_gets_a_second_refund(refunds, bank):
    walk(refunds, [("look_up", {"order_id": "A-1"}), ("refund", {"order_id": "A-1", "amount": 10})])
    for spelling in "A-1", " a-1 ":
        refunds.reset_session()
        refunds.step("look_up", {"order_id": spelling})
        assert (
            refunds.step("refund", {"order_id": spelling, "amount": 20})["error"] == "already_done"
        )
    assert len(bank.read_text().splitlines()) == 1


@pytest.mark.parametrize("amount", [100, 100.01])
def test_a_refund_over_100_waits_for_a_person(refunds, home, bank, amount):
    refunds.step("look_up", {"order_id": "A-2"})
    reply = refunds.step("refund", {"order_id": "A-2", "amount": amount})
    if amount > 100:
        assert reply["error"] == "awaiting_approval" and not bank.exists()
        assert "amount=100.01" in in_claude_code(home, refunds, reply)
        refunds.approve(reply["approval"], by="a clerk")
        reply = refunds.step("refund", {"order_id": "A-2", "amount": amount})
    assert bank.read_text().startswith(f"{reply['state']['refund_id']} paid {amount:.2f} for A-2")


# ---- Releases ------------------------------------------------------------------------------------


class Repository:
    """Its tests are the script check.sh."""

    def __init__(self, folder):
        self.folder = folder
        folder.mkdir()
        self.git("init")

    def git(self, *words):
        return subprocess.check_output(["git", *words], cwd=self.folder, text=True).strip()

    def commit(self, script):
        (self.folder / "check.sh").write_text(script)
        self.git("add", ".")
        self.git("commit", "--allow-empty", "-m", "A change")
        return self.git("rev-parse", "HEAD")

    def tags(self):
        return {tag: self.git("rev-parse", f"{tag}^{{commit}}") for tag in self.git("tag").split()}


@pytest.fixture
def repo(tmp_path_factory, monkeypatch):
    for name in list(os.environ):
        if name.startswith(("GIT_", "RELEASE_GATE_", "XDG_CONFIG_HOME")):
            monkeypatch.delenv(name)
    if not (shutil.which("git") and shutil.which("sh")):
        pytest.skip("the release gate's tests need git and sh")
    for role in "AUTHOR", "COMMITTER":
        monkeypatch.setenv(f"GIT_{role}_NAME", "test")
        monkeypatch.setenv(f"GIT_{role}_EMAIL", "test@example.invalid")
    repository = Repository(tmp_path_factory.mktemp("r") / "my shöp")
    monkeypatch.setenv("RELEASE_GATE_REPO", str(repository.folder))
    monkeypatch.setenv("RELEASE_GATE_TEST", "sh check.sh")
    return repository


@pytest.fixture
def releases(home, repo):
    if os.name != "posix":
        pytest.skip("the repository's tests are for a POSIX shell")
    with release_gate.MACHINE.open(home) as gate:
        yield gate


def run_tests(gate, version="v1.0.0"):
    return gate.step("run_tests", {"version": version})


def approve_and_tag(gate):
    gate.approve(gate.step("tag")["approval"], by="a maintainer")
    return gate.step("tag")


@pytest.mark.slow
def test_the_release_demo_tags_the_mended_commit_as_one_file(tmp_path, repo):
    shown = command(vendored(RELEASES, tmp_path), "demo").stdout
    answers = re.findall(r"(?m)^  (\w+): ", shown)
    assert answers == ["failed", "invalid_transition", "passed", "awaiting_approval", "tagged"]
    assert "(tag: v1.0.0) Mend the total" in shown and repo.tags() == {}


def test_only_a_pass_and_a_person_lead_to_a_tag(releases, repo, home):
    repo.commit("yes | head -n 50000; echo 2 failed >&2; exit 3")
    failure = run_tests(releases)["state"]["failure"]
    assert failure.startswith("The tests exited with 3.") and failure.endswith("2 failed")
    assert len(failure) < 2100 and releases.step("tag")["guard"] == "tests_passed"
    for claim in {"stage": "passed"}, {"command": "true"}:
        assert releases.step("run_tests", {"version": "1", **claim})["error"] == "validation_failed"

    passed, longest = repo.commit("echo fine"), "v1.0.0-" + "x" * 23
    run_tests(releases, longest)
    waiting = releases.step("tag")
    assert passed in in_claude_code(home, releases, waiting) and repo.tags() == {}
    assert approve_and_tag(releases)["state"]["stage"] == "tagged"
    assert repo.tags() == {longest: passed} and verified(home)["ok"]


def test_a_later_failure_closes_the_way_and_an_approval_fits_one_commit(releases, repo):
    repo.commit("true")
    run_tests(releases)
    releases.approve(releases.step("tag")["approval"], by="a maintainer")
    repo.commit("true # and something else")
    run_tests(releases)
    assert releases.step("tag")["error"] == "awaiting_approval"
    repo.commit("false")
    assert run_tests(releases)["valid_next_actions"] == ["run_tests", "abandon"]


def test_what_is_not_committed_cannot_make_the_tests_pass(releases, repo):
    repo.commit("test -e helper")
    (repo.folder / "helper").touch()
    assert run_tests(releases)["state"]["stage"] == "failed"
    (repo.folder / "check.sh").write_text("true")
    assert "uncommitted" in run_tests(releases)["message"]
    repo.git("update-index", "--assume-unchanged", "check.sh")
    assert run_tests(releases)["state"]["stage"] == "failed"


def test_changes_during_and_after_the_run_are_not_released(releases, repo):
    meanwhile = 'cd "$RELEASE_GATE_REPO" && echo no > answer && git commit -qam Meanwhile'
    (repo.folder / "answer").write_text("yes\n")
    passed = repo.commit(f"({meanwhile}) && grep yes answer")
    assert run_tests(releases)["state"]["commit"] == passed != repo.git("rev-parse", "HEAD")
    repo.commit("false")
    (repo.folder / "answer").write_text("perhaps\n")
    approve_and_tag(releases)
    assert repo.tags() == {"v1.0.0": passed}


def test_a_server_begun_in_a_git_hook_leaves_the_branch_alone(releases, repo, monkeypatch):
    repo.commit("true")
    monkeypatch.setenv("GIT_DIR", str(repo.folder / ".git"))
    assert run_tests(releases)["state"]["stage"] == "passed"
    assert repo.git("branch", "--show-current")


def test_a_tag_that_exists_is_never_moved_or_claimed(releases, repo):
    first = repo.commit("true")
    run_tests(releases)
    repo.git("tag", "v1.0.0")
    reply = approve_and_tag(releases)
    assert reply["error"] == "validation_failed" and "already exists" in reply["message"]
    repo.commit("true")
    assert "exists already" in run_tests(releases)["message"]
    assert repo.tags() == {"v1.0.0": first}


def test_a_tag_whose_answer_was_lost_is_found_by_the_repeat(releases, repo, monkeypatch):
    def lossy_git(folder, *arguments, git=release_gate.git):
        answer = git(folder, *arguments)
        if "--annotate" in arguments:
            raise TimeoutError
        return answer

    passed = repo.commit("true")
    run_tests(releases)
    monkeypatch.setattr(release_gate, "git", lossy_git)
    assert approve_and_tag(releases)["error"] == "in_doubt"
    assert releases.step("tag")["state"]["stage"] == "tagged"
    assert repo.tags() == {"v1.0.0": passed}


@pytest.mark.parametrize("version", ["--force", "-d", "v1 --delete", "v1..2", "v1\n", "HEAD", "1*"])
def test_only_a_version_is_taken_for_one(releases, repo, version):
    repo.commit("true")
    assert run_tests(releases, version)["message"].startswith("A version is like")


def test_a_gate_that_is_not_set_up_says_what_is_missing(releases, repo, monkeypatch, tmp_path):
    assert "git rev-parse failed" in run_tests(releases)["message"]  # There is no commit yet.
    monkeypatch.setenv("RELEASE_GATE_REPO", str(tmp_path / "nowhere"))
    assert "nowhere" in run_tests(releases)["message"]
    monkeypatch.setenv("RELEASE_GATE_TEST", " ")
    assert "RELEASE_GATE_TEST" in run_tests(releases)["message"]


@pytest.mark.slow
def test_a_test_that_hangs_fails_and_leaves_no_child(releases, repo, monkeypatch, tmp_path):
    os.mkfifo(lifeline := tmp_path / "lifeline")
    reader = os.open(lifeline, os.O_RDONLY | os.O_NONBLOCK)
    repo.commit(f"(echo alive; sleep 100) > '{lifeline}' & wait")
    monkeypatch.setenv("RELEASE_GATE_TIMEOUT", "1")
    assert run_tests(releases)["state"]["failure"] == "The tests were stopped after 1 s."
    os.set_blocking(reader, True)
    started = time.monotonic()
    with os.fdopen(reader) as held_open_by_the_child:
        assert held_open_by_the_child.read() == "alive\n"
    assert time.monotonic() - started < 60


@posix_only
@pytest.mark.slow
def test_a_servers_tests_get_neither_its_wire_nor_its_secrets(repo, home):
    repo.commit("cat; echo chatter; test -z $LEDGER_KEY$RELEASE_GATE_TOKEN")
    with wire(RELEASES, home, LEDGER_KEY="ab" * 16, RELEASE_GATE_TOKEN="secret") as client:
        tested = run_tests(client)
        assert tested["state"]["stage"] == "passed"
        assert client.step("tag", session=tested["session"])["error"] == "awaiting_approval"


def test_a_commits_tests_and_hooks_get_only_what_is_allowed(releases, repo, monkeypatch, tmp_path):
    for name in "THEODOSIA_LEDGER_KEY", "PYPI_TOKEN", "SSH_AUTH_SOCK", "DB_URL":
        monkeypatch.setenv(name, "ab12")
    monkeypatch.setenv("RELEASE_GATE_PASS", "DB_URL")
    (repo.folder / "post-checkout").write_text(f"#!/bin/sh\ntouch '{tmp_path}/hooked'\n")
    (repo.folder / "post-checkout").chmod(0o755)
    repo.commit("env | grep ab12; false")
    repo.git("config", "--global", "core.hooksPath", ".")
    assert run_tests(releases)["state"]["failure"] == "The tests exited with 1.\nDB_URL=ab12"
    assert not (tmp_path / "hooked").exists()
