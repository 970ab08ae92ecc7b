"""Serve a machine over MCP: describe it to the model, and pass each call to a Gate.

Nothing here decides anything. The SDK is slow to import, so it is imported only where it is used.

Part of coffee-agents 0.1.0. SPDX-License-Identifier: Apache-2.0
"""

import gc
import hmac
import inspect
import json
import re
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import closing, redirect_stdout
from functools import cached_property
from typing import Any, NamedTuple

from dict_machine.gate import START, Gate, Machine, Reply, history_item
from dict_machine.inputs import (
    Refusal,
    Schema,
    bounds_text,
    excerpt,
    input_schemas,
    required_inputs,
    shown_schemas,
)
from dict_machine.viewer import mermaid_text
from ledger import Ledger, LedgerError, trusted, warn

__all__: list[str] = []

VERSION = "0.1.0"


class Agent(NamedTuple):
    """A machine, with what its author serves beside it."""

    machine: Machine
    tools: dict[str, Callable[..., Reply]]
    prompts: dict[str, Callable[[], str]]


# ---- Drawing the graph ---------------------------------------------------------------------------

MERMAID_WORDS = "as|class|classdef|click|default|direction|end|hide|href|note|scale|state|style"


def graph_text(machine: Machine) -> str:
    lines = []
    for source, targets in machine.edges.items():
        ways = [f"{to} (if {guard.__name__})" if guard else to for to, guard in targets.items()]
        lines.append(f"{source} -> {', '.join(ways)}" if ways else f"{source}: terminal")
    return "\n".join(lines)


def graph_mermaid(machine: Machine) -> str:
    lines, ids = ["stateDiagram-v2"], {START: "[*]"}
    for number, name in enumerate(machine.actions):
        if name.isascii() and not re.fullmatch(MERMAID_WORDS, name.lower()):
            ids[name] = name
        else:
            ids[name] = f"action__{number}"
            lines.append(f'    state "{mermaid_text(name)}" as {ids[name]}')
    for source, targets in machine.edges.items():
        for target, guard in targets.items():
            label = f": if {mermaid_text(guard.__name__)}" if guard else ""
            lines.append(f"    {ids[source]} --> {ids[target]}{label}")
        if not targets:
            lines.append(f"    {ids[source]} --> [*]")
    return "\n".join(lines)


def graph_dot(machine: Machine) -> str:
    lines = [f'digraph "{machine.name}" {{', f'    "{START}" [shape=point];']
    for source, targets in machine.edges.items():
        for target, guard in targets.items():
            label = f' [label="if {guard.__name__}"]' if guard else ""
            lines.append(f'    "{source}" -> "{target}"{label};')
        if not targets:
            lines.append(f'    "{source}" [peripheries=2];')
    return "\n".join([*lines, "}"])


def graph_json(machine: Machine) -> str:
    actions = [
        {
            "name": name,
            "description": inspect.getdoc(machine.actions[name]) or "",
            "required_inputs": required_inputs(schemas),
            "optional_inputs": [key for key in schemas if "default" in schemas[key]],
            "inputs": shown_schemas(schemas),
            "irreversible": name in machine.irreversible,
            "terminal": not machine.edges[name],
        }
        for name, schemas in machine.schemas.items()
    ]
    transitions = [
        {"from": source, "to": target, "condition": guard.__name__ if guard else None}
        for source in machine.actions
        for target, guard in machine.edges[source].items()
    ]
    first = list(machine.edges[START])
    about = {"name": machine.name, "entrypoint": first[0], "first_actions": first}
    return json.dumps(about | {"actions": actions, "transitions": transitions})


DRAWINGS = {
    "graph": (graph_json, "application/json", "The actions, their inputs and the edges."),
    "graph/mermaid": (graph_mermaid, "text/plain", "The graph in Mermaid."),
    "graph/dot": (graph_dot, "text/vnd.graphviz", "The graph in Graphviz's DOT."),
}


# ---- What the model reads ------------------------------------------------------------------------
#
# Clients drop or reject much of JSON Schema, so the schemas are plain and the limits are in words.

INSTRUCTIONS = """\
This server enforces a workflow, and records every attempt.
1. Call step with one action and its inputs. The first action is {first}.
2. Each reply gives a session and valid_next_actions. Pass that session to every later call, and \
choose from those actions, until none is left.
3. A reply with an error changed nothing. Read its message and next_hint; do not repeat the call.
4. get_session finds or resumes a session, reset_session starts a new one, and fork_at goes back \
to an earlier step."""


def type_text(schema: Schema) -> str:
    if "enum" in schema:
        return "|".join(map(str, schema["enum"]))
    kind = f"list of {type_text(schema['items'])}" if "items" in schema else schema["type"]
    return ", ".join(filter(None, [kind, bounds_text(schema)]))


def input_text(schema: Schema) -> str:
    default = f", default {json.dumps(schema['default'])}" if "default" in schema else ""
    about = f" - {schema['description']}" if "description" in schema else ""
    return type_text(schema) + default + about


def signature_text(machine: Machine, action: str) -> str:
    inputs = (f"{name}: {input_text(schema)}" for name, schema in machine.schemas[action].items())
    return f"{action}({'; '.join(inputs)})"


def action_text(machine: Machine, action: str) -> str:
    about = (inspect.getdoc(machine.actions[action]) or "").split()
    if action in machine.irreversible:
        about.append("Irreversible.")
    return " ".join(["-", signature_text(machine, action), *about])


def plain_schema(schema: Schema) -> Schema:
    items = {"items": plain_schema(schema["items"])} if "items" in schema else {}
    return {"type": schema["type"], "description": input_text(schema), **items}


def tool_entry(
    name: str, about: str, properties: Schema, required: Sequence[str] = ()
) -> dict[str, Any]:
    return {
        "name": name,
        "description": about,
        "inputSchema": {"type": "object", "properties": properties, "required": list(required)},
        "annotations": {
            "readOnlyHint": name == "get_session",
            "destructiveHint": False,  # The ledger only ever grows.
            "openWorldHint": False,
        },
    }


def tool_list(agent: Agent) -> list[dict[str, Any]]:
    machine = agent.machine
    session = {"session": {"type": "string", "description": "The session of an earlier reply."}}
    step = {
        "action": {"type": "string", "enum": list(machine.actions)},
        "inputs": {
            "type": "object",
            "description": "The action's inputs, by name.",
            "additionalProperties": True,
        },
        **session,
        "idempotency_key": {
            "type": "string",
            "description": "Optional. A text unique to this step, at most 200 characters. A retry"
            " with the same key gets the same answer, and does nothing twice.",
        },
    }
    about_step = [
        "Take one step of the workflow. A step that is not allowed now is refused, and the reply"
        " says what is. The actions:",
        *(action_text(machine, action) for action in machine.actions),
        "Their order:",
        graph_text(machine),
    ]
    seq = {"type": "integer", "description": "The seq of an accepted step."}
    tools = [
        tool_entry("step", "\n".join(about_step), step, ["action"]),
        tool_entry("get_session", Gate.get_session.__doc__ or "", session),
        tool_entry("reset_session", Gate.reset_session.__doc__ or "", session),
        tool_entry(
            "fork_at", Gate.fork_at.__doc__ or "", {"sequence_id": seq, **session}, ["sequence_id"]
        ),
    ]
    for name, tool in agent.tools.items():
        schemas = input_schemas(tool)
        properties = {key: plain_schema(schema) for key, schema in schemas.items()}
        about = inspect.getdoc(tool) or ""
        tools.append(tool_entry(name, about, properties, required_inputs(schemas)))
    return tools


# ---- Answering requests --------------------------------------------------------------------------

GATE_TOOLS = ("step", "get_session", "reset_session", "fork_at")
SESSION_VIEWS = {"state": "A session's state.", "history": "Every attempt in a session."}
INVALID_PARAMS, INTERNAL_ERROR, RESOURCE_NOT_FOUND = -32602, -32603, -32002
MAX_CONNECTIONS = 100_000  # whose current session is remembered
MAX_WORKERS = 500


def call_tool(agent: Agent, gate: Gate, name: str, arguments: dict[str, Any]) -> Reply:
    arguments.pop("wait_for_previous", None)  # Gemini CLI adds this to any call.
    if name in agent.tools:
        return gate.use(agent.tools[name], **arguments)
    reply: Reply = getattr(gate, name)(**arguments)
    return reply


def session_view(gate: Gate, session: str | None, view: str) -> Any:
    """The state, next actions or history of a session, or of the current one."""
    reply = gate.get_session(session)
    if "error" in reply:
        raise (LedgerError if reply["error"] == "ledger_error" else Refusal)(reply["message"])
    if view == "history":
        history = gate.ledger.history(reply["session"]) if reply["session"] else []
        return [history_item(trusted(entry)) for entry in history]
    if view == "next":
        return reply["valid_next_actions"]
    return reply.get("state", gate.machine.initial)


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

    def __init__(self, agent: Agent, ledger: Ledger, strict_errors: bool) -> None:
        self.agent, self.machine, self.ledger = agent, agent.machine, ledger
        self.strict_errors = strict_errors
        self.tools = tool_list(agent)
        self.current: dict[str, str] = {}  # Each connection's session, the longest idle first.

    @cached_property
    def workers(self) -> Any:
        import anyio

        return anyio.CapacityLimiter(MAX_WORKERS)

    async def at_gate(self, context: Any, work: Callable[[Gate], Any], moves: bool = True) -> Any:
        """Do some work at this caller's gate. If it `moves`, remember the session that it used."""
        import anyio

        connection = None
        if has_connection(context):
            request = context.request
            connection = "stdio" if request is None else request.headers.get("mcp-session-id")
        current = self.current.get(connection or "")
        if context.request is None:
            gate = Gate(self.machine, self.ledger, current)
            answer = work(gate)
        else:  # Over HTTP, a client that waits for a lock must not hold up the others.
            with closing(Ledger(self.ledger.path, self.ledger.key)) as ledger:
                gate = Gate(self.machine, ledger, current)
                answer = await anyio.to_thread.run_sync(work, gate, limiter=self.workers)
        if moves and connection and gate.current:
            self.current.pop(connection, None)
            self.current[connection] = gate.current
            if len(self.current) > MAX_CONNECTIONS:
                del self.current[next(iter(self.current))]
        return answer

    async def list_tools(self, context: Any, params: Any) -> Any:
        return sdk_result("ListTools", tools=self.tools)

    async def call_tool(self, context: Any, params: Any) -> Any:
        name, arguments = params.name, dict(params.arguments or {})
        if name not in GATE_TOOLS and name not in self.agent.tools:
            known = ", ".join([*GATE_TOOLS, *self.agent.tools])
            raise protocol_error(INVALID_PARAMS, f"The tools are {known}; not {name!r}.")
        reply = await self.at_gate(
            context, lambda gate: call_tool(self.agent, gate, name, arguments)
        )
        # A refusal is the gate at work, not a failure: some clients give up on isError.
        failed = reply.get("error") in ("action_error", "ledger_error")
        # Some clients show the model only the text, and some only the structure.
        text = json.dumps(reply, ensure_ascii=False, separators=(",", ":"))
        return sdk_result(
            "CallTool",
            content=[{"type": "text", "text": text}],
            structuredContent=reply,
            isError=failed or (self.strict_errors and "error" in reply),
        )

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
        match [scheme, *path.split("/")]:
            case [self.machine.name, "sessions", session, "state" | "history" as view] if session:
                pass
            case ["theodosia", "state" | "next" | "history" as view]:
                session = ""
            case _:
                raise protocol_error(not_found, f"There is no resource {uri!r}.")
        try:
            value = await self.at_gate(
                context, lambda gate: session_view(gate, session, view), moves=False
            )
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
        content = {"type": "text", "text": self.agent.prompts[params.name]()}
        return sdk_result("GetPrompt", messages=[{"role": "user", "content": content}])


def build_server(agent: Agent, ledger: Ledger, strict_errors: bool) -> Any:
    gc.disable()  # The SDK makes many objects that live for good. Not sweeping them saves a fifth.
    try:
        from mcp.server import Server
    finally:
        gc.freeze()
        gc.enable()
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # All that was answered is on disk: just stop.
    machine, handlers = agent.machine, Handlers(agent, ledger, strict_errors)
    procedure = INSTRUCTIONS.format(first=" or ".join(machine.edges[START]))
    server = Server(
        machine.name,
        version=VERSION,
        instructions=f"{machine.description}\n{procedure}".strip(),
        on_list_tools=handlers.list_tools,
        on_call_tool=handlers.call_tool,
        on_list_resources=handlers.list_resources,
        on_list_resource_templates=handlers.list_templates,
        on_read_resource=handlers.read_resource,
        on_list_prompts=handlers.list_prompts,
        on_get_prompt=handlers.get_prompt,
    )
    server.middleware.clear()  # The SDK's tracing costs time on every call, even with no exporter.
    return server


# ---- Transports ----------------------------------------------------------------------------------

LOOPBACK_NAMES = ["127.0.0.1", "localhost", "[::1]"]


def serve_stdio(server: Any) -> None:
    import anyio
    from mcp.server.stdio import stdio_server

    async def serve() -> None:
        async with stdio_server() as (reader, writer):
            with redirect_stdout(sys.stderr):  # What an action prints must miss the wire.
                await server.run(reader, writer, server.create_initialization_options())

    try:
        anyio.run(serve)
    except* BrokenPipeError:
        pass  # The client has gone.


def with_token(app: Any, token: str) -> Any:
    """An ASGI app that lets through only the requests that bear the token."""

    async def guarded(scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "lifespan":
            await app(scope, receive, send)
            return
        scheme, _, offered = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if scheme.lower() == b"bearer" and hmac.compare_digest(offered.strip(), token.encode()):
            await app(scope, receive, send)
            return
        headers = [(b"www-authenticate", b"Bearer"), (b"content-type", b"text/plain")]
        await send({"type": "http.response.start", "status": 401, "headers": headers})
        await send({"type": "http.response.body", "body": b"Send Authorization: Bearer TOKEN.\n"})

    return guarded


def serve_http(server: Any, host: str, port: int, token: str, more_names: Sequence[str]) -> None:
    import socket

    import uvicorn
    from mcp.server.transport_security import TransportSecuritySettings

    # A web page can reach a local port. Only the Host and Origin headers give it away.
    name = f"[{host}]" if ":" in host else host
    everywhere = host in ("0.0.0.0", "::")
    names = [*LOOPBACK_NAMES, socket.gethostname() if everywhere else name, *more_names]
    hosts = [known + any_port for known in names for any_port in ("", ":*")]
    origins = [f"{scheme}://{known}" for known in hosts for scheme in ("http", "https")]
    security = TransportSecuritySettings(allowed_hosts=hosts, allowed_origins=origins)
    app = server.streamable_http_app(json_response=True, transport_security=security)
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server((host, port), family=family, backlog=1024) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        warn(f"Serving {server.name} at http://{name}:{listener.getsockname()[1]}/mcp")
        if everywhere:
            warn(f"It answers to the names {', '.join(names)}. Add others with --allow-host.")
        config = uvicorn.Config(
            with_token(app, token) if token else app,
            log_level="warning",
            ws="none",
            timeout_graceful_shutdown=2,
        )
        uvicorn.Server(config).run([listener])
