"""Which tensors of the source a tensor of the file may stand for, and in what form."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mnnconv.ir import F32, Const, Graph, Node, Perm, Value, channels_first, channels_last, constant, inverse, ops
from mnnconv.ir.names import scale_of, source_of
from mnnconv.runtime.partition import heavy
from mnnconv.verification.oracle import is_quantized

# In a smaller channel, a fitted gain could stand in for a fault.
_SMALLEST_CHANNEL = 16
_REPEAT = re.compile(r"#\d+$")  # ends the names of the other ops that a node became


@dataclass(frozen=True, eq=False)
class Match:
    """The file's value `held` is the source's `value`, transposed by `perm` and reshaped to `shape`.

    `array` is what the framework computed for `value`.
    """

    name: str
    value: Value
    array: np.ndarray
    held: Value
    perm: Perm
    shape: tuple[int, ...]
    #: A factor for each channel, where the file may hold them scaled. Quantizers do that to even out their ranges.
    gains: np.ndarray | None = None
    #: The file holds the value divided by 2 to this power.
    exponent: float = 0

    def fitted(self, result: np.ndarray | None) -> Match:
        """With the gains that come nearest to a `result` of the file."""
        if self.gains is None or result is None or result.shape != self.shape:
            return self
        theirs = np.asarray(constant(self._in_file_layout(Const(self.array))))
        theirs = np.where(theirs < theirs.max(), theirs, 0)  # where it is clipped, as by a ReLU6, it tells nothing
        axes = (0, *range(2, result.ndim))
        product, square = ((x * theirs).sum(axes, float, keepdims=True) for x in (result, theirs))
        return replace(self, gains=np.divide(product, square, out=np.ones_like(square), where=product > 0).astype(F32))

    @property
    def expected(self) -> np.ndarray:
        return np.asarray(constant(self.to_file(Const(self.array))))

    @property
    def step(self) -> float:
        """The distance between neighbouring values, in the units of the file; 0 unless the source rounds them."""
        if self.held.dtype != F32 and _is_quantization(self.value):
            return 1.0
        return step_of(self.value) / 2.0**self.exponent

    def _in_file_layout(self, x: Value) -> Value:
        x = _dequantized(x, self.value) if self.held.dtype != self.value.dtype else x
        x = x / 2.0**self.exponent if self.exponent else x
        return _shaped(x.transpose(self.perm), self.shape)

    def to_file(self, x: Value) -> Value:
        y = self._in_file_layout(x)
        return _in_dtype_of(y if self.gains is None else y * self.gains, self.held)

    def to_source(self, y: Value) -> Value:
        y = _dequantized(y, self.held) if self.held.dtype != self.value.dtype else y
        y = y if self.gains is None else y / self.gains
        y = y * 2.0**self.exponent if self.exponent else y
        if self.shape != (moved := self.array.transpose(self.perm).shape):
            y = _shaped(y, moved)
        return _in_dtype_of(y.transpose(inverse(self.perm)), self.value)


def _dequantized(x: Value, like: Value) -> Value:
    """One side may name the integers of a quantized tensor, and the other the numbers that they stand for."""
    if isinstance(like.op, ops.Quantize):
        return ops.Dequantize(like.op.axis)(x.astype(like.dtype), *like.inputs[1:])
    return x


def _in_dtype_of(x: Value, like: Value) -> Value:
    if isinstance(like.op, ops.Quantize) and x.dtype == F32:
        return like.op(x, *like.inputs[1:])
    return x.astype(like.dtype)


def _shaped(x: Value, shape: tuple[int, ...]) -> Value:
    return x if x.shape == shape else x.reshape(*shape)


@dataclass(frozen=True)
class Candidate:
    """A source tensor that a value of the file should equal. A `guess` rests on the name of an op alone."""

    name: str
    value: Value
    perm: Perm | None = None
    guess: bool = False
    exponent: float = 0

    def matches(self, theirs: np.ndarray, held: Value, shape: tuple[int, ...]) -> list[Match]:
        """One for each layout that fits. Stock's converter moves the channels and keeps the name."""
        rank = theirs.ndim
        perms = [tuple(range(rank))]
        if rank > 2:
            perms += [channels_first(rank), channels_last(rank)]
        if self.perm is not None and len(self.perm) == rank:
            perms = [self.perm]
        fitting = [perm for perm in perms if theirs.transpose(perm).shape == shape]
        if not fitting and theirs.size and theirs.squeeze().shape == tuple(n for n in shape if n != 1):
            fitting = perms[:1]
        if not fitting and not self.guess:
            fitting, shape = perms[:1], theirs.transpose(perms[0]).shape
        exact = self.value.dtype != F32 or _is_quantization(self.value) or not self.guess
        gains = None if exact or math.prod(shape[2:]) < _SMALLEST_CHANNEL else np.ones((), F32)
        return [Match(self.name, self.value, theirs, held, perm, shape, gains, self.exponent) for perm in fitting]


def candidates(file: Graph, source: Graph) -> dict[Value, list[Candidate]]:
    """The source tensors that each computed value of `file` may stand for, in the order of the file."""
    named = {y.name: y for node in source.nodes for y in node.outputs if y.name and not y.fixed}
    values = [y for node in file.nodes for y in node.outputs if not y.fixed]
    found: dict[Value, list[Candidate]] = {}
    for y in values:
        unscaled, exponent = (y.name, 0) if y.name in named else scale_of(y.name)
        name, perm = (unscaled, None) if unscaled in named else source_of(unscaled)
        if name in named:
            found[y] = [Candidate(name, named[name], perm, exponent=exponent)]
    if is_quantized(file):
        found = _moved_past_integers(found, values)
        found |= _guessed_from_op_names(values, found, source)
    for name, y in file.outputs.items():
        if (theirs := source.outputs.get(name)) and theirs.node:
            found[y] = [Candidate(name, theirs, tuple(range(theirs.rank)))]
    return {y: found[y] for y in values if y in found}


def _moved_past_integers(
    found: Mapping[Value, list[Candidate]], values: Sequence[Value]
) -> dict[Value, list[Candidate]]:
    """Old int8 files give a float tensor's name to its integers, and keep no true scale for them."""
    reals = {y.inputs[0]: y for y in reversed(values) if isinstance(y.op, ops.Dequantize)}
    moved = {y for y, candidates in found.items() if y in reals and candidates[0].value.dtype == F32}
    return {y: found[y] for y in found.keys() - moved} | {reals[y]: [replace(found[y][0], guess=True)] for y in moved}


def _guessed_from_op_names(
    values: Collection[Value], named: Mapping[Value, list[Candidate]], source: Graph
) -> dict[Value, list[Candidate]]:
    """A tensor that the source quantizes, or that a quantizer rescales, loses its name. Its op keeps the node's."""
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in source.nodes:
        for x in node.inputs:
            readers[x].append(node)
    results = {node.name: node.output for node in source.nodes if not node.output.fixed}
    ends = {name: y for y in values if y.node and (name := _REPEAT.sub("", y.node.name)) in results}
    starts = {y: results[name] for name, y in ends.items() if y not in named and y.dtype == F32}
    if rounding := is_quantized(source):
        starts |= {y: candidates[0].value for y, candidates in named.items() if isinstance(y.op, ops.Dequantize)}
    taken = {candidates[0].value for y, candidates in named.items() if y not in starts} | set(source.results)
    found = {}
    for y, start in starts.items():
        chain = [x for x in _fused(start, readers, taken) if x.name and (_is_quantization(x) or not rounding)]
        if chain and (rounding or _is_quantization(y)):
            found[y] = [Candidate(x.name, x, guess=True, exponent=scale_of(y.name)[1]) for x in chain]
    return found


def step_of(x: Value) -> float:
    """The largest quantization scale of a Quantize or a Dequantize; else 0."""
    return float(np.max(np.asarray(constant(x.inputs[1])))) if _is_quantization(x) and x.inputs[1].fixed else 0.0


def _is_quantization(x: Value) -> bool:
    return isinstance(x.op, ops.Quantize | ops.Dequantize)


def _fused(x: Value, readers: Mapping[Value, list[Node]], taken: Collection[Value]) -> Iterator[Value]:
    """`x`, and the results of the cheap ops after it that a converter may have fused with its op."""
    while x not in taken:
        yield x
        after = readers[x]
        if len(after) != 1 or heavy(after) or sum(not other.fixed for other in after[0].inputs) > 1:
            return
        x = after[0].output
