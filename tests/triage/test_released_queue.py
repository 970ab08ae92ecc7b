"""A queue that version 0.3.0 wrote, from an export whose comments it did not store."""

import json
import shutil

import pytest
from queue_support import lead_fixture  # noqa: F401
from support import ROOT, bodies, store, verified

from triage_agent import next_ticket

RELEASED = ROOT / "tests/stored_data/queue_c03940a"
EXPORT = (RELEASED / "jira.csv").read_text(encoding="utf-8")


@pytest.fixture
def said(home):
    """What the release said of the store, which is now in `home`."""
    home.mkdir()
    shutil.copy(RELEASED / "queue.sqlite3", store(home))
    return json.loads((RELEASED / "said.json").read_text())


def as_released(rows, said):
    return [{name: row[name] for name in said["tickets"][0]} for row in rows]


def test_it_opens_whole(said, lead, home):
    assert as_released(lead.listed(), said) == said["tickets"]
    statuses = {"waiting", "in_progress", "resolved", "escalated", "forgotten"}
    assert set(lead.statuses().values()) == statuses
    assert verified(home, said["head"])["ok"]
    assert store(home).read_bytes() == (RELEASED / "queue.sqlite3").read_bytes()


def test_the_first_import_requeues_and_misreports_nothing(said, lead, home):
    before = bodies(home)
    report = lead.imports(EXPORT, "--keep", "Plan")
    assert report.startswith("0 new, 0 changed, 6 unchanged, 2 skipped (1 forgotten, 1 closed).")
    assert "KET-" not in report and lead.listed("--changed") == []
    assert as_released(lead.listed(), said) == said["tickets"]
    assert bodies(home)[: len(before)] == before and verified(home, said["head"])["ok"]
    assert b"555 0100" not in store(home).read_bytes()


def test_its_tickets_gain_their_comments_and_the_next_one_is_news(said, lead, triage):
    assert "stored for the first time: 5" in lead.imports(EXPORT)
    [comment] = triage.use(next_ticket, id="KET-7")["ticket"]["comments"]
    assert comment.endswith("We need two metres.")
    report = lead.imports(EXPORT.replace("green.,Home,", "green.,Home,It is still red."))
    assert "Changed after it was resolved (see tickets --changed): KET-5\n" in report


def test_a_reply_that_came_just_before_the_upgrade_is_reported(said, lead):
    lead.imports(EXPORT.replace("KET-1,Open,03/Mar", "KET-1,Open,04/Mar"))
    reply = {"createdAt": "2026-03-04T09:00:00Z", "body": "Now it smokes."}
    lead.imports([{"id": "KET-2", "title": "Smell of burning", "comments": [reply]}])
    assert [row["id"] for row in lead.listed("--changed")] == ["KET-1", "KET-2"]
