"""approvals --decided: who asked for what, who decided, and what became of it."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from dict_machine.session import Tally, applied
from dict_machine.text import call_text, inputs_as_sent, question_lines
from ledger import Entry, Ledger, damaged, say, with_progress

AddUp = Callable[[Sequence[Entry]], Tally]
AuditRow = dict[str, Any]

MISSING_ENTRY: Entry = {"seq": 0, "ts": "?", "action": "?", "inputs": {}}
DECISION_PHASES = ("approval", "rejection", "settlement")


def decided_seq(entry: Entry) -> int:
    """The seq of the request or the intent that an entry decides, or 0."""
    seq = entry.get("intent" if entry.get("phase") == "settlement" else "approval")
    return seq if entry.get("phase") in DECISION_PHASES and type(seq) is int else 0


class SessionAudit:
    """One session, read once, with each entry filed under the request or intent that it names."""

    def __init__(self, history: list[Entry], tally: Tally) -> None:
        self.tally = tally
        self.entries = {entry["seq"]: entry for entry in history}
        self.states: dict[int, dict[str, Any]] = {}  # At each entry that a person may be shown.
        self.follow_ups: defaultdict[object, list[Entry]] = defaultdict(list)
        state: dict[str, Any] = {}
        for entry in history:
            state = applied([entry], state)
            if "phase" in entry:
                self.states[entry["seq"]] = state
            for field in "approval", "intent":
                if type(entry.get(field)) is int:
                    self.follow_ups[entry[field]].append(entry)

    def fate_of_call(self, entry: Entry) -> str:
        """What became of a call that ran, through any repeats, settlements and late outcomes."""
        fate, tries = f"it began at seq {entry['seq']}, and was cut short", [entry]
        for later in tries:  # The list grows as we go.
            if later["kind"] in ("intent", "contradiction"):
                tries += [e for e in self.follow_ups[later["seq"]] if e["seq"] > later["seq"]]
        for later in sorted(tries, key=lambda later: later["seq"]):
            if later == self.tally.running:
                return "it is running"
            if later == self.tally.doubt:
                return "it is in doubt"
            if later["kind"] == "step" or later.get("happened"):
                fate = f"it was done, at seq {later['seq']}"
            elif later["kind"] == "settlement":
                fate = f"it was settled as not happened, at seq {later['seq']}"
            elif later["kind"] == "refusal":
                fate = f"it ran and failed, at seq {later['seq']}"
        return fate

    def fate_of_approval(self, seq: int) -> str:
        for entry in self.follow_ups[seq]:
            if entry["kind"] == "rejection":
                return f"it was taken back by {entry.get('by')}, at seq {entry['seq']}"
            if entry["kind"] in ("intent", "step", "refusal") and "lasting" not in entry:
                return self.fate_of_call(entry)
        if any(request["seq"] == seq for request, _ in self.tally.approved):
            return "it has not been used yet"
        if any(request["seq"] == seq for request, _ in self.tally.decisions):
            return "it lapsed, unused"
        return "the session moved on, and it was never used"

    def decision_row(self, decision: Entry) -> AuditRow:
        seq = decided_seq(decision)
        asked = self.entries.get(seq, MISSING_ENTRY)
        if decision["phase"] == "settlement":
            verb, fate = "settled", self.fate_of_call(asked if asked["seq"] else decision)
        elif decision["kind"] == "approval":
            verb, fate = "approved", self.fate_of_approval(asked["seq"])
        elif any("covers_until" in entry for entry in self.follow_ups[asked["seq"]]):
            verb, fate = "rejected", "its lasting approval was ended"
        else:
            verb, fate = "rejected", "it did not run"
        return {
            "seq": seq,
            "session": decision["session"],
            "asked_by": asked.get("by"),
            "asked_at": asked["ts"],
            "action": asked["action"],
            "inputs": inputs_as_sent(asked),
            "state": self.states.get(asked["seq"], {}),
            "upstream": asked.get("upstream"),
            "decision": verb,
            "decided_by": decision.get("by"),
            "user": decision.get("user"),
            "decided_at": decision["ts"],
            "reason": decision["inputs"].get("reason") if verb == "rejected" else None,
            "outcome": fate,
            "covers_until": decision.get("covers_until"),
            "erased": "erased_by" in asked,
            "damaged": self.tally.damaged or damaged(decision),
        }

    def covered_call_row(self, entry: Entry) -> AuditRow:
        row = {name: entry[name] for name in ("seq", "session", "ts", "action")}
        fate = self.fate_of_call(self.entries.get(entry["seq"], entry))
        return row | {"inputs": inputs_as_sent(entry), "outcome": fate}


def decision_rows(ledger: Ledger, add_up: AddUp, since: str) -> Iterator[AuditRow]:
    """Each decision since that time, and any earlier one that has covered a call since then."""
    decisions, covered = [], []  # The second is the calls that ran under a lasting approval.
    for entry in with_progress(ledger.entries(), "reading entry"):
        if entry["session"] and entry.get("phase") in DECISION_PHASES:
            decisions.append(entry)
        elif entry["session"] and "lasting" in entry and "intent" not in entry:
            covered.append(entry)
    used_since = {str(entry.get("approval")) for entry in covered if entry["ts"] >= since}
    decisions = [e for e in decisions if e["ts"] >= since or str(e.get("approval")) in used_since]

    by_session = defaultdict(list)
    for entry in decisions + covered:
        by_session[entry["session"]].append(entry)
    rows = {}
    for session_id, entries in by_session.items():
        history = ledger.history(session_id) or entries
        audit = SessionAudit(history, add_up(history))
        for entry in entries:
            is_decision = entry.get("phase") in DECISION_PHASES
            make_row = audit.decision_row if is_decision else audit.covered_call_row
            rows[entry["seq"]] = make_row(entry)

    calls_under = defaultdict(list)
    for entry in covered:
        calls_under[str(entry.get("approval"))].append(rows[entry["seq"]])
    for entry in decisions:
        calls = calls_under[str(entry.get("approval"))] if "covers_until" in entry else []
        yield rows[entry["seq"]] | {"covered_calls": calls}


def say_decision(row: AuditRow) -> None:
    asked = f"asked by {row['asked_by']} at {row['asked_at'][:19]}Z"
    say(f"Seq {row['seq']}, in session {row['session']}, {asked}")
    for line in question_lines(row, row["state"]):
        say(line)
    decider = f"{row['decided_by']} (OS user {row['user']})"
    say(f"{row['decision'].capitalize()} by {decider} at {row['decided_at'][:19]}Z.")
    if row["reason"]:
        say(f"Reason: {row['reason']}")
    say(f"Outcome: {row['outcome']}.")
    if row["covers_until"]:
        until, count = row["covers_until"], len(row["covered_calls"])
        say(f"It was given for any inputs until {until!s:.19}Z. Later calls: {count}.")
    for call in row["covered_calls"]:
        say(f"  seq {call['seq']} at {call['ts'][:19]}Z, {call_text(call)}: {call['outcome']}.")
    if row["erased"]:
        say("Its inputs and its state have been erased.")
    if row["damaged"]:
        say("DAMAGED: an entry of this session fails its check. Run verify.")
    say()
