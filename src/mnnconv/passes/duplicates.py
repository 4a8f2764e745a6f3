"""Common subexpression elimination, for nodes and for constants."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from mnnconv.ir import Const, Node, Value, ops, sizes

# A constant up to this size is keyed by all its bytes, and a larger one by this many of its elements.
SAMPLES = 64
COMMUTATIVE = frozenset({"add", "mul", "sqdiff", "eq", "ne", "and", "or", "xor"})


class Duplicates:
    """Remembers the nodes of one sweep."""

    def __init__(self) -> None:
        self.nodes: dict[Hashable, tuple[Value, ...]] = {}
        self.firsts: dict[Const, Const] = {}
        self.alike: dict[Hashable, list[Const]] = {}

    def merge(self, node: Node) -> Sequence[Value] | None:
        """The outputs of an earlier node that computes the same, or of this one over shared weights."""
        if node.op.draws:
            return None
        inputs = tuple([self._first(x) if isinstance(x, Const) else x for x in node.inputs])
        if inputs != node.inputs:
            repeats = (old for new, old in zip(inputs, node.inputs, strict=True) if new is not old)
            if any((x.type.size or 0) > SAMPLES for x in repeats):
                return node.op.apply(*inputs)
        outputs = node.outputs
        earlier = self.nodes.setdefault(_key(node, inputs), outputs)
        return None if earlier == outputs else earlier

    def _first(self, x: Const) -> Const:
        if x not in self.firsts:
            array, first = x.array, x
            samples = array if array.size < 2 * SAMPLES else _samples(array)
            alike = self.alike.setdefault((x.dtype, x.shape, samples.tobytes()), [])
            if alike:  # only the latest few are compared, so that many near-equal constants cannot take quadratic time
                first = next((y for y in alike[-4:] if samples is array or same_bits(array, y.array)), x)
            if first is x:
                alike.append(x)
            self.firsts[x] = first
        return self.firsts[x]


def _samples(array: np.ndarray) -> np.ndarray:
    step = array.size // SAMPLES
    return array.reshape(-1)[::step] if array.flags.c_contiguous else array.flat[::step]


def same_bits(a: np.ndarray, b: np.ndarray) -> bool:
    if a.__array_interface__ == b.__array_interface__:
        return True
    bits = f"u{a.itemsize}"
    return a.dtype == b.dtype and np.array_equal(a.view(bits), b.view(bits))


def _key(node: Node, inputs: tuple[Value, ...]) -> Hashable:
    """Shape arithmetic is keyed by its symbolic result, so that two ways to compute one size merge."""
    items = sizes.items(node.output) if len(node.types) == 1 and len(node.types[0].shape) <= 1 else ()
    if items and None not in items and not all(isinstance(item, int) for item in items):
        return node.types, items
    if isinstance(node.op, ops.Binary) and node.op.kind in COMMUTATIVE:
        return node.op, frozenset(inputs)
    return node.op, inputs
