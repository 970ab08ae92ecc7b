"""The mistakes that an author can make in a Machine, each named with what to do about it."""

import inspect
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any

from dict_machine.errors import MachineError, nearest
from dict_machine.schemas import signature_of
from ledger import START

Guard = Callable[[dict[str, Any]], bool | None]
Edges = dict[str, dict[str, Guard | None]]  # {from: {to: its guard, or None}}

LONGEST_DURATION = timedelta(days=36_500)


def edges_of(graph: object) -> Edges:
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
    return named and len(signature_of(function).parameters) == count


def is_async(function: Any) -> bool:
    return any(map(inspect.iscoroutinefunction, [function, inspect.unwrap(function)]))


def key_parameter(action: Callable[..., Any]) -> inspect.Parameter | None:
    return signature_of(action).parameters.get("effect_key")


def names_in(declaration: str, names: Iterable[str]) -> set[str]:
    if not isinstance(names, Iterable):
        raise MachineError(f'{declaration} must be a set of names, as in {{"refund"}}.')
    return {names} if isinstance(names, str) else set(names)


def duration_in(declaration: str, duration: timedelta | None) -> timedelta | None:
    if duration is None:
        return None
    if not isinstance(duration, timedelta) or duration < timedelta(0):
        raise MachineError(f"{declaration} must be like timedelta(hours=1), or None for no limit.")
    return min(duration, LONGEST_DURATION)  # Or a deadline could lie beyond the calendar.


def rules_in(declaration: str, rules: Mapping[str, Any] | None, example: str) -> dict[str, Any]:
    if not isinstance(rules, Mapping | None):
        raise MachineError(f"{declaration} must be a dict, as in {example}.")
    return dict(rules or {})


def raise_any(mistakes: Iterable[str]) -> None:
    if text := "\n".join(mistakes):
        raise MachineError(text)


# ---- In what is declared of the actions ----------------------------------------------------------


def check_declarations(machine: Any, listed: Mapping[str, set[str]]) -> None:
    """`machine` is a Workflow that is being built, and `listed` has the names under each kind."""
    declared = {**listed, "once": set(machine.once), "approvals": set(machine.approvals)}
    raise_any(stray_names(declared, machine.actions))
    raise_any([*kind_mistakes(machine, listed), *rule_mistakes(machine), *input_mistakes(machine)])


def stray_names(declared: Mapping[str, set[str]], actions: Collection[str]) -> Iterator[str]:
    for declaration, names in declared.items():
        for stray in sorted(names - set(actions), key=str):
            advice = nearest(stray, actions)
            yield f"{declaration} names {stray!r}, which is not an action's name.{advice}"


def kind_mistakes(machine: Any, listed: Mapping[str, set[str]]) -> Iterator[str]:
    for name in machine.actions:
        kinds = [kind for kind, names in listed.items() if name in names]
        if len(kinds) > 1 and kinds != ["effects", "irreversible"]:
            yield f"'{name}' is in {' and '.join(kinds)}, but an action has one kind. Keep one."
        if "reads" in kinds and name in machine.once:
            yield f"'{name}' is in reads, which may be run again, and in once. Make it an effect."
        if name in machine.free_reads and name in machine.approvals:
            yield f"'{name}' needs approval, so it must be a step. Put it in the graph."


def rule_mistakes(machine: Any) -> Iterator[str]:
    function = "one function: `def rule(state, inputs)`"
    for name, rule in machine.once.items():
        is_a_name = isinstance(rule, str) and rule
        if not is_a_name and (not is_function_of(2, rule) or is_async(rule)):
            yield f"once must give '{name}' a key of the state in quotes, or {function}."
    for name, rule in machine.approvals.items():
        if rule is not True and (not is_function_of(2, rule) or is_async(rule)):
            yield f"approvals must give '{name}' True, or {function}."
    for old, new in machine.renamed.items():
        if not isinstance(old, str) or old in machine.actions:
            yield f"renamed takes the names of actions that are gone, and {old!r} is not one."
        if new is not None and not (isinstance(new, str) and new in machine.actions):
            advice = nearest(new, machine.actions)
            yield f"renamed must give {old!r} an action's name, or None, not {new!r}.{advice}"


def input_mistakes(machine: Any) -> Iterator[str]:
    for name, action in machine.actions.items():
        key = key_parameter(action)
        if key and key.kind != key.KEYWORD_ONLY:
            yield f"The gate supplies the effect_key of '{name}': write `*, effect_key: str`."
        if "session" in machine.schemas[name]:
            yield f"'{name}' has an input called session, which is the gate's own. Rename it."


# ---- In the graph --------------------------------------------------------------------------------


def check_graph_of(edges: Edges, actions: Sequence[str], free_reads: Collection[str]) -> None:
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
