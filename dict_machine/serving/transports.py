"""How requests arrive, on stdio or over HTTP, and the threads on which the gate answers them.

No action runs on the event loop: it would stall every other request, and could not start a loop
of its own.
"""

import json
import os
import re
import signal
import sys
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, redirect_stdout, suppress
from functools import partial
from queue import SimpleQueue
from threading import Event, Lock, Thread
from typing import IO, Any, NamedTuple, TypeVar

from dict_machine.serving.tokens import Tokens, with_tokens
from ledger import warn

Result = TypeVar("Result")

MAX_WORKERS = 500
MAX_LINE_BYTES = 16_000_000
MAX_VALUES = 500_000  # in one line
JSON_STRING = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
LAST_REPLIES_SECONDS = 5  # that a stopping server waits for clients to take their replies
PARSE_ERROR, INVALID_REQUEST = -32700, -32600
LOOPBACK_NAMES = ["127.0.0.1", "localhost", "[::1]"]


class Workers:
    """Over HTTP, each call has a thread. On stdio, all but slow calls queue for the main one."""

    def __init__(self, in_order: bool) -> None:
        self.in_order = in_order
        self.pool = ThreadPoolExecutor(MAX_WORKERS)
        self.main_queue: SimpleQueue[Callable[[], object] | None] = SimpleQueue()
        self.unanswered: set[object] = set()
        self.is_stopping = False  # After a signal, or the end of standard input.
        for name in {"SIGINT", "SIGTERM", "SIGHUP"} & vars(signal).keys():
            if signal.getsignal(getattr(signal, name)) != signal.SIG_IGN:  # As nohup sets it.
                signal.signal(getattr(signal, name), self.on_signal)

    def submit(self, work: Callable[[], Result], begun: Event | None = None) -> Future[Result]:
        """Start some work, and return its Future. Slow work sets `begun` to let the next go on."""
        if not self.in_order:
            return self.pool.submit(work)
        future: Future[Result] = Future()
        future.set_running_or_notify_cancel()
        self.unanswered.add(future)
        future.add_done_callback(self.unanswered.discard)

        def job() -> None:
            try:
                future.set_result(work())
            except BaseException as error:  # A bare KeyboardInterrupt would end the event loop.
                future.set_exception(error if isinstance(error, Exception) else RuntimeError(error))

        def hand_over(begun: Event) -> None:
            try:
                self.pool.submit(job).add_done_callback(lambda _: begun.set())
                begun.wait()
            except RuntimeError as error:  # The server is stopping, and begins nothing new.
                future.set_exception(error)

        self.main_queue.put(partial(hand_over, begun) if begun else job)
        return future

    @contextmanager
    def answering(self) -> Iterator[None]:
        """A server that is stopping first lets this block end."""
        self.unanswered.add(call := object())
        try:
            yield
        finally:
            self.unanswered.discard(call)

    def on_signal(self, number: int, frame: object) -> None:
        """Stop, once each running effect is recorded and answered. A second signal won't wait."""
        signal.signal(number, signal.SIG_DFL)
        self.is_stopping = True

        def stop() -> None:
            self.close()
            deadline = time.monotonic() + LAST_REPLIES_SECONDS
            while self.unanswered and time.monotonic() < deadline:
                time.sleep(0.02)
            time.sleep(0.1)  # The last reply is on its way to the wire.
            os.kill(os.getpid(), number)

        Thread(target=stop).start()

    def close(self) -> None:
        self.pool.shutdown()


# ---- stdio ---------------------------------------------------------------------------------------


def has_too_many_values(line: bytes) -> bool:
    """Judge by the punctuation outside strings: parsed, one value can take 600 bytes."""
    if len(line) < MAX_VALUES:
        return False
    punctuation = JSON_STRING.sub(b"0", line, count=2 * MAX_VALUES)
    empty = punctuation.count(b"[]") + punctuation.count(b"{}")
    return sum(map(punctuation.count, b",[{")) - empty >= MAX_VALUES


def line_error(line: bytes) -> tuple[int, str] | None:
    """The error for a line that would exhaust the SDK's memory, or that it would not answer."""
    if len(line.removesuffix(b"\n")) > MAX_LINE_BYTES:
        return INVALID_REQUEST, f"A message may take at most {MAX_LINE_BYTES:,} bytes."
    if has_too_many_values(line):
        return INVALID_REQUEST, f"A message may hold at most {MAX_VALUES:,} JSON values."
    try:
        message = json.loads(line.decode("utf-8-sig", "replace"))
    except RecursionError:
        return PARSE_ERROR, "A message may not be nested so deeply."
    except ValueError as error:
        return PARSE_ERROR, f"A message must be one line of JSON ({error})."
    if not (isinstance(message, dict) and message.keys() & {"method", "result", "error"}):
        return INVALID_REQUEST, "A message must be one object, with a method, a result or an error."
    return None


def error_line(code: int, message: str, start: bytes, end: bytes) -> str:
    """The answer to a line that is not parsed. Clients put the id before the params, or last."""
    id_field = rb'"id"\s*:\s*(0|-?[1-9][0-9]*|"[\w .:-]*")'
    found = re.search(id_field + rb"\s*[,}]", start.partition(b'"params"')[0])
    found = found or re.search(id_field + rb"\s*}\s*$", end)
    error = {"code": code, "message": f"{message} This one was ignored."}
    answer = {"jsonrpc": "2.0", "id": json.loads(found[1]) if found else None, "error": error}
    return json.dumps(answer) + "\n"


class Pipes:
    """The client's two pipes, as the SDK wants them, with every unreadable line answered."""

    def __init__(self, workers: Workers) -> None:
        self.workers, self.sending = workers, Lock()
        self.input: IO[bytes] = os.fdopen(os.dup(0), "rb")
        self.output = os.dup(1)
        # What an action or its child process reads or prints must miss the wire.
        with open(os.devnull, "rb") as nothing:
            os.dup2(nothing.fileno(), 0)
        os.dup2(2, 1)

    def lines(self) -> Iterator[str]:
        while line := self.input.readline(MAX_LINE_BYTES + 1):
            if line.isspace():
                continue
            if not (fault := line_error(line)):
                yield line.decode("utf-8-sig", "replace")
                continue
            end = line[-500:]
            while not end.endswith(b"\n") and (rest := self.input.readline(1_000_000)):
                end = (end + rest)[-500:]
            self.send(error_line(*fault, line[:500], end))

    def send(self, text: str) -> None:
        data = memoryview(text.encode())
        with self.sending, suppress(OSError):  # The client has gone; its effects still end.
            while data:
                data = data[os.write(self.output, data) :]

    async def __aiter__(self) -> AsyncIterator[str]:
        import asyncio

        arrived: asyncio.Queue[str] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def read() -> None:
            with suppress(OSError):
                for line in self.lines():
                    loop.call_soon_threadsafe(arrived.put_nowait, line)
            self.workers.is_stopping = True
            loop.call_soon_threadsafe(arrived.put_nowait, "")

        Thread(target=read, daemon=True).start()
        while line := await arrived.get():
            yield line
        # At the end of input the SDK drops what is unanswered, so let that get its answer first.
        await asyncio.sleep(0.02)
        while self.workers.unanswered:
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.02)

    async def write(self, text: str) -> None:
        self.send(text)

    async def flush(self) -> None:
        pass


def serve_stdio(server: Any, workers: Workers) -> None:
    import anyio
    from mcp.server.stdio import stdio_server

    pipes: Any = Pipes(workers)

    async def serve() -> None:
        async with stdio_server(pipes, pipes) as (reader, writer):
            await server.run(reader, writer, server.create_initialization_options())

    def event_loop() -> None:
        try:
            anyio.run(serve)
        finally:
            workers.main_queue.put(None)

    # An agent's code keeps the main thread, to which its own connections may be tied.
    with redirect_stdout(sys.stderr):
        Thread(target=event_loop, daemon=True).start()
        while job := workers.main_queue.get():
            job()


# ---- HTTP ----------------------------------------------------------------------------------------


class Address(NamedTuple):
    host: str
    port: int
    more_names: Sequence[str]  # by which clients reach this server


def counting_requests(app: Any, workers: Workers) -> Any:
    """An ASGI app that keeps track of the calls that a stopping server still has to answer."""

    async def counted(scope: Any, receive: Any, send: Any) -> None:
        with workers.answering() if scope.get("method") == "POST" else nullcontext():
            await app(scope, receive, send)

    return counted


def serve_http(
    server: Any,
    workers: Workers,
    address: Address,
    tokens: Tokens | None,
    streams: bool,
    on_listening: Callable[[str], None],
) -> None:
    import socket

    import uvicorn
    from mcp.server.transport_security import TransportSecuritySettings

    # A web page can reach a local port. Only the Host and Origin headers give it away.
    host, port, more_names = address
    name = f"[{host}]" if ":" in host else host
    everywhere = host in ("0.0.0.0", "::", "")
    if everywhere:
        name = socket.gethostname()
    names = [*LOOPBACK_NAMES, name, *more_names]
    hosts = [known + any_port for known in names for any_port in ("", ":*")]
    origins = [f"{scheme}://{known}" for known in hosts for scheme in ("http", "https")]
    security = TransportSecuritySettings(allowed_hosts=hosts, allowed_origins=origins)
    # A plain JSON answer is quicker, but only a stream can carry progress.
    app = server.streamable_http_app(json_response=not streams, transport_security=security)
    app = counting_requests(app, workers)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family, backlog=1024) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        url = f"http://{name}:{listener.getsockname()[1]}/mcp"
        warn(f"Serving {server.name} at {url}")
        on_listening(url)
        if everywhere:
            warn(f"It answers to the names {', '.join(names)}. Add others with --allow-host.")
        app = with_tokens(app, tokens.read) if tokens else app
        # Clients keep an idle connection for 5 seconds. If we closed it then, it could lose a call.
        config = uvicorn.Config(app, log_level="warning", ws="none", timeout_keep_alive=75)
        web = uvicorn.Server(config)
        # On the main thread, uvicorn would take the signals from Workers, and cut replies off.
        serving = Thread(target=web.run, args=[[listener]], daemon=True)
        serving.start()
        while serving.is_alive():
            serving.join(0.5)  # On Windows, a wait with no end cannot be interrupted.
