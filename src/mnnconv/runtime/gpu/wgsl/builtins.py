"""The built-in functions of OpenCL C. Those that WGSL lacks or computes loosely are in `kernels/wgsl`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mnnconv.runtime.gpu.wgsl import operators
from mnnconv.runtime.gpu.wgsl.memory import Buffer, Pointer
from mnnconv.runtime.gpu.wgsl.operators import binary, convert
from mnnconv.runtime.gpu.wgsl.places import Operand, plain, pointer
from mnnconv.runtime.gpu.wgsl.types import BOOL, FLOAT, HALF, NAMED, UINT, VOID, Number, UntranslatableError, common
from mnnconv.runtime.gpu.wgsl.values import Value, Writer, constant, integer, lane, vector

NOTHING = Value(VOID, "")

_NATIVE = {name: name for name in ("abs", "ceil", "clamp", "floor", "fma", "max", "min", "sqrt")}
_NATIVE |= {"fabs": "abs", "mad": "fma", "native_exp": "exp", "rint": "round", "rsqrt": "inverseSqrt"}
_FOLDED: dict[str, Callable[..., Any]] = {"abs": np.abs, "clamp": np.clip, "max": np.maximum, "min": np.minimum}
_LIBRARY = (
    "acos", "acosh", "asin", "asinh", "atan", "atan2", "atanh", "copysign", "cos", "cosh", "erf", "exp", "expm1",
    "fmax", "fmin", "fmod", "log", "log1p", "pow", "sin", "sinh", "tan", "tanh",
)  # fmt: skip
_CLASSES = {"isfinite": "<", "isinf": "==", "isnan": ">"}


@dataclass(frozen=True)
class Target:
    group: int  # the items in a work-group
    half_arithmetic: bool
    exact: bool  # whether division and the square root must round correctly
    cuts_loops: bool = False  # whether the device may end a loop early, which the shader must then report


def call(out: Writer, target: Target, name: str, arguments: Sequence[Operand]) -> Value:
    if parts := re.fullmatch(r"v(load|store)(a?)(_half)?(\d*)", name):
        *stored, steps, base = arguments
        transfer = _Transfer(out, target, int(parts[4] or 1), bool(parts[2]), bool(parts[3]))
        start = pointer(base).moved(out, binary(out, "*", plain(steps), integer(transfer.lanes)))
        return transfer.store(start, plain(stored[0])) if stored else transfer.load(start)
    if name == "atomic_cmpxchg":
        return _compare_and_exchange(out, pointer(arguments[0]), plain(arguments[1]), plain(arguments[2]))
    values = [plain(x) for x in arguments]
    if name in ("get_global_id", "get_group_id", "get_local_id"):
        return _work_item(out, target, name, int(values[0]))
    if name == "barrier":
        out.line("workgroupBarrier();")
        return NOTHING
    if parts := re.fullmatch(r"as_(\w+)", name):
        return _reinterpreted(values[0], NAMED[parts[1]])
    if parts := re.fullmatch(r"convert_([a-z]+\d*)(_sat)?", name):
        return _saturated(out, values[0], NAMED[parts[1]]) if parts[2] else convert(values[0], NAMED[parts[1]])
    return _arithmetic(out, target, name, values)


def _arithmetic(out: Writer, target: Target, name: str, values: Sequence[Value]) -> Value:
    x = values[0]
    if name in ("any", "all"):
        return Value(BOOL, f"{name}({operators.mask(x).code})")
    if name in _CLASSES:
        return binary(out, _CLASSES[name], operators.magnitude_bits(x), constant(UINT, operators.INFINITY_BITS))
    if name in _LIBRARY or (name == "sqrt" and target.exact):
        return from_library(out, name, values)
    t = common(*(value.number for value in values))
    values = [convert(value, t) for value in values]
    if name in _FOLDED and all(value.known is not None for value in values):
        return constant(t, _FOLDED[name](*(value.known for value in values)))
    if name == "native_divide":
        return binary(out, "/", *values)
    if name not in _NATIVE:
        raise UntranslatableError(f"unknown function {name}")
    return Value(t, f"{_NATIVE[name]}({', '.join(value.code for value in values)})")


def from_library(out: Writer, name: str, values: Sequence[Value]) -> Value:
    """Apply one of the library's functions of floats to each lane."""
    t = common(*(value.number for value in values))
    columns = zip(*(out.lanes(convert(value, t.of("float"))) for value in values), strict=True)
    return convert(vector([Value(FLOAT, f"cl_{name}({', '.join(x.code for x in c)})") for c in columns]), t)


def _work_item(out: Writer, target: Target, name: str, axis: int) -> Value:
    """Work-groups have one dimension. `group_id` and `local_id` are set on entry."""
    group, size = lane(Value(Number("uint", 3), "group_id"), axis), constant(UINT, 1 if axis else target.group)
    local = constant(UINT, 0) if axis else Value(UINT, "local_id")
    ids = {"get_group_id": group, "get_local_id": local}
    return ids.get(name) or binary(out, "+", binary(out, "*", group, size), local)


def _reinterpreted(x: Value, t: Number) -> Value:
    if x.number.lanes != t.lanes or {x.number.dtype.itemsize, t.dtype.itemsize} != {4}:
        raise UntranslatableError(f"cannot reinterpret {x.number.scalar} as {t.scalar}")
    return Value(t, f"bitcast<{t}>({x.code})") if x.known is None else constant(t, x.known.view(t.dtype))


def _saturated(out: Writer, x: Value, t: Number) -> Value:
    """NaN gives zero. WGSL's own conversion saturates short of the limits, and not at all on OpenGL."""
    x, limits = out.reusable(x), np.iinfo(t.dtype)
    if not x.number.floating and not (t.small and x.number.scalar == "int"):
        raise UntranslatableError(f"cannot saturate {x.number.scalar} to {t.scalar}")
    result = operators.select(binary(out, "==", x, x), convert(x, t), constant(t, 0))
    for op, limit in (("<=", limits.min), (">=", limits.max)):
        result = operators.select(binary(out, op, x, constant(x.number, limit)), constant(t, limit), result)
    return result


def _packed(out: Writer, floats: Value) -> Value:
    """Words of two halves each."""
    lanes = out.lanes(floats)
    pairs = (vector(lanes[i : i + 2]) for i in range(0, len(lanes), 2))
    return vector([Value(UINT, f"pack2x16float({pair.code})") for pair in pairs])


def _unpacked(out: Writer, words: Value) -> Value:
    pairs = (Value(Number("float", 2), f"unpack2x16float({word.code})") for word in out.lanes(words))
    return vector([x for pair in pairs for x in out.lanes(pair)])


@dataclass(frozen=True)
class _Transfer:
    """A `vload` or `vstore`. With `halves`, it converts between halves in memory and floats."""

    out: Writer
    target: Target
    lanes: int
    aligned: bool
    halves: bool

    def _elements(self, start: Pointer) -> list[Pointer]:
        return [start.moved(self.out, integer(i)) for i in range(self.lanes)]

    def _words(self, start: Pointer) -> Pointer | None:
        """The same halves as whole words, which need no feature of the device."""
        whole = self.halves and self.aligned and self.lanes > 1 and isinstance(start.memory, Buffer)
        return start.cast(self.out, Number("uint", self.lanes // 2)) if whole else None

    def load(self, start: Pointer) -> Value:
        out = self.out
        if words := self._words(start):
            return _unpacked(out, words.read(out))
        return vector([self._read_half(p) if self.halves else p.read(out) for p in self._elements(start)])

    def store(self, start: Pointer, x: Value) -> Value:
        out = self.out
        if self.halves:
            x = from_library(out, "round_to_half", [convert(x, x.number.of("float"))])
        if words := self._words(start):
            words.write(out, _packed(out, x))
            return NOTHING
        for element, part in zip(self._elements(start), out.lanes(x), strict=True):
            if self.halves and not self.target.half_arithmetic:
                element, part = element.cast(out, Number("ushort")), _packed(out, vector([part, constant(FLOAT, 0)]))
            element.write(out, part)
        return NOTHING

    def _read_half(self, element: Pointer) -> Value:
        if self.target.half_arithmetic:
            return convert(element.cast(self.out, HALF).read(self.out), FLOAT)
        bits = element.cast(self.out, Number("ushort")).read(self.out)
        return lane(_unpacked(self.out, convert(bits, UINT)), 0)


def _compare_and_exchange(out: Writer, place: Pointer, expected: Value, new: Value) -> Value:
    """WGSL has only the weak form, which may fail for no reason."""
    if not isinstance(place.memory, Buffer):
        raise UntranslatableError("atomic operations need global memory")
    expected, old = out.let(convert(expected, UINT)), out.variable(UINT, "old")
    arguments = f"{place.memory.atomic(place.position)}, {expected.code}, {convert(new, UINT).code}"
    with out.block("loop"):
        out.line(f"let tried = atomicCompareExchangeWeak({arguments});", f"{old} = tried.old_value;")
        out.line(f"if tried.exchanged || {old} != {expected.code} {{ break; }}")
    return convert(Value(UINT, old), place.target)
