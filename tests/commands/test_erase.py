"""sessions erase: any agent can erase a session's words, and no other session's."""

import json
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import COFFEE, ORDER, ROOT, bodies, command, store, verified, walk

from coffee_agent import MACHINE
from dict_machine import START, Machine
from dict_machine.commands.erase import FEW_PHRASES, phrase_finder

CARD = "4242424242424242"


def erase(home, *words, code=0):
    done = command(COFFEE, "sessions", "erase", *words, "--home", home, code=code)
    return done.stdout + done.stderr


def is_stored(home, text=CARD):
    return any(text.encode() in file.read_bytes() for file in home.rglob("*") if file.is_file())


def order(home, item):
    with MACHINE.open(home) as gate:
        return walk(gate, [("take_order", {"item": item})])


def test_it_says_what_it_would_erase_and_needs_a_yes(home):
    session = order(home, CARD)["session"]
    said = erase(home, session[:6], code=1)
    assert f"This would erase session {session}." in said and "Give --yes" in said
    assert is_stored(home)
    assert erase(home, "last", "--yes").startswith(f"Erased session {session}.")
    assert not is_stored(home) and verified(home)["ok"]


@pytest.mark.parametrize("named", range(3))
def test_all_the_forks_go_whichever_is_named(coffee, home, named):
    other, first = order(home, "tea"), order(home, CARD)
    sessions = [first["session"]]
    for _ in range(2):  # The second fork inherits nothing of the first, which it closes.
        sessions.append(coffee.fork_at(first["seq"], sessions[-1])["session"])
        assert "error" in coffee.step("fulfill", {"note": CARD}, session=sessions[-1])
    said = erase(home, sessions[named], "--yes")
    assert all(session in said for session in sessions)
    assert not is_stored(home) and verified(home)["ok"]
    assert {coffee.get_session(session)["status"] for session in sessions} == {"erased"}
    walk(coffee, ORDER[1:], other["session"])


def test_a_refusal_that_quotes_it_goes_too(coffee, home):
    assert "error" in coffee.step("pay", {"amount": f"card {CARD}"})  # It begins a session.
    assert "error" in coffee.step("take_order", {"item": CARD}, session="s0")
    assert "error" in coffee.step("take_order", {"item": "another's latte"}, session="s0")
    assert "seq:2" in erase(home, order(home, CARD)["session"], "--yes")
    assert not is_stored(home) and is_stored(home, "another's latte")


def test_other_sessions_with_its_words_are_only_listed(coffee, home):
    session, other = (order(home, CARD)["session"] for _ in range(2))
    seq = coffee.step("take_order", {"item": CARD}, session="s0")["seq"]
    suspects = re.findall("sessions erase (.*)", erase(home, session, "--yes"))
    assert {*suspects} == {other, f"seq:{seq}"}
    assert {entry["session"] for entry in bodies(home) if "erased_by" in entry} == {session}
    for suspect in suspects:
        erase(home, suspect, "--yes")
    assert not is_stored(home) and verified(home)["ok"]


def test_a_stock_phrase_is_no_sign(coffee, home):
    sessions = [order(home, "a large flat white")["session"] for _ in range(22)]
    assert "sessions erase" not in erase(home, sessions[0], "--yes")


def test_one_entry_goes_alone_only_if_nothing_rests_on_it(coffee, home):
    session = order(home, "tea")["session"]
    coffee.step("fulfill", session=session)
    before = bodies(home)
    for name, why in [
        ("seq:1", f"`sessions erase {session}`"),
        ("seq:9", "no entry at seq:9"),
        ("seq:2", f"is in session {session}"),
        ("s0x", "No session matches"),
    ]:
        assert why in erase(home, name, "--yes", code=1)
    assert bodies(home) == before


def search(state, query: str):
    return "1 match"


def add_note(state, text: str):
    return {}


CRM = Machine("crm", {START: ["add_note"], "add_note": []}, [search, add_note], reads={"search"})


def test_a_read_in_no_session_goes_with_the_work_that_it_quotes(home):
    with CRM.open(home) as gate:
        gate.step("search", {"query": CARD})
        gate.step("search", {"query": "another customer's name"})
        gate.step("add_note", {"text": CARD})
    assert "what quotes it (seq:1)" in erase(home, "last", "--yes")
    assert not is_stored(home) and is_stored(home, "another customer") and verified(home)["ok"]


def test_a_read_that_the_work_quotes_is_listed_and_can_go_alone(home):
    with CRM.open(home) as gate:
        gate.step("search", {"query": CARD})
        gate.step("add_note", {"text": f"The card {CARD} has expired."})
    assert re.findall("sessions erase (.*)", erase(home, "last", "--yes")) == ["seq:1"]
    erase(home, "seq:1", "--yes")
    assert not is_stored(home) and verified(home)["ok"]


def test_a_programs_own_record_can_go_unless_something_rests_on_it(coffee, home):
    with coffee.ledger.writing():
        coffee.ledger.append(None, "import", {"card": CARD})
        coffee.ledger.append(None, "import", {}, topic="T-1")
    erase(home, "seq:1", "--yes")
    assert not is_stored(home) and verified(home)["ok"]
    assert "record of 'T-1'" in erase(home, "seq:2", "--yes", code=1)
    assert "record of an erasure" in erase(home, "seq:3", "--yes", code=1)


@given(st.text("ab", min_size=30, max_size=80), st.data())
def test_the_index_of_phrases_finds_what_a_plain_search_does(text, data):
    cuts = data.draw(st.lists(st.tuples(st.integers(0, len(text) - 12), st.integers(12, 30))))
    phrases = {text[start : start + length] + end for start, length in cuts for end in ("", "a")}
    phrases |= {f"{number:012}" for number in range(FEW_PHRASES + 1)}
    assert phrase_finder(phrases)(text) == {phrase for phrase in phrases if phrase in text}


def test_a_session_in_doubt_is_refused_and_one_that_paid_is_erased(home):
    released = ROOT / "tests/stored_data/aa8cf74"
    sessions = json.loads((released / "said.json").read_text())["desk"]["named"]
    home.mkdir()
    shutil.copy(released / "desk.sqlite3", store(home))
    words = released / "desk_agent.py", "sessions", "erase", "--home", home
    for flags in [], ["--yes"]:
        assert "in doubt" in command(*words, *flags, sessions["in doubt"], code=1).stderr
    command(*words, "--yes", sessions["paid"])
    assert is_stored(home, '"A-7"') and not is_stored(home, '"A-1"') and verified(home)["ok"]
