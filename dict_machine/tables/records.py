"""What to look for in a file, where its columns stand, and one record of it."""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from dict_machine.tables.cells import labels_in, shown_value, signs_in
from ledger import brief

MAX_CELL = 4_000_000  # characters
WINDOW = 500_000  # The characters that are decoded at a time.

JsonObject = dict[str, Any]
ColumnNames = Sequence[str | re.Pattern[str]]


class Layout(NamedTuple):
    """What to look for in a file. Names match whatever their case, spaces and punctuation.

    A pattern for a name is matched against its `column_key`.
    """

    # For each field, its column's names, the best first. One with a capital must match as written.
    columns: Mapping[str, ColumnNames]
    optional: Collection[str] = ()  # The fields that a file may lack.
    noun: str = ""  # A word that may stand before any name: with "order", "Order ID" is "id".
    # Each mark, the best first, with patterns for a column's name (or "<field>") and its value.
    marks: Sequence[tuple[str, str, str]] = ()
    wrappers: Collection[str] = ()  # The keys under which an API's page has its records.
    flatten: Callable[[JsonObject], JsonObject] = dict  # From a JSON record to its columns.
    details: Collection[str] = ()  # The fields that are no sign of a header or of a record.


class Header(NamedTuple):
    """Where a layout's columns stand among some names."""

    names: tuple[str, ...]
    places: dict[str, list[list[int]]]  # For each field that is there, and each of its names.
    fields: set[str]  # Those fields, without the layout's details.
    marks: list[tuple[str, int, re.Pattern[str]]]


HeaderOf = Callable[[tuple[str, ...]], Header]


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

    def matching(pattern: str | re.Pattern[str]) -> list[int]:
        return sorted({at for key in loose if re.fullmatch(pattern, key) for at in loose[key]})

    def places_of(choice: str | re.Pattern[str], is_only: bool) -> list[int] | None:
        if not isinstance(choice, str):
            return matching(choice)
        if is_only:  # What a person names may differ from its neighbour only in case.
            return exact.get(choice) or loose.get(column_key(choice, layout.noun))
        return exact.get(choice) if choice != choice.lower() else loose.get(column_key(choice))

    places = {}
    for field, choices in layout.columns.items():
        if found := list(filter(None, (places_of(c, len(choices) == 1) for c in choices))):
            places[field] = found
    loose |= {f"<{field}>": [at for same in places[field] for at in same] for field in places}
    marks = [
        (mark, at, re.compile(value, re.IGNORECASE))
        for mark, column, value in layout.marks
        for at in matching(column)
    ]
    return Header(names, places, set(places) - set(layout.details), marks)


def require_columns(layout: Layout, place: str, header: Header) -> None:
    """Make sure of a column for each field that is not optional."""
    for field, choices in layout.columns.items():
        if field not in header.places and field not in layout.optional:
            names = ", ".join(choice for choice in choices if isinstance(choice, str))
            advice = f". Name one with --{field}-column" if len(choices) > 1 else ""
            raise ValueError(
                f"{place} has no {field} column ({names}), only"
                f" {brief(header.names[:100], 500)}{advice}"
            )


class Record(NamedTuple):
    place: str  # such as "row 7 (line 9)"
    header: Header
    values: Sequence[Any]

    def mark(self) -> str | None:
        """The first of the layout's marks that it has."""
        for mark, at, pattern in self.header.marks:
            if any(map(pattern.fullmatch, signs_in(self.values[at]))):
                return mark
        return None

    def positions(self, field: str) -> list[int]:
        """Where its best column for a field stands: usually once, but maybe not or often."""
        for places in self.header.places.get(field, []):
            if filled := [at for at in places if self.values[at] is not None]:
                return filled
        return []

    def column(self, field: str) -> str:
        """The name of a field's best column, as the file spells it."""
        [at, *_] = self.positions(field) or self.header.places[field][0]
        return self.header.names[at].strip()

    def labels(self, field: str) -> list[str]:
        """What a field says, where it may be a list, an object or a column that is repeated."""
        cells = [self.values[at] for at in self.positions(field)]
        return list(filter(None, labels_in(cells)))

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
