"""The tiles of a product on matrix units."""

from __future__ import annotations

import math
from typing import NamedTuple

from mnnconv.ir.symbolic import is_symbolic
from mnnconv.runtime.gpu.device import Device
from mnnconv.runtime.planning.view import View

WARP = 32


class WarpTile(NamedTuple):
    """The macros of mma.cl. All but `stages` are powers of two."""

    warp_rows: int
    warp_columns: int
    down: int
    across: int
    slices: int
    steps: int
    stages: int

    @property
    def items(self) -> int:
        return WARP * self.down * self.across * self.slices

    @property
    def rows(self) -> int:
        return self.warp_rows * self.down

    @property
    def vec4s(self) -> int:
        return self.warp_columns * self.across // 4

    @property
    def turn(self) -> int:
        """The vec4s of k that a work-group takes at a time."""
        return 4 * self.steps * self.slices

    @property
    def defines(self) -> list[str]:
        return [f"{name.upper()}={value}" for name, value in self._asdict().items()]

    @property
    def local_bytes(self) -> int:
        staged = 2 * self.stages * 4 * self.turn * (self.rows + 4 * self.vec4s)
        sums = 4 * self.slices * 16 * self.down * (4 * self.vec4s + 8)
        return max(staged, sums)

    def fits(self, device: Device) -> bool:
        return self.items <= device.largest_group and self.local_bytes < device.local_memory  # the driver adds some

    def cycles(self, groups: int, part: int) -> float:
        """A rough model of a unit's time for `groups` work-groups, each with `part` vec4s of k."""
        arithmetic, loads = self.rows * self.vec4s / 70, (self.rows + 4 * self.vec4s) / 8
        storing = 400 + self.rows * self.vec4s
        waiting = part / self.turn * (370 + self.warp_rows * self.warp_columns * self.steps / 12)
        return math.hypot(groups * (part * (arithmetic + loads) + storing), waiting)


# On an H200 these come within 3% of the best of 24 tiles, over the layers of usual networks at batches of 1 to 32.
TILES = (WarpTile(16, 32, 1, 1, 4, 2, 3), WarpTile(16, 32, 2, 1, 2, 2, 5), WarpTile(32, 32, 2, 2, 1, 4, 2),
         WarpTile(32, 64, 2, 2, 1, 2, 3))  # fmt: skip
# Each work-group along the columns repeats a prologue, so wide tiles do better there.
PROLOGUE_TILES = (TILES[0], WarpTile(16, 16, 1, 4, 2, 4, 2), WarpTile(16, 32, 1, 4, 1, 4, 2), TILES[-1])


def chunk(length: int, *factors: View) -> int:
    """How many halves to copy at a time from tensors that are aligned for vec4s, for sums over rows of `length`."""
    if is_symbolic(length, *(x.strides[-2] for x in factors)):  # or each other remainder would take a plan of its own
        return 4
    steps = (stride for x in factors for size, stride in zip(x.shape[:-1], x.strides, strict=False) if size > 1)
    return 8 if all(number % 8 == 0 for number in (length, *(x.offset for x in factors), *steps)) else 4


def pitch(stride: int, chunk: int) -> int:
    """An address must be aligned even where nothing is read, such as beyond an axis of size 1, which has any stride."""
    return 0 if stride % chunk else stride
