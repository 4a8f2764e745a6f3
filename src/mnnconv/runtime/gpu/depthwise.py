"""Convolution of each channel by itself, or in groups too narrow to fill the tiles of a product."""

from __future__ import annotations

from typing import Any, NamedTuple

from mnnconv.ir import Node, ops
from mnnconv.ir.symbolic import ceil_div, hint
from mnnconv.runtime.gpu import vec4
from mnnconv.runtime.gpu.epilogue import Epilogue
from mnnconv.runtime.gpu.script import Script
from mnnconv.runtime.gpu.windows import sliding
from mnnconv.runtime.planning.view import View

# The pixels that an item may compute, for small windows and for wide ones. The first is the default.
_PIXELS = {"none": (2,), "fast": (2, 1), "wide": (2, 1, 4)}
_PIXELS_OF_WIDE = {"none": (4,), "fast": (4, 2, 7), "wide": (4, 2, 1, 7)}
_WIDE, _MAX_UNROLLED_TAPS = 7, 81
_MANY_LINES, _ACROSS = 5, 32  # from when items may share out the lines of a window, and how many take each line
_NARROW = (4, 8)  # channels in a group


def is_depthwise(node: Node) -> bool:
    if not isinstance(node.op, ops.Conv) or node.op.groups == 1:
        return False
    outputs, inputs = node.inputs[1].type.sizes[:2]
    return inputs == 1 or (inputs in _NARROW and outputs // node.op.groups in _NARROW)


class Depthwise(NamedTuple):
    """What the kernels of depthwise.cl take. `pixels` has the values of PIXELS to try."""

    unrolled: bool
    groups: list[str]  # the defines for narrow ones
    arguments: dict[str, Any]
    pixels: tuple[int, ...]
    problem: str

    @staticmethod
    def of(script: Script, op: ops.Conv, x: View, w: View, y: View, post: Epilogue) -> Depthwise:
        inputs, outputs = w.shape[1], w.shape[0] // op.groups
        if inputs == 1 < outputs:  # each channel is repeated for its several outputs
            repeated = vec4.empty((*x.shape[:-1], y.shape[-1]), y.dtype)
            script.copy(x.unsqueeze(4), repeated.split(-1, op.groups, outputs))
            x = repeated
        x = vec4.readable(script, x)
        window = sliding(op, x, w.shape[2:])
        weights = vec4.copied(script, w.move(0, -1), y.dtype)
        (lines, side), step = window["window"], window["stride"][1]
        unrolled = lines * side * inputs <= _MAX_UNROLLED_TAPS and step <= 2 and window["dilation"] == (1, 1)
        return Depthwise(
            unrolled,
            [] if inputs == 1 else [f"INPUTS={inputs // 4}", f"OUTPUTS={outputs // 4}"],
            {"x": x, "w": weights, **window, **post.for_image(script, y)},
            (_PIXELS_OF_WIDE if unrolled and side >= _WIDE else _PIXELS)[script.context.tuning],
            f"depthwise {y.shape} {w.shape} {step}",
        )

    def defines(self, pixels: int, lines: int | None = None) -> list[str]:
        """For an item that takes so many `lines` of the window, or all."""
        (height, side), (_, step) = self.arguments["window"], self.arguments["stride"]
        window = [f"LINES={lines or height}", f"SIDE={side}", f"STEP={step}"] if self.unrolled else []
        return [f"PIXELS={pixels}", *window, *self.groups]


def convolve(script: Script, op: ops.Conv, x: View, w: View, y: View, post: Epilogue) -> str:
    layer = Depthwise.of(script, op, x, w, y, post)
    lines = layer.arguments["window"][0]

    def runs(pixels: int) -> int:
        return vec4.count(y) // y.shape[2] * ceil_div(y.shape[2], pixels)

    def emit(target: Script, option: tuple[int, int | str]) -> None:
        (pixels, group), count = option, runs(option[0])
        if isinstance(group, int):
            target.launch("depthwise.depthwise", (count,), group, layer.defines(pixels), count=count, **layer.arguments)
            return
        items, defines = ceil_div(count, _ACROSS) * _ACROSS * lines, [f"SLICES={lines}", f"ACROSS={_ACROSS}"]
        defines += layer.defines(pixels, lines=1)
        target.launch("depthwise.sliced", (items,), _ACROSS * lines, defines, count=count, **layer.arguments)

    device = script.context.device
    options: list[tuple[int, int | str]] = [(pixels, group) for pixels in layer.pixels for group in script.groups]
    has_room = lines * _ACROSS <= device.largest_group and lines * _ACROSS * 4 * vec4.FLOAT_BYTES <= device.local_memory
    if layer.unrolled and lines * w.shape[1] >= _MANY_LINES and lines > 1 and device.fast_local_memory and has_room:
        leaves_units_idle = hint(runs(4)) < device.units * 256
        options.insert(0 if leaves_units_idle else len(options), (4, "sliced"))
    script.choose(layer.problem, options, emit)
    return name_of(w)


def name_of(w: View) -> str:
    """For a profile."""
    return "depthwise" if w.shape[1] == 1 else "narrow groups"
