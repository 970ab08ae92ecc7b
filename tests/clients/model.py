"""A scripted model on loopback, which is also the proxy that refuses every other host.

A script is a list of replies, played one for each request. A reply is one of:

    a Call              one tool call, such as `client.shell("ls")`
    a list of Calls     several calls in one turn
    a text              words, which end the turn
    a function          given the results so far, it returns any of the above

Once a script has run out, the model says DONE. A request belongs to the script whose prompt was
said last in it, so a subagent or a second prompt has a script of its own. Let no prompt be part of
another.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import NamedTuple

DONE = "The script is over."
CALL_NUMBERS = count(1)


class Call(NamedTuple):
    """A tool call in the client's own terms. Only Codex has namespaces and arguments as text."""

    name: str
    arguments: dict | str
    namespace: str | None = None


class Script:
    """One prompt's replies, and what the model was sent while it gave them."""

    def __init__(self, api, replies):
        self.api, self.replies = api, iter(replies)
        self.requests = []
        self.call_ids = []
        self.answered = {}

    @property
    def results(self):
        """The text of each call's result as the model first saw it, in the order of the calls."""
        return [self.answered[each] for each in self.call_ids if each in self.answered]

    def saw(self, text):
        """Whether this text reached the model in any way: a result, a hook's context, a prompt."""
        escaped = json.dumps(text)[1:-1]
        return any(escaped in json.dumps(request) for request in self.requests)

    def reply(self, request):
        self.requests.append(request)
        self.answered = self.api.results(request) | self.answered
        reply = next(self.replies, DONE)
        if callable(reply):
            reply = reply(self.results)
        if isinstance(reply, str):
            return reply
        calls = [reply] if isinstance(reply, Call) else reply
        by_id = {f"call_{next(CALL_NUMBERS)}": call for call in calls}
        self.call_ids += by_id
        return by_id


class Model(ThreadingHTTPServer):
    """`refused` lists what was asked of the proxy, and `errors` what a script raised."""

    def __init__(self, api):
        super().__init__(("127.0.0.1", 0), Handler)
        self.api, self.url = api, f"http://127.0.0.1:{self.server_port}"
        self.scripts, self.refused, self.errors = {}, [], []
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def script(self, prompt, replies):
        self.scripts[prompt] = Script(self.api, replies)
        return self.scripts[prompt]

    def reply(self, request):
        # With no tools, or a set format, it is the client's own errand, such as choosing a title.
        if not request.get("tools") or "format" in request.get("text", {}):
            return "{}"
        for text in reversed(self.api.texts(request)):
            if said := [prompt for prompt in self.scripts if prompt in text]:
                return self.scripts[max(said, key=text.rfind)].reply(request)
        return "No script has this prompt."

    def close(self):
        self.shutdown()
        self.server_close()
        if self.errors:
            raise self.errors[0]


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        for_another_host, counts_tokens = not self.path.startswith("/"), "count" in self.path
        if for_another_host or counts_tokens:
            return self.refuse()
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        try:
            reply = self.server.reply(request)
        except Exception as error:  # End the turn, or the client would retry for minutes.
            self.server.errors.append(error)
            reply = DONE
        events = self.server.api.stream(reply)
        self.send_response(200)
        if self.path.endswith(":generateContent"):  # Gemini CLI's errands are not streamed.
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            return self.wfile.write(json.dumps(next(events)).encode())
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())

    def refuse(self):
        self.server.refused.append(self.path)
        self.send_error(403)

    do_CONNECT = do_GET = do_HEAD = refuse

    def log_message(self, *_):
        pass
