"""The gate: a dict of allowed steps and some plain functions become a workflow that is enforced.

    GRAPH = {START: ["write"], "write": ["write", "publish"], "publish": []}
    MACHINE = Machine("blog-agent", GRAPH, [write, publish], irreversible={"publish"})

    with MACHINE.open("some/folder") as gate:
        gate.step("publish")  # {"error": "invalid_transition", "valid_next_actions": ["write"], ...

The dict is the diagram. An action's signature is its schema, and its docstring is what the model
reads. A step is read, check, run, append, in one transaction; to resume is just to read.

Part of coffee-agents 0.1.0. SPDX-License-Identifier: Apache-2.0
"""

import inspect
import json
import os
import re
import sqlite3
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import islice, takewhile
from pathlib import Path
from typing import Any, NamedTuple

from dict_machine.inputs import (
    Input,
    MachineError,
    Refusal,
    Schema,
    checked_inputs,
    example_inputs,
    excerpt,
    input_schemas,
    invalid,
    merged_inputs,
    nearest,
    refusal,
    shown_schemas,
)
from ledger import (
    START,
    Entry,
    Ledger,
    LedgerError,
    brief,
    difference,
    printable,
    receipt_of,
    shorten,
    summarize,
    trusted,
)

__all__ = [
    "START",
    "Gate",
    "Graph",
    "Input",
    "Machine",
    "MachineError",
    "Refusal",
    "Reply",
    "State",
]

MAX_STATE_DEPTH = 50

State = dict[str, Any]
Reply = dict[str, Any]
Action = Callable[..., Mapping[str, Any]]
Guard = Callable[[State], bool | None]
Graph = Mapping[str, Sequence[str | tuple[str, Guard]]]


# ---- The machine: a graph and its actions, checked once ------------------------------------------


def edges_of(graph: Graph) -> dict[str, dict[str, Guard | None]]:
    """The graph as {from: {to: its guard, or None}}."""
    if not isinstance(graph, Mapping):
        raise MachineError('The graph must be a dict, as in {START: ["first"], "first": []}.')
    edges: dict[str, dict[str, Guard | None]] = {}
    for source, targets in graph.items():
        if not isinstance(source, str):
            raise MachineError(f"The graph's keys are names in quotes, but one is {source!r}.")
        if not isinstance(targets, list | tuple):
            raise MachineError(f"'{source}' must lead to a list of actions, as in [{targets!r}].")
        edges[source] = {}
        for edge in targets:
            match edge:
                case str(target):
                    guard = None
                case (str(target), guard) if is_guard(guard):
                    pass
                case _:
                    raise MachineError(
                        f"The edge {edge!r} from '{source}' must be an action's name in quotes, or"
                        ' ("name", guard), where guard is one function: `def guard(state)`.'
                    )
            if target in edges[source]:
                advice = "Keep one. A single guard can test several things."
                raise MachineError(f"'{source}' has two edges to '{target}'. {advice}")
            edges[source][target] = guard
    return edges


def is_named_function(function: object) -> bool:
    return callable(function) and getattr(function, "__name__", "").isidentifier()


def is_guard(guard: Any) -> bool:
    written = is_named_function(guard) and (inspect.isfunction(guard) or inspect.ismethod(guard))
    return written and len(inspect.signature(guard).parameters) == 1


def reachable(edges: Mapping[str, Collection[str]], source: str) -> set[str]:
    seen, waiting = {source}, [source]
    while waiting:
        new = set(edges[waiting.pop()]) - seen
        seen |= new
        waiting += new
    return seen


def name_mistakes(edges: Mapping[str, Collection[str]], actions: Sequence[str]) -> Iterator[str]:
    nodes = [node for node in edges if node != START]
    if not edges.get(START):
        yield 'The graph needs a first step, as in START: ["first_action"].'
    for source, targets in edges.items():
        for target in targets:
            if target not in nodes:
                advice = nearest(target, nodes) or f' If it is a last step, add "{target}": [].'
                yield f"'{source}' has an edge to '{target}', which is not in the graph.{advice}"
    for node in nodes:
        if node not in actions:
            advice = nearest(node, set(actions) - set(nodes))
            yield f"'{node}' is in the graph, but not in the list of actions.{advice}"
    for name in dict.fromkeys(actions):
        if name not in nodes:
            advice = nearest(name, set(nodes) - set(actions))
            yield f"The action '{name}' is not in the graph.{advice}"
        if actions.count(name) > 1:
            yield f"The action '{name}' is in the list twice."


def path_mistakes(edges: Mapping[str, Collection[str]]) -> Iterator[str]:
    last_steps = {node for node, targets in edges.items() if not targets}
    if not last_steps:
        yield 'There is no way to finish. Give a last action no edges, as in "done": [].'
    from_start = reachable(edges, START)
    for node in edges:
        if node not in from_start:
            yield f"'{node}' can never be reached. Add an edge that leads to it."
        elif last_steps and node != START and not last_steps & reachable(edges, node):
            yield f"After '{node}' there is no way to finish. Add an edge towards a last step."


def as_state(value: object) -> State:
    """A copy of the value as the ledger will give it back. It raises if JSON cannot hold it."""
    if not isinstance(value, dict):
        raise TypeError(f"expected a dict of what changed ({{}} for nothing), got {value!r:.60}")
    state: State = json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    level: list[Any] = [state]
    for _ in range(MAX_STATE_DEPTH):
        children = (item.values() if type(item) is dict else item for item in level)
        level = [child for items in children for child in items if type(child) in (dict, list)]
        if not level:
            return state
    raise ValueError(f"the state may be nested at most {MAX_STATE_DEPTH} deep")


class Machine:
    """A workflow: its name, its graph, and one function for each action in the graph.

    `irreversible` names the actions that a fork may not undo. `initial` is the state of a new
    session. `description` tells the model what the workflow is for. `on_topic(ledger, topic)`
    returns what get_session adds for a session that has a topic.
    """

    def __init__(
        self,
        name: str,
        graph: Graph,
        actions: Iterable[Action],
        *,
        irreversible: Iterable[str] = (),
        initial: State | None = None,
        description: str = "",
        on_topic: Callable[[Ledger, str], Reply] | None = None,
    ) -> None:
        actions = list(actions)
        if not (isinstance(name, str) and re.fullmatch("[a-z][a-z0-9-]*", name)):
            raise MachineError(f"The name {name!r} must be like 'my-agent': a to z, 0 to 9 and -.")
        if not all(map(is_named_function, actions)):
            raise MachineError("List the action functions themselves, with no quotes or brackets.")
        self.name, self.description, self.on_topic = name, description, on_topic
        self.edges = edges_of(graph)
        self.actions = {action.__name__: action for action in actions}
        self.irreversible = {irreversible} if isinstance(irreversible, str) else set(irreversible)
        mistakes = list(name_mistakes(self.edges, [action.__name__ for action in actions]))
        mistakes = mistakes or list(path_mistakes(self.edges))
        for stray in sorted(self.irreversible - set(self.actions), key=str):
            mistakes.append(f"irreversible names {stray!r}, which is not an action's name.")
            mistakes[-1] += nearest(stray, self.actions)
        if mistakes:
            raise MachineError("\n".join(mistakes))
        self.schemas = {name: input_schemas(action) for name, action in self.actions.items()}
        try:
            self.initial = as_state({"stage": "new"} if initial is None else initial)
        except (TypeError, ValueError) as error:
            raise MachineError(f"The initial state must be plain JSON: {error}.") from None

    def setting(self, suffix: str) -> str:
        """The name of one of this agent's environment variables, such as COFFEE_AGENT_HOME."""
        return f"{self.name.upper().replace('-', '_')}_{suffix}"

    def default_home(self) -> str:
        return os.environ.get(self.setting("HOME")) or f"~/.{self.name}"

    @contextmanager
    def open(self, home: str | os.PathLike[str] | None = None) -> Iterator["Gate"]:
        """A gate on the store in that folder, or on the one that the server uses."""
        with closing(Ledger(Path(home or self.default_home(), "ledger.sqlite3"))) as ledger:
            yield Gate(self, ledger)


# ---- The rules: what may happen next in a session ------------------------------------------------


class Session(NamedTuple):
    handle: str
    history: list[Entry]  # inherited entries first; empty until the first attempt is recorded
    state: State
    status: str = "open"  # or "finished", or "closed"
    position: str = START  # the last accepted action
    continued_in: str | None = None
    topic: str | None = None


def session_from(history: list[Entry]) -> Session:
    summary = summarize(history)
    facts = {name: summary[name] for name in ("state", "status", "continued_in", "topic")}
    return Session(summary["session"], history, position=summary["last_action"] or START, **facts)


def why_stranded(machine: Machine, position: str) -> str | None:
    if machine.edges.get(position):
        return None
    return f"The graph has changed, and no longer goes on from '{position}'."


def why_over(machine: Machine, session: Session) -> str | None:
    """Why no step at all can follow, if none can."""
    if session.status == "closed" and session.topic:  # Its successor may be a rival's.
        return "This session is closed. Another has taken over its work."
    if session.status == "closed":
        return f"This session is closed. It was continued in session {session.continued_in}."
    if session.status == "finished":
        return f"This session finished with '{session.position}'."
    return why_stranded(machine, session.position)


def crashed(culprit: str, error: BaseException, warning: str = "") -> Refusal:
    kind, text = type(error).__name__, shorten(printable(str(error)), 1000)
    message = f"{culprit} raised {kind}: {text}{warning}"
    return refusal("action_error", message, error_type=kind, error_message=text)


def in_full(no: Refusal, inputs: Collection[str]) -> Refusal:
    """An agent's own `Refusal("why")`, cut to size and given the fields that the gate's have."""
    if no.fields != {"error": "validation_failed"}:
        return no
    reason = excerpt(str(no))
    about = excerpt(str(no.about or "")) or (next(iter(inputs)) if len(inputs) == 1 else "inputs")
    return refusal("validation_failed", reason, reason=reason, details={about: reason})


def guard_refusal(guard: Guard | None, action: str, state: State) -> Refusal | None:
    """What stands in the way of a guarded edge: nothing, the guard's no, or its crash."""
    if guard is None:
        return None
    name = guard.__name__
    try:
        answer = guard(as_state(state))
        if not isinstance(answer, bool | None):  # Or `return "too early"` would open the edge.
            raise TypeError(f"a guard must return True or False, not {answer!r:.60}")
        why = inspect.getdoc(guard) or f"It returned {answer}."
    except Refusal as no:
        answer, why = False, excerpt(str(no))
    except (Exception, SystemExit) as error:
        return crashed(f"The guard '{name}' on '{action}'", error)
    message = f"The guard '{name}' says no to '{action}': {why}"
    return None if answer else refusal("invalid_transition", message, guard=name)


def ways_on(machine: Machine, session: Session) -> dict[str, Refusal | None]:
    """Each edge from where the session stands, and the refusal that taking it would get."""
    if why_over(machine, session):
        return {}
    edges = machine.edges[session.position]
    return {action: guard_refusal(guard, action, session.state) for action, guard in edges.items()}


def check_edge(machine: Machine, session: Session, action: object) -> str:
    """The gate itself: the action's name if it may be taken now, and otherwise a refusal."""
    if not isinstance(action, str) or not action.strip():
        raise invalid({"action": "is required, as text."})
    if action not in machine.actions:
        message = f"There is no action {brief(excerpt(action))}.{nearest(action, machine.actions)}"
        raise refusal("unknown_action", message, known_actions=list(machine.actions))
    if reason := why_over(machine, session):
        raise refusal("invalid_transition", reason)
    edges = machine.edges[session.position]
    if action not in edges:
        when = "first" if session.position == START else f"after '{session.position}'"
        raise refusal("invalid_transition", f"'{action}' cannot come {when}.")
    if refused := guard_refusal(edges[action], action, session.state):
        raise refused
    return action


def run_action(machine: Machine, action: str, state: State, inputs: Mapping[str, Any]) -> State:
    """What the action changed. It works on copies, so a failure leaves no trace in the state."""
    warning = ""
    if action in machine.irreversible:
        warning = " (It may have acted before it failed. Ask the user before you try again.)"
    try:
        update = machine.actions[action](as_state(state), **as_state(inputs))
    except Refusal as no:
        raise in_full(no, inputs) from None
    except (Exception, SystemExit) as error:
        raise crashed(f"'{action}'", error, warning) from None
    try:
        return as_state(update)
    except (TypeError, ValueError, RecursionError) as error:
        raise crashed(f"Storing what '{action}' returned", error, warning) from None


def check_fork(machine: Machine, session: Session, seq: int) -> None:
    target = next((entry for entry in session.history if entry["seq"] == seq), None)
    if target is None:
        message = f"seq {seq} is not in the history of session {session.handle}."
        raise refusal("unknown_sequence_id", message)
    if target["refused"]:
        raise refusal("cannot_fork_to_refusal", f"seq {seq} was refused. Fork at an accepted step.")
    if session.status == "closed":
        raise refusal("cannot_fork", why_over(machine, session) or "")
    for entry in session.history:
        # The entry's own word counts too, in case the graph has been edited since.
        irreversible = entry.get("irreversible") or entry["action"] in machine.irreversible
        if entry["seq"] > seq and "changed" in entry and irreversible:
            message = (
                f"That would undo '{entry['action']}' (seq {entry['seq']}): it is irreversible."
            )
            raise refusal("cannot_fork", message)


# ---- Replies -------------------------------------------------------------------------------------


SPELL_OUT_AT, GIVE_UP_AT = 3, 5  # refusals in a row
GIVE_UP = "That is too many refusals in a row. Stop, and ask the user what to do."


def hint_for(machine: Machine, session: Session, ways: Mapping[str, Refusal | None]) -> str:
    allowed = [action for action, refused in ways.items() if not refused]
    streak = list(takewhile(lambda entry: entry["refused"], reversed(session.history)))
    parts = [GIVE_UP] if len(streak) >= GIVE_UP_AT else []
    if reason := why_over(machine, session):
        parts.append(reason if session.topic else f"{reason} To start another, call reset_session.")
    elif allowed:
        parts.append(f'Call step with session "{session.handle}" and one of: {", ".join(allowed)}.')
    else:
        parts.append("No action is open now. Tell the user, or go back with fork_at.")
    parts += [str(refused) for refused in ways.values() if refused]
    if allowed and len(session.history) == 1 and session.history[0].get("unasked"):
        parts.append(
            "No session was given, so this is a new one. To continue an earlier one, pass its"
            " session; get_session lists them."
        )
    if len(streak) >= SPELL_OUT_AT and allowed:
        action = streak[0]["action"] if streak[0]["action"] in allowed else allowed[0]
        inputs = example_inputs(machine.schemas[action], session.state)
        call = {"action": action, "inputs": inputs, "session": session.handle}
        parts.append(f"A valid call to step: {json.dumps(call)}")
    return " ".join(parts)


def outlook(machine: Machine, session: Session | None, entry: Entry | None = None) -> Reply:
    """What every reply holds: which entry it is, and what can happen next."""
    ways = ways_on(machine, session) if session else {}
    allowed = [action for action, refused in ways.items() if not refused]
    lost = "get_session lists the unfinished sessions, and reset_session starts a new one."
    return {
        "session": session.handle if session else None,
        "seq": entry["seq"] if entry else None,
        "receipt": receipt_of(entry) if entry else None,
        "valid_next_actions": allowed,
        "next_action_schemas": {name: shown_schemas(machine.schemas[name]) for name in allowed},
        "next_hint": hint_for(machine, session, ways) if session else lost,
    }


def accepted(machine: Machine, history: list[Entry]) -> Reply:
    session, entry = session_from(history), history[-1]
    return {"action": entry["action"], "state": session.state} | outlook(machine, session, entry)


def refused_part(requested: str, refused: Refusal) -> Reply:
    return refused.fields | {"requested": requested, "message": str(refused)}


def history_item(entry: Entry) -> Reply:
    names = "seq", "ts", "action", "inputs", "refused", "refusal_reason", "message"
    return {name: entry[name] for name in names if name in entry}


# ---- The gate: the four tools --------------------------------------------------------------------

MAX_REFUSED_INPUTS = 20_000  # bytes, beyond which nothing nested is recorded
RECENT = 20  # entries, or sessions, that get_session shows
NAME_INPUT: Schema = {"type": "string", "default": None, "maxLength": 200}


class Gate:
    """One caller's way into a machine. Its methods are the MCP tools, with the same replies.

    A call that names no session goes to `current`, the last one that this gate used.
    """

    def __init__(self, machine: Machine, ledger: Ledger, current: str | None = None) -> None:
        self.machine, self.ledger, self.current = machine, ledger, current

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

        unreadable = None
        try:
            given = merged_inputs(inputs, beside)
        except Refusal as refused:
            given, unreadable = {"inputs": inputs, **beside}, refused

        def take(found: Session | None) -> Reply:
            key = checked_key(idempotency_key)
            if key and (earlier := self.ledger.find("idempotency_key", key)):
                return self._answer_again(trusted(earlier), found, action, given)
            here = found or self._new_session()
            name = check_edge(self.machine, here, action)
            if unreadable:  # Only now: a wrong step matters more than its inputs.
                raise unreadable
            values = checked_inputs(self.machine.schemas[name], given)
            update = run_action(self.machine, name, here.state, values)
            entry = self._append(
                here,
                name,
                values,
                **difference(here.state, update),
                finished=not self.machine.edges[name] or None,
                irreversible=name in self.machine.irreversible or None,
                idempotency_key=key,
                topic=here.topic,
            )
            return accepted(self.machine, [*here.history, entry])

        return self._attempt(action, given, self._meant(session), take, starts_session=True)

    def reset_session(self, /, session: str | None = None, **unknown: Any) -> Reply:
        """Start a new session. The old one stays on record."""

        def reset(_: Session | None) -> Reply:
            checked_inputs({"session": NAME_INPUT}, unknown)
            return self.begin("reset_session", {})

        # It does not look at the current session, so that it is a way out of a damaged one.
        return self._attempt("reset_session", unknown, session, reset)

    def fork_at(
        self, /, sequence_id: Any = None, session: str | None = None, **unknown: Any
    ) -> Reply:
        """Go on from the state after an accepted step, in a new session, and close the old one."""
        given = {"sequence_id": sequence_id, **unknown}

        def fork(found: Session | None) -> Reply:
            schemas = {"sequence_id": {"type": "integer"}, "session": NAME_INPUT}
            seq = checked_inputs(schemas, given)["sequence_id"]
            here = found or self._session_of(seq)
            check_fork(self.machine, here, seq)
            return self.take_over(here.handle, "fork_at", {"sequence_id": seq}, at=seq)

        return self._attempt("fork_at", given, self._meant(session), fork)

    def get_session(self, /, session: str | None = None, **unknown: Any) -> Reply:
        """A session's state, next actions and recent history; or the newest unfinished ones."""
        try:
            checked_inputs({"session": NAME_INPUT}, unknown)
            found = self._find(self._meant(session))
            if found is None:
                return self._unfinished()
            on_topic = self.machine.on_topic
            about = on_topic(self.ledger, found.topic) if on_topic and found.topic else {}
        except Refusal as no:
            refused = in_full(no, ["session"])
            return refused_part("get_session", refused) | outlook(self.machine, None)
        except LedgerError as error:
            return self._ledger_error("get_session", self._meant(session), error)
        self.current = found.handle
        recent = [history_item(entry) for entry in found.history[-RECENT:]]
        return (
            {"status": found.status, "state": found.state, **about}
            | outlook(self.machine, found, found.history[-1])
            | {"history": recent, "earlier_entries": len(found.history) - len(recent)}
        )

    # An agent builds a tool of its own from the next three.

    def use(self, tool: Callable[..., Reply], /, **given: Any) -> Reply:
        """Call `tool(gate, ...)` in one transaction. If it raises, only that is recorded."""
        schemas = input_schemas(tool)
        if "session" not in schemas:
            given.pop("session", None)  # Models are told to pass it to every call.

        def call(_: Session | None) -> Reply:
            try:
                with self.ledger.writing():
                    return as_state(tool(self, **checked_inputs(schemas, given)))
            except Refusal as no:
                raise in_full(no, schemas) from None
            except (LedgerError, sqlite3.Error):
                raise
            except Exception as error:
                raise crashed(f"'{tool.__name__}'", error) from None

        return self._attempt(tool.__name__, given, None, call)

    def begin(
        self,
        action: str,
        inputs: Mapping[str, Any],
        topic: str | None = None,
        state: State | None = None,
    ) -> Reply:
        """Start a session, inside a tool. `state` is added to the machine's initial state."""
        initial = self.machine.initial | (state or {})
        entry = self.ledger.append(self._new_handle(), action, inputs, initial=initial, topic=topic)
        return accepted(self.machine, [entry])

    def take_over(
        self, session: str, action: str, inputs: Mapping[str, Any], at: int | None = None
    ) -> Reply:
        """Close a session and go on in a new one, from seq `at` or from where it stopped."""
        history = self._history(session)
        if any("continued_in" in entry for entry in history):
            raise refusal("cannot_fork", f"Session {session} is closed.")
        kept = [entry for entry in history if at is None or entry["seq"] <= at]
        handle = self._new_handle()
        self.ledger.append(session, "close_session", {}, continued_in=handle)
        entry = self.ledger.append(
            handle,
            action,
            inputs,
            inherits=kept[-1]["seq"],
            topic=history[0].get("topic"),
            finished=any(entry.get("finished") for entry in kept) or None,
        )
        return accepted(self.machine, [*kept, entry])

    def _history(self, session: object) -> list[Entry]:
        """A session's entries, each checked against its hash. An unknown handle is refused."""
        plausible = isinstance(session, str) and len(session) <= 200 and session.isprintable()
        history = self.ledger.history(str(session).strip()) if plausible else []
        if not history:
            raise refusal("unknown_session", f"There is no session {brief(excerpt(session))}.")
        return list(map(trusted, history))

    def _attempt(
        self,
        requested: object,
        inputs: Mapping[str, Any],
        session: str | None,
        work: Callable[[Session | None], Reply],
        starts_session: bool = False,
    ) -> Reply:
        """Run `work` in one transaction. If it raises a Refusal, record that and reply with it."""
        name = printable(shorten(requested, 100)) if isinstance(requested, str) else "?"
        try:
            with self.ledger.writing():
                found = None
                try:
                    found = self._find(session)
                    reply = work(found)
                except Refusal as refused:
                    if starts_session and refused.fields["error"] != "unknown_session":
                        found = found or self._new_session()
                    reply = self._refuse(found, name, inputs, refused)
        except LedgerError as error:
            return self._ledger_error(name, session, error)
        self.current = reply.get("session") or self.current
        return reply

    def _meant(self, session: str | None) -> str | None:
        return self.current if session in (None, "") else session

    def _find(self, session: object) -> Session | None:
        return None if session in (None, "") else session_from(self._history(session))

    def _session_of(self, seq: int) -> Session:
        entry = self.ledger.entry(seq)
        if entry is None or (entry["session"] is None and not entry["refused"]):
            raise refusal("unknown_sequence_id", f"No step has seq {seq}.")
        if entry["session"] is None:
            raise refusal("cannot_fork_to_refusal", f"seq {seq} was refused.")
        return session_from(self._history(entry["session"]))

    def _new_handle(self) -> str:
        while self.ledger.history(handle := "s" + os.urandom(5).hex()):
            pass
        return handle

    def _new_session(self) -> Session:
        return Session(self._new_handle(), [], self.machine.initial)

    def _append(
        self, session: Session, action: str, inputs: Mapping[str, Any], **details: Any
    ) -> Entry:
        if not session.history:
            details |= {"initial": session.state, "unasked": True}
        return self.ledger.append(session.handle, action, inputs, **details)

    def _refuse(
        self, session: Session | None, requested: str, inputs: Mapping[str, Any], refused: Refusal
    ) -> Reply:
        why: Reply = {"refusal_reason": refused.fields["error"], "message": str(refused)}
        if len(json.dumps(recorded := excerpt(inputs))) > MAX_REFUSED_INPUTS:
            recorded = excerpt(inputs, depth=1)
        if session:
            entry = self._append(session, requested, recorded, **why)
            session = session._replace(history=[*session.history, entry])
            return refused_part(requested, refused) | outlook(self.machine, session, entry)
        entry = self.ledger.append(None, requested, recorded, **why)
        reply = refused_part(requested, refused) | outlook(self.machine, None, entry)
        # With no session to count in, count those at the end of the ledger.
        strays = [e for e in self.ledger.newest(GIVE_UP_AT) if e["refused"] and not e["session"]]
        if len(strays) == GIVE_UP_AT:
            reply["next_hint"] = f"{GIVE_UP} {reply['next_hint']}"
        return reply

    def _answer_again(
        self, earlier: Entry, session: Session | None, action: object, given: Mapping[str, Any]
    ) -> Reply:
        """The answer that an idempotency key has had, if this is the same call."""
        try:
            values = checked_inputs(self.machine.schemas.get(earlier["action"], {}), given)
        except Refusal:
            values = None
        handle, seq = session.handle if session else earlier["session"], earlier["seq"]
        if (handle, action, values) != (earlier["session"], earlier["action"], earlier["inputs"]):
            fault = f"was used at seq {seq}, for other arguments or in another session."
            raise invalid({"idempotency_key": fault})
        return accepted(self.machine, [e for e in self._history(handle) if e["seq"] <= seq])

    def _unfinished(self) -> Reply:
        last_entries = islice(self.ledger.unfinished(newest=True), RECENT)
        histories = [self.ledger.history(entry["session"]) for entry in last_entries]
        sessions = [excerpt(summarize(history), depth=4) for history in histories if history]
        first = outlook(self.machine, self._new_session())
        hint = "Pass one of these sessions to continue it, or call step with none to start anew."
        return {"sessions": sessions} | first | {"session": None, "next_hint": hint}

    def _ledger_error(self, requested: str, session: object, error: LedgerError) -> Reply:
        refused = refusal("ledger_error", f"{printable(str(error))} Nothing was done.")
        hint = "Tell the user. Once the cause is mended, the same call can be made again."
        facts = {"session": excerpt(session), "next_hint": hint}
        return refused_part(requested, refused) | outlook(self.machine, None) | facts


def checked_key(key: object) -> str | None:
    name = "idempotency_key"
    text: str | None = checked_inputs({name: NAME_INPUT}, {name: key})[name]
    if text and not text.isprintable():
        raise invalid({name: "must not hold control characters."})
    return text
