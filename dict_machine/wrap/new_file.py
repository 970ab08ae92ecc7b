"""wrap: write the file that holds the rules for another MCP server."""

import argparse
import os
import re
import sys
from collections.abc import Iterable
from pathlib import Path

from dict_machine.commands.launch import typed_command
from dict_machine.serving.describe import Agent
from dict_machine.text import say_table
from dict_machine.wrap.commands import add_upstream_options, config_wrapper_command, open_upstream
from dict_machine.wrap.connection import Message
from dict_machine.wrap.upstream import fingerprint_line, is_valid_tool, python_literal, tool_hints
from ledger import YELLOW, CommandError, Ledger, Options, add_command, run_command_line, say, warn

GATE_FILE = '''\
"""The rules for another MCP server. `wrap` wrote this file, and it is yours to edit."""

from dict_machine import Wrapper, run

GATE = Wrapper(
    "{name}",  # This names the store too.
    # Each tool has its fingerprint. One that has changed, or is not listed, is not served.
    reads={reads},
    effects={effects},
    # True asks a person each time. A function of (state, inputs) may return True or False, or
    # raise a Refusal. A tool that is not listed here runs at once.
    approvals={approvals},
    # With "write_file": ("read_file", "path"), a model must have read that path as it is now.
    look_first={{}},
    resources=True,  # Rules do not apply to resources. False keeps them from the client.
)

if __name__ == "__main__":
    run(GATE)
'''
TREATMENTS = {  # What a tool is annotated as, and what that makes it.
    "read-only": "a read",
    "non-destructive": "an effect",
    "destructive": "an effect that needs approval",
    "nothing": "an effect that needs approval",
}


def annotation_kind(tool: Message) -> str:
    hints = tool_hints(tool)
    if hints.get("destructiveHint"):  # Even beside readOnlyHint: one of the two is wrong.
        return "destructive"
    if hints.get("readOnlyHint") is True:
        return "read-only"
    return "non-destructive" if hints.get("destructiveHint") is False else "nothing"


def dict_source(lines: Iterable[str]) -> str:
    inside = "".join(f"        {line}\n" for line in lines)
    return f"{{\n{inside}    }}" if inside else "{}"


def gate_source(name: str, tools: list[Message]) -> str:
    reads = [tool for tool in tools if annotation_kind(tool) == "read-only"]
    effects = [tool for tool in tools if annotation_kind(tool) != "read-only"]
    asking = [tool for tool in effects if annotation_kind(tool) != "non-destructive"]
    return GATE_FILE.format(
        name=name,
        reads=dict_source(map(fingerprint_line, reads)),
        effects=dict_source(map(fingerprint_line, effects)),
        approvals=dict_source(f"{python_literal(tool['name'])}: True," for tool in asking),
    )


def gate_name(file: Path) -> str:
    """It names the store too, so the random end keeps two files of one name apart."""
    name = "-".join(re.findall("[a-z0-9]+", file.stem.lower()))
    return f"{name if name[:1].isalpha() else 'gate'}-{os.urandom(3).hex()}"


def check_new_file(file: Path) -> None:
    if file.exists() or file.is_symlink():
        raise CommandError(f"{file} exists, and may hold your own rules. Name another file.")
    if not file.parent.is_dir():
        raise CommandError(f"There is no folder {file.parent}.")
    if file.stem in {*sys.stdlib_module_names, "mcp", "ledger", "dict_machine"}:
        raise CommandError(f"{file.name} would hide a module. Try {file.stem}_gate.py.")


def wrap_command(ledger: Ledger, options: Options) -> None:
    """Write a file of rules for an MCP server, and print the entry that a client needs."""
    file = options.output
    check_new_file(file)
    with open_upstream(options, None) as upstream:
        listed = upstream.list_tools()
    tools = [tool for tool in listed if is_valid_tool(tool)]
    for name in (tool["name"] for tool in listed if tool not in tools):
        warn(f"The tool {name!r} is left out: MCP does not allow its schema or its annotations.")
    if not tools:
        raise CommandError("The server has no tools.")
    with file.open("x", encoding="utf-8") as output:
        output.write(gate_source(gate_name(file), tools))
    kinds = {tool["name"]: annotation_kind(tool) for tool in tools}
    rows = [(name, kind, TREATMENTS[kind]) for name, kind in kinds.items()]
    say_table([("tool", "annotated as", "so it is"), *rows])
    say()
    say(f"The annotations are only the server's word. Check each row, and edit {file}.", YELLOW)
    from runpy import run_path  # A vendored agent should not load it at every start.

    gate = run_path(str(file))["GATE"]
    agent = Agent(gate, file.absolute(), (), {}, {})
    ledger = Ledger(Path(options.home or gate.default_home(), ledger.path.name))
    config_wrapper_command(agent, ledger, options)
    config = typed_command(agent, ledger, "config CLIENT -- COMMAND")
    warn(f"For another client, run: {config}")


def wrap_main() -> int:
    parser = argparse.ArgumentParser(prog="python -m dict_machine")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    wrap = add_command(commands, "wrap", wrap_command)
    wrap.add_argument("-o", "--output", type=Path, required=True, metavar="FILE")
    wrap.set_defaults(client="claude-code", label=None)
    add_upstream_options(wrap)
    return run_command_line(parser, home="~/.NAME")
