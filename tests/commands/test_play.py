"""`play`, at the gate itself and through a real server; and the calls that `demo` shows."""

import json
import re
import shlex
import subprocess
import sys
from contextlib import closing

import pytest
from commands.test_docs import Shell, posix_only
from support import COFFEE, ROOT, TRIAGE, bodies, command

from dict_machine.commands.launch import shell_line
from dict_machine.commands.play import typed_inputs

REFUND = ROOT / "examples/refund_agent.py"


def play(agent, home, *lines, flags=(), **more):
    return command(agent, "play", "--home", home, *flags, stdin="\n".join(lines), **more)


def messages(shown, arrow):
    """Each message that went that way, less the lines that were cut short."""
    texts = re.findall(rf"(?m)^{arrow} (.*\n(?:    .*\n)*)", shown)
    whole = [re.sub(r"(?m)^.*\.\.\.\n", "", text) for text in texts]
    return [json.loads(re.sub(r",(?=\s*[]}])", "", text)) for text in whole]


def crashing_refund_agent(folder):
    """The refund agent, whose process dies as soon as the bank has paid."""
    source = REFUND.read_text()
    assert source.count("    return refund_id\n") == 1
    (folder / "crash.py").write_text(source.replace("    return refund_id\n", "    os._exit(1)\n"))
    return folder / "crash.py"


def test_an_order_may_be_typed_in_each_form_that_help_and_demo_show(home):
    forms = [
        'take_order(item="flat white", qty=2)',
        "take_order('flat white', 2)",
        "take_order (qty = 2, item = flat white)",
        "take_order(item: flat white; qty: 2)",
        'take_order({"item": "flat white", "qty": 2})',
        "take_order flat white 2",
        "take_order item=flat white qty=2",
        'take_order\t"flat white" qty = 2',
        'step(action="take_order", inputs={"item": "flat white", "qty": 2})',
    ]
    play(COFFEE, home, *(f"{form}\ncancel()" for form in forms))
    assert not any(body["refused"] for body in bodies(home))
    orders = [body["inputs"] for body in bodies(home) if body["action"] == "take_order"]
    assert orders == [{"item": "flat white", "qty": 2}] * len(forms)


@pytest.mark.parametrize(
    ("typed", "text"),
    [
        ('(text="a, b; c: (d) = e")', "a, b; c: (d) = e"),
        (r'("say \"no\"")', 'say "no"'),
        (r'"C:\temp\"', "C:\\temp\\"),
        ("(https://example.com/a)", "https://example.com/a"),
        ("It's here", "It's here"),
        ("'It's here'", "It's here"),
        ("Tea  is here, at 5.", "Tea  is here, at 5."),
        ('text=She said "no" twice', 'She said "no" twice'),
        ("\u201cIt\u2019s here\u201d", "It\u2019s here"),
        ("(text=\u2018It\u2019s here\u2019)", "It\u2019s here"),
        ("\u201eDa ist er\u201c", "Da ist er"),
        ('""', ""),
        ("1.10", "1.10"),
        ("null", "null"),
    ],
)
def test_text_stays_as_it_was_typed(typed, text):
    assert typed_inputs(typed, {"text": {"type": "string"}}) == {"text": text}


@pytest.mark.parametrize(
    ("typed", "why"),
    [
        ('take_order(item="latte"', "bracket is never closed"),
        ('take_order(item="latte)', "quote that is never closed"),
        ("take_order \u201cflat white", "quote that is never closed"),
        ("take_order(latte, 2, 3)", "too many values"),
    ],
)
def test_a_line_that_cannot_be_read_takes_no_step(home, typed, why):
    assert why in play(COFFEE, home, typed, "take_order tea").stdout
    assert [body["inputs"]["item"] for body in bodies(home)] == ["tea"]


def test_a_word_goes_to_the_next_input_if_that_can_take_it():
    schemas = {"text": {"type": "string"}, "urgent": {"type": "boolean", "default": False}}
    assert typed_inputs("Tea is here true", schemas) == {"text": "Tea is here", "urgent": True}
    schemas = {"order": {"type": "string"}, "amount": {"type": "number"}}
    assert typed_inputs("A-1 $40", schemas) == {"order": "A-1", "amount": "$40"}


def test_piped_text_is_utf8_in_any_code_page(home):
    play(COFFEE, home, "\ufefftake_order café", PYTHONIOENCODING="cp1252")
    assert bodies(home)[0]["inputs"]["item"] == "café"


@pytest.mark.parametrize("flags", [[], pytest.param(["--wire"], marks=pytest.mark.slow)])
def test_only_a_first_action_leaves_a_finished_session(home, flags):
    lines = "take_order tea", "take_order tea", "cancel", "pay 5", "take_order mocha"
    play(COFFEE, home, *lines, flags=flags)
    *earlier, last = bodies(home)
    assert len({body["session"] for body in earlier}) == 1
    assert not last["refused"] and last["session"] != earlier[0]["session"]


@posix_only
@pytest.mark.parametrize(
    ("answer", "last"), [("y", "refund"), ("n", "rejection"), ("later", "request"), ("", "request")]
)
def test_the_player_approves_rejects_or_leaves_a_request(tmp_path, answer, last):
    with closing(Shell(tmp_path)) as shell:
        typed = ["look_up A-2\n", "refund A-2 250\n", f"{answer}\n"]
        shell.run(f"python {shlex.quote(str(REFUND))} play --home .", typed)
    newest = bodies(tmp_path)[-1]
    assert newest.get("phase", newest["action"]) == last


def test_a_command_that_is_printed_can_be_typed_in_this_systems_shell():
    words = [sys.executable, "-c", "import sys; print(sys.argv[1:])", "my gate.py", "R&D's"]
    done = subprocess.run(shell_line(words), shell=True, capture_output=True, text=True, timeout=60)
    assert done.stdout == f"{words[3:]}\n"


def test_a_piped_answer_decides_nothing(home):
    shown = play(REFUND, home, "look_up A-2", "refund A-2 250", "y").stdout
    assert "Only a person may decide" in shown
    assert "approval" not in [body.get("phase") for body in bodies(home)]


def test_a_resumed_refusal_is_not_called_ok(home):
    play(COFFEE, home, "take_order tea", "pay 1")
    shown = play(COFFEE, home, "get_session", flags=["last"]).stdout
    assert shown.count('(open): {"item": "tea"') == 2 and "ok, seq" not in shown


@pytest.mark.slow
def test_a_server_that_dies_is_reported_and_its_doubt_is_not_called_ok(tmp_path, home):
    agent = crashing_refund_agent(tmp_path)
    died = play(agent, home, "look_up A-1", "refund A-1 40", flags=["--wire"], code=1)
    assert "The server ended without answering." in died.stderr
    shown = play(REFUND, home, "get_session", flags=["last"]).stdout
    assert shown.count("(in doubt)") == 2 and "ok, seq" not in shown
    assert "ok, seq" in play(REFUND, home, "refund A-1 40", flags=["last", "--wire"]).stdout


@pytest.mark.slow
def test_wire_shows_what_a_real_server_was_sent_and_what_it_answered(home):
    shown = play(COFFEE, home, "fulfill", "take_order café 2", "pay 10", flags=["--wire"]).stdout
    sent, received = messages(shown, "-->"), messages(shown, "<--")
    opening = ["initialize", "notifications/initialized", "tools/list"]
    assert [message["method"] for message in sent] == [*opening, *["tools/call"] * 3]
    assert [message["id"] for message in received] == [1, 2, 3, 4, 5]
    assert '  {"name": "step", ' in shown and '\\"error' not in shown
    assert max(map(len, re.findall("(?m)^(?:-->|<--|    ).*", shown))) <= 100
    refused = received[2]["result"]["structuredContent"]
    assert refused["error"] == "invalid_transition"
    order = {"action": "take_order", "inputs": {"item": "café", "qty": 2}}
    assert sent[4]["params"]["arguments"] == order | {"session": refused["session"]}
    assert [body["refused"] for body in bodies(home)] == [True, False, False]
    assert all(body["by"].endswith(" via play") for body in bodies(home))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("agent", "lines"),
    [
        (COFFEE, ["brew", "take_order tea", "pay nan", "add_modifier syrup", "fork_at 2", "pay 5"]),
        (COFFEE, ["take_order tea", "reset_session", "get_session", "help", "()", "pay 1e999"]),
        (REFUND, ["look_up A-2", "refund A-2 250", "get_session", "refund A-2 50"]),
        (TRIAGE, ["next_ticket", "classify billing low", "next_ticket", "get_session"]),
    ],
)
def test_wire_changes_nothing_but_the_lines_that_it_adds(tmp_path, agent, lines):
    def shown(home, *flags):
        if agent == TRIAGE:
            command(TRIAGE, "import", ROOT / "examples/tickets.csv", "--home", home)
        text = play(agent, home, *lines, flags=flags).stdout
        text = re.sub(r"(?m)^(-->|<--|    ).*\n", "", text[text.index("You are the model") :])
        return re.sub(r"\b(s[0-9a-f]{10}|re_[0-9a-f]{8})\b", "?", text)

    assert shown(tmp_path / "wire", "--wire") == shown(tmp_path / "direct")


@pytest.mark.slow
def test_wire_goes_on_after_a_request_that_the_server_cannot_read(home):
    deep = "[" * 400 + "]" * 400
    lines = [r'take_order {"item": "\ud800"}', f'take_order {{"item": {deep}}}', "take_order tea"]
    assert play(COFFEE, home, *lines, flags=["--wire"]).stdout.count("ok, seq") == 1


@pytest.mark.slow
def test_each_line_of_the_demo_is_a_call_of_step():
    calls = re.findall("(?m)^> (.*)", command(COFFEE, "demo").stdout)
    assert calls[0] == 'step(action="pay", inputs={"amount": 5})'
    assert len(calls) == 6 and all(re.match(r'step\(.*session="s', call) for call in calls[1:])


OFFBOARD = """
from dict_machine import START, Machine, run
def search(state, name: str): return "1 match"
def look_up(state, name: str): return dict(name=name)
def revoke(state): raise SystemExit
GRAPH = {START: ["look_up"], "look_up": ["revoke"], "revoke": []}
KINDS = dict(reads={"search", "look_up"}, effects={"revoke"})
run(Machine("offboard", GRAPH, [search, look_up, revoke], **KINDS), demo=%r)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("steps", "shown"),
    [([], "next: revoke"), ([("search", {"name": "Ann"})], "1 match")],
)
def test_a_demo_may_begin_with_a_read(tmp_path, steps, shown):
    (tmp_path / "offboard.py").write_text(OFFBOARD % steps)
    said = command(tmp_path / "offboard.py", "demo").stdout
    assert shown in said and "DOUBT" not in said
