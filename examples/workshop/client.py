"""A small MCP client, with you in the model's place: python client.py FOLDER/tiny_agent.py

It starts the server anew for each request, so that it sees your edits and outlives a crash. The
server runs in the folder of its own file, and so keeps its ledger there.
"""

import json
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

HELP = "You are the model. Type an action and then its inputs. Also: tools, help, quit."
HELLO = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "workshop", "version": "1"},
}
QUOTES = "\"'\u201c\u201d\u2018\u2019"  # Straight and curly.


def send(server: Any, **message: Any) -> None:
    print(json.dumps({"jsonrpc": "2.0"} | message), file=server.stdin, flush=True)


def receive(server: Any) -> Any:
    for line in server.stdout:
        if '"jsonrpc"' not in line:  # This came from a print() that you added to the server.
            print(line, end="")
            continue
        answer = json.loads(line)
        if "error" in answer:  # The request itself failed, which is not the same as a refusal.
            raise ConnectionError(f"The server failed: {answer['error']['message']}")
        return answer["result"]
    raise ConnectionError("The server ended without answering.")


@contextmanager
def connect(file: Path) -> Iterator[Any]:
    """Start the server, and greet it."""
    command = [sys.executable, file.name]
    pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, cwd=file.parent, **pipes) as server:
        send(server, id=1, method="initialize", params=HELLO)
        receive(server)
        send(server, method="notifications/initialized")
        yield server


def list_tools(server: Any) -> Any:
    send(server, id=2, method="tools/list")
    return receive(server)["tools"]


def read_inputs(text: str, names: list[str]) -> dict[str, Any]:
    """Each word is the value of one input, and the last input takes the rest of the line."""
    inputs = {}
    for name, word in zip(names, text.split(maxsplit=len(names) - 1), strict=False):
        value = word.removeprefix(f"{name}=")
        try:
            inputs[name] = json.loads(value)  # So that 5 is a number.
        except ValueError:
            inputs[name] = value.strip(QUOTES)
    return inputs


def take_step(server: Any, action: str, text: str, session: str) -> Any:
    # Like a model, learn the names of the action's inputs from the tool's description.
    about = list_tools(server)[0]["inputSchema"]["properties"]["inputs"]["description"]
    names = json.loads(about.partition(": ")[2]).get(action, ["value"])
    arguments = {"action": action, "inputs": read_inputs(text, names), "session": session}
    send(server, id=3, method="tools/call", params={"name": "step", "arguments": arguments})
    return receive(server)["structuredContent"]


def show_tools(server: Any) -> None:
    for tool in list_tools(server):
        print(f"  {tool['name']}: {tool['description']}")
        for name, schema in tool["inputSchema"]["properties"].items():
            print(f"    {name} ({schema['type']}): {schema.get('enum') or schema['description']}")


def main(file: Path) -> None:
    print(HELP)
    session = ""
    is_over = False
    while (line := input("> ").strip()) not in ("quit", "exit"):
        action, _, text = line.partition(" ")
        if action in ("", "help"):
            print(HELP)
            continue
        if action == "take_order" and is_over:
            session = ""  # With no session, the server begins a new order.
        try:
            with connect(file) as server:
                if action == "tools":
                    show_tools(server)
                    continue
                reply = take_step(server, action, text, session)
        except OSError as error:
            print(f"  {error}")
            continue
        session = reply.get("session", "")
        is_over = not reply["valid_next_actions"]
        for name, value in reply.items():
            print(f"  {name}: {json.dumps(value, ensure_ascii=False)}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Name the server's file, such as: python client.py graph/tiny_agent.py")
    if not Path(sys.argv[1]).is_file():
        sys.exit(f"There is no file {sys.argv[1]}.")
    try:
        main(Path(sys.argv[1]))
    except (EOFError, KeyboardInterrupt):
        print()
