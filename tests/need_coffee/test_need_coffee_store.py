"""The store under crashes, rivals and damage, on real files.

Where no process has to die or be limited, the server is a process of its own only with --full.
"""

import itertools
import json
import os
import random
import sqlite3
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest
from need_coffee_support import cli, serving, sql, store_file, stored_bytes, write_old_store

import need_coffee


def test_an_old_store_opens_whole_when_many_start_at_once(full):
    write_old_store()
    events, breaks = sql("SELECT * FROM events"), sql("SELECT * FROM breaks")
    with ThreadPoolExecutor(8) as pool:
        outputs = set(pool.map(lambda _: cli("runs", "--json")[0], range(8)))
    ((state,),) = map(json.loads, outputs)
    assert (state["failure_events"], state["dominant_failure_signature"]) == (2, "bad-token")
    assert state["last_checkpoint"]["reason"] == "goal: mend the lexer, café"
    assert (sql("SELECT * FROM events"), sql("SELECT * FROM breaks")) == (events, breaks)
    assert len(cli("timeline", "old")[0].splitlines()) == 6
    assert os.name == "nt" or store_file().stat().st_mode & 0o777 == 0o600

    with serving(full) as server:
        ids = {"agent_id": "bot", "run_id": "old"}
        reply = server.call("report_event", **ids, success=False, signature="bad-token")
        assert (reply["event_id"], reply["state"]["status"]) == (7, "stuck")
        server.call("clear_run", **ids)
    assert b"lexer" not in stored_bytes()


@pytest.mark.parametrize("way", ["clear_run", "prune"])
def test_deleted_text_is_left_in_no_file_beside_a_running_server(way, full):
    with serving(full) as server:
        for number in range(30):
            server.call("report_event", message=f"confidential {number}")
        assert b"confidential" in stored_bytes()
        if way == "prune":
            cli("prune", "--older-than", 0)
        else:
            server.call("clear_run")
        assert b"confidential" not in stored_bytes()
        assert server.call("report_event")["state"]["total_events"] == 1


def test_a_migration_that_fails_leaves_no_trace():
    write_old_store()
    sql("CREATE VIEW runs AS SELECT 1")  # in the way, half way through
    before = stored_bytes()
    assert "already exists" in cli("runs", status=1)[1]
    assert stored_bytes() == before


@pytest.mark.slow
def test_no_answered_event_is_lost_or_doubled_by_kills(full):
    writers, kills_each = (8, 8) if full else (2, 1)
    answered = {}
    everyone_is_up = threading.Barrier(writers, timeout=120)

    def writer(number):
        chance, serial = random.Random(number), itertools.count()
        for _ in range(kills_each):
            with serving() as server, suppress(OSError):
                everyone_is_up.wait()
                threading.Timer(chance.uniform(0.05, 0.6), server.child.kill).start()
                while True:
                    message = f"{number}-{next(serial)}"
                    reply = server.call("report_event", message=message, tokens=1)
                    answered[message] = reply["event_id"]

    with ThreadPoolExecutor(writers) as pool:
        list(pool.map(writer, range(writers)))
    (state,) = json.loads(cli("runs", "--json")[0])
    rows = sql("SELECT message, id FROM events")
    assert answered
    assert answered.items() <= dict(rows).items()
    assert len(rows) == len(dict(rows)) == state["total_events"] == state["total_tokens"]
    assert len(rows) - len(answered) <= writers * kills_each
    assert sql("PRAGMA integrity_check") == [("ok",)]


def test_every_connection_syncs_fully_and_has_one_journal_mode():
    for write in (True, True, False, False):
        with need_coffee.store(write) as db:
            assert db.execute("PRAGMA synchronous").fetchone()[0] == 3  # EXTRA
            assert db.execute("PRAGMA fullfsync").fetchone()[0] == 1
            assert db.execute("PRAGMA journal_mode").fetchone()[0] == "persist"


def overwrite(offset, data):
    with store_file().open("r+b") as file:
        file.seek(offset)
        file.write(data)


def become_foreign():
    store_file().unlink()
    sql("CREATE TABLE accounts (name)")


def become_newer():
    sql("PRAGMA journal_mode = WAL")
    sql(f"PRAGMA user_version = {need_coffee.STORE_VERSION + 1}")


DAMAGE = [
    # SQLite writes to no file whose header asks for a later writer, not even as root.
    ("readonly database", lambda: overwrite(18, b"\3")),
    ("not a database", lambda: overwrite(0, b"junk" * 50)),
    ("malformed", lambda: overwrite(4096, b"junk" * 4096)),
    ("Expecting", lambda: sql("UPDATE runs SET state = '{'")),
    ("newer version", become_newer),
    ("another program", become_foreign),
]


def test_a_damaged_store_is_named_left_alone_and_used_again_once_mended(full):
    with serving(full) as server:
        server.call("report_event")
        for count, (cause, damage) in enumerate(DAMAGE, 2):
            healthy = store_file().read_bytes()
            damage()
            os.utime(store_file(), (0, 0))  # File times are coarse, and a test is quick.
            damaged = store_file().read_bytes()
            reply = server.call("report_event")
            assert reply["error"] == "store_error"
            assert cause in reply["message"]
            assert str(store_file()) in reply["message"]
            assert store_file().read_bytes() == damaged
            store_file().write_bytes(healthy)
            assert server.call("report_event")["state"]["total_events"] == count


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's file size")
@pytest.mark.slow
def test_a_disk_that_fills_loses_nothing():
    import resource

    with serving() as server:
        server.call("report_event")
        _, most = resource.prlimit(server.child.pid, resource.RLIMIT_FSIZE)
        resource.prlimit(server.child.pid, resource.RLIMIT_FSIZE, (64_000, most))
        texts = dict.fromkeys(["tool_name", "command", "message", "error_kind"], "word " * 60)
        replies = [server.call("report_event", **texts) for _ in range(40)]
        assert "event_id" in replies[0]
        assert "disk" in replies[-1]["message"]
        resource.prlimit(server.child.pid, resource.RLIMIT_FSIZE, (most, most))
        kept = 2 + sum("event_id" in reply for reply in replies)
        assert server.call("report_event")["state"]["total_events"] == kept
    assert sql("SELECT count(*) FROM events") == [(kept,)]


def test_a_lock_is_waited_for_but_not_for_ever(full):
    with serving(full) as server:
        server.call("report_event")
        with closing(sqlite3.connect(store_file(), check_same_thread=False)) as rival:
            rival.execute("BEGIN EXCLUSIVE")
            if full:  # The server waits ten seconds.
                assert "locked" in server.call("report_event")["message"]
            threading.Timer(0.3, rival.rollback).start()
            assert server.call("report_event")["event_id"] == 2


@pytest.mark.skipif(os.name == "nt", reason="Windows has no file modes, and keeps open files")
def test_the_store_is_private_and_can_be_deleted_under_a_server(full):
    with serving(full) as server:
        assert server.call("get_state")["status"] == "steady"
        assert not store_file().parent.exists()
        server.call("report_event")
        store_file().unlink()
        assert server.call("report_event")["event_id"] == 1
    modes = [path.stat().st_mode & 0o777 for path in (store_file().parent, store_file())]
    assert modes == [0o700, 0o600]
