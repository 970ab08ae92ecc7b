"""The queue from one day to the next: a later export, another source, reopening, and the story."""

import os
import random
import re
import shlex
import shutil

import pytest
from queue_support import lead_fixture, minutes_later, queue_fixture, ticket  # noqa: F401
from support import ROOT, TICKET, TRIAGE, bodies, command, verified, walk

from triage_agent import add_tickets, next_ticket


def drained(gate):
    """Claim all that waits: each id, and how many were said to remain."""
    replies = iter(lambda: gate.use(next_ticket), None)
    claims = []
    while (reply := next(replies))["ticket"]:
        claims.append((reply["ticket"]["id"], reply["remaining"]))
    return claims


def decide_next(gate):
    return walk(gate, TICKET, gate.use(next_ticket)["session"])


def test_the_story_in_the_manual(tmp_path):
    def without_chance(text):
        return re.sub(r"\bs[0-9a-f]{10}\b|[0-9a-f]{32,}", "?", text)

    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    page = (ROOT / "docs/ticket-queue.md").read_text(encoding="utf-8")
    story = "".join(re.findall(r"(?ms)^```console\n(.*?)^```", page))
    told = re.findall(r"(?m)^\$ triage-agent (.*)\n((?:[^$].*\n)*)", story)
    assert {line.split()[0] for line, _ in told} >= {"import", "reopen", "forget", "verify"}
    for line, expected in told:
        typed = "".join(re.findall(r"(?m)^> (.*\n)", expected))
        shown = command(TRIAGE, *shlex.split(line), stdin=typed, cwd=tmp_path).stdout
        pattern = re.escape(without_chance(expected)).replace(re.escape("...\n"), r"(?:.*\n)*")
        assert re.fullmatch(pattern, without_chance(shown)), f"$ {line}\n{shown}"


def test_a_changed_ticket_keeps_its_place_and_the_model_gets_the_new_text(queue, lead):
    said = lead.imports([ticket(4), ticket(2), ticket(1, body="Please cancel.")])
    assert said.startswith("1 new, 1 changed, 1 unchanged, 0 skipped.") and "Changed: 01" in said
    assert queue.use(next_ticket)["ticket"] == ticket(1, body="Please cancel.")
    assert drained(queue) == [("02", 2), ("03", 1), ("04", 0)]
    assert lead.listed("--changed") == []


def test_the_same_export_again_writes_nothing(queue, lead, home):
    export = [ticket(1, body="new"), ticket(2, status="solved"), ticket(9, status="closed")]
    lead.imports(export)
    before = bodies(home)
    assert lead.imports(export).startswith("0 new, 0 changed, 1 unchanged, 2 skipped (2 closed).")
    assert bodies(home) == before


def test_an_export_without_bodies_loses_none(queue, lead):
    said = lead.imports("id,subject\n01,renamed\n02,subject 2\n")
    assert said.startswith("0 new, 1 changed, 1 unchanged") and "It has no body" in said
    assert queue.use(next_ticket)["ticket"] == ticket(1, subject="renamed")


def test_a_change_after_a_claim_or_a_decision_is_reported(queue, lead, monkeypatch):
    decided = decide_next(queue)["session"]
    queue.use(next_ticket)
    said = lead.imports([ticket(number, body="Please cancel.") for number in (1, 2, 3)])
    assert re.search("after it was resolved .*: 01\n.*while in progress .*: 02\n", said)
    assert [row["id"] for row in lead.listed("--changed")] == ["01", "02"]
    assert lead.statuses() == {"01": "resolved", "02": "in_progress", "03": "waiting"}
    assert decided in lead("sessions", "show", "01")
    minutes_later(monkeypatch, 30)
    for reply in queue.get_session(), queue.use(next_ticket):
        assert reply["ticket"] == ticket(2, body="Please cancel.")
        assert "has been updated" in reply["ticket_note"]


def test_a_ticket_that_is_now_closed_leaves_the_queue(queue, lead, monkeypatch, home):
    decide_next(queue)
    held = queue.use(next_ticket)
    scrubbed = ticket(3, subject="SCRUBBED", body="SCRUBBED", status="deleted")
    said = lead.imports(
        [ticket(1, status="solved"), ticket(2, state="closed"), scrubbed, ticket(4)]
    )
    assert "3 skipped (2 closed, 1 deleted)" in said and "out of the queue: 02, 03" in said
    assert lead.statuses() == {"01": "resolved", "02": "closed", "03": "closed", "04": "waiting"}
    assert queue.step(*TICKET[0], session=held["session"])["error"] == "invalid_transition"
    assert queue.fork_at(held["seq"], held["session"])["error"] == "cannot_fork"
    minutes_later(monkeypatch, 30)
    assert drained(queue) == [("04", 0)]
    assert verified(home)["ok"] and "closed" in lead("sessions", "ls") and lead("status")


def test_a_closed_ticket_that_is_open_again_comes_back(queue, lead):
    lead.imports([ticket(1, status="solved")])
    assert "Back in the queue: 01" in lead.imports([ticket(1, body="Still broken.")])
    assert drained(queue) == [("02", 2), ("03", 1), ("01", 0)]
    assert queue.get_session()["ticket"]["body"] == "Still broken."


def test_all_takes_the_closed_ones(lead):
    export = [ticket(1, status="closed"), ticket(2, status="deleted"), ticket(3, pull_request={})]
    assert "1 new, 0 changed, 0 unchanged, 2 skipped (1 deleted, 1 pull request)" in lead.imports(
        export, "--all"
    )


@pytest.mark.parametrize(
    "other",
    [
        [ticket(4), ticket(2), ticket(1, subject="Another", body="story")],
        [ticket(4), ticket(1, subject="Another", body="story", state="closed")],
        "id,title\n04,Fourth\n01,Another\n",
        "id,title\n03,Third\n02,subject 2\n01,Another\n",
    ],
)
def test_a_second_source_is_stopped_until_it_has_a_prefix(queue, lead, home, other):
    before = bodies(home)
    refused = lead.imports(other, code=1)
    assert "ticket 01 is 'subject 1' on record and 'Another' here" in refused
    assert "--prefix" in refused and bodies(home) == before
    lead.imports(other, "--prefix", "web-", "--all")
    subjects = {row["id"]: row["subject"] for row in lead.listed()}
    assert (subjects["01"], subjects["web-01"]) == ("subject 1", "Another")


def test_a_ticket_that_was_wholly_rewritten_can_be_updated(queue, lead):
    lead.imports([rewritten := ticket(1, subject="Another", body="story")], "--same-source")
    assert queue.use(next_ticket)["ticket"] == rewritten


def test_a_reopened_ticket_is_decided_afresh_and_the_old_decision_stays(queue, lead, home):
    old = decide_next(queue)
    assert old["session"] in lead("reopen", "01", "--reason", "The refund bounced.")
    queue.fork_at(old["seq"], old["session"])  # It is allowed, and must not pass for a decision.
    assert (lead.listed()[0]["status"], lead.listed()[0]["resolution"]) == ("waiting", None)
    assert drained(queue) == [("02", 2), ("03", 1), ("01", 0)]
    assert queue.get_session()["reopened"] == {
        "reason": "The refund bounced.",
        "earlier_decision": {"resolve": {"resolution": "Refunded."}},
    }
    walk(queue, [*TICKET[:2], ("resolve", {"resolution": "Sent a cheque."})])
    assert lead.listed()[0]["resolution"] == "Sent a cheque."
    assert "Refunded." in lead("sessions", "show", old["session"]) and verified(home)["ok"]


def test_only_a_ticket_that_is_over_can_be_reopened(queue, lead):
    decide_next(queue)
    queue.use(next_ticket)
    for id, why in {"02": "it is in_progress", "03": "it is waiting", "1": "no ticket '1'"}.items():
        assert why in lead("reopen", id, "--reason", "Why not?", code=1)
    assert "--reason must have" in lead("reopen", "01", "--reason", " ", code=1)


@pytest.mark.parametrize("words", [("reopen", "1", "--reason", "r"), ("forget", "1", "--yes")])
def test_a_wrong_folder_gets_no_store(lead, home, words):
    assert "no ticket" in lead(*words, code=1) and not os.path.exists(home)


@pytest.mark.parametrize("seed", range(3))
def test_any_mix_of_days_keeps_the_order_and_the_count(triage, lead, home, seed):
    """Against a model of the queue that is only a list."""
    dice, waiting, status = random.Random(seed), [], {}
    for turn in range(70):
        number = dice.randrange(8)
        id, move = f"0{number}", dice.choice("ooocccnnnpprrf" if turn > 30 else "ooocnnpr")
        was = now = status.get(id)
        if move == "o":
            add_tickets(triage.ledger, [ticket(number, body=f"day {turn}")])
            now = "waiting" if was in (None, "closed") else was
        elif move == "c":
            add_tickets(triage.ledger, [ticket(number, skip="closed")])
            now = "closed" if was == "waiting" else was
        elif move == "r" and was in ("closed", "resolved"):
            lead("reopen", id, "--reason", "Again.")
            now = "waiting"
        elif move == "f" and was:
            lead("forget", id, "--yes")
            now = "forgotten"
        elif (move == "n" and waiting) or (move == "p" and was == "waiting"):
            reply = triage.use(next_ticket, **({"id": id} if move == "p" else {}))
            id, now = id if move == "p" else waiting[0], "resolved"
            assert (reply["ticket"]["id"], reply["remaining"]) == (id, len(waiting) - 1)
            walk(triage, TICKET, reply["session"])
        status |= {id: now} if now else {}
        waiting = [id for id in dict.fromkeys([*waiting, id]) if status.get(id) == "waiting"]
    assert lead.statuses() == status
    assert drained(triage) == list(zip(waiting, reversed(range(len(waiting))), strict=True))
    assert verified(home)["ok"]
