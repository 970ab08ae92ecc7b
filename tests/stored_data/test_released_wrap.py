"""The file that `wrap` wrote in release 0.3.0 still works, with its store."""

import json
import runpy
import shutil
import sys
from contextlib import closing
from datetime import datetime, timedelta

import pytest
from support import ROOT, bodies, command, store, verified
from upstreams import MOCK, notes, served

RELEASED = ROOT / "tests/stored_data/wrap_c03940a"
AGENT = RELEASED / "shop_gate.py"
SAID = json.loads((RELEASED / "said.json").read_text())


@pytest.fixture(autouse=True)
def restored(home, tmp_path, monkeypatch):
    home.mkdir()
    shutil.copy(RELEASED / "shop.sqlite3", store(home))
    shutil.copy(RELEASED / "tools.json", tmp_path)
    for name, value in ("PYTHON", sys.executable), ("MOCK", MOCK), ("FOLDER", tmp_path):
        monkeypatch.setenv(name, str(value))


def test_its_request_its_approval_and_its_doubt_still_hold(home, tmp_path, monkeypatch):
    written = datetime.fromisoformat(bodies(home)[-1]["ts"])
    monkeypatch.setattr("ledger.utc_now", lambda: written + timedelta(minutes=1))
    names = runpy.run_path(str(AGENT))
    with closing(names["SERVER"]), names["MACHINE"].open(home) as gate:

        def error_of(item, action, **inputs):
            return gate.step(action, inputs, session=SAID[item]["session"]).get("error")

        assert error_of("approved", "drop_item", name="mate", session_="back room") is None
        assert error_of("waiting", "drop_item", name="tea") == "awaiting_approval"
        assert "error" not in gate.approve(SAID["waiting"]["seq"], by="test")
        assert error_of("waiting", "drop_item", name="tea") is None
        assert error_of("in_doubt", "put_item", name="cocoa", then="die") == "in_doubt"
        assert "error" not in gate.settle(SAID["in_doubt"]["session"], happened=True, by="test")
    assert notes(tmp_path, "calls") == [
        {"name": "drop-item", "arguments": {"name": "mate", "session": "back room"}},
        {"name": "drop-item", "arguments": {"name": "tea"}},
    ]
    assert verified(home)["ok"]


@pytest.mark.slow
def test_it_is_served_as_before_and_its_fingerprints_still_match(home):
    assert "upstream SERVER: 3 tools" in command(AGENT, "doctor", "--home", home).stdout
    with served(AGENT, home) as client:
        assert "error" not in client.step("list_items")
        assert client.step("put_item", {"name": "rooibos"})["action"] == "put_item"
