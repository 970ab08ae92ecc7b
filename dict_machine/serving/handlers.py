"""How an MCP call reaches the gate: whose it is, on which thread, and what a person says to it.

Nothing here knows which tools a server has. WorkflowHandlers, in server.py, adds a workflow's.
The SDK is slow to import, so it is imported only where it is used.
"""

import gc
import os
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from functools import partial
from threading import Event
from typing import Any, NamedTuple

from dict_machine.approvals import check_decidable, still_waits
from dict_machine.callers import Caller, Default
from dict_machine.errors import Cancelled, Refusal, excerpt, refusal
from dict_machine.gate import CallOptions, Gate
from dict_machine.machine import Reply
from dict_machine.replies import refused_reply
from dict_machine.serving.commits import SharedLedger
from dict_machine.serving.describe import VERSION, Agent
from dict_machine.serving.dialogs import APPROVAL_FORM, classify_answer, dialog_text
from dict_machine.serving.notices import Notices
from dict_machine.serving.tokens import CALLER_NAME_KEY
from dict_machine.serving.transports import Result, Workers
from dict_machine.text import shorten
from ledger import Ledger, LedgerError, os_user, printable

INVALID_PARAMS, INTERNAL_ERROR = -32602, -32603
MAX_CONNECTIONS = 100_000  # whose current session is remembered
MAX_QUESTIONS = 100  # that have been put to a client, and not answered
BRIEF_WAIT_SECONDS = 0.005  # for which the event loop may stand still, and hear no cancellation
DECISION_POLL_SECONDS = 0.25  # between looks at a request for which a call is waiting
# With Python's default, a busy server spends a tenth of its time sweeping for garbage.
OBJECTS_BETWEEN_SWEEPS = 20_000

GateWork = Callable[[Gate], Reply]


class Settings(NamedTuple):
    on_stdio: bool
    strict_errors: bool  # Whether every refusal sets isError.
    per_action: bool  # Whether each action is a tool, in place of `step`.
    may_ask: bool  # Whether to put a request for approval to the client's user.
    on_wait: Sequence[str] = ()  # The command that tells a person of a request or a doubt.
    typed_command: Callable[[str], str] = str  # A command's words, as a person must type them.
    wait_seconds: float = 0  # For which a call stays open while its request waits for a person.


class ToolCall(NamedTuple):
    name: str
    arguments: dict[str, Any]


def read_question(seq: int, gate: Gate) -> str | None:
    try:
        session, request = check_decidable(gate.machine, gate.ledger, seq, approves=True)
    except (Refusal, LedgerError):  # Somebody was quicker, or the next call will say what is wrong.
        return None
    return dialog_text(gate.caller.client, request, session.state)


def remember(table: dict[str, Any], key: str, value: Any, most: int) -> None:
    """Keep a value as the newest, and forget the oldest if there are too many."""
    table.pop(key, None)
    table[key] = value
    if len(table) > most:
        del table[next(iter(table))]


def has_connection(context: Any) -> bool:
    """Whether the client began with `initialize`. From 2026-07-28, each request stands alone."""
    return bool(context.protocol_version < "2026-07-28")


def sdk_result(kind: str, **fields: Any) -> Any:
    """One of the SDK's results, which fills in what each protocol version needs."""
    from mcp import types

    return getattr(types, f"{kind}Result").model_validate(fields)


def protocol_error(code: int, message: str) -> Exception:
    from mcp import MCPError

    return MCPError(code, excerpt(message))


class Handlers(ABC):
    """What every server does with a call. A subclass says what is served."""

    sends_progress = True  # If not, HTTP answers in plain JSON, which is quicker than a stream.

    def __init__(self, agent: Agent, ledger: Ledger, settings: Settings, workers: Workers) -> None:
        self.agent, self.machine, self.settings = agent, agent.machine, settings
        self.ledger, self.workers = SharedLedger(ledger), workers
        self.notices = Notices(self.machine, ledger, settings.on_wait)
        self.callers: dict[str, Caller] = {}  # By connection, the longest idle first.
        self.open_questions: dict[str, tuple[ToolCall, Reply]] = {}  # By their request_state.
        # All waiting calls share one thread and one connection, and so cannot crowd out the steps.
        self.poller, self.poller_ledger = ThreadPoolExecutor(1), ledger.another()

    # ---- What a subclass gives -------------------------------------------------------------------

    @abstractmethod
    def server_options(self) -> dict[str, Any]:
        """The instructions, and the handlers of other requests, as the SDK's Server takes them."""

    @abstractmethod
    async def try_call(
        self, context: Any, caller: Caller, call: ToolCall, waiting: Reply | None
    ) -> Reply:
        """Make one try, with `run_at_gate`. `waiting` is the reply that held back the last one."""

    @abstractmethod
    def tool_result(self, reply: Reply) -> Any:
        """The gate's reply, as the result that the client gets."""

    def is_step(self, call: ToolCall) -> bool:
        """Whether the call is one step, and so may be tried again once a person has decided."""
        return True

    def build_server(self) -> Any:
        gc.disable()  # The SDK makes many objects that live for good. Not sweeping saves a fifth.
        try:
            from mcp.server import Server
        finally:
            gc.freeze()
            gc.enable()
        gc.set_threshold(OBJECTS_BETWEEN_SWEEPS)
        options: dict[str, Any] = {"name": self.machine.name, "version": VERSION}
        server = Server(on_call_tool=self.call_tool, **options | self.server_options())
        # The SDK's tracing costs time on every call. It calls this attribute provisional.
        with suppress(AttributeError):
            server.middleware.clear()
        return server

    # ---- One call --------------------------------------------------------------------------------

    async def call_tool(self, context: Any, params: Any) -> Any:
        call, caller = ToolCall(params.name, params.arguments or {}), self.caller_of(context)
        if params.request_state is not None:  # From 2026-07-28, an answer comes as a second call.
            return self.tool_result(await self.resume_with_answer(context, caller, call, params))
        reply = await self.try_call(context, caller, call, None)
        if reply.get("error") == "awaiting_approval" and self.is_step(call):
            # Never both: a dialog would hold the call up after a person has approved it elsewhere.
            if self.settings.wait_seconds:
                reply = await self.wait_for_decision(context, caller, call, reply)
            elif self.can_ask(context):
                return await self.ask_in_client(context, caller, call, reply)
        return self.tool_result(reply)

    def caller_of(self, context: Any) -> Caller:
        connection, name = "stdio", None
        if not self.settings.on_stdio:
            name = context.request.scope.get(CALLER_NAME_KEY)
            header = has_connection(context) and context.request.headers.get("mcp-session-id")
            connection = f"{name} {header}" if header else ""
        caller = self.callers.get(connection) or Caller(per_action=self.settings.per_action)
        caller.name, caller.command = name, self.settings.typed_command
        hello = context.session.client_params
        caller.client = shorten(printable(hello.client_info.name[:50]), 40) if hello else ""
        caller.default = self.default_session_mode(context, bool(connection))
        if connection:
            remember(self.callers, connection, caller, MAX_CONNECTIONS)
        return caller

    def default_session_mode(self, context: Any, is_remembered: bool) -> Default:
        """A subagent shares its parent's connection, so a machine that acts keeps no session."""
        if self.machine.acts or not is_remembered:
            return "none"
        return "only" if has_connection(context) or self.settings.per_action else "none"

    async def run_at_gate(
        self, caller: Caller, work: GateWork, waiting: Reply | None, is_slow: bool
    ) -> Reply:
        """Run work that may write. If this is cancelled before it is admitted, nothing runs."""
        import asyncio

        admitted, is_cancelled = Event() if is_slow else None, False
        approval = waiting["approval"] if waiting else None

        def check_wanted() -> None:
            if is_cancelled or (waiting and self.workers.is_stopping):
                raise Cancelled

        def work_if_wanted(gate: Gate) -> Reply:
            gate.options = CallOptions(check_wanted, approval=approval)
            if admitted:
                gate.options = gate.options._replace(on_admitted=admitted.set)
            try:
                return work(gate)
            except Cancelled:
                return waiting or {}

        job = partial(self.run_in_shared_commit, caller, work_if_wanted)
        try:
            if is_slow:  # Until it is admitted, no later call may overtake it.
                return await asyncio.wrap_future(self.workers.submit(job, admitted))
            return await self.run_on_worker(job)
        finally:
            is_cancelled = True  # Once its intent is on disk, an action still ends and is recorded.

    async def read_at_gate(self, caller: Caller, work: Callable[[Gate], Result]) -> Result:
        return await self.run_on_worker(partial(self.run_on_own_connection, caller, work))

    async def run_on_worker(self, work: Callable[[], Result]) -> Result:
        import asyncio

        future = self.workers.submit(work)
        if self.settings.on_stdio:  # Calls take turns, and to wait here saves waking the loop.
            with suppress(TimeoutError):
                return future.result(BRIEF_WAIT_SECONDS)
        return await asyncio.wrap_future(future)

    def run_on_own_connection(self, caller: Caller, work: Callable[[Gate], Result]) -> Result:
        """No other caller's wait for the store's lock holds this work up."""
        with closing(self.ledger.another()) as ledger:
            return work(Gate(self.machine, ledger, caller))

    def run_in_shared_commit(self, caller: Caller, work: GateWork) -> Reply:
        reply = work(Gate(self.machine, self.ledger, caller))
        # An effect that has begun is never a ledger_error, so this runs none a second time.
        if reply.get("error") == "ledger_error" and self.ledger.failed_with_batch:
            reply = self.run_on_own_connection(caller, work)
        self.notices.after(reply)
        return reply

    # ---- Waiting for a person who decides elsewhere ----------------------------------------------

    async def wait_for_decision(
        self, context: Any, caller: Caller, call: ToolCall, waiting: Reply
    ) -> Reply:
        """Try the call again once its request no longer waits. Until then, hold no thread."""
        import asyncio

        seq, limit = waiting["approval"], self.settings.wait_seconds
        began, reported = time.monotonic(), -1
        with self.workers.answering():
            while (waited := time.monotonic() - began) < limit:
                if int(waited) > reported:
                    reported = int(waited)
                    message = f"Request {seq} waits for a person: {reported} s of {limit:g}"
                    # Progress must rise, so it stays below 1, where that of the action begins.
                    await context.session.report_progress(waited / limit, message=message)
                await asyncio.sleep(min(DECISION_POLL_SECONDS, limit - waited))
                is_decided = await asyncio.wrap_future(self.poller.submit(self.is_decided, seq))
                if await self.client_has_gone(context):
                    break
                if is_decided:
                    return await self.try_call(context, caller, call, waiting)
        return waiting

    def is_decided(self, seq: int) -> bool:
        try:
            return not still_waits(self.machine, self.poller_ledger, seq)
        except Refusal:  # The next try will say why.
            return True
        except LedgerError:  # The store may only be busy.
            return False

    async def client_has_gone(self, context: Any) -> bool:
        """The SDK does not cancel a call when the server stops, or an HTTP client hangs up."""
        if self.workers.is_stopping:
            return True
        return not self.settings.on_stdio and await context.request.is_disconnected()

    # ---- Asking the client's user for an approval ------------------------------------------------

    def can_ask(self, context: Any) -> bool:
        """Over HTTP we never do: the caller holds the only credential, and could answer itself."""
        from mcp.types import ClientCapabilities

        forms = ClientCapabilities.model_validate({"elicitation": {"form": {}}})
        wanted = self.settings.on_stdio and self.settings.may_ask
        return wanted and context.session.check_client_capability(forms)

    async def ask_in_client(
        self, context: Any, caller: Caller, call: ToolCall, waiting: Reply
    ) -> Any:
        from mcp import MCPError

        question = await self.read_at_gate(caller, partial(read_question, waiting["approval"]))
        if question is None:
            return self.tool_result(waiting)
        if not has_connection(context):
            token = os.urandom(16).hex()
            remember(self.open_questions, token, (call, waiting), MAX_QUESTIONS)
            form = {"mode": "form", "message": question, "requestedSchema": APPROVAL_FORM}
            requests = {"approval": {"method": "elicitation/create", "params": form}}
            return sdk_result("InputRequired", inputRequests=requests, requestState=token)
        try:
            answer = await context.session.elicit_form(question, APPROVAL_FORM, context.request_id)
        except (MCPError, ValueError):
            answer = None
        return self.tool_result(await self.apply_answer(context, caller, call, waiting, answer))

    async def resume_with_answer(
        self, context: Any, caller: Caller, call: ToolCall, params: Any
    ) -> Reply:
        asked_about, waiting = self.open_questions.pop(params.request_state, (None, {}))
        if asked_about != call:
            why = "This server has no open question about that call, so nothing ran."
            return refused_reply(caller, call.name, refusal("not_waiting", why), None, None)
        answer = (params.input_responses or {}).get("approval")
        return await self.apply_answer(context, caller, call, waiting, answer)

    async def apply_answer(
        self, context: Any, caller: Caller, call: ToolCall, waiting: Reply, answer: Any
    ) -> Reply:
        """Record the person's answer, if there was one, and make the call again."""
        said = getattr(answer, "action", "cancel"), getattr(answer, "content", None)
        if (approves := classify_answer(caller.client, *said)) is None:
            return waiting
        by = f"{os_user()} in {caller.client or 'the client'}"
        decide = partial(Gate.approve if approves else Gate.reject, seq=waiting["approval"], by=by)
        decision = await self.run_on_worker(partial(self.run_in_shared_commit, caller, decide))
        if "error" in decision:  # The request was withdrawn or decided while the person answered.
            hint = "Nothing ran on this answer. Tell the user. get_session shows what is open."
            return decision | {"session": waiting["session"], "next_hint": hint}
        return await self.try_call(context, caller, call, waiting)
