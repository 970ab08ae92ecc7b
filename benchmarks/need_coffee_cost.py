"""What need_coffee costs, beside a do-nothing SDK server and a bare Python.

    python benchmarks/need_coffee_cost.py [--events 100000] [--rounds 30]

Rivals are measured in turn, so that a busy machine slows them alike. Figures are medians.
"""

import argparse
import json
import os
import py_compile
import shlex
import shutil
import sqlite3
import subprocess
import sys
import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

from bare_client import IDLE_SERVER, ask, launch, peak_memory

SCRIPT = Path(__file__).resolve().parent.parent / "need_coffee.py"
SERVERS = {"idle": IDLE_SERVER, "need_coffee": [sys.executable, "-m", "need_coffee", "serve"]}
HOOK = ["hook", "--client", "claude-code"]
HOOKS = {
    "bare Python": ["-c", "import json, sqlite3, hashlib, re"],
    "python -m need_coffee": ["-m", "need_coffee", *HOOK],
    "python need_coffee.py": ["need_coffee.py", *HOOK],
}


def event(number, run_id):
    """A healthy run, which is the costly kind: no call repeats, so its memory stays full."""
    tool, command, message = [
        ("Read", f"src/part_{number}.py", f"def part_{number}(): return {number}\n" * 20),
        ("Edit", f"src/part_{number}.py: return {number + 1}", "Updated the file."),
        ("Bash", "pytest -q", f"FAILED tests/test_part_{number}.py\n1 failed in 0.31s"),
    ][number % 3]
    arguments = {"tool_name": tool, "command": command, "message": message, "run_id": run_id}
    return arguments | {"event_type": "tool_call", "success": tool != "Bash"}


def report(title, unit, samples):
    print(title)
    baseline = median(next(iter(samples.values())))
    for name, values in samples.items():
        print(f"  {name:<28}{median(values):8.2f} {unit}{median(values) / baseline:7.2f}x")


def start(name, store):
    return launch(SERVERS[name], env=os.environ | {"AGENT_NEED_COFFEE_DB": store})[0]


def timed_report(server, number, run_id):
    call = {"name": "coffee_report_event", "arguments": event(number, run_id)}
    return ask(server, "tools/call", call)[1] * 1000


def starts(rounds):
    times, sizes = {name: [] for name in SERVERS}, {name: [] for name in SERVERS}
    for _ in range(rounds):
        for name in SERVERS:
            started = time.perf_counter()
            with start(name, "start.sqlite3") as server:
                times[name].append((time.perf_counter() - started) * 1000)
                timed_report(server, 0, "start")
                sizes[name].append(peak_memory(server))
                server.communicate()
    report("Start to first tools/list", "ms", times)
    report("Peak memory, after one call", "MB", sizes)


def round_trips(events, rounds):
    with (
        start("idle", "") as nothing,
        start("need_coffee", "small.sqlite3") as small,
        start("need_coffee", "large.sqlite3") as large,
    ):
        for number in range(events):
            timed_report(large, number, "long")
            if sys.stderr.isatty() and number % 1000 == 0:
                print(f"Filling the store: {number:,} events", end="\r", file=sys.stderr)
        idle, early, late = [], [], []
        for turn in range(rounds):
            idle += [timed_report(nothing, number, "none") for number in range(110)][90:]
            early += [timed_report(small, number, f"short-{turn}") for number in range(110)][90:]
            further = range(events + 110 * turn, events + 110 * (turn + 1))
            late += [timed_report(large, number, "long") for number in further][90:]
        for server in (nothing, small, large):
            server.communicate()
    samples = {"idle": idle, "event 100": early, f"event {events:,}": late}
    report("coffee_report_event, round trip", "ms", samples)


def configured_hook():
    printed = subprocess.check_output([sys.executable, "need_coffee.py", "config", "claude-code"])
    settings, _ = json.JSONDecoder().raw_decode(printed.decode().partition("\n")[2])
    return shlex.split(settings["hooks"]["PostToolUse"][0]["hooks"][0]["command"])[1:]


def hooks(rounds):
    commands = HOOKS | {"as installed": configured_hook()}
    times = {name: [] for name in commands}
    env = os.environ | {"AGENT_NEED_COFFEE_DB": "large.sqlite3"}
    with closing(sqlite3.connect("large.sqlite3")) as db:
        before = db.execute("SELECT count(*) FROM events").fetchone()[0]
        for number in range(rounds):
            for name, arguments in commands.items():
                payload = {
                    "session_id": "benchmark",
                    "hook_event_name": "PostToolUseFailure",
                    "tool_name": "Bash",
                    "tool_input": {"command": "pytest -q"},
                    "tool_use_id": f"{name} {number}",
                    "error": f"Exit code 1\n{number} failed in 0.31s ({name})",
                }
                data, started = json.dumps(payload).encode(), time.perf_counter()
                command = [sys.executable, *arguments]
                subprocess.run(command, input=data, env=env, check=True, stdout=subprocess.DEVNULL)
                times[name].append((time.perf_counter() - started) * 1000)
        after = db.execute("SELECT count(*) FROM events").fetchone()[0]
    assert after - before == rounds * (len(commands) - 1), "a hook skipped its work"
    report(f"The hook, whole process, on a store of {before:,} events", "ms", times)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--events", type=int, default=100_000, help="the length of the long run")
    parser.add_argument("--rounds", type=int, default=30)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        py_compile.compile(shutil.copy(SCRIPT, "need_coffee.py"))  # as installing it does
        starts(options.rounds)
        round_trips(options.events, options.rounds)
        hooks(options.rounds)
        os.chdir(SCRIPT.parent)


if __name__ == "__main__":
    main()
