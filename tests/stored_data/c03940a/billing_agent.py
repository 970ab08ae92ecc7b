"""An agent that follows the docs of release c03940a. Never edit it to pass."""

from dict_machine import START, Machine, State, run

GRAPH = {
    START: ["look_up", "charge", "send"],
    "look_up": ["refund", "look_up"],
    "charge": [],
    "refund": [],
    "send": ["send", "look_up"],
}
BANK = {"is down": False, "calls": []}


def look_up(case: State, order_id: str) -> State:
    """Find an order."""
    return {"stage": "found", "order_id": order_id}


def charge(case: State, invoice: str, amount: float = 100, fee: float = 2) -> State:
    """Take money."""
    BANK["calls"].append(invoice)
    return {"stage": "charged"}


def refund(case: State, amount: float = 250) -> State:
    """Send money back."""
    BANK["calls"].append(case["order_id"])
    return {"stage": "refunded"}


def send(case: State, to: str) -> State:
    """Send a reminder."""
    BANK["calls"].append(to)
    if BANK["is down"]:
        raise TimeoutError("no answer")
    return {}


def invoice_and_sums(case: State, inputs: State) -> list[object]:
    return [inputs["invoice"], inputs["amount"], f"fee {inputs['fee']}"]


MACHINE = Machine(
    "billing-agent",
    GRAPH,
    [look_up, charge, refund, send],
    effects={"refund", "send"},
    once={"charge": invoice_and_sums},
    approvals={"refund": True},
)

if __name__ == "__main__":
    run(MACHINE)
