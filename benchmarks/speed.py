"""Time coffee_agent beside Theodosia and a do-nothing server, and against its own size.

    python benchmarks/speed.py [--theodosia PYTHON] [--other CHECKOUT] [PART...]

The parts are step, rivals, shared, abandoned and scale.
PYTHON belongs to an environment that has theodosia==0.9.0. CHECKOUT is another version of this
project, to time beside this one. Whatever is compared takes turns, and each figure is a median.
Stores go in the temporary folder, which should be on a real disk.
"""

import argparse
import http.client
import json
import os
import re
import runpy
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import anyio
from bare_client import IDLE_SERVER, launch, peak_memory
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client

import coffee_agent

HERE = Path(__file__).parent
COFFEE = [sys.executable, "-m", "coffee_agent"]
ORDER = [
    ("take_order", {"item": "latte"}),
    ("add_modifier", {"modifier": "syrup"}),
    ("pay", {"amount": 10}),
    ("fulfill", {}),
]


def environment(home):
    """Each program keeps its store under HOME, and runs from compiled files as if installed."""
    usual = {name: value for name, value in os.environ.items() if name in ("PATH", "SYSTEMROOT")}
    return usual | {"HOME": str(home), "USERPROFILE": str(home), "FASTMCP_CHECK_FOR_UPDATES": "off"}


def seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def run(command, home):
    return subprocess.run(command, env=environment(home), check=True, capture_output=True)


def in_turn(rounds, measure, names):
    samples = [[measure(name) for name in names] for _ in range(rounds)]
    return dict(zip(names, map(median, zip(*samples, strict=True)), strict=True))


def show(title, figures, unit="ms", scale=1000):
    """Print figures, each after the first with its ratio to the first."""
    first = next(iter(figures.values()))
    cells = [
        f"{name} {value * scale:,.2f} {unit}" + (f" ({value / first:.2f}x)" if at else "")
        for at, (name, value) in enumerate(figures.items())
    ]
    print(f"{title}: {', '.join(cells)}", flush=True)


def start_up(command, home):
    """Seconds from launch to the answer to tools/list, the memory that took, and its size."""
    start = time.perf_counter()
    server, tools = launch(command, env=environment(home), stderr=subprocess.DEVNULL)
    took = time.perf_counter() - start
    with server:
        return took, peak_memory(server), len(json.dumps(tools, separators=(",", ":")))


async def step_times(servers, orders=200):
    """The round trip of a step through the SDK's client, for each (command, home)."""
    times = {name: [] for name in servers}
    async with AsyncExitStack() as stack:
        clients = {}
        for name, ((command, *words), home) in servers.items():
            server = StdioServerParameters(command=command, args=words, env=environment(home))
            client = Client(stdio_client(server, errlog=subprocess.DEVNULL), mode="legacy")
            clients[name] = await stack.enter_async_context(client)
            await client.list_tools()
        turns = list(clients.items())
        for _ in range(orders // 10):
            turns.reverse()  # So that none always follows the same other.
            for name, client in turns:
                for action, inputs in ORDER * 10:
                    if action == "take_order" and name != "idle":
                        await client.call_tool("reset_session")
                    start = time.perf_counter()
                    result = await client.call_tool("step", {"action": action, "inputs": inputs})
                    times[name].append(time.perf_counter() - start)
                    assert name == "idle" or result.structured_content["action"] == action
    return {name: median(samples) for name, samples in times.items()}


def other_version(options):
    load = f"import sys; sys.path.insert(0, {options.other!r}); import coffee_agent as a; a.main()"
    return [sys.executable, "-c", load]


def programs_to_compare(options):
    programs = {"ours": COFFEE}
    if options.other:
        programs["other"] = other_version(options)
    if options.theodosia:
        programs["Theodosia"] = [options.theodosia, str(HERE / "theodosia_coffee.py")]
    return programs


def stdio_servers(options):
    servers = {name: [*words, "serve"] for name, words in programs_to_compare(options).items()}
    return {"idle": IDLE_SERVER} | servers


def step(folder, options, runs=5):
    """Several runs, because only our step waits for the disk, whose speed moves."""
    for number in range(runs):
        servers = stdio_servers(options)
        fresh = {name: (words, folder / f"{name}{number}") for name, words in servers.items()}
        show("step", anyio.run(step_times, fresh, 100))


def rivals(folder, options):
    programs, servers = programs_to_compare(options), stdio_servers(options)
    homes = {name: folder / name for name in servers}
    anyio.run(step_times, {name: (servers[name], homes[name]) for name in servers}, 10)
    rounds = [{name: start_up(servers[name], homes[name]) for name in servers} for _ in range(11)]
    for at, (title, *unit) in enumerate([["start"], ["memory", "MB", 1], ["tools/list", "B", 1]]):
        show(title, {name: median(row[name][at] for row in rounds) for name in servers}, *unit)
    for words in ["--help"], ["render"], ["sessions", "ls"]:
        show(" ".join(words), command_times({n: (programs[n], homes[n]) for n in programs}, words))


class HttpClient:
    """A client on one kept-alive connection, light enough not to hide the server's cost."""

    def __init__(self, port, token):
        self.connection = http.client.HTTPConnection("127.0.0.1", port)
        self.headers = {"Content-Type": "application/json"}
        self.headers["Accept"] = "application/json, text/event-stream"
        self.headers["Authorization"] = f"Bearer {token}"
        client = {"name": "benchmark", "version": "1"}
        hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
        self.post(id=1, method="initialize", params=hello)
        self.post(method="notifications/initialized")

    def post(self, **message):
        body = json.dumps({"jsonrpc": "2.0", **message}).encode()
        self.connection.request("POST", "/mcp", body, self.headers)
        response = self.connection.getresponse()
        if session := response.getheader("mcp-session-id"):
            self.headers["mcp-session-id"] = session
        return response.read()

    def call(self, tool, **arguments):
        answer = self.post(id=1, method="tools/call", params={"name": tool, "arguments": arguments})
        reply = json.loads(answer)["result"].get("structuredContent", {})
        assert "error" not in reply, answer
        return reply

    def order(self, times):
        for _ in range(times):
            self.call("reset_session")
            for action, inputs in ORDER:
                self.call("step", action=action, inputs=inputs)


def http_server(stack, command, home):
    """Start a server on a free loopback port, until the stack closes. It returns the port."""
    server = subprocess.Popen(command, env=environment(home), stderr=subprocess.PIPE, text=True)
    stack.enter_context(server)
    stack.callback(server.kill)
    return int(re.search(r":([0-9]+)/mcp", server.stderr.readline())[1])


def shared(folder, options, clients=20, orders=10, long=3000):
    tokens = [os.urandom(16).hex() for _ in range(clients)]
    (file := folder / "callers").touch(0o600)
    file.write_text("".join(f"agent-{number} {token}\n" for number, token in enumerate(tokens)))
    ours = [*COFFEE, "serve", "--transport", "http", "--port", "0", "--tokens", file]
    servers = {"idle": [*IDLE_SERVER, "http"], "ours": ours}
    with ExitStack() as stack, ThreadPoolExecutor(clients) as pool:
        ports = {name: http_server(stack, servers[name], folder / name) for name in servers}
        crowds = {name: [HttpClient(ports[name], token) for token in tokens] for name in servers}

        def rate(name):
            for client in crowds[name]:
                client.connection.close()  # The server may have hung up meanwhile.
            took = seconds(
                lambda: list(pool.map(lambda client: client.order(orders), crowds[name]))
            )
            return clients * orders * (1 + len(ORDER)) / took

        show(f"{clients} named HTTP clients", in_turn(7, rate, list(servers)), "calls/s", 1)
        with (
            coffee_agent.MACHINE.open(folder / "ours/.coffee-agent") as gate,
            gate.ledger.writing(),
        ):
            gate.caller.name = "agent-0"
            for call in [ORDER[0], *[ORDER[1]] * (long - 1)]:
                session = gate.step(*call)["session"]
        client = HttpClient(ports["ours"], tokens[0])

        def add_a_modifier(size):
            short = client.call("reset_session")["session"]
            client.call("step", action="take_order", inputs=ORDER[0][1], session=short)
            call = {"action": "add_modifier", "inputs": ORDER[1][1]}
            call["session"] = short if size == "short" else session
            return seconds(lambda: client.call("step", **call))

        show("a step over HTTP", in_turn(101, add_a_modifier, ["short", f"{long:,} entries"]))


def abandoned(folder, options, sessions=20_000, waiting=10):
    """What it costs to find the few requests among many sessions that were never finished."""
    agent = HERE.parent / "examples/refund_agent.py"
    with runpy.run_path(agent)["MACHINE"].open(folder / ".refund-agent") as gate:
        with gate.ledger.writing():
            for _ in range(sessions):
                gate.current = None
                gate.step("look_up", {"order_id": "A-2"})
        for _ in range(waiting):
            gate.current = None
            gate.step("look_up", {"order_id": "A-2"})
            assert gate.step("refund", {"order_id": "A-2", "amount": 250})["status"] == "waiting"

    def measure(words):
        return seconds(run, [sys.executable, agent, *words.split()], folder)

    commands = ["verify", "approvals", "watch --once", "status"]
    show(f"{sessions:,} abandoned sessions", in_turn(7, measure, commands))


def command_times(programs, words):
    def measure(name):
        command, home = programs[name]
        return seconds(run, [*command, *words], home)

    return in_turn(11, measure, list(programs))


def fill(home, entries):
    """Whole orders, copied from a real one. One transaction, or it would take an hour."""
    with coffee_agent.MACHINE.open(home / "model") as gate:
        for call in ORDER:
            gate.step(*call)
        model = list(gate.ledger.entries())
    shutil.rmtree(home / "model")
    kept = "action", "inputs", "initial", "changed", "appended", "finished", "irreversible"
    with coffee_agent.MACHINE.open(home / ".coffee-agent") as gate, gate.ledger.writing():
        for _ in range(entries // len(model)):
            session = "s" + os.urandom(5).hex()
            for entry in model:
                gate.ledger.append(session, **{name: entry.get(name) for name in kept})


def verifying(home, entries):
    """Entries a second, peak memory, and the longest that a step took meanwhile."""
    took = median(seconds(run, [*COFFEE, "verify"], home) for _ in range(3))
    memory, waits = 0, []
    with (
        subprocess.Popen([*COFFEE, "verify"], env=environment(home), stdout=subprocess.PIPE) as job,
        coffee_agent.MACHINE.open(home / ".coffee-agent") as gate,
    ):
        while job.poll() is None:
            with suppress(IndexError):  # It has just ended.
                memory = peak_memory(job)
            waits.append(seconds(gate.reset_session))
            time.sleep(0.02)
    slowest = f"slowest write {max(waits) * 1000:.0f} ms"
    return f"{entries / took:,.0f} entries/s, {memory:.0f} MB, {slowest}"


def scale(folder, options):
    homes = {"1,000": folder / "small", "1,000,000": folder / "large"}
    for size, home in homes.items():
        fill(home, int(size.replace(",", "")))
    for words in ["sessions", "ls"], ["sessions", "show"]:
        show(" ".join(words), command_times({size: (COFFEE, homes[size]) for size in homes}, words))
    servers = {size: ([*COFFEE, "serve"], home) for size, home in homes.items()}
    show("step", anyio.run(step_times, servers, 100))
    fill(folder / "middling", 100_000)
    print("verify 100,000:", verifying(folder / "middling", 100_000))
    print("verify 1,000,000:", verifying(homes["1,000,000"], 1_000_000))
    export = folder / "ledger.jsonl"
    run([*COFFEE, "export", "-o", export], homes["1,000,000"])
    print(f"verify its export: {1e6 / seconds(run, [*COFFEE, 'verify', export], folder):,.0f}/s")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (step, rivals, shared, abandoned, scale)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--theodosia", metavar="PYTHON")
    parser.add_argument("--other", metavar="CHECKOUT")
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    options = parser.parse_args()
    for name in options.parts:
        with TemporaryDirectory() as scratch:
            parts[name](Path(scratch), options)
