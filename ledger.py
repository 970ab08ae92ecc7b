"""A tamper-evident record of what was tried in each session, in one SQLite file.

Every entry holds the hash of the one before it, so an entry that is edited, moved or deleted
breaks the chain at that place.

    ledger = Ledger("ledger.sqlite3")
    with ledger.writing():
        ledger.append("job-1", "build", {"target": "docs"}, changed={"built": True})

This file needs only the standard library, and works copied alone: python ledger.py verify FILE

    The bytes             what an entry holds, and how it is hashed or erased
    Kinds of entry        a step, a refusal, a request, an intent and the others
    Verifying the rules   each step was an edge of its workflow, and had its approval
    Verifying the chain   nothing was edited, moved or deleted
    The store             SQLite: reading, writing, erasing
    Running actions       whether an intent's action is still alive
    Showing text safely
    The command line

Part of coffee-agents. SPDX-License-Identifier: Apache-2.0
"""

import argparse
import errno
import hashlib
import hmac
import io
import json
import os
import re
import sqlite3
import sys
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache, cached_property, partial
from itertools import chain, islice, pairwise
from pathlib import Path
from typing import Any, NamedTuple

__all__ = [
    "CommandError",
    "Commands",
    "Ledger",
    "LedgerError",
    "Options",
    "add_command",
    "verify_file",
]

# An entry's body, plus what is found out as it is read: its "hash" and its "kind", its "fault" if
# it fails a check, and "alive" if it is an intent whose action is still at work.
Entry = dict[str, Any]
Row = tuple[int, str | None, str, str]  # seq, session, body, hash

FORMAT_VERSION = 4  # Any write stamps the store with it, so no older program misreads an entry.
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
#
# An erased entry keeps its hash, which its blanked body no longer matches. The later entry that
# erased it vouches for the blank: its "erases" maps the seq to `blank_digest`. A body's random
# "salt" is erased too, so nobody can find what was erased by trying guesses against the hash.

canonical = json.JSONEncoder(sort_keys=True, separators=(",", ":"), allow_nan=False).encode
# The same for what was read, not written: damage may have put a NaN in it.
sorted_json = json.JSONEncoder(sort_keys=True, separators=(",", ":")).encode
PLAIN_JSON = json.JSONDecoder()

FAULTS = {
    "unreadable": "is unreadable",
    "edited": "was edited: it does not match its hash",
    "too_long": f"is longer than an entry may be, which is {MAX_ENTRY_BYTES:,} bytes",
    "rehashed": "was edited and hashed again, unless the next entry was: they do not link",
    "overlooked": "was written while an earlier entry of its session was hidden",
    "moved": "was moved",
    "repeated": "is repeated",
    "refiled": "is filed under another session",
    "gap": "follows an entry of its session that is missing",
    "tail": "was followed by entries of its session that are missing",
    "blanked": "was blanked, and no entry records that erasure",
    "undefined": "names a workflow that is not on record",
    "off_graph": "is a step that its workflow did not allow",
    "unapproved": "is a step that needed an approval, and had none",
    "no_key": "is keyed: cannot verify it without the key in LEDGER_KEY",
    "unkeyed": "is not keyed, although a key was given: anyone could have written it",
}

# The type of each field that a reader relies on.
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
# What an erased entry keeps: its place in the chain and in its session, and no input or state.
KEPT_FIELDS = {
    *("seq", "ts", "prev", "by", "user", "workflow", "definition", "action", "refused"),
    *("session", "follows", "inherits", "continued_in", "finished", "topic", "number"),
    *("refusal_reason", "phase", "intent", "approval", "exempt", "owner", "lapses"),
    *("covers_until", "lasting"),
    # These stay so that nothing can be done a second time.
    *("irreversible", "once", "marks", "key_hash", "happened"),
}
FOUND_FIELDS = {"hash", "kind", "fault", "alive"}  # Reading adds these, so no body may have them.


def utc_now() -> datetime:
    return datetime.now(UTC)


def stamp(time: datetime) -> str:
    """A time as entries hold it. Stamps sort as their times do."""
    return time.isoformat(timespec="milliseconds")


def from_now(duration: timedelta) -> str:
    return stamp(utc_now() + duration)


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


def digest(value: object, length: int = 32) -> str:
    return hashlib.sha256(sorted_json(value).encode()).hexdigest()[:length]


def fingerprint(definition: object) -> str:
    """The name by which entries refer to a workflow's definition."""
    return digest(definition, 12)


def read_key_hash(entry: Entry) -> str | None:
    """The hash of an entry's idempotency key. Formats 1 to 3 stored the key itself."""
    if "idempotency_key" in entry:
        return digest(entry["idempotency_key"])
    return entry.get("key_hash")


def blank_body(entry: Entry, erased_by: int) -> Entry:
    """The body that takes an erased entry's place."""
    blank = {name: entry[name] for name in KEPT_FIELDS if name in entry}
    blank |= {name: {} for name in ("inputs", "initial", "changed") if name in entry}
    if key_hash := read_key_hash(entry):
        blank["key_hash"] = key_hash
    if entry["refused"]:
        blank["action"] = "?"  # It could be any text at all.
    return blank | {"erased_by": erased_by}


def blank_digest(blank: Entry, stored_hash: str) -> str:
    return digest(blank | {"hash": stored_hash})


def vouches(record: Entry, blank: Entry, stored_hash: str) -> bool:
    """Whether this entry is the record of that erasure."""
    erases = record.get("erases")
    vouched = erases.get(str(blank["seq"])) if isinstance(erases, dict) else None
    return vouched == blank_digest(blank, stored_hash)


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
    return "blanked" if type(entry.get("erased_by")) is int else "edited"


def well_formed(entry: Entry) -> bool:
    for name, kind in REQUIRED_FIELDS.items():
        if not isinstance(entry.get(name), kind):
            return False
    for name in OPTIONAL_FIELDS.keys() & entry.keys():
        if entry[name] is not None and not isinstance(entry[name], OPTIONAL_FIELDS[name]):
            return False
    return all(isinstance(items, list) for items in (entry.get("appended") or {}).values())


def decode_row(row: Row, key: bytes | None) -> Entry:
    """The row as an entry that is safe to show, whatever was done to it."""
    seq, session, body, stored_hash = row
    entry = parse_body(body)
    fault = hash_fault(entry, body, stored_hash, key)
    if "fault" in entry or not well_formed(entry):
        entry, fault = {"ts": "?", "action": "?", "inputs": {}, "refused": False}, "unreadable"
    elif entry["seq"] != seq:
        fault = fault or "moved"
    elif entry.get("session") != session:
        fault = fault or "refiled"
    entry.update(seq=seq, session=session, hash=stored_hash, kind=classify_entry(entry))
    return entry | {"fault": fault} if fault else entry


def damaged(entry: Entry) -> bool:
    """Whether it failed a check. A keyed entry that is read without the key has had none."""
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


# ---- Kinds of entry -----------------------------------------------------------------------------
#
#   step            an accepted action, with what it changed
#   refusal         an attempt that was turned down, or an action that failed
#   start           a session's first entry, if that is none of the others; a fork is one
#   close           the session goes on in another one
#   request         a call waits for a person...
#   approval        ...who approves it...
#   rejection       ...or rejects it
#   intent          a slow action is about to run; a step, a refusal or a doubt says how it ended
#   doubt           it ended, or ran out of time, and nobody knows whether it acted
#   settlement      a person ended a doubt and the session did not move; if it moved, that is a step
#   late            an action ended after its intent had been closed
#   contradiction   the same, but its outcome is not the one on record, so it is in doubt again
#   read            a read that is no step
#   erasure         earlier entries were blanked
#   note            anything else that a program records

PHASES = ("request", "approval", "rejection", "intent", "settlement", "late", "read")


def classify_entry(entry: Entry) -> str:
    """Its kind. That is derived, not stored, because an old body can never gain a field."""
    if "changed" in entry:
        return "step"
    phase = entry.get("phase")
    if "intent" in entry and entry.get("refusal_reason") == "in_doubt":
        return "contradiction" if phase == "late" else "doubt"
    if phase in PHASES:
        return str(phase)
    if entry["refused"]:
        return "refusal"
    if "continued_in" in entry:
        return "close"
    if "initial" in entry or "inherits" in entry:
        return "start"
    if "erases" in entry:
        return "erasure"
    return "note"


# ---- Verifying the rules ------------------------------------------------------------------------
#
# An entry names its workflow by a fingerprint, and the first to name one carries its "definition".
# This code shares nothing with the gate, so that one mistake cannot fool both it and its audit.

START = "[start]"
RECORDING_TIME = timedelta(minutes=1)  # An entry is stamped a little after its call was checked.


def same_action(earlier: Entry, entry: Entry, renamed: Mapping[str, str | None]) -> bool:
    if "erased_by" in earlier and earlier["action"] == "?":  # An erased contradiction.
        return True
    return entry["action"] in (earlier["action"], renamed.get(earlier["action"]))


def repeats_call(earlier: Entry | None, entry: Entry, renamed: Mapping[str, str | None]) -> bool:
    if earlier is None or earlier["session"] != entry["session"]:
        return False
    is_erased = "erased_by" in earlier or "erased_by" in entry
    same_inputs = is_erased or earlier["inputs"] == entry["inputs"]
    return same_inputs and same_action(earlier, entry, renamed)


class Audit:
    """Follows every session through a chain, and holds each step to the workflow that it names."""

    def __init__(self) -> None:
        self.workflows: dict[str, dict[str, Any]] = {}
        self.unchecked = 0  # Steps that name no workflow.
        self.positions: list[str | None] = [None]  # By seq: its session's last step by then.
        self.open: dict[int, Entry] = {}  # Requests and intents that have had no answer.
        self.approved: dict[str, dict[int, Entry | None]] = {}  # Each session's unused approvals.
        self.lasting: dict[int, tuple[Entry, str]] = {}  # Each request, and when its cover ends.

    def fault(self, entry: Entry) -> str | None:
        """What is wrong with the next entry, if anything."""
        self.positions.append(None)
        try:
            return self._follow(entry)
        except (LookupError, TypeError, AttributeError, ValueError, OverflowError):
            return "unreadable" if self.workflows else None  # It may be Theodosia's entry.

    def _follow(self, entry: Entry) -> str | None:
        seq, is_step, phase = entry["seq"], "changed" in entry, entry.get("phase")
        before = entry.get("follows") or entry.get("inherits") or 0
        position = START if "initial" in entry and not before else self.positions[before]
        self.positions[seq] = sys.intern(entry["action"]) if is_step and position else position
        name = entry.get("workflow")
        if "definition" in entry and fingerprint(entry["definition"]) == name:
            version = {"workflow": name, "first_seq": seq, "definition": entry["definition"]}
            self.workflows.setdefault(name, version)
        if not (isinstance(name, str) and name in self.workflows):
            self.unchecked += is_step
            ours = self.workflows and re.fullmatch("[0-9a-f]{12}", str(name))
            return "undefined" if ours and is_step else None
        self.workflows[name]["last_seq"] = seq
        if phase in ("request", "intent", "late"):
            self.open[seq] = entry
        elif phase == "rejection":
            self.approved.get(entry["session"], {}).pop(entry.get("approval", 0), None)
            self.lasting.pop(entry.get("approval", 0), None)
        elif phase == "approval":
            request = self.open.pop(entry["approval"], None)
            self.approved.setdefault(entry["session"], {})[entry["approval"]] = request
            if request and "covers_until" in entry:
                end = datetime.fromisoformat(entry["covers_until"]) + RECORDING_TIME
                self.lasting[request["seq"]] = request, stamp(end)
        if is_step or phase == "intent":
            return self._step_fault(entry, position, self.workflows[name]["definition"])
        return None

    def _step_fault(self, entry: Entry, position: str | None, definition: Entry) -> str | None:
        action, graph = entry["action"], definition["graph"]
        renamed = definition.get("renamed", {})
        approved = self.approved.pop(entry["session"], {})
        if "intent" in entry:  # Its intent was checked, under the rules of that time.
            intent = self.open.pop(entry["intent"], None)
            began = intent and intent["phase"] != "request" and repeats_call(intent, entry, renamed)
            return None if began else "off_graph"
        if action not in graph.get(renamed.get(position, position), ()):
            return "off_graph"
        if "lasting" in entry:
            return None if self._is_covered(entry, renamed) else "unapproved"
        rule = definition["approvals"].get(action)  # True, or the name of a function.
        if rule is None or (rule is not True and entry.get("exempt")):
            return None
        request = approved.get(entry.get("approval", 0))
        return None if repeats_call(request, entry, renamed) else "unapproved"

    def _is_covered(self, entry: Entry, renamed: Mapping[str, str | None]) -> bool:
        """A lasting approval covers one caller's calls of one action, until it ends."""
        if entry["approval"] not in self.lasting:
            return False
        request, end = self.lasting[entry["approval"]]
        same_caller = entry["by"] == request["by"]
        return same_caller and entry["ts"] < end and same_action(request, entry, renamed)


# ---- Verifying the chain ------------------------------------------------------------------------

Problem = dict[str, Any]  # a kind, a seq, a line and a message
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
    """A hook for a JSON decoder. Readers disagree on which of two values for one key counts."""
    unique = {}
    for key, value in pairs:
        if key in unique:
            raise ValueError(f"two keys of one dict are both {key!r:.60} as text. Use text keys")
        unique[key] = value
    return unique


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
    return number, entry, stored_hash, hash_fault(entry, sorted_json(entry), stored_hash, key)


def file_links(path: Path, key: bytes | None) -> Iterator[Link]:
    with path.open("rb") as file:
        encoding = json.detect_encoding(file.peek(4)[:4])  # PowerShell's `>` writes UTF-16.
        with io.TextIOWrapper(file, encoding, errors="replace") as text:
            longest = MAX_ENTRY_BYTES + 100  # A line also holds the entry's hash.
            for number, line in enumerate(iter(partial(text.readline, longest), ""), 1):
                if len(line) == longest:
                    yield number, {}, "", "too_long"
                    return
                if line := line.strip(" \t\n"):
                    yield line_link(number, line, key)


def problem(kind: str, seq: int | None, message: str, line: int | None = None) -> Problem:
    return {"kind": kind, "seq": seq, "line": line, "message": message}


def blame(kind: str, unit: str, place: int, seq: int, more: str = "") -> Problem:
    """A problem with the entry at one place. `unit` is "seq" in a store and "line" in a file."""
    if (kind, unit) == ("edited", "line"):
        more = " (a tool such as jq does this too, by writing 250.0 as 250)"
    message = f"{unit} {place} {FAULTS[kind]}{more}"
    return problem(kind, seq, message, place) if unit == "line" else problem(kind, place, message)


def missing_problem(first: int, last: int, unit: str, place: int) -> Problem:
    what = f"seq {first} is missing" if first == last else f"seq {first} to {last} are missing"
    if unit == "line":
        return problem("missing", first, f"{what}, before line {place}", place)
    return problem("missing", first, what)


def gap_problems(stretches: list[Stretch], blamed: list[Stretch], unit: str) -> Iterator[Problem]:
    """Seqs that are missing or repeated. That of a damaged entry is not reported again."""
    expected = 1
    for stretch in sorted(stretches + blamed):
        if stretch.first > expected:
            yield missing_problem(expected, stretch.first - 1, unit, stretch.place)
        expected = max(expected, stretch.first + stretch.size)
    ordered = sorted(stretches)
    for before, stretch in pairwise(ordered):
        if stretch.first < before.first + before.size:
            yield blame("repeated", unit, stretch.place, stretch.first)
    # Theodosia counts from 0. Only the link shows that its first entry is gone.
    if ordered and not blamed and ordered[0].first <= 1 and not ordered[0].prev.endswith("0" * 64):
        yield missing_problem(ordered[0].first - 1, ordered[0].first - 1, unit, ordered[0].place)


def move_problems(stretches: list[Stretch], unit: str) -> Iterator[Problem]:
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


def single_cause(problems: list[Problem], key: bytes | None) -> list[Problem]:
    """When no entry at all is sound, report the one likely cause, and not every entry."""
    for kind in ("no_key", "unkeyed"):
        if any(found["kind"] == kind for found in problems):
            return [problem(kind, None, f"the ledger {FAULTS[kind]}")]
    if len(problems) > 1 and {found["kind"] for found in problems} <= {"unreadable", "stopped"}:
        return [problem("unreadable", None, "no entry is readable: is this a ledger or an export?")]
    if key and any(found["kind"] == "edited" for found in problems):
        message = "no entry matches this key: it is the wrong key, or all were rewritten"
        return [problem("wrong_key", None, message)]
    return problems


def parse_receipt(receipt: str) -> tuple[int, str]:
    if not (match := re.fullmatch(r"([0-9]{1,18}):([0-9a-f]{32,64})", receipt.strip().lower())):
        raise ValueError("A receipt is a seq, a colon and 32 hex digits.")
    return int(match[1]), match[2]


def check_erasures(links: Iterable[Link], unit: str, result: dict[str, Any]) -> Iterator[Link]:
    """Pass the links on, with blanks as sound. Report each blank that no erasure vouches for."""
    blanks: dict[int, list[Link]] = {}  # By the seq of the record that they await.
    unvouched: list[Link] = []
    for link in links:
        place, entry, stored_hash, fault = link
        if fault == "blanked":
            blanks.setdefault(entry["erased_by"], []).append(link)
            link = place, entry, stored_hash, None
        elif blanks and not fault:
            for blank in blanks.pop(entry["seq"], []):
                if vouches(entry, blank[1], blank[2]):
                    result["erased"] += 1
                else:
                    unvouched.append(blank)
        yield link
    for place, entry, _, _ in islice(chain(unvouched, *blanks.values()), MAX_PROBLEMS):
        result["problems"].append(blame("blanked", unit, place, entry["seq"]))


def check_rules(links: Iterable[Link], unit: str, result: dict[str, Any]) -> Iterator[Link]:
    """Pass the links on. Up to the first damage, report each step that broke its workflow."""
    audit, links, prev = Audit(), iter(links), None
    for count, link in enumerate(links, 1):
        yield link
        place, entry, stored_hash, fault = link
        if fault or entry["seq"] != count or (prev and entry["prev"] != prev):
            break
        prev = stored_hash
        if (fault := audit.fault(entry)) and len(result["problems"]) < MAX_PROBLEMS:
            result["problems"].append(blame(fault, unit, place, count))
    result.update(workflows=list(audit.workflows.values()), unchecked_steps=audit.unchecked)
    yield from links


def verify_links(
    links: Iterable[Link], unit: str, anchors: Iterable[str], key: bytes | None
) -> dict[str, Any]:
    """Check the hashes, links, erasures and rules, in one pass."""
    report: dict[str, Any] = {"problems": [], "erased": 0, "workflows": [], "unchecked_steps": 0}
    links = check_erasures(links, unit, report)
    links = check_rules(links, unit, report)
    count, head_hash, problems = check_chain(links, unit, anchors, key)
    blamed = {found["seq"] for found in problems}
    if None not in blamed:  # That would be trouble with the whole ledger, such as the wrong key.
        problems += [found for found in report["problems"] if found["seq"] not in blamed]
    head = {"head_hash": head_hash or None, "keyed": head_hash.startswith("hmac")}
    return {"ok": not problems, "entries": count, **head, **report, "problems": problems}


def check_chain(
    links: Iterable[Link], unit: str, anchors: Iterable[str], key: bytes | None
) -> tuple[int, str, list[Problem]]:
    """Count the entries, and find the head and what was edited, moved or went missing."""
    wanted = sorted(map(parse_receipt, anchors))
    anchored = {seq: "" for seq, _ in wanted}
    problems: list[Problem] = []
    stretches: list[Stretch] = []
    blamed: list[Stretch] = []
    count, expected, last_place, head_hash = 0, 1, 0, ""
    start: Stretch | None = None  # The stretch being read, whose size is not known yet.
    followed = bytearray(2)  # By seq: whether a later entry of its session has followed it.
    links, any_sound = iter(links), False
    for place, entry, stored_hash, fault in links:
        # 1. Damage, or a jump in the numbers, ends the stretch. A damaged seq cannot be believed.
        seq = (place if unit == "seq" else expected) if fault else entry["seq"]
        if start and (fault or seq != expected or (unit == "seq" and place != last_place + 1)):
            stretches.append(start._replace(size=expected - start.first))
            start = None
        # 2. Each entry must match its own hash, and hold that of the entry before.
        if fault:
            problems.append(blame(fault, unit, place, seq))
            blamed.append(Stretch(seq, 1, place, count, ""))
        elif not start:
            start = Stretch(seq, 0, place, count, entry["prev"])
        elif entry["prev"] != head_hash:
            if problems and (problems[-1]["kind"], problems[-1]["seq"]) == ("rehashed", seq - 2):
                problems.pop()  # Both links of one entry fail, so it alone is to blame.
            problems.append(blame("rehashed", unit, last_place, seq - 1))
        any_sound = any_sound or not (fault or "erased_by" in entry)
        # 3. If two entries follow the same one in a session, the second did not see the first.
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
    else:  # 4. The stretches show what was moved or deleted, and the receipts show a rewrite.
        if start:
            stretches.append(start._replace(size=expected - start.first))
        problems += [*move_problems(stretches, unit), *gap_problems(stretches, blamed, unit)]
        problems += anchor_problems(wanted, anchored)
    if not count:
        problems = [problem("empty", None, "there are no entries to verify")]
    elif not any_sound:
        problems = single_cause(problems, key)
    return count, head_hash, problems


def anchor_problems(wanted: list[tuple[int, str]], found: dict[int, str]) -> list[Problem]:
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
    """Check an exported ledger.jsonl, as Ledger.verify checks a store."""
    key = key or key_from_environment()
    links = with_progress(file_links(Path(path), key), "verifying entry")
    return verify_links(links, "line", anchors, key)


# ---- The store ----------------------------------------------------------------------------------


def json_field(name: str) -> str:
    return f"(CASE WHEN json_valid(body) THEN json_extract(body, '$.{name}') END)"


ENTRIES_TABLE = "CREATE TABLE entries(seq INTEGER PRIMARY KEY, session TEXT, body TEXT, hash TEXT)"

# All else in the file only helps to find entries, and is built again if it is dropped.
INDEXED = {name: json_field(name) for name in ("action", "topic", "idempotency_key")}
# Few entries have these fields, and a search of the text spares the others from being parsed.
INDEXED |= {
    name: f"(CASE WHEN instr(body, '\"{name}\":') AND json_valid(body) THEN CASE WHEN"
    f" json_type(body, '$.{name}') IS NOT NULL THEN json_extract(body, '$.{value}') END END)"
    for name, value in [
        ("once", "once"),
        ("owner", "owner"),
        ("key_hash", "key_hash"),
        ("definition", "workflow"),
    ]
}
INDEXES = ["CREATE INDEX IF NOT EXISTS by_session ON entries(session)"] + [
    f"CREATE INDEX IF NOT EXISTS by_{name} ON entries({value}) WHERE {value} IS NOT NULL"
    for name, value in INDEXED.items()
]
# Each column of these two tables is in an index too, so SQLite's own check notices damage to it.
UNFINISHED_TABLE = [  # Each unfinished session, by its newest entry.
    "CREATE TABLE unfinished(seq INTEGER PRIMARY KEY, session TEXT UNIQUE, topic)",
    "CREATE INDEX with_topic ON unfinished(seq) WHERE topic IS NOT NULL",
]
PENDING_TABLE = [  # The entries that a person may still have to see, or that a call may repeat.
    "CREATE TABLE pending(session TEXT, seq INTEGER, kind TEXT, ts TEXT,"
    " workflow TEXT, label TEXT, PRIMARY KEY(session, seq)) WITHOUT ROWID",
    "CREATE INDEX pending_by_age ON pending(kind, ts)",
    "CREATE INDEX pending_by_label ON pending(workflow, label)",
]
PENDING_KINDS = ("request", "intent", "contradiction")
LAPSING_KINDS = ("request", "rejection", "lasting")
HAS_A_PHASE = """instr(body, '"phase":')"""
# The casts let a row be read, and blamed, whatever was put into it.
SELECT_ROWS = (
    "SELECT seq, CASE typeof(session) WHEN 'blob' THEN quote(session) ELSE session END,"
    " ifnull(CAST(body AS TEXT), ''), ifnull(CAST(hash AS TEXT), '') FROM entries"
)
MAX_SEQ = 2**63 - 1
BATCH_BYTES = 500_000
JOURNAL_BYTES = 1_000_000
MAX_MEMOS = 1000

# Threads queue here for a file, because SQLite's own wait is a poll that can starve one of them.
WRITE_TURNS: dict[Path, threading.Lock] = {}


@cache
def os_user() -> str:
    if sys.platform == "win32":
        return os.environ.get("USERNAME", "?")
    import pwd  # Unlike $USER, this is not the caller's to choose.

    try:
        return pwd.getpwuid(os.getuid()).pw_name
    except KeyError:  # As in many containers.
        return f"uid {os.getuid()}"


def create_private(path: Path) -> bool:
    """Make an empty file that only its owner can use. False if it was there already."""
    for folder in reversed(path.parents):
        if not folder.is_dir():
            folder.mkdir(mode=0o700, exist_ok=True)
    # Never open a store that exists: closing it would drop this process's SQLite locks on it.
    with suppress(FileExistsError):
        os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o600))
        return True
    return False


def ends_session(entry: Entry) -> bool:
    return bool(entry.get("finished") or entry.get("continued_in") or entry.get("erased_by"))


def drop_indexes(connection: sqlite3.Connection) -> None:
    """Forget all that only helps to find entries. DROP would read it, and fail if it is damaged."""
    connection.execute("PRAGMA writable_schema = ON")
    ours = "tbl_name IN ('entries', 'unfinished', 'pending') AND name != 'entries'"
    connection.execute(f"DELETE FROM sqlite_master WHERE {ours}")
    [(version,)] = connection.execute("PRAGMA schema_version")
    connection.execute(f"PRAGMA schema_version = {version + 1}")  # Other connections notice this.
    connection.execute("PRAGMA writable_schema = RESET")


def first_finding(connection: sqlite3.Connection, check: str) -> str | None:
    """What one of SQLite's own checks finds wrong with a file, if anything."""
    try:
        finding = connection.execute(f"PRAGMA {check}").fetchone()[0]
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:
        finding = str(error)
    return None if finding == "ok" else finding.splitlines()[-1]


class Signature(NamedTuple):
    """Who is writing, and under which rules."""

    by: str
    workflow: str
    definition: Mapping[str, Any]


@dataclass
class Watermark:
    """The newest entry that a program has seen. It shows if the store is then lost or restored."""

    tip: tuple[int, str] | None = None
    lost_seq: int | None = None  # The entry that was found to be gone, if one has been.


class Ledger:
    """One chain in one file, which any number of processes may share. Use one per thread.

    Reading creates nothing. The key comes from LEDGER_KEY unless it is given.
    """

    def __init__(self, path: str | os.PathLike[str], key: bytes | None = None) -> None:
        self.path = Path(os.path.expanduser(path)).absolute()
        self.key = key or key_from_environment()
        self.signature: Signature | None = None  # If set, each new entry bears it.
        self.watermark = Watermark()
        self._connection: sqlite3.Connection | None = None
        self._file_seen: tuple[int, ...] | None = None  # What the file was like when last used.
        self._tip: tuple[int, str] | None = None  # The newest seq and hash, while writing.
        self._ready_at: object = None  # The data_version at which `_get_ready` last ran.
        self._unwiped: list[str] = []  # A marker for each erasure whose old bytes may linger.
        self._cannot_wipe = False  # Whether `_finish_wiping` has failed, and so has warned once.
        self._has_erased = False  # Whether the transaction in hand has called erase.
        self._forget()

    @cached_property
    def real_path(self) -> Path:
        """The same for every process, whichever symbolic link it came by."""
        return self.path.resolve()

    def another(self) -> "Ledger":
        """A second connection to this store, for another thread."""
        other = Ledger(self.path, self.key)
        other.watermark = self.watermark
        return other

    def _forget(self) -> None:
        """Drop all that was worked out from the entries, because they may have changed."""
        self._committed_tip: tuple[int, str] | None = None
        self._defined: set[str] = set()  # Workflows whose definition is known to be on record.
        self._erasures: dict[int, Entry] = {}
        self._memos: dict[str, dict[Any, Any]] = {}

    def close(self) -> None:
        """Let go of the file, rolling back what is not committed. The next use opens it again."""
        if self._connection:
            self._connection.close()
        self._connection = self._ready_at = None
        self._forget()

    def _look_at_file(self) -> tuple[int, ...] | None:
        try:
            found = os.stat(self.path)
        except FileNotFoundError:
            return None
        return found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns

    def _exists(self) -> bool:
        """Whether there is a file. If anything else has touched it, it will be read afresh.

        SQLite trusts its cache while a counter in the file is unchanged, and a backup that is
        copied over the store can bring that counter round again.
        """
        file = self._look_at_file()
        if file != self._file_seen:
            self.close()
        self._file_seen = file
        return file is not None

    def _failure(self, error: Exception) -> LedgerError:
        if type(error) is TimeoutError or "BUSY" in getattr(error, "sqlite_errorname", ""):
            return LedgerError(f"{self.path} stayed locked for {LOCK_WAIT_SECONDS} seconds.")
        return LedgerError(f"Cannot use {self.path}: {getattr(error, 'strerror', error)}.")

    @contextmanager
    def _as_ledger_errors(self) -> Iterator[None]:
        """Wrap only our own use of the file, or a caller's error would be blamed on the store."""
        try:
            yield
        except (sqlite3.Error, OSError, UnicodeDecodeError) as error:  # Damage can cause any.
            if self._tip is None:
                self.close()
            raise self._failure(error) from error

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
                connection.execute(f"PRAGMA journal_size_limit = {JOURNAL_BYTES}")
        return self._connection

    def _formatted(self) -> bool:
        """Whether the file is a ledger of ours. False if it is blank; otherwise an error."""
        query = "SELECT user_version, name FROM pragma_user_version LEFT JOIN sqlite_master"
        found = self._connect().execute(query).fetchall()  # At once: a rival may be creating it.
        version, tables = found[0][0], [str(name) for _, name in found if name]
        if version > FORMAT_VERSION:
            raise LedgerError(
                f"{self.path} has format {version}, from a newer version; this one reads up to"
                f" format {FORMAT_VERSION}. Upgrade to use it."
            )
        if (version or tables) and not (version > 0 and "entries" in tables):
            raise LedgerError(f"{self.path} is a database, but not a ledger.")
        self._unwiped = [name for name in tables if re.fullmatch("unwiped_[0-9a-f]+", name)]
        return bool(version)

    @contextmanager
    def _select(self, query: str, *values: object) -> Iterator[Iterable[Any]]:
        """The rows of a query, which holds a read lock until the block ends."""
        with self._as_ledger_errors():
            if self._tip is None and not (self._exists() and self._formatted()):
                yield []
                return
            if self._tip is None and self._unwiped:
                self._finish_wiping()
            with closing(self._connect().execute(query, values)) as cursor:
                yield cursor

    def _query(self, query: str, *values: object) -> list[Any]:
        if self._tip is not None:
            return self._execute(query, *values)
        with self._select(query, *values) as rows:
            return list(rows)

    def _execute(self, statement: str, *values: object) -> list[Any]:
        """Run one statement of the transaction in hand."""
        if self._tip is None:
            raise LedgerError("A write belongs inside `with ledger.writing():`.")
        if not self._connect().in_transaction:  # SQLite does this to one that fills the disk.
            raise LedgerError(f"Cannot use {self.path}: the transaction was rolled back.")
        try:
            return self._connect().execute(statement, values).fetchall()
        except (sqlite3.Error, UnicodeDecodeError) as error:
            raise self._failure(error) from error

    def _has_table(self, name: str) -> bool:
        return bool(self._query("SELECT 1 FROM sqlite_master WHERE name = ?", name))

    def _need_table(self, name: str) -> None:
        if self._has_table("entries") and not self._has_table(name):
            with self.writing():
                pass  # Getting ready to write builds the table again.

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
            after = self._in_range(batch[-1][0], after, MAX_SEQ)

    def _in_range(self, seq: object, after: int, before: int) -> int:
        """A damaged file can give a row that was not asked for, and so make a loop endless."""
        if not (isinstance(seq, int) and after < seq < before):
            raise LedgerError(f"Cannot use {self.path}: its rows are out of order. Run verify.")
        return seq

    def _pages(
        self, query: str, *values: object, after: int = 0, newest: bool = False, size: int = 1
    ) -> Iterator[list[Any]]:
        """The rows of a query whose first column is seq. No lock is held between two pages."""
        query += f" AND seq > ? AND seq < ? ORDER BY seq {'DESC' if newest else 'ASC'} LIMIT {size}"
        before = MAX_SEQ
        while page := self._query(query, *values, after, before):
            seq = self._in_range(page[-1][0], after, before)
            after, before = (after, seq) if newest else (seq, before)
            yield page

    def _decode(self, row: Row) -> Entry:
        entry = decode_row(row, self.key)
        if entry.get("fault") == "blanked" and 0 < entry["erased_by"] < MAX_SEQ:
            blank = parse_body(row[2])
            in_place = (blank["seq"], blank.get("session")) == row[:2]
            if in_place and vouches(self._erasure(entry["erased_by"]), blank, row[3]):
                del entry["fault"]
        return entry

    def _erasure(self, seq: int) -> Entry:
        """A sound record of an erasure, or {}. It is read once, however many blanks it made."""
        if seq not in self._erasures:
            for row in self._query(f"{SELECT_ROWS} WHERE seq = ?", seq):
                record = decode_row(row, self.key)
                self._erasures[seq] = {} if "fault" in record else record
        return self._erasures.get(seq, {})

    def _fetch(self, condition: str, *values: object) -> list[Entry]:
        rows = self._query(f"{SELECT_ROWS} WHERE {condition}", *values)
        return list(map(self._decode, rows))

    def entries(self, after: int = 0) -> Iterator[Entry]:
        """Every entry after that seq, oldest first. One that fails a check has a "fault"."""
        return map(self._decode, self.rows(after))

    def entry(self, seq: int) -> Entry | None:
        return next(iter(self._fetch("seq = ?", seq) if abs(seq) < MAX_SEQ else []), None)

    def newest(self, count: int = 1) -> list[Entry]:
        """The last entries, oldest first."""
        return self._fetch("1 ORDER BY seq DESC LIMIT ?", count)[::-1]

    def matching(
        self, field: str, value: str, after: int = 0, newest: bool = False
    ) -> Iterator[Entry]:
        """The entries with that value, oldest or newest first. It is quick for INDEXED fields."""
        query = f"{SELECT_ROWS} WHERE {INDEXED.get(field) or json_field(field)} = ?"
        for [row] in self._pages(query, value, after=after, newest=newest):
            entry = self._decode(row)
            if "fault" in entry or entry.get(field) == value:
                yield entry

    def find(self, field: str, value: str, newest: bool = False) -> Entry | None:
        """The first matching entry that was not refused."""
        entries = self.matching(field, value, newest=newest)
        return next((entry for entry in entries if "fault" in entry or not entry["refused"]), None)

    def skim(self, action: str) -> Iterator[tuple[str, dict[str, Any]]]:
        """The topic and inputs of each entry that has a topic and that action, oldest first.

        It checks no hash, so it is quick enough for a search. Read again what it finds.
        """
        query = "SELECT seq, json_extract(body, '$.topic', '$.inputs') FROM entries"
        for page in self._pages(f"{query} WHERE {INDEXED['action']} = ?", action, size=200):
            for topic, inputs in (PLAIN_JSON.raw_decode(pair)[0] for _, pair in page):
                if isinstance(topic, str) and isinstance(inputs, dict):
                    yield topic, inputs

    def like(self, *patterns: str, after: int = 0) -> Iterator[Entry]:
        """The entries whose body is LIKE any of these patterns, newest first, read in batches."""
        matches = " OR ".join(["body LIKE ?"] * len(patterns))
        query = f"{SELECT_ROWS} WHERE seq BETWEEN ? AND ? AND ({matches}) ORDER BY seq DESC"
        seqs = "SELECT seq FROM entries WHERE true"
        for page in self._pages(seqs, after=after, newest=True, size=2000):
            yield from map(self._decode, self._query(query, *page[-1], *page[0], *patterns))

    def has_session(self, session: str) -> bool:
        return bool(self._query("SELECT 1 FROM entries WHERE session = ? LIMIT 1", session))

    def own_entries(self, session: str, after: int = 0) -> list[Entry]:
        """A session's entries, or those after one of them, without those that it inherits."""
        entries = self._fetch("session = ? AND seq > ? ORDER BY seq", session, after)
        for entry in entries:
            if (entry.get("follows") or 0) != after:
                entry.setdefault("fault", "gap")
            after = entry["seq"]
        intents = [entry for entry in entries if entry["kind"] == "intent"]
        if intents and is_alive(self, intents[-1]):
            intents[-1]["alive"] = True
        elif intents and not self.is_writing:
            # It may have ended properly since we read, and only then let go of its lock.
            entries += self.own_entries(session, after)
        return entries

    def _lost_tail(self, own: list[Entry]) -> bool:
        """Whether the table of unfinished sessions knew of later entries than these."""
        if not own or any(map(ends_session, own)) or not self._has_table("unfinished"):
            return False
        query = (  # Both at once: a rival may be adding to the session.
            "SELECT (SELECT max(seq) FROM entries WHERE session = ?),"
            " (SELECT seq FROM unfinished WHERE session = ?)"
        )
        [(stored, tracked)] = self._query(query, *[own[-1]["session"]] * 2)
        return bool(own[-1]["seq"] == stored != tracked)

    def history(self, session: str) -> list[Entry]:
        """A session's entries, after those that it inherits. Empty if there is no such session."""
        parts = [self.own_entries(session)]
        if not parts[0] and self.has_session(session) and not self.own_entries(session):
            raise LedgerError(f"Cannot use {self.path}: an index names a lost entry. Run verify.")
        if self._lost_tail(parts[0]):
            parts[0][-1].setdefault("fault", "tail")
        while parts[-1] and (seq := parts[-1][0].get("inherits")) is not None:
            first = parts[-1][0]
            origin = self.entry(seq) if 0 < seq < first["seq"] else None
            if origin is None or origin["session"] is None:
                first.setdefault("fault", "gap")
                break
            parts.append([e for e in self.own_entries(origin["session"]) if e["seq"] <= seq])
        return [entry for part in reversed(parts) for entry in part]

    def count_missing(self) -> int:
        """How many numbers below the newest have no entry. It hashes nothing, so it is quick."""
        query = "SELECT (SELECT ifnull(max(seq), 0) FROM entries) - (SELECT count(*) FROM entries)"
        return max([0, *(count for (count,) in self._query(query))])

    def sessions(self) -> Iterator[str]:
        """Every session, the most recently used first."""
        query = "CAST(session AS TEXT) FROM entries WHERE session IS NOT NULL"
        seen: set[str] = set()
        for page in self._pages(f"SELECT seq, {query}", newest=True, size=500):
            in_long_sessions = all(session in seen for _, session in page)
            if in_long_sessions:  # Then the index finds the rest much sooner.
                page = self._query(f"SELECT max(seq), {query} GROUP BY session ORDER BY 1 DESC")
            for _, session in page:
                if session not in seen:
                    seen.add(session)
                    if self.has_session(session):  # Not so if the column has been mangled.
                        yield session
            if in_long_sessions:
                return

    def unfinished(
        self, with_topic: bool = False, newest: bool = False, owner: str | None = None
    ) -> Iterator[Entry]:
        """The last entry of each open session, the longest idle (or the newest) first."""
        self._need_table("unfinished")
        query = f"SELECT seq FROM unfinished WHERE {'topic IS NOT NULL' if with_topic else 'true'}"
        if owner:
            query += f" AND session IN (SELECT session FROM entries WHERE {INDEXED['owner']} = ?)"
        owners = [owner] if owner else []
        for [(seq,)] in self._pages(query, *owners, newest=newest):
            if entry := self.entry(seq):
                yield entry

    def _fetch_seqs(self, seqs: Iterable[tuple[object]]) -> Iterator[Entry]:
        for seq in sorted({seq for (seq,) in seqs if type(seq) is int}):
            entry = self.entry(seq)
            if entry and entry["session"]:
                yield entry

    def pending(self, since: str = "", kinds: Collection[str] = PENDING_KINDS) -> Iterator[Entry]:
        """The entries of these kinds that may be open still, oldest first.

        It leaves out the requests that were made, or decided, before the time `since`.
        """
        if not self._has_table("pending"):  # The next write builds it.
            return self._fetch_seqs(self._query(f"SELECT seq FROM entries WHERE {HAS_A_PHASE}"))
        query, seqs = "SELECT seq FROM pending WHERE kind = ? AND ts >= ?", []
        for kind in kinds:
            seqs += self._query(query, kind, since if kind in LAPSING_KINDS else "")
        return self._fetch_seqs(seqs)

    # A writer may label pending entries, to find them again. Each workflow has labels of its own.

    def label_pending(self, entry: Entry, workflow: str, label: str) -> None:
        update = "UPDATE pending SET workflow = ?, label = ? WHERE session = ? AND seq = ?"
        self._execute(update, workflow, label, entry["session"], entry["seq"])

    def unlabelled_pending(self, workflow: str) -> Iterator[Entry]:
        query = "SELECT seq FROM pending WHERE workflow < ? OR workflow > ?"
        return self._fetch_seqs(self._execute(query, workflow, workflow))

    def labelled_pending(self, workflow: str, label: str, since: str) -> Iterator[Entry]:
        query = "SELECT seq, kind, ts FROM pending WHERE workflow = ? AND label = ?"
        rows = self._execute(query, workflow, label)
        live = [(seq,) for seq, kind, ts in rows if kind not in LAPSING_KINDS or str(ts) >= since]
        return self._fetch_seqs(live)

    def definitions(self) -> list[dict[str, Any]]:
        """Each version of a workflow that has written here."""
        carriers = self._fetch(f"{INDEXED['definition']} IS NOT NULL")
        return [e["definition"] for e in carriers if isinstance(e.get("definition"), dict)]

    def resolve(self, name: str) -> str:
        """The session that a person means by a handle, a topic, a prefix or "last"."""
        if name == "last":
            for session in self.sessions():
                return session
            raise LedgerError(f"There are no sessions yet in {self.path}.")
        name = printable(name)
        query = "SELECT DISTINCT session FROM entries WHERE session BETWEEN ? AND ? LIMIT 6"
        found = self._query(query, name, name + "\U0010ffff")
        matches = [str(session) for (session,) in found if self.has_session(session)]
        if name in matches:
            return name
        for entry in self.matching("topic", name, newest=True):
            if self.has_session(entry["session"]):
                return str(entry["session"])
        if first := self.find("topic", name):
            raise LedgerError(f"'{name}' is on record (entry {first['seq']}), but not started.")
        if len(matches) > 1:
            raise LedgerError(f"'{name}' matches several sessions: {', '.join(matches)}.")
        if not matches:
            raise LedgerError(f"No session matches '{name}' in {self.path}.")
        return matches[0]

    # Writing

    @property
    def is_writing(self) -> bool:
        return self._tip is not None

    def writing(self) -> AbstractContextManager[None]:
        """One transaction: alone among writers, all or nothing, and on disk when it ends.

        Inside another, it is a part that can fail by itself.
        """
        return self._transaction() if self._tip is None else self._part()

    def memo(self, name: str) -> dict[Any, Any]:
        """A writer's cache of that name. It is emptied after a rollback, or another's write."""
        if not self.is_writing:
            return {}
        if len(self._memos.get(name, ())) > MAX_MEMOS:
            del self._memos[name]
        return self._memos.setdefault(name, {})

    def newest_seq(self) -> int:
        """The seq of the newest entry, inside `with ledger.writing()`."""
        return self._tip[0] if self._tip else 0

    def update_watermark(self) -> None:
        """Notice if the newest entry that was seen has gone, and remember today's."""
        mark, seen = self.watermark, self.watermark.tip
        newest = "SELECT max(seq) FROM entries"
        query = f"SELECT seq, CAST(hash AS TEXT) FROM entries WHERE seq IN (?, ({newest}))"
        found = self._query(query, seen and seen[0])
        if seen and seen not in found:
            mark.lost_seq = mark.lost_seq or seen[0]
        mark.tip = max(found, default=None)

    def _read_tip(self) -> None:
        self._tip = (0, genesis(self.key))
        for seq, _, _, head_hash in self._query(f"{SELECT_ROWS} ORDER BY seq DESC LIMIT 1"):
            self._tip = (seq, head_hash)

    @contextmanager
    def _part(self) -> Iterator[None]:
        self._execute("SAVEPOINT part")
        try:
            yield
        except BaseException:
            self._forget()
            if self._connect().in_transaction:  # A full disk may have ended it.
                self._execute("ROLLBACK TO part")
                self._read_tip()
            raise
        finally:
            if self._connect().in_transaction:
                self._execute("RELEASE part")

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        turn = WRITE_TURNS.setdefault(self.path, threading.Lock())
        if not turn.acquire(timeout=LOCK_WAIT_SECONDS):
            raise self._failure(TimeoutError())
        try:
            with self._as_ledger_errors():
                self._begin()
            yield
            with self._as_ledger_errors():
                self._commit()
        except BaseException:
            self.close()
            raise
        finally:
            self._tip, self._has_erased = None, False
            turn.release()

    def _begin(self) -> None:
        if not self._exists():
            create_private(self.path)
        self._connect().execute("BEGIN IMMEDIATE")
        self._tip = (0, genesis(self.key))
        if (version := self._query("PRAGMA data_version")) != self._ready_at:
            self._forget()  # Someone else has written, and may have changed anything.
            self._get_ready()
            self.update_watermark()
            self._ready_at = version
        if self._committed_tip:
            self._tip = self._committed_tip
        else:
            self._read_tip()

    def _commit(self) -> None:
        self._execute("COMMIT")
        self._committed_tip = self._tip
        self.watermark.tip = self._tip if self.newest_seq() else None
        self._file_seen = self._look_at_file()
        if self._has_erased:
            self._wipe()
        elif self._unwiped:
            self._finish_wiping()

    def _wipe(self) -> None:
        """After an erasure, old bytes linger in unused space and in the journal. Write both anew.

        The erasure's marker goes last, so if this is cut short, the next to open the store goes on.
        """
        connection, markers = self._connect(), self._unwiped
        try:
            connection.execute("PRAGMA journal_size_limit = 0")
            connection.execute("VACUUM")
            if connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]:
                raise TimeoutError  # Another program has put the store in WAL mode, and reads it.
            for marker in markers:
                connection.execute(f"DROP TABLE IF EXISTS {marker}")
        except (sqlite3.Error, TimeoutError) as error:
            advice = "An erasure is on record, but old text may linger in the file: erase again."
            raise LedgerError(f"{self._failure(error)} {advice}") from error
        finally:
            self._unwiped = []
            self.close()

    def _finish_wiping(self) -> None:
        if self._cannot_wipe:
            return
        try:
            self._wipe()
        except LedgerError as error:  # A full disk must not make the store unreadable as well.
            self._cannot_wipe = True
            warn(str(error))

    def _get_ready(self) -> None:
        """Create what is missing, and make sure that we hold this chain's key."""
        connection = self._connect()
        if not self._formatted():
            connection.execute(ENTRIES_TABLE)
        if self._query("PRAGMA user_version") != [(FORMAT_VERSION,)]:
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            connection.execute("DROP TABLE IF EXISTS pending")  # Format 3's has other columns.
        # The last entry or the first must match the key. Damage to one should stop nobody else.
        ends = self.newest()
        if ends and "fault" in ends[0]:
            first = self._fetch("1 ORDER BY seq LIMIT 1")[0]
            if self.key or first["hash"].startswith("hmac"):
                trusted(first)
        for statement in INDEXES:
            connection.execute(statement)
        if not self._has_table("unfinished"):
            for statement in UNFINISHED_TABLE:
                connection.execute(statement)
            for entry in self.entries():
                self._track_unfinished(entry)
        if not self._has_table("pending"):
            for statement in PENDING_TABLE:
                connection.execute(statement)
            query = f"SELECT DISTINCT session FROM entries WHERE {HAS_A_PHASE}"
            for (session,) in self._query(query):
                for entry in self.own_entries(session):
                    self._track_pending(entry)

    def _track_pending(self, entry: Entry) -> None:
        """Bring the table of what may need a person up to date with one more entry."""
        session, kind, execute = entry["session"], entry["kind"], self._execute
        if session is None:
            return
        seq, ts, request = entry["seq"], entry["ts"], str(entry.get("approval"))
        delete = "DELETE FROM pending WHERE session = ? AND"
        if kind in ("step", "close") and "follows" in entry:
            execute(f"{delete} kind NOT IN ('contradiction', 'lasting')", session)
        if kind == "intent":
            execute(f"{delete} kind IN ('request', 'intent')", session)
        if kind in ("step", "refusal", "settlement") and type(entry.get("intent")) is int:
            execute(f"{delete} seq = ?", session, entry["intent"])
        if kind in ("approval", "rejection"):  # The request's time starts again with the decision.
            update = "UPDATE pending SET kind = ?, ts = ? WHERE session = ? AND seq = ?"
            execute(update, "request" if kind == "approval" else kind, ts, session, request)
            execute(f"{delete} kind = 'lasting' AND label = ?", session, request)
        insert = "REPLACE INTO pending VALUES (?, ?, ?, ?, ?, ?)"
        if kind in PENDING_KINDS and "erased_by" not in entry:
            execute(insert, session, seq, kind, ts, "", None)
        if "covers_until" in entry:  # Its label, in every workflow, is its request's seq.
            execute(insert, session, seq, "lasting", ts, None, request)

    def _track_unfinished(self, entry: Entry) -> None:
        """Bring the table of unfinished sessions up to date with one more entry."""
        seq, session, execute = entry["seq"], entry["session"], self._execute
        if session is None:
            return
        if ends_session(entry):
            execute("DELETE FROM unfinished WHERE session = ?", session)
        elif entry.get("follows") is None:
            execute("REPLACE INTO unfinished VALUES (?, ?, ?)", seq, session, entry.get("topic"))
        else:
            execute("UPDATE OR REPLACE unfinished SET seq = ? WHERE session = ?", seq, session)

    def _signed(self, action: str, details: Entry) -> Entry:
        if self.signature is None:
            return details
        by, workflow, definition = self.signature
        if "changed" in details and "intent" not in details and action not in definition["graph"]:
            return {"by": by} | details  # A program's own record, and no step of the workflow.
        details = {"by": by, "workflow": workflow} | details
        if details["workflow"] == workflow and workflow not in self._defined:
            query = f"SELECT 1 FROM entries WHERE {INDEXED['definition']} = ? LIMIT 1"
            if self._execute(query, workflow):
                self._defined.add(workflow)
            else:
                details["definition"] = definition
        return details

    def append(
        self,
        session: str | None,
        action: str,
        inputs: Mapping[str, Any],
        refusal_reason: str | None = None,
        **details: Any,
    ) -> Entry:
        """Add one entry to the chain, inside `with ledger.writing()`."""
        newest_of, query = self.memo("newest"), "SELECT max(seq) FROM entries WHERE session = ?"
        follows = newest_of.get(session) or self._execute(query, session)[0][0]
        assert self._tip, "_execute refuses outside a transaction"
        last_seq, prev = self._tip
        if follows:
            details["follows"] = follows
        details = {name: value for name, value in details.items() if value is not None}
        fields = self._signed(action, details) | {
            "seq": last_seq + 1,
            "ts": stamp(utc_now()),
            "session": session,
            "action": action,
            "inputs": dict(inputs),
            "refused": refusal_reason is not None,
            "refusal_reason": refusal_reason,
            "prev": prev,
            "salt": os.urandom(16).hex(),
        }
        if FOUND_FIELDS & fields.keys() or not well_formed(fields):
            raise ValueError("An entry has a reserved field, or one of the wrong type.")
        body = canonical(fields)
        if len(body) > MAX_ENTRY_BYTES:
            raise LedgerError(f"An entry may take at most {MAX_ENTRY_BYTES:,} bytes.")
        stored_hash = chain_hash(prev, body, self.key)
        entry: Entry = fields | {"hash": stored_hash, "kind": classify_entry(fields)}
        row = entry["seq"], session, body, stored_hash
        self._execute("INSERT INTO entries VALUES (?, ?, ?, ?)", *row)
        self._track_unfinished(entry)
        self._track_pending(entry)
        self._tip = (entry["seq"], stored_hash)
        newest_of[session] = session and entry["seq"]
        return entry

    def erase(
        self, seqs: Iterable[int], action: str, inputs: Mapping[str, Any], **details: Any
    ) -> Entry | None:
        """Blank these entries for good, inside `with ledger.writing()`, and append the record.

        There is no record if none was left to blank. Either way, the commit rewrites the file.
        """
        [(record_seq,)] = self._execute("SELECT ifnull(max(seq), 0) + 1 FROM entries")
        entries = [self._erasable(seq) for seq in sorted(set(seqs))]
        self.check_erasable({entry["seq"] for entry in entries})
        self._forget()
        self._has_erased = True
        self._unwiped.append(f"unwiped_{os.urandom(8).hex()}")
        self._execute(f"CREATE TABLE {self._unwiped[-1]}(marker)")
        erases = {}
        for entry in entries:
            # A blank of format 3 still holds its idempotency key.
            if "idempotency_key" in entry or not {"erased_by", "erases"} & entry.keys():
                seq, blank = entry["seq"], blank_body(entry, record_seq)
                self._execute("UPDATE entries SET body = ? WHERE seq = ?", canonical(blank), seq)
                self._track_unfinished(blank)
                forget = "DELETE FROM pending WHERE session = ? AND seq = ?"  # With its label.
                self._execute(forget, entry["session"], seq)
                erases[str(seq)] = blank_digest(blank, entry["hash"])
        if not erases:
            return None
        details.setdefault("by", self.signature.by if self.signature else os_user())
        return self.append(None, action, inputs, erases=erases, **details)

    def check_erasable(self, seqs: set[int]) -> None:
        """Refuse the entries of a session that is running or in doubt, which needs its state."""
        self._need_table("pending")
        for entry in self.pending(kinds=["intent", "contradiction"]):
            session = entry["session"]
            if not any(other["seq"] in seqs for other in self.history(session)):
                continue
            if is_alive(self, entry):
                raise LedgerError(f"Session {session} is running. Wait until its action ends.")
            if "irreversible" in entry:
                raise LedgerError(f"Session {session} is in doubt. Settle it first.")

    def _erasable(self, seq: int) -> Entry:
        if (entry := self.entry(seq)) is None:
            raise LedgerError(f"There is no entry {seq} to erase.")
        return trusted(entry)  # To erase a damaged entry would hide the damage.

    def export(self) -> Iterator[str]:
        """The lines of ledger.jsonl. Bodies go out as stored, so that damage goes with them."""
        for _, _, body, stored_hash in self.rows():
            yield f'{printable(body[:-1])},"hash":{json.dumps(stored_hash)}{printable(body[-1:])}\n'

    def verify(self, anchors: Iterable[str] = ()) -> dict[str, Any]:
        """Check the whole chain: {ok, entries, head_hash, keyed, problems, erased, workflows}."""
        rows = with_progress(self.rows(), "verifying entry")
        result = verify_links(row_links(rows, self.key), "seq", anchors, self.key)
        result["problems"] += self.file_problems()
        return result | {"ok": not result["problems"]}

    def file_problems(self) -> list[Problem]:
        """What SQLite finds wrong with the file. The hashes cannot show damage to an index."""
        # The check is slow and would hold up every writer, so it reads a private copy.
        with self._select("SELECT 1") as is_a_store, closing(sqlite3.connect("")) as copy:
            if not is_a_store:
                return []
            self._connect().backup(copy)
            if not (finding := first_finding(copy, "integrity_check")):
                return []
            drop_indexes(copy)
            if worse := first_finding(copy, "integrity_check(entries)"):
                message = f"the table of entries is damaged ({worse}): restore a backup"
                return [problem("file", None, message)]
        for entry in filter(damaged, self.entries()):  # Then the index may be the sound part.
            return [problem("file", None, f"entry {entry['seq']} is damaged: restore a backup")]
        message = f"an index is damaged ({finding}): the `reindex` command builds it again"
        return [problem("index", None, message)]

    def reindex(self) -> None:
        """Build the indexes again from the entries."""
        if any(found["kind"] == "file" for found in self.file_problems()):
            raise LedgerError(f"The entries of {self.path} are damaged, which this would hide.")
        with self._as_ledger_errors():
            connection = self._connect()
            connection.execute("BEGIN IMMEDIATE")
            drop_indexes(connection)
            connection.execute("COMMIT")
            connection.execute("VACUUM")  # This drops the pages that they had.
        self.close()
        self._need_table("pending")


# ---- Running actions ----------------------------------------------------------------------------
#
# While an action runs, its process locks an empty file beside the store. The system drops that lock
# when the process dies, so a death is known at once. It is a lock on one open file, and not on the
# process's every handle to it, so an action that copies the store's folder does not lose it.


def running_lock_path(ledger: Ledger, intent: Entry) -> str:
    return f"{ledger.real_path}-running-{intent['seq']}-{digest(intent['hash'], 8)}"


def lock_or_raise(descriptor: int, only_to_look: bool = False) -> None:
    if sys.platform == "win32":
        import msvcrt

        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, (fcntl.LOCK_SH if only_to_look else fcntl.LOCK_EX) | fcntl.LOCK_NB)


def is_alive(ledger: Ledger, intent: Entry) -> bool:
    try:
        with open(running_lock_path(ledger, intent), "rb", buffering=0) as file:
            lock_or_raise(file.fileno(), only_to_look=True)
    except FileNotFoundError:
        return False
    except OSError:
        return True  # It is locked; or we cannot tell, and this is the safer answer.
    return False


# ---- Showing text safely ------------------------------------------------------------------------

RED, GREEN, YELLOW, DIM = "31", "32", "33", "2"


def say(line: str = "", colour: str | None = None) -> None:
    """Print one line. All that a person reads goes through here, so no input can forge a row."""
    line = printable(line)
    forced = os.environ.get("FORCE_COLOR", "") not in ("", "0")
    if colour and not os.environ.get("NO_COLOR") and (forced or sys.stdout.isatty()):
        line = f"\x1b[{colour}m{line}\x1b[0m"
    print(line)


def warn(line: str) -> None:
    with suppress(OSError, ValueError):  # With stderr full or closed, the work must still go on.
        print(printable(line), file=sys.stderr)


def say_json(value: object) -> None:
    print(json.dumps(value, indent=2))


def with_progress(items: Iterable[Any], label: str) -> Iterable[Any]:
    """The same items, counted on stderr if a person is watching it."""
    if not sys.stderr.isatty():
        yield from items
        return
    try:
        for count, item in enumerate(items):
            if count % 1000 == 0:
                print(f"\r{label} {count:,}", end="", file=sys.stderr, flush=True)
            yield item
    finally:
        print("\r" + " " * (len(label) + 15), end="\r", file=sys.stderr, flush=True)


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


def verify_target(ledger: Ledger, target: str | None, anchors: list[str]) -> dict[str, Any]:
    """Verify what a person has named: an export, another store, a session, or nothing."""
    if target is not None and os.path.exists(target):
        if not looks_like_a_store(Path(target)):
            return verify_file(target, anchors, ledger.key)
        ledger = Ledger(target, ledger.key)
    elif target is not None:
        try:
            ledger.resolve(target)  # One chain holds every session, so all of it is checked.
        except LedgerError as error:
            raise LedgerError(f"There is no file '{target}'. {error}") from None
    elif not ledger.path.exists():
        raise LedgerError(f"There is no ledger at {ledger.path}.")
    return ledger.verify(anchors)


def reindex_command(ledger: Ledger, options: Options) -> None:
    """Build the store's indexes again, if verify finds one damaged."""
    if not ledger.path.exists():
        raise LedgerError(f"There is no ledger at {ledger.path}.")
    ledger.reindex()
    say("The indexes are new. While one was damaged, an action may have been taken twice.")


def verify_command(ledger: Ledger, options: Options) -> int:
    """Check the whole store, or an exported file."""
    try:
        result = verify_target(ledger, options.target, options.anchor)
    except (LedgerError, OSError, MemoryError) as error:
        cause = "there is too little memory to verify it" if type(error) is MemoryError else error
        result = verify_links([], "seq", [], None)
        result["problems"] = [problem("unreadable", None, str(cause))]
    with suppress(OSError):  # If the pipe is closed, the exit code must still tell.
        if options.json:
            say_json(result)
        elif result["ok"]:
            say_intact(result, options.anchor)
        else:
            for found in result["problems"]:
                say(f"FAILED: {found['message']}", RED)
    return 0 if result["ok"] else 1


def say_intact(result: dict[str, Any], anchors: list[str]) -> None:
    erased = f" ({result['erased']:,} erased)" if result["erased"] else ""
    say(f"intact: {result['entries']:,} entries{erased}, head {result['head_hash']}", GREEN)
    if len(versions := result["workflows"]) > 1:
        say(f"The workflow has had {len(versions)} versions:", YELLOW)
        for before, version in zip([versions[0], *versions], versions, strict=False):
            old, new = before["definition"], version["definition"]
            changes = ", ".join(name for name in new if new[name] != old.get(name))
            span = f"seq {version['first_seq']} to {version['last_seq']}"
            say(f"  {version['workflow']}  {span}" + (f"  changed: {changes}" if changes else ""))
    rewrite = "by someone who has the key" if result["keyed"] else "of the chain"
    if anchors:
        newest = max(map(parse_receipt, anchors))[0]
        say(f"Not checked: a cut tail, or a rewrite {rewrite}, after seq {newest}.")
    else:
        say(f"Not checked: a cut tail, or a rewrite {rewrite}; --anchor RECEIPT catches both.")
    if result["workflows"] and (count := result["unchecked_steps"]):
        say(f"Steps that name no workflow, and so were held to no graph: {count:,}.")


def add_command(
    commands: Commands, name: str, command: Callable[..., int | None], *flags: str
) -> argparse.ArgumentParser:
    """Add a command, with any on/off flags. Further arguments go on the parser it returns."""
    function = command.func if isinstance(command, partial) else command
    summary = (function.__doc__ or "").partition("\n")[0].replace("%", "%%")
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


def add_verify_options(verify: argparse.ArgumentParser) -> None:
    verify.add_argument("--json", action="store_true")
    verify.add_argument("target", nargs="?", metavar="FILE|ID")
    verify.add_argument(
        "--anchor",
        action="append",
        default=[],
        type=receipt_option,
        metavar="RECEIPT",
        help="a receipt kept elsewhere, which the chain must still hold (repeatable)",
    )


def is_closed_pipe(error: Exception) -> bool:
    if sys.platform == "win32" and isinstance(error, OSError) and error.errno == errno.EINVAL:
        return error.filename is None
    return isinstance(error, BrokenPipeError)


def run_command_line(
    parser: argparse.ArgumentParser, home: str, on_open: Callable[[Ledger], None] | None = None
) -> int:
    """Run the command that sys.argv names. Expected trouble is one line, not a traceback."""
    for stream in sys.stdout, sys.stderr:
        if isinstance(stream, io.TextIOWrapper):  # Not every terminal can show all text.
            encoding = None if stream.isatty() else "utf-8"  # Windows would use its code page.
            stream.reconfigure(encoding=encoding, errors="backslashreplace")
    if sys.platform == "win32" and sys.stdout.isatty():
        os.system("")  # This switches on colour codes in the older Windows consoles.
    parser.add_argument("--home", help=f"the store's folder (default: {home})".replace("%", "%%"))
    options, code = parser.parse_args(), 0
    try:
        with closing(Ledger(Path(options.home or home, "ledger.sqlite3"))) as ledger:
            if on_open:
                on_open(ledger)
            code = options.command(ledger, options) or 0
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except (CommandError, LedgerError, OSError) as error:
        if not is_closed_pipe(error):
            warn(f"{parser.prog}: {error}")
            return 1
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes at exit.
    except MemoryError:
        warn(f"{parser.prog}: There is too little memory to finish.")
        return 1
    return code


if __name__ == "__main__":
    alone = argparse.ArgumentParser(prog="ledger", description="Verify a ledger.")
    only = alone.add_subparsers(required=True, metavar="COMMAND")
    add_verify_options(add_command(only, "verify", verify_command))
    add_command(only, "reindex", reindex_command)
    sys.exit(run_command_line(alone, home="."))
