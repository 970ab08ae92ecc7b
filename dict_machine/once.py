"""`once`: an action is taken at most once for each value of a key, in the whole store.

Its steps and intents bear a mark, a hash of that value, which the ledger indexes and never erases.
"""

from collections.abc import Mapping
from typing import Any

from dict_machine.errors import excerpt, refusal
from dict_machine.machine import State, Workflow
from dict_machine.session import load
from ledger import Ledger, applied, brief, digest, trusted


def mark_of(action: str, key: str, state: State, inputs: Mapping[str, Any]) -> str | None:
    value = state[key] if state.get(key) is not None else inputs.get(key)
    return None if value is None else f"{key}:{digest([action, value])}"


def mark_older_steps(ledger: Ledger, action: str, key: str) -> None:
    """Steps from before `once` was declared count too. Each gets an entry that bears its mark."""
    for step in map(trusted, ledger.matching("action", action, newest=True)):
        if "changed" not in step:
            continue
        if str(step.get("once")).startswith(f"{key}:") or not step["session"]:
            return
        earlier = [entry for entry in ledger.history(step["session"]) if entry["seq"] < step["seq"]]
        state = applied(map(trusted, earlier), step.get("initial") or {})
        if mark := mark_of(action, key, state, step["inputs"]):
            if any(note.get("marks") == step["seq"] for note in ledger.matching("once", mark)):
                return  # All that are older were marked along with it.
            ledger.append(None, "mark_once", {"seq": step["seq"]}, once=mark, marks=step["seq"])


def check_once(
    machine: Workflow, ledger: Ledger, action: str, state: State, inputs: Mapping[str, Any]
) -> str | None:
    """The mark for this call, if its action needs one; or a refusal, if the mark is taken."""
    if (key := machine.once.get(action)) is None:
        return None
    if (mark := mark_of(action, key, state, inputs)) is None:
        why = f"'{action}' is taken once for each '{key}', but the state has none."
        raise refusal("action_error", why, error_type="KeyError", error_message=why)
    mark_older_steps(ledger, action, key)
    if (earlier := ledger.find("once", mark, newest=True)) is None:
        return mark
    seq, how = trusted(earlier).get("marks", earlier["seq"]), "was accepted"
    if earlier.get("phase") == "intent":
        holder = load(machine, ledger, earlier["session"])
        if not holder.intent or holder.intent["seq"] != seq:
            return mark  # Nothing came of it.
        if holder.status not in ("running", "in_doubt"):
            return mark
        how = "is running" if holder.running else "is in doubt"
    value = brief(excerpt(state.get(key) or inputs.get(key)))
    where = f"at seq {seq}" + (f", in session {earlier['session']}" if earlier["session"] else "")
    message = f"'{action}' for {key} {value} {how} {where}. It is taken only once."
    raise refusal("already_done", message, earlier_seq=seq)
