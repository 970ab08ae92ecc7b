"""One file that holds the library and an agent. test_server.py serves from such files too."""

import ast
import importlib
import inspect
import json
import re
import sys
import tomllib
from collections import Counter

import pytest
from support import COFFEE, ROOT, TRIAGE, command

from dict_machine.cli import LIBRARY

GATE = (ROOT / "examples/deploy_gate.py").read_text()


def vendor(tmp_path, source, code=0):
    (tmp_path / "mine.py").write_bytes(source.encode() if isinstance(source, str) else source)
    return command(tmp_path / "mine.py", "vendor", "-o", tmp_path / "one.py", code=code)


@pytest.mark.parametrize("name", ["coffee.py", "mcp.py", "ledger.py", "json.py", "my agent"])
def test_it_runs_from_an_empty_folder_under_any_name(tmp_path, name):
    file = tmp_path / name
    file.write_text(command(COFFEE, "vendor").stdout, encoding="utf-8")
    assert "verify: intact" in command(file, "demo", cwd=tmp_path).stdout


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


@pytest.mark.parametrize("name", [*LIBRARY, "coffee_agent", "triage_agent", "need_coffee"])
def test_imports_point_down_and_need_nothing_but_the_sdk(name):
    tree = ast.parse(inspect.getsource(importlib.import_module(name)))
    below = LIBRARY[: LIBRARY.index(name)] if name in LIBRARY else LIBRARY
    allowed = sys.stdlib_module_names | set(below if name != "need_coffee" else [])
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = (module := getattr(node, "module", None) or node.names[0].name).split(".")[0]
            assert {module, package} & allowed or (
                package in ("mcp", "anyio", "uvicorn") and node.col_offset
            )


@pytest.mark.parametrize("name", ["type", "print", "summarize"])
def test_an_action_that_would_change_the_library_is_refused_by_name(tmp_path, name):
    assert f"both use: {name}." in vendor(tmp_path, GATE.replace("abandon", name), code=1).stderr
    assert not (tmp_path / "one.py").exists()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("import datetime", "both use: datetime."),
        ("for START in [START]: pass", "both use: START."),
        ("import ledger", "write `from ledger import ...`"),
        ("import helpers", "imports your 'helpers'"),
    ],
)
def test_other_clashes_are_refused_too(tmp_path, line, message):
    (tmp_path / "helpers.py").touch()
    assert message in vendor(tmp_path, GATE.replace("\nGRAPH:", f"\n{line}\nGRAPH:"), code=1).stderr


def test_an_agent_may_be_written_in_many_styles(tmp_path):
    source = (
        GATE.replace("abandon", "verify")
        .replace("from typing", "from __future__ import annotations\nimport json\nfrom typing")
        .replace(", run\n", "\n")
        .replace("    run(MACHINE)", "    from machine_commands import run as go; go(MACHINE)  # é")
    )
    header = '# /// script\n# dependencies = ["mcp", "tomli-w"]\n# ///\n'
    vendor(tmp_path, (header + source).replace("\n", "\r\n").encode("utf-8-sig"))
    text = (tmp_path / "one.py").read_text(encoding="utf-8")
    assert re.findall("(?m)^# dependencies = (.*)", text) == ['["mcp>=2.4.1,<3", "tomli-w"]']
    assert ast.get_docstring(ast.parse(text)).startswith("A release that cannot")
    assert '"verifyed"' in command(tmp_path / "one.py", "play", stdin="build 1\nverify").stdout
    assert "intact: 2" in command(tmp_path / "one.py", "verify").stdout


def test_a_source_is_never_overwritten(tmp_path):
    (tmp_path / "mine.py").write_text(GATE)
    command(tmp_path / "mine.py", "vendor", "-o", tmp_path / "mine.py", code=1)
    assert (tmp_path / "mine.py").read_text() == GATE
