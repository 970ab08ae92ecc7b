"""Ways to drive need_coffee's real commands, and events to feed them."""

import json
import os
import sqlite3
import subprocess
import sys
from contextlib import closing, contextmanager
from pathlib import Path
from types import SimpleNamespace

from mcp import StdioServerParameters
from support import ROOT, Caller, Wire, connect, process

import need_coffee

SCRIPT = ROOT / "need_coffee.py"
RELEASES = {
    "0.1.0": ROOT / "tests" / "stored_data" / "recovery_1b6d4eb",
    "0.2.0": ROOT / "tests" / "stored_data" / "recovery_aa8cf74",
    "0.3.0": ROOT / "tests" / "stored_data" / "recovery_c03940a",
}
# Imported and without site packages, as the installed hook is, so that it starts quickly.
LAUNCH = "import sys; sys.path.append(sys.argv.pop(1)); from need_coffee import main; main()"
COMMAND = [sys.executable, "-IS", "-c", LAUNCH, str(ROOT)]


def store_file():
    return Path(
        os.getenv("AGENT_NEED_COFFEE_DB") or Path.home() / ".agent_need_coffee/coffee.sqlite3"
    )


def sql(statement, *values):
    with closing(sqlite3.connect(store_file(), timeout=30, isolation_level=None)) as db:
        return db.execute(statement, values).fetchall()


def stored_bytes():
    return b"".join(path.read_bytes() for path in store_file().parent.iterdir())


def cli(*arguments, stdin=b"", status=0, command=COMMAND, **env):
    """Run a command, and return its stdout and stderr."""
    done = subprocess.run(
        [*command, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "utf-8"} | env,
        timeout=120,
    )
    assert done.returncode == status, done.stderr
    assert b"Traceback" not in done.stderr
    return done.stdout.decode().replace(os.linesep, "\n"), done.stderr.decode()


def jsonl(events):
    return "".join(json.dumps(event) + "\n" for event in events).encode()


def replay(events, **env):
    output, _ = cli("replay", "-", "--json", stdin=jsonl(events), **env)
    return [json.loads(line) for line in output.splitlines()]


def report(**arguments):
    """The tool's own function, for tests that are not about the transport."""
    event = need_coffee.check_arguments(arguments, need_coffee.EVENT)
    return need_coffee.coffee_report_event(event)


def ok(tool, command, message="", **more):
    call = {"tool_name": tool, "command": command, "message": message}
    return {"event_type": "tool_call", **call, **more}


def failed(tool, command, message="", **more):
    return ok(tool, command, message, success=False, **more)


class CoffeeTools:
    """For either client: the tools by their short names, with isError checked."""

    def call(self, tool, /, **arguments):
        result = self.result(f"coffee_{tool}", arguments)
        assert result["isError"] == ("error" in result["structuredContent"])
        return result["structuredContent"]


class CoffeeCaller(CoffeeTools, Caller): ...


class CoffeeWire(CoffeeTools, Wire): ...


def connected(era, store):
    """A real server process, with the SDK's client on it."""
    arguments = [str(SCRIPT), "serve"]
    env = {"AGENT_NEED_COFFEE_DB": str(store)}
    server = StdioServerParameters(command=sys.executable, args=arguments, env=env)
    return connect(server, era, CoffeeCaller)


class CoffeeHandler(CoffeeTools):
    def result(self, tool, arguments):
        return need_coffee.call_tool(SimpleNamespace(name=tool, arguments=arguments))


@contextmanager
def serving(real=True):
    """A server process behind bare pipes or, to save its start, the same handler in this one."""
    if not real:
        yield CoffeeHandler()
        return
    with process(SCRIPT, "serve") as child:
        yield CoffeeWire(child)


def write_old_store():
    """A store laid out as AgentNeedCoffee 0.2.0 leaves it: three failures, a break, two more."""
    texts = "error_kind tool_name command message signature created_at payload"
    numbers = "success tokens retries latency_ms"
    columns = [
        "id INTEGER PRIMARY KEY AUTOINCREMENT",
        *(f"{name} TEXT NOT NULL" for name in ("agent_id", "run_id", "event_type")),
        *(f"{name} INTEGER NOT NULL" for name in numbers.split()),
        *(f"{name} TEXT NOT NULL" for name in texts.split()),
    ]
    store_file().parent.mkdir()
    sql(f"CREATE TABLE events ({', '.join(columns)})")
    sql("CREATE INDEX idx_events_run ON events (run_id, created_at)")
    sql("CREATE TABLE breaks (id INTEGER PRIMARY KEY, agent_id, run_id, reason)")
    sql("INSERT INTO breaks VALUES (1, 'bot', 'old', 'stuck on the lexer')")
    history = [
        *[("tool_error", 0, "make", "no rule", "no-rule")] * 3,
        ("coffee_break", 1, "", "goal: mend the lexer, café", "coffee_break"),
        *[("tool_error", 0, "make test", "bad token", "bad-token")] * 2,
    ]
    for second, (kind, success, *said) in enumerate(history):
        values = "NULL, 'bot', 'old', ?, ?, 0, 0, 0, '', 'sh', ?, ?, ?, ?, '{}'"
        moment = f"2024-03-01T10:00:0{second}.000000+00:00"
        sql(f"INSERT INTO events VALUES ({values})", kind, success, *said, moment)
