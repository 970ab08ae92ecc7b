"""search_tickets: what a model can learn from other tickets, and what it cannot."""

import json

import pytest
from queue_support import SAMPLE, add_tickets, lead_fixture, queue_fixture, ticket  # noqa: F401
from support import ERAS, TICKET, TRIAGE, bodies, serve, sql, walk

from triage_agent import next_ticket, search_tickets, work_the_queue


def found(gate, words):
    return [match["id"] for match in gate.use(search_tickets, words=words)["matches"]]


def add_bodies(gate, *texts):
    add_tickets(gate.ledger, [ticket(n, subject="Hi", body=text) for n, text in enumerate(texts)])


def test_a_match_has_its_decision_and_none_of_the_customers_details(triage, lead, home):
    secret = {"body": "Kettle SECRET", "comments": ["SECRET"], "plan": "SECRET"}
    lead.imports([ticket(n, **secret) for n in (1, 2, 3)], "--keep", "plan")
    steps = [TICKET[0], ("gather_context", {"note": "SECRET"}), TICKET[2]]
    walk(triage, steps, triage.use(next_ticket)["session"])
    held = walk(triage, steps[:2], triage.use(next_ticket)["session"])["session"]
    before = bodies(home)
    reply = triage.use(search_tickets, words="kettle")
    classified = {"category": "billing", "priority": "high"}
    decision = {"decision": {"resolve": {"resolution": "Refunded."}}}
    assert reply["matches"] == [
        {"id": "01", "subject": "subject 1", "status": "resolved"} | classified | decision,
        {"id": "03", "subject": "subject 3", "status": "waiting"},
        {"id": "02", "subject": "subject 2", "status": "in_progress"} | classified,
    ]
    assert "customer's words" in reply["matches_note"] and "SECRET" not in json.dumps(reply)
    assert bodies(home) == before and triage.current == held


def test_any_word_may_match_and_rare_ones_count_for_more(triage):
    add_bodies(triage, "a leak", *["the kettle"] * 7, "the kettle has a leak", "nothing")
    assert found(triage, "the KETTLE, leak!") == ["08", "00", "07", "06", "05"]
    assert found(triage, "toaster") == []


def test_a_word_counts_for_more_in_the_subject(triage):
    add_tickets(triage.ledger, [ticket(1, subject="Leak"), ticket(2, body="leak")])
    assert found(triage, "leak") == ["01", "02"]


@pytest.mark.parametrize(
    ("words", "match", "no_match"),
    [
        ("charge", "I was CHARGED.", "It is discharged."),
        ("log", "See the log.", "My login fails."),
        ("1000", "Error 1000.", "Error 10001."),
        ("GRÖSSE", "Die Größe", "Die Grüße"),
        ("cafe", "<p>Un caf&eacute;</p>", "Un thé"),
        ("ошибка", "ОШИБКА входа", "Привет"),
        ("エラー", "APIエラーです", "こんにちは"),
        ("किताब", "मेरी किताब", "क त ब"),
        ("div body", "My body", "<div>Hello</div>"),
        ("50% (a*", "It is 50", "None"),
    ],
)
def test_what_a_word_finds(triage, words, match, no_match):
    add_bodies(triage, match, no_match)
    assert found(triage, words) == ["00"]


def test_it_finds_an_id_a_comment_and_only_the_newest_text(queue, lead):
    lead.imports([ticket(1, body="kettle"), ticket(2, comments=["2026-03-02 09:00;ana;toaster"])])
    lead.imports([ticket(1, body="fridge")])
    words = "kettle", "fridge", "toaster", "03", "ana"
    assert [found(queue, word) for word in words] == [[], ["01"], ["02"], ["03"], []]


def test_a_forgotten_or_damaged_ticket_is_never_found(queue, lead, home):
    lead.imports([ticket(1, body="a new body")])
    walk(queue, TICKET, queue.use(next_ticket)["session"])
    lead("forget", "01", "--yes")
    sql(home, "UPDATE entries SET body = replace(body, 'subject 2', 'subject forged')")
    assert found(queue, "01 subject body refunded forged") == ["03"]


@pytest.mark.parametrize("words", ["?!", " ".join(f"w{n}" for n in range(51))])
def test_no_words_or_too_many_are_refused(queue, words):
    assert "1 to 50" in queue.use(search_tickets, words=words)["message"]


def test_the_prompt_and_the_hints_lead_to_it(queue):
    assert "search_tickets" in work_the_queue()
    assert "search_tickets" in queue.use(next_ticket)["next_hint"]
    assert "search_tickets" in json.dumps(walk(queue, TICKET[:1])["next_action_schemas"])


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.slow
def test_a_client_finds_each_example_tickets_forerunner(lead, home, era):
    lead("import", SAMPLE)
    with serve(TRIAGE, home, era) as client:
        assert client.ask("list_tools")["tools"][-1]["annotations"]["readOnlyHint"]
        for id, earlier in {"00424": "00423", "00427": "00417", "00428": "00418"}.items():
            words = client.call("next_ticket", id=id)["ticket"]["body"]
            matches = client.call("search_tickets", words=words)["matches"]
            assert [match["id"] for match in matches[:2]] == [id, earlier]
