"""The right object: which session a call is meant for. The gate never guesses between two."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from typing import Literal, NamedTuple

from dict_machine.calls import Attempt, check_key, is_same_call
from dict_machine.errors import Refusal, invalid, refusal
from dict_machine.machine import QUICK_KINDS, Workflow
from dict_machine.session import Session, load, new_session, unknown_session
from ledger import START, Entry, Ledger, LedgerError, from_now, trusted

MAX_HELD = 100  # unfinished sessions that are remembered for one caller

# Where a call that names no session goes.
#   last    to the session used last. A Python program is one caller, and knows what it did.
#   only    to the one unfinished session. Several agents may share an MCP connection.
#   none    to a new session, always.
Default = Literal["last", "only", "none"]


class Place(NamedTuple):
    current: str | None = None  # The session that a caller used last.
    held: tuple[str, ...] = ()  # Those that it has used, and that were not over by then.


class Caller:
    """Who is at the gate, and what the gate remembers of them between calls."""

    def __init__(self, default: Default = "last", per_action: bool = False) -> None:
        self.default = default
        self.per_action = per_action  # Whether each action is a tool, in place of `step`.
        self.name: str | None = None  # The name that its token has. It then sees only its own.
        self.client = ""  # The name that its MCP client declared.
        self.command: Callable[[str], str] = str  # A command's words, as its user must type them.
        self.place = Place()
        self.is_a_tool = False

    def as_a_tool(self, session: object) -> "Caller":
        """A tool is one program. It starts in the session that was meant, and keeps to its own."""
        tool = copy(self)
        tool.is_a_tool = True
        tool.place = Place(None if session is None else str(session), self.place.held)
        return tool

    def move_to(self, session: Session) -> None:
        held = [handle for handle in self.place.held if handle != session.handle]
        if not session.is_over:
            held.append(session.handle)
        self.place = Place(session.handle, tuple(held[-MAX_HELD:]))

    def let_go(self, handle: object) -> None:
        current, held = self.place
        others = tuple(other for other in held if other != handle)
        self.place = Place(None if current == handle else current, others)

    def may_see(self, session: Session) -> bool:
        return self.name is None or self.name == session.owner


def named_session(machine: Workflow, ledger: Ledger, caller: Caller, name: object) -> Session:
    session = load(machine, ledger, name)
    if not caller.may_see(session):
        raise unknown_session(name)
    return session


def held_sessions(machine: Workflow, ledger: Ledger, caller: Caller) -> list[Session]:
    """The unfinished sessions that a caller has used, the latest last."""
    sessions = []
    for handle in caller.place.held:
        with suppress(Refusal, LedgerError):  # It is gone, or damaged.
            sessions.append(load(machine, ledger, handle))
    return [session for session in sessions if not session.is_over]


def usual_sessions(machine: Workflow, ledger: Ledger, caller: Caller) -> list[str]:
    """Each session that a call might mean if it names none."""
    current, held = caller.place
    if caller.is_a_tool and current:
        return [current]
    if caller.default == "none":
        return []
    if caller.default == "only" and held not in ((), (current,)):
        unfinished = [session.handle for session in held_sessions(machine, ledger, caller)]
        if unfinished:
            return unfinished
    return [current] if current else []


def meant_session(machine: Workflow, ledger: Ledger, caller: Caller, attempt: Attempt) -> object:
    """The session that a call names, or the only one that it can mean, or None."""
    if attempt.names_a_session:
        return attempt.session
    usual = usual_sessions(machine, ledger, caller)
    return usual[0] if len(usual) == 1 else None


def session_for_step(
    machine: Workflow, ledger: Ledger, caller: Caller, attempt: Attempt
) -> Session:
    """The session that a step names, or its caller's usual one, or a new one."""
    name = meant_session(machine, ledger, caller, attempt)
    if name is not None:
        return named_session(machine, ledger, caller, name)
    if attempt.action in machine.free_reads:
        return Session(machine)
    usual = usual_sessions(machine, ledger, caller)
    if usual:
        for session, _ in uses_of_key(machine, ledger, check_key(attempt)):
            if caller.may_see(session):  # The key says which it is.
                return session
        message = f"This connection has {len(usual)} unfinished sessions, so a step must name one."
        raise refusal("session_required", message, sessions=usual)
    return new_session(machine, ledger, caller.name)


# ---- Retries -------------------------------------------------------------------------------------


def session_of_retry(ledger: Ledger, caller: Caller, session: Session, attempt: Attempt) -> Session:
    """A retry may have lost its session. It goes back to the session of its first try."""
    machine, key = session.machine, check_key(attempt)
    if attempt.action in machine.free_reads:
        return session
    if key in session.used_keys:
        check_use_of_key(machine, attempt, ledger.entry(session.used_keys[key]))
        return session
    if attempt.names_a_session:
        return session
    for other, use in uses_of_key(machine, ledger, key):
        if caller.may_see(other):
            check_use_of_key(machine, attempt, use)
            return other
    if is_untouched(session) and not session.intent:
        for other in same_first_steps(machine, ledger, attempt):
            if caller.may_see(other):
                return other
    return session


def uses_of_key(
    machine: Workflow, ledger: Ledger, key: str | None
) -> Iterator[tuple[Session, Entry]]:
    """The steps, open tries and requests that have an idempotency key. A refusal uses none."""
    if key is None:
        return
    for entry in map(trusted, ledger.matching("idempotency_key", key)):
        if not entry["session"]:
            continue
        session = load(machine, ledger, entry["session"])
        is_open_request = entry["kind"] == "request" and entry["seq"] > session.position_seq
        if key in session.used_keys:
            yield session, ledger.entry(session.used_keys[key]) or entry
        elif is_open_request or is_among(entry, [*session.tries, *session.contradictions]):
            yield session, entry


def check_use_of_key(machine: Workflow, attempt: Attempt, earlier: Entry | None) -> None:
    if earlier and not is_same_call(machine, attempt, earlier):
        use = "by a call that is now erased" if "erased_by" in earlier else "for another call"
        raise invalid({"idempotency_key": f"was used at seq {earlier['seq']}, {use}."})


def is_untouched(session: Session) -> bool:
    """Whether a step in it would be the very same as a step in a new session."""
    if session.position != START or session.topic:
        return False
    # One that began by itself counts even if `initial` has changed since, as a date in it would.
    return "unasked" in (session.first or {}) or session.state == session.machine.initial


def is_among(entry: Entry, others: list[Entry]) -> bool:
    return any(other["seq"] == entry["seq"] for other in others)


def earliest_live_request(machine: Workflow) -> str:
    """The time before which every request, and every yes, has lapsed."""
    if machine.approval_lifetime is None:
        return ""
    return str(from_now(-machine.approval_lifetime))


def same_first_steps(machine: Workflow, ledger: Ledger, attempt: Attempt) -> Iterator[Session]:
    """The sessions whose first step is this call, and waits, is approved, runs or is in doubt."""
    action = attempt.action
    if not (isinstance(action, str) and action in machine.edges[START]):
        return
    if machine.kinds[action] in QUICK_KINDS and action not in machine.approvals:
        return
    for name in machine.names_ever(action):
        for entry in map(trusted, ledger.pending(earliest_live_request(machine), name)):
            if not is_same_call(machine, attempt, entry):
                continue
            session = load(machine, ledger, entry["session"])
            effects = [e for e in (session.running, session.doubt) if e and session.is_effect(e)]
            if is_untouched(session) and is_among(entry, [*session.live_requests, *effects]):
                yield session
