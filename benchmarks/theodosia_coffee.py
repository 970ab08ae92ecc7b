"""The coffee graph on Theodosia 0.9.0, to compare with. It runs in that package's environment."""

import sys

import theodosia
from burr.core import ApplicationBuilder, Condition, State, action


@action(reads=[], writes=["stage", "item", "qty", "modifiers", "total"])
def take_order(state: State, item: str, qty: int = 1) -> State:
    return state.update(stage="ordered", item=item, qty=qty, modifiers=[], total=5.0 * qty)


@action(reads=["modifiers", "total"], writes=["modifiers", "total"])
def add_modifier(state: State, modifier: str) -> State:
    return state.update(modifiers=[*state["modifiers"], modifier], total=state["total"] + 1)


@action(reads=["total"], writes=["stage", "paid_amount", "change"])
def pay(state: State, amount: float) -> State:
    return state.update(stage="paid", paid_amount=amount, change=amount - state["total"])


@action(reads=[], writes=["stage"])
def fulfill(state: State) -> State:
    return state.update(stage="fulfilled")


@action(reads=[], writes=["stage"])
def cancel(state: State) -> State:
    return state.update(stage="cancelled")


def application():
    ordered = Condition.expr("stage == 'ordered'")
    edges = [
        (source, target, ordered)
        for source in ("take_order", "add_modifier")
        for target in ("add_modifier", "pay", "cancel")
    ]
    return (
        ApplicationBuilder()
        .with_actions(take_order, add_modifier, pay, fulfill, cancel)
        .with_transitions(*edges, ("pay", "fulfill"))
        .with_tracker(theodosia.tracker("coffee"))
        .with_state(stage="new")
        .with_entrypoint("take_order")
        .build()
    )


sys.exit(theodosia.run_cli(theodosia.build_cli("coffee", application=application)))
