"""What the algorithms of convolution share: the problem, and the arguments that describe an image."""

from __future__ import annotations

from dataclasses import dataclass, replace
from operator import itemgetter

from mnnconv.ir import ops
from mnnconv.ir.symbolic import hint, is_symbolic, upper_bound
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.epilogue import Epilogue
from mnnconv.runtime.cpu.script import Script
from mnnconv.runtime.planning.fusion import FusedOp
from mnnconv.runtime.planning.layout import adjacent, padded
from mnnconv.runtime.planning.view import Sizes, View

# An input with this few channels, such as a picture, is read in whatever layout it has.
FEW_CHANNELS = 4


@dataclass(slots=True)
class Convolution:
    """Channels are last: `x` is [N, ..., C], `w` is [outputs, ..., C / groups], and `shape` is that of the result.

    `pads` are the cells before the input. There are as many after it as `shape` takes.
    """

    x: View
    w: View
    shape: Sizes
    strides: Sizes
    dilations: Sizes
    pads: Sizes
    groups: int
    post: Epilogue

    @staticmethod
    def of(b: Builder, layer: FusedOp, x: View | None = None) -> Convolution:
        """`x` stands in for an input that is never stored."""
        op = layer.node.op
        assert isinstance(op, ops.Conv)
        source, weights, bias = layer.node.inputs
        x, w = x or b[source].move(1, -1), b[weights].move(1, -1)
        pads = tuple(map(itemgetter(0), op.explicit_pads(x.shape[1:-1], w.shape[1:-1])))
        batch, channels, *sizes = layer.output.type.sizes
        post = Epilogue.of(b, layer, bias, channels=1)
        return Convolution(x, w, (batch, *sizes, channels), op.strides, op.dilations, pads, op.groups, post)

    @property
    def kernel(self) -> Sizes:
        return self.w.shape[1:-1]

    @property
    def is_depthwise(self) -> bool:
        return len(self.kernel) <= 2 and self.groups == self.x.shape[-1] == self.shape[-1] > 1

    @property
    def is_pointwise(self) -> bool:
        """Each pixel of the result comes from the pixel of the input at its place."""
        return {*self.kernel, *self.strides} == {1} and self.x.shape[:-1] == self.shape[:-1] and not any(self.pads)

    def planar(self) -> Convolution:
        """A 1-D convolution as one over images of a single line."""
        if len(self.kernel) != 1:
            return self
        post = self.post.with_residual(self.post.residual and self.post.residual.unsqueeze(1))
        axes = (1, *self.strides), (1, *self.dilations), (0, *self.pads)
        shape = (self.shape[0], 1, *self.shape[1:])
        return Convolution(self.x.unsqueeze(1), self.w.unsqueeze(1), shape, *axes, self.groups, post)

    def window(self, axis: int) -> dict[str, int]:
        """A C `window` along one spatial axis."""
        sizes = {"size": self.kernel[axis], "input": self.x.shape[1 + axis], "output": self.shape[1 + axis]}
        return {**sizes, "stride": self.strides[axis], "dilation": self.dilations[axis], "pad": self.pads[axis]}

    def unpadded(self, script: Script, fill: View | None = None) -> Convolution:
        """The same convolution on a copy of the input that is padded with the scalar `fill`, or with zeros."""
        x = self.x
        axes = zip(x.shape[1:-1], self.shape[1:-1], self.kernel, self.strides, self.dilations, self.pads, strict=True)
        widths = [_margins(*axis) for axis in axes]
        as_it_is = x.shape[-1] <= FEW_CHANNELS
        if any(map(any, widths)):
            x = padded(script, x, [(0, 0), *widths, (0, 0)], x.order if as_it_is else None, fill)
            for axis, ((before, _), pad) in enumerate(zip(widths, self.pads, strict=True), 1):
                x = x.section(axis, before - pad, x.shape[axis] - (before - pad))
        return replace(self, x=x if as_it_is else adjacent(script, x), pads=(0,) * len(widths))

    def patches(self, script: Script, fill: View | None = None) -> View:
        """A view [N, output positions, kernel positions, C] of what each output reads."""
        x = self.unpadded(script, fill).x
        steps = x.strides[1:-1]
        moves = [step * n for factors in (self.strides, self.dilations) for step, n in zip(steps, factors, strict=True)]
        return x.view((*self.shape[:-1], *self.kernel, x.shape[-1]), (x.strides[0], *moves, x.strides[-1]))


def _margins(size: int, outputs: int, kernel: int, stride: int, dilation: int, pad: int) -> tuple[int, int]:
    """The cells to add before and after one axis of the input.

    With a stride, those that the windows need depend on the remainder of the size. A symbolic size gets the most that
    any remainder needs, so that one plan serves them all.
    """
    reach = (kernel - 1) * dilation
    after = (outputs - 1) * stride + reach + 1 - pad - size
    if not is_symbolic(after, pad):
        return pad, max(after, 0)
    if not is_symbolic(pad) and pad == 0 and after <= 0:
        return 0, 0
    spare = min(stride - 1, reach)
    return upper_bound(pad, hint(pad) + spare), max(upper_bound(after, max(hint(after), 0) + spare), 0)


def spacing(image: View) -> dict[str, int]:
    """A C `spacing` for a tensor whose first three axes are images, lines and pixels."""
    return {"image": image.strides[0], "line": image.strides[1], "pixel": image.strides[2]}
