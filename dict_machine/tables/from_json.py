"""The records in a JSON file: alone, in lists, or in an API's pages, however nested or joined."""

import json
import re
from collections.abc import Iterator
from typing import Any

from dict_machine.tables.records import Columns, JsonObject, Record, column_key
from dict_machine.text import brief

WRAPPERS = {  # The keys under which an API's page has its records.
    *("tickets", "ticket", "issues", "results", "result", "records", "items", "values", "value"),
    *("data", "nodes", "edges", "node"),  # GraphQL
}


def refuse_conflicting_keys(pairs: list[tuple[str, Any]]) -> JsonObject:
    members = dict(pairs)
    for name, value in pairs if len(members) < len(pairs) else []:
        if members[name] != value:
            raise ValueError(f"has two values for {brief(name)}")
    return members


EXPORT_DECODER = json.JSONDecoder(  # Numbers keep all their digits.
    parse_int=str,
    parse_float=lambda digits: digits.removesuffix(".0"),
    object_pairs_hook=refuse_conflicting_keys,
)
VALUE_START = re.compile(r"[^\s\ufeff]")


def flatten_record(item: JsonObject, id_is_named: bool) -> JsonObject:
    """A JSON record as columns. Jira, Azure Boards and HubSpot nest theirs."""
    unseen = []  # Internal ids to drop: people know an issue by its key, identifier or number.
    if "key" in item and isinstance(item.get("fields"), dict):
        unseen = ["id"]
    elif "title" in item and item.get("identifier"):
        unseen = ["id", "number"]
    elif "title" in item and "number" in item:
        unseen = ["id"]
    elif "subject" in item and "id" in item and item.get("number"):  # Help Scout
        item = item | {"ticket number": item["number"]}
    for nest in map(item.get, ("fields", "properties", "requestFieldValues")):
        if isinstance(nest, list):
            nest = {str(f.get("fieldId")): f.get("value") for f in nest if isinstance(f, dict)}
        if isinstance(nest, dict) and "subject" not in item:
            item = nest | item
    return {name: item[name] for name in item if id_is_named or name not in unseen}


def is_wrapper(name: str, value: Any) -> bool:
    return name in WRAPPERS and isinstance(value, list | dict)


class JsonRecords:
    def __init__(self, text: str, columns: Columns, notes: list[str]) -> None:
        self.text, self.columns, self.notes = text, columns, notes
        self.last_page: JsonObject = {}
        self.has_list = False

    def __iter__(self) -> Iterator[Record]:
        count, first_place, every_name = 0, "", dict[str, None]()
        for place, item in self.items_with_places():
            if not isinstance(item, dict):
                raise ValueError(f"{place} is not an object, but {brief(item)}")
            item = flatten_record(item, "id" in self.columns.named)
            header = self.columns.header(tuple(item))
            if not header.fields:
                self.columns.require(place, header)
            count, first_place = count + 1, first_place or place
            if len(every_name) < 10_000:
                every_name |= dict.fromkeys(item)
            yield Record(place, header, list(item.values()))
        if count:  # Only now, because some exports leave out a key whose value is empty.
            self.columns.require(first_place, self.columns.header(tuple(every_name)))
        elif not self.has_list:
            raise ValueError(f"it has no list of records, only {brief(self.last_page, 300)}")
        if more_pages_follow(dict(self.page_facts(self.last_page)), count):
            self.notes.append("It says that more pages follow. Import those too.")

    def items_with_places(self) -> Iterator[tuple[str, Any]]:
        line, start, end = 1, 0, 0
        while found := VALUE_START.search(self.text, end):
            line += self.text.count("\n", start, found.start())
            start = found.start()
            where = f" (of the list at line {line})" if line > 1 else ""
            try:
                value, end = EXPORT_DECODER.raw_decode(self.text, start)
                for number, item in enumerate(self.find_items(value), 1):
                    yield f"line {line}" if item is value else f"row {number}{where}", item
            except json.JSONDecodeError as error:
                begun = f", in the value from line {line}" if line != error.lineno else ""
                raise ValueError(f"line {error.lineno} is not JSON{begun}: {error.msg}") from None
            except RecursionError:
                raise ValueError(f"the value at line {line} is nested too deeply") from None
            except ValueError as error:
                raise ValueError(f"the value at line {line} {error}") from None

    def own_fields(self, value: JsonObject) -> set[str]:
        own = tuple(name for name in value if not is_wrapper(name, value[name]))
        return self.columns.header(own).fields

    def is_record(self, value: JsonObject) -> bool:
        """Whether it has an id and another field. A page may have an id, or a title."""
        return self.own_fields(value) > {"id"}

    def find_items(self, value: Any) -> Iterator[Any]:
        if isinstance(value, list):
            self.has_list = True
            for item in value:
                yield from self.find_items(item)
        elif isinstance(value, dict) and not self.is_record(value):
            parts = {name: part for name, part in value.items() if is_wrapper(name, part)}
            if is_error_reply(value, has_data=bool(parts) or len(self.own_fields(value)) > 1):
                reply = {name: value[name] for name in value if name not in parts}
                raise ValueError(f"is an API's error: {brief(reply, 300)}")
            yield from self.unwrap_items(parts) if parts else [value]
            self.last_page = value
        else:
            yield value

    def unwrap_items(self, parts: JsonObject) -> Iterator[Any]:
        """Inside a wrapper, any object may lead on to the next, as in data.team.issues.nodes."""
        for name, part in parts.items():
            if is_wrapper(name, part) and (type(part) is list or self.own_fields(part) - {"body"}):
                yield from self.find_items(part)
            elif isinstance(part, dict):
                yield from self.unwrap_items(part)

    def page_facts(self, page: JsonObject) -> Iterator[tuple[str, Any]]:
        """All that a page says about itself, at any depth."""
        for name, value in page.items():
            yield column_key(name, ""), value
            if isinstance(value, dict) and not (name in WRAPPERS and self.is_record(value)):
                yield from self.page_facts(value)


def is_error_reply(page: JsonObject, has_data: bool) -> bool:
    if any(map(page.get, ("error", "errors", "errorCode", "errorMessages"))):
        return True
    return page.get("success") is False or ("message" in page and not has_data)


def more_pages_follow(page: JsonObject, count: int) -> bool:
    """Trust a flag first, since the last page may have a link too; then a link; then a total."""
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
