"""Each exercise of the workshop, alone in a new folder, and then the teacher's answer to it."""

import os
import re
import shutil
import subprocess
from contextlib import ExitStack, closing, contextmanager

import pytest
from commands.test_docs import Shell, blocks_in, check_transcript, follow, posix_only
from support import COFFEE, ROOT, environment
from web.page_support import web

STARTERS, TINY = ROOT / "examples/workshop", ROOT / "examples/tiny_agent.py"
PAGE = (ROOT / "docs/workshop.md").read_text(encoding="utf-8")
NOTES = (STARTERS / "README.md").read_text(encoding="utf-8")
RECEIPT = r"\b\d+:[0-9a-f]{32}\b"


def numbered(text, heading):
    """What comes before the first heading, and what follows each, by its number."""
    before, *parts = re.split(heading, text)
    return before, dict(zip(map(int, parts[::2]), parts[1::2], strict=True))


SET_UP, EXERCISES = numbered(PAGE, r"(?m)^### (\d+)\. ")
_, ANSWERS = numbered(NOTES, r"(?m)^\*\*(\d+)\.\*\*")
_, FIRST_HOUR = numbered(PAGE.partition("## The second hour")[0], r"(?m)^### (\d+)\. ")
TYPED = [number for number, text in EXERCISES.items() if "\n$ " in text]


class Cmd:
    """Windows has no pseudo-terminal, so there each line goes to cmd, with its answers piped in."""

    def __init__(self, folder):
        self.folder = folder

    def run(self, line, answers):
        if line.startswith("cd "):
            self.folder /= line.removeprefix("cd ")
            return "", 0
        env = environment(PYTHONUTF8="0", PYTHONUNBUFFERED="1")
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "encoding": "utf-8"}
        typed = "".join(answers)
        done = subprocess.run(
            line, shell=True, cwd=self.folder, env=env, input=typed, timeout=300, **pipes
        )
        first, *replies = re.split("(?m)^> ", done.stdout)
        echoed = zip(answers, replies, strict=True)  # As a terminal would show them.
        return first + "".join(f"> {a}{r.removeprefix(a)}" for a, r in echoed), done.returncode

    def close(self):
        pass


class Student:
    """One who has an environment of their own, and so leaves out `uv run`."""

    def __init__(self, shell, folder, stack):
        self.shell, self.folder, self.stack = shell, folder, stack
        self.receipt = self.site = None
        self.tab = ""

    def run(self, line, answers):
        line = re.sub(RECEIPT, str(self.receipt), line.removeprefix("uv run "))
        shown, code = self.shell.run(line, answers)
        self.receipt = next(iter(re.findall(RECEIPT, shown)), self.receipt)
        has_crashed = shown.endswith("the power fails.\n")
        return shown, code - has_crashed

    def follow(self, text):
        """Do what the blocks say, and what the sentences say of the web page, in their order."""
        block, on_page = (
            r'^```(\w+)(?: title="(.+?)")?\n(.*?)^```',
            r"(tab|shows|press)\s\*\*(.+?)\*\*",
        )
        for language, title, body, verb, words in re.findall(f"(?ms){block}|{on_page}", text):
            if title == "second terminal":
                self.open_page(body)
            elif language:
                follow([(language, title, body)], self, self.folder)
            elif verb == "tab":
                self.tab = re.search(rf'href="\./(\w*)"[^>]*>{words}<', self.site.get().html)[1]
            elif verb == "shows":
                assert words in self.site.get(self.tab).text
            else:
                page = self.site.get(self.tab)
                choice = re.search(rf'value="(\w+)"[^>]*>{words}</button>', page.html)[1]
                assert self.site.post(page.form(choice)).status == 303

    def open_page(self, transcript):
        line = r"\$ uv run (?:coffee-agent|python (\S+)) web --home (\w+)\nOpen (\S+)\.\.\.\n"
        file, home, link = re.fullmatch(line, transcript).groups()
        agent = self.folder / file if file else COFFEE
        self.site = self.stack.enter_context(web(agent, self.folder / home)).enter()
        assert self.site.link.startswith(link)


@contextmanager
def student(clone):
    """A student who has done the set-up."""
    shutil.copytree(ROOT / "examples", clone / "examples")
    with closing((Cmd if os.name == "nt" else Shell)(clone)) as shell, ExitStack() as stack:
        ready = Student(shell, clone / "workshop", stack)
        ready.follow(SET_UP)
        yield ready


def take_exercise(clone, number):
    with student(clone) as ready:
        ready.follow(EXERCISES[number] + ANSWERS.get(number, ""))
    assert {path.name for path in clone.iterdir()} == {"examples", "workshop"}


@pytest.mark.slow
@pytest.mark.parametrize("number", [number for number in TYPED if number in FIRST_HOUR])
def test_an_exercise_of_the_first_hour(tmp_path, number):
    take_exercise(tmp_path, number)


@posix_only
@pytest.mark.slow
@pytest.mark.parametrize("number", [number for number in TYPED if number not in FIRST_HOUR])
def test_an_exercise_of_the_second_hour(tmp_path, number):
    take_exercise(tmp_path, number)


def test_each_question_has_an_answer_and_each_edit_names_its_file():
    assert set(EXERCISES) - set(TYPED) == {4}  # That one is only reading.
    assert set(ANSWERS) == {n for n, text in EXERCISES.items() if re.search(r"\*\*(Q|Try)", text)}
    for text in *EXERCISES.values(), *ANSWERS.values():
        assert all(f"`{name}`" in text for kind, name, _ in blocks_in(text) if kind == "diff")


def test_no_command_needs_a_particular_shell():
    for line in re.findall(r"(?m)^\$ (.*)", PAGE + NOTES):
        assert re.fullmatch(r"cd \w+|uv run (python|coffee-agent) [\w ./:-]+", line)


def test_the_code_that_students_are_sent_to_is_there():
    tiny = TINY.read_text()
    assert all(f"# {part}." in tiny for part in re.findall(r"\| (\d\. [\w ]+) \|", EXERCISES[4]))
    assert "if action not in allowed:" in tiny


def test_the_set_up_puts_back_what_is_missing_and_keeps_edits(tmp_path):
    with student(tmp_path) as ready:
        (ready.folder / "graph/tiny_agent.py").write_text("mine")
        shutil.rmtree(ready.folder / "crash")
        ready.run("python ../examples/workshop/start.py", [])
    assert (ready.folder / "graph/tiny_agent.py").read_text() == "mine"
    assert (ready.folder / "crash/card.py").exists()


@pytest.mark.slow
def test_the_client_reads_a_step_as_play_does_and_begins_a_new_order(tmp_path):
    transcript = """\
$ python client.py tiny_agent.py
...
> take_order
...
  error: "'take_order' takes exactly these inputs: ['item']."
...
> take_order item="flat white"
...
  state: {"modifiers": [], "total": 5, "item": "flat white"}
...
> cancel now
...
  error: "'cancel' takes exactly these inputs: []."
...
> cancel
...
> take_order Ann's usual
...
  state: {"modifiers": [], "total": 5, "item": "Ann's usual"}
...
> quit
$ python forge.py tiny_agent.sqlite3
...
$ coffee-agent verify tiny_agent.sqlite3
FAILED: seq 2 was edited: it does not match its hash
"""
    with student(tmp_path) as ready:
        check_transcript(transcript, ready)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "shown"),
    [
        ("print('Hello')", "Hello\n"),
        ("return (", "The server ended without answering."),
        ("1 / 0", "The server failed: "),
    ],
)
def test_the_client_outlives_a_students_edit(tmp_path, edit, shown):
    first = '    if action == "take_order":'
    (tmp_path / "mine.py").write_text(TINY.read_text().replace(first, f"    {edit}\n{first}"))
    with student(tmp_path) as ready:
        text, code = ready.run("python client.py ../mine.py", ["take_order tea\n", "quit\n"])
    assert shown in text and text.endswith("> quit\n") and code == 0
