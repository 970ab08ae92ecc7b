"""How often need_coffee raises an alarm in recorded runs and conversations.

    python benchmarks/loops.py DIR [DIR ...] [--alarms]

Each DIR holds *.jsonl or *.jsonl.gz files with one run a line: {"id", "outcome", "events"}. The
outcome is solved, failed, exhausted or, for a conversation, unknown. Each event is the arguments
of coffee_report_event, with created_at if known. The answers come from the real `replay` command,
and each table's last row gives those of a plain rule, as a baseline. A run that somebody has
labelled also has "loop": true or false.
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


def plain_rule(run):
    """The baseline: the same call and result three times in ten calls, since the person spoke."""
    answers, recent = [], []
    for event in run["events"]:
        call = [event.get(name) for name in ("agent_id", "tool_name", "command", "message")]
        recent = [] if event.get("event_type") == "user_message" else [*recent[-9:], call]
        answers.append({"action": "", "severity": "high" if recent.count(call) >= 3 else "low"})
    return run | {"answers": answers}


def is_alarm(answer):
    return answer["severity"] in ("high", "critical")


def calls_of(run):
    """The answers to a run's calls, without those to the person's turns."""
    pairs = zip(run["events"], run["answers"], strict=True)
    return [answer for event, answer in pairs if event.get("event_type") != "user_message"]


def alarms_in(answers):
    """Where each alarm begins. It is one alarm for as long as it stands."""
    standing = [False, *map(is_alarm, answers)]
    return [n for n in range(len(answers)) if standing[n + 1] and not standing[n]]


def share(flags):
    return f"{sum(flags)}/{len(flags)}, {sum(flags) / len(flags):.1%}" if flags else "none"


def asks_human(runs):
    return share([any(answer["action"] == "ask_human" for answer in run) for run in runs])


def after_first_alarm(runs):
    """Of the calls in the runs with an alarm, those that heeding it could have saved."""
    stuck = [(run, alarms[0]) for run in runs if (alarms := alarms_in(run))]
    return share([n > first for run, first in stuck for n in range(len(run))])


def by_outcome(runs):
    exhausted, failed, solved = (
        [calls_of(run) for run in runs if run["outcome"] == outcome]
        for outcome in ("exhausted", "failed", "solved")
    )
    return {
        "alarm, exhausted": share([any(map(is_alarm, run)) for run in exhausted]),
        "alarm, failed": share([any(map(is_alarm, run)) for run in failed]),
        "alarm, solved": share([any(map(is_alarm, run)) for run in solved]),
        "`ask_human`, solved": asks_human(solved),
        "calls after the first alarm, exhausted": after_first_alarm(exhausted),
    }


def by_label(runs):
    loops, others = (
        [any(map(is_alarm, calls_of(run))) for run in runs if run["loop"] == label]
        for label in (True, False)
    )
    return {"alarm, labelled as a loop": share(loops), "alarm, others": share(others)}


def by_call(conversations):
    runs = list(map(calls_of, conversations))
    calls, alarms = sum(map(len, runs)), sum(len(alarms_in(run)) for run in runs)
    return {
        "calls": f"{calls:,}",
        "with an alarm": share([any(map(is_alarm, run)) for run in runs]),
        "alarms": str(alarms),
        "per 1,000 calls": f"{1000 * alarms / max(calls, 1):.2f}",
        "`ask_human`": asks_human(runs),
        "calls after the first alarm": after_first_alarm(runs),
    }


def print_table(title, runs, measure):
    columns = [title, *measure(runs)]
    print("|", " | ".join(columns), "|\n" + "|---" * len(columns) + "|")
    rows = {"all": runs}
    for source in sorted({run["source"] for run in runs}):
        rows[source] = [run for run in runs if run["source"] == source]
    rows["all, by the plain rule"] = list(map(plain_rule, runs))
    for name, row in rows.items():
        print("|", " | ".join([name, *measure(row).values()]), "|")
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", type=Path, nargs="+", metavar="DIR")
    parser.add_argument("--alarms", action="store_true", help="list every alarm, to be read")
    options = parser.parse_args()
    for folder in options.folders:
        if not (runs := list(read_runs(folder))):
            parser.error(f"{folder} has no runs in *.jsonl or *.jsonl.gz files")
        seconds = replay(runs)
        if labelled := [run for run in runs if "loop" in run]:
            print_table("labelled runs", labelled, by_label)
        unlabelled = [run for run in runs if "loop" not in run]
        if ended := [run for run in unlabelled if run["outcome"] != "unknown"]:
            print_table("runs", ended, by_outcome)
        if conversations := [run for run in unlabelled if run["outcome"] == "unknown"]:
            print_table("conversations", conversations, by_call)
        for run in runs if options.alarms else []:
            for n in alarms_in(run["answers"]):
                print(f"{run['id']}, event {n + 1}: {run['answers'][n]['reason']}")
        events = sum(len(run["answers"]) for run in runs)
        print(f"{events:,} events in {seconds:.1f} s: {events / seconds:,.0f} a second\n")


if __name__ == "__main__":
    main()
