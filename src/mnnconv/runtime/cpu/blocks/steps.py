"""The steps of `BlockDense` layers. Layers with one input share a call, which rounds that input once."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from mnnconv.ir import Node, Value, ops
from mnnconv.ir.symbolic import ceil_div, clamp, minimum
from mnnconv.runtime.block_dense import PANEL, BlockDense
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.dataflow import Dataflow, Step
from mnnconv.runtime.planning.fusion import FusedOp, fuse_product
from mnnconv.runtime.planning.layout import pitched
from mnnconv.runtime.planning.view import View

_LAYERS = ("first", "second", "third")
_FUNCTIONS = ("identity", "silu", "gelu", "gelu_tanh")
# A chunk of rows is whole tiles on every instruction set. The longest reads each weight seldom enough.
_TILE_ROWS, _MAX_CHUNK_TILES = 12, 8
_SUMMARY_BYTES = 12  # of a `block_summary`


def step(flow: Dataflow, node: Node) -> Step:
    siblings = [other for other in flow.readers[node.inputs[0]] if other not in flow.taken and _alike(node, other)]
    layers = {other: _fused(flow, other) for other in siblings}
    own = layers.pop(node)
    for other in layers.values():
        for gate, up in (own, other), (other, own):
            if product := _gated_product(flow, gate, up):
                return Step([*gate.nodes, up.node, product], partial(_emit, [gate, up], product.output))
    merged = [own, *(layer for layer in layers.values() if not layer.stages)][: len(_LAYERS)]
    if own.stages or len(merged) == 1:
        return Step(own.nodes, partial(_emit, [own], None))
    return Step([layer.node for layer in merged], partial(_emit, merged, None), early=True)


def _op(node: Node) -> BlockDense:
    assert isinstance(node.op, BlockDense)
    return node.op


def _alike(node: Node, other: Node) -> bool:
    return isinstance(other.op, BlockDense) and other.op.panels.block == _op(node).panels.block


def _fused(flow: Dataflow, node: Node) -> FusedOp:
    """The layer with what follows it, if the kernel has all of those stages."""
    layer = fuse_product(flow, node)
    if layer.function in _FUNCTIONS and not layer.affine and not layer.slope:
        return layer
    act = _op(node).act
    return FusedOp([node], node.output, clip=act, stages=["clip"]) if act else FusedOp([node], node.output)


def _gated_product(flow: Dataflow, gate: FusedOp, up: FusedOp) -> Node | None:
    """The node that multiplies the results of the two layers, if nothing else needs them."""
    product = flow.sole_reader(gate.output)
    if not product or product.op != ops.Binary("mul") or flow.sole_reader(up.output) is not product:
        return None
    return product if not up.stages and gate.output.type == up.output.type else None


def _emit(layers: Sequence[FusedOp], product: Value | None, b: Builder) -> str:
    """With a `product`, the layers are a gate and what it multiplies."""
    main = layers[0]
    x, panels = pitched(b, b[main.node.inputs[0]]), _op(main.node).panels
    results = [product] if product else [layer.output for layer in layers]
    ys = [b.output(y, range(y.rank)) for y in results]
    residual = main.residual and pitched(b, b[main.residual].broadcast(main.output.type.sizes))

    rows, row_bytes = x.size // panels.depth, panels.blocks * (8 * panels.octets + _SUMMARY_BYTES)
    most_rows = _TILE_ROWS * clamp(b.machine.cache // 3 // (_TILE_ROWS * row_bytes), 1, _MAX_CHUNK_TILES)
    chunk_rows = minimum(rows, most_rows)
    count = sum(_op(layer.node).panels.count for layer in layers[: len(ys)])
    weights = sum(_op(layer.node).panels.size for layer in layers)
    b.call(
        "block_dense",
        ceil_div(rows, most_rows) * count,
        weights // 4 + rows * b.machine.vectors(weights) // 2,  # reading the weights, and multiplying them
        scratch=chunk_rows * (2 * PANEL * 4 + row_bytes),
        x=x,
        x_stride=x.pitch,
        residual=residual,
        residual_stride=residual.pitch if residual else 0,
        rows=rows,
        chunk_rows=chunk_rows,
        depth=panels.depth,
        block=panels.block,
        gated=product is not None,
        low=main.clip.low,
        high=main.clip.high,
        function=main.function,
        **{name: _layer(b, layer.node, y) for name, layer, y in zip(_LAYERS, layers, [*ys, None], strict=False)},
    )
    widths = ", ".join(f"{_op(layer.node).panels.bits}-bit" for layer in layers)
    return main.describe(f"{'gated ' if product else ''}{widths} blocks")


def _layer(b: Builder, node: Node, y: View | None) -> dict[str, Any]:
    panels, (_, data, bias) = _op(node).panels, node.inputs
    form = {"columns": panels.columns, "bits": panels.bits, "half": panels.half, "offsets": panels.offsets}
    return {"data": b[data], "bias": b[bias], "y": y, "y_stride": y.pitch if y else 0, **form}
