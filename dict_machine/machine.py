"""A graph, its actions and what is declared of them: checked once, when the agent loads."""

import hashlib
import inspect
import json
import linecache
import os
import re
from collections.abc import Awaitable, Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from dict_machine.errors import MachineError, nearest
from dict_machine.inputs import input_schemas
from ledger import START, Ledger, Signature, fingerprint, os_user

MAX_STATE_DEPTH = 50

State = dict[str, Any]
Reply = dict[str, Any]
Action = Callable[..., Mapping[str, Any] | Awaitable[Mapping[str, Any]]]
Guard = Callable[[State], bool | None]
ApprovalRule = bool | Callable[[State, dict[str, Any]], bool]
Graph = Mapping[str, Sequence[str | tuple[str, Guard]]]
Edges = dict[str, dict[str, Guard | None]]  # {from: {to: its guard, or None}}


class Workflow:
    """A name, a graph, and one function for each action in the graph.

    irreversible  the actions that nothing may undo
    effects       those that touch the world, or are slow; any `async def` action is one
    once          {action: a key of the state}: at most once for each value, in the whole store
    approvals     {action: True, or a function of the state and inputs}: a person must say yes
    initial       the state of a new session
    description   what the model is told that the workflow is for
    on_topic      (ledger, topic) -> what get_session adds for a session that has a topic
    """

    def __init__(
        self,
        name: str,
        graph: Graph,
        actions: Iterable[Action],
        *,
        final: Iterable[str] = (),
        irreversible: Iterable[str] = (),
        effects: Iterable[str] = (),
        once: Mapping[str, str] | None = None,
        approvals: Mapping[str, ApprovalRule] | None = None,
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
        self.irreversible = names_in("irreversible", irreversible) | names_in("final", final)
        self.effects = names_in("effects", effects)
        self.effects |= {action.__name__ for action in actions if is_async(action)}
        self.once = rules_in("once", once, '{"refund": "order_id"}')
        self.approvals = rules_in("approvals", approvals, '{"refund": True}')
        mistakes = list(name_mistakes(self.edges, [action.__name__ for action in actions]))
        mistakes = mistakes or list(path_mistakes(self.edges))
        if mistakes := mistakes + list(declaration_mistakes(self)):
            raise MachineError("\n".join(mistakes))
        # An effect that takes the gate's key may safely be run again.
        self.repeatable = {name for name in self.effects if key_parameter(self.actions[name])}
        self.schemas = {
            name: input_schemas(action, hidden=["effect_key"] if name in self.repeatable else [])
            for name, action in self.actions.items()
        }
        try:
            self.initial = as_state({"stage": "new"} if initial is None else initial)
        except (TypeError, ValueError) as error:
            raise MachineError(f"The initial state must be plain JSON: {error}.") from None
        definition = definition_of(self)  # Now, while the source on disk is the one that runs.
        self.signature = Signature(os_user(), fingerprint(definition), definition)

    def setting(self, suffix: str) -> str:
        """The name of one of this agent's environment variables, such as COFFEE_AGENT_HOME."""
        return f"{self.name.upper().replace('-', '_')}_{suffix}"

    def default_home(self) -> str:
        return os.environ.get(self.setting("HOME")) or f"~/.{self.name}"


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


def definition_of(machine: Workflow) -> dict[str, Any]:
    """What the ledger records of the rules, so that they can be audited without the agent."""
    guards = [guard for targets in machine.edges.values() for guard in targets.values()]
    functions = [*machine.actions.values(), *guards, *machine.approvals.values()]
    codes = [getattr(inspect.unwrap(f), "__code__", None) for f in filter(callable, functions)]
    files = {code.co_filename for code in codes if code}
    for file in files:
        linecache.checkcache(file)
    source = "".join(sorted("".join(linecache.getlines(file)) for file in files))
    return {
        "name": machine.name,
        "graph": {
            node: {target: guard and guard.__name__ for target, guard in targets.items()}
            for node, targets in machine.edges.items()
        },
        "irreversible": sorted(machine.irreversible),
        "effects": sorted(machine.effects),
        "once": dict(machine.once),
        "approvals": {a: rule is True or rule.__name__ for a, rule in machine.approvals.items()},
        "source": "sha256:" + hashlib.sha256(source.encode()).hexdigest(),
    }


# ---- Mistakes, each named with what to do about it -----------------------------------------------


def edges_of(graph: Graph) -> Edges:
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


def is_function_of(count: int, function: Any) -> bool:
    """Whether it was written with `def`, and takes that many arguments."""
    written = inspect.isfunction(function) or inspect.ismethod(function)
    named = written and is_named_function(function)
    return named and len(inspect.signature(function).parameters) == count


def is_async(function: Any) -> bool:
    return any(map(inspect.iscoroutinefunction, [function, inspect.unwrap(function)]))


def key_parameter(action: Action) -> inspect.Parameter | None:
    return inspect.signature(action).parameters.get("effect_key")


def names_in(declaration: str, names: Iterable[str]) -> set[str]:
    if not isinstance(names, Iterable):
        raise MachineError(f'{declaration} must be a set of names, as in {{"refund"}}.')
    return {names} if isinstance(names, str) else set(names)


def rules_in(declaration: str, rules: Mapping[str, Any] | None, example: str) -> dict[str, Any]:
    if not isinstance(rules, Mapping | None):
        raise MachineError(f"{declaration} must be a dict, as in {example}.")
    return dict(rules or {})


def declaration_mistakes(machine: Workflow) -> Iterator[str]:
    for declaration in "irreversible", "effects", "once", "approvals":
        for stray in sorted(set(getattr(machine, declaration)) - set(machine.actions), key=str):
            advice = nearest(stray, machine.actions)
            yield f"{declaration} names {stray!r}, which is not an action's name.{advice}"
    for name, key in machine.once.items():
        if not (isinstance(key, str) and key):
            yield f"once must give '{name}' a key of the state, in quotes, not {key!r}."
    for name, rule in machine.approvals.items():
        if rule is not True and (not is_function_of(2, rule) or is_async(rule)):
            yield f"approvals must give '{name}' True, or one function: `def rule(state, inputs)`."
    for name in sorted(machine.effects & set(machine.actions)):
        if (key := key_parameter(machine.actions[name])) and key.kind != key.KEYWORD_ONLY:
            yield f"The gate supplies the effect_key of '{name}': write `*, effect_key: str`."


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
