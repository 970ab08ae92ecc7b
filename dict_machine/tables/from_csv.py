"""The records in a CSV or TSV file, between whatever title and footer it has."""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import chain, islice, tee
from typing import Any

from dict_machine.tables.records import MAX_CELL, Columns, Header, Record, column_key
from dict_machine.text import brief

MAX_ROWS_ABOVE_HEADER = 100


def numbered_rows(reader: Any, number: int = 0, line: int = 0) -> Iterator[tuple[str, list[str]]]:
    """Each row with its place, as in "row 7 (line 9)", counted on from `number` and `line`."""
    while True:
        number, start = number + 1, line + reader.line_num + 1
        place = f"row {number}" + (f" (line {start})" if start != number else "")
        try:
            yield place, next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            cause = "a quote that is never closed, or text after a closing quote"
            if "limit" in str(error):
                cause = f"a cell of over {MAX_CELL:,} characters, or {cause}"
            raise ValueError(f"{place} has {cause}") from None


def find_header(start: str, columns: Columns) -> tuple[str, int]:
    """The delimiter, and the number of the first row that names two of the fields, or more."""
    declared = re.match(r'"?sep=([^\r\n"])', start, re.IGNORECASE)
    ranks = {}
    for delimiter in declared[1] if declared else ",;\t|":
        reader = csv.reader(io.StringIO(start, newline=""), delimiter=delimiter)
        for number, row in enumerate(islice(reader, MAX_ROWS_ABOVE_HEADER + 1), 1):
            named = len(columns.header(tuple(cell[:100] for cell in row[:10_000])).fields)
            # If no row names two fields, the likeliest one wins, so that the error names it.
            ranks[delimiter, number] = min(named, 2), any(row[1:]), -number, named, len(row)
    return max(ranks, key=ranks.__getitem__)


def check_title(place: str, row: Sequence[str], header: Header) -> None:
    filled = [cell for cell in row if cell.strip()]
    is_prose = all(cell.startswith(" ") for cell in filled[1:])
    if len(row) == len(header.names) and len(filled) >= len(header.fields) and not is_prose:
        raise ValueError(f"{place} looks like a record, but is above the header")


def check_cells(place: str, row: Sequence[str], width: int, delimiter: str) -> None:
    if len(row) != width:  # Which cell is which would be a guess.
        raise ValueError(
            f"{place} does not have the header's {width} cells, but {len(row)}. A cell"
            f" that holds {delimiter!r} or a line break must be in quotes"
        )
    if delimiter == "\t":  # Some programs never quote in TSV, so two stray quotes can pair up.
        lines = "\t".join(row).split("\n")
        if len(lines) > 1 and all(line.count("\t") == width - 1 for line in lines):
            raise ValueError(f"{place} has a quote that seems to swallow the next row")


def without_footer(
    rows: Iterator[tuple[str, list[str]]], width: int, notes: list[str]
) -> Iterator[tuple[str, list[str]]]:
    """The rows, less the empty ones and any lines of prose at the end of a report."""
    footer: list[tuple[str, list[str]]] = []
    after_gap = False
    for place, row in rows:
        filled = [at for at, cell in enumerate(row) if cell.strip()]
        # Straight after a record, a short row is more likely the rest of a cell without quotes.
        may_begin = after_gap or (len(row) == width and " " in row[0].strip())
        if filled == [0] and (footer or may_begin) and len(footer) < MAX_ROWS_ABOVE_HEADER:
            footer.append((place, row))
        elif filled:
            yield from [*footer, (place, row)]
            footer = []
        after_gap = not filled
    if footer:
        place, row = footer[0]
        notes.append(f"Its end was left out as a footer, from {place}: {brief(''.join(row))}.")


def body_rows(
    lines: Iterator[str], delimiter: str, number: int, line: int
) -> Iterator[tuple[str, list[str]]]:
    """The rows after the header, in which nothing but spaces may follow a closing quote."""
    reader = partial(csv.reader, delimiter=delimiter, skipinitialspace=True)
    # Only a strict reader notices a stray quote, but it refuses spaces after a closing one. So it
    # checks a copy without those spaces, and a lenient reader gives the cells.
    lines, copies = tee(lines)
    unpadded = map(partial(re.compile(f'" +(?=[{re.escape(delimiter)}\r\n]|$)').sub, '"'), copies)
    checked = numbered_rows(reader(unpadded, strict=True), number, line)
    rows = numbered_rows(reader(lines), number, line)
    for (place, _), (_, row) in zip(checked, rows, strict=True):
        yield place, row


def csv_records(
    text: io.TextIOWrapper, start: str, columns: Columns, notes: list[str]
) -> Iterator[Record]:
    csv.field_size_limit(MAX_CELL)
    delimiter, number = find_header(start, columns)
    lines = chain([text.readline().lstrip("\ufeff")], text)
    top = csv.reader(lines, delimiter=delimiter)  # A title may be quoted in any way it likes.
    *titles, (place, names) = islice(numbered_rows(top), number)
    header = columns.header(tuple(names))
    columns.require(place, header)
    for place, row in titles:
        check_title(place, row, header)
    rows = body_rows(lines, delimiter, number, top.line_num)
    id_names = {column_key(str(name)) for name in columns.names["id"]}
    for place, row in without_footer(rows, len(names), notes):
        check_cells(place, row, len(names), delimiter)
        maybe_header = max(map(len, row)) <= 100 and not id_names.isdisjoint(map(column_key, row))
        if not maybe_header or len(columns.header(tuple(row)).fields) < len(header.fields):
            yield Record(place, header, row)
        elif list(map(column_key, row)) != list(map(column_key, names)):  # A repeat is skipped.
            raise ValueError(f"{place} is a second header, unlike the first. Import each apart")
