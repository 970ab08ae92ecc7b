"""How this agent is run: its exact command line, its terminal, and a client for its server."""

import io
import os
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

from dict_machine.serving.describe import Agent
from ledger import CommandError, Ledger, printable

SDK_REQUIREMENT = "mcp>=2.4.1,<3"


@cache
def launch_words(file: Path) -> tuple[str, ...]:
    if os.environ.get("UV") and file.is_file() and b"# /// script" in file.read_bytes():
        return os.environ["UV"], "run", "--script", str(file)  # Its environment is only a cache.
    return sys.executable, str(file)


def shell_line(words: Sequence[str]) -> str:
    """A command as a person must type it here. Windows' cmd knows only double quotes."""
    if os.name != "nt":
        return shlex.join(words)
    return " ".join(word if re.fullmatch(r"[\w:./\\-]+", word) else f'"{word}"' for word in words)


def typed_command(agent: Agent, ledger: Ledger, words: str) -> str:
    """The line that runs a command on this store, from any folder."""
    line = [*launch_words(agent.file), *words.split()]
    if ledger.path.parent != Path(os.path.expanduser(f"~/.{agent.machine.name}")):
        line += ["--home", str(ledger.path.parent)]
    return shell_line(line)


def has_terminal() -> bool:
    """Whether standard input is a person's terminal. A model could pipe in a "y"."""
    if not (sys.stdin and sys.stdin.isatty()):
        return False
    # On Windows, NUL claims to be a terminal too. Python reads it as a file, unlike a console.
    source = getattr(getattr(sys.stdin, "buffer", None), "raw", None)
    return os.name != "nt" or not isinstance(source, io.FileIO)


def answers_yes(question: str) -> bool:
    try:
        return input(f"{printable(question)} [y/N] ").strip().lower() in ("y", "yes")
    except EOFError:
        print()
        return False


def need_sdk() -> None:
    from importlib.util import find_spec

    if not find_spec("mcp_types"):  # It came with version 2.
        raise CommandError(f"This needs the MCP SDK, {SDK_REQUIREMENT}, in {sys.executable}.")


def with_client(agent: Agent, home: Path, work: Callable[[Any], Any], mode: str = "auto") -> Any:
    """Start the real server, and await `work` with the SDK's client for it."""
    need_sdk()
    import anyio
    from mcp import Client, MCPError, StdioServerParameters

    arguments = [str(agent.file), "serve", "--home", str(home)]
    server = StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))

    async def connect() -> Any:
        async with Client(server, mode=mode, read_timeout_seconds=60) as client:
            return await work(client)

    try:
        return anyio.run(connect)
    except* OSError as errors:  # Such as a closed pipe. Each task group has wrapped it once more.
        error: Exception = errors
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        raise error from None
    except* MCPError:
        raise CommandError("The server did not answer. Its own message is above.") from None
