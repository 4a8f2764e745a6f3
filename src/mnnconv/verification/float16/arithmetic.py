"""One op as stock's ARMv8.2 backend computes it. Arrays stay float32, and hold values that float16 can.

A conversion from float32 saturates at ±65504, while float16 arithmetic overflows to infinity.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from mnnconv.ir import F32, Node, ops

LARGEST = 65504.0
SMALLEST_NORMAL = 2.0**-14

# The root mean square of the relative error of one rounding.
_ROUNDING = 0.42 * 2.0**-11
# Arm's reciprocal and reciprocal square root instructions are estimates of this many bits, which stock does not refine.
_ESTIMATE_BITS = 9

_FLOAT16_UNARY = frozenset({"abs", "neg", "square", "sqrt"})
_FLOAT16_BINARY = frozenset({"add", "sub", "mul", "min", "max", "sqdiff"})
_FLOAT32_OPS = (ops.Cast, ops.TopK, ops.Range, ops.Quantize, ops.Dequantize, ops.Control)


def rounded(x: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return np.asarray(x).astype(np.float16).astype(F32)


def saturated(x: np.ndarray) -> np.ndarray:
    return rounded(np.clip(x, -LARGEST, LARGEST))


def has_float16_kernel(node: Node, file_op: str) -> bool:
    """Stock runs any other op in float32, and its result stays so until a float16 op reads it."""
    if isinstance(node.op, ops.Reduce) and file_op != "Pooling" and len(node.op.axes) == 1:
        return False  # over several axes, the sums are float32 too, but a copy in float16 follows
    return all(t.dtype == F32 for t in node.types) and not isinstance(node.op, _FLOAT32_OPS)


def compute(node: Node, arrays: Sequence[np.ndarray], file_op: str) -> Sequence[np.ndarray]:
    """The results of a node that `has_float16_kernel`, from inputs in float16. `file_op` is the type of its op."""
    op = node.op
    match op:
        case ops.Conv() | ops.ConvTranspose() | ops.Dense() | ops.MatMul():
            return [_product(op, *arrays)]
        case ops.Pool(kind="average"):
            return [_average_pool(op, arrays[0])]
        case ops.Reduce(kind="mean") if file_op == "Pooling":
            return [_global_average(op, arrays[0])]
        case ops.CumSum():
            return [op.compute([arrays[0].astype(np.float16)])[0].astype(F32)]
        case ops.Recurrent():
            return _recurrent(op, *arrays)
        case ops.Unary(kind="rsqrt" | "reciprocal"):
            return [rounded(_estimate(op.compute([_estimate(arrays[0])])[0]))]
        case ops.Unary(kind="hardswish"):
            (x,) = arrays
            return [rounded(rounded(x * np.clip(rounded(x + 3), 0, 6)) * rounded(np.asarray(1 / 6)))]
    store = saturated if _is_float32_inside(node) else rounded
    return [y if op.copies else store(y) for y in op.compute(arrays)]


def _is_float32_inside(node: Node) -> bool:
    if isinstance(node.op, ops.Unary):
        return node.op.kind not in _FLOAT16_UNARY
    if isinstance(node.op, ops.Binary):
        return node.op.kind not in _FLOAT16_BINARY
    return isinstance(node.op, ops.Reduce)


def _estimate(x: np.ndarray) -> np.ndarray:
    mantissa, exponent = np.frexp(x)
    return np.ldexp(np.rint(np.ldexp(mantissa, _ESTIMATE_BITS)), exponent - _ESTIMATE_BITS)


def _product(
    op: ops.Conv | ops.ConvTranspose | ops.Dense | ops.MatMul, a: np.ndarray, b: np.ndarray, *bias: np.ndarray
) -> np.ndarray:
    """Stock rounds the running sum after each term. Seeded noise of the same size stands in, as that is far quicker.

    On its way from 0 to y, a sum of terms t in random order has a mean square of y²/3 + Σt²/6.
    """
    linear = op if isinstance(op, ops.MatMul) else replace(op, act=None)
    no_bias = [np.zeros_like(array) for array in bias]
    (total,) = linear.compute([a, b, *no_bias])
    (squares,) = linear.compute([np.square(a), np.square(b), *no_bias])
    roundings = _terms(op, a, b) * np.count_nonzero(a) / max(a.size, 1)  # adding zero is exact
    deviation = _ROUNDING * np.sqrt(F32.type(roundings) * (np.square(total) / 3 + squares / 6))
    noise = np.random.default_rng(total.size).standard_normal(total.shape, F32)
    total = rounded(total + np.nan_to_num(deviation, posinf=0) * noise)
    if isinstance(op, ops.MatMul):
        return total
    spatial_axes = 0 if isinstance(op, ops.Dense) else total.ndim - 2
    y = rounded(total + bias[0].reshape(-1, *[1] * spatial_axes))
    return op.act.eval(y) if op.act else y


def _terms(op: ops.Conv | ops.ConvTranspose | ops.Dense | ops.MatMul, a: np.ndarray, b: np.ndarray) -> int:
    """How many products are added up in turn."""
    if isinstance(op, ops.MatMul):
        return a.shape[-2 if op.transpose_a else -1]
    return len(b) // op.groups if isinstance(op, ops.ConvTranspose) else math.prod(b.shape[1:])


def _running_mean(cells: np.ndarray) -> np.ndarray:
    """Over the last axis. Once the sum is 2,048 times a term, adding that term changes nothing."""
    terms = cells * rounded(np.asarray(1 / cells.shape[-1]))
    return np.cumsum(terms.astype(np.float16), axis=-1)[..., -1].astype(F32)


def _global_average(op: ops.Reduce, x: np.ndarray) -> np.ndarray:
    (exact,) = op.compute([x])
    if not x.size:
        return exact
    cells = np.moveaxis(x, op.axes, range(-len(op.axes), 0)).reshape(exact.size, -1)
    return _running_mean(cells).reshape(exact.shape)


def _average_pool(op: ops.Pool, x: np.ndarray) -> np.ndarray:
    """The exact average, moved by the error of a running mean over the whole window."""
    (exact,) = op.compute([x])
    spatial = tuple(range(2, x.ndim))
    pads = op.explicit_pads(x.shape[2:], op.window)
    room = [(before, after + size) for (before, after), size in zip(pads, op.window, strict=True)]
    windows = sliding_window_view(np.pad(x, [(0, 0), (0, 0), *room]), op.window, spatial)
    used = [slice(0, count * stride, stride) for count, stride in zip(exact.shape[2:], op.strides, strict=True)]
    cells = windows[:, :, *used].reshape(*exact.shape, math.prod(op.window))
    return rounded(exact + np.nan_to_num(_running_mean(cells) - cells.mean(-1)))


def _recurrent(op: ops.Recurrent, x: np.ndarray, w: np.ndarray, r: np.ndarray, *rest: np.ndarray) -> list[np.ndarray]:
    """The states are stored in float16 after each step."""
    (bias, *other_biases), initial = rest[: op.biases], rest[op.biases :]
    y = np.empty((len(x), len(w), x.shape[1], r.shape[2]), F32)
    finals = []
    for direction in range(len(w)):
        projected = _product(ops.Dense(), x, w[direction], bias[direction])
        parameters = r[direction], *(other[direction] for other in other_biases)
        states = [state[direction] for state in initial]
        for time in reversed(range(len(x))) if direction else range(len(x)):
            states = [rounded(state) for state in op.step(projected[time], *parameters, *states)]
            y[time, direction] = states[0]
        finals.append(states)
    return [y, *map(np.stack, zip(*finals, strict=True))]
