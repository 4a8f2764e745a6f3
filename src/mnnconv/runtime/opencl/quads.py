"""Tensors whose last axis kernels read and write four elements at a time."""

from __future__ import annotations

from collections.abc import Sequence

from mnnconv.runtime.opencl.script import Script
from mnnconv.runtime.planning.tensor import Tensor


def padded(channels: int) -> int:
    return channels + -channels % 4


def count(x: Tensor) -> int:
    """The quads in a tensor."""
    return x.size // x.shape[-1] * padded(x.shape[-1]) // 4


def empty(shape: Sequence[int], itemsize: int) -> Tensor:
    """Row-major, with room for the last quad of each row."""
    return Tensor.empty((*shape[:-1], padded(shape[-1])), None, itemsize).slice(len(shape) - 1, 0, shape[-1])


def aligned(x: Tensor) -> bool:
    steps = (stride for size, stride in zip(x.shape[:-1], x.strides, strict=False) if size > 1)
    return x.adjacent and all(position % 4 == 0 for position in (x.offset, *steps))


def copied(script: Script, x: Tensor, itemsize: int) -> Tensor:
    y = empty(x.shape, itemsize)
    return script.prepare([x], "quads", y, lambda target: target.copy(x, y))


def readable(script: Script, x: Tensor) -> Tensor:
    """`x` if it is aligned and in the precision of the run, and otherwise a copy that is."""
    return x if aligned(x) and x.itemsize == script.shop.real else copied(script, x, script.shop.real)


def rows(script: Script, x: Tensor) -> Tensor:
    """Readable, and with all its rows evenly spaced."""
    return copied(script, x, script.shop.real) if x.pitch is None else readable(script, x)


def vector(script: Script, x: Tensor) -> Tensor:
    """Parameters per channel: in single precision, row-major, and at the start of a buffer."""
    fits = x.buffer.origin and x.contiguous and aligned(x) and not x.offset and x.itemsize == 4
    return x if fits else copied(script, x, 4)


def stacked(script: Script, vectors: Sequence[Tensor]) -> Tensor:
    """Parameters of one shape, each as `vector` lays it out, along a new first axis."""
    if len(vectors) == 1:
        return vector(script, vectors[0]).unsqueeze(0)
    table = empty((len(vectors), *vectors[0].shape), 4)

    def fill(target: Script) -> None:
        for i, x in enumerate(vectors):
            target.copy(x, table.slice(0, i, i + 1))

    return script.prepare(vectors, "stacked", table, fill)
