"""The queue from one day to the next: a later export, another source, and reopening."""

import json
import os
import random
import re
import shutil

import pytest
from queue_support import add_tickets, lead_fixture, minutes_later, queue_fixture, ticket  # noqa: F401
from support import ROOT, TICKET, bodies, store, verified, walk

from triage_agent import next_ticket


def drained(gate):
    """Claim all that waits: each id, and how many were said to remain."""
    replies = iter(lambda: gate.use(next_ticket), None)
    claims = []
    while (reply := next(replies))["ticket"]:
        claims.append((reply["ticket"]["id"], reply["remaining"]))
    return claims


def decide_next(gate):
    return walk(gate, TICKET, gate.use(next_ticket)["session"])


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


def on(day, number, **changes):
    return ticket(number, updated_at=f"2026-03-0{day}T09:00:00Z", **changes)


def test_a_decided_ticket_comes_back_only_once_the_desk_has_closed_and_reopened_it(queue, lead):
    decide_next(queue)
    for day, status in (1, "open"), (2, "solved"), (1, "open"), (3, "closed"):
        lead.imports([on(day, 1, status=status)])
        assert lead.statuses()["01"] == "resolved"
    assert "Back in the queue: 01" in lead.imports([on(4, 1, status="open")])
    reply = queue.use(next_ticket, id="01")
    assert reply["reopened"]["earlier_decision"] == {"resolve": {"resolution": "Refunded."}}
    assert "has been updated" not in reply["ticket_note"]
    walk(queue, TICKET)
    assert "1 unchanged" in lead.imports([on(4, 1, status="open")])


def test_all_does_not_take_a_decided_ticket_twice(triage, lead):
    lead.imports([ticket(1, status="solved")], "--all")
    decide_next(triage)
    assert "1 unchanged" in lead.imports([ticket(1, status="solved")], "--all")


def test_an_older_row_changes_nothing(triage, lead, home):
    lead.imports([on(1, 1), on(1, 2), on(1, 3)])
    today = [on(3, 1, body="No refund."), on(3, 2, status="solved"), on(3, 3)]
    lead.imports([*today, on(3, 4, status="solved")])
    before = bodies(home)
    said = lead.imports([on(2, 1), on(2, 2), on(2, 3, status="solved"), on(2, 4)])
    assert "4 skipped (4 older)" in said and bodies(home) == before
    assert lead.statuses() == {"01": "waiting", "02": "closed", "03": "waiting"}
    assert triage.use(next_ticket)["ticket"]["body"] == "No refund."


def test_the_order_of_day_and_month_comes_from_the_file_or_is_asked_for(lead):
    lead.imports([ticket(1, updated="4/2/2026")])
    march = ticket(1, updated="3/9/2026")
    assert "--dates dmy or --dates mdy" in lead.imports([march], code=1)
    assert "1 older" in lead.imports([march], "--dates", "mdy")
    assert "1 older" in lead.imports([march, ticket(2, updated="3/30/2026")])
    dotted = [ticket(1, updated="03.05.2026")]
    assert "a date with dots" in lead.imports(dotted, "--dates", "mdy", code=1)
    assert "time 'gestern' cannot be read" in lead.imports([ticket(1, updated="gestern")])


@pytest.mark.parametrize("direction", [1, -1])
def test_of_two_rows_for_one_ticket_the_newer_stands(triage, lead, direction):
    rows = [on(1, 1), on(1, 2), on(1, 3), on(1, 3), on(2, 1, status="solved"), on(2, 2, body="b")]
    assert "2 new, 0 changed, 0 unchanged, 4 skipped (" in lead.imports(rows[::direction])
    assert lead.statuses() == {"02": "waiting", "03": "waiting"}
    assert triage.use(next_ticket, id="02")["ticket"]["body"] == "b"


def test_two_tickets_with_one_id_are_refused(lead):
    for rows in [ticket(1), ticket(1, body="b")], [on(1, 1), on(2, 1, subject="a", body="b")]:
        assert "row 2 repeats the id '01' of row 1, but differs" in lead.imports(rows, code=1)
    assert lead.listed() == [] and "1 new" in lead.imports(rows, "--same-source")


def test_import_says_what_it_took_and_what_it_left(lead):
    said = lead.imports("id,title,status\n1,a,New\n2,b,New\n3,c,Fertig\n4,d,Done\n5,,New\n")
    assert said.startswith("3 new, 0 changed, 0 unchanged, 2 skipped (1 closed, 1 blank).")
    assert "Taken, by status: New (2), Fertig (1)\nSkipped as closed, by status: Done (1)" in said
    assert "neither subject nor body: 5" in said and "no status" not in said
    assert "It has no status" in lead.imports([ticket(6, status=None)])


def test_a_deeply_nested_cell_is_refused(lead):
    export = '{"id": 1, "title": "a", "status": ' + '{"name": ' * 1100 + '"x"' + "}" * 1101
    assert "nested too deeply" in lead.imports(export, code=1)


def test_kept_columns_reach_the_model_and_can_change(triage, lead):
    more = {"Plan": "Pro", "tags": ["vip", "eu"], "requester": {"id": 4, "name": "Ada"}, "n": 1}
    lead.imports([ticket(1, **more)], "--keep", "plan", "--keep", "Tags", "--keep", "requester")
    reply = triage.use(next_ticket)
    assert reply["ticket"]["kept"] == {"Plan": "Pro", "tags": "vip, eu", "requester": "Ada"}
    assert "customer's words" in reply["ticket_note"]
    assert "1 unchanged" in lead.imports([ticket(1, Plan="Free")])
    export = [ticket(1, Plan="Free", tags=[])]
    assert "1 changed" in lead.imports(export, "--keep", "PLAN", "--keep", "tags")
    assert triage.get_session()["ticket"]["kept"] == {"Plan": "Free", "requester": "Ada"}
    for flag in "--keep=Tier", "--first=Tier=1":
        assert "has no 'Tier' column" in lead.imports(export, flag, code=1)


def test_urgent_tickets_go_first(queue, lead):
    export = [ticket(3, level="High"), ticket(4, level="low"), ticket(5, level={"name": "URGENT"})]
    flags = "--first", "Level=urgent", "--first", "level = high"
    assert "Put first: 03, 05" in lead.imports(export, *flags)
    assert "Put first" not in lead.imports(export, *flags)
    assert drained(queue) == [("03", 4), ("05", 3), ("01", 2), ("02", 1), ("04", 0)]
    assert "Priority=Urgent" in lead.imports(export, "--first", "urgent", code=2)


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
        [ticket(4), ticket(1, subject="Another", body="story", spam=True)],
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
    assert subjects["01"] == "subject 1" and lead.statuses()["01"] == "waiting"
    assert subjects.get("web-01") == (None if "spam" in str(other) else "Another")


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
    first, solved = [], set()  # Those that were put first, and those that the desk has as closed.
    for turn in range(90):
        number = dice.randrange(8)
        id, move = f"0{number}", dice.choice("ooouucccnnnpprrf" if turn > 40 else "oouucnnpr")
        was = now = status.get(id)
        if move in "ou":
            add_tickets(triage.ledger, [ticket(number, body=f"day {turn}", first=move == "u")])
            is_back = was == "closed" or (was == "resolved" and id in solved)
            now = "waiting" if is_back or not was else was
            first += [id] * (move == "u")
            solved -= {id}
        elif move == "c":
            add_tickets(triage.ledger, [ticket(number, skip="closed")])
            now = "closed" if was == "waiting" else was
            solved |= {id}
        elif move == "r" and was in ("closed", "resolved"):
            lead("reopen", id, "--reason", "Again.")
            now = "waiting"
        elif move == "f" and was:
            lead("forget", id, "--yes")
            now = "forgotten"
        elif (move == "n" and waiting) or (move == "p" and was == "waiting"):
            reply = triage.use(next_ticket, **({"id": id} if move == "p" else {}))
            id, now = id if move == "p" else [*first, *waiting][0], "resolved"
            assert (reply["ticket"]["id"], reply["remaining"]) == (id, len(waiting) - 1)
            walk(triage, TICKET, reply["session"])
        status |= {id: now} if now else {}
        waiting = [id for id in dict.fromkeys([*waiting, id]) if status.get(id) == "waiting"]
        first = [id for id in dict.fromkeys(first) if id in waiting]
    assert lead.statuses() == status
    waiting = list(dict.fromkeys(first + waiting))
    assert drained(triage) == list(zip(waiting, reversed(range(len(waiting))), strict=True))
    assert verified(home)["ok"]


def test_a_queue_that_version_0_2_0_wrote_opens_whole_and_goes_on(triage, lead, home):
    released = ROOT / "tests/stored_data/aa8cf74"
    said = json.loads((released / "said.json").read_text())["queue"]
    home.mkdir()
    shutil.copy(released / "queue.sqlite3", store(home))
    before = bodies(home)
    sessions = json.loads(lead("sessions", "ls", "--json"))
    for rows, old_rows in (lead.listed(), said["tickets"]), (sessions, said["sessions"]):
        assert [row | old for row, old in zip(rows, old_rows, strict=True)] == rows
    assert [row["id"] for row in lead.listed("--since", "0")] == ["T-3"]
    assert store(home).read_bytes() == (released / "queue.sqlite3").read_bytes()

    export = "id,subject,status\nT-2,Subject 2,open\nT-3,Subject 3,{}\nT-5,Subject 5,new\n"
    assert "1 unchanged, 2 skipped" in lead.imports(export.format("solved"), "--first=id=T-5")
    assert "Back in the queue: T-3" in lead.imports(export.format("open"))
    replies = [decide_next(triage) | triage.get_session() for _ in range(4)]
    assert [reply["ticket"]["id"] for reply in replies] == ["T-5", "T-4", "T-1", "T-3"]
    assert replies[1]["ticket"]["body"] == "New words"
    assert replies[2]["reopened"]["earlier_decision"] == {"resolve": {"resolution": "Refunded."}}
    assert drained(triage) == [] and bodies(home)[: len(before)] == before
    assert verified(home, said["head"])["ok"]


@pytest.mark.parametrize(
    ("first", "then"), [("web-", ""), ("", "web-"), ("web-", "Web"), ("0", "")]
)
@pytest.mark.parametrize("numbers", [(1, 2, 3, 4), (2,)], ids=["among others", "alone"])
def test_a_slip_of_the_prefix_brings_no_ticket_back(lead, home, first, then, numbers):
    lead.imports([ticket(1), ticket(2), ticket(3)], "--prefix", first)
    lead("forget", f"{first}02", "--yes")
    before, export = bodies(home), list(map(ticket, numbers))
    refused = lead.imports(export, "--prefix", then, code=1)
    assert f"import it with {f'--prefix {first}' if first else 'no --prefix'}." in refused
    assert bodies(home) == before and b"body 2" not in store(home).read_bytes()
    assert f"{len(numbers)} new" in lead.imports(export, "--prefix", then, "--new-source")


def test_another_source_may_have_a_forgotten_tickets_number(lead):
    lead.imports([ticket(1), ticket(2)], "--prefix", "web-")
    lead("forget", "web-02", "--yes")
    assert "2 new" in lead.imports([ticket(n, subject="Another", body="story") for n in (1, 2)])


@pytest.mark.parametrize("flags", [(["--id-column", "id"], []), ([], ["--id-column", "id"])])
def test_a_ticket_keeps_the_id_by_which_it_came(lead, home, flags):
    export = [ticket(n, ticketNumber=f"T{n}") for n in (1, 2, 3)]
    lead.imports(export[:2], *flags[0])
    kept, forgotten = lead.statuses()
    lead("forget", forgotten, "--yes")
    said = lead.imports(export, *flags[1])
    assert said.startswith("1 new, 0 changed, 1 unchanged, 1 skipped (1 forgotten).")
    assert "Forgotten under its other id" in said and b"body 2" not in store(home).read_bytes()
    assert "0 new" in lead.imports(export, *flags[0])
    lead.imports([export[0] | {"status": "solved"}], *flags[1])
    assert lead.statuses()[kept] == "closed"


def test_kept_columns_are_listed_under_names_of_their_own(lead):
    more = {"Plan": "Pro", "Priority": "P1", "state": "new", "=x": "=1"}
    lead.imports([ticket(1, **more), ticket(2)], *(f"--keep={name}" for name in more))
    first, second = lead.listed()
    assert (first["Plan"], first["kept_Priority"], first["priority"]) == ("Pro", "P1", None)
    assert (first["kept_state"], second["Plan"]) == ("new", None)
    header, line, _ = lead("tickets", "--csv").splitlines()
    assert header.endswith(",decided_seq,'=x,Plan,kept_Priority,kept_state")
    assert line.endswith(",'=1,Pro,P1,new")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "flags",
    [
        "--keep\nPlan für\n--closed=Won't do\n--first\nLevel=Very high\n",
        "# Ours\r\n\r\n--keep Plan für \r\n--closed Won't do\r\n--first Level=Very high",
        """--keep 'Plan für' --closed "Won't do" --first Level="Very high"\n""",
    ],
)
def test_a_desks_flags_can_live_in_a_file(lead, tmp_path, flags, encoding):
    (tmp_path / "desk.args").write_bytes(flags.encode(encoding))
    export = "id,title,status,Level,Plan für\n1,a,Won't do,,\n2,b,New,Very high,Pro\n"
    said = lead.imports(export, f"@{tmp_path / 'desk.args'}")
    assert "(1 closed)" in said and "Put first: 2" in said and lead.listed()[0]["Plan für"] == "Pro"
    assert "cannot read the flags in nowhere" in lead.imports(export, "@nowhere", code=2)
