"""Time every command, the page and a step, on a usual store and on one ten times as large.

    python benchmarks/growth.py [--size TASKS] [--only PATTERN]

A task is a note, a refused step, and a write of twenty lines that a person approves or rejects. A
store has one of two shapes: a session for each task, or two long sessions that hold them all. Both
also have a few requests that wait and one call in doubt, each in a session of its own.

Commands run in this process, so that Python's start hides nothing. Each figure is the least of a
few rounds. The verdict goes by CPU time, which other programs disturb less than they do the clock.
It exits with 1 if anything grows beyond its limit. It needs Linux, to read a server's CPU time.
"""

import argparse
import http.client
import json
import os
import random
import re
import shutil
import subprocess
import sys
import time
from contextlib import closing, contextmanager, redirect_stderr, redirect_stdout
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch

import growth_agent
from bare_client import ask, launch
from growth_agent import MACHINE

from dict_machine.commands.cli import BUILT_IN_COMMANDS

AGENT = [sys.executable, growth_agent.__file__]
SHAPES = "short", "long"
# The most that a time may grow by when the store grows by 10. Each leaves room for noise.
FLAT, LINEAR = 3, 15
# The limits in each shape, for a cost that follows nothing, one session, or the whole store.
NOTHING, SESSION, STORE = (FLAT, FLAT), (FLAT, LINEAR), (LINEAR, LINEAR)
COMMANDS = {
    "approvals": NOTHING,
    "watch --once": NOTHING,
    "approve": NOTHING,
    "approve {request}": NOTHING,
    "reject {request}": NOTHING,
    "settle {doubt} --happened": NOTHING,
    "head": NOTHING,
    "render": NOTHING,
    "config": NOTHING,
    "vendor --library": NOTHING,
    "sessions ls": SESSION,
    "sessions show {newest}": SESSION,
    "sessions diff {oldest} {newest}": SESSION,
    "sessions tail {newest} --once": SESSION,
    "report {newest}": SESSION,
    "play {newest}": SESSION,
    "approvals --decided": STORE,
    "sessions ls --all": STORE,
    "sessions erase {newest} --yes": STORE,
    "logs": STORE,
    "status": STORE,
    "export": STORE,
    "verify": STORE,
    "reindex": STORE,
    "doctor": STORE,
    "demo": STORE,
}
PAGES = {"": NOTHING, "live": NOTHING, "sessions": SESSION, "decisions": STORE}
STEPS = 40
NOWHERE = open(os.devnull, "w")  # noqa: SIM115  The SDK keeps the first stderr that it sees.
WORDS = ["order", "refund", "customer", "invoice", "shipping", "delay", "payment", "card", "login"]


class Store(NamedTuple):
    home: Path
    names: dict  # What the commands call {newest}, {request} and so on.


# ---- The stores ----------------------------------------------------------------------------------


def take(gate, action, inputs, session=None, error=None):
    gate.current = None
    reply = gate.step(action, inputs, session=session)
    assert reply.get("error") == error, reply
    return reply


def do_task(gate, number, session):
    session = take(gate, "note", {"text": f"This is task {number}."}, session)["session"]
    take(gate, "note", {}, session, "validation_failed")
    lines = [" ".join(random.choices(WORDS, k=8)) for _ in range(20)]
    inputs = {"path": f"{number}.md", "content": "\n".join(lines)}
    request = take(gate, "write_file", inputs, session, "awaiting_approval")["approval"]
    if number % 10 == 0:
        gate.reject(request, by="ann")
    else:
        gate.approve(request, by="ann")
        take(gate, "write_file", inputs, session)
    return session


def fill(home, shape, tasks):
    random.seed(1)
    tasks_in_a_session = 1 if shape == "short" else tasks // 2
    sessions = [None]
    with MACHINE.open(home) as gate, quietly():
        take(gate, "finish", {})
        gate.ledger._connect().execute("PRAGMA synchronous = OFF")  # Filling is not timed.
        for number in range(1, tasks + 1):
            sessions[-1] = do_task(gate, number, sessions[-1])
            if number % tasks_in_a_session == 0 and number < tasks:
                take(gate, "finish", {}, sessions[-1])
                sessions.append(None)
        take(gate, "note", {"text": "That was the last task."}, sessions[-1])
        doubt = take(gate, "send", {"to": "nobody"}, error="in_doubt")["session"]
        for number in range(5):
            request = ask_for_approval(gate, f"waiting {number}")
    names = {"oldest": sessions[0], "newest": sessions[-1], "doubt": doubt, "request": request}
    return Store(home, names)


def ask_for_approval(gate, path, session=None):
    return take(gate, "write_file", {"path": path}, session, "awaiting_approval")["approval"]


@contextmanager
def copy_of(store):
    with TemporaryDirectory(dir=store.home.parent) as folder:
        yield shutil.copytree(store.home, Path(folder, "copy"))


# ---- Timing --------------------------------------------------------------------------------------


def cpu_seconds(server):
    if server is None:
        return time.process_time() + os.times().children_user + os.times().children_system
    return time.clock_gettime((~server.pid << 3) | 2)  # Linux's id for that process's CPU clock.


def timed(work, server=None, times=1):
    """The seconds that some work takes, of CPU and by the clock."""
    cpu, clock = cpu_seconds(server), time.perf_counter()
    for _ in range(times):
        work()
    return (cpu_seconds(server) - cpu) / times, (time.perf_counter() - clock) / times


def least(measure):
    """The least of five rounds, or of as many as begin within half a second."""
    deadline, rounds = time.perf_counter() + 0.5, []
    while len(rounds) < 5 and (not rounds or time.perf_counter() < deadline):
        rounds.append(measure())
    return tuple(map(min, zip(*rounds, strict=True)))


@contextmanager
def quietly():
    with redirect_stdout(NOWHERE), redirect_stderr(NOWHERE):
        yield


def run_command(words, home):
    """With a person at a terminal, who says yes, or quits `play`."""
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"quit\n" if words[0] == "play" else b"y\n" * 10)
    argv = ["growth", *words, "--home", str(home)]
    with open(terminal) as stdin, patch.multiple(sys, argv=argv, stdin=stdin), quietly():
        try:
            growth_agent.main()
        except SystemExit as ended:
            assert not ended.code, f"{words} exited with {ended.code}"
    os.close(keyboard)


def time_command(line, store):
    def once():
        with copy_of(store) as home:
            return timed(partial(run_command, line.format(**store.names).split(), home))

    return least(once)


def time_listing_a_long_request(store):
    """To show a request is to show its session's state, which is added up from every entry."""
    with copy_of(store) as home:
        with MACHINE.open(home) as gate:
            ask_for_approval(gate, "one more", store.names["newest"])
        return time_command("approvals", Store(home, store.names))


# ---- Steps, and the page -------------------------------------------------------------------------


@contextmanager
def from_python(home):
    with MACHINE.open(home) as gate:
        yield None, lambda arguments: gate.step(**arguments)


@contextmanager
def over_stdio(home):
    def step(arguments):
        result, _ = ask(server, "tools/call", {"name": "step", "arguments": arguments})
        return result["structuredContent"]

    server, _ = launch([*AGENT, "serve", "--home", home], stderr=subprocess.DEVNULL)
    with server:
        yield server, step


@contextmanager
def listening(home, *words):
    """A server on a free port, a connection to it, and the path in the address that it printed."""
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen([*AGENT, *words, "--port", "0", "--home", home], **pipes) as server:
        try:
            host, path = re.search(
                r"http://(.+?)(/\S*)", server.stdout.readline().decode()
            ).groups()
            with closing(http.client.HTTPConnection(host, timeout=120)) as connection:
                yield server, connection, path
        finally:
            server.kill()


@contextmanager
def over_http(home):
    version, prefix = "2026-07-28", "io.modelcontextprotocol"
    meta = {f"{prefix}/protocolVersion": version, f"{prefix}/clientCapabilities": {}}
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    headers |= {"MCP-Protocol-Version": version, "Mcp-Method": "tools/call", "Mcp-Name": "step"}

    def step(arguments):
        params = {"name": "step", "arguments": arguments, "_meta": meta}
        request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
        connection.request("POST", path, json.dumps(request).encode(), headers)
        answer = re.search(r"\{.*\}", connection.getresponse().read().decode())[0]
        return json.loads(answer)["result"]["structuredContent"]

    words = "serve", "--transport", "http", "--no-token"
    with listening(home, *words) as (server, connection, path):
        yield server, step


def time_step(interface, action, inputs, store):
    def take_one():
        reply = step({"action": action, "inputs": inputs, "session": store.names["newest"]})
        assert "error" not in reply, reply

    with copy_of(store) as home, interface(home) as (server, step):
        take_one()  # The first reads the session.
        return least(partial(timed, take_one, server, STEPS))


def time_page(view, store):
    def get(target, **headers):
        connection.request("GET", target, headers=headers)
        answer = connection.getresponse()
        assert answer.status == 200 and answer.read()
        return answer

    with listening(store.home, "web") as (server, connection, link):
        cookie, folder = re.match("(.*?); Path=(.*?);", get(link).headers["Set-Cookie"]).groups()
        load = partial(get, folder + view, Cookie=cookie)
        load()  # The first reads the sessions.
        return least(partial(timed, load, server))


def time_waiting_requests(home):
    """One more request when few are waiting, and when 500 are."""
    paths = (f"{number}.md" for number in count())
    with MACHINE.open(home) as gate:

        def one_more():
            ask_for_approval(gate, next(paths))

        one_more()  # This makes the store.
        first = timed(one_more, times=20)
        timed(one_more, times=459)
        return first, timed(one_more, times=20)


# ---- The table -----------------------------------------------------------------------------------


def all_cases():
    """Each case, by its title: how to time it on a store, and its limits."""
    cases = {line: (partial(time_command, line), limits) for line, limits in COMMANDS.items()}
    cases["approvals, with one in {newest}"] = time_listing_a_long_request, SESSION
    for view, limits in PAGES.items():
        cases[f"web /{view}"] = partial(time_page, view), limits
    interfaces = {"from Python": from_python, "serve, stdio": over_stdio, "serve, HTTP": over_http}
    for name, interface in interfaces.items():
        time_one = partial(time_step, interface)
        cases[f"{name}: a plain step"] = partial(time_one, "note", {"text": "Hello"}), NOTHING
        cases[f"{name}: an effect"] = partial(time_one, "send", {"to": "ann"}), NOTHING
    untimed = [name for name in BUILT_IN_COMMANDS if not any(t.startswith(name) for t in cases)]
    assert not untimed, f"Add a case for {untimed}."
    return cases


def show(title, shape, usual, large, limit):
    """Print one row, and return whether it keeps to its limit."""
    growth = large[0] / usual[0]
    times = " ".join(
        f"{seconds * 1000:9.1f}" for seconds in (usual[0], large[0], usual[1], large[1])
    )
    verdict = "" if growth <= limit else "  TOO MUCH"
    print(f"{title:34} {shape:5} {times} {growth:6.1f} {limit:5}{verdict}", flush=True)
    return growth <= limit


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--size", type=int, default=150, help="tasks in the usual store")
    parser.add_argument("--only", default="", metavar="PATTERN", help="the cases that match it")
    options = parser.parse_args()
    cases, kept = all_cases(), []
    with TemporaryDirectory() as folder:
        stores = {}
        for shape in SHAPES:
            sizes = options.size, 10 * options.size
            stores[shape] = [fill(Path(folder, f"{shape}{size}"), shape, size) for size in sizes]
        print(f"{options.size:,} tasks and {10 * options.size:,}, in milliseconds")
        print(f"{'':34} shape       CPU  CPU, 10x     clock  and, 10x growth limit")
        for title, (measure, limits) in cases.items():
            for shape, limit in zip(SHAPES, limits, strict=True):
                if re.search(options.only, title):
                    kept.append(show(title, shape, *map(measure, stores[shape]), limit))
        if re.search(options.only, title := "the 1st and 500th waiting request"):
            kept.append(show(title, "", *time_waiting_requests(Path(folder, "waiting")), FLAT))
    sys.exit(not all(kept))


if __name__ == "__main__":
    main()
