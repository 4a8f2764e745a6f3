"""int16, uint16 and uint32, which MNN lacks. An int32 holds the value of a 16-bit integer, and the bits of a uint32.

The translations see only int32. This follows which tensors are really of these types, and corrects the ops in which
that makes a difference.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.onnx.tensors import HELD_AS_INT32, Widened, type_name
from mnnconv.frontends.recipes import casts
from mnnconv.ir import F32, I32, I64, Const, Value, ops
from mnnconv.ir.ops import Binary, Select

Translate = Callable[[Sequence[Any]], Sequence[Any]]

_SIGN = np.int32(-(2**31))
#: Ops whose result can overflow, and wraps as a 32-bit one does.
_MODULAR = frozenset({
    "Add", "Sub", "Mul", "Neg", "Sum", "BitwiseNot", "BitShift", "CumSum", "CumProd", "ReduceSum", "ReduceProd",
})  # fmt: skip
#: Ops that only compare elements.
_ORDERING = frozenset({
    "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "Max", "Min", "Clip", "ReduceMax", "ReduceMin", "ArgMax",
    "ArgMin", "TopK",
})  # fmt: skip
#: Ops that give the same bits whatever the type.
_NEUTRAL = frozenset({
    "BitwiseAnd", "BitwiseOr", "BitwiseXor", "CenterCropPad", "Compress", "Concat", "Constant", "ConstantOfShape",
    "DepthToSpace", "Equal", "Expand", "EyeLike", "Flatten", "Gather", "GatherElements", "GatherND", "Identity",
    "NonZero", "OneHot", "Pad", "Range", "Reshape", "ReverseSequence", "Shape", "Size", "Slice", "SpaceToDepth",
    "Split", "Squeeze", "Tile", "Transpose", "Trilu", "Unsqueeze", "Where",
})  # fmt: skip
#: Ops that are right for 16-bit values, but would take the bits of a uint32 for a signed number.
_BY_VALUE = frozenset({"Abs", "Sign", "Div", "Mod", "QuantizeLinear", "DequantizeLinear"})
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


class NarrowTypes:
    def __init__(self) -> None:
        self._kinds: WeakKeyDictionary[Value, str] = WeakKeyDictionary()

    def kind(self, x: Any) -> str | None:
        if isinstance(x, Widened):
            return x.source if x.source in HELD_AS_INT32 else None
        return self._kinds.get(x) if isinstance(x, Value) else None

    def declare(self, x: Value, kind: str) -> None:
        """Note the type of an input."""
        if kind in HELD_AS_INT32:
            self._kinds[x] = kind

    def entered(self, x: Any) -> Any:
        """What the graph reads for an input."""
        kind = self.kind(x)
        return x if kind in (None, "uint32") else self._marked(casts.clamped(x, kind), str(kind))

    def _marked(self, x: Value, kind: str) -> Value:
        if isinstance(x, Const):
            return Widened(x.array, kind)
        self._kinds[x] = kind
        return x

    def apply(
        self, op: str, inputs: Sequence[Any], attributes: Mapping[str, Any], translate: Translate
    ) -> Sequence[Any]:
        """The results of a node, given its translation for int32."""
        named = (type_name(code) for key in _TYPE_ATTRIBUTES if isinstance(code := attributes.get(key), int))
        wanted = next((name for name in named if name in HELD_AS_INT32), None)
        kind = wanted or next(filter(None, map(self.kind, (*inputs, *attributes.values()))), None)
        if kind is None:
            return translate(inputs)
        op = op.removeprefix("com.microsoft.")
        if op in ("Cast", "CastLike"):
            return [self._cast(inputs, wanted if op == "Cast" else self.kind(inputs[-1]), translate)]
        if op not in _MODULAR | _ORDERING | _NEUTRAL | _BY_VALUE:
            raise UnsupportedError(f"{op}: tensors of {kind} are not supported")
        if kind == "uint32":
            results = self._unsigned(op, inputs, attributes, translate)
        else:
            cut = casts.wrapped if op in _MODULAR else casts.clamped if op == "QuantizeLinear" else None
            results = [cut(y, kind) if cut else y for y in translate(inputs)]
        return [self._marked(y, kind) if y.dtype == I32 else y for y in results]

    def _cast(self, inputs: Sequence[Any], target: str | None, translate: Translate) -> Value:
        x, source = inputs[0], self.kind(inputs[0])
        if target == "uint32" and x.dtype == F32:
            x = Select()(Binary("ge")(x, 2.0**31), x - 2.0**32, x)
        (y,) = translate([x, *inputs[1:]])
        if source == "uint32" and y.dtype == F32:
            return _shifted_right(x, 16).astype(F32) * 65536.0 + Binary("and")(x, 65535).astype(F32)
        if source == "uint32" and y.dtype == I64:  # as sums of int64, which report a result that needs 33 bits
            half = _shifted_right(x, 1).astype(I64)
            return half + half + Binary("and")(x, 1).astype(I64)
        if y is x and target != source:  # a new value, since a value has one type
            y = y + 0
        if target is None:
            return y
        return self._marked(y if target == "uint32" else casts.wrapped(y, target), target)

    def _unsigned(
        self, op: str, inputs: Sequence[Any], attributes: Mapping[str, Any], translate: Translate
    ) -> Sequence[Value]:
        if op in _ORDERING:
            results = translate([_flipped(x) if self.kind(x) else x for x in inputs])
            return [_flipped(y) if y.dtype == I32 else y for y in results]
        if op == "BitShift" and attributes.get("direction") == "RIGHT":
            return [_shifted_right(*inputs)]
        if op in ("Div", "Mod"):
            quotient = _divided(*inputs)
            return [quotient if op == "Div" else inputs[0] - quotient * inputs[1]]
        if op in ("Abs", "Sign"):
            return [inputs[0] if op == "Abs" else Binary("ne")(inputs[0], 0).astype(I32)]
        if op in _BY_VALUE:
            raise UnsupportedError(f"{op}: tensors of uint32 are not supported")
        return translate(inputs)


def _flipped(x: Value) -> Value:
    """With the top bit flipped, unsigned numbers have the order of signed ones."""
    return Binary("xor")(x, _SIGN)


def _shifted_right(x: Value, amount: Value | int) -> Value:
    """With zeros coming in, where a signed shift repeats the sign."""
    repeated = Binary("shl")(Binary("shr")(Const(_SIGN), amount), 1)
    return Binary("and")(Binary("shr")(x, amount), ops.Unary("not")(repeated))


def _divided(a: Value, b: Value) -> Value:
    """Half of `a` fits a signed division. Twice that quotient is at most 1 short; it is 0 if `b` has the top bit."""
    almost = Select()(Binary("lt")(b, 0), 0, _shifted_right(a, 1) / b) * 2
    return almost + Binary("ge")(_flipped(a - almost * b), _flipped(b)).astype(I32)
