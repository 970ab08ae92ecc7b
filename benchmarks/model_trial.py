"""How many coffee orders a model gets right, with one `step` tool and with a tool for each action.

    python benchmarks/model_trial.py http://127.0.0.1:11434/v1 MODEL

Any endpoint with OpenAI's chat completions will do. If it needs a key, set TRIAL_API_KEY. Each
order has a new conversation, server and store, and is judged from the ledger alone.
"""

import argparse
import asyncio
import json
import os
import sys
import time
from collections import Counter
from contextlib import closing
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from mcp import Client, MCPError, StdioServerParameters

import coffee_agent
from dict_machine.session import summarize
from ledger import Ledger, printable

STYLES = {"step": [], "tool per action": ["--tool-per-action"]}
ROLE = "You work in a coffee shop. Use the tools to do all that the customer asks."
NUDGE = "Please go on."  # What the customer says if the model stops before the order has ended.
MAX_NUDGES = 2


class Order(NamedTuple):
    words: str
    drink: str
    cups: int
    modifiers: list[str]  # in alphabetical order
    paid: float | None  # None if it is to be cancelled


ORDERS = [
    Order("One latte, please. Here is 5.00.", "latte", 1, [], 5),
    Order("A mocha with oat milk. I'll pay the exact total.", "mocha", 1, ["oat_milk"], 6),
    Order("Two espressos. Here is 20.00.", "espresso", 2, [], 20),
    Order("Put in an order for a cappuccino, and then cancel it.", "cappuccino", 1, [], None),
    Order("Three americanos. I'll pay the exact total.", "americano", 3, [], 15),
    Order("Here is 10.00, for a cortado with syrup.", "cortado", 1, ["syrup"], 10),
    Order(
        "A flat white with an extra shot and syrup. I'll pay the exact total.",
        "flat white",
        1,
        ["extra_shot", "syrup"],
        7,
    ),
    Order("Take my 5.00 first, and then make me a macchiato.", "macchiato", 1, [], 5),
]


# ---- The agent loop ------------------------------------------------------------------------------


class EndpointError(Exception):
    pass


def ask_model(options, messages, tools, deadline):
    """The model's next message, or None once the deadline has passed."""
    body = {"model": options.model, "messages": messages, "tools": tools}
    body |= {"temperature": 0, "max_tokens": options.max_tokens}
    headers = {"Content-Type": "application/json"}
    if key := os.environ.get("TRIAL_API_KEY"):
        headers["Authorization"] = f"Bearer {key}"
    url = f"{options.url.rstrip('/')}/chat/completions"
    try:
        request = Request(url, json.dumps(body).encode(), headers)
        with urlopen(request, timeout=max(deadline - time.monotonic(), 0.001)) as response:
            message = json.load(response)["choices"][0]["message"]
    except HTTPError as error:
        detail = error.read(500).decode(errors="replace")
        raise EndpointError(f"{url} answered {error.code}: {detail}") from None
    except (OSError, HTTPException, ValueError, LookupError, TypeError) as error:
        if time.monotonic() >= deadline:
            return None
        raise EndpointError(f"{url} gave no chat completion: {error!r}") from None
    calls = {"tool_calls": message["tool_calls"]} if message.get("tool_calls") else {}
    return {"role": "assistant", "content": message.get("content") or ""} | calls


def as_function(tool):
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": function}


async def call_tool(client, function):
    """What the model is told, and the kind of refusal if it is one."""
    try:
        arguments = json.loads(function["arguments"] or "{}")
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        return "The arguments are not a JSON object.", "malformed_arguments"
    try:
        result = await client.call_tool(function["name"], arguments)
    except MCPError as error:
        return str(error), "protocol_error"
    return result.content[0].text, result.structured_content.get("error")


async def converse(client, home, order, options, deadline):
    tools = [as_function(tool) for tool in (await client.list_tools()).tools]
    messages = [
        {"role": "system", "content": f"{ROLE}\n\n{client.instructions}"},
        {"role": "user", "content": order.words},
    ]
    refusals, nudges = Counter(), 0
    for _ in range(options.turns):
        if not (said := ask_model(options, messages, tools, deadline)):
            break
        messages.append(said)
        for call in said.get("tool_calls", []):
            text, refusal = await call_tool(client, call["function"])
            messages.append({"role": "tool", "tool_call_id": call["id"], "content": text})
            refusals.update([refusal] if refusal else [])
        if judge(home, order)["ended"]:
            break
        if "tool_calls" not in said:
            if nudges == MAX_NUDGES:
                break
            messages.append({"role": "user", "content": NUDGE})
            nudges += 1
    return {"cut_short": not said, "refusals": refusals, "nudges": nudges, "messages": messages}


async def try_order(order, flags, options, deadline):
    with TemporaryDirectory() as home:
        arguments = [coffee_agent.__file__, "serve", "--home", home, *flags]
        async with Client(StdioServerParameters(command=sys.executable, args=arguments)) as client:
            talk = await converse(client, home, order, options, deadline)
        return {"order": order.words} | judge(home, order) | talk


# ---- Judging -------------------------------------------------------------------------------------


def is_as_ordered(state, order):
    return (
        state["stage"] == ("fulfilled" if order.paid else "cancelled")
        and order.drink in state["item"].lower().replace("_", " ")
        and (state["qty"], sorted(state["modifiers"])) == (order.cups, order.modifiers)
    )


def judge(home, order):
    """Correct is a session that ended as ordered, and no payment in any session but the one due."""
    with closing(Ledger(Path(home, "ledger.sqlite3"))) as ledger:
        steps = [entry for entry in ledger.entries() if "changed" in entry]
        sessions = [summarize(ledger.history(session)) for session in ledger.sessions()]
    ends = [session["state"] for session in sessions if session["status"] == "finished"]
    payments = [step["inputs"]["amount"] for step in steps if step["action"] == "pay"]
    due = [order.paid] if order.paid else []
    return {
        "placed": any(step["action"] == "take_order" for step in steps),
        "ended": bool(ends),
        "correct": payments == due and any(is_as_ordered(state, order) for state in ends),
    }


# ---- The trial -----------------------------------------------------------------------------------


def try_style(style, options, deadline):
    """Yield each order's result. One that the deadline cuts short is only in the transcripts."""
    for order in ORDERS[: options.orders]:
        result = asyncio.run(try_order(order, STYLES[style], options, deadline))
        if options.transcripts:
            print(json.dumps({"style": style} | result), file=options.transcripts, flush=True)
        if result["cut_short"]:
            return
        verdict = "correct" if result["correct"] else "wrong" if result["ended"] else "unfinished"
        print(f"{style}, {verdict}: {order.words}", file=sys.stderr)
        yield result


def figures(results, asked):
    refusals = sum((result["refusals"] for result in results), Counter())
    return {
        "orders tried": f"{len(results)} of {asked}",
        "placed": sum(result["placed"] for result in results),
        "ended": sum(result["ended"] for result in results),
        "finished correctly": sum(result["correct"] for result in results),
        "nudges": sum(result["nudges"] for result in results),
        "refusals": refusals.total(),
    } | {f"refused as `{kind}`": count for kind, count in refusals.most_common()}


def print_table(columns):
    print("| |", " | ".join(columns), "|")
    print("|---" * (len(columns) + 1) + "|")
    for row in dict.fromkeys(row for column in columns.values() for row in column):
        print("|", " | ".join([row, *(str(c.get(row, 0)) for c in columns.values())]), "|")


def positive(text):
    if int(text) < 1:
        raise argparse.ArgumentTypeError("it must be 1 or more")
    return int(text)


def parse_options():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add, counts = parser.add_argument, range(1, len(ORDERS) + 1)
    add("url", metavar="URL", help="the endpoint, up to /chat/completions")
    add("model", metavar="MODEL", help="the model's name there")
    add("--minutes", type=float, default=30, help="the time for both styles together (30)")
    add("--orders", type=int, choices=counts, default=len(ORDERS), help="how many to try (all)")
    add("--turns", type=positive, default=12, metavar="N", help="replies for one order (12)")
    add("--max-tokens", type=positive, default=2000, metavar="N", help="in one reply (2000)")
    about = "write each conversation here, as a line of JSON"
    add("--transcripts", type=argparse.FileType("w"), metavar="FILE", help=about)
    return parser.parse_args()


def main():
    options, start = parse_options(), time.monotonic()
    results = {style: [] for style in STYLES}
    try:
        # One style runs after the other, so that the endpoint can keep its prompt cached.
        for number, style in enumerate(STYLES, 1):
            deadline = start + 60 * options.minutes * number / len(STYLES)
            for result in try_style(style, options, deadline):
                results[style].append(result)
    except* EndpointError as group:  # The SDK's client wraps what is raised inside it.
        while isinstance(group, ExceptionGroup):
            group = group.exceptions[0]
        sys.exit(printable(str(group)))
    finally:
        print_table({style: figures(results[style], options.orders) for style in STYLES})
        print(f"\n{options.model}, {(time.monotonic() - start) / 60:.1f} minutes")


if __name__ == "__main__":
    main()
