"""The gate: admit a step, perform it, record it. rules.py has the checks that it applies.

A plain step does all three in one transaction, so two rivals cannot both see an unpaid order. An
effect puts its intent on disk first and runs with no lock held, so a crash cannot hide it.
"""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial, wraps
from pathlib import Path
from typing import Any, TypeVar, cast

from dict_machine.errors import Refusal, agents_code, excerpt, refusal
from dict_machine.inputs import NAME_INPUT, Schema, checked_inputs, input_schemas, is_absent
from dict_machine.locks import remove_lock, running
from dict_machine.machine import Reply, State, Workflow, as_state
from dict_machine.replies import (
    GIVE_UP,
    GIVE_UP_AT,
    Caller,
    accepted,
    answered_again,
    left_behind_hint,
    not_recorded,
    refused_reply,
    resume_hint,
    session_in_full,
    session_missing,
    unfinished_sessions,
    with_what_ran,
    without_session,
)
from dict_machine.rules import (
    Attempt,
    Call,
    Outcome,
    awaiting_approval,
    call_of,
    check_at_rest,
    check_fork,
    check_fork_point,
    check_in_doubt,
    check_key,
    check_settlement,
    check_step,
    check_waiting,
    owner_of_key,
    perform,
    read_step,
    resumed,
)
from dict_machine.session import (
    Session,
    history_of,
    load,
    new_session,
)
from ledger import Entry, Ledger, LedgerError, brief, os_user

MAX_REFUSED_INPUTS = 20_000  # bytes, beyond which nothing nested is recorded
RECORD_TRIES = 3

Decision = TypeVar("Decision", bound=Callable[..., Reply])


class Machine(Workflow):
    """A workflow that can be opened on a store. Workflow lists the arguments."""

    @contextmanager
    def open(self, home: str | os.PathLike[str] | None = None) -> Iterator["Gate"]:
        """A gate on the store in that folder, or on the one that the server uses."""
        with closing(Ledger(Path(home or self.default_home(), "ledger.sqlite3"))) as ledger:
            ledger.signature = self.signature
            yield Gate(self, ledger)


def by_a_person(decision: Decision) -> Decision:
    """Make a decision one transaction of its own, which no tool can be part of."""

    @wraps(decision)
    def decide(gate: Any, *arguments: Any, **named: Any) -> Reply:
        attempt = Attempt(decision.__name__, {})
        try:
            if gate.ledger.is_writing:
                raise refusal("not_allowed", f"Only a person may {attempt.name}: a tool may not.")
            gate.ran = []
            with gate._writing():
                return decision(gate, *arguments, **named)
        except Refusal as refused:
            return refused_reply(gate.caller, attempt.name, refused, None, None)
        except LedgerError as error:
            return not_recorded(gate.caller, attempt, error, [])

    return cast(Decision, decide)


class Gate:
    """One caller's way into a machine. Its methods reply as the MCP tools do.

    A call that names no session goes to `current`, the last one that this gate used.
    """

    def __init__(self, machine: Workflow, ledger: Ledger, current: str | None = None) -> None:
        self.machine, self.ledger, self.caller = machine, ledger, Caller()
        self.current = current
        self.ran: list[Call] = []  # What may have acted on the world, in the call in hand.
        self.on_announced: Callable[[], None] = lambda: None  # A server's cue to take other calls.

    @property
    def current(self) -> str | None:
        return self.caller.current

    @current.setter
    def current(self, session: str | None) -> None:
        self.caller.current = session

    # ---- One step --------------------------------------------------------------------------------

    def step(
        self,
        /,
        action: Any = None,
        inputs: Any = None,
        session: str | None = None,
        idempotency_key: str | None = None,
        **beside: Any,
    ) -> Reply:
        """Take one action, if the graph allows it now."""
        names = {"session": session, "idempotency_key": idempotency_key}
        attempt = self._in_session(read_step(self.machine, action, inputs, beside, **names))
        in_a_tool = self.ledger.is_writing
        self.ran = self.ran if in_a_tool else []
        try:
            with ExitStack() as held:
                with self._writing():
                    call = self._admit(attempt, in_a_tool)
                    if not isinstance(call, Call):
                        return call  # It is refused, waits for a person, or was answered before.
                    if not call.is_effect:
                        return self._record(call, self._perform(call))
                    call = self._announce(call, held)
                self.on_announced()
                outcome = self._perform(call)  # The store is not locked meanwhile.
                return self._record_effect(call, outcome)
        except LedgerError as error:
            return not_recorded(self.caller, attempt, error, self.ran)

    def _admit(self, attempt: Attempt, in_a_tool: bool) -> Call | Reply:
        """The call to perform; or the reply, already recorded, if there is none."""
        session = None
        try:
            session = self._find(attempt.session) or new_session(self.machine, self.ledger)
            if key := check_key(attempt):
                session = owner_of_key(self.ledger, session, attempt, key)
                self.current = session.handle if session.last else self.current
                if seq := session.keys.get(key):
                    return answered_again(self.caller, self.ledger, session, seq)
            call = check_step(self.ledger, session, attempt, key)
            if call.is_effect and in_a_tool:
                why = f"'{call.action}' is an effect, so it cannot run inside a transaction."
                raise refusal("invalid_transition", f"{why} Take it as a step of its own.")
        except Refusal as refused:
            return self._refuse(session, attempt, refused)
        if call.waits:
            request = self._append(call, phase="request", idempotency_key=key)
            waits = awaiting_approval(request)
            return refused_reply(self.caller, call.action, waits, session, request)
        return call

    def _announce(self, call: Call, held: ExitStack) -> Call:
        """Append an effect's intent, and show that it is running for as long as `held` is open."""
        if earlier_try := call.session.intent:
            remove_lock(self.ledger, earlier_try)
        intent = self._append(call, phase="intent", effect_key=call.effect_key, **call.marks)
        held.enter_context(running(self.ledger, intent))
        return call._replace(intent=intent["seq"])

    def _perform(self, call: Call) -> Outcome:
        if call.is_effect or call.irreversible or call.approval:
            self.ran.append(call)
        return perform(self.machine, call)

    def _record_effect(self, call: Call, outcome: Outcome) -> Reply:
        """A known outcome is worth more than one try: the alternative is a doubt."""
        failures = []
        for _ in range(RECORD_TRIES):
            try:
                with self._writing():
                    return self._record(resumed(self.ledger, call), outcome)
            except LedgerError as error:
                failures.append(error)
        known = "" if isinstance(outcome, Refusal) else f" It returned {brief(outcome, 1000)}."
        raise LedgerError(f"{failures[0]}{known}")

    def _record(self, call: Call, outcome: Outcome, **details: Any) -> Reply:
        session = call.session
        if isinstance(outcome, Refusal):
            details |= {"intent": call.intent, "approval": call.approval}
            reply = self._refuse(session, Attempt(call.action, call.inputs), outcome, **details)
        else:
            details |= session.record_of(outcome) | call.marks
            is_last = self.machine.edges.get(call.action) == {}
            self._append(call, topic=session.topic, finished=is_last or None, **details)
            reply = accepted(self.caller, session)
        if call.irreversible or call.approval:
            self.ledger.keep()  # Not even a tool that goes on to fail may undo it.
        return reply

    # ---- The other tools -------------------------------------------------------------------------

    def reset_session(self, /, session: str | None = None, **unknown: Any) -> Reply:
        """Start a new session. The old one stays on record."""
        # It does not rest on the current session, so that it is a way out of a damaged one.
        return self._try(Attempt("reset_session", unknown, session), self._reset)

    def _reset(self, attempt: Attempt, named: Session | None) -> Reply:
        checked_inputs({"session": NAME_INPUT}, attempt.inputs)
        old = named or self._last_used()
        reply = self.begin("reset_session", {})
        if old and (warning := left_behind_hint(old)):
            reply["next_hint"] = f"{warning} Otherwise: {reply['next_hint']}"
        return reply

    def fork_at(
        self, /, sequence_id: Any = None, session: str | None = None, **unknown: Any
    ) -> Reply:
        """Go on from the state after an accepted step, in a new session, and close the old one."""
        if sequence_id is None:
            sequence_id = unknown.pop("seq", None)
        attempt = Attempt("fork_at", {"sequence_id": sequence_id, **unknown}, session)
        return self._try(self._in_session(attempt), self._fork)

    def _fork(self, attempt: Attempt, session: Session | None) -> Reply:
        schemas = {"sequence_id": {"type": "integer"}, "session": NAME_INPUT}
        seq = checked_inputs(schemas, attempt.inputs)["sequence_id"]
        if session:
            check_at_rest(session)
        handle = check_fork_point(self.ledger, session, seq)
        return self.take_over(handle, "fork_at", {"sequence_id": seq}, at=seq)

    def get_session(self, /, session: str | None = None, **unknown: Any) -> Reply:
        """A session's state, next actions and recent history; or the newest unfinished ones."""
        attempt = self._in_session(Attempt("get_session", unknown, session))
        try:
            try:
                checked_inputs({"session": NAME_INPUT}, unknown)
                if attempt.session is None:
                    return unfinished_sessions(self.caller, self.machine, self.ledger)
                reply = session_in_full(self.caller, self.machine, self.ledger, attempt.session)
            except Refusal as refused:
                return self._sessionless(attempt, refused, None)
        except LedgerError as error:
            return not_recorded(self.caller, attempt, error, [])
        self.current = reply["session"]
        return reply

    # ---- What an agent builds its own tools from -------------------------------------------------

    def use(self, tool: Callable[..., Reply], /, **given: Any) -> Reply:
        """Call `tool(gate, ...)` in one transaction. If it raises, what can be is undone."""
        schemas = input_schemas(tool)
        if "session" not in schemas:
            given.pop("session", None)  # Models are told to pass it to every call.
        return self._try(Attempt(tool.__name__, given), partial(self._use, tool, schemas))

    def _use(
        self, tool: Callable[..., Reply], schemas: dict[str, Schema], attempt: Attempt, _: object
    ) -> Reply:
        inputs = checked_inputs(schemas, attempt.inputs)
        try:
            with agents_code(f"'{attempt.name}'", inputs, passes=(LedgerError,)), self._writing():
                reply = as_state(tool(self, **inputs))
        except Refusal as refused:
            raise with_what_ran(refused, self.ran) from None
        self.current = reply.get("session") or self.current
        return reply

    def begin(
        self,
        action: str,
        inputs: Mapping[str, Any],
        topic: str | None = None,
        state: State | None = None,
    ) -> Reply:
        """Start a session, inside a tool. `state` is added to the machine's initial state."""
        with self._writing():
            session = new_session(self.machine, self.ledger)
            initial = as_state(self.machine.initial | (state or {}))
            self._write(session, action, inputs, initial=initial, topic=topic)
            return accepted(self.caller, session)

    def take_over(
        self, session: str, action: str, inputs: Mapping[str, Any], at: int | None = None
    ) -> Reply:
        """Close a session and go on in a new one, from seq `at` or from where it stopped."""
        with self._writing():
            old = load(self.machine, self.ledger, session)
            history = history_of(self.ledger, session)
            kept = [entry for entry in history if at is None or entry["seq"] <= at]
            check_fork(old, undone=history[len(kept) :])
            new = new_session(self.machine, self.ledger)
            new.add(kept)
            self._write(old, "close_session", {}, continued_in=new.handle)
            link = {"inherits": kept[-1]["seq"], "finished": new.finished or None}
            self._write(new, action, inputs, topic=old.topic, **link)
            return accepted(self.caller, new)

    # ---- What only a person may do ---------------------------------------------------------------

    @by_a_person
    def approve(self, seq: int, *, by: str) -> Reply:
        """Let the call that request `seq` waits with be taken, once."""
        session = check_waiting(self.machine, self.ledger, seq)
        self._write(session, "approve", {}, phase="approval", approval=seq, **person(by))
        return accepted(self.caller, session) | {"approval": seq}

    @by_a_person
    def reject(self, seq: int, *, by: str, reason: str | None = None) -> Reply:
        """Turn that call down. The model is given the reason."""
        session = check_waiting(self.machine, self.ledger, seq)
        inputs = checked_inputs({"reason": {"type": "string", "default": None}}, {"reason": reason})
        self._write(session, "reject", inputs, phase="rejection", approval=seq, **person(by))
        return accepted(self.caller, session) | {"approval": seq}

    @by_a_person
    def settle(
        self,
        session: str,
        *,
        happened: bool,
        changes: State | None = None,
        by: str,
        intent: int | None = None,
    ) -> Reply:
        """End a doubt: as an accepted step with these changes, or as nothing at all.

        `intent` is the seq of the try that the person looked into, in case another has followed.
        """
        doubted = load(self.machine, self.ledger, session)
        attempt, update = check_in_doubt(doubted, intent), check_settlement(happened, changes)
        signed = {"phase": "settlement", **person(by)}
        remove_lock(self.ledger, attempt)
        if happened:
            return self._record(call_of(doubted, attempt), update, **signed)
        self._write(doubted, "settle", {"happened": False}, intent=attempt["seq"], **signed)
        return accepted(self.caller, doubted)

    # ---- Reading and writing ---------------------------------------------------------------------

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A transaction, in which each entry says who wrote it and under which rules."""
        before, signature = self.current, self.machine.signature
        by = f"{signature.by} via {self.caller.client}" if self.caller.client else signature.by
        try:
            with self.ledger.writing():
                self.ledger.signature = signature._replace(by=by)
                yield
        except BaseException:  # A session that began inside is gone, unless something ran in it.
            if not self.ran:
                self.current = before
            elif not self.ran[-1].is_effect:  # During an effect, the caller may have moved on.
                self.current = self.ran[-1].session.handle
            raise

    def _try(self, attempt: Attempt, work: Callable[[Attempt, Session | None], Reply]) -> Reply:
        """Do some work in one transaction. If it raises a Refusal, that is recorded instead."""
        self.ran = self.ran if self.ledger.is_writing else []
        try:
            with self._writing():
                session = None
                try:
                    session = self._find(attempt.session)
                    return work(attempt, session)
                except Refusal as refused:
                    return self._refuse(session, attempt, refused)
        except LedgerError as error:
            return not_recorded(self.caller, attempt, error, self.ran)

    def _in_session(self, attempt: Attempt) -> Attempt:
        if not is_absent("session", attempt.session):
            return attempt
        return attempt._replace(session=None if self.caller.stateless else self.current)

    def _find(self, name: object) -> Session | None:
        if is_absent("session", name):
            return None
        session = load(self.machine, self.ledger, name)
        self.current = session.handle
        return session

    def _last_used(self) -> Session | None:
        with suppress(Refusal, LedgerError):
            return load(self.machine, self.ledger, self.current)
        return None

    def _append(self, call: Call, **details: Any) -> Entry:
        return self._write(call.session, call.action, call.inputs, **details)

    def _write(
        self, session: Session, action: str, inputs: Mapping[str, Any], **details: Any
    ) -> Entry:
        is_new = not session.last or "inherits" in details
        if not session.last and "initial" not in details:
            details |= {"initial": self.machine.initial, "unasked": True}
        entry = self.ledger.append(session.handle, action, inputs, **details)
        session.add([entry])
        if is_new:
            self.ledger.memo()[session.handle] = session
            if not (entry["refused"] and self.caller.stateless):  # Its work is likely elsewhere.
                self.current = session.handle
        return entry

    def _refuse(
        self, session: Session | None, attempt: Attempt, refused: Refusal, **details: Any
    ) -> Reply:
        named_none = self.caller.stateless and session and not session.last
        is_lost = named_none and refused.fields == {"error": "invalid_transition"}
        if is_lost:
            refused = session_missing(self.machine, attempt.name)
        details |= {"refusal_reason": refused.error, "message": str(refused)}
        if len(json.dumps(inputs := excerpt(attempt.inputs))) > MAX_REFUSED_INPUTS:
            inputs = excerpt(attempt.inputs, depth=1)
        if session is None:
            entry = self.ledger.append(None, attempt.name, inputs, **details)
            return self._sessionless(attempt, refused, entry)
        inputs = {} if session.erased else inputs  # Or a slow agent could put the words back.
        entry = self._write(session, attempt.name, inputs, **details)
        reply = refused_reply(self.caller, attempt.name, refused, session, entry)
        if is_lost and (hint := resume_hint(self.caller, attempt, self._last_used())):
            reply["next_hint"] += f" {hint}"
        return reply

    def _sessionless(self, attempt: Attempt, refused: Refusal, entry: Entry | None) -> Reply:
        reply = refused_reply(self.caller, attempt.name, refused, None, entry)
        if refused.error == "unknown_session":
            recent = self._last_used()
            self.current = None if attempt.session == self.current else self.current
            reply |= without_session(self.caller, self.machine, attempt, recent)
        # With no session to count in, count those at the end of the ledger.
        strays = [e for e in self.ledger.newest(GIVE_UP_AT) if e["refused"] and not e["session"]]
        if entry and len(strays) == GIVE_UP_AT:
            reply["next_hint"] = f"{GIVE_UP} {reply['next_hint']}"
        return reply


def person(by: str) -> Entry:
    """Who decided, as they give their name, and the OS user that they did it as."""
    return checked_inputs({"by": {"type": "string"}}, {"by": by}) | {"user": os_user()}
