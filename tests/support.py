"""Real processes for the tests: commands, servers, the SDK's client and a bare JSON-RPC one."""

import json
import os
import re
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path

import httpx2
from anyio.from_thread import start_blocking_portal
from hypothesis import strategies as st
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

from ledger import Ledger

ROOT = Path(__file__).parent.parent
COFFEE, TRIAGE = ROOT / "coffee_agent.py", ROOT / "triage_agent.py"
OLD, NEW = ERAS = ["2025-11-25", "2026-07-28"]
HELLO = {"protocolVersion": OLD, "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
KEY = "00112233445566778899aabbccddeeff"

ORDER = [
    ("take_order", {"item": "latte"}),
    ("add_modifier", {"modifier": "syrup"}),
    ("pay", {"amount": 10}),
    ("fulfill", {}),
]
TICKET = [
    ("classify", {"category": "billing", "priority": "high"}),
    ("gather_context", {"note": "Charged twice."}),
    ("resolve", {"resolution": "Refunded."}),
]


def environment(file=COFFEE, **more):
    """An agent's own file may import the library. A vendored one must do without it."""
    vendored = Path(file).is_file() and b"in one file" in Path(file).read_bytes()[:300]
    return os.environ | {"PYTHONPATH": "" if vendored else str(ROOT), "PYTHONUTF8": "1"} | more


def command(file, *arguments, code=0, stdin="", cwd=None, **variables):
    """Run an agent's command, which must exit with `code` and without a traceback."""
    done = subprocess.run(
        [sys.executable, file, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        cwd=cwd,
        env=environment(file, **variables),
        timeout=120,
    )
    assert "Traceback" not in done.stderr, done.stderr
    assert done.returncode == code, done.stdout + done.stderr
    return done


def call(*words, cwd, env=None, timeout=900):
    """Run any other program, which must succeed, and return what it printed."""
    done = subprocess.run(words, capture_output=True, text=True, cwd=cwd, env=env, timeout=timeout)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def walk(gate, steps, session=None):
    """Take steps that must all be accepted, and return the last reply."""
    for action, inputs in steps:
        reply = gate.step(action, inputs, session=session)
        assert "error" not in reply, reply
        session = reply["session"]
    return reply


def store(home):
    return Path(home, "ledger.sqlite3")


def sql(home, query, *values):
    with closing(sqlite3.connect(store(home), isolation_level=None)) as connection:
        if os.name == "nt":  # There, the journal cannot be deleted while a gate has it open.
            connection.execute("PRAGMA journal_mode = PERSIST")
        return connection.execute(query, values).fetchall()


def bodies(home):
    return [json.loads(body) for (body,) in sql(home, "SELECT body FROM entries ORDER BY seq")]


def verified(home, *anchors):
    with closing(Ledger(store(home))) as ledger:
        return ledger.verify(anchors)


def spliced(sample):
    """The sample with a few pieces cut out or put in."""
    marks = [b'"', b",", b"\n", b"\r", b";", b"[", b"{", b"}", b"\0", b"\xff\xfe", b"NaN"]
    edit = st.tuples(st.integers(0, len(sample)), st.integers(0, 9), st.sampled_from(marks))

    def apply(edits):
        data = sample
        for at, cut, new in edits:
            data = data[:at] + new + data[at + cut :]
        return data

    return st.lists(edit, min_size=1, max_size=3).map(apply)


class Tools:
    """The four tools as methods, so that a test can use a client as it would a Gate."""

    def step(self, action, inputs=None, **more):
        return self.call("step", action=action, inputs=inputs or {}, **more)

    def call(self, tool, /, **arguments):
        return self.result(tool, arguments)["structuredContent"]


class Caller(Tools):
    """The SDK's client, without the awaits."""

    def __init__(self, portal, client):
        self.portal, self.client = portal, client

    def ask(self, method, *arguments):
        result = self.portal.call(getattr(self.client, method), *arguments)
        return json.loads(result.model_dump_json(by_alias=True, exclude_none=True))

    def result(self, tool, arguments):
        result = self.ask("call_tool", tool, arguments)
        [block] = result["content"]
        assert json.loads(block["text"]) == result["structuredContent"]
        return result

    def read(self, uri):
        return self.ask("read_resource", uri)["contents"][0]["text"]


@contextmanager
def connect(target, era=NEW, caller=Caller, token=None, **options):
    mode = "legacy" if era == OLD else "auto"
    if token := token or getattr(target, "token", None):
        headers = {"Authorization": f"Bearer {token}"}
        http = httpx2.AsyncClient(headers=headers, timeout=120, trust_env=False)
        target = streamable_http_client(str(target), http_client=http)
    with (
        start_blocking_portal() as portal,
        portal.wrap_async_context_manager(Client(target, mode=mode, **options)) as client,
    ):
        assert client.protocol_version == era
        yield caller(portal, client)


def serve(file, home, era=NEW, *flags, client=None, **variables):
    """A stdio server, with the SDK's client on it. `client` holds that client's options."""
    arguments = [str(file), "serve", "--home", str(home), *flags]
    env = environment(file, **variables)
    server = StdioServerParameters(command=sys.executable, args=arguments, env=env)
    return connect(server, era, **client or {})


@contextmanager
def process(file, *arguments, **variables):
    child = subprocess.Popen(
        [sys.executable, file, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        encoding="utf-8",
        env=environment(file, **variables),
    )
    try:
        yield child
    finally:
        child.kill()
        child.communicate()


class Url(str):
    token = None  # The one that its server made, if it made one.


@contextmanager
def serve_http(file, home, *flags, **variables):
    """An HTTP server on a free port. It yields the URL and the process."""
    arguments = ["serve", "--transport", "http", "--port", "0", "--home", home, *flags]
    with process(file, *arguments, **variables) as child:
        line = child.stderr.readline()
        url = re.search(r"http://\S+", line)
        assert url, line + child.stderr.read()
        url = Url(url[0])
        if Path(home, "token").exists():
            url.token = Path(home, "token").read_text().strip()
        yield url, child


class Wire(Tools):
    """A stdio client that sends any text at all, to a server that it can kill."""

    def __init__(self, child):
        self.child = child
        self.request("initialize", HELLO)
        child.stdin.write('{"jsonrpc":"2.0","method":"notifications/initialized"}\n')

    def send(self, line):
        """The answer to one line, or a ConnectionError if the server has died."""
        self.child.stdin.write(line + "\n")
        self.child.stdin.flush()
        if not (answer := self.child.stdout.readline()).endswith("\n"):
            raise ConnectionError
        return json.loads(answer)

    def request(self, method, params):
        return self.send(
            json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        )

    def result(self, tool, arguments):
        return self.request("tools/call", {"name": tool, "arguments": arguments})["result"]


@contextmanager
def wire(file, home, *flags, **variables):
    with process(file, "serve", "--home", home, *flags, **variables) as child:
        yield Wire(child)
