"""The range of each tensor: what the samples reach, and how much of that to keep."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mnnconv.errors import UsageError
from mnnconv.ir import Graph, Op, Value, named, ops
from mnnconv.quantize.inference import Runner
from mnnconv.quantize.placement import Placement, Readers, readers_of
from mnnconv.quantize.settings import Quantization
from mnnconv.schema.int8.activations import within_table
from mnnconv.schema.int8.grid import Grid

Range = tuple[float, float]

_BINS = 2048
_COUNTED = 1 << 16  # elements of one tensor in one sample
_PERCENTILE = 99.999
_SHARES = np.geomspace(1, 1 / 16, 65)  # of a side of the full range, to try
_NARROWEST = 1e-6
# Parts of a concatenation share a grid, and so stay int8 through it, unless that makes one's steps this much coarser.
_MAX_COARSENING = 3.0
# Beyond these, a function is constant to well within a step, so its argument needs no more range.
_SATURATION: Mapping[Op, ops.Clip] = {
    ops.Unary("sigmoid"): ops.Clip(-8.0, 8.0),
    ops.Unary("tanh"): ops.Clip(-4.0, 4.0),
    ops.Unary("hardswish"): ops.Clip(-3.0, np.inf),
    ops.Unary("silu"): ops.Clip(-10.0, np.inf),
    ops.Unary("gelu"): ops.Clip(-4.0, np.inf),
    ops.Unary("gelu_tanh"): ops.Clip(-4.0, np.inf),
}


@dataclass
class Histogram:
    """Counts between `low` and `high`, which enclose 0. Zeros are left out: every grid has them exactly."""

    low: float
    high: float
    counts: np.ndarray

    def count(self, array: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """What `array` adds to the counts."""
        values = array.reshape(-1)
        if values.size > _COUNTED:
            values = values[rng.integers(values.size, size=_COUNTED)]
        bins = (values[values != 0].clip(self.low, self.high) - self.low) * (_BINS / (self.high - self.low))
        return np.bincount(np.minimum(bins.astype(np.intp), _BINS - 1), minlength=_BINS)

    @property
    def centres(self) -> np.ndarray:
        return self.low + (np.arange(_BINS) + 0.5) * ((self.high - self.low) / _BINS)


def choose(graph: Graph, tensors: Sequence[Value], runner: Runner, settings: Quantization) -> dict[Value, Range]:
    readers = readers_of(graph)
    watched = [_as_needed(x, readers) for x in tensors]
    full = dict(zip(tensors, _extremes(graph, watched, runner), strict=True))
    if settings.method == "minmax":
        return full
    histograms = {x: Histogram(*full[x], np.zeros(_BINS)) for x in tensors}

    def count(number: int, arrays: list[np.ndarray]) -> list[np.ndarray]:
        rng = np.random.default_rng(number)
        return [histograms[x].count(array, rng) for x, array in zip(tensors, arrays, strict=True)]

    for counts in runner.summaries(graph, watched, count, "Counting values"):
        for x, more in zip(tensors, counts, strict=True):
            histograms[x].counts += more
    # The model's own inputs are kept whole: what a camera saturates is no outlier.
    return {x: full[x] if _is_input(x) else METHODS[settings.method](histograms[x]) for x in tensors}


def _is_input(x: Value) -> bool:
    return x.node is None or (isinstance(x.op, ops.Transpose | ops.Cast) and _is_input(x.inputs[0]))


def _as_needed(x: Value, readers: Readers) -> Value:
    """`x` without the extremes that its only reader cannot tell apart.

    In relu(x + b), any x below -b gives the same, and residual branches reach much further down than that.
    """
    if len(readers[x]) != 1 or (reader := readers[x][0]) is None or x.node is None:
        return x
    with named(x.node.name):
        if reader.op in _SATURATION:
            return _SATURATION[reader.op](x)
        if reader.op == ops.Binary("add") and [after and after.op for after in readers[reader.output]] == [ops.RELU]:
            other = reader.inputs[reader.inputs[0] is x]
            if other.shape == x.shape and getattr(x.op, "act", x.op) not in (ops.RELU, ops.RELU6):
                return ops.Binary("max")(x, -ops.RELU(other))
    return x


def _extremes(graph: Graph, tensors: Sequence[Value], runner: Runner) -> list[Range]:
    lows, highs = np.zeros(len(tensors)), np.full(len(tensors), _NARROWEST)

    def ends(_: int, arrays: list[np.ndarray]) -> tuple[list[float], list[float]]:
        return [array.min(initial=0) for array in arrays], [array.max(initial=0) for array in arrays]

    for least, most in runner.summaries(graph, tensors, ends, "Measuring ranges"):
        lows, highs = np.minimum(lows, least), np.maximum(highs, most)
    for x, finite in zip(tensors, np.isfinite(highs - lows), strict=True):
        if not finite:
            name = x.node.name if x.node else x.name
            raise UsageError(f"{name!r} gives NaN or infinity on this data; check its preprocessing, or skip the layer")
    return list(zip(lows.tolist(), highs.tolist(), strict=True))


def percentile(histogram: Histogram) -> Range:
    shares = np.cumsum(histogram.counts) / max(histogram.counts.sum(), 1)
    first, last = np.searchsorted(shares, [1 - _PERCENTILE / 100, _PERCENTILE / 100]).tolist()
    width = (histogram.high - histogram.low) / _BINS
    return min(histogram.low + first * width, 0), max(histogram.low + min(last + 1, _BINS) * width, _NARROWEST)


def least_squares(histogram: Histogram) -> Range:
    """The least squared error: step^2 / 12 for what is inside, and the distance to the end for what is clipped."""
    counts, centres = histogram.counts, histogram.centres

    def cost(low: float, high: float) -> float:
        clipped = centres - centres.clip(low, high)
        return float(counts @ (clipped**2 + (clipped == 0) * ((high - low) / 255) ** 2 / 12))

    return _search(histogram, cost)


def least_divergence(histogram: Histogram) -> Range:
    """The least Kullback-Leibler divergence between the clipped values and their spread over 256 levels."""
    counts, centres = histogram.counts, histogram.centres

    def cost(low: float, high: float) -> float:
        first, last = np.searchsorted(centres, [low, high])
        if last - first < 256:
            return np.inf
        inside = counts[first:last]
        clipped = inside.copy()
        clipped[[0, -1]] += counts[:first].sum(), counts[last:].sum()
        level, used = np.arange(len(inside)) * 256 // len(inside), clipped > 0
        spread = np.bincount(level, inside)[level][used] / np.bincount(level, used)[level][used]
        p, q = clipped[used] / max(counts.sum(), 1), np.maximum(spread, 1e-3) / max(inside.sum(), 1)
        return float(p @ np.log(p / q))

    return _search(histogram, cost)


def _search(histogram: Histogram, cost: Callable[[float, float], float]) -> Range:
    """Each end in turn. Ties go to the wider range."""
    low, high = histogram.low, histogram.high
    for _ in range(2 if low else 1):
        high = min(histogram.high * _SHARES, key=lambda end: cost(low, end))
        low = min(histogram.low * _SHARES, key=lambda end: cost(end, high)) if low else low
    return float(low), float(high)


METHODS: Mapping[str, Callable[[Histogram], Range]] = {
    "mse": least_squares,
    "percentile": percentile,
    "kl": least_divergence,
}


def grids(graph: Graph, placement: Placement, ranges: Mapping[Value, Range], limit: int | None) -> dict[Value, Grid]:
    """A grid for each rounded tensor. With a `limit`, they are symmetric and end there."""
    sharing = {x: [x] for x in placement.rounded}
    joins = [node for node in graph.nodes if isinstance(node.op, ops.Concat)]
    sources = dict(placement.held)
    for node in joins:
        if all(x in sources for x in node.inputs):
            parts = [sources[x] for x in node.inputs] + [node.output] * (node.output in sharing)
            members = list(dict.fromkeys(member for part in parts for member in sharing[part]))
            low, high = _union([ranges[x] for x in members])
            if all(high - low <= _MAX_COARSENING * (ranges[x][1] - ranges[x][0]) for x in members):
                sharing |= dict.fromkeys(members, members)
                sources[node.output] = parts[0]
    found = {x: _grid(*_union([ranges[member] for member in members]), limit) for x, members in sharing.items()}
    looked_up = (node.inputs[0] for node in placement.results if isinstance(node.op, ops.Unary))
    return found | {x: within_table(found[x]) for x in looked_up}


def _union(ranges: Sequence[Range]) -> Range:
    return min(low for low, _ in ranges), max(high for _, high in ranges)


def _grid(low: float, high: float, limit: int | None) -> Grid:
    if limit:
        return Grid(float(np.float32(max(-low, high) / limit)), 0, -limit, limit)
    scale = float(np.float32((high - low) / 255))
    return Grid(scale, -128 + round(-low / scale))
