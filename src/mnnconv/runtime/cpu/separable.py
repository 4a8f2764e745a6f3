"""Depthwise convolutions, alone or line by line with the convolutions around them."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from mnnconv.ir import Node, channels_last, ops
from mnnconv.ir.symbolic import ceil_div, hint, maximum, minimum, roughly_less
from mnnconv.runtime.cpu import gemm, packing, paired
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.dataflow import Dataflow, Step
from mnnconv.runtime.cpu.windows import FEW_CHANNELS, Convolution, spacing
from mnnconv.runtime.planning.fusion import FusedOp, fuse_epilogue
from mnnconv.runtime.planning.layout import adjacent, pitched
from mnnconv.runtime.planning.view import View

# A band has about this many pixels, which is enough for a product to be efficient.
BAND_PIXELS = 48


def is_depthwise(node: Node) -> bool:
    """Whether this is a 1-D or 2-D convolution with one output for each input channel."""
    if not isinstance(node.op, ops.Conv | ops.ConvTranspose):
        return False
    outputs, inputs, *kernel = node.inputs[1].type.sizes
    return node.op.groups == outputs > 1 and inputs == 1 and len(kernel) <= 2


def match(flow: Dataflow, node: Node) -> Step | None:
    """Fuse [expand] depthwise [project], starting at `node`, if the tensors between them overflow the cache."""
    expand = fuse_epilogue(flow, node, channels=1) if _can_expand(flow, node) else None
    middle = _filter_after(flow, expand) if expand else node
    if not middle or not _is_filter(middle):
        return None
    depthwise = fuse_epilogue(flow, middle, channels=1)
    project = _projection(flow, depthwise, _weight_bytes(node) if expand else 0)
    if not expand and not project:
        return None
    nodes = [part for layer in (expand, depthwise, project) if layer for part in layer.nodes]
    return Step(nodes, partial(_fused, expand, depthwise, project))


def _is_filter(node: Node) -> bool:
    return isinstance(node.op, ops.Conv) and len(node.op.strides) == 2 and is_depthwise(node)


def _filter_after(flow: Dataflow, layer: FusedOp) -> Node | None:
    reader = flow.sole_reader(layer.output)
    return reader if reader and _is_filter(reader) and reader.inputs[0] is layer.output else None


def _weight_bytes(node: Node) -> int:
    return 4 * (node.inputs[1].type.size or 0)


def _pays(flow: Dataflow, between: int | None, weight_bytes: int) -> bool:
    """The weights are read again for each band, so they have to stay in the cache.

    Fusing costs little where it gains nothing, so a symbolic plan that fuses also serves smaller images.
    """
    room, between_bytes = flow.machine.cache // 2, 4 * (between or 0)
    return weight_bytes <= room and (hint(between_bytes) > room or roughly_less(room, between_bytes))


def _can_expand(flow: Dataflow, node: Node) -> bool:
    """A pointwise convolution, or a network's first; any other may do better by Winograd's method."""
    if not isinstance(node.op, ops.Conv) or node.op.groups != 1 or len(node.op.strides) != 2:
        return False
    _, inputs, *kernel = node.inputs[1].type.sizes
    return (kernel == [1, 1] or inputs <= FEW_CHANNELS) and _pays(flow, node.types[0].size, _weight_bytes(node))


def _projection(flow: Dataflow, depthwise: FusedOp, weight_bytes: int) -> FusedOp | None:
    node = flow.sole_reader(depthwise.output)
    if not node or not isinstance(node.op, ops.Conv) or node.inputs[0] is not depthwise.output:
        return None
    outputs, inputs, *kernel = node.inputs[1].type.sizes
    same_image = node.output.shape[2:] == depthwise.output.shape[2:] and node.op.strides == (1, 1)
    if node.op.groups != 1 or kernel != [1, 1] or not same_image:
        return None
    if not _pays(flow, depthwise.output.type.size, weight_bytes + _weight_bytes(node)):
        return None
    layer = fuse_epilogue(flow, node, channels=1, residual=True)
    # One that does not narrow the image saves more as the first layer of the next group.
    return None if outputs >= inputs and not layer.residual and _filter_after(flow, layer) else layer


def _fused(expand: FusedOp | None, depthwise: FusedOp, project: FusedOp | None, b: Builder) -> str:
    first = Convolution.of(b, expand) if expand else None
    middle = Convolution.of(b, depthwise, View.empty(first.shape) if first else None)
    last = Convolution.of(b, project, View.empty(middle.shape)) if project else None
    names = emit(b, first, middle, last, b.output((project or depthwise).output, channels_last(4)).move(1, -1))
    layers = [layer for layer in (expand, depthwise, project) if layer]
    return ", ".join(layer.describe(name) for layer, name in zip(layers, names, strict=True))


def _weights(b: Builder, conv: Convolution) -> packing.Matrices:
    half = packing.takes_halves(b.machine, conv.w, conv.w.shape[-1])
    if conv.kernel != (1, 1):
        return packing.pack(b, conv.w.transpose((1, 2, 3, 0)), half=half)
    w = conv.w.transpose((3, 0))
    return packing.pack(b, w, half=half, paired=paired.suits(b, math.prod(conv.shape[:-1]), w))


def emit(b: Builder, expand: Convolution | None, conv: Convolution, project: Convolution | None, y: View) -> list[str]:
    """Returns the name of each layer's algorithm."""
    images, lines, width, channels = conv.shape
    machine = b.machine
    together = 2 if conv.kernel == (3, 3) else 1  # the lines that the kernel takes at once
    band = minimum(lines, together * ceil_div(BAND_PIXELS // together, width)) if expand or project else lines
    ring = (band - 1) * conv.strides[0] + (conv.kernel[0] - 1) * conv.dilations[0] + 1 if expand else 0
    pitch = packing.odd_lines(channels) if channels % 128 == 0 else machine.padded(channels)

    arguments: dict[str, Any] = {}
    ring_pixels, band_pixels = ring * conv.x.shape[2], band * width if project else 0
    room, names = 0, ["depthwise"]
    x = expand.patches(b) if expand and not expand.is_pointwise else adjacent(b, (expand or conv).x)
    if expand:
        expansion, panels = _product(b, "expand", expand)
        arguments |= expansion | {"depth_offsets": gemm.depth_offsets(x, 3)}
        room, names = panels.room(ring_pixels), [panels.named("expand"), *names]
    taps = conv.w.transpose((1, 2, 0))
    layout = packing.Panels(machine, math.prod(conv.kernel), channels, machine.lanes)
    w = b.prepare([taps], "depthwise", layout.size, lambda script, data: layout.fill(script, taps, data))
    if project:
        projection, panels = _product(b, "project", project)
        arguments |= projection
        room, names = maximum(room, panels.room(band_pixels)), [*names, panels.named("project")]
    b.call(
        "separable",
        images * lines,
        sum(math.prod(c.shape[:-1]) * c.w.size for c in (expand, conv, project) if c) // machine.lanes,
        scratch=4 * (pitch * (ring_pixels + band_pixels) + room),
        room=pitch * (ring_pixels + band_pixels),
        grain=band if expand or project else together,
        x=x,
        x_spacing=spacing(x),
        layer={
            "down": conv.window(0),
            "across": conv.window(1),
            "channels": channels,
            "w": w,
            "post": conv.post.arguments(),
        },
        y=y,
        y_spacing=spacing(y),
        ring=ring,
        band=band,
        pitch=pitch,
        **arguments,
    )
    return names


def _product(b: Builder, name: str, conv: Convolution) -> tuple[dict[str, Any], packing.Panels]:
    """The arguments of a product, and the layout of its weights."""
    w = _weights(b, conv)
    residual = conv.post.residual and pitched(b, conv.post.residual)
    post = conv.post.with_residual(residual).arguments()
    return {name: w.layout.arguments(w.data, streamed=False), f"{name}_post": post}, w.layout
