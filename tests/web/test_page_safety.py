"""Who gets into the page, and whose forms it takes, over plain HTTP."""

import re
from contextlib import closing
from http.client import HTTPConnection
from select import select
from urllib.parse import urlsplit

import claims_agent
import pytest
from claims_support import CLAIMS, ask_to_pay
from page_support import web
from support import bodies, command

from dict_machine.serving.describe import Agent
from dict_machine.web.server import PageSite
from dict_machine.web.views import PAGE_VIEWS, PageError
from ledger import Ledger

MARKUP = '"><script>alert(1)</script><a href="//x">[y](z)\u202e\u3164'


def test_the_link_works_once_and_the_next_is_printed(home):
    with web(CLAIMS, home) as site:
        first = urlsplit(site.link).path
        assert site.host.startswith("127.0.0.1:")
        assert site.send(first + "0").status == 403
        assert site.send(first, method="HEAD").status == 501  # Neither uses it up.
        cookie = site.send(first).headers["Set-Cookie"]
        assert re.fullmatch(r"page=\w{32}; Path=/\w{32}/; HttpOnly; SameSite=Strict", cookie)
        assert first[-32:] not in cookie
        again = site.send(first)
        assert (again.status, again.headers["Set-Cookie"]) == (403, None)
        site.link = site.next_link()
        assert site.enter().get().status == 200


def test_a_link_lapses_and_another_takes_its_place(home, capsys):
    with closing(Ledger(home)) as ledger:
        site = PageSite(Agent(claims_agent.MACHINE, home, (), {}, {}), ledger, 8000, None)
    site.offer_link("Open")
    site.link_lapses -= 10 * 60 + 1
    with pytest.raises(PageError, match="lapsed"):
        site.redeem_link(capsys.readouterr().out.split("/")[-1].strip())
    assert site.redeem_link(capsys.readouterr().out.split("/")[-1].strip())[0] == 200


def test_a_reader_needs_the_host_the_path_and_the_cookie(claims, site):
    ask_to_pay(claims, "a secret")
    port = site.host.partition(":")[2]
    assert "a secret" in site.get(Cookie=f'other={{"a b"}}; {site.cookie}').text
    for view in PAGE_VIEWS:
        for refused in [
            site.get(view, Cookie=None),
            site.get(view, Cookie=site.cookie[:-1] + "é"),
            site.get(view, Host=f"rebound.example:{port}"),
            site.get(view, Host="127.0.0.1:1"),
            site.send(f"/{view}"),
            site.send(f"/{'0' * 32}/{view}"),
        ]:
            assert refused.status == 403
            assert "a secret" not in refused.html and site.folder[1:-1] not in refused.html
    link = urlsplit(site.next_link()).path
    assert site.send(link, Host=f"rebound.example:{port}").status == 403
    assert site.send(link).status == 200


def test_a_decision_needs_our_origin_and_our_token(claims, site, home):
    ask_to_pay(claims)
    form, before = site.get().form("approve"), bodies(home)
    for refused in [
        site.post(form, Origin=None),
        site.post(form, Origin="null"),
        site.post(form, Origin="http://127.0.0.1:1"),
        site.post(form, Origin="http://127.0.0.1"),
        site.post(form, Sec_Fetch_Site="same-site"),
        site.post(form, Cookie=None),
        site.post(form, Host="rebound.example"),
        site.post(form | {"token": ""}),
        site.post(form | {"token": site.cookie[5:]}),
    ]:
        assert refused.status == 403
    query = "&".join(f"{name}={value}" for name, value in form.items())
    assert site.get(f"decide?{query}").status == 404
    assert bodies(home) == before
    assert site.post(form, Sec_Fetch_Site="same-origin").status == 303
    assert bodies(home)[-1]["phase"] == "approval"


def test_with_no_terminal_it_only_shows(claims, site, home):
    ask_to_pay(claims, "shown")
    form, before = site.get().form("approve"), bodies(home)
    with web(CLAIMS, home, terminal=False) as shown:
        page = shown.enter().get()
        assert '"shown"' in page.text and "only shows" in page.text and "<form" not in page.html
        for token in "", "None", form["token"]:
            refused = shown.post(form | {"token": token})
            assert refused.status == 403 and "no terminal" in refused.text
    assert bodies(home) == before


def test_every_answer_forbids_scripts_frames_and_other_hosts(site):
    for answer in site.get(), site.get("nowhere"), site.send("/"):
        policy = answer.headers["Content-Security-Policy"]
        for rule in "default-src", "frame-ancestors", "base-uri":
            assert f"{rule} 'none'" in policy
        assert "form-action 'self'" in policy and "unsafe" not in policy
        assert answer.headers["Referrer-Policy"] == "same-origin"
        assert answer.headers["Cache-Control"] == "no-store"


def test_what_a_model_wrote_stays_text_in_every_view(claims, site):
    claims.caller.client = MARKUP
    claims.reject(rejected := ask_to_pay(claims, MARKUP, MARKUP), by=MARKUP, reason=MARKUP)
    seq = ask_to_pay(claims, MARKUP * 2, MARKUP)
    refusal = claims.step(MARKUP, {MARKUP: MARKUP})["seq"]
    views = ["", "live", "sessions", "sessions?q=%22%3E%3Cscript%3E", "decisions"]
    views += [f"session?id={claims.current}", *(f"entry?seq={n}" for n in (rejected, seq, refusal))]
    for view in views:
        page = site.get(view)
        assert page.status == 200 and "<script>" in page.text, view
        assert not re.search('<script|href="//|[\u202e\u3164]', page.html), view
    assert r"\u202e\u3164" in site.get(f"entry?seq={seq}").text


def test_a_bad_request_gets_a_plain_error(claims, site, home):
    ask_to_pay(claims)
    form, before = site.get().form("approve"), bodies(home)
    for view, status in {
        "entry": 400,
        "entry?seq=-1": 400,
        f"entry?seq={'9' * 5000}": 400,
        "entry?seq=999": 404,
        "session?id=%00%ff%ed%a0%80": 404,
        "sessions?page=0": 400,
        "sessions?page=999999999999999": 200,
        "sessions?status=%00&q=%25%ff": 200,
        f"sessions?q={'a' * 60_000}": 503,
        "../": 404,
    }.items():
        assert site.get(view).status == status, view[:50]
    assert site.post(form | {"choice": "edit"}).status == 400
    assert site.post(form | {"seq": "x"}).status == 400
    assert site.post(form | {"seq": "1"}).status == 409
    assert site.post(form | {"choice": "happened"}).status == 409
    for length in "-1", "1000001", "²":
        assert site.post({}, Content_Length=length).status == 400
    assert bodies(home) == before


def test_a_stalled_browser_holds_up_neither_a_step_nor_another_view(claims, site):
    with closing(HTTPConnection(site.host)) as stalled:
        stalled.request("POST", site.folder + "decide", headers={"Content-Length": "9"})
        ask_to_pay(claims)
        assert "is waiting" in site.get().text
        assert not select([stalled.sock], [], [], 0)[0]  # It has not been cut off yet.


def test_a_port_that_is_taken_is_one_line(site, home):
    port = site.host.partition(":")[2]
    failed = command(CLAIMS, "web", "--port", port, "--home", home, code=1)
    assert f"Cannot use port {port}" in failed.stderr
