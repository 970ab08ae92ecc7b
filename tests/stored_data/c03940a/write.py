"""How the store here was made: PYTHONPATH=CHECKOUT_OF_C03940A python write.py"""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from billing_agent import BANK, MACHINE

HERE = Path(__file__).parent


def printed(home, *words):
    command = [sys.executable, HERE / "billing_agent.py", *words, "--home", home]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def write_cases(home):
    sessions = {}
    with MACHINE.open(home) as gate:

        def case(name, *steps, key=None):
            gate.current = None
            for action, inputs in steps[:-1]:
                gate.step(action, inputs)
            reply = gate.step(*steps[-1], idempotency_key=key)
            sessions[name] = reply["session"]
            return reply

        def refund(name, order_id):
            return case(name, ("look_up", {"order_id": order_id}), ("refund", {}))["approval"]

        case("by default", ("charge", {"invoice": "I-1"}))
        case("by default, erased", ("charge", {"invoice": "I-2"}))
        case("spelt out, erased", ("charge", {"invoice": "I-3", "amount": 100, "fee": 2}))
        case("half spelt out, erased", ("charge", {"invoice": "I-4", "fee": 2}))
        case("with a key", ("send", {"to": "ann"}), key="ann@example.com-1")
        case("with a key, erased", ("send", {"to": "bob"}), key="job-2")
        refund("waiting", "A-1")
        gate.approve(refund("approved", "A-2"), by="a manager")
        gate.reject(refund("rejected", "A-3"), by="a manager", reason="Too late.")
        case("before the doubt", ("send", {"to": "cy"}))
        BANK["is down"] = True
        sessions["in doubt"] = gate.step("send", {"to": "di"})["session"]
    for name, session in sessions.items():
        if name.endswith("erased"):
            printed(home, "sessions", "erase", session, "--yes")
    return sessions


with TemporaryDirectory() as home:
    said = {"named": write_cases(home)}
    said["sessions"] = json.loads(printed(home, "sessions", "ls", "--json"))
    said["decided"] = json.loads(printed(home, "approvals", "--decided", "--json"))
    said["head"] = printed(home, "head").strip()
    shutil.copy(Path(home, "ledger.sqlite3"), HERE / "billing.sqlite3")
(HERE / "said.json").write_text(json.dumps(said, indent=1) + "\n")
