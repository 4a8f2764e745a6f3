"""Functions of one element: unary ops, activations and casts."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from mnnconv.ir import BOOL, F32, I8, I32, I64, U8, Value, ops
from mnnconv.schema import releases, spare_lanes
from mnnconv.schema import tables as t
from mnnconv.schema.blobs import DATA_TYPES, computed_dtype, declared_dtype
from mnnconv.schema.idioms import as_bool
from mnnconv.schema.integers.ranges import Interval, Ranges
from mnnconv.schema.packed_constants import as_packed
from mnnconv.schema.rules import ANY, Rules, Site, Target, choose, flipped

rules = Rules()

_SAME_NAME: tuple[ops.UnaryKind, ...] = (
    "abs", "neg", "sign", "square", "floor", "ceil", "sqrt", "rsqrt", "reciprocal", "exp", "expm1", "log", "log1p",
    "erf", "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
    "sigmoid", "hardswish", "silu",
)  # fmt: skip
_UNARY: dict[ops.UnaryKind, str] = {kind: kind.upper() for kind in _SAME_NAME}
_UNARY |= {"softplus": "BNLL", "gelu": "GELU_STANDARD", "gelu_tanh": "GELU"}
_KINDS = flipped(_UNARY)
# The ops that stock can follow with a ReLU in the same pass.
_WITH_RELU = {"add": "ADD", "sub": "SUB", "mul": "MUL"}


def _apply(kind: ops.UnaryKind, x: Value) -> Value:
    return ops.Unary(kind)(x)


def round_to_even(x: Value) -> Value:
    """Stock's ROUND sends halves away from zero. At a half, the even neighbour is 2 * floor(x / 2 + 1 / 2)."""
    below = _apply("floor", x)
    fraction = x - below
    nearest = ops.Select()(ops.Binary("gt")(fraction, 0.5), below + 1.0, below)
    return ops.Select()(ops.Binary("eq")(fraction, 0.5), _apply("floor", x * 0.5 + 0.5) * 2.0, nearest)


def _expm1(x: Value) -> Value:
    """Stock subtracts 1 from exp(x), which loses a small x. Near zero, expm1(x) = 2 exp(x / 2) sinh(x / 2)."""
    half = x * 0.5
    near = _apply("exp", half) * _apply("sinh", half) * 2.0
    return ops.Select()(ops.Binary("le")(_apply("abs", x), 0.5), near, ops.Binary("pow")(math.e, x) - 1.0)


def _log1p(x: Value) -> Value:
    """Stock adds the 1 first, which loses a small x. Near zero, log1p(x) = 2 atanh(x / (x + 2))."""
    near = _apply("atanh", x / (x + 2.0)) * 2.0
    return ops.Select()(ops.Binary("le")(_apply("abs", x), 0.5), near, _apply("log", x + 1.0))


_TANH_SCALE = (0.044715 * math.sqrt(8 / math.pi)) ** (1 / 3)
#: Both forms of GELU are x * sigmoid(s * P(s²)), where s is a multiple of x: here are that multiple and P's factors.
#: (None, b) is u + b, and (a, b) is (u - a)² + b. Stock's op for the tanh form is off by 2e-4, which is all of its
#: negative tail, and its op for the erf form takes three times as long as this. The first P is exact. The second is a
#: minimax fit, off by less than 4e-7. Multiplied out, its leading coefficient would vanish on a phone's float16.
GELUS: dict[ops.UnaryKind, tuple[float, list[tuple[float | None, float]]]] = {
    "gelu_tanh": (_TANH_SCALE, [(None, _TANH_SCALE**2 / 0.044715)]),
    "gelu": (0.221435293, [(2.02136289, 0.682701989), (0.514620942, 2.36935845), (-0.621733326, 0.187143203)]),
}


def gelu(kind: ops.UnaryKind, x: Value) -> Value:
    scale, factors = GELUS[kind]
    product = x * scale
    square = product * product
    for centre, offset in factors:
        product *= (square if centre is None else ops.Binary("sqdiff")(square, centre)) + offset
    return x * _apply("sigmoid", product)


#: The functions that are written as a `Select` of other ops, and recognised again there.
SPELLED: dict[ops.UnaryKind, Callable[[Value], Value]] = {"round": round_to_even, "expm1": _expm1, "log1p": _log1p}


@rules.lowers(ops.Unary)
def lower_unary(op: ops.Unary, out: Target, x: Value) -> Value:
    if op.kind in SPELLED:
        return SPELLED[op.kind](x)
    if op.kind in GELUS:
        return gelu(op.kind, x)
    if op.kind == "silu" and out.release < releases.SILU:
        return x * _apply("sigmoid", x)
    if op.kind == "not":
        return ops.Binary("eq")(x.astype(I32), 0) if x.dtype == BOOL else -1 - x
    if op.kind == "abs":
        return ops.Binary("max")(x, -x)  # stock's rounds an integer to float32, and turns NaN into 0
    table = t.UnaryOp(opType=_UNARY[op.kind], T=DATA_TYPES[computed_dtype(x.dtype)])
    return out("UnaryOp", table, x, layouts=(spare_lanes.layout_for(op.kind, out.type),))


@rules.raises("UnaryOp")
def raise_unary(site: Site, x: Value) -> Value:
    table = site.table(t.UnaryOp)
    if table.opType == "ROUND":
        return _apply("sign", x) * _apply("floor", _apply("abs", x) + 0.49999997)
    if table.opType == "ERFC":
        return 1.0 - _apply("erf", x)
    return _apply(choose(_KINDS, table.opType, "the unary op"), x)


@rules.raises("Sigmoid", "TanH")
def raise_squashing(site: Site, x: Value) -> Value:
    return _apply("sigmoid" if site.op.type == "Sigmoid" else "tanh", x)


@rules.lowers(ops.Clip)
def lower_clip(op: ops.Clip, out: Target, x: Value) -> Value:
    if op != ops.RELU and (math.isinf(op.low) or math.isinf(op.high)):  # not every backend takes an infinite bound
        return ops.Binary("max")(x, float(op.low)) if op.high == math.inf else ops.Binary("min")(x, float(op.high))
    if op != ops.RELU:
        return out("ReLU6", t.Relu6(minValue=min(op.low, op.high), maxValue=op.high), x, layouts=ANY)
    if isinstance(x.op, ops.Binary) and x.op.kind in _WITH_RELU and out.sole(x):
        table = t.BinaryOp(opType=_WITH_RELU[x.op.kind], activationType=1)
        return out("BinaryOp", table, *x.inputs, layouts=ANY * 2)
    return out("ReLU", t.Relu(), x, layouts=ANY)


@rules.raises("ReLU6")
def raise_clip(site: Site, x: Value) -> Value:
    table = site.table(t.Relu6)
    return ops.Clip(float(table.minValue), float(table.maxValue))(x)


@rules.lowers(ops.LeakyRelu)
def lower_leaky_relu(op: ops.LeakyRelu, out: Target, x: Value) -> Value:
    return out("ReLU", t.Relu(slope=op.slope), x, layouts=ANY)


@rules.raises("ReLU")
def raise_relu(site: Site, x: Value) -> Value:
    slope = site.table(t.Relu).slope
    return ops.LeakyRelu(slope)(x) if slope else ops.RELU(x)


@rules.lowers(ops.Elu)
def lower_elu(op: ops.Elu, out: Target, x: Value) -> Value:
    return out("ELU", t.ELU(alpha=op.alpha), x)


@rules.raises("ELU")
def raise_elu(site: Site, x: Value) -> Value:
    return ops.Elu(site.table(t.ELU).alpha)(x)


@rules.raises("Selu")
def raise_selu(site: Site, x: Value) -> Value:
    table = site.table(t.Selu)
    return ops.Elu(table.alpha)(x) * float(table.scale)


@rules.raises("Threshold")
def raise_threshold(site: Site, x: Value) -> Value:
    return ops.Binary("gt")(x, float(site.table(t.ELU).alpha)).astype(F32)


def _wrapped(x: Value, dtype: np.dtype, ranges: Ranges) -> Value:
    """OpenCL with images saturates a cast to bytes, which has to wrap. A float out of their range has no right byte."""
    limits = np.iinfo(dtype)
    was_float = isinstance(x.op, ops.Cast) and x.inputs[0].dtype == F32
    if was_float or ranges[x].within(Interval(limits.min, limits.max)):
        return x
    x = x.astype(I32)
    return ops.Binary("and")(x, 255) if dtype == U8 else ops.Binary("shr")(ops.Binary("shl")(x, 24), 24)


@rules.lowers(ops.Cast)
def lower_cast(op: ops.Cast, out: Target, x: Value) -> Value:
    if op.dtype == BOOL:
        return ops.Binary("ne")(x, 0)  # stock's cast tests the bits, so -0.0 would be true
    before, after = computed_dtype(x.dtype), computed_dtype(op.dtype)
    if before == after:
        return x
    if after in (I8, U8) and before != I32:
        return x.astype(I32).astype(after)
    if after in (I8, U8):
        x = _wrapped(x, after, out.ranges)
    table = t.CastParam(srcT=DATA_TYPES.get(before, "DT_INVALID"), dstT=choose(DATA_TYPES, after, "a cast to"))
    if out.may_overflow:
        table.dstT = "DT_INT64"
    return out("Cast", table, x, layouts=("unpacked",))


@rules.raises("Cast")
def raise_cast(site: Site, x: Value) -> Value:
    dtype = declared_dtype(site.table(t.CastParam).dstT)
    if dtype == F32 and (packed := as_packed(x)):
        return packed
    if (x.dtype, dtype) == (F32, I64):
        return ops.CheckedCast(I32)(x)
    return as_bool(x) if dtype == BOOL else x.astype(computed_dtype(dtype))


@rules.raises("CastLike")
def raise_cast_like(site: Site, x: Value, like: Value) -> Value:
    return x.astype(like.dtype)
