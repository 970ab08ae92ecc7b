"""A coffee order that a model can only take in the right order: python -m coffee_agent demo

The dict is the diagram. Each action gets a copy of the order and returns what changed; its
signature is the schema, and its docstring is what the model reads.

To take it to another project, copy this file, and write the library beside it with
`coffee-agent vendor --library -o dict_machine.py`. The two files need only the mcp package.

Part of coffee-agents. SPDX-License-Identifier: Apache-2.0
"""

from typing import Annotated, Literal

from dict_machine import START, Input, Machine, Refusal, State, run

__all__ = ["MACHINE", "main"]

GRAPH = {
    START: ["take_order"],
    "take_order": ["add_modifier", "pay", "cancel"],
    "add_modifier": ["add_modifier", "pay", "cancel"],
    "pay": ["fulfill"],
    "fulfill": [],
    "cancel": [],
}

CUP_PRICE = 5.00
MODIFIER_PRICE = 1.00
MAX_PAYMENT = 1_000_000_000  # Not in the schema: a weak model pays any maximum that it is shown.


def take_order(
    order: State,
    item: Annotated[str, Input("the drink, such as latte")],
    qty: Annotated[int, Input(minimum=1, maximum=100)] = 1,
) -> State:
    """Start an order, at 5.00 a cup."""
    total = round(CUP_PRICE * qty, 2)  # Or 3 cups at 4.20 would come to 12.600000000000001.
    return {"stage": "ordered", "item": item, "qty": qty, "modifiers": [], "total": total}


def add_modifier(order: State, modifier: Literal["extra_shot", "oat_milk", "syrup"]) -> State:
    """Add one modifier to the order, for 1.00."""
    total = round(order["total"] + MODIFIER_PRICE, 2)
    return {"modifiers": [*order["modifiers"], modifier], "total": total}


def pay(
    order: State, amount: Annotated[float, Input("the order's total, or more", suggest="total")]
) -> State:
    """Pay for the order, in whole cents. Any excess comes back as change."""
    if round(amount, 2) != amount:
        raise Refusal(f"{amount} is not a whole number of cents.")
    if amount > MAX_PAYMENT:
        raise Refusal(f"{amount:.2f} is far too much. The total is {order['total']:.2f}.")
    if amount < order["total"]:
        raise Refusal(f"{amount:.2f} is too little. The total is {order['total']:.2f}.")
    return {"stage": "paid", "paid_amount": amount, "change": round(amount - order["total"], 2)}


def fulfill(order: State) -> State:
    """Hand over the drinks."""
    return {"stage": "fulfilled"}


def cancel(order: State) -> State:
    """Cancel an order that has not been paid."""
    return {"stage": "cancelled"}


MACHINE = Machine(
    "coffee-agent",
    GRAPH,
    [take_order, add_modifier, pay, fulfill, cancel],
    final={"pay", "fulfill", "cancel"},  # No fork may go back past these.
    description="Take a coffee order: the drink, any modifiers, payment, then hand it over.",
)


def main() -> None:
    run(
        MACHINE,
        demo=[
            ("pay", {"amount": 5}),  # Refused: nothing is ordered yet.
            ("take_order", {"item": "latte"}),
            ("add_modifier", {"modifier": "oat_milk"}),
            ("pay", {"amount": 5}),  # Refused: the oat milk costs extra.
            ("pay", {"amount": 10}),
            ("fulfill", {}),
        ],
    )


if __name__ == "__main__":
    main()
