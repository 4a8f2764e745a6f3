"""What an NC4HW4 tensor holds beyond its last channel.

Stock packs 4, 8 or 16 channels together and computes on whole packs, so the spare lanes of the last one hold whatever
the ops made of their zeros: 0.5 after a sigmoid. To pad the end of the channels it copies whole packs, and the spare
lanes then stand where the padding's zeros should. On a GPU, a convolution multiplies them by zeros, so one that is not
finite makes all its results NaN.
"""

from __future__ import annotations

from mnnconv.ir import Const, Op, Type, Value, ops
from mnnconv.schema.rules import Layout, Native

_WIDEST_PACK, _GPU_PACK = 16, 4
# These give a packed result, whatever their input's layout.
_PACKING = (ops.Windowed, ops.Resize, ops.PerChannel, ops.LRN)
_RELUS = (ops.RELU, ops.RELU6)
# These have a pole, a limited domain, or overflow for a modest number.
_NOT_ALWAYS_FINITE = frozenset({
    "sqrt", "rsqrt", "reciprocal", "exp", "log", "asin", "acos", "sinh", "cosh", "acosh", "atanh",
    "div", "fmod", "pow", "atan2",
})  # fmt: skip


def layout_for(kind: str, result: Type, second: Value | None = None) -> Layout:
    """The layout in which a unary or a binary op on floats leaves no NaN or infinity in spare lanes."""
    if kind not in _NOT_ALWAYS_FINITE or len(result.shape) < 2 or (result.shape[1] or 1) % _GPU_PACK == 0:
        return "any"
    number = second.array.item() if isinstance(second, Const) and second.array.size == 1 else 0
    is_safe = number > 0 and number % 1 == 0 if kind == "pow" else number != 0
    return "any" if is_safe else "unpacked"


def may_be_nonzero(x: Value) -> bool:
    """Whether `x` may be packed, with anything but zeros in its spare lanes."""
    if x.rank < 3 or (x.shape[1] or 1) % _WIDEST_PACK == 0:
        return False
    pending, seen = [(x, False)], set()
    while pending:
        x, changed = state = pending.pop()
        if state in seen or x.op is None or x.fixed:
            continue
        seen.add(state)
        changed = changed or not _keeps_zeros(x.op, x)
        if isinstance(x.op, Native) or (changed and isinstance(x.op, _PACKING)):
            return True
        if x.op.elementwise or x.op.copies or isinstance(x.op, ops.Pad | ops.Pool | ops.Resize | ops.PRelu):
            pending += [(source, changed) for source in x.inputs[x.op.data]]
    return False


def _keeps_zeros(op: Op, y: Value) -> bool:
    match op:
        case ops.Conv(act=act) | ops.ConvTranspose(act=act):
            return act is None or act in _RELUS
        case ops.Binary("add"):
            return all(x.shape == y.shape and not x.fixed for x in y.inputs)
        case ops.Pad(mode="constant"):
            return y.inputs[2].fixed and y.inputs[2].items == (0,)
    return op in _RELUS or isinstance(op, ops.LeakyRelu | ops.PerChannel | ops.Pool | ops.Resize | ops.Transpose)
