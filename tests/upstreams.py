"""The servers that the tests wrap: two real ones, and mock_upstream.py."""

import base64
import json
import os
import shutil
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from support import ROOT, Wire, call, command, process

FILESYSTEM = ROOT / "tests/node/node_modules/@modelcontextprotocol/server-filesystem/dist/index.js"
MOCK = ROOT / "tests/mock_upstream.py"
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
)


def filesystem_server(folder):
    assert FILESYSTEM.exists(), "First run: npm install --prefix tests/node"
    return [shutil.which("node"), str(FILESYSTEM), str(folder)]


def git_server(repository):
    return [sys.executable, "-m", "mcp_server_git", "--repository", str(repository)]


def new_repository(folder):
    folder.mkdir()
    call("git", "init", "--quiet", cwd=folder)
    call("git", "config", "user.name", "Test", cwd=folder)
    call("git", "config", "user.email", "test@example.com", cwd=folder)
    call("git", "commit", "--quiet", "--allow-empty", "--message", "Begin", cwd=folder)
    return folder


def tool(name, properties=None, required=(), **annotations):
    schema = {"type": "object", "properties": properties or {}, "required": list(required)}
    return {"name": name, "inputSchema": schema, "annotations": annotations}


def mock_server(folder, tools=()):
    """Its command. It lists these tools, and keeps its notes in that folder."""
    Path(folder, "tools.json").write_text(json.dumps(list(tools)))
    return [sys.executable, "-I", str(MOCK), str(folder)]


def notes(folder, kind):
    """What the mock has noted: each of its `starts`, or each of its `calls`."""
    file = Path(folder, kind)
    return list(map(json.loads, file.read_text().splitlines())) if file.exists() else []


def wrap(file, server, *options, code=0, **variables):
    words = "dict_machine", "wrap", "-o", file, *options, "--", *server
    return command("-m", *words, code=code, cwd=Path(file).parent, **variables)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return found


def has_ended(pid):
    """A process that has ended may still be listed, until its parent has collected it."""
    try:
        os.kill(pid, 0)
        return call("ps", "-o", "stat=", "-p", str(pid), cwd=ROOT).startswith("Z")
    except (ProcessLookupError, AssertionError):
        return True


class Pipelined(Wire):
    """A client that can leave calls unanswered while it makes others."""

    def begin(self, action, inputs=None, **more):
        params = {"name": "step", "arguments": {"action": action, "inputs": inputs or {}, **more}}
        request = {"jsonrpc": "2.0", "id": os.urandom(4).hex(), "method": "tools/call"}
        print(json.dumps(request | {"params": params}), file=self.child.stdin, flush=True)

    def next_reply(self):
        return json.loads(self.child.stdout.readline())["result"]["structuredContent"]


@contextmanager
def served(file, home, *flags, **variables):
    with process(file, "serve", "--home", home, *flags, **variables) as child:
        yield Pipelined(child)
