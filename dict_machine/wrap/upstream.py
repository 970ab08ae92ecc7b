"""Another MCP server, whose tools an agent's actions call. It is called the upstream.

A call ends in one of four ways, and the gate must know which:

    the server answers                  an Output
    the server answers with an error    a ServiceError, which is a known outcome
    the call cannot be sent             `unavailable`: nothing was done
    its answer is lost                  `action_error`, which puts an effect in doubt
"""

import json
import math
import os
import re
import threading
import time
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from dict_machine.actions import Output, ServiceError, start_on_loop
from dict_machine.errors import MachineError, Refusal, action_error, refusal
from dict_machine.serving.describe import VERSION
from dict_machine.text import brief
from dict_machine.wrap.connection import (
    AnswerLost,
    Connection,
    HttpConnection,
    Listener,
    Message,
    NotSent,
    StdioConnection,
    lost_answer,
)
from ledger import digest, say, warn

ANSWER_SECONDS = 60  # that a server may take to start, or to list its tools
RELIST_SECONDS = 5  # after which the tools are listed again, if we would not hear of a change
MAX_TOOL_PAGES = 1000
LOST_BY_A_BRIDGE = (-32000, -32001)  # The SDKs' codes for a lost connection, and for a timeout.
VARIABLE = re.compile(r"\$\{(\w+)\}")
FINGERPRINTED_HINTS = "title", "readOnlyHint", "destructiveHint", "idempotentHint", "openWorldHint"

# Whether the running action has sent a call yet. After that, "nothing was done" could be false.
HAS_SENT: ContextVar[bool] = ContextVar("has_sent", default=False)


class Upstream:
    """One connection to a server. It starts at first use, and again after it is lost.

    command  the program and its arguments, or a URL. "${NAME}" is filled in from our environment
    env      the variables to pass on, beside the few that any program needs, such as PATH and HOME
    cwd      the folder in which it runs
    headers  for a URL, as in ["Authorization: Bearer ${TOKEN}"]
    tools    each tool's fingerprint when `wrap` listed it. One that has changed is not called
    """

    def __init__(
        self,
        command: Sequence[str | os.PathLike[str]],
        *,
        env: Iterable[str] = (),
        cwd: str | os.PathLike[str] | None = None,
        headers: Iterable[str] = (),
        tools: Mapping[str, str] | None = None,
    ) -> None:
        if isinstance(command, str) or not command:
            raise MachineError('An Upstream needs a list of words, as in ["my-server", "--flag"].')
        if isinstance(env, str | Mapping):
            raise MachineError('env lists the names of variables, as in ["GITHUB_TOKEN"].')
        self.command = [os.fspath(word) for word in command]
        self.env, self.cwd, self.tools = list(env), os.fspath(cwd or os.curdir), tools
        self.headers = list(headers)
        self.on_notification: Listener = lambda message: None
        self._connection: Connection | None = None
        self._starting = threading.Lock()
        self._relist_at = math.inf
        self._withheld: dict[str, str] = {}  # "changed" or "gone", for each tool not served.
        self._has_memory = False  # Whether a caller may count on what the server holds in memory.
        self._hold_before = 0.0  # Earlier writes are refused: they were sent unaware of a restart.

    # ---- Calls -----------------------------------------------------------------------------------

    def call(self, tool: str, arguments: Mapping[str, Any] | None = None) -> Output:
        """Call one tool, and wait for its answer. Several threads may do so at once."""
        arrived = time.monotonic()
        is_write = not tool_hints(self.connect().tools.get(tool, {})).get("readOnlyHint")
        self.check_callable(tool, is_write, arrived)
        params = {"name": tool, "arguments": dict(arguments or {})}
        try:
            answer = self.ask("tools/call", params, is_write)
        except Refusal as refused:
            if is_write and refused.error == "action_error":
                self._has_memory = False  # Its whole session is in doubt, so hold no write back.
            raise
        finally:
            HAS_SENT.set(True)
        if "error" in answer:
            error = answer["error"]
            raise ServiceError(Output(error if "data" in error else error["message"]))
        if answer["result"].get("isError"):
            raise ServiceError(make_output(answer["result"]))
        return make_output(answer["result"])

    def check_callable(self, tool: str, is_write: bool, arrived: float) -> None:
        """Refuse a tool that has changed, and the writes that were sent unaware of a restart."""
        if tool in self._withheld:
            advice = "Tell the user. The gate's `doctor` command shows more"
            raise unavailable(f"is not as it was: '{tool}' is {self._withheld[tool]}. {advice}")
        if is_write and arrived < self._hold_before:
            self._hold_before = min(self._hold_before, time.monotonic())
            advice = "Set up again whatever this call counts on, and then repeat it"
            raise unavailable(f"was restarted, and has lost all that it held in memory. {advice}")

    def ask(
        self,
        method: str,
        params: Message,
        is_write: bool = False,
        on_progress: Listener | None = None,
        cancelled: Any = None,
    ) -> Message:
        """Send any request, after `connect`. Setting the Future `cancelled` abandons it."""
        from concurrent.futures import CancelledError

        assert self._connection
        pending = on_upstream_loop(self._connection.request(method, params, on_progress))
        if cancelled:
            cancelled.add_done_callback(lambda _: pending.cancel())
        try:
            answer: Message = pending.result()
        except CancelledError:
            raise refusal("cancelled", "The client cancelled this call.") from None
        except NotSent as error:
            raise unavailable(str(error)) from None
        except AnswerLost as error:
            raise no_answer(str(error)) from None
        self._has_memory |= method == "tools/call"
        code, status = answer.get("error", {}).get("code"), answer.pop("status", None)
        if is_write and (status or code in LOST_BY_A_BRIDGE):
            why = f"answered HTTP {status}" if status else f"answered with the error {code}"
            raise no_answer(str(lost_answer(why, answer)))
        if answer.get("result", {}).get("resultType", "complete") != "complete":
            raise no_answer("asked a question, which the gate cannot pass on")
        return answer

    # ---- Its tools -------------------------------------------------------------------------------

    def list_tools(self) -> list[Message]:
        """Every tool, from every page of the server's list."""
        return list(self.connect().tools.values())

    def unchanged_tools(self) -> list[Message]:
        """The tools that `tools` names, and that are as they were."""
        listed = (tool for tool in self.list_tools() if tool["name"] in (self.tools or {}))
        return [tool for tool in listed if tool["name"] not in self._withheld]

    def compare_tools(self) -> tuple[bool, str]:
        """For `doctor`: whether each tool in `tools` is as it was, and a report of one line."""
        now = self.connect().tools
        new = [] if self.tools is None else [name for name in now if name not in self.tools]
        fates = self._withheld | dict.fromkeys(new, "new, and not served")
        for name in (name for name in fates if name in now and is_valid_tool(now[name])):
            if fates[name] == "changed":
                say(f"The tool '{name}' is now {json.dumps(now[name])}")
            say(f"To serve '{name}' as it is now, paste this line: {fingerprint_line(now[name])}")
        parts = [f"{len(now)} tools", *(f"{name} is {fate}" for name, fate in fates.items())]
        return not self._withheld, "; ".join(parts)

    def _relist(self, connection: Connection) -> None:
        hears_of_changes = isinstance(connection, StdioConnection) and not connection.envelope
        self._relist_at = math.inf if hears_of_changes else time.monotonic() + RELIST_SECONDS
        try:
            connection.tools = run_with_timeout(fetch_tools(connection), "list its tools")
        except (NotSent, AnswerLost):
            self._relist_at = 0
            raise
        withheld = {}
        for name, known in (self.tools or {}).items():
            if name not in connection.tools:
                withheld[name] = "gone"
            # The files of 0.3.0 hold the first half of each fingerprint.
            elif known not in (now := tool_fingerprint(connection.tools[name]), now[:8]):
                withheld[name] = "changed"
        for name in withheld.keys() - self._withheld.keys():
            warn(f"The upstream's tool '{name}' is {withheld[name]}, so it is not served.")
        self._withheld = withheld

    def _handle_notification(self, message: Message) -> None:
        if message["method"] == "notifications/tools/list_changed":
            self._relist_at = 0
        self.on_notification(message)

    # ---- Its connection --------------------------------------------------------------------------

    def connect(self) -> Connection:
        """An open connection, with a list of tools that is up to date."""
        with self._starting:
            try:
                if self._connection and time.monotonic() >= self._relist_at:
                    try:
                        self._relist(self._connection)
                    except (NotSent, AnswerLost):
                        if self._connection.is_open:  # Otherwise it is started again below.
                            raise
                if not (self._connection and self._connection.is_open):
                    self._connection = self._start()
            except (NotSent, AnswerLost) as error:
                raise unavailable(str(error)) from None
            return self._connection

    def _start(self) -> Connection:
        if self._connection:
            on_upstream_loop(self._connection.close()).result()
        if self._has_memory:
            self._has_memory, self._hold_before = False, math.inf
        connection = self._new_connection()
        try:
            on_upstream_loop(connection.open()).result()
        except Exception as error:  # Its text could quote a secret.
            raise NotSent(f"cannot be started ({type(error).__name__})") from None
        try:
            run_with_timeout(shake_hands(connection), "start")
            self._relist(connection)
        except BaseException:
            on_upstream_loop(connection.close()).result()
            raise
        return connection

    def close(self) -> None:
        """End the server now. It ends with this process in any case."""
        with self._starting:
            if self._connection:
                on_upstream_loop(self._connection.close()).result()
            self._has_memory = False

    @property
    def variables(self) -> list[str]:
        """The names of the environment variables that must be set."""
        named = VARIABLE.findall(" ".join([*self.command, *self.headers]))
        return list(dict.fromkeys([*self.env, *named]))

    def expand_variables(self, words: Iterable[str]) -> list[str]:
        for name in self.variables:
            if name not in os.environ:
                raise unavailable(f"needs the environment variable {name}, which is not set")
        return [VARIABLE.sub(lambda found: os.environ[found[1]], word) for word in words]

    def find_program(self, program: str) -> str | None:
        """Its absolute path. A relative path starts from the folder in which the server runs."""
        from shutil import which

        found = which(os.path.join(self.cwd, program) if os.path.dirname(program) else program)
        return found and os.path.abspath(found)

    def _new_connection(self) -> Connection:
        program, *arguments = self.expand_variables(self.command)
        if is_url(program):
            if arguments:
                raise NotSent("is a URL, which takes no arguments. Options go before the --")
            pairs = (header.partition(":") for header in self.expand_variables(self.headers))
            headers = {name.strip(): value.strip() for name, _, value in pairs}
            return HttpConnection(self._handle_notification, program, headers)
        if not os.path.isdir(self.cwd):
            raise NotSent(f"runs in {self.cwd}, which is not a folder")
        if not (found := self.find_program(program)):
            raise NotSent(f"is started by {self.command[0]}, and there is no such program")
        env = {name: os.environ[name] for name in self.env}
        return StdioConnection(self._handle_notification, [found, *arguments], env, self.cwd)


def is_url(word: str) -> bool:
    return word.lower().startswith(("http://", "https://"))


def no_answer(why: str) -> Refusal:
    return action_error(f"The upstream server {why}.", "ConnectionError")


def unavailable(why: str) -> Refusal:
    if HAS_SENT.get():
        return no_answer(why)
    return refusal("unavailable", f"The upstream server {why}. No call was carried out.")


def on_upstream_loop(work: Coroutine[Any, Any, Any]) -> Any:
    return start_on_loop("upstreams", work)  # Not the actions' loop, which `call` may be blocking.


def run_with_timeout(work: Coroutine[Any, Any, Any], purpose: str) -> Any:
    pending = on_upstream_loop(work)
    try:
        return pending.result(ANSWER_SECONDS)
    except TimeoutError:
        pending.cancel()
        raise NotSent(f"did not {purpose} within {ANSWER_SECONDS} seconds") from None
    except AnswerLost as error:
        raise NotSent(f"did not {purpose}: it {error}") from None


async def shake_hands(connection: Connection) -> None:
    """Try `initialize` first, since some older servers crash on any other first request."""
    client = {"name": "coffee-agents", "version": VERSION}
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
    answer = await connection.request("initialize", hello)
    if "result" in answer:
        connection.hello = answer["result"]
        return await connection.notify("notifications/initialized", {})
    envelope = {"protocolVersion": "2026-07-28", "clientCapabilities": {}, "clientInfo": client}
    connection.envelope = {f"io.modelcontextprotocol/{key}": envelope[key] for key in envelope}
    discovered = await connection.request("server/discover", {})
    if "error" in discovered:
        raise NotSent(f"refused the handshake: {brief(answer['error']['message'], 500)}")
    connection.hello = discovered["result"]


async def fetch_tools(connection: Connection) -> dict[str, Message]:
    """By name. An empty cursor is a cursor too, so the list also ends at one that comes again."""
    tools: dict[str, Message] = {}
    cursors: list[object] = [None]
    while len(cursors) <= MAX_TOOL_PAGES:
        params = {} if cursors[-1] is None else {"cursor": cursors[-1]}
        answer = await connection.request("tools/list", params)
        page = answer.get("result", {})
        if "error" in answer and cursors[-1] == "":  # This server meant "no more" by it.
            return tools
        if not isinstance(page.get("tools"), list):
            raise AnswerLost(f"answered {brief(answer, 500)}")
        for tool in page["tools"]:
            if isinstance(tool, dict) and isinstance(tool.get("name"), str):
                tools[tool["name"]] = tool
        if page.get("nextCursor") in cursors:
            return tools
        cursors.append(page["nextCursor"])
    raise NotSent(f"lists more than {MAX_TOOL_PAGES:,} pages of tools")


def tool_hints(tool: Message) -> Message:
    hints = tool.get("annotations")
    return hints if isinstance(hints, dict) else {}


def is_valid_tool(tool: Message) -> bool:
    """Whether MCP allows this definition. Clients drop a whole list for one invalid tool."""
    from mcp.types import methods

    try:
        methods.validate_server_result("tools/list", "2025-11-25", {"tools": [tool]})
    except ValueError:
        return False
    return True


def tool_fingerprint(tool: Message) -> str:
    """A digest of all that a model or a client is told of a tool."""
    hints = {name: hint for name, hint in tool_hints(tool).items() if name in FINGERPRINTED_HINTS}
    inputs = [tool.get("description"), tool.get("inputSchema"), tool.get("annotations") and hints]
    return digest(inputs, 8) + digest([tool.get("title"), tool.get("outputSchema")], 8)


def python_literal(text: str) -> str:
    """A string literal, so that no name that a server chooses can become code."""
    return json.dumps(text) if text.isascii() else ascii(text)


def fingerprint_line(tool: Message) -> str:
    return f'{python_literal(tool["name"])}: "{tool_fingerprint(tool)}",'


def make_output(result: Mapping[str, Any]) -> Output:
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
