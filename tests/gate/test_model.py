"""Two callers, a person and a bank do things in any order. A plain model says what must follow.

The model knows the promises, and nothing of the gate's code. When a seed fails, pytest shows what
was printed, which is the story of that run.
"""

import random
import threading
from collections import Counter
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from support import verified

from dict_machine import START, Machine, Refusal, summarize
from dict_machine.pending import pending_items

GRAPH = {  # Callers favour the first edge of each.
    START: ["look_up", "tip"],
    "look_up": ["refund", "look_up", "seal"],
    "seal": ["refund", "tip"],
    "refund": ["look_up", "tip", "close"],
    "tip": ["tip", "look_up"],
    "close": [],
}
EFFECTS = "refund", "tip"  # A refund has a key, and is once for each order. A tip has neither.
DAY, KEY_LIFETIME = timedelta(days=1), timedelta(hours=23)
# What an effect may meet with, and how often. Death is the end of its caller's process.
FATES = {"pays": 8, "refuses": 1, "crashes": 1, "pays and crashes": 2}
FATES |= {"dies": 1, "pays and dies": 2, "hangs and pays": 2}


class Call(NamedTuple):
    action: str
    value: object = None  # The order that it looks up, or the amount that it pays.


class Step(NamedTuple):
    seq: int
    position: str
    order: str | None


@dataclass(eq=False)
class Try:
    """An effect that has begun, and has no known outcome."""

    case: "Case"
    call: Call
    after: Step
    keys: set
    alive: bool = False
    settled: bool | None = None


@dataclass(eq=False)
class Case:
    """What the promises say of one session."""

    handle: str
    steps: list = field(default_factory=lambda: [Step(0, START, None)])
    stands_at: int = 0  # No fork goes back past this seq.
    fork: "Case | None" = None
    doubts: list = field(default_factory=list)
    requests: dict = field(default_factory=dict)  # {seq: (call, "waiting" or "approved", since)}
    rejected: dict = field(default_factory=dict)  # {call: since}
    used_keys: dict = field(default_factory=dict)  # {key: the seq of its answer}
    asked_keys: set = field(default_factory=set)  # (key, call) of each request since its last step

    request_keys: dict = field(default_factory=dict)  # {call: the key of its newest request}

    @property
    def last(self):
        return self.steps[-1]


class Bank:
    def __init__(self):
        self.fate, self.calls, self.keys = "pays", 0, set()
        self.payments = []  # What each payment was for: its step, and for a refund its order.
        self.is_for, self.hung, self.is_called = (), [], threading.Event()

    def pay(self, key):
        fate, is_for, go = self.fate, self.is_for, threading.Event()
        self.calls += 1
        if fate == "hangs and pays":
            self.hung.append((go, threading.current_thread()))
            self.is_called.set()
            go.wait(600)
        if "pays" in fate and key not in self.keys:
            self.payments.append(is_for)
            self.keys |= {key} - {None}
        for word, error in ("refuses", Refusal), ("crashes", OSError), ("dies", KeyboardInterrupt):
            if word in fate:
                raise error(fate)
        return {}


def machine_of(bank):
    def look_up(state, value: str):
        return {"order": value}

    def refund(state, value: int, *, effect_key: str):
        return bank.pay(effect_key)

    def tip(state, value: int):
        return bank.pay(None)

    def seal(state):
        return {}

    def close(state):
        return {}

    def is_large(state, inputs):
        return inputs["value"] > 100

    return Machine(
        "desk",
        GRAPH,
        [look_up, refund, tip, seal, close],
        final={"seal"},
        effects={"tip"},
        once={"refund": "order"},
        approvals=dict.fromkeys(EFFECTS, is_large),
    )


def one_spelling(order):
    return order and order.strip().upper()


class World:
    def __init__(self, seed, home, stack):
        self.chance, self.bank, self.met = random.Random(seed), Bank(), Counter()
        self.now = datetime(2030, 1, 1, tzinfo=UTC)
        self.machine = machine_of(self.bank)
        self.gates = [stack.enter_context(self.machine.open(home)) for _ in range(2)]
        for gate in self.gates:
            gate.caller.default = "none"  # As it is over MCP.
        self.person = stack.enter_context(self.machine.open(home))
        self.cases, self.sent, self.request_seqs, self.hanging = {}, [], [], []
        self.refunded, self.first_tries, self.misjudged = set(), {}, set()

    # The model

    def live(self, case, *kinds):
        """The requests of these kinds that have not lapsed."""
        return {
            seq: call
            for seq, (call, kind, since) in case.requests.items()
            if kind in kinds and self.now < since + DAY
        }

    def is_rejected(self, case, call):
        return call in case.rejected and self.now < case.rejected[call] + DAY and not case.fork

    def status(self, case):
        if case.doubts:
            return "in_doubt"
        if case.fork:
            return "closed"
        if not GRAPH[case.last.position]:
            return "finished"
        return "waiting" if self.live(case, "waiting") else "open"

    def sessions_meant(self, call, key):
        """Where a call that names no session must go. With none, it begins a new one."""

        def has_key(case):
            in_doubt = any(key in doubt.keys for doubt in case.doubts)
            return key in case.used_keys or (key, call) in case.asked_keys or in_doubt

        # A new session has looked up no order, so only those that have not either are like it.
        alike = [case for case in self.cases.values() if case.last.order is None]
        in_order_of_weight = [
            [case for case in self.cases.values() if key and has_key(case)],
            [case for case in alike if call in [doubt.call for doubt in case.doubts[:1]]],
            [case for case in alike if self.is_rejected(case, call)],
            [case for case in alike if call in self.live(case, "approved").values()],
            [case for case in alike if call in self.live(case, "waiting").values()],
        ]
        return next(filter(None, in_order_of_weight), [])

    def is_taken(self, order):
        doubts = [doubt for case in self.cases.values() for doubt in case.doubts]
        doubted = {doubt.after.order for doubt in doubts if doubt.call.action == "refund"}
        return order in self.refunded | doubted

    def verdict(self, case, call, key):
        if key in case.used_keys:
            return "replayed"
        if case.doubts:
            doubt = case.doubts[0]
            is_keyed = call.action == "refund" and doubt.settled is None and not doubt.alive
            if not (is_keyed and call == doubt.call):
                return "in_doubt"
            is_known = self.now < self.first_tries[case, case.last, call] + KEY_LIFETIME
            return "repeats" if is_known else "in_doubt"
        if case.fork or call.action not in GRAPH[case.last.position]:
            return "invalid_transition"
        if call.action == "refund" and self.is_taken(case.last.order):
            return "already_done"
        if self.is_rejected(case, call):
            return "rejected"
        needs_a_yes = call.action in EFFECTS and call.value > 100
        if needs_a_yes and call not in self.live(case, "approved").values():
            return "awaiting_approval"
        return "runs"

    def accept(self, case, call, keys, after):
        seq = self.person.ledger.newest()[0]["seq"]
        if call.action == "refund":
            self.refunded.add(after.order)
        if call.action in (*EFFECTS, "seal"):
            case.stands_at = seq
        case.used_keys |= dict.fromkeys(keys - {None}, seq)
        if after == case.last:  # Otherwise it is a late payment, in a session that has moved on.
            order = one_spelling(call.value) if call.action == "look_up" else after.order
            case.steps.append(Step(seq, call.action, order))
            case.requests, case.rejected, case.asked_keys = {}, {}, set()

    # What the callers do

    def some_case(self):
        """Mostly one that can still go on."""
        cases = list(self.cases.values())[-4:]
        weights = [8 if self.status(case) == "open" else 1 for case in cases]
        return self.chance.choices(cases, weights)[0]

    def step(self):
        choose = self.chance.choice
        case = self.some_case() if self.cases and self.chance.random() < 0.85 else None
        likely = GRAPH[case.last.position if case else START]
        action = choose(likely[:1] * 24 + likely * 8 + list(GRAPH)[1:])
        number = len(self.sent) // 8  # Old orders are soon all refunded.
        values = {"look_up": [f"A-{number}", f"a-{number} ", f"B-{number}"]}
        values |= dict.fromkeys(EFFECTS, (5, 5, 200, 300))
        key = choose([None, f"key {len(self.sent)}"])
        self.sent.append((case, Call(action, choose(values.get(action, [None]))), key))
        self.send(*self.sent[-1])

    def retry(self):
        """A recent call again. It may have lost its session, or have gained a new key."""
        case, call, key = self.chance.choice(self.sent[-4:])
        case = self.chance.choice([case, case, case, None])
        key = self.chance.choice([key, key, f"key {len(self.sent)}"])
        self.sent.append((case, call, key))
        self.send(case, call, key)

    def follow_up(self, case=None):
        """The call that a session has asked for or is in doubt about, at once or a day later."""
        case = case or self.chance.choice(list(self.cases.values())[-4:])
        calls = [call for call, _, _ in case.requests.values()] + sorted(case.rejected)
        calls = [doubt.call for doubt in case.doubts] or calls
        if not calls:
            return
        if self.chance.random() < 0.3:
            self.let_time_pass()
        named = None if case.last.order is None else case
        self.sent.append((named, self.chance.choice(calls), None))
        self.send(*self.sent[-1])

    def send(self, named, call, key):
        bank, gate = self.bank, self.chance.choice(self.gates)
        [fate] = self.chance.choices(list(FATES), list(FATES.values()))
        meant = [named] if named else self.sessions_meant(call, key)
        bank.fate, bank.is_for, calls_before = fate, [], bank.calls
        bank.is_called.clear()
        self.machine.timeout = timedelta(0) if fate == "hangs and pays" else None
        inputs = {} if call.value is None else {"value": call.value}
        try:
            reply = gate.step(call.action, inputs, named and named.handle, key)
        except KeyboardInterrupt:
            gate.ledger.close()
            gate.caller.default = "none"
            reply = {"error": "in_doubt", "session": gate.ledger.newest()[0]["session"]}
        self.machine.timeout = None
        handle = reply["session"]
        print(named and named.handle, call, key, fate, "->", handle, reply.get("error"))

        if meant:  # The right object.
            assert self.cases.get(handle) in meant
        else:
            assert handle not in self.cases
            self.cases[handle] = Case(handle)
        case = self.cases[handle]
        verdict = self.verdict(case, call, key)
        if meant and not (named or key) and case.last.position != START:
            self.met["found after a first step"] += 1
        self.met[verdict] += 1
        if call.action in EFFECTS and verdict in ("runs", "repeats"):
            self.effect_has_run(case, call, key, fate, reply)
            assert bank.calls == calls_before + 1
            if self.chance.random() < 0.5:
                self.follow_up(case)
        else:
            self.no_effect_has_run(case, call, key, verdict, reply)
            assert bank.calls == calls_before
        self.check_status(case)

    def no_effect_has_run(self, case, call, key, verdict, reply):
        assert reply.get("error") == (None if verdict in ("runs", "replayed") else verdict)
        assert ("replayed" in reply) == (verdict == "replayed")
        waiting = self.live(case, "waiting")
        if verdict == "replayed":
            assert reply["seq"] == case.used_keys[key]
        elif verdict == "runs":
            assert set(reply.get("withdrew", [])) == set(self.live(case, "waiting", "approved"))
            self.accept(case, call, {key}, case.last)
        elif verdict == "awaiting_approval" and call in waiting.values():
            assert reply["approval"] in waiting
        elif verdict == "awaiting_approval":
            assert reply.get("withdrew", []) == list(waiting)
            case.requests = {s: r for s, r in case.requests.items() if r[1] == "approved"}
            case.requests[reply["approval"]] = call, "waiting", self.now
            case.asked_keys.add((key, call))
            case.request_keys[call] = key
            self.request_seqs.append((case, reply["approval"]))

    def effect_has_run(self, case, call, key, fate, reply):
        is_repeat = bool(case.doubts)
        began = case.doubts.pop(0) if is_repeat else Try(case, call, case.last, set())
        is_approved = call in self.live(case, "approved").values()
        began.keys.add(key or (case.request_keys[call] if is_approved else None))
        self.bank.is_for += self.marks_of(began)
        self.first_tries.setdefault((case, case.last, call), self.now)
        case.requests = {}
        if fate == "pays":
            assert "error" not in reply and self.marks_of(began) in self.bank.payments
            self.accept(case, call, began.keys, began.after)
        elif fate == "refuses" and not is_repeat:
            assert reply["error"] == "validation_failed"
        else:
            assert reply["error"] == "in_doubt"
            case.doubts.insert(0, began)
        if fate == "hangs and pays":
            assert self.bank.is_called.wait(60)
            began.alive = True
            self.hanging.append(began)

    def marks_of(self, began):
        """What may be paid for only once: the step, and for a refund the order."""
        marks = [(began.case.handle, began.after.seq)]
        return [*marks, began.after.order] if began.call.action == "refund" else marks

    def fork(self):
        old = self.some_case()
        index = self.chance.randrange(len(old.steps))
        seq = old.steps[index].seq
        if not seq:
            return
        reply = self.chance.choice(self.gates).fork_at(seq, old.handle)
        print("fork", old.handle, "at", seq, "->", reply["session"], reply.get("error"))
        error = "cannot_fork" if old.fork or seq < old.stands_at else None
        assert reply.get("error") == ("in_doubt" if old.doubts else error)
        self.met[reply.get("error", "forked")] += 1
        if "error" not in reply:
            keys = {key: used for key, used in old.used_keys.items() if used <= seq}
            new = Case(reply["session"], old.steps[: index + 1], old.stands_at, used_keys=keys)
            old.fork, old.requests, self.cases[new.handle] = new, {}, new
            self.check_status(new)

    # What a person, the bank and the clock do

    def decide(self):
        if not self.request_seqs:
            return
        case, seq = self.chance.choice(self.request_seqs[-3:])
        answers = ["approve"], ["approve"], ["reject"], ["approve", "reject"]
        for verb in self.chance.choice(answers):
            self.answer(case, seq, verb)
        if self.chance.random() < 0.7:
            self.follow_up(case)

    def answer(self, case, seq, verb):
        reply = getattr(self.person, verb)(seq, by="a person")
        print(verb, seq, "->", reply.get("error"))
        kinds = ["waiting"] if verb == "approve" else ["waiting", "approved"]
        assert reply.get("error") == (None if seq in self.live(case, *kinds) else "not_waiting")
        if "error" in reply:
            return
        call, kind, _ = case.requests.pop(seq)
        self.met[f"{verb} {kind}"] += 1
        if verb == "approve":
            case.requests[seq] = call, "approved", self.now
        else:
            case.rejected[call] = self.now

    def settle(self):
        """The person goes by the bank's log, which cannot show a payment that is still to come."""
        doubted = [case for case in self.cases.values() if case.doubts]
        if not doubted:
            return
        case = self.chance.choice(doubted)
        doubt = case.doubts.pop(0)
        marks = self.marks_of(doubt)
        doubt.settled = marks in self.bank.payments
        reply = self.person.settle(case.handle, happened=doubt.settled, by="a person")
        print("settle", case.handle, doubt.settled)
        assert "error" not in reply
        self.met[f"settled as {doubt.settled}"] += 1
        if doubt.settled:
            self.accept(case, doubt.call, doubt.keys, doubt.after)
        elif doubt.alive:
            self.misjudged.update(marks)
        self.check_status(case)

    def end_a_hang(self):
        if not self.hanging:
            return
        late, (go, thread) = self.hanging.pop(0), self.bank.hung.pop(0)
        go.set()
        thread.join(60)
        late.alive, case = False, late.case
        print("a late payment in", case.handle)
        if late.settled is None:
            case.doubts.remove(late)
            self.accept(case, late.call, late.keys, late.after)
        elif not late.settled:
            while case.fork:
                case = case.fork
            case.doubts.append(late)
            self.met["contradiction"] += 1
        self.check_status(case)

    def let_time_pass(self):
        self.now += timedelta(hours=self.chance.choice([12, 23.5, 24, 24]))
        print("it is", self.now)

    # What must hold

    def check_status(self, case):
        told = self.person.get_session(case.handle)
        summary = summarize(self.person.ledger.history(case.handle))
        assert told["status"] == summary["status"] == self.status(case)
        assert (summary["last_action"] or START) == case.last.position
        assert one_spelling(told["state"].get("order")) == case.last.order

    def check_what_is_listed(self):
        expected = set()
        for case in self.cases.values():
            if case.doubts:
                expected.add((case.handle, "in_doubt"))
            for kind in "waiting", "approved":
                calls = self.live(case, kind).values()
                is_spent = case.last.order in self.refunded
                if any(call.action == "tip" or not is_spent for call in calls):
                    expected.add((case.handle, kind))
        items = pending_items(self.machine, self.person.ledger)
        assert {(item.session.session_id, item.status) for item in items} == expected

    def check_the_bank(self):
        """Only a person's wrong word can let anything be paid twice."""
        paid = Counter(mark for marks in self.bank.payments for mark in marks)
        assert {mark for mark, times in paid.items() if times > 1} <= self.misjudged

    def run(self, moves):
        weights = {self.step: 10, self.retry: 3, self.follow_up: 2, self.fork: 2, self.decide: 5}
        weights |= {self.settle: 3, self.end_a_hang: 0.7, self.let_time_pass: 0.3}
        handle = self.person.reset_session()["session"]
        self.cases[handle] = Case(handle)
        self.step()
        try:
            for move in self.chance.choices(list(weights), list(weights.values()), k=moves):
                move()
                if move in (self.decide, self.let_time_pass):
                    self.check_what_is_listed()
            while self.hanging:
                self.end_a_hang()
        finally:
            for go, _ in self.bank.hung:
                go.set()
        self.check_the_bank()
        for case in self.cases.values():
            self.check_status(case)


MUST_BE_MET = {
    *("runs", "repeats", "replayed", "in_doubt", "invalid_transition", "already_done"),
    *("awaiting_approval", "rejected", "approve waiting", "reject waiting", "reject approved"),
    *("forked", "cannot_fork", "settled as True", "settled as False", "contradiction"),
    "found after a first step",
}


def test_the_gate_does_what_the_model_says(tmp_path, monkeypatch, capsys, full):
    met = Counter()
    for seed in range(100 if full else 6):
        capsys.readouterr()
        print("seed", seed)
        with ExitStack() as stack:
            world = World(seed, tmp_path / str(seed), stack)
            monkeypatch.setattr("ledger.utc_now", lambda world=world: world.now)
            world.run(moves=100)
        assert verified(tmp_path / str(seed))["problems"] == []
        met += world.met
    assert met.keys() >= MUST_BE_MET
