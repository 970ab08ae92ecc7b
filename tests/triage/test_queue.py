"""The ticket queue, from import to the list of decisions."""

import csv
import io
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from queue_support import SAMPLE, add_tickets, lead_fixture, minutes_later, queue_fixture, ticket  # noqa: F401
from support import ERAS, KEY, TICKET, TRIAGE, bodies, command, serve, sql, verified, walk, wire

from triage_agent import next_ticket


def test_tickets_are_claimed_oldest_first(queue):
    replies = [queue.use(next_ticket) for _ in range(4)]
    assert replies[0]["ticket"] == {"id": "01", "subject": "subject 1", "body": "body 1"}
    assert replies[0]["valid_next_actions"] == ["classify"]
    assert [reply["remaining"] for reply in replies] == [2, 1, 0, 0]
    assert replies[3]["ticket"] is None
    add_tickets(queue.ledger, [{"id": "00", "subject": "late", "body": ""}])
    assert queue.use(next_ticket)["ticket"]["id"] == "00"


def test_a_ticket_can_be_pulled_ahead(queue):
    pulled = queue.use(next_ticket, id=" 02 ")
    assert (pulled["ticket"]["id"], pulled["remaining"]) == ("02", 2)
    replies = [queue.use(next_ticket) for _ in range(3)]
    assert [(r["ticket"] and r["ticket"]["id"], r["remaining"]) for r in replies] == [
        ("01", 1),
        ("03", 0),
        (None, 0),
    ]


def test_only_a_waiting_or_lapsed_ticket_can_be_pulled(queue, monkeypatch):
    for _ in range(3):
        queue.use(next_ticket)
    walk(queue, TICKET)
    for id, why in {"02": "is in_progress", "03": "is resolved", "4": "no ticket '4'"}.items():
        refused = queue.use(next_ticket, id=id)
        assert refused["error"] == "validation_failed" and why in refused["message"]
    assert "no ticket" in queue.use(next_ticket, id="01\tupdates")["message"]
    minutes_later(monkeypatch, 30)
    assert [queue.use(next_ticket, id=id)["ticket"]["id"] for id in ("02", "01")] == ["02", "01"]


def test_a_claim_reads_as_much_however_many_are_done(triage):
    def statements_for_a_claim():
        seen = []
        triage.use(next_ticket)
        triage.ledger._connect().set_trace_callback(seen.append)
        assert triage.use(next_ticket)["ticket"]
        triage.ledger._connect().set_trace_callback(None)
        return len(seen)

    add_tickets(triage.ledger, map(ticket, range(300)))
    add_tickets(triage.ledger, [ticket(299, first=True)])
    few = statements_for_a_claim()
    add_tickets(triage.ledger, [ticket(number, first=True) for number in range(200)])
    add_tickets(triage.ledger, [ticket(number, skip="closed") for number in range(290)])
    assert 0 < statements_for_a_claim() <= few


def test_tickets_can_be_filtered_and_summed_up(queue, lead):
    escalate = ("escalate", {"team": "a|b <i>", "reason": "Locked out."})
    for steps in TICKET, [("classify", {"category": "account", "priority": "high"}), TICKET[1]]:
        queue.use(next_ticket)
        walk(queue, steps)
    walk(queue, [escalate])
    assert [row["id"] for row in lead.listed("--priority", "High")] == ["01", "02"]
    assert [row["id"] for row in lead.listed("--priority=high", "--category=account")] == ["02"]
    assert "no such tickets" in lead("tickets", "--summary", "--category", "other")
    assert lead.listed("--summary", "--category", "other") == []
    assert [tuple(row.values()) for row in lead.listed("--summary")] == [
        ("all", None, 3, 100),
        *(("status", status, 1, 33) for status in ("resolved", "escalated", "waiting")),
        *(("category", category, 1, 33) for category in ("billing", "account")),
        ("priority", "high", 2, 67),
        ("escalated_to", "a|b <i>", 1, 33),
    ]
    assert f"high 2 67 {'█' * 13} " in " ".join(lead("tickets", "--summary").split())
    markdown = lead("tickets", "--summary", "--markdown").splitlines()
    assert markdown[:2] == ["| by | value | tickets | percent | bar |", "| --- " * 5 + "|"]
    assert {line.count("|") for line in markdown} == {6} and "<i>" not in markdown[-1]


def test_a_lead_can_list_only_the_later_decisions(queue, lead, monkeypatch):
    def ids(*flags):
        return [row["id"] for row in lead.listed(*flags)]

    for team in "Billing", "billing ":
        minutes_later(monkeypatch, 48 * 60)
        queue.use(next_ticket)
        last = walk(queue, [*TICKET[:2], ("escalate", {"team": team, "reason": "Money."})])
    first, second, waiting = lead.listed()
    assert second["decided_seq"] == last["seq"] and waiting["decided_at"] is None
    for since in first["decided_seq"], first["decided_at"], second["decided_at"][:10]:
        assert ids("--since", since) == ["02"]
    assert ids("--since", "0") == ["01", "02"] and ids("--since", last["seq"]) == []
    assert "2026-03-02" in lead("tickets", "--since", "01/02/2026", code=2)
    assert ids("--status", "escalated", "--status", "waiting") == ["01", "02", "03"]
    assert tuple(lead.listed("--summary")[-1].values()) == ("escalated_to", "Billing", 2, 67)


def test_the_model_gets_the_words_of_an_html_body(triage):
    body = f'<div><img src="data:image/png;base64,{"A" * 9000}"></div><div>Charged twice.</div>'
    add_tickets(triage.ledger, [ticket(1, body=body)])
    assert triage.use(next_ticket)["ticket"]["body"] == "[image]\nCharged twice."


def test_a_claim_from_a_clock_that_was_ahead_holds_up_no_other(queue, monkeypatch):
    year = 365 * 24 * 60
    queue.use(next_ticket)
    minutes_later(monkeypatch, year)
    queue.use(next_ticket)
    minutes_later(monkeypatch, -year)
    claimed = [queue.use(next_ticket)["ticket"]["id"] for _ in range(3)]
    minutes_later(monkeypatch, 31)
    assert (
        [queue.use(next_ticket)["ticket"]["id"] for _ in range(3)] == claimed == ["01", "02", "03"]
    )


def test_a_refused_step_cannot_pose_as_an_import_or_a_claim(queue, lead):
    for action in "import_ticket", "claim_ticket", "reopen_ticket", "forget_ticket":
        assert queue.step(action, {"id": "02"}, topic="02")["error"] == "unknown_action"
    assert list(lead.statuses().values()) == ["waiting"] * 3
    reply = queue.use(next_ticket)
    assert (reply["ticket"]["id"], reply["remaining"]) == ("01", 2)


def test_the_body_is_cut_marked_and_not_repeated(triage):
    log = "trace " * 199_999 + "Why so"
    add_tickets(triage.ledger, [{"id": "1", "subject": "Log", "body": log}])
    for reply in triage.use(next_ticket), triage.get_session():
        assert reply["ticket"]["body"] == f"{log[:3996]}\n[...]\n{log[-3996:]}"
        assert "customer's words" in reply["ticket_note"] and "1,200,000" in reply["ticket_note"]
    assert "trace" not in json.dumps(walk(triage, TICKET))


def test_an_idle_claim_passes_on_and_the_slow_agent_is_shut_out(queue, monkeypatch):
    slow = queue.use(next_ticket)["session"]
    minutes_later(monkeypatch, 20)
    walk(queue, TICKET[:2], slow)
    minutes_later(monkeypatch, 29)
    assert queue.use(next_ticket)["ticket"]["id"] == "02"
    minutes_later(monkeypatch, 1)
    heir = queue.use(next_ticket)
    assert (heir["ticket"]["id"], heir["state"]["notes"]) == ("01", ["Charged twice."])
    refused = queue.step(*TICKET[2], session=slow)
    assert refused["error"] == "invalid_transition" and heir["session"] not in json.dumps(refused)
    assert queue.fork_at(heir["seq"] - 3, slow)["error"] == "cannot_fork"
    assert walk(queue, TICKET[2:], heir["session"])["state"]["stage"] == "resolved"
    minutes_later(monkeypatch, 60)
    assert [queue.use(next_ticket)["ticket"]["id"] for _ in range(2)] == ["02", "03"]


def test_a_damaged_claim_does_not_stop_the_queue(queue, home, monkeypatch):
    queue.use(next_ticket)
    seq = walk(queue, TICKET[:1])["seq"]
    sql(home, "UPDATE entries SET body = replace(body, 'high', 'low') WHERE seq = ?", seq)
    minutes_later(monkeypatch, 31)
    assert queue.use(next_ticket)["ticket"]["id"] == "02"


def test_a_forged_index_revives_no_closed_claim(queue, home, monkeypatch):
    claim = queue.use(next_ticket)
    queue.fork_at(claim["seq"])
    walk(queue, TICKET)
    sql(home, "INSERT INTO unfinished VALUES (?, ?, '01')", claim["seq"], claim["session"])
    minutes_later(monkeypatch, 31)
    assert queue.use(next_ticket)["ticket"]["id"] == "02"


@pytest.mark.parametrize("damage", ["DELETE FROM entries", "UPDATE entries SET body = 'x'"])
def test_a_lost_claim_does_not_offer_its_ticket_again(queue, home, lead, damage):
    claim = queue.use(next_ticket)
    walk(queue, TICKET)
    sql(home, f"{damage} WHERE seq = ?", claim["seq"])
    assert queue.use(next_ticket)["ticket"]["id"] == "02"
    assert [row["status"] for row in lead.listed()] == ["damaged", "in_progress", "waiting"]


def test_a_keyed_queue_can_be_listed_without_its_key(lead, home):
    command(TRIAGE, "import", SAMPLE, "--home", home, LEDGER_KEY=KEY)
    assert [row["status"] for row in lead.listed()] == ["waiting"] * 12


def test_ordinary_writing_reaches_the_csv_as_it_is(triage, lead):
    subject = "Remboursé\xa0? 全角\u3000空白 👩\u200d💻"
    add_tickets(triage.ledger, [{"id": "1", "subject": subject, "body": ""}])
    assert subject in lead("tickets", "--csv")


def test_a_ticket_follows_its_fork(queue, lead):
    claim = queue.use(next_ticket)
    walk(queue, TICKET[:2])
    fork = queue.fork_at(claim["seq"])
    assert queue.get_session()["ticket"]["id"] == "01"
    assert lead.listed()[0]["category"] is None
    escalate = ("escalate", {"team": "identity", "reason": "Locked out."})
    steps = [("classify", {"category": "account", "priority": "low"}), TICKET[1], escalate]
    decision = queue.ledger.entry(walk(queue, steps)["seq"])
    assert queue.fork_at(claim["seq"])["error"] == "cannot_fork"
    queue.use(next_ticket)
    assert lead.listed("--status", "escalated") == [
        {
            "id": "01",
            "subject": "subject 1",
            "status": "escalated",
            "category": "account",
            "priority": "low",
            "notes": ["Charged twice."],
            "resolution": None,
            "escalated_to": "identity",
            "reason": "Locked out.",
            "session": fork["session"],
            "decided_at": decision["ts"],
            "decided_seq": decision["seq"],
        }
    ]
    assert [row["status"] for row in lead.listed()] == ["escalated", "in_progress", "waiting"]
    assert fork["session"] in lead("sessions", "show", "01") and "(01)" in lead("report", "01")
    assert "identity" in lead("tickets")


def test_a_reset_says_that_the_ticket_stays_behind(queue, lead):
    claim = queue.use(next_ticket)
    walk(queue, TICKET[:1])
    hint = queue.reset_session()["next_hint"]
    assert 'not about "01"' in hint and claim["session"] in hint and "fork_at" in hint
    walk(queue, TICKET)
    assert lead.statuses()["01"] == "in_progress"
    walk(queue, TICKET, queue.fork_at(claim["seq"], claim["session"])["session"])
    assert lead.statuses()["01"] == "resolved"


def test_import_skips_what_it_has_and_stores_only_the_text(lead, home):
    assert lead("import", SAMPLE).startswith("12 new, 0 changed, 0 unchanged, 0 skipped.")
    more = '[{"id": "00426", "title": "Thanks for the new calendar"}, {"id": 426, "title": "new"}]'
    done = command(TRIAGE, "import", "-", "--home", home, stdin=more)
    assert done.stdout.startswith("1 new, 0 changed, 1 unchanged, 0 skipped.")
    assert {tuple(entry["inputs"]) for entry in bodies(home)} == {
        ("body", "comments", "id", "subject")
    }
    assert "intact: 13" in lead("verify")


def test_a_bad_file_imports_nothing(home, tmp_path):
    (tmp_path / "t.csv").write_text("id,subject,body\n1,a,b\n2,c,d\n,e,f\n")
    done = command(TRIAGE, "import", tmp_path / "t.csv", "--home", home, code=1)
    assert "row 4 has no id" in done.stderr and not home.exists()


def test_columns_and_encoding_can_be_named(lead, tmp_path):
    (tmp_path / "t.csv").write_text("id;Nr;Тема;Текст\n9;1;Привет;Ошибка\n", encoding="cp1251")
    flags = "--id-column nr --subject-column Тема --body-column Текст --encoding cp1251"
    lead("import", tmp_path / "t.csv", *flags.split())
    assert [(row["id"], row["subject"]) for row in lead.listed()] == [("1", "Привет")]


def test_no_cell_runs_as_a_formula(triage, lead):
    subjects = ["=1+1", "+1", "-1", "@x", "a;=1", "a\n=1", "\t=1", "\r=1", "é\x1b[2J", "x" * 40_000]
    add_tickets(
        triage.ledger, [{"id": f"={n}", "subject": s, "body": ""} for n, s in enumerate(subjects)]
    )
    text = lead("tickets", "--csv")
    assert text.startswith("\ufeffid,subject,status,") and "\x1b" not in text
    assert len(list(csv.reader(io.StringIO(text)))) == len(subjects) + 1
    for delimiter in ",;\t":
        cells = [cell for row in csv.reader(io.StringIO(text), delimiter=delimiter) for cell in row]
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)
    assert max(len(cell) for row in csv.reader(io.StringIO(text)) for cell in row) == 32_767


@pytest.mark.parametrize("era", ERAS)
@pytest.mark.slow
def test_the_tool_and_the_prompt_reach_a_client(queue, home, era):
    with serve(TRIAGE, home, era) as client:
        tool = client.ask("list_tools")["tools"][-2]
        assert (tool["name"], tool["annotations"]["destructiveHint"]) == ("next_ticket", False)
        [prompt] = client.ask("list_prompts")["prompts"]
        [message] = client.ask("get_prompt", prompt["name"])["messages"]
        assert "next_ticket" in message["content"]["text"]
        assert client.call("next_ticket", number=3)["error"] == "validation_failed"
        assert client.call("next_ticket", id="03")["ticket"]["subject"] == "subject 3"
        claim = client.call("next_ticket")
        assert walk(client, TICKET, claim["session"])["state"]["ticket_id"] == "01"


@pytest.mark.slow
def test_three_rivals_and_a_kill_decide_each_ticket_once(lead, home, triage, monkeypatch):
    lead("import", SAMPLE)
    together = Barrier(3, timeout=60)

    def work(doomed):
        with wire(TRIAGE, home) as client:
            claim = client.call("next_ticket")
            together.wait()
            while claim["ticket"]:
                walk(client, TICKET[: 2 if doomed else 3], claim["session"])
                if doomed:
                    return claim["ticket"]["id"]  # Leaving the block kills its server.
                claim = client.call("next_ticket")

    with ThreadPoolExecutor(3) as pool:
        orphan, _, _ = pool.map(work, [True, False, False])
    assert [row["id"] for row in lead.listed("--status", "in_progress")] == [orphan]
    minutes_later(monkeypatch, 30)
    assert triage.use(next_ticket)["ticket"]["id"] == orphan
    walk(triage, TICKET[2:])
    rows = list(csv.DictReader(io.StringIO(lead("tickets", "--csv").lstrip("\ufeff"))))
    assert [(row["id"], row["status"]) for row in rows] == [
        (f"00{number}", "resolved") for number in range(417, 429)
    ]
    decisions = Counter(e["session"] for e in bodies(home) if e["action"] == "resolve")
    assert decisions == {row["session"]: 1 for row in rows} and len(decisions) == 12
    assert verified(home)["ok"]
