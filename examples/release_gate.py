"""Tag a release only at a commit whose tests have passed: python release_gate.py demo

The gate runs the tests itself, in a fresh checkout. The model reports no result and chooses no
command, and a person approves the tag. Whoever starts the server sets:

    RELEASE_GATE_TEST     the shell command that runs the tests, such as "python -m pytest -q"
    RELEASE_GATE_REPO     the git repository (default: the current folder)
    RELEASE_GATE_TIMEOUT  the seconds after which the tests have failed (default: 600)
    RELEASE_GATE_PASS     the names of any further variables that the tests need, such as "DB_URL"

The checkout has no untracked file, virtual environment or submodule. The command must test the code
in its current folder, not an installed copy.

The tests are the commit's own. They get only a few harmless variables, but they run as the server's
user and can read that user's files. Whoever can commit can also weaken them, so look at a commit
before you approve its tag.

Part of coffee-agents. SPDX-License-Identifier: Apache-2.0
"""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Annotated

from dict_machine import (
    START,
    Gate,
    Graph,
    Input,
    Ledger,
    Machine,
    Options,
    Refusal,
    Reply,
    State,
    add_command,
    run,
)


def tests_passed(release: State) -> bool:
    """The latest run of the tests must have passed."""
    return bool(release["stage"] == "passed")


GRAPH: Graph = {
    START: ["run_tests"],
    "run_tests": [("tag", tests_passed), "run_tests", "abandon"],
    "tag": [],
    "abandon": [],
}

VERSION = re.compile(r"v?\d\w*([.+-]\w+)*", re.ASCII)  # So git cannot take one for an option.
OUTPUT_KEPT = 2000  # bytes, from the end of a failed run


def run_tests(
    release: State, version: Annotated[str, Input("the tag to make, such as v1.4.0", maximum=30)]
) -> State:
    """Run the repository's tests on its newest commit, to release that as this version."""
    if not (command := os.environ.get("RELEASE_GATE_TEST", "").strip()):
        raise Refusal("The server has no test command. Ask the user to set RELEASE_GATE_TEST.")
    if not VERSION.fullmatch(version):
        raise Refusal("A version is like 1.4.0, v1.4.0 or v2.0-rc1.")
    repo = git(os.environ.get("RELEASE_GATE_REPO") or ".", "rev-parse", "--show-toplevel")
    if git(repo, "tag", "--list", version):
        raise Refusal(f"The tag {version} exists already.")
    if git(repo, "status", "--porcelain", "--untracked-files=no"):
        raise Refusal("There are uncommitted changes, which a tag would leave out. Commit them.")
    commit = git(repo, "rev-parse", "--verify", "HEAD")
    # In a checkout of its own, nothing that is edited or committed meanwhile changes the result.
    with TemporaryDirectory(ignore_cleanup_errors=True) as checkout:
        no_hooks = f"--config=core.hooksPath={os.devnull}"  # A commit can bring its own.
        git(checkout, "clone", "--shared", "--no-checkout", no_hooks, "--", repo, ".")
        git(checkout, "checkout", "--detach", commit)
        failure = failure_of(command, checkout)
    tested = {"version": version, "repo": repo, "commit": commit, "failure": failure}
    return tested | {"stage": "failed" if failure else "passed"}


def tag(release: State, *, effect_key: str) -> State:
    """Tag the commit that passed, even if others have followed it."""
    repo, version = release["repo"], release["version"]
    # The tag bears the key, so that a repeat after a crash knows its own work from another's.
    if effect_key not in git(repo, "tag", "--list", "--format=%(contents)", version):
        message = f"Release {version}\n\nRelease-Gate-Key: {effect_key}"
        git(repo, "tag", "--annotate", "--message", message, "--", version, release["commit"])
    return {"stage": "tagged"}


def abandon(release: State, reason: str) -> State:
    """Give up on this release."""
    return {"stage": "abandoned", "reason": reason}


MACHINE = Machine(
    "release-gate",
    GRAPH,
    [run_tests, tag, abandon],
    reads={"run_tests"},
    irreversible={"tag"},
    approvals={"tag": True},
    description="Release a version: have its tests run, then tag the commit that passed them.",
)


# ---- Other programs. None may read or write the server's stdio, which is the client's. -----------


# Nothing else is passed on: it may be a secret, or point git at another folder.
FOR_TESTS = (
    *("PATH", "HOME", "USER", "LANG", "LC_ALL", "TZ", "TMPDIR", "VIRTUAL_ENV", "RELEASE_GATE_REPO"),
    *("SYSTEMROOT", "COMSPEC", "PATHEXT", "TEMP", "TMP", "USERPROFILE"),  # Windows
    *("GIT_AUTHOR_NAME", "GIT_AUTHOR_EMAIL", "GIT_COMMITTER_NAME", "GIT_COMMITTER_EMAIL"),
)
FOR_GIT = *FOR_TESTS, "GIT_CONFIG_GLOBAL", "XDG_CONFIG_HOME", "GNUPGHOME", "SSH_AUTH_SOCK"


def environment_of(*names: str) -> dict[str, str]:
    return {name: os.environ[name] for name in names if name in os.environ}


def git(folder: str, *arguments: str) -> str:
    """What git printed. If it says no, that is a Refusal; if it is killed, nobody knows."""
    done = subprocess.run(
        ["git", "-C", folder, *arguments],
        env=environment_of(*FOR_GIT),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        encoding="utf-8",
        errors="replace",
    )
    if done.returncode > 0:
        raise Refusal(f"git {arguments[0]} failed in {folder}: {done.stderr.strip()}")
    done.check_returncode()
    return done.stdout.strip()


def failure_of(command: str, folder: str) -> str | None:
    """How the tests failed, with the end of their output; or None if they passed."""
    seconds = float(os.environ.get("RELEASE_GATE_TIMEOUT") or 600)
    named = os.environ.get("RELEASE_GATE_PASS", "").replace(",", " ").split()
    with TemporaryFile() as output:  # Not a pipe, which a stray child could hold open for ever.
        tests = subprocess.Popen(
            command,
            shell=True,
            cwd=folder,
            env=environment_of(*FOR_TESTS, *named),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            if (code := tests.wait(seconds)) == 0:
                return None
            how = f"The tests exited with {code}."
        except subprocess.TimeoutExpired:
            how = f"The tests were stopped after {seconds:g} s."
        finally:
            end_with_its_children(tests)
        output.seek(max(0, output.seek(0, os.SEEK_END) - OUTPUT_KEPT))
        return f"{how}\n{output.read(OUTPUT_KEPT).decode(errors='replace')}".strip()


def end_with_its_children(process: subprocess.Popen[bytes]) -> None:
    if sys.platform == "win32":
        subprocess.run(["taskkill", "/F", "/T", "/PID", str(process.pid)], capture_output=True)
    else:
        with suppress(ProcessLookupError, PermissionError):  # They have all ended already.
            os.killpg(process.pid, signal.SIGKILL)
    process.wait()


# ---- The demo, on a scratch repository -----------------------------------------------------------


def commit_total(repo: str, formula: str, message: str) -> None:
    Path(repo, "shop.py").write_text(f"def total(price, count):\n    return {formula}\n")
    git(repo, "add", ".")
    git(repo, "commit", "--message", message)
    print(f"\nCommitted: {message}")


def show_step(gate: Gate, action: str, **inputs: str) -> Reply:
    print(f"> {action} {json.dumps(inputs) if inputs else ''}".rstrip())
    reply = gate.step(action, inputs)
    if "error" in reply:
        print(f"  {reply['error']}: {reply['message']}")
    else:
        state = reply["state"]
        print(f"  {state['stage']}: {state['commit'][:7]} {state['failure'] or ''}".rstrip())
    return reply


def release_a_shop(gate: Gate, repo: str) -> int:
    git(repo, "init")
    git(repo, "config", "user.name", "demo")
    git(repo, "config", "user.email", "demo@example.invalid")
    check = "import shop\nif shop.total(5, 3) != 15:\n    raise SystemExit('  5 x 3 is not 15')\n"
    Path(repo, "check.py").write_text(check)

    commit_total(repo, "price + count", "Add a total, with a bug")
    show_step(gate, "run_tests", version="v1.0.0")
    show_step(gate, "tag")
    commit_total(repo, "price * count", "Mend the total")
    show_step(gate, "run_tests", version="v1.0.0")
    request = show_step(gate, "tag").get("approval", 0)
    commit_total(repo, "0", "Slip in a change that nobody has tested")
    print(f"\nA person would now run `approve {request}`. The demo stands in for them.")
    gate.approve(request, by="the demo")
    last = show_step(gate, "tag")

    print("\nThe repository:", git(repo, "log", "--oneline", "--decorate"), sep="\n")
    return 1 if "error" in last else 0


def demo(ledger: Ledger, options: Options) -> int:
    """Test and tag a scratch repository, while commits keep coming."""
    with TemporaryDirectory() as repo, TemporaryDirectory() as home:
        for name in [name for name in os.environ if name.startswith("GIT_")]:
            del os.environ[name]  # Nothing may lead git to your own repository, hooks or keys.
        os.environ.update(GIT_CONFIG_GLOBAL=os.devnull, RELEASE_GATE_REPO=repo)
        os.environ.update(RELEASE_GATE_TEST=f'"{sys.executable}" check.py')
        with MACHINE.open(options.home or home) as gate:
            return release_a_shop(gate, repo)


if __name__ == "__main__":
    run(MACHINE, commands=lambda commands: add_command(commands, "demo", demo))
