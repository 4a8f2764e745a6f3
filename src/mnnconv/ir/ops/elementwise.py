"""Ops that work element by element, with NumPy's broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.ir.op import Op, partial_of
from mnnconv.ir.types import BOOL, F32, I32, I64, Perm, Type, agree, broadcast, check_axes, require
from mnnconv.ir.value import Value


def sigmoid(x: np.ndarray) -> np.ndarray:
    e = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, e) / (1 + e)


def _erf(x: np.ndarray) -> np.ndarray:
    return np.fromiter(map(math.erf, x.ravel().tolist()), np.float64, x.size).reshape(x.shape)


UnaryKind = Literal[
    "abs", "neg", "sign", "square", "not",
    "floor", "ceil", "round", "sqrt", "rsqrt", "reciprocal", "exp", "expm1", "log", "log1p", "erf",
    "sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh",
    "sigmoid", "softplus", "hardswish", "silu", "gelu", "gelu_tanh",
]  # fmt: skip

UNARY: dict[UnaryKind, Callable[[np.ndarray], np.ndarray]] = {
    "abs": np.abs,
    "neg": np.negative,
    "sign": np.sign,
    "square": np.square,
    "not": np.invert,  # logical on bool, bitwise on integers
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,  # halves go to the even neighbour
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "reciprocal": np.reciprocal,
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "erf": _erf,
    "sin": np.sin,
    "cos": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "atan": np.arctan,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "sigmoid": sigmoid,
    "softplus": lambda x: np.logaddexp(x, 0),
    "hardswish": lambda x: x * np.clip(x + 3, 0, 6) / 6,
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: 0.5 * x * (1 + _erf(x / math.sqrt(2))),
    "gelu_tanh": lambda x: 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
}


@dataclass(frozen=True)
class Pointwise(Op):
    """A function of one element, which therefore commutes with any transpose."""

    elementwise = True

    def infer(self, x: Value) -> Type:
        require(x.dtype == F32, "{} needs floats, not {}", self, x.dtype)
        return x.type

    def permuted(self, perm: Perm) -> Self:
        return self


@dataclass(frozen=True)
class Unary(Pointwise):
    kind: UnaryKind

    def infer(self, x: Value) -> Type:
        dtype_kinds = {"not": "biu", "abs": "fiu", "neg": "fiu", "sign": "fiu", "square": "fiu"}.get(self.kind, "f")
        require(x.dtype.kind in dtype_kinds, "{} does not take {}", self.kind, x.dtype)
        return x.type

    def eval(self, x: np.ndarray) -> np.ndarray:
        return np.asarray(UNARY[self.kind](x), x.dtype)


@dataclass(frozen=True)
class Clip(Pointwise):
    """Floats only; integers use min and max. ReLU is `Clip(0)`, ReLU6 `Clip(0, 6)`."""

    low: float = -math.inf
    high: float = math.inf

    def eval(self, x: np.ndarray) -> np.ndarray:
        return np.minimum(np.maximum(x, F32.type(self.low)), F32.type(self.high))

    def shortcut(self, x: Value) -> Value | None:
        return x if self == Clip() else None


RELU, RELU6 = Clip(0.0), Clip(0.0, 6.0)


@dataclass(frozen=True)
class LeakyRelu(Pointwise):
    slope: float

    def eval(self, x: np.ndarray) -> np.ndarray:
        return np.where(x < 0, x * F32.type(self.slope), x)


@dataclass(frozen=True)
class Elu(Pointwise):
    alpha: float = 1.0

    def eval(self, x: np.ndarray) -> np.ndarray:
        return np.where(x < 0, F32.type(self.alpha) * np.expm1(x), x)


@dataclass(frozen=True)
class Cast(Pointwise):
    """Float to integer truncates; to bool tests for non-zero. An int64 constant must fit in int32 to become one."""

    dtype: np.dtype

    def infer(self, x: Value) -> Type:
        return Type(self.dtype, x.shape)

    def eval(self, x: np.ndarray) -> np.ndarray:
        y = x.astype(self.dtype)
        if (x.dtype, self.dtype) == (I64, I32) and not np.array_equal(x, y):
            raise UnsupportedError(f"the integer {x[x != y].flat[0]} does not fit in int32")
        return y

    def shortcut(self, x: Value) -> Value | None:
        return x if x.dtype == self.dtype else None


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return a / b if a.dtype == F32 else (a - np.fmod(a, b)) // b


def _power(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    if a.dtype == F32:
        return np.power(a, b)
    return np.where((b < 0) & (np.abs(a) != 1), 0, np.power(a, np.abs(b)))


BinaryKind = Literal[
    "add", "sub", "mul", "div", "floordiv", "mod", "fmod", "pow", "min", "max", "sqdiff", "atan2",
    "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "xor", "shl", "shr",
]  # fmt: skip

BINARY: dict[BinaryKind, Callable[[np.ndarray, np.ndarray], np.ndarray]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "div": _divide,  # integers truncate toward zero
    "floordiv": lambda a, b: np.floor(a / b) if a.dtype == F32 else a // b,
    "mod": np.mod,  # has the sign of the divisor
    "fmod": np.fmod,  # has the sign of the dividend
    "pow": _power,
    "min": np.minimum,
    "max": np.maximum,
    "sqdiff": lambda a, b: np.square(a - b),
    "atan2": np.arctan2,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,  # these three are logical on bool
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
}
COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})
_OPERAND_KINDS = {"and": "biu", "or": "biu", "xor": "biu", "shl": "iu", "shr": "iu", "atan2": "f"}
_OPERAND_KINDS |= dict.fromkeys([*COMPARISONS, "min", "max"], "fiub")


@dataclass(frozen=True)
class Binary(Op):
    kind: BinaryKind

    data = slice(0, 2)
    elementwise = True

    def infer(self, a: Value, b: Value) -> Type:
        require(a.dtype.kind in _OPERAND_KINDS.get(self.kind, "fiu"), "{} does not take {}", self.kind, a.dtype)
        return Type(BOOL if self.kind in COMPARISONS else a.dtype, broadcast(a.shape, b.shape))

    def eval(self, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return BINARY[self.kind](a, b)


@dataclass(frozen=True)
class Select(Op):
    """`a` where the bool `condition` holds, else `b`."""

    data = slice(1, 3)
    elementwise = True

    def infer(self, condition: Value, a: Value, b: Value) -> Type:
        require(condition.dtype == BOOL, "a condition must be bool, not {}", condition.dtype)
        return Type(a.dtype, broadcast(condition.shape, a.shape, b.shape))

    def eval(self, condition: np.ndarray, a: np.ndarray, b: np.ndarray) -> np.ndarray:
        return np.where(condition, a, b)

    def known(self, inputs: Sequence[Value], result: Type) -> np.ma.MaskedArray | None:
        if not all(x.type.static for x in inputs):
            return None
        return np.ma.where(*map(partial_of, inputs)).astype(result.dtype)


@dataclass(frozen=True)
class PerChannel(Op):
    """An op whose parameters are vectors along `axis`."""

    axis: int = 1

    def infer(self, x: Value, *vectors: Value) -> Type:
        check_axes(x.rank, self.axis)
        require(all(v.dtype == F32 for v in (x, *vectors)), "{} needs floats", type(self).__name__)
        require(all(v.rank == 1 for v in vectors), "per-channel parameters must be vectors")
        agree("the channel counts of the input and the parameters", x.shape[self.axis], *(v.shape[0] for v in vectors))
        return x.type

    def along(self, vector: np.ndarray, rank: int) -> np.ndarray:
        """`vector` shaped to broadcast along the axis."""
        return vector.reshape(-1, *[1] * (rank - self.axis - 1))

    def permuted(self, perm: Perm) -> Self:
        return replace(self, axis=perm[self.axis])


@dataclass(frozen=True)
class ChannelAffine(PerChannel):
    """(x, scale, bias): batch normalisation at inference, and Caffe's Scale."""

    def eval(self, x: np.ndarray, scale: np.ndarray, bias: np.ndarray) -> np.ndarray:
        return x * self.along(scale, x.ndim) + self.along(bias, x.ndim)


@dataclass(frozen=True)
class PRelu(PerChannel):
    """(x, slope)"""

    def eval(self, x: np.ndarray, slope: np.ndarray) -> np.ndarray:
        return np.where(x < 0, x * self.along(slope, x.ndim), x)
