"""The whole idea in one file: an MCP server that lets a model order coffee, but not skip a step.

MCP, the Model Context Protocol, is how a client such as Claude Code gives tools to a model.
The client runs `python tiny_agent.py`, and the two trade lines of JSON on stdin and stdout.
"""

import asyncio
import hashlib
import json
import secrets
import sqlite3
import sys
from contextlib import closing
from typing import Any

from mcp import MCPError, types
from mcp.server import Server
from mcp.server.stdio import stdio_server

Json = dict[str, Any]

# 1. The graph. After each action, it lists the actions that may come next.
GRAPH = {
    "[start]": ["take_order"],
    "take_order": ["add_modifier", "pay", "cancel"],
    "add_modifier": ["add_modifier", "pay", "cancel"],
    "pay": ["fulfill"],
    "fulfill": [],
    "cancel": [],
}
# The inputs that each action needs. An action that is not here takes none.
INPUTS = {"take_order": ["item"], "add_modifier": ["modifier"], "pay": ["amount"]}


class Refusal(Exception):
    """The step is not taken, and the message tells the model why."""


# 2. The actions. Each checks its inputs, and returns what it changes in the order.
def act(order: Json, action: str, inputs: Json) -> Json:
    if action == "take_order":
        if not isinstance(inputs["item"], str) or not inputs["item"].strip():
            raise Refusal("The item must be the name of a drink, such as latte.")
        return {"item": inputs["item"], "total": order["total"] + 5}
    if action == "add_modifier":
        if inputs["modifier"] not in ["extra_shot", "oat_milk", "syrup"]:
            raise Refusal("The modifier must be extra_shot, oat_milk or syrup.")
        return {"modifiers": [*order["modifiers"], inputs["modifier"]], "total": order["total"] + 1}
    if action == "pay":
        amount = inputs["amount"]
        if type(amount) not in [int, float] or not order["total"] <= amount <= 1000:
            raise Refusal(f"The amount must be a number from {order['total']} to 1000.")
        return {"paid_amount": amount, "change": round(amount - order["total"], 2)}
    return {}  # Any other action only moves the order along the graph.


# 3. The ledger. Each entry holds the hash of the one before it, so an edit breaks the chain.
def open_ledger() -> sqlite3.Connection:
    db = sqlite3.connect("tiny_agent.sqlite3", timeout=30)
    db.execute("BEGIN IMMEDIATE")  # Any other process now waits until this one has finished.
    db.execute("CREATE TABLE IF NOT EXISTS entries(seq INTEGER PRIMARY KEY, session, body, hash)")
    db.execute("PRAGMA user_version = 1")  # By this, `coffee-agent verify FILE` knows the format.
    return db


def append(db: sqlite3.Connection, entry: Json) -> None:
    newest = db.execute("SELECT seq, hash FROM entries ORDER BY seq DESC LIMIT 1").fetchone()
    seq, prev = newest or (0, "sha256:" + "0" * 64)
    body = json.dumps(entry | {"seq": seq + 1, "prev": prev}, sort_keys=True, separators=(",", ":"))
    digest = "sha256:" + hashlib.sha256((prev + body).encode()).hexdigest()
    db.execute("INSERT INTO entries VALUES (?, ?, ?, ?)", [seq + 1, entry["session"], body, digest])
    db.commit()


def replay(db: sqlite3.Connection, session: str) -> tuple[str, Json]:
    """A session is one order. Its entries add up to its last action and its state."""
    position = "[start]"
    order = {"modifiers": [], "total": 0}
    for (body,) in db.execute("SELECT body FROM entries WHERE session = ? ORDER BY seq", [session]):
        entry = json.loads(body)
        if not entry["refused"]:
            position = entry["action"]
            order.update(entry["changed"])
    return position, order


# 4. The gate. Each call is one try at an action. It is checked, and then recorded even if refused.
def step(db: sqlite3.Connection, action: str, inputs: Json, session: str) -> Json:
    if session and not db.execute("SELECT 1 FROM entries WHERE session = ?", [session]).fetchone():
        error = "There is no such session. Leave it out to start a new order."
        return {"error": error, "valid_next_actions": GRAPH["[start]"]}
    session = session or secrets.token_hex(8)
    position, order = replay(db, session)
    allowed = GRAPH.get(position, [])
    entry: Json = {"session": session, "action": action, "inputs": inputs}
    try:
        if action not in allowed:
            raise Refusal(f"'{action}' is not allowed after {position}.")
        if set(inputs) != set(INPUTS.get(action, [])):
            raise Refusal(f"'{action}' takes exactly these inputs: {INPUTS.get(action, [])}.")
        changed = act(order, action, inputs)
    except Refusal as why:
        append(db, entry | {"refused": True, "message": str(why)})
        return {"session": session, "error": str(why), "valid_next_actions": allowed}
    append(db, entry | {"refused": False, "changed": changed})
    allowed = GRAPH.get(action, [])
    return {"session": session, "state": order | changed, "valid_next_actions": allowed}


# 5. MCP. A client asks which tools there are (tools/list), and then calls one (tools/call).
async def list_tools(context: Any, request: Any) -> types.ListToolsResult:
    arguments = {
        "action": {"type": "string", "enum": [name for name in GRAPH if name != "[start]"]},
        "inputs": {"type": "object", "description": f"By action: {json.dumps(INPUTS)}"},
        "session": {"type": "string", "description": "From the last reply; omit for a new order"},
    }
    schema = {"type": "object", "properties": arguments, "required": ["action"]}
    about = "Take one step of a coffee order. Every reply lists the actions that may come next."
    hints = types.ToolAnnotations(destructive_hint=False, open_world_hint=False)  # It is harmless.
    tool = types.Tool(name="step", description=about, input_schema=schema, annotations=hints)
    return types.ListToolsResult(tools=[tool])


async def call_tool(context: Any, request: types.CallToolRequestParams) -> types.CallToolResult:
    if request.name != "step":
        raise MCPError(types.INVALID_PARAMS, "The only tool is step.")
    # The SDK checks no arguments. It even lets NaN through, which is not JSON: read that as null.
    arguments = json.loads(json.dumps(request.arguments or {}), parse_constant=lambda _: None)
    action = arguments.get("action")
    inputs = arguments.get("inputs") or {}
    session = arguments.get("session") or ""
    if not (isinstance(action, str) and isinstance(inputs, dict) and isinstance(session, str)):
        raise MCPError(types.INVALID_PARAMS, "action and session are text; inputs is an object.")
    with closing(open_ledger()) as db:
        reply = step(db, action, inputs, session)
    # Some clients show the model the text, and others the structured content.
    text = types.TextContent(type="text", text=json.dumps(reply))
    return types.CallToolResult(content=[text], structured_content=reply)


async def main() -> None:
    if sys.stdin.isatty():
        sys.exit("A client starts this server, and sends it JSON. Try the workshop's client.py.")
    server = Server("tiny-agent", on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as (reader, writer):
        await server.run(reader, writer, server.create_initialization_options())


if __name__ == "__main__":
    asyncio.run(main())

# This file leaves out what real money needs. If it crashes after `pay` has charged a card and
# before the commit, it forgets the payment: dict_machine/gate.py records the intent first. The
# library also asks a person for approval (approvals.py), checks inputs by their types (inputs.py),
# refuses to act on an edited entry (ledger.py), and serves many clients over HTTP (serving/).
