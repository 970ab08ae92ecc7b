"""Time an effect beside a plain step, and a plain step while another session's effect runs.

    python benchmarks/effects.py

Both go through real stdio servers, behind bare pipes. Whatever is compared takes turns, and each
figure is a median. Stores go in the temporary folder, which should be on a real disk.
"""

import json
import sys
import time
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

from bare_client import ask, launch

from dict_machine import START, Machine, run

SLOW_SECONDS, ROUNDS = 30, 1000


def plain(state):
    return {"count": state["count"] + 1}


def effect(state, *, effect_key: str):
    """It does no more than `plain`, so the difference is the gate's own cost."""
    return plain(state)


def slow(state):
    time.sleep(SLOW_SECONDS)
    return {}


ANY = ["plain", "effect", "slow"]
MACHINE = Machine(
    "benchmark",
    {START: ANY, "plain": ANY, "effect": ANY, "slow": []},
    [plain, effect, slow],
    effects={"effect", "slow"},
    initial={"count": 0},
)


def serve(home):
    return launch([sys.executable, __file__, "serve", "--home", str(home)])[0]


def call(server, tool, **arguments):
    result, seconds = ask(server, "tools/call", {"name": tool, "arguments": arguments})
    assert "error" not in result["structuredContent"], result
    return result["structuredContent"], seconds


def new_session(server):
    return call(server, "reset_session")[0]["session"]


def take_turns(rivals, goes_on):
    """The seconds of each step of each rival, which is a server and an action."""
    sessions = {name: new_session(server) for name, (server, _) in rivals.items()}
    times, rounds = {name: [] for name in rivals}, 0
    while goes_on(rounds := rounds + 1):
        for name, (server, action) in rivals.items():
            times[name].append(call(server, "step", action=action, session=sessions[name])[1])
    return times


def show(times):
    (base, usual), (name, other) = ((name, median(each) * 1000) for name, each in times.items())
    print(f"{base} {usual:.2f} ms, {name} {other:.2f} ms: {other / usual:.2f}x", end=" ")
    print(f"({len(times[name]):,} steps each)", flush=True)


def cost_of_an_effect(folder):
    with serve(folder / "cost") as server:
        rivals = {"a plain step": (server, "plain"), "an effect": (server, "effect")}
        show(take_turns(rivals, lambda rounds: rounds <= ROUNDS))


def cost_to_others(folder):
    with serve(folder / "idle") as idle, serve(folder / "busy") as busy:
        session = new_session(busy)
        params = {"name": "step", "arguments": {"action": "slow", "session": session}}
        request = {"jsonrpc": "2.0", "id": "slow", "method": "tools/call", "params": params}
        print(json.dumps(request), file=busy.stdin, flush=True)
        end = time.monotonic() + SLOW_SECONDS - 2
        beside = f"beside a {SLOW_SECONDS}-second effect"
        rivals = {"a plain step": (idle, "plain"), beside: (busy, "plain")}
        times = take_turns(rivals, lambda _: time.monotonic() < end)
        assert call(busy, "get_session", session=session)[0]["status"] == "running"
        assert json.loads(busy.stdout.readline())["result"]["structuredContent"]["action"] == "slow"
        show(times)


if __name__ == "__main__":
    if sys.argv[1:2] == ["serve"]:
        run(MACHINE)
    with TemporaryDirectory() as scratch:
        cost_of_an_effect(Path(scratch))
        cost_to_others(Path(scratch))
