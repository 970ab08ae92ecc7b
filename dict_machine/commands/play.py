"""play and demo: a person, or a script, takes the model's place."""

import io
import json
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import chain, count
from pathlib import Path
from typing import Any

from dict_machine.approvals import check_decidable
from dict_machine.commands.decide import say_case
from dict_machine.commands.launch import has_terminal, need_sdk, with_client
from dict_machine.commands.options import Family, flag, option
from dict_machine.errors import Refusal
from dict_machine.gate import Gate
from dict_machine.inputs import example_inputs, required_inputs
from dict_machine.machine import EFFECT_KINDS, Machine, Reply
from dict_machine.pending import Item
from dict_machine.schemas import input_schemas
from dict_machine.serving.describe import VERSION, Agent, Step, signature_text
from dict_machine.serving.handlers import ToolCall
from dict_machine.serving.server import call_tool
from dict_machine.session import session_of
from dict_machine.text import brief, say_timeline, shorten
from ledger import DIM, GREEN, RED, START, YELLOW, CommandError, Ledger, Options, os_user, say, warn

PLAY_COMMANDS = Family()

# ---- Showing a reply -----------------------------------------------------------------------------

USUAL_KEYS = {"session", "seq", "receipt", "action", "state", "status", "history"}
USUAL_KEYS |= {"earlier_entries", "valid_next_actions", "next_action_schemas", "next_hint"}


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
    if "valid_next_actions" in reply:  # An agent's own tool may know of no session.
        say(f"  next: {', '.join(reply['valid_next_actions']) or 'nothing'}", DIM)


# ---- demo ----------------------------------------------------------------------------------------

DEMO_EXAMPLE = 'run(MACHINE, demo=[("first_action", {"an_input": 1}), ("next_action", {})])'


def improvise(machine: Machine) -> Generator[Step, Reply, None]:
    """A demo for an agent that brings none: one step too early, then the least trodden edge."""
    tried: Counter[str] = Counter()
    avoided = {*machine.actions_of(*EFFECT_KINDS), *machine.free_reads}
    early = [name for name in machine.edges if name not in (START, *machine.edges[START])]
    action, state = early[-1] if early else "no such action", machine.initial
    for _ in range(5 * len(machine.actions)):
        reply = yield action, example_inputs(machine.schemas[action], state) if tried else {}
        if reply.get("error") in ("validation_failed", "action_error", "awaiting_approval"):
            avoided.add(action)
        if not (allowed := [name for name in reply["valid_next_actions"] if name not in avoided]):
            return
        action = min(allowed, key=lambda name: (tried[name], not machine.edges[name]))
        if tried[action] == 3:  # It is only going round in circles.
            return
        tried[action] += 1
        state = reply.get("state", state)


@PLAY_COMMANDS.add("demo")
def demo_command(agent: Agent, ledger: Ledger, options: Options) -> int:
    """Drive the real server through refusals to the end, and show its record."""
    from tempfile import TemporaryDirectory

    machine = agent.machine
    script: Any = (step for step in agent.demo) if agent.demo else improvise(machine)

    async def drive(client: Any) -> Any:
        reply = session = None
        with suppress(StopIteration):
            while not (reply and reply.get("error") == "ledger_error"):
                action, inputs = script.send(reply)
                call = {"action": action, "inputs": inputs, "session": session}
                given = [f"{name}={json.dumps(value)}" for name, value in call.items() if value]
                say(f"> step({', '.join(given)})")
                reply = json.loads((await client.call_tool("step", call)).content[0].text)
                say_reply(reply)
                session = reply.get("session") or session  # A read may be in none.
        return reply, session

    with ExitStack() as stack:
        if not options.home:
            home = stack.enter_context(TemporaryDirectory())
            ledger = stack.enter_context(closing(Ledger(Path(home, ledger.path.name))))
        say(f"How a model would call the `step` tool of {machine.name}, and what it is told:")
        last, session = with_client(agent, ledger.path.parent, drive, "legacy")
        if last.get("error") == "ledger_error":
            return 1
        history, checked = ledger.history(session), ledger.verify()
        summary = session_of(machine, history).summary() if history else {}
    if history:
        print("\nWhat the ledger recorded:")
        say_timeline(summary, history)
    say(f"verify: {'intact' if checked['ok'] else 'FAILED'}, {checked['entries']} entries")
    if not agent.demo and summary.get("status") != "finished":
        warn("This demo guessed its inputs, and so took no effect.")
        warn(f"To reach the end, give it steps: {DEMO_EXAMPLE}")
    return 0 if checked["ok"] else 1


# ---- What a person types -------------------------------------------------------------------------

PLAYED_TOOLS: dict[str, dict[str, Any]] = {
    "step": {"action": {}, "inputs": {"type": "object"}, "session": {}},
    "fork_at": {"sequence_id": {"type": "integer"}, "session": {}},
    "get_session": {"session": {}},
    "reset_session": {"session": {}},
}
# Each pattern finds an input's name, if it has one, and then a value that is quoted or bare.
# A quote closes only at the end of a word, so an apostrophe is none. Quotes may be curly.
QUOTED_VALUE = r"""(?:["\u201c\u201e](?P<double>(?:\\"|[^"])*?)["\u201c\u201d](?![^\s,;])"""
QUOTED_VALUE += r"""|['\u2018](?P<single>.*?)['\u2019](?![^\s,;]))"""
INPUT_PATTERN = r"(?:(?P<name>\w+)\s*%s\s*)?(?:" + QUOTED_VALUE + r"|(?P<bare>\[.*?\]|\{.*\}|%s))"
SPACED_INPUT = re.compile(INPUT_PATTERN % ("=", r"\S+"))
BRACKETED_INPUT = re.compile(INPUT_PATTERN % (r"(?:=|:\s)", r"[^\s,;][^,;]*"))
OPENING_QUOTES = tuple("\"'\u201c\u201e\u2018")


def typed_value(text: str, schema: dict[str, Any]) -> Any:
    """A value as a model would send it. What does not fit stays text, for the gate to judge."""
    if "items" in schema and not text.startswith("["):
        return [typed_value(item.strip(), schema["items"]) for item in text.split(",")]
    if schema.get("type", "string") != "string":
        with suppress(ValueError):
            return json.loads(text, parse_constant=str)
    return text


def begins_input(word: str, name: str, schemas: dict[str, Any]) -> bool:
    """Whether a bare word is the value of the next input, and no part of the text before it."""
    if name in required_inputs(schemas) or schemas[name].get("type", "string") == "string":
        return True
    if schemas[name]["type"] == "boolean":
        return word.lower() in ("true", "false", "yes", "no")
    return not isinstance(typed_value(word, schemas[name]), str)


def typed_inputs(text: str, schemas: dict[str, Any]) -> dict[str, Any]:
    """The inputs that a person typed after an action."""
    pattern = SPACED_INPUT
    if text.startswith("("):
        if not text.endswith(")"):
            raise ValueError("its bracket is never closed")
        pattern, text = BRACKETED_INPUT, text[1:-1].strip()
    if text.startswith("{"):
        return dict(json.loads(text))
    inputs: dict[str, Any] = {}
    sentence_input, sentence_start = "", 0  # The last input, if it was text with no quotes.
    for found in pattern.finditer(text):
        name = found["name"] or next((known for known in schemas if known not in inputs), "")
        bare = (found["bare"] or "").strip()
        is_next = name and (found["name"] or not bare or begins_input(bare, name, schemas))
        if sentence_input and not is_next:
            inputs[sentence_input] = text[sentence_start : found.end()].strip()
            continue
        if not name:
            raise ValueError("it has too many values")
        if bare.startswith(OPENING_QUOTES):
            raise ValueError("it has a quote that is never closed")
        value = (found["double"] or "").replace('\\"', '"') or found["single"] or bare
        inputs[name] = typed_value(value, schemas.get(name, {}))
        sentence_input = name if bare and isinstance(inputs[name], str) else ""
        sentence_start = found.start("bare")
    return inputs


def typed_call(agent: Agent, line: str, session: str | None) -> ToolCall:
    """The call that a model would make. Like a model, it passes on the session that it was told."""
    name = re.split(r"[\s(]", line)[0]
    rest = line.removeprefix(name).strip()
    arguments: dict[str, Any]
    if name in agent.machine.actions:
        arguments = {"action": name, "inputs": typed_inputs(rest, agent.machine.schemas[name])}
        name = "step"
    elif name in agent.tools:
        return ToolCall(name, typed_inputs(rest, input_schemas(agent.tools[name])))
    elif name in PLAYED_TOOLS:
        arguments = typed_inputs(rest, PLAYED_TOOLS[name])
    else:
        name, arguments = "step", {"action": name or line}
    if session:
        arguments.setdefault("session", session)
    return ToolCall(name, arguments)


def typed_line(prompt: str) -> str | None:
    try:
        line = input(prompt).strip()
    except EOFError:
        print()
        return None
    if not sys.stdin.isatty():
        say(line)  # As a terminal would have shown it.
    return line


# ---- --wire --------------------------------------------------------------------------------------


WIRE_WIDTH, WIRE_DEPTH = 100, 3  # characters, and levels of nesting


def outline(label: str, value: Any, end: str = "", depth: int = 0) -> Iterator[str]:
    """JSON for a person: what is too long for one line is opened out, or else cut short."""
    if isinstance(value, dict) and "name" in value:  # So that a tool's line begins with its name.
        value = {"name": value["name"]} | value
    line = label + json.dumps(value, ensure_ascii=False) + end
    if len(line) <= WIRE_WIDTH or depth == WIRE_DEPTH or not isinstance(value, dict | list):
        yield shorten(line, WIRE_WIDTH)
        return
    brackets, indent = "{}" if isinstance(value, dict) else "[]", "  " * (depth + 2)
    yield label + brackets[0]
    for number, item in enumerate(value, 1):
        key, part = (f'"{item}": ', value[item]) if isinstance(value, dict) else ("", item)
        yield from outline(f"{indent}  {key}", part, "," if number < len(value) else "", depth + 1)
    yield indent + brackets[1] + end


def say_message(arrow: str, message: dict[str, Any], colour: str) -> None:
    if "structuredContent" in message.get("result", {}):
        content = {"content": "(the structuredContent again, as text)"}
        message = message | {"result": message["result"] | content}
    for line in outline(f"{arrow} ", message):
        say(line, colour)


class WireClient:
    """An MCP client that shows every message. It is written out, since the SDK's hides them."""

    def __init__(self, agent: Agent, home: Path) -> None:
        command = [sys.executable, str(agent.file), "serve", "--home", str(home)]
        pipe = subprocess.PIPE
        self.server: Any = subprocess.Popen(command, stdin=pipe, stdout=pipe, encoding="utf-8")
        self.ids = count(1)

    def greet(self) -> None:
        say("A real server is running. Each --> message is sent to it, and each <-- comes back.")
        say("A message is one line of JSON. A long one is opened out here, and cut short at ...")
        client = {"name": "play", "version": VERSION}
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
        self.request("initialize", hello)
        self.send({"method": "notifications/initialized"})
        self.request("tools/list", {})
        say()

    def send(self, message: dict[str, Any]) -> None:
        message = {"jsonrpc": "2.0"} | message
        say_message("-->", message, YELLOW)
        with suppress(OSError):  # The server has died, as the wait for its answer will report.
            print(json.dumps(message), file=self.server.stdin, flush=True)

    def request(self, method: str, params: dict[str, Any]) -> Any:
        self.send({"id": next(self.ids), "method": method, "params": params})
        for line in self.server.stdout:
            if '"jsonrpc"' not in line:  # The agent printed this before it began to serve.
                say(f"<-- {line.rstrip()}", DIM)
                continue
            answer = json.loads(line)
            say_message("<--", answer, DIM)
            if "error" in answer:
                raise ValueError(answer["error"]["message"].rstrip("."))
            if "result" in answer:
                return answer["result"]
        raise CommandError("The server ended without answering.")

    def call(self, call: ToolCall) -> Reply:
        reply: Reply = json.loads(self.request("tools/call", call._asdict())["content"][0]["text"])
        return reply

    def close(self) -> None:
        self.server.communicate()  # A server ends when its input does.


# ---- The prompt ----------------------------------------------------------------------------------


PLAY_HELP = """\
You are the model. Type an action and then its inputs, in the order shown below, or as name=value.
Put quotes round text that another input follows, and commas between a list's items.
Also: {}, help, quit."""


def decide_at_prompt(gate: Gate, seq: int) -> bool:
    """For a moment, the player is a person again. True if the call is now approved."""
    if not has_terminal():
        say("  Only a person may decide this, and standard input is not a terminal.", DIM)
        return False
    try:
        session, request = check_decidable(gate.machine, gate.ledger, seq, approves=True)
    except Refusal as refused:  # Somebody else has been quicker.
        say(f"  {refused}", DIM)
        return False
    say_case(gate.ledger, Item("waiting", session, request))
    answer = (typed_line(f"Approve this {request['action']}? [y/n/later] ") or "").lower()
    if answer not in ("y", "yes", "n", "no"):
        say(f"  Request {seq} still waits. Repeat the step once it is approved.", YELLOW)
        return False
    approves = answer.startswith("y")
    decision = (gate.approve if approves else gate.reject)(seq, by=os_user())
    if "error" in decision:
        say_reply(decision)
    elif not approves:
        say(f"  Request {seq} is rejected.", YELLOW)
    return approves and "error" not in decision


def begins_new_session(gate: Gate, call: ToolCall, session: str | None) -> bool:
    """A first action that follows a finished session begins another, as it would for a model."""
    if not session or call.arguments.get("action") not in list(gate.machine.edges[START]):
        return False
    return gate.get_session(session).get("status") == "finished"


def say_play_help(agent: Agent, gate: Gate, session: str | None) -> None:
    print(PLAY_HELP.format(", ".join([*PLAYED_TOOLS, *agent.tools])))
    for action in agent.machine.actions:
        say(f"  {signature_text(agent.machine, action)}")
    if session:
        say_reply(gate.get_session(session))
    else:
        say_reply({"valid_next_actions": list(agent.machine.edges[START])})


def play_at_prompt(
    agent: Agent, gate: Gate, session: str | None, send: Callable[[ToolCall], Reply]
) -> None:
    lines = iter(partial(typed_line, "> "), None)
    for line in filter(None, chain(["help"], lines)):
        is_action = line in agent.machine.actions
        if line in ("quit", "exit") and not is_action:
            break
        if line == "help" and not is_action:
            say_play_help(agent, gate, session)
            continue
        try:
            if begins_new_session(gate, typed_call(agent, line, None), session):
                session = None
            reply = send(typed_call(agent, line, session))
        except (ValueError, RecursionError) as error:
            say(f"  Cannot read that line: {error}.", RED)
            continue
        say_reply(reply)
        session = reply.get("session") or session
        if reply.get("error") == "awaiting_approval" and decide_at_prompt(gate, reply["approval"]):
            say_reply(send(typed_call(agent, line, session)))
    if session:
        say(f"This was session {session}.")


@PLAY_COMMANDS.add(
    "play",
    option("session", nargs="?", metavar="ID", help="a session to go on with, or last"),
    flag("--wire", "use a real server, and show each message"),
)
def play_command(agent: Agent, ledger: Ledger, options: Options) -> None:
    """Take the model's place at a prompt."""
    if isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():  # Not the code page.
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape")
    gate = Gate(agent.machine, ledger)
    session = options.session and ledger.resolve(options.session)
    if not options.wire:
        play_at_prompt(agent, gate, session, lambda call: call_tool(agent, call, gate))
        return
    need_sdk()
    with closing(WireClient(agent, ledger.path.parent)) as client:
        client.greet()
        play_at_prompt(agent, gate, session, client.call)
