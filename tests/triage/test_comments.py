"""Comments: how they are read, what the model is shown, and that no reply goes unreported."""

import pytest
from queue_support import lead_fixture, queue_fixture, ticket  # noqa: F401
from support import TICKET, bodies, store, walk

from triage_agent import next_ticket

COMMENTS = ["2026-03-02T09:00:00Z;ana;Try again.", "2026-03-03T09:00:00Z;ben;No; it fails."]
PARTS = [comment.split(";", 2) for comment in COMMENTS]
GH = [{"author": {"login": by}, "createdAt": at, "body": text} for at, by, text in PARTS]


def jira(body):
    comments = [
        {"author": {"displayName": by}, "created": at, "body": body(text)} for at, by, text in PARTS
    ]
    return [{"key": "1", "fields": {"summary": "Hi", "comment": {"comments": comments}}}]


def rich_text(text):
    paragraph = {"type": "paragraph", "content": [{"type": "text", "text": text}]}
    return {"type": "doc", "content": [paragraph]}


EXPORTS = {
    "jira csv": f"Issue key,Summary,Comment,Comment,Comment\n1,Hi,{','.join(COMMENTS)},\n",
    "numbered columns": f"Issue key,Summary,Comment,Comment.1\n1,Hi,{','.join(COMMENTS)}\n",
    "jira json": jira(str),
    "jira rich text": jira(rich_text),
    "gh": [{"number": 1, "title": "Hi", "comments": GH}],
    "newest first": [{"number": 1, "title": "Hi", "comments": {"nodes": GH[::-1]}}],
    "edges": [{"number": 1, "title": "Hi", "comments": {"edges": [{"node": c} for c in GH]}}],
}


def decide(gate):
    walk(gate, TICKET, gate.use(next_ticket)["session"])


def changed(lead):
    return [row["id"] for row in lead.listed("--changed")]


@pytest.mark.parametrize("name", EXPORTS)
def test_each_export_gives_the_same_comments(triage, lead, name):
    lead.imports(EXPORTS[name])
    assert triage.use(next_ticket)["ticket"]["comments"] == COMMENTS


@pytest.mark.parametrize("count", [3, "3", {"totalCount": 3}])
def test_a_count_is_no_comment(triage, lead, count):
    assert "only the number of comments" in lead.imports([ticket(1, comments=count)])
    assert triage.use(next_ticket)["ticket"] == ticket(1)


def test_comments_can_be_left_out_or_their_column_named(triage, lead, home):
    assert "Comment" not in lead.imports(EXPORTS["jira csv"], "--no-comments")
    assert b"Try again" not in store(home).read_bytes()
    lead.imports("id,title,Comentario\n1,Hi,Hola\n", "--comments-column", "Comentario")
    lead.imports("id,title\n1,Hi\n")
    assert triage.use(next_ticket)["ticket"]["comments"] == ["Hola"]


def test_what_is_too_long_keeps_its_newest_comments(triage, lead):
    comments = [f"{n} " + "word " * 199 + "end" for n in range(10, 30)]
    comments += ["Log: " + "x" * 50_000 + " Somebody was scalded."]
    lead.imports([ticket(1, comments=comments)], "--keep", "comments")
    reply = triage.use(next_ticket)
    *earlier, newest = reply["ticket"]["comments"]
    assert earlier == comments[-4:-1] and "oldest 17 of its 21" in reply["ticket_note"]
    assert newest.startswith("Log: ") and len(newest) <= 4000
    assert newest.endswith("scalded.") and reply["ticket"]["kept"]["comments"].endswith("scalded.")


def test_a_first_comment_after_a_decision_is_reported_once(triage, lead):
    lead.imports("Issue key,Summary\n1,Hi\n")  # With no comments, Jira writes no such column.
    decide(triage)
    assert "Changed after it was resolved (see tickets --changed): 1" in lead.imports(jira(str))
    assert "1 unchanged" in lead.imports(jira(str))
    assert changed(lead) == ["1"] and lead.statuses() == {"1": "resolved"}


def test_a_later_update_time_is_reported_and_requeues_nothing(triage, lead, home):
    def export(day):
        return [ticket(n, status="open", updated=f"2026-03-0{day} 09:00") for n in (1, 2, 3)]

    lead.imports(export(1))
    decide(triage)
    triage.use(next_ticket)
    assert "3 unchanged" in lead.imports(export(1)) and changed(lead) == []
    said = lead.imports(export(2))
    assert "after it was resolved, maybe by a reply (see tickets --changed): 01" in said
    assert changed(lead) == ["01", "02"]
    assert list(lead.statuses().values()) == ["resolved", "in_progress", "waiting"]
    before = bodies(home)
    assert "3 unchanged" in lead.imports(export(2)) and bodies(home) == before


@pytest.mark.parametrize(("year", "ids"), [(2020, []), (2999, ["01"])])
def test_a_first_update_time_is_held_against_the_import(queue, lead, year, ids):
    decide(queue)
    lead.imports([ticket(1, updated=f"{year}-03-02")])
    assert changed(lead) == ids


def test_a_reply_to_a_ticket_that_stays_closed_is_reported(triage, lead):
    lead.imports([ticket(1)])
    decide(triage)
    said = lead.imports([ticket(1, state="closed", comments=GH[:1])])
    assert "Finished at the desk, with new comments: 01" in said and changed(lead) == []
    said = lead.imports([ticket(1, state="closed", comments=GH)])
    assert "Changed after it was resolved" in said and changed(lead) == ["01"]


def test_forget_erases_comments_and_what_quotes_them(triage, lead, home):
    words = "My card ends in SECRET"
    lead.imports([ticket(1, comments=[f"2026-03-02 09:00;ana;{words}"])])
    assert "error" in triage.step("gather_context", {"note": words}, session="s0")
    lead("forget", "01", "--yes")
    assert b"SECRET" not in b"".join(file.read_bytes() for file in home.iterdir())


def test_old_comments_on_a_closed_ticket_are_no_news(triage, lead):
    closed = [ticket(1, state="closed", updated="2026-03-03", comments=GH)]
    lead.imports([ticket(1)], "--no-comments")
    decide(triage)
    lead.imports(closed, "--no-comments")
    assert "01" not in lead.imports(closed) and changed(lead) == []
