"""Stock's sparse form of float weights: the entries that are not zero, and their positions.

Its CPU backend has kernels for that form in float32. In float16, and on a GPU, it expands it to dense weights.
"""

from __future__ import annotations

import math

import numpy as np

from mnnconv.ir import Dims
from mnnconv.schema import tables as t

# A kernel takes the weights of 1 or 4 neighbouring outputs at once. On x86, one of them costs this many dense ones.
_COSTS = {1: 5.0, 4: 2.0}
# A kernel always computes a tile of up to this many positions. With fewer, it works on stale memory, whose denormal
# numbers can make it hundreds of times as slow.
_TILE = 48


def fills_a_tile(shape: Dims) -> bool:
    """Whether a convolution's result has enough positions. An image of an open size is taken to have."""
    batch, _, *image = shape
    return None in image or (batch or 1) * math.prod(n or 1 for n in image) >= _TILE


def store_sparse(table: t.Convolution2D) -> None:
    """Give a convolution's float weights that form, if it gains by it."""
    if table.weight is None or not table.common or table.common.group > 1:  # stock gives each group all the entries
        return
    weights = table.weight.reshape(table.common.outputCount, -1)
    filled = weights != 0
    block = min(_COSTS, key=lambda block: _COSTS[block] * _count(filled, block)[0])
    entries, blocks = _count(filled, block)
    if not 0 < _COSTS[block] * entries <= weights.size:
        return
    counts = {"NNZElement": entries, "blockNumber": blocks, "sparseBlockKernel": 1, "sparseBlockOC": block}
    args = [t.Attribute(key=key, i=count) for key, count in sorted(counts.items())]  # stock bisects them
    table.sparseParameter = t.SparseCommon(method="SIMD_OC" if block > 1 else "RANDOM", args=args)
    index = np.flatnonzero(filled).astype(np.uint32)
    table.quanParameter = t.IDSTQuan(alpha=weights[filled], index=index, weightSize=weights.size)
    table.weight = None


def _count(filled: np.ndarray, block: int) -> tuple[int, int]:
    """The weights that a kernel reads, and their blocks. Each output after the last whole block stands alone."""
    whole = len(filled) // block * block
    blocks, rest = int(filled[:whole].reshape(-1, block, filled.shape[1]).any(1).sum()), int(filled[whole:].sum())
    return blocks * block + rest, blocks + rest


def has_sparse(net: t.Net) -> bool:
    ops = [*net.oplists, *(op for graph in net.subgraphs for op in graph.nodes)]
    return any(getattr(op.main, "sparseParameter", None) for op in ops)
