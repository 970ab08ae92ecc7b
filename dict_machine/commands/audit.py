"""approvals --decided: who asked for what, who decided, and what became of it."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dict_machine.text import question_lines
from ledger import Entry, Ledger, Tally, applied, damaged, say, with_progress

AddUp = Callable[[Sequence[Entry]], Tally]


def fate_of_effect(tally: Tally, later: list[Entry], seq: int) -> str:
    """What became of the intent at `seq`, through any repeats, settlements and late outcomes."""
    fate, tries = f"it began at seq {seq}, and was cut short", {seq}
    for entry in later:
        if entry.get("intent") not in tries:
            continue
        if entry["kind"] in ("intent", "contradiction"):
            tries.add(entry["seq"])
        elif entry["kind"] == "step" or entry.get("happened"):
            fate = f"it was done, at seq {entry['seq']}"
        elif entry["kind"] == "settlement":
            fate = f"it was settled as not happened, at seq {entry['seq']}"
        elif entry["kind"] == "refusal":
            fate = f"it ran and failed, at seq {entry['seq']}"
    if tally.running and tally.running["seq"] in tries:
        return "it is running"
    if tally.doubt and tally.doubt["seq"] in tries:
        return "it is in doubt"
    return fate


def fate_of_yes(tally: Tally, later: list[Entry], seq: int) -> str:
    for entry in later:
        if entry.get("approval") != seq:
            continue
        if entry["kind"] == "rejection":
            return f"it was taken back by {entry.get('by')}, at seq {entry['seq']}"
        if entry["kind"] == "intent":
            return fate_of_effect(tally, later, entry["seq"])
        if entry["kind"] == "step":
            return f"it was done, at seq {entry['seq']}"
        if entry["kind"] == "refusal":
            return f"it ran and failed, at seq {entry['seq']}"
    if any(yes.request["seq"] == seq for yes in tally.approved):
        return "it has not been used yet"
    if any(said.request["seq"] == seq for said in tally.decisions):
        return "it lapsed, unused"
    return "the session moved on, and it was never used"


def decision_row(history: list[Entry], tally: Tally, decision: Entry) -> dict[str, Any]:
    is_settlement = decision.get("phase") == "settlement"
    seq = decision.get("intent" if is_settlement else "approval")
    missing: Entry = {"seq": 0, "ts": "?", "action": "?", "inputs": {}}
    asked = next((entry for entry in history if entry["seq"] == seq), missing)
    later = [entry for entry in history if entry["seq"] > decision["seq"]]
    if is_settlement:
        verb, fate = "settled", fate_of_effect(tally, [decision, *later], asked["seq"])
    elif decision["kind"] == "approval":
        verb, fate = "approved", fate_of_yes(tally, later, asked["seq"])
    else:
        verb, fate = "rejected", "it did not run"
    return {
        "seq": seq,
        "session": decision["session"],
        "asked_by": asked.get("by"),
        "asked_at": asked["ts"],
        "action": asked["action"],
        "inputs": asked["inputs"],
        "state": applied([entry for entry in history if entry["seq"] <= asked["seq"]], {}),
        "decision": verb,
        "decided_by": decision.get("by"),
        "user": decision.get("user"),
        "decided_at": decision["ts"],
        "reason": decision["inputs"].get("reason") if verb == "rejected" else None,
        "outcome": fate,
        "erased": "erased_by" in asked,
        "damaged": tally.damaged or damaged(decision),
    }


def decision_rows(ledger: Ledger, add_up: AddUp, since: str) -> Iterator[dict[str, Any]]:
    for entry in with_progress(ledger.entries(), "reading entry"):
        is_decision = entry.get("phase") in ("approval", "rejection", "settlement")
        if is_decision and entry["session"] and entry["ts"] >= since:
            history = ledger.history(entry["session"]) or [entry]
            yield decision_row(history, add_up(history), entry)


def say_decision(row: dict[str, Any]) -> None:
    asked = f"asked by {row['asked_by']} at {row['asked_at'][:19]}Z"
    say(f"Seq {row['seq']}, in session {row['session']}, {asked}")
    for line in question_lines(row, row["state"]):
        say(line)
    decider = f"{row['decided_by']} (OS user {row['user']})"
    say(f"{row['decision'].capitalize()} by {decider} at {row['decided_at'][:19]}Z.")
    if row["reason"]:
        say(f"Reason: {row['reason']}")
    say(f"Outcome: {row['outcome']}.")
    if row["erased"]:
        say("Its inputs and its state have been erased.")
    if row["damaged"]:
        say("DAMAGED: an entry of this session fails its check. Run verify.")
    say()
