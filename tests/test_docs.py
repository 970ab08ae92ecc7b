"""The docs are run, so that they cannot rot."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from mcp import StdioServerParameters
from support import COFFEE, ORDER, ROOT, TRIAGE, command, connect, environment, walk

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
posix_only = pytest.mark.skipif(os.name != "posix", reason="the commands are for a POSIX shell")


def blocks(page):
    """Each fenced block, as its language, the file that it is about, and its text."""
    text = (ROOT / page).read_text(encoding="utf-8")
    return re.findall(r'(?ms)^```(\w+)(?: title="(.+?)")?\n(.*?)^```', text)


def without_chance(text):
    return re.sub(r"\bs[0-9a-f]{10}\b|[0-9a-f]{32,}|([\d-]{10}T)?\d\d:\d\d:\d\d", "?", text)


def check_transcript(transcript, folder):
    """Run each `$` line, typing the `>` lines into it, and expect what the page shows."""
    env = environment(PATH=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    for line, expected in re.findall(r"(?m)^\$ (.*)\n((?:[^$].*\n)*)", transcript):
        done = subprocess.run(
            ["sh", "-c", line.replace("coffee-agent ", "python -m coffee_agent ")],
            input="".join(re.findall(r"(?m)^> (.*\n)", expected)),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            encoding="utf-8",
            cwd=folder,
            env=env,
        )
        shown, fails = done.stdout, re.search(r"(?m)^FAILED|^\S+Error: ", expected)
        assert (done.returncode != 0) == bool(fails), f"$ {line}\n{shown}"
        pattern = re.escape(without_chance(expected)).replace(re.escape("...\n"), r"(?:.*\n)*")
        assert re.fullmatch(pattern, without_chance(shown)), f"$ {line}\n{shown}"


def apply_diff(diff, file):
    old, new = (
        "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != other)
        for other in "+-"
    )
    source = file.read_text(encoding="utf-8")
    assert source.count(old) == 1, diff
    file.write_text(source.replace(old, new), encoding="utf-8")


@posix_only
@pytest.mark.parametrize("page", ["docs/workshop.md", "README.md"])
def test_a_reader_sees_what_the_page_shows(tmp_path, page):
    shutil.copy(COFFEE, tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (folder := tmp_path / "workshop").mkdir()
    for language, name, text in blocks(page):
        if language == "python":
            (folder / name).write_text(text, encoding="utf-8")
        elif language == "diff":
            apply_diff(text, folder / name)
        elif language == "console":
            check_transcript(text, folder)
    assert (folder / "shop/ledger.sqlite3").exists()


def test_the_readme_draws_the_real_graphs():
    drawn = [text for language, _, text in blocks("README.md") if language == "mermaid"]
    assert drawn == [command(agent, "render", "--mermaid").stdout for agent in (COFFEE, TRIAGE)]


def test_ci_runs_the_readmes_test_command():
    [line] = [text for _, _, text in blocks("README.md") if ".venv/bin/pytest" in text]
    assert line in (ROOT / ".ci/run").read_text()


def test_the_short_verifier_agrees_with_ours(coffee, tmp_path):
    verifier, example = (text for kind, _, text in blocks("docs/ledger.md") if kind == "python")
    walk(coffee, [("take_order", {"item": "café ☕"}), *ORDER[1:]])
    export, lines = tmp_path / "ledger.jsonl", list(coffee.ledger.export())
    export.write_text("".join(lines))
    head = coffee.ledger.verify()["head_hash"]
    assert command("-Ic", verifier, export).stdout == f"4 entries, head {head}\n"
    for damaged in lines[2].replace("10.0", "11.0"), "":
        export.write_text("".join([*lines[:2], damaged, lines[3]]))
        assert command("-Ic", verifier, export, code=1).stderr == "line 3 is bad\n"
    assert command("-c", example, cwd=tmp_path).stdout.endswith("True\n")


@pytest.mark.parametrize("name", ["coffee-agent", "triage-agent", "need-coffee"])
def test_the_shipped_configurations_start_each_server(name):
    entry = json.loads((ROOT / ".mcp.json").read_text())["mcpServers"][name]
    in_yaml = f"{name}:\n      command: {entry['command']}\n      args: {json.dumps(entry['args'])}"
    assert in_yaml in (ROOT / "fastagent.config.yaml").read_text()
    server = StdioServerParameters(command=sys.executable, args=entry["args"], cwd=ROOT)
    with connect(server) as client:
        assert client.ask("list_tools")["tools"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        text = (page.parent / path if path else page).read_text("utf-8")
        headings = re.findall("(?m)^#+ (.*)", text.lower())
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings
        ]
