"""Exports as people save them: the same tickets as from a clean file, or a named error."""

import json
import re

import pytest

from triage_agent import read_tickets

TICKETS = [
    {"id": "007", "subject": "Größe", "body": 'Costs 5 €; "a lot",\nreally'},
    {"id": "8", "subject": "Empty", "body": ""},
]
BODY = '"Costs 5 €; ""a lot"",\nreally"'
CLEAN = f"id,subject,body\n007,Größe,{BODY}\n8,Empty,\n"
ROWS = CLEAN.partition("\n")[2]


def separated_by(mark):
    return f"id|subject|body\n007|Größe|{BODY}\n8|Empty|\n".replace("|", mark)


def as_json(*names):
    return [dict(zip(names, ticket.values(), strict=True)) for ticket in TICKETS]


JIRA = [{"summary": ticket["subject"], "description": ticket["body"]} for ticket in TICKETS]
SAME = {
    "clean": CLEAN,
    "no last newline": CLEAN.rstrip(),
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "semicolons": separated_by(";"),
    "tabs": separated_by("\t"),
    "spaces after commas": separated_by(", "),
    "sep line": "sep=~\n" + separated_by("~"),
    "title": f'"Open" tickets, by id\n\n{CLEAN}',
    "title that is a column's name": f"Summary;;\n;;\n{separated_by(';')}",
    "blank rows": CLEAN.replace("\n8", "\n\n,,\n \n8") + ",,\n",
    "zendesk": f"Ticket ID , SUBJECT,Ticket_Description\n{ROWS}",
    "jira": f"Summary,Issue id,Issue key,Tag,Tag,Description\nGröße,1,007,a,b,{BODY}\nEmpty,2,8,,,",
    "phone number": f"Number,Ticket ID,Subject,Body\n555,007,Größe,{BODY}\n556,8,Empty,\n",
    "title in three parts": f"Open tickets, all groups, January\n{CLEAN}",
    "github": json.dumps([t | {"id": "I_kw"} for t in as_json("number", "title", "body")]),
    "json null first choice": json.dumps([t | {"description_text": None} for t in TICKETS]),
    "json two lists": json.dumps({"tickets": [], "results": TICKETS}),
    "repeated column": f"id,subject,body,ID,Body\n007,Größe,,007,{BODY}\n8,Empty,,8,\n",
    "two exports joined": CLEAN.replace("\n8", "\n\ufeffid,subject,body\n8"),
    "json": json.dumps(as_json("number", "title", "body"), indent=1),
    "json lines": "\n\n".join(map(json.dumps, as_json("ID", "Subject", "Description"))),
    "json pages": "".join(json.dumps({"count": 1, "tickets": [t]}) for t in TICKETS),
    "json number and null": json.dumps([TICKETS[0], {"id": 8, "title": "Empty", "body": None}]),
    "json from a data frame": json.dumps([TICKETS[0], TICKETS[1] | {"id": 8.0}]),
    "json key left out": json.dumps([TICKETS[0], {"id": "8", "subject": "Empty"}]),
    "jira json": json.dumps(
        {
            "issues": [
                {"id": "1", "key": t["id"], "fields": f} for t, f in zip(TICKETS, JIRA, strict=True)
            ]
        }
    ),
}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.mark.parametrize("name", SAME)
def test_each_shape_gives_the_same_tickets_in_any_encoding(name):
    for encoding in ENCODINGS:
        assert read_tickets(SAME[name].encode(encoding, "ignore"))[0] == TICKETS, encoding


def test_french_is_not_taken_for_utf_8():
    body = "«\xa0Accès refusé\xa0»"  # Its last three bytes are a character in UTF-8 too.
    assert read_tickets(f"id,subject,body\n1,a,{body}".encode("cp1252"))[0][0]["body"] == body


def test_a_ticket_with_items_is_not_taken_for_a_page():
    lines = json.dumps(TICKETS[0]) + '{"id": 2, "body": "b", "items": [{"id": 9, "title": "Mug"}]}'
    assert read_tickets(lines.encode())[0][1] == {"id": "2", "subject": "", "body": "b"}


def test_a_pasted_log_is_kept_whole():
    log = 'at line 1, "here"\n' * 60_000 + "end"
    quoted = log.replace('"', '""')
    assert read_tickets(f'id,subject,body\n1,Log,"{quoted}"\n'.encode())[0][0]["body"] == log


def test_a_number_in_json_keeps_its_digits():
    [ticket], how = read_tickets(b'{"id": 12345678901234567890.10, "title": "a", "body": "b"}')
    assert (ticket["id"], how) == ("12345678901234567890.10", "utf-8, columns id, title, body")


def test_a_file_named_as_json_is_not_taken_for_csv():
    with pytest.raises(ValueError, match="line 1 is not JSON"):
        read_tickets(b"// exported today\n[]", name="tickets.json")


BROKEN = [
    ("", "it is empty"),
    (b"PK\x03\x04", "workbook"),
    ("Title\nid,subject,text\n1,a,b\n", "row 2 has no body column"),
    ("1,a,b\n2,c,d\n", "row 1 has no id column"),
    (CLEAN + "007,again,\n", 'row 4 (line 5) repeats the id "007" of row 2'),
    (CLEAN + '9,a,"never closed\n10,b,c\n', "row 4 (line 5) has a quote that is never closed"),
    (CLEAN + '9,a,"never closed\n10,b,"c"\n', "row 4 (line 5) has a quote that is never closed"),
    (CLEAN + "9,Hello, world,\n", "does not have the header's 3 cells, but 4"),
    (CLEAN + "9,a,first line\nsecond line\n", "row 5 (line 6) does not have the header's"),
    ("1,First,a\n" + CLEAN, "row 1 looks like a ticket, but is above the header"),
    ("Ref,Subject,Body\n1,a,b\n" + CLEAN, "row 1 has no id column"),
    (CLEAN + "id,body,subject\n9,a,b\n", "row 4 (line 5) is a second header"),
    ('ID,Subject,Text\n1,a,"See:\nid;title;body\n7;x;y"', "row 1 has no body column"),
    ('id\tsubject\tbody\n1\t"help\tx\n2\t27"\ty\n', "row 2 has a quote that seems to swallow"),
    (CLEAN + ",a,b\n", "has no id"),
    (CLEAN + "Total: 2,,\n", "neither subject nor body"),
    (CLEAN + "9\x1b,a,b\n", "hidden character"),
    ("id,subject,body,body\n1,a,b,c\n", "row 2 has several body columns"),
    ("id,subject,body\n1,a," + "x" * 4_000_001, "row 2 has a cell of over 4,000,000"),
    (CLEAN.encode() + "9,é,\n".encode("cp1252"), "line 5 is not utf-8"),
    ("id,subject,body\n1,Привет,\n".encode("cp1251"), "line 2 is neither UTF-8 nor Western"),
    (CLEAN.encode("utf-16")[:-1], "is not utf-16"),
    (json.dumps(TICKETS[0]) + '\n{"id": 2,\n', "is not JSON, in the value from line 2"),
    (json.dumps([TICKETS[0], 7]), "row 2 is not an object"),
    ('{"id": 1, "id": 2}', 'line 1 has two values for "id"'),
    ('{"id": 1, "title": "a", "body": {"type": "doc"}}', "other than text as its body"),
    (r'{"id": 1, "title": "\ud800", "body": ""}', "lone surrogate"),
    ("[" * 1_000_000, "nested too deeply"),
]


@pytest.mark.parametrize(("data", "message"), BROKEN, ids=[message for _, message in BROKEN])
def test_a_broken_file_names_the_place_and_the_cause(data, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read_tickets(data.encode() if isinstance(data, str) else data)
