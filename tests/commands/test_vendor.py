"""One file that holds the library and an agent. test_server.py serves from such files too."""

import ast
import builtins
import graphlib
import importlib
import json
import re
import sys
import tomllib
from collections import Counter

import pytest
from support import COFFEE, ROOT, TRIAGE, call, command

from dict_machine.commands.vendor import global_names

GATE = (ROOT / "tests/deploy_gate.py").read_text()
PACKAGE = sorted(ROOT.glob("dict_machine/**/*.py"))


def vendor(tmp_path, source, code=0):
    (tmp_path / "mine.py").write_bytes(source.encode() if isinstance(source, str) else source)
    return command(tmp_path / "mine.py", "vendor", "-o", tmp_path / "one.py", code=code)


@pytest.mark.parametrize("name", ["coffee.py", "mcp.py", "ledger.py", "json.py", "my agent"])
@pytest.mark.slow
def test_it_runs_from_an_empty_folder_under_any_name(tmp_path, name):
    file = tmp_path / name
    file.write_text(command(COFFEE, "vendor").stdout, encoding="utf-8")
    assert "verify: intact" in command(file, "demo", cwd=tmp_path).stdout


@pytest.mark.slow
def test_it_has_every_command(tmp_path, home):
    file = tmp_path / "triage.py"
    command(TRIAGE, "vendor", "-o", file)
    assert command(file, "--help").stdout == command(TRIAGE, "--help").stdout
    command(file, "import", ROOT / "examples/tickets.csv", "--home", home)
    command(file, "play", "--home", home, stdin="next_ticket\nclassify other low")
    views = "tickets,sessions ls,sessions show,sessions diff 00417 00417,watch --once,logs,status"
    for words in [*views.split(","), "report", "export", "head", "verify", "render", "doctor"]:
        ours, theirs = (command(f, *words.split(), "--home", home).stdout for f in (file, TRIAGE))
        assert ours == theirs != ""
    assert json.dumps(str(file)) in command(file, "config").stdout
    assert command(file, "vendor").stdout == file.read_text(encoding="utf-8")


@pytest.mark.slow
def test_it_is_plain_source_with_a_header():
    text = command(TRIAGE, "vendor").stdout
    header = tomllib.loads(re.sub("(?m)^# ", "", text.split("# ///")[1].partition("\n")[2]))
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert header == {name: project[name] for name in ("requires-python", "dependencies")}
    assert project["version"] in text[:400] and project["license"] in text[:400]
    assert "# The quick way: a line as exported" in text  # Comments come along.
    tree = ast.parse(text)
    assert not {"exec", "eval"} & {n.id for n in ast.walk(tree) if isinstance(n, ast.Name)}
    defined = [n.name for n in tree.body if isinstance(n, ast.FunctionDef | ast.ClassDef)]
    defined += [ast.unparse(n.targets[0]) for n in tree.body if isinstance(n, ast.Assign)]
    assert [name for name, count in Counter(defined).items() if count > 1] == []


def test_it_opens_with_its_contents_and_holds_only_what_it_uses():
    lines = command(COFFEE, "vendor").stdout.splitlines()
    contents = re.findall(r"(?m)^#   line +(\d+)  (.*)", "\n".join(lines[:40]))
    assert lines[0].startswith("# coffee-agent in one file")
    assert contents[0][1] == "the agent: coffee-agent"
    for number, title in contents:
        assert lines[int(number) - 1].strip("#= ") == title
    left_out = {file.relative_to(ROOT).as_posix() for file in PACKAGE if file.stem != "__init__"}
    left_out -= {title for _, title in contents}
    assert "dict_machine/commands/vendor.py" in left_out
    assert all(re.search("tables|vendor", name) for name in left_out)
    assert not [
        line for line in lines if re.match(r"\s*from (dict_machine|ledger)\b.* import", line)
    ]


def imports_of(file):
    """Each module that a file imports, the names that it takes, and whether it does so lazily."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            yield node.module, [alias.name for alias in node.names], node.col_offset > 0
        elif isinstance(node, ast.Import):
            yield node.names[0].name, [], node.col_offset > 0


def test_imports_point_down_and_need_nothing_but_the_sdk():
    files = {file.stem: file for file in ROOT.glob("*.py")}
    for file in PACKAGE:
        module = ".".join(file.relative_to(ROOT).with_suffix("").parts)
        files[module.removesuffix(".__init__")] = file
    needs = {name: set() for name in files}
    for name, file in files.items():
        for module, _, lazy in imports_of(file):
            if module in files:
                needs[name].add(module)
            elif (package := module.partition(".")[0]) not in sys.stdlib_module_names:
                assert lazy and package in ("mcp", "anyio", "uvicorn")
    graphlib.TopologicalSorter(needs).prepare()  # It raises if there is a cycle.
    assert needs["ledger"] == needs["need_coffee"] == set()


@pytest.mark.parametrize(
    "agent", [COFFEE, TRIAGE, *ROOT.glob("examples/*.py")], ids=lambda f: f.name
)
def test_an_agent_imports_only_public_names(agent):
    for module, names, _ in imports_of(agent):
        if module.startswith(("dict_machine", "ledger")):
            assert set(names) <= set(importlib.import_module(module).__all__)


@pytest.mark.parametrize("name", ["type", "summarize"])
@pytest.mark.slow
def test_an_action_may_have_a_name_that_the_library_uses(tmp_path, name):
    vendor(tmp_path, GATE.replace("abandon", name))
    assert f'"{name}ed"' in command(tmp_path / "one.py", "play", stdin=f"build 1\n{name}").stdout
    assert "finished" in command(tmp_path / "one.py", "sessions", "ls").stdout


@pytest.mark.slow
def test_an_agent_may_take_every_name_at_once(tmp_path):
    bound, read = global_names(command(TRIAGE, "vendor").stdout.partition("= the agent")[0])
    names = [name for name in {*bound, *(read & vars(builtins).keys())} if name[:2] != "__"]
    spoil = f"    {' = '.join(sorted(set(names) - {'run', 'MACHINE'}))} = None\n"
    source = GATE.replace("    run(MACHINE)", f"{spoil}    run(MACHINE)")
    vendor(tmp_path, source.replace("bool(", "(") + "from dict_machine.tables import *\n")
    assert "verify: intact" in command(tmp_path / "one.py", "demo").stdout
    call(sys.executable, "-m", "ruff", "check", "--select", "F821", "one.py", cwd=tmp_path)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("import ledger", "write `from ledger import ...`"),
        ("import helpers", "imports your 'helpers'"),
    ],
)
def test_an_import_that_cannot_be_joined_is_refused(tmp_path, line, message):
    (tmp_path / "helpers.py").touch()
    assert message in vendor(tmp_path, GATE.replace("\nGRAPH:", f"\n{line}\nGRAPH:"), code=1).stderr
    assert not (tmp_path / "one.py").exists()


@pytest.mark.slow
def test_an_agent_may_be_written_in_many_styles(tmp_path):
    source = (
        GATE.replace("abandon", "verify")
        .replace("from typing", "from __future__ import annotations\nimport json\nfrom typing")
        .replace(
            "\nGRAPH:", "\nimport datetime\nfrom os import *\nfor START in [START]: ...\nGRAPH:"
        )
        .replace(", run\n", "\n")
        .replace("    run(MACHINE)", "    from dict_machine import run as go; go(MACHINE)  # é")
    )
    header = '# /// script\n# dependencies = ["mcp", "tomli-w"]\n# ///\n'
    vendor(tmp_path, (header + source).replace("\n", "\r\n").encode("utf-8-sig"))
    text = (tmp_path / "one.py").read_text(encoding="utf-8")
    assert re.findall("(?m)^# dependencies = (.*)", text) == ['["mcp>=2.4.1,<3", "tomli-w"]']
    assert ast.get_docstring(ast.parse(text)).startswith("A release that cannot")
    assert '"verifyed"' in command(tmp_path / "one.py", "play", stdin="build 1\nverify").stdout
    assert "intact: 2" in command(tmp_path / "one.py", "verify").stdout


@pytest.mark.slow
def test_a_source_is_never_overwritten(tmp_path):
    (tmp_path / "mine.py").write_text(GATE)
    command(tmp_path / "mine.py", "vendor", "-o", tmp_path / "mine.py", code=1)
    assert (tmp_path / "mine.py").read_text() == GATE
