"""Tables in and out: CSV or JSON becomes records, and rows become text, CSV, JSON or Markdown.

    layout = Layout({"id": ("order id", "id"), "item": ("item", "product")})
    for record in Table("orders.csv", layout):
        print(record.place, record.text("id"), record.text("item"))

A file's bytes are held once, and its records are made one at a time. Trouble with a file is a
ValueError that names the place and the cause.

Part of coffee-agents. SPDX-License-Identifier: Apache-2.0
"""

import codecs
import csv
import io
import json
import re
import struct
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Generator, Iterator, Mapping, Sequence
from functools import lru_cache, partial
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any, NamedTuple

from dict_machine.text import markdown_text, say_table
from ledger import brief, printable, say, say_json, shorten

__all__ = ["Layout", "Record", "Table", "show_rows", "show_totals"]

MAX_FILE_BYTES = 500_000_000
MAX_CELL = 4_000_000  # characters
MAX_ROWS_ABOVE_HEADER = 100
WINDOW = 500_000  # The characters that are decoded at a time.

JsonObject = dict[str, Any]


# ---- Records -------------------------------------------------------------------------------------


class Layout(NamedTuple):
    """What to look for in a file. Names match whatever their case, spaces and punctuation."""

    # For each field, its column's names, the best first. One with a capital must match as written.
    columns: Mapping[str, Sequence[str]]
    optional: Collection[str] = ()  # The fields that a file may lack.
    noun: str = ""  # A word that may stand before any name: with "order", "Order ID" is "id".
    # For each mark, the best first: the columns that give it, and the pattern that they match.
    marks: Mapping[str, Mapping[str, str]] = {}
    wrappers: Collection[str] = ()  # The keys under which an API's page has its records.
    flatten: Callable[[JsonObject], JsonObject] = dict  # From a JSON record to its columns.


class Header(NamedTuple):
    """Where a layout's columns stand among some names."""

    names: tuple[str, ...]
    places: dict[str, list[list[int]]]  # For each field that is there, and each of its names.
    marks: list[tuple[str, int, re.Pattern[str]]]


@lru_cache(maxsize=10_000)
def column_key(name: str, noun: str = "") -> str:
    """So that "Order ID", "order_id" and, if "order" is the noun, "id" are one name."""
    key = re.sub(r"[^\w#]|_", "", name.casefold())
    return key.removeprefix(noun) or key or name.strip()


def header_from(layout: Layout, names: tuple[str, ...]) -> Header:
    exact: dict[str, list[int]] = {}
    loose: dict[str, list[int]] = {}
    for at, name in enumerate(names):
        exact.setdefault(name.strip(), []).append(at)
        for key in {column_key(name), column_key(name, layout.noun)}:
            loose.setdefault(key, []).append(at)

    def places_of(choices: Sequence[str]) -> list[list[int]]:
        if len(choices) == 1:  # What a person names may differ from its neighbour only in case.
            found = [exact.get(choices[0]) or loose.get(column_key(choices[0], layout.noun))]
        else:
            found = [exact.get(c) if c != c.lower() else loose.get(column_key(c)) for c in choices]
        return list(filter(None, found))

    places = {field: places_of(choices) for field, choices in layout.columns.items()}
    marks = [
        (mark, at, re.compile(pattern, re.IGNORECASE))
        for mark, patterns in layout.marks.items()
        for column, pattern in patterns.items()
        for at in loose.get(column_key(column), [])
    ]
    return Header(names, {field: found for field, found in places.items() if found}, marks)


def rich_text(node: Any) -> str:
    """The words of a rich-text document, with each of its blocks on a line."""
    if not isinstance(node, dict):
        return ""
    kind, children, about = node.get("type"), node.get("content"), node.get("attrs")
    about = about if isinstance(about, dict) else {}
    if isinstance(children, list):
        text = "".join(map(rich_text, children)).strip("\n")
        if kind in ("tableCell", "tableHeader"):
            return f"{text}\t"
        return f"- {text}\n" if kind == "listItem" else f"{text.rstrip()}\n"
    if kind == "hardBreak":
        return "\n"
    shown = node.get("text") or about.get("text") or about.get("shortName") or about.get("url")
    return str(shown or "") + ("\n" if kind in ("blockCard", "embedCard") else "")


def shown_value(value: Any) -> Any:
    """The text of the two kinds of object that APIs send in place of text."""
    if not isinstance(value, dict):
        return value
    return rich_text(value) if value.get("type") == "doc" else value.get("display_value", value)


def labels_of(value: Any) -> list[str]:
    """What a cell says, where it may be a flag or an object that has a name."""
    if not isinstance(value, dict):
        return [] if value is None else [str(value).strip()]
    parts = map(value.get, ("name", "type", "display_value", "statusCategory", "key"))
    return ["true", *chain.from_iterable(map(labels_of, parts))]


class Record(NamedTuple):
    place: str  # such as "row 7 (line 9)"
    header: Header
    values: Sequence[Any]

    def mark(self) -> str | None:
        """The first of the layout's marks that it has."""
        for mark, at, pattern in self.header.marks:
            if any(map(pattern.fullmatch, labels_of(self.values[at]))):
                return mark
        return None

    def positions(self, field: str) -> list[int]:
        """Where its best column for a field stands: usually once, but maybe not or often."""
        for places in self.header.places.get(field, []):
            if filled := [at for at in places if self.values[at] is not None]:
                return filled
        return []

    def text(self, field: str) -> str:
        """A field, trimmed and with plain line endings. It is empty if there is none."""
        text = ""
        for at in self.positions(field):
            if not isinstance(value := shown_value(self.values[at]), str):
                raise ValueError(f"{self.place} has something other than text as its {field}")
            value = value.replace("\r\n", "\n").replace("\r", "\n").strip()
            if text and value and value != text:
                raise ValueError(f"{self.place} has several {field} columns, and they differ")
            text = text or value
        if len(text) > MAX_CELL:
            raise ValueError(f"{self.place} has over {MAX_CELL:,} characters in its {field}")
        if not text.isascii() and re.search("[\ud800-\udfff]", text):
            half = "a lone surrogate, which is half a character,"
            raise ValueError(f"{self.place} has {half} in its {field}")
        return text


class Table:
    """The records in a file, or in standard input for "-". They can be gone through again.

    After a pass, `columns` names those that were used, and `notes` says what a person should know.
    """

    def __init__(self, source: str, layout: Layout, encoding: str | None = None) -> None:
        self.source, self.layout, self.data = source, layout, file_bytes(source)
        self.encoding = chosen_encoding(self.data, encoding)
        self.header = lru_cache(maxsize=1000)(partial(header_from, layout))
        self.columns: dict[str, str] = {}  # column: field
        self.notes: list[str] = []
        self.seen = defaultdict[bytes, bytearray](bytearray)

    def __iter__(self) -> Iterator[Record]:
        self.columns, self.notes = {}, []
        self.seen.clear()
        try:
            start = self.open().read(2 * WINDOW).lstrip("\ufeff")
            if not start.strip():
                raise ValueError("it is empty")
            named_json = self.source.lower().endswith((".json", ".jsonl"))
            is_json = named_json or re.match(r'\s*(\{\s*["}]|\[\s*[]{["])', start)
            header = None
            for record in JsonRecords(self) if is_json else csv_records(self, start):
                if record.header is not header:
                    header = record.header
                    for field, places in header.places.items():
                        [at, *_] = record.positions(field) or places[0]
                        self.columns[header.names[at].strip()] = field
                yield record
        except UnicodeError:
            both = zip_longest(self.open("ignore"), self.open("replace"))
            line = next((number for number, (one, other) in enumerate(both, 1) if one != other), 1)
            advice = "Save it as UTF-8, or give --encoding"
            raise ValueError(f"line {line} is not {self.encoding}. {advice}") from None
        for field in self.layout.optional if self.columns else []:
            if field not in self.columns.values():
                self.notes.append(f"It has no {field}. If it should, give --{field}-column.")

    def repeats(self, record: Record, field: str, content: tuple[object, ...]) -> bool:
        """Whether this pass has met its field's value before, which must be with this content."""
        name = record.text(field)
        # Packed hashes take 16 bytes a record. A dict would take more than a short row does.
        hashes = struct.pack("qq", hash(name), hash(content))
        bucket = self.seen[hashes[:2]]
        if hashes[:8] not in bucket:
            bucket += hashes
            return False
        if hashes in bucket:
            return True
        first = next(earlier.place for earlier in self if earlier.text(field) == name)
        raise ValueError(f"{record.place} repeats the {field} {name!r} of {first}, but differs")

    def open(self, errors: str = "strict") -> io.TextIOWrapper:
        return io.TextIOWrapper(io.BytesIO(self.data), self.encoding, errors, newline="")

    def require(self, place: str, header: Header) -> None:
        """Make sure of a column for each field that is not optional."""
        for field, choices in self.layout.columns.items():
            if field not in header.places and field not in self.layout.optional:
                raise ValueError(
                    f"{place} has no {field} column ({', '.join(choices)}), only"
                    f" {brief(header.names[:100], 500)}. Name one with --{field}-column"
                )


# ---- Bytes to text -------------------------------------------------------------------------------


def file_bytes(source: str) -> bytes:
    held = io.BytesIO()
    with sys.stdin.buffer if source == "-" else Path(source).open("rb") as file:
        while held.write(file.read(WINDOW)):  # To ask for the limit at once would reserve it all.
            if held.tell() > MAX_FILE_BYTES:
                raise ValueError(f"it has over {MAX_FILE_BYTES:,} bytes. Split it")
    data = held.getvalue()
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise ValueError("it is a workbook or an archive. Save it as CSV, or unpack it")
    return data


def chosen_encoding(data: bytes, given: str | None) -> str:
    detected = json.detect_encoding(data)
    if not given:
        return utf8_or_western(data) if detected == "utf-8" else detected.removesuffix("-sig")
    try:
        io.TextIOWrapper(io.BytesIO(), given)
    except LookupError:
        raise ValueError(f"there is no text encoding '{given}'") from None
    name = codecs.lookup(given).name  # Without a mark, "utf-16" does not say which byte is first.
    return f"{name}-le" if name in ("utf-16", "utf-32") and name != detected else given


def utf8_or_western(data: bytes) -> str:
    def holds(pattern: str) -> bool:
        text = io.TextIOWrapper(io.BytesIO(data), "utf-8", "surrogateescape")
        return any(re.search(pattern, part) for part in iter(partial(text.read, WINDOW), ""))

    # Western text can spell one odd UTF-8 character by chance, but hardly a common one, or two.
    sound_utf8 = "[\x80-\u017f\u2000-\u27ff\ufeff-\U0001ffff]|[\u0180-\ud7ff]{2}"
    if data.isascii() or holds(sound_utf8) or not holds("[\udc80-\udcff]"):
        return "utf-8"
    if word := re.search(rb"[\xc0-\xff]{4}", data):
        line = data.count(b"\n", 0, word.start()) + 1
        raise ValueError(f"line {line} is neither UTF-8 nor Western text. Give --encoding")
    return "windows-1252"


# ---- CSV -----------------------------------------------------------------------------------------


def numbered_rows(reader: Any, number: int = 0, line: int = 0) -> Iterator[tuple[str, list[str]]]:
    """Each row, and its place as a spreadsheet and an editor count it. Both counts go on."""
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


def find_header(table: Table, start: str) -> tuple[str, int]:
    """The delimiter, and the number of the first row that names two of the fields, or more."""
    declared = re.match(r'"?sep=([^\r\n"])', start, re.IGNORECASE)
    ranks = {}
    for delimiter in declared[1] if declared else ",;\t|":
        reader = csv.reader(io.StringIO(start, newline=""), delimiter=delimiter)
        for number, row in enumerate(islice(reader, MAX_ROWS_ABOVE_HEADER + 1), 1):
            named = len(table.header(tuple(cell[:100] for cell in row[:10_000])).places)
            # Failing that, the likeliest row, so that the error is about the right one.
            ranks[delimiter, number] = min(named, 2), any(row[1:]), -number, named, len(row)
    return max(ranks, key=ranks.__getitem__)


def check_title(place: str, row: Sequence[str], header: Header) -> None:
    filled = [cell for cell in row if cell.strip()]
    is_prose = all(cell.startswith(" ") for cell in filled[1:])
    if len(row) == len(header.names) and len(filled) >= len(header.places) and not is_prose:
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
    """The rows that hold something, but for the lines of prose with which a report ends."""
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


def csv_records(table: Table, start: str) -> Iterator[Record]:
    csv.field_size_limit(MAX_CELL)
    delimiter, number = find_header(table, start)
    text = table.open()
    lines = chain([text.readline().lstrip("\ufeff")], text)
    top = csv.reader(lines, delimiter=delimiter)  # A title may be quoted in any way it likes.
    *titles, (place, names) = islice(numbered_rows(top), number)
    header = table.header(tuple(names))
    table.require(place, header)
    for place, row in titles:
        check_title(place, row, header)
    rest = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    rows = numbered_rows(rest, number, top.line_num)
    keys = partial(column_key, noun=table.layout.noun)
    first_names = set(map(keys, next(iter(table.layout.columns.values()))))
    for place, row in without_footer(rows, len(names), table.notes):
        check_cells(place, row, len(names), delimiter)
        maybe_header = max(map(len, row)) <= 100 and not first_names.isdisjoint(map(keys, row))
        if not maybe_header or len(table.header(tuple(row)).places) < len(header.places):
            yield Record(place, header, row)
        elif list(map(keys, row)) != list(map(keys, names)):  # Exports get joined.
            raise ValueError(f"{place} is a second header, unlike the first. Import each apart")


# ---- JSON ----------------------------------------------------------------------------------------

TOO_LONG = object()  # In place of a list or an object that must be read a member at a time.
NEXT_MARK = re.compile(r"[^\s\ufeff]")


def without_contradictions(pairs: list[tuple[str, Any]]) -> JsonObject:
    members = dict(pairs)
    for name, value in pairs if len(members) < len(pairs) else []:
        if members[name] != value:
            raise ValueError(f"has two values for {brief(name)}")
    return members


class JsonWindow:
    """A stretch of JSON that moves along a file. All of it, parsed, could take ten times more."""

    decoder = json.JSONDecoder(  # Numbers keep all their digits.
        parse_int=str,
        parse_float=lambda digits: digits.removesuffix(".0"),
        object_pairs_hook=without_contradictions,
    )

    def __init__(self, file: io.TextIOWrapper) -> None:
        self.file, self.text, self.at, self.ended = file, "", 0, False
        self.counted, self.lines = 0, 1

    def line(self) -> int:
        self.lines += self.text.count("\n", self.counted, self.at)
        self.counted = self.at
        return self.lines

    def read_on(self) -> None:
        self.line()
        more = self.file.read(max(WINDOW, len(self.text) - self.at))
        self.text, self.at, self.counted, self.ended = self.text[self.at :] + more, 0, 0, not more

    def peek(self) -> str:
        """The next mark, with a window's worth of text behind it, or "" at the end."""
        while True:
            found = NEXT_MARK.search(self.text, self.at)
            self.at = found.start() if found else len(self.text)
            if self.ended or len(self.text) - self.at >= WINDOW:
                return found[0] if found else ""
            self.read_on()

    def take(self, *marks: str) -> str:
        if (mark := self.peek()) not in marks:
            raise json.JSONDecodeError(f"Expecting '{marks[0]}'", self.text, self.at)
        self.at += 1
        return mark

    def value(self, whole: bool = False) -> Any:
        """The next value. Unless it must be whole, it may be TOO_LONG, and is then not yet read."""
        mark = self.peek()
        while True:
            try:
                value, self.at = self.decoder.raw_decode(self.text, self.at)
                return value
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 20
                if self.ended or not cut_off:
                    raise
            if mark in "[{" and not whole:
                return TOO_LONG
            self.read_on()

    def members(self) -> Iterator[str | None]:
        """Stop before each value of a list or an object, with its name if it has one."""
        closer = "]" if self.take("[", "{") == "[" else "}"
        if self.peek() == closer:
            self.take(closer)
            return
        while True:
            name = None
            if closer == "}":
                name = self.value() if self.peek() == '"' else self.take('"')
                self.take(":")
            yield name
            if self.take(",", closer) == closer:
                return


class JsonRecords:
    """The records among JSON values: alone, in lists, or in an API's pages, however nested."""

    def __init__(self, table: Table) -> None:
        self.table, self.window = table, JsonWindow(table.open())
        self.wrappers = table.layout.wrappers
        self.last_page: JsonObject = {}

    def __iter__(self) -> Iterator[Record]:
        count, first_place, every_name = 0, "", dict[str, None]()
        for place, item in self.placed_items():
            if not isinstance(item, dict):
                raise ValueError(f"{place} is not an object, but {brief(item)}")
            item = self.table.layout.flatten(item)
            header = self.table.header(tuple(item))
            if not header.places:
                self.table.require(place, header)
            count, first_place = count + 1, first_place or place
            if len(every_name) < 10_000:
                every_name |= dict.fromkeys(item)
            yield Record(place, header, list(item.values()))
        if count:  # Only now, because some exports leave out a key whose value is empty.
            self.table.require(first_place, self.table.header(tuple(every_name)))
        if more_pages_follow(dict(self.paging(self.last_page)), count):
            self.table.notes.append("It says that more pages follow. Import those too.")

    def placed_items(self) -> Iterator[tuple[str, Any]]:
        while self.window.peek():
            line = self.window.line()
            where = f" (of the list at line {line})" if line > 1 else ""
            try:
                value = self.window.value()
                for number, item in enumerate(self.items_in(value), 1):
                    yield f"line {line}" if item is value else f"row {number}{where}", item
            except json.JSONDecodeError as error:
                self.window.at = error.pos
                begun = f", in the value from line {line}" if line != self.window.line() else ""
                cause = f"is not JSON{begun}: {error.msg}"
                raise ValueError(f"line {self.window.line()} {cause}") from None
            except RecursionError:
                raise ValueError(f"the value at line {line} is nested too deeply") from None
            except UnicodeError:
                raise
            except ValueError as error:
                raise ValueError(f"the value at line {line} {error}") from None

    def wraps(self, name: str | None, value: Any) -> bool:
        return name in self.wrappers and isinstance(value, list | dict)

    def fields_of(self, value: JsonObject) -> set[str]:
        own = tuple(name for name in value if not self.wraps(name, value[name]))
        return set(self.table.header(own).places)

    def is_record(self, value: JsonObject) -> bool:
        """Whether it has the first field and another. A page may have an id, or a title."""
        fields = self.fields_of(value)
        return len(fields) > 1 and next(iter(self.table.layout.columns)) in fields

    def items_in(self, value: Any) -> Iterator[Any]:
        if value is TOO_LONG:
            value = yield from self.items_streamed()
        if isinstance(value, list):
            for item in value:
                yield from self.items_in(item)
        elif isinstance(value, dict) and not self.is_record(value):
            parts = {name: part for name, part in value.items() if self.wraps(name, part)}
            yield from self.items_wrapped(parts) if parts else [value]
            self.last_page = value
        else:
            yield value

    def items_wrapped(self, parts: JsonObject) -> Iterator[Any]:
        """Inside a wrapper, any object may lead on to the next, as in data.team.issues.nodes."""
        for name, part in parts.items():
            if self.wraps(name, part) and (
                isinstance(part, list) or self.fields_of(part) - set(self.table.layout.optional)
            ):
                yield from self.items_in(part)
            elif isinstance(part, dict):
                yield from self.items_wrapped(part)

    def items_streamed(self, wrapped: bool = False) -> Generator[Any, None, Any]:
        """The items in the long lists of a value that is too long. It returns what is left."""
        window = self.window
        if window.peek() == "[":
            for _ in window.members():
                yield from self.items_in(window.value())
            return []
        left: list[tuple[Any, Any]] = []
        for name in window.members():
            if (value := window.value()) is TOO_LONG:
                is_list = window.peek() == "["
                leads_on = name in self.wrappers or (wrapped and not is_list)
                if leads_on and (wrapped or not self.is_record(dict(left))):
                    value = yield from self.items_streamed(wrapped=True)
                elif is_list and not wrapped:  # No field is a list, so it need not be kept.
                    value = [None for _ in window.members() if window.value(whole=True)]
                else:
                    value = window.value(whole=True)
            left.append((name, value))
        return without_contradictions(left)

    def paging(self, page: JsonObject) -> Iterator[tuple[str, Any]]:
        """All that a page says about itself, at any depth."""
        for name, value in page.items():
            yield column_key(name), value
            if isinstance(value, dict) and not (name in self.wrappers and self.is_record(value)):
                yield from self.paging(value)


def more_pages_follow(page: JsonObject, count: int) -> bool:
    """A flag is surest, since the last page may have a link too. A total is the least sure."""
    flags = dict.fromkeys(["hasmore", "hasnextpage"], True)
    flags |= dict.fromkeys(["islast", "islastpage", "endofstream", "done"], False)
    for name, if_more in flags.items():
        if isinstance(page.get(name), bool):
            return page[name] is if_more
    for name in "next", "nextpage", "nextpagetoken":
        if name in page:
            return bool(page[name])
    numbers = {name: int(n) for name, n in page.items() if re.fullmatch("[0-9]{1,18}", str(n)[:19])}
    total = max(numbers.get(name, 0) for name in ("total", "totalcount", "count"))
    return total > numbers.get("startat", 0) + count


# ---- Tables out ----------------------------------------------------------------------------------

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
        csv.writer(sheet).writerows(
            [names, *([spreadsheet_cell(row[name]) for name in names] for row in rows)]
        )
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
    """Print how many rows there are, and how many have each value in those columns."""
    counts = [("all", None, len(rows))] if rows else []
    for name in names:
        values = Counter(row[name] for row in rows if row[name])
        counts += [(name, value, number) for value, number in values.most_common()]
    block = "\u2588" if "utf" in sys.stdout.encoding.lower() else "#"
    totals = [
        {"by": name, "value": value, unit: number, "percent": round(100 * number / len(rows))}
        | {"bar": block * max(1, round(BAR_WIDTH * number / len(rows)))}
        for name, value, number in counts
    ]
    for_people = ["bar"] if form in ("text", "markdown") else []
    show_rows(["by", "value", unit, "percent", *for_people], totals, form)
