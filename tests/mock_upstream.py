"""A stdio MCP server that does as each call's `then` says: python mock_upstream.py FOLDER

It lists the tools in FOLDER/tools.json, two on a page, and notes each start and each call there.
It uses no SDK, so that it starts at once and can misbehave.
"""

import json
import os
import signal
import sys
import threading
import time
from pathlib import Path

FOLDER, SENDING = Path(sys.argv[1]), threading.Lock()


def note(kind, value):
    with SENDING, (FOLDER / kind).open("a") as file:
        print(json.dumps(value), file=file)


def called(params):
    note("calls", {"name": params["name"], "arguments": params["arguments"]})
    then = params["arguments"].get("then")
    while then == "wait" and not (FOLDER / "go").exists():
        time.sleep(0.01)
    if then == "die":
        os._exit(1)
    if then == "protocol error":
        return {"error": {"code": -32000, "message": "The shelf is full."}}
    if then == "error":
        return {"result": {"content": [{"type": "text", "text": "No shelf."}], "isError": True}}
    if then == "garble":
        return {"result": {"content": [{"type": "text", "text": "\ud800"}]}}
    if then == "malform":
        return {"result": {"content": 7}}
    return {"result": params["arguments"].get("result", {"content": []})}


def listed(params):
    tools, start = json.loads((FOLDER / "tools.json").read_text()), int(params.get("cursor", 0))
    more = {"nextCursor": str(start + 2)} if tools[start + 2 :] else {}
    return {"result": {"tools": tools[start : start + 2], **more}}


def discovered(params):
    about = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}
    return {"result": about | {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}}


def greeted(params):
    if (FOLDER / "modern").exists():
        return {"error": {"code": -32601, "message": "There is no such method."}}
    about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "mock", "version": "1"}}
    return {"result": {"protocolVersion": "2025-06-18", **about}}


def answer(request):
    methods = {"initialize": greeted, "server/discover": discovered}
    method = (methods | {"tools/list": listed, "tools/call": called})[request["method"]]
    reply = {"jsonrpc": "2.0", "id": request["id"], **method(request.get("params") or {})}
    with SENDING:
        print(json.dumps(reply), flush=True)


note("starts", {"pid": os.getpid(), "arguments": sys.argv[2:], "env": dict(os.environ)})
if (FOLDER / "broken").exists():
    sys.exit("The mock is broken.")
for line in sys.stdin.buffer:
    if "id" in (message := json.loads(line)):
        threading.Thread(target=answer, args=[message], daemon=True).start()
if (FOLDER / "stubborn").exists():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(120)
