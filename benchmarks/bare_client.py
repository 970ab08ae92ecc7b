"""A server process behind bare pipes, which add no cost of their own to hide the server's."""

import json
import math
import subprocess
import sys
import time
from pathlib import Path

IDLE_SERVER = [sys.executable, str(Path(__file__).resolve().with_name("idle_server.py"))]


def ask(server, method, params):
    """The result of one request, and the seconds that it took."""
    line = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
    started = time.perf_counter()
    print(line, file=server.stdin, flush=True)
    reply = server.stdout.readline()
    elapsed = time.perf_counter() - started
    result = json.loads(reply)["result"]
    assert not result.get("isError"), reply
    return result, elapsed


def launch(command, **options):
    """A server that has shaken hands, and its answer to tools/list."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    server = subprocess.Popen(command, **pipes, **options)
    client = {"name": "benchmark", "version": "1"}
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
    ask(server, "initialize", hello)
    print('{"jsonrpc": "2.0", "method": "notifications/initialized"}', file=server.stdin)
    return server, ask(server, "tools/list", {})[0]


def peak_memory(process):
    """In MB. Only Linux tells."""
    status = Path(f"/proc/{process.pid}/status")
    if not status.exists():
        return math.nan
    return int(status.read_text().split("VmHWM:")[1].split()[0]) * 1024 / 1e6
