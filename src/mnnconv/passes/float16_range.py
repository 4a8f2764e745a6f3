"""Moving powers of two through a graph, so that its tensors and weights fit float16's range.

A tensor with the exponent e is stored as its value times 2^-e, which is exact in float32. Tensors that a sum, a ReLU,
a pooling or a move connects form a group with one exponent. A product gives its result any exponent, by putting the
difference in its weights, and a normalisation or a softmax takes any. Every other op needs the true values.

The converter has no data, so `magnitudes` runs the graph on made-up input: loud, with the range of pixels, to find what
overflows, and quiet, to see how far each tensor may shrink before small inputs would lose precision.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from mnnconv.ir import F32, Const, Graph, Node, Op, Value, named, ops
from mnnconv.ir.names import scaled_name
from mnnconv.ir.packed import PackedWeights
from mnnconv.passes import magnitudes

log = logging.getLogger(__name__)

_LOUD, _MODERATE, _QUIET = 255.0, 1.0, 1 / 255
# Float16's normal numbers run from 2^-14 to 2^16. A sample misses the rarest values, so a tensor is at risk from 2^14.
_AT_RISK, _TOO_SMALL = 2.0**14, 2.0**-10
# The peaks that a tensor is brought down or up to.
_LOWERED_PEAK, _RAISED_PEAK = 2.0**11, 2.0**4
# No tensor shrinks so far that, for the quiet input, more than an eighth of its values fall below this.
_FLOOR = 2.0**-13
# Values below this that are also far below their tensor's median do not count towards that eighth.
_DEAD = 2.0**-8
# How many more halvings than it needs a tensor may get, to have the exponent of the others.
_MAX_LEVELLING = 4
_MAX_HALF, _LARGEST_WEIGHT = 65504.0, 2.0**15
# Only weights up to this size are searched for huge ones. In a larger layer those show in the result.
_MAX_SEARCHED = 1 << 16

_LAYERS = (ops.Conv, ops.ConvTranspose, ops.Dense, ops.ChannelAffine)
_NORMS = (ops.LayerNorm, ops.GroupNorm)
# f(2x) == 2 f(x), once any constants among the data are doubled too.
_HOMOGENEOUS = (
    ops.Clip, ops.LeakyRelu, ops.PRelu, ops.Select, ops.Pool, ops.Resize, ops.GridSample, ops.Pad, ops.CumSum,
    ops.DepthToSpace, ops.SpaceToDepth, ops.Assert,
)  # fmt: skip
_HOMOGENEOUS_KINDS = frozenset({"abs", "neg", "add", "sub", "min", "max", "sum", "mean"})


@np.errstate(all="ignore")
def fit_float16(graph: Graph) -> Graph:
    """`graph` with the same float32 results, and fewer tensors beyond float16's range.

    Most graphs come back as they are. Int8 activations have their own scales, and subgraphs keep theirs.
    """
    if any(isinstance(node.op, ops.Quantize) for node in graph.nodes):
        return graph
    peaks = {x: _peak(sample) for x, sample in magnitudes.samples(graph, _LOUD)}
    tensors_fit = all(_TOO_SMALL <= peak <= _AT_RISK or not peak for peak in peaks.values())
    if tensors_fit and not any(map(_has_huge_weights, graph.nodes)):
        return graph
    exponents = _choose_exponents(graph, peaks)
    if not exponents:
        return graph
    log.debug("float16: %d tensors are scaled by a power of two", len(exponents))
    return _Rescaler(exponents, peaks).run(graph)


def _peak(array: np.ndarray) -> float:
    return float(max(array.max(), -array.min())) if array.size else 0.0


def _tied(node: Node) -> Sequence[int]:
    """The positions of the inputs that have one exponent with a float result, or with each other in a comparison."""
    op = node.op
    if len(node.types) != 1 or not node.inputs[op.data] or node.inputs[op.data][0].dtype != F32:
        return ()
    kind = op.kind if isinstance(op, ops.Unary | ops.Binary | ops.Reduce) else None
    if op.copies or isinstance(op, _HOMOGENEOUS) or kind in _HOMOGENEOUS_KINDS or kind in ops.COMPARISONS:
        return (0, 2) if isinstance(op, ops.Pad) else range(len(node.inputs))[op.data]
    return ()


def _is_product(node: Node) -> bool:
    """Whether the result is proportional to the first input, and to the second or its reciprocal, but for a bias."""
    product = isinstance(node.op, (*_LAYERS, ops.MatMul)) or node.op in (ops.Binary("mul"), ops.Binary("div"))
    return product and node.types[0].dtype == F32


def _takes_any_exponent(node: Node) -> Sequence[int]:
    if _is_product(node):
        return range(len(node.inputs))
    return (0,) if isinstance(node.op, (*_NORMS, ops.ArgReduce, ops.Shape)) else _tied(node)


def _weights(node: Node) -> Value | None:
    layer = isinstance(node.op, _LAYERS) and node.inputs[1].fixed and not node.inputs[0].fixed
    return node.inputs[1] if layer else None


def _has_huge_weights(node: Node) -> bool:
    w = _weights(node)
    return isinstance(w, Const) and w.array.size <= _MAX_SEARCHED and _peak(w.array) > _MAX_HALF


@dataclass(eq=False)
class _Group:
    """Tensors that share an exponent, which must lie from `least` to `most`."""

    members: list[Value] = field(default_factory=list)
    exponent: int = 0
    least: int = 0
    most: int = 0

    def move_towards(self, exponent: int) -> None:
        self.exponent = min(max(exponent, self.least), self.most)


def _groups(graph: Graph) -> dict[Value, _Group]:
    groups: dict[Value, _Group] = {}
    for node in graph.nodes:
        for x in (*node.inputs, *node.outputs):
            if x.dtype == F32 and not x.fixed and x not in groups:
                groups[x] = _Group([x])
        tied = [*(node.inputs[i] for i in _tied(node)), *node.outputs] if _tied(node) else []
        joined = sorted({groups[x] for x in tied if x in groups}, key=lambda group: len(group.members))
        for group in joined[:-1]:
            joined[-1].members += group.members
            groups.update(dict.fromkeys(group.members, joined[-1]))
    return groups


def _choose_exponents(graph: Graph, peaks: Mapping[Value, float]) -> dict[Value, int]:
    """The exponents that are not 0."""
    groups = _groups(graph)
    needed_whole, needed_precise = set(graph.results), set(graph.results)
    has_softmax = any(isinstance(node.op, ops.Softmax) for node in graph.nodes)
    moderate = magnitudes.samples(graph, _MODERATE) if has_softmax else ()
    large = {x for x, sample in moderate if sample.max() > _AT_RISK}
    for node in graph.nodes:
        # A softmax needs three more ops to take an exponent, so it gets one only if moderate input calls for it.
        free = (0,) if isinstance(node.op, ops.Softmax) and node.inputs[0] in large else _takes_any_exponent(node)
        needed_whole.update(x for i, x in enumerate(node.inputs) if i not in free)
        needed_precise.update(_needed_precise(node))
    quiet = magnitudes.samples(graph, _QUIET)
    lows = {x: _lowest_eighth(sample) if x in needed_precise else math.inf for x, sample in quiet}
    for group in set(groups.values()):
        _fit_tensors(group, peaks, lows, needed_whole)
    layers = [(groups[node.inputs[0]], groups[node.output], w) for node in graph.nodes if (w := _weights(node))]
    _level([(before, after) for before, after, _ in layers])
    _fit_weights([(before, after, _peak(w.array)) for before, after, w in layers if isinstance(w, Const)])
    return {x: group.exponent for x, group in groups.items() if group.exponent and _is_scalable(x)}


def _is_scalable(x: Value) -> bool:
    return x.node is not None and bool(_tied(x.node) or _is_product(x.node))


def _needed_precise(node: Node) -> list[Value]:
    """The inputs that a node reads at their group's exponent, except the terms of a sum, which may be tiny."""
    if node.op in (ops.Binary("add"), ops.Binary("sub")) and not any(x.fixed for x in node.inputs):
        return []
    return [x for x in node.inputs if _tied(node) or _is_scalable(x)]


def _lowest_eighth(sample: np.ndarray) -> float:
    """The magnitude below which an eighth of the values lie, leaving out zeros and the tiny values of dead channels."""
    nonzero = np.sort(np.abs(sample[sample != 0]))
    if not nonzero.size:
        return math.inf
    median = nonzero[nonzero.size // 2]
    alive = nonzero[~(nonzero < min(median / 16, _DEAD))]
    return float(alive[alive.size // 8])


def _fit_tensors(
    group: _Group, peaks: Mapping[Value, float], lows: Mapping[Value, float], needed_whole: set[Value]
) -> None:
    """A group stays as it is if a member's size is unknown, or if what is at risk would be scaled back for a reader."""
    if not all(math.isfinite(peaks.get(x, math.nan)) and lows.get(x, 0) > 0 for x in group.members):
        return
    peak, low = max(peaks[x] for x in group.members), min(lows[x] for x in group.members)
    whole = [peaks[x] for x in group.members if x in needed_whole]
    if not peak or not any(map(_is_scalable, group.members)) or max(whole, default=0) > _AT_RISK:
        return
    lowered = _halvings(peak, _LOWERED_PEAK)
    group.least = min(lowered, 0)
    group.most = max(-_halvings(_FLOOR, min(low, peak)), 0)
    if peak > _AT_RISK:
        group.move_towards(lowered)
    elif peak < _TOO_SMALL and not whole:
        group.move_towards(_halvings(peak, _RAISED_PEAK))


def _level(layers: Sequence[tuple[_Group, _Group]]) -> None:
    """Give neighbours one exponent where they can, so that the weights between them stay as they are. Float16 weights
    that shrink may no longer fit float16 exactly, and would take twice the room."""
    lowered = {group for pair in layers for group in pair if group.exponent > 0}
    common = max((group.exponent for group in lowered), default=0)
    for group in lowered:
        group.move_towards(min(common, group.exponent + _MAX_LEVELLING))
    feeding = {before for before, after in layers if after in lowered}
    for before, after in layers:
        if before in lowered and after in feeding and not after.exponent:
            after.move_towards(before.exponent)


def _fit_weights(layers: Sequence[tuple[_Group, _Group, float]]) -> None:
    """Each layer's weights grow by 2^(exponent before - exponent after). Where that would put the largest beyond
    float16's range, or leave it there, the result shrinks further, and failing that the input grows."""
    limits = [(before, after, _allowed_doublings(peak)) for before, after, peak in layers if 0 < peak < math.inf]
    limits = [(before, after, growth) for before, after, growth in limits if before is not after]
    for before, after, growth in limits:
        if growth < 0:
            after.move_towards(max(after.exponent, before.exponent - growth))
    for before, after, growth in reversed(limits):
        before.move_towards(min(before.exponent, after.exponent + growth))


def _allowed_doublings(largest_weight: float) -> int:
    """Negative for weights that must shrink. Those that only just fit may stay."""
    return 0 if _LARGEST_WEIGHT < largest_weight <= _MAX_HALF else -_halvings(largest_weight, _LARGEST_WEIGHT)


def _halvings(size: float, limit: float) -> int:
    """The least e for which size * 2^-e is at most `limit`."""
    return math.ceil(math.log2(size / limit))


class _Rescaler:
    """Copies a graph, with each tensor stored at its exponent."""

    def __init__(self, exponents: Mapping[Value, int], peaks: Mapping[Value, float]) -> None:
        self.exponents = exponents
        self.peaks = peaks
        self.stored: dict[tuple[Value, int], Value] = {}

    def run(self, graph: Graph) -> Graph:
        for node in graph.nodes:
            outputs = node.outputs
            exponent = self.exponents.get(outputs[0], 0) if outputs else 0
            with named(node.name):
                op, wanted = self._scaled_op(node, exponent), self._input_exponents(node, exponent)
                inputs = self._below_zero(node) or tuple(map(self._at, node.inputs, wanted))
                if inputs == node.inputs and op == node.op:
                    self.stored.update({(y, exponent): y for y in outputs})
                    continue
                for old, new in zip(outputs, op.apply(*inputs), strict=True):
                    self._store(old, exponent, new)
        return Graph(graph.inputs, {name: self._at(y, 0) for name, y in graph.outputs.items()})

    def _store(self, x: Value, exponent: int, stored: Value) -> None:
        self.stored[x, exponent] = stored
        stored.name = stored.name or scaled_name(x.name, exponent)

    def _at(self, x: Value, exponent: int) -> Value:
        """`x` times 2^-exponent."""
        own = self.exponents.get(x, 0)
        stored = self.stored.get((x, own), x)
        if exponent == own:
            return stored
        if (x, exponent) not in self.stored:
            self._store(x, exponent, _times_power_of_two(stored, own - exponent))
        return self.stored[x, exponent]

    def _below_zero(self, node: Node) -> tuple[Value] | None:
        """A softmax's large input less its maximum. What then overflows at its true size has a probability of 0."""
        if not isinstance(node.op, ops.Softmax) or self.peaks.get(x := node.inputs[0], 0) <= _AT_RISK:
            return None
        if not (exponent := self.exponents.get(x)):
            return None
        stored = self._at(x, exponent)
        return (_times_power_of_two(stored - ops.Reduce("max", (node.op.axis,), keepdims=True)(stored), exponent),)

    def _input_exponents(self, node: Node, result: int) -> list[int]:
        own = [self.exponents.get(x, 0) for x in node.inputs]
        if _is_product(node):
            return [*self._factor_exponents(node, result, *own[:2]), *(result for _ in node.inputs[2:])]
        if tied := _tied(node):
            shared = result if node.types[0].dtype == F32 else max((own[i] for i in tied), key=abs)
            return [shared if i in tied else 0 for i in range(len(own))]
        free = _takes_any_exponent(node)
        return [exponent if i in free else 0 for i, exponent in enumerate(own)]

    def _factor_exponents(self, node: Node, result: int, first: int, second: int) -> tuple[int, int]:
        """A constant factor makes up the difference. Else the larger factor shrinks, or the smaller one grows."""
        a, b = node.inputs[:2]
        sign = -1 if node.op == ops.Binary("div") else 1
        missing = result - first - sign * second
        if a.fixed or b.fixed or sign < 0:
            on_first = not b.fixed
        else:
            first_is_larger = math.ldexp(self.peaks.get(a, 1), -first) > math.ldexp(self.peaks.get(b, 1), -second)
            on_first = first_is_larger == (missing > 0)
        return (first + missing, second) if on_first else (first, second + sign * missing)

    def _scaled_op(self, node: Node, result: int) -> Op:
        """The op with the numbers among its attributes scaled."""
        op = node.op
        if isinstance(op, _NORMS) and (exponent := self.exponents.get(node.inputs[0])):
            return replace(op, epsilon=math.ldexp(op.epsilon, -2 * exponent))
        if isinstance(op, ops.Clip) and result:
            return _scaled_clip(op, result)
        if isinstance(op, ops.Conv | ops.ConvTranspose | ops.Dense) and op.act and result:
            return replace(op, act=_scaled_clip(op.act, result))
        return op


def _scaled_clip(clip: ops.Clip, exponent: int) -> ops.Clip:
    return ops.Clip(math.ldexp(clip.low, -exponent), math.ldexp(clip.high, -exponent))


def _times_power_of_two(x: Value, exponent: int) -> Value:
    """Packed weights stay packed."""
    if isinstance(x, Const):
        return Const(np.ldexp(x.array, exponent))
    if x.fixed and isinstance(x.op, ops.Dequantize) and x.op.block is None:
        q, scale, zero = x.inputs
        return x.op(q, _times_power_of_two(scale, exponent), zero)
    if packed := PackedWeights.of(x):
        return replace(packed, scale=np.ldexp(packed.scale, exponent), offset=np.ldexp(packed.offset, exponent)).value()
    return x * math.ldexp(1, exponent)
