"""How the files beside this one were made: `python write.py PATH/need_coffee.py`, of 0.2.0.

They stand for what users of that release have on disk, so they are never made again.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

HERE, RELEASE = Path(__file__).parent, Path(sys.argv[1]).resolve()
os.environ["AGENT_NEED_COFFEE_DB"] = str(HERE / "store.sqlite3")
sys.dont_write_bytecode = True
sys.path.insert(0, str(RELEASE.parent))
released = __import__("need_coffee")


def report(run_id, **event):
    given = {"event_type": "tool_call", "run_id": run_id} | event
    released.coffee_report_event(released.check_arguments(given, released.EVENT))


def take_break(**arguments):
    spec = released.IDS | released.CHECKPOINT
    released.coffee_take_break(released.check_arguments(arguments, spec))


def hook(conversation, moment, **fields):
    payload = {"session_id": conversation, "hook_event_name": moment, **fields}
    released.answer_hook("claude-code", True, payload)


BUILD = {"tool_name": "sh", "command": "make", "message": "no rule for app", "success": False}
for _ in range(2):
    report("two failures", **BUILD)
    report("keys", tool_name="read", command='{"path":"a.c","from":1}', message="int a;")
for _ in range(5):
    report("after a break", **BUILD)
take_break(run_id="after a break", reason="café au lait", next_action="Read the Makefile")
# The three kinds of loop that only this release counts.
report("other loops", tool_name="sh", command="pytest", message="3 passed")
report("other loops", tool_name="sh", command="python show.py", message="3")
report("other loops", **BUILD | {"message": "sh: make: command not found"})

MAKE = {"tool_name": "Bash", "tool_input": {"command": "make app 2>&1"}, "error": "Exit code 2"}
FETCH = {"tool_name": "Fetch", "tool_input": {"url": "/a", "tries": 2}, "error": "No such page"}
hook("talk", "UserPromptSubmit", prompt="Build it")
take_break(agent_id="claude-code", run_id="talk", goal="Build the app")
for _ in range(5):
    hook("talk", "PostToolUseFailure", **MAKE)
    hook("talk", "PostToolUseFailure", **FETCH, agent_id="helper")
read = {"tool_name": "Read", "tool_input": {"file_path": "a.c"}, "tool_response": "int a;"}
hook("healthy", "PostToolUse", **read, tool_use_id="one")
released.IDLE.pop()[1].close()
(HERE / "store.sqlite3-journal").unlink()


def printed(*arguments):
    text = subprocess.check_output([sys.executable, RELEASE, *arguments], text=True)
    return text.replace(sys.executable, "PYTHON").replace(str(RELEASE.parent), "FOLDER")


runs = json.loads(printed("runs", "--json"))
timelines = [json.loads(printed("timeline", run["run_id"], "--json")) for run in runs]
(HERE / "shown.json").write_text(json.dumps({"runs": runs, "timelines": timelines}) + "\n")
(HERE / "config.txt").write_text(printed("config", "claude-code", "--enforce"))
