"""Whether an effect is still running: a lock that the system drops when its process dies.

Each intent has an empty file beside the store. SQLite does the locking, because its locks hold
between threads as well as processes, on every system, and no child process inherits them.
"""

import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from ledger import Entry, Ledger, LedgerError, create_private, digest


def lock_file(ledger: Ledger, intent: Entry) -> Path:
    store = ledger.path.resolve()
    return store.with_name(f"{store.name}-running-{intent['seq']}-{digest(intent['hash'], 8)}")


def open_lock(file: Path, timeout: float) -> sqlite3.Connection:
    uri = file.as_uri() + "?mode=rw"
    return sqlite3.connect(uri, uri=True, timeout=timeout, isolation_level=None)


@contextmanager
def running(ledger: Ledger, intent: Entry) -> Iterator[None]:
    """Hold an intent's lock, from before the intent commits until after its outcome has."""
    with ExitStack() as held:
        held.callback(remove_lock, ledger, intent)
        file = lock_file(ledger, intent)
        try:
            create_private(file)
            lock = held.enter_context(closing(open_lock(file, timeout=1)))
            lock.execute("PRAGMA journal_mode = OFF")
            lock.execute("BEGIN EXCLUSIVE")
        except (sqlite3.Error, OSError) as error:
            raise LedgerError(f"Cannot lock {file}: {error}.") from error
        yield


def is_running(ledger: Ledger, intent: Entry) -> bool:
    file = lock_file(ledger, intent)
    try:
        with closing(open_lock(file, timeout=0)) as probe:
            probe.execute("PRAGMA schema_version")
    except sqlite3.Error:
        return file.exists()  # It is locked; or we cannot tell, and this is the safer answer.
    return False


def remove_lock(ledger: Ledger, intent: Entry) -> None:
    with suppress(OSError):  # A file that is left behind is not locked, and so means nothing.
        lock_file(ledger, intent).unlink()
