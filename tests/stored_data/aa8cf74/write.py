"""How the stores here were made: PYTHONPATH=CHECKOUT_OF_AA8CF74 python write.py"""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from desk_agent import BANK, MACHINE

import triage_agent

HERE = Path(__file__).parent


def printed(agent, home, *words, stdin=""):
    command = [sys.executable, agent, *words, "--home", home]
    return subprocess.run(command, input=stdin, capture_output=True, text=True, check=True).stdout


def write_desk(home):
    sessions = {}
    with MACHINE.open(home) as gate:

        def case(name, order_id, action, **inputs):
            gate.current = None
            sessions[name] = gate.step("look_up", {"order_id": order_id})["session"]
            return gate.step(action, inputs)

        case("paid", "A-1", "refund", amount=40)
        case("paid and erased", "Erased-2", "refund", amount=40)
        with gate.ledger.writing():
            seqs = [entry["seq"] for entry in gate.ledger.history(gate.current)]
            gate.ledger.erase(seqs, "erase", {})
        case("waiting", "A-3", "refund", amount=250)
        gate.approve(case("approved", "A-4", "refund", amount=250)["approval"], by="a manager")
        gate.reject(case("rejected", "A-5", "refund", amount=250)["approval"], by="a manager")
        case("stamped", "A-6", "stamp")
        BANK["is down"] = True
        case("in doubt", "A-7", "refund", amount=40)
        case("search failed", "A-8", "search")
    return {"named": sessions, "effect_key": BANK["keys"][-1]}


def write_queue(home):
    agent = triage_agent.__file__
    rows = "".join(f"T-{n},Subject {n},The words of customer {n}\n" for n in range(1, 6))
    printed(agent, home, "import", "-", stdin=f"id,subject,body\n{rows}")
    with triage_agent.MACHINE.open(home) as gate:
        for _ in range(3):
            gate.use(triage_agent.next_ticket)
            gate.step("classify", {"category": "billing", "priority": "low"})
            gate.step("gather_context", {"note": "Charged twice."})
            gate.step("resolve", {"resolution": "Refunded."})
    printed(agent, home, "reopen", "T-1", "--reason", "It happened again.")
    printed(agent, home, "forget", "T-2", "--yes")
    printed(agent, home, "import", "-", stdin="id,subject,body\nT-4,Subject 4,New words\n")
    return {"tickets": json.loads(printed(agent, home, "tickets", "--json"))}


said = {}
for name, write, agent in [
    ("desk", write_desk, HERE / "desk_agent.py"),
    ("queue", write_queue, triage_agent.__file__),
]:
    with TemporaryDirectory() as home:
        said[name] = write(home)
        said[name]["sessions"] = json.loads(printed(agent, home, "sessions", "ls", "--json"))
        said[name]["head"] = printed(agent, home, "head").strip()
        shutil.copy(Path(home, "ledger.sqlite3"), HERE / f"{name}.sqlite3")
(HERE / "said.json").write_text(json.dumps(said, indent=1) + "\n")
