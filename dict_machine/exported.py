"""An exported file, read as a store is."""

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from typing import Any

from ledger import (
    ENTRIES_TABLE,
    INDEXES,
    MAX_SEQ,
    Ledger,
    LedgerError,
    Row,
    file_links,
    printable,
    sorted_json,
    verify_file,
)


class ExportedLedger(Ledger):
    def __init__(self, path: str | os.PathLike[str], key: bytes | None = None) -> None:
        super().__init__(path, key)
        self._connection = sqlite3.connect("")  # A private database, gone when it is closed.
        self._connection.execute(ENTRIES_TABLE)
        self._connection.executemany("REPLACE INTO entries VALUES (?, ?, ?, ?)", self._lines())
        for statement in [*INDEXES, "PRAGMA user_version = 1"]:
            self._connection.execute(statement)

    def _lines(self) -> Iterator[Row]:
        for _, entry, stored_hash, _ in file_links(self.path, self.key):
            if abs(entry.get("seq", MAX_SEQ)) < MAX_SEQ:  # A line with no place is for verify.
                entry.pop("hash", None)
                session = printable(str(entry["session"])) if entry.get("session") else None
                yield entry["seq"], session, sorted_json(entry), printable(stored_hash)

    def _exists(self) -> bool:
        return True

    def writing(self) -> AbstractContextManager[None]:
        raise LedgerError(f"{self.path} is an export, and can only be read.")

    def verify(self, anchors: Iterable[str] = ()) -> dict[str, Any]:
        return verify_file(self.path, anchors, self.key)
