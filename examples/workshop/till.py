"""A short coffee order on the library, which charges the same card as the tiny agent did."""

import card

from dict_machine import START, Machine, State, run

GRAPH = {
    START: ["take_order"],
    "take_order": ["pay", "cancel"],
    "pay": ["fulfill"],
    "fulfill": [],
    "cancel": [],
}


def take_order(order: State, item: str) -> State:
    """Start an order."""
    return {"stage": "ordered", "item": item}


def pay(order: State, amount: float) -> State:
    """Charge the customer's card."""
    card.charge(amount)
    return {"stage": "paid"}


def fulfill(order: State) -> State:
    """Hand over the drink."""
    return {"stage": "fulfilled"}


def cancel(order: State) -> State:
    """Cancel an order that has not been paid."""
    return {"stage": "cancelled"}


MACHINE = Machine("till", GRAPH, [take_order, pay, fulfill, cancel], effects={"pay"})

if __name__ == "__main__":
    run(MACHINE)
