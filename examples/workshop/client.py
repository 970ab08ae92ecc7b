"""A small MCP client, with you in the model's place: python client.py FOLDER/tiny_agent.py

It starts the server anew for each step, so that it sees your edits and outlives a crash. The
server runs in the folder of its own file, and so keeps its ledger there.
"""

import json
import shlex
import subprocess
import sys
from pathlib import Path
from typing import Any

HELP = "Type an action and its inputs, such as: take_order item=latte. Or type new, or quit."
HELLO = {
    "protocolVersion": "2025-11-25",
    "capabilities": {},
    "clientInfo": {"name": "workshop", "version": "1"},
}


def send(server: Any, **message: Any) -> None:
    print(json.dumps({"jsonrpc": "2.0"} | message), file=server.stdin, flush=True)


def receive(server: Any) -> Any:
    for line in server.stdout:
        if '"jsonrpc"' in line:
            return json.loads(line)
        print(line, end="")  # This came from a print() that you added to the server.
    raise ConnectionError


def call_step(file: Path, arguments: dict[str, Any]) -> Any:
    command, pipe = [sys.executable, file.name], subprocess.PIPE
    with subprocess.Popen(command, cwd=file.parent, stdin=pipe, stdout=pipe, text=True) as server:
        send(server, id=1, method="initialize", params=HELLO)
        receive(server)
        send(server, method="notifications/initialized")
        send(server, id=2, method="tools/call", params={"name": "step", "arguments": arguments})
        answer = receive(server)
    if "error" in answer:  # The request itself failed, which is not the same as a refusal.
        return {"error": answer["error"]["message"]}
    return answer["result"]["structuredContent"]


def read_inputs(words: list[str]) -> dict[str, Any]:
    inputs = {}
    for word in words:
        name, equals, value = word.partition("=")
        if not (name and equals):
            raise ValueError("Write each input as name=value, with quotes round any spaces")
        try:
            inputs[name] = json.loads(value)  # So that 5 is a number.
        except ValueError:
            inputs[name] = value
    return inputs


def main(file: Path) -> None:
    print(HELP)
    session = ""
    while (line := input("> ").strip()) not in ("quit", "exit"):
        if line == "new":
            session = ""
            print("  The next step begins a new order.")
        elif line == "help":
            print(HELP)
        elif line:
            try:
                action, *words = shlex.split(line)
                inputs = read_inputs(words)
                reply = call_step(file, {"action": action, "inputs": inputs, "session": session})
            except ValueError as error:
                print(f"  {error}.")
            except ConnectionError:
                print("  The server ended without answering.")
            else:
                session = reply.pop("session", session)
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
