"""Wrapper: a machine in which each call of another server's tool is a session of one step.

So writes run side by side, and no request withdraws another. Gate.step still decides every call.
"""

import json
import threading
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from contextvars import ContextVar
from datetime import timedelta
from functools import wraps
from itertools import product, takewhile
from typing import Any
from weakref import WeakValueDictionary

from dict_machine.actions import Output, ServiceError
from dict_machine.calls import call_identity
from dict_machine.errors import MachineError, Refusal, invalid, refusal
from dict_machine.gate import Gate
from dict_machine.inputs import misfits
from dict_machine.machine import (
    Action,
    ApprovalRule,
    Machine,
    Reply,
    is_async,
    is_function_of,
    rules_in,
)
from dict_machine.schemas import spelt_out, takes
from dict_machine.serving.handlers import remember
from dict_machine.session import load
from dict_machine.values import State
from dict_machine.wrap.commands import WRAPPER_COMMANDS
from dict_machine.wrap.connection import Message
from dict_machine.wrap.relay import OTHER_READS, Relayed
from dict_machine.wrap.upstream import LOST_BY_A_BRIDGE, Upstream, tool_hints
from ledger import START, Ledger, digest, from_now

MAX_REMEMBERED = 20_000  # digests of looks, and failures of each tool
FAILURE_LIFETIME = timedelta(hours=1)  # in which the repeat of a failed write waits for a person

RELAYED: ContextVar[Relayed] = ContextVar("relayed")


class Wrapper(Machine):
    """The rules for another MCP server. `serve` is given that server's command.

    reads       {tool: its fingerprint}, for the tools that do no harm if they are run again
    effects     the same, for the tools that change the world. A tool in neither is not served
    approvals   {tool: True, or a function of the state and inputs}, as for any Machine
    look_first  {write: (a read, the inputs that the two share...)}: the caller must have been
                given the result that this read has now
    resources   whether the client gets the server's resources, to which no rule applies

    `once`, `timeout` and `approval_lifetime` are as for any Machine.
    """

    repairs_inputs = False
    acts = True  # So that no call goes to the session of an earlier one.
    commands = WRAPPER_COMMANDS
    upstream: Upstream  # `serve` sets it.

    def __init__(
        self,
        name: str,
        *,
        reads: Mapping[str, str] | None = None,
        effects: Mapping[str, str] | None = None,
        approvals: Mapping[str, ApprovalRule] | None = None,
        look_first: Mapping[str, Sequence[str]] | None = None,
        resources: bool = True,
        **options: Any,
    ) -> None:
        reads = rules_in("reads", reads, '{"read_file": "its fingerprint"}')
        effects = rules_in("effects", effects, '{"write_file": "its fingerprint"}')
        self.fingerprints, self.resources = reads | effects, resources
        self.look_first = rules_in("look_first", look_first, '{"write": ("read", "path")}')
        for write, rule in self.look_first.items():
            is_names = isinstance(rule, tuple | list) and all(isinstance(n, str) for n in rule)
            if not (write in effects and is_names and rule and rule[0] in reads):
                raise MachineError(
                    f"look_first must give a tool in effects one in reads, and their shared inputs,"
                    f' as in "write_file": ("read_file", "path"). It has {write!r}: {rule!r}.'
                )
        rules = rules_in("approvals", approvals, '{"write_file": True}')
        names = [*self.fingerprints, *OTHER_READS]
        super().__init__(
            name,
            {START: names, **dict.fromkeys(names, ())},
            [self._action(name) for name in names],
            reads=[*reads, *OTHER_READS],
            effects=effects,
            approvals={tool: self._with_types_checked(tool, rules[tool]) for tool in rules},
            initial={},
            **options,
        )
        self._tools: Mapping[str, Message] = {}
        self._looks: dict[str, None] = {}
        self._locks: WeakValueDictionary[str, Any] = WeakValueDictionary()
        self._remembering = threading.Lock()

    # ---- One call --------------------------------------------------------------------------------

    def relay(self, name: str, inputs: Message, relayed: Relayed, gate: Gate) -> Reply:
        """Take one call through the gate. The reply's `output` is the upstream's answer as JSON."""
        with ExitStack() as held:
            held.callback(RELAYED.reset, RELAYED.set(relayed))
            try:
                if name in self.look_first:
                    gate.options.on_admitted()  # Other calls need not wait for the gate's own read.
                self._tools = self.upstream.connect().tools
                if name in self.look_first:
                    self._check_has_looked(name, inputs, relayed, held)
            except Refusal as objection:
                relayed.objection = objection
            reply = gate.step(name, inputs)
        if "output" in reply and not relayed.cancelled.done():
            self._remember_look(name, inputs, relayed, reply["output"])
        return reply

    def _action(self, name: str) -> Action:
        @takes({"type": "object"})
        def action(state: State, /, **inputs: Any) -> Output:
            relayed, is_write = RELAYED.get(None), self.kinds[name] != "read"
            if relayed is None:
                raise refusal("unavailable", "A Wrapper has an upstream only under `serve`.")
            self.upstream.check_callable(name, is_write, relayed.arrived)  # It may have changed.
            method, params = "tools/call", {"name": name, "arguments": inputs}
            if name in OTHER_READS:
                method, params = name, inputs
            cancelled = None if is_write else relayed.cancelled  # A write runs to its end.
            params = params | {"_meta": relayed.meta} if relayed.meta else params
            answer = self.upstream.ask(method, params, is_write, relayed.on_progress, cancelled)
            output = Output(json.dumps(answer, ensure_ascii=False))
            if "error" in answer or answer["result"].get("isError"):
                raise ServiceError(output)
            return output

        action.__name__ = name
        return action

    def _with_types_checked(self, tool: str, rule: Any) -> Any:
        """Check the inputs' types first: an upstream may take "true" for true, unlike a rule."""
        if not is_function_of(2, rule) or is_async(rule):
            return rule

        @wraps(rule)
        def checked_rule(state: State, inputs: dict[str, Any]) -> Any:
            schema = self._tools.get(tool, {}).get("inputSchema")
            for fault in misfits(spelt_out(schema, schema or {}), inputs):
                raise invalid({"arguments": f"{fault}."})
            return rule(state, inputs)

        return checked_rule

    # ---- What the record says against a call -----------------------------------------------------

    def reason_to_ask(self, ledger: Ledger, action: str, inputs: Message) -> str | None:
        relayed, is_write = RELAYED.get(None), self.kinds[action] != "read"
        if relayed:  # Otherwise we are only asked whether a request still waits.
            self.upstream.check_callable(action, is_write, relayed.arrived)
            if relayed.objection:
                raise relayed.objection
        if not is_write:
            return None
        for entry in ledger.pending(kinds=["intent", "contradiction"]):
            if entry["action"] == action and load(self, ledger, entry["session"]).doubt:
                return f"Another call of this tool, seq {entry['seq']}, is in doubt."
        is_idempotent = tool_hints(self._tools.get(action, {})).get("idempotentHint") is True
        failure = None if is_idempotent else self._recent_failure(ledger, action, inputs)
        if failure and not self._has_written_since(ledger, failure):
            return f"This same call failed at seq {failure}, but may have acted."
        return None

    def _recent_failure(self, ledger: Ledger, action: str, inputs: Message) -> int | None:
        """The seq of the upstream's last error for this very call, if it is recent."""
        # The memo keeps what was found, so each call reads only the entries since the last one.
        read_up_to, failures = ledger.memo("failures").get(action, (0, {}))
        earliest = from_now(-FAILURE_LIFETIME)
        newer = ledger.matching("action", action, read_up_to, newest=True)
        recent = takewhile(lambda entry: entry["kind"] != "step" and entry["ts"] > earliest, newer)
        for entry in reversed(list(recent)):
            if entry.get("refusal_reason") == "service_error":
                intent = ledger.entry(entry["intent"]) or entry  # A refusal's inputs are cut short.
                call = call_identity(self, action, intent["inputs"])
                remember(failures, call, (entry["seq"], entry["ts"]), MAX_REMEMBERED)
        ledger.memo("failures")[action] = ledger.newest_seq(), failures
        seq, time = failures.get(call_identity(self, action, inputs), (None, ""))
        return seq if time > earliest else None

    def _has_written_since(self, ledger: Ledger, seq: int) -> bool:
        later = (ledger.matching("action", write, seq) for write in self.actions_of("effect"))
        return any(entry["kind"] == "step" for entries in later for entry in entries)

    # ---- look_first ------------------------------------------------------------------------------

    def check_look_first(self) -> None:
        """A rule with a misspelt input would guard nothing."""
        tools = self.upstream.connect().tools
        for write, (read, *shared) in self.look_first.items():
            for tool, name in product([write, read], shared):
                schema = tools.get(tool, {}).get("inputSchema") or {}
                if name not in (spelt_out(schema, schema).get("properties") or [name]):
                    raise Refusal(f"look_first names '{name}', which is no input of '{tool}'.")

    def _check_has_looked(
        self, write: str, inputs: Message, relayed: Relayed, held: ExitStack
    ) -> None:
        read, *shared = self.look_first[write]
        params = look_params(read, shared, inputs)
        with self._remembering:
            lock = self._locks.setdefault(digest(params), threading.Lock())
        held.enter_context(lock)  # Without it, two callers could both replace the version seen.
        call = f"Call {read} with exactly {json.dumps(params['arguments'], ensure_ascii=False)}"
        if digest([relayed.viewer, params]) not in self._looks:
            raise refusal("look_first", f"Look before you use {write}. {call}, and then try again.")
        self.upstream.check_callable(read, False, relayed.arrived)
        answer = self.upstream.ask("tools/call", params, cancelled=relayed.cancelled)
        if digest([relayed.viewer, params, visible_part(answer)]) not in self._looks:
            why = "You have not seen all of this as it is now"
            raise refusal("look_first", f"{why}. {call}, and then try again.")

    def _remember_look(self, name: str, inputs: Message, relayed: Relayed, output: str) -> None:
        for read, *shared in {tuple(rule) for rule in self.look_first.values() if rule[0] == name}:
            answer = json.loads(output)
            if answer.get("error", {}).get("code") in LOST_BY_A_BRIDGE:
                return
            look = [relayed.viewer, look_params(read, shared, inputs)]
            for key in digest(look), digest([*look, visible_part(answer)]):
                with self._remembering:
                    remember(self._looks, key, None, MAX_REMEMBERED)


def look_params(read: str, shared: Sequence[str], inputs: Message) -> Message:
    return {"name": read, "arguments": {name: inputs[name] for name in shared if name in inputs}}


def visible_part(answer: Message) -> Message:
    """What a model is shown of an answer. `_meta` may differ each time."""
    return dict(answer.get("error") or answer["result"], _meta=None)
