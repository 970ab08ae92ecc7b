"""The project as users install it, away from the checkout. It needs a package index."""

import os
import shutil
import sys

import pytest
from support import COFFEE, ROOT, TRIAGE, call, command

pytestmark = pytest.mark.install

# Read before each test gets a home of its own: an installer needs its settings and its cache.
INSTALLER_ENVIRONMENT = dict(os.environ)


def install(tmp_path, *requirements):
    """A new environment's folder of programs."""
    call(sys.executable, "-m", "venv", "env", cwd=tmp_path)
    programs = tmp_path / "env" / ("Scripts" if os.name == "nt" else "bin")
    call(programs / "pip", "install", *requirements, cwd=tmp_path, env=INSTALLER_ENVIRONMENT)
    return programs


@pytest.fixture
def repository(tmp_path):
    """The files that git tracks, as they are now, in a repository of their own."""
    copy = tmp_path / "repository"
    for name in call("git", "ls-files", cwd=ROOT, env=INSTALLER_ENVIRONMENT).splitlines():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    author = "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for words in ["init"], ["add", "."], [*author, "commit", "-m", "Copy"]:
        call("git", *words, cwd=copy)
    return copy


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_all_three_demos_run(tmp_path, repository, source):
    requirement = f"git+{repository.as_uri()}"
    if source == "wheel":
        build = sys.executable, "-m", "pip", "wheel", "--no-deps", repository
        call(*build, cwd=tmp_path, env=INSTALLER_ENVIRONMENT)
        [requirement] = tmp_path.glob("*.whl")
    programs = install(tmp_path, requirement)
    for name in "coffee-agent", "triage-agent":
        assert "verify: intact" in call(programs / name, "demo", cwd=tmp_path)
    assert list(programs.parent.rglob("dict_machine/py.typed"))
    assert "create_checkpoint" in call(programs / "need-coffee", "demo", cwd=tmp_path)
    assert (
        call(programs / "coffee-agent", "vendor", cwd=tmp_path) == command(COFFEE, "vendor").stdout
    )
    for _ in "write", "update":  # The copy in the working folder must not hide the installed one.
        call(
            programs / "coffee-agent", "vendor", "--library", "-o", "dict_machine.py", cwd=tmp_path
        )


def test_a_vendored_file_runs_with_only_the_sdk_and_by_uv(tmp_path):
    programs = install(tmp_path, "mcp>=2.4.1,<3", "uv")
    command(COFFEE, "vendor", "-o", tmp_path / "coffee.py")
    shutil.copy(ROOT / "need_coffee.py", tmp_path / "recover.py")
    for name, sign in ("coffee.py", "verify: intact"), ("recover.py", "create_checkpoint"):
        assert sign in call(programs / "python", name, "demo", cwd=tmp_path)
        by_uv = programs / "uv", "run", "--python", sys.executable, name, "demo"
        assert sign in call(*by_uv, cwd=tmp_path, env=INSTALLER_ENVIRONMENT)

    command(COFFEE, "vendor", "--library", "-o", tmp_path / "dict_machine.py")
    for agent in COFFEE, TRIAGE, ROOT / "examples/refund_agent.py":
        shutil.copy(agent, tmp_path)
        call(programs / "python", agent.name, "demo", "--home", agent.stem, cwd=tmp_path)
        verify = programs / "python", agent.name, "verify", "--home", agent.stem
        assert "intact" in call(*verify, cwd=tmp_path)
