"""Each layer's integer weights and bias, fitted in order to the inputs that the quantized layers before it really give.

The float and the quantized network advance together, a node at a time, over as many samples as a fixed amount of memory
holds. So a layer's bias also takes up the drift of all that came before it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mnnconv.data.samples import spread
from mnnconv.ir import F32, Const, Graph, Node, Value, constant, ops
from mnnconv.quantize import bias_correction, rounding
from mnnconv.quantize.inference import Runner, counted, specialized
from mnnconv.quantize.placement import Placement, is_layer, readers_of
from mnnconv.quantize.settings import Quantization
from mnnconv.schema.int8.grid import Grid
from mnnconv.schema.weights import Int8Weights

_MEMORY = 700 << 20
# A layer is fitted to this many positions, and this many numbers, at most.
_MAX_ROWS, _MAX_CELLS = 1 << 14, 1 << 24
_COMPARED_ROWS = 1 << 11  # of those, how many its results are compared at, or up to twice as many
_JUDGED = 8  # samples that each layer's noise is measured on
# The other ops are light, and NumPy finishes them before a plan could be made.
_PLANNED = (ops.Windowed, ops.Recurrent, ops.Resize, ops.Unary, ops.Control)

Arrays = list[np.ndarray]


@dataclass(frozen=True)
class Fitted:
    weights: Int8Weights
    bias: np.ndarray | None = None
    #: The bias that would suit these weights if the inputs were exact.
    lone_bias: np.ndarray | None = None


@dataclass
class Fit:
    layers: dict[Node, Fitted] = field(default_factory=dict)
    #: Noise power over signal power at each op's result: from its own rounding alone, and from everything so far.
    own_noise: dict[Node, float] = field(default_factory=dict)
    total_noise: dict[Node, float] = field(default_factory=dict)


def fit(graph: Graph, placement: Placement, grids: Mapping[Value, Grid], runner: Runner, settings: Quantization) -> Fit:
    samples = spread(runner.samples, max(_MEMORY // (2 * _peak_bytes(graph, runner)), 1))
    return _Fitter(graph, placement, grids, replace(runner, samples=samples), settings).run()


def _peak_bytes(graph: Graph, runner: Runner) -> int:
    """The most that the live tensors of one sample take."""
    sizes = {x: 4 * (y.type.size or 0) for x, y in specialized(graph, runner.samples[0]).items()}
    unread, live = graph.use_counts(), sum(sizes[x] for x in graph.inputs)
    peak = max(live, 1)
    for node in graph.nodes:
        live += sum(sizes.get(y, 0) for y in node.outputs)
        peak = max(peak, live)
        unread.subtract(node.inputs)
        live -= sum(sizes.get(x, 0) for x in set(node.inputs) if not unread[x])
    return peak


class _Fitter:
    def __init__(
        self, graph: Graph, placement: Placement, grids: Mapping[Value, Grid], runner: Runner, settings: Quantization
    ) -> None:
        self.graph, self.placement, self.grids, self.runner, self.settings = graph, placement, grids, runner, settings
        columns = zip(*(sample.read() for sample in runner.samples), strict=True)
        self.exact: dict[Value, Arrays] = dict(zip(graph.inputs, map(list, columns), strict=True))
        self.noisy = dict(self.exact)
        self.makers = {y: node for node, y in placement.results.items()}
        self.readers = readers_of(graph)
        self.uses = graph.use_counts()
        self.shared: dict[Value, Fitted] = {}
        self.result = Fit()
        self.rng = np.random.default_rng(0)

    def run(self) -> Fit:
        weighted, nodes = set(self.placement.weighted), self.graph.nodes
        last = max((i for i, node in enumerate(nodes) if node in weighted), default=-1)
        unread = Counter(x for node in nodes for x in node.inputs)
        for node in counted(nodes[: last + 2], "Fitting layers"):
            exact = [self._arrays(self.exact, x) for x in node.inputs]
            noisy = [self._arrays(self.noisy, x) for x in node.inputs]
            if node in self.placement.results and node.inputs[0] in self.placement.entries:
                noisy[0] = [_rounded(array.copy(), self.grids[node.inputs[0]]) for array in noisy[0]]
            self._advance(node, exact, noisy, self._fit(node, exact[0], noisy[0]) if node in weighted else {})
            unread.subtract(node.inputs)
            for x in node.inputs:
                if not unread[x]:
                    self.exact.pop(x, None)
                    self.noisy.pop(x, None)
        return self.result

    def _arrays(self, known: Mapping[Value, Arrays], x: Value) -> Arrays:
        return [x.array] * len(self.runner.samples) if isinstance(x, Const) else known[x]

    def _advance(self, node: Node, exact: list[Arrays], noisy: list[Arrays], changed: Mapping[int, np.ndarray]) -> None:
        outputs = node.outputs
        self.exact.update(zip(outputs, self._compute(node, exact, {}), strict=True))
        untouched = not changed and all(
            a is b or isinstance(x, Const) for a, b, x in zip(exact, noisy, node.inputs, strict=True)
        )
        results = [self.exact[y] for y in outputs] if untouched else self._compute(node, noisy, changed)
        self.noisy.update(zip(outputs, results, strict=True))
        for y in outputs:
            if y in self.makers:
                self._round(self.makers[y], y, owned=not untouched)
        if node in self.result.own_noise and node not in self.placement.results:
            self.result.total_noise[node] = _noise(self.exact[outputs[0]], self.noisy[outputs[0]])

    def _round(self, maker: Node, y: Value, *, owned: bool) -> None:
        few = [array.copy() for array in self.noisy[y][:_JUDGED]]
        self.noisy[y] = [_rounded(array if owned else array.copy(), self.grids[y]) for array in self.noisy[y]]
        few, exact = (self._as_needed(y, arrays) for arrays in (few, self.exact[y]))
        self.result.own_noise[maker] = self.result.own_noise.get(maker, 0) + _noise(few, self.noisy[y])
        self.result.total_noise[maker] = _noise(exact, self.noisy[y])

    def _as_needed(self, y: Value, arrays: Arrays) -> Arrays:
        """A range leaves out on purpose what the activation after it would drop, so that is no noise."""
        if y.node is None or bias_correction.gate(y.node, self.readers) not in (None, ops.RELU):
            return arrays
        grid = self.grids[y]
        return [np.maximum(array, (grid.low - grid.zero) * grid.scale) for array in arrays[:_JUDGED]]

    def _compute(self, node: Node, inputs: list[Arrays], changed: Mapping[int, np.ndarray]) -> list[Arrays]:
        """The node's outputs for each sample, with the constants in `changed` in place of its own."""
        if not isinstance(node.op, _PLANNED):
            rows = ([changed.get(i, array) for i, array in enumerate(row)] for row in zip(*inputs, strict=True))
            return list(map(list, zip(*map(node.op.compute, rows), strict=True)))
        fed = {i: Value(x.type) for i, x in enumerate(node.inputs) if not isinstance(x, Const)}
        operands = [fed.get(i) or changed.get(i, x) for i, x in enumerate(node.inputs)]
        executor = self.runner.executor(Graph.positional(fed.values(), node.op.apply(*operands)))
        results = (executor.run([inputs[i][n] for i in fed]) for n in range(len(self.runner.samples)))
        return list(map(list, zip(*results, strict=True)))

    def _fit(self, node: Node, exact: Arrays, noisy: Arrays) -> dict[int, np.ndarray]:
        """Fit a node, and give the constants that change, by position."""
        position = int(is_layer(node))
        w = node.inputs[position]
        array = np.asarray(constant(w))
        if position and self.uses[w] == 1:
            fitted = self._fit_layer(node, array, exact, noisy)
        else:  # no one reader's inputs may steer weights that are shared
            fitted = self.shared.get(w) or Fitted(
                rounding.nearest(array.reshape(len(array), -1), self.settings.weight_limit)
            )
            self.shared[w] = fitted
        self.result.layers[node] = fitted
        restored = fitted.weights.floats().reshape(array.shape)
        self.result.own_noise.setdefault(node, _noise([array], [restored]))
        return {position: restored} | ({} if fitted.bias is None else {2: fitted.bias})

    def _fit_layer(self, node: Node, w: np.ndarray, exact: Arrays, noisy: Arrays) -> Fitted:
        settings, bias = self.settings, np.asarray(constant(node.inputs[2]))
        groups = node.op.groups if isinstance(node.op, ops.Conv) else 1
        count = math.ceil(min(_MAX_ROWS, _MAX_CELLS / (groups * w[0].size)) / len(exact))
        comparable = ((a, b) for a, b in zip(exact, noisy, strict=True) if a.shape == b.shape and a.size)
        pairs = [_patches(node, pair, count, self.rng) for pair in comparable]
        if not pairs:
            return Fitted(rounding.nearest(w.reshape(len(w), -1), settings.weight_limit))
        wanted, seen = (
            np.concatenate(side).reshape(-1, groups, w[0].size).swapaxes(0, 1) for side in zip(*pairs, strict=True)
        )
        del pairs
        w = w.reshape(groups, len(w) // groups, -1)
        if settings.compensate:  # of the inputs' mean, a corrected bias takes care
            weights = rounding.compensated(w, seen, settings.weight_limit, centred=settings.bias_correction)
        else:
            weights = rounding.nearest(w.reshape(len(bias), -1), settings.weight_limit)
        restored = weights.floats().reshape(w.shape)
        lost = (w - restored).mT
        offset = wanted.mean(1, keepdims=True, dtype=float).astype(F32) @ lost * settings.bias_correction
        wanted, seen = (rows[:, :: max(rows.shape[1] // _COMPARED_ROWS, 1)] for rows in (wanted, seen))
        plain = bias.reshape(groups, 1, -1)
        results = wanted @ w.mT + plain
        self.result.own_noise[node] = _noise([results], [results - wanted @ lost + offset])
        if not settings.bias_correction:
            return Fitted(weights)
        lone = (plain + offset).reshape(-1)
        if (gate := bias_correction.gate(node, self.readers)) is None:
            return Fitted(weights, lone, lone)
        return Fitted(weights, lone + bias_correction.shift(gate, results, seen @ restored.mT + (plain + offset)), lone)


def _patches(layer: Node, arrays: Sequence[np.ndarray], count: int, rng: np.random.Generator) -> Arrays:
    """What the layer's weights meet at `count` random positions, the same in each array: one row per position."""
    op = layer.op
    if isinstance(op, ops.Conv):
        kernel = layer.inputs[1].type.sizes[2:]
        pads = op.explicit_pads(arrays[0].shape[2:], kernel)
        views = [_windows(op, np.pad(x, [(0, 0), (0, 0), *pads]) if np.any(pads) else x, kernel) for x in arrays]
        positions = views[0].shape[: len(kernel) + 1]
    else:
        views = [x.reshape(-1, x.shape[-1]) for x in arrays]
        positions = views[0].shape[:1]
    total = math.prod(positions)
    chosen = np.unravel_index(np.sort(rng.choice(total, min(count, total), replace=False)), positions)
    return [view[chosen].reshape(len(chosen[0]), -1) for view in views]


def _windows(op: ops.Conv, padded: np.ndarray, kernel: Sequence[int]) -> np.ndarray:
    """A view of shape [batch, *positions, channels, *kernel]."""
    axes = tuple(range(2, padded.ndim))
    view = np.lib.stride_tricks.sliding_window_view(padded, op.extents(kernel), axes)
    return np.moveaxis(
        view[:, :, *(slice(None, None, step) for step in (*op.strides, *op.dilations))], 1, len(axes) + 1
    )


def _rounded(array: np.ndarray, grid: Grid) -> np.ndarray:
    """In place."""
    array /= grid.scale
    np.rint(array, out=array).clip(grid.low - grid.zero, grid.high - grid.zero, out=array)
    array *= grid.scale
    return array


def _noise(exact: Arrays, noisy: Arrays) -> float:
    pairs = [(a, b) for a, b in zip(exact[:_JUDGED], noisy, strict=False) if a.shape == b.shape]
    signal = sum(float(np.square(a).sum()) for a, _ in pairs)
    return sum(float(np.square(a - b).sum()) for a, b in pairs) / signal if signal else 0.0
