"""forget: no file of the store keeps a ticket's words, and the chain can still be checked."""

import json
import re
import shutil
import sys

import pytest
from queue_support import lead_fixture, minutes_later, queue_fixture, ticket  # noqa: F401
from support import KEY, ROOT, TICKET, bodies, sql, store, verified, walk

from ledger import verify_file
from triage_agent import MACHINE, next_ticket

RELEASED = ROOT / "tests/stored_data/1b6d4eb"


def stored_bytes(home):
    return b"".join(file.read_bytes() for file in home.rglob("*") if file.is_file())


def note(text):
    return "gather_context", {"note": text}


def test_no_file_keeps_a_word_of_a_ticket_with_a_long_life(triage, lead, home, monkeypatch):
    secret = ticket(1, subject="SECRET subject", body="SECRET body " * 5000)
    lead.imports([secret, ticket(2), ticket(3)])
    lead.imports([secret | {"body": "SECRET update", "plan": "SECRET plan"}], "--keep", "plan")
    lead.imports([secret | {"body": "", "updated": "SECRET time"}], "--first", "id=01")
    claim = triage.use(next_ticket)
    walk(triage, [TICKET[0], note("SECRET before a fork")])
    assert "error" in triage.step("SECRET as an action", {"SECRET as a name": "SECRET"})
    triage.fork_at(claim["seq"])
    assert "error" in triage.step(*note("SECRET in a closed session"), session=claim["session"])
    walk(triage, [TICKET[0], note("SECRET before a lapse")], triage.ledger.resolve("01"))
    minutes_later(monkeypatch, 30)
    triage.use(next_ticket)
    walk(triage, [("escalate", {"team": "SECRET team", "reason": "SECRET reason"})])
    walk(triage, TICKET, triage.use(next_ticket)["session"])
    lead("reopen", "01", "--reason", "SECRET reopening")
    triage.use(next_ticket, id="01")
    receipt = walk(triage, [*TICKET[:2], ("resolve", {"resolution": "SECRET refund"})])["receipt"]
    others, hashes = lead.listed()[1:], sql(home, "SELECT hash FROM entries")
    assert b"SECRET" in stored_bytes(home)

    assert lead("forget", "01", "--yes").startswith("Erased all of ticket 01 but its id.")

    assert b"SECRET" not in stored_bytes(home)
    forgotten, *rest = lead.listed()
    assert {k: v for k, v in forgotten.items() if v} == {"id": "01", "status": "forgotten"}
    assert [row | {"plan": None} for row in rest] == others  # No ticket has that column now.
    assert sql(home, "SELECT hash FROM entries")[:-1] == hashes
    record, erased = bodies(home)[-1], sum("erased_by" in entry for entry in bodies(home))
    assert record["action"] == "forget_ticket" and record["by"] and len(record["erases"]) == erased
    lead("export", "-o", export := home.parent / "ledger.jsonl")
    for result in verified(home, receipt), verify_file(export, [receipt]):
        assert (result["ok"], result["erased"]) == (True, erased)
    assert triage.use(next_ticket)["ticket"]["id"] == "03"


def test_words_that_strayed_are_listed_with_commands_that_erase_them(queue, lead, home):
    finished = walk(queue, TICKET, queue.use(next_ticket)["session"])["session"]
    claim = queue.use(next_ticket)["session"]
    assert queue.step(*note("SECRET, mistyped"), session="s0")["error"] == "unknown_session"
    assert "error" in queue.step(*note("SECRET, in the last session"), session=finished)
    with MACHINE.open(home) as stateless:
        assert "error" in stateless.step(*note("SECRET, with no session"))
    reset = queue.reset_session(claim)
    walk(queue, [TICKET[0], note("SECRET, after a reset")], reset["session"])
    queue.fork_at(reset["seq"])
    walk(queue, [TICKET[0], note("SECRET, in a fork of that")])
    decision = "resolve", {"resolution": "SECRET, and long enough to be a quotation"}
    walk(queue, [*TICKET[:2], decision], claim)
    assert "error" in queue.step(*decision, session="s0")
    suspects = re.findall("sessions erase (.*)", lead("forget", "02", "--yes"))
    assert reset["session"] in suspects and finished not in suspects
    assert b"SECRET, after a reset" in stored_bytes(home)
    for suspect in suspects:
        lead("sessions", "erase", suspect, "--yes")
    assert b"SECRET" not in stored_bytes(home) and verified(home)["ok"]
    assert (lead.listed()[0]["status"], lead.listed()[0]["notes"]) == (
        "resolved",
        ["Charged twice."],
    )


def on_the_phone(home, text):
    """A session of its own, about no ticket."""
    with MACHINE.open(home) as gate:
        return walk(gate, [TICKET[0], note(text), TICKET[2]])["session"]


def test_of_other_sessions_only_what_quotes_the_customer_is_erased(triage, lead, home):
    address = "I have moved to 4 SECRET Road, above the baker"
    subject = "Cannot log in to my account"
    body = f"<p>Hello. {address}. Thank you for your help.</p>"
    lead.imports([ticket(1, subject=subject, body=body), ticket(2, subject=subject)])
    claim = triage.use(next_ticket)["session"]
    innocent = [on_the_phone(home, "Bob rang about his invoice.")]
    walk(triage, TICKET, claim)
    innocent += [on_the_phone(home, text) for text in (subject, "Thank you for your help.")]
    innocent += [on_the_phone(home, TICKET[1][1]["note"])]
    quoting = on_the_phone(home, f"She wrote: {address}!")
    other = walk(triage, TICKET, triage.use(next_ticket)["session"])["session"]
    assert "error" in triage.step(*note(address), session="s0")

    said = lead("forget", "01", "--yes")

    assert quoting in said.splitlines()[0] and b"SECRET" not in stored_bytes(home)
    assert {*innocent} <= {*re.findall("sessions erase (.*)", said)}
    for session in *innocent, other:
        assert triage.get_session(session)["status"] == "finished"


@pytest.mark.parametrize("steps", [TICKET[:1], TICKET], ids=["held", "decided"])
def test_erasing_a_ticket_s_session_keeps_the_queue_s_count(queue, lead, home, steps):
    for id in "01", "02":
        walk(queue, steps, queue.use(next_ticket)["session"])
        lead("sessions", "erase", id, "--yes")
    assert lead.statuses()["02"] == ("resolved" if steps == TICKET else "closed")
    lead("reopen", "01", "--reason", "Once more.")
    replies = [queue.use(next_ticket) for _ in range(2)]
    assert [(r["ticket"]["id"], r["remaining"]) for r in replies] == [("03", 1), ("01", 0)]
    assert verified(home)["ok"]


def test_other_work_is_left_whole(queue, lead, home, monkeypatch):
    earlier = walk(queue, TICKET[:1])["session"]
    queue.use(next_ticket)
    rival = queue.use(next_ticket)["session"]
    assert "error" in queue.step(*note("Too early."), session=rival)
    walk(queue, TICKET[1:2], earlier)
    minutes_later(monkeypatch, 31)
    later = walk(queue, TICKET[:2], queue.reset_session()["session"])["session"]
    lead("forget", "01", "--yes")
    assert {entry.get("topic") for entry in bodies(home) if "erased_by" in entry} == {"01"}
    for session, steps in (rival, TICKET), (earlier, TICKET[2:]), (later, TICKET[2:]):
        assert walk(queue, steps, session)["state"]["stage"] == "resolved"


@pytest.mark.parametrize("steps", [None, TICKET[:2], TICKET], ids=["waiting", "held", "decided"])
def test_nothing_brings_a_forgotten_ticket_back(queue, lead, home, monkeypatch, steps):
    if steps:
        claim = queue.use(next_ticket)
        walk(queue, steps)
    lead("forget", "01", "--yes")
    if steps:
        assert "error" in queue.step(*TICKET[2], session=claim["session"])
        assert "error" in queue.fork_at(claim["seq"], claim["session"])
        assert queue.get_session(claim["session"])["status"] == "erased"
    for flags in [], ["--all"], ["--same-source"]:
        assert "1 skipped (1 forgotten)" in lead.imports([ticket(1)], *flags)
    assert "it is forgotten" in lead("reopen", "01", "--reason", "Undo.", code=1)
    assert "it is forgotten" in queue.use(next_ticket, id="01")["message"]
    minutes_later(monkeypatch, 30)
    reply = queue.use(next_ticket)
    assert (reply["ticket"]["id"], reply["remaining"]) == ("02", 1)
    assert b"body 1" not in stored_bytes(home) and verified(home)["ok"]


def test_forgetting_again_takes_what_a_slow_agent_wrote_since(queue, lead, home):
    claim = queue.use(next_ticket)
    lead("forget", "01", "--yes")
    assert "error" in queue.step(*note("SECRET"), session=claim["session"])
    lead("forget", "01", "--yes")
    assert b"SECRET" not in stored_bytes(home) and verified(home)["ok"]
    assert queue.use(next_ticket)["remaining"] == 1


@pytest.mark.parametrize(("answer", "kept"), [(None, True), ("", True), ("n", True), ("Y", False)])
def test_it_asks_first(queue, lead, home, monkeypatch, answer, kept):
    class Keyboard:
        def isatty(self):
            return answer is not None

        def readline(self):
            return answer

    monkeypatch.setattr(sys, "stdin", Keyboard())
    said = lead("forget", "01", code=int(kept))
    assert ("nothing was erased" in said.lower()) == kept == (b"body 1" in stored_bytes(home))


def test_forgetting_hides_no_damage(queue, lead, home):
    sql(home, "UPDATE entries SET body = replace(body, 'body 1', 'edited')")
    assert "Entry 1 was edited" in lead("forget", "01", "--yes", code=1)
    assert not verified(home)["ok"]


@pytest.fixture
def released(home, monkeypatch):
    """What version 0.1.0 said of its store, in which T-1 is resolved, T-2 held and T-3 waiting."""
    home.mkdir()
    shutil.copy(RELEASED / "keyed.sqlite3", store(home))
    monkeypatch.setenv("LEDGER_KEY", KEY)
    return json.loads((RELEASED / "said.json").read_text())["keyed"]


def test_a_released_store_forgets(released, lead, home, triage):
    words = [b"Double charge", b"ending 4242", b"Too early", b"on the third", b"the second one"]
    assert all(word in stored_bytes(home) for word in words)
    lead("forget", "T-1", "--yes")
    assert [word for word in words if word in stored_bytes(home)] == []
    assert lead.statuses() == {"T-1": "forgotten", "T-2": "in_progress", "T-3": "waiting"}
    result = verified(home, released["head"])
    assert (result["ok"], result["erased"]) == (True, 9)
    lead("forget", "T-2", "--yes")
    reply = triage.use(next_ticket)
    assert (reply["ticket"]["id"], reply["remaining"]) == ("T-3", 0)


def test_a_released_store_counts_a_reopened_ticket(released, lead, triage):
    walk(triage, TICKET[1:], released["tickets"][1]["session"])
    lead("reopen", "T-2", "--reason", "Still locked out.")
    replies = [triage.use(next_ticket) for _ in range(2)]
    assert [(r["ticket"]["id"], r["remaining"]) for r in replies] == [("T-3", 1), ("T-2", 0)]
