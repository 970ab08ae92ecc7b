"""Time an effect with `once`, called from Python, beside the same refund under CTRLRun.

    python benchmarks/once.py PYTHON

PYTHON belongs to an environment that has ctrlrun==0.12.2. The two take turns, and each figure is a
median. Stores go in the temporary folder, which should be on a real disk.
"""

import json
import subprocess
import sys
import time
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from dict_machine import START, Machine

ROUNDS, CALLS_A_ROUND = 20, 50


def refund(case, order_id: str, amount: int):
    return {"refund_id": f"re_{order_id}"}


MACHINE = Machine("desk", {START: ["refund"], "refund": []}, [refund], once={"refund": "order_id"})


def time_a_refund(gate, order):
    gate.current = None
    start = time.perf_counter()
    reply = gate.step("refund", {"order_id": f"A-{order}", "amount": 40})
    took = time.perf_counter() - start
    assert "error" not in reply, reply
    return took


def compare(python, folder):
    ours, theirs, orders = [], [], count()
    command = [python, Path(__file__).absolute().with_name("ctrlrun_refund.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with MACHINE.open(folder) as gate, subprocess.Popen(command, cwd=folder, **pipes) as rival:
        for _ in range(ROUNDS):
            print(CALLS_A_ROUND, file=rival.stdin, flush=True)
            theirs += json.loads(rival.stdout.readline())
            ours += [time_a_refund(gate, next(orders)) for _ in range(CALLS_A_ROUND)]
    ours, theirs = median(ours) * 1000, median(theirs) * 1000
    print(f"CTRLRun {theirs:.2f} ms, ours {ours:.2f} ms: {ours / theirs:.2f}x")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        compare(Path(sys.argv[1]).absolute(), scratch)
