"""Time a wrapped read and a wrapped write beside the same calls made directly.

    npm install --prefix tests/node && python benchmarks/wrap.py

The server is the official filesystem server, and the gate is the file that `wrap` writes for it,
less its approvals. All calls take turns behind bare pipes, and each figure is a median. Stores go
in the temporary folder, which should be on a real disk.
"""

import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from bare_client import ask, launch
from effects import new_session, serve

ROUNDS, TEXT = 500, "A line of text.\n" * 64
MODULES = Path(__file__).resolve().parents[1] / "tests/node/node_modules"
FILESYSTEM = MODULES / "@modelcontextprotocol/server-filesystem/dist/index.js"


def wrapped(command, folder):
    agent = folder / "files_gate.py"
    words = [sys.executable, "-m", "dict_machine", "wrap", "-o", agent, "--", *command]
    subprocess.run(words, check=True, capture_output=True)
    agent.write_text(agent.read_text().replace("dict.fromkeys(IRREVERSIBLE, True)", "{}"))
    return [sys.executable, agent, "serve", "--home", folder / "store"]


def seconds_of(server, tool, arguments):
    result, seconds = ask(server, "tools/call", {"name": tool, "arguments": arguments})
    assert "error" not in result["structuredContent"], result
    return seconds


def compare(folder, stack):
    command, file = ["node", str(FILESYSTEM), str(folder)], folder / "file.txt"
    file.write_text(TEXT)
    direct = stack.enter_context(launch(command, stderr=subprocess.DEVNULL)[0])
    gate = stack.enter_context(launch(wrapped(command, folder), stderr=subprocess.DEVNULL)[0])
    plain = stack.enter_context(serve(folder / "plain"))
    tools = {
        "read_text_file": {"path": str(file)},
        "write_file": {"path": str(file), "content": TEXT},
    }
    calls = {"plain": (plain, "step", {"action": "plain", "session": new_session(plain)})}
    session = new_session(gate)
    for tool, inputs in tools.items():
        calls[tool, "direct"] = direct, tool, inputs
        calls[tool, "gate"] = gate, "step", {"action": tool, "inputs": inputs, "session": session}
    rounds = [{name: seconds_of(*call) for name, call in calls.items()} for _ in range(ROUNDS)]
    ms = {name: median(times[name] for times in rounds) * 1000 for name in calls}
    print(f"a plain step: {ms['plain']:.2f} ms ({ROUNDS} calls of each kind)")
    for tool in tools:
        bare, gated = ms[tool, "direct"], ms[tool, "gate"]
        added = f"{(gated - bare) / ms['plain']:.1f} plain steps added"
        print(f"{tool}: {bare:.2f} ms direct, {gated:.2f} ms wrapped: {added}")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, ExitStack() as servers:
        compare(Path(scratch).resolve(), servers)
