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
    if not isinstance(content, str) and isinstance(content, Iterable):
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


def page_link(view: str, text: object, is_current: bool = False, /, **query: object) -> Html:
    from urllib.parse import urlencode

    address = f"{view}?{urlencode(query)}" if query else view
    return tag("a", text, href=address, aria_current="true" if is_current else None)


def pill(status: str) -> Html:
    return tag(f"span.pill.{status.lower()}", status.lower().replace("_", " "))


def card(style: str, title: str, *paragraphs: object) -> Html:
    lines = (tag("p", paragraph) for paragraph in paragraphs if paragraph)
    return tag(f"section.card.{style}", tag("h2", title), lines)


def html_table(headings: Iterable[str], rows: Iterable[Iterable[object]]) -> Html:
    head = tag("tr", (tag("th", heading, scope="col") for heading in headings))
    body = (tag("tr", (tag("td", cell) for cell in row)) for row in rows)
    return tag("table.list", tag("thead", head), tag("tbody", body))


def value_lines(value: object) -> Html:
    """A value as JSON, uncut. It keeps its lines and indents, which cannot fake another cell."""
    laid_out = {r"\u0020": " ", r"\n": "\\n<br>"}
    text = as_html(exact(value))
    return Html(re.sub(r"\\u0020|\\.", lambda escape: laid_out.get(escape[0], escape[0]), text))


def values_table(title: str, values: Mapping[str, Any]) -> list[Html]:
    rows = [
        tag("tr", tag("th", exact(name)[1:-1], scope="row"), tag("td", value_lines(value)))
        for name, value in values.items()
    ]
    return [tag("h3", title), tag("table.values", rows)] if rows else []


# `render --svg` carries this part with it. Each status sets a tone, and a tint to go behind it.
GRAPH_STYLE = """
:root { --paper: #f7f5f1; --card: #fff; --ink: #211d19; --dim: #6b635a; --line: #ddd7ce;
  --blue: #1d55c9; --green: #1a7140; --amber: #8a5700; --red: #bb231b; color-scheme: light dark;
  --mono: ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace }
@media (prefers-color-scheme: dark) {
  :root { --paper: #161412; --card: #211e1b; --ink: #f0ebe4; --dim: #a89f94; --line: #3c3732;
    --blue: #8ab4ff; --green: #6fd398; --amber: #f0bb57; --red: #ff9187 } }
* { --tint: color-mix(in srgb, var(--tone) 10%, var(--card)); box-sizing: border-box }
:root, .pill { --tone: var(--dim) }
.done, .ok, .finished, .approved, .lasting { --tone: var(--green) }
.now, .next, .open, .running, .settled { --tone: var(--blue) }
.waiting, .asked { --tone: var(--amber) }
.refused, .rejected, .in_doubt, .doubt, .damaged { --tone: var(--red) }
svg { background: var(--paper); font: 24px var(--mono); text-anchor: middle }
svg g > * { stroke: var(--tone); stroke-width: 1.5; vector-effect: non-scaling-stroke; fill: none }
svg g:not(.plain) > * { stroke-width: 4; stroke-linejoin: round }
svg g rect { fill: var(--card) }
svg :is(.done, .waiting, .refused, .in_doubt) rect { fill: var(--tint) }
svg .head, svg g circle, svg .now rect { fill: var(--tone) }
svg g text { fill: var(--ink); stroke: none; dominant-baseline: central }
svg .note { fill: var(--dim); font-size: 17px }
svg .now text, svg .badge { fill: var(--card); font-weight: 700 }
svg .guarded { stroke-dasharray: 8 8 }
svg .focus { opacity: 0; outline: none; scroll-margin: 8rem }
"""
PAGE_STYLE = """
body { margin: 0; background: var(--paper); color: var(--ink); overflow-wrap: anywhere;
  font: 1rem/1.5 Inter, system-ui, sans-serif }
header, nav, form, .bar { display: flex; flex-wrap: wrap; align-items: center; gap: .3rem .6rem }
header { padding: .6rem 1.5rem; column-gap: 2rem; border-bottom: 1px solid var(--line) }
main { max-width: 72rem; margin: auto; padding: .5rem 1.5rem }
h1, h2 { margin: .8rem 0 .6rem; line-height: 1.2; letter-spacing: -.01em }
h3, thead { margin: 1rem 0 .3rem; color: var(--dim); font-size: .85rem; font-weight: 600 }
p, form, main nav { margin: .6rem 0 }
a { color: var(--blue) }
nav a { padding: .25rem .7rem; border-radius: 1rem; color: inherit; text-decoration: none }
nav a:hover, nav [aria-current] { background: var(--ink); color: var(--paper) }
:focus-visible { outline: 3px solid var(--blue); outline-offset: 2px }
code, .values { font-family: var(--mono); font-size: .92em }
.dim, .legend, .values th { color: var(--dim); font-weight: 400 }
.pill { padding: .15em .7em; border-radius: 1em; background: var(--tint); color: var(--tone);
  font-size: max(.85rem, .6em); font-weight: 600 }
.card { margin: 1rem 0; padding: .5rem 1.5rem .8rem; background: var(--card); border-radius: .6rem;
  border: 1px solid var(--line); border-left: .4rem solid var(--tone) }
table { width: 100%; border-collapse: collapse }
th, td { padding: .45rem .7rem; text-align: left; vertical-align: baseline }
tbody tr { border-top: 1px solid var(--line) }
tr:has(.refused, .doubt, .damaged) { --tone: var(--red); background: var(--tint) }
.list th, .pill, time, .list td > a { white-space: nowrap }
.values th, .list td:has(code) { width: 30% }
.card .values:first-of-type td { font-size: 1.1rem; font-weight: 700 }
aside .list td:has(code) { width: 100% }
.values td, .legend { white-space: break-spaces }
input, textarea, button { padding: .5rem 1rem; border: 1px solid var(--dim); border-radius: .4rem;
  background: var(--card); color: inherit; font: inherit }
input, textarea, small { flex: 1 1 13rem; min-width: 0 }
button { min-width: 7rem; font-weight: 600; cursor: pointer }
button[value=approve] { border-color: var(--green); background: var(--green); color: var(--card) }
button[value=reject] { border-color: var(--red); color: var(--red) }
nav .pill { margin-left: .4rem }
.bar > :last-child { margin-left: auto }
main:has(.live) { max-width: none }
.live { display: grid; grid-template-columns: 1fr 1fr; gap: 2rem; align-items: start;
  font-size: clamp(1rem, 1.35vw, 1.7rem) }
.live svg { display: block; margin: auto; width: auto; max-width: 100%;
  height: calc(100vh - 7.4rem); min-height: min-content }
.live div:has(svg) { max-height: calc(100vh - 4.5rem); overflow: auto }
.live h2 { font-size: 1.6em; color: var(--tone) }
.live .card.refused { background: var(--tint); font-size: 1.4em }
.live .refused code { font-size: 1.2em; font-weight: 700 }
.legend { text-align: center; font-size: min(1rem, 3.2vw) }
@media (max-width: 50rem) {
  main, header, .card { padding-inline: 1rem }
  nav { gap: 0; font-size: .8rem }
  nav a { padding-inline: .5rem }
  .list thead, .focus { display: none }
  .list tr { display: flex; flex-wrap: wrap; gap: .1rem .7rem; padding: .5rem .3rem }
  .list td, .values td, .values th { padding: .15rem }
  main .list tr td:has(code) { width: auto }
  .list td:has(code):not(:last-child) { flex-basis: 100% }
  .live { display: flex; flex-direction: column-reverse; align-items: stretch; gap: 1rem }
  .live div:has(svg), .live svg { width: 100%; height: auto; min-height: 0; max-height: none } }
"""
