"""Convolutions and transposed convolutions: the choice of an algorithm, and the direct one."""

from __future__ import annotations

import itertools
import math
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from mnnconv.ir import F32, Node, channels_last, ops
from mnnconv.ir.symbolic import ceil_div, highest
from mnnconv.runtime.cpu import gemm, heads, narrow, packing, separable, winograd
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.dataflow import Dataflow, Step
from mnnconv.runtime.cpu.dense import linear
from mnnconv.runtime.cpu.epilogue import NO_EPILOGUE, Epilogue
from mnnconv.runtime.cpu.machine import Machine
from mnnconv.runtime.cpu.script import Script
from mnnconv.runtime.cpu.windows import Convolution
from mnnconv.runtime.planning.fusion import FusedOp, fuse_epilogue
from mnnconv.runtime.planning.layout import adjacent, padded, scalar
from mnnconv.runtime.planning.view import View

# Splitting a convolution adds passes over its output, which the cost model does not count.
MIN_SPLIT_GAIN = 1.2


def convolution(flow: Dataflow, node: Node) -> Step:
    if merged := heads.match(flow, node):
        return merged
    layer = fuse_epilogue(flow, node, channels=1, residual=not separable.is_depthwise(node))
    return Step(layer.nodes, partial(_forward if isinstance(node.op, ops.Conv) else _transposed, layer))


def _output(b: Builder, layer: FusedOp) -> View:
    return b.output(layer.output, channels_last(layer.output.rank)).move(1, -1)


def _forward(layer: FusedOp, b: Builder) -> str:
    return layer.describe(_convolve(b, Convolution.of(b, layer), _output(b, layer)))


def _convolve(b: Builder, conv: Convolution, y: View) -> str:
    """Returns the algorithm's name. Of several, callers report the last in the alphabet, which is the fastest."""
    if len(conv.kernel) == 1:
        conv, y = conv.planar(), y.unsqueeze(1)
    if conv.is_depthwise:
        separable.emit(b, None, conv, None, y)
        return "depthwise"
    if conv.groups > 1:
        return _grouped(b, conv, y)
    if conv.is_pointwise and y.shape[-1] > b.machine.lanes // 2:
        return linear(b, conv.x, conv.w.transpose((conv.w.rank - 1, 0)), y, conv.post)
    tiling, share = winograd.choose(b.machine, conv), narrow.share_of_work(b.machine, conv, y)
    in_floats = replace(b.machine, half=False) if b.machine.half else b.machine
    if share <= 1 and share * winograd.cost(in_floats, conv, None) <= winograd.cost(b.machine, conv, tiling):
        narrow.emit(b, conv, y)
        return "narrow"
    if tiling:
        winograd.emit(b, conv, y, tiling)
        return packing.named(
            f"winograd {tiling[0].step}x{tiling[1].step}", winograd.takes_halves(b.machine, conv, tiling)
        )
    if parts := _cheaper_unstrided(b.machine, conv):
        return _accumulate(b, parts, y)
    x, w = conv.patches(b), conv.w.move(0, -1)
    if math.prod(conv.kernel) == 1:
        pixels = x.transpose((*range(y.rank - 1), x.rank - 1))
        return linear(b, pixels, w.transpose((w.rank - 2, w.rank - 1)), y, conv.post)
    half = winograd.takes_halves(b.machine, conv, None)
    gemm.multiply(b, x, packing.pack(b, w, half=half), y, conv.post)
    return packing.named("direct", half)


def _cheaper_unstrided(machine: Machine, conv: Convolution) -> list[Convolution]:
    """A strided convolution as a sum of unstrided ones, if Winograd's method makes those cheaper.

    Each takes every stride-th tap, and the part of the input that those taps meet.
    """
    if conv.strides == (1, 1) or conv.dilations != (1, 1) or conv.x.shape[-1] < machine.lanes:
        return []
    if any(size < stride for size, stride in zip(conv.x.shape[1:-1], conv.strides, strict=True)):
        return []
    parts = []
    for firsts in itertools.product(*map(range, map(min, conv.strides, conv.kernel))):
        x, w, pads = conv.x, conv.w, []
        for axis, (first, stride, pad) in enumerate(zip(firsts, conv.strides, conv.pads, strict=True), 1):
            x, w = x.slice(axis, (first - pad) % stride, None, stride), w.slice(axis, first, None, stride)
            pads.append(-((first - pad) // stride))
        parts.append(replace(conv, x=x, w=w, strides=(1, 1), pads=tuple(pads)))
    total = sum(winograd.cost(machine, part, winograd.choose(machine, part)) for part in parts)
    return parts if total * MIN_SPLIT_GAIN < winograd.cost(machine, conv, None) else []


def _accumulate(b: Builder, parts: list[Convolution], y: View) -> str:
    """The first part adds the residual, and the last one does the rest of the epilogue."""
    total, algorithms = parts[0].post.residual, set()
    for part in parts:
        target, post = (y, part.post) if part is parts[-1] else (View.empty(y.shape), NO_EPILOGUE)
        algorithms.add(_convolve(b, replace(part, post=post.with_residual(total)), target))
        total = target
    return f"{max(algorithms)} by taps"


def _grouped(b: Builder, conv: Convolution, y: View) -> str:
    """Groups narrower than a vector are bundled, with zero weights between them, until they fill one."""
    outputs, inputs = y.shape[-1] // conv.groups, conv.w.shape[-1]
    bundle = max(n for n in range(1, max(1, b.machine.lanes // outputs) + 1) if conv.groups % n == 0)
    groups = conv.groups // bundle
    half = packing.takes_halves(b.machine, conv.w, bundle * inputs)
    layout = packing.Panels.of(b.machine, math.prod(conv.kernel) * bundle * inputs, bundle * outputs, half)

    def fill(script: Script, data: View) -> None:
        w = conv.w.split(0, groups, bundle, outputs).move(2, -1).move(1, -3)  # [groups, ..., bundle, inputs, outputs]
        spread = View.empty((*w.shape[:-1], bundle * outputs))
        *outer, member, row, column = spread.strides
        script.copy(scalar(0), spread)
        script.copy(w, spread.view(w.shape, (*outer, member + outputs, row, column)))
        layout.fill(script, spread, data, batch_rank=1)

    def by_group(tensor: View) -> View:
        return tensor.split(-1, groups, tensor.shape[-1] // groups).move(-2, 0)

    w = packing.Matrices(
        layout, b.prepare([conv.w], ("grouped", conv.groups), groups * layout.size, fill), (layout.size,)
    )
    post = conv.post.with_residual(conv.post.residual and by_group(conv.post.residual))
    gemm.multiply(b, by_group(conv.patches(b)), w, by_group(y), post, grouped=True)
    return packing.named("grouped", half)


@dataclass(frozen=True)
class _Phase:
    """Along one axis, the outputs of a transposed convolution at `offset` and then every stride-th.

    They are an ordinary convolution of the input from `start` on with `taps` of the kernel, `dilation` apart.
    """

    offset: int
    outputs: int
    taps: range
    dilation: int
    start: int

    @property
    def end(self) -> int:
        return self.start + self.outputs + max(len(self.taps) - 1, 0) * self.dilation


def _phases(size: int, kernel: int, stride: int, dilation: int, pad: int) -> list[_Phase]:
    """Tap k takes input i to output i * stride + k * dilation - pad."""
    common = math.gcd(stride, dilation)
    phases = []
    for offset in range(min(stride, size)):
        last = max((k for k in range(kernel) if (offset + pad - k * dilation) % stride == 0), default=-1)
        start = (offset + pad - last * dilation) // stride if last >= 0 else 0
        outputs = ceil_div(size - offset, stride)
        phases.append(_Phase(offset, outputs, range(last, -1, -stride // common), dilation // common, start))
    return phases


def _transposed(layer: FusedOp, b: Builder) -> str:
    op = layer.node.op
    assert isinstance(op, ops.ConvTranspose)
    source, weights, bias = layer.node.inputs
    x, y, post = b[source].move(1, -1), _output(b, layer), Epilogue.of(b, layer, bias, channels=1)
    w = _forward_weights(b, b[weights], op.groups)
    geometry = zip(y.shape[1:-1], w.shape[1:-1], op.strides, op.dilations, (pair[0] for pair in op.pads), strict=True)
    axes, strides = [_phases(*axis) for axis in geometry], op.strides
    if op.groups == 1 and (joined := _joined_phases(b, axes[-1], strides[-1], w, y, post)):
        (axes[-1], w, y, post), strides = joined, (*strides[:-1], 1)
    widths = [
        (max(0, *(-phase.start for phase in phases)), highest([0, *(phase.end - size for phase in phases)]))
        for phases, size in zip(axes, x.shape[1:-1], strict=True)
    ]
    x = padded(b, x, [(0, 0), *widths, (0, 0)]) if any(map(any, widths)) else adjacent(b, x)

    ones, zeros = (1,) * len(axes), (0,) * len(axes)
    algorithms = set()
    for phases in itertools.product(*axes):
        seen, taps, part, residual = x, w, y, post.residual
        for axis, (phase, stride, (before, _)) in enumerate(zip(phases, strides, widths, strict=True), 1):
            seen = seen.slice(axis, before + phase.start, before + phase.end)
            taps = taps.slice(axis, phase.taps.start, None, phase.taps.step) if phase.taps else taps.slice(axis, 0, 1)
            part = part.slice(axis, phase.offset, None, stride)
            residual = residual and residual.slice(axis, phase.offset, None, stride)
        if not all(phase.taps for phase in phases):  # no input reaches these outputs
            seen = View.of(np.zeros(seen.shape[-1], F32)).broadcast(seen.shape)
        dilations = tuple(phase.dilation for phase in phases)
        conv = Convolution(seen, taps, part.shape, ones, dilations, zeros, op.groups, post.with_residual(residual))
        algorithms.add(_convolve(b, conv, part))
    return layer.describe(f"{max(algorithms)} by phases")


def _joined_phases(
    b: Builder, phases: list[_Phase], stride: int, w: View, y: View, post: Epilogue
) -> tuple[list[_Phase], View, View, Epilogue] | None:
    """The phases of the last axis as the channels of one, if they are neighbours in memory and that adds no work."""
    *outer, width, outputs = y.shape
    if stride == 1 or width % stride or any(phase.dilation > 1 or not phase.taps for phase in phases):
        return None
    start = min(phase.start for phase in phases)
    span = max(phase.start + len(phase.taps) for phase in phases) - start
    if span * b.machine.vectors(stride * outputs) > w.shape[-2] * b.machine.vectors(outputs):
        return None
    shape = (*outer, width // stride, stride * outputs)
    wide, residual = y.reshape(shape), post.residual and post.residual.reshape(shape)
    if not wide or not wide.adjacent or (post.residual and not (residual and residual.adjacent)):
        return None
    sizes = (stride * outputs, *w.shape[1:-2], span, w.shape[-1])

    def fill(script: Script, data: View) -> None:
        script.copy(scalar(0), data)
        for phase in phases:
            part = data.split(0, *sizes).slice(0, phase.offset * outputs, (phase.offset + 1) * outputs)
            cells = part.slice(-2, phase.start - start, phase.start - start + len(phase.taps))
            script.copy(w.slice(-2, phase.taps.start, None, phase.taps.step), cells)

    form = ("joined", *((phase.taps, phase.start) for phase in phases))
    weights = b.prepare([w], form, math.prod(sizes), fill).split(0, *sizes)
    phase = _Phase(0, width // stride, range(span), 1, start)
    return [phase], weights, wide, post.repeated(b, stride).with_residual(residual)


def _forward_weights(b: Builder, w: View, groups: int) -> View:
    """Rearrange a transposed convolution's weights from [C, outputs / groups, ...] to [outputs, ..., C / groups]."""
    grouped = w.split(0, groups, w.shape[0] // groups).move(1, -1)
    shape = (groups * w.shape[1], *grouped.shape[2:])
    if view := grouped.reshape(shape):
        return view
    data = b.prepare(
        [grouped], "regrouped", w.size, lambda script, data: script.copy(grouped, data.split(0, *grouped.shape))
    )
    return data.split(0, *shape)
