"""Rows, or their totals, printed for a terminal, Markdown, a spreadsheet or a program."""

import csv
import io
import re
import sys
from collections import Counter
from collections.abc import Sequence

from dict_machine.tables.records import JsonObject
from dict_machine.text import markdown_text, say_table, shorten
from ledger import printable, say, say_json

MAX_SPREADSHEET_CELL = 32_767
BAR_WIDTH = 20


def cell_text(value: object, between: str) -> str:
    if isinstance(value, list):
        return between.join(map(str, value))
    return "" if value is None else str(value)


def spreadsheet_cell(value: object) -> str:
    text = "\n".join(map(printable, re.split("\r?\n", cell_text(value, "\n"))))
    # Where Excel splits on semicolons, a cell can begin after one, or after a line break.
    formula = r'(?:^|(?<=[;\n]))(?=(?:[^\S\n]|["\u200c\u200d])*[-=+@\uff0d\uff1d\uff0b\uff20])'
    return shorten(re.sub(formula, "'", text[: MAX_SPREADSHEET_CELL + 1]), MAX_SPREADSHEET_CELL)


def show_rows(names: Sequence[str], rows: Sequence[JsonObject], form: str = "text") -> None:
    """Print rows as "text", "markdown", "csv" or "json". In each, what they hold stays text."""
    if form == "json":
        say_json([{name: row[name] for name in names} for row in rows])
    elif form == "csv":
        sheet = io.StringIO()
        lines = [names, *([row[name] for name in names] for row in rows)]
        csv.writer(sheet).writerows(map(spreadsheet_cell, line) for line in lines)
        sys.stdout.buffer.write(sheet.getvalue().encode("utf-8-sig"))  # Excel needs the mark.
    else:
        names = [name for name in names if any(cell_text(row[name], "") for row in rows)]
        cells = [[cell_text(row[name], "; ") or "-" for name in names] for row in rows]
        if form == "markdown":
            for line in names, ["---"] * len(names), *cells:
                say("| " + " | ".join(map(markdown_text, line)) + " |")
        else:
            say_table([names, *cells], width=32)


def show_totals(names: Sequence[str], rows: Sequence[JsonObject], unit: str, form: str) -> None:
    """Print how many rows there are, and how many have each value, in any case or spacing."""
    counts: list[tuple[str, object, int]] = [("all", None, len(rows))] if rows else []
    for name in names:
        values, spellings = Counter[object](), dict[str, object]()
        filled = [row[name] for row in rows if row.get(name) not in (None, "")]
        for value, number in Counter(filled).most_common():
            commonest = spellings.setdefault(" ".join(str(value).casefold().split()), value)
            values[commonest] += number
        counts += [(name, value, number) for value, number in values.most_common()]
    block = "\u2588" if "utf" in sys.stdout.encoding.lower() else "#"
    totals = [
        {"by": name, "value": value, unit: number, "percent": round(100 * number / len(rows))}
        | {"bar": block * max(1, round(BAR_WIDTH * number / len(rows)))}
        for name, value, number in counts
    ]
    for_people = ["bar"] if form in ("text", "markdown") else []
    show_rows(["by", "value", unit, "percent", *for_people], totals, form)
