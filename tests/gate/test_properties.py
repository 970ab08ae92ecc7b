"""Seeded properties: the gate against a few-line model, and parsers against anything at all."""

import json
import re
import tempfile
from contextlib import ExitStack

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test
from support import ORDER, TICKET, bodies, spliced, verified, walk

import coffee_agent
import triage_agent
from ledger import verify_file

# Each graph again, as the paths that it allows. Nothing here is taken from the agents.
MODELS = {
    "coffee": (
        coffee_agent.MACHINE,
        dict(ORDER) | {"pay": {"amount": 1000}, "cancel": {}},
        r"(take_order (add_modifier )*(cancel |pay (fulfill )?)?)?",
    ),
    "triage": (
        triage_agent.MACHINE,
        dict(TICKET) | {"escalate": {"team": "fraud", "reason": "Odd."}},
        r"(classify ((gather_context )+(resolve |escalate )?)?)?",
    ),
}
FINAL = {"pay", "fulfill", "cancel", "resolve", "escalate"}
PICK = st.integers(0, 1000)


class Model(RuleBasedStateMachine):
    def __init__(self, machine, inputs, pattern):
        super().__init__()
        self.machine, self.inputs, self.pattern = machine, inputs, pattern
        self.stack = ExitStack()
        self.home = self.stack.enter_context(tempfile.TemporaryDirectory())
        self.paths = {}  # session: its accepted steps, as (seq, action)
        self.origins = {}  # session: the first session of its line of forks
        self.closed, self.answered = set(), []
        self.restart()
        self.reset()

    def allowed(self, session):
        path = "".join(f"{action} " for _, action in self.paths[session])
        actions = [] if session in self.closed else self.inputs
        return {action for action in actions if re.fullmatch(self.pattern, f"{path}{action} ")}

    def session(self, pick):
        return list(self.paths)[-1 - pick % len(self.paths)]

    @rule()
    def restart(self):
        self.gate = self.stack.enter_context(self.machine.open(self.home))

    @rule()
    def reset(self):
        session = self.gate.reset_session()["session"]
        self.paths[session], self.origins[session] = [], session

    @rule(which=PICK, picks=st.lists(st.tuples(PICK, st.booleans()), min_size=1, max_size=5))
    def steps(self, which, picks):
        session = self.session(which)
        for pick, wild in picks:
            allowed = self.allowed(session)
            choices = sorted(self.inputs if wild or not allowed else allowed)
            action = choices[pick % len(choices)]
            call = action, self.inputs[action], session, f"key {len(self.answered)}"
            reply = self.gate.step(*call)
            assert reply.get("error") == (None if action in allowed else "invalid_transition")
            if action in allowed:
                self.paths[session].append((reply["seq"], action))
                self.answered.append((call, reply))
            assert set(reply["valid_next_actions"]) == self.allowed(session)

    @rule(pick=PICK)
    def retry(self, pick):
        if self.answered:
            call, reply = self.answered[pick % len(self.answered)]
            again = self.gate.step(*call)
            assert again == reply | {"replayed": True, "next_hint": again["next_hint"]}

    @rule(which=PICK, pick=PICK)
    def fork(self, which, pick):
        session = self.session(which)
        if path := self.paths[session]:
            cut = pick % len(path) + 1
            reply = self.gate.fork_at(path[cut - 1][0], session)
            barred = session in self.closed or FINAL & {action for _, action in path[cut:]}
            assert reply.get("error") == ("cannot_fork" if barred else None)
            if not barred:
                self.closed.add(session)
                self.paths[reply["session"]] = path[:cut]
                self.origins[reply["session"]] = self.origins[session]
                assert set(reply["valid_next_actions"]) == self.allowed(reply["session"])

    def teardown(self):
        with self.stack:
            accepted = [entry for entry in bodies(self.home) if not entry["refused"]]
            final = [
                (self.origins[e["session"]], e["action"]) for e in accepted if e["action"] in FINAL
            ]
            assert len(final) == len(set(final))
            assert verified(self.home)["ok"]


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_no_mix_of_calls_leaves_the_graph_or_pays_twice(name, full):
    size = settings(max_examples=300 if full else 25, stateful_step_count=25)
    run_state_machine_as_test(lambda: Model(*MODELS[name]), settings=size)


TEXT = st.text(st.characters(exclude_categories=()), max_size=8)
NAMES = TEXT | st.sampled_from(["item", "qty", "id", "title", "body", "seq", "prev", "hash"])
ANYTHING = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=4),
    max_leaves=8,
)
AS_TEXT = ANYTHING.map(json.dumps)


@given(
    action=st.just("take_order") | ANYTHING,
    inputs=ANYTHING | AS_TEXT,
    others=st.dictionaries(st.sampled_from(["session", "idempotency_key", "qty"]), ANYTHING),
)
@settings(max_examples=300)
@pytest.mark.slow
def test_any_call_gets_a_recorded_answer_that_can_be_sent(coffee, action, inputs, others):
    coffee.current = None
    for reply in coffee.step(action, inputs, **others), coffee.fork_at(inputs, **others):
        assert reply["seq"] is not None
        assert json.dumps(reply, ensure_ascii=False, allow_nan=False).encode()


def test_any_ledger_file_is_intact_only_if_it_holds_what_was_written(coffee, tmp_path):
    walk(coffee, ORDER[:2])
    sound, file = "".join(coffee.ledger.export()), tmp_path / "ledger.jsonl"

    def entries(text):
        return [json.loads(line) for line in text.splitlines() if line.strip()]

    @given(st.binary() | AS_TEXT.map(str.encode) | spliced(sound.encode()))
    @settings(max_examples=400)
    def check(data):
        file.write_bytes(data)
        result = verify_file(file)
        if result["ok"]:
            assert entries(data.decode()) == entries(sound)[: result["entries"]]
        else:
            assert all(problem["message"] for problem in result["problems"])

    check()
