"""The exact command line that runs this agent, for a client's settings or for a person to type."""

import os
import shlex
import sys
from functools import cache
from pathlib import Path

from dict_machine.serving.describe import Agent
from ledger import Ledger


@cache
def launch_words(file: Path) -> tuple[str, ...]:
    if os.environ.get("UV") and file.is_file() and b"# /// script" in file.read_bytes():
        return os.environ["UV"], "run", "--script", str(file)  # Its environment is only a cache.
    return sys.executable, str(file)


def typed_command(agent: Agent, ledger: Ledger, words: str) -> str:
    """The line that runs a command on this store, from any folder."""
    line = [*launch_words(agent.file), *words.split()]
    if ledger.path.parent != Path(os.path.expanduser(f"~/.{agent.machine.name}")):
        line += ["--home", str(ledger.path.parent)]
    if os.name == "nt":
        from subprocess import list2cmdline

        return list2cmdline(line)
    return shlex.join(line)
