"""`once`: an action is taken at most once for each value of a key, in the whole store.

Its steps and intents bear a mark, a hash of that value, which the ledger indexes and never erases.
"""

from collections.abc import Mapping
from typing import Any

from dict_machine.errors import excerpt, refusal
from dict_machine.machine import State, Workflow
from dict_machine.session import load
from ledger import Entry, Ledger, applied, brief, digest, trusted


def value_of(key: str, state: State, inputs: Mapping[str, Any]) -> Any:
    """If the action takes an input of that name, that is what it will act on."""
    return state.get(key) if inputs.get(key) is None else inputs[key]


def mark_of(action: str, key: str, state: State, inputs: Mapping[str, Any]) -> str | None:
    value = value_of(key, state, inputs)
    return None if value is None else f"{key}:{digest([action, value])}"


def claim_of(machine: Workflow, ledger: Ledger, entry: Entry) -> str | None:
    """How an entry keeps others from taking its action, if it does."""
    if "changed" in entry:
        return "was accepted"
    if entry.get("phase") == "intent":
        holder = load(machine, ledger, entry["session"])
        if holder.intent and holder.intent["seq"] == entry["seq"]:
            return {"running": "is running", "in_doubt": "is in doubt"}.get(holder.status)
    return None


def mark_older_entries(machine: Workflow, ledger: Ledger, action: str, key: str) -> None:
    """What was done before `once` was declared counts too. Each gets a note that bears its mark."""
    seen = ledger.memo().get(("once", action, key), 0)  # Up to here, it has been done already.
    for entry in map(trusted, ledger.matching("action", action, seen, newest=True)):
        is_marked = str(entry.get("once")).startswith(f"{key}:")
        if is_marked and "intent" not in entry:
            return  # This was done for all that are older, when that one was admitted.
        if is_marked or not (entry["session"] and claim_of(machine, ledger, entry)):
            continue
        before = [e for e in ledger.history(entry["session"]) if e["seq"] < entry["seq"]]
        state = applied(map(trusted, before), entry.get("initial") or {})
        if mark := mark_of(action, key, state, entry["inputs"]):
            if any(note.get("marks") == entry["seq"] for note in ledger.matching("once", mark)):
                return  # All that are older were marked along with it.
            ledger.append(None, "mark_once", {"seq": entry["seq"]}, once=mark, marks=entry["seq"])


def check_once(
    machine: Workflow, ledger: Ledger, action: str, state: State, inputs: Mapping[str, Any]
) -> str | None:
    """The mark for this call, if its action needs one; or a refusal, if the mark is taken."""
    if (key := machine.once.get(action)) is None:
        return None
    if (mark := mark_of(action, key, state, inputs)) is None:
        why = f"'{action}' is taken once for each '{key}', but the state has none."
        raise refusal("action_error", why, error_type="KeyError", error_message=why)
    mark_older_entries(machine, ledger, action, key)
    ledger.memo()["once", action, key] = max([0, *(entry["seq"] for entry in ledger.newest())])
    for marked in map(trusted, ledger.matching("once", mark, newest=True)):
        earlier = trusted(ledger.entry(marked["marks"]) or marked) if "marks" in marked else marked
        if claim := claim_of(machine, ledger, earlier):
            value, seq = brief(excerpt(value_of(key, state, inputs))), earlier["seq"]
            where = f"at seq {seq}, in session {earlier['session']}"
            message = f"'{action}' for {key} {value} {claim} {where}. It is taken only once."
            raise refusal("already_done", message, earlier_seq=seq)
    return mark
