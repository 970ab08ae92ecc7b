"""What is open in the whole store: requests, approvals, running effects and doubts."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from dict_machine.approvals import cover_end, lasting_approvals
from dict_machine.calls import inputs_today
from dict_machine.errors import Refusal
from dict_machine.machine import Machine
from dict_machine.once import find_claims
from dict_machine.rules import check_edge
from dict_machine.session import Session, earliest_live_request, session_of
from dict_machine.text import inputs_as_sent
from ledger import Entry, Ledger, LedgerError, warn


class Item(NamedTuple):
    status: str  # waiting, approved, lasting, running or in_doubt
    session: Session
    entry: Entry  # The request or the intent.
    answer: Entry | None = None  # The approval, if it has one.

    @property
    def lapses(self) -> str | None:
        """When a request or an approval ends, or a running effect will be in doubt."""
        if self.status == "in_doubt":
            return None
        if self.answer and self.status == "lasting":
            return cover_end(self.session.machine, self.answer)
        return self.session.lapses(self.answer or self.entry)

    def as_json(self) -> dict[str, Any]:
        row = {name: self.entry.get(name) for name in ("seq", "session", "by", "ts")}
        return row | {
            "action": self.session.machine.name_now(self.entry["action"]),
            "inputs": inputs_as_sent(self.entry),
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
        inputs = inputs_today(machine, action, request["inputs"])
        return all(how != "was accepted" for _, how in find_claims(ledger, session, action, inputs))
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


def pending_items(machine: Machine, ledger: Ledger) -> Iterator[Item]:
    """Every open item, the oldest first. It reads only the sessions that may have one."""
    lasting = {d.request["seq"]: d for d in lasting_approvals(machine, ledger)}
    entries = list(ledger.pending(earliest_live_request(machine)))
    entries += [decision.request for decision in lasting.values()]
    for session_id in dict.fromkeys(entry["session"] for entry in entries):
        history = ledger.history(session_id)
        if not history:
            continue
        session = session_of(machine, history)
        if session.damaged:
            warn(f"Session {session_id} is damaged, and may wait or be in doubt. Run verify.")
        else:
            items = items_in(ledger, session)
            yield from (item for item in items if item.entry["seq"] not in lasting)
        for request, answer in lasting.values():
            if request["session"] == session_id:
                yield Item("lasting", session, request, answer)
