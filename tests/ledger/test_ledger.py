"""The chain's bytes, and what verify says of every kind of damage."""

import hashlib
import hmac
import itertools
import json
import os
import shutil
from contextlib import closing

import pytest
from support import KEY, ROOT, bodies, command, sql, store, verified

from dict_machine.exported import ExportedLedger
from ledger import Ledger, LedgerError, receipt_of, verify_file

SIZE = 7
PLACES = range(1, SIZE + 1)
# With its quotes, since the letters of "add" may turn up in a hash too.
OTHER_ACTION = """body = replace(body, '"add"', '"sub"')"""


def fill(home, key=None, note="é"):
    """A small ledger of two sessions. It returns the exported lines and the last receipt."""
    with closing(Ledger(store(home), key)) as ledger:
        with ledger.writing():
            for n in PLACES:
                entry = ledger.append(f"s{n % 2}", "add", {"note": note}, changed={"n": n})
        return list(ledger.export()), receipt_of(entry)


@pytest.fixture
def lines(home):
    return fill(home)[0]


@pytest.fixture
def check(tmp_path):
    def check(lines, *anchors, key=None):
        (tmp_path / "ledger.jsonl").write_text("".join(lines), encoding="utf-8")
        return verify_file(tmp_path / "ledger.jsonl", anchors, key)

    return check


def found(result, field="seq"):
    assert result["ok"] == (not result["problems"])
    return [(problem["kind"], problem[field]) for problem in result["problems"]]


def rehash(line, **changes):
    entry = json.loads(line) | changes
    entry.pop("hash", None)
    body = json.dumps(entry, sort_keys=True, separators=(",", ":"))
    digest = hashlib.sha256((entry["prev"] + body).encode()).hexdigest()
    return json.dumps(entry | {"hash": f"sha256:{digest}"}) + "\n"


@pytest.mark.parametrize("key", [None, bytes.fromhex(KEY)])
def test_the_bytes_are_as_specified(home, key):
    fill(home, key)
    prefix = "hmac-sha256:" if key else "sha256:"
    prev = prefix + "0" * 64
    for number, (seq, session, body, stored) in enumerate(sql(home, "SELECT * FROM entries"), 1):
        entry, data = json.loads(body), (prev + body).encode("ascii")
        assert body == json.dumps(entry, sort_keys=True, separators=(",", ":"))
        assert (seq, entry["seq"], entry["session"], entry["prev"]) == (number, seq, session, prev)
        assert entry["ts"].endswith("+00:00")
        prev = prefix + (hmac.new(key, data, "sha256") if key else hashlib.sha256(data)).hexdigest()
        assert stored == prev
    assert number == SIZE
    assert sql(home, "PRAGMA user_version") == [(4,)]
    assert sql(home, "PRAGMA journal_mode") != [("wal",)]


@pytest.mark.skipif(os.name != "posix", reason="modes are POSIX's")
def test_the_store_is_private(home, lines):
    assert home.stat().st_mode & 0o777 == 0o700
    assert {file.stat().st_mode & 0o777 for file in home.iterdir()} == {0o600}


def test_every_commit_is_fully_synced(home, lines):
    with closing(Ledger(store(home))) as ledger, ledger.writing():
        names = "synchronous", "fullfsync", "journal_mode"
        settings = [ledger._execute(f"PRAGMA {name}")[0][0] for name in names]
    assert settings == [3, 1, "persist"]  # 3 is EXTRA.


def test_a_newer_store_is_not_even_converted(home, lines):
    sql(home, "PRAGMA journal_mode = WAL")
    sql(home, "PRAGMA user_version = 5")
    before = store(home).read_bytes()
    with pytest.raises(LedgerError, match="newer version"):
        fill(home)
    assert store(home).read_bytes() == before


def test_a_failed_transaction_leaves_nothing(home, lines):
    with closing(Ledger(store(home))) as ledger:
        with pytest.raises(ZeroDivisionError), ledger.writing():
            ledger.append("s9", "add", {})
            ledger.append("s9", "add", {"n": 1 / 0})
        assert ledger.history("s9") == []
        with pytest.raises(LedgerError, match="inside"):
            ledger.append("s9", "add", {})
    assert len(bodies(home)) == SIZE


@pytest.mark.parametrize("seq", PLACES)
@pytest.mark.parametrize(
    ("kind", "damage"),
    [
        ("edited", OTHER_ACTION),
        ("edited", "hash = 'sha256:' || hex(zeroblob(32))"),
        ("refiled", "session = 'other'"),
        ("refiled", "session = CAST(session AS BLOB)"),
        ("unreadable", "body = substr(body, 2)"),
        ("unreadable", "body = x'fffe'"),
        ("unreadable", "body = NULL"),
    ],
)
def test_each_damaged_row_is_named_alone(home, lines, seq, kind, damage):
    sql(home, f"UPDATE entries SET {damage} WHERE seq = ?", seq)
    assert found(verified(home)) == [(kind, seq)]


@pytest.mark.parametrize("seq", PLACES)
def test_each_dropped_entry_is_named(home, check, seq):
    lines, receipt = fill(home)
    sql(home, "DELETE FROM entries WHERE seq = ?", seq)
    del lines[seq - 1]
    assert found(verified(home, receipt)) == found(check(lines, receipt)) == [("missing", seq)]
    assert verified(home)["ok"] == (seq == SIZE)  # Only an anchor shows a cut tail.


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(range(SIZE), 2)))
def test_each_moved_line_is_named(lines, check, old, new):
    lines.insert(new, lines.pop(old))
    blamed = found(check(lines), "line")
    assert ("moved", new + 1) in blamed
    assert len(blamed) == 1 or {line - 1 for _, line in blamed} <= {old, new}  # A swap has two.


@pytest.mark.parametrize(("a", "b"), list(itertools.combinations(PLACES, 2)))
def test_swapped_rows_are_named(home, lines, a, b):
    for old, new in (a, -1), (b, a), (-1, b):
        sql(home, "UPDATE entries SET seq = ? WHERE seq = ?", new, old)
    assert {("moved", a), ("moved", b)} <= set(found(verified(home)))
    assert all(a <= seq <= b for _, seq in found(verified(home)))


def test_any_changed_byte_names_its_line(lines, check):
    for at, char in enumerate(lines[2][:-1]):
        changed = lines[2][:at] + chr(ord(char) ^ 1) + lines[2][at + 1 :]
        assert [line for _, line in found(check([*lines[:2], changed, *lines[3:]]), "line")] == [3]


def test_an_entry_that_was_hashed_again_is_named(lines, check):
    lines[3] = rehash(lines[3], action="sub")
    assert found(check(lines), "line") == [("rehashed", 4)]


def test_an_entry_from_another_chain_is_named_alone(lines, check, tmp_path):
    lines[3] = fill(tmp_path / "other", note="other")[0][3]
    assert found(check(lines), "line") == [("rehashed", 4)]


def test_an_entry_that_was_hidden_for_a_while_shows(home, lines):
    [row] = sql(home, "SELECT * FROM entries WHERE seq = 6")
    sql(home, "DELETE FROM entries WHERE seq = 6")
    with closing(Ledger(store(home))) as ledger, ledger.writing():
        ledger.append("s0", "add", {})
    sql(home, "INSERT INTO entries VALUES (?, ?, ?, ?)", *row)
    assert found(verified(home)) == [("overlooked", 8)]


def test_much_damage_is_not_listed_but_is_counted(lines, check):
    result = check([lines[0], *["junk\n"] * 4999])
    assert (result["entries"], len(result["problems"])) == (5000, 1001)


def test_a_repeated_line_and_a_repeated_key_are_named(lines, check):
    assert found(check([*lines[:3], *lines[2:]]), "line") == [("repeated", 4)]
    lines[1] = '{"action":"sub",' + lines[1][1:]
    assert found(check(lines), "line") == [("unreadable", 2)]


def test_a_deleted_session_shows(home, lines):
    sql(home, "DELETE FROM entries WHERE session = 's0'")
    assert found(verified(home)) == [("missing", 2), ("missing", 4), ("missing", 6)]


def test_only_an_anchor_or_a_key_catches_a_rewrite(tmp_path, check):
    _, receipt = fill(tmp_path / "true")
    forged, _ = fill(tmp_path / "forged", note="forged")
    assert check(forged)["ok"]
    assert found(check(forged, receipt)) == [("rewritten", SIZE)]
    assert found(check(forged, key=b"key")) == [("unkeyed", None)]


def test_a_keyed_ledger_needs_its_key(home, check):
    lines, _ = fill(home, b"key")
    assert check(lines, key=b"key")["ok"] and check(lines, key=b"key")["keyed"]
    assert found(check(lines, key=b"other")) == [("wrong_key", None)]
    [problem] = check(lines)["problems"]
    assert "cannot verify" in problem["message"]
    for key in None, b"other":
        with pytest.raises(LedgerError, match="key"):
            fill(home, key)
    assert len(bodies(home)) == SIZE


def test_an_unkeyed_ledger_is_not_continued_with_a_key(home, lines):
    with pytest.raises(LedgerError, match="not keyed"):
        fill(home, b"key")


@pytest.mark.parametrize("name", ["LEDGER_KEY", "THEODOSIA_LEDGER_KEY"])
def test_the_key_comes_from_the_environment(home, monkeypatch, name):
    fill(home, bytes.fromhex(KEY))
    monkeypatch.setenv(name, KEY)
    assert verified(home)["ok"]
    monkeypatch.setenv(name, "not hex")
    with pytest.raises(LedgerError, match=name):
        verified(home)


def test_a_chain_that_counts_from_zero_verifies_too(check):
    lines, prev = [], "sha256:" + "0" * 64
    for seq in range(3):
        lines.append(rehash(json.dumps({"seq": seq, "prev": prev, "action": "é"})))
        prev = json.loads(lines[-1])["hash"]
    assert check(lines)["ok"]
    assert found(check(lines[1:])) == [("missing", 0)]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_export_verifies_as_windows_saves_it(lines, tmp_path, encoding):
    (tmp_path / "saved").write_text("".join(lines) + "\n", encoding=encoding, newline="\r\n")
    assert verify_file(tmp_path / "saved")["entries"] == SIZE
    assert verify_file(tmp_path / "saved")["ok"]


@pytest.mark.parametrize("text", ["", "\n\n"])
def test_nothing_is_not_intact(check, home, text):
    assert found(check([text])) == found(verified(home)) == [("empty", None)]
    assert not home.exists()


def test_the_module_verifies_alone(lines, tmp_path):
    shutil.copy(ROOT / "ledger.py", tmp_path)
    (tmp_path / "good.jsonl").write_text("".join(lines))
    (tmp_path / "bad.jsonl").write_text("".join(lines).replace('"n":3', '"n":4'))

    def verify(name, code):
        alone = {"cwd": tmp_path, "PYTHONPATH": ""}
        return command("-S", "-m", "ledger", "verify", name, code=code, **alone).stdout

    assert verify("good.jsonl", 0).startswith("intact: 7 entries")
    assert verify("bad.jsonl", 1).startswith("FAILED: line 3 was edited")
    assert "There is no file" in verify("none.jsonl", 1)


def erase(home, *seqs, key=None):
    with closing(Ledger(store(home), key)) as ledger:
        with ledger.writing():
            record = ledger.erase(seqs, "forget", {})
        return record, list(ledger.export())


@pytest.mark.parametrize("key", [None, b"key"])
def test_an_erased_entry_keeps_its_place_and_its_receipt(home, check, key):
    _, receipt = fill(home, key, note="private words " * 500)
    record, lines = erase(home, *PLACES, key=key)
    assert (list(record["erases"]), record["seq"]) == (list(map(str, PLACES)), SIZE + 1)
    assert record["by"]
    assert not any(b"private" in file.read_bytes() for file in home.iterdir())
    with closing(Ledger(store(home), key)) as ledger:
        for result in ledger.verify([receipt]), check(lines, receipt, key=key):
            assert (result["problems"], result["erased"]) == ([], SIZE)
        assert not any("fault" in entry for entry in ledger.history("s0"))
        assert list(ledger.unfinished()) == []
    assert erase(home, *PLACES, SIZE + 1, key=key) == (None, lines)
    if key:
        assert found(check(lines, key=b"other")) == [("wrong_key", None)]


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM entries WHERE seq = 8",
        f"UPDATE entries SET {OTHER_ACTION} WHERE seq = 3",
        "UPDATE entries SET body = replace(body, '\"erased_by\":8', '\"erased_by\":7')",
    ],
)
def test_a_blank_that_no_entry_vouches_for_is_tampering(home, lines, check, damage):
    erase(home, 3)
    sql(home, damage)
    with closing(Ledger(store(home))) as ledger:
        assert found(ledger.verify()) == found(check(ledger.export())) == [("blanked", 3)]
        assert ledger.entry(3)["fault"] == "blanked"


def test_erasing_does_not_hide_damage(home, lines):
    sql(home, f"UPDATE entries SET {OTHER_ACTION} WHERE seq = 3")
    with pytest.raises(LedgerError, match="Entry 3 was edited"):
        erase(home, 1, 3)
    assert found(verified(home)) == [("edited", 3)]


def test_an_export_reads_as_its_store_does(home, lines, tmp_path):
    (tmp_path / "export").write_text("".join(erase(home, 3)[1]))
    with (
        closing(Ledger(store(home))) as ledger,
        closing(ExportedLedger(tmp_path / "export")) as file,
    ):
        assert list(file.entries()) == list(ledger.entries())
        assert file.history("s1") == ledger.history("s1")


def test_a_topic_leads_to_its_newest_session(home):
    with closing(Ledger(store(home))) as ledger, ledger.writing():
        ledger.append(None, "import", {}, topic="owls")
        with pytest.raises(LedgerError, match="not started"):
            ledger.resolve("owls")
        for session in "s1", "s2", None:
            ledger.append(session, "work", {}, topic="owls")
        assert ledger.resolve("owls") == "s2"


def test_a_file_that_is_no_ledger_gets_one_line():
    [problem] = verify_file(__file__)["problems"]
    assert "is this a ledger" in problem["message"]


def test_sessions_are_listed_by_last_use_however_long_they_are(home):
    with closing(Ledger(store(home))) as ledger:
        with ledger.writing():
            for session in ["b", "c", "b", None, *["long", "a"] * 600]:
                ledger.append(session, "add", {})
        assert list(ledger.sessions()) == ["a", "long", "b", "c"]
