"""A machine in words and pictures: its drawings, and all the text that a model reads of it."""

import inspect
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from dict_machine.gate import Gate
from dict_machine.inputs import Schema, bounds_text, json_rules, required_inputs
from dict_machine.machine import EFFECT_KINDS, STANDING_KINDS, Machine, Reply, once_name
from dict_machine.schemas import for_any_client, input_schemas, object_inputs, shown_schema
from dict_machine.text import mermaid_text
from ledger import START

VERSION = "0.4.0"
GATE_TOOLS = ("step", "get_session", "reset_session", "fork_at")

Step = tuple[str, dict[str, Any]]  # an action and its inputs


class Agent(NamedTuple):
    """A machine, with what its author gave `run` beside it."""

    machine: Machine
    file: Path
    demo: Sequence[Step]
    tools: dict[str, Callable[..., Reply]]
    prompts: dict[str, Callable[[], str]]


Tool = TypeVar("Tool", bound=Callable[..., Reply])

# What clients are told. They may ask their user before any call that is not harmless.
HARMLESS = {"readOnlyHint": False, "destructiveHint": False, "openWorldHint": False}
MAY_DO_ANYTHING = {"readOnlyHint": False, "destructiveHint": True, "openWorldHint": True}
LOOKS_AT_THE_WORLD = {"readOnlyHint": True, "destructiveHint": False, "openWorldHint": True}


def harmless(tool: Tool) -> Tool:
    """Tell clients that a tool touches only this agent's store, and destroys nothing there."""
    vars(tool)["annotations"] = HARMLESS
    return tool


def read_only(tool: Tool) -> Tool:
    """Tell clients that a tool changes nothing, although it may look at the world."""
    vars(tool)["annotations"] = LOOKS_AT_THE_WORLD
    return tool


# ---- Drawing the graph ---------------------------------------------------------------------------

SHARE_A_LINE_AT = 4  # actions with the same edges
MERMAID_WORDS = "as|class|classdef|click|default|direction|end|hide|href|note|scale|state|style"


def declared(machine: Machine, action: str) -> str:
    """What the machine declares of an action, beyond its edges."""
    rule, words = machine.approvals.get(action), []
    if action in machine.free_reads:
        words.append("read, at any time")
    elif machine.kinds[action] == "irreversible":
        words.append("irreversible effect")
    elif machine.kinds[action] != "plain":
        words.append(machine.kinds[action])
    if action in machine.once:
        words.append(f"once for each {once_name(machine.once[action])}")
    if rule:
        words.append("needs approval" + ("" if rule is True else f" if {rule.__name__}"))
    return ", ".join(words)


def declarations(machine: Machine) -> dict[str, str]:
    return {action: words for action in machine.actions if (words := declared(machine, action))}


def graph_text(machine: Machine) -> str:
    notes = [f"{action}: {words}" for action, words in declarations(machine).items()]
    return "\n".join([edges_text(machine), *notes])


def edges_text(machine: Machine) -> str:
    """A line for each action. Where many lead to the same ones, they share a line."""
    lines, all_targets = [], list(machine.edges.values())
    for source, targets in machine.edges.items():
        ways = [f"{to} (if {guard.__name__})" if guard else to for to, guard in targets.items()]
        if ways and all_targets.count(targets) >= SHARE_A_LINE_AT:
            source = ", ".join(name for name, its in machine.edges.items() if its == targets)
            ways.sort()  # So that each of them gives the very same line.
        lines.append(f"{source} -> {', '.join(ways)}" if ways else f"{source}: terminal")
    return "\n".join(dict.fromkeys(lines))


def graph_mermaid(machine: Machine) -> str:
    lines, ids = ["stateDiagram-v2"], {START: "[*]"}
    for number, name in enumerate(machine.actions):
        if name.isascii() and not re.fullmatch(MERMAID_WORDS, name.lower()):
            ids[name] = name
            if name in machine.free_reads:  # No edge mentions it.
                lines.append(f"    {name}")
        else:
            ids[name] = f"action__{number}"
            lines.append(f'    state "{mermaid_text(name)}" as {ids[name]}')
    for source, targets in machine.edges.items():
        for target, guard in targets.items():
            label = f": if {mermaid_text(guard.__name__)}" if guard else ""
            lines.append(f"    {ids[source]} --> {ids[target]}{label}")
        if not targets and source != START:
            lines.append(f"    {ids[source]} --> [*]")
    for action, words in declarations(machine).items():
        lines.append(f"    note right of {ids[action]}: {mermaid_text(words.replace(',', '.'))}")
    return "\n".join(lines)


def graph_dot(machine: Machine) -> str:
    lines = [f'digraph "{machine.name}" {{', f'    "{START}" [shape=point];']
    for source, targets in machine.edges.items():
        for target, guard in targets.items():
            label = f' [label="if {guard.__name__}"]' if guard else ""
            lines.append(f'    "{source}" -> "{target}"{label};')
        if not targets:
            lines.append(f'    "{source}" [peripheries=2];')
    for action, words in declarations(machine).items():
        lines.append(f'    "{action}" [xlabel={json.dumps(words, ensure_ascii=False)}];')
    return "\n".join([*lines, "}"])


def graph_json(machine: Machine) -> str:
    actions = [
        {
            "name": name,
            "description": inspect.getdoc(machine.actions[name]) or "",
            "required_inputs": required_inputs(schemas),
            "optional_inputs": [key for key in schemas if key not in required_inputs(schemas)],
            "inputs": {key: shown_schema(schema) for key, schema in schemas.items()},
            "kind": machine.kinds[name],
            "irreversible": machine.kinds[name] in STANDING_KINDS,
            "effect": machine.kinds[name] in EFFECT_KINDS,
            "once": machine.signature.definition["once"].get(name),
            "approval": machine.signature.definition["approvals"].get(name),
            "terminal": machine.edges.get(name) == {},
        }
        for name, schemas in machine.schemas.items()
    ]
    transitions = [
        {"from": source, "to": target, "condition": guard.__name__ if guard else None}
        for source in machine.actions
        for target, guard in machine.edges.get(source, {}).items()
    ]
    first = list(machine.edges[START])
    about = {"name": machine.name, "entrypoint": next(iter(first), None), "first_actions": first}
    return json.dumps(about | {"actions": actions, "transitions": transitions})


DRAWINGS = {
    "graph": (graph_json, "application/json", "The actions, their inputs and the edges."),
    "graph/mermaid": (graph_mermaid, "text/plain", "The graph in Mermaid."),
    "graph/dot": (graph_dot, "text/vnd.graphviz", "The graph in Graphviz's DOT."),
}


# ---- What the model reads ------------------------------------------------------------------------
#
# Clients drop or reject much of JSON Schema, so the schemas are plain and the limits are in words.


def instructions(machine: Machine, per_action: bool) -> str:
    call = "Each action is a tool" if per_action else "Call step with one action and its inputs"
    firsts = " or ".join([*machine.edges[START], *machine.free_reads])
    lines = [
        machine.description,
        "This server enforces a workflow, and records every attempt.",
        f"1. {call}. The first action is {firsts}, with no session.",
        "2. Each reply gives a session and valid_next_actions. Pass that session to every later"
        " call that takes one, and choose from those actions, until none is left.",
        "3. After a reply with an error, read its message, and do as its next_hint says.",
        "4. get_session finds or resumes a session, reset_session starts a new one, and fork_at"
        " goes back to an earlier step.",
    ]
    return "\n".join(lines).strip()


def type_text(schema: Schema) -> str:
    if "enum" in schema:
        return "|".join(map(str, schema["enum"]))
    if "const" in schema:
        return json.dumps(schema["const"], ensure_ascii=False)
    kind = schema.get("type", "any JSON")
    if "properties" in schema:
        fields = object_inputs(schema).items()
        kind = "{" + "; ".join(f"{name}: {input_text(field)}" for name, field in fields) + "}"
    elif "anyOf" in schema:
        kind = " or ".join(map(type_text, schema["anyOf"]))
    elif isinstance(schema.get("additionalProperties"), dict):
        kind = f"object of {type_text(schema['additionalProperties'])}"
    elif "items" in schema:
        kind = f"list of {type_text(schema['items'])}"
    pattern = f"matching {schema['pattern']}" if "pattern" in schema else ""
    return ", ".join(filter(None, [kind, bounds_text(schema), pattern]))


def input_text(schema: Schema) -> str:
    shown = shown_schema(schema)
    words = type_text(shown)
    if "default" in shown:
        words += f", default {json.dumps(shown['default'])}"
    elif "optional" in shown:
        words += ", optional"
    if "description" in shown:
        words += f" - {' '.join(shown['description'].split())}"
    return words


def signature_text(machine: Machine, action: str) -> str:
    inputs = (f"{name}: {input_text(schema)}" for name, schema in machine.schemas[action].items())
    return f"{action}({'; '.join(inputs)})"


def action_text(machine: Machine, action: str) -> str:
    about = (inspect.getdoc(machine.actions[action]) or "").split()
    if words := declared(machine, action):
        about.append(f"({words})")
    return " ".join(about)


def tool_schema(schema: Schema) -> Schema:
    """An input's schema for the list of tools. Its description says all of it again, in words."""
    shown = for_any_client(json_rules(schema))
    if "json" not in schema:
        shown.pop("default", None)
    return shown | {"description": input_text(schema)}


def tool_entry(
    name: str, about: str | None, properties: Schema, required: Sequence[str], hints: Schema
) -> dict[str, Any]:
    return {
        "name": name,
        "description": about or "",
        "inputSchema": {"type": "object", "properties": properties, "required": list(required)},
        "annotations": hints,
    }


def function_tool(
    name: str, about: str | None, schemas: dict[str, Schema], more: Schema, hints: Schema
) -> dict[str, Any]:
    properties = {key: tool_schema(schema) for key, schema in schemas.items()}
    return tool_entry(name, about, properties | more, required_inputs(schemas), hints)


def tool_annotations(machine: Machine, actions: Sequence[str]) -> Schema:
    """What is true of a tool that may take any of these actions."""
    kinds = {machine.kinds[action] for action in actions}
    return {
        "readOnlyHint": all(action in machine.free_reads for action in actions),
        "destructiveHint": "irreversible" in kinds,
        "openWorldHint": bool(kinds & {"read", *EFFECT_KINDS}),
    }


def step_tool(machine: Machine, session: Schema) -> dict[str, Any]:
    about = [
        "Take one step of the workflow. A step that is not allowed now is refused, and the reply"
        " says what is. The actions:",
        *(f"- {signature_text(machine, a)} {action_text(machine, a)}" for a in machine.actions),
        "Their order:",
        edges_text(machine),
    ]
    inputs = {"description": "The action's inputs, by name.", "additionalProperties": True}
    properties = {
        "action": {"type": "string", "enum": list(machine.actions)},
        "inputs": {"type": "object", **inputs},
        **session,
    }
    hints = tool_annotations(machine, list(machine.actions))
    return tool_entry("step", "\n".join(about), properties, ["action"], hints)


def action_tool(machine: Machine, action: str, session: Schema) -> dict[str, Any]:
    about = action_text(machine, action)
    before = [source for source, targets in machine.edges.items() if action in targets]
    if 0 < len(before) < len(machine.edges):
        when = " or ".join("first" if source == START else f"after {source}" for source in before)
        about = f"{about} It comes {when}.".strip()
    hints = tool_annotations(machine, [action])
    return function_tool(action, about, machine.schemas[action], session, hints)


def own_tool(name: str, tool: Callable[..., Reply]) -> dict[str, Any]:
    hints = getattr(tool, "annotations", MAY_DO_ANYTHING)
    return function_tool(name, inspect.getdoc(tool), input_schemas(tool), {}, hints)


def tool_list(agent: Agent, per_action: bool, keeps_session: bool) -> list[dict[str, Any]]:
    machine = agent.machine
    session = {"session": {"type": "string", "description": "The session of an earlier reply."}}
    seq = {"sequence_id": {"type": "integer", "description": "The seq of an accepted step."}}
    offered = {} if keeps_session else session  # Offered one, a weak model makes it up.
    actions = [action_tool(machine, action, offered) for action in machine.actions]
    only_looks = HARMLESS | {"readOnlyHint": True}
    return [
        *(actions if per_action else [step_tool(machine, session)]),
        tool_entry("get_session", Gate.get_session.__doc__, session, [], only_looks),
        tool_entry("reset_session", Gate.reset_session.__doc__, offered, [], HARMLESS),
        tool_entry("fork_at", Gate.fork_at.__doc__, seq | session, ["sequence_id"], HARMLESS),
        *(own_tool(name, tool) for name, tool in agent.tools.items()),
    ]
