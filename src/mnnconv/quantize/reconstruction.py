"""Each layer's integer weights and bias, fitted in order to the inputs that the quantized layers before it really give.

The float and the quantized network advance together, a node at a time, over as many samples as a fixed amount of memory
holds. So a layer's bias also takes up the drift of all that came before it.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from mnnconv.data.samples import Sample, spread
from mnnconv.ir import F32, Const, Graph, Node, Value, constant, ops
from mnnconv.quantize import bias_correction, compensation, rounding
from mnnconv.quantize.inference import Runner, counted, specialized
from mnnconv.quantize.layer_inputs import LayerInputs, groups_of, patches, rows_wanted, span_of
from mnnconv.quantize.placement import Placement, is_layer, readers_of
from mnnconv.quantize.settings import Quantization
from mnnconv.schema.int8.grid import Grid
from mnnconv.schema.weights import Int8Weights

# The tensors of all samples take this much at most. Beyond the usual number of samples, further ones add little but
# memory, so they are taken only while the tensors are small, as those of a network with one row to a sample are.
_MEMORY, _USUAL_SAMPLES, _SMALL_MEMORY = 700 << 20, 100, 16 << 20
_COMPARED_ROWS = 1 << 11  # at how many positions a layer's results are compared, or up to twice as many
_JUDGED = 8  # samples that each layer's noise is measured on
_COST_OF_A_WEIGHT = 40  # in elements of results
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
    runner = replace(runner, samples=samples_that_fit(graph, runner))
    return _Fitter(graph, placement, grids, runner, settings).run()


def samples_that_fit(graph: Graph, runner: Runner, memory: int = _MEMORY) -> list[Sample]:
    """Those on which two versions of `graph` can advance together in memory."""
    held = 2 * F32.itemsize * _peak_size(graph, _sizes(graph, runner))
    count = min(memory // held, max(_USUAL_SAMPLES, _SMALL_MEMORY // held))
    return spread(runner.samples, max(count, 1))


def _sizes(graph: Graph, runner: Runner) -> dict[Value, int]:
    return {x: y.type.size or 0 for x, y in specialized(graph, runner.samples[0]).items()}


def _peak_size(graph: Graph, sizes: Mapping[Value, int]) -> int:
    """The most elements that the live tensors of one sample have."""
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
        columns = zip(*runner.each(Sample.read, runner.samples), strict=True)
        self.exact: dict[Value, Arrays] = dict(zip(graph.inputs, map(list, columns), strict=True))
        self.noisy = dict(self.exact)
        self.makers = {y: node for node, y in placement.results.items()}
        self.readers = readers_of(graph)
        self.uses = graph.use_counts()
        self.shared: dict[Value, Fitted] = {}
        self.result = Fit()

    def run(self) -> Fit:
        weighted, nodes = set(self.placement.weighted), self.graph.nodes
        last = max((i for i, node in enumerate(nodes) if node in weighted), default=-1)
        unread = Counter(x for node in nodes for x in node.inputs)
        nodes, sizes = nodes[: last + 2], _sizes(self.graph, self.runner)
        for node in counted(nodes, "Fitting layers", [self._cost(node, sizes) for node in nodes]):
            exact = [self._arrays(self.exact, x) for x in node.inputs]
            noisy = [self._arrays(self.noisy, x) for x in node.inputs]
            if node in self.placement.results and node.inputs[0] in self.placement.entries:
                noisy[0] = self._rounded(noisy[0], node.inputs[0], owned=False)
            self._advance(node, exact, noisy, self._fit(node, exact[0], noisy[0]) if node in weighted else {})
            unread.subtract(node.inputs)
            for x in node.inputs:
                if not unread[x]:
                    self.exact.pop(x, None)
                    self.noisy.pop(x, None)
        return self.result

    def _cost(self, node: Node, sizes: Mapping[Value, int]) -> int:
        """In proportion to the time that a node takes: for the elements of its results, and to fit its weights."""
        cost = len(self.runner.samples) * sum(sizes.get(y, 0) for y in node.outputs)
        return cost + (_COST_OF_A_WEIGHT * (node.inputs[1].type.size or 0) if is_layer(node) else 0)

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
        self.noisy[y] = self._rounded(self.noisy[y], y, owned=owned)
        few, exact = (self._as_needed(y, arrays) for arrays in (few, self.exact[y]))
        self.result.own_noise[maker] = self.result.own_noise.get(maker, 0) + _noise(few, self.noisy[y])
        self.result.total_noise[maker] = _noise(exact, self.noisy[y])

    def _rounded(self, arrays: Arrays, x: Value, *, owned: bool) -> Arrays:
        return self.runner.each(lambda array: _on_grid(array if owned else array.copy(), self.grids[x]), arrays)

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
            return list(map(list, zip(*self.runner.each(node.op.compute, rows), strict=True)))
        fed = {i: Value(x.type) for i, x in enumerate(node.inputs) if not isinstance(x, Const)}
        operands = [fed.get(i) or changed.get(i, x) for i, x in enumerate(node.inputs)]
        graph = Graph.positional(fed.values(), node.op.apply(*operands))
        results = self.runner.results(graph, [[inputs[i][n] for i in fed] for n in range(len(self.runner.samples))])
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
        groups = groups_of(node)
        count = math.ceil(rows_wanted(node) / len(exact))
        comparable = ((a, b) for a, b in zip(exact, noisy, strict=True) if a.shape == b.shape and a.size)
        seed = len(self.result.layers)
        pairs = self.runner.each(
            lambda each: patches(node, each[1], count, np.random.default_rng((seed, each[0]))), enumerate(comparable)
        )
        if not pairs:
            return Fitted(rounding.nearest(w.reshape(len(w), -1), settings.weight_limit))
        wanted, seen = (np.concatenate(side, 1) for side in zip(*pairs, strict=True))
        del pairs
        w = w.reshape(groups, len(w) // groups, -1)
        if settings.compensate:  # of the inputs' mean, a corrected bias takes care
            inputs = LayerInputs(seen, span_of(w.shape[-1]), centred=settings.bias_correction)
            weights = compensation.to_int8(w, inputs, settings.weight_limit)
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


def _on_grid(array: np.ndarray, grid: Grid) -> np.ndarray:
    """In place."""
    array /= grid.scale
    np.rint(array, out=array).clip(grid.low - grid.zero, grid.high - grid.zero, out=array)
    array *= grid.scale
    return array


def _noise(exact: Arrays, noisy: Arrays) -> float:
    pairs = [(a, b) for a, b in zip(exact[:_JUDGED], noisy, strict=False) if a.shape == b.shape]
    signal = sum(float(np.square(a).sum()) for a, _ in pairs)
    return sum(float(np.square(a - b).sum()) for a, b in pairs) / signal if signal else 0.0
