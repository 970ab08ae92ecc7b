"""The gate: admit a step, perform it, record it. Start at Gate.step.

An action that only computes does all three in one transaction, so two rivals cannot both see an
unpaid order. Any other puts its intent on disk first and runs with no lock on the store, so a
crash cannot hide it.
"""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from dict_machine.actions import Outcome, in_background, perform, ran_out_of_time, tries_to_record
from dict_machine.approvals import awaiting_approval, check_decidable
from dict_machine.callers import (
    Caller,
    Place,
    held_sessions,
    meant_session,
    named_session,
    session_for_step,
    session_of_retry,
)
from dict_machine.calls import Attempt, Call, check_key, read_step
from dict_machine.doubt import check_at_rest, check_in_doubt, check_settlement
from dict_machine.errors import Refusal, agents_code, refusal
from dict_machine.inputs import NAME_INPUT, checked_inputs
from dict_machine.machine import QUICK_KINDS, Reply, State, Workflow, as_state, for_a_client
from dict_machine.records import (
    record_ending,
    record_intent,
    record_outcome,
    record_refusal,
    record_request,
    record_settlement,
    write,
)
from dict_machine.replies import (
    accepted,
    answered_again,
    is_lost,
    not_recorded,
    outcome_not_recorded,
    outcome_reply,
    refused_reply,
    session_in_full,
    session_missing,
    unfinished_sessions,
    with_a_way_on,
    with_what_is_left_behind,
)
from dict_machine.rules import check_fork, check_fork_point, check_step
from dict_machine.schemas import input_schemas
from dict_machine.session import Session, history_of, load, new_session
from ledger import Ledger, LedgerError, RunningLock, from_now, os_user, warn


class Machine(Workflow):
    """A workflow that can be opened on a store. Workflow lists the arguments."""

    @contextmanager
    def open(self, home: str | os.PathLike[str] | None = None) -> Iterator["Gate"]:
        """A gate on the store in that folder, or on the one that the server uses."""
        with closing(Ledger(Path(home or self.default_home(), "ledger.sqlite3"))) as ledger:
            ledger.signature = self.signature
            yield Gate(self, ledger)


class Terms(NamedTuple):
    """What a server asks of one call."""

    check_wanted: Callable[[], None] = lambda: None  # It raises if the call has been cancelled.
    on_admitted: Callable[[], None] = lambda: None  # The cue to take other calls.
    approval: int | None = None  # The call may run only on the yes to this request.


class Gate:
    """One caller's way into a machine. Its methods reply as the MCP tools do."""

    def __init__(self, machine: Workflow, ledger: Ledger, caller: Caller | None = None) -> None:
        self.machine, self.ledger = machine, ledger
        self.caller = caller or Caller()
        self.terms = Terms()

    @property
    def current(self) -> str | None:
        """The session that this caller used last."""
        return self.caller.place.current

    @current.setter
    def current(self, session: str | None) -> None:
        self.caller.place = Place(session)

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
        attempt = read_step(self.machine, action, inputs, beside, **names)
        in_a_tool = self.ledger.is_writing
        lock = RunningLock(self.ledger)
        try:
            with self._writing():
                meant = Session(self.machine)  # No session, until we know which one is meant.
                try:  # Admit it...
                    meant = session_for_step(self.machine, self.ledger, self.caller, attempt)
                    meant = session_of_retry(self.ledger, self.caller, meant, attempt)
                    if check_key(attempt) in meant.used_keys:
                        return self._answer_again(meant, attempt)
                    call = check_step(self.ledger, meant, attempt)
                    self._check_terms(call, in_a_tool)
                except Refusal as refused:
                    return self._refuse(meant, attempt, refused)
                if call.waits:
                    return self._ask_a_person(call)
                state = meant.state
                if call.kind in QUICK_KINDS:  # ...then perform it, and record it.
                    return self._record(call, perform(call, state))
                call = self._announce(call, lock)
            # The transaction has ended, so the intent is on disk and the store is free.
            self.terms.on_admitted()
            return self._perform_slowly(call, state, lock)
        except LedgerError as error:
            return not_recorded(self.caller, attempt, error)
        finally:
            lock.release()

    def _check_terms(self, call: Call, in_a_tool: bool) -> None:
        self.terms.check_wanted()
        if self.terms.approval not in (None, call.approval):
            why = f"The session has moved on since request {self.terms.approval}, so nothing ran."
            raise refusal("not_waiting", why)
        # So a tool that fails can always be rolled back.
        if in_a_tool and (call.kind not in QUICK_KINDS or call.waits or call.approval):
            why = f"'{call.action}' is an effect, a read or needs approval, so no tool may take it."
            raise refusal("invalid_transition", f"{why} Take it as a step of its own.")

    def _answer_again(self, session: Session, attempt: Attempt) -> Reply:
        self.caller.move_to(session)
        seq = session.used_keys[str(check_key(attempt))]
        return answered_again(self.caller, self.ledger, session, seq)

    def _ask_a_person(self, call: Call) -> Reply:
        request = record_request(self.ledger, call)
        self.caller.move_to(call.session)
        waits = awaiting_approval(request)
        return refused_reply(self.caller, call.action, waits, call.session, request)

    def _announce(self, call: Call, lock: RunningLock) -> Call:
        if call.is_free_read:  # It moves nothing, so nothing need wait for it.
            return call
        intent = record_intent(self.ledger, call)
        lock.take(intent)
        self.caller.move_to(call.session)
        return call._replace(intent=intent, began_after=call.session.position_seq)

    def _record(self, call: Call, outcome: Outcome) -> Reply:
        ending = record_outcome(self.ledger, call, outcome)
        self.caller.move_to(call.session)
        return outcome_reply(self.caller, ending, outcome)

    # ---- A step that is slow ---------------------------------------------------------------------

    def _perform_slowly(self, call: Call, state: State, lock: RunningLock) -> Reply:
        """The action has a thread of its own, so that its caller can stop waiting."""
        timeout = self.machine.timeout
        action = in_background(partial(perform, call, state))
        outcome = None
        try:
            outcome = action.result(None if timeout is None else timeout.total_seconds())
        except TimeoutError:
            return self._record_slow(call, ran_out_of_time(call))
        finally:
            if outcome is None:  # It has run out of time, or somebody has pressed Ctrl-C.
                action.add_done_callback(partial(self._record_unawaited, call, lock.handed_on()))
        return self._record_slow(call, outcome)

    def _record_slow(self, call: Call, outcome: Outcome) -> Reply:
        """A known outcome is worth more than one try: the alternative is a doubt."""
        failures = []
        for kept in tries_to_record(call, outcome):
            try:
                with self._transaction():
                    return outcome_reply(self.caller, record_ending(self.ledger, call, kept), kept)
            except LedgerError as error:
                failures.append(error)
        reply = outcome_not_recorded(self.caller, call, outcome, failures[0])
        warn(reply["message"])  # Its caller may be gone, and then this is the only trace.
        return reply

    def _record_unawaited(self, call: Call, lock: RunningLock, action: Any) -> None:
        """The caller has gone on to other things, so this needs a connection of its own."""
        try:
            if action.exception() is None:
                with closing(Ledger(self.ledger.path, self.ledger.key)) as ledger:
                    Gate(self.machine, ledger, self.caller)._record_slow(call, action.result())
        finally:
            lock.release()

    # ---- The other tools -------------------------------------------------------------------------

    def reset_session(self, /, session: str | None = None, **unknown: Any) -> Reply:
        """Start a new session. The old one stays on record."""
        attempt = Attempt("reset_session", unknown, session)

        # It does not rest on the current session, so that it is a way out of a damaged one.
        def reset(named: Session) -> Reply:
            checked_inputs({"session": NAME_INPUT}, unknown)
            held = held_sessions(self.machine, self.ledger, self.caller)
            left = [named] if named.handle else held[-1:]
            self.caller.let_go(meant_session(self.machine, self.ledger, self.caller, attempt))
            return with_what_is_left_behind(self.begin("reset_session", {}), left)

        return self._try(attempt, reset)

    def fork_at(
        self, /, sequence_id: Any = None, session: str | None = None, **unknown: Any
    ) -> Reply:
        """Go on from the state after an accepted step, in a new session, and close the old one."""
        if sequence_id is None:
            sequence_id = unknown.pop("seq", None)
        attempt = Attempt("fork_at", {"sequence_id": sequence_id, **unknown}, session)

        def fork(old: Session) -> Reply:
            schemas = {"sequence_id": {"type": "integer"}, "session": NAME_INPUT}
            seq = checked_inputs(schemas, attempt.inputs)["sequence_id"]
            if not old.handle:
                old = self._session_with(seq)
            check_at_rest(old)
            check_fork_point(self.ledger, old, seq)
            return self.take_over(old.handle, "fork_at", {"sequence_id": seq}, at=seq)

        return self._try(attempt, fork, in_usual_session=True)

    def _session_with(self, seq: int) -> Session:
        entry = self.ledger.entry(seq)
        if entry and entry["session"]:
            session = load(self.machine, self.ledger, entry["session"])
            if self.caller.may_see(session):
                return session
        raise refusal("unknown_sequence_id", f"No step has seq {seq}.")

    def get_session(self, /, session: str | None = None, **unknown: Any) -> Reply:
        """A session's state, next actions and recent history; or the newest unfinished ones."""
        attempt = Attempt("get_session", unknown, session)
        try:
            try:
                checked_inputs({"session": NAME_INPUT}, unknown)
                name = meant_session(self.machine, self.ledger, self.caller, attempt)
                if name is None:
                    return unfinished_sessions(self.caller, self.machine, self.ledger)
                found, reply = session_in_full(self.caller, self.machine, self.ledger, name)
            except Refusal as refused:
                reply = refused_reply(self.caller, attempt.name, refused, None, None)
                return with_a_way_on(reply, self.caller, self.machine, self.ledger, attempt)
        except LedgerError as error:
            return not_recorded(self.caller, attempt, error)
        self.caller.move_to(found)
        return reply

    # ---- What an agent builds its own tools from -------------------------------------------------

    def use(self, tool: Callable[..., Reply], /, **given: Any) -> Reply:
        """Call `tool(gate, ...)` in one transaction. If it raises, all that it wrote is undone."""
        schemas = input_schemas(tool)
        named = Attempt(tool.__name__, {}, given.get("session"))
        if "session" not in schemas:
            given.pop("session", None)  # Models are told to pass it to every call.

        def call_it(_: Session) -> Reply:
            inputs = checked_inputs(schemas, given)
            meant = meant_session(self.machine, self.ledger, self.caller, named)
            caller = self.caller.as_a_tool(meant)
            gate, start = Gate(self.machine, self.ledger, caller), caller.place
            with agents_code(f"'{tool.__name__}'", inputs, passes=(LedgerError,)), self._writing():
                reply: Reply = for_a_client(as_state(tool(gate, **inputs)))
            if caller.place is not start:
                self.caller.place = caller.place
            return reply

        return self._try(Attempt(tool.__name__, given), call_it)

    def begin(
        self,
        action: str,
        inputs: Mapping[str, Any],
        topic: str | None = None,
        state: State | None = None,
    ) -> Reply:
        """Start a session, inside a tool. `state` is added to the machine's initial state."""
        with self._writing():
            session = new_session(self.machine, self.ledger, self.caller.name)
            initial = as_state(self.machine.initial | (state or {}))
            write(self.ledger, session, action, inputs, initial=initial, topic=topic)
            self.caller.move_to(session)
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
            new = new_session(self.machine, self.ledger, self.caller.name)
            new.add(kept)
            write(self.ledger, old, "close_session", {}, continued_in=new.handle)
            link = {"inherits": kept[-1]["seq"], "finished": new.finished or None}
            write(self.ledger, new, action, inputs, topic=old.topic, **link)
            new.withdrawn = old.withdrawn
            self.caller.let_go(old.handle)
            self.caller.move_to(new)
            return accepted(self.caller, new)

    # ---- What only a person may do ---------------------------------------------------------------

    def approve(self, seq: int, *, by: str) -> Reply:
        """Let the call that request `seq` waits with be taken, once."""

        def say_yes(person: State) -> Reply:
            session, _ = check_decidable(self.machine, self.ledger, seq, approves=True)
            lapses = from_now(self.machine.approval_lifetime)
            yes = {"phase": "approval", "approval": seq, "lapses": lapses}
            write(self.ledger, session, "approve", {}, **yes, **person)
            return accepted(self.caller, session) | {"approval": seq}

        return self._decide("approve", by, say_yes)

    def reject(self, seq: int, *, by: str, reason: str | None = None) -> Reply:
        """Turn that call down, or take back a yes that is not used. The model gets the reason."""

        def say_no(person: State) -> Reply:
            session, _ = check_decidable(self.machine, self.ledger, seq, approves=False)
            why = checked_inputs(
                {"reason": {"type": "string", "default": None}}, {"reason": reason}
            )
            write(self.ledger, session, "reject", why, phase="rejection", approval=seq, **person)
            return accepted(self.caller, session) | {"approval": seq}

        return self._decide("reject", by, say_no)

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

        def say_what_happened(person: State) -> Reply:
            doubted = load(self.machine, self.ledger, session)
            doubt = check_in_doubt(doubted, intent)
            update = check_settlement(happened, changes)
            record_settlement(self.ledger, doubted, doubt, update if happened else None, **person)
            return accepted(self.caller, doubted)

        return self._decide("settle", by, say_what_happened)

    def _decide(self, verb: str, by: str, decision: Callable[[State], Reply]) -> Reply:
        """A decision is a transaction of its own, signed with a name and with the OS user."""
        try:
            if self.ledger.is_writing:
                raise refusal("not_allowed", f"Only a person may {verb}: a tool may not.")
            person = checked_inputs({"by": {"type": "string"}}, {"by": by}) | {"user": os_user()}
            with self._transaction():
                return decision(person)
        except Refusal as refused:
            return refused_reply(self.caller, verb, refused, None, None)
        except LedgerError as error:
            return not_recorded(self.caller, Attempt(verb, {}), error)

    # ---- Transactions and refusals ---------------------------------------------------------------

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """A transaction, in which each entry says who wrote it and under which rules."""
        by = self.caller.name or self.machine.signature.by
        if self.caller.client:
            by += f" via {self.caller.client}"
        with self.ledger.writing():
            self.ledger.signature = self.machine.signature._replace(by=by)
            yield

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """The transaction of a call. If it is undone, its caller is back where it was."""
        before = None
        try:
            with self._transaction():
                self.terms.check_wanted()  # The wait for the store's lock may have been long...
                before = self.caller.place  # ...and other calls may have moved this caller.
                yield
        except BaseException:
            self.caller.place = before or self.caller.place
            raise

    def _try(
        self, attempt: Attempt, work: Callable[[Session], Reply], in_usual_session: bool = False
    ) -> Reply:
        """Do some work in one transaction. If it raises a Refusal, that is recorded instead."""
        try:
            with self._writing():
                session = Session(self.machine)
                try:
                    if attempt.names_a_session or in_usual_session:
                        name = meant_session(self.machine, self.ledger, self.caller, attempt)
                        if name is not None:
                            session = named_session(self.machine, self.ledger, self.caller, name)
                    return work(session)
                except Refusal as refused:
                    return self._refuse(session, attempt, refused)
        except LedgerError as error:
            return not_recorded(self.caller, attempt, error)

    def _refuse(self, session: Session, attempt: Attempt, refused: Refusal) -> Reply:
        has_lost_its_session = is_lost(self.caller, session, refused)
        if has_lost_its_session:
            refused = session_missing(self.machine, attempt.name)
        entry = record_refusal(self.ledger, session, attempt, refused)
        if session.handle and not has_lost_its_session:
            self.caller.move_to(session)
            return refused_reply(self.caller, attempt.name, refused, session, entry)
        shown = session if session.handle else None
        reply = refused_reply(self.caller, attempt.name, refused, shown, entry)
        return with_a_way_on(reply, self.caller, self.machine, self.ledger, attempt)
