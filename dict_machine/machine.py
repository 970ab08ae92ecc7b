"""A graph, its actions and what is declared of them: checked once, when the agent loads."""

import hashlib
import inspect
import json
import linecache
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from datetime import timedelta
from typing import Any

from dict_machine.errors import MAX_INTEGER, MachineError
from dict_machine.inputs import MAX_DEPTH
from dict_machine.mistakes import (
    Guard,
    check_declarations,
    check_graph_of,
    duration_in,
    edges_of,
    is_async,
    is_named_function,
    key_parameter,
    names_in,
    rules_in,
)
from dict_machine.schemas import check_nothing_is_bound, input_schemas
from ledger import Ledger, Signature, fingerprint, os_user, sorted_json

State = dict[str, Any]
Reply = dict[str, Any]
Action = Callable[..., Any]
Graph = Mapping[str, Sequence[str | tuple[str, Guard]]]
ApprovalRule = bool | Callable[[State, dict[str, Any]], bool]
OnceRule = str | Callable[[State, dict[str, Any]], Any]

# Each action has one kind: plain, final, read, effect or irreversible.
QUICK_KINDS = ("plain", "final")  # It only computes, so it runs inside the transaction.
EFFECT_KINDS = ("effect", "irreversible")  # If it is cut short, it is in doubt.
STANDING_KINDS = ("final", "effect", "irreversible")  # No fork may go back past it.


class Workflow:
    """A name, a graph, and one function for each action.

    An action that only computes needs no declaration. List any other under its kind:

    final              it only computes, and no fork may go back past it
    reads              it looks at the world, or is slow, and does no harm if it is run again
    effects            it changes the world
    irreversible       it changes the world for good

    once               {action: the name of an input or of a value in the state, or a function of
                       both}: the action is taken at most once for each value, in the whole store
    approvals          {action: True, or a function of the state and inputs}: a person must say yes
    renamed            {an action's earlier name: its name now, or None if it is gone for good}
    timeout            how long a caller waits for a read or an effect
    approval_lifetime  how long a request waits, and how long a yes can be used
    key_lifetime       how long the outside service remembers an effect_key
    initial            the state of a new session
    description        what the model is told that the workflow is for
    on_topic           (ledger, topic) -> what get_session adds for a session that has a topic
    """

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
            raise MachineError("List the action functions themselves, with no quotes or brackets.")
        self.name, self.description, self.on_topic = name, description, on_topic
        self.edges = edges_of(graph)
        self.actions = {action.__name__: action for action in actions}
        self.once = rules_in("once", once, '{"refund": "order_id"}')
        self.approvals = rules_in("approvals", approvals, '{"refund": True}')
        self.renamed = rules_in("renamed", renamed, '{"refund": "issue_refund"}')
        self.timeout = duration_in("timeout", timeout)
        self.approval_lifetime = duration_in("approval_lifetime", approval_lifetime)
        self.key_lifetime = duration_in("key_lifetime", key_lifetime)
        listed = {
            "final": names_in("final", final),
            "reads": names_in("reads", reads),
            "effects": names_in("effects", effects),
            "irreversible": names_in("irreversible", irreversible),
        }
        # A read that is not in the graph is no step, and may be taken at any time.
        self.free_reads = [a for a in self.actions if a in listed["reads"] and a not in self.edges]
        check_graph_of(self.edges, [action.__name__ for action in actions], self.free_reads)
        self.schemas = {a: input_schemas(f, hidden=["effect_key"]) for a, f in self.actions.items()}
        check_declarations(self, listed)
        self.keyed = {name for name, action in self.actions.items() if key_parameter(action)}
        self.kinds = {action: self._kind_of(action, listed) for action in self.actions}
        try:
            self.initial = as_state({"stage": "new"} if initial is None else initial)
        except (TypeError, ValueError) as error:
            raise MachineError(f"The initial state must be plain JSON: {error}.") from None
        definition = definition_of(self)  # Now, while the source on disk is the one that runs.
        self.signature = Signature(os_user(), fingerprint(definition), definition)

    def _kind_of(self, action: str, listed: Mapping[str, set[str]]) -> str:
        if action in listed["irreversible"]:
            return "irreversible"
        if action in listed["final"]:
            return "final"
        if action in listed["reads"]:
            return "read"
        looks_like_one = (
            action in self.once or action in self.keyed or is_async(self.actions[action])
        )
        if action in listed["effects"] or looks_like_one:
            return "effect"
        return "plain"

    def actions_of(self, *kinds: str) -> list[str]:
        return [action for action, kind in self.kinds.items() if kind in kinds]

    @property
    def acts(self) -> bool:
        """Whether a call that went to the wrong session could do harm outside the store."""
        return bool(self.approvals or self.actions_of(*EFFECT_KINDS))

    def name_now(self, action: str) -> str:
        """Today's name for an action that an entry names."""
        return self.renamed.get(action) or action

    def names_ever(self, action: str) -> list[str]:
        return [action, *(old for old, new in self.renamed.items() if new == action)]

    def setting(self, suffix: str) -> str:
        """The name of one of this agent's environment variables, such as COFFEE_AGENT_HOME."""
        return f"{self.name.upper().replace('-', '_')}_{suffix}"

    def default_home(self) -> str:
        return os.environ.get(self.setting("HOME")) or f"~/.{self.name}"


# ---- What a state may hold -----------------------------------------------------------------------


def without_merging(pairs: list[tuple[str, Any]]) -> State:
    """JSON's keys are text, so 7 and "7" would become one key, and lose a value."""
    merged: State = {}
    for key, value in pairs:
        if key in merged:
            raise ValueError(f"two keys of one dict are both {key!r:.60} as text. Use text keys")
        merged[key] = value
    return merged


def digits_if_large(digits: str) -> int | str:
    number = int(digits)
    return digits if abs(number) > MAX_INTEGER else number


STRICT_ENCODER = json.JSONEncoder(allow_nan=False, ensure_ascii=False)
STRICT_DECODER = json.JSONDecoder(object_pairs_hook=without_merging)
CLIENT_DECODER = json.JSONDecoder(parse_int=digits_if_large)


def as_state(value: object) -> State:
    """A copy of the value as the ledger will give it back. It raises if JSON cannot hold it."""
    if not isinstance(value, dict):
        got = type(value).__name__
        raise TypeError(f"expected a dict of what changed ({{}} for nothing), got a {got}")
    text = STRICT_ENCODER.encode(value)
    text.encode()  # This refuses a lone surrogate, which no client could be sent.
    state: State = STRICT_DECODER.raw_decode(text)[0]
    level: list[Any] = [state]
    for _ in range(MAX_DEPTH):
        children = (item.values() if type(item) is dict else item for item in level)
        level = [child for items in children for child in items if type(child) in (dict, list)]
        if not level:
            return state
    raise ValueError(f"the state may be nested at most {MAX_DEPTH} deep")


def for_a_client(value: Any, sort_keys: bool = False) -> Any:
    """A copy in which a number that JavaScript would round, such as a 64-bit id, is text."""
    text = sorted_json(value) if sort_keys else json.dumps(value)
    return CLIENT_DECODER.raw_decode(text)[0]


# ---- What the ledger records of a workflow -------------------------------------------------------


def once_name(rule: OnceRule) -> str:
    return rule if isinstance(rule, str) else f"{rule.__name__}()"


def definition_of(machine: Workflow) -> dict[str, Any]:
    """The rules as data, so that they can be audited without the agent."""
    guards = [guard for targets in machine.edges.values() for guard in targets.values()]
    functions = [*machine.actions.values(), *guards, *machine.approvals.values()]
    functions += machine.once.values()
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
        "kinds": dict(machine.kinds),
        "once": {action: once_name(rule) for action, rule in machine.once.items()},
        "renamed": dict(machine.renamed),
        "lifetimes": [
            str(machine.timeout),
            str(machine.approval_lifetime),
            str(machine.key_lifetime),
        ],
        "approvals": {a: rule is True or rule.__name__ for a, rule in machine.approvals.items()},
        "source": "sha256:" + hashlib.sha256(source.encode()).hexdigest(),
    }
