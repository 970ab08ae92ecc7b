"""A commit must follow a look at the staged diff, and a reset waits for a person.

It stands in front of mcp-server-git, which must be installed, and serves five of its tools.
GIT_GATE_REPO names the repository (default: the current folder). The model cannot choose another.

Part of coffee-agents. SPDX-License-Identifier: Apache-2.0
"""

import os
import sys
from hashlib import sha256

from dict_machine import START, Machine, Output, Refusal, State, Upstream, run

REPO = os.path.abspath(os.environ.get("GIT_GATE_REPO", "."))
GIT = Upstream([sys.executable, "-I", "-m", "mcp_server_git", "--repository", REPO])


def status(state: State) -> Output:
    """Show which files are changed or staged."""
    return GIT.call("git_status", {"repo_path": REPO})


def add(state: State, files: list[str]) -> Output:
    """Stage these files."""
    return GIT.call("git_add", {"repo_path": REPO, "files": files})


def diff_staged(state: State) -> Output:
    """Show what a commit would hold."""
    shown = GIT.call("git_diff_staged", {"repo_path": REPO})
    return Output(shown.value, changes={"seen": sha256(shown.value.encode()).hexdigest()})


def commit(state: State, message: str) -> Output:
    """Commit what you have just seen."""
    if diff_staged(state).changes != {"seen": state["seen"]}:  # Others can stage files too.
        raise Refusal("What is staged has changed since you looked. Take diff_staged again.")
    return GIT.call("git_commit", {"repo_path": REPO, "message": message})


def reset(state: State) -> Output:
    """Unstage everything."""
    return GIT.call("git_reset", {"repo_path": REPO})


ANY = ["add", "diff_staged", "reset"]
MACHINE = Machine(
    "git-gate",
    {START: ANY, "add": ANY, "diff_staged": [*ANY, "commit"], "commit": ANY, "reset": ANY},
    [status, add, diff_staged, commit, reset],
    reads={"status", "diff_staged"},  # status is not in the graph, so it may come at any time.
    effects={"add", "commit"},
    irreversible={"reset"},
    approvals={"reset": True},
)

if __name__ == "__main__":
    run(MACHINE)
