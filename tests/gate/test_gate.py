"""The two workflows, stepped from plain Python on real stores."""

import json

import pytest
from support import ORDER, TICKET, bodies, sql, store, verified, walk

import coffee_agent
from dict_machine.inputs import MAX_TEXT

EVERY_REPLY = {
    "session",
    "seq",
    "receipt",
    "valid_next_actions",
    "next_action_schemas",
    "next_hint",
}


def test_an_order_runs_to_its_end(coffee, home):
    first = coffee.step("take_order", {"item": "mocha", "qty": 2})
    assert first.keys() == EVERY_REPLY | {"action", "state"}
    assert first["valid_next_actions"] == ["add_modifier", "pay", "cancel"]
    assert first["next_action_schemas"]["add_modifier"]["modifier"]["enum"][0] == "extra_shot"
    last = walk(coffee, [ORDER[1], ("pay", {"amount": 11.1}), ORDER[3]])
    assert last["state"] == {
        "stage": "fulfilled",
        "item": "mocha",
        "qty": 2,
        "modifiers": ["syrup"],
        "total": 11,
        "paid_amount": 11.1,
        "change": 0.1,
    }
    assert (last["seq"], last["valid_next_actions"]) == (4, [])
    [(newest,)] = sql(home, "SELECT hash FROM entries WHERE seq = 4")
    assert last["receipt"] == "4:" + newest.removeprefix("sha256:")[:32]


def test_a_ticket_can_be_escalated(triage):
    last = walk(triage, [*TICKET[:2], ("escalate", {"team": "fraud", "reason": "Odd."})])
    assert last["state"] == {
        "stage": "escalated",
        "category": "billing",
        "priority": "high",
        "notes": ["Charged twice."],
        "escalated_to": "fraud",
        "reason": "Odd.",
    }


def test_a_refusal_changes_nothing_and_is_recorded(coffee, home):
    reply = coffee.step("pay", {"amount": 5})
    assert reply.keys() == EVERY_REPLY | {"error", "requested", "message"}
    assert (reply["error"], reply["requested"]) == ("invalid_transition", "pay")
    assert reply["valid_next_actions"] == ["take_order"]
    assert coffee.get_session()["state"] == {"stage": "new"}
    [entry] = bodies(home)
    assert (entry["refused"], entry["refusal_reason"]) == (True, "invalid_transition")


def test_an_unknown_action_gets_the_nearest(coffee):
    reply = coffee.step("take-order")
    assert reply["error"] == "unknown_action"
    assert "Did you mean 'take_order'?" in reply["message"]
    assert reply["known_actions"] == ["take_order", "add_modifier", "pay", "fulfill", "cancel"]


@pytest.mark.parametrize(
    "call",
    [
        {"inputs": '{"item": "tea", "qty": 2}'},
        {"item": "tea", "qty": 2},
        {"inputs": {"item": "tea"}, "qty": "2"},
        {"inputs": {"item": "tea", "qty": 2.0}},
        {"inputs": {"item": "tea", "qty": " 2 "}, "session": None, "idempotency_key": None},
    ],
)
def test_inputs_are_taken_as_models_send_them(coffee, call):
    state = coffee.step("take_order", **call)["state"]
    assert (state["item"], state["qty"], type(state["qty"])) == ("tea", 2, int)


def test_loose_spellings_are_understood(coffee):
    steps = [
        ("take_order", {"item": "tea", "qty": None}),
        ("add_modifier", {"modifier": "Extra Shot"}),
        ("pay", {"amount": "6.50"}),
    ]
    state = walk(coffee, steps)["state"]
    assert (state["qty"], state["modifiers"], state["change"]) == (1, ["extra_shot"], 0.5)


@pytest.mark.parametrize(
    ("inputs", "blamed"),
    [
        ({}, {"item"}),
        ({"item": " \u200b\n"}, {"item"}),
        ({"item": "a\ud800"}, {"item"}),
        ({"item": ["tea"]}, {"item"}),
        ({"item": "x" * (MAX_TEXT + 1)}, {"item"}),
        *[({"item": "tea", "qty": q}, {"qty"}) for q in (2.5, True, 0, 101, 10**30, "two", "1_0")],
        ({"qty": -1, "size": "large"}, {"item", "qty", "size"}),
        ('{"item": ', {"inputs"}),
        ("[" * 100_000, {"inputs"}),
        (["tea"], {"inputs"}),
    ],
    ids=lambda value: "" if isinstance(value, set) else ascii(value)[:30],
)
def test_bad_inputs_are_refused_by_name(coffee, home, inputs, blamed):
    reply = coffee.step("take_order", inputs)
    assert (reply["error"], set(reply["details"])) == ("validation_failed", blamed)
    assert reply["reason"]
    assert len(json.dumps(reply, ensure_ascii=False).encode()) < 2000
    assert len(json.dumps(bodies(home))) < 2000


NOT_PAYMENTS = [float("nan"), float("inf"), "NaN", "nan", "-Infinity", "inf", "1e999", True]


@pytest.mark.parametrize(
    "inputs",
    [{"amount": amount} for amount in [*NOT_PAYMENTS, 4.99, -5, 5.001]]
    + ['{"amount":NaN}', '{"amount":Infinity}', '{"amount":1e999}'],
    ids=repr,
)
def test_only_enough_whole_cents_pay(coffee, inputs):
    walk(coffee, ORDER[:1])
    assert list(coffee.step("pay", inputs)["details"]) == ["amount"]
    assert coffee.get_session()["state"]["stage"] == "ordered"


def test_nonsense_does_not_close_a_ticket(triage):
    bad = [{"category": "banana", "priority": "high"}, {"note": ""}, {"resolution": " "}]
    for (action, good), inputs in zip(TICKET, bad, strict=True):
        assert list(triage.step(action, inputs)["details"]) == list(inputs)[:1]
        walk(triage, [(action, good)])


def test_hints_grow_firmer(coffee):
    walk(coffee, ORDER[:2])
    hints = [coffee.step("pay", {"amount": 1})["next_hint"] for _ in range(5)]
    assert ["A valid call" in hint for hint in hints] == [False, False, True, True, True]
    assert ["ask the user" in hint for hint in hints] == [False, False, False, False, True]
    call = json.loads(hints[2].partition("A valid call to step: ")[2])
    assert coffee.step(**call)["state"]["stage"] == "paid"


@pytest.mark.parametrize("session", [None, "s0000000000"])
def test_a_model_is_told_to_stop_when_there_is_no_way_on(coffee, session):
    walk(coffee, ORDER)
    hints = [coffee.step("pay", session=session)["next_hint"] for _ in range(6)]
    assert ["ask the user" in hint for hint in hints] == [False] * 4 + [True] * 2


def test_a_wide_refusal_is_recorded_small(coffee, home):
    coffee.step("take_order", {str(n): [["x" * 1000] * 20] * 20 for n in range(20)})
    assert len(json.dumps(bodies(home))) < 20_000


@pytest.mark.parametrize("handle", ["s0000000000", "s", "%", "\ud800", 7, ["s"]], ids=ascii)
def test_an_unknown_handle_is_refused_not_replaced(coffee, home, handle):
    walk(coffee, ORDER[:1])
    reply = coffee.step(*ORDER[0], session=handle)
    assert (reply["error"], reply["session"], reply["seq"]) == ("unknown_session", None, 2)
    assert bodies(home)[1]["session"] is None
    for tool in coffee.get_session, coffee.reset_session:
        assert tool(session=handle)["error"] == "unknown_session"


def test_no_session_is_forgotten(coffee, home):
    handles = [coffee.reset_session()["session"] for _ in range(150)]
    with coffee_agent.MACHINE.open(home) as later:
        listed = later.get_session()["sessions"]
        assert [summary["session"] for summary in listed] == handles[:-21:-1]
        assert walk(later, ORDER, handles[0])["state"]["stage"] == "fulfilled"


def test_reading_records_and_creates_nothing(coffee, home):
    assert coffee.get_session()["sessions"] == []
    assert not home.exists()
    walk(coffee, ORDER[:2])
    assert [item["seq"] for item in coffee.get_session()["history"]] == [1, 2]
    assert len(bodies(home)) == 2


def test_a_key_returns_its_answer_again(coffee, home):
    first = coffee.step(*ORDER[0], idempotency_key="k")
    walk(coffee, ORDER[1:])
    with coffee_agent.MACHINE.open(home) as later:
        again = later.step(*ORDER[0], idempotency_key="k")
    assert again == first | {"replayed": True, "next_hint": again["next_hint"]}
    assert "nothing new was done" in again["next_hint"] and "new key" in again["next_hint"]
    assert len(bodies(home)) == 4


def test_a_key_is_for_one_call_and_a_refusal_uses_none(coffee):
    assert "error" in coffee.step("pay", idempotency_key="k")
    assert "error" not in coffee.step(*ORDER[0], idempotency_key="k")
    for session in coffee.current, None:
        coffee.current = session
        reply = coffee.step("take_order", {"item": "tea"}, idempotency_key="k")
        assert list(reply["details"]) == ["idempotency_key"]


def test_a_key_belongs_to_its_session_and_to_its_forks(coffee, home):
    for _ in range(2):
        session = coffee.reset_session()["session"]
        replies = [coffee.step(*step, session, str(key)) for key, step in enumerate(ORDER[:3])]
        assert [reply.keys() & {"error", "replayed"} for reply in replies] == [set()] * 3
    fork = coffee.fork_at(seq=replies[-1]["seq"])["session"]
    again = coffee.step(*ORDER[2], fork, "2")
    assert (again["replayed"], again["seq"], again["session"]) == (True, replies[-1]["seq"], fork)
    assert [entry["action"] for entry in bodies(home)].count("pay") == 2


@pytest.mark.parametrize("nothing", ["null", "None", " "])
def test_a_word_for_nothing_is_no_key_and_no_session(coffee, nothing):
    for seq in 1, 2:
        coffee.current = None
        assert coffee.step(*ORDER[0], nothing, nothing)["seq"] == seq


def test_what_the_ledger_hands_out_is_a_copy(coffee):
    session = walk(coffee, [("take_order", {"item": "tea", "qty": 3})])["session"]
    with coffee.ledger.writing():
        coffee.ledger.history(session)[0]["changed"]["total"] = 0
        coffee.get_session()["state"]["total"] = 0
    coffee.step(*ORDER[1])["state"]["total"] = 0
    assert "The total is 16.00" in coffee.step("pay", {"amount": 0})["message"]


@pytest.mark.parametrize("steps", [3, 4])
def test_no_step_follows_the_loss_of_a_sessions_last_entry(coffee, home, steps):
    session = walk(coffee, ORDER[:steps])["session"]
    coffee.reset_session()
    sql(home, "DELETE FROM entries WHERE seq = ?", steps)
    reply = coffee.step(*ORDER[steps - 1], session)
    assert reply["error"] == "ledger_error" and "missing" in reply["message"]


def test_a_fork_goes_back_and_closes_the_old_session(coffee):
    old = walk(coffee, ORDER[:2])["session"]
    fork = coffee.fork_at(1)
    assert fork["session"] != old and fork["state"]["modifiers"] == []
    assert coffee.step("cancel", session=old)["error"] == "invalid_transition"
    assert coffee.fork_at(1, session=old)["error"] == "cannot_fork"
    assert coffee.fork_at(2, session=fork["session"])["error"] == "unknown_sequence_id"
    assert coffee.fork_at("1", session=fork["session"])["state"] == fork["state"]  # Inherited.


def test_a_fork_cannot_skip_a_gate(triage):
    walk(triage, TICKET[:1])
    failed = triage.step("gather_context", {"note": ""})
    assert triage.fork_at(failed["seq"])["error"] == "cannot_fork_to_refusal"
    triage.fork_at(1)
    assert triage.step(*TICKET[2])["error"] == "invalid_transition"


def test_no_fork_pays_twice(coffee, home):
    walk(coffee, ORDER[:3])
    assert coffee.fork_at(2)["error"] == "cannot_fork"
    assert coffee.fork_at(3)["valid_next_actions"] == ["fulfill"]
    assert coffee.fork_at(1)["error"] == "cannot_fork"  # Nor through an inherited payment.
    with coffee_agent.MACHINE.open(home) as stranger:
        assert stranger.fork_at(99)["error"] == "unknown_sequence_id"
        assert stranger.fork_at(1)["error"] == "cannot_fork"


@pytest.mark.parametrize(
    "damage",
    [
        "UPDATE entries SET body = replace(body, '6.0', '0.0') WHERE seq = 2",
        "UPDATE entries SET body = '' WHERE seq = 2",
        "UPDATE entries SET session = 'other' WHERE seq = 2",
        "DELETE FROM entries WHERE seq = 2",
    ],
)
def test_no_step_rests_on_a_damaged_entry(coffee, home, damage):
    walk(coffee, [*ORDER[:2], ORDER[1]])
    sql(home, damage)
    reply = coffee.step("pay", {"amount": 100})
    assert (reply["error"], reply["seq"], reply["receipt"]) == ("ledger_error", None, None)
    assert sql(home, "SELECT max(seq) FROM entries") == [(3,)]
    assert "error" not in coffee.reset_session()
    assert walk(coffee, ORDER)["state"]["stage"] == "fulfilled"


def test_the_indexes_can_be_dropped(coffee, home):
    handle = coffee.step(*ORDER[0], idempotency_key="k")["session"]
    sql(home, "DROP TABLE unfinished")
    for (name,) in sql(home, "SELECT name FROM sqlite_master WHERE type = 'index'"):
        sql(home, f"DROP INDEX {name}")
    with coffee_agent.MACHINE.open(home) as later:
        assert [summary["session"] for summary in later.get_session()["sessions"]] == [handle]
        assert later.step(*ORDER[0], idempotency_key="k")["seq"] == 1
    assert verified(home)["ok"]


def test_a_growing_list_is_not_stored_again(triage, home):
    last = walk(triage, [TICKET[0], *[TICKET[1]] * 400])
    assert len(last["state"]["notes"]) == 400
    sizes = [size for (size,) in sql(home, "SELECT length(body) FROM entries WHERE seq > 2")]
    assert max(sizes) - min(sizes) < 10
    assert store(home).stat().st_size < 400 * 1000


def test_a_step_does_no_more_work_beside_other_sessions(coffee):
    def work_of_a_step():
        instructions = []
        coffee.reset_session()
        coffee.ledger._connect().set_progress_handler(lambda: instructions.append(1), 1)
        coffee.step(*ORDER[0], idempotency_key=coffee.current)
        coffee.ledger._connect().set_progress_handler(None, 1)
        return len(instructions)

    coffee.reset_session()
    few = work_of_a_step()
    with coffee.ledger.writing():
        for n in range(3000):
            coffee.ledger.append(f"other{n}", "take_order", {}, idempotency_key=f"k{n}")
    assert 0 < work_of_a_step() < 1.2 * few  # Counted in SQLite's instructions, not in time.
