"""The workshop's own commands for the MCP Inspector. inspector.py says how to install it."""

from contextlib import closing

import pytest
from commands.test_docs import blocks_in, follow
from commands.test_workshop import EXERCISES, SET_UP, student

from clients.inspector import PACKAGE, Inspector


def test_the_page_installs_the_inspector_that_is_tested():
    assert f"npm install --prefix . {PACKAGE}\n" in SET_UP


@pytest.mark.clients
def test_the_inspector_shows_what_the_page_does(tmp_path):
    with closing(Inspector(tmp_path)) as client, student(client.project, client.env) as shell:
        follow(blocks_in(EXERCISES[1]), shell, client.project / "workshop")
        verified, _ = shell.run("python -m ledger verify tiny_agent.sqlite3", [])
    assert verified.startswith("intact: 2 entries")
    assert client.model.refused == []
