"""A tamper-evident record of what was tried in each session, in one SQLite file.

Every entry holds the hash of the one before it, so an entry that is edited, moved or deleted
breaks the chain at that place. A session's state is what its entries add up to.

    ledger = Ledger("ledger.sqlite3")
    with ledger.writing():
        ledger.append("job-1", "build", {"target": "docs"}, changed={"built": True})

This file needs only the standard library, and works copied alone: python ledger.py verify FILE
Part of coffee-agents 0.1.0. SPDX-License-Identifier: Apache-2.0
"""

import argparse
import hashlib
import hmac
import io
import json
import os
import re
import sqlite3
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from datetime import UTC, datetime
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

__all__ = ["CommandError", "Ledger", "LedgerError", "add_command", "verify_file"]

Entry = dict[str, Any]  # An entry's body, plus its "hash" and, if it fails a check, its "fault".
Row = tuple[int, str | None, str, str]  # seq, session, body, hash

FORMAT_VERSION = 1
LOCK_WAIT_SECONDS = 10
MAX_ENTRY_BYTES = 64_000_000


class LedgerError(Exception):
    """The ledger cannot be read, trusted or written. The message says which, and why."""


# ---- The bytes ----------------------------------------------------------------------------------
#
#   body    JSON with sorted keys, compact separators, ASCII escapes and no NaN
#   hash    "sha256:" + hex SHA-256 of (prev + body), where prev is the hash of the entry before
#           "hmac-sha256:" + hex HMAC-SHA-256 of the same, when there is a key
#   prev    for the first entry, the prefix and 64 zeros

canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False).encode
PLAIN_JSON = json.JSONDecoder()

FAULTS = {
    "unreadable": "is unreadable",
    "edited": "was edited: it does not match its hash",
    "rehashed": "was edited and hashed again, unless the next entry was: they do not link",
    "overlooked": "was written while an earlier entry of its session was hidden",
    "moved": "was moved",
    "repeated": "is repeated",
    "refiled": "is filed under another session",
    "gap": "follows an entry of its session that is missing",
    "no_key": "is keyed: cannot verify it without the key in LEDGER_KEY",
    "unkeyed": "is not keyed, although a key was given: anyone could have written it",
}

# A body has the first kind of field, and may have the second.
REQUIRED_FIELDS = {"seq": int, "ts": str, "action": str, "inputs": dict, "refused": bool}
OPTIONAL_FIELDS = {
    "session": str,
    "refusal_reason": str,
    "message": str,  # why it was refused, in words
    "follows": int,  # the session's previous entry
    "initial": dict,  # a session's first entry has the state that it starts from...
    "inherits": int,  # ...or the entry of another session that it goes on from
    "topic": str,  # what a session is about, in a name that outlives it
    "changed": dict,  # the state's keys that were set; this field makes an entry a step
    "appended": dict,  # the items that were added to the state's lists
    "continued_in": str,  # this session is closed, and that one took over
}


def printable(text: str) -> str:
    """The text on one line, with control characters spelt out so that they cannot act."""
    if text.isprintable():
        return text
    harmless = "\xa0\u2009\u202f\u3000\u200c\u200d"  # The spaces and joiners of ordinary writing.
    return "".join(c if c.isprintable() or c in harmless else ascii(c)[1:-1] for c in text)


def key_from_environment() -> bytes | None:
    for name in ("LEDGER_KEY", "THEODOSIA_LEDGER_KEY"):
        if digits := os.environ.get(name, "").strip():
            try:
                return bytes.fromhex(digits)
            except ValueError:
                raise LedgerError(f"{name} must be an even number of hex digits.") from None
    return None


def genesis(key: bytes | None) -> str:
    return ("hmac-sha256:" if key else "sha256:") + "0" * 64


def chain_hash(prev: str, body: str, key: bytes | None) -> str:
    data = (prev + body).encode("utf-8", "replace")
    if key:
        return "hmac-sha256:" + hmac.digest(key, data, "sha256").hex()
    return "sha256:" + hashlib.sha256(data).hexdigest()


def receipt_of(entry: Entry) -> str:
    """A short proof of the whole chain up to this entry, to keep somewhere else."""
    return f"{entry['seq']}:{entry['hash'].partition(':')[2][:32]}"


def parse_body(body: str, decoder: json.JSONDecoder = PLAIN_JSON) -> Entry:
    """The body's object, or {} if it is not a link of any chain."""
    try:
        entry, end = decoder.raw_decode(body)  # Much quicker than json.loads, on short texts.
        linked = type(entry["seq"]) is int and type(entry["prev"]) is str
        return entry if linked and end == len(body) else {}
    except (ValueError, LookupError, TypeError, RecursionError):
        return {}


def hash_fault(entry: Entry, body: str, stored_hash: str, key: bytes | None) -> str | None:
    if not entry:
        return "unreadable"
    if chain_hash(entry["prev"], body, key) == stored_hash:
        return None
    # One changed prefix is an edit. Both together mean that we hold the wrong kind of key.
    other_kind = "sha256:" if key else "hmac-sha256:"
    if stored_hash.startswith(other_kind) and entry["prev"].startswith(other_kind):
        return "unkeyed" if key else "no_key"
    return "edited"


def well_formed(entry: Entry) -> bool:
    return (
        all(isinstance(entry.get(name), kind) for name, kind in REQUIRED_FIELDS.items())
        and all(
            entry.get(name) is None or isinstance(entry[name], kind)
            for name, kind in OPTIONAL_FIELDS.items()
        )
        and all(isinstance(items, list) for items in (entry.get("appended") or {}).values())
    )


def decode_row(row: Row, key: bytes | None) -> Entry:
    """The row as an entry that is safe to show, whatever was done to it."""
    seq, session, body, stored_hash = row
    entry = parse_body(body)
    fault = hash_fault(entry, body, stored_hash, key)
    if not well_formed(entry):
        entry, fault = {"ts": "?", "action": "?", "inputs": {}, "refused": False}, "unreadable"
    elif entry["seq"] != seq:
        fault = fault or "moved"
    elif entry.get("session") != session:
        fault = fault or "refiled"
    entry.update(seq=seq, session=session, hash=stored_hash)
    return entry | {"fault": fault} if fault else entry


def damaged(entry: Entry) -> bool:
    """Whether it failed a check. Without the key, there was no check to fail."""
    return bool(entry.get("fault", "no_key") != "no_key")


def fault_text(entry: Entry) -> str:
    maybe_key = entry["fault"] == "edited" and entry["hash"].startswith("hmac")
    hint = " Is LEDGER_KEY the right key?" if maybe_key else ""
    return f"Entry {entry['seq']} {FAULTS[entry['fault']]}.{hint}"


def trusted(entry: Entry) -> Entry:
    """The entry, if it may be acted on."""
    if "fault" in entry:
        raise LedgerError(fault_text(entry))
    return entry


# ---- State --------------------------------------------------------------------------------------


def difference(state: Mapping[str, Any], update: Mapping[str, Any]) -> Entry:
    """The fields that record an update. A list that only grew costs only its new items."""
    changed, appended = {}, {}
    for name, new in update.items():
        old = state.get(name)
        # Compared as JSON, because in Python 1 == 1.0 == True.
        if name in state and canonical(old) == canonical(new):
            continue
        both_lists = isinstance(old, list) and isinstance(new, list)
        if both_lists and canonical(old) == canonical(new[: len(state[name])]):
            appended[name] = new[len(state[name]) :]
        else:
            changed[name] = new
    return {"changed": changed, "appended": appended} if appended else {"changed": changed}


def replay(history: Iterable[Entry]) -> dict[str, Any]:
    """The state that these entries add up to. It shares nothing with them."""
    state: dict[str, Any] = {}
    added: dict[str, list[Any]] = {}
    for entry in history:
        state |= entry.get("initial") or {}
        for name, value in (entry.get("changed") or {}).items():
            state[name] = value
            added.pop(name, None)
        for name, items in (entry.get("appended") or {}).items():
            added.setdefault(name, []).extend(items)
    for name, items in added.items():
        state[name] = state[name] + items if isinstance(state.get(name), list) else items
    copy: dict[str, Any] = json.loads(json.dumps(state, sort_keys=True))
    return copy


def summarize(history: Sequence[Entry]) -> dict[str, Any]:
    """Where a session stands. Its status is open, finished, closed or damaged."""
    session = history[-1]["session"]
    own = [entry for entry in history if entry["session"] == session]
    steps = [entry for entry in history if "changed" in entry]
    successor = next((entry["continued_in"] for entry in own if "continued_in" in entry), None)
    finished = bool(steps and steps[-1].get("finished"))
    status = "closed" if successor else "finished" if finished else "open"
    return {
        "session": session,
        "status": "damaged" if any(map(damaged, history)) else status,
        "last_action": steps[-1]["action"] if steps else None,
        "steps": len(steps),
        "refusals": sum(entry["refused"] for entry in own),
        "topic": own[0].get("topic"),
        "continued_in": successor,
        "started": own[0]["ts"],
        "updated": own[-1]["ts"],
        "state": replay(history),
    }


# ---- Verifying ----------------------------------------------------------------------------------

Link = tuple[int, Entry, str, str | None]  # its place (seq or line), body, hash and fault
MAX_PROBLEMS = 1000


class Stretch(NamedTuple):
    """Sound entries with consecutive numbers. An intact chain is a single stretch.

    1 2 3 5 6 is two, with a gap between them. In 1 2 5 3 4 6, the short one, 5, has moved.
    """

    first: int  # the seq of its first entry
    size: int
    place: int  # where that entry was found
    ahead: int  # how many entries stand before it
    prev: str


def row_links(rows: Iterable[Row], key: bytes | None) -> Iterator[Link]:
    for seq, session, body, stored_hash in rows:
        entry = parse_body(body)
        fault = hash_fault(entry, body, stored_hash, key)
        if not fault and entry["seq"] == seq and entry.get("session") != session:
            fault = "refiled"
        yield seq, entry, stored_hash, fault


def refuse_repeated_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(dict(pairs)) < len(pairs):
        raise ValueError("Readers disagree on which of two values counts.")
    return dict(pairs)


def line_link(number: int, line: str, key: bytes | None) -> Link:
    entry = parse_body(line)
    stored_hash = entry.get("hash")
    if not isinstance(stored_hash, str):
        return number, {}, "", "unreadable"
    # The quick way: a line as exported is the body with one field put in.
    body = line.replace(f',"hash":"{stored_hash}"', "", 1)
    if hash_fault(entry, body, stored_hash, key) is None:
        return number, entry, stored_hash, None
    entry = parse_body(line, json.JSONDecoder(object_pairs_hook=refuse_repeated_keys))
    entry.pop("hash", None)
    body = json.dumps(entry, sort_keys=True, separators=(",", ":"))
    return number, entry, stored_hash, hash_fault(entry, body, stored_hash, key)


def file_links(path: Path, key: bytes | None) -> Iterator[Link]:
    with path.open("rb") as file:
        # UTF-16 is what Windows PowerShell makes of `export > ledger.jsonl`.
        encoding = "utf-16" if file.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        with io.TextIOWrapper(file, encoding, errors="replace") as text:
            lines = iter(partial(text.readline, MAX_ENTRY_BYTES + 100), "")
            for number, line in enumerate(lines, 1):
                if line := line.strip(" \t\n"):
                    yield line_link(number, line, key)


def problem(kind: str, seq: int | None, message: str, line: int | None = None) -> dict[str, Any]:
    return {"kind": kind, "seq": seq, "line": line, "message": message}


def blame(kind: str, unit: str, place: int, seq: int, more: str = "") -> dict[str, Any]:
    """A problem with the entry at one place. `unit` is "seq" in a store and "line" in a file."""
    message = f"{unit} {place} {FAULTS[kind]}{more}"
    return problem(kind, seq, message, place) if unit == "line" else problem(kind, place, message)


def missing(first: int, last: int, unit: str, place: int) -> dict[str, Any]:
    what = f"seq {first} is missing" if first == last else f"seq {first} to {last} are missing"
    if unit == "line":
        return problem("missing", first, f"{what}, before line {place}", place)
    return problem("missing", first, what)


def gaps(stretches: list[Stretch], blamed: list[Stretch], unit: str) -> Iterator[dict[str, Any]]:
    """Numbers that are not there, or there twice. A blamed entry accounts for its own."""
    expected = 1
    for stretch in sorted(stretches + blamed):
        if stretch.first > expected:
            yield missing(expected, stretch.first - 1, unit, stretch.place)
        expected = max(expected, stretch.first + stretch.size)
    ordered = sorted(stretches)
    for before, stretch in pairwise(ordered):
        if stretch.first < before.first + before.size:
            yield blame("repeated", unit, stretch.place, stretch.first)
    # Theodosia counts from 0. Only the link shows that its first entry is gone.
    if ordered and not blamed and ordered[0].first <= 1 and not ordered[0].prev.endswith("0" * 64):
        yield missing(ordered[0].first - 1, ordered[0].first - 1, unit, ordered[0].place)


def displaced(stretches: list[Stretch], unit: str) -> Iterator[dict[str, Any]]:
    """When two stretches are out of order, the shorter one is taken to have moved."""

    def out_of_order(one: Stretch, other: Stretch) -> bool:
        early, late = (one, other) if one.ahead < other.ahead else (other, one)
        return early.first >= late.first + late.size

    base = 0 if any(stretch.first == 0 for stretch in stretches) else 1
    moved = [
        stretch
        for stretch in stretches
        if stretch.first != stretch.ahead + base
        and any(out_of_order(stretch, other) and other.size >= stretch.size for other in stretches)
    ]
    if unit == "seq" and not moved:  # In order, but were the rows renumbered?
        moved = [stretch for stretch in stretches if stretch.first != stretch.place]
    for stretch in moved:
        company = f", with the {stretch.size - 1} after it" if stretch.size > 1 else ""
        more = f"{company}: it was written as seq {stretch.first}"
        yield blame("moved", unit, stretch.place, stretch.first, more)


def key_trouble(problems: list[dict[str, Any]], key: bytes | None) -> list[dict[str, Any]]:
    """When no entry at all is sound, one cause is likelier than many."""
    for kind in ("no_key", "unkeyed"):
        if any(found["kind"] == kind for found in problems):
            return [problem(kind, None, f"the ledger {FAULTS[kind]}")]
    if key and any(found["kind"] == "edited" for found in problems):
        message = "no entry matches this key: it is the wrong key, or all were rewritten"
        return [problem("wrong_key", None, message)]
    return problems


def parse_receipt(receipt: str) -> tuple[int, str]:
    if not (match := re.fullmatch(r"([0-9]{1,18}):([0-9a-f]{32,64})", receipt.strip().lower())):
        raise ValueError("A receipt is a seq, a colon and 32 hex digits.")
    return int(match[1]), match[2]


def verify_links(
    links: Iterable[Link], unit: str, anchors: Iterable[str], key: bytes | None
) -> dict[str, Any]:
    """Check each hash and link in one pass; then work out what went missing or moved."""
    wanted = sorted(map(parse_receipt, anchors))
    anchored = {seq: "" for seq, _ in wanted}
    problems: list[dict[str, Any]] = []
    stretches: list[Stretch] = []
    blamed: list[Stretch] = []
    count, expected, last_place, head_hash = 0, 1, 0, ""
    start: Stretch | None = None  # The stretch being read, whose size is not known yet.
    followed = bytearray(2)  # By seq: whether a later entry of its session has followed it.
    links = iter(links)
    for place, entry, stored_hash, fault in links:
        seq = (place if unit == "seq" else expected) if fault else entry["seq"]
        if start and (fault or seq != expected or (unit == "seq" and place != last_place + 1)):
            stretches.append(start._replace(size=expected - start.first))
            start = None
        if fault:
            problems.append(blame(fault, unit, place, seq))
            blamed.append(Stretch(seq, 1, place, count, ""))
        elif not start:
            start = Stretch(seq, 0, place, count, entry["prev"])
        elif entry["prev"] != head_hash:
            if problems and (problems[-1]["kind"], problems[-1]["seq"]) == ("rehashed", seq - 2):
                problems.pop()  # Both links of one entry fail, so it alone is to blame.
            problems.append(blame("rehashed", unit, last_place, seq - 1))
        followed.append(False)
        if not fault and type(follows := entry.get("follows")) is int and 0 < follows <= count:
            if followed[follows] and entry["prev"] == head_hash:
                problems.append(blame("overlooked", unit, place, seq))
            followed[follows] = True
        if seq in anchored:
            anchored[seq] = stored_hash
        count, expected, last_place, head_hash = count + 1, seq + 1, place, stored_hash
        if len(problems) + len(stretches) > MAX_PROBLEMS:
            problems.append(problem("stopped", None, f"too much damage: stopped at {unit} {place}"))
            for link in links:
                count, head_hash = count + 1, link[2]
            break
    else:
        if start:
            stretches.append(start._replace(size=expected - start.first))
        problems += [*displaced(stretches, unit), *gaps(stretches, blamed, unit)]
        problems += anchor_problems(wanted, anchored)
    if not count:
        problems = [problem("empty", None, "there are no entries to verify")]
    elif not (stretches or start):
        problems = key_trouble(problems, key)
    return {
        "ok": not problems,
        "entries": count,
        "head_hash": head_hash or None,
        "keyed": head_hash.startswith("hmac"),
        "problems": problems,
    }


def anchor_problems(wanted: list[tuple[int, str]], found: dict[int, str]) -> list[dict[str, Any]]:
    problems = []
    for seq, digits in wanted:
        if not found[seq]:
            message = f"seq {seq} has a receipt but is missing: was the tail cut off?"
            problems.append(problem("missing", seq, message))
        elif not found[seq].partition(":")[2].startswith(digits):
            message = f"seq {seq} does not match its receipt: the chain was rewritten"
            problems.append(problem("rewritten", seq, message))
    return problems


def verify_file(
    path: str | os.PathLike[str], anchors: Iterable[str] = (), key: bytes | None = None
) -> dict[str, Any]:
    """Check an exported ledger.jsonl: {ok, entries, head_hash, keyed, problems}."""
    key = key or key_from_environment()
    return verify_links(file_links(Path(path), key), "line", anchors, key)


# ---- The store ----------------------------------------------------------------------------------

# SQLite derives these indexes from the bodies itself.
INDEXED = {
    name: f"(CASE WHEN json_valid(body) THEN json_extract(body, '$.{name}') END)"
    for name in ("action", "topic", "idempotency_key")
}
INDEXES = ["CREATE INDEX IF NOT EXISTS by_session ON entries(session)"] + [
    f"CREATE INDEX IF NOT EXISTS by_{name} ON entries({value}) WHERE {value} IS NOT NULL"
    for name, value in INDEXED.items()
]
ENTRIES_TABLE = "CREATE TABLE entries(seq INTEGER PRIMARY KEY, session TEXT, body TEXT, hash TEXT)"
# One more index: each unfinished session, by its newest entry. If dropped, it is built again.
UNFINISHED_TABLE = "CREATE TABLE unfinished(seq INTEGER PRIMARY KEY, session TEXT UNIQUE, topic)"
LACKS_UNFINISHED = "SELECT 1 WHERE 'unfinished' NOT IN (SELECT name FROM sqlite_master)"
# The casts let a row be read, and blamed, whatever was put into it.
SELECT_ROWS = (
    "SELECT seq, CASE typeof(session) WHEN 'blob' THEN quote(session) ELSE session END,"
    " ifnull(CAST(body AS TEXT), ''), ifnull(CAST(hash AS TEXT), '') FROM entries"
)
MAX_SEQ = 2**63 - 1
BATCH_BYTES = 500_000

# Threads queue here for a file, because SQLite's own wait is a poll that can starve one of them.
WRITE_TURNS: dict[Path, threading.Lock] = {}


def utc_now() -> datetime:
    return datetime.now(UTC)


def create_private(path: Path) -> None:
    for folder in reversed(path.parents):
        if not folder.is_dir():
            folder.mkdir(mode=0o700, exist_ok=True)
    # Never open a store that exists: closing it would drop this process's SQLite locks on it.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))


class Ledger:
    """One chain in one file, which any number of processes may share. Use one per thread.

    Reading creates nothing. The key comes from LEDGER_KEY unless it is given.
    """

    def __init__(self, path: str | os.PathLike[str], key: bytes | None = None) -> None:
        self.path = Path(os.path.expanduser(path)).absolute()
        self.key = key or key_from_environment()
        self._connection: sqlite3.Connection | None = None
        self._inode: int | None = None
        self._tip: tuple[int, str] | None = None  # The newest seq and hash, while writing.
        self._ready_at: object = None  # The data_version at which the schema and key held.
        self._checked: dict[str, list[Entry]] = {}  # Sessions read since another writer wrote.
        self._checked_at: object = None

    def close(self) -> None:
        """Let go of the file, rolling back what is not committed. The next use opens it again."""
        if self._connection:
            self._connection.close()
        self._connection = self._ready_at = self._checked_at = None

    def _exists(self) -> bool:
        """Whether there is a file. If it has been deleted or replaced, let go of the old one."""
        inode = None
        with suppress(FileNotFoundError):
            inode = self.path.stat().st_ino
        if inode != self._inode:
            self.close()
        self._inode = inode
        return inode is not None

    def _failure(self, error: sqlite3.Error | OSError) -> LedgerError:
        if type(error) is TimeoutError or "BUSY" in getattr(error, "sqlite_errorname", ""):
            return LedgerError(f"{self.path} stayed locked for {LOCK_WAIT_SECONDS} seconds.")
        return LedgerError(f"Cannot use {self.path}: {getattr(error, 'strerror', error)}.")

    def _connect(self) -> sqlite3.Connection:
        if self._connection is None:
            # Readers open it for writing too, or they could not roll back what a crash left.
            connection = sqlite3.connect(
                self.path.as_uri() + "?mode=rw",
                uri=True,
                timeout=LOCK_WAIT_SECONDS,
                isolation_level=None,
                check_same_thread=False,
            )
            connection.text_factory = lambda data: data.decode("utf-8", "replace")
            self._connection = connection
            connection.execute("PRAGMA synchronous = EXTRA")
            connection.execute("PRAGMA fullfsync = ON")
            # Keeping the rollback journal's file is as safe as making it anew, and quicker. But
            # to ask would convert a file in WAL mode, which may be a newer version's.
            if connection.execute("PRAGMA journal_mode").fetchone() != ("wal",):
                connection.execute("PRAGMA journal_mode = PERSIST")
                connection.execute("PRAGMA journal_size_limit = 1000000")
        return self._connection

    def _formatted(self) -> bool:
        """Whether the file is a ledger of ours. False if it is blank; otherwise an error."""
        query = "SELECT user_version, name FROM pragma_user_version LEFT JOIN sqlite_master"
        found = self._connect().execute(query).fetchall()  # At once: a rival may be creating it.
        version, tables = found[0][0], [name for _, name in found if name]
        if version > FORMAT_VERSION:
            raise LedgerError(
                f"{self.path} has format {version}, from a newer version; this one reads format"
                f" {FORMAT_VERSION}. Upgrade to use it."
            )
        if (version or tables) and not (version == FORMAT_VERSION and "entries" in tables):
            raise LedgerError(f"{self.path} is a database, but not a ledger.")
        return bool(version)

    @contextmanager
    def _select(self, query: str, *values: object) -> Iterator[Iterable[Any]]:
        """The rows of a query, which holds a read lock until the block ends."""
        try:
            if self._tip is None and not (self._exists() and self._formatted()):
                yield []
                return
            with closing(self._connect().execute(query, values)) as cursor:
                yield cursor
        except (sqlite3.Error, OSError) as error:
            if self._tip is None:
                self.close()
            raise self._failure(error) from error

    def _query(self, query: str, *values: object) -> list[Any]:
        with self._select(query, *values) as rows:
            return list(rows)

    # Reading

    def rows(self, after: int = -MAX_SEQ) -> Iterator[Row]:
        """Rows in order. They are fetched in batches, so no writer waits on a slow reader."""
        while True:
            batch, size = [], 0
            with self._select(f"{SELECT_ROWS} WHERE seq > ? ORDER BY seq", after) as rows:
                for row in rows:
                    batch.append(row)
                    size += len(row[2]) + 100
                    if size > BATCH_BYTES:
                        break
            yield from batch
            if size <= BATCH_BYTES:
                return
            after = batch[-1][0]

    def _fetch(self, condition: str, *values: object) -> list[Entry]:
        rows = self._query(f"{SELECT_ROWS} WHERE {condition}", *values)
        return [decode_row(row, self.key) for row in rows]

    def entries(self, after: int = 0) -> Iterator[Entry]:
        """Every entry after that seq, oldest first. One that fails a check has a "fault"."""
        return (decode_row(row, self.key) for row in self.rows(after))

    def entry(self, seq: int) -> Entry | None:
        return next(iter(self._fetch("seq = ?", seq)), None)

    def newest(self, count: int = 1) -> list[Entry]:
        """The last entries, oldest first."""
        return self._fetch("1 ORDER BY seq DESC LIMIT ?", count)[::-1]

    def find(self, field: str, value: str, after: int = 0, newest: bool = False) -> Entry | None:
        """The oldest (or newest) accepted entry with that action, topic or idempotency_key."""
        order = "DESC" if newest else "ASC"
        condition = f"{INDEXED[field]} = ? AND seq > ? AND seq < ? ORDER BY seq {order} LIMIT 1"
        before = MAX_SEQ
        while found := self._fetch(condition, value, after, before):
            entry = found[0]
            if "fault" in entry or (entry.get(field) == value and not entry["refused"]):
                return entry
            after, before = (after, entry["seq"]) if newest else (entry["seq"], before)
        return None

    def _own_entries(self, session: str) -> list[Entry]:
        # A long session is not hashed again at every step, unless someone else has written.
        version = self._query("PRAGMA data_version")
        if version != self._checked_at or len(self._checked) > 100:
            self._checked, self._checked_at = {}, version
        entries = self._checked.setdefault(session, [])
        last = entries[-1]["seq"] if entries else None
        for entry in self._fetch("session = ? AND seq > ? ORDER BY seq", session, last or 0):
            if entry.get("follows") != last:
                entry.setdefault("fault", "gap")
            entries.append(entry)
            last = entry["seq"]
        return entries

    def history(self, session: str) -> list[Entry]:
        """A session's entries, after those that it inherits. Empty if there is no such session."""
        parts = [self._own_entries(session)]
        while parts[-1] and (seq := parts[-1][0].get("inherits")) is not None:
            first = parts[-1][0]
            origin = self.entry(seq) if 0 < seq < first["seq"] else None
            if origin is None or origin["session"] is None:
                first.setdefault("fault", "gap")
                break
            parts.append([e for e in self._own_entries(origin["session"]) if e["seq"] <= seq])
        return [entry for part in reversed(parts) for entry in part]

    def sessions(self) -> Iterator[str]:
        """Every session, the most recently used first."""
        query = "SELECT seq, CAST(session AS TEXT) FROM entries WHERE seq < ? ORDER BY seq DESC"
        seen: set[str | None] = {None}
        before = MAX_SEQ
        while batch := self._query(f"{query} LIMIT 500", before):
            for _, session in batch:
                if session not in seen:
                    seen.add(session)
                    if self._own_entries(session):  # Not so if the column has been mangled.
                        yield session
            before = batch[-1][0]

    def unfinished(self, with_topic: bool = False, newest: bool = False) -> Iterator[Entry]:
        """The last entry of each open session, the longest idle (or the newest) first."""
        if self._query(LACKS_UNFINISHED):
            with self.writing():
                pass  # Getting ready to write builds the table again.
        beyond, order, seq = ("<", "DESC", MAX_SEQ) if newest else (">", "ASC", 0)
        which = "AND topic IS NOT NULL" if with_topic else ""
        query = f"SELECT seq FROM unfinished WHERE seq {beyond} ? {which} ORDER BY seq {order}"
        while found := self._query(f"{query} LIMIT 1", seq):
            seq = found[0][0]
            if entry := self.entry(seq):
                yield entry

    def resolve(self, name: str) -> str:
        """The session that a person means by a handle, a topic, a prefix or "last"."""
        if name == "last":
            for session in self.sessions():
                return session
            raise LedgerError(f"There are no sessions yet in {self.path}.")
        name = printable(name)
        query = "SELECT DISTINCT session FROM entries WHERE session BETWEEN ? AND ? LIMIT 6"
        found = self._query(query, name, name + "\U0010ffff")
        matches = [str(session) for (session,) in found if self._own_entries(session)]
        if name in matches:
            return name
        if entry := self.find("topic", name, newest=True):
            if not self._own_entries(entry["session"]):
                raise LedgerError(f"'{name}' is on record (entry {entry['seq']}), but not started.")
            return str(entry["session"])
        if len(matches) > 1:
            raise LedgerError(f"'{name}' matches several sessions: {', '.join(matches)}.")
        if not matches:
            raise LedgerError(f"No session matches '{name}' in {self.path}.")
        return matches[0]

    # Writing

    def writing(self) -> AbstractContextManager[None]:
        """One transaction: alone among writers, all or nothing, and on disk when it ends.

        Inside another, it is a part that can fail by itself.
        """
        return self._transaction() if self._tip is None else self._part()

    @contextmanager
    def _part(self) -> Iterator[None]:
        tip, connection = self._tip, self._connect()
        connection.execute("SAVEPOINT part")
        try:
            yield
        except BaseException:
            if connection.in_transaction:  # A full disk may have ended it.
                connection.execute("ROLLBACK TO part")
            self._tip, self._checked = tip, {}
            raise
        finally:
            if connection.in_transaction:
                connection.execute("RELEASE part")

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        turn = WRITE_TURNS.setdefault(self.path, threading.Lock())
        if not turn.acquire(timeout=LOCK_WAIT_SECONDS):
            raise self._failure(TimeoutError())
        try:
            if not self._exists():
                create_private(self.path)
            self._connect().execute("BEGIN IMMEDIATE")
            self._tip = (0, genesis(self.key))
            if (version := self._query("PRAGMA data_version")) != self._ready_at:
                self._get_ready()
                self._ready_at = version
            for seq, _, _, head_hash in self._query(f"{SELECT_ROWS} ORDER BY seq DESC LIMIT 1"):
                self._tip = (seq, head_hash)
            yield
            self._connect().execute("COMMIT")
        except BaseException as error:
            self.close()
            if isinstance(error, sqlite3.Error | OSError):
                raise self._failure(error) from error
            raise
        finally:
            self._tip = None
            turn.release()

    def _get_ready(self) -> None:
        """Create what is missing, and make sure that we hold this chain's key."""
        connection = self._connect()
        if not self._formatted():
            connection.execute(ENTRIES_TABLE)
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        # Either end will do: damage to one entry should not stop every other session.
        ends = self.newest()
        if ends and "fault" in ends[0]:
            first = self._fetch("1 ORDER BY seq LIMIT 1")[0]
            if self.key or first["hash"].startswith("hmac"):
                trusted(first)
        for statement in INDEXES:
            connection.execute(statement)
        if self._query(LACKS_UNFINISHED):
            connection.execute(UNFINISHED_TABLE)
            connection.execute("CREATE INDEX with_topic ON unfinished(seq) WHERE topic IS NOT NULL")
            for entry in self.entries():
                self._track(entry)

    def _track(self, entry: Entry) -> None:
        """Bring the table of unfinished sessions up to date with one more entry."""
        seq, session, execute = entry["seq"], entry["session"], self._connect().execute
        if session is None:
            return
        if entry.get("finished") or entry.get("continued_in"):
            execute("DELETE FROM unfinished WHERE session = ?", (session,))
        elif entry.get("follows") is None:
            execute("REPLACE INTO unfinished VALUES (?, ?, ?)", (seq, session, entry.get("topic")))
        else:
            execute("UPDATE OR REPLACE unfinished SET seq = ? WHERE session = ?", (seq, session))

    def append(
        self,
        session: str | None,
        action: str,
        inputs: Mapping[str, Any],
        refusal_reason: str | None = None,
        **details: Any,
    ) -> Entry:
        """Add one entry to the chain, inside `with ledger.writing()`."""
        if self._tip is None or not self._connect().in_transaction:
            raise LedgerError("append() belongs inside `with ledger.writing():`.")
        last_seq, prev = self._tip
        execute = self._connect().execute
        query = "SELECT max(seq) FROM entries WHERE session = ?"
        if session is not None and (follows := execute(query, (session,)).fetchone()[0]):
            details["follows"] = follows
        fields = {name: value for name, value in details.items() if value is not None} | {
            "seq": last_seq + 1,
            "ts": utc_now().isoformat(timespec="milliseconds"),
            "session": session,
            "action": action,
            "inputs": dict(inputs),
            "refused": refusal_reason is not None,
            "refusal_reason": refusal_reason,
            "prev": prev,
        }
        if "hash" in fields or "fault" in fields or not well_formed(fields):
            raise ValueError("An entry has a reserved field, or one of the wrong type.")
        body = canonical(fields)
        if len(body) > MAX_ENTRY_BYTES:
            raise LedgerError(f"An entry may take at most {MAX_ENTRY_BYTES:,} bytes.")
        entry: Entry = fields | {"hash": chain_hash(prev, body, self.key)}
        row = (entry["seq"], session, body, entry["hash"])
        execute("INSERT INTO entries VALUES (?, ?, ?, ?)", row)
        self._track(entry)
        self._tip = (entry["seq"], entry["hash"])
        return entry

    def export(self) -> Iterator[str]:
        """The lines of ledger.jsonl. Bodies go out as stored, so that damage goes with them."""
        for _, _, body, stored_hash in self.rows():
            yield f'{printable(body[:-1])},"hash":{json.dumps(stored_hash)}{printable(body[-1:])}\n'

    def verify(self, anchors: Iterable[str] = ()) -> dict[str, Any]:
        """Check the whole chain: {ok, entries, head_hash, keyed, problems}."""
        return verify_links(row_links(self.rows(), self.key), "seq", anchors, self.key)


# ---- Showing text safely ------------------------------------------------------------------------

RED, GREEN, DIM = "31", "32", "2"


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def say(line: str = "", colour: str | None = None) -> None:
    """Print one line. All that a person reads goes through here, so no input can forge a row."""
    line = printable(line)
    forced = os.environ.get("FORCE_COLOR", "") not in ("", "0")
    if colour and not os.environ.get("NO_COLOR") and (forced or sys.stdout.isatty()):
        line = f"\x1b[{colour}m{line}\x1b[0m"
    print(line)


def warn(line: str) -> None:
    print(printable(line), file=sys.stderr)


def say_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def with_progress(items: Iterable[Any], label: str) -> Iterable[Any]:
    """The same items, counted on stderr if a person is watching it."""

    def counted() -> Iterator[Any]:
        try:
            for count, item in enumerate(items):
                if count % 1000 == 0:
                    print(f"\r{label} {count:,}", end="", file=sys.stderr, flush=True)
                yield item
        finally:
            print("\r" + " " * (len(label) + 15), end="\r", file=sys.stderr, flush=True)

    return counted() if sys.stderr.isatty() else items


def brief(value: object, width: int = 60) -> str:
    return shorten(json.dumps(value, ensure_ascii=False), width)


# ---- The command line ---------------------------------------------------------------------------
#
# A command takes the ledger and the parsed options, and returns an exit code or None. The first
# line of its docstring is its help.

Options = argparse.Namespace
Commands = Any  # What ArgumentParser.add_subparsers() returns has no public type.


class CommandError(Exception):
    """Trouble that the person at the terminal can mend. It is shown as one line."""


def looks_like_a_store(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(16) == b"SQLite format 3\0"


def links_to_verify(ledger: Ledger, target: str | None) -> tuple[Iterator[Link], str]:
    """The links that `verify` was asked about, and the unit in which their places are named."""
    if target is not None and os.path.exists(target):
        if not looks_like_a_store(Path(target)):
            return file_links(Path(target), ledger.key), "line"
        ledger = Ledger(target, ledger.key)
    elif target is not None:
        try:
            ledger.resolve(target)  # One chain holds every session, so all of it is checked.
        except LedgerError as error:
            raise LedgerError(f"There is no file '{target}'. {error}") from None
    elif not ledger.path.exists():
        raise LedgerError(f"There is no ledger at {ledger.path}.")
    return row_links(ledger.rows(), ledger.key), "seq"


def verify_command(ledger: Ledger, options: Options) -> int:
    """Check the whole store, or an exported file."""
    try:
        links, unit = links_to_verify(ledger, options.target)
        links_seen = with_progress(links, "verifying entry")
        result = verify_links(links_seen, unit, options.anchor, ledger.key)
    except (LedgerError, OSError) as error:
        result = verify_links([], "seq", [], None)
        result["problems"] = [problem("unreadable", None, str(error))]
    with suppress(BrokenPipeError):  # The exit code must still tell.
        if options.json:
            say_json(result)
        elif result["ok"]:
            say(f"intact: {result['entries']:,} entries, head {result['head_hash']}", GREEN)
            say(f"Not checked: {unchecked(result['keyed'], options.anchor)}.")
        else:
            for found in result["problems"]:
                say(f"FAILED: {found['message']}", RED)
    return 0 if result["ok"] else 1


def unchecked(keyed: bool, anchors: list[str]) -> str:
    rewrite = "a rewrite by someone who has the key" if keyed else "a rewrite of the chain"
    if anchors:
        return f"a cut tail, or {rewrite}, after seq {max(map(parse_receipt, anchors))[0]}"
    return f"a cut tail, or {rewrite}; --anchor RECEIPT catches both"


def add_command(
    commands: Commands, name: str, command: Callable[..., int | None], *flags: str
) -> argparse.ArgumentParser:
    """Add a command, with any on/off flags. Further arguments go on the parser it returns."""
    summary = (command.__doc__ or "").partition("\n")[0].replace("%", "%%")
    parser: argparse.ArgumentParser = commands.add_parser(name, help=summary, description=summary)
    parser.set_defaults(command=command)
    parser.add_argument("--home", default=argparse.SUPPRESS, help="the store's folder")
    for flag in flags:
        parser.add_argument(flag, action="store_true")
    return parser


def receipt_option(text: str) -> str:
    try:
        parse_receipt(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None
    return text


def add_verify_command(commands: Commands) -> None:
    verify = add_command(commands, "verify", verify_command, "--json")
    verify.add_argument("target", nargs="?", metavar="FILE|ID")
    verify.add_argument(
        "--anchor",
        action="append",
        default=[],
        type=receipt_option,
        metavar="RECEIPT",
        help="a receipt kept elsewhere, which the chain must still hold (repeatable)",
    )


def run_command_line(parser: argparse.ArgumentParser, home: str) -> int:
    """Run the command that sys.argv names. Expected trouble is one line, not a traceback."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # Not every console can show all text.
    if sys.platform == "win32" and sys.stdout.isatty():
        os.system("")  # This switches on colour codes in the older Windows consoles.
    parser.add_argument("--home", help=f"the store's folder (default: {home})".replace("%", "%%"))
    options, code = parser.parse_args(), 0
    try:
        with closing(Ledger(Path(options.home or home, "ledger.sqlite3"))) as ledger:
            code = options.command(ledger, options) or 0
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
    except (CommandError, LedgerError, OSError) as error:
        warn(f"{parser.prog}: {error}")
        return 1
    return code


if __name__ == "__main__":
    alone = argparse.ArgumentParser(prog="ledger", description="Verify a ledger.")
    add_verify_command(alone.add_subparsers(required=True, metavar="COMMAND"))
    sys.exit(run_command_line(alone, home="."))
