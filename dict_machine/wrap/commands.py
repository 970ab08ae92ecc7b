"""The commands of a Wrapper that differ from a workflow's: each takes the upstream's command."""

import argparse
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from typing import Any
from urllib.parse import urlsplit

from dict_machine.commands.doctor import check_store, check_upstream, run_checks
from dict_machine.commands.launch import need_sdk
from dict_machine.commands.options import Family, option
from dict_machine.commands.serve import (
    CLIENT,
    add_serve_options,
    config_command,
    serve_command,
)
from dict_machine.errors import Refusal
from dict_machine.machine import Target
from dict_machine.serving.describe import Agent
from dict_machine.wrap.relay import RelayHandlers
from dict_machine.wrap.upstream import Upstream, is_url
from ledger import CommandError, Ledger, Options, canonical, warn

WRAPPER_COMMANDS = Family()
LABEL_OPTION = option("--label", help="what a person who approves is told that this upstream is")


def variable_option(text: str) -> str:
    if not re.fullmatch("[A-Za-z_][A-Za-z0-9_]*", text):
        raise argparse.ArgumentTypeError("expected only a name. Export its value first")
    return text


def header_option(text: str) -> str:
    if not re.fullmatch(r"[\w-]+: *\S.*", text, re.ASCII):
        raise argparse.ArgumentTypeError("expected 'Name: value'")
    return text


def add_upstream_options(parser: Any) -> None:
    add = partial(parser.add_argument, action="append", default=[])
    add("--env", type=variable_option, metavar="NAME", help="a variable to pass on (repeatable)")
    add("--header", type=header_option, metavar="'NAME: VALUE'", help="for a URL (repeatable)")
    parser.add_argument("--cwd", metavar="FOLDER", help="where the command runs (default: here)")
    parser.epilog = "After the options come -- and the upstream's command, or its URL."
    parse = parser.parse_known_args

    def parse_up_to_command(words: list[str], namespace: Any = None) -> tuple[Any, list[str]]:
        """argparse cannot tell the words after -- from other positional ones."""
        end = words.index("--") if "--" in words else len(words)
        options, unknown = parse(words[:end], namespace)
        options.upstream = words[end + 1 :] or unknown
        return options, unknown if words[end + 1 :] else []

    parser.parse_known_args = parse_up_to_command


@contextmanager
def open_upstream(options: Options, tools: Mapping[str, str] | None) -> Iterator[Upstream]:
    if not options.upstream:
        raise CommandError("End the line with -- and the upstream server's command, or its URL.")
    need_sdk()
    settings = {"env": options.env, "cwd": options.cwd, "headers": options.header, "tools": tools}
    try:
        with closing(Upstream(options.upstream, **settings)) as upstream:
            yield upstream
    except Refusal as refused:
        raise CommandError(str(refused)) from None


def approval_target(upstream: Upstream, label: str | None) -> Target:
    """What an approval is for. The label has no argument in it, since any may be a password."""
    program, *arguments = upstream.expand_variables(upstream.command)
    variables = {name: os.environ[name] for name in upstream.env}
    if is_url(program):
        name, place = urlsplit(program).netloc.rpartition("@")[2], None
    else:
        name, place = os.path.basename(program), os.path.realpath(upstream.cwd)
    identity = [program, arguments, place, variables, upstream.expand_variables(upstream.headers)]
    return Target(f"{label} ({name})" if label else name, canonical(identity))


@WRAPPER_COMMANDS.add("serve", add_serve_options, add_upstream_options, LABEL_OPTION)
def serve_wrapper_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """Serve the upstream's tools to an MCP client, under this file's rules."""
    wrapper: Any = agent.machine
    with open_upstream(options, wrapper.fingerprints) as wrapper.upstream:
        wrapper.check_look_first()
        wrapper.target = approval_target(wrapper.upstream, options.label)
        serve_command(agent, ledger, options, RelayHandlers)


@WRAPPER_COMMANDS.add("doctor", add_upstream_options)
def doctor_wrapper_command(agent: Agent, ledger: Ledger, options: Options) -> int:
    """Check the store and the upstream's tools, and record nothing."""
    wrapper: Any = agent.machine
    with open_upstream(options, wrapper.fingerprints) as wrapper.upstream:
        checks = {"store": check_store, "upstream": partial(check_upstream, wrapper.upstream)}
        if code := run_checks(checks, agent, ledger):
            return code
        wrapper.check_look_first()
        return 0


@WRAPPER_COMMANDS.add("config", CLIENT, add_upstream_options, LABEL_OPTION)
def config_wrapper_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """Print the entry that puts this gate between a client and the upstream."""
    with open_upstream(options, None) as upstream:
        program, *arguments = upstream.command
    # A client may start the gate with another PATH, and in another folder.
    program = upstream.find_program(program) or program
    paths = [word.rpartition("=")[2] for word in arguments]
    needs_folder = options.cwd or any(os.path.exists(p) and not os.path.isabs(p) for p in paths)
    words = [f"--env={name}" for name in options.env]
    words += [f"--header={header}" for header in options.header]
    words += [f"--cwd={os.path.abspath(upstream.cwd)}"] if needs_folder else []
    words += [f"--label={options.label}"] if options.label else []
    config_command(agent, ledger, options, *words, "--", program, *arguments)
    warn("Remove the upstream's own entry, or the model can go round the gate.")
    if upstream.variables:
        warn(f"Give the entry these environment variables: {', '.join(upstream.variables)}.")


@WRAPPER_COMMANDS.add("demo")
@WRAPPER_COMMANDS.add("play")
def no_workflow_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """Not for a wrapped server, which has no workflow."""
    raise CommandError("A wrapped server has no workflow. Try its tools in a client: see `config`.")
