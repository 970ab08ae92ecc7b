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
from contextlib import suppress
from datetime import timedelta
from typing import Any

from dict_machine.commands.decide import decider
from dict_machine.commands.launch import has_terminal
from dict_machine.gate import Gate
from dict_machine.pending import pending_items
from dict_machine.serving.describe import Agent
from dict_machine.web.markup import GRAPH_STYLE, PAGE_STYLE, Html, as_html, card, page_link, tag
from dict_machine.web.reader import PageReader
from dict_machine.web.views import PAGE_VIEWS, PageError, Visit, entry_page, item_version
from ledger import CommandError, Ledger, LedgerError, Options

PageAnswer = tuple[int, str, dict[str, str]]  # the status, the HTML and any further headers
LINK_MINUTES = 10
MAX_FORM_BYTES = 1_000_000
GO_AHEAD_SECONDS = 0.5  # So that the page after an approval can tell how a waiting call went.
PAGE_TABS = ["Needs you", "Live", "Sessions", "Decisions", "Verify"]  # The first of PAGE_VIEWS.


def is_same_secret(given: str | None, secret: str) -> bool:
    return hmac.compare_digest(ascii(given), ascii(secret))


def html_document(title: str, body: object, refresh: str | None = None) -> str:
    head = [
        tag("meta", name="viewport", content="width=device-width, initial-scale=1"),
        tag("meta", http_equiv="refresh", content=refresh) if refresh else "",
        tag("title", title),
        tag("style", Html(GRAPH_STYLE + PAGE_STYLE)),
    ]
    return "<!doctype html>" + tag("html", tag("head", head), tag("body", body), lang="en")


def framed_page(visit: Visit, view: str, content: Iterable[object]) -> str:
    name, count, main = visit.agent.machine.name, len(visit.needs), as_html(content)
    counts = {"": tag("span.pill.waiting", count)} if count else {}
    tabs = [
        page_link(f"./{to}", [text, counts.get(to, "")], to == view)
        for to, text in zip(PAGE_VIEWS, PAGE_TABS, strict=False)
    ]
    if visit.ledger.has_met_damage or visit.ledger.count_missing():
        advice = "A request or a doubt may be missing from this page. See Verify."
        main = as_html([card("damaged", "The ledger is damaged", advice), main])
    body = tag("header", tag("b", name), tag("nav", tabs)), tag("main", main)
    reloads = view in ("", "live") and "<form" not in main and "paused" not in visit.query
    return html_document(f"({count}) {name}" if count else name, body, "2" if reloads else None)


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


def decide_by_form(visit: Visit, gate: Gate, by: str) -> str | None:
    """Take a form to the gate. If it decides nothing, return why."""
    seq, form = visit.number("seq"), visit.query
    shown = [item for item in visit.items if item_version(item) == form.get("shown")]
    if not shown or shown[0].entry["seq"] != seq:
        return f"Seq {seq} has changed since the form was shown. This is how it stands now."
    match form.get("choice"):
        case "approve" | "approve_for_an_hour" as choice:
            lasts = None if choice == "approve" else timedelta(hours=1)
            reply = gate.approve(seq, by=by, lasts=lasts)
            time.sleep(GO_AHEAD_SECONDS)
        case "reject":
            reply = gate.reject(seq, by=by, reason=form.get("reason", "").strip() or None)
        case "happened" | "not_happened" as choice:
            try:
                changes = json.loads(form.get("changes", "").strip() or "{}")
            except (ValueError, RecursionError) as error:
                return f"What it set is not JSON: {error}."
            found = {"happened": choice == "happened", "changes": changes, "intent": seq}
            reply = gate.settle(shown[0].entry["session"], by=by, **found)
        case _:
            raise PageError(400, "The form names no decision.")
    return reply["message"] if "error" in reply else None


class PageSite:
    """`by` is the person who decides. With None, the page only shows."""

    def __init__(self, agent: Agent, ledger: Ledger, port: int, by: str | None) -> None:
        self.agent, self.reader, self.by = agent, PageReader(agent.machine, ledger), by
        self.host = f"127.0.0.1:{port}".removesuffix(":80")
        self.folder, self.cookie, self.token = (os.urandom(16).hex() for _ in range(3))
        self.lock = threading.Lock()

    def offer_link(self, words: str) -> None:
        self.link, self.link_lapses = os.urandom(16).hex(), time.time() + LINK_MINUTES * 60
        with suppress(OSError):  # A program that read the first link may have closed the pipe.
            print(f"{words} http://{self.host}/open/{self.link}", flush=True)

    def redeem_link(self, secret: str) -> PageAnswer:
        if not is_same_secret(secret, self.link):
            raise PageError(403, "A link works once. Open the newest one in the terminal.")
        if time.time() > self.link_lapses:
            self.offer_link("That link had lapsed. Open")
            raise PageError(403, "This link has lapsed. Open the new one in the terminal.")
        self.offer_link("The link has been used. For another browser, open")
        cookie = f"page={self.cookie}; Path=/{self.folder}/; HttpOnly; SameSite=Strict"
        # After a redirect, a browser that came from another site would not send that cookie.
        onward = html_document(self.agent.machine.name, "", f"0; url=/{self.folder}/")
        return 200, onward, {"Set-Cookie": cookie}

    def check_reader(self, folder: str, cookies: str) -> None:
        ours = [is_same_secret(pair.strip(), f"page={self.cookie}") for pair in cookies.split(";")]
        if not (is_same_secret(folder, self.folder) and any(ours)):
            raise PageError(403, "To get in, open the newest link that the terminal shows.")

    def check_form(self, headers: Any, fields: Mapping[str, str]) -> str:
        if self.by is None:
            raise PageError(403, "Only a person may decide, and this page has no terminal.")
        source = headers.get("Origin"), headers.get("Sec-Fetch-Site", "same-origin")
        is_ours = source == (f"http://{self.host}", "same-origin")
        if not (is_ours and is_same_secret(fields.get("token"), self.token)):
            raise PageError(403, "That form did not come from this page, so nothing was decided.")
        return self.by

    def answer(self, target: str, headers: Any, form: str | None) -> PageAnswer:
        """Answer a GET, or the POST of a form."""
        from urllib.parse import parse_qsl

        path, _, query = target.partition("?")
        folder, _, view = path.removeprefix("/").partition("/")
        if headers.get_all("Host") != [self.host]:
            raise PageError(403, f"This page answers only at {self.host}.")
        if folder == "open" and form is None:
            return self.redeem_link(view)
        self.check_reader(folder, headers.get("Cookie", ""))
        if view not in (PAGE_VIEWS if form is None else ["decide"]):
            raise PageError(404, "There is no such page.")
        fields, machine = dict(parse_qsl(query if form is None else form)), self.agent.machine
        self.reader.begin_visit()
        items = list(pending_items(machine, self.reader))
        visit = Visit(self.agent, self.reader, fields, items, self.by and self.token)
        if form is None:
            return 200, framed_page(visit, view, PAGE_VIEWS[view](visit)), {}
        by = self.check_form(headers, fields)
        with machine.open(self.reader.path.parent) as gate:
            trouble = decide_by_form(visit, gate, by)
        if trouble:
            notice = card("refused", "Your decision was not taken", trouble)
            return 409, framed_page(visit, view, [notice, entry_page(visit)]), {}
        return 303, "", {"Location": f"entry?seq={fields['seq']}"}


def serve_page(agent: Agent, ledger: Ledger, options: Options) -> None:
    # These are slow to load, and a vendored copy would load them for every command.
    from http.server import BaseHTTPRequestHandler
    from socketserver import ThreadingTCPServer

    class Handler(BaseHTTPRequestHandler):
        timeout = 10  # seconds

        def handle(self) -> None:
            with suppress(ConnectionError):  # A browser may leave at any time.
                super().handle()

        def do_GET(self) -> None:
            try:
                form = self.read_form() if self.command == "POST" else None
                with site.lock:
                    status, html, headers = site.answer(self.path, self.headers, form)
            except (PageError, LedgerError) as error:
                status, why = error.args if isinstance(error, PageError) else (503, str(error))
                html, headers = html_document(why, tag("main", card("refused", why))), {}
            self.send_response(status)
            for name, value in (page_headers() | headers).items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(html.encode())

        do_POST = do_GET

        def read_form(self) -> str:
            length = self.headers.get("Content-Length", "")
            if not (length.isdecimal() and len(length) < 10 and int(length) <= MAX_FORM_BYTES):
                raise PageError(400, f"A form has a length, of at most {MAX_FORM_BYTES:,} bytes.")
            return self.rfile.read(int(length)).decode(errors="replace")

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
        print(f"The link works once, within {LINK_MINUTES} minutes. Never give it to a model.")
        if by is None:
            print("Standard input is not a terminal, so the page only shows, and decides nothing.")
        print("Press Ctrl-C to stop.", flush=True)
        server.serve_forever()
