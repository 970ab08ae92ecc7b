"""Exports as people save them: the same tickets as from a clean file, or a named error."""

import argparse
import json
import re
import sys
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import command, spliced

from dict_machine.tables import is_earlier, plain_text, time_in
from triage_agent import TEXT as FIELDS
from triage_agent import add_queue_commands, open_export, read_rows


def opened(file, *flags):
    """An export's rows and its table, as `import` reads them with these flags."""
    parser = argparse.ArgumentParser()
    add_queue_commands(parser.add_subparsers())
    options = parser.parse_args(["import", str(file), *flags])
    table = open_export(options)
    return read_rows(table, options), table


@pytest.fixture
def read(tmp_path):
    """The text of an export's rows, and its table. A row that is skipped has "skip" too."""

    def read(data, *flags, name="export"):
        data = json.dumps(data) if isinstance(data, list | dict) else data
        (tmp_path / name).write_bytes(data.encode() if isinstance(data, str) else data)
        rows, table = opened(tmp_path / name, *flags)
        return [{k: row[k] for k in (*FIELDS, "skip") if k in row} for row in rows], table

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


LINEAR = with_keys(
    "identifier", "title", "description", id="3f9a", number=7, state={"name": "Todo"}
)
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
    "columns lined up": f'id  ,subject ,body\n007 ,"Größe" ,{BODY}  \n8   ,Empty   ,""  ',
    "azure tree": f"ID,Title 1,Title 2,Description\n007,Größe,,{BODY}\n8,,Empty,\n",
    "azure": {
        "count": 2,
        "value": [
            {
                "id": t["id"],
                "fields": {"System.Title": t["subject"], "System.Description": t["body"]},
            }
            for t in TICKETS
        ],
    },
    "bitbucket": {
        "values": [
            {"id": t["id"], "title": t["subject"], "content": {"raw": t["body"], "html": "<p>"}}
            for t in TICKETS
        ]
    },
    "jira service desk": {
        "values": [
            {"issueId": "1", "issueKey": t["id"]}
            | {"requestFieldValues": [{"fieldId": k, "value": v} for k, v in f.items()]}
            for t, f in zip(TICKETS, JIRA, strict=True)
        ]
    },
    "a page with an id and a status": {"id": "job-1", "status": "done", "results": TICKETS},
    "zoho": {"data": with_keys("ticketNumber", "subject", "description", id="7319")},
    "help scout": with_keys("number", "subject", "body", id=55),
    "freshservice": with_keys("display_id", "subject", "description", id=55),
    "ticket number": f"ID,Ticket #,Subject,Body\n91,007,Größe,{BODY}\n92,8,Empty,\n",
    "two marks": "\ufeff" + CLEAN,
}
SAME = {name: text if isinstance(text, str) else json.dumps(text) for name, text in SAME.items()}
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@pytest.mark.parametrize("name", SAME)
def test_each_shape_gives_the_same_tickets_in_any_encoding(read, name):
    for encoding in ENCODINGS:
        assert read(SAME[name].encode(encoding, "ignore"))[0] == TICKETS, encoding


def test_an_encoding_can_be_named(read):
    saved_as = {
        "utf-16": "UTF16",
        "utf-8-sig": "utf-8",
        "cp1250": "cp1250",
        "cp1252": "windows-1252",
    }
    for real, named in saved_as.items():
        assert read(CLEAN.encode(real), "--encoding", named)[0] == TICKETS
    for named in "utf-9", "base64":
        with pytest.raises(ValueError, match=f"no text encoding '{named}'"):
            read(CLEAN, "--encoding", named)


def test_the_body_is_optional_unless_it_is_named(read):
    for export in "Name,ID,Subject\nAda,1,Hi\nName,ID,Subject\n", [{"id": 1, "title": "Hi"}]:
        rows, table = read(export)
        assert rows == [{"id": "1", "subject": "Hi", "body": ""}]
        assert table.notes == ["It has no body. If it should, give --body-column."]
        with pytest.raises(ValueError, match=r"row 1 has no body column \(Text\)"):
            read(export, "--body-column", "Text")
    assert read([{"id": 1, "title": "Hi", "body": None}])[1].notes == []


def test_a_named_id_wins_over_the_one_that_people_see(read):
    item = {"id": 9, "iid": 1, "number": 2, "title": "Hi"}
    assert read([item], "--id-column", "id")[0][0]["id"] == "9"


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
    ("closed", {"Current Status": "Resolved"}),
    ("closed", {"currentStatus": {"status": "Handed over", "statusCategory": "DONE"}}),
    ("closed", {"Ticket status": "Resolved (Onboarding)"}),
    ("closed", {"status": "wontfix"}),
    ("closed", {"status": "Rejected"}),
    ("closed", {"status": {"id": 9, "name": "Erledigt", "is_closed": True}}),
    ("closed", {"state": "3", "active": "false"}),
    ("closed", {"state": "107", "active": {"display_value": "false", "value": "false"}}),
    ("closed", {"Status": "Released", "Resolution": "Fixed"}),
    ("closed", {"status": {"name": "Released"}, "resolution": {"name": "Fixed"}}),
    ("closed", {"Status": "Shipped", "Completed": "Tue Mar 03 2026 10:00:00 GMT+0000"}),
    ("closed", {"Status": "Dropped", "canceledAt": "2026-03-03T10:00:00Z"}),
    ("closed", {"Status": "Todo", "Archived": "3/4/26"}),
    ("closed", {"hs_pipeline_stage": "8812", "closed_date": "2026-03-03T10:00:00Z"}),
    ("closed", {"hs_pipeline_stage": "8812", "hs_is_closed": "true"}),
    ("closed", {"Ticket status": "Delivered", "Close date": "2026-03-03 10:00"}),
    (None, {"Status": "Reopened", "Resolution": "Fixed", "Resolved": "02/Mar/26 10:00 AM"}),
    (None, {"status": {"name": "Neu", "is_closed": False}, "closed_on": "2026-03-03"}),
    (None, {"status": {"name": "Rejected", "statusCategory": {"key": "indeterminate"}}}),
    (None, {"state": "Work in Progress", "resolved_at": "2026-03-01 09:00:00"}),
    (None, {"Status": "Triage", "Resolution": "Unresolved", "Resolved": "-", "Completed": "50%"}),
    (None, {"Resolution time": "1440", "Resolution due": "2026-03-03", "Closed by": "2026"}),
    (None, {"state": "3", "active": {"display_value": "true"}, "closed_at": "0000-00-00"}),
    (None, {"archived": {"display_value": "false"}, "resolution": None}),
    ("deleted", {"status": "deleted", "subject": ""}),
    ("deleted", {"spam": True}),
    ("pull request", {"pull_request": {"url": "u"}, "state": "closed"}),
    ("not a ticket", {"result_type": "user", "id": None, "subject": {}}),
    (None, {"status": "Unresolved", "state": "Texas", "closed": False, "pull_request": None}),
    (None, {"status": {"id": "4", "name": "Reopened", "description": "Resolved"}}),
    (None, {"status": 6, "state": "4", "result_type": "ticket"}),
]


@pytest.mark.parametrize(("reason", "fields"), SKIPPED, ids=str)
def test_what_is_not_open_work_is_skipped_with_a_reason(read, reason, fields):
    export = [{"id": 1, "subject": "Hi"} | fields]
    assert read(export)[0][0].get("skip") == reason
    assert read(export, "--all")[0][0].get("skip") == {"closed": None}.get(reason, reason)


def test_a_status_column_and_its_closed_values_can_be_named(read):
    export = "id,title,Status,Estado\n1,a,Done,Abierta\n2,b,New,LISTO (1)\n3,c,New,Closed\n"
    rows, _ = read(export, "--status-column", "estado", "--closed", "Listo (1)")
    assert [row.get("skip") for row in rows] == [None, "closed", "closed"]
    with pytest.raises(ValueError, match=r"no status column .* --status-column"):
        read(CLEAN, "--closed", "Listo")


TIMES = [
    *("2026-03-02T21:05:00Z", "2026-03-02T22:05:00.000+0100", "2026-03-02 21:05:00 UTC"),
    *("02/Mar/26 9:05 PM", "Mon Mar 02 2026 21:05:00 GMT+0000", "March 2, 2026, 9:05pm"),
    *("2026/03/02 21:05", "3/2/2026 9:05:00 PM", "02.03.2026 21:05", "1772485500000"),
    "46083.8784722222",
]


@pytest.mark.parametrize("text", TIMES)
def test_a_time_is_read_however_it_is_spelt(text):
    assert time_in(text, "mdy").timestamp() == 1772485500
    assert is_earlier(text, "2026-03-02 21:06", ["mdy"])


def test_times_are_compared_only_where_the_answer_is_sure():
    assert is_earlier("3/2/26 12:30 AM", "3/2/26 1:00 AM") and is_earlier("3/31/2026", "4/1/2026")
    assert not is_earlier("yesterday", "2026-03-02") and not is_earlier("3/3/2026", "3/2/2026")
    with pytest.raises(ValueError, match="--dates"):
        is_earlier("3/9/2026", "4/2/2026")


PICTURE = "data:image/png;base64," + "iVBO" * 3000
BODIES = [
    (f'<div><img src="{PICTURE}"></div><p>Paid &euro;5<br>twice.</p>', "[image]\nPaid €5\ntwice."),
    ('<html><style><!-- p {} --></style><a href="x.test">Log</a></html>', "(x.test) Log"),
    (f"![]({PICTURE}) It shows List<int>", "![]([file]) It shows List<int>"),
    ("<div> tags break the editor, as in a < b", None),
    ("My footer is <p>Hi</p>", None),
]


@pytest.mark.parametrize(("body", "words"), BODIES, ids=range(len(BODIES)))
def test_markup_goes_only_from_a_body_that_is_all_html(body, words):
    assert plain_text(body) == (words or body)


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


def test_only_the_last_of_several_pages_can_say_that_more_follow(read):
    def page(item, more):
        issues = {"edges": [{"node": item}], "pageInfo": {"hasNextPage": more}}
        return {"data": {"repository": {"issues": issues}}}

    assert read([page(TICKETS[0], True), page(TICKETS[1], False)])[1].notes == []
    assert len(read([page(TICKETS[0], True), page(TICKETS[1], True)])[1].notes) == 1


def test_a_csv_file_is_held_in_memory_only_once(tmp_path, monkeypatch):
    monkeypatch.setattr("dict_machine.tables.table.READ_SIZE", 10_000)
    text = "id,title,body\n" + "".join(f"{n},Hi,{'words ' * 300}💳\n" for n in range(2000))
    size = (tmp_path / "export").write_bytes(text.encode())
    tracemalloc.start()
    count = sum(1 for _ in opened(tmp_path / "export")[0])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 2000 and peak < 1.5 * size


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


@pytest.mark.parametrize("encoding", ["cp1252", "cp1250", "mac-roman", "cp850"])
def test_an_encoding_is_never_guessed(read, encoding):
    with pytest.raises(ValueError, match=r"line 2 is not utf-8\..* --encoding windows-1252"):
        read(CLEAN.encode(encoding, "ignore"))


def test_spaces_after_a_quote_inside_a_cell_stay(read):
    assert read('id,subject,body\n1,"""a"" , b" ,c\n')[0][0]["subject"] == '"a" , b'


@pytest.mark.parametrize("export", ["[]", '{"data": {"issues": {"nodes": []}}, "errors": []}'])
def test_an_empty_list_is_no_error(read, export):
    assert read(export)[0] == []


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
    assert (table.encoding, list(table.used)) == ("utf-8", ["id", "title", "body"])


def test_a_file_named_as_json_is_not_taken_for_csv(read):
    with pytest.raises(ValueError, match="line 1 is not JSON"):
        read(b"// exported today\n[]", name="tickets.json")


BROKEN = [
    ("", "it is empty"),
    (b"PK\x03\x04", "workbook"),
    ("Title\nid,topic,body\n1,a,b\n", "row 2 has no subject column"),
    ("1,a,b\n2,c,d\n", "row 1 has no id column"),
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
    (CLEAN + "9\x1b,a,b\n", "hidden character"),
    ("id,subject,body,body\n1,a,b,c\n", "row 2 has several body columns"),
    ("id,subject,body\n1,a," + "x" * 4_000_001, "row 2 has a cell of over 4,000,000"),
    (CLEAN.encode() + "9,é,\n".encode("cp1252"), "line 5 is not utf-8"),
    ("id,subject,body\n1,Привет,\n".encode("cp1251"), "line 2 is not utf-8"),
    (CLEAN.encode("utf-16")[:-1], "is not utf-16"),
    (json.dumps(TICKETS[0]) + '\n{"id": 2,\n', "is not JSON, in the value from line 2"),
    (json.dumps([TICKETS[0], 7]), "row 2 is not an object"),
    ('{"id": 1, "id": 2}', 'line 1 has two values for "id"'),
    ('{"id": 1, "title": "a", "body": {"html": "a"}}', "other than text as its body"),
    (r'{"id": 1, "title": "\ud800", "body": ""}', "lone surrogate"),
    ('{"data": null, "errors": [{"message": "Rate limited"}]}', "Rate limited"),
    ('{"data": {"team": null}, "errors": [{"message": "No team"}]}', "is an API's error"),
    ('{"error": "RecordNotFound", "description": "Not found"}', "RecordNotFound"),
    ('{"errorMessages": ["Bad JQL"], "errors": {}}', "Bad JQL"),
    ('{"message": "Bad credentials", "status": "401"}', "Bad credentials"),
    ('{"success": false, "reason": "Denied", "data": []}', "Denied"),
    ('{"ref": 1, "title": "a", "message": "b"}', "line 1 has no id"),
    ('{"data": {"repository": null}}', "it has no list of records"),
    (json.dumps([{"id": "x" * 201, "title": "a"}]), "over 200 characters in its id"),
    ("[" * 1_000_000, "nested too deeply"),
]


@pytest.mark.parametrize(("data", "message"), BROKEN, ids=[message for _, message in BROKEN])
def test_a_broken_file_names_the_place_and_the_cause(read, data, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        read(data)


TEXT = st.text(st.characters(exclude_categories=()), max_size=8)
NAMES = ["id", "title", "body", "status", "data", "items", "key", "fields", "type", "content"]
NAMES += ["updated", "resolution", "requestFieldValues"]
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
)
@settings(max_examples=600)
@pytest.mark.slow
def test_any_ticket_file_gives_tickets_or_a_named_error(read, data):
    try:
        tickets = [row for row in read(data)[0] if "skip" not in row]
    except ValueError as error:
        assert type(error) is ValueError and re.match("row|line|it |the value", str(error))
    else:
        assert all(ticket["id"] and "".join(ticket.values()).encode() for ticket in tickets)
