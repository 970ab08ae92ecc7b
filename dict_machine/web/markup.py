"""HTML in which every string is text, unless `tag` made it; and the page's one style sheet."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from dict_machine.text import BLANK, exact
from ledger import printable


class Html(str):
    """Markup of our own. Any other string is escaped as it goes into a tag."""


def as_html(content: object) -> Html:
    if isinstance(content, Html):
        return content
    if isinstance(content, Iterable) and not isinstance(content, str):
        return Html("".join(map(as_html, content)))
    text = BLANK.sub(lambda blank: ascii(blank[0])[1:-1], printable(str(content)))
    return Html(re.sub("[&<>\"']", lambda mark: f"&#{ord(mark[0])};", text))


def tag(selector: str, /, *content: object, **attributes: object) -> Html:
    """tag("p.note", "Hi", aria_label="x") is <p aria-label="x" class="note">Hi</p>."""
    name, *classes = selector.split(".")
    attributes["class"] = " ".join(classes) or None
    given = {key.replace("_", "-"): value for key, value in attributes.items() if value is not None}
    opening = name + "".join(f' {key}="{as_html(value)}"' for key, value in given.items())
    closing = "" if name in ("br", "input", "meta") else f"</{name}>"
    return Html(f"<{opening}>{as_html(content)}{closing}")


def html_table(headings: Iterable[str], rows: Iterable[Html]) -> Html:
    head = tag("tr", (tag("th", heading, scope="col") for heading in headings))
    return tag("table.list", tag("thead", head), tag("tbody", rows))


def html_row(style: str, *cells: object) -> Html:
    return tag(f"tr.{style}", (tag("td", cell) for cell in cells))


def value_lines(value: object) -> Html:
    """A value as JSON, uncut. A cell cannot be forged, so it keeps its lines and its indents."""
    laid_out = {r"\u0020": " ", r"\n": "\\n<br>"}
    text = as_html(exact(value))
    return Html(re.sub(r"\\u0020|\\.", lambda escape: laid_out.get(escape[0], escape[0]), text))


def values_table(title: str, values: Mapping[str, Any]) -> list[Html]:
    rows = [
        tag("tr", tag("th", exact(name)[1:-1], scope="row"), tag("td", value_lines(value)))
        for name, value in values.items()
    ]
    return [tag("h3", title), tag("table.values", rows) if rows else tag("p.dim", "None.")]


# `render --svg` carries this part with it. Each status sets a tone, and a tint to go behind it.
GRAPH_STYLE = """
:root { --paper: #f7f5f1; --card: #fff; --ink: #211d19; --dim: #6b635a; --line: #ddd7ce;
  --blue: #1d55c9; --green: #1a7140; --amber: #8a5700; --red: #bb231b; color-scheme: light dark }
@media (prefers-color-scheme: dark) {
  :root { --paper: #161412; --card: #211e1b; --ink: #f0ebe4; --dim: #a89f94; --line: #3c3732;
    --blue: #8ab4ff; --green: #6fd398; --amber: #f0bb57; --red: #ff9187 } }
* { --tint: color-mix(in srgb, var(--tone) 10%, var(--card)) }
:root { --tone: var(--dim); --mono: ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace }
.done, .ok, .finished, .approved, .lasting, .decided { --tone: var(--green) }
.now, .next, .open, .running { --tone: var(--blue) }
.waiting, .asked { --tone: var(--amber) }
.refused, .in_doubt, .doubt, .damaged { --tone: var(--red) }
svg { background: var(--paper); font: 24px var(--mono); text-anchor: middle }
svg text { fill: var(--ink); dominant-baseline: central }
svg .note { fill: var(--dim); font-size: 17px }
svg rect { fill: var(--card); stroke: var(--tone); stroke-width: 1.5; outline: none }
svg path { fill: none; stroke: var(--tone); stroke-width: 1.5; stroke-linejoin: round }
svg .focus { opacity: 0 }
svg .guarded { stroke-dasharray: 7 6 }
svg .head, svg circle, svg .now rect { fill: var(--tone) }
svg :is(.done, .next, .waiting, .refused, .in_doubt, .running) > * { stroke-width: 3.5 }
svg :is(.done, .waiting, .refused, .in_doubt, .running) rect { fill: var(--tint) }
svg circle { stroke: var(--paper); stroke-width: 3 }
svg .now text, svg .badge { fill: var(--card); font-weight: 700 }
"""
PAGE_STYLE = """
* { box-sizing: border-box }
body { margin: 0; background: var(--paper); color: var(--ink) }
body { font: 1rem/1.5 system-ui, Inter, sans-serif; overflow-wrap: anywhere }
header, nav, form, .bar { display: flex; flex-wrap: wrap; align-items: center; gap: .5rem }
header { padding: .6rem 1.5rem; gap: .3rem 2rem; border-bottom: 1px solid var(--line) }
main { max-width: 68rem; margin: auto; padding: .5rem 1.5rem 2rem }
h1, h2 { margin: 1rem 0 .5rem; line-height: 1.2; letter-spacing: -.01em }
h3, thead { margin: 1.2rem 0 .3rem; color: var(--dim); font-size: .85rem; font-weight: 600 }
p { margin: .5rem 0 }
a { color: var(--blue) }
nav a { padding: .3rem .8rem; border-radius: 1rem; color: inherit; text-decoration: none }
nav a:hover, nav [aria-current] { background: var(--ink); color: var(--paper) }
:focus-visible { outline: 3px solid var(--blue); outline-offset: 2px }
code, .values { font-family: var(--mono); font-size: .92em }
.dim { color: var(--dim) }
.pill { padding: .15em .7em; border-radius: 1em; font-size: .85rem; font-weight: 600 }
.pill { background: var(--tint); color: var(--tone); white-space: nowrap }
.card { margin: 1rem 0; padding: .5rem 1.5rem 1rem; background: var(--card); border-radius: .6rem }
.card { border: 1px solid var(--line); border-left: .4rem solid var(--tone) }
.bar { justify-content: space-between; margin: 1rem 0 }
table { width: 100%; border-collapse: collapse }
th, td { padding: .5rem .7rem; text-align: left; vertical-align: baseline }
tbody tr { border-top: 1px solid var(--line) }
tr.refused, tr.doubt, tr.damaged { background: var(--tint) }
.list th, .list td > a, time { white-space: nowrap }
.values th { width: 25%; color: var(--dim); font-weight: 400 }
.values td { white-space: break-spaces; unicode-bidi: bidi-override }
form { margin: .8rem 0 }
input, textarea, button { padding: .5rem 1rem; border-radius: .4rem; font: inherit }
input, textarea, button { border: 1px solid var(--dim); background: var(--card); color: inherit }
input, textarea { flex: 1 1 14rem; min-width: 0 }
button { font-weight: 600; cursor: pointer }
button.done { border-color: var(--tone); background: var(--tone); color: var(--card) }
button.refused { border-color: var(--tone); color: var(--tone) }
main:has(.live) { max-width: none; padding-bottom: 0 }
.live { display: grid; grid-template-columns: 1fr 1fr; gap: 2rem; align-items: start }
.live svg { display: block; width: 100%; height: calc(100vh - 7rem); min-height: min-content }
.live aside { position: sticky; top: 0; font-size: clamp(1rem, 1.35vw, 1.7rem) }
.live h2 { font-size: 1.5em; color: var(--tone) }
.live .card.refused { background: var(--tint); font-size: 1.35em }
@media (max-width: 50rem) {
  main, header, .card { padding-inline: 1rem }
  .list thead, .focus { display: none }
  .list tr { display: flex; flex-wrap: wrap; gap: .2rem .8rem; padding: .6rem .3rem }
  .list td, .values td, .values th { padding: .1rem }
  .list td:has(code) { flex-basis: 100% }
  .live { display: flex; flex-direction: column-reverse; align-items: stretch; gap: 0 }
  .live aside, .live svg { position: static; height: auto; min-height: 0 } }
"""
