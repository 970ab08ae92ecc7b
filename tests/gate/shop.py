"""A refund workflow whose bank does what each test says, and a clock that a test can move.

Run as a program, it serves that workflow, and writes each payment to the file that BANK names.
"""

import asyncio
import os
import sqlite3
import threading
import time
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import ledger
from dict_machine import START, Machine, run

GRAPH = {START: ["look_up"], "look_up": ["refund", "deny", "look_up"], "refund": [], "deny": []}
REFUND_FIRST = GRAPH | {START: ["refund", "look_up"], "refund": ["refund", "deny"]}
FIVE = "refund", {"amount": 5}
LARGE = "refund", {"amount": 250}
AN_EFFECT = {"effects": {"refund"}}
ONCE = {"once": {"refund": "order_id"}}
NO_TIME = timedelta(0)


def look_up(case, order_id: str):
    return {"order_id": order_id}


def deny(case):
    return {}


def is_large(case, inputs):
    return inputs["amount"] > 100


class Shop:
    """`form` is how its refund is written: plain, keyed or async. The rest goes to the Machine."""

    def __init__(self, form="plain", graph=GRAPH, name="refund", **declared):
        self.calls = []  # The effect key of each call that reached the bank, or None.
        self.bank = lambda: {"stage": "refunded"}

        def plain(case, amount: float):
            return keyed(case, amount, effect_key=None)

        def keyed(case, amount: float, *, effect_key: str):
            self.calls.append(effect_key)
            return self.bank()

        async def awaited(case, amount: float):
            await asyncio.sleep(0)
            return plain(case, amount)

        refund = {"plain": plain, "keyed": keyed, "async": awaited}[form]
        refund.__name__ = name
        names = {"refund": name}
        graph = {names.get(a, a): [names.get(b, b) for b in graph[a]] for a in graph}
        self.machine = Machine("shop", graph, [look_up, refund, deny], **declared)
        self.open = self.machine.open

    def will(self, error):
        def bank():
            raise error

        self.bank = bank
        return self

    @contextmanager
    def hanging(self):
        """The bank keeps its next caller waiting. When the block ends, so has that action."""
        answer, threads, go = self.bank, [], threading.Event()

        def bank():
            self.bank = dict
            threads.append(threading.current_thread())
            go.wait(60)
            return answer()

        self.bank, usual, self.machine.timeout = bank, self.machine.timeout, NO_TIME

        def hang(gate, *call, **named):
            reply = gate.step(*call, **named)
            self.machine.timeout = usual
            wait_for(lambda: threads)
            return reply

        try:
            yield hang
        finally:
            go.set()
            for thread in threads:
                thread.join(60)


def case(gate, order="A-1"):
    """A new session that has looked up an order."""
    gate.current = None
    return gate.step("look_up", {"order_id": order})["session"]


def time_passes(monkeypatch, **duration):
    then = ledger.utc_now() + timedelta(**duration)
    monkeypatch.setattr(ledger, "utc_now", lambda: then)


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@contextmanager
def locked(home):
    """Another program holds the store's write lock."""
    rival = sqlite3.connect(home / "ledger.sqlite3", isolation_level=None, check_same_thread=False)
    try:
        rival.execute("BEGIN IMMEDIATE")
        yield
    finally:
        rival.close()


def refund(case, amount: float):
    with open(os.environ["BANK"], "a") as log:
        print(case["order_id"], file=log)
    wait_for(lambda: not Path(os.environ["BANK"] + ".hold").exists())
    return {"stage": "refunded"}


SHOP = Path(__file__)
SERVED = Machine(
    "shop", GRAPH, [look_up, refund, deny], effects={"refund"}, approvals={"refund": is_large}
)

if __name__ == "__main__":
    run(SERVED)
