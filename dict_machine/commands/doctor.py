"""doctor: check the graph, the store and the SDK, and record nothing."""

import inspect
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from dict_machine.commands.practice import with_client
from dict_machine.commands.viewer import missing_text
from dict_machine.errors import nearest
from dict_machine.machine import Guard, Workflow, as_state
from dict_machine.serving.describe import Agent
from ledger import GREEN, RED, YELLOW, CommandError, Ledger, LedgerError, Options, say, trusted

ROOM_NEEDED = 100_000  # bytes: the journal and the new pages of a few steps


def keys_read(guard: Guard) -> set[str]:
    """The keys that a guard reads as state["key"] or state.get("key")."""
    state = next(iter(inspect.signature(guard).parameters))
    return set(re.findall(rf"""\b{state}(?:\[|\.get\()["'](\w+)["']""", inspect.getsource(guard)))


def keys_set(machine: Workflow, guards: Iterable[Guard]) -> set[str]:
    """A key that an action sets is usually written somewhere in its file, outside the guards."""
    source = "".join(
        {inspect.getsource(sys.modules[f.__module__]) for f in machine.actions.values()}
    )
    for guard in guards:
        source = source.replace(inspect.getsource(guard), "")
    return {*machine.initial, *re.findall(r"""(\w+)(?:["']|=)""", source)}


def guard_doubts(machine: Workflow, guards: Iterable[Guard]) -> Iterator[str]:
    """Guesses from the source's text, which a sound workflow can prove wrong."""
    known = keys_set(machine, guards)
    for guard in guards:
        if not re.search(r"\breturn\b", inspect.getsource(guard)):
            yield f"The guard '{guard.__name__}' has no `return`, so it never opens its edge."
        for key in sorted(keys_read(guard) - known):
            doubt = f"The guard '{guard.__name__}' reads '{key}', which no action seems to set."
            yield doubt + nearest(key, known)


def check_graph(agent: Agent, ledger: Ledger) -> str:
    machine = agent.machine
    edges = [guard for targets in machine.edges.values() for guard in targets.values()]
    guards = dict.fromkeys(filter(inspect.isfunction, edges))
    for guard in guards:
        try:
            guard(as_state(machine.initial))
        except (Exception, SystemExit) as error:  # Most may only mean that it needs a later state.
            if isinstance(error, NameError) or isinstance(getattr(error, "obj", None), dict):
                raise CommandError(f"The guard '{guard.__name__}' cannot run: {error}.") from None
    with suppress(OSError, TypeError):  # There is no source to read.
        for doubt in guard_doubts(machine, guards):
            say(f"warning graph: {doubt}", YELLOW)
    for action in [name for name, inputs in machine.schemas.items() if "effect_key" in inputs]:
        say(
            f"warning graph: '{action}' is not an effect, so the model sends its effect_key.",
            YELLOW,
        )
    guarded = len(edges) - edges.count(None)
    return f"{len(machine.actions)} actions, {len(edges)} edges, {guarded} of them guarded"


def check_room(folder: Path, store: Path) -> None:
    """Really write, because free space says nothing of a quota or of a limit on a file's size."""
    from tempfile import TemporaryFile

    try:
        with TemporaryFile(dir=folder) as probe:
            if os.name == "posix" and store.exists():  # There, what is skipped takes no room.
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
    if not (newest := ledger.newest()):
        return f"{ledger.path} will be made by the first step"
    with ledger.writing():
        trusted(newest[0])
    if missing := ledger.count_missing():
        raise CommandError(missing_text(missing))
    return f"{ledger.path}, {newest[0]['seq']:,} entries, {'keyed' if ledger.key else 'no key'}"


def check_server(agent: Agent, ledger: Ledger) -> str:
    from importlib.metadata import version

    async def greet(client: Any) -> str:
        tools = (await client.list_tools()).tools
        return f"mcp {version('mcp')}, protocol {client.protocol_version}, {len(tools)} tools"

    return str(with_client(agent, ledger.path.parent, greet))


def doctor_command(agent: Agent, ledger: Ledger, options: Options) -> int:
    """Check the graph, the store and the SDK, and record nothing."""
    code = 0
    for name, check in {"graph": check_graph, "store": check_store, "server": check_server}.items():
        try:
            say(f"ok      {name}: {check(agent, ledger)}", GREEN)
        except (CommandError, LedgerError, OSError) as error:
            say(f"FAILED  {name}: {error}", RED)
            code = 1
    return code
