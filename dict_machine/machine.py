"""Machine: a graph, its actions and what is declared of them, and the mistakes that it names."""

import hashlib
import inspect
import linecache
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from contextvars import ContextVar
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from dict_machine.errors import MachineError, is_authors_file, nearest
from dict_machine.schemas import check_nothing_is_bound, input_schemas, read_signature
from dict_machine.values import State, as_state
from ledger import FORMAT_VERSION, START, Ledger, LedgerError, Signature, fingerprint, os_user

if TYPE_CHECKING:
    from dict_machine.gate import Gate

Reply = dict[str, Any]
Action = Callable[..., Any]
Guard = Callable[[State], bool | None]
Edges = dict[str, dict[str, Guard | None]]  # {from: {to: its guard, or None}}
Graph = Mapping[str, Sequence[str | tuple[str, Guard]]]
ApprovalRule = bool | Callable[[State, dict[str, Any]], bool]
OnceRule = str | Callable[[State, dict[str, Any]], Any]

# Each action has one kind: plain, final, read, effect or irreversible.
QUICK_KINDS = ("plain", "final")  # It only computes, so it runs inside the transaction.
EFFECT_KINDS = ("effect", "irreversible")  # If it is cut short, it is in doubt.
STANDING_KINDS = ("final", "effect", "irreversible")  # No fork may go back past it.

LONGEST_DURATION = timedelta(days=36_500)

# The folder of the store that this thread's gate used last, in case a machine has several open.
ACTIVE_HOME: ContextVar[Path | None] = ContextVar("active_home", default=None)


class Target(NamedTuple):
    """The outside system that a machine acts on. An approval counts for one target only."""

    label: str  # What a person is shown.
    identity: str  # It may hold secrets, so a request records only a salted hash of it.


class Machine:
    """A name, a graph, and one function for each action.

    An action that only computes needs no declaration. List any other under its kind:

    final              it only computes, and no fork may go back past it
    reads              it looks at the world, or is slow, and does no harm if it is run again
    effects            it changes the world
    irreversible       it changes the world for good

    once               {action: the name of an input or of a value in the state, or a function of
                       both}: the action is taken at most once for each value, in the whole store
    approvals          {action: True, or a function of the state and inputs}: a person must approve
    renamed            {an action's earlier name: its name now, or None if it is gone for good}
    timeout            how long a caller waits for a read or an effect
    approval_lifetime  how long a request waits, and how long a decision on it stands
    key_lifetime       how long the outside service remembers an effect_key
    initial            the state of a new session
    description        what the model is told that the workflow is for
    on_topic           (ledger, topic) -> what get_session adds for a session that has a topic
    """

    repairs_inputs = True  # If not, an action gets its inputs just as they were sent.
    target: Target | None = None

    def __init__(
        self,
        name: str,
        graph: Graph,
        actions: Iterable[Action],
        *,
        final: Iterable[str] = (),
        reads: Iterable[str] = (),
        effects: Iterable[str] = (),
        irreversible: Iterable[str] = (),
        once: Mapping[str, OnceRule] | None = None,
        approvals: Mapping[str, ApprovalRule] | None = None,
        renamed: Mapping[str, str | None] | None = None,
        timeout: timedelta | None = timedelta(hours=1),
        approval_lifetime: timedelta | None = timedelta(days=1),
        key_lifetime: timedelta | None = timedelta(hours=23),  # Stripe keeps a key for 24.
        initial: State | None = None,
        description: str = "",
        on_topic: Callable[[Ledger, str], Reply] | None = None,
    ) -> None:
        actions = list(actions)
        if not (isinstance(name, str) and re.fullmatch("[a-z][a-z0-9-]*", name)):
            raise MachineError(f"The name {name!r} must be like 'my-agent': a to z, 0 to 9 and -.")
        for action in filter(callable, actions):
            check_nothing_is_bound(action)
        if not all(map(is_named_function, actions)):
            mistake = "List the action functions themselves, with no quotes or brackets."
            raise MachineError(mistake + lambda_advice(*actions))
        self.name, self.description, self.on_topic = name, description, on_topic
        self.open_homes: list[Path] = []
        self.edges = checked_edges(graph)
        self.actions = {action.__name__: action for action in actions}
        self.once = rules_in("once", once, '{"refund": "order_id"}')
        self.approvals = rules_in("approvals", approvals, '{"refund": True}')
        self.renamed = rules_in("renamed", renamed, '{"refund": "issue_refund"}')
        self.timeout = checked_duration("timeout", timeout)
        self.approval_lifetime = checked_duration("approval_lifetime", approval_lifetime)
        self.key_lifetime = checked_duration("key_lifetime", key_lifetime)
        listed = {
            "final": checked_names("final", final),
            "reads": checked_names("reads", reads),
            "effects": checked_names("effects", effects),
            "irreversible": checked_names("irreversible", irreversible),
        }
        # A read that is not in the graph is no step, and may be taken at any time.
        self.free_reads = [a for a in self.actions if a in listed["reads"] and a not in self.edges]
        check_graph_shape(self.edges, [action.__name__ for action in actions], self.free_reads)
        self.schemas = {a: input_schemas(f, hidden=["effect_key"]) for a, f in self.actions.items()}
        check_declarations(self, listed)
        self.keyed = {name for name, action in self.actions.items() if key_parameter(action)}
        self.kinds = {action: self._classify(action, listed) for action in self.actions}
        try:
            self.initial = as_state({"stage": "new"} if initial is None else initial)
        except (TypeError, ValueError) as error:
            raise MachineError(f"The initial state must be plain JSON: {error}.") from None
        definition = build_definition(self)  # Now, while the source on disk is the one that runs.
        self.signature = Signature(os_user(), fingerprint(definition), definition)

    def _classify(self, action: str, listed: Mapping[str, set[str]]) -> str:
        if action in listed["irreversible"]:
            return "irreversible"
        if action in listed["final"]:
            return "final"
        if action in listed["reads"]:
            return "read"
        if action in {*listed["effects"], *self.once, *self.approvals, *self.keyed}:
            return "effect"
        return "effect" if is_async(self.actions[action]) else "plain"

    def actions_of(self, *kinds: str) -> list[str]:
        return [action for action, kind in self.kinds.items() if kind in kinds]

    @property
    def acts(self) -> bool:
        """Whether a call that went to the wrong session could do harm outside the store."""
        return bool(self.approvals or self.actions_of(*EFFECT_KINDS))

    def reason_to_ask(self, ledger: Ledger, action: str, inputs: dict[str, Any]) -> str | None:
        """A subclass may say why a person must approve this very call, whatever the rules say."""
        return None

    def name_now(self, action: str) -> str:
        """Today's name for an action that an entry names."""
        return self.renamed.get(action) or action

    def setting(self, suffix: str) -> str:
        """The name of one of this agent's environment variables, such as COFFEE_AGENT_HOME."""
        return f"{self.name.upper().replace('-', '_')}_{suffix}"

    def default_home(self) -> str:
        """The folder of the store that is open, or else of the one that the server uses."""
        if self.open_homes:
            active = ACTIVE_HOME.get()
            return str(active if active in self.open_homes else self.open_homes[-1])
        home = os.environ.get(self.setting("HOME")) or f"~/.{self.name}"
        return os.path.abspath(os.path.expanduser(home))

    def attach(self, ledger: Ledger) -> None:
        """Sign what is written to a store, and from now on notice if it is lost."""
        ledger.signature = self.signature
        with suppress(LedgerError):  # Whatever uses the store next will report it.
            ledger.update_watermark()

    @contextmanager
    def open(self, home: str | os.PathLike[str] | None = None) -> Iterator["Gate"]:
        """A gate on the store in that folder, or on the one that the server uses."""
        from dict_machine.gate import Gate  # It imports this file.

        with closing(Ledger(Path(home or self.default_home(), "ledger.sqlite3"))) as ledger:
            self.attach(ledger)
            self.open_homes.append(ledger.path.parent)
            ACTIVE_HOME.set(ledger.path.parent)
            try:
                yield Gate(self, ledger)
            finally:
                self.open_homes.remove(ledger.path.parent)


# ---- What the ledger records of a workflow -------------------------------------------------------


def once_name(rule: OnceRule) -> str:
    return rule if isinstance(rule, str) else f"{rule.__name__}()"


def imported_files(rule: Callable[..., Any]) -> set[str]:
    """The author's files that a function can reach through imports."""
    files, namespaces = set(), [inspect.unwrap(rule).__globals__]
    for namespace in namespaces:  # The list grows as we go.
        for value in list(namespace.values()):
            is_code = inspect.ismodule(value) or inspect.isfunction(value) or inspect.isclass(value)
            module = inspect.getmodule(value) if is_code else None
            file = str(getattr(module, "__file__", None) or "")
            if file and file not in files and is_authors_file(file):
                files.add(file)
                namespaces.append(vars(module))
    return files


def build_definition(machine: Machine) -> dict[str, Any]:
    """The rules as data, so that they can be audited without the agent."""
    guards = [guard for targets in machine.edges.values() for guard in targets.values()]
    functions = [*machine.actions.values(), *guards, *machine.approvals.values()]
    functions += machine.once.values()
    codes = [getattr(inspect.unwrap(f), "__code__", None) for f in filter(callable, functions)]
    files = {code.co_filename for code in codes if code}
    for rule in filter(callable, machine.once.values()):  # An edit there may change its marks.
        files |= imported_files(rule)
    for file in files:
        linecache.checkcache(file)
    source = "".join(sorted("".join(linecache.getlines(file)) for file in files))
    lifetimes = machine.timeout, machine.approval_lifetime, machine.key_lifetime
    return {
        "name": machine.name,
        "format": FORMAT_VERSION,  # The same source may give other `once` marks in a new format.
        "graph": {
            node: {target: guard and guard.__name__ for target, guard in targets.items()}
            for node, targets in machine.edges.items()
        },
        "kinds": dict(machine.kinds),
        "once": {action: once_name(rule) for action, rule in machine.once.items()},
        "renamed": dict(machine.renamed),
        "lifetimes": list(map(str, lifetimes)),
        "approvals": {a: rule is True or rule.__name__ for a, rule in machine.approvals.items()},
        "source": "sha256:" + hashlib.sha256(source.encode()).hexdigest(),
    }


# ---- Reading the arguments -----------------------------------------------------------------------


def checked_edges(graph: object) -> Edges:
    if not isinstance(graph, Mapping):
        raise MachineError('The graph must be a dict, as in {START: ["first"], "first": []}.')
    edges: Edges = {}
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
                case (str(target), guard) if is_function_of(1, guard):
                    pass
                case (str(target), guard):
                    raise MachineError(
                        f"The guard on '{source}' -> '{target}' must be one function:"
                        f" `def guard(state)`.{lambda_advice(guard)}"
                    )
                case _:
                    raise MachineError(
                        f"The edge {edge!r} from '{source}' must be an action's name in quotes, or"
                        ' ("name", guard).'
                    )
            if target in edges[source]:
                advice = "Keep one. A single guard can test several things."
                raise MachineError(f"'{source}' has two edges to '{target}'. {advice}")
            edges[source][target] = guard
    return edges


def is_named_function(function: object) -> bool:
    return callable(function) and getattr(function, "__name__", "<lambda>") != "<lambda>"


def lambda_advice(*functions: object) -> str:
    if not any(getattr(function, "__name__", "") == "<lambda>" for function in functions):
        return ""
    return " A lambda will not do, because the ledger records each function by its name."


def is_function_of(count: int, function: Any) -> bool:
    """Whether it was written with `def`, and takes that many arguments."""
    written = inspect.isfunction(function) or inspect.ismethod(function)
    named = written and is_named_function(function)
    return named and len(read_signature(function).parameters) == count


def is_async(function: Any) -> bool:
    return any(map(inspect.iscoroutinefunction, [function, inspect.unwrap(function)]))


def key_parameter(action: Callable[..., Any]) -> inspect.Parameter | None:
    return read_signature(action).parameters.get("effect_key")


def checked_names(declaration: str, names: Iterable[str]) -> set[str]:
    if not isinstance(names, Iterable):
        raise MachineError(f'{declaration} must be a set of names, as in {{"refund"}}.')
    return {names} if isinstance(names, str) else set(names)


def checked_duration(declaration: str, duration: timedelta | None) -> timedelta | None:
    if duration is None:
        return None
    if not isinstance(duration, timedelta) or duration < timedelta(0):
        raise MachineError(f"{declaration} must be like timedelta(hours=1), or None for no limit.")
    return min(duration, LONGEST_DURATION)  # A longer one would overflow a datetime.


def rules_in(declaration: str, rules: Mapping[str, Any] | None, example: str) -> dict[str, Any]:
    if not isinstance(rules, Mapping | None):
        raise MachineError(f"{declaration} must be a dict, as in {example}.")
    return dict(rules or {})


def raise_any(mistakes: Iterable[str]) -> None:
    if text := "\n".join(mistakes):
        raise MachineError(text)


# ---- Mistakes in what is declared of the actions -------------------------------------------------


def check_declarations(machine: Machine, listed: Mapping[str, set[str]]) -> None:
    """`listed` has the names under each kind."""
    declared = {**listed, "once": set(machine.once), "approvals": set(machine.approvals)}
    raise_any(stray_names(declared, machine.actions))
    raise_any([*kind_mistakes(machine, listed), *rule_mistakes(machine), *input_mistakes(machine)])


def stray_names(declared: Mapping[str, set[str]], actions: Collection[str]) -> Iterator[str]:
    for declaration, names in declared.items():
        for stray in sorted(names - set(actions), key=str):
            advice = nearest(stray, actions)
            yield f"{declaration} names {stray!r}, which is not an action's name.{advice}"


def kind_mistakes(machine: Machine, listed: Mapping[str, set[str]]) -> Iterator[str]:
    for name in machine.actions:
        kinds = [kind for kind, names in listed.items() if name in names]
        if len(kinds) > 1 and kinds != ["effects", "irreversible"]:
            yield f"'{name}' is in {' and '.join(kinds)}, but an action has one kind. Keep one."
        if "reads" in kinds and name in machine.once:
            yield f"'{name}' is in reads, which may be run again, and in once. Make it an effect."
        if name in machine.free_reads and name in machine.approvals:
            yield f"'{name}' needs approval, so it must be a step. Put it in the graph."


def rule_mistakes(machine: Machine) -> Iterator[str]:
    function = "one function: `def rule(state, inputs)`"
    for name, rule in machine.once.items():
        is_a_name = isinstance(rule, str) and rule
        if not is_a_name and (not is_function_of(2, rule) or is_async(rule)):
            advice = lambda_advice(rule)
            yield f"once must give '{name}' a key of the state in quotes, or {function}.{advice}"
    for name, rule in machine.approvals.items():
        if rule is not True and (not is_function_of(2, rule) or is_async(rule)):
            yield f"approvals must give '{name}' True, or {function}.{lambda_advice(rule)}"
    for old, new in machine.renamed.items():
        if not isinstance(old, str) or old in machine.actions:
            yield f"renamed takes the names of actions that are gone, and {old!r} is not one."
        if new is not None and not (isinstance(new, str) and new in machine.actions):
            advice = nearest(new, machine.actions)
            yield f"renamed must give {old!r} an action's name, or None, not {new!r}.{advice}"


def input_mistakes(machine: Machine) -> Iterator[str]:
    for name, action in machine.actions.items():
        key = key_parameter(action)
        if key and key.kind != key.KEYWORD_ONLY:
            yield f"The gate supplies the effect_key of '{name}': write `*, effect_key: str`."
        if "session" in machine.schemas[name]:
            yield f"'{name}' has an input called session, which is the gate's own. Rename it."


# ---- Mistakes in the graph -----------------------------------------------------------------------


def check_graph_shape(edges: Edges, actions: Sequence[str], free_reads: Collection[str]) -> None:
    if START not in edges or not (edges[START] or free_reads):
        raise MachineError('The graph needs a first step, as in START: ["first_action"].')
    raise_any(name_mistakes(edges, [name for name in actions if name not in free_reads]))
    raise_any(path_mistakes(edges))


def reachable(edges: Mapping[str, Collection[str]], source: str) -> set[str]:
    seen, waiting = {source}, [source]
    while waiting:
        new = set(edges[waiting.pop()]) - seen
        seen |= new
        waiting += new
    return seen


def name_mistakes(edges: Mapping[str, Collection[str]], actions: Sequence[str]) -> Iterator[str]:
    nodes = [node for node in edges if node != START]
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
    from_start = reachable(edges, START)
    for node in edges:
        if node not in from_start:
            yield f"'{node}' can never be reached. Add an edge that leads to it."
        elif last_steps and node != START and not last_steps & reachable(edges, node):
            yield f"After '{node}' there is no way to finish. Add an edge towards a last step."
