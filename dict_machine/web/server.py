"""The page's server: who is let in, and how a decision reaches the gate.

Every user and every web site on this machine can reach 127.0.0.1. So a reader needs our Host, a
secret path and a cookie, and gets the last two from a link that works once. A browser sends the
cookie from any other port too, so a decision also needs our Origin and the token in our form.
"""

import hashlib
import hmac
import json
import os
import threading
import time
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from dict_machine.commands.decide import decider
from dict_machine.commands.launch import has_terminal
from dict_machine.commands.viewer import missing_text
from dict_machine.gate import Gate
from dict_machine.pending import pending_items
from dict_machine.serving.describe import Agent
from dict_machine.web.markup import GRAPH_STYLE, PAGE_STYLE, Html, as_html, tag
from dict_machine.web.reader import PageReader
from dict_machine.web.views import PAGE_VIEWS, PageError, Visit, entry_page, item_version
from ledger import CommandError, Ledger, LedgerError, Options, say

LINK_SECONDS = 600
MAX_FORM_BYTES = 1_000_000
PAGE_TABS = {
    "": "Needs you",
    "live": "Live",
    "sessions": "Sessions",
    "decisions": "Decisions",
    "verify": "Verify",
}


class PageAnswer(NamedTuple):
    status: int
    html: str
    headers: Mapping[str, str] = {}


def is_secret(given: str | None, secret: str | None) -> bool:
    return bool(given and secret and hmac.compare_digest(ascii(given), ascii(secret)))


def html_document(title: str, body: object, refresh: str | None = None) -> str:
    head = [
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="refresh", content=refresh) if refresh else "",
        tag("title", title),
        tag("style", Html(GRAPH_STYLE + PAGE_STYLE)),
    ]
    return "<!doctype html>" + tag("html", tag("head", head), tag("body", body), lang="en")


def page_headers() -> dict[str, str]:
    from base64 import b64encode

    style = b64encode(hashlib.sha256((GRAPH_STYLE + PAGE_STYLE).encode()).digest()).decode()
    policy = "default-src 'none'; form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    return {
        "Content-Type": "text/html; charset=utf-8",
        "Content-Security-Policy": f"{policy}; style-src 'sha256-{style}'",
        "Referrer-Policy": "same-origin",  # With no-referrer, our forms would lose their Origin.
        "X-Content-Type-Options": "nosniff",
        "Cache-Control": "no-store",
    }


class PageSite:
    def __init__(self, agent: Agent, ledger: Ledger, port: int, by: str | None) -> None:
        self.agent, self.ledger, self.by = agent, ledger, by
        self.reader = PageReader(agent.machine, ledger)
        self.host = f"127.0.0.1:{port}".removesuffix(":80")
        self.folder, self.cookie = os.urandom(16).hex(), f"page={os.urandom(16).hex()}"
        self.token = os.urandom(16).hex() if by else None
        self.turn = threading.Lock()

    def offer_link(self, words: str) -> None:
        self.link, self.link_lapses = os.urandom(16).hex(), time.time() + LINK_SECONDS
        print(f"{words} http://{self.host}/open/{self.link}", flush=True)

    def answer(self, target: str, headers: Any, body: bytes | None) -> PageAnswer:
        """Answer a GET, which has no body, or a POST."""
        from urllib.parse import parse_qsl

        path, _, query = target.partition("?")
        folder, _, view = path.removeprefix("/").partition("/")
        if headers.get_all("Host") != [self.host]:
            raise PageError(403, f"This page answers only at {self.host}.")
        if folder == "open" and body is None:
            return self.let_in(view)
        cookies = [cookie.strip() for cookie in headers.get("Cookie", "").split(";")]
        if not (is_secret(folder, self.folder) and any(is_secret(c, self.cookie) for c in cookies)):
            raise PageError(403, "Open the newest link that `web` has printed in its terminal.")
        if view not in (PAGE_VIEWS if body is None else ["decide"]):
            raise PageError(404, "There is no such page.")
        fields = dict(parse_qsl(query if body is None else body.decode(errors="replace")))
        if body is not None:
            self.check_form(headers, fields)
        self.reader.catch_up()
        items = list(pending_items(self.agent.machine, self.reader))
        visit = Visit(self.agent, self.reader, fields, items, self.token)
        if body is None:
            return PageAnswer(200, self.page(visit, view, PAGE_VIEWS[view](visit)))
        if trouble := self.decide(visit):
            notice = tag("section.card.refused", tag("h2", trouble), role="alert")
            return PageAnswer(409, self.page(visit, view, [notice, entry_page(visit)]))
        return PageAnswer(303, "", {"Location": f"entry?seq={visit.number('seq')}"})

    def let_in(self, secret: str) -> PageAnswer:
        if not is_secret(secret, self.link):
            raise PageError(403, "A link works once. `web` has printed a new one in its terminal.")
        if time.time() > self.link_lapses:
            self.offer_link("That link had lapsed. Open")
            raise PageError(403, "This link has lapsed. `web` has printed a new one.")
        self.offer_link("The link has been used. For another browser, open")
        cookie = f"{self.cookie}; Path=/{self.folder}/; HttpOnly; SameSite=Strict"
        # After a redirect, a browser that came from another site would not send that cookie.
        onward = html_document(self.agent.machine.name, "", f"0; url=/{self.folder}/")
        return PageAnswer(200, onward, {"Set-Cookie": cookie})

    def check_form(self, headers: Any, fields: Mapping[str, str]) -> None:
        if self.token is None:
            raise PageError(
                403, "Only a person may decide, and `web` was started with no terminal."
            )
        source = headers.get("Origin"), headers.get("Sec-Fetch-Site", "same-origin")
        is_ours = source == (f"http://{self.host}", "same-origin")
        if not (is_ours and is_secret(fields.get("token"), self.token)):
            raise PageError(403, "That form did not come from this page, so nothing was decided.")

    def decide(self, visit: Visit) -> str | None:
        """Take a form to the gate, and return why it decided nothing, if so."""
        seq, form, by = visit.number("seq"), visit.query, str(self.by)
        shown = [item for item in visit.items if item_version(item) == form.get("shown")]
        if not shown or shown[0].entry["seq"] != seq:
            return f"Seq {seq} has changed or lapsed since it was shown, so nothing was decided."
        gate = Gate(self.agent.machine, self.ledger)
        match form.get("choice"):
            case "approve":
                reply = gate.approve(seq, by=by)
            case "reject":
                reply = gate.reject(seq, by=by, reason=form.get("reason", "").strip() or None)
            case "happened" | "not_happened" as choice:
                try:
                    changes = json.loads(form.get("changes", "").strip() or "{}")
                except (ValueError, RecursionError) as error:
                    return f"Nothing was decided. What it set is not JSON: {error}."
                found = {"happened": choice == "happened", "changes": changes, "intent": seq}
                reply = gate.settle(shown[0].session.session_id, by=by, **found)
            case _:
                raise PageError(400, "The form names no decision.")
        return reply["message"] if "error" in reply else None

    def page(self, visit: Visit, view: str, content: Iterable[object]) -> str:
        name, count, main = self.agent.machine.name, len(visit.needs), as_html(content)
        badge = [" ", tag("span.pill.waiting", count)] if count else []
        tabs = [
            tag("a", text, badge * (to == ""), href=f"./{to}", aria_current=to == view or None)
            for to, text in PAGE_TABS.items()
        ]
        missing = self.reader.count_missing()
        warning = tag("p.card.damaged", missing_text(missing)) if missing else ""
        body = tag("header", tag("b", name), tag("nav", tabs)), tag("main", warning, main)
        reloads = view in ("", "live") and "<form" not in main and "paused" not in visit.query
        return html_document(f"({count}) {name}" if count else name, body, "2" if reloads else None)


def serve_page(agent: Agent, ledger: Ledger, options: Options) -> None:
    # These are slow to load, and a vendored copy would load them for every command.
    from http.server import BaseHTTPRequestHandler
    from socketserver import ThreadingTCPServer

    class Handler(BaseHTTPRequestHandler):
        timeout = 10  # seconds

        def do_GET(self) -> None:
            try:
                body = self.read_form() if self.command == "POST" else None
                with site.turn:
                    answer = site.answer(self.path, self.headers, body)
            except (PageError, LedgerError) as error:
                status, why = error.args if isinstance(error, PageError) else (503, str(error))
                answer = PageAnswer(status, html_document(why, tag("main", tag("h2.card", why))))
            self.send_response(answer.status)
            for name, value in {**page_headers(), **answer.headers}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(answer.html.encode())

        do_POST = do_GET

        def read_form(self) -> bytes:
            length = self.headers.get("Content-Length", "")
            if not (length.isdecimal() and len(length) < 10 and int(length) <= MAX_FORM_BYTES):
                raise PageError(400, f"A form has a length, of at most {MAX_FORM_BYTES:,} bytes.")
            return self.rfile.read(int(length))

        def log_message(self, *_: Any) -> None:
            """A log would hold the secret path."""

    class Server(ThreadingTCPServer):
        daemon_threads = True
        allow_reuse_address = os.name != "nt"  # There, it would let a second server share the port.

    by = decider(options) if has_terminal() else None
    try:
        server = Server(("127.0.0.1", options.port), Handler)
    except OSError as error:
        raise CommandError(f"Cannot use port {options.port}: {error.strerror}.") from None
    with server:
        site = PageSite(agent, ledger, server.server_address[1], by)
        site.offer_link("Open")
        say(f"The link works once, within {LINK_SECONDS // 60} minutes. Never give it to a model.")
        if by is None:
            say("Standard input is not a terminal, so the page only shows, and decides nothing.")
        print("Press Ctrl-C to stop.", flush=True)
        server.serve_forever()
