"""Take the README's picture from the real page: python docs/draw_page.py [FILE]

It needs the dev extra, and Chromium on PATH.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

ROOT = Path(__file__).parent.parent
sys.path[:0] = map(str, [ROOT, ROOT / "tests", ROOT / "tests/web"])


def draw(file):
    """Write the picture, and return the text that is in it."""
    from page_support import chromium, web

    import coffee_agent

    with TemporaryDirectory() as home, web(coffee_agent.__file__, home) as site:
        with coffee_agent.MACHINE.open(home) as gate:
            gate.step("take_order", {"item": "latte"})
            gate.step("add_modifier", {"modifier": "oat_milk"})
            gate.step("fulfill")
        with chromium() as browser:
            page = browser.new_page(
                viewport={"width": 1200, "height": 640}, device_scale_factor=1.5
            )
            page.goto(site.link)
            page.get_by_role("link", name="Live").click()
            page.wait_for_selector("svg")
            page.mouse.move(0, 0)
            text = page.inner_text("body")
            page.screenshot(path=file)
            return text


if __name__ == "__main__":
    draw(sys.argv[1] if sys.argv[1:] else ROOT / "docs/page.png")
