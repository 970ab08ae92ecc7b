"""Over HTTP, the steps that only compute are taken by one thread, many to a commit.

They need the store's lock, so they could not run side by side anyway, and waking a thread for each
is slow. The event loop starts each batch, so that a batch holds every call that has been read.
"""

import time
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from dict_machine.callers import Caller, Place
from dict_machine.calls import Attempt
from dict_machine.gate import Gate
from dict_machine.machine import Reply, Workflow
from dict_machine.replies import not_recorded
from dict_machine.serving.commits import MAX_BATCH_SECONDS, SharedLedger
from dict_machine.serving.transports import Workers
from ledger import LedgerError


class QuickCall(NamedTuple):
    caller: Caller
    attempt: Attempt  # What to call it, if the store fails.
    work: Callable[[Gate], Reply]
    future: Any


Answer = tuple[QuickCall, Reply | None]


class Crowd:
    def __init__(self, machine: Workflow, ledger: SharedLedger, workers: Workers) -> None:
        self.machine, self.ledger, self.workers = machine, ledger, workers
        self.waiting: deque[QuickCall] = deque()
        self.serving: Any = None  # The task that takes those that wait, if there are any.

    async def join(
        self, caller: Caller, attempt: Attempt, work: Callable[[Gate], Reply]
    ) -> Reply | None:
        """The call's reply; or None, if it was undone and should be tried alone."""
        import asyncio

        future: asyncio.Future[Reply | None] = asyncio.Future()
        self.waiting.append(QuickCall(caller, attempt, work, future))
        self.serving = self.serving or asyncio.create_task(self._serve())
        # `_serve` answers even a cancelled call, whose `work` sees that and does nothing.
        return await asyncio.shield(future)

    async def _serve(self) -> None:
        import asyncio

        while self.waiting:
            try:
                answers = await asyncio.wrap_future(self.workers.submit(self._answer_a_batch))
            except RuntimeError:  # The server is stopping, and begins nothing new.
                answers = [(self.waiting.popleft(), None)]
            for call, reply in answers:
                call.future.set_result(reply)
        self.serving = None

    # The rest runs on a worker's thread.

    def _answer_a_batch(self) -> list[Answer]:
        taken: list[tuple[QuickCall, Place]] = []
        try:
            return self._take_a_batch(taken)
        except BaseException as error:
            return self._fail(taken, error)

    def _take_a_batch(self, taken: list[tuple[QuickCall, Place]]) -> list[Answer]:
        answers: list[Answer] = []
        with self.ledger.writing():
            deadline = time.monotonic() + MAX_BATCH_SECONDS
            while self.waiting and (not answers or time.monotonic() < deadline):
                call = self.waiting.popleft()
                taken.append((call, call.caller.place))
                answers.append((call, call.work(Gate(self.machine, self.ledger, call.caller))))
        return answers

    def _fail(self, taken: list[tuple[QuickCall, Place]], error: BaseException) -> list[Answer]:
        for call, place in reversed(taken):
            call.caller.place = place
        calls = [call for call, _ in taken]
        while not taken and self.waiting:  # The store could not even be locked.
            calls.append(self.waiting.popleft())
        if isinstance(error, LedgerError) and not self.ledger.was_undone:
            return [(call, not_recorded(call.caller, call.attempt, error)) for call in calls]
        return [(call, None) for call in calls]
