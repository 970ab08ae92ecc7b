"""What the author of a new workflow meets: types, guards, mistakes and edits."""

import re
import sys
from typing import Annotated, Literal

import pytest
from support import bodies, verified, walk

from dict_machine import START, Input, Machine, MachineError, Refusal


def draft(state):
    return {"words": 0}


def publish(state):
    return {"stage": "published"}


def machine(graph=None, actions=(draft, publish), **options):
    graph = graph or {START: ["draft"], "draft": ["publish"], "publish": []}
    return Machine("blog", graph, actions, **options)


def only(action):
    return machine({START: [action.__name__], action.__name__: []}, [action])


def guarded(guard):
    return machine({START: ["draft"], "draft": [("publish", guard), "draft"], "publish": []})


def everything(
    state,
    title: Annotated[str, Input("the headline", maximum=5)],
    ratio: Annotated[float, Input(minimum=0, maximum=1)],
    public: bool,
    stars: Literal[1, 2, 3],
    tags: Annotated[list[Literal["a_b", "c"]], Input(maximum=2)],
    pages: int | None = None,
):
    return {"got": [title, ratio, public, stars, tags, pages]}


def test_every_input_type_is_converted(home):
    given = {"title": "Hi", "ratio": ".5", "public": "false", "stars": "2", "tags": '["A b"]'}
    with only(everything).open(home) as gate:
        schemas = gate.get_session()["next_action_schemas"]["everything"]
        reply = gate.step("everything", given)
    assert reply["state"]["got"] == ["Hi", 0.5, False, 2, ["a_b"], None]
    assert schemas["title"] == {"type": "string", "description": "the headline", "maxLength": 5}
    assert schemas["pages"] == {"type": "integer", "default": None}


def test_every_input_type_is_checked(home):
    given = {"title": "Too long", "ratio": 2, "public": 1, "stars": 4, "tags": ["d"], "pages": 1.5}
    with only(everything).open(home) as gate:
        assert gate.step("everything", given)["details"].keys() == given.keys()


def long_enough(post):
    """A post needs some words."""
    return post["words"] > 0


def embargoed(post):
    raise Refusal(f"Only {post['words']} words so far.")


@pytest.mark.parametrize(
    ("guard", "why"), [(long_enough, "A post needs some words."), (embargoed, "Only 0 words")]
)
def test_a_guard_closes_its_edge_and_says_why(home, guard, why):
    with guarded(guard).open(home) as gate:
        assert gate.step("draft")["valid_next_actions"] == ["draft"]
        reply = gate.step("publish")
    assert (reply["error"], reply["guard"]) == ("invalid_transition", guard.__name__)
    assert guard.__name__ in reply["message"] and why in reply["message"]


def misspelt(post):
    return post["wrods"] > 0


def chatty(post):
    return "not yet"


@pytest.mark.parametrize(("guard", "kind"), [(misspelt, "KeyError"), (chatty, "TypeError")])
def test_a_broken_guard_is_an_error_not_a_dead_end(home, guard, kind):
    with guarded(guard).open(home) as gate:
        assert f"'{guard.__name__}' on 'publish'" in gate.step("draft")["next_hint"]
        reply = gate.step("publish")
        assert (reply["error"], reply["error_type"]) == ("action_error", kind)
        assert gate.get_session()["status"] == "open"


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        ({"draft": ["pubish"], "publish": []}, "'pubish', which is not in the graph. Did you mean"),
        ({"draft": []}, "The action 'publish' is not in the graph"),
        ({"draft": ["print"], "print": [], "publish": []}, "'print' is in the graph, but not"),
        ({"draft": [], "publish": []}, "'publish' can never be reached"),
        ({START: ["draft", "publish"], "draft": ["draft"], "publish": []}, "no way to finish"),
        ({"draft": "publish", "publish": []}, "must lead to a list"),
        ({"draft": [publish], "publish": []}, "an action's name in quotes"),
        ({"draft": [("publish", lambda state: True)], "publish": []}, "def guard(state)"),
        ({START: [], "draft": [], "publish": []}, "needs a first step"),
    ],
)
def test_mistakes_in_a_graph_are_named(graph, message):
    with pytest.raises(MachineError, match=re.escape(message)):
        machine({START: ["draft"]} | graph)


def test_a_misspelt_irreversible_action_is_named():
    with pytest.raises(MachineError, match="Did you mean 'publish'"):
        machine(irreversible={"publsh"})


def untyped(state, title): ...
def too_rich(state, meta: set): ...
def either(state, size: int | bytes): ...
def stateless(): ...
def unnamed(state, size: Annotated[int, Input(1, 100)]): ...
def backwards(state, size: Annotated[int, Input(minimum=5, maximum=1)]): ...
def endless(state, size: Annotated[float, Input(maximum=float("inf"))]): ...
def forgetful(title: str): ...
def misplaced(state, title: str = Input("the headline")): ...
def bad_default(state, size: Literal["s", "m"] = "xl"): ...


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (untyped, "'title' of 'untyped' needs a type"),
        (too_rich, "'meta' of 'too_rich' has the unsupported type set"),
        (either, "unsupported type bytes"),
        (stateless, "def stateless(state"),
        (forgetful, "def forgetful(state, title"),
        *[(action, "an Input that is not like") for action in (unnamed, backwards, endless)],
        (misplaced, "Use Annotated"),
        (bad_default, "must be one of s, m"),
    ],
)
def test_mistakes_in_a_signature_are_named(action, message):
    with pytest.raises(MachineError, match=re.escape(message)):
        only(action)


LOOP = []
LOOP.append(LOOP)


@pytest.mark.parametrize(
    "result", [None, [1], {"x": {1}}, {"x": float("nan")}, {"x": "\ud800"}, {"x": LOOP}], ids=ascii
)
def test_a_result_that_is_not_json_harms_nothing(home, result):
    def act(state):
        state["stage"] = "changed in place"
        return result

    with only(act).open(home) as gate:
        assert gate.step("act")["error"] == "action_error"
        assert gate.get_session()["state"] == {"stage": "new"}
    assert verified(home)["ok"] and bodies(home)[0]["refused"]


def test_an_action_that_exits_is_an_error(home):
    def act(state):
        raise SystemExit("bye")

    with only(act).open(home) as gate:
        reply = gate.step("act")
    assert (reply["error"], reply["error_type"]) == ("action_error", "SystemExit")


def test_a_session_that_an_edit_has_stranded_says_so(home):
    with machine().open(home) as gate:
        handle = gate.step("draft")["session"]
    with only(publish).open(home) as gate:
        reply = gate.step("publish", session=handle)
        assert reply["error"] == "invalid_transition"
        assert "The graph has changed" in reply["message"]
        assert gate.get_session(handle)["state"]["words"] == 0


def test_an_agents_own_tool_is_checked_and_recorded(home):
    def start_post(gate, words: int):
        gate.reset_session()
        if words > 9:
            raise Refusal("Too many.")
        return gate.step("draft") | {"pages": 1 // words}

    with machine().open(home) as gate:
        assert gate.use(start_post, words="1", session="any")["pages"] == 1
        assert gate.use(start_post)["details"] == {"words": "is required."}
        assert gate.use(start_post, words=10)["message"] == "Too many."
        assert gate.use(start_post, words=0)["error_type"] == "ZeroDivisionError"
    # What it wrote before it failed is gone.
    assert [entry["refused"] for entry in bodies(home)] == [False, False, True, True, True]
    assert verified(home)["ok"]


@pytest.mark.parametrize("why", ["Too many.", "long " * 100_000, "half a pair \ud83d"], ids=len)
@pytest.mark.parametrize("about", [None, "pages"])
def test_a_tool_refuses_as_an_action_does(home, why, about):
    def act(state, words: int):
        raise Refusal(why, about)

    def tool(gate, words: int):
        raise Refusal(why, about)

    with only(act).open(home) as gate:
        by_action, by_tool = gate.step("act", words=1), gate.use(tool, words=1)
    assert by_tool["details"] == {about or "words": by_tool["reason"]}
    for name in "error", "message", "reason", "details":
        assert by_tool[name] == by_action[name]
    assert verified(home)["ok"]


def test_a_topic_refuses_as_an_action_does(home):
    def start_post(gate):
        return gate.begin("start_post", {}, topic="owls")

    def on_topic(ledger, topic):
        raise Refusal(f"The post on {topic} is gone.")

    with machine(on_topic=on_topic).open(home) as gate:
        reply = gate.get_session(gate.use(start_post)["session"])
    assert reply["details"] == {"session": "The post on owls is gone."}


@pytest.mark.parametrize("failure", [Refusal("No."), KeyError(), SystemExit()], ids=repr)
def test_a_tool_that_fails_is_undone_whole(home, failure):
    def publish_all(gate):
        walk(gate, [("draft", {}), ("publish", {})])
        raise failure

    with machine(final={"publish"}).open(home) as gate:
        assert "error" in gate.use(publish_all) and gate.current is None
    assert [entry["action"] for entry in bodies(home)] == ["publish_all"]
    assert verified(home)["ok"]


def test_a_tool_that_fails_leaves_the_current_session_as_it_was(home):
    def start_and_fail(gate):
        gate.reset_session()
        raise Refusal("No.")

    with machine().open(home) as gate:
        session = gate.step("draft")["session"]
        gate.use(start_and_fail)
        assert gate.step("publish")["session"] == session


def test_a_tool_cannot_take_over_from_before_a_final_step(home):
    def go_back(gate):
        return gate.take_over(gate.current, "go_back", {}, at=1)

    with machine(final={"publish"}).open(home) as gate:
        walk(gate, [("draft", {}), ("publish", {})])
        assert gate.use(go_back)["error"] == "cannot_fork"


@pytest.mark.parametrize("on_topic", [lambda *_: 1 / 0, lambda *_: sys.exit(), lambda *_: None])
def test_a_crash_in_on_topic_is_the_agents_error(home, on_topic):
    with machine(on_topic=on_topic).open(home) as gate:
        session = gate.begin("start", {}, topic="owls")["session"]
        assert gate.get_session(session)["error"] == "action_error"


def test_a_new_session_says_that_it_has_left_a_topic(home):
    with machine().open(home) as gate:
        session = gate.begin("start", {}, topic="owls")["session"]
        hint = gate.reset_session()["next_hint"]
    assert 'not about "owls"' in hint and session in hint and "fork_at" in hint


def test_an_old_session_gains_the_keys_added_to_initial(home):
    def publish(state):
        return {"tags": [*state["tags"], "new"]}

    with machine().open(home) as gate:
        session = gate.step("draft")["session"]
    with machine(actions=[draft, publish], initial={"tags": ["a"], "stage": "x"}).open(
        home
    ) as gate:
        gate.step("publish", session=session)
    with machine().open(home) as gate:
        assert gate.get_session(session)["state"] == {
            "stage": "new",
            "tags": ["a", "new"],
            "words": 0,
        }
