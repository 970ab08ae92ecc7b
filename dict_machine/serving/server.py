"""MCP's requests, each passed to a Gate. Nothing here decides what a workflow allows.

The SDK is slow to import, so it is imported only where it is used.
"""

import gc
import inspect
import json
import os
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from itertools import count
from threading import Event
from typing import Any, NamedTuple

from dict_machine.errors import Refusal, agents_code, excerpt
from dict_machine.gate import Gate
from dict_machine.machine import Reply
from dict_machine.replies import Caller, history_item, open_actions
from dict_machine.rules import check_waiting, ways_on
from dict_machine.serving.commits import SharedLedger
from dict_machine.serving.describe import DRAWINGS, VERSION, Agent, instructions, tool_list
from dict_machine.serving.dialogs import APPROVAL_FORM, meaning_of_answer, question_for
from dict_machine.serving.transports import Workers
from dict_machine.session import Session, history_of, observe
from ledger import Ledger, LedgerError, os_user, printable, shorten

SESSION_VIEWS = {"state": "A session's state.", "history": "Every attempt in a session."}
INVALID_PARAMS, INTERNAL_ERROR, RESOURCE_NOT_FOUND = -32602, -32603, -32002
MAX_CONNECTIONS = 100_000  # whose current session is remembered
MAX_QUESTIONS = 100  # that have been put to a client, and not answered
FIRST_PROGRESS_SECONDS = 0.1  # and then each second


class Settings(NamedTuple):
    on_stdio: bool
    strict_errors: bool  # Whether every refusal sets isError.
    per_action: bool  # Whether each action is a tool, in place of `step`.
    may_ask: bool  # Whether to put a request for approval to the client's user.


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


def call_tool(agent: Agent, call: ToolCall, gate: Gate) -> Reply:
    if gate.caller.per_action and call.name in agent.machine.actions:
        return gate.step(call.name, call.arguments)
    if call.name in agent.tools:
        return gate.use(agent.tools[call.name], **call.arguments)
    reply: Reply = getattr(gate, call.name)(**call.arguments)
    return reply


def session_view(name: str | None, view: str, gate: Gate) -> Any:
    """The state, next actions or history of a session, or of the current one."""
    name = name or gate.current
    history = history_of(gate.ledger, name) if name else []
    if view == "history":
        return list(map(history_item, history))
    session = observe(gate.machine, gate.ledger, history) if history else Session(gate.machine, "")
    if view == "next":
        return open_actions(ways_on(session))
    return session.state


def prompt_text(prompt: Callable[[], str]) -> str:
    with agents_code(f"The prompt '{prompt.__name__}'"):
        return prompt()


def question_about(seq: int, gate: Gate) -> str | None:
    try:
        session = check_waiting(gate.machine, gate.ledger, seq)
    except (Refusal, LedgerError):  # Somebody was quicker, or the next call will say what is wrong.
        return None
    return question_for(gate.caller.client, session.request or {}, session.state)


def remember(table: dict[str, Any], key: str, value: Any, most: int) -> None:
    """Keep a value as the newest, and forget the oldest if there are too many."""
    table.pop(key, None)
    table[key] = value
    if len(table) > most:
        del table[next(iter(table))]


def has_connection(context: Any) -> bool:
    """Whether the client began with `initialize`. From 2026-07-28, each request stands alone."""
    return bool(context.protocol_version < "2026-07-28")


def sdk_result(kind: str, **fields: Any) -> Any:
    """One of the SDK's results, which fills in what each protocol version needs."""
    from mcp import types

    return getattr(types, f"{kind}Result").model_validate(fields)


def protocol_error(code: int, message: str) -> Exception:
    from mcp import MCPError

    return MCPError(code, excerpt(message))


class Handlers:
    """One method for each kind of MCP request."""

    def __init__(self, agent: Agent, ledger: Ledger, settings: Settings, workers: Workers) -> None:
        self.agent, self.machine, self.settings = agent, agent.machine, settings
        self.ledger, self.workers = SharedLedger(ledger), workers
        keeps_session = settings.per_action and settings.on_stdio
        self.tools = {t["name"]: t for t in tool_list(agent, settings.per_action, keeps_session)}
        self.callers: dict[str, Caller] = {}  # By connection, the longest idle first.
        self.asked: dict[str, tuple[ToolCall, Reply]] = {}  # By the token that an answer brings.

    def caller_of(self, context: Any) -> Caller:
        connection, remembers = "stdio", has_connection(context) or self.settings.per_action
        if not self.settings.on_stdio:
            connection = (
                context.request.headers.get("mcp-session-id") if has_connection(context) else ""
            )
            remembers = bool(connection)
        caller = self.callers.get(connection) or Caller(per_action=self.settings.per_action)
        hello = context.session.client_params
        caller.client = shorten(printable(hello.client_info.name[:50]), 40) if hello else ""
        caller.stateless = not remembers
        if connection:
            remember(self.callers, connection, caller, MAX_CONNECTIONS)
        return caller

    def gate_on(self, ledger: Ledger, caller: Caller) -> Gate:
        gate = Gate(self.machine, ledger)
        gate.caller = caller
        return gate

    def alone(self, caller: Caller, work: Callable[[Gate], Any]) -> Any:
        """Work on a connection of its own, which no other caller's wait for a lock holds up."""
        with closing(Ledger(self.ledger.path, self.ledger.key)) as ledger:
            return work(self.gate_on(ledger, caller))

    def together(self, caller: Caller, work: Callable[[Gate], Reply]) -> Reply:
        """Work that writes, and may share its commit."""
        reply = work(gate := self.gate_on(self.ledger, caller))
        if self.ledger.failed_in_company and not gate.ran:
            reply = self.alone(caller, work)
        return reply

    async def result_of(self, work: Callable[..., Any], *arguments: Any) -> Any:
        import asyncio

        return await asyncio.wrap_future(self.workers.submit(partial(work, *arguments)))

    # Tools

    async def list_tools(self, context: Any, params: Any) -> Any:
        return sdk_result("ListTools", tools=list(self.tools.values()))

    async def call_tool(self, context: Any, params: Any) -> Any:
        call, caller = ToolCall(params.name, params.arguments or {}), self.caller_of(context)
        if call.name not in self.tools:
            known = ", ".join(self.tools)
            raise protocol_error(INVALID_PARAMS, f"The tools are {known}; not {call.name!r}.")
        asked_about, reply = self.asked.pop(params.request_state, (None, {}))
        if asked_about == call:  # From 2026-07-28, the client calls again with the answer.
            answer = (params.input_responses or {}).get("approval")
            return self.tool_result(await self.go_on(context, caller, call, reply, answer))
        reply = await self.reply_to(context, caller, call)
        if reply.get("error") == "awaiting_approval" and self.can_ask(context, call):
            return await self.ask(context, caller, call, reply)
        return self.tool_result(reply)

    async def reply_to(self, context: Any, caller: Caller, call: ToolCall) -> Any:
        import asyncio

        action = call.arguments.get("action") if call.name == "step" else call.name
        if not (isinstance(action, str) and action in self.machine.effects):
            place = self.alone if call.name == "get_session" else self.together
            return await self.result_of(place, caller, partial(call_tool, self.agent, call))
        announced = Event()  # Until then, no later call may move the caller's current session.

        def work(gate: Gate) -> Reply:
            gate.on_announced = announced.set
            return call_tool(self.agent, call, gate)

        # If this request is cancelled, the effect still ends on its thread, and is recorded.
        job = partial(self.together, caller, work)
        effect = asyncio.wrap_future(self.workers.submit(job, announced))
        for seconds in count():
            await asyncio.wait([effect], timeout=1 if seconds else FIRST_PROGRESS_SECONDS)
            if effect.done():
                break
            await context.session.report_progress(seconds, message=f"{action}: {seconds} s")
        return effect.result()

    def tool_result(self, reply: Reply) -> Any:
        # A refusal is the gate at work, not a failure: some clients give up on isError.
        failed = reply.get("error") in ("action_error", "ledger_error", "in_doubt")
        # Some clients show the model only the text, and some only the structure.
        text = json.dumps(reply, ensure_ascii=False, separators=(",", ":"))
        return sdk_result(
            "CallTool",
            content=[{"type": "text", "text": text}],
            structuredContent=reply,
            isError=failed or (self.settings.strict_errors and "error" in reply),
        )

    # Asking the client's user for an approval

    def can_ask(self, context: Any, call: ToolCall) -> bool:
        """Over HTTP we never do: the caller holds the only credential, and could answer itself."""
        from mcp.types import ClientCapabilities

        forms = ClientCapabilities.model_validate({"elicitation": {"form": {}}})
        wanted = self.settings.on_stdio and self.settings.may_ask
        is_step = call.name not in self.agent.tools
        return wanted and is_step and context.session.check_client_capability(forms)

    async def ask(self, context: Any, caller: Caller, call: ToolCall, waiting: Reply) -> Any:
        from mcp import MCPError

        work = partial(question_about, waiting["approval"])
        if (question := await self.result_of(self.alone, caller, work)) is None:
            return self.tool_result(waiting)
        if not has_connection(context):
            remember(self.asked, token := os.urandom(16).hex(), (call, waiting), MAX_QUESTIONS)
            form = {"mode": "form", "message": question, "requestedSchema": APPROVAL_FORM}
            requests = {"approval": {"method": "elicitation/create", "params": form}}
            return sdk_result("InputRequired", inputRequests=requests, requestState=token)
        try:
            answer = await context.session.elicit_form(question, APPROVAL_FORM, context.request_id)
        except (MCPError, ValueError):
            answer = None
        return self.tool_result(await self.go_on(context, caller, call, waiting, answer))

    async def go_on(
        self, context: Any, caller: Caller, call: ToolCall, waiting: Reply, answer: Any
    ) -> Any:
        """Record the person's answer, if there was one, and make the call again."""
        said = getattr(answer, "action", "cancel"), getattr(answer, "content", None)
        if (approves := meaning_of_answer(caller.client, *said)) is None:
            return waiting
        by = f"{os_user()} in {caller.client or 'the client'}"
        decide = partial(Gate.approve if approves else Gate.reject, seq=waiting["approval"], by=by)
        decision = await self.result_of(self.together, caller, decide)
        if "error" in decision and not approves:  # It came too late, but a no must run nothing.
            hint = "The person said no. Tell the user, and stop."
            return decision | {"session": waiting["session"], "next_hint": hint}
        call = call._replace(arguments=call.arguments | {"session": waiting["session"]})
        return await self.reply_to(context, caller, call)

    # Resources and prompts

    async def list_resources(self, context: Any, params: Any) -> Any:
        resources = [
            {"uri": f"{self.machine.name}://{path}", "name": path}
            | {"mimeType": kind, "description": about}
            for path, (_, kind, about) in DRAWINGS.items()
        ]
        return sdk_result("ListResources", resources=resources)

    async def list_templates(self, context: Any, params: Any) -> Any:
        templates = [
            {"uriTemplate": f"{self.machine.name}://sessions/{{session}}/{view}", "name": view}
            | {"mimeType": "application/json", "description": about}
            for view, about in SESSION_VIEWS.items()
        ]
        return sdk_result("ListResourceTemplates", resourceTemplates=templates)

    async def read_resource(self, context: Any, params: Any) -> Any:
        kind, text = await self.resource(context, str(params.uri))
        content = {"uri": params.uri, "mimeType": kind, "text": text}
        return sdk_result("ReadResource", contents=[content])

    async def resource(self, context: Any, uri: str) -> tuple[str, str]:
        """A resource's MIME type and text. The theodosia:// ones are for that server's clients."""
        scheme, _, path = uri.partition("://")
        not_found = RESOURCE_NOT_FOUND if has_connection(context) else INVALID_PARAMS
        if scheme in (self.machine.name, "theodosia") and path in DRAWINGS:
            draw, kind, _ = DRAWINGS[path]
            return kind, draw(self.machine)
        caller = self.caller_of(context)
        match [scheme, *path.split("/")]:
            case [self.machine.name, "sessions", session, "state" | "history" as view] if session:
                pass
            case ["theodosia", "state" | "next" | "history" as view] if not caller.stateless:
                session = ""
            case ["theodosia", "state" | "next" | "history"]:
                advice = f"Read {self.machine.name}://sessions/SESSION/state, or call get_session."
                raise protocol_error(not_found, f"There is no current session here. {advice}")
            case _:
                raise protocol_error(not_found, f"There is no resource {uri!r}.")
        try:
            value = await self.result_of(self.alone, caller, partial(session_view, session, view))
        except Refusal as error:
            raise protocol_error(not_found, str(error)) from None
        except LedgerError as error:
            raise protocol_error(INTERNAL_ERROR, str(error)) from None
        return "application/json", json.dumps(value)

    async def list_prompts(self, context: Any, params: Any) -> Any:
        prompts = [
            {"name": name, "description": inspect.getdoc(prompt)}
            for name, prompt in self.agent.prompts.items()
        ]
        return sdk_result("ListPrompts", prompts=prompts)

    async def get_prompt(self, context: Any, params: Any) -> Any:
        if params.name not in self.agent.prompts:
            raise protocol_error(INVALID_PARAMS, f"There is no prompt {params.name!r}.")
        try:
            text = await self.result_of(prompt_text, self.agent.prompts[params.name])
        except Refusal as error:
            raise protocol_error(INTERNAL_ERROR, str(error)) from None
        content = {"type": "text", "text": text}
        return sdk_result("GetPrompt", messages=[{"role": "user", "content": content}])


def build_server(agent: Agent, ledger: Ledger, settings: Settings, workers: Workers) -> Any:
    gc.disable()  # The SDK makes many objects that live for good. Not sweeping them saves a fifth.
    try:
        from mcp.server import Server
    finally:
        gc.freeze()
        gc.enable()
    handlers = Handlers(agent, ledger, settings, workers)
    server = Server(
        agent.machine.name,
        version=VERSION,
        instructions=instructions(agent.machine, settings.per_action),
        on_list_tools=handlers.list_tools,
        on_call_tool=handlers.call_tool,
        on_list_resources=handlers.list_resources,
        on_list_resource_templates=handlers.list_templates,
        on_read_resource=handlers.read_resource,
        on_list_prompts=handlers.list_prompts,
        on_get_prompt=handlers.get_prompt,
    )
    # The SDK's tracing costs time on every call. It calls this attribute provisional.
    with suppress(AttributeError):
        server.middleware.clear()
    return server
