"""The command line that every agent gets from one call: run(MACHINE).

Part of coffee-agents 0.1.0. SPDX-License-Identifier: Apache-2.0
"""

import argparse
import ast
import builtins
import inspect
import json
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

from dict_machine.gate import (
    START,
    Gate,
    Guard,
    Machine,
    Reply,
    as_state,
    why_stranded,
)
from dict_machine.inputs import MachineError, example_inputs, input_schemas, nearest
from dict_machine.server import (
    GATE_TOOLS,
    VERSION,
    Agent,
    build_server,
    call_tool,
    graph_dot,
    graph_mermaid,
    graph_text,
    serve_http,
    serve_stdio,
    signature_text,
)
from dict_machine.viewer import add_ledger_commands, say_timeline
from ledger import (
    DIM,
    GREEN,
    RED,
    CommandError,
    Commands,
    Ledger,
    LedgerError,
    Options,
    add_command,
    brief,
    run_command_line,
    say,
    summarize,
    trusted,
    warn,
)

__all__ = ["run"]

Step = tuple[str, dict[str, Any]]  # an action and its inputs
DEMO_EXAMPLE = 'run(MACHINE, demo=[("first_action", {"an_input": 1}), ("next_action", {})])'
SDK_REQUIREMENT = "mcp>=2.4.1,<3"


# ---- serve, render, config -----------------------------------------------------------------------


def need_sdk() -> None:
    from importlib.util import find_spec

    if not find_spec("mcp_types"):  # It came with version 2.
        raise CommandError(f"This needs the MCP SDK, {SDK_REQUIREMENT}, in {sys.executable}.")


def is_loopback(host: str) -> bool:
    return bool(re.fullmatch(r"localhost|::1|127(\.[0-9]{1,3}){3}", host))


def port_option(text: str) -> int:
    if not (re.fullmatch("[0-9]{1,5}", text) and int(text) < 2**16):
        raise argparse.ArgumentTypeError("expected a port from 0 to 65535")
    return int(text)


def serve_command(ledger: Ledger, options: Options) -> None:
    """Serve the workflow to an MCP client."""
    setting = options.agent.machine.setting("TOKEN")
    token = os.environ.get(setting, "").strip()
    if options.transport == "http" and not token and not is_loopback(options.host):
        raise CommandError(f"To listen on '{options.host}', set {setting} to a long secret.")
    if options.transport == "http" and not token and options.allow_host:
        raise CommandError(f"To answer to other names, set {setting} to a long secret.")
    need_sdk()
    server = build_server(options.agent, ledger, options.strict_errors)
    if options.transport == "http":
        serve_http(server, options.host, options.port, token, options.allow_host)
    else:
        serve_stdio(server)


def render_command(ledger: Ledger, options: Options) -> None:
    """Draw the graph."""
    print(options.draw(options.agent.machine))


def json_entry(name: str, command: str, arguments: list[str]) -> str:
    return json.dumps({"mcpServers": {name: {"command": command, "args": arguments}}}, indent=2)


def toml_entry(name: str, command: str, arguments: list[str]) -> str:
    values = [json.dumps(value, ensure_ascii=False) for value in (command, arguments)]
    return "[mcp_servers.{}]\ncommand = {}\nargs = {}".format(name, *values)


def yaml_entry(name: str, command: str, arguments: list[str]) -> str:
    values = [json.dumps(value, ensure_ascii=False) for value in (command, arguments)]
    return "mcp:\n  servers:\n    {}:\n      command: {}\n      args: {}".format(name, *values)


CLIENTS = {
    "claude-code": (json_entry, ".mcp.json"),
    "claude-desktop": (json_entry, "claude_desktop_config.json"),
    "cursor": (json_entry, ".cursor/mcp.json"),
    "codex": (toml_entry, "~/.codex/config.toml"),
    "gemini": (json_entry, "~/.gemini/settings.json"),
    "fast-agent": (yaml_entry, "fastagent.config.yaml"),
}


def client_option(text: str) -> str:
    return text.lower().replace(" ", "-").removesuffix("-cli")


def config_command(ledger: Ledger, options: Options) -> None:
    """Print the entry that connects a client to this server."""
    command = [sys.executable]
    if os.environ.get("UV") and library_files() == [options.file]:
        command = [os.environ["UV"], "run", "--script"]  # Its own environment is only a cache.
    command += [str(options.file), "serve", "--home", str(ledger.path.parent)]
    entry, place = CLIENTS[options.client]
    print(entry(options.agent.machine.name, command[0], command[1:]))
    warn(f"For {options.client}, merge this into {place}.")
    if ledger.key:
        warn("Your LEDGER_KEY is not shown. Add it to the entry's env.")


# ---- demo and play: a script, or a person, in the model's place ----------------------------------


USUAL_KEYS = {"session", "seq", "receipt", "action", "state", "status", "history"}
USUAL_KEYS |= {"earlier_entries", "valid_next_actions", "next_action_schemas", "next_hint"}


def say_reply(reply: Reply) -> None:
    if "error" in reply:
        say(f"  REFUSED {reply['error']}: {reply['message']}", RED)
    else:
        if "state" in reply:
            say(f"  ok, seq {reply['seq']}: {brief(reply['state'], 500)}", GREEN)
        for name in sorted(reply.keys() - USUAL_KEYS):
            say(f"  {name}: {brief(reply[name], 2000)}")
    say(f"  next: {', '.join(reply.get('valid_next_actions', [])) or 'nothing'}", DIM)


def with_client(options: Options, home: Path, work: Callable[[Any], Any]) -> Any:
    """Start the real server, and await `work` with the SDK's client for it."""
    need_sdk()
    import anyio
    from mcp import Client, MCPError, StdioServerParameters

    arguments = [str(options.file), "serve", "--home", str(home)]
    server = StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))

    async def connect() -> Any:
        async with Client(server, read_timeout_seconds=60) as client:
            return await work(client)

    try:
        return anyio.run(connect)
    except* BrokenPipeError:
        raise BrokenPipeError from None
    except* MCPError:
        raise CommandError("The server did not answer. Its own message is above.") from None


def improvise(machine: Machine) -> Generator[Step, Reply, None]:
    """A demo for an agent that brings none: one step too early, then the least trodden edge."""
    tried: Counter[str] = Counter()
    avoided = set(machine.irreversible)  # Nothing of that kind is done with made-up inputs.
    early = [name for name in machine.actions if name not in machine.edges[START]]
    action, state = early[-1] if early else "no such action", machine.initial
    for _ in range(5 * len(machine.actions)):
        reply = yield action, example_inputs(machine.schemas[action], state) if tried else {}
        if reply.get("error") in ("validation_failed", "action_error"):
            avoided.add(action)
        if not (allowed := [name for name in reply["valid_next_actions"] if name not in avoided]):
            return
        action = min(allowed, key=lambda name: (tried[name], not machine.edges[name]))
        tried[action] += 1
        state = reply.get("state", state)


def demo_command(ledger: Ledger, options: Options) -> int:
    """Drive the real server through refusals to the end, and show its record."""
    from tempfile import TemporaryDirectory

    machine = options.agent.machine
    script: Any = (step for step in options.demo) if options.demo else improvise(machine)

    async def drive(client: Any) -> Any:
        reply = None
        with suppress(StopIteration):
            while not (reply and reply.get("error") == "ledger_error"):
                action, inputs = script.send(reply)
                say(f"> {action} {json.dumps(inputs) if inputs else ''}".rstrip())
                call = {"action": action, "inputs": inputs, "session": reply and reply["session"]}
                reply = (await client.call_tool("step", call)).structured_content
                say_reply(reply)
        return reply

    with ExitStack() as stack:
        if not options.home:
            home = stack.enter_context(TemporaryDirectory())
            ledger = stack.enter_context(closing(Ledger(Path(home, ledger.path.name))))
        say(f"What a model would send to {machine.name}, and what it is told:")
        last = with_client(options, ledger.path.parent, drive)
        if last.get("error") == "ledger_error":
            return 1
        history, checked = ledger.history(last["session"]), ledger.verify()
    print("\nWhat the ledger recorded:")
    say_timeline(history)
    say(f"verify: {'intact' if checked['ok'] else 'FAILED'}, {checked['entries']} entries")
    if not options.demo and summarize(history)["status"] != "finished":
        warn("This demo guessed its inputs, and took no irreversible step. To reach the end, give")
        warn(f"it steps: {DEMO_EXAMPLE}")
    return 0 if checked["ok"] else 1


PLAY_HELP = """\
You are the model. Type an action and its inputs, by position or as name=value. Put quotes round
text with spaces, and commas between a list's items. Also: {}, help, quit."""
PLAYED_TOOLS: dict[str, dict[str, Any]] = {
    "fork_at": {"sequence_id": {}, "session": {}},
    "get_session": {"session": {}},
    "reset_session": {"session": {}},
}
TYPED_INPUT = re.compile(r"""(?:(\w+)=)?(?:"([^"]*)"|'([^']*)'|(\[.*?\]|\S+))""")


def typed_inputs(text: str, schemas: dict[str, Any]) -> dict[str, Any]:
    """The inputs that a person typed after an action. The gate converts and checks them."""
    if text.lstrip().startswith("{"):
        return dict(json.loads(text))
    inputs: dict[str, Any] = {}
    for name, double_quoted, single_quoted, bare in TYPED_INPUT.findall(text):
        name = name or next((known for known in schemas if known not in inputs), "")
        if not name or bare.startswith(("'", '"')):
            raise ValueError("it has too many values, or a quote that is never closed")
        value = double_quoted or single_quoted or bare
        is_list = "items" in schemas.get(name, {}) and not value.startswith("[")
        inputs[name] = [item.strip() for item in value.split(",")] if is_list else value
    return inputs


def play_line(agent: Agent, gate: Gate, line: str) -> Reply:
    name, _, rest = line.partition(" ")
    if name in gate.machine.actions:
        return gate.step(name, typed_inputs(rest, gate.machine.schemas[name]))
    if name in PLAYED_TOOLS or name in agent.tools:
        schemas = PLAYED_TOOLS.get(name) or input_schemas(agent.tools[name])
        return call_tool(agent, gate, name, typed_inputs(rest, schemas))
    return gate.step(name)


def typed_lines() -> Iterator[str]:
    while True:
        try:
            line = input("> ").strip()
        except EOFError:
            print()
            return
        if not sys.stdin.isatty():
            say(line)  # As a terminal would have shown it.
        if line:
            yield line


def play_command(ledger: Ledger, options: Options) -> None:
    """Take the model's place at a prompt."""
    agent, machine = options.agent, options.agent.machine
    gate = Gate(machine, ledger, options.session and ledger.resolve(options.session))
    first = list(machine.edges[START])
    for line in chain(["help"], typed_lines()):
        word = None if line in machine.actions else line
        if word in ("quit", "exit"):
            break
        if word == "help":
            print(PLAY_HELP.format(", ".join([*PLAYED_TOOLS, *agent.tools])))
            for action in machine.actions:
                say(f"  {signature_text(machine, action)}")
            say_reply(gate.get_session() if gate.current else {"valid_next_actions": first})
            continue
        try:
            say_reply(play_line(agent, gate, line))
        except (ValueError, RecursionError) as error:
            say(f"  Cannot read that line: {error}.", RED)
    if gate.current:
        say(f"This was session {gate.current}.")


# ---- doctor --------------------------------------------------------------------------------------


def keys_read(guard: Guard) -> set[str]:
    """The keys that a guard reads as state["key"] or state.get("key")."""
    state = next(iter(inspect.signature(guard).parameters))
    return set(re.findall(rf"""\b{state}(?:\[|\.get\()["'](\w+)["']""", inspect.getsource(guard)))


def keys_set(machine: Machine, guards: Iterable[Guard]) -> set[str]:
    """Any key that an action sets is written somewhere in its file, outside the guards."""
    source = "".join(
        {inspect.getsource(sys.modules[f.__module__]) for f in machine.actions.values()}
    )
    for guard in guards:
        source = source.replace(inspect.getsource(guard), "")
    return {*machine.initial, *re.findall(r"""(\w+)(?:["']|=)""", source)}


def guard_mistakes(machine: Machine, guard: Guard, known: set[str]) -> Iterator[str]:
    try:
        guard(as_state(machine.initial))
    except Exception as error:  # Most kinds may only mean that it needs a later state.
        if isinstance(error, NameError) or isinstance(getattr(error, "obj", None), dict):
            yield f"The guard '{guard.__name__}' cannot run: {error}."
    if not re.search(r"\breturn\b", inspect.getsource(guard)):
        yield f"The guard '{guard.__name__}' has no `return`, so it never opens its edge."
    for key in sorted(keys_read(guard) - known):
        advice = nearest(key, known)
        yield f"The guard '{guard.__name__}' reads '{key}', which no action sets.{advice}"


def check_graph(ledger: Ledger, options: Options) -> str:
    machine = options.agent.machine
    edges = [guard for targets in machine.edges.values() for guard in targets.values()]
    guards = dict.fromkeys(filter(inspect.isfunction, edges))
    known = keys_set(machine, guards)
    if mistakes := [found for guard in guards for found in guard_mistakes(machine, guard, known)]:
        raise CommandError(" ".join(mistakes))
    guarded = len(edges) - edges.count(None)
    return f"{len(machine.actions)} actions, {len(edges)} edges, {guarded} of them guarded"


def check_store(ledger: Ledger, options: Options) -> str:
    folder = next(folder for folder in ledger.path.parents if folder.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise CommandError(f"{folder} is not a folder that you may write to.")
    if not (newest := ledger.newest()):
        return f"{ledger.path} will be made by the first step"
    with ledger.writing():
        trusted(newest[0])
    return f"{ledger.path}, {newest[0]['seq']:,} entries, {'keyed' if ledger.key else 'no key'}"


def check_server(ledger: Ledger, options: Options) -> str:
    from importlib.metadata import version

    async def greet(client: Any) -> str:
        tools = (await client.list_tools()).tools
        return f"mcp {version('mcp')}, protocol {client.protocol_version}, {len(tools)} tools"

    return str(with_client(options, ledger.path.parent, greet))


def doctor_command(ledger: Ledger, options: Options) -> int:
    """Check the graph, the store and the SDK, and record nothing."""
    code = 0
    for name, check in {"graph": check_graph, "store": check_store, "server": check_server}.items():
        try:
            say(f"ok      {name}: {check(ledger, options)}", GREEN)
        except (CommandError, LedgerError, OSError) as error:
            say(f"FAILED  {name}: {error}", RED)
            code = 1
    return code


# ---- vendor: the library and the agent, joined into one file -------------------------------------

LIBRARY = [
    "ledger",
    "dict_machine.viewer",
    "dict_machine.inputs",
    "dict_machine.gate",
    "dict_machine.server",
    "dict_machine.cli",
    "dict_machine",
    "machine_commands",
]
SCRIPT_BLOCK = re.compile(r"(?m)^# /// script\n((?:#(?: .*)?\n)+?)# ///\n")
# Not written out in lines, or uv would find a second such block in each vendored file.
NEW_SCRIPT_BLOCK = '# /// script\n# requires-python = ">=3.11"\n# dependencies = {}\n# ///\n'
VENDORED_HEADER = """\
# {name} in one file: the coffee-agents {version} library, then the agent, at the end.
# The library's licence: Apache-2.0.
{opening}
import sys

if __name__ == "__main__":  # Search this folder last, in case this file has a module's name.
    sys.path.append(sys.path.pop(0))
"""


def library_files() -> list[Path]:
    """Where the library's source is: a file for each module, or one if this is a vendored copy."""
    members: list[Any] = [say, say_timeline, nearest, why_stranded, graph_text, run]
    return list(dict.fromkeys(Path(inspect.getfile(member)).absolute() for member in members))


def without(source: str, replacements: dict[ast.stmt, str]) -> str:
    """The source with these statements replaced, and all else as it was, comments too."""
    lines = source.encode().split(b"\n")
    for node in sorted(replacements, key=lambda node: (node.lineno, node.col_offset), reverse=True):
        first, last = node.lineno - 1, (node.end_lineno or 0) - 1
        before, after = lines[first][: node.col_offset], lines[last][node.end_col_offset :]
        keep_line = replacements[node] or before or after.lstrip().startswith(b";")
        line = before + (replacements[node] or "pass").encode() + after
        lines[first : last + 1] = [line] if keep_line else []
    return b"\n".join(lines).decode().strip("\n")


def imported_modules(node: ast.AST) -> list[str]:
    if isinstance(node, ast.ImportFrom):
        return ["." * node.level + (node.module or "")]
    return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []


def library_imports(tree: ast.Module) -> dict[ast.stmt, str]:
    """Each import from the library, and what takes its place once the names are at hand."""
    found: dict[ast.stmt, str] = {}
    for node in ast.walk(tree):
        for module in set(imported_modules(node)) & set(LIBRARY):
            if not isinstance(node, ast.ImportFrom):
                raise CommandError(f"To vendor it, write `from {module} import ...` instead.")
            found[node] = "; ".join(f"{a.asname} = {a.name}" for a in node.names if a.asname)
    return found


def library_part(source: str) -> str:
    tree = ast.parse(source)
    own_business = [
        node
        for node in tree.body
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.If)
        and ast.unparse(node).startswith(("__all__", "if __name__"))
    ]
    return without(source, library_imports(tree) | dict.fromkeys(own_business, ""))


def global_names(source: str) -> tuple[dict[str, str], set[str]]:
    """The global names that a source binds, each with what it imports, and those that it reads."""
    from symtable import symtable

    tables, bound, read = [symtable(source, "vendored", "exec")], {}, set()
    for table in tables:
        tables += table.get_children()
        for symbol in table.get_symbols():
            if table is tables[0] or symbol.is_global():
                read.add(symbol.get_name())
                if symbol.is_assigned():
                    bound[symbol.get_name()] = ""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            module = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for alias in node.names:
                package = alias.name.partition(".")[0]
                name = alias.asname or package
                if name in tables[0].get_identifiers() and tables[0].lookup(name).is_imported():
                    bound.setdefault(name, module + (alias.name if alias.asname else package))
    return bound, read


def clashes(library: str, agent: str) -> list[str]:
    """The agent's names that would change the library, if the two shared one file."""
    (theirs, needed), (own, _) = global_names(library), global_names(agent)
    taken = theirs.keys() | (needed & vars(builtins).keys())
    same_imports = {name for name, origin in own.items() if origin and origin == theirs.get(name)}
    return sorted((own.keys() & taken) - same_imports)


def dependencies_of(file: Path, source: str) -> list[str]:
    """The SDK, and what the agent's own PEP 723 header asks for."""
    import tomllib

    block = SCRIPT_BLOCK.search(source)
    try:
        listed = tomllib.loads(re.sub("(?m)^# ?", "", block[1])) if block else {}
    except ValueError as error:
        raise CommandError(f"The `# /// script` header of {file.name}: {error}.") from None
    modules = {name for node in ast.walk(ast.parse(source)) for name in imported_modules(node)}
    packages = {module.partition(".")[0] for module in modules}
    for package in sorted(packages - sys.stdlib_module_names - {*LIBRARY, "mcp"}):
        if file.with_name(f"{package}.py").exists() or (file.parent / package).is_dir():
            raise CommandError(f"{file.name} imports your '{package}'. Move that code into it.")
        if not block:
            warn(f"{file.name} imports '{package}'. For uv, name it in a `# /// script` header.")
    ours = r"(mcp|coffee[-_]agents)(?![\w.-])"
    return [SDK_REQUIREMENT, *(d for d in listed.get("dependencies", []) if not re.match(ours, d))]


def vendored(name: str, file: Path) -> str:
    from importlib.util import decode_source

    sources = {path: decode_source(path.read_bytes()) for path in [*library_files(), file]}
    source = sources.pop(file)
    if not sources:
        return source  # It is one file already.
    dependencies = json.dumps(dependencies_of(file, source))
    source = SCRIPT_BLOCK.sub("", source)
    tree = ast.parse(source)
    # A docstring and __future__ imports work only at the top of a file.
    opening = tree.body[:1] if ast.get_docstring(tree) is not None else []
    opening += [node for node in tree.body if imported_modules(node) == ["__future__"]]
    agent = without(source, library_imports(tree) | dict.fromkeys(opening, ""))
    parts = {path.name: library_part(text) for path, text in sources.items()}
    if names := clashes("\n".join(parts.values()), agent):
        raise CommandError(
            f"In one file, the library and {file.name} would both use: {', '.join(names)}."
            " Rename yours (for an import, add `as another_name`)."
        )
    top = "".join(f"{ast.get_source_segment(source, node)}\n\n" for node in opening).rstrip("\n")
    header = NEW_SCRIPT_BLOCK.format(dependencies)
    header += VENDORED_HEADER.format(name=name, version=VERSION, opening=top + "\n")
    parts[f"the agent: {name}"] = agent
    return header + "".join(f"\n\n# {f' {title} ':=^98}\n\n{parts[title]}\n" for title in parts)


def vendor_command(ledger: Ledger, options: Options) -> None:
    """Write this agent and the library as one self-contained file."""
    data = vendored(options.agent.machine.name, options.file).encode()
    if options.output is None:
        sys.stdout.buffer.write(data)
    elif options.output.resolve() in map(Path.resolve, [options.file, *library_files()]):
        raise CommandError(f"{options.output} is one of the sources. Name another file.")
    else:
        options.output.write_bytes(data)


# ---- The command line ----------------------------------------------------------------------------


def add_machine_commands(commands: Commands) -> None:
    serve = add_command(commands, "serve", serve_command)
    serve.add_argument("--transport", choices=["stdio", "http"], default="stdio")
    serve.add_argument("--host", default="127.0.0.1", help="for http (default: %(default)s)")
    serve.add_argument("--port", type=port_option, default=8000, help="for http (default: 8000)")
    serve.add_argument(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="another name or address by which clients reach this server (repeatable)",
    )
    serve.add_argument("--strict-errors", action="store_true", help="set isError on any refusal")
    add_command(commands, "demo", demo_command)
    play = add_command(commands, "play", play_command)
    play.add_argument("session", nargs="?", metavar="ID", help="a session to go on with, or last")
    render = add_command(commands, "render", render_command)
    render.set_defaults(draw=graph_text)
    formats = render.add_mutually_exclusive_group()
    for flag, draw in {"--mermaid": graph_mermaid, "--dot": graph_dot}.items():
        formats.add_argument(flag, dest="draw", action="store_const", const=draw)
    add_command(commands, "doctor", doctor_command)
    config = add_command(commands, "config", config_command)
    config.add_argument(
        "client", nargs="?", type=client_option, choices=CLIENTS, default="claude-code"
    )
    vendor = add_command(commands, "vendor", vendor_command)
    vendor.add_argument("-o", "--output", type=Path, metavar="FILE", help="instead of stdout")


def run(
    machine: Machine,
    *,
    demo: Sequence[Step] = (),
    tools: Iterable[Callable[..., Reply]] = (),
    prompts: Iterable[Callable[[], str]] = (),
    commands: Callable[[Commands], None] | None = None,
) -> NoReturn:
    """Run the command that sys.argv names, and exit. Call it from the agent's own file.

    `demo` lists the (action, inputs) that the demo sends. `tools` are more MCP tools, each called
    as by Gate.use. `prompts` return the texts of MCP prompts. `commands` adds more commands.
    """
    agent = Agent(machine, {t.__name__: t for t in tools}, {p.__name__: p for p in prompts})
    if taken := ", ".join(name for name in agent.tools if name in GATE_TOOLS):
        raise MachineError(f"There is a tool called {taken} already. Give yours another name.")

    if not all(isinstance(step, tuple | list) and len(step) == 2 for step in demo):
        raise MachineError(f"Each step of a demo is an action and its inputs: {DEMO_EXAMPLE}")

    def remark(summary: dict[str, Any]) -> str | None:
        position = summary["last_action"] or START
        return why_stranded(machine, position) if summary["status"] == "open" else None

    about = machine.description.replace("%", "%%")
    parser = argparse.ArgumentParser(prog=machine.name, description=about)
    parser.add_argument("--version", action="version", version=f"coffee-agents {VERSION}")
    file = Path(inspect.getfile(sys._getframe(1))).absolute()
    parser.set_defaults(agent=agent, file=file, demo=demo, remark=remark)
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    add_machine_commands(subcommands)
    add_ledger_commands(subcommands)
    if commands:
        commands(subcommands)
    sys.exit(run_command_line(parser, machine.default_home()))
