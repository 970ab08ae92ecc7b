"""How often need_coffee raises an alarm in recorded runs, by how each run ended.

    python benchmarks/loops.py DIR

DIR holds *.jsonl or *.jsonl.gz files with one run a line: {"id", "outcome", "events"}. Each
event is the arguments of coffee_report_event. The answers come from the real `replay` command.
"""

import argparse
import gzip
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

SCRIPT = Path(__file__).resolve().parent.parent / "need_coffee.py"


def read_runs(folder):
    for path in sorted([*folder.glob("*.jsonl"), *folder.glob("*.jsonl.gz")]):
        with (gzip.open if path.suffix == ".gz" else open)(path, "rt", encoding="utf-8") as lines:
            for line in lines:
                yield json.loads(line) | {"source": path.name.partition(".")[0], "answers": []}


def replay(runs):
    """Give each run its answers, and return the seconds that took."""
    with tempfile.TemporaryFile("w+", encoding="utf-8") as events:
        for number, run in enumerate(runs):
            for event in run["events"]:
                print(json.dumps(event | {"run_id": str(number)}), file=events)
        events.seek(0)
        started = time.perf_counter()
        command = [sys.executable, SCRIPT, "replay", "-", "--json"]
        output = subprocess.check_output(command, stdin=events)
        seconds = time.perf_counter() - started
    for answer in map(json.loads, output.splitlines()):
        runs[int(answer["run_id"])]["answers"].append(answer)
    return seconds


def share(flags):
    return f"{sum(flags)}/{len(flags)}, {sum(flags) / len(flags):.1%}" if flags else "none"


def print_row(name, runs):
    def ended(outcome):
        return [run["answers"] for run in runs if run["outcome"] == outcome]

    cells = [
        share([any(a["severity"] in ("high", "critical") for a in run) for run in ended(outcome)])
        for outcome in ("exhausted", "failed", "solved")
    ]
    left_alone = share([a["action"] == "continue" for run in ended("solved") for a in run])
    print("|", " | ".join([name, *cells, left_alone]), "|")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, metavar="DIR")
    runs = list(read_runs(parser.parse_args().folder))
    if not runs:
        parser.error("DIR has no runs in *.jsonl or *.jsonl.gz files")
    seconds = replay(runs)
    print("| runs | alarm, exhausted | alarm, failed | alarm, solved | `continue`, solved |")
    print("|---|---|---|---|---|")
    print_row("all", runs)
    for source in sorted({run["source"] for run in runs}):
        print_row(source, [run for run in runs if run["source"] == source])
    events = sum(len(run["answers"]) for run in runs)
    print(f"\n{events:,} events in {seconds:.1f} s: {events / seconds:,.0f} a second")


if __name__ == "__main__":
    main()
