"""Real servers die in mid-refund. The bank's own log says whether any money moved twice, or unseen.

An action with no effect_key has a bank that pays whenever it is asked: only the gate protects it.

The random test kills 600 servers with --full. The variable KILLS sets any other number:

    KILLS=10000 pytest tests/gate/test_kills.py -k at_random -s
"""

import itertools
import math
import multiprocessing
import os
import random
import re
import signal
import socket
import threading
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import pytest
from support import Wire, bodies, store, verified

pytest.importorskip("resource", reason="it takes POSIX to fork a server and limit its files")

from doomed_server import POINTS, WAYS, serve

# The SDK takes most of a second to import, so each server is forked from a process that has it.
FORKS = multiprocessing.get_context("forkserver")
SLOW_IMPORTS = ["mcp.server.stdio", "anyio._backends._asyncio", "pytest", "dict_machine"]
FORKS.set_forkserver_preload(SLOW_IMPORTS)
ONE_AT_A_TIME = threading.Lock()  # multiprocessing's list of children is not safe among threads.

DENY = "deny", {"reason": "It did not work."}
IN_AN_EFFECT = POINTS[POINTS.index("after the intent") : POINTS.index("before the reply")]
RIVALS, TRIES_AN_ORDER = 3, 5

# The least and the most that an author can say run each time, and the other ways with the slow.
QUICK_WAYS = "irreversible", "four_arguments"
each_way = pytest.mark.parametrize(
    "way", [pytest.param(way, marks=[] if way in QUICK_WAYS else pytest.mark.slow) for way in WAYS]
)


def refund(order="A-1"):
    return "refund", {"order_id": order, "amount": 40}


@contextmanager
def server(home, way, **fate):
    """A client on a new server, which is dead of SIGKILL afterwards. `point` is where it died."""
    ours, theirs = socket.socketpair()
    ours.settimeout(120)
    with ONE_AT_A_TIME, theirs:
        reached = FORKS.RawValue("b")
        reached.value = len(POINTS) - 1  # Between refunds, it is as if one had just ended.
        child = FORKS.Process(target=serve, args=(theirs, home, way, reached), kwargs=fate)
        child.start()
    pipes = SimpleNamespace(stdin=ours.makefile("w"), stdout=ours.makefile(), kill=child.kill)
    try:
        yield (client := Wire(pipes))
    finally:
        with ONE_AT_A_TIME:
            child.kill()
            child.join()
        for end in pipes.stdin, pipes.stdout, ours:
            with suppress(ConnectionError):
                end.close()
    assert child.exitcode == -signal.SIGKILL
    client.point = POINTS[reached.value]
    child.close()


def payments(home):
    """How often the bank has paid each order, by its own log."""
    log = home / "bank.log"
    return Counter(re.findall(r"for (\S+) key \w{32}\n", log.read_text() if log.exists() else ""))


def new_case(client, order):
    """A session that has looked the order up, unless the disk is full."""
    session = client.call("reset_session")["session"]
    return session and client.step("look_up", {"order_id": order}, session=session).get("session")


def standing(gate, session):
    reply = gate.get_session(session)
    return reply["state"]["stage"] if reply["status"] in ("open", "finished") else reply["status"]


def settle_by_the_banks_log(gate, home, session, order, intent):
    happened = order in payments(home)
    changes = {"stage": "refunded"} if happened else None
    return gate.settle(session, happened=happened, changes=changes, by="a clerk", intent=intent)


def assert_recovers(home, way, session, paid, stands):
    """From that much, rivals get nowhere, and the one way on ends in exactly one payment."""
    assert payments(home)["A-1"] == paid
    with WAYS[way].open(home) as gate, server(home, way) as client:
        assert standing(gate, session) == stands
        if stands != "found" and WAYS[way].once:
            assert (
                client.step(*refund(), session=new_case(client, "A-1"))["error"] == "already_done"
            )
        if stands != "found":
            assert "error" in client.step(*DENY, session=session)
            assert "error" in client.call("fork_at", sequence_id=2, session=session)
        reply = client.step(*refund(), session=session, idempotency_key="k")
        if stands == "in_doubt" and not WAYS[way].keyed:
            assert reply["error"] == "in_doubt" and payments(home)["A-1"] == paid
            settle_by_the_banks_log(gate, home, session, "A-1", reply["attempt"]["seq"])
            reply = client.step(*refund(), session=session, idempotency_key="k")
        assert reply["state"]["stage"] == standing(gate, session) == "refunded"
    assert payments(home) == {"A-1": 1}
    assert verified(home, reply["receipt"])["problems"] == []


# After trouble at each point: how often the bank has paid, and where the session stands.
AFTERMATH = {
    "before the intent": (0, "found"),
    "before the intent commits": (0, "found"),
    "after the intent": (0, "in_doubt"),
    "during the action": (1, "in_doubt"),
    "before the outcome": (1, "in_doubt"),
    "before the outcome commits": (1, "in_doubt"),
    "before the reply": (1, "refunded"),
}


@each_way
@pytest.mark.parametrize("point", POINTS)
def test_a_kill_at_each_boundary(home, way, point):
    with server(home, way, dies_at=point) as client:
        session = new_case(client, "A-1")
        with pytest.raises(ConnectionError):
            client.step(*refund(), session=session, idempotency_key="k")
    assert client.point == point
    assert_recovers(home, way, session, *AFTERMATH[point])


@each_way
@pytest.mark.parametrize("point", ["before the intent", "after the intent", "during the action"])
def test_a_disk_that_fills_in_mid_refund(home, way, point):
    paid, stands = AFTERMATH[point]
    with server(home, way, fills_at=point) as client:
        session = new_case(client, "A-1")
        replies = [client.step(*refund(), session=session, idempotency_key="k") for _ in range(3)]
    assert replies[0]["error"] == ("in_doubt" if stands == "in_doubt" else "ledger_error")
    assert all("error" in reply for reply in replies)
    assert_recovers(home, way, session, paid, stands)


class Desk:
    """Rivals that all work on the same order, in shared sessions and their own, then move on.

    Without `once` the promise is one payment for each step, so an order then has one session.
    """

    def __init__(self, home, way):
        self.home, self.way = home, way
        self.machine = WAYS[way]
        self.tries, self.sessions = itertools.count(), defaultdict(list)
        self.first_sessions = {}
        self.deaths, self.answers, self.receipts = [], [], []
        self.stopped = False

    def try_a_refund(self, client, gate, order, chance):
        if not self.sessions[order] or (self.machine.once and chance.random() < 0.3):
            if not (session := new_case(client, order)):
                return {"error": "ledger_error"}
            if not self.machine.once:
                session = self.first_sessions.setdefault(order, session)
            self.sessions[order].append(session)
        session = chance.choice(self.sessions[order])
        step = refund(order) if chance.random() < 0.9 else DENY
        reply = client.step(*step, session=session)
        if reply.get("error") == "in_doubt" and not self.machine.keyed and chance.random() < 0.5:
            settle_by_the_banks_log(gate, self.home, session, order, reply["attempt"]["seq"])
        return reply

    def one_life(self, gate, chance):
        """Work through a new server until it is killed, and return the orders that it touched."""
        fate, orders = {"delay": 0.02}, set()
        if chance.random() < 0.25:
            room = chance.choice([0, 5000, store(self.home).stat().st_size])
            fate |= {"fills_at": chance.choice(POINTS), "room": room}
        # The random wait for its kill starts at a try or, half the time, at a point in a refund.
        # On a busy machine, a wait from the start would seldom end inside one.
        first_try_at_risk = chance.randrange(2)
        if chance.random() < 0.5:
            fate |= {"dies_at": chance.choice(POINTS[:4]), "fuse": chance.uniform(0, 0.02)}
            first_try_at_risk = TRIES_AN_ORDER
        with server(self.home, self.way, **fate) as client:
            killer = threading.Timer(chance.uniform(0, 0.05), client.child.kill)
            with suppress(ConnectionError):
                for tries in itertools.count():
                    if tries == first_try_at_risk:
                        killer.start()
                    orders.add(order := f"N-{next(self.tries) // TRIES_AN_ORDER}")
                    reply = self.try_a_refund(client, gate, order, chance)
                    self.answers.append(reply.get("error", "ok"))
                    self.receipts.append(reply.get("receipt"))
            if killer.is_alive():
                killer.join()
        self.deaths.append(client.point)
        return orders

    def audit(self, gate, orders):
        paid = payments(self.home)  # First: by the time that the bank has it, the ledger must.
        assert set(paid.values()) <= {1}, f"Paid twice: {paid.most_common(3)}"
        for order in paid.keys() & orders:
            stands = {standing(gate, session) for session in self.sessions[order]}
            assert stands & {"running", "in_doubt", "refunded"}, f"{order} was paid unseen."

    def end_every_doubt(self, client, gate):
        for order, sessions in self.sessions.items():
            for session in sessions:
                if standing(gate, session) == "in_doubt" and not self.machine.keyed:
                    settle_by_the_banks_log(gate, self.home, session, order, None)
                elif standing(gate, session) == "in_doubt":
                    client.step(*refund(order), session=session)
                assert standing(gate, session) not in ("running", "in_doubt")

    def kills_in_effects(self):
        return sum(point in IN_AN_EFFECT for point in self.deaths)

    def work(self, seed, kills):
        chance = random.Random(seed)
        try:
            with self.machine.open(self.home) as gate:
                while not self.stopped and len(self.deaths) < kills + 200:
                    self.audit(gate, self.one_life(gate, chance))
                    if len(self.deaths) >= kills and self.kills_in_effects() >= kills / 10:
                        break
        finally:
            self.stopped = True


@pytest.mark.parametrize("way", WAYS)
def test_kills_at_random_among_rivals_on_a_filling_disk(home, way, full):
    in_all = int(os.environ.get("KILLS") or (600 if full else 36))
    desk, kills = Desk(home, way), math.ceil(in_all / len(WAYS))
    with WAYS[way].open(home) as gate:
        gate.reset_session()
        with ThreadPoolExecutor(RIVALS) as pool:
            list(pool.map(desk.work, range(RIVALS), [kills] * RIVALS))
        desk.audit(gate, desk.sessions.keys())
        with server(home, way) as client:
            desk.end_every_doubt(client, gate)
    paid, entries = payments(home), bodies(home)
    order_of = {session: order for order, own in desk.sessions.items() for session in own}
    refunds = [entry for entry in entries if entry["action"] == "refund" and "changed" in entry]
    refunded = Counter(order_of[entry["session"]] for entry in refunds)
    assert refunded == paid == dict.fromkeys(paid, 1) and len(paid) >= kills // 10
    assert verified(home, *filter(None, desk.receipts))["problems"] == []

    answers = Counter(desk.answers)
    print(f"{len(desk.deaths)} kills, {desk.kills_in_effects()} of them inside an effect")
    print(f"{len(paid)} payments", dict(answers))
    assert len(desk.deaths) >= kills and desk.kills_in_effects() >= kills / 10
    if kills >= 300:  # Every kind of trouble has really been met.
        assert {"busy", "in_doubt", "ledger_error"} <= answers.keys()
        assert ("already_done" in answers) == bool(desk.machine.once)
