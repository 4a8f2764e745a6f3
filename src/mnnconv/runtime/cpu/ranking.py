"""The best few of many: top-k, and non-maximum suppression."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from mnnconv.ir import I32, Node, ops
from mnnconv.ir.ops.fixed_nms import FixedSizeNMS
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.machine import Machine
from mnnconv.runtime.cpu.script import Script
from mnnconv.runtime.planning.layout import dense
from mnnconv.runtime.planning.view import View

ENTRY_BYTES, BOX_BYTES = 8, 20  # as in ranking.c
ELEMENT_COST = 4


def top_k(node: Node, b: Builder) -> str:
    op, x = node.op, b[node.inputs[0]]
    assert isinstance(op, ops.TopK)
    order = (*(axis for axis in x.order if axis != op.axis), op.axis)
    values, positions = (b.dense_output(y, order) for y in node.outputs)
    count = x.shape[op.axis]
    b.call(
        "top_k",
        x.size // count,
        x.size * ELEMENT_COST,
        scratch=ENTRY_BYTES * count,
        x=dense(b, x, order),
        values=values,
        positions=positions,
        count=count,
        k=values.shape[op.axis],
        largest=op.largest,
    )
    return "top k"


def fixed_size_nms(node: Node, b: Builder) -> str:
    assert isinstance(node.op, FixedSizeNMS)
    boxes, scores = (dense(b, b[x]) for x in node.inputs)
    _suppress(b, boxes, scores.split(0, 1, 1, scores.size), b.dense_output(node.output), node.op.iou, node.op.least)
    return "suppress"


def suppress(
    machine: Machine, run: Callable[[Script], None], boxes: np.ndarray, scores: np.ndarray, *scalars: np.ndarray
) -> np.ndarray:
    """The result of `ops.NonMaxSuppression`. Its size depends on the data, so it is no part of a plan."""
    batch, classes, count = scores.shape
    limit, iou, least = min(max(int(scalars[0]), 0), count), float(scalars[1]), float(scalars[2])
    kept = np.empty((batch, classes, limit), I32)
    if kept.size:
        script = Script(machine)
        _suppress(
            script,
            View.of(np.ascontiguousarray(boxes)),
            View.of(np.ascontiguousarray(scores)),
            View.of(kept),
            iou,
            least,
        )
        run(script)
    rows = np.argwhere(kept >= 0).astype(I32, order="C")
    rows[:, 2] = kept[kept >= 0]
    return rows


def _suppress(script: Script, boxes: View, scores: View, kept: View, iou: float, least: float) -> None:
    batch, classes, count = scores.shape
    script.call(
        "suppress",
        batch * classes,
        scores.size * ELEMENT_COST,
        scratch=BOX_BYTES * script.machine.padded(kept.shape[-1]) + ENTRY_BYTES * count,
        boxes=boxes,
        scores=scores,
        kept=kept,
        classes=classes,
        count=count,
        limit=kept.shape[-1],
        iou=iou,
        least=least,
    )
