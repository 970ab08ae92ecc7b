"""Running an action, and what its outcome means."""

import contextvars
import os
import threading
from collections.abc import Callable, Coroutine, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from copy import deepcopy
from functools import cache, partial
from typing import Any, NamedTuple

from dict_machine.calls import Call, inputs_today
from dict_machine.effects import RunningLock
from dict_machine.errors import Refusal, action_error, catch_user_errors, refusal
from dict_machine.machine import QUICK_KINDS
from dict_machine.text import brief, shorten
from dict_machine.values import State, as_state
from ledger import Ledger, printable

RECORD_TRIES = 3
MAX_RETURNED = 100_000  # characters that are recorded of a result that is not JSON


class Output(NamedTuple):
    """Return this from an action to show the model something that is not state.

    The ledger keeps only the size and the hash of `value` and `blocks`.
    """

    value: Any = None  # Text, or any JSON. It is the reply's `output`.
    changes: Mapping[str, Any] | None = None  # What the action changed in the state, if anything.
    blocks: Sequence[Mapping[str, Any]] = ()  # MCP content blocks for the client, such as images.


class ServiceError(Exception):
    """Raise this when a service answers that a call failed, although it may have done a part."""

    def __init__(self, output: Output | str) -> None:
        super().__init__("The service reported an error.")
        self.output = output if isinstance(output, Output) else Output(output)


class Outcome(NamedTuple):
    changes: State
    refused: Refusal | None = None  # Why it failed, if it did.
    output: Output | None = None
    returned: str | None = None  # What the action returned, as text, if that is not JSON.
    overdue: bool = False  # Whether the action is still at work.


class Runner:
    """Runs one call's action, and holds its running lock until the outcome has been recorded."""

    def __init__(self, ledger: Ledger, record_late: Callable[[Call, Outcome], None]) -> None:
        self.lock, self.record_late = RunningLock(ledger), record_late
        self.unawaited: tuple[Call, Future[Outcome]] | None = None

    def run(self, call: Call, state: State) -> Outcome:
        """A slow action has a thread of its own, so that its caller can stop waiting."""
        if call.kind in QUICK_KINDS:
            return perform(call, state)
        timeout = call.session.machine.timeout
        action = in_background(partial(perform, call, state))
        self.unawaited = call, action
        try:
            outcome = action.result(None if timeout is None else timeout.total_seconds())
        except TimeoutError:
            message = f"'{call.action}' has not ended after {timeout}. It is still at work."
            return Outcome({}, action_error(message, "TimeoutError"), overdue=True)
        self.unawaited = None
        return outcome

    def close(self) -> None:
        if self.unawaited:  # It has run out of time, or somebody has pressed Ctrl-C.
            call, action = self.unawaited
            action.add_done_callback(partial(self._finish_late, call))
        else:
            self.lock.release()

    def _finish_late(self, call: Call, action: Future[Outcome]) -> None:
        try:
            if action.exception() is None:
                self.record_late(call, action.result())
        finally:
            self.lock.release()


def perform(call: Call, state: State) -> Outcome:
    """Run the action. It works on copies, so a failure leaves no trace in the state."""
    machine = call.session.machine
    is_on_record = call.approval or call.is_repeat  # Then an older version may have checked them.
    inputs = inputs_today(machine, call.action, call.inputs) if is_on_record else call.inputs
    inputs = deepcopy(inputs)
    if call.effect_key:
        inputs["effect_key"] = call.effect_key
    try:
        with catch_user_errors(f"'{call.action}'", call.inputs, passes=(ServiceError,)):
            result = machine.actions[call.action](state, **inputs)
            if isinstance(result, Coroutine) and call.kind == "plain":
                result.close()  # A wrapper has hidden that it is async, so it has no intent.
                advice = "List it in effects, or in reads if it does no harm when it is run again."
                raise action_error(f"'{call.action}' is async. {advice}", "MachineError")
            if isinstance(result, Coroutine):
                result = start_on_loop("actions", result).result()
    except Refusal as refused:
        return Outcome({}, refused)
    except ServiceError as error:
        message = f"'{call.action}' ran, and its service reported an error, which is in `output`."
        failure = refusal("service_error", f"{message} It may have done part of its work.")
        return check_result(call, error.output)._replace(changes={}, refused=failure)
    return check_result(call, result)


def check_result(call: Call, result: object) -> Outcome:
    if call.is_free_read and not isinstance(result, Output):
        result = Output(result)  # It can change nothing, so all that it returns is for the model.
    changes, output = result, None
    try:
        if isinstance(result, Output):
            changes = result.changes or {}
            output = Output(**as_state({"value": result.value, "blocks": result.blocks}))
        if call.is_free_read and changes:
            raise ValueError("a read that is not in the graph changes no state")
        return Outcome(as_state(changes), output=output)
    except (TypeError, ValueError, RecursionError) as error:
        message = f"What '{call.action}' returned cannot be kept: {printable(str(error))}."
        refused = action_error(message, type(error).__name__)
        return Outcome({}, refused, returned=safe_repr(result))


def safe_repr(value: object) -> str:
    with suppress(Exception):  # A __repr__ is the author's code too.
        return shorten(printable(repr(value)), MAX_RETURNED)
    return f"(a {type(value).__name__} that cannot be shown)"


def returned_text(outcome: Outcome) -> str | None:
    if outcome.refused:
        return outcome.returned
    return brief(outcome.changes, MAX_RETURNED)


def outcomes_to_record(call: Call, outcome: Outcome) -> Iterator[Outcome]:
    """What to record at each try: the outcome, and at last its text, in case it is too large."""
    yield from [outcome] * RECORD_TRIES
    if not outcome.refused:
        message = f"What '{call.action}' returned could not be recorded."
        yield Outcome({}, action_error(message, "LedgerError"), returned=returned_text(outcome))


def has_acted(call: Call, outcome: Outcome) -> bool | None:
    """Whether the action changed the world, or None if nobody knows."""
    if outcome.refused is None or outcome.returned:
        return True
    # By raising a Refusal, an action says that this try did nothing. An earlier try still may have.
    if outcome.refused.error in ("validation_failed", "unavailable") and not call.is_repeat:
        return False
    return None


# ---- Threads -------------------------------------------------------------------------------------


def in_background(work: Callable[[], Outcome]) -> Future[Outcome]:
    """Start some work on a thread which, unlike a pool's, will not keep the process alive."""
    future: Future[Outcome] = Future()
    context = contextvars.copy_context()

    def job() -> None:
        try:
            future.set_result(context.run(work))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=job, daemon=True).start()
    return future


STARTING_THE_LOOP = threading.Lock()


@cache
def named_event_loop(process: int, name: str) -> Any:
    """One loop for each name in each process: a client that actions share is tied to its loop."""
    import asyncio

    loop = asyncio.new_event_loop()
    threading.Thread(target=keep_loop_running, args=[loop], daemon=True).start()
    return loop


def keep_loop_running(loop: Any) -> None:
    while not loop.is_closed():
        with suppress(SystemExit, KeyboardInterrupt):  # The task that raised it passes it on.
            loop.run_forever()


def start_on_loop(name: str, coroutine: Coroutine[Any, Any, Any]) -> Any:
    """Start a coroutine on the event loop with that name, and return its Future."""
    import asyncio

    with STARTING_THE_LOOP:
        loop = named_event_loop(os.getpid(), name)
    return asyncio.run_coroutine_threadsafe(coroutine, loop)
