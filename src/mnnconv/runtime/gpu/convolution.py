"""Convolutions: as one matrix product, by Winograd's method, or transposed."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

from mnnconv.ir import Node, ops
from mnnconv.runtime.gpu import depthwise, gemm, vec4, winograd
from mnnconv.runtime.gpu.builder import Builder
from mnnconv.runtime.gpu.epilogue import Epilogue, layer_step
from mnnconv.runtime.gpu.prologue import with_prologue
from mnnconv.runtime.gpu.script import Script
from mnnconv.runtime.gpu.windows import image, planar, sliding
from mnnconv.runtime.planning.dataflow import Dataflow, Step
from mnnconv.runtime.planning.fusion import FusedOp, fuse_epilogue
from mnnconv.runtime.planning.layout import reshaped, scalar
from mnnconv.runtime.planning.view import View


def can_convolve(node: Node) -> bool:
    assert isinstance(node.op, ops.Conv | ops.ConvTranspose)
    first, second, *kernel = node.inputs[1].type.sizes
    widest = math.prod(kernel) * vec4.padded(
        node.types[0].sizes[1] if isinstance(node.op, ops.ConvTranspose) else second
    )
    return planar(node) and max(first, widest) <= gemm.MAX_COLUMNS and node.op.groups <= gemm.MAX_ENTRIES


def convolution(flow: Dataflow, node: Node) -> Step[Builder]:
    return layer_step(fuse_epilogue(flow, node, channels=1, residual=True), _emit)


def _emit(layer: FusedOp, b: Builder) -> str:
    op, (source, weights, bias) = layer.node.op, layer.node.inputs
    x, w, y = image(b[source].move(1, -1)), b[weights], image(b.vec4_output(layer.output, 1))
    post = Epilogue.of(b, layer, bias, channels=1)
    if isinstance(op, ops.ConvTranspose):
        return _transposed(b, op, x, w, y, post)
    assert isinstance(op, ops.Conv)
    if depthwise.is_depthwise(layer.node):
        return depthwise.convolve(b, op, x, w, y, post)
    if op.groups > 1:
        return f"grouped {grouped(b, op, x, w, y, post)}"

    def emit(script: Script, x: View, prologue: dict[str, Any]) -> str:
        return grouped(script, op, x, w, y, post, **prologue) if prologue else _fastest(script, op, x, w, y, post)

    return with_prologue(b, x, f"{w.shape} {y.shape}", emit, contested=len(winograd.tiles(b.context, op, w, y)) > 1)


def _fastest(script: Script, op: ops.Conv, x: View, w: View, y: View, post: Epilogue) -> str:
    """The direct method or Winograd's."""
    x, names = vec4.readable(script, x), {}

    def emit(target: Script, tile: int) -> None:
        if tile:
            names[tile] = winograd.convolve(target, tile, x, w, y, post, sliding(op, x, w.shape[2:])["pad"])
        else:
            names[tile] = grouped(target, op, x, w, y, post)

    return names[script.choose(f"convolution {x.shape} {y.shape}", winograd.tiles(script.context, op, w, y), emit)]


def _by_group(x: View, groups: int) -> View:
    """View [..., channels] as [groups, ..., a group's channels]."""
    return x.split(-1, groups, x.shape[-1] // groups).move(-2, 0)


def _matrices(script: Script, x: View, groups: int) -> View:
    """An image as [groups, pixels, a group's channels]."""
    return _by_group(reshaped(script, x, (math.prod(x.shape[:-1]), x.shape[-1])), groups)


def grouped(script: Script, op: ops.Conv, x: View, w: View, y: View, post: Epilogue, **prologue: Any) -> str:
    groups, kernel = op.groups, w.shape[2:]
    x = vec4.readable(script, _by_group(x, groups))
    first = x.transpose(range(1, 5))
    window = sliding(op, first, kernel) | prologue
    plain = window["window"] == window["stride"] == (1, 1) and first.shape[:3] == y.shape[:3] and first.pitch
    window |= {"x_spacing": (0, 0, first.pitch), "x_size": (1, 1)} if plain else {"y_size": y.shape[1:3]}
    return f"{'pointwise' if math.prod(kernel) == 1 else 'direct'} {product(script, x, w, y, post, window)}"


def product(script: Script, x: View, w: View, y: View, post: Epilogue, window: dict[str, Any]) -> str:
    """`x` holds an image for each group. Returns how the product is cut."""
    groups = x.shape[0]
    result = _matrices(script, y, groups)
    whole = groups == 1 or result.shape[-1] % 4 == 0
    target = result if whole else vec4.empty(result.shape, y.dtype)
    vectors = {name: _by_group(vector, groups) for name, vector in post.vectors.items()}
    post = replace(post, vectors=vectors, residual=post.residual and _matrices(script, post.residual, groups))
    tiling = gemm.slide(script, x, _packed(script, w, groups), target, post, window)
    if not whole:
        script.copy(target, result)
    return tiling


def _packed(script: Script, w: View, groups: int) -> View:
    """[groups, taps * channels, outputs], where zeros fill each tap's last vec4 of channels."""
    outputs, channels, *kernel = w.shape
    packed = vec4.empty(
        (groups, math.prod(kernel) * vec4.padded(channels), outputs // groups), script.context.float_dtype
    )

    def fill(target: Script) -> None:
        taps = packed.split(1, *kernel, vec4.padded(channels))
        target.copy(_by_group(w.move(1, -1).move(0, -1), groups), taps.slice(taps.rank - 2, 0, channels))
        target.copy(scalar(0), taps.slice(taps.rank - 2, channels, None))

    return script.prepare([w], "taps", packed, fill)


def _transposed(b: Builder, op: ops.ConvTranspose, x: View, w: View, y: View, post: Epilogue) -> str:
    """A product gives what each input pixel adds at each tap, and then each output pixel sums its share."""
    groups, (channels, outputs, *kernel) = op.groups, w.shape
    taps, pixels, pitch = math.prod(kernel), math.prod(x.shape[:-1]), vec4.padded(outputs)
    packed = View.empty((groups, channels // groups, taps * pitch), None, y.dtype)

    def fill(target: Script) -> None:
        cells = packed.split(2, *kernel, pitch)
        target.copy(w.move(1, -1).split(0, *packed.shape[:2]), cells.slice(cells.rank - 1, 0, outputs))

    shares = View.empty((pixels, groups, taps * pitch), None, y.dtype)
    tiling = gemm.multiply(b, _matrices(b, x, groups), b.prepare([w], "transposed", packed, fill), shares.move(1, 0))
    shares = shares.split(2, taps, pitch).slice(3, 0, outputs).move(2, 1)  # [pixels, taps, groups, outputs]
    joined = shares.reshape((pixels, taps, y.shape[-1]))
    if joined is None or not vec4.aligned(joined):
        joined = vec4.empty((pixels, taps, y.shape[-1]), y.dtype)
        b.copy(shares, joined.split(2, groups, outputs))
    spread = joined.split(0, *x.shape[:3])
    arguments = {"x": spread, "tap_pitch": spread.strides[3], **sliding(op, spread, kernel), **post.for_image(b, y)}
    b.launch_tuned("images.overlap", (vec4.count(y),), **arguments)
    return f"transposed {tiling}"
