"""The gate takes each call through its stages, and owns the transactions. Start at Gate.step."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from datetime import timedelta
from typing import Any, NamedTuple

from dict_machine.actions import Outcome, Runner, outcomes_to_record
from dict_machine.approvals import awaiting_approval, check_decidable, cover_deadline, with_approval
from dict_machine.callers import Caller, CallerSessions, step_with_same_key
from dict_machine.calls import Attempt, Call, read_step
from dict_machine.effects import (
    RunningLock,
    check_in_doubt,
    check_no_open_action,
    check_settlement,
    check_store_is_not_lost,
)
from dict_machine.errors import Refusal, catch_user_errors, refusal
from dict_machine.inputs import NAME_INPUT, checked_inputs
from dict_machine.machine import ACTIVE_HOME, QUICK_KINDS, Machine, Reply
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
    add_retry_hint,
    answered_again,
    lacks_session,
    not_recorded,
    outcome_not_recorded,
    outcome_reply,
    refused_reply,
    session_in_full,
    session_missing,
    unfinished_sessions,
    warn_of_open_session,
)
from dict_machine.rules import check_fork, check_fork_point, check_step
from dict_machine.schemas import input_schemas
from dict_machine.session import Session, deadline_in, load, new_session, trusted_history
from dict_machine.values import State, as_state, for_a_client
from ledger import Ledger, LedgerError, os_user, warn


class CallOptions(NamedTuple):
    """What a server asks of one call."""

    check_wanted: Callable[[], None] = lambda: None  # It raises if the call has been cancelled.
    on_admitted: Callable[[], None] = lambda: None  # The cue to take other calls.
    approval: int | None = None  # The call may run only if this request is approved.


class Gate:
    """One caller's way into a machine. Its methods reply as the MCP tools do."""

    def __init__(self, machine: Machine, ledger: Ledger, caller: Caller | None = None) -> None:
        self.machine, self.ledger = machine, ledger
        self.caller = (caller or Caller()).bind(machine, ledger)
        self.options = CallOptions()

    @property
    def current(self) -> str | None:
        """The session that this caller used last. Steps go on in it, unless it has finished."""
        return self.caller.sessions.last

    @current.setter
    def current(self, session: str | None) -> None:
        self.caller.sessions.become(CallerSessions(session))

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
        # Models also put inputs `beside` the action, so the arguments are sorted out first.
        names = {"session": session, "idempotency_key": idempotency_key}
        attempt = read_step(self.machine, action, inputs, beside, **names)
        in_a_tool = self.ledger.is_writing  # An agent's own tool has a transaction open already.
        runner = Runner(self.ledger, self._record_late_outcome)  # Late is after its timeout.
        try:
            with closing(runner), ExitStack() as transaction:
                transaction.enter_context(self._writing())  # Rivals wait until this commits.
                check_store_is_not_lost(self.machine, self.ledger, attempt)
                meant = Session(self.machine)  # No session, until we know which one is meant.
                try:
                    meant = self.caller.find_session(attempt)
                    if earlier := step_with_same_key(self.ledger, meant, attempt):
                        return self._answer_again(meant, earlier)  # A retry runs nothing.

                    # 1. Check: no open doubt, an edge of the graph, sound inputs, and `once`.
                    call = check_step(self.ledger, meant, attempt)

                    # 2. Consent: find a person's approval, if the call needs one.
                    call = with_approval(self.ledger, call, self.caller.by)
                    self._check_options(call, in_a_tool)
                except Refusal as refused:
                    return self._refuse(meant, attempt, refused)  # It is recorded too.
                if call.waits:  # Nothing runs. Once it is approved, the caller sends it again.
                    return self._ask_a_person(call)

                # 3. Intent: say on disk what is about to be done, which uses the approval up, and
                #    unlock the store. If we die after this, an effect is in doubt. A quick action
                #    only computes, so it needs no intent, and the store stays locked.
                state = meant.state
                if call.kind not in QUICK_KINDS:
                    call = self._record_intent(call, runner.lock)
                    transaction.close()  # This commits.
                    self.options.on_admitted()  # The server may take its next call.

                # 4. Run the action, on a copy of the state.
                outcome = runner.run(call, state)

                # 5. Record how it ended: as a step, a refusal or a doubt. Only then reply.
                return self._record_outcome(call, outcome)
        except LedgerError as error:  # The store failed before any effect had begun.
            return not_recorded(self.caller, attempt, error)

    def _check_options(self, call: Call, in_a_tool: bool) -> None:
        self.options.check_wanted()
        request = call.approval
        if call.lasting:  # That will do in place of the request's own, if the request still waits.
            request = call.session.waiting["seq"] if call.session.waiting else None
        if self.options.approval not in (None, request):
            why = f"Request {self.options.approval} was withdrawn or used, or has lapsed."
            raise refusal("not_waiting", f"{why} This call did not run.")
        # A tool takes only steps that can be rolled back, in case it fails.
        if in_a_tool and (call.kind not in QUICK_KINDS or call.waits or call.approval):
            why = f"'{call.action}' is an effect, a read or needs approval, so no tool may take it."
            raise refusal("invalid_transition", f"{why} Take it as a step of its own.")

    def _answer_again(self, session: Session, seq: int) -> Reply:
        self.caller.sessions.make_current(session)
        return answered_again(self.caller, session, seq)

    def _ask_a_person(self, call: Call) -> Reply:
        request = record_request(self.ledger, call)
        self.caller.sessions.make_current(call.session)
        waits = awaiting_approval(request)
        return refused_reply(self.caller, call.action, waits, call.session, request)

    def _record_intent(self, call: Call, lock: RunningLock) -> Call:
        if call.is_free_read:  # It moves nothing, so nothing need wait for it.
            return call
        intent = record_intent(self.ledger, call)
        lock.take(intent)
        self.caller.sessions.make_current(call.session)
        return call._replace(intent=intent, began_after=call.session.position_seq)

    def _record_outcome(self, call: Call, outcome: Outcome) -> Reply:
        if call.kind in QUICK_KINDS:  # The step's own transaction is still open.
            ending = record_outcome(self.ledger, call, outcome)
            self.caller.sessions.make_current(call.session)
            return outcome_reply(self.caller, ending, outcome)
        failures = []
        for kept in outcomes_to_record(call, outcome):  # To give up would leave a doubt.
            try:
                with self._transaction():
                    return outcome_reply(self.caller, record_ending(self.ledger, call, kept), kept)
            except LedgerError as error:
                failures.append(error)
        reply = outcome_not_recorded(self.caller, call, outcome, failures[0])
        warn(reply["message"])  # Its caller may be gone, and then this is the only trace.
        return reply

    def _record_late_outcome(self, call: Call, outcome: Outcome) -> None:
        """The caller has gone on to other things, so this needs a connection of its own."""
        with closing(self.ledger.another()) as ledger:
            Gate(self.machine, ledger, self.caller)._record_outcome(call, outcome)

    # ---- The other tools -------------------------------------------------------------------------

    def reset_session(self, /, session: str | None = None, **unknown: Any) -> Reply:
        """Start a new session. The old one stays on record."""
        attempt = Attempt("reset_session", unknown, session)

        # This never needs to load the current session, so it is a way out of a damaged one.
        def reset(named: Session) -> Reply:
            checked_inputs({"session": NAME_INPUT}, unknown)
            held = self.caller.held_sessions()
            left = held[-1] if held and not named.session_id else named
            self.caller.sessions.forget(self.caller.resolve_session_id(attempt))
            return warn_of_open_session(self.begin("reset_session", {}), left)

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
            if not old.session_id:
                old = self._session_of_seq(seq)
            check_no_open_action(old)
            check_fork_point(self.ledger, old, seq)
            return self.take_over(old.session_id, "fork_at", {"sequence_id": seq}, at=seq)

        return self._try(attempt, fork, in_usual_session=True)

    def _session_of_seq(self, seq: int) -> Session:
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
            if not self.ledger.is_writing:
                self.ledger.update_watermark()
            try:
                checked_inputs({"session": NAME_INPUT}, unknown)
                name = self.caller.resolve_session_id(attempt)
                if name is None:
                    return unfinished_sessions(self.caller)
                found, reply = session_in_full(self.caller, name)
            except Refusal as refused:
                reply = refused_reply(self.caller, attempt.name, refused, None, None)
                return add_retry_hint(reply, self.caller, attempt)
        except LedgerError as error:
            return not_recorded(self.caller, attempt, error)
        self.caller.sessions.make_current(found)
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
            gate = Gate(self.machine, self.ledger, self.caller.inside_tool(named))
            start, culprit = gate.caller.sessions.snapshot(), f"'{tool.__name__}'"
            with catch_user_errors(culprit, inputs, passes=(LedgerError,)), self._writing():
                reply: Reply = for_a_client(as_state(tool(gate, **inputs)))
            if gate.caller.sessions != start:
                self.caller.sessions.become(gate.caller.sessions)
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
            self.caller.sessions.make_current(session)
            return accepted(self.caller, session)

    def take_over(
        self, session: str, action: str, inputs: Mapping[str, Any], at: int | None = None
    ) -> Reply:
        """Close a session and go on in a new one, from seq `at` or from where it stopped."""
        with self._writing():
            old = load(self.machine, self.ledger, session)
            history = trusted_history(self.ledger, session)
            kept = [entry for entry in history if at is None or entry["seq"] <= at]
            check_fork(old, undone=history[len(kept) :])
            new = new_session(self.machine, self.ledger, self.caller.name)
            new.add(kept)
            write(self.ledger, old, "close_session", {}, continued_in=new.session_id)
            link = {"inherits": kept[-1]["seq"], "finished": new.finished or None}
            write(self.ledger, new, action, inputs, topic=old.topic, **link)
            new.withdrawn = old.withdrawn
            self.caller.sessions.forget(old.session_id)
            self.caller.sessions.make_current(new)
            return accepted(self.caller, new)

    # ---- What only a person may do ---------------------------------------------------------------

    def approve(self, seq: int, *, by: str, lasts: timedelta | None = None) -> Reply:
        """Let the call that request `seq` waits with be taken, once.

        For as long as it `lasts`, it also covers that caller's later calls of that action.
        """

        def write_approval(person: State) -> Reply:
            session, _ = check_decidable(self.machine, self.ledger, seq, approves=True)
            details = {"approval": seq, "lapses": deadline_in(self.machine.approval_lifetime)}
            if lasts is not None:
                details["covers_until"] = cover_deadline(self.machine, lasts)
            write(self.ledger, session, "approve", {}, phase="approval", **details, **person)
            return accepted(self.caller, session) | {"approval": seq}

        return self._decide("approve", by, write_approval)

    def reject(self, seq: int, *, by: str, reason: str | None = None) -> Reply:
        """Turn that call down, or take its approval back. The model gets the reason."""

        def write_rejection(person: State) -> Reply:
            session, _ = check_decidable(self.machine, self.ledger, seq, approves=False)
            schemas = {"reason": {"type": "string", "default": None}}
            why = checked_inputs(schemas, {"reason": reason})
            details = {"approval": seq, "lapses": deadline_in(self.machine.approval_lifetime)}
            write(self.ledger, session, "reject", why, phase="rejection", **details, **person)
            return accepted(self.caller, session) | {"approval": seq}

        return self._decide("reject", by, write_rejection)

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

        def write_settlement(person: State) -> Reply:
            doubted = load(self.machine, self.ledger, session)
            doubt = check_in_doubt(doubted, intent)
            update = check_settlement(happened, changes)
            record_settlement(self.ledger, doubted, doubt, update if happened else None, **person)
            return accepted(self.caller, doubted)

        return self._decide("settle", by, write_settlement)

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
        ACTIVE_HOME.set(self.ledger.path.parent)
        with self.ledger.writing():
            self.ledger.signature = self.machine.signature._replace(by=self.caller.by)
            yield

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """The transaction of a call. If it is undone, its caller is back where it was."""
        before = None
        try:
            with self._transaction():
                self.options.check_wanted()  # The wait for the store's lock may have been long...
                before = self.caller.sessions.snapshot()  # ...and other calls may have moved it.
                yield
        except BaseException:
            self.caller.sessions.become(before or self.caller.sessions)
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
                        name = self.caller.resolve_session_id(attempt)
                        if name is not None:
                            session = self.caller.load_session(name)
                    return work(session)
                except Refusal as refused:
                    return self._refuse(session, attempt, refused)
        except LedgerError as error:
            return not_recorded(self.caller, attempt, error)

    def _refuse(self, session: Session, attempt: Attempt, refused: Refusal) -> Reply:
        has_lost_its_session = lacks_session(self.caller, session, refused)
        if has_lost_its_session:
            refused = session_missing(self.machine, attempt.name)
        entry = record_refusal(self.ledger, session, attempt, refused)
        if session.session_id and not has_lost_its_session:
            self.caller.follow_refusal(session, attempt)
            return refused_reply(self.caller, attempt.name, refused, session, entry)
        shown = session if session.session_id else None
        reply = refused_reply(self.caller, attempt.name, refused, shown, entry)
        return add_retry_hint(reply, self.caller, attempt)
