"""Time the ticket queue against its own size, and measure the memory that an import takes.

    python benchmarks/ticket_queue.py [speed] [search] [memory] [notes]

Stores go in the temporary folder, which should be on a real disk. It needs Linux or macOS.
"""

import argparse
import csv
import json
import os
import random
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from itertools import accumulate
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from triage_agent import MACHINE, next_ticket, search_tickets

DECISION = [
    ("classify", {"category": "billing", "priority": "low"}),
    ("gather_context", {"note": "The card was charged twice."}),
    ("resolve", {"resolution": "Refunded."}),
]
BODY = "My card, again. " * 30
CLAIMS = 200


def seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def command(home, *words):
    """How long a command took, and its peak memory in MB."""
    start = time.perf_counter()
    line = [sys.executable, "-m", "triage_agent", *map(str, words), "--home", str(home)]
    _, status, usage = os.wait4(subprocess.Popen(line, stdout=subprocess.DEVNULL).pid, 0)
    assert status == 0, line
    took = f"{time.perf_counter() - start:.1f} s ({usage.ru_utime + usage.ru_stime:.1f} s of CPU)"
    return took, usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 977)


def write_export(path, count, body=BODY, status="open", day=1):
    """CSV, or one page of JSON. Written a ticket at a time, since a child inherits our peak."""
    tickets = ({"id": n, "subject": f"Subject {n}", "body": body} for n in range(count))
    with path.open("w", newline="", encoding="utf-8") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(["id", "subject", "body", "status", "updated"])
            desk = status, f"2026-01-0{day}"
            csv.writer(file).writerows([*ticket.values(), *desk] for ticket in tickets)
        else:
            file.write('{"tickets": [')
            for ticket in tickets:
                file.write("," * bool(ticket["id"]) + json.dumps(ticket, ensure_ascii=False))
            file.write("]}")
    return path


def decide(gate, count):
    for _ in range(count // 50):
        with gate.ledger.writing():  # Fifty to a transaction, to wait less for the disk.
            for _ in range(50):
                session = gate.use(next_ticket)["session"]
                for action, inputs in DECISION:
                    assert "error" not in gate.step(action, inputs, session)


def speed(folder):
    def show(title, home, *words):
        print(f"{title}: {command(home, *words)[0]}", flush=True)

    count = 50_000 + CLAIMS
    export = write_export(folder / "tickets.csv", count)
    show(f"import {count:,} tickets", folder / "changing", "import", export)
    show("again, unchanged", folder / "changing", "import", export)
    changed = write_export(folder / "changed.csv", count, body=f"{BODY} Please cancel.", day=2)
    show("again, all changed", folder / "changing", "import", changed)
    closed = write_export(folder / "closed.csv", count, status="closed", day=3)
    show("again, all closed", folder / "changing", "import", closed)
    with ExitStack() as stack:
        gates = {}
        for done in 50, 50_000:
            home = folder / str(done)
            command(home, "import", write_export(export, done + CLAIMS), "--first", "id=20")
            gates[done] = stack.enter_context(MACHINE.open(home))
            decide(gates[done], done)
        turns = [[seconds(gate.use, next_ticket) for gate in gates.values()] for _ in range(CLAIMS)]
        for done, times in zip(gates, zip(*turns, strict=True), strict=True):
            print(f"next_ticket with {done:,} done: {median(times) * 1000:.2f} ms")
    show("import again, with 50,000 done", home, "import", export)
    for _ in range(3):  # In turns, because these two are compared.
        show("verify", home, "verify")
        show("tickets --summary", home, "tickets", "--summary")
    show("forget", home, "forget", "7", "--yes")


def search(folder):
    """Made-up words, of which a few are common and most are rare, as in a real language."""
    dice = random.Random(0)
    words = ["".join(dice.choices("etaoinshrdlucmfw", k=dice.randint(2, 9))) for _ in range(20_000)]
    odds = list(accumulate(1 / rank for rank in range(1, len(words) + 1)))
    queries = {
        "1 rare word": words[5000:5001],
        "4 words": [words[rank] for rank in (10, 100, 1000, 5000)],
        "the 10 commonest words": words[:10],
    }

    def text(length):
        return " ".join(dice.choices(words, cum_weights=odds, k=length))

    for count in 5_000, 50_000:
        with (export := folder / "tickets.csv").open("w", newline="", encoding="utf-8") as file:
            csv.writer(file).writerow(["id", "subject", "body", "comment"])
            for n in range(count):  # Half have a comment.
                comment = f"2026-01-01 09:00;ana;{text(20)}" if n % 2 else ""
                csv.writer(file).writerow([n, text(6), text(65), comment])
        command(folder / str(count), "import", export)
        with MACHINE.open(folder / str(count)) as gate:
            decide(gate, count)
            for title, query in queries.items():
                call = partial(gate.use, search_tickets, words=" ".join(query))
                assert call()["matches"]
                took = median(seconds(call) for _ in range(5))
                print(f"{title} among {count:,} decided tickets: {took:.2f} s", flush=True)


def memory(folder):
    """One character beyond Latin-1 makes Python keep a text in up to four bytes a character."""
    for name in "tickets.csv", "tickets.json":
        for body, count in (f"{BODY}\N{HOT BEVERAGE}\N{CREDIT CARD}", 190_000), ("Help!", 900_000):
            export = write_export(folder / name, count, body)
            size = export.stat().st_size / 1e6
            _, peak = command(folder / f"{count} of {name}", "import", export)
            what = f"{count:,} tickets in {size:.0f} MB of {export.suffix[1:].upper()}"
            print(f"{what}: {peak:.0f} MB ({peak / size:.1f}x)", flush=True)


def notes(folder):
    with MACHINE.open(folder) as gate:
        gate.step(*DECISION[0])
        last = [seconds(gate.step, *DECISION[1]) for _ in range(5000)][-100:]
    size = (folder / "ledger.sqlite3").stat().st_size / 1e6
    print(f"5,000 notes in one session: {size:.1f} MB, the last steps {median(last) * 1000:.1f} ms")


if __name__ == "__main__":
    parts = {part.__name__: part for part in (speed, search, memory, notes)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", default=list(parts), help=", ".join(parts))
    for name in parser.parse_args().parts:
        with TemporaryDirectory() as scratch:
            parts[name](Path(scratch))
