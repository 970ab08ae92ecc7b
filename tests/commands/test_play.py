"""`play`, at the gate itself and through a real server; and the calls that `demo` shows."""

import json
import re

import pytest
from support import COFFEE, ROOT, TRIAGE, bodies, command

from dict_machine.commands.play import typed_inputs

REFUND = ROOT / "examples/refund_agent.py"


def play(agent, home, *lines, flags=(), **more):
    return command(agent, "play", "--home", home, *flags, stdin="\n".join(lines), **more)


def messages(shown, arrow):
    return [json.loads(line) for line in re.findall(f"(?m)^{arrow} (.*)", shown)]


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
        'take_order\t"flat white" qty = 2',
        'step(action="take_order", inputs={"item": "flat white", "qty": 2})',
    ]
    play(COFFEE, home, *(f"{form}\ncancel()\nreset_session()" for form in forms))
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
        ("take_order(latte, 2, 3)", "too many values"),
    ],
)
def test_a_line_that_cannot_be_read_takes_no_step(home, typed, why):
    assert why in play(COFFEE, home, typed, "take_order tea").stdout
    assert [body["inputs"]["item"] for body in bodies(home)] == ["tea"]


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
    assert received[1]["result"]["tools"][0]["name"] == "step"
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
        text = re.sub(r"(?m)^(-->|<--).*\n", "", text[text.index("You are the model") :])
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
