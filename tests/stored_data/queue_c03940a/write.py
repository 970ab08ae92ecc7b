"""How the store here was made: PYTHONPATH=CHECKOUT_OF_C03940A python write.py"""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import triage_agent

HERE = Path(__file__).parent
RESOLVE = "resolve", {"resolution": "Sent a new one."}
ESCALATE = "escalate", {"team": "safety", "reason": "It may be a fire risk."}

with TemporaryDirectory() as home:

    def printed(*words):
        command = [sys.executable, triage_agent.__file__, *words, "--home", home]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    printed("import", HERE / "jira.csv", "--keep", "Plan")
    with triage_agent.MACHINE.open(home) as gate:
        for decision in RESOLVE, ESCALATE, RESOLVE, RESOLVE, RESOLVE, None:
            gate.use(triage_agent.next_ticket)
            gate.step("classify", {"category": "technical", "priority": "low"})
            if decision:
                gate.step("gather_context", {"note": "It is under warranty."})
                gate.step(*decision)
    printed("reopen", "KET-3", "--reason", "It is about money.")
    printed("forget", "KET-4", "--yes")
    said = {"tickets": json.loads(printed("tickets", "--json")), "head": printed("head").strip()}
    shutil.copy(Path(home, "ledger.sqlite3"), HERE / "queue.sqlite3")
(HERE / "said.json").write_text(json.dumps(said, indent=1) + "\n")
