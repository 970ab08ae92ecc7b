"""demo and play: a script, or a person, in the model's place."""

import json
import os
import re
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from itertools import chain
from pathlib import Path
from typing import Any

from dict_machine.commands.decide import agrees_to
from dict_machine.gate import Gate
from dict_machine.inputs import example_inputs, input_schemas
from dict_machine.machine import EFFECT_KINDS, Reply, Workflow
from dict_machine.serving.describe import Agent, Step, signature_text
from dict_machine.serving.server import ToolCall, call_tool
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
    os_user,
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


def say_reply(reply: Reply) -> None:
    if reply.get("error") == "awaiting_approval":
        say(f"  WAITING: {reply['message']}", YELLOW)
    elif reply.get("error") == "in_doubt":
        say(f"  IN DOUBT: {reply['message']}", RED)
    elif "error" in reply:
        say(f"  REFUSED {reply['error']}: {reply['message']}", RED)
    else:
        if "state" in reply:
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
        return call_tool(agent, ToolCall(name, typed_inputs(rest, schemas)), gate)
    return gate.step(name)


def approved_here(gate: Gate, seq: int) -> bool:
    """For a moment, the player is a person again."""
    try:
        agreed = agrees_to(gate.machine, gate.ledger, seq, approves=True)
    except CommandError as error:
        say(f"  {error}", DIM)
        return False
    return agreed and "error" not in gate.approve(seq, by=os_user())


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


def play_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """Take the model's place at a prompt."""
    machine = agent.machine
    gate = Gate(machine, ledger)
    gate.current = options.session and ledger.resolve(options.session)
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
            say_reply(reply := play_line(agent, gate, line))
            if reply.get("error") == "awaiting_approval" and approved_here(gate, reply["approval"]):
                say_reply(play_line(agent, gate, line))
        except (ValueError, RecursionError) as error:
            say(f"  Cannot read that line: {error}.", RED)
    if gate.current:
        say(f"This was session {gate.current}.")
