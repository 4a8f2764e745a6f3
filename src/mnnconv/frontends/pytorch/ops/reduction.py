"""Reductions, running sums and matrix products."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal

from mnnconv.frontends.pytorch.ops.elementwise import scaled
from mnnconv.frontends.pytorch.ops.table import Ints, aten, axes_of, axis_of, cast
from mnnconv.frontends.recipes import logits, scans
from mnnconv.frontends.recipes.einsum import einsum
from mnnconv.frontends.recipes.matrices import diagonals, matmul
from mnnconv.ir import BOOL, F32, I32, Type, Value, build, ops
from mnnconv.ir.ops import Binary, Select, Unary

Axes = Ints | int | None
Extreme = Literal["max", "min"]


def _reduce(kind: ops.ReduceKind, x: Value, /, *, dim: Axes = None, keepdim: bool = False, result: Type) -> Value:
    return build.reduce(kind, cast(x, result.dtype), axes_of(x, dim), keepdim)


def _test(kind: Extreme, x: Value, /, *, dim: Axes = None, keepdim: bool = False) -> Value:
    return build.reduce(kind, x.astype(BOOL), [] if dim == [] else axes_of(x, dim), keepdim)


def _position(kind: Extreme, x: Value, /, *, dim: int | None = None, keepdim: bool = False) -> Value:
    y = x.astype(I32) if x.dtype == BOOL else x
    if dim is None or not x.rank:
        return ops.ArgReduce(0, kind)(y.reshape(-1)).unsqueeze(*range(x.rank if keepdim else 0))
    return ops.ArgReduce(axis_of(x, dim), kind, keepdim)(y)


def _extreme(kind: Extreme, x: Value, /, *, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    return build.reduce(kind, x, axes_of(x, dim), keepdim), _position(kind, x, dim=dim, keepdim=keepdim)


_SUMS: tuple[ops.ReduceKind, ...] = ("sum", "mean", "prod")
_EXTREMES: dict[Extreme, str] = {"max": "any", "min": "all"}
for _sum in _SUMS:
    aten(_sum)(partial(_reduce, _sum))
for _kind, _quantifier in _EXTREMES.items():
    aten(f"a{_kind} {_kind}.default")(partial(_reduce, _kind))
    aten(f"{_kind}.dim")(partial(_extreme, _kind))
    aten(f"arg{_kind}")(partial(_position, _kind))
    aten(_quantifier)(partial(_test, _kind))


def _spread(
    finish: Callable[[Value], Value],
    x: Value,
    /,
    *,
    dim: Axes = None,
    unbiased: bool = True,
    correction: float | None = None,
    keepdim: bool = False,
) -> tuple[Value, Value]:
    """A function of the variance, and the mean."""
    axes, lost = axes_of(x, dim), int(unbiased) if correction is None else correction
    mean = build.reduce("mean", x, axes, keepdims=True)
    variance = build.reduce("mean", Unary("square")(x - mean), axes, keepdim)
    if lost:
        count = cast(build.volume(x.dim(axis) for axis in axes), F32)
        variance = variance * (count / Binary("max")(count - lost, 0))
    return finish(variance), mean if keepdim else mean.squeeze(*axes)


aten("var var_mean")(partial(_spread, lambda variance: variance))
aten("std std_mean")(partial(_spread, Unary("sqrt")))


@aten("linalg_vector_norm")
def vector_norm(x: Value, *, ord: float = 2, dim: Axes = None, keepdim: bool = False) -> Value:
    reduce = partial(build.reduce, axes=axes_of(x, dim), keepdims=keepdim)
    if ord == 2:
        return Unary("sqrt")(reduce("sum", Unary("square")(x)))
    if ord == 0:
        return reduce("sum", Binary("ne")(x, 0).astype(F32))
    if ord == 1 or math.isinf(ord):
        return reduce("sum" if ord == 1 else "max" if ord > 0 else "min", Unary("abs")(x))
    return Binary("pow")(reduce("sum", Binary("pow")(Unary("abs")(x), float(ord))), 1 / ord)


@aten("_cdist_forward cdist", ignores=("compute_mode",))
def distances(x1: Value, *, x2: Value, p: float = 2) -> Value:
    return vector_norm(x1.unsqueeze(-2) - x2.unsqueeze(-3), ord=p, dim=-1)


@aten("_pdist_forward pdist")
def distances_of_pairs(x: Value, *, p: float = 2) -> Value:
    every = distances(x, x2=x, p=p)
    return ops.GatherND()(every, ops.NonZero()(Binary("gt")(diagonals(every), 0)))


def _along_axis(function: Callable[[Value, int], Value], x: Value, /, *, dim: int, result: Type) -> Value:
    x = cast(x, result.dtype)
    return function(x, axis_of(x, dim)) if x.rank else function(x.reshape(1), 0).reshape()


def _safe_softmax(x: Value, axis: int) -> Value:
    """Zeros where every logit is -inf."""
    empty = Binary("eq")(build.reduce("max", x, [axis], keepdims=True), -math.inf)
    return Select()(empty, 0.0, ops.Softmax(axis)(x))


aten("softmax _softmax", ignores=("half_to_float",))(partial(_along_axis, lambda x, axis: ops.Softmax(axis)(x)))
aten("log_softmax _log_softmax", ignores=("half_to_float",))(partial(_along_axis, logits.log_softmax))
aten("_safe_softmax")(partial(_along_axis, _safe_softmax))
aten("cumsum")(partial(_along_axis, lambda x, axis: ops.CumSum(axis)(x)))
aten("cumprod")(partial(_along_axis, scans.cumulative_product))


aten("matmul")(lambda x, *, other: matmul(x, other))
aten("mm bmm")(lambda x, *, mat2: matmul(x, mat2))


@aten("linear")
def linear(x: Value, *, weight: Value, bias: Value | None = None) -> Value:
    if min(x.rank, weight.rank) > 1 and x.dtype == F32:
        y = ops.MatMul(transpose_b=True)(x, weight)
    else:
        y = matmul(x, weight.transpose(range(weight.rank)[::-1]))
    return y + bias if bias else y


@aten("addmm")
def addmm(x: Value, *, mat1: Value, mat2: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    y = scaled(matmul(mat1, mat2), alpha, x.type)
    return y if beta == 0 else y + scaled(x, beta, x.type)


@aten("baddbmm")
def baddbmm(x: Value, *, batch1: Value, batch2: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    return addmm(x, mat1=batch1, mat2=batch2, beta=beta, alpha=alpha)


@aten("addbmm")
def addbmm(x: Value, *, batch1: Value, batch2: Value, beta: Any = 1, alpha: Any = 1) -> Value:
    y = scaled(einsum("bik,bkj->ij", [batch1, batch2]), alpha, x.type)
    return y if beta == 0 else y + scaled(x, beta, x.type)


@aten("bilinear")
def bilinear(x: Value, *, input2: Value, weight: Value, bias: Value | None = None) -> Value:
    y = einsum("...i,oij,...j->...o", [x, weight, input2])
    return y + bias if bias else y


@aten("einsum", ignores=("path",))
def einsum_(equation: str, *, tensors: Sequence[Value], result: Type) -> Value:
    return einsum(equation, [cast(x, result.dtype) for x in tensors])
