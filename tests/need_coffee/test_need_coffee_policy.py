"""The policy, through the real `replay`. Each answer is written as one character."""

import json
import re
from datetime import datetime, timedelta

import pytest
from need_coffee_support import cli, failed, jsonl, ok, replay

import need_coffee

LETTERS = {
    ("continue", "low"): ".",
    ("continue_with_smaller_step", "medium"): "s",
    ("backoff", "medium"): "b",
    ("create_checkpoint", "medium"): "c",
    ("create_checkpoint", "high"): "C",
    ("compact_context", "high"): "X",
    ("ask_human", "critical"): "H",
}
BUILD = failed("Bash", "cargo build", "linker `cc` not found")
BREAK = {"event_type": "coffee_break", "message": "thinking it over"}
PERSON = {"event_type": "user_message"}
LIMITED = failed("fetch", "GET /orders", "HTTP 429")
BACK = ok("navigate_back", "{}", "Navigated back")
STOCK_REPLY = "Note: the entry will show on the timeline once the nightly job has indexed it. " * 2
POLL = ok("Bash", "qstat 7", "7 render QUEUED")


def edit(n):
    return ok("Edit", json.dumps({"file": "lib.rs", "new": f"size = {n}"}), "Saved lib.rs")


def read(n):
    return ok("Read", f"src/mod_{n}.rs", f"fn part_{n}() {{}}")


def page(start, count):
    lines = [f"{n}: verse {n * 7919}" for n in range(start, start + count)]
    heading = f"Showing {count} lines from {start}" + (f", {999 - start} left" if count > 5 else "")
    return ok("view", json.dumps({"from": start, "count": count}), "\n".join([heading, *lines]))


def rounds(count, make):
    return [event for n in range(count) for event in make(n)]


def every(seconds, events):
    start = datetime(2026, 3, 1)
    times = [(start + timedelta(seconds=seconds * n)).isoformat() for n in range(len(events))]
    return [event | {"created_at": at} for event, at in zip(events, times, strict=True)]


def failing(*messages):
    return [failed("Bash", "./run", message) for message in messages]


def noisy(template, *values):
    return failing(*(template.format(value) for value in values)), ".sC"


CASES = {
    "the ladder": ([BUILD] * 6, ".sCCHH"),
    "a signature is the identity": (
        [failed("sh", f"try {n}", f"wording {n}", signature="no-db") for n in range(5)],
        ".sCCH",
    ),
    "null is no signature": (
        [failed("sh", f"./t{n}", f"{n}?", signature="null") for n in range(4)],
        "..ss",
    ),
    "a type can mean failure": ([{"event_type": "model_error"}] * 3, ".sC"),
    "letter case is no disguise": (
        [{"event_type": "Tool_Error ", "tool_name": name} for name in ("sh", "Sh", " SH")],
        ".sC",
    ),
    "late in a long run": (
        rounds(150, lambda n: [read(n), edit(n)]) + [BUILD] * 5,
        "." * 127 + "c" + "." * 172 + ".sCCH",
    ),
    "a cycle of two": ([read(1), read(2)] * 5, "....CCCCHH"),
    "a cycle of fifteen": ([read(n) for n in range(15)] * 3, "." * 22 + "C" * 8 + "H" * 15),
    "an edit and its undoing": ([edit(1), edit(2)] * 4, "." * 5 + "CCC"),
    "one error, new spellings": (
        [failed("sh", f"node --flag{n} a.js", "Cannot find module 'x'") for n in range(6)],
        "..sCCH",
    ),
    "edits that change nothing": (rounds(7, lambda n: [edit(n), BUILD]), "." * 9 + "C.C.C"),
    "one error, whatever the call and whatever comes between": (
        rounds(7, lambda n: [edit(n), failed("sh", f"./t{n}", f"t{n}: lock {n}001 is held")]),
        "." * 9 + "C.C.C",
    ),
    "one miss, with reading between": (
        rounds(5, lambda n: [failed("Read", f"a{n}.c", f"a{n}.c is too large"), read(n)]),
        "....s.s.CC",
    ),
    "twelve attempts, each with its own error": (
        [failed("sh", f"install-{c}", f"{c * 3} is missing") for c in "abcdefghijkl"],
        "..ssCCCCCCCH",
    ),
    "the same with no exit code, which stops nobody": (
        [ok("sh", f"install-{c}", f"Error: no {c * 3}") for c in "abcdefghijklm"],
        "...." + "C" * 9,
    ),
    "a log's name, with no exit code": (
        [ok("sh", "npm start", f"npm error Log: /a/10_14_{n}1Z.log") for n in range(3)],
        "..C",
    ),
    "noise that no rule knows": (failing(*(f"see /scan/{c * 9}" for c in "abcde")), "..ssC"),
    "the same lines in another order": (
        [ok("sh", "rg rate", "\n".join(order)) for order in ("abc", "cab", "bac")],
        "..C",
    ),
    "one failing call, however fast, whatever it says": (
        every(0.01, failing(*"abcde")),
        "..ssC",
    ),
    "an exit code hidden by a pipe": (
        rounds(5, lambda n: [edit(n), ok("sh", "pytest | tail", "2 failed")]),
        "." * 9 + "C",
    ),
    "rephrasing a search": (
        [failed("search", f"old stone bridge {w}", f"No page on {w}") for w in "abcd"],
        "..sC",
    ),
    "many ways to one answer": (
        [ok("search", f"query {n}", "the same long page " * 9) for n in range(9)],
        "........C",
    ),
    "reading is not progress": (rounds(3, lambda n: [BUILD, read(n)]), "..s.CC"),
    "nor is planning": (rounds(3, lambda n: [ok("TodoWrite", str(n)), BUILD]), "...s.C"),
    "a shell that counts its lines": noisy("bash: line {}: cd: app: not a directory", 4, 9, 15),
    "one last line, under output that varies": (
        failing(*(f"worker w{n} took part {n}\nhook refused\n\nExit Code: 1" for n in range(8))),
        "..CCCCCH",
    ),
    "one last line, from a command that writes": (
        [failed("sh", "git commit -m x", f"stash s{n}\nhook refused") for n in range(3)],
        "..C",
    ),
    "one last line, with reading between": (
        rounds(3, lambda n: [*failing(f"part {n}\nhook refused"), read(n)]),
        "....CC",
    ),
    "one exception, from one script after another": (
        [failed("py", f"f{n}()", f"Traceback (f{n})\nNameError: no 'np'") for n in range(5)],
        "..ssC",
    ),
    "one failure, whatever else is run between": (
        rounds(5, lambda n: [BUILD, ok("sh", f"./try{n}", f"tried {n}")]),
        "........C.",
    ),
    "tools that do not exist": (
        [
            failed(name, "{}", f"{name.title()} is no tool; fix it")
            for name in ("f", "ix", "o", "t")
        ],
        "..sC",
    ),
    "tools that do not exist, with suggestions": (
        [failed(f"fs.{c}", "{}", f"No tool:{c}. Did you mean {c * 2}?") for c in "abcd"],
        "..sC",
    ),
    "the same arguments in another order": (
        [
            ok("view", command, "text")
            for command in ('{"a":1,"b":{"c":2,"d":3}}', '{"b": {"d": 3, "c": 2}, "a": 1}')
        ]
        * 2,
        "..CC",
    ),
    "changes and one error, in one command": (
        [failed("sh", f"sed -i s/a/{n}/ a.c && make", "a.c is broken") for n in range(8)],
        "..sCCCCC",
    ),
    "an error that quotes its command": (
        [
            failed(
                "sh", json.dumps({"command": f"rm -{flags} /"}), f"Policy forbids 'rm -{flags} /'"
            )
            for flags in ("r", "rf", "fr", "Rf")
        ],
        "..sC",
    ),
    **{
        f"no exit code: {message}": ([ok("sh", f"gradle {c}", message) for c in "abcdef"], answers)
        for message, answers in [
            ("bash: gradle: kommandot finns inte", "...CCH"),
            ("'gradle' n'est pas reconnu en tant que commande interne", "...CCH"),
            ("/bin/sh: 1: gradle: コマンドが見つかりません", "...CCH"),
            ("gradle : Die Benennung wurde nicht erkannt", "...CCH"),
            ("Erfolgreich gebaut, 0 Fehler", "......"),
        ]
    },
    # Nothing new
    "windows on one page": (
        [page(0, 30), *(page(n, 6 + n % 3) for n in range(16))],
        "." * 8 + "C" * 8 + "H",
    ),
    "a growing command": (
        [ok("sh", "npm ls; " * n, "app\nleft-pad\n" * n) for n in range(1, 10)],
        "." * 8 + "C",
    ),
    "numbered echoes": (
        [ok("sh", f"printf 'tick {n}'", f"tick {n}") for n in range(8)],
        ".......C",
    ),
    "goodbyes": (
        [
            ok(
                "finish",
                json.dumps({"state": "done", "note": f"It is {word}"}),
                f"Got: It is {word}",
            )
            for word in ("ready", "over", "sent", "shipped", "whole", "settled", "up", "made", "in")
        ],
        "." * 8 + "C",
    ),
    "one thought, renumbered": (
        [ok("think", f"Step {n}: answer now", f"{n + 7} thoughts kept") for n in range(9)],
        "." * 8 + "C",
    ),
    "waiting does not hide it": (
        [page(0, 30), *rounds(8, lambda n: [page(n, 6), ok("wait", str(n))])],
        "." * 15 + "CC",
    ),
    "paging": ([page(5 * n, 5) for n in range(30)], "." * 30),
    "one new line is enough": ([page(0, 5 + n) for n in range(10)], "." * 10),
    "thoughts that differ": ([ok("think", f"Consider {c}") for c in "abcdefghijkl"], "." * 12),
    "one action on many things": (
        [ok("notify", json.dumps({"to": f"user{n}@example.com"}), "Sent.") for n in range(20)]
        + [ok("sh", f"gh issue close {n}", f"Closed issue #{n}") for n in range(20)]
        + [ok("sh", f"./deploy {name}", "Deployed.") for name in "abcdefghij"]
        + [ok("get_order", json.dumps({"id": n}), f"Order {n}: shipped") for n in range(10)],
        "." * 60,
    ),
    "many searches that rightly find nothing": (
        [ok("Grep", f"old_{n}", "No matches found") for n in range(12)]
        + [ok("sh", f"rg old_{n}", "(Bash completed with no output)") for n in range(12)],
        "." * 24,
    ),
    "reading again after a break": (
        [page(0, 99), BREAK, *(page(9 * n, 9) for n in range(9))],
        "." * 11,
    ),
    # Rounds
    "one mistake in a batch": (
        every(0.1, [failed("db", f"count t{n}", "measure is required") for n in range(9)]),
        ".." + "s" * 7,
    ),
    "the same mistake in batch after batch": (
        [
            failed(
                "db", f"count t{n}{m}", "measure is required", created_at=f"2026-03-01T10:0{n}:00"
            )
            for n in range(4)
            for m in range(2)
        ],
        "..ssssCC",
    ),
    "identical failures in quick succession": (every(0.01, [BUILD] * 5), ".sCCH"),
    "a quick cycle": (every(0.01, [read(1), read(2)] * 3), "....CC"),
    "a batch padded with no-ops": (every(0.01, [ok("sh", "true")] * 9), "." * 9),
    # Healthy runs
    **{
        f"run again on purpose: {command}": ([ok("sh", command, message)] * 17, "." * 16 + "C")
        for command, message in [
            ("pytest tests/lock.py", "1 passed in 0.4s"),
            ("go test ./lock", "ok  lock 0.2s"),
            ("make test", ""),
            ("rspec", "12 examples, 0 failures"),
            ("cargo bench", "parse: 1.2 ms"),
            ("python measure.py", "median 12.5 ms"),
        ]
    },
    "errors that shrink": (
        rounds(12, lambda n: [edit(n), failed("sh", "pytest", f"{12 - n} failed")]),
        "." * 24,
    ),
    **{
        f"errors that change above {last}": (
            [e for n in range(9) for e in (ok(tool, f"get m{n}"), *failing(f"no m{n}\n{last}"))],
            "." * 18,
        )
        for last, tool in [
            ("1 error in 0.3s", "sh"),
            ("Error: Command failed with exit code 1", "Edit"),
        ]
    },
    "one long acknowledgement for each person": (
        [
            ok("invite", json.dumps({"who": who.format(c)}), "Thanks, we take it from here. " * 4)
            for who in ("{}nna Lee", "#team {}", "Jo {}. Van Dam")
            for c in "ABCDEFGHIJ"
        ],
        "." * 30,
    ),
    "a check that keeps passing": (
        rounds(12, lambda n: [edit(n), ok("sh", "python check.py", "all passed")]),
        "." * 24,
    ),
    "a failure that is mended each time": (
        rounds(8, lambda n: [BUILD, edit(n), ok("Bash", "cargo build", "Finished")]),
        "." * 24,
    ),
    "one change over many files": (
        [ok("sh", f"mv m{n}.py lib/", "[finished, with no output] " * 5) for n in range(20)],
        "." * 20,
    ),
    "one read, new data": ([ok("tail_log", "", f"row {n}") for n in range(20)], "." * 20),
    "searches that find nothing": (
        rounds(8, lambda n: [failed("sh", "grep -r TODO ."), edit(n)]),
        "." * 16,
    ),
    "repeats far apart": (
        rounds(4, lambda n: [ok("sh", "ls", "src"), *(read(25 * n + m) for m in range(25))]),
        "." * 104,
    ),
    "changed numbers": (failing(*(f"{n} failed" for n in (130, 120, 110, 12, 9, 4))), "..ssss"),
    "a new note on each account, and one long stock reply": (
        [
            ok(tool, json.dumps({"account": f"AC-{n}", "note": f"Call on day {n}"}), STOCK_REPLY)
            for tool in ("post_note", "annotate")
            for n in range(12)
        ],
        "." * 24,
    ),
    **{
        f"back to the list after each order that is {state}": (
            [e for n in range(20) for e in (ok("get_page", f"/{n}", f"Order {n}: {state}"), BACK)],
            "." * 40,
        )
        for state in ("paid", "pending")
    },
    "looking for each thing before making it": (
        rounds(8, lambda n: [failed("get_user", f"u{n}", f"No user u{n}"), edit(n)]),
        "." * 16,
    ),
    "reports that quote an error": (
        [
            ok("sh", f"gh issue view {n}", f"TypeError: no {c}\nBy {c}")
            for n, c in enumerate("uvwxyz")
        ],
        "......",
    ),
    "a poll beside other work": (
        every(1, rounds(120, lambda n: [POLL, read(n)])),
        "." * 240,
    ),
    "one call, with a number that grows": (
        [ok("sh", "wc -c big.iso", f"{n}048576 big.iso") for n in range(9)],
        "." * 9,
    ),
    "named files in /tmp": (failing(*(f"no /tmp/part{n}.csv" for n in range(4))), "..ss"),
    "a change deep in long output": (
        failing(*(f"{'x ' * 20_000}{n} left{' y' * 20_000}" for n in range(4))),
        "..ss",
    ),
    # Noise
    "times": noisy("2026-03-01T10:0{0}:00Z down at 10:0{0}:59", 1, 2, 3),
    "durations": noisy("gave up after {}", "1.5s", "320 ms", "2m3s"),
    "pids": noisy("worker pid={0} died; app[{0}]: bye", 4001, 4017, 4230),
    "addresses": noisy("<Conn at 0x7f3a{0}c10> 127.0.0.1:5{0}", 1000, 2000, 3000),
    "UUIDs": noisy("job {}e4567-e89b-12d3-a456-426614174000 lost", 123, 456, 789),
    "temporary paths": noisy("cannot open /tmp/{}/in.txt", "tmpab_cd", "build-7Gq", "x9"),
    "a log named after the time": noisy("npm error Log: /a/2026-03-02T10_{}Z-0.log", 14, 15, 16),
    "a bare process id": noisy("bash: line 1: {:>5} Segmentation fault", 347, 9980, 21233),
    "a nonce": noisy('<x id="{0}">\nno button\n</x id="{0}">', "5be1c09a", "7d33f842", "aa1b2c3d"),
    "colours": noisy("\x1b[{}mdown\x1b[0m", 31, 33, "1;31"),
    # Advice ends with its cause
    "the call passes": ([BUILD] * 5 + [ok("Bash", "cargo build", "Finished")], ".sCCH."),
    "the run moves on": ([BUILD] * 3 + [read(n) for n in range(6)], ".sCCCCC.."),
    "a person speaks": ([BUILD] * 5 + [PERSON] + [BUILD] * 3, ".sCCH..sC"),
    "new progress is reported": ([BUILD] * 3 + [{"message": "found the cause"}], ".sC."),
    "old progress is not": ([BUILD, {"message": "working"}] * 4, "....s.CC"),
    # Breaks
    "two breaks": (([BUILD] * 3 + [BREAK]) * 2 + [BUILD] * 3, ".sC.ssC.ssH"),
    "a break does not hide other loops": (
        [*(failed("sh", f"./{c}", "no db") for c in "abcd"), BREAK, failed("sh", "./e", "no db")],
        "..sC.s",
    ),
    "a break when blocked": ([BUILD] * 5 + [BREAK, BUILD], ".sCCH.H"),
    "a break, then progress": ([BUILD] * 3 + [BREAK, edit(1), BUILD], ".sC..."),
    # Waiting
    "a rate limit lifts": ([LIMITED, ok("fetch", "GET /orders", "[]")], "b."),
    "a rate limit never lifts": ([LIMITED] * 12, "b" * 11 + "H"),
    **{
        message: (every(60, [failed("api", "search", message)] * 3), answers)
        for message, answers in [
            ("429: You exceeded your current quota, check your plan and billing", ".sC"),
            ("Rate limit: daily allowance reached. Try again in 9 hours", ".sC"),
            ("429: check your plan and billing. Please retry in 34s", "bbb"),
            ("429 insufficient_quota: 30 requests per minute", "bbb"),
        ]
    },
    "not rate limits": (
        [
            failed("gen", "api", "cannot generate", error_kind="generate_failed"),
            ok("Read", "notes.txt", "429 means rate limit"),
            failed("sh", "cc a.c", "a.c:429: oops"),
            edit(1),
            failed("sh", "pytest", "assert 200 == 429"),
            failed("sh", "tsc", "Found 429 errors"),
        ],
        "......",
    ),
    "retries": ([ok("db", f"put {n}", "ok", retries=1) for n in range(3)] + [edit(1)], "..b."),
    "retry events": ([{"event_type": "retry", "tool_name": "billing"}] * 12, "..bbCCCCCCCH"),
    "a patient poll": (every(60, [POLL] * 40), "." * 40),
    "a poll with no times": ([POLL] * 40, "." * 40),
    "a frantic poll": (every(1, [POLL] * 31), "...." + "b" * 26 + "H"),
    "a poll that never ends": (every(600, [POLL] * 101), "." * 100 + "H"),
    "a poll flagged as failed": (every(60, [failed("job", "7", "still running")] * 9), "." * 9),
    "sleep, then look": (every(15, [ok("sh", "sleep 30"), ok("sh", "ls out", "a")] * 9), "." * 18),
    "a slow build is no poll": (every(300, [BUILD | {"latency_ms": 290_000}] * 3), ".sC"),
    "nor is a failing test that says pending": (failing(*["1 failed, 2 pending"] * 3), ".sC"),
    **{
        f"a poll: {command}": (every(60, [failed("sh", command, message)] * 4), "....")
        for command, message in [
            ("kubectl get pods", "web-1 0/1 ContainerCreating"),
            ("stack describe", "CREATE_IN_PROGRESS"),
            ("./wait_for_db.sh", "down"),
            ("sleep 5 && curl app", "Connection refused"),
            ("job log 7", "(no output yet)"),
        ]
    },
    **{
        f"a log: {command}": (every(20, [ok(tool, command, "error: retrying")] * 9), "." * 9)
        for tool, command in [
            ("Read", '{"file_path": "/t/tasks/b1.output", "offset": 1}'),
            ("sh", "cd out && tail -20 progress.txt"),
            ("sh", "cat server.log | wc -l"),
            ("sh", "docker logs --tail 5 web"),
        ]
    },
    "not a log": ([ok("sh", 'grep -rn "console.log" src', "a.ts:1")] * 3, "..C"),
    **{
        f"not waiting: {command}": (every(60, [failed("sh", command, message)] * 3), ".sC")
        for command, message in [
            ("psql", "Connection refused. Is the server running on that host?"),
            ("go test", "panic: nil map. goroutine 1 [running]"),
            ("tsc", """a.ts(14,7): error TS2741: no 'id' in '{ status: "pending"; }'"""),
            ("./check", 'expected "paid", but got status: "pending"'),
            ("npm run build", "Type 'pending' is not assignable to type 'Done'"),
            ("ng build --watch=false", "Error: cannot find name 'total'"),
            ("compose up --wait", "container db is unhealthy"),
            ("sleep 2 && tsc", "cart.ts:12:5 - Cannot find name 'total'"),
            ("npm run watch", "sh: tsc: not found"),
            ("sleep 1; python a.py", "SyntaxError: bad"),
            ("python b.py", "ImportError: cannot import name rate_limit"),
        ]
    },
    # Context
    "pressure, then a break": ([{"event_type": "context_pressure"}, BREAK, read(1)], "X.."),
    "pressure passes": ([{"event_type": "context_pressure"}, *map(read, range(6))], "XXXXX.."),
    "a full context": ([{"context_tokens": n} for n in (100_000, 170_000, 20_000)], ".X."),
    "tokens add up": ([{"tokens": 79_999}, {"tokens": 1}, BREAK, {"tokens": 1}], ".X.."),
    "unless the context is known": ([{"tokens": 50_000, "context_tokens": 60_000}] * 3, "..."),
}


@pytest.fixture(scope="module")
def answers():
    """Every case in one replay, interleaved, which also shows that runs do not mix."""
    numbered = [
        (n, event | {"run_id": name})
        for name, (events, _) in CASES.items()
        for n, event in enumerate(events)
    ]
    return replay(event for _, event in sorted(numbered, key=lambda pair: pair[0]))


@pytest.mark.parametrize("name", CASES)
def test_answers(name, answers):
    letters = [LETTERS[a["action"], a["severity"]] for a in answers if a["run_id"] == name]
    assert "".join(letters) == CASES[name][1]


def test_an_answer_gives_the_status_and_the_evidence():
    assert replay([BUILD] * 3)[-1] == {
        "run_id": "default",
        "action": "create_checkpoint",
        "severity": "high",
        "status": "stuck",
        "reason": '"Bash cargo build" gave the same result 3 times with no progress between. '
        'Quoted result: "linker `cc` not found"',
    }


@pytest.mark.parametrize(
    "line",
    [
        "AssertionError: -1 != 5",
        "E assert 3 == 4",
        "src/a.c:3:9: error: expected ';'",
        "error[E0308]: mismatched types",
        "sum_test.go:12: got 3, want 4",
    ],
)
def test_the_evidence_is_the_line_that_says_what_went_wrong(line):
    before = "=" * 70 + "\nFAIL: test_add\n" + "    raise ValueError(text)\n" * 400
    output = before + line.replace("E ", "E    ") + "\n" + "-" * 70 + "\nFAILED (failures=1)" * 400
    *_, run = fold(failing(*[output] * 3))
    assert run.advice["reason"].endswith(f'Quoted result: "{line}"')


def test_the_context_limit_is_a_setting():
    events = [{"context_tokens": 170_000}, {"context_tokens": 800_000}]
    answers = replay(events, AGENT_NEED_COFFEE_CONTEXT_LIMIT="1000000")
    assert [answer["action"] for answer in answers] == ["continue", "compact_context"]
    _, error = cli(
        "replay", "-", stdin=jsonl(events), status=1, AGENT_NEED_COFFEE_CONTEXT_LIMIT="x"
    )
    assert "AGENT_NEED_COFFEE_CONTEXT_LIMIT must be a number" in error


def fold(events):
    run = need_coffee.Run("agent", "run")
    for given in events:
        event = need_coffee.parse_event(json.dumps(given))
        need_coffee.advance(run, event, need_coffee.observe(event))
        yield run


def test_the_cooldown_grows_to_a_cap():
    cooldowns = [run.advice["cooldown_seconds"] for run in fold([LIMITED] * 6)]
    assert cooldowns == [60, 120, 240, 480, 900, 900]


@pytest.mark.parametrize(
    ("message", "seconds"),
    [
        ("Retry-After: 7", 7),
        ("Retry-After: 120 http/1.1", 120),
        ('{"retry_after": 2.5}', 3),
        ("try again in 20 minutes", 1200),
        ("retry in 250ms", 1),
        ("Retry-After: 2026-03-01", 60),
    ],
)
def test_the_cooldown_obeys_the_service(message, seconds):
    (run,) = fold([{"event_type": "rate_limit", "message": message}])
    assert run.advice["cooldown_seconds"] == seconds


def test_what_a_run_remembers_does_not_grow():
    events = rounds(1000, lambda n: [read(n), failed("sh", f"./t{n}", f"case {n} broke")])
    early, late = [
        len(json.dumps(vars(run))) for n, run in enumerate(fold(events)) if n in (500, 1999)
    ]
    assert late < 1.05 * early


def test_what_a_run_remembers_of_results_holds_no_text():
    *_, run = fold([page(0, 30), failed("Read", "private/diary.txt", "no diary here")])
    assert not re.search("verse|diary", json.dumps(vars(run)))


def test_nothing_new_is_noticed_after_more_lines_than_a_run_can_remember():
    events = [*(page(500 * n, 500) for n in range(50)), *(page(n, 90 - n) for n in range(9))]
    actions = [run.advice["action"] for run in fold(events)]
    assert actions == ["continue"] * 58 + ["create_checkpoint"]


@pytest.mark.slow
def test_no_text_makes_a_pattern_blow_up(full):
    """A quadratic pattern would take many minutes over these, and the command would be stopped."""
    units = [*"1a /.-:\x1b", "1.", "0x", "tmp/", "pid ", "sk-", "token=", "://a:", "\x1b["]
    units += ["_key", "-a", "echo ", "login ", "key\\", "Error: ", "A ", "\n", "a", "a1 "]
    texts = [unit * ((1_000_000 if full else 200_000) // len(unit)) for unit in units]
    answers = replay(failed("sh", text[:50_000], text) for text in texts)
    assert len(answers) == len(units)
    assert all(len(need_coffee.excerpt(text)) <= 300 for text in texts)
