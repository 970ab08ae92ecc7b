"""The graph as SVG, in rows from the start down: Sugiyama's method, at its simplest."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import accumulate, pairwise

from dict_machine.machine import Machine
from dict_machine.web.markup import GRAPH_STYLE, Html, tag
from ledger import START

Edge = tuple[str, str]
Spot = str | tuple[str, int, int]  # An action; or a lane, in which edges to one action cross a row.
MAX_IN_A_ROW, ROW_GAP, SPOT_GAP, LOOP_WIDTH = 4, 36, 26, 36
BADGES = {"done": "✓", "now": "●", "next": "→", "refused": "✕", "waiting": "…", "in_doubt": "?"}


def rows_of_actions(machine: Machine) -> dict[str, int]:
    """Each action stands below all that lead to it, except by an edge that closes a cycle."""
    seen = {START}

    def finishing_order(action: str) -> Iterator[str]:
        for target in machine.edges[action]:
            if target not in seen:
                seen.add(target)
                yield from finishing_order(target)
        yield action

    rows: dict[str, int] = {}
    for action in [*reversed(list(finishing_order(START))), *machine.free_reads]:
        above = [rows[source] for source in rows if action in machine.edges.get(source, ())]
        row = max(above, default=-1) + 1
        while list(rows.values()).count(row) == MAX_IN_A_ROW:
            row += 1
        rows[action] = row
    return rows


def action_note(machine: Machine, action: str) -> str:
    guards = (targets.get(action) for targets in machine.edges.values())
    notes = [f"if {guard.__name__}" for guard in guards if guard]
    if action in machine.approvals:
        notes.append("needs approval" if machine.approvals[action] is True else "may need approval")
    if action in machine.free_reads:
        notes.append("at any time")
    return ", ".join(dict.fromkeys(notes))


class GraphLayout:
    """Where each action stands, and the spots through which each edge passes."""

    def __init__(self, machine: Machine) -> None:
        self.machine, rows = machine, rows_of_actions(machine)
        self.row: dict[Spot, int] = {name: rows[name] for name in [START, *machine.actions]}
        self.routes: dict[Edge, list[Spot]] = {}
        self.neighbours: dict[Spot, list[Spot]] = defaultdict(list)
        for source, targets in machine.edges.items():
            for target in filter(source.__ne__, targets):
                way = 1 if rows[target] > rows[source] else -1
                lanes = [(target, way, row) for row in range(rows[source] + way, rows[target], way)]
                self.row.update((lane, lane[2]) for lane in lanes)
                self.routes[source, target] = [source, *lanes, target]
                for one, other in pairwise(self.routes[source, target]):
                    self.neighbours[one].append(other)
                    self.neighbours[other].append(one)
        self.width = {spot: self._width_of(spot) for spot in self.row}
        layers = [[s for s in self.row if self.row[s] == n] for n in range(max(rows.values()) + 1)]
        noted = {rows[action] for action in rows if action_note(machine, action)}
        self.heights = [64 if row in noted else 44 for row in range(len(layers))]
        self.tops = list(accumulate((height + ROW_GAP for height in self.heights), initial=0))
        self.x: dict[Spot, float] = {}
        for layer in (layers + layers[::-1]) * 20:
            self._place(layer)

    def _width_of(self, spot: Spot) -> float:
        if not isinstance(spot, str):
            return 0
        letters = len(spot) + sum(letter > "\u2e7f" for letter in spot)  # Chinese is twice as wide.
        return max(letters * 14.5, len(action_note(self.machine, spot)) * 10.3) + 44

    def _place(self, layer: list[Spot]) -> None:
        """Move each spot of a row as near to its neighbours as the others leave room for."""
        wanted = {}
        for spot in layer:
            known = [self.x[other] for other in self.neighbours[spot] if other in self.x]
            wanted[spot] = sum(known) / len(known) if known else self.x.get(spot, 0)
        layer.sort(key=wanted.__getitem__)
        offsets = [0.0]
        for left, right in pairwise(layer):
            loop = LOOP_WIDTH * (left in self.machine.edges.get(str(left), ()))
            offsets.append(
                offsets[-1] + (self.width[left] + self.width[right]) / 2 + SPOT_GAP + loop
            )
        shifts = [wanted[spot] - offset for spot, offset in zip(layer, offsets, strict=True)]
        pushed_right, pushed_left = accumulate(shifts, max), list(accumulate(shifts[::-1], min))
        for spot, offset, right_shift in zip(layer, offsets, pushed_right, strict=True):
            self.x[spot] = offset + (right_shift + pushed_left.pop()) / 2

    def _port(self, spot: Spot, other: Spot, way: int) -> tuple[float, float]:
        """Where an edge meets a spot: towards its other end, and aside if it leads back up."""
        reach, row = max(self.width[spot] / 2 - 24, 0), self.row[spot]
        lean = (self.x[other] - self.x[spot]) * 0.3 + 28 * (way < 0)
        y = self.tops[row] + self.heights[row] * (self.row[other] > row)
        return round(self.x[spot] + max(-reach, min(reach, lean))), y

    def edge_paths(self, source: str, target: str) -> tuple[str, str]:
        """The line and the arrowhead, as SVG path data."""
        if source == target:
            x = round(self.x[source] + self.width[source] / 2)
            y = self.tops[self.row[source]] + self.heights[self.row[source]] // 2
            return f"M{x} {y - 12}c42 -14 42 30 12 24", f"M{x + 3} {y + 12}l10 -5v10z"
        way, line = 1 if self.row[target] > self.row[source] else -1, ""
        for one, other in pairwise(self.routes[source, target]):
            (x0, y0), (x1, y1) = self._port(one, other, way), self._port(other, one, way)
            y1 -= 12 * way * (other == target)  # The arrowhead goes here.
            middle = (y0 + y1) / 2
            line += f"{'L' if line else 'M'}{x0} {y0}C{x0} {middle} {x1} {middle} {x1} {y1}"
        return line, f"M{x1 - 5} {y1}h10l-5 {9 * way}z"

    def action_shapes(self, action: str, mark: str) -> Iterator[Html]:
        x, width, row = round(self.x[action]), round(self.width[action]), self.row[action]
        left, top, height = x - width // 2, self.tops[row], self.heights[row]
        y, note = top + height // 2, action_note(self.machine, action)
        is_an_end = action == START or self.machine.edges.get(action) == {}
        yield tag("rect", x=left, y=top, width=width, height=height, rx=22 if is_an_end else 7)
        yield tag("text", "start" if action == START else action, x=x, y=y - 10 * bool(note))
        if note:
            yield tag("text.note", note, x=x, y=y + 16)
        if mark in BADGES:
            yield tag("circle", cx=left, cy=y, r=16)
            yield tag("text.badge", BADGES[mark], x=left, y=y - 1)
        if mark == "now":  # With no script, only the focus can scroll a tall graph to this step.
            yield tag("rect.focus", x=x, y=y, width=1, height=1, tabindex=-1, autofocus="")


layout_of = cache(GraphLayout)


def graph_picture(machine: Machine, marks: Mapping[str | Edge, str], *more: Html) -> Html:
    """`marks` gives an action or an edge the style that it is drawn in, such as "done"."""
    layout, parts = layout_of(machine), list(more)
    edges = [(source, target) for source, targets in machine.edges.items() for target in targets]
    for source, target in sorted(edges, key=marks.__contains__):  # A marked edge lies on top.
        line, head = layout.edge_paths(source, target)
        shaft = tag("path.guarded" if machine.edges[source][target] else "path", d=line)
        parts.append(tag(f"g.{marks.get((source, target), '')}", shaft, tag("path.head", d=head)))
    for action in [START, *machine.actions]:
        mark = marks.get(action, "")
        parts.append(tag(f"g.{mark}", layout.action_shapes(action, mark)))
    left = round(min(x - layout.width[spot] / 2 for spot, x in layout.x.items())) - LOOP_WIDTH
    right = round(max(x + layout.width[spot] / 2 for spot, x in layout.x.items())) + LOOP_WIDTH
    width, height = right - left, layout.tops[-1] - ROW_GAP + 16
    frame = {"viewBox": f"{left} -8 {width} {height}", "width": width, "height": height}
    about = {"role": "img", "aria_label": f"The workflow of {machine.name}"}
    return tag("svg", parts, xmlns="http://www.w3.org/2000/svg", **frame, **about)


def graph_svg(machine: Machine) -> str:
    return graph_picture(machine, {}, tag("style", Html(GRAPH_STYLE)))
