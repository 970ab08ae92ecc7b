"""Draw the README's picture from what `play` really prints: python docs/draw_refusal.py"""

import subprocess
import sys
from html import escape
from pathlib import Path
from tempfile import TemporaryDirectory
from textwrap import wrap

HERE = Path(__file__).parent
TYPED = "take_order latte\nfulfill\npay 5\n"
COLOURS = {">": "#f0f0f0", "ok,": "#7ee787", "REFUSED": "#ff7b72", "next:": "#a0a8b4"}
COLUMNS, COLUMN_WIDTH, LINE_HEIGHT, MARGIN = 80, 8.5, 20, 16


def played():
    """The lines from the first prompt up to the last reply."""
    with TemporaryDirectory() as home:
        words = [sys.executable, HERE.parent / "coffee_agent.py", "play", "--home", home]
        lines = subprocess.check_output(words, input=TYPED, text=True).splitlines()
    prompts = [number for number, line in enumerate(lines) if line.startswith(">")]
    return lines[prompts[0] : prompts[-1]]


def picture():
    rows = [
        (part, COLOURS[line.split()[0]])
        for line in played()
        for part in wrap(line, COLUMNS, subsequent_indent="    ")
    ]
    size = f'width="{COLUMNS * COLUMN_WIDTH + 2 * MARGIN:.0f}"'
    size += f' height="{len(rows) * LINE_HEIGHT + 2 * MARGIN}"'
    texts = [
        f'<text x="{MARGIN}" y="{MARGIN + 15 + number * LINE_HEIGHT}" fill="{colour}"'
        f' xml:space="preserve">{escape(text, quote=False)}</text>'
        for number, (text, colour) in enumerate(rows)
    ]
    font = 'font-family="Menlo, Consolas, monospace" font-size="14"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>'
    return "\n".join([opening, f'<rect {size} rx="8" fill="#161b22"/>', *texts, "</svg>\n"])


if __name__ == "__main__":
    (HERE / "refusal.svg").write_text(picture(), encoding="utf-8")
