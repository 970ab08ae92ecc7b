"""An MCP server that does as each call's `then` says: python mock_upstream.py FOLDER [--port=N]

It lists the tools in FOLDER/tools.json, two on a page, and notes each start, each message and each
call there. It uses no SDK, so that it starts at once and can misbehave.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FOLDER, SENDING = Path(sys.argv[1]), threading.Lock()


def note(kind, value):
    with SENDING, (FOLDER / kind).open("a") as file:
        print(json.dumps(value), file=file)


def text(words):
    return {"content": [{"type": "text", "text": words}]}


def called(request, send):
    params = request["params"]
    arguments = params["arguments"]
    note("calls", {"name": params["name"], "arguments": arguments})
    then = arguments.get("then")
    if token := params.get("_meta", {}).get("progressToken"):
        news = {"progressToken": token, "progress": 1, "total": 2, "message": "Half way."}
        send(json.dumps({"jsonrpc": "2.0", "method": "notifications/progress", "params": news}))
    for line in arguments.get("lines", []):
        send(line.replace("ID", str(request["id"])))
    while then == "wait" and not (FOLDER / "go").exists():
        time.sleep(0.01)
    if then == "leave a child":  # It keeps our output open.
        subprocess.Popen(
            [sys.executable, "-c", "import time; time.sleep(20)"], start_new_session=True
        )
    if then in ("die", "leave a child"):
        os._exit(1)
    if then == "protocol error":
        return {"error": {"code": -32603, "message": "The shelf is full."}}
    if then == "error":
        return {"result": text("No shelf.") | {"isError": True}}
    if "error" in arguments:
        return {"error": arguments["error"]}
    if "file" in arguments:
        return {"result": used_file(FOLDER / arguments["file"], arguments)}
    return {"result": arguments.get("result", {"content": []})}


def used_file(file, arguments):
    if "text" in arguments:
        file.write_text(arguments["text"])
    if not file.exists():
        return text("No such file.") | {"isError": True}
    return text(file.read_text()[: arguments.get("head")])


def listed(request, send):
    tools = json.loads((FOLDER / "tools.json").read_text())
    start = int(request["params"].get("cursor", 0))
    more = {"nextCursor": str(start + 2)} if tools[start + 2 :] else {}
    return {"result": {"tools": tools[start : start + 2], **more}}


def discovered(request, send):
    about = {"supportedVersions": ["2026-07-28"], "capabilities": {"tools": {}}}
    return {"result": about | {"resultType": "complete", "ttlMs": 0, "cacheScope": "private"}}


def greeted(request, send):
    if (FOLDER / "modern").exists():
        return {"error": {"code": -32601, "message": "There is no such method."}}
    capabilities = {"tools": {"listChanged": True}, "resources": {}, "prompts": {}}
    about = {"capabilities": capabilities, "serverInfo": {"name": "mock", "version": "1"}}
    return {"result": {"protocolVersion": "2025-06-18", "instructions": "Use cents.", **about}}


def echoed(request, send):
    return {"result": {"asked": request["params"]}}


def answer(request, send):
    note("messages", request)
    if "id" in request and "method" in request:
        methods = {"initialize": greeted, "server/discover": discovered}
        methods |= {"tools/list": listed, "tools/call": called}
        reply = methods.get(request["method"], echoed)(request, send)
        send(json.dumps({"jsonrpc": "2.0", "id": request["id"], **reply}))


def print_line(line):
    with SENDING:
        print(line, flush=True)


class Http(BaseHTTPRequestHandler):
    """Its session is its process. A call's `status` is answered as it is, with any `location`."""

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        note("headers", {name.lower(): value for name, value in self.headers.items()})
        if "method" not in request:  # The answer to our own request.
            return self.send_error(401)
        arguments, session = request.get("params", {}).get("arguments", {}), str(os.getpid())
        status = 200 if self.headers.get("mcp-session-id", session) == session else 404
        self.send_response(arguments.get("status", status) if self.path == "/mcp/" else 307)
        self.send_header("location", arguments.get("location", "/mcp/"))
        is_plain = "status" in arguments and "error" in arguments
        self.send_header("content-type", "application/json" if is_plain else "text/event-stream")
        if not (FOLDER / "modern").exists():
            self.send_header("mcp-session-id", session)
        self.end_headers()
        if is_plain:
            answer(request, lambda line: self.wfile.write(line.encode()))
        if status == 200 and self.path == "/mcp/" and "status" not in arguments:
            answer(request, lambda line: self.wfile.write(f"data: {line}\n\n".encode()))

    def log_message(self, *arguments):
        pass


start = {"pid": os.getpid(), "arguments": sys.argv[2:], "env": dict(os.environ)}
if sys.argv[-1].startswith("--port="):
    web = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[-1].partition("=")[2])), Http)
    print(web.server_port, flush=True)
    web.serve_forever()
note("starts", start)
if (FOLDER / "broken").exists():
    sys.exit("The mock is broken.")
for line in sys.stdin.buffer:
    threading.Thread(target=answer, args=[json.loads(line), print_line], daemon=True).start()
if (FOLDER / "stubborn").exists():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(120)
