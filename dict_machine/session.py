"""A session is what its entries add up to. To resume one is just to read it.

Tally, in ledger.py, does the adding up. A Session is a Tally that also knows its machine.
"""

import os
from collections.abc import Sequence
from datetime import datetime, timedelta

from dict_machine.errors import Refusal, excerpt, refusal
from dict_machine.machine import EFFECT_KINDS, State, Workflow
from ledger import START, Entry, Ledger, Tally, brief, copy_of, is_alive, stamp, trusted


class Session(Tally):
    """Where one piece of work stands. With no handle, it stands for being in no session."""

    def __init__(self, machine: Workflow, handle: str = "", owner: str | None = None) -> None:
        super().__init__(handle)
        self.machine = machine
        self.owner = owner  # The named caller that began it, if one did.

    @property
    def state(self) -> State:
        """A fresh copy, with any key that the machine's initial state has gained since."""
        return copy_of(self.machine.initial | self.recorded)

    @property
    def position(self) -> str:
        """The last accepted action."""
        if self.last_step is None:
            return START
        return self.machine.name_now(self.last_step["action"])

    @property
    def position_seq(self) -> int:
        return self.last_step["seq"] if self.last_step else 0

    @property
    def is_over(self) -> bool:
        return self.status in ("finished", "closed", "erased")

    def kind_of_action(self, entry: Entry) -> str | None:
        """The kind that an entry's action has today, or None if that action is gone."""
        return self.machine.kinds.get(self.machine.name_now(entry["action"]))

    def is_effect(self, intent: Entry) -> bool:
        return super().is_effect(intent) or self.kind_of_action(intent) in EFFECT_KINDS

    def lapses(self, entry: Entry) -> str | None:
        """By the entry's own word or by today's limit, whichever comes first."""
        limit = self.machine.approval_lifetime
        if entry["kind"] == "intent":
            limit = self.machine.timeout
        deadlines = super().lapses(entry), deadline_after(entry["ts"], limit)
        return min(filter(None, deadlines), default=None)


def deadline_after(start: str, duration: timedelta | None) -> str | None:
    if duration is None:
        return None
    try:
        return stamp(datetime.fromisoformat(start) + duration)
    except (ValueError, OverflowError):  # The entry is damaged, and nothing will rest on it.
        return None


def new_session(machine: Workflow, ledger: Ledger, owner: str | None) -> Session:
    while True:
        handle = "s" + os.urandom(5).hex()
        if not ledger.has_session(handle):
            return Session(machine, handle, owner)


def session_of(machine: Workflow, history: Sequence[Entry]) -> Session:
    """The session that these entries add up to, whatever has been done to them."""
    session = Session(machine, history[-1]["session"])
    session.add(history)
    session.owner = (session.first or {}).get("owner")
    return session


def unknown_session(name: object) -> Refusal:
    return refusal("unknown_session", f"There is no session {brief(excerpt(name))}.")


def history_of(ledger: Ledger, name: object) -> list[Entry]:
    """A session's entries, each checked against its hash. An unknown handle is refused."""
    if not (isinstance(name, str) and len(name) <= 200 and name.isprintable()):
        raise unknown_session(name)
    history = ledger.history(name.strip())
    if not history:
        raise unknown_session(name)
    return [trusted(entry) for entry in history]


def load(machine: Workflow, ledger: Ledger, name: object) -> Session:
    """A session to act on. A writer that has read it before reads only what is new."""
    if not isinstance(name, str):
        raise unknown_session(name)
    known = ledger.memo("sessions")
    session: Session | None = known.get(name)
    if not (session and session.last and session.machine is machine):
        session = session_of(machine, history_of(ledger, name))
        known[session.handle] = session
        return session
    if session.intent and session.alive:
        session.alive = is_alive(ledger, session.intent)
    newer = ledger.own_entries(session.handle, session.last["seq"])
    session.add([trusted(entry) for entry in newer])
    return session
