"""How the files beside this one were made: `python write.py PATH/need_coffee.py`, of 0.3.0.

They stand for what users of that release have on disk, so they are never made again.
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

HERE, RELEASE = Path(__file__).parent, Path(sys.argv[1]).resolve()
os.environ["AGENT_NEED_COFFEE_DB"] = str(HERE / "store.sqlite3")
sys.dont_write_bytecode = True
sys.path.insert(0, str(RELEASE.parent))
released = __import__("need_coffee")


def report(run_id, **event):
    given = {"event_type": "tool_call", "run_id": run_id} | event
    released.coffee_report_event(released.check_arguments(given, released.EVENT))
    time.sleep(released.TOGETHER_SECONDS)


def take_break(**arguments):
    spec = released.IDS | released.CHECKPOINT
    released.coffee_take_break(released.check_arguments(arguments, spec))


def hook(conversation, moment, **fields):
    payload = {"session_id": conversation, "hook_event_name": moment, **fields}
    released.answer_hook(released.Client(["--enforce"]), payload)


BUILD = {"tool_name": "sh", "command": "make", "message": "no rule for app", "success": False}
# Several lines, out of order, with a duration, a long number and a version.
TRACE = "test_sum failed\nassert 1200 == 1250 on Python 3.11\n1 failed in 0.41s"
TESTS = BUILD | {"command": "pytest", "message": TRACE}
for _ in range(2):
    report("two failures", **BUILD)
    report("long output", **TESTS)
    report("reading", tool_name="read", command="a.c", message="int b = 1024;\nint a;")
    report("rate limited", event_type="rate_limit", tool_name="fetch", message="HTTP 429")
for n in range(4):
    report("stuck", **BUILD)
    report("despite edits", tool_name="Edit", command=f"size = {n}", message="saved")
    report("despite edits", **TESTS)
for n in range(3):
    report("one error", **BUILD | {"command": f"make -j{n}"})
    search = {"tool_name": "search", "command": f"old stone bridge {n}", "message": f"no {n}"}
    report("similar misses", **BUILD | search)
for _ in range(5):
    report("after a break", **BUILD)
take_break(run_id="after a break", reason="café au lait", next_action="Read the Makefile")

MAKE = {"tool_name": "Bash", "tool_input": {"command": "make app 2>&1"}, "error": "Exit code 2"}
FETCH = {"tool_name": "Fetch", "tool_input": {"url": "/a", "tries": 2}, "error": "No such page"}
IN_FOLDER = MAKE | {"tool_input": {"command": "make app 2>&1", "dir_path": "web"}}
hook("talk", "UserPromptSubmit", prompt="Build it")
take_break(agent_id="claude-code", run_id="talk", goal="Build the app")
for _ in range(5):
    hook("talk", "PostToolUseFailure", **MAKE)
    hook("talk", "PostToolUseFailure", **FETCH, agent_id="helper")
    hook("in a folder", "PostToolUseFailure", **IN_FOLDER)
for _ in range(2):
    hook("mid-loop", "PostToolUseFailure", **MAKE | {"error": f"Exit code 1\n{TRACE}"})
(HERE / "store.sqlite3-journal").unlink()


def printed(*arguments):
    text = subprocess.check_output([sys.executable, RELEASE, *arguments], text=True)
    return text.replace(sys.executable, "PYTHON").replace(str(RELEASE.parent), "FOLDER")


runs = json.loads(printed("runs", "--json"))
timelines = [json.loads(printed("timeline", run["run_id"], "--json")) for run in runs]
(HERE / "shown.json").write_text(json.dumps({"runs": runs, "timelines": timelines}) + "\n")
(HERE / "config.txt").write_text(printed("config", "claude-code", "--enforce"))
