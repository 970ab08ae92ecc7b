"""The refund of once.py, under CTRLRun. Its working folder gets the policy and the store.

For each line of standard input, it takes that many refunds, and prints the seconds of each.
"""

import json
import sys
import time
from itertools import count
from pathlib import Path

import ctrlrun

POLICY = {
    "schema": "ctrlrun.policy/v2",
    "actions": {"refund": {"effect": "refund:{order_id}", "rules": [{"decision": "allow"}]}},
}
Path("ctrlrun.yaml").write_text(json.dumps(POLICY))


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
        print(json.dumps(times), flush=True)
