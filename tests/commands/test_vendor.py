"""One file that holds the library, with or without an agent. test_server.py serves from one too."""

import ast
import builtins
import graphlib
import importlib
import json
import os
import re
import shutil
import subprocess
import sys
import tomllib
from collections import Counter

import pytest
from support import COFFEE, ROOT, TRIAGE, call, command, environment

from dict_machine.commands.vendor_edits import global_names, rename_globals

GATE = (ROOT / "tests/deploy_gate.py").read_text()
REFUNDS = ROOT / "examples/refund_agent.py"
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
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


def script_header(text):
    [block] = re.findall(r"(?ms)^# /// script$(.*?)^# ///$", text)
    return tomllib.loads(re.sub("(?m)^# ?", "", block))


def contents(text):
    """Each section's title, with the number of its line."""
    return {title: int(line) for line, title in re.findall(r"(?m)^#   line +(\d+)  (.*)", text)}


@pytest.mark.parametrize("form", [[], ["--library"]], ids=["agent", "library"])
@pytest.mark.slow
def test_it_is_plain_source_with_its_version_contents_and_imports_on_top(form):
    text = command(TRIAGE, "vendor", *form).stdout
    assert f"coffee-agents {PROJECT['version']}" in text[:200] and PROJECT["license"] in text[:200]
    assert "# The quick way: a line as exported" in text  # Comments come along.
    for title, number in contents(text).items():
        assert text.splitlines()[number - 1].strip("#= ") == title

    tree = ast.parse(text)
    assert not {"exec", "eval"} & {n.id for n in ast.walk(tree) if isinstance(n, ast.Name)}
    imports = [n for n in tree.body if isinstance(n, ast.Import | ast.ImportFrom)]
    assert imports[-1].lineno < min(contents(text).values())
    modules = [n.module for n in imports if isinstance(n, ast.ImportFrom)]
    assert len(modules) == len(set(modules))
    defined = [alias.asname or alias.name for n in imports for alias in n.names]
    defined += [n.name for n in tree.body if hasattr(n, "name")]
    defined += [ast.unparse(n.targets[0]) for n in tree.body if isinstance(n, ast.Assign)]
    defined += [ast.unparse(n.target) for n in tree.body if isinstance(n, ast.AnnAssign)]
    assert [name for name, count in Counter(defined).items() if count > 1] == []


@pytest.mark.slow
def test_an_agent_holds_only_what_it_uses():
    text = command(COFFEE, "vendor").stdout
    assert text.startswith("# coffee-agent in one file")
    assert next(iter(contents(text))) == "the agent: coffee-agent"
    assert not re.search("tables|vendor_", " ".join(contents(text)))
    assert not re.search(r"(?m)^\s*from (dict_machine|ledger)\b.* import", text)
    assert script_header(text) == {key: PROJECT[key] for key in ("requires-python", "dependencies")}


@pytest.mark.slow
def test_a_module_comes_along_only_for_a_name_that_needs_it(tmp_path):
    """In a library that has gained a package, whose names are passed on twice."""
    library = tmp_path / "library"
    shutil.copytree(ROOT / "dict_machine", library / "dict_machine")
    shutil.copy(ROOT / "ledger.py", library)
    extras = library / "dict_machine/extras"
    extras.mkdir()
    (extras / "cream.py").write_text("CREAM = 'whipped'\n")
    (extras / "sugar.py").write_text("SUGAR = 'brown'\n")
    (extras / "__init__.py").write_text(
        "from dict_machine.extras.cream import CREAM as TOPPING\n"
        "from dict_machine.extras.sugar import SUGAR\n"
        "__all__ = ['SUGAR', 'TOPPING']\n"
    )
    with (library / "dict_machine/__init__.py").open("a") as file:
        file.write("from dict_machine.extras import SUGAR, TOPPING\n")

    def copy_of(line, *form):
        (tmp_path / "mine.py").write_text(GATE.replace("\nGRAPH:", f"\n{line}\nGRAPH:"))
        return command(tmp_path / "mine.py", "vendor", *form, PYTHONPATH=str(library)).stdout

    assert "extras" not in " ".join(contents(copy_of("")))
    text = copy_of("from dict_machine import TOPPING; assert TOPPING == 'whipped'")
    assert [name for name in contents(text) if "extras" in name] == ["dict_machine/extras/cream.py"]
    (tmp_path / "one.py").write_text(text, encoding="utf-8")
    command(tmp_path / "one.py", "render")
    (tmp_path / "dict_machine.py").write_text(copy_of("", "--library"), encoding="utf-8")
    program = "from dict_machine.extras import *; print(SUGAR, TOPPING)"
    assert bare_python(tmp_path, "-c", program) == "brown whipped\n"


@pytest.mark.parametrize("form", [[], ["--library"]], ids=["agent", "library"])
@pytest.mark.slow
def test_lazy_imports_stay_lazy(tmp_path, form):
    command(TRIAGE, "vendor", *form, "-o", tmp_path / "copied.py")
    program = "import sys, {}; print(*sys.modules)"
    loaded = bare_python(tmp_path, "-c", program.format("copied")).split()
    usual = bare_python(ROOT, "-c", program.format("triage_agent, importlib.util")).split()
    assert {name.partition(".")[0] for name in set(loaded) - set(usual)} == {"copied"}


# ---- The library beside an agent -----------------------------------------------------------------


def bare_python(folder, *arguments):
    """Run a Python that has no packages installed."""
    return call(sys.executable, "-S", "-E", *arguments, cwd=folder)


@pytest.fixture(scope="module")
def library():
    return command(COFFEE, "vendor", "--library").stdout


@pytest.fixture
def project(tmp_path, library):
    (tmp_path / "dict_machine.py").write_text(library, encoding="utf-8")
    return tmp_path


@pytest.mark.parametrize("agent", [COFFEE, TRIAGE, REFUNDS], ids=lambda file: file.name)
@pytest.mark.slow
def test_an_untouched_agent_runs_beside_the_library(project, agent):
    shutil.copy(agent, project)
    assert bare_python(project, agent.name, "render") == command(agent, "render").stdout
    command(project / agent.name, "demo", "--home", project / "store")
    assert "intact" in bare_python(project, agent.name, "verify", "--home", "store")


@pytest.mark.slow
def test_the_library_has_every_public_name_under_each_spelling(project):
    lines = ["import dict_machine.tables", "dict_machine.tables.Table"]
    lines += ["from dict_machine import tables", "import ledger", "ledger.verify_file"]
    for module in "dict_machine", "dict_machine.tables", "ledger":
        lines.append(f"from {module} import {', '.join(importlib.import_module(module).__all__)}")
    lines += ["from dict_machine import *", "print(ledger.Ledger is dict_machine.Ledger)"]
    assert bare_python(project, "-c", "\n".join(lines)) == "True\n"


@pytest.mark.slow
def test_the_library_has_the_wrap_command(project):
    assert "usage" in bare_python(project, "-m", "dict_machine", "wrap", "--help")


@pytest.mark.slow
def test_the_library_stands_in_for_our_ledger_and_no_other(project):
    program = "import dict_machine, ledger; print(ledger is dict_machine)"
    (project / "ledger").mkdir()  # As a store's folder might be called.
    assert bare_python(project, "-c", program) == "True\n"
    shutil.copy(ROOT / "ledger.py", project)  # With two of it, errors would go uncaught.
    assert bare_python(project, "-c", program) == "True\n"
    (project / "ledger.py").write_text("BALANCE = 0\n")
    assert bare_python(project, "-c", program) == "False\n"


@pytest.mark.slow
def test_a_copy_says_how_to_update_it(project, library):
    shutil.copy(COFFEE, project)
    command(COFFEE, "vendor", "-o", project / "one.py")
    for agent, copy, way in [
        ("one.py", "one.py", "python coffee_agent.py vendor -o"),
        ("coffee_agent.py", "dict_machine.py", "coffee-agent vendor --library -o dict_machine.py"),
    ]:
        refusal = command(project / agent, "vendor", "-o", project / "new.py", code=1).stderr
        assert f"top of {project / copy} says how to update" in refusal
        assert way in (project / copy).read_text(encoding="utf-8")[:600]
    assert not (project / "new.py").exists()


# ---- The agent's own source ----------------------------------------------------------------------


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
                assert lazy and package in ("mcp", "anyio", "httpx2", "uvicorn", "annotationlib")
    needs["dict_machine.machine"].remove("dict_machine.gate")  # Only inside Machine.open.
    graphlib.TopologicalSorter(needs).prepare()  # It raises if there is a cycle.
    assert needs["ledger"] == needs["need_coffee"] == set()
    on_top = {name for name, file in files.items() if file.parent == ROOT / "dict_machine"}
    core = on_top - {"dict_machine", "dict_machine.__main__"}
    assert set().union(*(needs[name] for name in core)) <= core | {"ledger"}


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
        ("from dict_machine import tables", "write `from dict_machine.tables import ...`"),
        ("# /// script\n# dependencies = [\n# ///", "header of mine.py"),
        ("# /// script\n# dependencies = 'mcp'\n# ///", "must be a list of strings"),
        ("from triage_agent import next_ticket", "Copy triage_agent.py, make your changes"),
        ("def later():\n    import need_coffee", "which a copy does not carry"),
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
def test_a_script_header_survives(tmp_path):
    header = """\
#!/usr/bin/env -S uv run --script
# /// script
# dependencies = [
#   "Coffee_Agents @ git+https://example.invalid/c",  # [ours]
#   "mcp<2.9", "mcp-extras[all]",
# ]
# requires-python = ">=3.12"
#
# [tool.uv]
# # Why the date is fixed.
# exclude-newer = 2026-01-01T00:00:00Z
# [tool.other]
# dependencies = ["kept"]
# ///
"""
    vendor(tmp_path, header + GATE)
    text = (tmp_path / "one.py").read_text(encoding="utf-8")
    needed = [*PROJECT["dependencies"], "mcp<2.9", "mcp-extras[all]"]
    assert script_header(text) == script_header(header) | {"dependencies": needed}
    assert text.startswith(header.partition("\n")[0]) and "# # Why the date is fixed." in text


@pytest.mark.parametrize(
    "lines",
    [
        "import os\nos.environ['TZ'] = 'XYZ0'\nimport pytest\n",
        "from os.path import join\nfrom ntpath import join\nassert join('a', 'b') != 'a/b'\n",
        "from shlex import *\nfrom os.path import join\nassert join('a', 'b')\n",
    ],
)
@pytest.mark.slow
def test_imports_whose_order_matters_keep_it(tmp_path, lines):
    vendor(tmp_path, GATE.replace("from typing", lines + "from typing"))
    agent = (tmp_path / "one.py").read_text(encoding="utf-8").partition("= the agent")[2]
    assert lines.partition("\n")[2] in agent
    command(tmp_path / "one.py", "render")


def test_a_new_name_reaches_every_kind_of_definition():
    source = "async def loop():\n    global pool\n    pool = loop"
    assert (
        rename_globals(source, {"loop": "a", "pool": "b"})
        == "async def a():\n    global b\n    b = a"
    )


# ---- What -o may replace -------------------------------------------------------------------------


@pytest.mark.slow
def test_a_source_is_never_overwritten(tmp_path):
    mine = tmp_path / "mine.py"
    mine.write_text(GATE)
    for form in [], ["--library"]:
        assert "sources" in command(mine, "vendor", *form, "--force", "-o", mine, code=1).stderr
    assert mine.read_text() == GATE


@pytest.mark.parametrize("form", [[], ["--library"]], ids=["agent", "library"])
@pytest.mark.slow
def test_an_edited_copy_is_replaced_only_by_force(tmp_path, form):
    copy = tmp_path / "copy.py"
    command(COFFEE, "vendor", *form, "-o", copy)
    fresh = copy.read_bytes()
    for mine, cause in [
        (fresh + b"# my edit\n", "has been edited"),
        (b"# my edit\n" + fresh, "has been edited"),
        (b"\xff my own file", "has no checksum"),
    ]:
        copy.write_bytes(mine)
        refusal = command(COFFEE, "vendor", *form, "-o", copy, code=1).stderr
        assert cause in refusal and "--force" in refusal
        assert copy.read_bytes() == mine
    command(COFFEE, "vendor", *form, "-o", copy, "--force")
    assert copy.read_bytes() == fresh


@pytest.mark.slow
def test_an_unedited_copy_is_updated_but_only_by_its_own_agent(tmp_path):
    copy = tmp_path / "one.py"
    vendor(tmp_path, GATE)
    copy.write_bytes(copy.read_bytes().replace(b"\n", b"\r\n"))  # As git does on Windows.
    copy.chmod(0o750)
    mode = copy.stat().st_mode
    assert "copy of deploy-gate, not" in command(COFFEE, "vendor", "-o", copy, code=1).stderr
    vendor(tmp_path, GATE + "# newer\n")
    assert copy.read_bytes().endswith(b"# newer\n") and copy.stat().st_mode == mode
    assert sorted(file.name for file in tmp_path.iterdir()) == ["mine.py", "one.py"]


@pytest.mark.parametrize(("name", "cause"), [(".", "not a regular file"), ("no/a.py", "no folder")])
@pytest.mark.slow
def test_a_target_that_cannot_be_a_file_is_refused(tmp_path, name, cause):
    assert cause in command(COFFEE, "vendor", "--force", "-o", tmp_path / name, code=1).stderr


@pytest.mark.skipif(os.name != "posix", reason="it needs a limit on the size of files")
@pytest.mark.slow
def test_a_write_that_fails_leaves_the_earlier_copy(tmp_path):
    import resource

    copy = tmp_path / "one.py"
    command(COFFEE, "vendor", "-o", copy)
    earlier = copy.read_bytes()
    done = subprocess.run(
        [sys.executable, COFFEE, "vendor", "-o", copy],
        env=environment(PYTHONDONTWRITEBYTECODE="1"),
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000)),
        capture_output=True,
    )
    assert done.returncode == 1 and b"too large" in done.stderr
    assert copy.read_bytes() == earlier and list(tmp_path.iterdir()) == [copy]
