"""serve, config and web: starting the server or the page, and telling a client how to connect."""

import argparse
import json
import os
import re
import shlex
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from dict_machine.commands.decide import BY_OPTION
from dict_machine.commands.launch import launch_words, need_sdk, typed_command
from dict_machine.commands.options import Family, option
from dict_machine.serving.describe import GATE_TOOLS, Agent
from dict_machine.serving.handlers import Handlers, Settings
from dict_machine.serving.server import WorkflowHandlers
from dict_machine.serving.tokens import Tokens, find_tokens
from dict_machine.serving.transports import Address, Workers, serve_http, serve_stdio
from ledger import CommandError, Ledger, Options, warn

SERVE_COMMANDS = Family()

# ---- serve ---------------------------------------------------------------------------------------


def is_loopback(host: str) -> bool:
    from ipaddress import ip_address

    try:
        return host == "localhost" or ip_address(host).is_loopback
    except ValueError:
        return False


def check_serve_options(agent: Agent, options: Options) -> None:
    if options.transport == "stdio" and (options.tokens or options.no_token):
        raise CommandError("Tokens are for a shared server. Add --transport http.")
    if options.no_token and (options.allow_host or not is_loopback(options.host)):
        raise CommandError("--no-token is for loopback alone, with no --allow-host.")
    for action in agent.machine.actions:
        if options.tool_per_action and (action in GATE_TOOLS or action in agent.tools):
            raise CommandError(f"The action '{action}' cannot be a tool: one has that name.")


def say_how_to_connect(agent: Agent, tokens: Tokens | None, url: str) -> None:
    name, variable = agent.machine.name, agent.machine.setting("TOKEN")
    where, header = "It takes no token, so any local program can use it.", ""
    codex = f"codex mcp add {name} --url {url}"
    if tokens:
        where, header = tokens.where, f' --header "Authorization: Bearer {tokens.in_a_shell}"'
        # Codex reads the variable each time that it starts.
        codex = (
            f'export {variable}="{tokens.in_a_shell}"; {codex} --bearer-token-env-var {variable}'
        )
    warn(f"{where} To connect a client:")
    warn(f"  claude mcp add --transport http {name} {url}{header}")
    warn(f"  gemini mcp add --transport http {name} {url}{header}")
    warn(f"  {codex}")


def explain_stdio(agent: Agent, ledger: Ledger) -> None:
    command = partial(typed_command, agent, ledger)
    warn(f"{agent.machine.name} is waiting for an MCP client to send JSON-RPC on standard input.")
    warn("A client starts this server by itself. Press Ctrl-C, and try one of these:")
    warn(f"  {command('play')}      # Take the model's place.")
    warn(f"  {command('config')}    # Print the entry that connects a client.")


def port_option(text: str) -> int:
    if not (re.fullmatch("[0-9]{1,5}", text) and int(text) < 2**16):
        raise argparse.ArgumentTypeError("expected a port from 0 to 65535")
    return int(text)


def seconds_option(text: str) -> float:
    if not re.fullmatch(r"[0-9]{1,6}(\.[0-9]+)?", text):
        raise argparse.ArgumentTypeError("expected a number of seconds, such as 50")
    return float(text)


def command_option(text: str) -> list[str]:
    if os.name == "nt":
        text = text.replace("\\", "\\\\")  # There, a backslash is part of a path.
    try:
        words = shlex.split(text)
    except ValueError:
        raise argparse.ArgumentTypeError("it has a quote that is never closed") from None
    if not words:
        raise argparse.ArgumentTypeError("expected a program, and any arguments")
    return [os.path.expanduser(word) for word in words]


def add_serve_options(serve: argparse.ArgumentParser) -> None:
    add = serve.add_argument
    add("--transport", choices=["stdio", "http", "streamable-http"], default="stdio")
    add("--host", default="127.0.0.1", help="for http (default: %(default)s)")
    add("--port", type=port_option, default=8000, help="for http (default: 8000)")
    add(
        "--allow-host",
        action="append",
        default=[],
        metavar="NAME",
        help="another name or address by which clients reach this server (repeatable)",
    )
    tokens = serve.add_mutually_exclusive_group()
    tokens.add_argument("--tokens", type=Path, metavar="FILE", help="lines of NAME TOKEN, for http")
    tokens.add_argument("--no-token", action="store_true", help="let in any local program")
    add(
        "--on-wait",
        type=command_option,
        default=[],
        metavar="COMMAND",
        help="run this for each new request and doubt, which it gets as JSON on standard input",
    )
    add(
        "--wait",
        type=seconds_option,
        default=0,
        metavar="SECONDS",
        help="keep a call open this long for a person to approve it, and do not ask in the client",
    )
    add("--strict-errors", action="store_true", help="set isError on any refusal")
    add("--tool-per-action", action="store_true", help="in place of the step tool")
    add("--no-ask", dest="ask", action="store_false", help="never ask for approval in the client")


@SERVE_COMMANDS.add("serve", add_serve_options)
def serve_command(
    agent: Agent,
    ledger: Ledger,
    options: Options,
    make_handlers: Callable[..., Handlers] = WorkflowHandlers,
) -> None:
    """Serve the workflow to an MCP client."""
    check_serve_options(agent, options)
    need_sdk()
    on_stdio = options.transport == "stdio"
    tokens = None
    if not (on_stdio or options.no_token):
        variable = agent.machine.setting("TOKEN")
        tokens = find_tokens(options.tokens, variable, ledger.path.with_name("token"))
    if on_stdio and os.isatty(0):
        explain_stdio(agent, ledger)
    settings = Settings(
        on_stdio,
        options.strict_errors,
        options.tool_per_action,
        options.ask,
        options.on_wait,
        partial(typed_command, agent, ledger),
        options.wait,
    )
    workers = Workers(in_order=on_stdio)
    handlers = make_handlers(agent, ledger, settings, workers)
    with closing(handlers.notices), closing(workers):
        server = handlers.build_server()
        if on_stdio:
            serve_stdio(server, workers)
            return
        address = Address(options.host, options.port, options.allow_host)
        streams = handlers.sends_progress or options.wait > 0
        on_listening = partial(say_how_to_connect, agent, tokens)
        serve_http(server, workers, address, tokens, streams, on_listening)


# ---- config --------------------------------------------------------------------------------------


def json_entry(name: str, command: str, arguments: list[str]) -> str:
    return json.dumps({"mcpServers": {name: {"command": command, "args": arguments}}}, indent=2)


def toml_entry(name: str, command: str, arguments: list[str]) -> str:
    values = [json.dumps(value, ensure_ascii=False) for value in (command, arguments)]
    # Unless it is required, Codex starts without a server that is slow to answer.
    return "[mcp_servers.{}]\ncommand = {}\nargs = {}\nrequired = true".format(name, *values)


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


CLIENT = option("client", nargs="?", type=client_option, choices=CLIENTS, default="claude-code")


@SERVE_COMMANDS.add("config", CLIENT)
def config_command(agent: Agent, ledger: Ledger, options: Options, *more_words: str) -> None:
    """Print the entry that connects a client to this server."""
    command = [*launch_words(agent.file), "serve", "--home", str(ledger.path.parent), *more_words]
    entry, place = CLIENTS[options.client]
    print(entry(agent.machine.name, command[0], command[1:]))
    warn(f"For {options.client}, merge this into {place}.")
    if ledger.key:
        warn("Your LEDGER_KEY is not shown. Add it to the entry's env.")


# ---- web -----------------------------------------------------------------------------------------


@SERVE_COMMANDS.add(
    "web", option("--port", type=port_option, default=0, help="default: any free one"), BY_OPTION
)
def web_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """Serve a page on which to watch sessions, and to approve, reject and settle."""
    from dict_machine.web.server import serve_page  # No other command waits for it to load.

    serve_page(agent, ledger, options)
