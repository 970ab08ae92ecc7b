"""demo: a script in the model's place. Also how a reply is shown, here and in play."""

import json
import os
import sys
from collections import Counter
from collections.abc import Callable, Generator
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Any

from dict_machine.inputs import example_inputs
from dict_machine.machine import EFFECT_KINDS, Reply, Workflow
from dict_machine.serving.describe import Agent, Step
from dict_machine.session import session_of
from dict_machine.text import say_timeline
from ledger import (
    DIM,
    GREEN,
    RED,
    START,
    YELLOW,
    CommandError,
    Ledger,
    Options,
    brief,
    say,
    warn,
)

DEMO_EXAMPLE = 'run(MACHINE, demo=[("first_action", {"an_input": 1}), ("next_action", {})])'
SDK_REQUIREMENT = "mcp>=2.4.1,<3"


USUAL_KEYS = {"session", "seq", "receipt", "action", "state", "status", "history"}
USUAL_KEYS |= {"earlier_entries", "valid_next_actions", "next_action_schemas", "next_hint"}


def need_sdk() -> None:
    from importlib.util import find_spec

    if not find_spec("mcp_types"):  # It came with version 2.
        raise CommandError(f"This needs the MCP SDK, {SDK_REQUIREMENT}, in {sys.executable}.")


def say_standing(reply: Reply) -> None:
    status = reply["status"]
    colour = {"in_doubt": RED, "waiting": YELLOW, "running": YELLOW}.get(status)
    state = brief(reply["state"], 500)
    say(f"  session {reply['session']} ({status.replace('_', ' ')}): {state}", colour)


def say_reply(reply: Reply) -> None:
    if reply.get("error") == "awaiting_approval":
        say(f"  WAITING: {reply['message']}", YELLOW)
    elif reply.get("error") == "in_doubt":
        say(f"  IN DOUBT: {reply['message']}", RED)
    elif "error" in reply:
        say(f"  REFUSED {reply['error']}: {reply['message']}", RED)
    else:
        if "history" in reply:  # It took no step, and its seq may be that of a refusal.
            say_standing(reply)
        elif "state" in reply:
            say(f"  ok, seq {reply['seq']}: {brief(reply['state'], 500)}", GREEN)
        for name in sorted(reply.keys() - USUAL_KEYS):
            say(f"  {name}: {brief(reply[name], 2000)}")
    say(f"  next: {', '.join(reply.get('valid_next_actions', [])) or 'nothing'}", DIM)


def with_client(agent: Agent, home: Path, work: Callable[[Any], Any], mode: str = "auto") -> Any:
    """Start the real server, and await `work` with the SDK's client for it."""
    need_sdk()
    import anyio
    from mcp import Client, MCPError, StdioServerParameters

    arguments = [str(agent.file), "serve", "--home", str(home)]
    server = StdioServerParameters(command=sys.executable, args=arguments, env=dict(os.environ))

    async def connect() -> Any:
        async with Client(server, mode=mode, read_timeout_seconds=60) as client:
            return await work(client)

    try:
        return anyio.run(connect)
    except* BrokenPipeError:
        raise BrokenPipeError from None
    except* MCPError:
        raise CommandError("The server did not answer. Its own message is above.") from None


def improvise(machine: Workflow) -> Generator[Step, Reply, None]:
    """A demo for an agent that brings none: one step too early, then the least trodden edge."""
    tried: Counter[str] = Counter()
    avoided = set(machine.actions_of("read", *EFFECT_KINDS))  # Not with made-up inputs.
    early = [name for name in machine.edges if name not in (START, *machine.edges[START])]
    action, state = early[-1] if early else "no such action", machine.initial
    for _ in range(5 * len(machine.actions)):
        reply = yield action, example_inputs(machine.schemas[action], state) if tried else {}
        if reply.get("error") in ("validation_failed", "action_error", "awaiting_approval"):
            avoided.add(action)
        if not (allowed := [name for name in reply["valid_next_actions"] if name not in avoided]):
            return
        action = min(allowed, key=lambda name: (tried[name], not machine.edges[name]))
        tried[action] += 1
        state = reply.get("state", state)


def demo_command(agent: Agent, ledger: Ledger, options: Options) -> int:
    """Drive the real server through refusals to the end, and show its record."""
    from tempfile import TemporaryDirectory

    machine = agent.machine
    script: Any = (step for step in agent.demo) if agent.demo else improvise(machine)

    async def drive(client: Any) -> Any:
        reply = None
        with suppress(StopIteration):
            while not (reply and reply.get("error") == "ledger_error"):
                action, inputs = script.send(reply)
                call = {"action": action, "inputs": inputs, "session": reply and reply["session"]}
                given = [f"{name}={json.dumps(value)}" for name, value in call.items() if value]
                say(f"> step({', '.join(given)})")
                reply = json.loads((await client.call_tool("step", call)).content[0].text)
                say_reply(reply)
        return reply

    with ExitStack() as stack:
        if not options.home:
            home = stack.enter_context(TemporaryDirectory())
            ledger = stack.enter_context(closing(Ledger(Path(home, ledger.path.name))))
        say(f"How a model would call the `step` tool of {machine.name}, and what it is told:")
        last = with_client(agent, ledger.path.parent, drive, "legacy")
        if last.get("error") == "ledger_error":
            return 1
        history, checked = ledger.history(last["session"]), ledger.verify()
        summary = session_of(machine, history).summary()
    print("\nWhat the ledger recorded:")
    say_timeline(summary, history)
    say(f"verify: {'intact' if checked['ok'] else 'FAILED'}, {checked['entries']} entries")
    if not agent.demo and summary["status"] != "finished":
        warn("This demo guessed its inputs, and took no step that touches the world.")
        warn(f"To reach the end, give it steps: {DEMO_EXAMPLE}")
    return 0 if checked["ok"] else 1
