"""The store as the page reads it: a long session is read once, and after that only its news."""

from dict_machine.machine import Machine
from dict_machine.session import Session, session_of
from ledger import Entry, Ledger

LONG_SESSION = 200  # entries


class PageReader(Ledger):
    """It only shows. A decision goes through a gate, which reads the store for itself."""

    def __init__(self, machine: Machine, ledger: Ledger) -> None:
        super().__init__(ledger.path, ledger.key)
        self.machine = machine
        self.long: dict[str, tuple[list[Entry], Session]] = {}
        self.seen: list[Entry] = []  # The newest entry at the last visit.

    def catch_up(self) -> None:
        """Forget all that was read, if the store has since been replaced or had an erasure."""
        newest = self.newest()
        for entry in self.seen if self.long else []:
            if self.entry(entry["seq"]) != entry or any(
                self.like('%"erases":%', after=entry["seq"])
            ):
                self.long.clear()
        self.seen = newest

    def _read(self, handle: str) -> tuple[list[Entry], Session]:
        if handle in self.long:
            history, session = self.long[handle]
            news = self.own_entries(handle, history[-1]["seq"])
            history += news
            session.add(news)
        else:
            history = super().history(handle)
            session = session_of(self.machine, history) if history else Session(self.machine)
        self.long[handle] = history, session
        if len(history) < LONG_SESSION or session.intent:  # An action can die, and write nothing.
            del self.long[handle]
        return history, session

    def history(self, session: str) -> list[Entry]:
        return self._read(session)[0]

    def session(self, handle: str) -> Session:
        return self._read(handle)[1]
