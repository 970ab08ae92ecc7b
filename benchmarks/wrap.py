"""Make the same calls of real servers directly and through a gate: bytes, time and questions.

    npm install --prefix tests/node && python benchmarks/wrap.py

The servers are the official filesystem and git servers, and each gate is the file that `wrap`
writes. Whenever it asks, a person approves that tool for an hour. All calls take turns behind bare
pipes, and each time is a median. Stores go in the temporary folder, which should be on a real disk.
"""

import json
import re
import runpy
import subprocess
import sys
import time
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from bare_client import launch
from effects import new_session, serve

LINE = "A line of text.\n"
SIZES = {"1 kB": (LINE * 64, 300), "1 MB": (LINE * 64_000, 20)}  # A file's text, and the rounds.
MODULES = Path(__file__).resolve().parents[1] / "tests/node/node_modules"
FILESYSTEM = MODULES / "@modelcontextprotocol/server-filesystem/dist/index.js"


class Client:
    """It counts the bytes of all replies, the gate's own too, and the questions to a person."""

    def __init__(self, server, gate=None):
        self.server, self.gate, self.bytes, self.questions = server, gate, 0, 0

    def call(self, tool, **arguments):
        """The seconds that the call took, once it was allowed."""
        params = {"name": tool, "arguments": arguments}
        line = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params})
        started = time.perf_counter()
        print(line, file=self.server.stdin, flush=True)
        reply = self.server.stdout.readline()
        seconds = time.perf_counter() - started
        self.bytes += len(reply.encode())
        if not json.loads(reply)["result"].get("isError"):
            return seconds
        request = re.search(r"Request (\d+) waits", reply)
        assert request, reply
        self.questions += 1
        self.gate.approve(int(request[1]), by="benchmark", lasts=timedelta(hours=1))
        return self.call(tool, **arguments)


def direct_and_wrapped(commands, folder, stack):
    file, home = folder / "my_gate.py", folder / "store"
    wrap = [sys.executable, "-m", "dict_machine", "wrap", "-o", file, "--", *commands[1]]
    subprocess.run(wrap, check=True, capture_output=True)
    gated = [sys.executable, file, "serve", "--home", home, "--", *commands[1]]
    servers = [launch(words, stderr=subprocess.DEVNULL)[0] for words in (commands[0], gated)]
    direct, wrapped = map(stack.enter_context, servers)
    gate = stack.enter_context(runpy.run_path(str(file))["GATE"].open(home))
    return Client(direct), Client(wrapped, gate)


def edit_files(client, folder):
    """An hour's edits, as a model might make them: 12 notes of 2 kB, in 63 calls."""
    client.call("create_directory", path=str(folder / "done"))
    for number in range(12):
        path = str(folder / f"note{number}.txt")
        client.call("list_directory", path=str(folder))
        client.call("write_file", path=path, content=f"Draft\n{LINE * 128}")
        client.call("read_text_file", path=path)
        client.call("edit_file", path=path, edits=[{"oldText": "Draft", "newText": "Final"}])
        client.call("read_text_file", path=path)
    for name in "note0.txt", "note1.txt":
        client.call("move_file", source=str(folder / name), destination=str(folder / "done" / name))


def commit_files(client, folder):
    """Eight commits, in 41 calls."""
    where = {"repo_path": str(folder)}
    for number in range(8):
        (folder / f"note{number}.txt").write_text(LINE * 32)
        client.call("git_status", **where)
        client.call("git_add", **where, files=[f"note{number}.txt"])
        client.call("git_diff_staged", **where)
        client.call("git_commit", **where, message=f"Add note {number}")
        client.call("git_log", **where, max_count=3)
    client.call("git_reset", **where)


def filesystem_server(folder):
    folder.mkdir(parents=True)
    return ["node", str(FILESYSTEM), str(folder)]


def git_server(folder):
    folder.mkdir(parents=True)
    git = ["git", "-C", folder, "-c", "user.name=A", "-c", "user.email=a@example.com"]
    for words in ["init"], ["commit", "--allow-empty", "--message", "Begin"]:
        subprocess.run([*git, *words], check=True, capture_output=True)
    return [sys.executable, "-m", "mcp_server_git", "--repository", str(folder)]


def compare_replies(server, work, folder, stack):
    places = folder / "a", folder / "b"
    direct, wrapped = direct_and_wrapped([server(place) for place in places], folder, stack)
    work(direct, places[0])
    work(wrapped, places[1])
    sizes = f"{direct.bytes / 1000:.1f} kB direct, {wrapped.bytes / 1000:.1f} kB wrapped"
    ratio = f"{wrapped.bytes / direct.bytes:.2f} times"
    print(f"{folder.name}: {sizes} ({ratio}); {wrapped.questions} questions")


def compare_times(folder, stack):
    direct, wrapped = direct_and_wrapped([filesystem_server(folder)] * 2, folder, stack)
    plain, path = Client(stack.enter_context(serve(folder / "plain"))), str(folder / "file.txt")
    session = new_session(plain.server)
    for size, (text, rounds) in SIZES.items():
        for tool, inputs in ("write_file", {"content": text}), ("read_text_file", {}):
            times = [
                (
                    plain.call("step", action="plain", session=session),
                    direct.call(tool, path=path, **inputs),
                    wrapped.call(tool, path=path, **inputs),
                )
                for _ in range(rounds)
            ]
            step, bare, gated = (median(column) * 1000 for column in zip(*times, strict=True))
            added = f"{(gated - bare) / step:.1f} plain steps of {step:.1f} ms added"
            print(f"{tool}, {size}: {bare:.1f} ms direct, {gated:.1f} ms wrapped: {added}")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, ExitStack() as servers:
        top = Path(scratch).resolve()
        compare_replies(filesystem_server, edit_files, top / "filesystem", servers)
        compare_replies(git_server, commit_files, top / "git", servers)
        compare_times(top / "times", servers)
