"""Tensors laid out for vec4 access: kernels read and write four elements of the last axis at a time."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mnnconv.ir import F32, INT_MAX
from mnnconv.ir.symbolic import round_up
from mnnconv.runtime.gpu.script import Script
from mnnconv.runtime.planning.view import View

FLOAT_BYTES = 16  # of a float4
# Positions are 32-bit, and padding to whole vec4s can make a tensor four times as large.
MAX_ELEMENTS = INT_MAX // 4


def padded(channels: int) -> int:
    return round_up(channels, 4)


def count(x: View) -> int:
    """The vec4s in a tensor."""
    return x.size // x.shape[-1] * padded(x.shape[-1]) // 4


def empty(shape: Sequence[int], dtype: np.dtype) -> View:
    """Row-major, with room for the last vec4 of each row."""
    return View.empty((*shape[:-1], padded(shape[-1])), None, dtype).section(-1, 0, shape[-1])


def aligned(x: View) -> bool:
    steps = (stride for size, stride in zip(x.shape[:-1], x.strides, strict=False) if size > 1)
    return x.adjacent and all(position % 4 == 0 for position in (x.offset, *steps))


def copied(script: Script, x: View, dtype: np.dtype) -> View:
    y = empty(x.shape, dtype)
    return script.prepare([x], "vec4s", y, lambda target: target.copy(x, y))


def readable(script: Script, x: View) -> View:
    """`x` if it is aligned and in the precision of the run, and otherwise a copy that is."""
    return x if aligned(x) and x.dtype == script.context.float_dtype else copied(script, x, script.context.float_dtype)


def rows(script: Script, x: View) -> View:
    """Readable, and with all its rows evenly spaced."""
    return copied(script, x, script.context.float_dtype) if x.pitch is None else readable(script, x)


def vector(script: Script, x: View) -> View:
    """Parameters per channel: in single precision, row-major, and at the start of a buffer."""
    fits = x.buffer.origin and x.contiguous and aligned(x) and not x.offset and x.dtype == F32
    return x if fits else copied(script, x, F32)


def stacked(script: Script, vectors: Sequence[View]) -> View:
    """Parameters of one shape, each as `vector` lays it out, along a new first axis."""
    if len(vectors) == 1:
        return vector(script, vectors[0]).unsqueeze(0)
    table = empty((len(vectors), *vectors[0].shape), F32)

    def fill(target: Script) -> None:
        for i, x in enumerate(vectors):
            target.copy(x, table.slice(0, i, i + 1))

    return script.prepare(vectors, "stacked", table, fill)
