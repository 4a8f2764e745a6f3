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

# The pixels that an item may compute, for small windows and for wide ones. The first is the default.
_PIXELS = {"none": (2,), "fast": (2, 1), "wide": (2, 1, 4)}
_PIXELS_OF_WIDE = {"none": (4,), "fast": (4, 2), "wide": (4, 2, 1, 7)}
_WIDE, _MAX_UNROLLED_TAPS = 7, 81
_NARROW = (4, 8)  # channels in a group


def is_depthwise(node: Node) -> bool:
    if not isinstance(node.op, ops.Conv) or node.op.groups == 1:
        return False
    outputs, inputs = node.inputs[1].type.sizes[:2]
    return inputs == 1 or (inputs in _NARROW and outputs // node.op.groups in _NARROW)


class Depthwise(NamedTuple):
    """What both kernels of depthwise.cl take. `pixels` has the values of PIXELS to try."""

    defines: list[str]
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
        defines = [f"LINES={lines}", f"SIDE={side}", f"STEP={step}"] if unrolled else []
        return Depthwise(
            defines if inputs == 1 else [*defines, f"INPUTS={inputs // 4}", f"OUTPUTS={outputs // 4}"],
            {"x": x, "w": weights, **window, **post.for_image(script, y)},
            (_PIXELS_OF_WIDE if unrolled and side >= _WIDE else _PIXELS)[script.context.tuning],
            f"depthwise {y.shape} {w.shape} {step}",
        )


def convolve(script: Script, op: ops.Conv, x: View, w: View, y: View, post: Epilogue) -> str:
    layer = Depthwise.of(script, op, x, w, y, post)

    def emit(target: Script, option: tuple[int, int]) -> None:
        pixels, group = option
        count = vec4.count(y) // y.shape[2] * ceil_div(y.shape[2], pixels)
        defines = [f"PIXELS={pixels}", *layer.defines]
        target.launch("depthwise.depthwise", (count,), group, defines, count=count, **layer.arguments)

    script.choose(layer.problem, [(pixels, group) for pixels in layer.pixels for group in script.groups], emit)
    return name_of(w)


def name_of(w: View) -> str:
    """For a profile."""
    return "depthwise" if w.shape[1] == 1 else "narrow groups"
