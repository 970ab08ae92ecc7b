"""MCP's requests, each passed to a Gate. Nothing here decides what a workflow allows.

The SDK is slow to import, so it is imported only where it is used.
"""

import gc
import inspect
import json
import os
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import partial
from itertools import count
from threading import Event
from typing import Any, NamedTuple

from dict_machine.approvals import check_decidable
from dict_machine.callers import Caller, Default, usual_sessions
from dict_machine.calls import Attempt
from dict_machine.errors import Cancelled, Refusal, agents_code, excerpt, refusal
from dict_machine.gate import Gate, Terms
from dict_machine.machine import QUICK_KINDS, Reply
from dict_machine.replies import history_item, refused_reply, seen_by, shown_state
from dict_machine.rules import open_actions
from dict_machine.serving.commits import SharedLedger
from dict_machine.serving.crowd import Crowd
from dict_machine.serving.describe import DRAWINGS, VERSION, Agent, instructions, tool_list
from dict_machine.serving.dialogs import APPROVAL_FORM, meaning_of_answer, question_for
from dict_machine.serving.notices import Notices
from dict_machine.serving.tokens import CALLERS_NAME
from dict_machine.serving.transports import Workers
from dict_machine.session import Session
from ledger import Entry, Ledger, LedgerError, os_user, printable, shorten

SESSION_VIEWS = {"state": "A session's state.", "history": "Every attempt in a session."}
INVALID_PARAMS, INTERNAL_ERROR, RESOURCE_NOT_FOUND = -32602, -32603, -32002
FAILURES = ("action_error", "service_error", "unavailable", "ledger_error", "in_doubt")
MAX_CONNECTIONS = 100_000  # whose current session is remembered
MAX_QUESTIONS = 100  # that have been put to a client, and not answered
BRIEF_WAIT_SECONDS = 0.005  # for which the event loop may stand still, and hear no cancellation
FIRST_PROGRESS_SECONDS = 0.1  # and then each second
# With Python's default, a busy server spends a tenth of its time sweeping for garbage.
OBJECTS_BETWEEN_SWEEPS = 20_000


class Settings(NamedTuple):
    on_stdio: bool
    strict_errors: bool  # Whether every refusal sets isError.
    per_action: bool  # Whether each action is a tool, in place of `step`.
    may_ask: bool  # Whether to put a request for approval to the client's user.
    on_wait: Sequence[str] = ()  # The command that tells a person of a request or a doubt.
    typed_command: Callable[[str], str] = str  # A command's words, as a person must type them.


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
    names = [name] if name else usual_sessions(gate.machine, gate.ledger, gate.caller)
    if len(names) > 1:
        raise Refusal("This connection has several unfinished sessions. Call get_session.")
    session, history = Session(gate.machine), list[Entry]()
    if names:
        session, history = seen_by(gate.caller, gate.machine, gate.ledger, names[0])
    if view == "history":
        return list(map(history_item, history))
    if view == "next":
        return open_actions(session)
    return shown_state(session)


def prompt_text(prompt: Callable[[], str]) -> str:
    with agents_code(f"The prompt '{prompt.__name__}'"):
        return prompt()


def question_about(seq: int, gate: Gate) -> str | None:
    try:
        session, request = check_decidable(gate.machine, gate.ledger, seq, approves=True)
    except (Refusal, LedgerError):  # Somebody was quicker, or the next call will say what is wrong.
        return None
    return question_for(gate.caller.client, request, session.state)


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


async def with_progress_reports(context: Any, action: str, running: Any) -> Any:
    import asyncio

    for seconds in count():
        await asyncio.wait([running], timeout=1 if seconds else FIRST_PROGRESS_SECONDS)
        if running.done():
            break
        await context.session.report_progress(seconds, message=f"{action}: {seconds} s")
    return running.result()


class Handlers:
    """One method for each kind of MCP request."""

    def __init__(self, agent: Agent, ledger: Ledger, settings: Settings, workers: Workers) -> None:
        self.agent, self.machine, self.settings = agent, agent.machine, settings
        self.ledger, self.workers = SharedLedger(ledger), workers
        # With tools of its own, an agent may give one connection several sessions to choose from.
        keeps_session = settings.on_stdio and not (self.machine.acts or agent.tools)
        keeps_session = keeps_session and settings.per_action
        self.tools = {t["name"]: t for t in tool_list(agent, settings.per_action, keeps_session)}
        self.crowd = Crowd(self.machine, self.ledger, workers)
        self.notices = Notices(self.machine, ledger, settings.on_wait)
        self.callers: dict[str, Caller] = {}  # By connection, the longest idle first.
        self.asked: dict[str, tuple[ToolCall, Reply]] = {}  # By the token that an answer brings.

    def caller_of(self, context: Any) -> Caller:
        connection, name = "stdio", None
        if not self.settings.on_stdio:
            name = context.request.scope.get(CALLERS_NAME)
            header = has_connection(context) and context.request.headers.get("mcp-session-id")
            connection = f"{name} {header}" if header else ""
        caller = self.callers.get(connection) or Caller(per_action=self.settings.per_action)
        caller.name, caller.command = name, self.settings.typed_command
        hello = context.session.client_params
        caller.client = shorten(printable(hello.client_info.name[:50]), 40) if hello else ""
        caller.default = self.default_for(context, bool(connection))
        if connection:
            remember(self.callers, connection, caller, MAX_CONNECTIONS)
        return caller

    def default_for(self, context: Any, is_remembered: bool) -> Default:
        """A subagent shares its parent's connection, so a machine that acts keeps no session."""
        if self.machine.acts or not is_remembered:
            return "none"
        return "only" if has_connection(context) or self.settings.per_action else "none"

    def alone(self, caller: Caller, work: Callable[[Gate], Any]) -> Any:
        """Work on a connection of its own, which no other caller's wait for a lock holds up."""
        with closing(Ledger(self.ledger.path, self.ledger.key)) as ledger:
            return work(Gate(self.machine, ledger, caller))

    def together(self, caller: Caller, work: Callable[[Gate], Reply]) -> Reply:
        """Work that writes, and may share its commit."""
        reply = work(Gate(self.machine, self.ledger, caller))
        # An effect that has begun is never a ledger_error, so this runs none a second time.
        if reply.get("error") == "ledger_error" and self.ledger.failed_in_company:
            reply = self.alone(caller, work)
        self.notices.after(reply)
        return reply

    async def result_of(self, work: Callable[..., Any], *arguments: Any) -> Any:
        import asyncio

        future = self.workers.submit(partial(work, *arguments))
        if self.settings.on_stdio:  # Calls take turns, and to wait here saves waking the loop.
            with suppress(TimeoutError):
                return future.result(BRIEF_WAIT_SECONDS)
        return await asyncio.wrap_future(future)

    # Tools

    async def list_tools(self, context: Any, params: Any) -> Any:
        return sdk_result("ListTools", tools=list(self.tools.values()))

    async def call_tool(self, context: Any, params: Any) -> Any:
        call, caller = ToolCall(params.name, params.arguments or {}), self.caller_of(context)
        if call.name not in self.tools:
            known = ", ".join(self.tools)
            raise protocol_error(INVALID_PARAMS, f"The tools are {known}; not {call.name!r}.")
        if params.request_state is not None:  # From 2026-07-28, an answer comes as a second call.
            return self.tool_result(await self.answered(context, caller, call, params))
        reply = await self.reply_to(context, caller, call)
        if reply.get("error") == "awaiting_approval" and self.can_ask(context, call):
            return await self.ask(context, caller, call, reply)
        return self.tool_result(reply)

    async def reply_to(
        self, context: Any, caller: Caller, call: ToolCall, approval: int | None = None
    ) -> Any:
        import asyncio

        admitted, cancelled = Event(), Event()

        def check_wanted() -> None:
            if cancelled.is_set():
                raise Cancelled

        def work(gate: Gate) -> Reply:
            gate.terms = Terms(check_wanted, admitted.set, approval)
            try:
                return call_tool(self.agent, call, gate)
            except Cancelled:
                return {}

        job = partial(self.alone if call.name == "get_session" else self.together, caller, work)
        action = call.arguments.get("action") if call.name == "step" else call.name
        try:
            if self.can_join_the_crowd(call, str(action)):
                attempt = Attempt(action, {}, call.arguments.get("session"))
                reply = await self.crowd.join(caller, attempt, work)
                if reply is not None:
                    return reply
            if self.machine.kinds.get(str(action), "plain") in QUICK_KINDS:
                return await self.result_of(job)
            # Until it is admitted, no later call may overtake it.
            slow = asyncio.wrap_future(self.workers.submit(job, admitted))
            return await with_progress_reports(context, str(action), slow)
        finally:
            cancelled.set()  # Once its intent is on disk, an action ends and is recorded anyway.

    def can_join_the_crowd(self, call: ToolCall, action: str) -> bool:
        """Only what a tool could take, since the crowd's calls share one transaction too."""
        machine = self.machine
        if self.settings.on_stdio or call.name == "get_session" or call.name in self.agent.tools:
            return False
        only_computes = machine.kinds.get(action, "plain") in QUICK_KINDS
        return only_computes and action not in machine.approvals and action not in machine.keyed

    def tool_result(self, reply: Reply) -> Any:
        # A refusal is the gate at work, not a failure: some clients give up on isError.
        failed = reply.get("error") in FAILURES
        blocks = reply.pop("output_blocks", [])
        # Some clients show the model only the text, and some only the structure.
        text = json.dumps(reply, ensure_ascii=False, separators=(",", ":"))
        result = {
            "content": [{"type": "text", "text": text}, *blocks],
            "isError": failed or (self.settings.strict_errors and "error" in reply),
        }
        if not blocks:  # Beside a structure, Codex would show the model no block.
            result["structuredContent"] = reply
        try:
            return sdk_result("CallTool", **result)
        except ValueError:  # The step is on record, so its reply must still arrive.
            if not blocks:
                raise
            note = "The action gave content blocks that MCP does not allow, and they are left out."
            return self.tool_result(reply | {"output_note": note})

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

    async def answered(self, context: Any, caller: Caller, call: ToolCall, params: Any) -> Any:
        asked_about, waiting = self.asked.pop(params.request_state, (None, {}))
        if asked_about != call:
            why = (
                "This answers no question that this server has open for that call, so nothing ran."
            )
            return refused_reply(caller, call.name, refusal("not_waiting", why), None, None)
        answer = (params.input_responses or {}).get("approval")
        return await self.go_on(context, caller, call, waiting, answer)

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
        if "error" in decision:  # The answer came too late, and is not for what stands there now.
            hint = (
                "Nothing ran on this answer. Tell the user. get_session shows where things stand."
            )
            return decision | {"session": waiting["session"], "next_hint": hint}
        call = call._replace(arguments=call.arguments | {"session": waiting["session"]})
        return await self.reply_to(context, caller, call, waiting["approval"])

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
            case ["theodosia", "state" | "next" | "history" as view] if caller.default != "none":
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
    gc.set_threshold(OBJECTS_BETWEEN_SWEEPS)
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
