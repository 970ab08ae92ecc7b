"""A team's copy of the agent, in which only the workflow is edited; and the manual's page."""

import json
import re
import runpy
import shlex
import shutil
from types import SimpleNamespace

import pytest
from queue_support import Lead, ticket
from support import ROOT, TICKET, TRIAGE, command, walk

PAGE = (ROOT / "docs/ticket-queue.md").read_text(encoding="utf-8")
SOURCE = TRIAGE.read_text(encoding="utf-8")


def edited(*replacements):
    """The agent's source, with each edit made in its first hundred lines."""
    lines = SOURCE.splitlines(keepends=True)
    top = "".join(lines[:100])
    for old, new in replacements:
        assert top.count(old) == 1, old
        top = top.replace(old, new)
    return top + "".join(lines[100:])


def edits_in_the_manual():
    [diff] = re.findall(r"(?ms)^```diff.*?\n(.*?)^```", PAGE)
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        yield ["".join(line[1:] for line in lines if line[0] != other) for other in "+-"]


def test_a_reader_sees_what_the_page_shows(tmp_path):
    def without_chance(text):
        return re.sub(r"\bs[0-9a-f]{10}\b|[0-9a-f]{32,}|20\d\d-[-\d]{5}T[:.+\d]+", "?", text)

    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "desk.py").write_text(edited(*edits_in_the_manual()), encoding="utf-8")
    story = "".join(re.findall(r"(?ms)^```console\n(.*?)^```", PAGE))
    told = re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", story)
    assert {line.split()[1] for line, _ in told} >= {"import", "tickets", "forget", "desk.py"}
    for line, expected in told:
        program, *words = shlex.split(line)
        words = {"triage-agent": [TRIAGE], "python": []}[program] + words
        typed = "".join(re.findall(r"(?m)^> (.*\n)", expected))
        shown = command(*words, stdin=typed, cwd=tmp_path).stdout
        pattern = re.escape(without_chance(expected)).replace(re.escape("...\n"), r"(?:.*\n)*")
        assert re.fullmatch(pattern, without_chance(shown)), f"$ {line}\n{shown}"


@pytest.fixture
def copy(tmp_path, home, capsys):
    """It makes an edited copy with three tickets, and gives it with a lead who runs it."""

    def copy(*replacements):
        (tmp_path / "desk.py").write_text(edited(*replacements), encoding="utf-8")
        agent = SimpleNamespace(**runpy.run_path(str(tmp_path / "desk.py")))
        lead = Lead(home, capsys, agent)
        lead.imports([ticket(1), ticket(2), ticket(3)])
        return agent, lead

    return copy


def last_action(name, inputs, returns):
    function = (
        f'def {name}(ticket: State, {inputs}) -> State:\n    """End."""\n    return {returns}'
    )
    return [
        ('"escalate"],\n', f'"escalate", "{name}"],\n    "{name}": [],\n'),
        ("def escalate(", f"{function}\n\n\ndef escalate("),
        ("resolve, escalate]", f"resolve, escalate, {name}]"),
    ]


def ids(rows):
    return [row["id"] for row in rows]


@pytest.mark.parametrize("action", ["ask_customer", "close_ticket", "waiting"])
def test_everything_follows_from_a_new_last_action(copy, home, action):
    agent, lead = copy(*last_action(action, "why: str", '{"question": why, "id": "other"}'))
    with agent.MACHINE.open(home) as gate:
        claim = gate.use(agent.next_ticket, id="02")
        walk(gate, [*TICKET[:2], (action, {"why": "Which?"})])
        assert gate.fork_at(claim["seq"])["error"] == "cannot_fork"
        assert "does not wait" in gate.use(agent.next_ticket, id="02")["message"]
        [row] = lead.listed("--since", "0", "--status", action)
        assert (row["id"], row["question"], row["state_id"]) == ("02", "Which?", "other")
        assert action in [row["value"] for row in lead.listed("--summary")]
        [match] = gate.use(agent.search_tickets, words="02")["matches"]
        assert (match["status"], match["decision"]) == (action, {action: {"why": "Which?"}})
        assert f"after it was {action}" in lead.imports([ticket(2, body="This one.")])
        lead("reopen", "02", "--reason", "They answered.")
        reply = gate.use(agent.next_ticket, id="02")
        assert reply["reopened"]["earlier_decision"] == match["decision"]
        assert reply["remaining"] == 2 and action in agent.work_the_queue()


@pytest.mark.parametrize(("values", "value"), [('"P1", "P2"', "P1"), ("0, 1, 2", 0)])
def test_a_teams_own_values_can_be_filtered(copy, home, values, value):
    agent, lead = copy(('"low", "medium", "high"', values), ('"billing"', '"Sales & VAT"'))
    with agent.MACHINE.open(home) as gate:
        gate.use(agent.next_ticket)
        walk(gate, [("classify", {"category": "Sales & VAT", "priority": value})])
    for typed in str(value), str(value).lower():
        assert ids(lead.listed("--priority", typed, "--category", "sales & vat")) == ["01"]
    assert ("priority", value) in [(r["by"], r["value"]) for r in lead.listed("--summary")]
    assert f"Choose from {value}," in lead("tickets", "--priority", "high", code=1)


def test_a_new_choice_is_a_filter_and_an_old_value_still_is(copy, triage, home):
    agent, lead = copy(("team: str", 'team: Literal["Desk", "Ops"]'), ('"billing", ', ""))
    walk(triage, TICKET, triage.use(agent.next_ticket)["session"])
    with agent.MACHINE.open(home) as gate:
        gate.use(agent.next_ticket)
        classify = "classify", {"category": "other", "priority": "low"}
        walk(gate, [classify, TICKET[1], ("escalate", {"team": "Ops", "reason": "Down."})])
    assert ids(lead.listed("--team", "ops")) == ["02"]
    assert ids(lead.listed("--category", "billing")) == ["01"]


@pytest.mark.slow
def test_the_manuals_copy_can_be_vendored_and_has_a_demo(tmp_path, home):
    (tmp_path / "desk.py").write_text(edited(*edits_in_the_manual()), encoding="utf-8")
    command(tmp_path / "desk.py", "vendor", "-o", one := tmp_path / "one.py")
    assert '"stage": "resolved"' in command(one, "demo").stdout
    command(one, "import", "-", "--home", home, stdin=json.dumps([ticket(1)]))
    assert "subject 1" in command(one, "play", "--home", home, stdin="search_tickets body").stdout
