"""Attention as one kernel, and rotary embedding."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from mnnconv.ir import F32, Node, ops
from mnnconv.ir.symbolic import ceil_div, hint, is_symbolic, maximum
from mnnconv.runtime.cpu import packing
from mnnconv.runtime.cpu.arithmetic import compute
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.loops import nest
from mnnconv.runtime.cpu.script import FUNCTION_COST, PASS_COST
from mnnconv.runtime.planning.attention import Heads, halves, queries_outside_heads
from mnnconv.runtime.planning.layout import adjacent
from mnnconv.runtime.planning.view import View, merge_axes

BLOCK_ROWS = 48
# Packing keys and values pays only if more queries than this share them.
MAX_UNPACKED_QUERIES = 8


def attention(node: Node, b: Builder) -> str:
    op, result = node.op, node.output
    assert isinstance(op, ops.Attention)
    q, k, v, mask, y = Heads.of(b, node, b.dense_output(result, queries_outside_heads(result.rank)))
    (*batch, queries, width), (keys, depth) = y.shape, k.shape[-2:]
    views = {"q": adjacent(b, q), "k": k.move(-2, -1), "v": v, "y": y}
    if mask:
        mask = adjacent(b, mask.broadcast((*mask.shape[:-1], keys)))
        views["mask"] = mask.broadcast((*batch, queries, keys))
    views = {name: x.broadcast((*batch, *x.shape[-2:])) for name, x in views.items()}
    causal = op.causal
    if op.group > 1 and queries == 1:  # a group's heads become the queries, so that they share the keys
        views = {name: x if name in ("k", "v") else x.move(-3, -2) for name, x in views.items()}
        batch[-1], queries, causal = 1, op.group, False

    loops = merge_axes(batch, *(x.strides[:-2] for x in views.values()))
    loop_nest, strides, entries = nest(loops, *(f"{name}_strides" for name in views))
    operands = {
        "queries": queries,
        "keys": keys,
        "depth": depth,
        "width": width,
        "scale": op.scale,
        "causal": causal,
        "zero_nans": op.zero_nans,
        "k_column": views["k"].strides[-1],
        "v_column": views["v"].strides[-1],
        "batch": loop_nest,
        **views,
        **{f"{name}_row": x.strides[-2] for name, x in views.items()},
        **strides,
    }
    work = entries * queries * b.machine.vectors(keys) * (depth + width + FUNCTION_COST)
    if not is_symbolic(queries) and queries <= MAX_UNPACKED_QUERIES and k.adjacent and v.adjacent:
        _attend_in_place(b, operands, entries, work)
        return "attention"
    blocks = ceil_div(queries, BLOCK_ROWS)
    packed = depth * b.machine.padded(keys) + keys * b.machine.padded(width)
    scores_and_factors = BLOCK_ROWS * (b.machine.padded(keys) + 1)
    half = b.machine.half and depth >= packing.MIN_HALF_RUN
    room = packed + scores_and_factors
    staged = packing.Panels.of(b.machine, maximum(depth, keys), width, half).room(BLOCK_ROWS) if half else 0
    arguments = {"operands": operands, "blocks": blocks, "half": half, "room": room}
    b.call("attention", entries * blocks, work, scratch=4 * (room + staged), **arguments)
    return packing.named("attention", half)


def _attend_in_place(b: Builder, operands: dict[str, Any], entries: int, work: int) -> None:
    """The keys are cut into as many segments as let the threads have equal shares."""
    queries, keys, width = operands["queries"], operands["keys"], operands["width"]
    threads = b.machine.threads
    segments = threads // math.gcd(threads, hint(entries))
    partial = View.empty((entries, segments, queries, 2 + width))
    shared = {"operands": operands, "segments": segments, "partial": partial}
    scratch = 4 * queries * (b.machine.padded(ceil_div(keys, segments)) + b.machine.padded(width))
    b.call("attend_segments", entries * segments, PASS_COST * work, scratch=scratch, **shared)
    b.call("join_segments", entries, b.machine.vectors(partial.size) * PASS_COST, **shared)


def rotary(node: Node, b: Builder) -> str:
    assert isinstance(node.op, ops.Rotary)
    source = b[node.inputs[0]]
    last = source.rank - 1
    result = b.output(node.output, (*(axis for axis in source.order if axis != last), last))
    if node.op.interleaved:
        _rotate_neighbours(b, source, b[node.inputs[1]], b[node.inputs[2]], result)
        return "rotary"
    x, cos, sin, y = (halves(view, source.shape) for view in (*(b[value] for value in node.inputs), result))
    if source.shape[-1] == 2:  # each half is one column, and the kernel cannot write those with a stride
        b.copy(compute(b, "subtract_products", [x[0], cos[0], x[1], sin[0]]), y[0])
        b.copy(compute(b, "add_products", [x[1], cos[1], x[0], sin[1]]), y[1])
    else:
        compute(b, "subtract_products", [x[0], cos[0], x[1], sin[0]], y[0])
        compute(b, "add_products", [x[1], cos[1], x[0], sin[1]], y[1])
    return "rotary"


def _rotate_neighbours(b: Builder, x: View, cos: View, sin: View, y: View) -> None:
    """Neighbours are swapped in a copy, and the sign goes to the sines, so that the arithmetic takes whole rows."""
    swapped, width = View.empty(x.shape, y.order), x.shape[-1]
    for members, place in zip(halves(x, x.shape, True), halves(swapped, x.shape, True)[::-1], strict=True):
        b.copy(members, place)
    signed = compute(b, "mul", [sin, View.table([width], F32, _signs, width)])
    compute(b, "add_products", [x, cos, swapped, signed], y)


def _signs(width: int) -> np.ndarray:
    return np.tile(np.array([-1, 1], F32), width // 2)
