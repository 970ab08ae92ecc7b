"""How the files beside this one were made: `python write.py PATH/need_coffee.py`, of 0.1.0.

They stand for what users of that release have on disk, so they are never made again.
"""

import json
import os
import subprocess
import sys
from pathlib import Path

HERE, RELEASE = Path(__file__).parent, Path(sys.argv[1]).resolve()
os.environ["AGENT_NEED_COFFEE_DB"] = str(HERE / "store.sqlite3")
sys.path.insert(0, str(RELEASE.parent))
released = __import__("need_coffee")

BUILD = {"tool_name": "sh", "command": "make", "message": "no rule for app", "success": False}
LIMITED = {"event_type": "rate_limit", "tool_name": "fetch", "message": "HTTP 429"}
EDITS = [{"tool_name": "Edit", "command": f"size = {n}", "message": "saved"} for n in range(4)]
RUNS = {
    "two failures": [BUILD] * 2,
    "stuck": [BUILD] * 4,
    "despite edits": [event for edit in EDITS for event in (edit, BUILD)],
    "rate limited": [LIMITED] * 2,
    "after a break": [*[BUILD] * 5, {"event_type": "coffee_break", "message": "café au lait"}],
}
for run_id, events in RUNS.items():
    for event in events:
        given = {"event_type": "tool_call", "run_id": run_id} | event
        released.coffee_report_event(released.check_arguments(given, released.EVENT))
failure = {"session_id": "talk", "hook_event_name": "PostToolUseFailure", "error": "Exit code 2"}
failure |= {"tool_name": "Bash", "tool_input": {"command": "make app 2>&1"}}
for _ in range(5):
    released.answer_hook("claude-code", True, failure)
released.IDLE.pop()[1].close()
(HERE / "store.sqlite3-journal").unlink()


def printed(*arguments):
    text = subprocess.check_output([sys.executable, RELEASE, *arguments], text=True)
    return text.replace(sys.executable, "PYTHON").replace(str(RELEASE.parent), "FOLDER")


shown = {"runs": json.loads(printed("runs", "--json"))}
shown["timeline"] = json.loads(printed("timeline", "after a break", "--json"))
(HERE / "shown.json").write_text(json.dumps(shown) + "\n")
(HERE / "config.txt").write_text(printed("config", "claude-code", "--enforce"))
