"""A real `web` process, a plain HTTP client for it, and a headless Chromium."""

import html
import http.client
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, closing, contextmanager
from tempfile import TemporaryDirectory
from typing import NamedTuple
from unittest.mock import patch
from urllib.parse import urlencode, urlsplit

from clients.model import Model
from support import environment

CHROMIUM_FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]
# Windows has no pseudo-terminal to hand to a child, so there the child opens its console itself.
AT_A_CONSOLE = """
import os, runpy, sys
sys.stdin, sys.argv = open("CONIN$"), sys.argv[1:]
sys.path[0] = os.path.dirname(sys.argv[0])
runpy.run_path(sys.argv[0], run_name="__main__")
"""


class Answer(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    html: str

    @property
    def text(self):
        """What a person would read."""
        body = self.html.partition("<body>")[2]
        return " ".join(html.unescape(re.sub("<[^>]*>", " ", body)).split())

    def form(self, choice):
        """The fields that a browser would send for that button."""
        forms = [f for f in re.findall("<form.*?</form>", self.html) if f'value="{choice}"' in f]
        hidden = re.findall(r'type="hidden" name="(\w+)" value="(.*?)"', forms[0])
        return dict(hidden) | {"choice": choice}


class Site:
    """It follows no redirect, and sends whatever headers a test chooses."""

    def __init__(self, child):
        self.child = child
        self.link = self.next_link()
        self.host = urlsplit(self.link).netloc
        self.folder = self.cookie = ""

    def next_link(self):
        while not (link := re.search(r"http://\S+", line := self.child.stdout.readline())):
            assert line, "The server has ended."
        return link[0]

    def send(self, path, form=None, method=None, **headers):
        usual = {"Host": self.host, "Cookie": self.cookie}
        if form is not None:
            usual["Origin"] = f"http://{self.host}"
        given = usual | {name.replace("_", "-"): value for name, value in headers.items()}
        with closing(http.client.HTTPConnection(self.host, timeout=60)) as connection:
            method = method or ("GET" if form is None else "POST")
            body = None if form is None else urlencode(form)
            connection.request(method, path, body, {k: v for k, v in given.items() if v})
            reply = connection.getresponse()
            return Answer(reply.status, reply.headers, reply.read().decode())

    def enter(self):
        cookie = self.send(urlsplit(self.link).path).headers["Set-Cookie"]
        self.cookie, self.folder = re.match("(.*?); Path=(.*?);", cookie).groups()
        return self

    def get(self, view="", **headers):
        return self.send(self.folder + view, **headers)

    def post(self, form, **headers):
        return self.send(self.folder + "decide", form, **headers)


@contextmanager
def web(file, home, *flags, terminal=True):
    with ExitStack() as stack:
        words = [sys.executable, file, "web", "--home", home, *flags]
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        if terminal and os.name == "nt":
            words[1:1] = "-c", AT_A_CONSOLE
            pipes["creationflags"] = subprocess.CREATE_NO_WINDOW  # It gets a console of its own.
        elif terminal:
            keyboard, pipes["stdin"] = os.openpty()
            stack.callback(os.close, keyboard)
            stack.callback(os.close, pipes["stdin"])
        child = subprocess.Popen(words, env=environment(file), encoding="utf-8", **pipes)
        try:
            yield Site(child)
        finally:
            child.kill()
            errors = child.communicate()[1]
            assert "Traceback" not in errors, errors


@contextmanager
def chromium():
    """With a home of its own, and behind a proxy that refuses every other host."""
    from playwright.sync_api import sync_playwright

    program = shutil.which("chromium") or shutil.which("chromium-browser")
    assert program, "These tests need Chromium on PATH."
    with TemporaryDirectory() as home, closing(Model(api=None)) as proxy, ExitStack() as stack:
        own = {"HOME": home, "PATH": os.environ["PATH"], "no_proxy": "127.0.0.1"}
        own |= dict.fromkeys(["http_proxy", "https_proxy"], proxy.url)
        with patch.dict(os.environ, own, clear=True):
            driver = stack.enter_context(sync_playwright())
        through = {"server": proxy.url, "bypass": "127.0.0.1"}
        browser = driver.chromium.launch(
            executable_path=program, args=CHROMIUM_FLAGS, proxy=through, env=own
        )
        yield stack.enter_context(closing(browser))
