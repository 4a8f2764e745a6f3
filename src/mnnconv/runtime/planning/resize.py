"""The tables that a resize reads."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from mnnconv.ir import F32, I32, Node, ops
from mnnconv.runtime.planning.view import View

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_MAX_CACHED_OUTPUTS = 1024


def resize_taps(node: Node, axis: int | None) -> tuple[View, View]:
    """The cells and the weights of `Resize.taps` along one spatial axis. With no axis, those of a single cell."""
    op, (source, target) = node.op, node.inputs
    assert isinstance(op, ops.Resize)
    if axis is None:
        return View.of(np.zeros((1, 1), I32)), View.of(np.ones((1, 1), F32))
    shape = (node.types[0].sizes[2 + axis], _TAPS[op.mode])
    arguments = (op, source.type.sizes[2 + axis], target.items[axis])
    return View.table(shape, I32, _cells, *arguments), View.table(shape, F32, _weights, *arguments)


_cached_taps = lru_cache(128, typed=True)(ops.Resize.taps)


def _taps(op: ops.Resize, size: int, target: float) -> tuple[np.ndarray, np.ndarray]:
    """Small tables are kept, as the same side comes again in many shapes."""
    small = (op.output_size(size, target) or 0) <= _MAX_CACHED_OUTPUTS
    return _cached_taps(op, size, target) if small else op.taps(size, target)


def _cells(op: ops.Resize, size: int, target: float) -> np.ndarray:
    return np.ascontiguousarray(_taps(op, size, target)[0])


def _weights(op: ops.Resize, size: int, target: float) -> np.ndarray:
    return np.ascontiguousarray(_taps(op, size, target)[1])
