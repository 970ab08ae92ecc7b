"""docs/need-coffee.md is run, and its tables are compared with the code's."""

import json
import re
import shlex
import sys

import pytest
from need_coffee_support import ROOT, SCRIPT, cli, serving

import need_coffee

PAGE = (ROOT / "docs" / "need-coffee.md").read_text(encoding="utf-8")


def blocks(language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", PAGE)


def rows(heading):
    """The cells of the table whose first row starts so."""
    table = PAGE.partition(f"\n| {heading} |")[2].partition("\n\n")[0]
    return [line.strip("| ").split(" | ") for line in table.splitlines()[2:]]


@pytest.mark.slow
def test_each_command_works(monkeypatch):
    monkeypatch.chdir(ROOT)
    lines = "".join(blocks("sh")).splitlines()
    assert len(lines) == 5
    for line in lines:
        program, *arguments = shlex.split(line, comments=True)
        assert program == "need-coffee"
        assert cli(*arguments, command=[sys.executable, SCRIPT])[0]


def test_the_hook_says_and_stores_what_the_page_shows():
    advice, timeline = blocks("text")
    cli("install", "claude-code")
    payload = {"session_id": "4f1c", "hook_event_name": "PostToolUseFailure", "tool_name": "Bash"}
    payload |= {"tool_input": {"command": "pytest"}, "error": "AssertionError: -1 != 5"}
    for _ in range(3):
        answer, _ = cli("hook", "--client", "claude-code", stdin=json.dumps(payload).encode())
    assert json.loads(answer)["hookSpecificOutput"]["additionalContext"] == advice.strip()
    assert re.sub(r"\S+  claude-code  ", "", cli("timeline", "4f1c")[0]).startswith(timeline)


def test_the_server_answers_as_the_page_shows(full):
    event, shown = map(json.loads, blocks("json"))
    with serving(full) as server:
        *early, third = [server.call("report_event", **event) for _ in range(3)]
    actions = [reply["recovery"]["action"] for reply in early]
    assert actions == ["continue", "continue_with_smaller_step"]
    assert all(fields.items() <= third[part].items() for part, fields in shown.items())
    names = [*need_coffee.EVENT, *need_coffee.CHECKPOINT, *third["state"], *third["recovery"]]
    assert [name for name in names if f"`{name}`" not in PAGE] == []


def test_the_tables_of_the_policy_are_the_codes():
    shown = {
        name: (int(loop_at.partition(",")[0]), need_coffee.NEVER if end == "never" else int(end))
        for name, _, loop_at, end, _ in rows("loop")
    }
    assert shown == {name: limits[:2] for name, limits in need_coffee.LOOPS.items()}
    advice = dict.fromkeys((f"`{rule[4]}`", rule[3]) for rule in need_coffee.RULES)
    assert [(action, severity) for _, action, severity, _ in rows("when")] == list(advice)
