"""Over HTTP, the steps that only compute are taken by one thread, many to a commit.

They need the store's lock, so they could not run side by side anyway. With a thread each, a fifth
of a busy server's time went to waking threads.
"""

import threading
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


class Crowd:
    def __init__(self, machine: Workflow, ledger: SharedLedger, workers: Workers) -> None:
        self.machine, self.ledger, self.workers = machine, ledger, workers
        self.waiting: deque[QuickCall] = deque()
        self.is_served = False  # Whether a thread has the task of taking those that wait.
        self.lock = threading.Lock()

    def join(self, caller: Caller, attempt: Attempt, work: Callable[[Gate], Reply]) -> Any:
        """A Future of the call's reply; or of None, if it was undone and should be tried alone."""
        from concurrent.futures import Future

        future: Future[Reply | None] = Future()
        future.set_running_or_notify_cancel()
        with self.lock:
            self.waiting.append(QuickCall(caller, attempt, work, future))
            if not self.is_served:
                self._find_a_thread()
        return future

    def _find_a_thread(self) -> None:
        self.is_served = bool(self.waiting)
        try:
            if self.waiting:
                self.workers.submit(self._serve)
        except RuntimeError as error:  # The server is stopping, and begins nothing new.
            self.is_served = False
            while self.waiting:
                self.waiting.popleft().future.set_exception(error)

    def _serve(self) -> None:
        taken: list[tuple[QuickCall, Place]] = []
        try:
            replies = self._take_a_batch(taken)
        except BaseException as error:
            self._fail(taken, error)
        else:
            for (call, _), reply in zip(taken, replies, strict=True):
                call.future.set_result(reply)
        finally:
            with self.lock:
                self._find_a_thread()

    def _take_a_batch(self, taken: list[tuple[QuickCall, Place]]) -> list[Reply]:
        replies: list[Reply] = []
        with self.ledger.writing():
            deadline = time.monotonic() + MAX_BATCH_SECONDS
            while self.waiting and (not replies or time.monotonic() < deadline):
                call = self.waiting.popleft()
                taken.append((call, call.caller.place))
                replies.append(call.work(Gate(self.machine, self.ledger, call.caller)))
        return replies

    def _fail(self, taken: list[tuple[QuickCall, Place]], error: BaseException) -> None:
        for call, place in reversed(taken):
            call.caller.place = place
        calls = [call for call, _ in taken]
        while not taken and self.waiting:  # The store could not even be locked.
            calls.append(self.waiting.popleft())
        for call in calls:
            if isinstance(error, LedgerError) and not self.ledger.was_undone:
                call.future.set_result(not_recorded(call.caller, call.attempt, error))
            else:
                call.future.set_result(None)
