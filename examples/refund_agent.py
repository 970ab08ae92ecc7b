"""Refunds that are paid once, even if the server dies: python refund_agent.py demo

The bank is a mock, so no account is needed. Its log is bank.log beside the store, or the file that
REFUND_AGENT_BANK names. With REFUND_AGENT_DELAY, it answers that many seconds after it has paid.

Part of coffee-agents. SPDX-License-Identifier: Apache-2.0
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

from dict_machine import (
    START,
    CommandError,
    Input,
    Ledger,
    Machine,
    Options,
    Refusal,
    State,
    add_command,
    run,
)

GRAPH = {
    START: ["look_up"],
    "look_up": ["refund", "deny", "look_up"],
    "refund": [],
    "deny": [],
}

ORDERS = {"A-1": 40.00, "A-2": 250.00, "A-3": 99.50}  # What each customer paid.


def look_up(case: State, order_id: Annotated[str, "such as A-1"]) -> State:
    """Find an order, and what was paid for it."""
    order_id = order_id.strip().upper()
    if order_id not in ORDERS:
        raise Refusal(f"There is no such order. The orders are {', '.join(ORDERS)}.")
    return {"stage": "found", "order_id": order_id, "paid": ORDERS[order_id]}


def refund(
    case: State,
    order_id: Annotated[str, Input("the order that was looked up", suggest="order_id")],
    amount: Annotated[float, Input("at most what was paid", minimum=0.01, suggest="paid")],
    *,
    effect_key: str,  # From the gate, not the model. It is the same for every try of this step.
) -> State:
    """Send money back. An order gets one refund, whole or in part."""
    # A Refusal is our word that nothing happened, so each comes before the bank is called.
    if order_id.strip().upper() != case["order_id"]:
        raise Refusal(f"This session has looked up {case['order_id']}.", about="order_id")
    if round(amount, 2) != amount:
        raise Refusal(f"{amount} is not a whole number of cents.", about="amount")
    if amount > case["paid"]:
        raise Refusal(f"{amount:.2f} is too much. The customer paid {case['paid']:.2f}.", "amount")
    refund_id = bank_refund(case["order_id"], amount, key=effect_key)
    return {"stage": "refunded", "refund_id": refund_id}


def deny(case: State, reason: str) -> State:
    """Turn the customer down, and say why."""
    return {"stage": "denied", "reason": reason}


def is_large(case: State, inputs: dict[str, Any]) -> bool:
    """A refund over 100 needs a person."""
    return bool(inputs["amount"] > 100)


MACHINE = Machine(
    "refund-agent",
    GRAPH,
    [look_up, refund, deny],
    once={"refund": "order_id"},  # This makes it an effect, taken at most once for each order.
    approvals={"refund": is_large},
    description="Handle a request for a refund: look up the order, then refund it or deny it.",
)


# ---- The bank: put your payment service in its place ---------------------------------------------


def bank_refund(order_id: str, amount: float, key: str) -> str:
    """Pay, unless this key has been paid already. Either way, return the payment's id."""
    log = Path(os.environ.get("REFUND_AGENT_BANK") or f"{MACHINE.default_home()}/bank.log")
    log = log.expanduser()
    log.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    refund_id = f"re_{key[:8]}"
    with log.open("a", encoding="utf-8") as payments:
        # This needs no lock, because the gate never runs two tries of one step at once.
        if f" key {key}\n" not in log.read_text(encoding="utf-8"):
            payments.write(f"{refund_id} paid {amount:.2f} for {order_id} key {key}\n")
            payments.flush()
            os.fsync(payments.fileno())
    time.sleep(float(os.environ.get("REFUND_AGENT_DELAY") or 0))
    return refund_id


# ---- The demo: a client, and a real server for it to kill ----------------------------------------

# In this version of MCP there is no handshake: each request is a line of JSON that says who asks.
META = {
    "io.modelcontextprotocol/protocolVersion": "2026-07-28",
    "io.modelcontextprotocol/clientInfo": {"name": "demo", "version": "1"},
    "io.modelcontextprotocol/clientCapabilities": {},
}
Server = subprocess.Popen[str]


def send(server: Server, session: str | None, action: str, **inputs: Any) -> None:
    print(f"> {action} {json.dumps(inputs)}")
    arguments = {"session": session, "action": action, "inputs": inputs}
    params = {"name": "step", "arguments": arguments, "_meta": META}
    request = {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}
    print(json.dumps(request), file=server.stdin, flush=True)


def step(server: Server, session: str | None, action: str, **inputs: Any) -> str:
    """Take a step, show the reply, and return its session."""
    send(server, session, action, **inputs)
    if not (line := server.stdout and server.stdout.readline()):
        raise CommandError("The server did not answer. Its own message is above.")
    reply = json.loads(line)["result"]["structuredContent"]
    print(f"  {reply.get('error', 'ok')}: {reply.get('message') or json.dumps(reply['state'])}")
    return str(reply["session"])


def serve(home: Path, bank: Path, delay: int) -> Server:
    command = [sys.executable, __file__, "serve", "--home", str(home)]
    env = os.environ | {"REFUND_AGENT_BANK": str(bank), "REFUND_AGENT_DELAY": str(delay)}
    pipe = subprocess.PIPE
    return subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, encoding="utf-8")


def wait_for_payment(bank: Path) -> None:
    deadline = time.monotonic() + 30
    while not (bank.exists() and bank.stat().st_size):
        if time.monotonic() > deadline:
            raise CommandError("The bank was never asked to pay.")
        time.sleep(0.01)


def crash_and_recover(home: Path) -> int:
    bank = home / "bank.log"
    with serve(home, bank, delay=60) as server:
        session = step(server, None, "look_up", order_id="A-1")
        send(server, session, "refund", order_id="A-1", amount=40)
        wait_for_payment(bank)
        server.kill()
    print("  The bank has paid, and has not answered yet. The server is KILLED.")

    with serve(home, bank, delay=0) as server:
        print("\nA new server knows that the money may have moved:")
        step(server, session, "deny", reason="It did not work.")
        print("\nThe same call is safe to repeat, because the bank gets the same key:")
        step(server, session, "refund", order_id="A-1", amount=40)
        print("\nAnother session cannot refund that order again:")
        step(
            server,
            step(server, None, "look_up", order_id="A-1"),
            "refund",
            order_id="A-1",
            amount=40,
        )
        print("\nAnd a refund over 100 waits for a person:")
        step(
            server,
            step(server, None, "look_up", order_id="A-2"),
            "refund",
            order_id="A-2",
            amount=250,
        )

    print("\nWhat the ledger recorded of the first session:", flush=True)
    agent = [sys.executable, __file__, "--home", str(home)]
    failed = subprocess.call([*agent, "sessions", "show", session])
    failed = failed or subprocess.call([*agent, "verify"])
    payments = bank.read_text(encoding="utf-8").splitlines()
    print("\nThe bank's own log:", *payments, f"Payments made: {len(payments)}", sep="\n")
    return 1 if failed or len(payments) != 1 else 0


def demo(ledger: Ledger, options: Options) -> int:
    """Kill the real server in mid-payment, and show that the money moves once."""
    if options.home and any(ledger.path.parent.glob("*")):
        raise CommandError(f"The demo needs an empty folder, and {options.home} is not.")
    with TemporaryDirectory() as scratch:
        return crash_and_recover(ledger.path.parent if options.home else Path(scratch))


if __name__ == "__main__":
    run(MACHINE, commands=lambda commands: add_command(commands, "demo", demo))
