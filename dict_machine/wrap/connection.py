"""JSON-RPC with another server, on stdio or over HTTP, as plain dicts.

The SDK's client is not used, because it rejects or drops answers that other clients accept, and
waits for ever on a line that it cannot read.
"""

import json
import os
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from itertools import count
from typing import Any

from dict_machine.text import brief
from dict_machine.values import levels_of
from ledger import warn

Message = dict[str, Any]
Listener = Callable[[Message], None]

MAX_ANSWER_BYTES = 200_000_000
MAX_ANSWER_DEPTH = 200  # The SDK cannot send a client much more.
NOT_CARRIED_OUT = (307, 308, 401, 403, 405, 413, 429)  # HTTP statuses
START_OF_AN_ANSWER = re.compile(r'\s*\{\s*"(jsonrpc|id|result|error)"')
GRACE_SECONDS = 2  # for a proper answer to follow a line that may have been a garbled one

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


class NotSent(Exception):
    """The server has not acted on a request. Its text completes "The upstream server ..."."""


class AnswerLost(Exception):
    """The server may have acted on a request. Its text completes "The upstream server ..."."""


def lost_answer(why: str, said: object) -> AnswerLost:
    """What a server said may quote a password, so like a crash's text it goes only to stderr."""
    warn(f"The upstream server {why}: {brief(said, 500)}")
    return AnswerLost(why)


def read_message(text: str) -> Message:
    """Parse one line. A line of the server's log gives {}, and a garbled answer is AnswerLost."""
    try:
        message = json.loads(text, strict=False, parse_constant=lambda _: None)  # NaN is no JSON.
        if re.search(r"\\u[dD][89a-fA-F]", text):  # The SDK cannot send a lone surrogate.
            whole = re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(message, ensure_ascii=False))
            message = json.loads(whole)
        if len(list(levels_of(message))) > MAX_ANSWER_DEPTH:
            raise AnswerLost(f"sent an answer that is nested more than {MAX_ANSWER_DEPTH} deep")
    except (ValueError, RecursionError):
        message = None
    if isinstance(message, dict):  # Some servers leave "jsonrpc" out, and some log in JSON.
        is_json_rpc = "jsonrpc" in message or message.keys() <= {"id", "result", "error"}
        return message if is_json_rpc else {}
    is_no_request = re.search(r'"(result|error)"\s*:', text) or '"method"' not in text
    if ('"jsonrpc"' in text and is_no_request) or START_OF_AN_ANSWER.match(text):
        raise AnswerLost("sent an answer that cannot be read")
    return {}


class Connection:
    """Matches answers to requests. A subclass is the transport, which opens, sends and closes."""

    def __init__(self, on_notification: Listener) -> None:
        self.on_notification = on_notification
        self.is_open = True
        self.ids = count(1)
        self.open_calls: dict[str, Any] = {}  # The Future of each answer, by its id.
        self.progress: dict[str, Listener | None] = {}
        self.hello: Message = {}  # The server's answer to the handshake.
        self.envelope: Message = {}  # From 2026-07-28, what each request carries in `_meta`.
        self.tools: dict[str, Message] = {}

    async def open(self) -> None:
        raise NotImplementedError

    async def send(self, message: Message) -> None:
        raise NotImplementedError

    async def close(self) -> None:
        raise NotImplementedError

    async def request(
        self, method: str, params: Message, on_progress: Listener | None = None
    ) -> Message:
        """The answer, which has either a "result" or an "error"."""
        import asyncio

        if not self.is_open:
            raise NotSent("has ended")
        number, answer = next(self.ids), asyncio.get_running_loop().create_future()
        self.open_calls[str(number)], self.progress[str(number)] = answer, on_progress
        meta = params.get("_meta", {}) | self.envelope
        if on_progress:
            meta["progressToken"] = number
        if meta:
            params = params | {"_meta": meta}
        try:
            await self.send({"jsonrpc": "2.0", "id": number, "method": method, "params": params})
            return dict(await answer)
        except asyncio.CancelledError:
            await self.notify("notifications/cancelled", {"requestId": number})
            raise
        finally:
            del self.open_calls[str(number)], self.progress[str(number)]

    async def notify(self, method: str, params: Message) -> None:
        await self.send_quietly({"method": method, "params": params})

    async def send_quietly(self, fields: Message) -> None:
        """Send what gets no answer. If that fails, it says nothing of any call that is open."""
        with suppress(NotSent, AnswerLost):
            await self.send({"jsonrpc": "2.0", **fields})

    async def receive(self, text: str) -> None:
        """Handle one message. Raise AnswerLost for an answer whose call cannot be identified."""
        message = read_message(text)
        answer = self.open_calls.get(str(message.get("id")))
        match message:
            case {"jsonrpc": _, "method": "ping", "id": number}:
                await self.send_quietly({"id": number, "result": {}})
            case {"jsonrpc": _, "method": _, "id": number}:
                error = {"code": -32601, "message": "The gate passes no request on to its client."}
                await self.send_quietly({"id": number, "error": error})
            case {"method": "notifications/progress", "params": dict(params)}:
                if listener := self.progress.get(str(params.get("progressToken"))):
                    listener(params)
            case {"jsonrpc": _, "method": str()}:
                self.on_notification(message)
            case {"error": _} | {"result": _} if message.get("id") is None:
                raise lost_answer("sent an answer that names no call", message)
            case _ if not answer or answer.done():  # Its call was cancelled, or this is a log.
                pass
            case {"error": {"code": int(), "message": str()} as error}:
                answer.set_result({"error": error})
            case {"result": dict(result)}:
                answer.set_result({"result": result})
            case _:
                answer.set_exception(lost_answer("answered with no result", message))


def quote_for_cmd(words: Sequence[str], env: dict[str, str]) -> list[str]:
    """Windows runs a .cmd file with cmd, which takes an & for syntax unless it is in quotes."""
    quoted = [re.sub(r'(\\*)("|$)', r"\1\1\2\2", word) for word in words]
    env["UPSTREAM_COMMAND"] = " ".join(f'"{word}"' for word in quoted)
    return [os.environ.get("COMSPEC", "cmd.exe"), "/d", "/v:off", "/c", "%UPSTREAM_COMMAND%"]


class StdioConnection(Connection):
    def __init__(
        self, on_notification: Listener, words: list[str], env: Mapping[str, str], cwd: str
    ) -> None:
        super().__init__(on_notification)
        self.words, self.env, self.cwd = words, env, cwd

    async def open(self) -> None:
        import asyncio

        from anyio import open_process
        from mcp.client.stdio import get_default_environment
        from mcp.os.win32.utilities import create_windows_process

        words, env = self.words, get_default_environment() | {**self.env}
        if os.name == "posix":
            words = ["/bin/sh", "-c", WATCHDOG, "upstream", *words]
            self.process: Any = await open_process(
                words, env=env, stderr=None, cwd=self.cwd, start_new_session=True
            )
        else:
            if words[0].lower().endswith((".cmd", ".bat")):
                words = quote_for_cmd(words, env)
            program, *rest = words
            self.process = await create_windows_process(program, rest, env, sys.stderr, self.cwd)
        self.reading = asyncio.create_task(self.read_lines())  # The loop holds tasks only weakly.
        self.watching = asyncio.create_task(self.watch_process())

    async def watch_process(self) -> None:
        """A child of a server that has died may keep its output open."""
        import asyncio

        while self.process.returncode is None:
            await asyncio.sleep(0.5)
        self.is_open = False
        await asyncio.sleep(GRACE_SECONDS)
        self.end_calls("ended before it answered")

    async def read_lines(self) -> None:
        from anyio.streams.buffered import BufferedByteReceiveStream

        lines = BufferedByteReceiveStream(self.process.stdout)
        with suppress(Exception):  # However its output ends, no call may be left waiting.
            while self.is_open or self.open_calls:
                line = await lines.receive_until(b"\n", MAX_ANSWER_BYTES)
                text = line.decode("utf-8-sig", errors="replace")
                try:
                    await self.receive(text)
                except AnswerLost as lost:
                    self.end_calls_soon(text, str(lost))
        self.is_open = False
        self.end_calls("ended before it answered")
        await self.close()

    def end_calls_soon(self, line: str, why: str) -> None:
        """End the open calls, unless the line was only a log of an answer that then arrives."""
        import asyncio

        calls = dict(self.open_calls)
        named = [calls[n] for n in re.findall(r'"id"\s*:\s*"?([0-9]+)', line) if n in calls]

        def end_if_unanswered() -> None:
            if all(answer.done() for answer in named or calls.values()):
                return
            # With several calls open, a later answer could be taken for the wrong one.
            self.is_open &= len(self.open_calls) <= 1
            self.end_calls(why)

        asyncio.get_running_loop().call_later(GRACE_SECONDS, end_if_unanswered)

    def end_calls(self, why: str) -> None:
        for answer in self.open_calls.values():
            if not answer.done():
                answer.set_exception(AnswerLost(why))

    async def send(self, message: Message) -> None:
        from anyio import BrokenResourceError, ClosedResourceError

        try:
            await self.process.stdin.send(json.dumps(message).encode() + b"\n")
        except (OSError, BrokenResourceError, ClosedResourceError):
            self.is_open = False
            self.end_calls("stopped reading its input")

    async def close(self) -> None:
        import asyncio

        from mcp.os.win32.utilities import close_process_job

        self.is_open = False
        with suppress(Exception):  # It has ended already, or it does not end when it is asked.
            async with asyncio.timeout(2):
                await self.process.stdin.aclose()
                await self.process.wait()
        with suppress(ProcessLookupError):
            self.process.kill()
        close_process_job(self.process)


class HttpConnection(Connection):
    def __init__(self, on_notification: Listener, url: str, headers: Mapping[str, str]) -> None:
        super().__init__(on_notification)
        self.url, self.headers = url, headers

    async def open(self) -> None:
        import httpx2

        # A call on a connection that the server is just closing for idleness would be in doubt.
        limits = httpx2.Limits(max_connections=None, keepalive_expiry=1)
        timeout = httpx2.Timeout(None, connect=10)
        self.url = str(httpx2.URL(self.url))
        self.client = httpx2.AsyncClient(headers=self.headers, limits=limits, timeout=timeout)
        self.client.headers["accept"] = "application/json, text/event-stream"

    def protocol_headers(self, message: Message) -> dict[str, str]:
        from mcp.shared import inbound

        version = self.envelope.get("io.modelcontextprotocol/protocolVersion")
        if not version:
            version = self.hello.get("protocolVersion")
            return {"mcp-protocol-version": str(version)} if version else {}
        method, params = message.get("method", ""), message.get("params", {})
        headers = {"mcp-protocol-version": version, "mcp-method": method}
        if name := params.get(inbound.NAME_BEARING_METHODS.get(method)):
            headers["mcp-name"] = inbound.encode_header_value(name)
        if method == "tools/call" and name in self.tools:
            mirrored = inbound.x_mcp_header_map(self.tools[name].get("inputSchema"))
            headers |= inbound.mcp_param_headers(mirrored, params["arguments"])
        return headers

    async def send(self, message: Message, may_redirect: bool = True) -> None:
        import httpx2

        options: Any = {"json": message, "headers": self.protocol_headers(message)}
        try:
            async with self.client.stream("POST", self.url, **options) as response:
                moved = str(response.next_request and response.next_request.url)
                # Follow a redirect only if a last slash differs, so no other host gets our headers.
                is_near = moved.rstrip("/") == self.url.rstrip("/")
                if not (may_redirect and is_near and response.status_code in (307, 308)):
                    return await self.read_response(message, response)
        except (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError) as error:
            raise NotSent(f"cannot be reached ({type(error).__name__})") from None
        except httpx2.HTTPError as error:  # Its text could quote the URL, with any secret in it.
            raise AnswerLost(f"broke the connection ({type(error).__name__})") from None
        self.url = moved
        await self.send(message, may_redirect=False)

    async def read_response(self, message: Message, response: Any) -> None:
        from httpx2 import EventSource

        status, kind = response.status_code, response.headers.get("content-type", "").lower()
        # Only a request has an answer. With a 401 or a 403, it would say no more than the status.
        answer = self.open_calls.get(str(message.get("id"))) if "method" in message else None
        if answer and status not in (401, 403) and kind.startswith("application/json"):
            with suppress(AnswerLost) if status >= 300 else nullcontext():
                await self.receive((await response.aread()).decode("utf-8-sig", errors="replace"))
        # Some servers say 400 for a lost session. Believe that only of a request that cannot act.
        is_gone = status == 404 or (status == 400 and message.get("method") == "tools/list")
        if is_gone and "mcp-session-id" in self.client.headers:
            self.is_open = False
        elif "mcp-session-id" in response.headers:
            self.client.headers["mcp-session-id"] = response.headers["mcp-session-id"]
        if answer and answer.done():
            if status >= 500:
                answer.result()["status"] = status  # Whatever it says, a write may have acted.
            return
        if is_gone and not self.is_open:
            raise NotSent(f"no longer knows our session (HTTP {status})")
        if status in NOT_CARRIED_OUT:
            raise NotSent(f"answered HTTP {status} {response.reason_phrase}")
        if not answer:
            return
        if status < 500 and kind.startswith("text/event-stream"):
            async for event in EventSource(response, MAX_ANSWER_BYTES):
                await self.receive(event.data)
                if answer.done():
                    break
        if not answer.done():
            raise AnswerLost(f"sent no answer in its response (HTTP {status})")

    async def close(self) -> None:
        with suppress(Exception):  # It is only a courtesy to end our session.
            if self.is_open and "mcp-session-id" in self.client.headers:
                await self.client.delete(self.url, headers=self.protocol_headers({}), timeout=2)
        self.is_open = False
        await self.client.aclose()
