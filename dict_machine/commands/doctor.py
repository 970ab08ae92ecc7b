"""doctor: check the graph, the store, the SDK and any upstream server, and record nothing."""

import inspect
import os
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any

from dict_machine.commands.launch import with_client
from dict_machine.commands.options import Family
from dict_machine.commands.viewer import missing_text
from dict_machine.errors import Cancelled, Refusal
from dict_machine.once import check_not_renamed
from dict_machine.serving.describe import Agent
from dict_machine.values import as_state
from ledger import (
    GREEN,
    RED,
    CommandError,
    Ledger,
    LedgerError,
    Options,
    reindex_command,
    say,
    trusted,
)

DOCTOR_COMMANDS = Family()
ROOM_NEEDED = 100_000  # bytes: the journal and the new pages of a few steps


def check_graph(agent: Agent, ledger: Ledger) -> str:
    machine = agent.machine
    edges = [guard for targets in machine.edges.values() for guard in targets.values()]
    guards = dict.fromkeys(filter(inspect.isfunction, edges))
    for guard in guards:
        try:
            guard(as_state(machine.initial))
        except (Exception, SystemExit) as error:
            # Only an unknown name or `state.key` is surely a bug. It may just need a later state.
            if isinstance(error, NameError) or isinstance(getattr(error, "obj", None), dict):
                raise CommandError(f"The guard '{guard.__name__}' cannot run: {error}.") from None
    guarded = len(edges) - edges.count(None)
    return f"{len(machine.actions)} actions, {len(edges)} edges, {guarded} of them guarded"


def check_room(folder: Path, store: Path) -> None:
    """Really write, because free space says nothing of a quota or of a limit on a file's size."""
    from tempfile import TemporaryFile

    try:
        with TemporaryFile(dir=folder) as probe:
            if os.name == "posix" and store.exists():  # A sparse file as long as the store.
                probe.seek(store.stat().st_size)
            probe.write(os.urandom(ROOM_NEEDED))
            probe.flush()
            os.fsync(probe.fileno())
    except OSError as error:
        raise CommandError(f"The disk is full, or takes no more in {folder}: {error}.") from None


def check_store(agent: Agent, ledger: Ledger) -> str:
    folder = next(folder for folder in ledger.path.parents if folder.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        raise CommandError(f"{folder} is not a folder that you may write to.")
    check_room(folder, ledger.path)
    for found in ledger.file_problems():
        raise CommandError(f"In {ledger.path}, {found['message']}.")
    if not (newest := ledger.newest()):
        return f"{ledger.path} will be made by the first step"
    with suppress(Cancelled), ledger.writing():
        trusted(newest[0])
        for action in agent.machine.once:
            check_not_renamed(agent.machine, ledger, action)
        raise Cancelled  # Even to commit nothing would stamp the store with today's format.
    if missing := ledger.count_missing():
        raise CommandError(missing_text(missing))
    return f"{ledger.path}, {newest[0]['seq']:,} entries, {'keyed' if ledger.key else 'no key'}"


def check_server(agent: Agent, ledger: Ledger) -> str:
    from importlib.metadata import version

    async def greet(client: Any) -> str:
        tools = (await client.list_tools()).tools
        return f"mcp {version('mcp')}, protocol {client.protocol_version}, {len(tools)} tools"

    return str(with_client(agent, ledger.path.parent, greet))


def find_upstreams(agent: Agent) -> dict[str, Any]:
    """Each Upstream beside the actions. The class is not imported, or `vendor` would carry it."""
    found = {}
    for action in agent.machine.actions.values():
        for name, value in getattr(inspect.unwrap(action), "__globals__", {}).items():
            if hasattr(type(value), "compare_tools"):
                found[name] = value
    return found


def check_upstream(upstream: Any, agent: Agent, ledger: Ledger) -> str:
    with closing(upstream):
        as_expected, report = upstream.compare_tools()
    if not as_expected:
        raise CommandError(report)
    return str(report)


@DOCTOR_COMMANDS.add("doctor")
def doctor_command(agent: Agent, ledger: Ledger, options: Options) -> int:
    """Check the graph, the store, the SDK and any upstream server, and record nothing."""
    checks: dict[str, Callable[[Agent, Ledger], str]]
    checks = {"graph": check_graph, "store": check_store, "server": check_server}
    for name, upstream in find_upstreams(agent).items():
        checks[f"upstream {name}"] = partial(check_upstream, upstream)
    return run_checks(checks, agent, ledger)


def run_checks(checks: dict[str, Any], agent: Agent, ledger: Ledger) -> int:
    code = 0
    for name, check in checks.items():
        try:
            say(f"ok      {name}: {check(agent, ledger)}", GREEN)
        except (CommandError, LedgerError, OSError, Refusal) as error:
            say(f"FAILED  {name}: {error}", RED)
            code = 1
    return code


@DOCTOR_COMMANDS.add("reindex")
def reindex_store_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """Build the store's indexes again, if verify finds one damaged."""
    reindex_command(ledger, options)
