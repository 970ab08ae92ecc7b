"""The docs are run, so that they cannot rot."""

import json
import os
import re
import select
import shutil
import signal
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from mcp import StdioServerParameters
from support import COFFEE, ORDER, ROOT, command, connect, environment, walk

import dict_machine
import ledger

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")), ROOT / "examples/workshop/README.md"]
PAGES += [ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", ROOT / "benchmarks/README.md"]
# The pages whose commands are run, each with its reader's folder inside the project's.
TRANSCRIPTS = {"README.md": ".", "docs/build.md": ".", "docs/run.md": "examples"}
PROMPT, END_OF_INPUT = r"(?:^> |\[y/N\] |\[y/n/later\] )", "\x04"
FAILURE = r"(?m)^FAILED|^\S+Error: |^Left as it was|^[a-z]+-(agent|gate): "
posix_only = pytest.mark.skipif(os.name != "posix", reason="the commands are for a POSIX shell")


def blocks(page):
    """Each fenced block, as its language, the file that it is about, and its text."""
    return blocks_in((ROOT / page).read_text(encoding="utf-8"))


def blocks_in(text):
    return re.findall(r'(?ms)^```(\w+)(?: title="(.+?)")?\n(.*?)^```', text)


def without_chance(text):
    """Less the sessions, hashes, keys, times and user names, which differ for each reader."""
    names = r"\bs[0-9a-f]{10}\b|\bre_[0-9a-f]{8}\b|[0-9a-f]{16,}|(?<=\bby )[\w.-]+"
    return re.sub(names + r"|([\d-]{10}T)?\d\d:\d\d:\d\d", "?", text)


class Shell:
    """One shell in a terminal, so that variables and jobs last, and a person can be asked."""

    def __init__(self, folder, env=None):
        self.screen, terminal = os.openpty()
        lines, self.commands = os.pipe()
        env = env or environment()
        path = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
        loop = f'while read -r line </dev/fd/{lines}; do eval "$line"; echo "[exit $?]"; done'
        self.process = subprocess.Popen(
            ["sh", "-c", loop],
            **dict.fromkeys(["stdin", "stdout", "stderr"], terminal),
            pass_fds=[lines],
            cwd=folder,
            env=env | {"PATH": path, "NO_COLOR": "1"},
            start_new_session=True,
        )
        os.close(terminal)
        os.close(lines)

    def run(self, line, answers):
        """What a command shows, with an answer typed at each prompt, and its exit code."""
        os.write(self.commands, f"{line}\n".encode())
        shown, answers = b"", iter(answers)
        while not (end := re.search(rb"\[exit (\d+)\]\r\n", shown)):
            assert select.select([self.screen], [], [], 120)[0], f"$ {line}\n{shown.decode()}"
            shown += os.read(self.screen, 65536)
            if re.search(rf"(?m){PROMPT}\Z".encode(), shown):
                os.write(self.screen, next(answers, END_OF_INPUT).encode())
        text = shown[: end.start()].decode().replace("\r\n", "\n")
        return re.sub(r".*\r", "", text), int(end[1])  # A progress count is written over.

    def close(self):
        os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        os.close(self.screen)
        os.close(self.commands)


def check_transcript(transcript, shell):
    """Run each `$` line, type what follows each prompt, and expect what the page shows.

    A command must exit with 1 if the page shows that it failed, and otherwise with 0.
    """
    for line, expected in re.findall(r"(?m)^\$ (.*)\n((?:(?!\$ ).*\n)*)", transcript):
        answers = re.findall(rf"(?m){PROMPT}(.*\n)", expected)
        shown, code = shell.run(line.replace("coffee-agent ", "python -m coffee_agent "), answers)
        pattern = re.escape(without_chance(expected)).replace(re.escape("...\n"), r"(?:.*\n)*")
        assert re.fullmatch(pattern, without_chance(shown)), f"$ {line}\n{shown}"
        assert code == bool(re.search(FAILURE, expected)), f"$ {line}\n{shown}"


def apply_diff(diff, file):
    old, new = (
        "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != other)
        for other in "+-"
    )
    source = file.read_text(encoding="utf-8")
    assert source.count(old) == 1, diff
    file.write_text(source.replace(old, new), encoding="utf-8")


def follow(page_blocks, shell, folder):
    """Do as a reader would: run each transcript, make each edit, and save each named file."""
    for language, name, text in page_blocks:
        if language == "console":
            check_transcript(text, shell)
        elif language == "diff":
            apply_diff(text, folder / name)
        elif name:
            (folder / name).write_text(text, encoding="utf-8")


@posix_only
@pytest.mark.parametrize(
    "page",
    [pytest.param(page, marks=[pytest.mark.slow] * (page != "README.md")) for page in TRANSCRIPTS],
)
def test_a_reader_sees_what_the_page_shows(tmp_path, page):
    shutil.copy(COFFEE, tmp_path)
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (folder := tmp_path / TRANSCRIPTS[page]).mkdir(exist_ok=True)
    with closing(Shell(folder)) as shell:
        follow(blocks(page), shell, folder)
    assert list(folder.glob("*/ledger.sqlite3"))


@posix_only
@pytest.mark.parametrize("wrong", ["$ echo a\nb\n", "$ false\n", "$ echo FAILED\nFAILED\n"])
def test_a_wrong_transcript_is_caught(tmp_path, wrong):
    with closing(Shell(tmp_path)) as shell, pytest.raises(AssertionError):
        check_transcript(wrong, shell)


def test_every_public_name_is_documented():
    manual = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/*.md"))
    code = " ".join(re.findall("(?s)```.*?```|`.*?`", manual))
    names = [*dict_machine.__all__, *ledger.__all__]
    assert [name for name in names if not re.search(rf"\b{name}\b", code)] == []


def test_ci_runs_the_readmes_test_command():
    [line] = [text for _, _, text in blocks("README.md") if ".venv/bin/pytest" in text]
    assert line in (ROOT / ".ci/run").read_text()


def test_the_short_verifier_agrees_with_ours(coffee, tmp_path):
    verifier, example = (text for _, title, text in blocks("docs/reference.md") if title)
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
@pytest.mark.slow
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
        text = (page.parent / path if path else page).read_text("utf-8", "replace")
        headings = re.findall("(?m)^#+ (.*)", text.lower())
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings
        ]
