"""What a layer's weights meet: rows of its inputs, one for each position, and the statistics of those rows."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from mnnconv.data.samples import Sample
from mnnconv.errors import UsageError
from mnnconv.ir import F32, Graph, Node, ShapeError, ops
from mnnconv.quantize.inference import Runner, counted
from mnnconv.quantize.moments import Factors, Moments
from mnnconv.quantize.staged_runs import watch_in_stages

# Rounding errors are traded within spans of this many inputs. Time and memory grow with its square.
_MAX_SPAN = 1152
# A layer's inputs are sampled at so many positions for each input, within these bounds, and up to so many numbers.
_ROWS_FOR_AN_INPUT, _MIN_ROWS, _MAX_ROWS, _MAX_CELLS = 64, 1 << 12, 1 << 14, 1 << 24
# A mean needs fewer. Rows are added up this many at a time, as each addition passes over all the moments.
_ROWS_FOR_A_MEAN, _ROWS_AT_ONCE = 1 << 11, 1 << 8


def groups_of(layer: Node) -> int:
    return layer.op.groups if isinstance(layer.op, ops.Conv) else 1


def rows_wanted(layer: Node) -> int:
    """Over all samples."""
    inputs = math.prod(layer.inputs[1].type.sizes[1:])
    rows = min(max(_ROWS_FOR_AN_INPUT * inputs, _MIN_ROWS), _MAX_ROWS)
    return min(rows, math.ceil(_MAX_CELLS / (groups_of(layer) * inputs)))


def patches(layer: Node, arrays: Sequence[np.ndarray], count: int, rng: np.random.Generator) -> list[np.ndarray]:
    """What the weights meet at `count` random positions, the same in each array: [groups, positions, inputs]."""
    op = layer.op
    if isinstance(op, ops.Conv):
        kernel = layer.inputs[1].type.sizes[2:]
        pads = op.explicit_pads(arrays[0].shape[2:], kernel)
        views = [_windows(op, np.pad(x, [(0, 0), (0, 0), *pads]) if np.any(pads) else x, kernel) for x in arrays]
        positions = views[0].shape[: len(kernel) + 1]
    else:
        views = [x.reshape(-1, x.shape[-1]) for x in arrays]
        positions = views[0].shape[:1]
    chosen = random_positions(positions, count, rng)
    rows = (view[chosen].reshape(len(chosen[0]), groups_of(layer), -1) for view in views)
    return [np.ascontiguousarray(each.swapaxes(0, 1)) for each in rows]


def random_positions(shape: Sequence[int], count: int, rng: np.random.Generator) -> tuple[np.ndarray, ...]:
    """The index of at most `count` different places in an array of that shape, in order."""
    total = math.prod(shape)
    return np.unravel_index(np.sort(rng.choice(total, min(count, total), replace=False)), shape)


def _windows(op: ops.Conv, padded: np.ndarray, kernel: Sequence[int]) -> np.ndarray:
    """A view of shape [batch, *positions, channels, *kernel]."""
    axes = tuple(range(2, padded.ndim))
    view = np.lib.stride_tricks.sliding_window_view(padded, op.extents(kernel), axes)
    return np.moveaxis(
        view[:, :, *(slice(None, None, step) for step in (*op.strides, *op.dilations))], 1, len(axes) + 1
    )


def span_of(inputs: int, block: int = 1) -> int:
    """The length of about equal spans that hold whole blocks."""
    blocks = inputs // block
    return block * math.ceil(blocks / math.ceil(blocks / max(_MAX_SPAN // block, 1)))


def in_spans(array: np.ndarray, span: int) -> np.ndarray:
    """[groups, n, inputs] as [groups * spans, n, span]. Zeros fill the last span."""
    groups, count, inputs = array.shape
    if inputs % span:
        array = np.pad(array, [(0, 0), (0, 0), (0, -inputs % span)])
    return array.reshape(groups, count, -1, span).swapaxes(1, 2).reshape(-1, count, span)


def from_spans(array: np.ndarray, groups: int, inputs: int) -> np.ndarray:
    """The inverse of `in_spans`."""
    _, count, span = array.shape
    return array.reshape(groups, -1, count, span).swapaxes(1, 2).reshape(groups, count, -1)[..., :inputs]


class LayerInputs:
    """The mean of rows [groups, n, inputs], and their moments within each span, which start with the `first` rows.

    If `centred`, the moments are those about the mean, for a layer whose bias makes up for the mean of its error.
    """

    def __init__(self, first: np.ndarray, span: int, *, centred: bool) -> None:
        groups, _, inputs = first.shape
        self.span, self.centred = span, centred
        # The sums are in float32, so they are of rows that are near 0, and no larger than about 1.
        self._origin = first.mean(1, keepdims=True, dtype=float).astype(F32) * F32.type(centred)
        self._unit = np.maximum(first.max(), -first.min()) or F32.type(1)
        self._moments = Moments(groups * math.ceil(inputs / span), span)
        self.add(first)

    def add(self, rows: np.ndarray) -> None:
        rows = rows - self._origin
        rows /= self._unit
        self._moments.add(in_spans(rows, self.span))

    def mean(self) -> np.ndarray:
        """[groups, 1, inputs]"""
        return self._origin + self._unit * self._by_group(self._moments.mean()).astype(F32)

    def variance(self) -> np.ndarray:
        """[groups, 1, inputs]"""
        return float(self._unit) ** 2 * self._by_group(self._moments.variance())

    def _by_group(self, spans: np.ndarray) -> np.ndarray:
        groups, _, inputs = self._origin.shape
        return from_spans(spans[:, None], groups, inputs)

    def factors(self, block: int | None = None) -> Factors:
        """One for each span of each group, in an order that keeps blocks of inputs together."""
        return Factors.of(self._moments.estimate(centred=self.centred), block or self.span)


def gather(
    graph: Graph, spans: Mapping[Node, int], samples: Sequence[Sample], runner: Runner, *, centred: bool
) -> dict[Node, LayerInputs]:
    """What each of these layers meets in the float model. A layer that meets nothing, or infinity, is left out."""
    layers, found = list(spans), dict[Node, LayerInputs]()
    if not layers:
        return found
    pending: dict[Node, list[np.ndarray]] = {layer: [] for layer in layers}
    rngs = {layer: np.random.default_rng(0) for layer in layers}

    def add_pending(layer: Node) -> None:
        rows, pending[layer] = np.concatenate(pending[layer], 1), []
        if layer in found:
            found[layer].add(rows)
        else:
            found[layer] = LayerInputs(rows, spans[layer], centred=centred)

    watching = Graph.positional(graph.inputs, [layer.inputs[0] for layer in layers])
    inputs = (sample.read() for sample in counted(samples, "Measuring the layers' inputs"))
    try:
        for index, array in watch_in_stages(watching, inputs, runner.executor):
            layer = layers[index]
            count = math.ceil((rows_wanted(layer) if spans[layer] > 1 else _ROWS_FOR_A_MEAN) / len(samples))
            pending[layer] += patches(layer, [array], count, rngs[layer]) if array.size else []
            if sum(rows.shape[1] for rows in pending[layer]) >= min(_ROWS_AT_ONCE, spans[layer]):
                add_pending(layer)
    except ShapeError as error:
        raise UsageError(f"the model cannot run on all the samples: {error}") from None
    for layer in filter(pending.get, layers):
        add_pending(layer)
    return {layer: each for layer, each in found.items() if np.isfinite(each.variance()).all()}
