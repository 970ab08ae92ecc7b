"""A session is what its entries add up to: a state and a status. To resume one is to read it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, NamedTuple

from dict_machine.errors import Refusal, excerpt, refusal
from dict_machine.machine import EFFECT_KINDS, Machine
from dict_machine.text import brief
from dict_machine.values import State, copy_state
from ledger import (
    START,
    Entry,
    Ledger,
    canonical,
    damaged,
    from_now,
    is_alive,
    read_key_hash,
    stamp,
    trusted,
)

# ---- Deadlines: None is no limit -----------------------------------------------------------------


def deadline_in(duration: timedelta | None) -> str | None:
    return None if duration is None else from_now(duration)


def deadline_after(start: str, duration: timedelta | None) -> str | None:
    if duration is None:
        return None
    try:
        return stamp(datetime.fromisoformat(start) + duration)
    except (ValueError, OverflowError):  # The entry is damaged, and nothing will rest on it.
        return None


def has_passed(deadline: str | None) -> bool:
    return deadline is not None and from_now(timedelta(0)) >= deadline


def earliest_live_request(machine: Machine) -> str:
    """The time before which every request, and every decision on one, has lapsed."""
    return "" if machine.approval_lifetime is None else from_now(-machine.approval_lifetime)


# ---- The state -----------------------------------------------------------------------------------


def difference(state: Mapping[str, Any], update: Mapping[str, Any]) -> Entry:
    """The fields that record an update. A list that only grew costs only its new items."""
    changed, appended = {}, {}
    for name, new in update.items():
        old = state.get(name)
        # Compared as JSON too, because in Python 1 == 1.0 == True.
        if name in state and old == new and canonical(old) == canonical(new):
            continue
        both_lists = isinstance(old, list) and isinstance(new, list)
        if both_lists and canonical(old) == canonical(new[: len(state[name])]):
            appended[name] = new[len(state[name]) :]
        else:
            changed[name] = new
    return {"changed": changed, "appended": appended} if appended else {"changed": changed}


def applied(history: Iterable[Entry], start: Mapping[str, Any]) -> dict[str, Any]:
    """The state after these entries. It changes nothing, but shares its values with them."""
    state = dict(start)
    added: dict[str, list[Any]] = {}
    for entry in history:
        state |= entry.get("initial") or {}
        for name, value in (entry.get("changed") or {}).items():
            state[name] = value
            added.pop(name, None)
        for name, items in (entry.get("appended") or {}).items():
            added.setdefault(name, []).extend(items)
    for name, items in added.items():
        state[name] = state[name] + items if isinstance(state.get(name), list) else items
    return state


def replay(history: Iterable[Entry]) -> dict[str, Any]:
    """The state that these entries add up to. It shares nothing with them."""
    return copy_state(applied(history, {}))


# ---- The status ----------------------------------------------------------------------------------


class Decision(NamedTuple):
    request: Entry
    answer: Entry  # An approval or a rejection.


class Tally:
    """What a session's entries add up to. Every status that anything shows comes from here."""

    def __init__(self, session_id: str) -> None:
        self.session_id = session_id
        self.first: Entry | None = None  # The first of its own entries.
        self.last: Entry | None = None
        self.last_step: Entry | None = None
        self.recorded: dict[str, Any] = {}  # The state.
        self.default_start: State = {}  # Its first state, if that was the machine's `initial`.
        self.steps = self.refusals = self.refusals_in_a_row = 0
        self.erased = self.damaged = False
        self.continued_in: str | None = None
        self.used_keys: dict[str, int] = {}  # By an idempotency key's hash, the step's seq.

        self.open_intents: list[Entry] = []  # An intent with no known outcome, and its repeats.
        self.alive = False  # Whether the last of them is still at work...
        self.overdue = False  # ...and whether its caller has stopped waiting for it.
        self.first_tries: dict[str, Entry] = {}  # The first intent with each effect key.
        self.contradictions: list[Entry] = []

        self.request: Entry | None = None  # The newest request, until it is decided.
        self.decisions: list[Decision] = []  # What people said of calls in the present state.
        self.withdrawn: list[int] = []  # The requests that the newest call withdrew.

    # These two go by the entry alone. Session overrides them, to ask today's machine as well.

    def lapses(self, entry: Entry) -> str | None:
        return str(entry["lapses"]) if "lapses" in entry else None

    def is_effect(self, intent: Entry) -> bool:
        return "irreversible" in intent

    # Where it stands

    @property
    def status(self) -> str:
        if self.damaged:
            return "damaged"
        if self.running:
            return "running"
        if self.doubt:
            return "in_doubt"
        if self.erased:
            return "erased"
        if self.continued_in:
            return "closed"
        if self.finished:
            return "finished"
        if self.waiting:
            return "waiting"
        return "open"

    @property
    def topic(self) -> str | None:
        return self.first.get("topic") if self.first else None

    @property
    def finished(self) -> bool:
        return bool(self.last_step and self.last_step.get("finished"))

    @property
    def intent(self) -> Entry | None:
        return self.open_intents[-1] if self.open_intents else None

    @property
    def running(self) -> Entry | None:
        """The intent whose action is at work, and still has time."""
        if not (self.intent and self.alive) or self.overdue:
            return None
        return None if has_passed(self.lapses(self.intent)) else self.intent

    @property
    def doubt(self) -> Entry | None:
        """The entry of an effect that may or may not have acted."""
        if self.running:
            return None
        if self.intent and self.is_effect(self.intent):
            return self.intent
        return self.contradictions[0] if self.contradictions else None

    @property
    def waiting(self) -> Entry | None:
        """The request that a person can still decide."""
        if not self.request or self.erased or has_passed(self.lapses(self.request)):
            return None
        return self.request

    def _standing(self, kind: str) -> list[Decision]:
        decisions = [d for d in self.decisions if d.answer["kind"] == kind and not self.erased]
        return [d for d in decisions if not has_passed(self.lapses(d.answer))]

    @property
    def approved(self) -> list[Decision]:
        """Each approval that can still be used."""
        return self._standing("approval")

    @property
    def rejected(self) -> list[Decision]:
        """Each rejection that still stands."""
        return self._standing("rejection")

    @property
    def live_requests(self) -> list[Entry]:
        """The requests that wait, or have an approval that can still be used."""
        requests = [self.waiting, *(decision.request for decision in self.approved)]
        return [request for request in requests if request]

    @property
    def is_over(self) -> bool:
        return self.status in ("finished", "closed", "erased")

    def summary(self) -> dict[str, Any]:
        return {
            "session": self.session_id,
            "status": self.status,
            "last_action": self.last_step and self.last_step["action"],
            "steps": self.steps,
            "refusals": self.refusals,
            "topic": self.topic,
            "continued_in": self.continued_in,
            "started": self.first and self.first["ts"],
            "updated": self.last and self.last["ts"],
            "state": copy_state(self.recorded),
        }

    # Adding up

    def add(self, entries: Sequence[Entry]) -> None:
        self.recorded = applied(entries, self.recorded)
        for entry in entries:
            self._follow_steps(entry)
            self._follow_effects(entry)
            self._follow_approvals(entry)

    def _follow_steps(self, entry: Entry) -> None:
        self.last = entry
        self.erased |= "erased_by" in entry
        self.damaged |= damaged(entry)
        self.refusals_in_a_row = self.refusals_in_a_row + 1 if entry["refused"] else 0
        if entry["session"] == self.session_id:
            self.first = self.first or entry
            self.refusals += entry["refused"]
            self.continued_in = self.continued_in or entry.get("continued_in")
        if "unasked" in entry:
            self.default_start = entry.get("initial") or {}
        if entry["kind"] == "step":
            self.last_step = entry
            self.steps += 1
        if entry["kind"] == "step" or entry.get("happened"):
            uses = [entry]
            if self.intent and self.intent["seq"] == entry.get("intent"):
                uses += self.open_intents  # Each may have come with a key of its own.
            for key_hash in filter(None, map(read_key_hash, uses)):
                self.used_keys[key_hash] = entry["seq"]

    def _follow_effects(self, entry: Entry) -> None:
        match entry["kind"]:
            case "intent":
                self.open_intents = [*self.open_intents, entry] if "intent" in entry else [entry]
                self.alive, self.overdue = "alive" in entry, False
                if "effect_key" in entry:
                    self.first_tries.setdefault(str(entry["effect_key"]), entry)
            case "doubt":
                self.overdue = "overdue" in entry
                self.alive = self.alive and self.overdue
            case "contradiction":
                self.contradictions.append(entry)
            case "start" | "close":
                self.open_intents, self.alive, self.contradictions = [], False, []
            case "step" | "refusal" | "settlement":
                ended = entry.get("intent")
                self.contradictions = [e for e in self.contradictions if e["seq"] != ended]
                if self.intent and (entry["kind"] == "step" or self.intent["seq"] == ended):
                    self.open_intents, self.alive = [], False

    def _follow_approvals(self, entry: Entry) -> None:
        if "intent" not in entry:  # The end of a slow action belongs to the call that began it.
            self.withdrawn = []
        if entry["kind"] == "request":
            self.withdrawn = [self.waiting["seq"]] if self.waiting else []
            self.request = entry
        elif entry["kind"] in ("approval", "rejection"):
            self._follow_decision(entry)
        elif self.request or self.decisions:
            self._follow_move(entry)

    def _follow_decision(self, answer: Entry) -> None:
        seq = answer.get("approval")
        if self.request and self.request["seq"] == seq:
            self.decisions.append(Decision(self.request, answer))
            self.request = None
        elif answer["kind"] == "rejection":  # It takes an approval back.
            for index, (request, _) in enumerate(self.decisions):
                if request["seq"] == seq:
                    self.decisions[index] = Decision(request, answer)

    def _follow_move(self, entry: Entry) -> None:
        has_moved = entry["kind"] in ("step", "start", "close")
        # Running the action uses up the approval, even if the action failed.
        has_run = entry["kind"] == "intent" or "approval" in entry
        if not (has_moved or has_run):
            return
        live = [request["seq"] for request in self.live_requests]
        self.withdrawn += [seq for seq in live if seq != entry.get("approval")]
        rejections = [d for d in self.decisions if d.answer["kind"] == "rejection"]
        self.request = None
        self.decisions = [] if has_moved else rejections


def tally_of(history: Sequence[Entry]) -> Tally:
    tally = Tally(history[-1]["session"])
    tally.add(history)
    return tally


def summarize(history: Sequence[Entry]) -> dict[str, Any]:
    """Where a session stands: its status, its state, and a few counts."""
    return tally_of(history).summary()


# ---- A session that knows its machine ------------------------------------------------------------


class Session(Tally):
    """Where one piece of work stands. With no id, it stands for being in no session."""

    def __init__(self, machine: Machine, session_id: str = "", owner: str | None = None) -> None:
        super().__init__(session_id)
        self.machine = machine
        self.owner = owner  # The named caller that began it, if one did.

    @property
    def state(self) -> State:
        """A fresh copy, with any key that the machine's initial state has gained since."""
        return copy_state(self.machine.initial | self.recorded)

    @property
    def position(self) -> str:
        """The last accepted action."""
        if self.last_step is None:
            return START
        return self.machine.name_now(self.last_step["action"])

    @property
    def position_seq(self) -> int:
        return self.last_step["seq"] if self.last_step else 0

    def kind_of_action(self, entry: Entry) -> str | None:
        """The kind that an entry's action has today, or None if that action is gone."""
        return self.machine.kinds.get(self.machine.name_now(entry["action"]))

    def is_effect(self, intent: Entry) -> bool:
        return super().is_effect(intent) or self.kind_of_action(intent) in EFFECT_KINDS

    def lapses(self, entry: Entry) -> str | None:
        """The recorded deadline, or that under today's limit, whichever comes first."""
        limit = self.machine.approval_lifetime
        if entry["kind"] == "intent":
            limit = self.machine.timeout
        deadlines = super().lapses(entry), deadline_after(entry["ts"], limit)
        return min(filter(None, deadlines), default=None)


def new_session(machine: Machine, ledger: Ledger, owner: str | None) -> Session:
    while True:
        session_id = "s" + os.urandom(5).hex()
        if not ledger.has_session(session_id):
            return Session(machine, session_id, owner)


def session_of(machine: Machine, history: Sequence[Entry]) -> Session:
    """The session that these entries add up to, whatever has been done to them."""
    session = Session(machine, history[-1]["session"])
    session.add(history)
    session.owner = (session.first or {}).get("owner")
    return session


def unknown_session(name: object) -> Refusal:
    return refusal("unknown_session", f"There is no session {brief(excerpt(name))}.")


def trusted_history(ledger: Ledger, name: object) -> list[Entry]:
    """A session's entries, each checked against its hash. An unknown id is refused."""
    if not (isinstance(name, str) and len(name) <= 200 and name.isprintable()):
        raise unknown_session(name)
    history = ledger.history(name.strip())
    if not history:
        raise unknown_session(name)
    return [trusted(entry) for entry in history]


def load(machine: Machine, ledger: Ledger, name: object) -> Session:
    """A session to act on. A writer that has read it before reads only what is new."""
    if not isinstance(name, str):
        raise unknown_session(name)
    known = ledger.memo("sessions")
    session: Session | None = known.get(name)
    if not (session and session.last and session.machine is machine):
        session = session_of(machine, trusted_history(ledger, name))
        known[session.session_id] = session
        return session
    if session.intent and session.alive:
        session.alive = is_alive(ledger, session.intent)
    if session.last["seq"] < ledger.newest_seq():
        newer = ledger.own_entries(session.session_id, session.last["seq"])
        session.add([trusted(entry) for entry in newer])
    return session
