"""An agent that follows the docs of release aa8cf74. Never edit it to pass."""

from dict_machine import START, Machine, Refusal, State, run

GRAPH = {
    START: ["look_up"],
    "look_up": ["refund", "search", "stamp", "look_up"],
    "search": ["look_up"],
    "refund": [],
    "stamp": [],
}
BANK = {"is down": False, "keys": []}


def look_up(case: State, order_id: str) -> State:
    """Find an order."""
    return {"stage": "found", "order_id": order_id}


def search(case: State) -> State:
    """Ask the warehouse, which is slow."""
    if BANK["is down"]:
        raise TimeoutError("no answer")
    return {"stage": "searched"}


def stamp(case: State) -> State:
    """Mark the order as seen."""
    return {"stage": "stamped"}


def refund(case: State, amount: float, *, effect_key: str) -> State:
    """Send money back."""
    if amount > 1000:
        raise Refusal("That is too much.")
    BANK["keys"].append(effect_key)
    if BANK["is down"]:
        raise TimeoutError("no answer")
    return {"stage": "refunded"}


def is_large(case: State, inputs: State) -> bool:
    return bool(inputs["amount"] > 100)


MACHINE = Machine(
    "desk-agent",
    GRAPH,
    [look_up, search, stamp, refund],
    effects={"refund", "search"},
    irreversible={"refund", "stamp"},
    once={"refund": "order_id"},
    approvals={"refund": is_large},
)

if __name__ == "__main__":
    run(MACHINE)
