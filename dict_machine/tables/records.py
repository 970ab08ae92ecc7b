"""What help desks call their columns and statuses, and one record of an export."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from dict_machine.tables.cells import cell_comments, cell_labels, cell_signs, shown_value
from dict_machine.text import brief

MAX_CELL = 4_000_000  # characters

JsonObject = dict[str, Any]

ISSUE_KEYS = "issue key", "iid", "CaseNumber", "CASENUMBER"
TICKET_NUMBERS = "ticket number", "ticket no", "ticket #", "display id"
PLAIN_IDS = (
    *("id", "key", "number", "issue id", "no", "#", "ticket"),
    *("identifier", "case number", "record id"),
)
CHANGED, WHEN = "(updated?|modified|changed)", "(at|on|date|time)?(utc)?"  # Parts of names.
# Each field's names, the best first. They match whatever their case, spaces and punctuation, except
# that one with a capital must match as it is written.
COLUMN_NAMES: dict[str, Sequence[str | re.Pattern[str]]] = {
    "id": (*ISSUE_KEYS, *TICKET_NUMBERS, *PLAIN_IDS),  # First those that people see.
    "subject": (
        *("subject", "summary", "title", "short description", "ticket name"),
        re.compile(r"title\d|systemtitle"),  # Azure Boards has a column for each level of a tree.
    ),
    "body": ("description text", "description", "body", "message", "content", "system description"),
    "comments": [re.compile(r"comments?\d*")],  # A spreadsheet numbers repeated columns.
    "status": (
        *("status", "current status", "state", "incident state", "system state"),
        *("hs pipeline stage", "status category"),
    ),
    "updated": [re.compile(f"(sys|system|hs|.*date(time)?)?(last)?{CHANGED}{WHEN}")],
}
YES, NO, A_DATE = "true|yes|1", "false|no|0", r"(?!000).*(\d{4}|\d[-/.]\w+[-/.]\d).*"
OVER = "closed|solved|resolved|done|completed?|cancell?ed"
SIGNS = [  # What a row is, by a column's name and its value. The first sign that fits decides.
    ("not a ticket", "resulttype", "(?!ticket$).+"),
    ("pull request", "(is)?pullrequest|typename", YES + "|{}|PullRequest"),
    ("deleted", "<status>", "deleted|spam"),
    ("deleted", "(is)?deleted|spam|trashed", YES),
    ("closed", "<status>", rf"({OVER})( \(.*)?|closed\b.*|duplicate|is_closed=True"),
    ("closed", "status", "4|5"),  # The numbers are Freshdesk's,
    ("closed", "state", "6|7|8"),  # ServiceNow's
    ("closed", "hspipelinestage", "4"),  # and HubSpot's.
    ("closed", "(hs)?(is)?closed|archived", YES),
    ("closed", "active", NO),
    ("closed", f"archived{WHEN}", A_DATE),
    ("open", "<status>", r"(new|(re-?)?open(ed)?|active|assigned|to ?do|pending|a?waiting)\b.*"),
    ("open", "<status>", r".*in.progress|(on.)?hold|feedback|indeterminate|is_closed=False"),
    ("open", "(hs)?(is)?closed", NO),
    # These come last because a ticket that is reopened may keep its resolution, or its date.
    ("closed", "<status>", "won.?t ?(fix|do)|invalid|rejected|declined|removed|merged|archived"),
    ("closed", "resolution", r"(?!(unresolved|none|null|n/a|0)$)\w(?s:.*)"),
    ("closed", f"(date|datetime)?({OVER}){WHEN}|closedate|resolutiondate", A_DATE),
]


@lru_cache(maxsize=10_000)
def column_key(name: str, prefix: str = "ticket") -> str:
    """So that "Ticket ID", "ticket_id" and "id" are one name."""
    key = re.sub(r"[^\w#]|_", "", name.casefold())
    return key.removeprefix(prefix) or key or name.strip()


class Header(NamedTuple):
    """Where each field's columns stand among some names."""

    names: tuple[str, ...]
    places: dict[str, list[list[int]]]  # For each field, the positions of each name found.
    fields: set[str]  # Which of id, subject and body it has: they show a header or a record.
    signs: list[tuple[str, int, re.Pattern[str]]]  # SIGNS, with a position for each column.


class Columns:
    """The columns to look for: the usual ones, and those that a person has named for a field."""

    def __init__(self, named: Mapping[str, str], closed: Sequence[str]) -> None:
        self.named = named
        self.names = COLUMN_NAMES | {field: [name.strip()] for field, name in named.items()}
        # An earlier import may have known a ticket by this id.
        self.names["other id"] = COLUMN_NAMES["id"] if "id" in named else ISSUE_KEYS + PLAIN_IDS
        self.required = ["id", "subject", *named, *(["status"] if closed else [])]
        self.signs = [("closed", "<status>", re.escape(value.strip())) for value in closed] + SIGNS
        self.header = lru_cache(maxsize=1000)(self._find_fields)

    def _find_fields(self, names: tuple[str, ...]) -> Header:
        exact: dict[str, list[int]] = {}
        loose: dict[str, list[int]] = {}
        for at, name in enumerate(names):
            exact.setdefault(name.strip(), []).append(at)
            for key in {column_key(name), column_key(name, "")}:
                loose.setdefault(key, []).append(at)

        def matching(pattern: str | re.Pattern[str]) -> list[int]:
            return sorted({at for key in loose if re.fullmatch(pattern, key) for at in loose[key]})

        def find_positions(field: str, name: str | re.Pattern[str]) -> list[int] | None:
            if not isinstance(name, str):
                return matching(name)
            if field in self.named:  # It may differ from its neighbour only in case.
                return exact.get(name) or loose.get(column_key(name))
            return exact.get(name) if name != name.lower() else loose.get(column_key(name, ""))

        places = {}
        for field, choices in self.names.items():
            if found := list(filter(None, (find_positions(field, name) for name in choices))):
                places[field] = found
        loose["<status>"] = [at for same in places.get("status", []) for at in same]
        signs = [
            (sign, at, re.compile(value, re.IGNORECASE))
            for sign, column, value in self.signs
            for at in matching(column)
        ]
        return Header(names, places, places.keys() & {"id", "subject", "body"}, signs)

    def require(self, place: str, header: Header) -> None:
        for field in self.required:
            if field not in header.places:
                names = ", ".join(name for name in self.names[field] if isinstance(name, str))
                advice = "" if field in self.named else f". Name one with --{field}-column"
                raise ValueError(
                    f"{place} has no {field} column ({names}), only"
                    f" {brief(header.names[:100], 500)}{advice}"
                )


class Record(NamedTuple):
    place: str  # such as "row 7 (line 9)"
    header: Header
    values: Sequence[Any]

    def sign(self) -> str | None:
        """What it is, such as "closed", by the first of the signs that it has."""
        for sign, at, pattern in self.header.signs:
            if any(map(pattern.fullmatch, cell_signs(self.values[at]))):
                return sign
        return None

    def positions(self, field: str) -> list[int]:
        """The positions of a field's best column: none if it is absent, several if repeated."""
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
        return list(filter(None, cell_labels(cells)))

    def comments(self) -> list[str] | None:
        """Its comments, oldest first. None if the export lacks them, or has only their count."""
        cells = [self.values[at] for at in self.positions("comments")]
        counts = r"\d+|\{'totalCount': '\d+'\}"
        cells = [cell for cell in cells if not re.fullmatch(counts, str(cell))]
        return cell_comments(cells) if cells else None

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
