"""A real refund server, with places at which a test can kill it or fill its disk."""

import os
import resource
import signal
import sys
import threading

from dict_machine import Gate, Ledger, Machine, run
from examples import refund_agent

# The way of one refund, in order.
POINTS = [
    "before the intent",
    "before the intent commits",
    "after the intent",
    "during the action",  # The bank has paid, and its answer has not arrived.
    "before the outcome",
    "before the outcome commits",
    "before the reply",
]


def reach(point):
    """A doomed server puts its own fate in the place of this."""


def keyed(case, order_id: str, amount: float, *, effect_key: str):
    reach("after the intent")
    changes = refund_agent.refund(case, order_id, amount, effect_key=effect_key)
    reach("before the outcome")
    return changes


def unkeyed(case, order_id: str, amount: float):
    """With a new key each time, the bank pays as often as it is asked."""
    return keyed(case, order_id, amount, effect_key=os.urandom(16).hex())


async def awaited(case, order_id: str, amount: float):
    return unkeyed(case, order_id, amount)


def refunding(refund, **declared):
    refund.__name__ = "refund"
    actions = [refund_agent.look_up, refund, refund_agent.deny]
    return Machine("refund-agent", refund_agent.GRAPH, actions, **declared)


# Each way in which an author can say that an action is an effect.
WAYS = {
    "irreversible": refunding(unkeyed, irreversible={"refund"}),
    "effects": refunding(unkeyed, effects={"refund"}),
    "once": refunding(unkeyed, once={"refund": "order_id"}),
    "effect_key": refunding(keyed),
    "async": refunding(awaited),
    "four_arguments": refunding(
        keyed,
        effects={"refund"},
        irreversible={"refund"},
        once={"refund": "order_id"},
        approvals={"refund": refund_agent.is_large},
    ),
}


class AnyOrder(dict):
    def __contains__(self, order_id):
        return True

    def __missing__(self, order_id):
        return 40.0


def mark_points():
    """Only public names are wrapped, so that the gate's insides can change."""
    append, step, bank_refund = Ledger.append, Gate.step, refund_agent.bank_refund

    def marked_append(ledger, session, action, inputs, *more, **details):
        is_intent = details.get("phase") == "intent"
        if is_intent:
            reach("before the intent")
        entry = append(ledger, session, action, inputs, *more, **details)
        if is_intent:
            reach("before the intent commits")
        elif action == "refund" and entry["kind"] == "step":
            reach("before the outcome commits")
        return entry

    def marked_step(gate, /, action, *more, **named):
        reply = step(gate, action, *more, **named)
        if action == "refund":
            reach("before the reply")
        return reply

    def marked_bank_refund(*arguments, **named):
        refund_id = bank_refund(*arguments, **named)
        reach("during the action")
        return refund_id

    Ledger.append, Gate.step = marked_append, marked_step
    refund_agent.bank_refund = marked_bank_refund


def serve(connection, home, way, reached, dies_at=None, fuse=0, fills_at=None, room=0, delay=0):
    """Serve on a socket, as if it were stdio. `reached` is shared, and outlives this process."""
    global reach

    def reach(point):
        reached.value = POINTS.index(point)
        if point == dies_at and fuse:
            threading.Timer(fuse, os.kill, [os.getpid(), signal.SIGKILL]).start()
        elif point == dies_at:
            os.kill(os.getpid(), signal.SIGKILL)
        if point == fills_at:
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    for stream in 0, 1:
        os.dup2(connection.fileno(), stream)
    sys.stdout = os.fdopen(1, "w", closefd=False)
    os.environ.update(REFUND_AGENT_BANK=str(home / "bank.log"), REFUND_AGENT_DELAY=str(delay))
    refund_agent.ORDERS = AnyOrder()
    mark_points()
    sys.argv = ["refund-agent", "serve", "--home", str(home)]
    run(WAYS[way])
