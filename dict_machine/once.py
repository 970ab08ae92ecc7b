"""`once`: an action is taken at most once for each value, in the whole store.

Its steps and intents bear a mark, which is the rule's name and a hash of the action and the value.
The ledger indexes marks, and never erases one.
"""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from dict_machine.errors import Refusal, action_error, agents_code, excerpt, refusal
from dict_machine.machine import OnceRule, State, Workflow, as_state, once_name
from dict_machine.session import Session, load
from ledger import Entry, Ledger, applied, brief, digest, trusted

MARK_DIGITS = 32
DASHES = re.compile("[\u2010-\u2015\u2212]")  # Models and word processors put these for "-".


def check_once(
    ledger: Ledger, session: Session, action: str, inputs: Mapping[str, Any]
) -> str | None:
    """The mark for this call, if its action needs one; or a refusal, if the mark is taken."""
    machine = session.machine
    if action not in machine.once:
        return None
    rule = machine.once[action]
    value = value_of(rule, session.state, inputs)
    if value is None:
        why = f"'{action}' is taken once for each '{once_name(rule)}', but this call has none."
        raise action_error(why, "KeyError")
    check_not_renamed(machine, ledger, action)
    mark_older_entries(machine, ledger, action)
    for earlier, claim in claims_on(machine, ledger, action, value):
        call = f"'{action}' for {once_name(rule)} {brief(excerpt(value))}"
        where = f"at seq {earlier['seq']}"
        if earlier["session"] and not session.owner:  # A named caller sees only its own sessions.
            where += f", in session {earlier['session']}"
        message = f"{call} {claim} {where}. It is taken only once."
        raise refusal("already_done", message, earlier_seq=earlier["seq"])
    return mark_of(rule, action, value)


# ---- Values and marks ----------------------------------------------------------------------------


def value_of(rule: OnceRule, state: State, inputs: Mapping[str, Any]) -> Any:
    """What the call would act on, or None. An input of that name comes before the state."""
    if callable(rule):
        with agents_code(f"The once rule '{rule.__name__}'", inputs):
            return as_state({"value": rule(state, as_state(inputs))})["value"]
    for value in inputs.get(rule), state.get(rule):
        if one_spelling(value) not in (None, ""):
            return value
    return None


def one_spelling(value: Any) -> Any:
    """The same for "A-1", "a-1" and "A-1 ", and for 41, 41.0 and "41"."""
    if isinstance(value, dict):
        return {name: one_spelling(item) for name, item in value.items()}
    if isinstance(value, list):
        return [one_spelling(item) for item in value]
    if value is None:
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = unicodedata.normalize("NFKC", str(value)).casefold()
    visible = "".join(char for char in text if unicodedata.category(char) != "Cf")
    return " ".join(DASHES.sub("-", visible).split())


def mark_named(rule_name: str, action: str, value: Any) -> str:
    compared = value if rule_name.endswith("()") else one_spelling(value)  # A function's is exact.
    return f"{rule_name}={digest([action, compared], MARK_DIGITS)}"


def mark_of(rule: OnceRule, action: str, value: Any) -> str:
    return mark_named(once_name(rule), action, value)


# ---- Who has a mark ------------------------------------------------------------------------------


def claim_of(machine: Workflow, ledger: Ledger, entry: Entry) -> str | None:
    """How an entry keeps others from taking its action, if it does."""
    if entry["kind"] == "step" or entry.get("happened"):
        return "was accepted"
    if entry["kind"] not in ("intent", "contradiction"):
        return None
    holder = load(machine, ledger, entry["session"])
    still_open = [holder.intent, *holder.contradictions]
    if not any(other and other["seq"] == entry["seq"] for other in still_open):
        return None
    if holder.running and entry["kind"] == "intent":
        return "is running"
    return "is in doubt" if holder.is_effect(entry) else None


def bearers_of(ledger: Ledger, mark: str) -> Iterator[Entry]:
    for entry in map(trusted, ledger.matching("once", mark, newest=True)):
        if "marks" in entry:  # It is a note, which bears the mark for an older entry.
            entry = trusted(ledger.entry(entry["marks"]) or entry)
        yield entry


def claims_on(
    machine: Workflow, ledger: Ledger, action: str, value: Any
) -> Iterator[tuple[Entry, str]]:
    """The entries that have taken this action for this value, or may have, and how."""
    mark = mark_of(machine.once[action], action, value)
    bearers = list(bearers_of(ledger, mark))
    # An erased entry has lost its value, and cannot be marked afresh. Its old mark must serve.
    for old_mark in sorted(set(former_marks(machine, ledger, action, value)) - {mark}):
        bearers += [entry for entry in bearers_of(ledger, old_mark) if "erased_by" in entry]
    for entry in bearers:
        claim = claim_of(machine, ledger, entry)
        if claim:
            yield entry, claim


# ---- What was done under earlier versions of the workflow ----------------------------------------


def versions_in(ledger: Ledger) -> list[dict[str, Any]]:
    known = ledger.memo("versions")
    if "all" not in known:
        versions = [found for found in ledger.definitions() if found.get("once")]
        unlike = {digest([v["once"], v["graph"], v.get("renamed")]): v for v in versions}
        known["all"] = list(unlike.values())
    return list(known["all"])


def names_in_store(machine: Workflow, ledger: Ledger, action: str) -> list[str]:
    """Every name that an action has had, by `renamed` as it is today or as it ever was."""
    names = machine.names_ever(action)
    for name in names:  # The list grows as we go.
        for version in versions_in(ledger):
            earlier = {old for old, new in version.get("renamed", {}).items() if new == name}
            names += sorted(earlier - {*names, *machine.actions, *machine.renamed})
    return names


def former_marks(machine: Workflow, ledger: Ledger, action: str, value: Any) -> Iterator[str]:
    for version in versions_in(ledger):
        for name in version["once"].keys() & names_in_store(machine, ledger, action):
            rule_name = version["once"][name]
            if "kinds" in version:
                yield mark_named(rule_name, name, value)
            else:  # Format 2 hashed a value just as it was spelt.
                for spelling in likely_spellings(value):
                    yield f"{rule_name}:{digest([name, spelling], MARK_DIGITS)}"


def likely_spellings(value: Any) -> list[Any]:
    text = one_spelling(value)
    if not isinstance(text, str):
        return [value]
    spellings = [value, str(value).strip(), text, text.upper(), text.title()]
    if text.isascii() and text.isdigit() and len(text) < 100:
        spellings += [int(text), float(text)]
    return spellings


def check_not_renamed(machine: Workflow, ledger: Ledger, action: str) -> None:
    """A `once` action that turns up as another goes may be the same one, under a new name."""
    versions = versions_in(ledger)
    ever_once = {name for version in versions for name in version["once"]}
    names = set(names_in_store(machine, ledger, action))
    for gone in sorted(ever_once - {*names, *machine.actions, *machine.renamed}):
        if any(gone in v["graph"] and names & v["graph"].keys() for v in versions):
            continue  # They have stood side by side, so they are two actions.
        if was_taken(machine, ledger, [gone]) and not was_taken(machine, ledger, names):
            raise action_error(
                f"This store has `once` marks of '{gone}', which is gone, and '{action}' is new to"
                f' it. If that is its new name, give the Machine renamed={{"{gone}": "{action}"}}.'
                f' If not, give it renamed={{"{gone}": None}}.',
                "MachineError",
            )


def was_taken(machine: Workflow, ledger: Ledger, names: Iterable[str]) -> bool:
    entries = (entry for name in names for entry in ledger.matching("action", name))
    return any(claim_of(machine, ledger, trusted(entry)) for entry in entries)


def mark_older_entries(machine: Workflow, ledger: Ledger, action: str) -> None:
    """What was done before today's rule counts too. Each such entry gets a note with its mark."""
    prefix = once_name(machine.once[action]) + "="
    marked_up_to = ledger.memo("marked up to")
    for name in names_in_store(machine, ledger, action):
        after = marked_up_to.get((name, action, prefix), 0)
        for entry in map(trusted, ledger.matching("action", name, after, newest=True)):
            is_marked = name == action and str(entry.get("once")).startswith(prefix)
            if is_marked and "intent" not in entry:
                break  # This was done for all that are older, when that one was admitted.
            if is_marked or not claim_of(machine, ledger, entry):
                continue
            if not mark_afresh(machine, ledger, action, entry):
                break  # All that are older were marked along with it.
        marked_up_to[name, action, prefix] = ledger.newest_seq()


def mark_afresh(machine: Workflow, ledger: Ledger, action: str, entry: Entry) -> bool:
    """Append a note with an entry's mark, if it lacks that. False if it has such a note already."""
    rule = machine.once[action]
    history = ledger.history(entry["session"]) if entry["session"] else []
    last = entry.get("began_after", entry["seq"] - 1)  # A late outcome is about an earlier state.
    before = [trusted(earlier) for earlier in history if earlier["seq"] <= last]
    state = applied(before, machine.initial | (history or [entry])[0].get("initial", {}))
    value = None
    with suppress(Refusal):  # A function may not fit so old a state.
        value = value_of(rule, as_state(state), entry["inputs"])
    if value is None and "once" in entry:  # What it was marked for may have had another name.
        value = value_of(entry["once"][: -MARK_DIGITS - 1], state, entry["inputs"])
    if value is None or "erased_by" in entry:
        return True
    mark = mark_of(rule, action, value)
    if any(note.get("marks") == entry["seq"] for note in ledger.matching("once", mark)):
        return False
    if entry.get("once") != mark:
        ledger.append(None, "mark_once", {"seq": entry["seq"]}, once=mark, marks=entry["seq"])
    return True
