"""A call that names no session finds its own request, rejection or doubt. Others are other work."""

from datetime import timedelta

import pytest
from shop import FIVE, ONCE, Shop, case, time_passes
from support import ORDER, bodies, sql, walk

from dict_machine import START, Gate, Machine
from dict_machine.callers import Caller

MAIL = "send", {"to": "ann"}


def post_office(sent, graph=None, initial=None, **declared):
    def draft(state, text: str = ""):
        return {"text": text} if text else {}

    def send(state, to: str, options: dict | None = None):
        sent.append(options or to)
        if to == "nobody":
            raise TimeoutError
        return {}

    def inbox(state):
        return "empty"

    graph = graph or {name: ["draft", "send"] for name in (START, "draft", "send")}
    declared = {"effects": {"send"}, "reads": {"inbox"}, "initial": initial} | declared
    return Machine("post", graph, [draft, send, inbox], **declared)


def new_conversation(gate, name=None):
    caller = Caller("none")
    caller.name = name
    return Gate(gate.machine, gate.ledger, caller)


@pytest.mark.parametrize("graph", [None, {START: ["draft"], "draft": ["send"], "send": []}])
def test_a_doubt_is_found_after_any_steps_that_left_the_state_alone(home, graph):
    sent, lost = [], ("send", {"to": "nobody"})
    with post_office(sent, graph).open(home) as gate:
        session = gate.step(*lost, gate.step("draft")["session"])["session"]
        again = new_conversation(gate).step(*lost)
        assert (again["error"], again["session"], len(sent)) == ("in_doubt", session, 1)
        other_work = new_conversation(gate).step("draft")["session"]
        assert gate.step(*lost, other_work)["session"] == other_work and len(sent) == 2


def test_another_state_or_another_named_caller_is_other_work(home):
    with post_office([], approvals={"send": True}).open(home) as gate:
        ann = new_conversation(gate, "ann")
        drafted = ann.step(*MAIL, ann.step("draft", text="Hello")["session"])["approval"]
        asked = [new_conversation(gate, name).step(*MAIL) for name in ("ann", "bob", "ann")]
    assert drafted != asked[0]["approval"] == asked[2]["approval"] != asked[1]["approval"]


def test_a_rejection_is_heard_until_it_lapses(home, monkeypatch):
    with post_office([], approvals={"send": True}).open(home) as gate:
        gate.step("draft")
        gate.reject(gate.step(*MAIL)["approval"], by="me", reason="Not to ann.")
        gate.step("send", to="bob")  # Another request there does not hide it.
        time_passes(monkeypatch, hours=23)
        for caller in gate, new_conversation(gate):
            assert caller.step(*MAIL)["reason"] == "Not to ann."
        time_passes(monkeypatch, hours=1)
        for caller in new_conversation(gate), gate:
            assert caller.step(*MAIL)["error"] == "awaiting_approval"


def test_it_is_found_by_a_later_version_with_another_start_and_without_the_index(home):
    sent = []
    with post_office(sent, initial={"day": 1}, approvals={"send": True}).open(home) as gate:
        gate.approve(gate.step(*MAIL)["approval"], by="me")
    sql(home, "DROP TABLE pending")
    later = post_office(sent, None, {"day": 2}, approvals={"send": True}, timeout=None)
    with later.open(home) as gate:
        assert gate.step(*MAIL)["state"] == {"day": 1}


def test_once_answers_first(home):
    with Shop(**ONCE, approvals={"refund": True}).open(home) as gate:
        rejected, paid = case(gate), case(gate)
        gate.reject(gate.step(*FIVE, rejected)["approval"], by="me")
        gate.approve(gate.step(*FIVE, paid)["approval"], by="me")
        gate.step(*FIVE, paid)
        case(gate)
        assert gate.step(*FIVE)["error"] == "already_done"


def test_another_sessions_answer_takes_no_caller_away_from_its_own_work(home):
    shop = Shop(approvals={"refund": True})
    with shop.open(home) as ann, shop.open(home) as bob:
        anns, bobs = case(ann), case(bob)
        assert ann.step(*FIVE)["approval"] == bob.step(*FIVE)["approval"]
        assert bob.step("deny")["session"] == bobs
        assert ann.get_session(anns)["status"] == "waiting"


def test_a_read_that_was_cut_short_hides_no_doubt(home):
    sent, lost = [], ("send", {"to": "nobody"})
    with post_office(sent, reads={"inbox", "draft"}).open(home) as gate:
        new_conversation(gate).step(*lost)
        gate.reset_session()
        with gate.ledger.writing():
            gate.ledger.append(gate.current, "draft", {}, phase="intent")
        assert gate.step(*lost)["error"] == "in_doubt" and len(sent) == 1


def test_an_approved_call_keeps_the_key_of_its_request(home):
    with post_office([], approvals={"send": True}).open(home) as gate:
        gate.approve(gate.step(*MAIL, idempotency_key="job")["approval"], by="me")
        gate.step(*MAIL)
        assert gate.step(*MAIL, idempotency_key="job")["replayed"]


def test_finding_a_request_reads_no_more_among_many(home, monkeypatch):
    with Shop(approvals={"refund": True}).open(home) as gate:
        decode, read = gate.ledger._decode, []
        monkeypatch.setattr(gate.ledger, "_decode", lambda row: read.append(row) or decode(row))
        counts = []
        for number in range(30):
            case(gate, f"A-{number}")
            read.clear()
            gate.step(*FIVE)
            counts.append(len(read))
    assert counts[-1] <= counts[1]


def test_inputs_are_compared_as_json(home):
    with post_office([]).open(home) as gate:
        first, other, *retries = (
            gate.step("send", {"to": "ann", "options": {"tries": value}}, idempotency_key="job")
            for value in (1, True, 1, 1.0)
        )
    assert other["error"] == "validation_failed"
    assert [(retry["replayed"], retry["seq"]) for retry in retries] == [(True, first["seq"])] * 2


def test_a_free_read_never_gets_the_answer_of_a_step(home):
    with post_office([]).open(home) as gate:
        session = gate.step(*MAIL, idempotency_key="job")["session"]
        assert gate.step("inbox", session=session, idempotency_key="job")["output"] == "empty"


def test_what_runs_is_what_the_person_was_shown_in_that_order(home):
    sent, order = [], {"votes": "down", "age": "up"}
    with post_office(sent, approvals={"send": True}).open(home) as gate:
        gate.approve(gate.step("send", to="ann", options=order)["approval"], by="me")
        gate.step("send", to="ann", options=dict(sorted(order.items())))
    assert list(sent[0]) == ["votes", "age"]


def test_an_action_that_needs_approval_is_an_effect(home):
    shop = Shop(approvals={"refund": True}, approval_lifetime=timedelta(hours=1))
    with shop.will(KeyboardInterrupt()).open(home) as gate:
        gate.approve(gate.step(*FIVE, case(gate))["approval"], by="me")
        with pytest.raises(KeyboardInterrupt):
            gate.step(*FIVE)
        assert gate.step(*FIVE)["error"] in ("in_doubt", "busy") and len(shop.calls) == 1


# ---- A caller's sessions -------------------------------------------------------------------------


@pytest.mark.parametrize("default", ["last", "only"])
def test_a_finished_session_takes_no_step_that_does_not_name_it(coffee, home, default):
    coffee.caller.default = default
    first = walk(coffee, ORDER)["session"]
    assert coffee.get_session()["status"] == "finished"  # It can still be looked at.
    assert coffee.step("take_order", item="mocha")["session"] != first
    coffee.step("cancel")
    assert coffee.step("pay", amount=5)["error"] == "invalid_transition"
    assert not any(entry["refused"] for entry in bodies(home) if entry["session"] == first)


@pytest.mark.parametrize("session", ["made-up", None])
def test_refusals_in_a_row_are_counted_for_each_caller(coffee, session):
    def is_told_to_stop(name):
        reply = new_conversation(coffee, name).step("fulfill", session=session)
        return "too many refusals" in reply["next_hint"]

    told = []
    for _ in range(5):
        told.append((is_told_to_stop("ann"), is_told_to_stop("bob")))
        new_conversation(coffee, "bob").step("take_order", item="latte")
    assert told == [(False, False)] * 4 + [(True, False)]
