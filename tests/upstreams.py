"""The servers that the tests wrap: three real ones, and mock_upstream.py."""

import base64
import json
import os
import re
import runpy
import shutil
import sys
import time
from contextlib import contextmanager
from pathlib import Path

from support import HELLO, NEW, OLD, ROOT, Wire, call, command, process

FILESYSTEM = ROOT / "tests/node/node_modules/@modelcontextprotocol/server-filesystem/dist/index.js"
EVERYTHING = FILESYSTEM.parents[2] / "server-everything/dist/index.js"
MOCK = ROOT / "tests/mock_upstream.py"
PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
)


def filesystem_server(folder):
    assert FILESYSTEM.exists(), "First run: npm install --prefix tests/node"
    return [shutil.which("node"), str(FILESYSTEM), str(folder)]


def everything_server():
    assert EVERYTHING.exists(), "First run: npm install --prefix tests/node"
    return [shutil.which("node"), str(EVERYTHING), "stdio"]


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


@contextmanager
def mock_on_http(folder, tools=(), port=0):
    """It yields the mock's URL, which redirects to the same with a slash, and its process."""
    with process(*mock_server(folder, tools)[2:], f"--port={port}") as child:
        yield f"http://127.0.0.1:{int(child.stdout.readline())}/mcp", child


def notes(folder, kind):
    """What the mock has noted: its `starts`, `messages`, `calls` or `headers`."""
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


class RawClient:
    """A client of any stdio server, in either protocol. It gives each answer just as it came."""

    def __init__(self, child, era=OLD, capabilities=None):
        self.child, self.answers, self.heard, self.envelope = child, {}, [], {}
        hello = HELLO | {"capabilities": capabilities or {}}
        if era == NEW:
            about = {"clientInfo": hello["clientInfo"], "clientCapabilities": hello["capabilities"]}
            about["protocolVersion"] = NEW
            self.envelope = {f"io.modelcontextprotocol/{key}": about[key] for key in about}
            self.hello = self.ask("server/discover")["result"]
        else:
            self.hello = self.ask("initialize", **hello)["result"]
            self.send(method="notifications/initialized")

    def send(self, **message):
        print(json.dumps({"jsonrpc": "2.0", **message}), file=self.child.stdin, flush=True)

    def start(self, method, /, **params):
        number, meta = os.urandom(4).hex(), params.pop("_meta", {}) | self.envelope
        self.send(id=number, method=method, params=params | ({"_meta": meta} if meta else {}))
        return number

    def finish(self, number):
        while number not in self.answers:
            line = self.child.stdout.readline()
            assert line, self.child.stderr.read()
            message = json.loads(line)
            if "method" in message:
                self.heard.append(message)
            else:
                self.answers[message.pop("id")] = message
        return self.answers[number]

    def ask(self, method, /, **params):
        return self.finish(self.start(method, **params))

    def begin(self, tool, /, **arguments):
        return self.start("tools/call", name=tool, arguments=arguments)

    def call(self, tool, /, **arguments):
        return self.finish(self.begin(tool, **arguments))

    def says(self, tool, /, **arguments):
        """The text of a tool's result."""
        return text_of(self.call(tool, **arguments))

    def tool_names(self):
        return [tool["name"] for tool in self.ask("tools/list")["result"]["tools"]]


def text_of(answer):
    return "".join(block["text"] for block in answer["result"]["content"])


@contextmanager
def relayed(file, home, server, *flags, era=OLD, capabilities=None, **variables):
    """A client of a Wrapper's file, in front of that command."""
    with process(file, "serve", "--home", home, *flags, "--", *server, **variables) as child:
        yield RawClient(child, era, capabilities)


def as_a_person(file, home):
    return runpy.run_path(str(file))["GATE"].open(home)


def open_items(file, home, status):
    items = json.loads(command(file, "approvals", "--json", "--home", home).stdout)
    return [item for item in items if item["status"] == status]


def approve(file, home, said, **options):
    """Approve the request that the gate's answer names."""
    seq = int(re.search(r"Request (\d+) waits", said)[1])
    with as_a_person(file, home) as gate:
        assert "error" not in gate.approve(seq, by="test", **options)
    return seq


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
