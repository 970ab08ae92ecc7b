"""One connection for all of a server's threads, whose waiting steps share one commit.

A commit waits for the disk, and costs the same for ten steps as for one. So a writer that finds
others queued behind it leaves the transaction open for them. Each still succeeds or fails alone,
and none returns before the commit is on disk.
"""

import threading
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress

from ledger import LOCK_WAIT_SECONDS, Ledger, LedgerError

MAX_BATCH_SECONDS = 0.05  # After this, a batch takes nobody new.


class Batch:
    def __init__(self) -> None:
        self.transaction = ExitStack()
        self.began, self.size = time.monotonic(), 0
        self.ended = threading.Event()
        self.error: LedgerError | None = None
        self.had_error = False  # If so, the store is opened afresh, in case it has been mended.
        self.undone = False  # Whether it is known to have left nothing on disk.


class SharedLedger(Ledger):
    """Threads may use it only inside `writing()`: outside, they could see what is not committed."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__(ledger.path, ledger.key)
        self.watermark = ledger.watermark
        self._turn = threading.Lock()
        self._writer: int | None = None
        self._queued: set[int] = set()
        self._batch: Batch | None = None
        self._thread = threading.local()

    @property
    def is_writing(self) -> bool:
        return self._writer == threading.get_ident()

    @property
    def failed_with_batch(self) -> bool:
        """Whether this thread's last write was undone with others, and might succeed alone."""
        batch: Batch | None = getattr(self._thread, "batch", None)
        return bool(batch and batch.undone and batch.size > 1)

    def writing(self) -> AbstractContextManager[None]:
        return super().writing() if self.is_writing else self._in_batch()

    @contextmanager
    def _in_batch(self) -> Iterator[None]:
        me, self._thread.batch = threading.get_ident(), None
        self._queued.add(me)
        has_turn = self._turn.acquire(timeout=LOCK_WAIT_SECONDS)
        self._queued.discard(me)
        if not has_turn:
            raise self._failure(TimeoutError())
        batch = self._batch or Batch()
        try:
            self._writer = me
            if not self._batch:
                batch.transaction.enter_context(super().writing())
            self._batch = self._thread.batch = batch
            batch.size += 1
            with super().writing():
                yield
        except LedgerError:
            batch.had_error = True
            raise
        finally:
            self._writer = None
            if not self._queued or time.monotonic() - batch.began > MAX_BATCH_SECONDS:
                self._end_batch()
            self._turn.release()
            if batch.size:
                self._wait_for_commit(batch)

    def _wait_for_commit(self, batch: Batch) -> None:
        while not batch.ended.wait(MAX_BATCH_SECONDS):
            if self._turn.acquire(blocking=False):  # The queued writer has timed out, so we commit.
                self._end_batch()
                self._turn.release()
        if batch.error:
            raise LedgerError(str(batch.error))

    def _end_batch(self) -> None:
        batch, self._batch, tip = self._batch, None, self._tip
        if batch is None or tip is None:
            return
        try:
            batch.transaction.close()
        except LedgerError as error:
            batch.error = error
            with suppress(LedgerError):
                batch.undone = (self.entry(tip[0]) or {}).get("hash") != tip[1]
        finally:
            if batch.had_error:
                self.close()
            batch.ended.set()
