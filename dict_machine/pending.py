"""What is open in the whole store: requests, unused yeses, running effects and doubts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from dict_machine.callers import earliest_live_request
from dict_machine.errors import Refusal
from dict_machine.machine import Workflow
from dict_machine.once import claims_on, value_of
from dict_machine.rules import check_edge
from dict_machine.session import Session, session_of
from ledger import Entry, Ledger, LedgerError, warn


class Item(NamedTuple):
    status: str  # waiting, approved, running or in_doubt
    session: Session
    entry: Entry  # The request or the intent.
    answer: Entry | None = None  # The yes, if it is approved.

    @property
    def lapses(self) -> str | None:
        """When a request or a yes will no longer count, or a running effect will be in doubt."""
        if self.status == "in_doubt":
            return None
        return self.session.lapses(self.answer or self.entry)

    def as_json(self) -> dict[str, Any]:
        row = {name: self.entry.get(name) for name in ("seq", "session", "inputs", "by", "ts")}
        return row | {
            "action": self.session.machine.name_now(self.entry["action"]),
            "status": self.status,
            "state": self.session.state,
            "lapses": self.lapses,
            "approved_by": self.answer and self.answer["by"],
        }


def could_still_run(ledger: Ledger, session: Session, request: Entry) -> bool:
    machine = session.machine
    try:
        action = check_edge(session, machine.name_now(request["action"]))
        if action not in machine.once:
            return True
        value = value_of(machine.once[action], session.state, request["inputs"])
        return all(
            claim != "was accepted" for _, claim in claims_on(machine, ledger, action, value)
        )
    except Refusal:
        return False
    except LedgerError:  # Another session is damaged. The step itself will say so.
        return True


def items_in(ledger: Ledger, session: Session) -> Iterator[Item]:
    if session.running and session.is_effect(session.running):
        yield Item("running", session, session.running)
    if session.doubt:
        yield Item("in_doubt", session, session.doubt)
    if session.waiting and could_still_run(ledger, session, session.waiting):
        yield Item("waiting", session, session.waiting)
    for request, answer in session.approved:
        if could_still_run(ledger, session, request):
            yield Item("approved", session, request, answer)


def pending_items(machine: Workflow, ledger: Ledger) -> Iterator[Item]:
    """Every open item, the oldest first. It reads only the sessions that may have one."""
    entries = ledger.pending(earliest_live_request(machine))
    for handle in dict.fromkeys(entry["session"] for entry in entries):
        history = ledger.history(handle)
        if not history:
            continue
        session = session_of(machine, history)
        if session.damaged:
            warn(f"Session {handle} is damaged, and may wait or be in doubt. Run verify.")
        else:
            yield from items_in(ledger, session)
