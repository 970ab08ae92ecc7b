"""The terminal commands."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st
from need_coffee_support import (
    COMMAND,
    ROOT,
    SCRIPT,
    cli,
    failed,
    jsonl,
    report,
    sql,
    store_file,
    stored_bytes,
    write_old_store,
)

import need_coffee

EXAMPLE = ROOT / "examples" / "loop.jsonl"


@pytest.mark.slow
def test_the_demo_runs_from_a_lone_copy_and_leaves_no_store(tmp_path):
    copy = shutil.copy(SCRIPT, tmp_path / "my-coffee.py")
    output, _ = cli("demo", command=[sys.executable, copy])
    statuses = [line.split()[1] for line in output.splitlines() if line[:1].isdigit()]
    assert statuses == ["steady", "strained", "stuck", "steady", "steady", "steady"]
    assert not store_file().exists()


def test_only_serving_needs_the_sdk():
    bare = [sys.executable, "-IS", SCRIPT]
    assert "ask_human" in cli("replay", EXAMPLE, command=bare)[0]
    assert "needs the package mcp" in cli("serve", command=bare, status=1)[1]
    assert cli("--version", command=bare)[0].strip() == "need-coffee 0.4.0"
    assert cli("runs", command=bare)[0].startswith("No runs")
    assert not store_file().parent.exists()


def test_runs_and_timeline_show_text_as_text():
    hostile = "a\x1b]0;title\x07\nforged\u202e row"
    for _ in range(3):
        report(run_id=hostile, **failed("sh", hostile, hostile))
    report(run_id="caf\u00e9'; DROP TABLE events; --", event_type="coffee_break", message="tired")
    table, _ = cli("runs", PYTHONIOENCODING="ascii")
    timeline, _ = cli("timeline", hostile)
    assert [len(text.splitlines()) for text in (table, timeline)] == [3, 5]
    assert all(line.isprintable() for line in (table + timeline).splitlines())
    assert "stuck" in table.splitlines()[2]
    assert [run["status"] for run in json.loads(cli("runs", "--json")[0])] == ["steady", "stuck"]
    events = json.loads(cli("timeline", hostile, "--json")[0])["events"]
    assert events[-1]["advice"]["action"] == "create_checkpoint"
    assert "There is no run 'other'" in cli("timeline", "other", status=1)[1]


def test_watch_shows_old_events_then_new_ones():
    report(message="first")
    with subprocess.Popen([*COMMAND, "watch"], stdout=subprocess.PIPE, text=True) as watcher:
        try:
            assert watcher.stdout.readline().endswith("first\n")
            report(event_type="coffee_break", message="second")
            assert watcher.stdout.readline().endswith("second\n")
            assert watcher.stdout.readline() == "    reason: second\n"
        finally:
            watcher.kill()


def test_prune_deletes_old_runs_and_frees_the_space():
    write_old_store()
    sql("UPDATE events SET message = message || hex(zeroblob(50000))")
    report(run_id="new")
    assert cli("prune", "--older-than", 30)[0].startswith("Deleted 1 run")
    assert sql("SELECT run_id FROM events UNION ALL SELECT run_id FROM breaks") == [("new",)]
    assert len(stored_bytes()) < 100_000
    assert "--older-than" in cli("prune", "--older-than", -1, status=2)[1]


@pytest.mark.parametrize(
    ("encoding", "newline"),
    [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r"), ("utf-8", " \n\n")],
)
def test_replay_reads_files_as_people_save_them(encoding, newline):
    saved = EXAMPLE.read_text().strip().replace("\n", newline).encode(encoding)
    assert cli("replay", "-", "--json", stdin=saved) == cli("replay", EXAMPLE, "--json")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"message": "cut sho', "not a whole JSON object"),
        (b"[{}]", "each line must be one JSON object"),
        (b'{"sucess": false}', "'sucess' is not an argument"),
        (b'{"success": false, "success": true}', "'success' is given twice"),
        (b'{"created_at": "01/02/2026"}', "'created_at' must be a time like"),
        (b'{"message": "caf\xe9"}', "it is not UTF-8"),
        pytest.param(b"[" * 100_000, "(maximum recursion depth|Stack overflow)", id="nested"),
    ],
)
def test_replay_names_a_bad_line(line, cause):
    output, error = cli("replay", "-", "--json", stdin=b"{}\n\n" + line, status=1)
    assert len(output.splitlines()) == 1
    assert re.search(f"line 3: {cause}", error)


def test_a_closed_pipe_is_no_error():
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([*COMMAND, "replay", "-"], **pipes) as child:
        child.stdout.close()
        assert child.communicate(EXAMPLE.read_bytes(), timeout=60)[1] == b""
    assert child.returncode == 0


@pytest.mark.parametrize(("file", "status"), [(None, 0), ("a?.jsonl", 1)])
def test_windows_calls_a_closed_pipe_an_invalid_argument(file, status):
    program = f"""import need_coffee
def show_runs(as_json): raise OSError(22, "Invalid argument", {file!r})
need_coffee.show_runs = show_runs
need_coffee.main()"""
    _, error = cli("runs", command=[sys.executable, "-c", program], status=status)
    assert bool(error) == bool(file)


def test_replay_names_a_missing_or_empty_file():
    assert "has no events" in cli("replay", "-")[1]
    assert "nowhere.jsonl" in cli("replay", "nowhere.jsonl", status=1)[1]


TIMES = st.datetimes().map(str) | st.sampled_from(["0001-01-01T00:00+23:00", "9999-12-31T23:59Z"])
WORDS = st.sampled_from(["rate_limit", "coffee_break", "retry", "poll", "sleep 9", "429", "false"])
ANYTHING = st.none() | st.floats() | st.integers() | st.text(st.characters()) | st.just([])
PLAUSIBLE = {str: WORDS, int: st.integers(0, 10**12), bool: st.booleans()}
EVENTS = st.fixed_dictionaries(
    {},
    optional={"created_at": TIMES}
    | {name: PLAUSIBLE[type(default)] for name, (default, _) in need_coffee.EVENT.items()},
)
ODD = st.dictionaries(st.sampled_from([*need_coffee.EVENT, "created_at"]), ANYTHING, max_size=2)


@given(st.lists(EVENTS, max_size=6), ODD.map(lambda odd: jsonl([odd])) | st.binary())
def test_any_file_replays_or_has_its_bad_line_named(tmp_path, capsys, events, tail):
    file = tmp_path / "events.jsonl"
    file.write_bytes(jsonl([{"tokens": 1}, *events]) + tail)
    try:
        need_coffee.replay(str(file), as_json=True)
        refusal = None
    except need_coffee.CoffeeError as error:
        refusal = re.fullmatch(rf"(?s){re.escape(str(file))}, line (\d+): .+", str(error))
        assert refusal, error
    answers = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    lines = file.read_bytes().splitlines()
    accepted = lines[: int(refusal[1]) - 1] if refusal else lines
    assert not refusal or len(events) + 1 < int(refusal[1]) <= len(lines)
    assert len(answers) == sum(bool(line.decode().strip()) for line in accepted)
    assert {answer["status"] for answer in answers} <= set(need_coffee.STATUSES)


@pytest.mark.skipif(sys.platform != "linux", reason="it needs a cap on memory")
@pytest.mark.slow
def test_replay_under_a_memory_cap_gives_a_message(tmp_path):
    (file := tmp_path / "events.jsonl").write_text('{"metadata":[' + "[]," * 5_000_000 + "0]}\n")
    capped = ["sh", "-c", 'ulimit -v 200000; exec "$@"', "sh", sys.executable, SCRIPT]
    done = subprocess.run([*capped, "replay", file], capture_output=True, text=True)
    assert done.returncode == 1 and "too little memory" in done.stderr
    assert "Traceback" not in done.stderr
