"""Each exercise of the workshop, alone in a new folder, and then the teacher's answer to it."""

import inspect
import re
import shutil
from contextlib import closing, contextmanager

import pytest
from commands.test_docs import Shell, blocks_in, check_transcript, follow, posix_only
from support import COFFEE, ROOT, command

from dict_machine import rules
from dict_machine.gate import Gate

pytestmark = posix_only

STARTERS, TINY = ROOT / "examples/workshop", ROOT / "examples/tiny_agent.py"
PAGE = (ROOT / "docs/workshop.md").read_text(encoding="utf-8")
NOTES = (STARTERS / "README.md").read_text(encoding="utf-8")


def numbered(text, heading):
    """What comes before the first heading, and what follows each, by its number."""
    before, *parts = re.split(heading, text)
    return before, dict(zip(map(int, parts[::2]), parts[1::2], strict=True))


SET_UP, EXERCISES = numbered(PAGE, r"(?m)^### (\d+)\. ")
_, ANSWERS = numbered(NOTES, r"(?m)^\*\*(\d+)\.\*\*")
# tests/clients runs the exercise that needs the Inspector, and one exercise is only reading.
RUN_HERE = [n for n, text in EXERCISES.items() if "\n$ " in text and "$ mcp-inspector" not in text]


@contextmanager
def student(clone, env=None):
    """The shell of a student who has done the set-up."""
    shutil.copytree(ROOT / "examples", clone / "examples")
    with closing(Shell(clone, env)) as shell:
        follow(blocks_in(SET_UP), shell, clone)
        yield shell


@pytest.mark.slow
@pytest.mark.parametrize("number", RUN_HERE)
def test_an_exercise_needs_only_the_set_up(tmp_path, number):
    with student(tmp_path) as shell:
        follow(blocks_in(EXERCISES[number] + ANSWERS.get(number, "")), shell, tmp_path / "workshop")
    assert {path.name for path in tmp_path.iterdir()} == {"examples", "workshop"}


def test_each_question_has_an_answer_and_each_edit_names_its_file():
    assert [2, *range(4, 15)] == RUN_HERE
    assert set(ANSWERS) == {n for n, text in EXERCISES.items() if re.search(r"\*\*(Q|Try)", text)}
    for text in *EXERCISES.values(), *ANSWERS.values():
        assert all(f"`{name}`" in text for _, name, _ in blocks_in(text) if name)


def test_the_code_that_students_are_sent_to_is_there():
    tiny = TINY.read_text()
    assert all(f"# {part}." in tiny for part in re.findall(r"\| (\d\. [\w ]+) \|", EXERCISES[3]))
    assert "if action not in allowed:" in tiny
    step = inspect.getsource(Gate.step)
    assert "with self._writing()" in step and "check_step(" in step
    assert "check_edge(" in inspect.getsource(rules.check_step)


def test_the_picture_shows_the_real_graph():
    [(_, _, picture)] = blocks_in(EXERCISES[3])
    drawn = command(COFFEE, "render", "--mermaid").stdout
    edges = re.findall(r"\S+ --> \w+", picture)
    assert edges and edges == re.findall(r"\S+ --> \w+", drawn)


@pytest.mark.slow
def test_a_student_who_strays_is_told_what_is_wrong_and_can_go_on(tmp_path):
    transcript = """\
$ python client.py tiny_agent.py
...
> take_order latte
  Write each input as name=value, with quotes round any spaces.
> take_order item="flat white
  No closing quotation.
> fulfill
  error: "'fulfill' is not allowed after [start]."
...
> new
...
> take_order item="flat white"
  state: {"modifiers": [], "total": 5, "item": "flat white"}
...
$ python forge.py tiny_agent.sqlite3
...
$ coffee-agent verify tiny_agent.sqlite3
FAILED: seq 2 was edited: it does not match its hash
"""
    with student(tmp_path) as shell:
        check_transcript(transcript, shell)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("edit", "shown"),
    [
        ("print('Hello')", "Hello\n"),
        ("return (", "The server ended without answering."),
        ("1 / 0", "error: "),
    ],
)
def test_the_client_outlives_a_students_edit(tmp_path, edit, shown):
    first = '    if action == "take_order":'
    (tmp_path / "mine.py").write_text(TINY.read_text().replace(first, f"    {edit}\n{first}"))
    with student(tmp_path) as shell:
        text, code = shell.run("python client.py ../mine.py", ["take_order item=tea\n", "quit\n"])
    assert shown in text and text.endswith("> quit\n") and code == 0
