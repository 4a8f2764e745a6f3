"""Ops that trade blocks of an N,C,... image for channels or for batch entries."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from mnnconv.ir import build
from mnnconv.ir.op import Composite
from mnnconv.ir.ops.shape import Pad, Slice
from mnnconv.ir.types import require
from mnnconv.ir.value import Value


@dataclass(frozen=True)
class DepthToSpace(Composite):
    """The input's channels are ordered (row, column, channel) for "dcr" and (channel, row, column) for "crd"."""

    block: int
    mode: Literal["dcr", "crd"] = "dcr"

    def expand(self, x: Value) -> Value:
        require(x.rank == 4 and self.block > 0, "depth-to-space needs an image and a block size")
        (n, channels, h, w), b = x.dims(), self.block
        c = channels // (b * b)
        if self.mode == "dcr":
            y = x.reshape(n, b, b, c, h, w).transpose((0, 3, 4, 1, 5, 2))
        else:
            y = x.reshape(n, c, b, b, h, w).transpose((0, 1, 4, 2, 5, 3))
        return y.reshape(n, c, h * b, w * b)


@dataclass(frozen=True)
class SpaceToDepth(Composite):
    """The inverse of `DepthToSpace` in "dcr" order."""

    block: int

    def expand(self, x: Value) -> Value:
        require(x.rank == 4 and self.block > 0, "space-to-depth needs an image and a block size")
        (n, c, h, w), b = x.dims(), self.block
        y = x.reshape(n, c, h // b, b, w // b, b).transpose((0, 3, 5, 1, 2, 4))
        return y.reshape(n, c * b * b, h // b, w // b)


@dataclass(frozen=True)
class SpaceToBatch(Composite):
    """(x, pads [len(block), 2]): TensorFlow's op, over the axes after N and C."""

    block: tuple[int, ...]

    def expand(self, x: Value, pads: Value) -> Value:
        count = len(self.block)
        require(x.rank == count + 2 and min(self.block) > 0, "space-to-batch needs a block size for each axis")
        x = Pad(tuple(range(2, x.rank)))(x, pads, build.full((), 0, x.dtype))
        n, c, *sizes = x.dims()
        coarse = [size // b for size, b in zip(sizes, self.block, strict=True)]
        y = x.reshape(n, c, *(size for pair in zip(coarse, self.block, strict=True) for size in pair))
        y = y.transpose((*range(3, y.rank, 2), 0, 1, *range(2, y.rank, 2)))
        return y.reshape(n * math.prod(self.block), c, *coarse)


@dataclass(frozen=True)
class BatchToSpace(Composite):
    """(x, crops [len(block), 2]): the inverse of `SpaceToBatch`."""

    block: tuple[int, ...]

    def expand(self, x: Value, crops: Value) -> Value:
        count = len(self.block)
        require(x.rank == count + 2 and min(self.block) > 0, "batch-to-space needs a block size for each axis")
        batch, c, *coarse = x.dims()
        n = batch // math.prod(self.block)
        sizes = [size * b for size, b in zip(coarse, self.block, strict=True)]
        y = x.reshape(*self.block, n, c, *coarse)
        y = y.transpose((count, count + 1, *(axis for i in range(count) for axis in (count + 2 + i, i))))
        starts, ends = build.take(crops, 0, axis=1), build.vector(*sizes) - build.take(crops, 1, axis=1)
        return Slice(tuple(range(2, x.rank)), (1,) * count)(y.reshape(n, c, *sizes), starts, ends)
