"""What the ticket queue's tests share: a support lead at a terminal, and a clock."""

import json
import sys
from datetime import timedelta

import pytest
from support import ROOT

import ledger
import triage_agent

SAMPLE = ROOT / "examples/tickets.csv"


def ticket(number, **changes):
    return {"id": f"0{number}", "subject": f"subject {number}", "body": f"body {number}"} | changes


def add_tickets(ledger, rows):
    """An import of rows as the agent has them, with no file to read."""
    with ledger.writing():
        triage_agent.Import(ledger, ["dmy"]).take_all(triage_agent.match_tickets(ledger, rows, {}))


def minutes_later(monkeypatch, minutes):
    later = ledger.utc_now() + timedelta(minutes=minutes)
    for module in ledger, triage_agent:
        monkeypatch.setattr(module, "utc_now", lambda: later)


class Lead:
    """Runs triage-agent's commands in this process, which is much quicker than in a new one."""

    def __init__(self, home, capsys, agent=triage_agent):
        self.home, self.capsys, self.agent = home, capsys, agent

    def __call__(self, *words, code=0):
        """What the command printed: its output, or if it must fail, its error."""
        with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit) as ended:
            patch.setattr(sys, "argv", ["triage-agent", *map(str, [*words, "--home", self.home])])
            sys.exit(self.agent.main())
        out, err = self.capsys.readouterr()
        assert (ended.value.code or 0) == code, out + err
        return err if code else out

    def imports(self, export, *flags, code=0):
        file = self.home.parent / "export"
        file.write_text(export if isinstance(export, str) else json.dumps(export), encoding="utf-8")
        return self("import", file, *flags, code=code)

    def listed(self, *flags):
        return json.loads(self("tickets", "--json", *flags))

    def statuses(self):
        return {row["id"]: row["status"] for row in self.listed()}


@pytest.fixture(name="lead")
def lead_fixture(home, capsys):
    return Lead(home, capsys)


@pytest.fixture(name="queue")
def queue_fixture(triage):
    """A gate on a queue of the tickets 01, 02 and 03."""
    add_tickets(triage.ledger, map(ticket, [1, 2, 3]))
    return triage
