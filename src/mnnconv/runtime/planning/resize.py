"""The tables that a resize reads."""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from mnnconv.ir import F32, I32, Node, ops
from mnnconv.ir.symbolic import SLACK, hint, is_symbolic, upper_bound
from mnnconv.runtime.planning.view import View

_TAPS = {"nearest": 1, "linear": 2, "cubic": 4}
_MAX_CACHED_OUTPUTS = 1024
# A table that many sizes share is made for at least this size. Its outputs are few enough for exact float32 positions.
_LEAST_ROOM, _MAX_SHARED_OUTPUTS = 1024, 1 << 16


def resize_taps(node: Node, axis: int | None) -> tuple[View, View]:
    """The cells and the weights of `Resize.taps` along one spatial axis. With no axis, those of a single cell."""
    op, (source, target) = node.op, node.inputs
    assert isinstance(op, ops.Resize)
    if axis is None:
        return View.of(np.zeros((1, 1), I32)), View.of(np.ones((1, 1), F32))
    shape = (node.types[0].sizes[2 + axis], _TAPS[op.mode])
    size, wanted = source.type.sizes[2 + axis], target.late_items[axis]
    room = max(SLACK * hint(size), _LEAST_ROOM)
    if is_symbolic(size) and isinstance(wanted, float) and _repeats_cells(op, room, wanted):
        cells, weights = _taps(op, upper_bound(size, room), wanted)
        return View.of(cells).section(0, 0, shape[0]), View.of(weights).section(0, 0, shape[0])
    arguments = (op, size, wanted)
    return View.table(shape, I32, _cells, *arguments), View.table(shape, F32, _weights, *arguments)


def _repeats_cells(op: ops.Resize, size: int, scale: float) -> bool:
    """Whether the taps for any smaller size are the first of those for `size`, so that one table serves them all."""
    floors = op.mode == "nearest" and op.rounding == "floor" and op.coordinates in ("asymmetric", "tf_half_pixel")
    return floors and scale.is_integer() and size * scale <= _MAX_SHARED_OUTPUTS


_cached_taps = lru_cache(128, typed=True)(ops.Resize.taps)


def _taps(op: ops.Resize, size: int, target: float) -> tuple[np.ndarray, np.ndarray]:
    """Small tables are kept, as the same side comes again in many shapes."""
    small = (op.output_size(size, target) or 0) <= _MAX_CACHED_OUTPUTS
    return _cached_taps(op, size, target) if small else op.taps(size, target)


def _cells(op: ops.Resize, size: int, target: float) -> np.ndarray:
    return np.ascontiguousarray(_taps(op, size, target)[0])


def _weights(op: ops.Resize, size: int, target: float) -> np.ndarray:
    return np.ascontiguousarray(_taps(op, size, target)[1])
