"""Attention, as one kernel or as two products around a softmax, and rotary embedding."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from mnnconv.ir import F32, Node, Type, ops
from mnnconv.ir.symbolic import ceil_div, hint, round_up
from mnnconv.ir.types import broadcast
from mnnconv.runtime.gpu import gemm, mma, vec4
from mnnconv.runtime.gpu.builder import Builder
from mnnconv.runtime.gpu.context import DeviceContext
from mnnconv.runtime.gpu.reduction import in_precision, over_rows
from mnnconv.runtime.gpu.script import MAX_LOOPS, Script, loops
from mnnconv.runtime.planning.attention import Heads, halves, queries_outside_heads
from mnnconv.runtime.planning.view import View

TEAM, BLOCK = 16, 64  # as in attention.cl
_UNFUSED = "by two products"


class Tile(NamedTuple):
    """The macros of attention.cl."""

    teams: int
    team_queries: int

    def __str__(self) -> str:
        return f"in one kernel, {self.queries}x{BLOCK}"

    @property
    def queries(self) -> int:
        return self.teams * self.team_queries

    @property
    def items(self) -> int:
        return self.teams * TEAM

    def local_bytes(self, depth: int, width: int) -> int:
        pitch, shares = depth // 4 | 1, self.queries * TEAM
        q_tile, k_tile, v_tile = self.queries * pitch, max(BLOCK * pitch, shares), BLOCK * ceil_div(width, 4)
        return vec4.FLOAT_BYTES * (q_tile + k_tile + v_tile) + F32.itemsize * shares


class WarpTile(NamedTuple):
    """The macros of mma_attention.cl."""

    warps: int
    block: int

    def __str__(self) -> str:
        return f"on matrix units, {self.queries}x{self.block}"

    @property
    def queries(self) -> int:
        return 16 * self.warps

    @property
    def items(self) -> int:
        return mma.WARP * self.warps

    def local_bytes(self, depth: int, width: int) -> int:
        stage_halves = self.block * sum(round_up(length, 16) + 8 for length in (depth, width))
        return 2 * 2 * stage_halves


# The second reads local memory less often, but leaves a device idle unless there are many queries.
TILES = (Tile(8, 2), Tile(8, 4))
WARP_TILES = (WarpTile(4, 64), WarpTile(4, 32), WarpTile(4, 16))  # the first that fits
Way = Tile | WarpTile | str


def can_attend(node: Node) -> bool:
    *batch, queries, width = node.types[0].sizes
    keys, depth = node.inputs[1].type.sizes[-2:]
    entries = math.prod(batch)
    products_fit = entries <= gemm.MAX_ENTRIES and all(size <= gemm.MAX_COLUMNS for size in (keys, depth, width))
    return products_fit and entries * queries * keys <= vec4.MAX_ELEMENTS and node.output.rank < MAX_LOOPS


def attention(node: Node, b: Builder) -> str:
    op, result = node.op, node.output
    assert isinstance(op, ops.Attention)
    if result.rank > 3 and result.type.sizes[-1] % 4 == 0:
        target = b.dense_output(result, queries_outside_heads(result.rank))
    else:
        target = b.vec4_output(result, result.rank - 1)
    q, k, v, mask, y = Heads.of(b, node, target)
    keys, depth, width = k.shape[-2], int(k.shape[-1]), int(y.shape[-1])  # the last two are compiled in
    shape = (*y.shape[:-1], keys)
    if op.causal:
        mask = _with_causal_mask(b, mask, *shape[-2:])
    mask = in_precision(b, mask).broadcast(shape) if mask else None

    def emit(script: Script, way: Way) -> None:
        if not isinstance(way, str):
            _fused(script, way, {"q": q, "k": k, "v": v}, mask, y, op)
            return
        scores, weights = vec4.empty(shape, y.dtype), vec4.empty(shape, y.dtype)
        gemm.multiply(script, q, k.move(-2, -1), scores)
        over_rows(script, "softmax", scores, weights, mask, factor=op.scale, zero_nans=op.zero_nans)
        gemm.multiply(script, weights, v, y)

    ways = _ways(b.context, hint(math.prod(y.shape[:-1])), depth, width)
    return f"attention {b.choose(f'attention {shape} {depth} {width}', ways, emit)}"


def _ways(context: DeviceContext, queries: int, depth: int, width: int) -> list[Way]:
    """The most promising first."""
    device = context.device
    if depth % 4 or not device.fast_local_memory:
        return [_UNFUSED]

    def fits(tile: Tile | WarpTile) -> bool:
        return tile.items <= device.largest_group and tile.local_bytes(depth, width) < device.local_memory

    if device.matrix_units and context.float_dtype != F32 and (tile := next(filter(fits, WARP_TILES), None)):
        return [tile, _UNFUSED]
    small, large = TILES
    tiles = [large, small] if queries >= 2 * large.queries * device.units or not fits(small) else [small]
    return [*filter(fits, tiles), _UNFUSED]


def _with_causal_mask(b: Builder, mask: View | None, queries: int, keys: int) -> View:
    causal = View.table((queries, keys), F32, _causal_mask, queries, keys)
    if mask is None:
        return causal
    both = View.empty(Type(F32, broadcast(mask.shape, causal.shape)).sizes, None, b.context.float_dtype)
    b.compute("add", [mask, causal], both)
    return both


def _causal_mask(queries: int, keys: int) -> np.ndarray:
    return np.where(ops.Attention.visible(queries, keys), 0, -np.inf).astype(F32)


def _fused(
    script: Script, tile: Tile | WarpTile, inputs: dict[str, View], mask: View | None, y: View, op: ops.Attention
) -> None:
    """Each of `inputs` has a row for each query or key."""
    *batch, queries, width = y.shape
    views = {name: vec4.readable(script, x).broadcast((*batch, *x.shape[-2:])) for name, x in inputs.items()}
    views |= {"y": y, **({"mask": mask} if mask else {})}
    keys, depth = inputs["k"].shape[-2:]
    pitches = {f"{name}_pitch": x.strides[-2] for name, x in views.items()}
    file, defines = "attention", [f"{name.upper()}={value}" for name, value in tile._asdict().items()]
    if isinstance(tile, WarpTile):
        file, chunk = "mma_attention", mma.chunk(depth, views["k"], views["v"])
        pitches |= {name: mma.pitch(pitches[name], chunk) for name in ("k_pitch", "v_pitch")}
        defines += [f"CHUNK={chunk}", "MASKED"] if mask else [f"CHUNK={chunk}"]
    script.launch(
        f"{file}.attend",
        (ceil_div(queries, tile.queries) * tile.items, math.prod(batch)),
        tile.items,
        [*defines, f"DEPTH={int(depth) // 4}", f"WIDTH={ceil_div(int(width), 4)}"],
        queries=queries,
        keys=keys,
        factor=op.scale,
        zero_nans=op.zero_nans,
        mask_step=mask.strides[-1] if mask else 0,
        **views,
        **pitches,
        **loops(batch, "batch", **{name: x.strides[:-2] for name, x in views.items()}),
    )


def rotary(node: Node, b: Builder) -> str:
    """The rotated halves are multiplied by the sines first, and one more launch adds x * cos to both."""
    assert isinstance(node.op, ops.Rotary)
    source, cosines, sines = (b[value] for value in node.inputs)
    turned = View.empty(source.shape, source.order)
    x, sin, products = (halves(view, source.shape, node.op.interleaved) for view in (source, sines, turned))
    b.compute("mul", [x[1], sin[0]], products[0], function="neg")
    b.compute("mul", [x[0], sin[1]], products[1])
    b.compute("multiply_add", [source, cosines, turned], b.output(node.output, source.order))
    return "rotary"
