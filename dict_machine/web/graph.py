"""The graph as SVG, in rows from the start down: Sugiyama's method, at its simplest."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cache
from itertools import accumulate, combinations, pairwise

from dict_machine.machine import Machine
from dict_machine.web.markup import GRAPH_STYLE, Html, tag
from ledger import START, digest

Marks = dict[str | tuple[str, str], str]  # The style of an action or an edge, such as "done".
Spot = str | tuple[str, int, int]  # An action; or a lane, in which edges to one action cross a row.
MAX_ROWS, MAX_IN_A_ROW = 12, 4
ROW_GAP, SPOT_GAP, LOOP_WIDTH = 38, 28, 36
BADGES = {"done": "✓", "now": "●", "next": "→", "refused": "✕", "waiting": "…", "in_doubt": "?"}


def assign_rows(machine: Machine) -> dict[str, int]:
    """Each action stands below all that lead to it, except by an edge that closes a cycle."""
    seen = {START}

    def finishing_order(action: str) -> Iterator[str]:
        for target in machine.edges[action]:
            if target not in seen:
                seen.add(target)
                yield from finishing_order(target)
        yield action

    order = [*reversed(list(finishing_order(START))), *machine.free_reads]
    for below in max, min:  # If the graph is then too tall, try below only the highest of them.
        rows: dict[str, int] = {}
        for action in order:
            sources = [rows[source] for source in rows if action in machine.edges.get(source, ())]
            targets = [rows[target] for target in machine.edges.get(action, ()) if target in rows]
            row = below(sources, default=-1) + 1
            while row in sources + targets or list(rows.values()).count(row) == MAX_IN_A_ROW:
                row += 1
            rows[action] = row
        if max(rows.values()) < MAX_ROWS:
            break
    return rows


def action_notes(machine: Machine, action: str) -> list[str]:
    guards = (targets.get(action) for targets in machine.edges.values())
    notes = [f"if {guard.__name__}" for guard in guards if guard]
    if action in machine.approvals:
        notes.append("needs approval" if machine.approvals[action] is True else "may need approval")
    return ["at any time"] if action in machine.free_reads else list(dict.fromkeys(notes))


class GraphLayout:
    """Where each action stands, and the spots through which each edge passes."""

    def __init__(self, machine: Machine) -> None:
        self.machine, rows = machine, assign_rows(machine)
        self.row: dict[Spot, int] = {name: rows[name] for name in [START, *machine.actions]}
        self.width: dict[Spot, float] = defaultdict(float)
        self.heights = [44] * (max(rows.values()) + 1)
        for action, row in rows.items():
            letters = len(action) + sum(c > "\u2e7f" for c in action)  # Chinese is twice as wide.
            notes = action_notes(machine, action)
            self.width[action] = max([letters * 14.5, *(len(note) * 10.3 for note in notes)]) + 48
            self.heights[row] = max(self.heights[row], 44 + 20 * len(notes))
        self.tops = list(accumulate((height + ROW_GAP for height in self.heights), initial=0))
        self.routes: dict[tuple[str, str], list[Spot]] = {}
        self.links: dict[Spot, set[tuple[Spot, int]]] = defaultdict(set)
        for source, targets in machine.edges.items():
            for target in targets:
                way = 1 if rows[target] >= rows[source] else -1  # 1 is down, and -1 is back up.
                lanes = [(target, way, row) for row in range(rows[source] + way, rows[target], way)]
                self.row.update((lane, lane[2]) for lane in lanes)
                self.routes[source, target] = [source, *lanes, target]
                for one, other in pairwise(self.routes[source, target] if source != target else []):
                    self.links[one].add((other, way))
                    self.links[other].add((one, way))
        # Of twelve arrangements, keep the one in which the fewest edges cross.
        self.x = min(map(self._arranged, range(12)), key=self._crossings)

    def _crossings(self, x: Mapping[Spot, float]) -> int:
        gaps: dict[int, list[tuple[float, float]]] = defaultdict(list)  # Each edge's two ends.
        for spot, row in self.row.items():
            gaps[row] += [(x[spot], x[to]) for to, _ in self.links[spot] if self.row[to] > row]
        pairs = (pair for spans in gaps.values() for pair in combinations(spans, 2))
        return sum((a - c) * (b - d) < 0 for (a, b), (c, d) in pairs)

    def _arranged(self, shuffle: int) -> dict[Spot, float]:
        """Sweep down and up the rows, from the author's order or from a shuffle of it."""
        x = {spot: float(int(digest([shuffle, spot], 3), 16)) for spot in self.row if shuffle}
        layers = [[s for s in self.row if self.row[s] == row] for row in range(len(self.heights))]
        for layer in (layers + layers[::-1]) * 8:
            self._place(layer, x)
        return x

    def _place(self, layer: list[Spot], x: dict[Spot, float]) -> None:
        """Move each spot of a row as near to its neighbours as the others leave room for."""
        wanted = {}
        for spot in layer:
            known = sorted(x[other] for other, _ in self.links[spot] if other in x)
            wanted[spot] = sum(known) / (len(known) + 0.05)  # A little nearer to the middle, too.
            if isinstance(spot, tuple):  # A lane goes straight on to the next one.
                target, way, row = spot
                wanted[spot] = x.get((target, way, row + way), wanted[spot])
        layer.sort(key=wanted.__getitem__)
        offsets = [0.0]
        for left, right in pairwise(layer):
            gap = SPOT_GAP + LOOP_WIDTH * ((left, left) in self.routes)
            offsets.append(offsets[-1] + (self.width[left] + self.width[right]) / 2 + gap)
        shifts = [wanted[spot] - offset for spot, offset in zip(layer, offsets, strict=True)]
        # Undo overlaps by pushing right, and again by pushing left, and take the mean of the two.
        pushed_right, pushed_left = accumulate(shifts, max), list(accumulate(shifts[::-1], min))
        for spot, offset, right_shift in zip(layer, offsets, pushed_right, strict=True):
            x[spot] = offset + (right_shift + pushed_left.pop()) / 2

    def _port(self, spot: Spot, other: Spot, way: int) -> tuple[int, int]:
        """Where an edge meets a spot. Those that meet it on one side are spread along that."""
        row, far_row = self.row[spot], self.row[other]
        side = sorted((self.x[to], its) for to, its in self.links[spot] if self.row[to] == far_row)
        place = side.index((self.x[other], way)) - (len(side) - 1) / 2
        x = self.x[spot] + place * min(44, self.width[spot] * 0.7 / len(side))
        return round(x), self.tops[row] + self.heights[row] * (far_row > row)

    def edge_paths(self, source: str, target: str) -> tuple[str, str]:
        """The line and the arrowhead, as SVG path data."""
        if source == target:
            x, y = round(self.x[source] + self.width[source] / 2), self.tops[self.row[source]] + 34
            return f"M{x} {y - 24}c42 -14 42 30 12 24", f"M{x + 3} {y}l10 -5v10z"
        way, line = 1 if self.row[target] > self.row[source] else -1, ""
        for one, other in pairwise(self.routes[source, target]):
            (x0, y0), (x1, y1) = self._port(one, other, way), self._port(other, one, way)
            if other == target:  # Leave room for the arrowhead, and make no tiny bend.
                x1, y1 = x0 if abs(x1 - x0) < 14 else x1, y1 - 12 * way
            middle = (y0 + y1) / 2
            line += f"{'L' if line else 'M'}{x0} {y0}C{x0} {middle} {x1} {middle} {x1} {y1}"
        return line, f"M{x1 - 5} {y1}h10l-5 {10 * way}z"

    def action_shapes(self, action: str, mark: str) -> Iterator[Html]:
        x, width, row = round(self.x[action]), round(self.width[action]), self.row[action]
        left, top, height = x - width // 2, self.tops[row], self.heights[row]
        y, notes = top + height // 2, action_notes(self.machine, action)
        is_an_end = action == START or self.machine.edges.get(action) == {}
        yield tag("rect", x=left, y=top, width=width, height=height, rx=22 if is_an_end else 7)
        yield tag("text", "start" if action == START else action, x=x, y=y - 10 * len(notes))
        for line, note in enumerate(notes):
            yield tag("text.note", note, x=x, y=y - 10 * len(notes) + 20 * line + 25)
        if mark in BADGES:
            yield tag("circle", cx=left, cy=y, r=15)
            yield tag("text.badge", BADGES[mark], x=left, y=y - 1)
        if mark == "now":  # With no script, only the focus can scroll a tall graph to this step.
            yield tag("rect.focus", x=x, y=y, width=1, height=1, tabindex=-1, autofocus="")


cached_layout = cache(GraphLayout)


def graph_picture(machine: Machine, marks: Marks, *more: Html) -> Html:
    layout, parts = cached_layout(machine), list(more)
    for edge in sorted(layout.routes, key=marks.__contains__):  # A marked edge lies on top.
        line, head = layout.edge_paths(*edge)
        shaft = tag("path.guarded" if machine.edges[edge[0]][edge[1]] else "path", d=line)
        parts.append(tag(f"g.{marks.get(edge, 'plain')}", shaft, tag("path.head", d=head)))
    for action in [START, *machine.actions]:
        mark = marks.get(action, "plain")
        parts.append(tag(f"g.{mark}", layout.action_shapes(action, mark)))
    left = round(min(x - layout.width[spot] / 2 for spot, x in layout.x.items())) - LOOP_WIDTH
    right = round(max(x + layout.width[spot] / 2 for spot, x in layout.x.items())) + LOOP_WIDTH
    width, height = right - left, layout.tops[-1] - ROW_GAP + 16
    frame = {"viewBox": f"{left} -8 {width} {height}", "width": width, "height": height}
    about = {"role": "img", "aria_label": f"The workflow of {machine.name}"}
    return tag("svg", parts, xmlns="http://www.w3.org/2000/svg", **frame, **about)


def graph_svg(machine: Machine) -> str:
    return graph_picture(machine, {}, tag("style", Html(GRAPH_STYLE)))
