"""Depthwise convolution on bytes; `depthwise.c` explains the planes."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.gemm import Panels
from mnnconv.runtime.cpu.images import image_arguments
from mnnconv.runtime.cpu.int8.weights import QUAD, Weights
from mnnconv.runtime.cpu.windows import Convolution
from mnnconv.runtime.planning.tensor import Tensor
from mnnconv.runtime.planning.views import relaid

PIXELS = 4  # as in depthwise.c
PLANE_BYTES = 16 << 10  # of all planes: they share the first-level cache with the lines that they are made from


def emit(b: Builder, conv: Convolution, w: Weights, y: Tensor, settings: dict[str, Any]) -> None:
    images, lines, width, channels = y.shape
    machine, (height, taps), stride, dilation = b.machine, conv.kernel, conv.strides[1], conv.dilations[1]
    x = conv.x if conv.x.transpose((2, 3)).contiguous else relaid(b, conv.x)
    planes = math.ceil(height / QUAD)
    longest = max(2 * PIXELS, PLANE_BYTES // (QUAD * planes * channels * stride))
    run = PIXELS * math.ceil(width / math.ceil(width / longest) / PIXELS)
    plane_size = machine.padded(((run - 1) * stride + (taps - 1) * dilation + 1) * channels) + QUAD * machine.lanes

    layout, weights = w.pack(
        b,
        "columns of taps",
        lambda steps: steps.reshape(1, channels, height, taps).swapaxes(2, 3),
        np.add.outer(np.arange(taps) * dilation * channels, np.arange(planes) * plane_size).ravel(),
        lambda depth: Panels(machine, depth, channels, machine.lanes),
    )
    b.call(
        "int8_depthwise",
        images * lines,
        machine.vectors(y.size) * (2 + layout.depth),
        scratch=QUAD * planes * plane_size,
        down=conv.window(0),
        across=conv.window(1),
        run=run,
        plane_size=plane_size,
        **image_arguments(x, y),
        **weights,
        **settings,
    )
