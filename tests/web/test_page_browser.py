"""The page in a real, headless Chromium."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import claims_agent
import pytest
from claims_support import CLAIMS, ask_to_pay, leave_in_doubt
from page_support import chromium, web
from support import COFFEE, ERAS, ORDER, ROOT, bodies, serve, walk

pytestmark = pytest.mark.browser
REFUNDS = ROOT / "examples/refund_agent.py"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def visit(browser, home):
    """Start an agent's page, and open its link in a new browser profile."""

    @contextmanager
    def opened(file, width=1920, height=1080):
        size = {"width": width, "height": height}
        with web(file, home) as site, closing(browser.new_context(viewport=size)) as profile:
            page = profile.new_page()
            page.goto(site.link)
            page.wait_for_selector("nav")
            yield page

    return opened


def button(page, name):
    return page.get_by_role("button", name=name, exact=True)


def heading(page, name):
    return page.get_by_role("heading", name=name)


@pytest.mark.parametrize("era", ERAS)
def test_a_waiting_call_finishes_by_itself_once_it_is_approved_on_the_page(visit, home, era):
    with (
        ThreadPoolExecutor() as pool,
        serve(REFUNDS, home, era, "--wait", "100") as agent,
        visit(REFUNDS) as page,
    ):
        session = agent.step("look_up", {"order_id": "A-2"})["session"]
        inputs = {"order_id": "A-2", "amount": 250}
        call = pool.submit(agent.step, "refund", inputs, session=session)
        button(page, "Approve").wait_for()  # The empty page has reloaded by itself.
        assert page.title() == "(1) refund-agent"
        assert not call.done() and not (home / "bank.log").exists()
        button(page, "Approve").click()
        assert call.result(60)["state"]["stage"] == "refunded"
        heading(page, "Approved by").wait_for()
        page.reload()
        assert "it was done" in page.inner_text("main") and page.title() == "refund-agent"
    assert (home / "bank.log").read_text().count("paid 250.00") == 1


def test_enter_in_the_box_rejects_and_the_waiting_call_hears_why(visit, home):
    with (
        ThreadPoolExecutor() as pool,
        serve(REFUNDS, home, ERAS[1], "--wait", "100") as agent,
        visit(REFUNDS) as page,
    ):
        session = agent.step("look_up", {"order_id": "A-2"})["session"]
        call = pool.submit(
            agent.step, "refund", {"order_id": "A-2", "amount": 250}, session=session
        )
        button(page, "Approve").wait_for()
        page.keyboard.press("Enter")  # Nothing has the focus, so this does nothing.
        page.get_by_label("Reason").fill("Zu viel für A-2")
        page.keyboard.press("Enter")
        assert call.result(60)["reason"] == "Zu viel für A-2"
    assert "approval" not in [entry.get("phase") for entry in bodies(home)]


def test_a_doubt_is_settled_with_the_keyboard_alone(visit, claims):
    leave_in_doubt(claims)
    with visit(CLAIMS) as page:
        for _ in range(30):
            page.keyboard.press("Tab")
            if page.evaluate("document.activeElement.innerText") == "Happened":
                break
        page.keyboard.press("Space")
        heading(page, "Settled by").wait_for()
    assert "error" not in claims.step("close")


def test_the_link_leaves_the_address_bar_and_no_other_browser_gets_in(browser, home, tmp_path):
    with web(CLAIMS, home) as site, closing(browser.new_page()) as page:
        (tmp_path / "mail.html").write_text(f'<a href="{site.link}">Open</a>')
        page.goto((tmp_path / "mail.html").as_uri())  # From there, it is another site's link.
        page.click("a")
        heading(page, "Needs you").wait_for()
        assert site.link[-32:] not in page.url and page.evaluate("document.cookie") == ""
        with closing(browser.new_page()) as other:
            assert [other.goto(url).status for url in (site.link, page.url)] == [403, 403]


def test_a_page_on_another_port_can_neither_read_nor_decide(visit, claims, home):
    ask_to_pay(claims)
    before, heard = bodies(home), []
    with visit(CLAIMS) as page:
        ours, form = page.url, page.locator("form").first.inner_html()  # Even with the token.

        class Neighbour(BaseHTTPRequestHandler):
            def do_GET(self):
                heard.append(str(self.headers))
                self.send_response(200)
                self.send_header("Content-Type", "text/html")
                self.end_headers()
                html = f'<iframe src="{ours}"></iframe><form method=post action="{ours}decide">'
                self.wfile.write(f"{html}{form}</form>".encode())

        with ThreadingHTTPServer(("127.0.0.1", 0), Neighbour) as neighbour:
            threading.Thread(target=neighbour.serve_forever, daemon=True).start()
            page.evaluate(f"location = 'http://127.0.0.1:{neighbour.server_port}/'")
            page.wait_for_url(f"**:{neighbour.server_port}/")
            neighbour.shutdown()
        assert "page=" not in heard[0] and "Referer" not in heard[0]
        assert "pay_out" not in page.frames[1].content()
        assert page.evaluate("url => fetch(url).then(() => 'read', () => 'no')", ours) == "no"
        button(page, "Approve").click()
        heading(page, "did not come from this page").wait_for()
    assert bodies(home) == before


def test_the_live_view_keeps_up_until_it_is_paused(visit, coffee):
    walk(coffee, ORDER[:1])
    with visit(COFFEE) as page:
        page.get_by_role("link", name="Live").click()
        page.wait_for_selector("svg .now")
        coffee.step("fulfill")
        heading(page, "Refused").wait_for()
        page.get_by_role("link", name="Pause").click()
        page.get_by_role("link", name="Resume").wait_for()
        coffee.step("cancel")
        page.wait_for_timeout(3000)
        assert page.text_content("svg .now text") == "take_order"


LABEL_PIXELS = """() => [...document.querySelectorAll('svg text:not([class])')].map(
    text => parseFloat(getComputedStyle(text).fontSize) * text.getScreenCTM().a)"""
LABELS_FIT = """() => [...document.querySelectorAll('svg text:not(.badge)')].every(
    text => text.getBBox().width < text.parentNode.firstChild.getBBox().width)"""


def test_twenty_actions_fill_half_a_projector_with_large_labels(visit, claims):
    walk(claims, [(action, {}) for action in claims_agent.TO_THE_OFFER])
    with visit(CLAIMS) as page:
        page.goto(page.url.partition("?")[0] + "live?paused=1")
        box = page.locator("svg").bounding_box()
        assert box["width"] > 0.42 * 1920 and 0 < box["y"] < box["y"] + box["height"] < 1080
        sizes = page.evaluate(LABEL_PIXELS)
        assert len(sizes) == 21 and min(sizes) >= 24 and page.evaluate(LABELS_FIT)


def test_a_graph_that_is_too_tall_keeps_the_current_step_in_view(visit, claims):
    from playwright.sync_api import expect

    with visit(CLAIMS, 1920, 500) as page:
        page.get_by_role("link", name="Live").click()
        page.wait_for_selector("svg")
        ask_to_pay(claims)
        expect(page.locator("svg .now", has_text="accept")).to_be_in_viewport(timeout=30_000)


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_every_view_is_styled_and_fits_a_narrow_window(visit, claims, scheme):
    leave_in_doubt(claims)
    seq = ask_to_pay(claims, "x" * 500, "y" * 500)
    claims.step("z" * 500)
    with visit(CLAIMS, 360, 700) as page:
        complaints, base = [], page.url
        page.on("console", lambda message: complaints.append(message.text))
        page.emulate_media(color_scheme=scheme)
        views = "", "live?paused=1", "sessions", "decisions", "verify", f"entry?seq={seq}"
        for view in [*views, f"session?id={claims.current}"]:
            page.goto(base + view)
            assert page.evaluate("document.documentElement.scrollWidth") == 360, view
            red = page.evaluate("getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0]")
            assert int(red) > 200 if scheme == "light" else 0 < int(red) < 50
        assert not complaints
