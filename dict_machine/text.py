"""Entries as a person reads them.

Whatever an entry holds came from a model or a customer, so it is always shown as text: it can
forge no row in a terminal, no cell in Markdown, no node in Mermaid and no part of a question.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from dict_machine.values import in_key_order
from ledger import DIM, RED, YELLOW, Entry, damaged, fault_text, printable, say

KIND_MARKS = {  # Any other kind of entry is "ok".
    "refusal": "REFUSED",
    "request": "ASKED",
    "approval": "decided",
    "rejection": "decided",
    "intent": "intent",
    "doubt": "DOUBT",
    "settlement": "settled",
    "late": "late",
    "contradiction": "DOUBT",
    "read": "read",
}
# Python calls these fillers and variation selectors printable, but they show as nothing.
BLANK = re.compile(
    r"[\u034f\u115f\u1160\u17b4\u17b5\u180b-\u180f\u2800\u3164\uffa0"
    r"\ufe00-\ufe0f\U000e0100-\U000e01ef]"
)
MARK_COLOURS = {"ASKED": YELLOW, "REFUSED": RED, "DOUBT": RED, "DAMAGED": RED}


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def brief(value: object, width: int = 60) -> str:
    return shorten(json.dumps(value, ensure_ascii=False), width)


def say_table(rows: Sequence[Sequence[object]], width: int = 60) -> None:
    cells = [[shorten(printable(str(cell)), width) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(map(str.ljust, row, widths)).rstrip())


def call_text(entry: Entry, width: int = 60) -> str:
    inputs = ", ".join(f"{name}={brief(value, width)}" for name, value in entry["inputs"].items())
    return f"{entry['action']}({inputs})"


def phase_text(entry: Entry) -> str:
    """Who asked, decided, began or settled, for an entry that has a phase."""
    phase, by = entry.get("phase"), entry.get("by")
    if "user" in entry and not f"{by} ".startswith(f"{entry['user']} "):
        by = f"{by} (OS user {entry['user']})"
    if phase == "settlement":
        fate = "happened" if entry["kind"] == "step" or "happened" in entry else "did not happen"
        return f"settled by {by}: seq {entry.get('intent')} {fate}"
    again = f", as a repeat of seq {entry['intent']}" if "intent" in entry else ""
    end = entry.get("covers_until")
    until = f", for any inputs until {end!s:.19}Z" if end else ""
    return {
        "request": f"approval requested by {by}",
        "approval": f"request {entry.get('approval')} approved by {by}{until}",
        "rejection": f"request {entry.get('approval')} rejected by {by}",
        "intent": f"begun by {by}{again}",
        "late": str(entry.get("message")),
    }.get(str(phase), "")


def outcome_text(entry: Entry, width: int = 60) -> str:
    """What came of an attempt: why it was refused, or what it changed."""
    if "erased_by" in entry:
        return f"erased at seq {entry['erased_by']}"
    if isinstance(entry.get("erases"), dict):
        return f"{len(entry['erases'])} entries erased by {entry.get('by')}"
    if entry["refused"]:
        return f"{entry.get('refusal_reason')}: {shorten(entry.get('message') or '', 4 * width)}"
    if entry["kind"] == "close":
        return f"continued in {entry['continued_in']}"
    if "inherits" in entry:
        return f"goes on from seq {entry['inherits']}"
    changes = " ".join(
        f"{name}{sign}{brief(value, width)}"
        for field, sign in (("changed", "="), ("appended", "+="))
        for name, value in (entry.get(field) or {}).items()
    )
    output = entry.get("output")
    size = f"an output of {output.get('size')} bytes" if isinstance(output, dict) else ""
    return "; ".join(filter(None, [phase_text(entry), changes, size]))


def verdict(entry: Entry) -> str:
    if damaged(entry):
        return "DAMAGED"
    if entry.get("phase") == "settlement":  # If it happened, it is a step too.
        return "settled"
    return KIND_MARKS.get(entry["kind"], "ok")


def say_entry(entry: Entry, *columns: str, outcome_below: bool = False) -> None:
    mark, outcome = verdict(entry), outcome_text(entry)
    colour = MARK_COLOURS.get(mark)
    if mark == "DAMAGED":
        outcome = fault_text(entry)
    lead = "  ".join([f"{entry['seq']:>4}", *columns, f"{mark:<7}", ""])
    if outcome and outcome_below:
        say(lead + call_text(entry), colour)
        say(" " * len(lead) + "  " + outcome, colour or DIM)
    else:
        say(lead + call_text(entry) + (f"  -> {outcome}" if outcome else ""), colour)


def say_log_line(entry: Entry) -> None:
    say_entry(entry, entry["ts"][:19] + "Z", f"{entry['session'] or '-':<11}")


def session_name(summary: Entry) -> str:
    return f"{summary['session']}" + (f" ({summary['topic']})" if summary["topic"] else "")


def say_timeline(summary: Entry, history: Sequence[Entry]) -> None:
    say(f"session {session_name(summary)}: {summary['status']}")
    for entry in history:
        say_entry(entry, entry["ts"][11:19], outcome_below=True)
    say(f"state: {brief(summary['state'], 2000)}")


def markdown_text(text: str) -> str:
    """Text that stays text in a Markdown cell: no markup, HTML, link or mention."""
    markup = r"[\\`*\[\]<>|&~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\."
    return re.sub(markup, lambda match: f"&#{ord(match[0])};", printable(text))


def mermaid_text(text: str) -> str:
    return re.sub(r"[^\w .]", lambda match: f"#{ord(match[0])};", printable(text))


def exact(value: object) -> str:
    """A value as JSON, uncut, with nothing invisible in it and no padding to fake a new line."""
    text = json.dumps(value, ensure_ascii=False)
    text = "".join(
        c if c.isprintable() and not BLANK.match(c) else json.dumps(c)[1:-1] for c in text
    )
    return re.sub("(?<= ) ", r"\\u0020", text)


def exact_pairs(values: Mapping[str, Any]) -> list[str]:
    return [f"{exact(name)[1:-1]}={exact(value)}" for name, value in values.items()]


def inputs_as_sent(entry: Entry) -> dict[str, Any]:
    """An entry's inputs, with their keys in the order in which the model sent them."""
    inputs: dict[str, Any] = entry["inputs"]
    with suppress(KeyError, TypeError):  # It records no order, or is damaged.
        ordered: dict[str, Any] = in_key_order(inputs, iter(entry["key_order"]))
        return ordered if ordered == inputs else inputs
    return inputs


def request_notes(entry: Entry) -> list[str]:
    notes = {"Upstream": entry.get("upstream"), "Asked because": entry.get("asked_because")}
    return [f"{title}: {printable(str(note))}" for title, note in notes.items() if note]


def question_lines(entry: Entry, state: Mapping[str, Any]) -> list[str]:
    """A call and the state that it would act on, whole, with one value on each line."""
    return [
        f"Action: {printable(entry['action'])}",
        *(f"  input {pair}" for pair in exact_pairs(inputs_as_sent(entry))),
        *(f"  state {pair}" for pair in exact_pairs(state)),
        *request_notes(entry),
    ]
