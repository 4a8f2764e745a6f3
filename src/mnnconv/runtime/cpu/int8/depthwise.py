"""Depthwise convolution on bytes; `depthwise.c` explains the bands."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.images import image_arguments
from mnnconv.runtime.cpu.int8.weights import QUAD, Weights
from mnnconv.runtime.cpu.packing import Panels
from mnnconv.runtime.cpu.windows import Convolution
from mnnconv.runtime.planning.layout import dense_copy
from mnnconv.runtime.planning.view import View


def emit(b: Builder, conv: Convolution, w: Weights, y: View, zero: np.ndarray, settings: dict[str, Any]) -> None:
    images, lines, _, channels = y.shape
    machine, (height, width) = b.machine, conv.kernel
    x = conv.x if conv.x.adjacent and conv.x.strides[2] >= 0 else dense_copy(b, conv.x)
    bands = math.ceil(height / QUAD)
    layout, packed, _ = w.pack(
        b,
        "columns of taps",
        lambda steps: steps.reshape(1, channels, height, width).swapaxes(2, 3),
        width * bands,
        lambda depth: Panels(machine, depth, channels, machine.lanes),
        whole=True,
    )
    line_bytes = (x.shape[2] - 1) * x.strides[2] + max(channels, QUAD)
    b.call(
        "int8_depthwise",
        images * lines,
        machine.vectors(y.size) * (1 + layout.depth),
        scratch=8 * QUAD * bands,
        padding=View.table([line_bytes], zero.dtype, np.full, line_bytes, int(zero), zero.dtype),
        down=conv.window(0),
        across=conv.window(1),
        w=packed,
        depth=layout.depth,
        **image_arguments(x, y),
        **settings,
    )
