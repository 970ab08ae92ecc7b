"""Time each view of the page, over HTTP, on stores of 100,000 entries.

    python benchmarks/page.py [ENTRIES]

It prints each view's first load in a new `web` process, and the median of its later loads.
"""

import re
import subprocess
import sys
import time
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory
from urllib.parse import urljoin
from urllib.request import HTTPCookieProcessor, ProxyHandler, build_opener

from dict_machine import START, Machine, run

GRAPH = {START: ["look_up"], "look_up": ["look_up", "refund"], "refund": []}
WAITING = 20  # Of the newest sessions, at most this many are left waiting for a person.


def look_up(case, order_id: str):
    return {"stage": "found", "order_id": order_id}


def refund(case, amount: int):
    return {"stage": "refunded", "amount": amount}


MACHINE = Machine("page-benchmark", GRAPH, [look_up, refund], approvals={"refund": True})


def fill(home, sessions, entries_in_each):
    """Each session has a start, a refusal, look-ups, a request, an approval and a refund."""
    with MACHINE.open(home) as gate, gate.ledger.writing():
        for number in range(sessions):
            gate.reset_session()
            gate.step("refund", {"amount": number})
            for _ in range(entries_in_each - 5):
                gate.step("look_up", {"order_id": f"A-{number}"})
            # The rest is as the gate writes it, but the gate would commit each entry by itself.
            append, inputs = partial(gate.ledger.append, gate.current), {"amount": number}
            seq = append("refund", inputs, phase="request")["seq"]
            if sessions - number > min(WAITING, sessions // 5):
                append("approve", {}, phase="approval", approval=seq)
                append("refund", inputs, approval=seq, changed=refund({}, number), finished=True)
        return gate.current, seq, gate.ledger.newest_seq()


def seconds(work, *arguments):
    start = time.perf_counter()
    work(*arguments)
    return time.perf_counter() - start


def time_views(link, views):
    browser = build_opener(HTTPCookieProcessor(), ProxyHandler({}))
    folder = re.search(r"url=(/\w+/)", browser.open(link).read().decode())[1]
    print(f"{'view':<28}{'first load':>12}{'later loads':>13}")
    for view in views:
        url = urljoin(link, folder + view)
        loads = range(2 if view == "verify" or "q=" in view else 6)
        first, *later = [seconds(lambda url: browser.open(url).read(), url) for _ in loads]
        print(f"{view or 'needs you':<28}{first:>10.3f} s{median(later):>11.3f} s")


def measure(title, sessions, entries_in_each):
    with TemporaryDirectory() as home:
        session, request, entries = fill(home, sessions, entries_in_each)
        views = ["", "live", f"entry?seq={request}", f"session?id={session}", "decisions"]
        views += ["sessions", "sessions?status=open", "sessions?status=finished"]
        views += ["sessions?q=A-3", "sessions?q=nowhere", "verify"]
        words, start = [sys.executable, __file__, "web", "--home", home], time.perf_counter()
        with subprocess.Popen(words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as server:
            try:
                link = server.stdout.readline().decode().split()[-1]
                print(f"\n{title}: {entries:,} entries in {sessions:,} sessions")
                print(f"The link was printed after {time.perf_counter() - start:.2f} s.")
                time_views(link, views)
            finally:
                server.kill()


if __name__ == "__main__":
    if sys.argv[1:2] == ["web"]:
        run(MACHINE)
    size = int(sys.argv[1]) if sys.argv[1:] else 100_000
    measure("Many short sessions", size // 6, 6)
    measure("A few long sessions", 10, size // 10)
