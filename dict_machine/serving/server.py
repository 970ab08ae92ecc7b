"""A workflow as an MCP server: its tools, resources and prompts. The gate decides every call."""

import inspect
import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any

from dict_machine.callers import Caller
from dict_machine.errors import Refusal, catch_user_errors
from dict_machine.gate import Gate
from dict_machine.machine import EFFECT_KINDS, QUICK_KINDS, Reply
from dict_machine.replies import history_item, session_with_history, shown_state
from dict_machine.rules import open_actions
from dict_machine.serving.describe import DRAWINGS, Agent, instructions, tool_list
from dict_machine.serving.handlers import (
    INTERNAL_ERROR,
    INVALID_PARAMS,
    Handlers,
    Settings,
    ToolCall,
    has_connection,
    protocol_error,
    sdk_result,
)
from dict_machine.serving.transports import Workers
from dict_machine.session import Session
from ledger import Entry, Ledger, LedgerError

SESSION_VIEWS = {"state": "A session's state.", "history": "Every attempt in a session."}
RESOURCE_NOT_FOUND = -32002
compact_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode
FAILURES = ("action_error", "service_error", "unavailable", "ledger_error", "in_doubt")
FIRST_PROGRESS_SECONDS = 0.1  # and then each second


def call_tool(agent: Agent, call: ToolCall, gate: Gate) -> Reply:
    if gate.caller.per_action and call.name in agent.machine.actions:
        return gate.step(call.name, call.arguments)
    if call.name in agent.tools:
        return gate.use(agent.tools[call.name], **call.arguments)
    reply: Reply = getattr(gate, call.name)(**call.arguments)
    return reply


def session_view(name: str | None, view: str, gate: Gate) -> Any:
    """The state, next actions or history of a session, or of the current one."""
    names = [name] if name else gate.caller.usual_session_ids()
    if len(names) > 1:
        raise Refusal("This connection has several unfinished sessions. Call get_session.")
    session, history = Session(gate.machine), list[Entry]()
    if names:
        session, history = session_with_history(gate.caller, names[0])
    if view == "history":
        return list(map(history_item, history))
    if view == "next":
        return open_actions(session)
    return shown_state(session)


def prompt_text(prompt: Callable[[], str]) -> str:
    with catch_user_errors(f"The prompt '{prompt.__name__}'"):
        return prompt()


@contextmanager
def progress_reports(context: Any, subject: str) -> Iterator[None]:
    """Tell the client each second that its call is still open."""
    import asyncio

    async def report() -> None:
        await asyncio.sleep(FIRST_PROGRESS_SECONDS)
        for seconds in count():
            await context.session.report_progress(seconds + 1, message=f"{subject}: {seconds} s")
            await asyncio.sleep(1)

    reporting = asyncio.create_task(report())
    try:
        yield
    finally:
        reporting.cancel()


class WorkflowHandlers(Handlers):
    """One method for each kind of MCP request."""

    def __init__(self, agent: Agent, ledger: Ledger, settings: Settings, workers: Workers) -> None:
        super().__init__(agent, ledger, settings, workers)
        # With tools of its own, an agent may give one connection several sessions to choose from.
        keeps_session = settings.on_stdio and not (self.machine.acts or agent.tools)
        keeps_session = keeps_session and settings.per_action
        self.tools = {t["name"]: t for t in tool_list(agent, settings.per_action, keeps_session)}
        self.sends_progress = bool(self.machine.actions_of("read", *EFFECT_KINDS))

    def server_options(self) -> dict[str, Any]:
        return {
            "instructions": instructions(self.machine, self.settings.per_action),
            "on_list_tools": self.list_tools,
            "on_list_resources": self.list_resources,
            "on_list_resource_templates": self.list_templates,
            "on_read_resource": self.read_resource,
            "on_list_prompts": self.list_prompts,
            "on_get_prompt": self.get_prompt,
        }

    # ---- Tools -----------------------------------------------------------------------------------

    async def list_tools(self, context: Any, params: Any) -> Any:
        return sdk_result("ListTools", tools=list(self.tools.values()))

    async def try_call(
        self, context: Any, caller: Caller, call: ToolCall, waiting: Reply | None
    ) -> Reply:
        if call.name not in self.tools:
            known = ", ".join(self.tools)
            raise protocol_error(INVALID_PARAMS, f"The tools are {known}; not {call.name!r}.")
        if waiting:
            call = call._replace(arguments=call.arguments | {"session": waiting["session"]})
        work = partial(call_tool, self.agent, call)
        if call.name == "get_session":
            return await self.read_at_gate(caller, work)
        action = str(call.arguments.get("action") if call.name == "step" else call.name)
        if self.machine.kinds.get(action, "plain") in QUICK_KINDS:
            return await self.run_at_gate(caller, work, waiting, is_slow=False)
        with progress_reports(context, action):
            return await self.run_at_gate(caller, work, waiting, is_slow=True)

    def is_step(self, call: ToolCall) -> bool:
        return call.name not in self.agent.tools

    def tool_result(self, reply: Reply) -> Any:
        # A refusal is the gate at work, not a failure: some clients give up on isError.
        failed = reply.get("error") in FAILURES
        blocks = reply.pop("output_blocks", [])
        # Some clients show the model only the text, and some only the structure.
        text = compact_json(reply)
        result = {
            "content": [{"type": "text", "text": text}, *blocks],
            "isError": failed or (self.settings.strict_errors and "error" in reply),
        }
        if not blocks:  # Beside a structure, Codex would show the model no block.
            return result | {"structuredContent": reply, "resultType": "complete"}
        try:
            return sdk_result("CallTool", **result)
        except ValueError:  # The step is on record, so its reply must still arrive.
            note = "The action gave content blocks that MCP does not allow, and they are left out."
            return self.tool_result(reply | {"output_note": note})

    # ---- Resources and prompts -------------------------------------------------------------------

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
            value = await self.read_at_gate(caller, partial(session_view, session, view))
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
            text = await self.run_on_worker(partial(prompt_text, self.agent.prompts[params.name]))
        except Refusal as error:
            raise protocol_error(INTERNAL_ERROR, str(error)) from None
        content = {"type": "text", "text": text}
        return sdk_result("GetPrompt", messages=[{"role": "user", "content": content}])
