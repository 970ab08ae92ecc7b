"""Who is calling, and which session a call means. The gate never guesses between two."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from itertools import chain
from typing import Literal

from dict_machine.approvals import is_for_this_target
from dict_machine.calls import Attempt, attempt_repeats, call_label, check_inputs
from dict_machine.errors import Refusal, invalid, refusal
from dict_machine.machine import EFFECT_KINDS, Machine
from dict_machine.session import (
    Session,
    earliest_live_request,
    load,
    new_session,
    session_of,
    unknown_session,
)
from ledger import Entry, Ledger, LedgerError, read_key_hash, trusted

MAX_HELD = 100  # unfinished sessions that are remembered for one caller

# Where a call that names no session goes.
#   last    to the session used last. A Python program is one caller, and knows what it did.
#   only    to the one unfinished session. Several agents may share an MCP connection.
#   none    to a new session, always.
Default = Literal["last", "only", "none"]


@dataclass
class CallerSessions:
    """What the gate remembers of a caller between calls."""

    last: str | None = None  # The session that it used last.
    held: tuple[str, ...] = ()  # The sessions that it has used and left unfinished.

    def make_current(self, session: Session) -> None:
        self.forget(session.session_id)
        self.last = session.session_id
        if not session.is_over:
            self.held = (*self.held, session.session_id)[-MAX_HELD:]

    def forget(self, session_id: object) -> None:
        self.last = None if self.last == session_id else self.last
        self.held = tuple(other for other in self.held if other != session_id)

    def snapshot(self) -> "CallerSessions":
        return CallerSessions(self.last, self.held)

    def become(self, other: "CallerSessions") -> None:
        self.last, self.held = other.last, other.held


class Caller:
    """Who is at the gate. A server keeps one for each connection, and each Gate binds a copy."""

    machine: Machine
    ledger: Ledger

    def __init__(self, default: Default = "last", per_action: bool = False) -> None:
        self.default = default
        self.per_action = per_action  # Whether each action is a tool, in place of `step`.
        self.name: str | None = None  # The name that its token has. It then sees only its own.
        self.client = ""  # The name that its MCP client declared.
        self.command: Callable[[str], str] = str  # A command's words, as its user must type them.
        self.sessions = CallerSessions()
        self.tool_call: Attempt | None = None  # If this is an agent's own tool, the call of it.

    def bind(self, machine: Machine, ledger: Ledger) -> "Caller":
        """The same caller, with the same sessions, on one connection to the store."""
        bound = copy(self)
        bound.machine, bound.ledger = machine, ledger
        return bound

    def inside_tool(self, attempt: Attempt) -> "Caller":
        """The caller inside an agent's own tool. It starts in the session that the call meant."""
        tool, meant = copy(self), self.resolve_session_id(attempt)
        tool.tool_call = attempt
        tool.sessions = CallerSessions(None if meant is None else str(meant), self.sessions.held)
        return tool

    @property
    def by(self) -> str:
        """Who the ledger says has called."""
        name = self.name or self.machine.signature.by
        return f"{name} via {self.client}" if self.client else name

    def may_see(self, session: Session) -> bool:
        return self.name is None or self.name == session.owner

    def load_session(self, session_id: object) -> Session:
        session = load(self.machine, self.ledger, session_id)
        if not self.may_see(session):
            raise unknown_session(session_id)
        return session

    def held_sessions(self) -> list[Session]:
        """The unfinished sessions that this caller has used, the latest last."""
        sessions = []
        for session_id in self.sessions.held:
            with suppress(Refusal, LedgerError):  # It is gone, or damaged.
                sessions.append(load(self.machine, self.ledger, session_id))
        return [session for session in sessions if not session.is_over]

    def usual_session_ids(self) -> list[str]:
        """Each session that a call might mean if it names none."""
        last = self.sessions.last
        if self.tool_call and last:
            return [last]
        if self.default == "none":
            return []
        if self.default == "only" and self.sessions.held not in ((), (last,)):
            unfinished = [session.session_id for session in self.held_sessions()]
            if unfinished:
                return unfinished
        return [last] if last else []

    def resolve_session_id(self, attempt: Attempt) -> object:
        """The session that a call names, or the only one that it can mean, or None."""
        if attempt.names_a_session:
            return attempt.session
        usual = self.usual_session_ids()
        return usual[0] if len(usual) == 1 else None

    def find_session(self, attempt: Attempt) -> Session:
        """The session that a step names; or that of its first try; or the usual; or a new one."""
        if attempt.names_a_session:
            return self.load_session(attempt.session)
        usual = self._current_sessions()
        current = usual[0] if len(usual) == 1 else None
        if attempt.action in self.machine.free_reads:
            return current or Session(self.machine)
        if current and attempt.key_hash in current.used_keys:
            return current
        for session in filter(self.may_see, self._sessions_with_key(attempt)):
            return session
        if len(usual) > 1:
            why = f"This connection has {len(usual)} unfinished sessions, so a step must name one."
            raise refusal("session_required", why, sessions=[s.session_id for s in usual])
        session = current or new_session(self.machine, self.ledger, self.name)
        return self._session_with_same_call(session, attempt) or session

    def follow_refusal(self, session: Session, attempt: Attempt) -> None:
        """Move to the session that refused a call, unless that would leave other work in hand."""
        others = set(self.usual_session_ids()) - {session.session_id}
        held = self.held_sessions() if others and not attempt.names_a_session else []
        if not any(other.last_step for other in held if other.session_id in others):
            self.sessions.make_current(session)

    def _current_sessions(self) -> list[Session]:
        """A finished session takes no more steps, so it is current only if a tool was given it."""
        named = self.tool_call and self.tool_call.session
        sessions = map(self.load_session, self.usual_session_ids())
        return [s for s in sessions if not s.finished or s.session_id == named]

    def _sessions_with_key(self, attempt: Attempt) -> Iterator[Session]:
        if not (attempt.idempotency_key and attempt.key_hash):
            return
        in_clear = self.ledger.matching("idempotency_key", attempt.idempotency_key)  # Formats 1-3.
        hashed = self.ledger.matching("key_hash", attempt.key_hash)
        for entry in map(trusted, chain(in_clear, hashed)):
            if not entry["session"]:
                continue
            session = load(self.machine, self.ledger, entry["session"])
            # A rejected or lapsed request frees its key, but a retry of it still belongs here.
            is_newest_ask = entry["kind"] == "request" and entry["seq"] > session.position_seq
            is_retry = is_newest_ask and attempt_repeats(self.machine, attempt, entry)
            if is_retry or use_of_key(self.ledger, session, attempt.key_hash):
                yield session

    def _session_with_same_call(self, session: Session, attempt: Attempt) -> Session | None:
        """A session in the same state, where this call is in doubt, runs, or was asked about."""
        machine, action = self.machine, attempt.name
        if not (machine.kinds.get(action) in EFFECT_KINDS or action in machine.approvals):
            return None
        if session.running or session.doubt or session.is_over:
            return None  # The caller's own session must refuse the call.
        try:
            label = call_label(session, action, check_inputs(machine, action, attempt))
        except Refusal:
            return None
        found = {}
        for entry in map(trusted, self._pending_with_label(label)):
            other = load(machine, self.ledger, entry["session"])
            standing = open_status(other, entry)
            if standing == "effect" and action in machine.once and session.last_step:
                return None  # `once` will refuse it, and the caller can stay in its own session.
            if standing and self.may_see(other):
                found["own" if other.session_id == session.session_id else standing] = other
        priorities = "own", "effect", "rejected", "approved", "waiting"
        return next((found[standing] for standing in priorities if standing in found), None)

    def _pending_with_label(self, label: str) -> Iterator[Entry]:
        machine, ledger = self.machine, self.ledger
        workflow = machine.signature.workflow
        sessions = {}
        for entry in ledger.unlabelled_pending(workflow):  # Another version wrote it.
            session_id = entry["session"]
            if session_id not in sessions:
                sessions[session_id] = session_of(machine, ledger.history(session_id) or [entry])
            its_label = call_label(sessions[session_id], entry["action"], entry["inputs"])
            ledger.label_pending(entry, workflow, its_label)
        return ledger.labelled_pending(workflow, label, earliest_live_request(machine))


def open_status(session: Session, entry: Entry) -> str | None:
    """How a request or an intent stands in its session, if it is still open."""
    if not is_for_this_target(session.machine, entry):
        return None
    open_entries = {
        "effect": [e for e in (session.running, session.doubt) if e and session.is_effect(e)],
        "rejected": [decision.request for decision in session.rejected],
        "approved": [decision.request for decision in session.approved],
        "waiting": [session.waiting] if session.waiting else [],
    }
    for standing, entries in open_entries.items():
        if any(other["seq"] == entry["seq"] for other in entries):
            return standing
    return None


# ---- Idempotency keys ----------------------------------------------------------------------------


def use_of_key(ledger: Ledger, session: Session, key_hash: str) -> Entry | None:
    """The step, open try or live request that has an idempotency key. A refusal uses none."""
    if key_hash in session.used_keys:
        return ledger.entry(session.used_keys[key_hash])
    open_entries = [*session.open_intents, *session.contradictions, *session.live_requests]
    return next((entry for entry in open_entries if read_key_hash(entry) == key_hash), None)


def step_with_same_key(ledger: Ledger, session: Session, attempt: Attempt) -> int | None:
    """The seq of the step that this attempt retries. To reuse a key for another call is refused."""
    if not attempt.key_hash:
        return None
    earlier = use_of_key(ledger, session, attempt.key_hash)
    if earlier and not attempt_repeats(session.machine, attempt, earlier):
        use = "by a call that is now erased" if "erased_by" in earlier else "for another call"
        raise invalid({"idempotency_key": f"was used at seq {earlier['seq']}, {use}."})
    return session.used_keys.get(attempt.key_hash)
