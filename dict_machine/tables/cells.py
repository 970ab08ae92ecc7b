"""What one cell says: its words, its labels, its comments, or the time that it names."""

import html
import json
import re
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache
from typing import Any

NAME_KEYS = "name", "displayName", "login", "status", "value"  # What an API calls an object by.
# Markup, and the text that replaces it. Each pattern stops at the next "<", so it stays quick.
FROM_HTML = {
    r"<(style|script)\b[^<>]*>(\s*<!--)?[^<]*": "",
    r"<img\b[^<>]*>": "[image]",
    r'<a\b[^<>]*?href="([^"<>]*)"[^<>]*>': r"(\1) ",
    r"</?(br|p|div|li|tr|h\d|pre|blockquote)\b[^<>]*>": "\n",
    r"</t[dh]>": "\t",
    r"<[a-z/!?][^<>]*>": "",
}
DATE_ORDERS = {"dmy": "%d %m", "mdy": "%m %d"}  # The two ways to read 01/02/2026.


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
    """The text of the objects that APIs send in place of text."""
    if not isinstance(value, dict):
        return value
    if value.get("type") == "doc":
        return rich_text(value)
    return value.get("display_value", value.get("raw", value))


def plain_text(text: str) -> str:
    """The words of a text, without the files pasted into it or, if it is all HTML, the markup."""
    if "<" not in text and ";base64," not in text:  # Most text is plain already.
        return text
    text = re.sub(r"data:[\w/.+-]{1,100};base64,[\w+/=]+", "[file]", text)
    opening = r"(?i)<(!doctype|html|head|meta|style|body|div|p|span|table|img|br)[\s/>]"
    if not (re.match(opening, text) and text.endswith(">")):
        return text
    for markup, replacement in FROM_HTML.items():
        text = re.sub(markup, replacement, text, flags=re.IGNORECASE)
    return "\n".join(line.rstrip() for line in html.unescape(text).splitlines() if line.strip())


def first_value(members: dict[str, Any], *names: str) -> Any:
    return next(filter(None, map(members.get, names)), None)


def cell_labels(value: Any) -> list[str]:
    """What a person would call a cell's value or, if it is a list, each of its values."""
    value = shown_value(value)
    if isinstance(value, dict):
        name = first_value(value, *NAME_KEYS, "nodes")
        return cell_labels(name or json.dumps(value, ensure_ascii=False))
    if isinstance(value, list):
        return [label for item in value for label in cell_labels(item)]
    if value is None:
        return []
    return [str(value).strip().encode(errors="replace").decode()]


def cell_comments(value: Any) -> list[str]:
    """A cell's comments, oldest first. An API's become "time;author;text", as in Jira's CSV."""
    value = shown_value(value)
    if isinstance(value, list):
        comments = [comment for item in value for comment in cell_comments(item)]
        if all(re.match(r"\d{4}-.*;", comment) for comment in comments):
            comments.sort(key=lambda comment: comment.partition(";")[0])  # Some APIs reverse them.
        return comments
    if not isinstance(value, dict):
        return cell_labels(value) if isinstance(value, str) and value.strip() else []
    if inner := first_value(value, "comments", "nodes", "edges", "node"):
        return cell_comments(inner)
    time = first_value(value, "created", "createdAt", "created_at")
    author = first_value(value, "author", "user", "author_id")
    text = first_value(value, "body", "body_text", "text", "content", "message", "comment", "notes")
    parts = ["".join(cell_labels(part)) for part in (time, author, text)]
    return [";".join(parts)] if text else []


def cell_signs(value: Any) -> list[str]:
    """A cell's labels. An object also gives "{}", its type and flags such as "is_closed=True"."""
    signs = cell_labels(value)
    if isinstance(value, dict):
        signs += ["{}", *(f"{name}={flag}" for name, flag in value.items() if type(flag) is bool)]
        for name in "type", "statusCategory", "key":
            signs += cell_signs(value.get(name))
    return signs


@lru_cache(maxsize=10_000)
def parse_day(text: str, order: str) -> datetime | None:
    if re.fullmatch(r"\d+\.\d+\.\d+\W*", text):  # Those who write dots put the day first.
        order = "dmy"
    words = re.findall(r"\d+|[^\W\d]{3}(?<!\w{4})", text)[-3:]  # "Monday, 2 March" is "2 Mar".
    forms = [
        f"{day} {year}" for day in (DATE_ORDERS[order], "%d %b", "%b %d") for year in ("%Y", "%y")
    ]
    for form in "%Y %m %d", *forms:
        with suppress(ValueError):
            return datetime.strptime(" ".join(words), form).replace(tzinfo=UTC)
    return None


def time_in(text: str, order: str) -> datetime | None:
    """The time that a cell names, if any. It is in UTC unless it has an ISO 8601 zone."""
    if re.fullmatch(r"[0-9]{10}|[0-9]{13}", text):  # Seconds or milliseconds since 1970.
        return datetime.fromtimestamp(int(text[:10]), UTC)
    if re.fullmatch(r"[0-9]{5}([.,][0-9]+)?", text):  # Days, as a spreadsheet counts them.
        seconds = round(float(text.replace(",", ".")) * 86_400)
        return datetime(1899, 12, 30, tzinfo=UTC) + timedelta(seconds=seconds)
    with suppress(ValueError):
        time = datetime.fromisoformat(text)
        return time.replace(tzinfo=time.tzinfo or UTC)
    clock = re.search(r"(?i)(\d\d?):(\d\d)(?::(\d\d))?\s*([ap]m)?", text)
    if not clock:
        return parse_day(text, order)
    hours, minutes, seconds = (int(digits or 0) for digits in clock.groups()[:3])
    if clock[4]:
        hours = hours % 12 + 12 * (clock[4].lower() == "pm")
    day = parse_day(text[: clock.start()], order)
    return day and day + timedelta(hours=hours, minutes=minutes, seconds=seconds)


def is_earlier(text: str, other: str, orders: Iterable[str] = DATE_ORDERS) -> bool:
    """Whether one cell names an earlier time than another. Not so if either names none."""
    if not (text and other) or text == other:
        return False
    readings = [(time_in(text, order), time_in(other, order)) for order in orders]
    answers = {time < other_time for time, other_time in readings if time and other_time}
    if len(answers) > 1:
        raise ValueError(
            f"whether {text!r} is earlier than {other!r} depends on which number is the month."
            " Give --dates dmy or --dates mdy"
        )
    return True in answers
