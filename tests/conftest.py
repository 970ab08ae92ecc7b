"""What every test shares: a home folder of its own, and seeded property tests."""

import os
import signal

import pytest
from hypothesis import HealthCheck, settings

import coffee_agent
import triage_agent

pytest.register_assert_rewrite("support")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each of hundreds of processes compiles anew.
# A shell's background job ignores Ctrl-C, and so would each child that a test stops with it.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the fault tests at full size")


def pytest_itemcollected(item):
    if "full" in item.fixturenames:
        item.add_marker("has_full_size")


@pytest.fixture
def full(request):
    """Whether to run the long form of a fault test."""
    return request.config.getoption("--full")


@pytest.fixture(autouse=True)
def private_home(tmp_path_factory, monkeypatch):
    """Keep the developer's own stores, keys and colour settings out of every test."""
    home = tmp_path_factory.mktemp("home")
    monkeypatch.setenv("HOME", str(home))
    monkeypatch.setenv("USERPROFILE", str(home))
    ours = ("COFFEE_AGENT_", "TRIAGE_AGENT_", "AGENT_NEED_COFFEE_", "THEODOSIA_", "LEDGER_KEY")
    ours += ("REFUND_AGENT_", "RELEASE_GATE_")
    others = ("NO_COLOR", "FORCE_COLOR", "CLAUDE_CONFIG_DIR", "CODEX_HOME", "GEMINI_CLI_HOME")
    for name in list(os.environ):
        if name.startswith(ours) or name in others:
            monkeypatch.delenv(name)
    return home


@pytest.fixture
def home(tmp_path):
    """A folder for a store. It does not exist yet, and its name needs quoting in a URI."""
    return tmp_path / "my störe #1%20"


@pytest.fixture
def coffee(home):
    with coffee_agent.MACHINE.open(home) as gate:
        yield gate


@pytest.fixture
def triage(home):
    with triage_agent.MACHINE.open(home) as gate:
        yield gate
