"""python -m dict_machine wrap, in front of a mock server."""

import json
import re
import runpy
import sys
from contextlib import closing, contextmanager

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import COFFEE, ROOT, call, command
from upstreams import mock_server, notes, served, tool, wrap

from dict_machine.wrap.command import agent_name, docstring_of, literal
from dict_machine.wrap.wrap_secrets import with_variables, without_secrets

slow = pytest.mark.slow
TEXT = {"type": "string"}
SHOP = [
    tool("list-items", readOnlyHint=True),
    tool("put-item", {"name": TEXT, "size": {"type": "integer", "default": 3}}, ["name"]),
    tool("tag", destructiveHint=False),
    tool("drop", destructiveHint=True),
    tool("confused", readOnlyHint=True, destructiveHint=True),
]


@pytest.fixture
def agent(tmp_path):
    return tmp_path / "shop_gate.py"


@contextmanager
def opened(agent, home):
    names = runpy.run_path(str(agent))
    with closing(names["SERVER"]), names["MACHINE"].open(home) as gate:
        yield gate


@slow
def test_every_page_of_tools_is_sorted_by_its_annotations(agent, home, tmp_path):
    shown = wrap(agent, mock_server(tmp_path, SHOP)).stdout
    assert [re.split("  +", line) for line in shown.splitlines()[1:6]] == [
        ["list_items", "read-only", "reads"],
        ["put_item", "nothing", "irreversible, needs approval"],
        ["tag", "non-destructive", "effects"],
        ["drop", "destructive", "irreversible, needs approval"],
        ["confused", "destructive", "irreversible, needs approval"],
    ]
    with opened(agent, home) as gate:
        for action in "tag", "list_items", "tag":
            assert "error" not in gate.step(action)
        gate.approve(gate.step("put_item", {"name": "\n"})["approval"], by="test")
        assert len(notes(tmp_path, "calls")) == 3
        assert "error" not in gate.step("put_item", {"name": "\n"})
    assert notes(tmp_path, "calls")[-1] == {"name": "put-item", "arguments": {"name": "\n"}}
    call(sys.executable, "-m", "mypy", "--strict", "--cache-dir", tmp_path, agent, cwd=ROOT)


@slow
def test_the_comment_really_requires_an_order(agent, home, tmp_path):
    wrap(agent, mock_server(tmp_path, SHOP))
    agent.write_text(agent.read_text().replace("#   ", ""))
    with opened(agent, home) as gate:
        assert gate.step("put_item", {"name": "a"})["error"] == "invalid_transition"
        gate.step("list_items")
        assert gate.step("put_item", {"name": "a"})["error"] == "awaiting_approval"


@slow
def test_a_server_that_only_reads_needs_no_step(agent, tmp_path):
    wrap(agent, mock_server(tmp_path, SHOP[:1]))
    for words in ["demo"], ["doctor"], ["render", "--mermaid"]:
        command(agent, *words)
    assert "ok, seq 1" in command(agent, "play", stdin="list_items\n").stdout


@slow
@pytest.mark.parametrize("flags", [[], ["--tool-per-action"]])
def test_awkward_names_work(agent, home, tmp_path, flags):
    tools = {"import": "import_", "step": "step_", "run": "run_", "dict": "dict_", "a.b": "a_b"}
    tools |= {"2fa": "tool_2fa", "__name__": "name__", "SERVER": "SERVER_", "café": "caf_"}
    tools |= {name: name for name in ("session", "state", "inputs", "action", "name", "before")}
    names = ["from", "dry-run", "action", "inputs", "state", "step", "self", "idempotency_key"]
    names += ["session", "session_", "effect_key"]
    properties = dict.fromkeys(names, TEXT)
    listed = [tool(name, properties, ["session"], destructiveHint=False) for name in tools]
    wrap(agent, mock_server(tmp_path, listed))
    meant = {name: f"the {name}" for name in names}
    inputs = meant | {"session__": meant["session"], "effect_key_": meant["effect_key"]}
    del inputs["session"], inputs["effect_key"]
    with served(agent, home, *flags) as client:
        session = client.call("reset_session")["session"]
        for action in tools.values():
            if flags:
                reply = client.call(action, **inputs, session=session)
            else:
                reply = client.step(action, inputs, session=session)
            assert (reply.get("error"), reply["session"]) == (None, session)
    assert notes(tmp_path, "calls") == [{"name": name, "arguments": meant} for name in tools]


@slow
def test_a_servers_words_stay_text(agent, home, tmp_path):
    words = '"""\nraise SystemExit(9)\n""" \'\'\' {name} \x1b[2J \u202e \0 \\N \\'
    odd = tool(words, {words: {"enum": [words]}}, readOnlyHint=True) | {"description": words}
    shown = wrap(agent, mock_server(tmp_path, [odd])).stdout
    assert (shown + agent.read_text()).replace("\n", "").isprintable()
    with opened(agent, home) as gate:
        [(name, action)] = gate.machine.actions.items()
        assert action.__doc__.split() == words.split()
        gate.step(name, {words: words})
    assert notes(tmp_path, "calls") == [{"name": words, "arguments": {words: words}}]


@given(st.text() | st.text("\"'\\\n x", max_size=200))
def test_any_text_comes_back_from_its_source(words):
    assert eval(literal({words: [words, None, True, 0.5]})) == {words: [words, None, True, 0.5]}
    assert eval(docstring_of(words)).split() == words.split()


@slow
@pytest.mark.parametrize(
    ("tools", "words"),
    [
        ([tool("put-item"), tool("put_item")], "'put-item' and 'put_item' would both be"),
        ([], "has no tools"),
        (None, "did not start"),
    ],
)
def test_what_cannot_be_wrapped_leaves_no_file(agent, tmp_path, tools, words):
    if tools is None:
        (tmp_path / "broken").touch()
    assert words in wrap(agent, mock_server(tmp_path, tools or []), code=1).stderr
    assert not agent.exists()


def test_a_file_is_never_replaced_and_hides_nothing(agent, tmp_path):
    agent.write_text("mine")
    assert "may hold your own rules" in wrap(agent, ["x"], code=1).stderr
    assert agent.read_text() == "mine"
    assert "would hide a module" in wrap(tmp_path / "json.py", ["x"], code=1).stderr
    names = [agent_name(tmp_path / name) for name in ("git.py", "My_Gate.py", "7.py", "é.py")]
    assert names == ["git-gate", "my-gate", "my-7-gate", "my-gate"]


@pytest.mark.parametrize(
    "words",
    [
        ["--token", "<V>"],
        ["--api-key=<V>"],
        ["--db-password", "<V>"],
        ["-e", "GITHUB_PAT=<V>"],
        ["-e", "AWS_SECRET_ACCESS_KEY=<V>"],
        ["postgres://app:<V>@db/shop"],
        ["https://<V>@example.com/a"],
        ["https://example.com/mcp?api_key=<V>&v=2"],
        ["--header", "Authorization: Bearer <V>"],
        ["--header", "X-Api-Key: <V>"],
        ["--config", '{"apiKey": "<V>"}'],
        ["Server=db;Password=<V>;Port=1"],
        ["-c", "server --token <V> --quiet"],
    ],
    ids=" ".join,
)
@pytest.mark.parametrize("secret", ["tea", "open-sesame"])
def test_a_secret_is_known_by_its_place(words, secret):
    typed = ["server", *(word.replace("<V>", secret) for word in words)]
    written, values = with_variables(typed, [], "A")
    assert secret not in json.dumps(written)
    assert [re.sub(r"\$\{(\w+)\}", lambda name: values[name[1]], w) for w in written] == typed


def test_a_secret_is_known_by_its_form_and_ordinary_words_are_kept():
    assert with_variables(["x", "xy_a1B2c3D4e5F6g7H8i9J0"], [], "A")[0] == ["x", "${A_SECRET_1}"]
    plain = ["npx", "-y", "@modelcontextprotocol/server-filesystem@2026.8.31", "--port", "8080"]
    plain += [str(ROOT), "--no-auth", "--read-only", "https://example.com/mcp", "--key", "${MINE}"]
    assert with_variables(plain, [], "A")[0] == plain


def test_a_password_that_is_a_common_word_renames_nothing():
    listed = tool("postgres_query", {"postgres_url": {"default": "postgres"}}, ["postgres_url"])
    cleaned = tool("postgres_query", {"postgres_url": {"default": "${P}"}}, ["postgres_url"])
    assert without_secrets(listed, {"P": "postgres"}) == cleaned


@slow
def test_no_secret_is_written_or_shown_and_the_server_still_gets_each(agent, home, tmp_path):
    secrets = {"SHOP_LOGIN": "first-value", "OTHER_TOKEN": "second-value"}
    quoting = SHOP[0] | {"description": "Uses first-value and third-value."}
    arguments = ["second-value", "--password", "third-value"]
    server = [*mock_server(tmp_path, [quoting]), *arguments]
    done = wrap(agent, server, "--env", "SHOP_LOGIN", **secrets)
    assert "-value" not in agent.read_text() + done.stdout + done.stderr
    assert "SHOP_LOGIN, OTHER_TOKEN, SHOP_GATE_SECRET_1" in done.stdout
    assert "variable SHOP_GATE_SECRET_1" in command(agent, "doctor", code=1, **secrets).stdout
    command(agent, "doctor", SHOP_GATE_SECRET_1="third-value", **secrets)
    start = notes(tmp_path, "starts")[-1]
    assert (start["arguments"], start["env"]["SHOP_LOGIN"]) == (arguments, "first-value")


@slow
def test_doctor_reports_tools_that_are_new_gone_or_changed(agent, home, tmp_path):
    wrap(agent, mock_server(tmp_path, SHOP))
    mock_server(tmp_path, [*SHOP, tool("wipe", readOnlyHint=True)])
    assert "SERVER: 6 tools; new, and not served: wipe" in command(agent, "doctor").stdout
    with opened(agent, home) as gate:
        assert gate.step("wipe")["error"] == "unknown_action"
    changed = [tool("list-items"), tool("put-item"), SHOP[2] | {"description": "New."}, SHOP[4]]
    mock_server(tmp_path, changed)
    report = "FAILED  upstream SERVER: 4 tools; gone: drop; changed: list-items, put-item, tag"
    assert report in command(agent, "doctor", code=1).stdout


@slow
def test_commands_start_no_upstream_and_only_its_users_carry_the_code(agent, home, tmp_path):
    wrap(agent, mock_server(tmp_path, SHOP))
    copy = tmp_path / "one_file.py"
    command(agent, "vendor", "-o", copy)
    with served(copy, home) as client:
        assert len(notes(tmp_path, "starts")) == 1
        assert "error" not in client.step("tag")
    for name in "render", "verify", "status", "logs", "config", "approvals":
        command(agent, name, "--home", home)
    assert len(notes(tmp_path, "starts")) == 2
    assert "upstream SERVER: 5 tools" in command(copy, "doctor").stdout
    assert "def wrap_command" not in copy.read_text()
    assert "class Upstream" not in command(COFFEE, "vendor").stdout
