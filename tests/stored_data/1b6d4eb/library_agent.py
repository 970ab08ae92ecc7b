"""An agent written against release 1b6d4eb, with every public name.

Edit it only to take a step that CHANGELOG.md gives.
"""

from typing import Annotated, Literal

from dict_machine import START, Gate, Graph, Input, Machine, Refusal, Reply, State, run
from ledger import CommandError, Ledger, add_command


def is_back(loan: State) -> bool:
    """The book must be back."""
    return loan["stage"] == "returned"


GRAPH: Graph = {
    START: ["lend"],
    "lend": ["give_back", ("charge", is_back)],
    "give_back": [("charge", is_back)],
    "charge": [],
}


def lend(loan: State, days: Annotated[int, Input("how long", minimum=1, maximum=28)] = 7) -> State:
    """Lend the book."""
    return {"stage": "lent", "days": days}


def give_back(loan: State, condition: Literal["good", "torn"], desk: str = "") -> State:
    """Take it back."""
    return {"stage": "returned", "fee": 9 if condition == "torn" else 0, "desk": desk}


def charge(loan: State, till: str) -> State:
    """Charge the fee."""
    if not loan["fee"]:
        raise Refusal("Nothing is owed.", about="till")
    return {"stage": "charged", "till": till}


def reserve(gate: Gate, title: str) -> Reply:
    """Start a loan."""
    return gate.begin("reserve", {"title": title}, topic=title, state={"title": title})


def hand_over(gate: Gate, session: str) -> Reply:
    """Go on with a colleague's loan."""
    return gate.take_over(session, "hand_over", {})


def on_topic(ledger: Ledger, topic: str) -> Reply:
    return {"shelf": topic[0]}


def greet() -> str:
    """How to begin."""
    return "Reserve a book."


def approve(ledger, options):
    """Note that the accounts are approved."""
    if options.no:
        raise CommandError("Not approved.")
    with ledger.writing():
        ledger.append("books", "audit", {}, changed={"ok": True}, by=["us"], workflow=7)
    print("approved")


MACHINE = Machine(
    "library-agent",
    GRAPH,
    [lend, give_back, charge],
    irreversible={"charge"},
    initial={"stage": "new", "fee": 0},
    description="Lend a book.",
    on_topic=on_topic,
)

if __name__ == "__main__":
    run(
        MACHINE,
        demo=[("lend", {}), ("give_back", {"condition": "torn"}), ("charge", {"till": "a"})],
        tools=[reserve, hand_over],
        prompts=[greet],
        commands=lambda commands: add_command(commands, "approve", approve, "--no"),
    )
