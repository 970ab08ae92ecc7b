"""Time coffee_agent beside Theodosia and a do-nothing server, and against its own size.

    python benchmarks/speed.py [--theodosia PYTHON] [rivals] [scale] [queue]

PYTHON belongs to an environment that has theodosia==0.9.0. Whatever is compared takes turns, and
each figure is a median. Stores go in the temporary folder, which should be on a real disk.
"""

import argparse
import csv
import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import AsyncExitStack, ExitStack, suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import anyio
from bare_client import IDLE_SERVER, launch, peak_memory
from mcp import Client, StdioServerParameters
from mcp.client.stdio import stdio_client

import coffee_agent
import triage_agent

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
        for _ in range(orders // 10):
            for name, client in clients.items():
                for action, inputs in ORDER * 10:
                    if action == "take_order" and name != "idle":
                        await client.call_tool("reset_session")
                    start = time.perf_counter()
                    result = await client.call_tool("step", {"action": action, "inputs": inputs})
                    times[name].append(time.perf_counter() - start)
                    assert name == "idle" or result.structured_content["action"] == action
    return {name: median(samples) for name, samples in times.items()}


def rivals(folder, options):
    programs = {"ours": COFFEE}
    if options.theodosia:
        programs["Theodosia"] = [options.theodosia, str(HERE / "theodosia_coffee.py")]
    servers = {name: [*command, "serve"] for name, command in programs.items()}
    servers["idle"] = IDLE_SERVER
    show("step", anyio.run(step_times, {name: (servers[name], folder) for name in servers}))
    rounds = [{name: start_up(servers[name], folder) for name in servers} for _ in range(31)]
    for at, (title, *unit) in enumerate([["start"], ["memory", "MB", 1], ["tools/list", "B", 1]]):
        show(title, {name: median(row[name][at] for row in rounds) for name in servers}, *unit)
    for words in ["--help"], ["render"], ["sessions", "ls"]:
        show(" ".join(words), command_times({n: (programs[n], folder) for n in programs}, words))


def command_times(programs, words):
    def measure(name):
        command, home = programs[name]
        return seconds(run, [*command, *words], home)

    return in_turn(11, measure, list(programs))


def fill(home, entries):
    """Whole orders, copied from a real one. One transaction, or it would take an hour."""
    with coffee_agent.MACHINE.open(home / "model") as gate:
        for step in ORDER:
            gate.step(*step)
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


def queue(folder, options):
    decision = [
        ("classify", {"category": "billing", "priority": "low"}),
        ("gather_context", {"note": "The card was charged twice."}),
        ("resolve", {"resolution": "Refunded."}),
    ]
    with ExitStack() as stack:
        gates = {}
        for done in 50, 50_000:
            home, export = folder / str(done), folder / "tickets.csv"
            rows = ([n, f"Subject {n}", "My card, again. " * 30] for n in range(done + 200))
            with export.open("w", newline="") as file:
                csv.writer(file).writerows([["id", "subject", "body"], *rows])
            took = seconds(run, [sys.executable, "-m", "triage_agent", "import", export], home)
            print(f"import {done + 200:,} tickets: {took:.2f} s", flush=True)
            gate = stack.enter_context(triage_agent.MACHINE.open(home / ".triage-agent"))
            gate.ledger.newest()
            gate.ledger._connect().execute("PRAGMA synchronous = OFF")  # Only to set the scene.
            for _ in range(done):
                gate.use(triage_agent.next_ticket)
                for step in decision:
                    gate.step(*step)
            gate.ledger.close()
            gates[f"{done:,} done"] = gate
        claims = in_turn(
            200, lambda name: seconds(gates[name].use, triage_agent.next_ticket), gates
        )
        show("next_ticket", claims)
    notes = folder / "notes"
    with triage_agent.MACHINE.open(notes) as gate:
        gate.step(*decision[0])
        last = [seconds(gate.step, *decision[1]) for _ in range(5000)][-100:]
    size = (notes / "ledger.sqlite3").stat().st_size / 1e6
    print(f"5,000 notes in one session: {size:.1f} MB, the last steps {median(last) * 1000:.1f} ms")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (rivals, scale, queue)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--theodosia", metavar="PYTHON")
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    options = parser.parse_args()
    for name in options.parts:
        with TemporaryDirectory() as scratch:
            parts[name](Path(scratch), options)
