"""Strassen's method for large products with constant weights: whether it pays, and the weights' factors."""

from __future__ import annotations

import math
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np

from mnnconv.ir import F32, Const
from mnnconv.ir.symbolic import ceil_div, clamp, is_symbolic, worth_from
from mnnconv.runtime.cpu import gemm, packing
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.epilogue import Epilogue
from mnnconv.runtime.cpu.machine import Machine
from mnnconv.runtime.cpu.script import PASS_COST, Script
from mnnconv.runtime.planning.layout import pitched
from mnnconv.runtime.planning.view import View

PRODUCTS = 7

# An eighth of the multiplications is saved. As shares of them all, the input's additions cost ADDITION_COST / columns,
# the output's ADDITION_COST / depth, and fetching 7/4 as many weights WEIGHT_COST / rows.
ADDITION_COST, WEIGHT_COST = 10, 3.7
MIN_GAIN = 0.04
# Each factor of the input meets this many panels in a row, as the other factors and their weights evict it.
GROUP_PANELS = 4
MIN_BLOCK_ROWS, MAX_BLOCK_ROWS = 192, 384

# Features are added to others, which drowns a small one in the rounding error of a large one. So the method is used
# only if the weights of all inputs, and of all outputs, are within this factor of each other in size.
MAX_SPREAD = 100
SAMPLES = 16
_balanced: WeakKeyDictionary[Const, bool] = WeakKeyDictionary()


def suits(machine: Machine, rows: int, w: View) -> bool:
    """Whether to use the method for weights [depth, columns]. They must be the whole of a constant."""
    if not w.buffer.origin or is_symbolic(*w.shape) or not pays(machine, rows, *w.shape):
        return False
    constant = w.buffer.origin.constant
    matrix = constant.array.squeeze()
    if constant.dtype != F32 or sorted(matrix.shape) != sorted(w.shape):
        return False
    if constant not in _balanced:
        _balanced[constant] = _is_balanced(matrix)
    return _balanced[constant]


def pays(machine: Machine, rows: int, depth: int, columns: int) -> bool:
    multiplications = 7 / 8 * 2 * machine.vectors(columns // 2) / machine.vectors(columns)
    spare_gain = 1 - multiplications - ADDITION_COST / depth - ADDITION_COST / columns - MIN_GAIN
    return spare_gain > 0 and depth % 2 == columns % 2 == 0 and worth_from(rows, math.ceil(WEIGHT_COST / spare_gain))


def _is_balanced(weights: np.ndarray) -> bool:
    """Judged on a sample of each row and of each column of a matrix."""
    for matrix in (weights, weights.T):
        sizes = np.abs(matrix[:, :SAMPLES]).max(1)
        if not sizes.max() < MAX_SPREAD * sizes.min():
            return False
    return True


def emit(b: Builder, x: View, w: View, y: View, post: Epilogue) -> None:
    """y = post(x @ w). The rows of `y` are evenly spaced."""
    machine, rows = b.machine, math.prod(y.shape[:-1])
    x, post = pitched(b, x), post.with_residual(post.residual and pitched(b, post.residual))
    layout = packing.Panels.of(machine, w.shape[0] // 2, w.shape[1] // 2)
    group = _group_panels(layout.count, machine.threads) * layout.panel
    groups = ceil_div(layout.columns, group)
    data = b.prepare([w], "strassen", PRODUCTS * layout.size, partial(_factorize, w, layout, group))

    row_pitch, sum_pitch = packing.odd_lines(layout.depth), packing.odd_lines(group)
    fitting = 2 * (machine.cache // 2) // (4 * (8 * row_pitch + 3 * layout.panel))
    blocks = gemm.nearest_count(rows, clamp(fitting, MIN_BLOCK_ROWS, MAX_BLOCK_ROWS))
    blocks = gemm.shared_blocks(machine, groups, blocks, rows, PRODUCTS * layout.columns // 2)
    pairs = ceil_div(ceil_div(rows, blocks), 2)
    input_pitch, output_pitch = packing.odd_lines(pairs * row_pitch), packing.odd_lines(pairs * sum_pitch)
    b.call(
        "strassen",
        blocks * groups,
        rows * PRODUCTS * layout.size // (2 * machine.lanes),
        scratch=4 * (4 * input_pitch + 3 * output_pitch),
        x=x,
        x_stride=x.pitch,
        w=layout.arguments(data),
        y=y,
        y_stride=y.pitch,
        post=post.arguments(),
        rows=rows,
        blocks=blocks,
        group=group,
        row_pitch=row_pitch,
        sum_pitch=sum_pitch,
        input_pitch=input_pitch,
        output_pitch=output_pitch,
    )
    if post.residual:
        b.allow_in_place(post.residual, y)


def _group_panels(panels: int, threads: int) -> int:
    """The most panels in a group that give each thread as many groups, or else that give each one a group."""
    sizes = range(min(GROUP_PANELS, max(1, panels // threads)), 0, -1)
    return next((size for size in sizes if panels % (size * threads) == 0), sizes[0])


def _factorize(w: View, layout: packing.Panels, group: int, script: Script, data: View) -> None:
    work = script.machine.vectors(data.size) * PASS_COST
    strides = {"row_stride": w.strides[0], "column_stride": w.strides[1]}
    form = {"w": layout.arguments(data), "padded": layout.padded, "group": group}
    script.call("factorize", layout.count, work, x=w, y=data, **form, **strides)
