"""The command line that every agent gets from one call, run(MACHINE)."""

import argparse
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import NoReturn

from dict_machine.commands.decide import DECIDE_COMMANDS
from dict_machine.commands.doctor import DOCTOR_COMMANDS
from dict_machine.commands.erase import ERASE_COMMANDS
from dict_machine.commands.play import DEMO_EXAMPLE, PLAY_COMMANDS
from dict_machine.commands.serve import SERVE_COMMANDS
from dict_machine.commands.vendor import VENDOR_COMMANDS
from dict_machine.commands.viewer import VIEWER_COMMANDS
from dict_machine.errors import MachineError
from dict_machine.machine import Machine, Reply
from dict_machine.serving.describe import GATE_TOOLS, VERSION, Agent, Step
from ledger import Commands, Ledger, add_command, run_command_line

BUILT_IN_COMMANDS = {  # One family on each line, in the order in which --help lists them.
    **SERVE_COMMANDS,
    **PLAY_COMMANDS,
    **DOCTOR_COMMANDS,
    **VENDOR_COMMANDS,
    **DECIDE_COMMANDS,
    **VIEWER_COMMANDS,
    **ERASE_COMMANDS,
}


def run(
    machine: Machine,
    *,
    demo: Sequence[Step] = (),
    tools: Iterable[Callable[..., Reply]] = (),
    prompts: Iterable[Callable[[], str]] = (),
    commands: Callable[[Commands], object] | None = None,
) -> NoReturn:
    """Run the command that sys.argv names, and exit. Call it from the agent's own file.

    `demo` lists the (action, inputs) that the demo sends. `tools` are more MCP tools, each called
    as by Gate.use. `prompts` return the texts of MCP prompts. `commands` adds commands, which take
    the place of any of ours with the same name.
    """
    file = Path(inspect.getfile(sys._getframe(1))).absolute()
    named_tools, named_prompts = {t.__name__: t for t in tools}, {p.__name__: p for p in prompts}
    agent = Agent(machine, file, demo, named_tools, named_prompts)
    for name, tool in named_tools.items():
        if name in GATE_TOOLS:
            raise MachineError(f"There is a tool called {name} already. Give yours another name.")
        if inspect.iscoroutinefunction(tool):
            raise MachineError(f"The tool '{name}' must be a plain function, not `async def`.")
    if not all(isinstance(step, tuple | list) and len(step) == 2 for step in demo):
        raise MachineError(f"Each step of a demo is an action and its inputs: {DEMO_EXAMPLE}")

    about = machine.description.replace("%", "%%")
    parser = argparse.ArgumentParser(prog=machine.name, description=about)
    parser.add_argument("--version", action="version", version=f"coffee-agents {VERSION}")
    subcommands = parser.add_subparsers(required=True, metavar="COMMAND")
    if commands:
        commands(subcommands)
    add_built_in_commands(agent, subcommands)

    def on_open(ledger: Ledger) -> None:
        machine.attach(ledger)
        os.environ[machine.setting("HOME")] = str(ledger.path.parent)  # For default_home().

    sys.exit(run_command_line(parser, machine.default_home(), on_open))


def add_built_in_commands(agent: Agent, commands: Commands) -> None:
    """Add each of our commands, unless the agent has one of its own with that name."""
    replaced = set(commands.choices)
    groups = {"": commands}
    own = getattr(agent.machine, "commands", {})  # A Wrapper has a serve of its own, for one.
    for full_name, (command, options) in (BUILT_IN_COMMANDS | own).items():
        group, _, name = full_name.rpartition(" ")  # As in "sessions ls".
        if (group or name) in replaced:
            continue
        if group not in groups:
            parent = commands.add_parser(group, help="List, show, compare or erase sessions.")
            parent.add_argument("--home", default=argparse.SUPPRESS, help="the store's folder")
            groups[group] = parent.add_subparsers(required=True, metavar="VIEW")
        parser = add_command(groups[group], name, partial(command, agent))
        for add_option in options:
            add_option(parser)
        # Theodosia's users name the project. Here there is only ever the agent's own.
        projects = [agent.machine.name, agent.machine.name.replace("-", "_")]
        parser.add_argument("-p", "--project", choices=projects, help=argparse.SUPPRESS)
    commands.choices.setdefault("primer", commands.choices["demo"])  # Theodosia's name.
