"""One HTTP server, shared on loopback by many clients."""

import http.client
import json
import os
import sqlite3
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, closing
from threading import Barrier
from urllib.parse import urlsplit

import pytest
from support import (
    COFFEE,
    ERAS,
    HELLO,
    NEW,
    OLD,
    ORDER,
    bodies,
    command,
    connect,
    serve_http,
    store,
    verified,
    walk,
)

from ledger import create_private

TOKEN = "a-long-secret-for-the-test"
BEARER = {"Authorization": f"Bearer {TOKEN}"}


def status_of(url, headers, body=None):
    body = body or json.dumps({"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO})
    usual = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    with closing(http.client.HTTPConnection("127.0.0.1", urlsplit(url).port)) as connection:
        connection.request("POST", "/mcp", body, usual | headers)
        return connection.getresponse().status


@pytest.mark.slow
def test_fifty_clients_finish_their_own_orders(home):
    together = Barrier(50, timeout=120)

    def customer(number):
        era = ERAS[number % 2]
        steps = [("take_order", {"item": f"drink {number}"}), *ORDER[1:]]
        with connect(url, era) as client:
            together.wait()
            if era == NEW:
                return walk(client, steps)
            return [client.step(*step) for step in steps][-1]  # These never name their session.

    with serve_http(COFFEE, home) as (url, _), ThreadPoolExecutor(50) as pool:
        orders = list(pool.map(customer, range(50)))
    assert [order["state"]["item"] for order in orders] == [f"drink {n}" for n in range(50)]
    assert {order["state"]["stage"] for order in orders} == {"fulfilled"}
    recorded = Counter(entry["session"] for entry in bodies(home))
    assert recorded == {order["session"]: 4 for order in orders} and len(recorded) == 50
    assert verified(home)["ok"]


@pytest.mark.slow
def test_a_client_that_waits_for_a_lock_holds_up_no_other(home):
    with ExitStack() as stack:
        url, _ = stack.enter_context(serve_http(COFFEE, home))
        writer, reader = (stack.enter_context(connect(url, era)) for era in (OLD, NEW))
        handle = walk(writer, ORDER[:1])["session"]
        rival = stack.enter_context(closing(sqlite3.connect(store(home), isolation_level=None)))
        rival.execute("BEGIN IMMEDIATE")
        waiting = stack.enter_context(ThreadPoolExecutor()).submit(writer.step, "cancel")
        wait([waiting], timeout=0.5)
        assert reader.call("get_session", session=handle)["state"]["stage"] == "ordered"
        assert not waiting.done()
        rival.execute("COMMIT")
        assert waiting.result()["state"]["stage"] == "cancelled"


@pytest.mark.slow
def test_a_token_does_not_replace_the_host_and_origin_checks(home):
    flags = "--allow-host", "coffee.example"
    with serve_http(COFFEE, home, *flags, COFFEE_AGENT_TOKEN=TOKEN) as (url, _):
        assert status_of(url, BEARER) == 200
        for offered in None, "Bearer", f"Bearer {TOKEN}x", f"Basic {TOKEN}", "Bearer é":
            assert status_of(url, {"Authorization": offered} if offered else {}) == 401
        assert status_of(url, BEARER | {"Host": "other.example"}) == 421
        assert status_of(url, BEARER | {"Origin": "https://other.example"}) == 403
        proxied = {"Host": "coffee.example", "Origin": "https://coffee.example"}
        assert status_of(url, BEARER | proxied) == 200


@pytest.mark.parametrize(
    "flags",
    [
        ("--host", "0.0.0.0"),
        ("--host", ""),
        ("--host", "127.999.1.1"),
        ("--allow-host", "a.example"),
    ],
)
def test_nothing_beyond_loopback_is_served_without_a_token(flags):
    done = command(
        COFFEE, "serve", "--transport", "streamable-http", "--port", 0, *flags, "--no-token", code=1
    )
    assert "for loopback alone" in done.stderr


@pytest.mark.parametrize("token", ["1", "true", " ", "long enough, but for spaces", "é" * 20])
def test_a_weak_token_stops_the_server_wherever_it_is_set(home, token):
    words = "serve", "--transport", "http", "--port", 0, "--home", home
    done = command(COFFEE, *words, code=1, COFFEE_AGENT_TOKEN=token)
    assert done.stderr.count("COFFEE_AGENT_TOKEN: the token is too short") == 1
    assert not home.exists()
    create_private(home / "token")
    (home / "token").write_text(token, encoding="utf-8")
    assert "token: the token is too short" in command(COFFEE, *words, code=1).stderr


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it caps the memory of another process")
@pytest.mark.parametrize("era", ERAS)
def test_a_broken_or_crowded_body_gets_an_error_and_the_server_goes_on(home, era):
    import resource

    headers = {"Mcp-Protocol-Version": era}
    with serve_http(COFFEE, home, "--no-token") as (url, child), connect(url, era) as client:
        resource.prlimit(child.pid, resource.RLIMIT_AS, (1_500_000_000,) * 2)
        assert status_of(url, headers, '{"jsonrpc":"2.0","id":1,') == 400
        assert status_of(url, headers, "[" + "[]," * 1_390_000 + "[]]") == 400
        assert status_of(url, headers | {"Content-Length": "15000000"}, "[[],") == 413
        assert client.step("take_order", {"item": [{}] * 1_000_000})["error"] == "validation_failed"
        walk(client, ORDER[:1])


@pytest.mark.slow
def test_a_port_in_use_is_one_line(home):
    with serve_http(COFFEE, home, "--no-token") as (url, _):
        assert status_of(url, {}) == 200
        assert status_of(url, {"Host": "other.example"}) == 421
        done = command(COFFEE, "serve", "--transport", "http", "--port", urlsplit(url).port, code=1)
    assert len(done.stderr.splitlines()) == 1 and str(urlsplit(url).port) in done.stderr


@pytest.mark.slow
def test_with_no_option_a_server_makes_a_token_and_never_shows_it(home):
    tokens = set()
    for _ in range(2):  # It keeps its token, so a restart disconnects nobody.
        with serve_http(COFFEE, home) as (url, child), connect(url) as client:
            assert status_of(url, {}) == 401
            walk(client, ORDER[:1])
            said = "".join(child.stderr.readline() for _ in range(4))
            tokens.add(url.token)
    [token] = tokens
    assert len(token) >= 32 and token not in said + json.dumps(bodies(home))
    assert all(f"{name} mcp add" in said for name in ("claude", "codex", "gemini"))
    assert str(home / "token") in said
    if os.name == "posix":
        assert (home / "token").stat().st_mode & 0o777 == 0o600
