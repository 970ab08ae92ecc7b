"""The records in a JSON file. The json module reads each value that fits in a window of text."""

import io
import json
import re
from collections.abc import Generator, Iterator
from typing import Any

from dict_machine.tables.records import (
    WINDOW,
    HeaderOf,
    JsonObject,
    Layout,
    Record,
    column_key,
    require_columns,
)
from ledger import brief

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

    def __init__(
        self, file: io.TextIOWrapper, layout: Layout, header_of: HeaderOf, notes: list[str]
    ) -> None:
        self.window, self.layout, self.header_of = JsonWindow(file), layout, header_of
        self.notes = notes
        self.last_page: JsonObject = {}
        self.has_list = False

    def __iter__(self) -> Iterator[Record]:
        count, first_place, every_name = 0, "", dict[str, None]()
        for place, item in self.placed_items():
            if not isinstance(item, dict):
                raise ValueError(f"{place} is not an object, but {brief(item)}")
            item = self.layout.flatten(item)
            header = self.header_of(tuple(item))
            if not header.fields:
                require_columns(self.layout, place, header)
            count, first_place = count + 1, first_place or place
            if len(every_name) < 10_000:
                every_name |= dict.fromkeys(item)
            yield Record(place, header, list(item.values()))
        if count:  # Only now, because some exports leave out a key whose value is empty.
            require_columns(self.layout, first_place, self.header_of(tuple(every_name)))
        elif not self.has_list:
            raise ValueError(f"it has no list of records, only {brief(self.last_page, 300)}")
        if more_pages_follow(dict(self.paging(self.last_page)), count):
            self.notes.append("It says that more pages follow. Import those too.")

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
        return name in self.layout.wrappers and isinstance(value, list | dict)

    def fields_of(self, value: JsonObject) -> set[str]:
        own = tuple(name for name in value if not self.wraps(name, value[name]))
        return self.header_of(own).fields

    def is_record(self, value: JsonObject) -> bool:
        """Whether it has the first field and another. A page may have an id, or a title."""
        fields = self.fields_of(value)
        return len(fields) > 1 and next(iter(self.layout.columns)) in fields

    def items_in(self, value: Any) -> Iterator[Any]:
        if value is TOO_LONG:
            value = yield from self.items_streamed()
        if isinstance(value, list):
            self.has_list = True
            for item in value:
                yield from self.items_in(item)
        elif isinstance(value, dict) and not self.is_record(value):
            parts = {name: part for name, part in value.items() if self.wraps(name, part)}
            if is_error_reply(value, has_data=bool(parts) or len(self.fields_of(value)) > 1):
                reply = {name: value[name] for name in value if name not in parts}
                raise ValueError(f"is an API's error: {brief(reply, 300)}")
            yield from self.items_wrapped(parts) if parts else [value]
            self.last_page = value
        else:
            yield value

    def items_wrapped(self, parts: JsonObject) -> Iterator[Any]:
        """Inside a wrapper, any object may lead on to the next, as in data.team.issues.nodes."""
        for name, part in parts.items():
            if self.wraps(name, part) and (
                isinstance(part, list) or self.fields_of(part) - set(self.layout.optional)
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
                leads_on = name in self.layout.wrappers or (wrapped and not is_list)
                if leads_on and (wrapped or not self.is_record(dict(left))):
                    value = yield from self.items_streamed(wrapped=True)
                elif is_list and not (
                    wrapped or self.fields_of(dict(left))
                ):  # A page's other lists.
                    value = [None for _ in window.members() if window.value(whole=True)]
                else:
                    value = window.value(whole=True)
            left.append((name, value))
        return without_contradictions(left)

    def paging(self, page: JsonObject) -> Iterator[tuple[str, Any]]:
        """All that a page says about itself, at any depth."""
        for name, value in page.items():
            yield column_key(name), value
            if isinstance(value, dict) and not (
                name in self.layout.wrappers and self.is_record(value)
            ):
                yield from self.paging(value)


def is_error_reply(page: JsonObject, has_data: bool) -> bool:
    if any(map(page.get, ("error", "errors", "errorCode", "errorMessages"))):
        return True
    return page.get("success") is False or ("message" in page and not has_data)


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
