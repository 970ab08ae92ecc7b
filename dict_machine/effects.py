"""An effect acts at most once. If nobody knows whether it did, a repeat or a person must say."""

import io
import os
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from dict_machine.calls import Attempt, Call, attempt_repeats
from dict_machine.errors import Refusal, excerpt, invalid, refusal
from dict_machine.machine import EFFECT_KINDS, Machine
from dict_machine.session import Session, deadline_after, has_passed
from dict_machine.text import brief, inputs_as_sent
from dict_machine.values import State, as_state, for_a_client
from ledger import (
    Entry,
    Ledger,
    LedgerError,
    canonical,
    lock_or_raise,
    read_key_hash,
    running_lock_path,
    warn,
)

MAX_SHOWN_INPUTS = 20_000  # characters


def check_store_is_not_lost(machine: Machine, ledger: Ledger, attempt: Attempt) -> None:
    """A store that has lost entries has forgotten what was done, and so would let it be redone."""
    seq = ledger.watermark.lost_seq
    if seq and machine.kinds.get(attempt.name) in EFFECT_KINDS:
        message = (
            f"{ledger.path} no longer holds entry {seq}: it was deleted, emptied or restored from a"
            " backup, and may have forgotten what was done. No effect is taken until a person has"
            " looked into that, and has restarted this server."
        )
        warn(message)
        raise LedgerError(message)


# ---- Doubt ---------------------------------------------------------------------------------------


def shown_inputs(entry: Entry) -> dict[str, Any]:
    """A call's inputs for a reply. A whole file is not sent back, unless a repeat would need it."""
    if "effect_key" in entry or len(canonical(entry["inputs"])) <= MAX_SHOWN_INPUTS:
        return {"inputs": for_a_client(entry["inputs"])}
    return {"inputs": excerpt(entry["inputs"]), "inputs_cut_short": True}


def shown_attempt(session: Session, intent: Entry) -> dict[str, Any]:
    """The call that is running or in doubt, as a reply shows it."""
    action = session.machine.name_now(intent["action"])
    return {"seq": intent["seq"], "action": action, **shown_inputs(intent)}


def in_doubt(attempt: Mapping[str, Any], cause: str) -> Refusal:
    began = f"'{attempt['action']}' began at seq {attempt['seq']}"
    message = f"{began}, with {brief(attempt['inputs'], 500)}, and may have acted. {cause}"
    return refusal("in_doubt", message, attempt=attempt)


def check_no_open_action(session: Session) -> None:
    running, doubt = session.running, session.doubt
    if running:
        raise refusal("busy", f"'{running['action']}' (seq {running['seq']}) is still running.")
    if doubt:
        attempt = shown_attempt(session, doubt)
        if doubt["kind"] == "contradiction":
            raise refusal("in_doubt", doubt["message"], attempt=attempt)
        raise in_doubt(attempt, "Nothing else can follow until that is known.")


# ---- Repeating -----------------------------------------------------------------------------------


def can_repeat(session: Session) -> bool:
    """Whether the service would know a repeat of the doubt by its key, and so act only once."""
    machine, doubt = session.machine, session.doubt
    if doubt is None or "effect_key" not in doubt or session.alive or session.erased:
        return False
    action = machine.name_now(doubt["action"])
    if action not in machine.keyed:
        return False
    first_try = session.first_tries[doubt["effect_key"]]
    if has_passed(deadline_after(first_try["ts"], machine.key_lifetime)):
        return False
    return attempt_repeats(machine, Attempt(action, doubt["inputs"]), doubt)  # Inputs still fit.


def repeat_of_doubt(session: Session, attempt: Attempt) -> Call | None:
    """The call that is in doubt, if this is it again. It passed its checks the first time."""
    doubt = session.doubt
    if doubt and can_repeat(session) and attempt_repeats(session.machine, attempt, doubt):
        key_hash = attempt.key_hash or read_key_hash(doubt)
        return doubted_call(session, doubt)._replace(is_repeat=True, key_hash=key_hash)
    return None


def doubted_call(session: Session, doubt: Entry) -> Call:
    return Call(
        session,
        session.machine.name_now(doubt["action"]),
        inputs_as_sent(doubt),
        "effect",
        key_hash=read_key_hash(doubt),
        once=doubt.get("once"),
        effect_key=doubt.get("effect_key"),
        approval=doubt.get("approval"),
        lasting="lasting" in doubt,
        intent=doubt,
    )


# ---- Settling ------------------------------------------------------------------------------------


def check_in_doubt(session: Session, seq: int | None = None) -> Entry:
    """The doubt that a person may settle. `seq` is the try that they looked into."""
    if session.running:
        check_no_open_action(session)
    doubt = session.doubt
    if doubt is None:
        message = f"Session {session.session_id} is {session.status}, not in doubt."
        raise refusal("not_in_doubt", message)
    if seq not in (None, doubt["seq"]):
        raise refusal("not_in_doubt", f"Another try has followed seq {seq}. Look into that one.")
    return doubt


def check_settlement(happened: bool, changes: State | None) -> State:
    if not isinstance(happened, bool):
        raise invalid({"happened": "must be true or false."})
    if changes is None:
        return {}
    if changes and not happened:
        raise invalid({"changes": "go only with something that happened."})
    try:
        return as_state(changes)
    except (TypeError, ValueError, RecursionError) as error:
        raise invalid({"changes": f"{error}."}) from None


# ---- The lock that shows an action to be alive: "Running actions" in ledger.py reads it ----------


def remove_lock_file(ledger: Ledger, intent: Entry) -> None:
    with suppress(OSError):  # A file that is left behind is not locked, and so means nothing.
        os.unlink(running_lock_path(ledger, intent))


class RunningLock:
    """Held from before an intent commits until after its outcome has."""

    def __init__(self, ledger: Ledger) -> None:
        self.ledger = ledger
        self.file: io.FileIO | None = None

    def take(self, intent: Entry) -> None:
        path = running_lock_path(self.ledger, intent)
        try:
            self.file = io.FileIO(path, "w", opener=partial(os.open, mode=0o600))
            OPEN_LOCKS.add(self.file)
            lock_or_raise(self.file.fileno())
        except OSError as error:
            raise LedgerError(f"Cannot lock {path}: {error.strerror}.") from error

    def release(self) -> None:
        if self.file:
            OPEN_LOCKS.discard(self.file)
            self.file.close()
            with suppress(OSError):
                os.unlink(self.file.name)


OPEN_LOCKS: set[io.FileIO] = set()


def close_inherited_locks() -> None:
    """A forked child would keep its parent's actions looking alive after the parent has died."""
    while OPEN_LOCKS:
        OPEN_LOCKS.pop().close()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=close_inherited_locks)
