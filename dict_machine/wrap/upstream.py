"""Another MCP server, whose tools an agent's actions call. It is called the upstream.

A call ends in one of four ways, and the gate must know which:

    the server answers                  an Output
    the server answers with an error    a ServiceError, which is a known outcome
    the server cannot be started        `unavailable`: nothing was sent, so nothing was done
    the call is sent, and never ends    `action_error`, which puts an effect in doubt
"""

import json
import os
import re
import sys
import threading
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext, suppress
from contextvars import ContextVar
from typing import Any

from dict_machine.actions import Output, ServiceError
from dict_machine.errors import MachineError, Refusal, action_error, refusal
from ledger import digest

ANSWER_SECONDS = 60  # that a server may take to start, or to list a page of its tools
MAX_TOOL_PAGES = 1000
UNREADABLE_ANSWER = -32700  # The SDK's own code for a reply that it could not decode.
VARIABLE = re.compile(r"\$\{(\w+)\}")

# A server should end when its input closes, but some do not, and we may be killed without warning.
# So a shell watches both processes, and ends the server's process group once either is gone.
# On Windows, the SDK's job object does the same.
WATCHDOG = """(
    trap '' TERM
    while kill -0 $PPID && kill -0 $$; do command -p sleep 1; done
    for signal in TERM KILL; do command -p sleep 2; kill -$signal -$$; done
) </dev/null >/dev/null 2>&1 &
exec "$@"
"""

HAS_SENT: ContextVar[bool] = ContextVar("has_sent", default=False)  # Each effect has its own.


class Upstream:
    """One connection to a stdio server. It starts at first use, and again after it is lost.

    command  the program and its arguments. "${NAME}" in one is filled in from our environment
    env      the variables to pass on, beside the few that any program needs, such as PATH and HOME
    cwd      the folder in which it runs
    tools    each tool's fingerprint when `wrap` listed it, so that `doctor` can report a change
    """

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        env: Iterable[str] = (),
        cwd: str | os.PathLike[str] | None = None,
        tools: Mapping[str, str] | None = None,
    ) -> None:
        if isinstance(command, str) or not command:
            raise MachineError('An Upstream needs a list of words, as in ["my-server", "--flag"].')
        if isinstance(env, str | Mapping):
            raise MachineError('env lists the names of variables, as in ["GITHUB_TOKEN"].')
        self.command = [os.fspath(word) for word in command]
        self.env, self.cwd, self.tools = list(env), os.fspath(cwd or os.curdir), tools
        self._connection: Connection | None = None
        self._starting = threading.Lock()

    def call(self, tool: str, arguments: Mapping[str, Any] | None = None) -> Output:
        """Call one tool, and wait for its answer. Several threads may do so at once."""
        from mcp import MCPError
        from mcp.shared.exceptions import ConnectionClosedError

        connection = self._connected()
        HAS_SENT.set(True)
        try:
            result = connection.ask("call_tool", tool, dict(arguments or {}))
        except MCPError as error:
            if isinstance(error, ConnectionClosedError) or error.code == UNREADABLE_ANSWER:
                message = f"'{tool}' was sent to the upstream server, and its answer was lost."
                raise action_error(message, "ConnectionError") from None
            raise ServiceError(error.message) from None
        if result.get("isError"):
            raise ServiceError(output_of(result))
        return output_of(result)

    def list_tools(self) -> list[dict[str, Any]]:
        """Every tool, from every page of the server's list."""
        from mcp import MCPError

        connection, tools, cursor = self._connected(), [], None
        for _ in range(MAX_TOOL_PAGES):
            try:
                page = connection.ask("list_tools", cursor=cursor, seconds=ANSWER_SECONDS)
            except (MCPError, ValueError, TimeoutError) as error:
                raise unavailable(f"did not list its tools ({type(error).__name__})") from None
            tools += page["tools"]
            cursor = page.get("nextCursor")
            if not cursor:
                return tools
        raise unavailable(f"lists more than {MAX_TOOL_PAGES:,} pages of tools")

    def compare_tools(self) -> tuple[bool, str]:
        """Whether each tool in `tools` is as it was, and a report for `doctor`."""
        now = fingerprints_of(self.list_tools())
        before = now if self.tools is None else self.tools
        gone = [name for name in before if name not in now]
        changed = [name for name in now if before.get(name, now[name]) != now[name]]
        new = [name for name in now if name not in before]
        news = {"gone": gone, "changed": changed, "new, and not served": new}
        parts = [f"{what}: {', '.join(names)}" for what, names in news.items() if names]
        return not (gone or changed), "; ".join([f"{len(now)} tools", *parts])

    def close(self) -> None:
        """End the server now. It ends with this process in any case."""
        with self._starting:
            if self._connection:
                self._connection.close()
            self._connection = None

    def _connected(self) -> "Connection":
        with self._starting:
            if self._connection and self._connection.is_open:
                return self._connection
            if self._connection:
                self._connection.close()
                self._connection = None
            try:
                self._connection = Connection(self._parameters())
            except ConnectionError as error:
                raise unavailable(str(error)) from None
            return self._connection

    def _parameters(self) -> Any:
        from shutil import which

        from mcp import StdioServerParameters

        for name in [*self.env, *VARIABLE.findall(" ".join(self.command))]:
            if name not in os.environ:
                raise unavailable(f"needs the environment variable {name}, which is not set")
        words = [VARIABLE.sub(lambda found: os.environ[found[1]], word) for word in self.command]
        if not os.path.isdir(self.cwd):
            raise unavailable(f"runs in {self.cwd}, which is not a folder")
        if not (which(words[0]) or which(os.path.join(self.cwd, words[0]))):
            raise unavailable(f"is started by {self.command[0]}, and there is no such program")
        if os.name == "posix":
            words = ["/bin/sh", "-c", WATCHDOG, "upstream", *words]
        env = {name: os.environ[name] for name in self.env}
        return StdioServerParameters(command=words[0], args=words[1:], env=env, cwd=self.cwd)


def unavailable(why: str) -> Refusal:
    message = f"The upstream server {why}."
    if HAS_SENT.get():  # An earlier call of the same action may have changed something.
        return action_error(message, "ConnectionError")
    return refusal("unavailable", f"{message} No tool of it was called.")


def fingerprints_of(tools: Iterable[Mapping[str, Any]]) -> dict[str, str]:
    parts = "description", "inputSchema", "annotations"
    return {tool["name"]: digest([tool.get(part) for part in parts], 8) for tool in tools}


def output_of(result: Mapping[str, Any]) -> Output:
    """A result's text becomes the value, since some clients show a model no text block."""
    content, data = result.get("content", []), result.get("structuredContent")
    text = "\n".join(block["text"] for block in content if block["type"] == "text")
    blocks = [block for block in content if block["type"] != "text"]
    # Most servers say the same thing twice, and the model need read it only once.
    said = [text, content]
    with suppress(ValueError, RecursionError):
        said.append(json.loads(text))
    is_wrapper = isinstance(data, dict) and len(data) == 1 and next(iter(data.values())) in said
    if data is None or data in said or is_wrapper:
        return Output(text, blocks=blocks)
    return Output({"text": text, "data": data} if text else data, blocks=blocks)


class Connection:
    """The SDK's client, kept open by a thread with an event loop of its own."""

    def __init__(self, server: Any) -> None:
        import asyncio
        from concurrent.futures import Future

        self.ready: Future[None] = Future()
        self.thread = threading.Thread(target=asyncio.run, args=[self.keep(server)], daemon=True)
        self.thread.start()
        self.ready.result()

    async def keep(self, server: Any) -> None:
        import asyncio

        from mcp import MCPError
        from mcp.shared.exceptions import ConnectionClosedError

        self.loop, self.closing = asyncio.get_running_loop(), asyncio.Event()
        why = "did not start. Its own message, if it gave one, is on stderr"
        try:
            # Every older server knows the handshake, and not all survive being asked for another.
            for mode in "legacy", "auto":
                try:
                    await self.stay_open(server, mode)
                except* ConnectionClosedError:
                    raise
                except* MCPError:
                    pass
                if self.ready.done():
                    return
        except* TimeoutError:
            why = f"did not answer within {ANSWER_SECONDS} seconds of starting"
        except* Exception:
            pass  # Its text could quote the command, with any secret in it.
        finally:
            if not self.ready.done():
                self.ready.set_exception(ConnectionError(why))

    async def stay_open(self, server: Any, mode: str) -> None:
        import asyncio

        from mcp import Client, stdio_client

        process = stdio_client(server, sys.stderr)
        async with asyncio.timeout(ANSWER_SECONDS) as start, process as pipes:
            self.incoming: Any = pipes[0]
            options: Any = {"mode": mode, "cache": None, "validate_tool_results": False}
            async with Client(nullcontext(pipes), **options) as self.client:
                start.reschedule(None)
                self.ready.set_result(None)
                await self.closing.wait()

    @property
    def is_open(self) -> bool:
        """False once the server has closed its output, as it does when it dies."""
        return self.thread.is_alive() and bool(self.incoming.statistics().open_send_streams)

    def ask(self, method: str, *arguments: Any, seconds: float | None = None, **named: Any) -> Any:
        import asyncio

        request = getattr(self.client, method)(*arguments, **named)
        result = asyncio.run_coroutine_threadsafe(request, self.loop).result(seconds)
        return result.model_dump(mode="json", by_alias=True, exclude_unset=True)

    def close(self) -> None:
        with suppress(RuntimeError):  # The loop has ended already.
            self.loop.call_soon_threadsafe(self.closing.set)
        self.thread.join()
