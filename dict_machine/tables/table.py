"""A file of records: its bytes, its encoding, and whether it is CSV or JSON."""

import io
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from dict_machine.tables.from_csv import csv_records
from dict_machine.tables.from_json import JsonRecords
from dict_machine.tables.records import Columns, Record

MAX_FILE_BYTES = 500_000_000
READ_SIZE = 1_000_000


class Table:
    """The records in a file, or in standard input for "-". They can be gone through again.

    `named` gives a field its column, and `closed` lists more statuses that mean finished. After a
    pass, `used` has each column that was read, and `notes` says what a person should know.
    """

    def __init__(
        self,
        source: str,
        named: Mapping[str, str] | None = None,
        closed: Sequence[str] = (),
        encoding: str | None = None,
    ) -> None:
        self.source, self.data = source, file_bytes(source)
        self.columns = Columns(named or {}, closed)
        self.encoding = encoding or json.detect_encoding(self.data).removesuffix("-sig")
        self.used: dict[str, str] = {}  # column: field
        self.notes: list[str] = []

    def __iter__(self) -> Iterator[Record]:
        self.used, self.notes = {}, []
        header = None
        try:
            for record in self._records():
                if record.header is not header:
                    header = record.header
                    for field in header.places:
                        if field != "other id":
                            self.used.setdefault(record.column(field), field)
                yield record
        except UnicodeError:
            raise ValueError(
                f"line {self._undecodable_line()} is not {self.encoding}. Save it as UTF-8, or"
                " give --encoding. For a file from Excel, that is likely --encoding windows-1252"
            ) from None
        if self.used and "body" not in self.used.values():
            self.notes.append("It has no body. If it should, give --body-column.")

    def _records(self) -> Iterator[Record]:
        try:
            file = io.TextIOWrapper(io.BytesIO(self.data), self.encoding, newline="")
        except LookupError:
            raise ValueError(f"there is no text encoding '{self.encoding}'") from None
        start = file.read(READ_SIZE).lstrip("\ufeff")
        if not start.strip():
            raise ValueError("it is empty")
        file.seek(0)
        named_json = self.source.lower().endswith((".json", ".jsonl"))
        if named_json or re.match(r'\s*(\{\s*["}]|\[\s*[]{["])', start):
            return iter(JsonRecords(file.read(), self.columns, self.notes))
        return csv_records(file, start, self.columns, self.notes)

    def _undecodable_line(self) -> int:
        sound = ""
        try:
            self.data.decode(self.encoding)
        except UnicodeDecodeError as error:
            sound = error.object[: error.start].decode(self.encoding, "replace")
        return 1 + len(re.findall("\r\n?|\n", sound))


def file_bytes(source: str) -> bytes:
    held = io.BytesIO()
    with sys.stdin.buffer if source == "-" else Path(source).open("rb") as file:
        while held.write(file.read(READ_SIZE)):  # To ask for the limit would reserve it all.
            if held.tell() > MAX_FILE_BYTES:
                raise ValueError(f"it has over {MAX_FILE_BYTES:,} bytes. Split it")
    data = held.getvalue()
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ValueError("it is a workbook or an archive. Save it as CSV, or unpack it")
    return data
