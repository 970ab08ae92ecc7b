"""`once`: an action is taken at most once for each value, in the whole store.

Its steps and intents bear a mark, which is the rule's name and a hash of the action and the value.
The ledger indexes marks, and never erases one. What was done under another version of the workflow
is marked again under today's rule, in a note that points to it.
"""

import re
import unicodedata
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import product
from typing import Any

from dict_machine.calls import inputs_today
from dict_machine.errors import Refusal, action_error, catch_user_errors, excerpt, refusal
from dict_machine.machine import Machine, OnceRule, once_name
from dict_machine.session import Session, applied, load
from dict_machine.text import brief
from dict_machine.values import State, as_state, normalize_numbers, same_json
from ledger import Entry, Ledger, digest, trusted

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
    value = once_value(rule, session.state, inputs)
    if value is None:
        why = f"'{action}' is taken once for each '{once_name(rule)}', but this call has none."
        raise action_error(why, "KeyError")
    check_not_renamed(machine, ledger, action)
    mark_older_entries(machine, ledger, action)
    for earlier, claim in find_claims(ledger, session, action, inputs):
        call = f"'{action}' for {once_name(rule)} {brief(excerpt(value))}"
        where = f"at seq {earlier['seq']}"
        if earlier["session"] and not session.owner:  # A named caller sees only its own sessions.
            where += f", in session {earlier['session']}"
        message = f"{call} {claim} {where}. It is taken only once."
        raise refusal("already_done", message, earlier_seq=earlier["seq"])
    return make_mark(once_name(rule), action, value)


# ---- Values and marks ----------------------------------------------------------------------------


def once_value(rule: OnceRule, state: State, inputs: Mapping[str, Any]) -> Any:
    """What the call would act on, or None. An input of that name comes before the state."""
    if callable(rule):
        with catch_user_errors(f"The once rule '{rule.__name__}'", inputs):
            return as_state({"value": rule(state, as_state(inputs))})["value"]
    for value in inputs.get(rule), state.get(rule):
        if normalize_once_value(value) not in (None, ""):
            return value
    return None


def normalize_once_value(value: Any) -> Any:
    """The same for "A-1", "a-1" and "A-1 ", and for 41, 41.0 and "41"."""
    if isinstance(value, dict):
        return {name: normalize_once_value(item) for name, item in value.items()}
    if isinstance(value, list):
        return [normalize_once_value(item) for item in value]
    if value is None:
        return None
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = unicodedata.normalize("NFKC", str(value)).casefold()
    visible = "".join(char for char in text if unicodedata.category(char) != "Cf")
    return " ".join(DASHES.sub("-", visible).split())


def make_mark(rule_name: str, action: str, value: Any) -> str:
    is_function = rule_name.endswith("()")  # Its author has chosen what counts as the same.
    compared = normalize_numbers(value) if is_function else normalize_once_value(value)
    return f"{rule_name}={digest([action, compared], MARK_DIGITS)}"


# ---- Who has a mark ------------------------------------------------------------------------------


def claim_text(machine: Machine, ledger: Ledger, entry: Entry) -> str | None:
    """Why an entry keeps its mark taken, such as "was accepted", or None if it does not."""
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


def marked_entries(ledger: Ledger, mark: str) -> Iterator[Entry]:
    for entry in map(trusted, ledger.matching("once", mark, newest=True)):
        if "marks" in entry:  # It is a note, which bears the mark for an older entry.
            entry = trusted(ledger.entry(entry["marks"]) or entry)
        yield entry


def find_claims(
    ledger: Ledger, session: Session, action: str, inputs: Mapping[str, Any]
) -> Iterator[tuple[Entry, str]]:
    """The entries that have taken this action for this call's value, or may have, and how."""
    machine, rule = session.machine, session.machine.once[action]
    mark = make_mark(once_name(rule), action, once_value(rule, session.state, inputs))
    bearers = list(marked_entries(ledger, mark))
    # An erased entry has lost its value, and cannot be marked afresh. Its old mark must serve.
    for old_mark in sorted(set(former_marks(ledger, session, action, inputs)) - {mark}):
        bearers += [entry for entry in marked_entries(ledger, old_mark) if "erased_by" in entry]
    for entry in bearers:
        claim = claim_text(machine, ledger, entry)
        if claim:
            yield entry, claim


# ---- What was done under earlier versions of the workflow ----------------------------------------


def stored_versions(ledger: Ledger) -> list[dict[str, Any]]:
    known = ledger.memo("versions")
    if "all" not in known:
        versions = [found for found in ledger.definitions() if found.get("once")]
        unlike = {digest([v["once"], v["graph"], v.get("renamed")]): v for v in versions}
        known["all"] = list(unlike.values())
    return list(known["all"])


def names_in_store(machine: Machine, ledger: Ledger, action: str) -> list[str]:
    """Every name that an action has had in the store. Some may be a later version's."""
    renames = [pair for v in stored_versions(ledger) for pair in v.get("renamed", {}).items()]
    names = [action, *(old for old, new in machine.renamed.items() if new == action)]
    for name in names:  # The list grows as we go.
        linked = {other for pair in renames if name in pair for other in pair if other}
        names += sorted(linked - {*names, *machine.actions, *machine.renamed})
    return names


def former_marks(
    ledger: Ledger, session: Session, action: str, inputs: Mapping[str, Any]
) -> Iterator[str]:
    """The marks that earlier workflows, and earlier formats, may have given this call."""
    machine, values = session.machine, []
    for spelling in default_spellings(machine, action, inputs):
        with suppress(Refusal):
            values.append(once_value(machine.once[action], session.state, spelling))
    names = names_in_store(machine, ledger, action)
    for version, value in product(stored_versions(ledger), values):
        for name in version["once"].keys() & names:
            rule_name = version["once"][name]
            yield make_mark(rule_name, name, value)
            if "kinds" not in version:  # Format 2 hashed a value just as it was spelt.
                for spelling in likely_spellings(value):
                    yield f"{rule_name}:{digest([name, spelling], MARK_DIGITS)}"
            elif "format" not in version:  # Format 3 did so with a function's value.
                yield f"{rule_name}={digest([name, value], MARK_DIGITS)}"


def default_spellings(machine: Machine, action: str, inputs: Mapping[str, Any]) -> Iterator[State]:
    """The inputs as formats 2 and 3 may have had them: they left a default of 100 unconverted."""
    spellings = []
    for name, value in inputs.items():
        default = machine.schemas[action].get(name, {}).get("default", value)
        differs = repr(default) != repr(value) and same_json(default, value)
        spellings.append([value, default] if differs else [value])
    return (dict(zip(inputs, values, strict=True)) for values in product(*spellings))


def likely_spellings(value: Any) -> list[Any]:
    text = normalize_once_value(value)
    if not isinstance(text, str):
        return [value]
    spellings = [value, str(value).strip(), text, text.upper(), text.title()]
    if text.isascii() and text.isdigit() and len(text) < 100:
        spellings += [int(text), float(text)]
    return spellings


def check_not_renamed(machine: Machine, ledger: Ledger, action: str) -> None:
    """A `once` action that turns up as another goes may be the same one, under a new name."""
    versions = stored_versions(ledger)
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


def was_taken(machine: Machine, ledger: Ledger, names: Iterable[str]) -> bool:
    entries = (entry for name in names for entry in ledger.matching("action", name))
    return any(claim_text(machine, ledger, trusted(entry)) for entry in entries)


def mark_older_entries(machine: Machine, ledger: Ledger, action: str) -> None:
    """What was done before today's rule counts too. Each such entry gets a note with its mark."""
    rule = machine.once[action]
    unmarked = unmarked_entries(machine, ledger, action)
    for entry, state in pair_with_states(machine, ledger, unmarked):
        value = None
        with suppress(Refusal):  # A function may not fit so old a state.
            inputs = inputs_today(machine, action, entry["inputs"])
            value = once_value(rule, as_state(state), inputs)
        if value is None and "once" in entry:  # What it was marked for may have had another name.
            value = once_value(entry["once"][: -MARK_DIGITS - 1], state, entry["inputs"])
        mark = make_mark(once_name(rule), action, value)
        marked_seqs = (other["seq"] for other in marked_entries(ledger, mark))
        if value is not None and entry["seq"] not in marked_seqs:
            ledger.append(None, "mark_once", {"seq": entry["seq"]}, once=mark, marks=entry["seq"])
    ledger.memo("marked up to")[machine.signature.workflow, action] = ledger.newest_seq()


def unmarked_entries(machine: Machine, ledger: Ledger, action: str) -> list[Entry]:
    """The claims on an action that may lack their mark under today's rule."""
    rule, workflow = machine.once[action], machine.signature.workflow
    names = names_in_store(machine, ledger, action)
    # A function may have been edited, so its marks hold only for the source that made them.
    is_stable = isinstance(rule, str) and len(names) == 1
    after, entries = ledger.memo("marked up to").get((workflow, action), 0), []
    for name in names:
        for entry in map(trusted, ledger.matching("action", name, after, newest=True)):
            has_mark = name == action and str(entry.get("once")).startswith(f"{once_name(rule)}=")
            if has_mark and "intent" not in entry and (is_stable or entry["workflow"] == workflow):
                after = entry["seq"]  # All older entries were marked when this one was admitted.
                break
            if not (has_mark and is_stable) and "erased_by" not in entry:
                entries.append(entry)
    return [e for e in entries if e.get("intent") != after and claim_text(machine, ledger, e)]


def pair_with_states(
    machine: Machine, ledger: Ledger, entries: Iterable[Entry]
) -> Iterator[tuple[Entry, State]]:
    """Each entry, with the state that its action was given. Each session is read once."""

    def last_seen(entry: Entry) -> int:  # A late outcome saw the state when it began.
        return int(entry.get("began_after", entry["seq"] - 1))

    by_session = defaultdict(list)
    for entry in sorted(entries, key=last_seen):
        by_session[entry["session"]].append(entry)
    for session_id, wanted in by_session.items():
        history = deque(ledger.history(session_id) if session_id else [])
        state = machine.initial | (history or wanted)[0].get("initial", {})
        for entry in wanted:
            while history and history[0]["seq"] <= last_seen(entry):
                state = applied([trusted(history.popleft())], state)
            yield entry, state
