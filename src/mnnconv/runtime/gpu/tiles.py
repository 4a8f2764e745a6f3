"""The ways to cut a matrix product into work-groups and work-items, and which are worth trying."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from mnnconv.ir.symbolic import ceil_div, hint
from mnnconv.runtime.gpu import mma
from mnnconv.runtime.gpu.device import Device
from mnnconv.runtime.gpu.vec4 import FLOAT_BYTES


class Tile(NamedTuple):
    """The macros of gemm.cl."""

    item_rows: int
    item_vec4s: int
    down: int
    across: int
    slices: int
    stage: int
    halves: int = 0

    @property
    def items(self) -> int:
        return self.down * self.across * self.slices

    @property
    def rows(self) -> int:
        return self.item_rows * self.down

    @property
    def vec4s(self) -> int:
        return self.item_vec4s * self.across

    @property
    def turn(self) -> int:
        """The vec4s of k that a work-group takes at a time."""
        return self.slices * max(self.stage, 1)

    @property
    def defines(self) -> list[str]:
        return [f"{name.upper()}={value}" for name, value in self._asdict().items()]

    def fits(self, device: Device) -> bool:
        staged = self.rows * (self.turn + 1) + 4 * self.turn * self.vec4s if self.stage else 0
        sums = self.items * self.item_rows if self.slices > 1 else 1
        vec4s = ceil_div(staged + 1, 2) + sums if self.halves else max(staged, sums)
        return self.items <= device.largest_group and FLOAT_BYTES * vec4s <= device.local_memory

    def cycles(self, groups: int, part: int, taps: int = 1) -> float:
        """A rough model. A unit shares its arithmetic and loads among its groups; each turn waits for memory once."""
        arithmetic = self.rows * self.vec4s / 8 * (1 + 2 / self.item_rows + 0.5 / self.item_vec4s)
        loads = (self.rows * taps + 4 * self.vec4s) / 2
        return math.hypot(groups * (part * (arithmetic + loads) + 500), 600 * part / self.turn)


# Each tile is a program to compile, so the default level has few. The staged ones were picked from some fifty on an
# H200; those of seven rows divide the images of the many networks that take 224 x 224 pixels.
STAGED = (Tile(4, 1, 8, 8, 2, 4), Tile(4, 1, 8, 8, 4, 4), Tile(2, 1, 8, 4, 8, 4), Tile(7, 1, 4, 8, 8, 4),
          Tile(7, 1, 8, 8, 4, 4), Tile(8, 1, 8, 16, 1, 4), Tile(1, 1, 1, 4, 64, 0))  # fmt: skip
SEPARABLE = (Tile(4, 1, 8, 8, 2, 4), Tile(2, 1, 4, 4, 16, 4))
NORMALIZED = (Tile(4, 1, 8, 8, 2, 4), Tile(4, 1, 4, 16, 4, 4))
DIRECT = (Tile(4, 2, 8, 8, 1, 0), Tile(4, 1, 8, 4, 1, 0), Tile(1, 1, 1, 8, 4, 0))
WIDE = (Tile(4, 1, 16, 8, 1, 8), Tile(2, 1, 16, 4, 4, 2), Tile(4, 1, 4, 4, 16, 4), Tile(8, 2, 16, 8, 2, 4),
        Tile(2, 1, 16, 8, 1, 0), Tile(2, 1, 4, 8, 8, 0))  # fmt: skip
SINGLE = Tile(4, 1, 1, 1, 1, 0)  # for a device that no other fits
ALL = tuple(dict.fromkeys((*STAGED, *SEPARABLE, *DIRECT, *WIDE)))
PARTS = (1, 2, 3, 4, 6, 8, 12, 16)
TRIALS = {"none": 1, "fast": 8, "wide": 100}
_ROW_CYCLES = {"PROLOGUE": 0.3, "NORMALIZED": 0.5}  # for each vec4 of x, in every work-group that reads it


@dataclass(frozen=True)
class Size:
    """A batch of products. The columns and the depth count vec4s."""

    entries: int
    rows: int
    columns: int
    depth: int
    features: tuple[str, ...] = ()  # macros of the kernel

    @property
    def separable(self) -> bool:
        return "SEPARABLE" in self.features

    def at_present(self) -> Size:
        """A copy with each symbolic size at its present value."""
        return Size(hint(self.entries), hint(self.rows), hint(self.columns), hint(self.depth), self.features)


@dataclass(frozen=True)
class Tiling:
    """A tile, and how many vec4s of k each work-group takes."""

    tile: Tile | mma.WarpTile
    part: int

    def __str__(self) -> str:
        return f"{'x'.join(map(str, self.tile))}/{self.part}"

    def groups(self, size: Size) -> tuple[int, int, int]:
        parts = ceil_div(size.depth, self.part)
        return ceil_div(size.rows, self.tile.rows), ceil_div(size.columns, self.tile.vec4s), size.entries * parts


def staging(device: Device) -> bool:
    """Whether products do best to go through local memory."""
    return device.fast_local_memory and not device.advised_memory and all(tile.fits(device) for tile in SEPARABLE)


@lru_cache(1024)
def tilings(device: Device, tuning: str, size: Size, half: bool = False) -> list[Tiling]:
    """The tilings that are worth timing, the most promising first.

    In `half` precision they multiply halves if the device can. The last is then one that any device can run.
    """
    usual, normalized = STAGED if staging(device) else DIRECT, "NORMALIZED" in size.features
    tiles = SEPARABLE if size.separable else NORMALIZED if normalized else ALL if tuning == "wide" else usual
    plain, trials = _ranked(device, size, tiles), TRIALS[tuning]
    half = half and size.rows > 1  # a single row only waits for the weights
    if half and device.matrix_units and not size.separable:
        warp_tiles = mma.PROLOGUE_TILES if "PROLOGUE" in size.features else mma.TILES
        return _ranked(device, size, warp_tiles)[:trials] + plain[:1]
    if half and device.half_arithmetic and not normalized:  # which passes floats through the tiles
        return _ranked(device, size, [tile._replace(halves=1) for tile in tiles])[:trials] + plain[:1]
    return plain[:trials]


def _ranked(device: Device, size: Size, tiles: Sequence[Tile | mma.WarpTile]) -> list[Tiling]:
    found = {}
    for tile in [tile for tile in tiles if tile.fits(device)] or [SINGLE]:
        for parts in (1,) if size.separable else PARTS:
            tiling = Tiling(tile, ceil_div(size.depth, parts * tile.turn) * tile.turn)
            if parts == 1 or math.prod(tiling.groups(size)) <= 4 * device.units:
                found[tiling] = _cycles(device, size, tiling)
    return sorted(found, key=found.__getitem__)


def _cycles(device: Device, size: Size, tiling: Tiling) -> float:
    tile, groups = tiling.tile, ceil_div(math.prod(tiling.groups(size)), device.units)
    if isinstance(tile, Tile) and size.separable:
        return tile.cycles(groups, tiling.part, taps=9)
    second_launch = 16_000 if tiling.part < size.depth else 0
    prologue = groups * tile.rows * tiling.part * sum(_ROW_CYCLES.get(feature, 0) for feature in size.features)
    return tile.cycles(groups, tiling.part) + prologue + second_launch
