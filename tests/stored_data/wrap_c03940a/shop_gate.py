"""The gate in front of another MCP server. `wrap` wrote this file, and it is yours to edit.

There is one action for each of the server's tools. The rules are at the end.
"""

from typing import Any

from dict_machine import START, Graph, Machine, Output, State, Upstream, run, takes

SERVER = Upstream(
    ["${PYTHON}", "${MOCK}", "${FOLDER}"],
    env=[],  # The names of the environment variables that it gets.
    cwd="/",
    # A fingerprint of each tool, by which `doctor` reports those that are new, gone or changed.
    tools={"list-items": "c22628e1", "put-item": "099c2996", "drop-item": "1a7ffa12"},
)


@takes({"type": "object", "properties": {}, "required": []})
def list_items(state: State, /, **inputs: Any) -> Output:
    """List the items."""
    return SERVER.call("list-items", inputs)


@takes({
    "type": "object",
    "properties": {"name": {"type": "string"}, "then": {"type": "string"}},
    "required": ["name"],
})
def put_item(state: State, /, **inputs: Any) -> Output:
    """Put an item on the shelf."""
    return SERVER.call("put-item", inputs)


@takes({
    "type": "object",
    "properties": {"name": {"type": "string"}, "session_": {"type": "string"}},
    "required": ["name"],
})
def drop_item(state: State, /, **inputs: Any) -> Output:
    """Throw an item away."""
    if "session_" in inputs:  # The name "session" is the gate's own.
        inputs["session"] = inputs.pop("session_")
    return SERVER.call("drop-item", inputs)


# These lists rest on the server's own annotations. Move a tool that is in the wrong one, and take
# out any that the model should not have.
READS = ["list_items"]
EFFECTS = ["put_item"]
IRREVERSIBLE = ["drop_item"]

# The steps may come in any order, and a read that is not in the graph may come at any time.
STEPS = [*EFFECTS, *IRREVERSIBLE]
GRAPH: Graph = {before: STEPS for before in [START, *STEPS]}
# To require an order, list what may follow each step. Here "drop_item" must follow "list_items":
#   OTHERS = [step for step in [*STEPS, "list_items"] if step != "drop_item"]
#   GRAPH = {before: OTHERS for before in [START, *STEPS]}
#   GRAPH = {**GRAPH, "list_items": [*OTHERS, "drop_item"]}

MACHINE = Machine(
    "shop-gate",
    GRAPH,
    [globals()[name] for name in READS + STEPS],
    reads=READS,
    effects=EFFECTS,
    irreversible=IRREVERSIBLE,
    approvals=dict.fromkeys(IRREVERSIBLE, True),
)

if __name__ == "__main__":
    run(MACHINE)
