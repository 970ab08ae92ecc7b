"""The command line that every agent gets from one call, run(MACHINE)."""

import argparse
import inspect
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from dict_machine.commands.decide import (
    approvals_command,
    approve_command,
    reject_command,
    settle_command,
)
from dict_machine.commands.doctor import doctor_command
from dict_machine.commands.erase import sessions_erase_command
from dict_machine.commands.play import play_command
from dict_machine.commands.practice import DEMO_EXAMPLE, demo_command
from dict_machine.commands.serve import (
    add_config_options,
    add_serve_options,
    config_command,
    serve_command,
)
from dict_machine.commands.vendor import add_vendor_options, vendor_command
from dict_machine.commands.viewer import (
    export_command,
    head_command,
    logs_command,
    report_command,
    sessions_diff_command,
    sessions_ls_command,
    sessions_show_command,
    status_command,
    watch_command,
)
from dict_machine.errors import MachineError
from dict_machine.machine import Reply, Workflow
from dict_machine.serving.describe import (
    GATE_TOOLS,
    VERSION,
    Agent,
    Step,
    graph_dot,
    graph_mermaid,
    graph_text,
)
from ledger import (
    Commands,
    Ledger,
    Options,
    add_command,
    add_verify_options,
    run_command_line,
    stamp,
    verify_command,
)


def run(
    machine: Workflow,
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
    add = partial(add_ours, machine, subcommands)
    add_agent_commands(add, agent)
    add_deciding_commands(add, agent)
    add_reading_commands(add, machine, subcommands)
    subcommands.choices.setdefault("primer", subcommands.choices["demo"])  # Theodosia's name.

    def on_open(ledger: Ledger) -> None:
        ledger.signature = machine.signature
        os.environ[machine.setting("HOME")] = str(ledger.path.parent)  # For default_home().

    sys.exit(run_command_line(parser, machine.default_home(), on_open))


def render_command(machine: Workflow, ledger: Ledger, options: Options) -> None:
    """Draw the graph."""
    draw = graph_mermaid if options.mermaid else graph_dot if options.dot else graph_text
    print(draw(machine))


# ---- Each command's options ----------------------------------------------------------------------

Add = Callable[..., argparse.ArgumentParser]
SESSION_HELP = "a session, a unique prefix of one, its topic, or last"


def count_option(text: str) -> int:
    if not re.fullmatch("[0-9]{1,18}", text):
        raise argparse.ArgumentTypeError("expected a whole number")
    return int(text)


def date_option(text: str) -> str:
    try:
        time = datetime.fromisoformat(text.strip())
        return stamp(time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC))
    except (ValueError, OverflowError):
        expected = "expected year-month-day, as in 2026-12-01 or 2026-12-01T09:00, in UTC"
        raise argparse.ArgumentTypeError(expected) from None


def add_ours(
    machine: Workflow, commands: Commands, name: str, command: Callable[..., Any], *flags: str
) -> argparse.ArgumentParser:
    if name in commands.choices:  # The agent's own command stands, and ours is never parsed.
        return argparse.ArgumentParser()
    parser = add_command(commands, name, command, *flags)
    # Theodosia's users name the project. Here there is only ever the agent's own.
    names = [machine.name, machine.name.replace("-", "_")]
    parser.add_argument("-p", "--project", choices=names, help=argparse.SUPPRESS)
    return parser


def add_agent_commands(add: Add, agent: Agent) -> None:
    add_serve_options(add("serve", partial(serve_command, agent)))
    add("demo", partial(demo_command, agent))
    play = add("play", partial(play_command, agent))
    play.add_argument("session", nargs="?", metavar="ID", help="a session to go on with, or last")
    play.add_argument(
        "--wire", action="store_true", help="use a real server, and show each message"
    )
    formats = add("render", partial(render_command, agent.machine)).add_mutually_exclusive_group()
    for flag in "--mermaid", "--dot":
        formats.add_argument(flag, action="store_true")
    add("doctor", partial(doctor_command, agent))
    add_config_options(add("config", partial(config_command, agent)))
    add_vendor_options(add("vendor", partial(vendor_command, agent)))


def add_deciding_commands(add: Add, agent: Agent) -> None:
    machine = agent.machine
    listing = add("approvals", partial(approvals_command, agent), "--json")
    listing.add_argument("--decided", action="store_true", help="list past decisions instead")
    listing.add_argument("--since", type=date_option, metavar="DATE", help="with --decided")
    listing.add_argument("--file", type=Path, help="an export to read, with --decided")
    listing.add_argument("session", nargs="?", metavar="FILE", help="the same as --file")
    approve = add("approve", partial(approve_command, machine))
    reject = add("reject", partial(reject_command, machine))
    for parser in approve, reject:
        parser.add_argument("seq", type=count_option, metavar="SEQ", help="the request's")
    reject.add_argument("--reason", help="for the model, and the record")
    settle = add("settle", partial(settle_command, machine))
    settle.add_argument("session", metavar="SESSION", help=SESSION_HELP)
    for parser in approve, reject, settle:
        parser.add_argument("--by", metavar="NAME", help="who decides, beside the OS user")
    fate = settle.add_mutually_exclusive_group(required=True)
    fate.add_argument("--happened", action="store_true", help="make it an accepted step")
    fate.add_argument("--not-happened", dest="happened", action="store_false", help="reopen it")
    settle.add_argument(
        "--changes", metavar="JSON", help="what it set in the state, if it happened"
    )


def add_reading_commands(add: Add, machine: Workflow, commands: Commands) -> None:
    sessions = argparse.ArgumentParser()  # It is never parsed if the agent has its own.
    if "sessions" not in commands.choices:
        sessions = commands.add_parser("sessions", help="List, show, compare or erase sessions.")
    sessions.add_argument("--home", default=argparse.SUPPRESS, help="the store's folder")
    view = partial(add_ours, machine, sessions.add_subparsers(required=True, metavar="VIEW"))
    ls = view("ls", partial(sessions_ls_command, machine), "--json")
    show = view("show", partial(sessions_show_command, machine), "--json")
    tail = view("tail", partial(watch_command, machine), "--once")
    diff = view("diff", sessions_diff_command, "--json")
    erase = view("erase", sessions_erase_command, "--yes")
    erase.add_argument("session", metavar="ID", help=f"{SESSION_HELP}; or seq:N for a refusal")
    watch = add("watch", partial(watch_command, machine), "--once")
    logs = add("logs", partial(logs_command, machine), "--refusals")
    report = add("report", partial(report_command, machine))
    add("status", partial(status_command, machine), "--json")
    export = add("export", export_command)
    add("head", head_command)
    add_verify_options(add("verify", verify_command))

    for parser in show, tail, watch, logs, report:
        parser.add_argument("session", nargs="?", metavar="ID", help=SESSION_HELP)
    for parser in ls, show, logs, report:
        parser.add_argument("--file", type=Path, help="an export to read, in place of the store")
    for parser, most in (ls, 50), (tail, 20), (watch, 20), (logs, None):
        about = f"how many of the newest (default: {most or 'all'})"
        parser.add_argument("-n", "--limit", type=count_option, default=most, help=about)
    ls.add_argument("--all", dest="limit", action="store_const", const=None, help="no limit")
    ls.add_argument("session", nargs="?", metavar="FILE", help="the same as --file")
    diff.add_argument("a", metavar="A")
    diff.add_argument("b", metavar="B")
    export.add_argument("--force", action="store_true", help="replace any other file too")
    export.add_argument("-o", "--output", type=Path, metavar="FILE", help="instead of stdout")
