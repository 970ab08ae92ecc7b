"""The refund example's real server, with places at which a test can kill it or fill its disk."""

import os
import resource
import signal
import sys
import threading

from dict_machine import Gate, Machine, run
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


def refund(case, amount: float):
    """With a new key each time, the bank pays as often as it is asked."""
    return refund_agent.refund(case, amount, effect_key=os.urandom(16).hex())


UNKEYED = Machine(
    "refund-agent",
    refund_agent.GRAPH,
    [refund_agent.look_up, refund, refund_agent.deny],
    effects={"refund"},
    irreversible={"refund"},
    once={"refund": "order_id"},
)


def machine_of(keyed):
    return refund_agent.MACHINE if keyed else UNKEYED


class AnyOrder(dict):
    def __contains__(self, order_id):
        return True

    def __missing__(self, order_id):
        return 40.0


def mark_points(reach):
    def around(owner, name, before=None, after=None):
        real = getattr(owner, name)

        def marked(*arguments, **named):
            # Each method gets the action, or a call that names it.
            given = [*arguments, named.get("action")]
            is_refund = owner is refund_agent or "refund" in [
                getattr(value, "action", value) for value in given
            ]
            if before and is_refund:
                reach(before)
            result = real(*arguments, **named)
            if after and is_refund:
                reach(after)
            return result

        setattr(owner, name, marked)

    around(Gate, "_announce", "before the intent", "before the intent commits")
    around(Gate, "_perform", "after the intent", "before the outcome")
    around(refund_agent, "bank_refund", after="during the action")
    around(Gate, "_record", after="before the outcome commits")
    around(Gate, "step", after="before the reply")


def serve(connection, home, keyed, reached, dies_at=None, fuse=0, fills_at=None, room=0, delay=0):
    """Serve on a socket, as if it were stdio. `reached` is shared, and outlives this process."""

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
    mark_points(reach)
    sys.argv = ["refund-agent", "serve", "--home", str(home)]
    run(machine_of(keyed))
