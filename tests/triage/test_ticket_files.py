"""Exports as people save them: the same tickets as from a clean file, or a named error."""

import json
import re
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import command, spliced

from dict_machine import tables
from triage_agent import export_layout, rows_in


@pytest.fixture
def read(tmp_path):
    """The rows of an export, and its table. Only a row that is skipped has the key "skip"."""

    def read(data, name="export", encoding=None, take_closed=False, **named):
        data = json.dumps(data) if isinstance(data, list | dict) else data
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        table = tables.Table(str(tmp_path / name), export_layout(named), encoding)
        rows = rows_in(table, take_closed=take_closed)
        return [{k: v for k, v in row.items() if v or k != "skip"} for row in rows], table

    return read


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


def with_keys(*names, **more):
    return [item | more for item in as_json(*names)]


def paragraph(*nodes):
    nodes = [{"type": "text", "text": n} if isinstance(n, str) else n for n in nodes]
    return {"type": "paragraph", "content": nodes}


def document(*blocks):
    return {"type": "doc", "version": 1, "content": list(blocks)}


LINEAR = with_keys("identifier", "title", "description", id="3f9a", state={"name": "Todo"})
SALESFORCE = f"Case ID,Case Number,Subject,Description\n5001,007,Größe,{BODY}\n5002,8,Empty,\n"
SAME |= {
    "gitlab": with_keys("iid", "title", "description", id=5, state="opened"),
    "gitlab csv": f"ID,IID,Title,Description\n91,007,Größe,{BODY}\n92,8,Empty,\n",
    "hubspot csv": f"Record ID,Ticket name,Ticket description\n{ROWS}",
    "hubspot": {
        "results": [
            {"id": t["id"], "properties": {"subject": t["subject"], "content": t["body"]}}
            for t in TICKETS
        ]
    },
    "linear": {"data": {"issues": {"nodes": LINEAR}}},
    "linear team": {
        "data": {"team": {"id": "t", "issues": {"edges": [{"node": n} for n in LINEAR]}}}
    },
    "servicenow": {"result": with_keys("number", "short_description", "description", state="2")},
    "servicenow with display values": {
        "result": [
            {name: {"display_value": text, "value": "x"} for name, text in item.items()}
            for item in as_json("number", "short_description", "description")
        ]
    },
    "salesforce": {"records": with_keys("CaseNumber", "Subject", "Description", Id="500x")},
    "salesforce report": SALESFORCE + '\n\n"Open cases"\n"By: A, on 1/5/2026"\n\n"Acme"\n',
    "salesforce report saved again": SALESFORCE + "Grand Totals (2 records),,,\n,,,\nAcme,,,\n",
    "other references": f"ID,Subject,Body,Case Number,Identifier\n007,Größe,{BODY},,\n8,Empty,,,",
    "pages in a list": [[TICKETS[0]], [], [TICKETS[1]]],
    "wrapped pages in a list": [{"items": [t]} for t in TICKETS],
    "a page with other things": {
        "identifier": "my-view",
        "result": {"message": "ok"},
        "users": [{"id": 1, "title": "Dr"}],
        "tickets": TICKETS,
        "project": {"id": 2, "title": "Shop"},
    },
    "jira rich text": [
        {"key": t["id"], "fields": f | {"description": document(paragraph(t["body"]))}}
        for t, f in zip(TICKETS, JIRA, strict=True)
    ],
    "two marks": "\ufeff" + CLEAN,
}
SAME = {name: text if isinstance(text, str) else json.dumps(text) for name, text in SAME.items()}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]


@pytest.mark.parametrize("name", SAME)
def test_each_shape_gives_the_same_tickets_in_any_encoding(read, name):
    for encoding in ENCODINGS:
        assert read(SAME[name].encode(encoding, "ignore"))[0] == TICKETS, encoding


@pytest.mark.parametrize("name", [name for name, text in SAME.items() if text[0] in "[{"])
def test_json_reads_the_same_through_a_window_of_any_size(read, monkeypatch, name):
    for size in 21, 34, 55, 89, 144:
        monkeypatch.setattr(tables, "WINDOW", size)
        assert read(SAME[name])[0] == TICKETS, size


def test_a_named_encoding_needs_no_mark_and_may_have_one(read):
    saved_as = {"utf-16-le": "utf-16", "utf-16": "UTF16", "utf-8-sig": "utf-8", "cp1250": "cp1250"}
    for real, named in saved_as.items():
        assert read(CLEAN.encode(real), encoding=named)[0] == TICKETS
    for named in "utf-9", "base64":
        with pytest.raises(ValueError, match=f"no text encoding '{named}'"):
            read(CLEAN, encoding=named)


def test_the_body_is_optional_unless_it_is_named(read):
    for export in "Name,ID,Subject\nAda,1,Hi\nName,ID,Subject\n", [{"id": 1, "title": "Hi"}]:
        rows, table = read(export)
        assert rows == [{"id": "1", "subject": "Hi", "body": ""}]
        assert table.notes == ["It has no body. If it should, give --body-column."]
        with pytest.raises(ValueError, match=r"row 1 has no body column \(Text\)"):
            read(export, body="Text")
    assert read([{"id": 1, "title": "Hi", "body": None}])[1].notes == []


def test_a_named_id_wins_over_the_one_that_people_see(read):
    item = {"id": 9, "iid": 1, "number": 2, "title": "Hi"}
    assert read([item], id="id")[0][0]["id"] == "9"


def test_a_footer_is_mentioned_and_only_at_the_end(read):
    [note] = read(SAME["salesforce report"])[1].notes
    assert note == 'Its end was left out as a footer, from row 6 (line 7): "Open cases".'
    with pytest.raises(ValueError, match=r"row 5 .* does not have the header's 3 cells"):
        read(CLEAN + "\nSecond part\n9,a,b\n")


def test_rich_text_keeps_its_words_and_its_lines(read):
    def block(kind, *inside):
        return {"type": kind, "content": list(inside)}

    cells = [block("tableCell", paragraph(text)) for text in ("Plan", "Pro")]
    body = document(
        paragraph("Hi ", {"type": "mention", "attrs": {"id": "5", "text": "@Support"}}),
        paragraph("See", {"type": "hardBreak"}, {"type": "inlineCard", "attrs": {"url": "a.test"}}),
        block("bulletList", *(block("listItem", paragraph(text)) for text in ("one", "two"))),
        block("table", block("tableRow", *cells)),
        block("mediaSingle", {"type": "media", "attrs": {"id": "7"}}),
    )
    [row], _ = read([{"key": "A-1", "fields": {"summary": "Hi", "description": body}}])
    assert row["body"] == "Hi @Support\nSee\na.test\n- one\n- two\nPlan\tPro"


SKIPPED = [
    ("closed", {"status": "Solved"}),
    ("closed", {"Ticket status": "Closed - Duplicate"}),
    ("closed", {"state": "CLOSED"}),
    ("closed", {"status": 5}),
    ("closed", {"state": "7"}),
    ("closed", {"IsClosed": True}),
    ("closed", {"status": {"name": "Shipped", "statusCategory": {"key": "done"}}}),
    ("closed", {"state": {"name": "Live", "type": "completed"}}),
    ("closed", {"hs_pipeline_stage": "4"}),
    ("deleted", {"status": "deleted", "subject": ""}),
    ("deleted", {"spam": True}),
    ("pull request", {"pull_request": {"url": "u"}, "state": "closed"}),
    ("not a ticket", {"result_type": "user", "id": None, "subject": {}}),
    (None, {"status": "Unresolved", "state": "Texas", "closed": False, "pull_request": None}),
    (None, {"status": {"id": "4", "name": "Reopened", "description": "Resolved"}}),
    (None, {"status": 6, "state": "4", "result_type": "ticket", "Closed": "2026-01-05"}),
]


@pytest.mark.parametrize(("reason", "fields"), SKIPPED, ids=str)
def test_what_is_not_open_work_is_skipped_with_a_reason(read, reason, fields):
    export = [{"id": 1, "subject": "Hi"} | fields]
    assert read(export)[0][0].get("skip") == reason
    assert read(export, take_closed=True)[0][0].get("skip") == {"closed": None}.get(reason, reason)


def test_an_identical_row_twice_is_one_ticket(read):
    assert read(CLEAN + ROWS)[0] == [*TICKETS, {"skip": "repeated"}, {"skip": "repeated"}]


PAGING = [
    (True, {"meta": {"has_more": True}}),
    (False, {"meta": {"has_more": False}, "links": {"next": "u"}}),
    (True, {"next_page": "u"}),
    (False, {"next_page": None, "count": 102}),
    (False, {"next_page": "u", "end_of_stream": True}),
    (True, {"isLast": False}),
    (True, {"startAt": 0, "total": 3}),
    (False, {"startAt": 50, "total": 52}),
    (True, {"total_count": 3}),
    (True, {"paging": {"next": {"after": "8"}}}),
    (True, {"done": False}),
    (False, {}),
]


@pytest.mark.parametrize(("more", "fields"), PAGING, ids=str)
def test_a_page_that_says_more_follow_gets_a_warning(read, more, fields):
    notes = read({"results": TICKETS} | fields)[1].notes
    assert notes == ["It says that more pages follow. Import those too."] * more


@pytest.mark.parametrize("window", [30, 1000])
def test_only_the_last_of_several_pages_can_say_that_more_follow(read, monkeypatch, window):
    def page(item, more):
        issues = {"edges": [{"node": item}], "pageInfo": {"hasNextPage": more}}
        return {"data": {"repository": {"issues": issues}}}

    monkeypatch.setattr(tables, "WINDOW", window)
    assert read([page(TICKETS[0], True), page(TICKETS[1], False)])[1].notes == []
    assert len(read([page(TICKETS[0], True), page(TICKETS[1], True)])[1].notes) == 1


@pytest.mark.parametrize("shape", ["csv", "list", "page"])
def test_a_file_is_held_in_memory_only_once(tmp_path, monkeypatch, shape):
    monkeypatch.setattr(tables, "WINDOW", 5000)
    tickets = [{"id": n, "title": "Hi", "body": "words " * 300 + "💳"} for n in range(500)]
    text = {
        "csv": "id,title,body\n" + "".join("{id},{title},{body}\n".format(**t) for t in tickets),
        "list": json.dumps(tickets, ensure_ascii=False),
        "page": json.dumps({"users": tickets, "data": {"tickets": tickets}}, ensure_ascii=False),
    }[shape]
    size = (tmp_path / "export").write_bytes(text.encode())
    tracemalloc.start()
    count = sum(1 for _ in rows_in(tables.Table(str(tmp_path / "export"), export_layout({}))))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 500 and peak < 1.5 * size


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the limit")
def test_little_memory_is_enough_for_a_small_file_and_a_large_one_is_refused(tmp_path, home):
    limited = (
        "import resource, triage_agent;"
        "resource.setrlimit(resource.RLIMIT_AS, (150_000_000,) * 2); triage_agent.main()"
    )
    file = tmp_path / "export.csv"
    file.write_text(CLEAN, encoding="utf-8")
    assert "2 new" in command("-c", limited, "import", file, "--home", home).stdout
    with file.open("ab") as large:
        large.truncate(200_000_000)
    refused = command("-c", limited, "import", file, "--home", home, code=1).stderr
    assert "too little memory. Split it. Nothing was imported." in refused


def test_french_is_not_taken_for_utf_8(read):
    body = "«\xa0Accès refusé\xa0»"  # Its last three bytes are a character in UTF-8 too.
    assert read(f"id,subject,body\n1,a,{body}".encode("cp1252"))[0][0]["body"] == body


def test_a_ticket_with_items_is_not_taken_for_a_page(read):
    lines = json.dumps(TICKETS[0]) + '{"id": 2, "body": "b", "items": [{"id": 9, "title": "Mug"}]}'
    assert read(lines.encode())[0][1] == {"id": "2", "subject": "", "body": "b"}


def test_a_pasted_log_is_kept_whole(read):
    log = 'at line 1, "here"\n' * 60_000 + "end"
    quoted = log.replace('"', '""')
    assert read(f'id,subject,body\n1,Log,"{quoted}"\n'.encode())[0][0]["body"] == log


def test_a_number_in_json_keeps_its_digits(read):
    [ticket], table = read(b'{"id": 12345678901234567890.10, "title": "a", "body": "b"}')
    assert ticket["id"] == "12345678901234567890.10"
    assert (table.encoding, list(table.columns)) == ("utf-8", ["id", "title", "body"])


def test_a_file_named_as_json_is_not_taken_for_csv(read):
    with pytest.raises(ValueError, match="line 1 is not JSON"):
        read(b"// exported today\n[]", name="tickets.json")


BROKEN = [
    ("", "it is empty"),
    (b"PK\x03\x04", "workbook"),
    ("Title\nid,topic,body\n1,a,b\n", "row 2 has no subject column"),
    ("1,a,b\n2,c,d\n", "row 1 has no id column"),
    (CLEAN + "007,again,\n", "row 4 (line 5) repeats the id '007' of row 2, but differs"),
    (CLEAN + '9,a,"never closed\n10,b,c\n', "row 4 (line 5) has a quote that is never closed"),
    (CLEAN + '9,a,"never closed\n10,b,"c"\n', "row 4 (line 5) has a quote that is never closed"),
    (CLEAN + "9,Hello, world,\n", "does not have the header's 3 cells, but 4"),
    (CLEAN + "9,a,first line\nsecond line\n", "row 5 (line 6) does not have the header's"),
    ("1,First,a\n" + CLEAN, "row 1 looks like a record, but is above the header"),
    ("Ref,Subject,Body\n1,a,b\n" + CLEAN, "row 1 has no id column"),
    (CLEAN + "id,body,subject\n9,a,b\n", "row 4 (line 5) is a second header"),
    ('ID,Topic,Body\n1,a,"See:\nid;title;body\n7;x;y"', "row 1 has no subject column"),
    ('id\tsubject\tbody\n1\t"help\tx\n2\t27"\ty\n', "row 2 has a quote that seems to swallow"),
    (CLEAN + ",a,b\n", "has no id"),
    (CLEAN + "\n,Not a footer,\n", "row 5 (line 6) has no id"),
    (CLEAN + "9,,\n", "neither subject nor body"),
    (CLEAN + "9\x1b,a,b\n", "hidden character"),
    ("id,subject,body,body\n1,a,b,c\n", "row 2 has several body columns"),
    ("id,subject,body\n1,a," + "x" * 4_000_001, "row 2 has a cell of over 4,000,000"),
    (CLEAN.encode() + "9,é,\n".encode("cp1252"), "line 5 is not utf-8"),
    ("id,subject,body\n1,Привет,\n".encode("cp1251"), "line 2 is neither UTF-8 nor Western"),
    (CLEAN.encode("utf-16")[:-1], "is not utf-16"),
    (json.dumps(TICKETS[0]) + '\n{"id": 2,\n', "is not JSON, in the value from line 2"),
    (json.dumps([TICKETS[0], 7]), "row 2 is not an object"),
    ('{"id": 1, "id": 2}', 'line 1 has two values for "id"'),
    ('{"id": 1, "title": "a", "body": {"html": "a"}}', "other than text as its body"),
    (r'{"id": 1, "title": "\ud800", "body": ""}', "lone surrogate"),
    ('{"data": null, "errors": [{"message": "Rate limited"}]}', 'only ["data", "errors"]'),
    (json.dumps([{"id": "x" * 201, "title": "a"}]), "over 200 characters in its id"),
    ("[" * 1_000_000, "nested too deeply"),
]


@pytest.mark.parametrize(("data", "message"), BROKEN, ids=[message for _, message in BROKEN])
def test_a_broken_file_names_the_place_and_the_cause(read, data, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(data)


TEXT = st.text(st.characters(exclude_categories=()), max_size=8)
NAMES = ["id", "title", "body", "status", "data", "items", "key", "fields", "type", "content"]
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT | st.just("doc"),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(NAMES) | TEXT, inner, max_size=4)
    ),
    max_leaves=8,
)


@given(
    data=st.binary()
    | ANY_JSON.map(lambda value: json.dumps(value).encode())
    | spliced(b'sep=,\nId,Subject,Body\n1,Hi,"a,\nb"\n2,Ho,c\n')
    | spliced(b'{"issues": [{"key": "A-1", "fields": {"summary": "Hi", "description": null}}]}'),
    window=st.sampled_from([21, tables.WINDOW]),
)
@settings(max_examples=600)
@pytest.mark.slow
def test_any_ticket_file_gives_tickets_or_a_named_error(read, monkeypatch, data, window):
    monkeypatch.setattr(tables, "WINDOW", window)
    try:
        tickets = [row for row in read(data)[0] if "skip" not in row]
    except ValueError as error:
        assert type(error) is ValueError and re.match("row|line|it |the value", str(error))
    else:
        assert len({ticket["id"] for ticket in tickets}) == len(tickets)
        assert all(ticket["id"] and "".join(ticket.values()).encode() for ticket in tickets)
