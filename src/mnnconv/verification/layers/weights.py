"""Comparing weights themselves, which finds a changed one that these inputs hide, as behind a ReLU that is off."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator

import numpy as np

from mnnconv import passes
from mnnconv.ir import Graph, Node, Value, constant
from mnnconv.verification.layers.noise import is_weights
from mnnconv.verification.layers.pieces import Piece

# Two arrays are versions of one if this share of their numbers are equal. Compression leaves few so.
_SHARE = 0.9
_EQUAL = 1e-5  # of the number
_DIFFERENT = 1e-3  # of the largest number


class Weights:
    """The weights of a source, fused as a converter fuses them."""

    def __init__(self, source: Graph) -> None:
        self._by_node: dict[str, list[Value]] = defaultdict(list)
        for node in passes.optimize(source).nodes:
            self._by_node[node.name] += _weights([node])

    def difference(self, file: Piece, source: Piece) -> str:
        """Empty unless an array of the file is one of the source with a few numbers changed."""
        theirs = dict.fromkeys(x for name in source.names for x in self._by_node[name])
        for x in dict.fromkeys(_weights(file.nodes)):
            ours = np.ravel(np.asarray(constant(x)))
            versions = [array for y in theirs if y.type.size == ours.size for array in _orders(y)]
            changes = [(at, array) for array in versions if (at := _changed(ours, array)) is not None]
            if changes and all(at.size for at, _ in changes):
                at, array = min(changes, key=lambda change: change[0].size)
                verb = "differs" if at.size == 1 else "differ"
                return (
                    f"{at.size:,} of its {ours.size:,} weights {verb}: "
                    f"the file has {ours[at[0]]:.6g} where the source gives {array[at[0]]:.6g}"
                )
        return ""


def _weights(nodes: Iterable[Node]) -> Iterator[Value]:
    for node in nodes:
        if not node.output.fixed:
            yield from filter(is_weights, node.inputs)
            yield from _weights(inner for graph in node.op.subgraphs for inner in graph.nodes)


def _orders(y: Value) -> Iterator[np.ndarray]:
    """A file may hold a matrix transposed."""
    array = np.asarray(constant(y))
    yield array.ravel()
    if array.ndim == 2:
        yield array.T.ravel()


def _changed(ours: np.ndarray, theirs: np.ndarray) -> np.ndarray | None:
    """The positions that differ; None if the arrays have too little in common, zeros apart."""
    if np.array_equal(ours, theirs):
        return np.arange(0)
    if not (np.isfinite(ours).all() and np.isfinite(theirs).all()):
        return None
    error, size = np.abs(ours - theirs), np.abs(theirs)
    if np.count_nonzero(error < _EQUAL * size) < _SHARE * max(np.count_nonzero(size), np.count_nonzero(ours)):
        return None
    return np.flatnonzero(error > _DIFFERENT * size.max())
