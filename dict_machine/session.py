"""A session is what its entries add up to. To resume one is just to read it."""

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from dict_machine.errors import excerpt, refusal
from dict_machine.locks import is_running
from dict_machine.machine import State, Workflow
from ledger import (
    START,
    Entry,
    Ledger,
    applied,
    brief,
    canonical,
    copy_of,
    damaged,
    difference,
    summarize,
    trusted,
    warn,
)


class Session:
    """Where one piece of work stands."""

    def __init__(self, machine: Workflow, handle: str) -> None:
        self.machine, self.handle = machine, handle
        self.last: Entry | None = None  # None until its first attempt is recorded.
        self.recorded: State = {}
        self.position = START  # The last accepted action.
        self.position_seq = 0
        self.refusals_in_a_row = 0
        self.topic: str | None = None
        self.finished = self.erased = False
        self.continued_in: str | None = None
        self.keys: dict[str, int] = {}  # The seq of the step that used each idempotency key.
        self.intent: Entry | None = None  # An effect that has begun, and has no known outcome.
        self.running = False  # Whether that effect's process is still at it.
        self.request: Entry | None = None  # A call that waits for a person.
        self.decisions: dict[str, Entry] = {}  # What people said of calls in this state.

    @property
    def state(self) -> State:
        """A fresh copy, with any key that the machine's initial state has gained since."""
        return copy_of(self.machine.initial | self.recorded)

    @property
    def status(self) -> str:
        if self.intent and self.running:
            return "running"
        if self.intent and is_irreversible(self.machine, self.intent):
            return "in_doubt"
        if self.erased:
            return "erased"
        if self.continued_in:
            return "closed"
        if self.finished:
            return "finished"
        return "waiting" if self.request else "open"

    def record_of(self, update: State) -> Entry:
        """The fields that record an update, and any initial key that is not yet on record."""
        recorded = self.recorded if self.last else self.machine.initial
        gained = {key: value for key, value in self.machine.initial.items() if key not in recorded}
        return difference(recorded, gained | update)

    def add(self, entries: Sequence[Entry]) -> None:
        self.recorded = applied(entries, self.recorded)
        for entry in entries:
            self.last = entry
            self.refusals_in_a_row = self.refusals_in_a_row + 1 if entry["refused"] else 0
            self.erased = self.erased or "erased_by" in entry
            if entry["session"] == self.handle:
                self.continued_in = self.continued_in or entry.get("continued_in")
                self.topic = self.topic if "follows" in entry else entry.get("topic")
            self._follow_effects(entry)
            self._follow_approvals(entry)
            if "changed" in entry:
                self.position, self.position_seq = entry["action"], entry["seq"]
                self.finished = bool(entry.get("finished"))
                if key := entry.get("idempotency_key"):
                    self.keys[str(key)] = entry["seq"]

    def _follow_effects(self, entry: Entry) -> None:
        if entry.get("phase") == "intent":
            self.intent, self.running = entry, True
        elif "intent" in entry and entry.get("refusal_reason") == "in_doubt":
            self.running = False
        elif entry.keys() & {"intent", "changed", "inherits"}:
            self.intent, self.running = None, False

    def _follow_approvals(self, entry: Entry) -> None:
        phase = entry.get("phase")
        if phase == "request":
            self.request = entry
        elif phase in ("approval", "rejection") and self.request:
            self.decisions[call_key(self.request["action"], self.request["inputs"])] = entry
            self.request = None
        elif "changed" in entry or "inherits" in entry:
            self.request, self.decisions = None, {}
        elif phase == "intent" or "approval" in entry:  # An action has run, if to no avail.
            decisions = self.decisions.items()
            self.decisions = {call: said for call, said in decisions if said["phase"] != "approval"}
            self.request = None


def call_key(action: str, inputs: Mapping[str, Any]) -> str:
    return canonical([action, inputs])


def is_irreversible(machine: Workflow, entry: Entry) -> bool:
    """The entry's own word counts too, in case the graph has been edited since."""
    return bool(entry.get("irreversible")) or entry["action"] in machine.irreversible


def new_session(machine: Workflow, ledger: Ledger) -> Session:
    while ledger.has_session(handle := "s" + os.urandom(5).hex()):
        pass
    return Session(machine, handle)


def session_of(machine: Workflow, history: Sequence[Entry]) -> Session:
    session = Session(machine, history[-1]["session"])
    session.add(history)
    return session


def check_runner(ledger: Ledger, session: Session, check: Callable[[Entry], Entry]) -> None:
    """Find out whether the session's effect, if it has one, is still being run."""
    while session.last and session.intent and session.running:
        if is_running(ledger, session.intent):
            return
        session.running = False
        # It may have ended properly since we read, and only then let go of its lock.
        session.add(list(map(check, ledger.own_entries(session.handle, session.last["seq"]))))


def history_of(ledger: Ledger, name: object) -> list[Entry]:
    """A session's entries, each checked against its hash. An unknown handle is refused."""
    plausible = isinstance(name, str) and len(name) <= 200 and name.isprintable()
    if not (history := ledger.history(str(name).strip()) if plausible else []):
        raise refusal("unknown_session", f"There is no session {brief(excerpt(name))}.")
    return list(map(trusted, history))


def load(machine: Workflow, ledger: Ledger, name: object) -> Session:
    """A session to act on. A writer that has read it before reads only what is new."""
    session: Session | None = ledger.memo().get(name) if isinstance(name, str) else None
    if session and session.last and session.machine is machine:
        session.add(list(map(trusted, ledger.own_entries(session.handle, session.last["seq"]))))
    else:
        session = session_of(machine, history_of(ledger, name))
        ledger.memo()[session.handle] = session
    check_runner(ledger, session, trusted)
    return session


def observe(machine: Workflow, ledger: Ledger, history: Sequence[Entry]) -> Session:
    """A session to show, whatever has been done to its entries."""
    session = session_of(machine, history)
    check_runner(ledger, session, lambda entry: entry)
    return session


def summary_of(machine: Workflow, ledger: Ledger, history: Sequence[Entry]) -> dict[str, Any]:
    summary = summarize(history)
    if summary["status"] != "damaged":
        summary["status"] = observe(machine, ledger, history).status
    return summary


def pending(machine: Workflow, ledger: Ledger) -> Iterator[Session]:
    """The sessions that are running, waiting or in doubt, the longest idle first."""
    for last in ledger.unfinished():
        history = ledger.history(last["session"])
        if not any("phase" in entry for entry in history):
            continue
        session = observe(machine, ledger, history)
        if any(map(damaged, history)):
            warn(f"Session {session.handle} is damaged, and may wait or be in doubt. Run verify.")
        elif session.status in ("running", "waiting", "in_doubt"):
            yield session
