"""Convolutions with too few outputs to fill a vector, such as the last layer of a network that makes an image.

Several neighbouring pixels are computed as the channels of one. The wide pixel's window spans all their windows. Its
weights hold a shifted copy of the kernel for each of the pixels, and zeros elsewhere.
"""

from __future__ import annotations

import math
from dataclasses import replace

from mnnconv.ir.symbolic import SLACK, is_symbolic, roughly_less
from mnnconv.runtime.cpu import gemm, packing
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.machine import Machine
from mnnconv.runtime.cpu.script import Script
from mnnconv.runtime.cpu.windows import Convolution
from mnnconv.runtime.planning.layout import scalar
from mnnconv.runtime.planning.view import View


def share_of_work(machine: Machine, conv: Convolution, y: View) -> float:
    """The multiplications of this method over those of the direct one; infinite if it does not apply."""
    outputs, pixels = y.shape[-1], machine.lanes // y.shape[-1]
    images = [y, conv.post.residual] if conv.post.residual else [y]
    if pixels < 2 or conv.dilations[-1] > 1 or not conv.w.buffer.origin:
        return math.inf
    # A line needs two groups. One of symbolic length needs some more, so that the plan also serves shorter lines.
    shortest = SLACK * (2 * pixels + 1) if is_symbolic(y.shape[-2]) else 2 * pixels
    if roughly_less(y.shape[-2], shortest):
        return math.inf
    if any(image.strides[-2] != outputs for image in images):
        return math.inf
    return _span(conv, pixels) / (pixels * conv.kernel[-1])


def _span(conv: Convolution, pixels: int) -> int:
    return conv.kernel[-1] + (pixels - 1) * conv.strides[-1]


def emit(b: Builder, conv: Convolution, y: View) -> None:
    """The pixels that are left over at the end of each line make a second, narrower group.

    In a line of symbolic length that group is whole, and may overlap the one before it.
    """
    conv = conv.unpadded(b)
    width, pixels = y.shape[-2], b.machine.lanes // y.shape[-1]
    if is_symbolic(width):
        _emit_groups(b, conv, y, 0, (width - 1) // pixels, pixels)
        _emit_groups(b, conv, y, width - pixels, 1, pixels)
        return
    groups, rest = divmod(width, pixels)
    _emit_groups(b, conv, y, 0, groups, pixels)
    if rest:
        _emit_groups(b, conv, y, groups * pixels, 1, rest)


def _emit_groups(b: Builder, conv: Convolution, y: View, first: int, groups: int, pixels: int) -> None:
    outputs, stride = y.shape[-1], conv.strides[-1]
    shape = (*y.shape[:-2], groups, pixels * outputs)
    window = (*conv.kernel[:-1], _span(conv, pixels), conv.x.shape[-1])
    layout = packing.Panels.of(b.machine, math.prod(window), pixels * outputs)

    def grouped(image: View) -> View:
        return image.view(shape, (*image.strides[:-2], pixels * outputs, 1), first * outputs)

    def fill(script: Script, data: View) -> None:
        spread, w = View.empty((*window, pixels * outputs)), conv.w.move(0, -1)
        script.copy(scalar(0), spread)
        script.copy(w, spread.view((pixels, *w.shape), (stride * spread.strides[-3] + outputs, *spread.strides)))
        layout.fill(script, spread, data)

    w = packing.Matrices(layout, b.prepare([conv.w], ("narrow", pixels, stride), layout.size, fill))
    post = conv.post.repeated(b, pixels).with_residual(conv.post.residual and grouped(conv.post.residual))
    wide = replace(
        conv,
        x=conv.x.section(-2, first * stride, conv.x.shape[-2] - first * stride),
        w=scalar(0).broadcast((shape[-1], *window)),
        shape=shape,
        strides=(*conv.strides[:-1], pixels * stride),
    )
    gemm.multiply(b, wide.patches(b), w, grouped(y), post)
