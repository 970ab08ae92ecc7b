"""Steps that wait together share one commit, and still succeed or fail alone."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from support import bodies, store, verified

from dict_machine import START, Machine
from dict_machine.callers import Caller
from dict_machine.serving import commits
from dict_machine.serving.commits import SharedLedger
from dict_machine.serving.describe import Agent
from dict_machine.serving.handlers import Settings
from dict_machine.serving.server import WorkflowHandlers
from ledger import Ledger


@pytest.fixture(autouse=True)
def patient_batches(monkeypatch):
    monkeypatch.setattr(commits, "MAX_BATCH_SECONDS", 30)  # A busy machine must not split one.


def in_one_batch(ledger, work, count):
    """Hold the turn until every call has queued behind it, then give their futures."""
    with ThreadPoolExecutor(count) as pool, ledger.writing():
        futures = [pool.submit(work, number) for number in range(count)]
        while len(ledger._queued) < count:
            time.sleep(0.001)
    return futures


def test_writers_share_a_commit_and_none_returns_before_it(home):
    def write(number):
        with ledger.writing():
            ledger.append(f"s{number}", "add", {"n": 1 // (number % 4)})
        return len(bodies(home))  # As another connection sees it.

    with closing(SharedLedger(Ledger(store(home)))) as ledger:
        futures = in_one_batch(ledger, write, 8)
    assert [bool(future.exception()) for future in futures] == [True, False, False, False] * 2
    assert [future.result() for future in futures if not future.exception()] == [6] * 6
    assert int.from_bytes(store(home).read_bytes()[24:28]) == 1  # SQLite's count of commits.
    assert verified(home)["ok"]


def test_a_step_that_fills_the_disk_costs_the_others_nothing(home):
    resource = pytest.importorskip("resource")

    def note(state, size: int):
        return {"text": "x" * size}

    def step(number):
        size = 1_500_000 if number == 3 else 1
        return handlers.run_in_shared_commit(
            Caller(), lambda gate: gate.step("note", {"size": size})
        )

    agent = Agent(Machine("notes", {START: ["note"], "note": []}, [note]), None, [], {}, {})
    handlers = WorkflowHandlers(
        agent, Ledger(store(home)), Settings(False, False, False, False), None
    )
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    with closing(handlers.ledger), ThreadPoolExecutor(6) as pool:
        try:
            with handlers.ledger._turn:
                resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, usual[1]))
                futures = [pool.submit(step, number) for number in range(6)]
                while len(handlers.ledger._queued) < 6:
                    time.sleep(0.001)
            errors = [future.result().get("error") for future in futures]
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert errors == [None, None, None, "ledger_error", None, None]
    assert len(bodies(home)) == 5 and verified(home)["ok"]
