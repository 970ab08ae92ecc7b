"""The refund of once.py, under CTRLRun. Its working folder gets the policy and the store.

For each line of standard input, it takes that many refunds, and prints the seconds of each.
With the argument FULL, each commit waits for the disk, as ours do.
"""

import json
import sqlite3
import sys
import time
from functools import partial
from itertools import count
from pathlib import Path

import ctrlrun

POLICY = {
    "schema": "ctrlrun.policy/v2",
    "actions": {"refund": {"effect": "refund:{order_id}", "rules": [{"decision": "allow"}]}},
}
Path("ctrlrun.yaml").write_text(json.dumps(POLICY))


class Synced(sqlite3.Connection):
    """CTRLRun has no setting for this, so its own pragma is replaced on the way."""

    replaced = False

    def execute(self, statement, *values):
        if statement == "PRAGMA synchronous=NORMAL":
            statement, Synced.replaced = "PRAGMA synchronous=FULL", True
        return super().execute(statement, *values)


if is_synced := sys.argv[1:] == ["FULL"]:
    sqlite3.connect = partial(sqlite3.connect, factory=Synced)


@ctrlrun.protect("refund", effect="refund:{order_id}")
def refund(order_id, amount):
    return {"refund_id": f"re_{order_id}"}


orders = count()
with ctrlrun.context(agent="benchmark"):
    for line in sys.stdin:
        times = []
        for _ in range(int(line)):
            start = time.perf_counter()
            refund(order_id=f"A-{next(orders)}", amount=40)
            times.append(time.perf_counter() - start)
        assert Synced.replaced == is_synced
        print(json.dumps(times), flush=True)
