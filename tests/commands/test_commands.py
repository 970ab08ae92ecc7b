"""The terminal, through real processes."""

import json
import os
import re
import signal
import sys
import tomllib

import pytest
from mcp import StdioServerParameters
from support import (
    COFFEE,
    KEY,
    ORDER,
    ROOT,
    TRIAGE,
    bodies,
    call,
    command,
    connect,
    process,
    sql,
    store,
    walk,
)

import coffee_agent

HOSTILE = 'a\n   9  ok  pay()\x1b[2J\r|`"] --> x[<b>\u202e'


@pytest.fixture
def run(home):
    return lambda *words, **more: command(COFFEE, *words, "--home", home, **more).stdout


@pytest.fixture
def order(coffee):
    coffee.step("pay")
    return walk(coffee, ORDER)


@pytest.mark.parametrize("agent", [COFFEE, TRIAGE, ROOT / "tests/deploy_gate.py"])
@pytest.mark.slow
def test_the_demo_is_refused_then_finishes_and_keeps_nothing(agent, private_home):
    shown = command(agent, "demo").stdout
    assert "REFUSED" in shown and ": finished" in shown and "verify: intact" in shown
    assert list(private_home.iterdir()) == []


@pytest.mark.parametrize("name", ["sessions", "status"])
def test_an_agents_command_replaces_ours_of_the_same_name(tmp_path, name):
    lines = [
        "from coffee_agent import MACHINE",
        "from dict_machine import add_command, run",
        "def mine(ledger, options):",
        "    'Say so.'",
        "    print('mine')",
        f"run(MACHINE, commands=lambda commands: add_command(commands, {name!r}, mine))",
    ]
    (tmp_path / "own.py").write_text("\n".join(lines))
    assert command(tmp_path / "own.py", name).stdout == "mine\n"


@pytest.mark.slow
def test_a_demo_that_cannot_guess_its_inputs_asks_for_steps(tmp_path):
    source = (ROOT / "tests/deploy_gate.py").read_text()
    (tmp_path / "gate.py").write_text(source.replace('" " in version', "version"))
    done = command(tmp_path / "gate.py", "demo")
    assert done.stdout.count('action="build"') == 1 and "demo=[(" in done.stderr


@pytest.mark.slow
def test_a_demo_that_guesses_does_nothing_irreversible():
    shown = command(ROOT / "tests/deploy_gate.py", "demo").stdout
    assert "next: deploy" in shown and 'action="deploy"' not in shown


@pytest.mark.slow
def test_the_demo_can_be_kept(run, home):
    run("demo")
    assert [entry["refused"] for entry in bodies(home)].count(True) == 2


def test_the_store_is_where_it_is_said_to_be(private_home, tmp_path):
    command(COFFEE, "play", stdin="cancel")
    command(COFFEE, "play", stdin="cancel", COFFEE_AGENT_HOME=str(tmp_path / "env"))
    command(COFFEE, "--home", tmp_path / "flag", "play", stdin="cancel", COFFEE_AGENT_HOME="unused")
    for folder in private_home / ".coffee-agent", tmp_path / "env", tmp_path / "flag":
        assert len(bodies(folder)) == 1


@pytest.mark.parametrize("words", ["--help", "render", "sessions ls", "verify", "config", "play"])
def test_only_what_speaks_mcp_needs_it(order, home, words):
    assert command("-S", COFFEE, "--home", home, *words.split()).stdout


def test_a_missing_sdk_is_named():
    assert "needs the MCP SDK" in command("-S", COFFEE, "serve", code=1).stderr


@pytest.mark.parametrize("words", ["", "brew", "sessions", "verify --anchor 7", "serve --port -1"])
def test_bad_usage_exits_with_2(words):
    assert "usage:" in command(COFFEE, *words.split(), code=2).stderr


def test_show_lists_every_attempt_by_the_numbers_of_the_wire(run, order):
    shown = run("sessions", "show", order["session"][:4])
    rows = re.findall(r"(?m)^ +(\d+)  \S+  (\w+) +(\w+)\(", shown)
    assert rows == [("1", "REFUSED", "pay")] + [
        (str(seq), "ok", action) for seq, (action, _) in enumerate(ORDER, 2)
    ]
    assert "invalid_transition" in shown and 'modifiers+=["syrup"]' in shown
    assert "\x1b" not in shown
    as_json = json.loads(run("sessions", "show", "--json"))
    assert as_json["state"] == order["state"]
    assert as_json["entries"][0]["error"] == "invalid_transition"


def test_refusals_are_red_if_colour_is_wanted(run, order):
    red = [line for line in run("logs", FORCE_COLOR="1").splitlines() if "\x1b[31m" in line]
    assert len(red) == 1 and "REFUSED" in red[0]
    assert "\x1b" not in run("logs", FORCE_COLOR="1", NO_COLOR="1")


@pytest.mark.slow
def test_ls_diff_status_logs_and_head(run, coffee, order):
    coffee.reset_session()
    tea = walk(coffee, [("take_order", {"item": "tea"})])
    listed = json.loads(run("sessions", "ls", "--json"))
    assert [(row["session"], row["status"]) for row in listed] == [
        (tea["session"], "open"),
        (order["session"], "finished"),
    ]
    assert order["session"] not in run("sessions", "ls", "--limit", 1)
    pair = order["session"], tea["session"]
    assert json.loads(run("sessions", "diff", *pair, "--json"))["state"]["item"] == ["latte", "tea"]
    assert re.search(r'item +"latte" +"tea"', run("sessions", "diff", *pair))
    status = json.loads(run("status", "--json"))
    assert [status[name] for name in ("entries", "sessions", "steps", "refusals")] == [7, 2, 5, 1]
    assert re.search("1 +pay +invalid_transition", run("status"))
    assert [len(run("logs", *flag).splitlines()) for flag in ([], ["--refusals"])] == [7, 1]
    assert run("head") == tea["receipt"] + "\n"
    assert (
        "several sessions"
        in command(COFFEE, "--home", coffee.ledger.path.parent, "report", "s", code=1).stderr
    )


@pytest.mark.slow
def test_reading_an_empty_home_creates_nothing(run, home):
    for words in "sessions ls", "logs", "status", "watch --once":
        run(*words.split())
    for words in "sessions show", "report", "export", "head", "verify":
        run(*words.split(), code=1)
    assert not home.exists()


@pytest.mark.parametrize("words", ["sessions show", "logs", "watch --once", "status", "report"])
def test_no_input_forges_a_row(tmp_path, words):
    def shown(text):
        home = tmp_path / str(len(text))
        with coffee_agent.MACHINE.open(home) as gate:
            gate.step(text, {text: text})
            gate.step("take_order", {"item": text})
        return command(COFFEE, *words.split(), "--home", home).stdout

    hostile, harmless = shown(HOSTILE), shown("tea")
    assert hostile.replace("\n", "").isprintable()
    assert hostile.count("\n") == harmless.count("\n")
    if words == "report":
        assert [hostile.count(mark) for mark in "|`<["] == [harmless.count(m) for m in "|`<["]


def test_a_file_or_a_pipe_gets_utf8_in_any_code_page(run, coffee):
    coffee.step("take_order", {"item": "☕"})
    assert "☕" in run("sessions", "show", PYTHONIOENCODING="cp1252")
    assert "störe" in run("config", "codex", PYTHONIOENCODING="cp1252")


def test_watch_follows_new_sessions_live(coffee, home):
    walk(coffee, ORDER[:1])
    with process(COFFEE, "watch", "--home", home) as watch:
        assert "take_order" in watch.stdout.readline()
        handle = coffee.reset_session()["session"]
        coffee.step("fulfill")
        assert handle in watch.stdout.readline()
        assert re.match(f" +3 .*{handle} +REFUSED +fulfill", watch.stdout.readline())
        if os.name == "posix":
            watch.send_signal(signal.SIGINT)
            assert watch.communicate() == ("", "")


@pytest.mark.parametrize("words", ["logs", "export", pytest.param("demo", marks=pytest.mark.slow)])
def test_a_closed_pipe_is_no_error(coffee, home, words):
    with coffee.ledger.writing():
        for _ in range(3000):
            coffee.ledger.append("s1", "fulfill", {})
    with process(COFFEE, words, "--home", home, PYTHONUNBUFFERED="1") as logs:
        logs.stdout.readline()
        logs.stdout.close()
        logs.stdout = None
        assert (logs.stderr.read(), logs.wait()) == ("", 0)


def test_verify_passes_then_names_the_changed_line(run, order, tmp_path, home):
    export = tmp_path / "ledger.jsonl"
    run("export", "-o", export)
    assert export.read_text() == run("export")
    for target in [], [export], [order["session"]], [store(home)]:
        assert re.fullmatch("intact: 5 entries.*\nNot checked: .*\n", run("verify", *target))
    result = json.loads(run("verify", "--json", "--anchor", order["receipt"]))
    assert list(result)[:5] == ["ok", "entries", "head_hash", "keyed", "problems"]
    export.write_text(export.read_text().replace("syrup", "syrop", 1))
    assert run("verify", export, code=1).startswith("FAILED: line 3 was edited")
    sql(home, "DELETE FROM entries WHERE seq = 5")
    assert "tail cut off" in run("verify", "--anchor", order["receipt"], code=1)


def test_export_never_overwrites_a_store(run, order, home):
    run("export", "-o", store(home), code=1)
    assert len(bodies(home)) == 5


@pytest.mark.slow
def test_a_damaged_entry_is_shown_as_damaged(run, order, home):
    sql(home, "UPDATE entries SET body = replace(body, 'syrup', 'cream') WHERE seq = 3")
    sql(home, "UPDATE entries SET body = '[]' WHERE seq = 4")
    for words in "sessions show", "logs", "report":
        assert run(*words.split()).count("DAMAGED") == 2
    assert "damaged" in run("sessions", "ls") and re.search("damaged +2", run("status"))
    with process(COFFEE, "verify", "--home", home) as unheard:
        unheard.stdout.close()
        assert unheard.wait() == 1
    sql(home, "UPDATE entries SET session = CAST(session AS BLOB)")
    assert "no sessions" in run("sessions", "ls") and not run("sessions", "show", code=1)


@pytest.mark.slow
def test_doctor_shakes_hands_and_records_nothing(run, home, coffee):
    assert run("doctor").count("ok  ") == 3
    assert not home.exists()
    walk(coffee, ORDER[:1])
    assert "FAILED  store" in run("doctor", code=1, LEDGER_KEY=KEY)
    assert len(bodies(home)) == 1


def graph_check(tmp_path, old, new, code):
    """What doctor says of the graph. Without the SDK its last check fails, but at once."""
    (tmp_path / "gate.py").write_text((ROOT / "tests/deploy_gate.py").read_text().replace(old, new))
    shown = command("-S", tmp_path / "gate.py", "doctor", code=1).stdout
    assert ("FAILED  graph" in shown) == bool(code)
    return shown


@pytest.mark.parametrize(
    ("typo", "message", "code"),
    [
        ('return bool(relase["failures"]', "name 'relase' is not defined", 1),
        ("return bool(release.failures", "no attribute 'failures'", 1),
    ],
)
def test_doctor_finds_a_typo_in_a_guard(tmp_path, typo, message, code):
    assert re.search(message, graph_check(tmp_path, 'return bool(release["failures"]', typo, code))


@pytest.mark.skipif(os.name != "posix", reason="it needs ulimit")
def test_doctor_notices_a_disk_that_takes_no_more(order, home):
    line = 'ulimit -f 100; "$0" -S "$1" doctor --home "$2" | cat'
    shown = call("sh", "-c", line, sys.executable, COFFEE, home, cwd=ROOT)
    assert "FAILED  store: The disk is full" in shown


def test_every_view_agrees_that_an_entry_is_missing(run, order, home):
    sql(home, "DELETE FROM entries WHERE seq = 1")
    for words in "sessions show", "status", "report":
        assert "1 entry is missing" in run(*words.split())
    assert "1 entry is missing" in command("-S", COFFEE, "doctor", "--home", home, code=1).stdout


def test_a_forked_order_finishes_once_and_a_limit_of_none_hides_it(run, coffee, order):
    coffee.fork_at(order["seq"])
    assert json.loads(run("status", "--json"))["finished"] == 1
    assert run("sessions", "ls", "--limit", 0) == ""


@pytest.mark.slow
def test_what_theodosias_users_type(run, coffee, order):
    other = coffee.reset_session()["session"]
    for words in ["logs"], ["watch", "--once"], ["sessions", "tail", "--once"]:
        shown = run(*words, order["session"], "--project", "coffee-agent", "-n", 2)
        assert re.findall(r"(?m)^ +(\d) ", shown) == ["4", "5"]
    assert other in run("sessions", "ls", "-n", 1, "-p", "coffee-agent")
    run("logs", "--project", "another", code=2)
    assert "usage: coffee-agent demo" in run("primer", "--help")


@pytest.mark.slow
def test_an_auditor_needs_only_an_export(run, order, tmp_path, private_home):
    run("export", "-o", export := tmp_path / "ledger.jsonl")
    for words in ["logs"], ["sessions", "ls"], ["sessions", "show"], ["report"]:
        assert command(COFFEE, *words, export).stdout == run(*words)
    export.write_text(export.read_text().replace("syrup", "cream", 1))
    done = command(COFFEE, "sessions", "show", order["session"], "--file", export)
    assert "DAMAGED" in done.stdout and "line 3 was edited" in done.stderr
    assert list(private_home.iterdir()) == []


def test_render_shows_guards():
    gate = ROOT / "tests/deploy_gate.py"
    assert "run_tests -> deploy (if tests_passed), build" in command(gate, "render").stdout
    assert "run_tests --> deploy: if tests_passed" in command(gate, "render", "--mermaid").stdout
    assert '"deploy" [label="if tests_passed"]' in command(gate, "render", "--dot").stdout


@pytest.mark.slow
def test_config_prints_an_entry_that_works(run, home, tmp_path):
    entry = json.loads(run("config"))["mcpServers"]["coffee-agent"]
    assert entry["command"] == sys.executable
    for client in "claude-code", "claude-desktop", "cursor", "gemini-cli":
        assert json.loads(run("config", client))["mcpServers"]["coffee-agent"] == entry
    for_codex = tomllib.loads(run("config", "codex"))["mcp_servers"]["coffee-agent"]
    assert for_codex == entry | {"required": True}
    assert f"args: {json.dumps(entry['args'], ensure_ascii=False)}" in run("config", "fast-agent")
    with connect(StdioServerParameters(**entry, cwd=tmp_path)) as client:
        walk(client, ORDER)
    assert len(bodies(home)) == 4


def test_play_gives_a_person_the_same_refusals(run, home):
    typed = [
        "pay 5",
        'take_order "flat white" qty=2',
        'add_modifier "never closed',
        'add_modifier {"modifier": "syrup"}',
        "fork_at 2",
        "quit",
        "cancel",
    ]
    shown = run("play", stdin="\n".join(typed))
    assert "REFUSED invalid_transition: 'pay' cannot come first." in shown
    assert "Cannot read that line" in shown
    run("play", bodies(home)[-1]["session"], stdin="pay 10")
    state = json.loads(run("sessions", "show", "--json"))["state"]
    assert (state["item"], state["modifiers"], state["stage"]) == ("flat white", [], "paid")


@pytest.mark.parametrize("typed", ["1,2", '"1, 2"', "[1, 2]", 'failures=["1","2"]'])
def test_play_takes_a_list_as_people_type_one(tmp_path, typed):
    source = (ROOT / "tests/deploy_gate.py").read_text()
    (tmp_path / "gate.py").write_text(source.replace("Annotated[int,", "Annotated[list[int],"))
    shown = command(tmp_path / "gate.py", "play", stdin=f"build it's\nrun_tests {typed}").stdout
    assert '{"failures": [1, 2], "stage": "tested", "version": "it\'s"}' in shown


def test_sessions_outlive_an_edit_of_the_graph(tmp_path, home):
    source = (ROOT / "tests/deploy_gate.py").read_text()
    gate = tmp_path / "gate.py"
    gate.write_text(source)
    command(gate, "play", "--home", home, stdin="build 1.0")
    gate.write_text(source.replace("build", "compile_it"))
    assert "open" in command(gate, "sessions", "ls", "--home", home).stdout
    assert (
        "no longer goes on from 'build'" in command(gate, "sessions", "show", "--home", home).stdout
    )
    assert "intact" in command(gate, "verify", "--home", home).stdout
