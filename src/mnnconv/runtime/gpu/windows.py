"""Ops over one or two spatial axes, as the kernels see them: images of [batch, lines, pixels, channels]."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mnnconv.ir import Node, ops
from mnnconv.runtime.planning.view import View


def planar(node: Node) -> bool:
    return node.inputs[0].rank <= 4


def image(x: View) -> View:
    """A 4-D view of [batch, ..., channels]. A 1-D signal becomes an image of one line."""
    return x.unsqueeze(1) if x.rank == 3 else x


def pair(values: Sequence[int], absent: int = 1) -> tuple[int, ...]:
    return (absent, *values)[-2:]


def sliding(op: ops.Windowed, x: View, kernel: Sequence[int]) -> dict[str, Any]:
    """The `WINDOW_PARAMETERS` of a kernel that reads the image `x`."""
    pads = op.explicit_pads(x.shape[3 - len(kernel) : 3], kernel)
    return {
        "x_spacing": x.strides[:3],
        "x_size": x.shape[1:3],
        "window": pair(kernel),
        "stride": pair(op.strides),
        "dilation": pair(op.dilations),
        "pad": pair([before for before, _ in pads], 0),
    }
