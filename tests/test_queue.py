"""The ticket queue, from import to the list of decisions."""

import csv
import io
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from threading import Barrier

import pytest
from support import (
    ERAS,
    KEY,
    ROOT,
    TICKET,
    TRIAGE,
    bodies,
    command,
    serve,
    sql,
    verified,
    walk,
    wire,
)

import ledger
import triage_agent
from triage_agent import add_tickets, next_ticket

SAMPLE = ROOT / "examples/tickets.csv"


@pytest.fixture
def run(home):
    return lambda *words, **more: command(TRIAGE, *words, "--home", home, **more).stdout


@pytest.fixture
def queue(triage):
    tickets = [{"id": f"0{n}", "subject": f"subject {n}", "body": f"body {n}"} for n in (1, 2, 3)]
    add_tickets(triage.ledger, tickets)
    return triage


def minutes_later(monkeypatch, minutes):
    later = ledger.utc_now() + timedelta(minutes=minutes)
    for module in ledger, triage_agent:
        monkeypatch.setattr(module, "utc_now", lambda: later)


def listed(run, *flags):
    return json.loads(run("tickets", "--json", *flags))


def test_tickets_are_claimed_oldest_first(queue):
    replies = [queue.use(next_ticket) for _ in range(4)]
    assert replies[0]["ticket"] == {"id": "01", "subject": "subject 1", "body": "body 1"}
    assert replies[0]["valid_next_actions"] == ["classify"]
    assert [reply["remaining"] for reply in replies] == [2, 1, 0, 0]
    assert replies[3]["ticket"] is None
    add_tickets(queue.ledger, [{"id": "00", "subject": "late", "body": ""}])
    assert queue.use(next_ticket)["ticket"]["id"] == "00"


def test_a_refused_step_cannot_pose_as_an_import_or_a_claim(queue):
    for action in "import_ticket", "claim_ticket":
        assert queue.step(action, {"id": "02"}, topic="02")["error"] == "unknown_action"
    reply = queue.use(next_ticket)
    assert (reply["ticket"]["id"], reply["remaining"]) == ("01", 2)


def test_the_body_is_cut_marked_and_not_repeated(triage):
    add_tickets(triage.ledger, [{"id": "1", "subject": "Log", "body": "trace " * 200_000}])
    for reply in triage.use(next_ticket), triage.get_session():
        assert reply["ticket"]["body"] == ("trace " * 2000)[:8000]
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
def test_a_lost_claim_does_not_offer_its_ticket_again(queue, home, run, damage):
    claim = queue.use(next_ticket)
    walk(queue, TICKET)
    sql(home, f"{damage} WHERE seq = ?", claim["seq"])
    assert queue.use(next_ticket)["ticket"]["id"] == "02"
    assert [row["status"] for row in listed(run)] == ["damaged", "in_progress", "waiting"]


def test_a_keyed_queue_can_be_listed_without_its_key(run):
    run("import", SAMPLE, LEDGER_KEY=KEY)
    assert [row["status"] for row in listed(run)] == ["waiting"] * 12


def test_ordinary_writing_reaches_the_csv_as_it_is(triage, run):
    subject = "Remboursé\xa0? 全角\u3000空白 👩\u200d💻"
    add_tickets(triage.ledger, [{"id": "1", "subject": subject, "body": ""}])
    assert subject in run("tickets", "--csv")


def test_a_ticket_follows_its_fork(queue, run):
    claim = queue.use(next_ticket)
    walk(queue, TICKET[:2])
    fork = queue.fork_at(claim["seq"])
    assert queue.get_session()["ticket"]["id"] == "01"
    assert listed(run)[0]["category"] is None
    escalate = ("escalate", {"team": "identity", "reason": "Locked out."})
    walk(queue, [("classify", {"category": "account", "priority": "low"}), TICKET[1], escalate])
    assert queue.fork_at(claim["seq"])["error"] == "cannot_fork"
    queue.use(next_ticket)
    assert listed(run, "--status", "escalated") == [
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
        }
    ]
    assert [row["status"] for row in listed(run)] == ["escalated", "in_progress", "waiting"]
    assert fork["session"] in run("sessions", "show", "01") and "(01)" in run("report", "01")
    assert "identity" in run("tickets")


def test_import_skips_what_it_has_and_stores_three_fields(run, home):
    assert run("import", SAMPLE).startswith("Imported 12, skipped 0")
    more = (
        '[{"id": "00417", "title": "again", "body": ""}, {"id": 417, "title": "new", "body": ""}]'
    )
    assert run("import", "-", stdin=more).startswith("Imported 1, skipped 1")
    assert {tuple(entry["inputs"]) for entry in bodies(home)} == {("body", "id", "subject")}
    assert "intact: 13" in run("verify")


def test_a_bad_file_imports_nothing(home, tmp_path):
    (tmp_path / "t.csv").write_text("id,subject,body\n1,a,b\n2,c,d\n1,e,f\n")
    done = command(TRIAGE, "import", tmp_path / "t.csv", "--home", home, code=1)
    assert 'row 4 repeats the id "1" of row 2' in done.stderr and not home.exists()


def test_columns_and_encoding_can_be_named(run, tmp_path):
    (tmp_path / "t.csv").write_text("id;Nr;Тема;Текст\n9;1;Привет;Ошибка\n", encoding="cp1251")
    flags = "--id-column nr --subject-column Тема --body-column Текст --encoding cp1251"
    run("import", tmp_path / "t.csv", *flags.split())
    assert [(row["id"], row["subject"]) for row in listed(run)] == [("1", "Привет")]


def test_no_cell_runs_as_a_formula(triage, run):
    subjects = ["=1+1", "+1", "-1", "@x", "a;=1", "a\n=1", "\t=1", "\r=1", "é\x1b[2J", "x" * 40_000]
    add_tickets(
        triage.ledger, [{"id": f"={n}", "subject": s, "body": ""} for n, s in enumerate(subjects)]
    )
    text = run("tickets", "--csv")
    assert text.startswith("\ufeffid,subject,status,") and "\x1b" not in text
    assert len(list(csv.reader(io.StringIO(text)))) == len(subjects) + 1
    for delimiter in ",;\t":
        cells = [cell for row in csv.reader(io.StringIO(text), delimiter=delimiter) for cell in row]
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)
    assert max(len(cell) for row in csv.reader(io.StringIO(text)) for cell in row) == 32_767


@pytest.mark.parametrize("era", ERAS)
def test_the_tool_and_the_prompt_reach_a_client(queue, home, era):
    with serve(TRIAGE, home, era) as client:
        assert client.ask("list_tools")["tools"][-1]["name"] == "next_ticket"
        [prompt] = client.ask("list_prompts")["prompts"]
        [message] = client.ask("get_prompt", prompt["name"])["messages"]
        assert "next_ticket" in message["content"]["text"]
        assert client.call("next_ticket", id="03")["error"] == "validation_failed"
        claim = client.call("next_ticket")
        assert walk(client, TICKET, claim["session"])["state"]["ticket_id"] == "01"


def test_three_rivals_and_a_kill_decide_each_ticket_once(run, home, triage, monkeypatch):
    run("import", SAMPLE)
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
    assert [row["id"] for row in listed(run, "--status", "in_progress")] == [orphan]
    minutes_later(monkeypatch, 30)
    assert triage.use(next_ticket)["ticket"]["id"] == orphan
    walk(triage, TICKET[2:])
    rows = list(csv.DictReader(io.StringIO(run("tickets", "--csv").lstrip("\ufeff"))))
    assert [(row["id"], row["status"]) for row in rows] == [
        (f"00{number}", "resolved") for number in range(417, 429)
    ]
    decisions = Counter(e["session"] for e in bodies(home) if e["action"] == "resolve")
    assert decisions == {row["session"]: 1 for row in rows} and len(decisions) == 12
    assert verified(home)["ok"]
