"""Which tensors of the source a tensor of the file may stand for, and in what form."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from mnnconv.ir import F32, Const, Graph, Node, Perm, Value, channels_first, channels_last, constant, inverse, ops
from mnnconv.passes import source_of
from mnnconv.runtime.partition import heavy
from mnnconv.verify.oracle import is_quantized


@dataclass(frozen=True, eq=False)
class Match:
    """The file holds the source's `value`, which was `array` in its framework, transposed and reshaped to `shape`."""

    name: str
    value: Value
    array: np.ndarray
    perm: Perm
    shape: tuple[int, ...]
    dtype: np.dtype

    @property
    def expected(self) -> np.ndarray:
        return np.asarray(constant(self.to_file(Const(self.array))))

    @property
    def step(self) -> float | None:
        """The distance between neighbouring values, if the source rounds this tensor."""
        if not isinstance(self.value.op, ops.Quantize | ops.Dequantize):
            return None
        return float(np.max(np.asarray(constant(self.value.inputs[1])))) if self.dtype == F32 else 1.0

    def to_file(self, x: Value) -> Value:
        if rounding := self._rounding:
            x = ops.Dequantize(rounding.axis)(x.astype(self.value.dtype), *self.value.inputs[1:])
        return _shaped(x.transpose(self.perm), self.shape).astype(self.dtype)

    def to_source(self, y: Value) -> Value:
        if self.shape != (moved := self.array.transpose(self.perm).shape):
            y = _shaped(y, moved)
        y = y.transpose(inverse(self.perm))
        if rounding := self._rounding:
            y = rounding(y, *self.value.inputs[1:])
        return y.astype(self.value.dtype)

    @property
    def _rounding(self) -> ops.Quantize | None:
        """Where the source stores integers and the file names the numbers that they stand for."""
        op = self.value.op
        return op if isinstance(op, ops.Quantize) and self.dtype == F32 else None


def _shaped(x: Value, shape: tuple[int, ...]) -> Value:
    return x if x.shape == shape else x.reshape(*shape)


@dataclass(frozen=True)
class Claim:
    """A source tensor that a value of the file should equal. A `guess` rests on the name of an op alone."""

    name: str
    value: Value
    perm: Perm | None = None
    guess: bool = False

    def matches(self, theirs: np.ndarray, ours: np.ndarray) -> list[Match]:
        """One for each layout that fits. Stock's converter moves the channels and keeps the name."""
        rank = theirs.ndim
        perms = [tuple(range(rank)), *([channels_first(rank), channels_last(rank)] if rank > 2 else [])]
        if self.perm is not None and len(self.perm) == rank:
            perms = [self.perm]
        fitting = [perm for perm in perms if theirs.transpose(perm).shape == ours.shape]
        if not fitting and theirs.size and theirs.squeeze().shape == ours.squeeze().shape:
            fitting = perms[:1]
        if not fitting and not self.guess:
            return [Match(self.name, self.value, theirs, perms[0], theirs.transpose(perms[0]).shape, ours.dtype)]
        return [Match(self.name, self.value, theirs, perm, ours.shape, ours.dtype) for perm in fitting]


def claims(file: Graph, source: Graph) -> dict[Value, list[Claim]]:
    """For the computed values of `file`, in order."""
    named = {y.name: y for node in source.nodes for y in node.outputs if y.name and not y.fixed}
    values = [y for node in file.nodes for y in node.outputs if not y.fixed]
    found: dict[Value, list[Claim]] = {}
    for y in values:
        name, perm = (y.name, None) if y.name in named else source_of(y.name)
        if name in named:
            found[y] = [Claim(name, named[name], perm)]
    for name, y in file.outputs.items():
        if (theirs := source.outputs.get(name)) and theirs.node:
            found[y] = [Claim(name, theirs, tuple(range(theirs.rank)))]
    if is_quantized(source):
        found = _guesses(values, source, {claim.value for group in found.values() for claim in group}) | found
    return {y: found[y] for y in values if found.get(y)}


def _guesses(values: Collection[Value], source: Graph, taken: Collection[Value]) -> dict[Value, list[Claim]]:
    """A source's integer tensors leave no name in a file, but the ops that compute them do."""
    readers: dict[Value, list[Node]] = defaultdict(list)
    for node in source.nodes:
        for x in node.inputs:
            readers[x].append(node)
    results = {node.name: node.output for node in source.nodes if not node.output.fixed}
    ends = {y.node.name: y for y in values if y.node and y.node.name in results}
    found = {}
    for name, y in ends.items():
        chain = [x for x in _fused(results[name], readers, taken) if x.name]
        rounded = [x for x in chain if isinstance(x.op, ops.Quantize | ops.Dequantize)]
        found[y] = [Claim(x.name, x, guess=True) for x in rounded or chain]
    return found


def _fused(x: Value, readers: Mapping[Value, list[Node]], taken: Collection[Value]) -> Iterator[Value]:
    """The result of a source node, and what light ops make of it alone."""
    while x not in taken:
        yield x
        after = readers[x]
        if len(after) != 1 or heavy(after) or sum(not other.fixed for other in after[0].inputs) > 1:
            return
        x = after[0].output
