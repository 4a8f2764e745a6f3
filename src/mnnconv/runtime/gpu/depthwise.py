"""Convolution of each channel by itself, or in groups too narrow to fill the tiles of a product."""

from __future__ import annotations

from typing import Any, NamedTuple

from mnnconv.ir import Node, ops
from mnnconv.ir.symbolic import ceil_div
from mnnconv.runtime.gpu import vec4
from mnnconv.runtime.gpu.epilogue import Epilogue
from mnnconv.runtime.gpu.script import Script
from mnnconv.runtime.gpu.windows import sliding
from mnnconv.runtime.planning.view import View

# The pixels that an item may compute. The first is the default.
_PIXELS = {"none": (2,), "fast": (2, 1), "wide": (2, 1, 4)}
_MAX_UNROLLED_TAPS = 81
_NARROW = (4, 8)  # channels in a group
# From so many lines of weights on, `sliced` is two or three times as fast on an H200. Its ACROSS and PIXELS follow.
_MANY_LINES, _ACROSS, _SLICED_PIXELS = 5, 32, 4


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
            _PIXELS[script.context.tuning],
            f"depthwise {y.shape} {w.shape} {step}",
        )

    def defines(self, pixels: int, lines: int | None = None) -> list[str]:
        """For an item that takes so many `lines` of the window, or all."""
        (height, side), (_, step) = self.arguments["window"], self.arguments["stride"]
        window = [f"LINES={lines or height}", f"SIDE={side}", f"STEP={step}"] if self.unrolled else []
        return [f"PIXELS={pixels}", *window, *self.groups]


def convolve(script: Script, op: ops.Conv, x: View, w: View, y: View, post: Epilogue) -> str:
    layer, device = Depthwise.of(script, op, x, w, y, post), script.context.device
    lines = layer.arguments["window"][0]

    def emit(target: Script, option: tuple[str, int, int]) -> None:
        kernel, pixels, group = option
        items = count = vec4.count(y) // y.shape[2] * ceil_div(y.shape[2], pixels)
        defines = layer.defines(pixels)
        if kernel == "sliced":
            items = ceil_div(count, _ACROSS) * group
            defines = [f"SLICES={lines}", f"ACROSS={_ACROSS}", *layer.defines(pixels, lines=1)]
        target.launch(f"depthwise.{kernel}", (items,), group, defines, count=count, **layer.arguments)

    options = [("depthwise", pixels, group) for pixels in layer.pixels for group in script.groups]
    team = lines * _ACROSS
    has_room = team <= device.largest_group and team * _SLICED_PIXELS * vec4.FLOAT_BYTES <= device.local_memory
    if layer.unrolled and lines > 1 and lines * w.shape[1] >= _MANY_LINES and device.fast_local_memory and has_room:
        options.insert(0, ("sliced", _SLICED_PIXELS, team))
    script.choose(layer.problem, options, emit)
    return name_of(w)


def name_of(w: View) -> str:
    """For a profile."""
    return "depthwise" if w.shape[1] == 1 else "narrow groups"
