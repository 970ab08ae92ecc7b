"""The store as the page reads it: a long session is read once, and then only its new entries."""

from itertools import islice

from dict_machine.machine import Machine
from dict_machine.session import Session, session_of
from ledger import Entry, Ledger

LONG_SESSION = 200  # entries


class PageReader(Ledger):
    """Its cache is only for display. A decision goes through a gate, which reads the store anew."""

    def __init__(self, machine: Machine, ledger: Ledger) -> None:
        super().__init__(ledger.path, ledger.key)
        self.machine = machine
        self.cached: dict[str, tuple[list[Entry], Session]] = {}
        self.seen = self.newest()  # The newest entry at the last visit.
        self.has_met_damage = False
        for session_id in islice(self.sessions(), 50):  # So that no first view waits for these.
            self.read_session(session_id)

    def begin_visit(self) -> None:
        """Forget all that was read, if the store has since been replaced or had an erasure."""
        before, self.seen, self.has_met_damage = self.seen, self.newest(), False
        for entry in before if self.cached else []:  # There is one, unless the store was empty.
            erasures = self.like('%"erases":%', after=entry["seq"])
            if self.entry(entry["seq"]) != entry or any(erasures):
                self.cached.clear()

    def read_session(self, session_id: str) -> tuple[list[Entry], Session]:
        if session_id in self.cached:
            history, session = self.cached.pop(session_id)
            added = self.own_entries(session_id, history[-1]["seq"])
            history += added
            session.add(added)
        else:
            history = super().history(session_id)
            session = session_of(self.machine, history) if history else Session(self.machine)
        if len(history) > LONG_SESSION and not session.alive:  # An action may die with no entry.
            self.cached[session_id] = history, session
        self.has_met_damage |= session.damaged
        return history, session

    def history(self, session: str) -> list[Entry]:
        return self.read_session(session)[0]
