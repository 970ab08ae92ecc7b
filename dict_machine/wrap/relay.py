"""A Wrapper as an MCP server. What the upstream says reaches the client as it was said."""

import json
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from threading import Event
from typing import Any

from dict_machine.callers import Caller
from dict_machine.errors import Refusal
from dict_machine.machine import Reply
from dict_machine.serving.handlers import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    Handlers,
    ToolCall,
    has_connection,
    protocol_error,
)
from dict_machine.serving.transports import LAST_REPLIES_SECONDS
from dict_machine.wrap.connection import Listener, Message

OTHER_READS = ("resources/read", "prompts/get")  # These are recorded as actions too.
# The methods that are served, under the capability that the upstream must have.
RELAYED_METHODS = {
    "tools": ["tools/list", "tools/call"],
    "prompts": ["prompts/list", "prompts/get"],
    "resources": [
        "resources/list",
        "resources/templates/list",
        "resources/read",
        "resources/subscribe",
        "resources/unsubscribe",
    ],
    "completions": ["completion/complete"],
    "logging": ["logging/setLevel"],
}
# From 2026-07-28, a result must say that it is complete, and some how long they may be kept.
COMPLETE, UNCACHED = {"resultType": "complete"}, {"ttlMs": 0, "cacheScope": "private"}
PROTOCOL_KEYS = ("progressToken", "io.modelcontextprotocol/")  # These are for one hop only.

ADVICE = {
    "awaiting_approval": "Tell the user, and stop. They can approve it with `{approve}`"
    " (--for 1h would cover this tool for an hour). Afterwards, repeat this same call.",
    "in_doubt": "Do not try again. Tell the user, who must find out what happened, and then run"
    " `{settle}`, or the same with --not-happened.",
    "rejected": "Tell the user, and do not try to get round it.",
    "busy": "Wait for the answer to that call.",
    "ledger_error": "Tell the user.",
}


@dataclass
class Relayed:
    """What the gate needs to relay one call, beside its name and its arguments."""

    viewer: object  # The caller and its connection, whose earlier reads satisfy look_first.
    meta: Message  # The client's `_meta`, which is passed on.
    on_progress: Listener | None
    cancelled: Any  # A Future, which is set once nobody waits for the answer.
    arrived: float = field(default_factory=time.monotonic)
    objection: Refusal | None = None  # It is found outside the store's lock, and raised inside.


def without_protocol_keys(fields: Message) -> Message:
    """Params or a result, less what belongs to one connection and its version of the protocol."""
    kept = {key: value for key, value in fields.items() if key not in (*COMPLETE, *UNCACHED)}
    if isinstance(meta := kept.pop("_meta", None), dict):
        meta = {key: value for key, value in meta.items() if not key.startswith(PROTOCOL_KEYS)}
    return kept | {"_meta": meta} if meta else kept


def unwrap_result(answer: Message) -> Message:
    from mcp import MCPError

    if error := answer.get("error"):
        raise MCPError(error["code"], error["message"], error.get("data"))
    return without_protocol_keys(answer["result"])


class RelayHandlers(Handlers):
    machine: Any  # A Wrapper, which imports this file for its commands.

    def server_options(self) -> dict[str, Any]:
        upstream = self.machine.upstream
        hello, served = upstream.connect().hello, {t["name"] for t in upstream.unchanged_tools()}
        offered = {"tools": {}, **(hello.get("capabilities") or {})}
        self.capabilities = {name: offered[name] for name in RELAYED_METHODS if name in offered}
        if not self.machine.resources:
            self.capabilities.pop("resources", None)
        told = [str(hello.get("instructions") or "")]
        if withheld := ", ".join(name for name in self.machine.fingerprints if name not in served):
            told.append(f"These tools have changed or gone, so a gate withholds them: {withheld}.")
        return {"instructions": "\n\n".join(filter(None, told)) or None}

    def build_server(self) -> Any:
        """The SDK holds a handler's result to its own types, but not a middleware's."""
        server = super().build_server()
        server.middleware.append(self.relay)
        return server

    async def relay(self, context: Any, call_next: Any) -> Any:
        from mcp.types import methods

        method, version = context.method, context.protocol_version
        if method in ("initialize", "server/discover"):
            return self.greeting(context, await call_next(context))
        is_served = any(method in RELAYED_METHODS[name] for name in self.capabilities)
        if not (is_served and (method, version) in methods.CLIENT_REQUESTS):
            return await call_next(context)
        methods.validate_client_request(method, version, context.params)
        try:
            result = await self.relay_request(context, without_protocol_keys(context.params or {}))
        except Refusal as refused:
            raise protocol_error(INTERNAL_ERROR, str(refused)) from None
        if has_connection(context) or not isinstance(result, dict):
            return result
        may_be_kept = method.endswith(("/list", "/read"))
        return result | COMPLETE | (UNCACHED if may_be_kept else {})

    async def relay_request(self, context: Any, params: Message) -> Any:
        from mcp.types import CallToolRequestParams

        method, upstream = context.method, self.machine.upstream
        if method == "tools/list":
            return {"tools": await self.run_unordered(upstream.unchanged_tools)}
        if method == "tools/call":
            if params["name"] not in self.machine.fingerprints:
                raise protocol_error(INVALID_PARAMS, f"There is no tool {params['name']!r}.")
            return await self.call_tool(context, CallToolRequestParams.model_validate(params))
        if method in OTHER_READS:
            call = ToolCall(method, {key: params[key] for key in params if key != "_meta"})
            reply = await self.try_call(context, self.caller_of(context), call, None)
            if "output" not in reply:
                raise Refusal(reply["message"])
            return unwrap_result(json.loads(reply["output"]))
        if params.get("ref", {}).get("type") == "ref/resource" and not self.machine.resources:
            raise protocol_error(INVALID_PARAMS, "This server has no resources.")
        await self.run_unordered(upstream.connect)
        with self.cancellation() as cancelled:
            ask = partial(upstream.ask, method, params, cancelled=cancelled)
            return unwrap_result(await self.run_unordered(ask))

    @contextmanager
    def cancellation(self) -> Iterator[Any]:
        """A Future that is set when the block ends, or when a stopping server has waited enough."""
        import asyncio
        from concurrent.futures import Future

        async def outlast_the_server() -> None:
            while not self.workers.is_stopping:
                await asyncio.sleep(0.5)
            await asyncio.sleep(LAST_REPLIES_SECONDS)

        cancelled: Future[None] = Future()
        watching = asyncio.create_task(outlast_the_server())
        watching.add_done_callback(lambda _: cancelled.set_result(None))
        try:
            yield cancelled
        finally:
            watching.cancel()

    async def run_unordered(self, work: Any) -> Any:
        """Run blocking work on a worker. `begun` is set at once, so no later request waits."""
        import asyncio

        (begun := Event()).set()
        return await asyncio.wrap_future(self.workers.submit(work, begun))

    # ---- Calls that go through the gate ----------------------------------------------------------

    async def try_call(
        self, context: Any, caller: Caller, call: ToolCall, waiting: Reply | None
    ) -> Reply:
        import asyncio

        loop = asyncio.get_running_loop()
        # Progress must rise, and that of `--wait` has run from 0 to 1.
        offset = 1 if waiting and self.settings.wait_seconds else 0

        def on_progress(news: Message) -> None:
            numbers = [news.get("progress"), news.get("total")]
            numbers = [n + offset if isinstance(n, int | float) else n for n in numbers]
            report = context.session.report_progress(*numbers, news.get("message"))
            asyncio.run_coroutine_threadsafe(report, loop)

        wants_progress = "progressToken" in (context.params.get("_meta") or {})
        connection = context.request and context.request.headers.get("mcp-session-id")
        with self.cancellation() as cancelled:
            relayed = Relayed(
                viewer=[caller.name, connection],
                meta=without_protocol_keys(context.params).get("_meta", {}),
                on_progress=on_progress if wants_progress else None,
                cancelled=cancelled,
            )
            work = partial(self.machine.relay, call.name, call.arguments, relayed)
            return await self.run_at_gate(caller, work, waiting, is_slow=True)

    def tool_result(self, reply: Reply) -> Any:
        if reply.get("error") in (None, "service_error"):
            return {"content": []} | unwrap_result(json.loads(reply["output"]))
        approve = self.settings.typed_command(f"approve {reply.get('approval')}")
        settle = self.settings.typed_command(f"settle {reply['session']} --happened")
        advice = ADVICE.get(reply["error"], "").format(approve=approve, settle=settle)
        said = f"The upstream answered {reply['output']}" if "output" in reply else ""
        text = "\n".join(filter(None, [reply["message"], said, advice]))
        # Without isError, both SDKs throw on plain text from a tool that has an outputSchema.
        return {"content": [{"type": "text", "text": text}], "isError": True}

    # ---- The handshake, and notifications --------------------------------------------------------

    def greeting(self, context: Any, result: Message) -> Message:
        """Only a client with a connection of its own gets the upstream's notifications."""
        import asyncio

        from mcp.types import Notification

        about = self.machine.upstream.connect().hello.get("serverInfo")
        if context.method == "initialize" and about:
            result["serverInfo"] = about
        if not (context.method == "initialize" and self.settings.on_stdio):
            return result | {"capabilities": {name: {} for name in self.capabilities}}
        loop = asyncio.get_running_loop()

        def forward(message: Message) -> None:
            subject = message["method"].removeprefix("notifications/").partition("/")[0]
            if subject == "message" or subject in self.capabilities:
                news = Notification[Any, Any](
                    method=message["method"], params=message.get("params")
                )
                asyncio.run_coroutine_threadsafe(context.session.send_notification(news), loop)

        self.machine.upstream.on_notification = forward
        return result | {"capabilities": self.capabilities}
