"""wrap: write an agent that puts the gate in front of another MCP server.

All that the server says reaches the file through `literal`, `docstring_of` or `action_name`, so it
can only ever be text there.
"""

import argparse
import builtins
import keyword
import os
import re
import shlex
import shutil
import sys
import textwrap
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from dict_machine.commands.launch import need_sdk
from dict_machine.errors import Refusal
from dict_machine.inputs import Schema
from dict_machine.schemas import properties_of
from dict_machine.serving.describe import GATE_TOOLS
from dict_machine.wrap.upstream import VARIABLE, Upstream, fingerprints_of
from dict_machine.wrap.wrap_secrets import with_variables, without_secrets
from ledger import YELLOW, CommandError, Options, printable, say, warn

LINE_WIDTH = 100
GATES_OWN_INPUTS = ("session", "effect_key")
KINDS = {  # What a tool is annotated as, and what that makes it.
    "read-only": "reads",
    "non-destructive": "effects",
    "destructive": "irreversible",
    "nothing": "irreversible",
}

AGENT_FILE = '''\
"""The gate in front of another MCP server. `wrap` wrote this file, and it is yours to edit.

There is one action for each of the server's tools. The rules are at the end.
"""

from typing import Any

from dict_machine import START, Graph, Machine, Output, State, Upstream, run, takes

SERVER = Upstream(
    {command},
    env={env},  # The names of the environment variables that it gets.
    cwd={cwd},
    # A fingerprint of each tool, by which `doctor` reports those that are new, gone or changed.
    tools={tools},
)


{actions}


# These lists rest on the server's own annotations. Move a tool that is in the wrong one, and take
# out any that the model should not have.
READS = {reads}
EFFECTS = {effects}
IRREVERSIBLE = {irreversible}

# The steps may come in any order, and a read that is not in the graph may come at any time.
STEPS = [*EFFECTS, *IRREVERSIBLE]
GRAPH: Graph = {{before: STEPS for before in [START, *STEPS]}}
# To require an order, list what may follow each step. Here "{write}" must follow "{look}":
#   OTHERS = [step for step in [*STEPS, "{look}"] if step != "{write}"]
#   GRAPH = {{before: OTHERS for before in [START, *STEPS]}}
#   GRAPH = {{**GRAPH, "{look}": [*OTHERS, "{write}"]}}

MACHINE = Machine(
    {name},
    GRAPH,
    [globals()[name] for name in READS + STEPS],
    reads=READS,
    effects=EFFECTS,
    irreversible=IRREVERSIBLE,
    approvals=dict.fromkeys(IRREVERSIBLE, True),
)

if __name__ == "__main__":
    run(MACHINE)
'''
# What no action may be called: the names that the file uses, and the gate's own tools.
TAKEN_NAMES = {*re.findall(r"\b[A-Z]{2,}\b", AGENT_FILE), *dir(builtins), *GATE_TOOLS}
TAKEN_NAMES |= {"Any", "Graph", "Machine", "Output", "State", "Upstream", "run", "takes"}


# ---- From text to source -------------------------------------------------------------------------


def flat_literal(value: object) -> str:
    if isinstance(value, dict):
        pairs = (f"{flat_literal(key)}: {flat_literal(item)}" for key, item in value.items())
        return "{" + ", ".join(pairs) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(flat_literal, value))}]"
    if isinstance(value, str):
        return '"' + printable(value.replace("\\", "\\\\").replace('"', '\\"')) + '"'
    return repr(value)


def literal(value: object, indent: str = "", before: int = 0) -> str:
    """JSON as Python source: on one line if it fits after `before` columns, or else on several."""
    flat, inner = flat_literal(value), indent + "    "
    if len(indent) + before + len(flat) < LINE_WIDTH or not isinstance(value, dict | list):
        return flat
    if isinstance(value, dict):
        entries = [(f"{flat_literal(key)}: ", item) for key, item in value.items()]
    else:
        entries = [("", item) for item in value]
    lines = [f"{inner}{key}{literal(item, inner, len(key))}," for key, item in entries]
    return "\n".join([flat[0], *lines, indent + flat[-1]])


def docstring_of(text: str) -> str:
    escaped = flat_literal(" ".join(text.split()))[1:-1]
    options: Any = {"break_long_words": False, "break_on_hyphens": False}
    lines = textwrap.wrap(escaped, LINE_WIDTH - len('    """"""'), **options)
    return '"""' + "\n    ".join(lines) + '"""'


def action_name(tool: str) -> str:
    name = re.sub("[^A-Za-z0-9_]", "_", tool).lstrip("_")
    if not name[:1].isalpha():
        name = f"tool_{name}"
    if keyword.iskeyword(name) or name in TAKEN_NAMES:
        name += "_"
    return name


# ---- From tools to an agent ----------------------------------------------------------------------


def annotated_as(tool: Mapping[str, Any]) -> str:
    hints = tool.get("annotations") or {}
    if hints.get("destructiveHint"):  # Even beside readOnlyHint: one of the two is wrong.
        return "destructive"
    if hints.get("readOnlyHint"):
        return "read-only"
    return "non-destructive" if hints.get("destructiveHint") is False else "nothing"


def tools_by_action(tools: list[dict[str, Any]]) -> dict[str, dict[str, Any]]:
    named: dict[str, dict[str, Any]] = {}
    for tool in tools:
        name = action_name(tool["name"])
        if name in named:
            both = f"{named[name]['name']!r} and {tool['name']!r}"
            raise CommandError(f"The tools {both} would both be the action {name}.")
        named[name] = tool
    if not named:
        raise CommandError("The server has no tools.")
    return named


def with_inputs_renamed(schema: Schema) -> tuple[Schema, dict[str, str]]:
    """A tool's schema with no input that the gate keeps for itself, and each new name's old one."""
    inputs, new_names = properties_of(schema), {}
    for name in GATES_OWN_INPUTS:
        if name in inputs:
            new_names[name] = name
            while new_names[name] in inputs:
                new_names[name] += "_"
    if not new_names:
        return {key: value for key, value in schema.items() if key != "$schema"}, {}
    inputs = {new_names.get(name, name): each for name, each in inputs.items()}
    properties = {name: each["json"] for name, each in inputs.items()}
    required = [name for name, each in inputs.items() if "optional" not in each]
    return {"type": "object", "properties": properties, "required": required}, new_names


def action_source(name: str, tool: Mapping[str, Any]) -> str:
    try:
        schema, new_names = with_inputs_renamed(tool["inputSchema"])
    except (TypeError, AttributeError, RecursionError):
        raise CommandError(f"The inputSchema of {tool['name']!r} is no JSON Schema.") from None
    lines = [
        f"@takes({literal(schema, before=len('@takes('))})",
        f"def {name}(state: State, /, **inputs: Any) -> Output:",
    ]
    if (tool.get("description") or "").strip():
        lines.append(f"    {docstring_of(tool['description'])}")
    for old, new in new_names.items():
        lines.append(f'    if "{new}" in inputs:  # The name "{old}" is the gate\'s own.')
        lines.append(f'        inputs["{old}"] = inputs.pop("{new}")')
    lines.append(f"    return SERVER.call({literal(tool['name'])}, inputs)")
    return "\n".join(lines)


def agent_source(name: str, server: Upstream, tools: Mapping[str, Mapping[str, Any]]) -> str:
    listed: dict[str, list[str]] = {kind: [] for kind in KINDS.values()}
    for action, tool in tools.items():
        listed[KINDS[annotated_as(tool)]].append(action)
    return AGENT_FILE.format(
        name=literal(name),
        command=literal(server.command, "    "),
        env=literal(server.env, "    "),
        cwd=literal(server.cwd),
        tools=literal(server.tools, "    ", len("tools=")),
        actions="\n\n\n".join(action_source(*each) for each in tools.items()),
        look=[*listed["reads"], "look"][0],
        write=[*listed["irreversible"], *listed["effects"], "write"][0],
        **{kind: literal(names, before=len(f"{kind} = ")) for kind, names in listed.items()},
    )


def agent_name(file: Path) -> str:
    """It names the store too, so git.py must not become `git`, whose store would be ~/.git."""
    name = "-".join(re.findall("[a-z0-9]+", file.stem.lower()))
    if not name[:1].isalpha():
        name = f"my-{name}".strip("-")
    return name if name.endswith(("-gate", "-agent")) else f"{name}-gate"


# ---- The command ---------------------------------------------------------------------------------


def check_new_file(file: Path) -> None:
    if file.exists() or file.is_symlink():
        raise CommandError(f"{file} exists, and may hold your own rules. Name another file.")
    if not file.parent.is_dir():
        raise CommandError(f"There is no folder {file.parent}.")
    if file.stem in {*sys.stdlib_module_names, "mcp", "ledger", "dict_machine"}:
        raise CommandError(f"{file.name} would hide a module. Try {file.stem}_gate.py.")


def say_table(tools: Mapping[str, Mapping[str, Any]]) -> None:
    rows = [("action", "annotated as", "so it is in")]
    for action, tool in tools.items():
        kind = KINDS[annotated_as(tool)].replace("irreversible", "irreversible, needs approval")
        rows.append((action, annotated_as(tool), kind))
    width = max(len(row[0]) for row in rows)
    for action, annotation, kind in rows:
        say(f"{action:{width}}  {annotation:15}  {kind}")
    say()
    say("The annotations are only the server's word. Check each row.", YELLOW)


def wrap_command(options: Options) -> None:
    """Write an agent that puts the gate in front of a stdio MCP server."""
    file, name = options.output, agent_name(options.output)
    check_new_file(file)
    need_sdk()
    program, *arguments = options.command
    found = shutil.which(program)  # A client may start the agent with another PATH.
    words = [os.path.abspath(found) if found else program, *arguments]
    command, secrets = with_variables(words, options.env, name.upper().replace("-", "_"))
    os.environ |= secrets
    with closing(Upstream(command, env=options.env, cwd=Path.cwd())) as server:
        listed = server.list_tools()
    server.tools = fingerprints_of(listed)
    tools = tools_by_action(without_secrets(listed, secrets))
    source = agent_source(name, server, tools)
    with file.open("x", encoding="utf-8") as output:
        output.write(source)
    say_table(tools)
    needed = dict.fromkeys([*options.env, *VARIABLE.findall(" ".join(command))])
    say(f"Check that the command, as written, holds no secret: {shlex.join(command)}")
    if needed:
        say(f"Set these for the agent, in your client's entry too: {', '.join(needed)}")
    say(f"Wrote {file}. Read it, and then run: python {shlex.quote(str(file))} doctor")


def variable_option(text: str) -> str:
    if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", text):
        raise argparse.ArgumentTypeError("expected only a name. Export its value first")
    return text


def wrap_main() -> int:
    parser = argparse.ArgumentParser(prog="python -m dict_machine")
    about = wrap_command.__doc__
    usage = "python -m dict_machine wrap -o FILE [--env NAME] -- COMMAND..."
    wrap = parser.add_subparsers(required=True, metavar="COMMAND").add_parser(
        "wrap", help=about, description=about, usage=usage
    )
    wrap.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    wrap.add_argument(
        "--env",
        action="append",
        default=[],
        type=variable_option,
        metavar="NAME",
        help="an environment variable that the server needs (repeatable)",
    )
    wrap.add_argument("command", nargs="+", metavar="COMMAND", help="what starts the server")
    try:
        wrap_command(parser.parse_args())
    except KeyboardInterrupt:
        return 130
    except (CommandError, Refusal, OSError) as error:
        warn(f"wrap: {error}")
        return 1
    return 0
