"""Where to draw the layers of a graph: in rows from the top down, with each edge passing between the boxes.

An edge that skips rows takes a narrow lane in each of them, and edges from one layer share their lanes. The rows are
then swept down and up; each box or lane moves as near to its neighbours as the others in its row allow.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

BOX_WIDTH = 216
_LANE_WIDTH, _GAP = 0, 20
# A lane gives way to a box, which keeps a chain of layers straight beside its shortcuts.
_LANE_WEIGHT = 0.001
# A longer edge, such as an attention mask's to each block, gets no lanes. That also keeps the work linear.
_LONGEST_EDGE = 40


@dataclass(frozen=True)
class Edge:
    source: int
    target: int
    #: Its x in each row that it skips; None if it is too long to route.
    lanes: list[int] | None


@dataclass(frozen=True)
class Layout:
    rows: list[int]
    #: The centre of each box. The leftmost thing drawn starts at 0.
    xs: list[int]
    edges: list[Edge]
    width: int


@dataclass(eq=False)
class _Slot:
    width: int
    weight: float
    x: float = 0
    above: list[_Slot] = field(default_factory=list)
    below: list[_Slot] = field(default_factory=list)


def arrange(sources: Sequence[Sequence[int]]) -> Layout:
    """`sources` has the layers that each layer reads, all of which come before it."""
    rows = _rows(sources)
    boxes = [_Slot(BOX_WIDTH, 1) for _ in sources]
    grid: list[list[_Slot]] = [[] for _ in range(max(rows, default=-1) + 1)]
    for box, row in zip(boxes, rows, strict=True):
        grid[row].append(box)
    trunks = [[box] for box in boxes]  # each box, and then its lanes in the rows below it
    spans = [(source, target, rows[target] - rows[source]) for target, read in enumerate(sources) for source in read]
    for source, target, span in spans:
        if span <= _LONGEST_EDGE:
            trunk = trunks[source]
            while len(trunk) < span:
                grid[rows[source] + len(trunk)].append(lane := _Slot(_LANE_WIDTH, _LANE_WEIGHT))
                _join(trunk[-1], lane)
                trunk.append(lane)
            _join(trunk[span - 1], boxes[target])
    for downwards in (True, False, True, False, True):
        for slots in grid if downwards else reversed(grid):
            if len(slots) > 1:  # a box alone in its row stays on the axis, or repeated blocks would drift aside
                _place_row(slots, {slot: _centre(slot.above if downwards else slot.below, slot.x) for slot in slots})
    left = min((slots[0].x - slots[0].width / 2 for slots in grid), default=0)
    right = max((slots[-1].x + slots[-1].width / 2 for slots in grid), default=0)
    xs = [[round(slot.x - left) for slot in trunk] for trunk in trunks]
    edges = [
        Edge(source, target, xs[source][1:span] if span <= _LONGEST_EDGE else None) for source, target, span in spans
    ]
    return Layout(rows, [trunk[0] for trunk in xs], edges, round(right - left))


def _rows(sources: Sequence[Sequence[int]]) -> list[int]:
    """A layer that nothing reads is as high as it can be. Every other layer is just above its first reader."""
    rows: list[int] = []
    for read in sources:
        rows.append(max((rows[source] + 1 for source in read), default=0))
    lowest: dict[int, int] = {}
    for layer in reversed(range(len(sources))):
        rows[layer] = lowest.get(layer, rows[layer])
        for source in sources[layer]:
            lowest[source] = min(lowest.get(source, rows[layer]), rows[layer] - 1)
    return rows


def _join(upper: _Slot, lower: _Slot) -> None:
    upper.below.append(lower)
    lower.above.append(upper)


def _centre(slots: Sequence[_Slot], default: float) -> float:
    return sum(slot.x * slot.weight for slot in slots) / sum(slot.weight for slot in slots) if slots else default


def _place_row(slots: list[_Slot], wanted: dict[_Slot, float]) -> None:
    """Order a row by the `wanted` places, and come nearest to them by weighted least squares with no overlap.

    With the width of the earlier slots subtracted from each place, no overlap means that the places do not decrease.
    That is isotonic regression, solved by pooling adjacent violators.
    """
    slots.sort(key=lambda slot: round(wanted[slot]))
    offsets, room = [], 0.0
    pools: list[tuple[float, float, int]] = []  # the place, the weight and the number of slots
    for slot in slots:
        offsets.append(room + slot.width / 2)
        room += slot.width + _GAP
        place, weight, count = wanted[slot] - offsets[-1], slot.weight, 1
        while pools and pools[-1][0] > place:
            other_place, other_weight, other_count = pools.pop()
            place = (place * weight + other_place * other_weight) / (weight + other_weight)
            weight += other_weight
            count += other_count
        pools.append((place, weight, count))
    places = (place for place, _, count in pools for _ in range(count))
    for slot, offset, place in zip(slots, offsets, places, strict=True):
        slot.x = place + offset
