"""`once` holds while a workflow is edited; and each setting and each error has one meaning."""

import runpy
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from shop import FIVE, ONCE, Shop, case
from support import COFFEE, bodies, command

from dict_machine import START, Machine, MachineError

BILLING = """
from dict_machine import START, Machine

def charge(state, invoice: str, amount: float = 100):
    return {}

def invoice_and_amount(state, inputs):
    return [inputs["invoice"]EDIT, inputs["amount"]]

MACHINE = Machine(
    "billing", {START: ["charge"], "charge": ["charge"]}, [charge],
    once={"charge": invoice_and_amount},
)
"""


def charge(home, edit, **inputs):
    file = home.with_name(f"billing{len(edit)}.py")
    file.write_text(BILLING.replace("EDIT", edit))
    with runpy.run_path(file)["MACHINE"].open(home) as gate:
        return gate.step("charge", inputs).get("error", "paid")


def test_a_default_and_that_value_spelt_out_have_one_mark(home):
    assert charge(home, "", invoice="a") == "paid"
    assert charge(home, "", invoice="a", amount=100) == "already_done"


def test_a_once_function_may_be_edited_and_edited_back(home):
    assert [charge(home, "", invoice=name) for name in ("a", "B")] == ["paid"] * 2
    edited = [charge(home, ".upper()", invoice=name) for name in ("A", "b", "c")]
    assert edited == ["already_done", "already_done", "paid"]
    assert [charge(home, "", invoice=name) for name in ("c", "a")] == ["already_done"] * 2
    assert [entry["action"] for entry in bodies(home)].count("mark_once") == 2  # For a and c.


def test_a_once_function_may_call_a_file_that_is_edited(home, tmp_path):
    program = BILLING.replace('inputs["invoice"]EDIT', 'tidy(inputs["invoice"])')
    ending = "with MACHINE.open('store') as gate: print(gate.step('charge', invoice='a'))"
    (tmp_path / "agent.py").write_text(f"from helper import tidy\n{program}{ending}")
    said = []
    for edit in "", ".upper()":
        (tmp_path / "helper.py").write_text(f"def tidy(text): return text{edit}")
        said.append("already_done" in command(tmp_path / "agent.py", cwd=tmp_path).stdout)
    assert said == [False, True]


def test_marks_follow_a_rename_both_ways(home):
    old = Shop(**ONCE)
    new = Shop(name="repay", once={"repay": "order_id"}, renamed={"refund": "repay"})
    with old.open(home) as yesterday, new.open(home) as today:
        for order in "A-1", "A-2":
            assert "error" not in today.step("repay", FIVE[1], case(today, order))
            assert yesterday.step(*FIVE, case(yesterday, order))["error"] == "already_done"
        assert "error" not in yesterday.step(*FIVE, case(yesterday, "A-3"))
        assert today.step("repay", FIVE[1], case(today, "A-3"))["error"] == "already_done"


def test_the_default_home_is_the_folder_of_the_store_in_use(tmp_path, private_home):
    def where(state):
        return {"home": machine.default_home()}

    machine = Machine("notes", {START: ["where"], "where": []}, [where], effects={"where"})
    with machine.open(tmp_path / "a") as one, machine.open(tmp_path / "b") as other:
        assert one.step("where")["state"]["home"] == str(tmp_path / "a")
        assert other.step("where")["state"]["home"] == str(tmp_path / "b")
        with ThreadPoolExecutor() as pool:
            assert pool.submit(machine.default_home).result() == str(tmp_path / "b")
    assert Path(machine.default_home()) == private_home / ".notes"


@pytest.mark.parametrize("place", ["guard", "once", "approvals"])
def test_a_lambda_is_named_as_the_cause(place):
    def act(state): ...

    graph = {START: [("act", lambda state: True) if place == "guard" else "act"], "act": []}
    rules = {} if place == "guard" else {place: {"act": lambda state, inputs: True}}
    with pytest.raises(MachineError, match="A lambda will not do"):
        Machine("m", graph, [act], **rules)


def test_a_projects_own_ledger_module_is_named_as_the_cause(tmp_path):
    (tmp_path / "ledger.py").write_text("BALANCES = {}\n")
    agent = "try:\n import dict_machine\nexcept ImportError as error:\n print(error)"
    (tmp_path / "agent.py").write_text(agent)
    said = command(tmp_path / "agent.py").stdout
    assert str(tmp_path / "ledger.py") in said and "vendor --library" in said


@pytest.mark.parametrize(("cup", "extra", "total"), [(4.20, 0.10, 12.8), (0.10, 0.35, 1.0)])
def test_coffee_is_exact_at_any_price(home, cup, extra, total):
    cafe = runpy.run_path(COFFEE)
    cafe["take_order"].__globals__.update(CUP_PRICE=cup, MODIFIER_PRICE=extra)
    with cafe["MACHINE"].open(home) as gate:
        assert gate.step("take_order", item="tea", qty=3)["state"]["total"] == round(3 * cup, 2)
        for _ in range(2):
            gate.step("add_modifier", modifier="syrup")
        state = gate.step("pay", amount=total)["state"]
    assert (state["total"], state["change"]) == (total, 0)
