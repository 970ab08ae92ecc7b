"""Time an effect with `once`, called from Python, beside the same refund under CTRLRun.

    python benchmarks/once.py PYTHON

PYTHON belongs to an environment that has ctrlrun==0.12.2. It is timed as it comes, and with
synchronous=FULL. The three take turns, and each figure is a median. Stores go in the temporary
folder, which should be on a real disk.
"""

import json
import subprocess
import sys
import time
from contextlib import ExitStack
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


def start_rival(python, folder, setting):
    (home := Path(folder, setting)).mkdir()
    command = [python, Path(__file__).absolute().with_name("ctrlrun_refund.py"), setting]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=home, **pipes)


def compare(python, folder):
    ours, theirs, orders = [], {"NORMAL": [], "FULL": []}, count()
    with MACHINE.open(folder) as gate, ExitStack() as stack:
        rivals = {name: stack.enter_context(start_rival(python, folder, name)) for name in theirs}
        for _ in range(ROUNDS):
            for name, rival in rivals.items():
                print(CALLS_A_ROUND, file=rival.stdin, flush=True)
                theirs[name] += json.loads(rival.stdout.readline())
            ours += [time_a_refund(gate, next(orders)) for _ in range(CALLS_A_ROUND)]
    print(f"ours {median(ours) * 1000:.2f} ms")
    for name, times in theirs.items():
        ratio = median(ours) / median(times)
        print(f"CTRLRun with synchronous={name} {median(times) * 1000:.2f} ms: {ratio:.2f}x")


if __name__ == "__main__":
    with TemporaryDirectory() as scratch:
        compare(Path(sys.argv[1]).absolute(), scratch)
