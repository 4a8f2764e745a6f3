"""Element-wise ops of several tensors."""

from __future__ import annotations

import functools

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.ir import BOOL, F32, I32, I64, Const, Op, Value, build, constant, ops
from mnnconv.schema import spare_lanes
from mnnconv.schema import tables as t
from mnnconv.schema.blobs import sized
from mnnconv.schema.idioms import as_bool, same, was_bool
from mnnconv.schema.integers.ranges import FLOAT32, INT32
from mnnconv.schema.ops.integers import CHECKED_KINDS, integer_type, lower_product
from mnnconv.schema.ops.pointwise import GELUS, SPELLED, gelu
from mnnconv.schema.rules import PACKED, Native, Rules, Site, Target, choose, flipped, is_number

rules = Rules()

_BINARY: dict[ops.BinaryKind, str] = {
    "add": "ADD", "sub": "SUB", "mul": "MUL", "div": "REALDIV", "floordiv": "FLOORDIV", "pow": "POW",
    "min": "MINIMUM", "max": "MAXIMUM", "sqdiff": "SquaredDifference", "atan2": "ATAN2",
    "eq": "EQUAL", "ne": "NOTEQUAL", "lt": "LESS", "le": "LESS_EQUAL", "gt": "GREATER", "ge": "GREATER_EQUAL",
    "and": "BITWISE_AND", "or": "BITWISE_OR", "xor": "BITWISE_XOR", "shl": "LEFTSHIFT", "shr": "RIGHTSHIFT",
}  # fmt: skip
_KINDS: dict[str, ops.BinaryKind] = flipped(_BINARY) | {"LOGICALXOR": "xor"}
# Logic on 0 and 1 is written as arithmetic, which every backend of stock has.
_LOGIC: dict[ops.BinaryKind, ops.BinaryKind] = {"and": "mul", "or": "max", "xor": "ne"}
_EXTREMES: dict[Op | None, ops.BinaryKind] = {ops.Binary("lt"): "min", ops.Binary("gt"): "max"}
_ELTWISE: dict[str, ops.BinaryKind] = {"PROD": "mul", "SUM": "add", "MAXIMUM": "max", "SUB": "sub"}


def saturated(kind: ops.BinaryKind, x: Value) -> Value:
    """An operand of min or max, or a limit: a constant beyond int32, on the side that never wins, is clamped."""
    if isinstance(x, Const) and x.dtype == I64:
        return ops.Binary(kind)(x, INT32.high if kind == "min" else INT32.low)
    return x


def _broadcast_against(x: Value, other: Value) -> Value:
    """`x` broadcast against `other`, unless either is a single number."""
    return x if 1 in (x.type.size, other.type.size) else ops.Broadcast()(x, ops.Shape()(other))


def _without_broadcast(x: Value, other: Value) -> Value:
    return x.inputs[0] if isinstance(x.op, ops.Broadcast) and same(x.inputs[1], ops.Shape()(other)) else x


def _float_mod(a: Value, b: Value) -> Value:
    """Stock's FLOORMOD rounds the quotient, so this corrects the sign of the exact remainder."""
    rest = ops.Binary("fmod")(a, b)
    return ops.Select()(ops.Binary("ge")(rest * ops.Unary("sign")(b), 0.0), rest, rest + b)


@rules.lowers(ops.Binary)
def lower_binary(op: ops.Binary, out: Target, a: Value, b: Value) -> Value:
    kind, floats = _LOGIC.get(op.kind, op.kind) if a.dtype == BOOL else op.kind, a.dtype == F32
    if (other := _float_form(kind, a, b) if floats else _integer_form(kind, out, a, b)) is not None:
        return other
    if floats and out.type.dtype == BOOL:  # stock would broadcast `a` into a tensor of the result's type, int32
        a = _broadcast_against(a, b)
    # Each of MOD and FLOORMOD has one meaning on floats and the other on integers.
    name = _BINARY.get(kind) or ("MOD" if floats or kind == "mod" else "FLOORMOD")
    table = t.BinaryOp(opType=name, T="DT_FLOAT" if floats else integer_type(out))
    layouts = (spare_lanes.layout_for(kind, out.type, b),) * 2 if out.type.dtype == F32 else ()
    return out("BinaryOp", table, a, b, layouts=layouts)


def _float_form(kind: ops.BinaryKind, a: Value, b: Value) -> Value | None:
    """On x86, LESS and EQUAL compare the bits of floats, which misorders negative numbers and parts 0 from -0."""
    if kind == "lt":
        return ops.Binary("gt")(b, a)
    if kind in ("eq", "ne") and a is b:  # a test for NaN, which the x86 wheel of 3.0.0 finds equal to anything
        ordered = ops.Binary("ge")(a, a)
        return ordered if kind == "eq" else ops.Unary("not")(ordered)
    if kind == "eq" and not (isinstance(b, Const) and (np.abs(b.array) > 0).all()):
        return ops.Unary("not")(ops.Binary("ne")(a, b))
    if kind == "floordiv":
        return ops.Unary("floor")(a / b)  # stock divides in double precision, and may land below a whole number
    return _float_mod(a, b) if kind == "mod" else None


def _integer_form(kind: ops.BinaryKind, out: Target, a: Value, b: Value) -> Value | None:
    if kind in ("shl", "shr") and not (isinstance(b, Const) and ((b.array >= 0) & (b.array < 32)).all()):
        amount = ops.Binary("and")(b, 31)  # processors differ on the others
        result = ops.Binary(kind).infer(a, b)
        shifted = Native("BinaryOp", t.BinaryOp(opType=_BINARY[kind], T="DT_INT32"), (result,))(a, amount)
        return ops.Select()(ops.Binary("eq")(amount, b), shifted, 0 if kind == "shl" else ops.Binary("shr")(a, 31))
    if kind == "sqdiff":
        return ops.Unary("square")(a - b)
    # On x86, stock multiplies integers and takes their extremes in float32.
    if kind == "mul" and out.ranges[a].magnitude * out.ranges[b].magnitude > FLOAT32.high:
        return lower_product(out, a, b)
    if kind in ("min", "max") and not (out.ranges[a].within(FLOAT32) and out.ranges[b].within(FLOAT32)):
        a, b = saturated(kind, a), saturated(kind, b)
        return ops.Select()(ops.Binary("lt" if kind == "min" else "gt")(a, b), a, b)
    return None


@rules.raises("BinaryOp")
def raise_binary(site: Site, a: Value, b: Value) -> Value:
    table = site.table(t.BinaryOp)
    site.gives = site.tags[1 if a.rank < b.rank else 0]
    if table.activationType not in (0, 1):
        raise UnsupportedError(f"a binary op with the activation {table.activationType}")
    if table.T == "DT_INT64" and a.dtype == I32 and _KINDS.get(table.opType) in CHECKED_KINDS:
        return ops.CheckedBinary(_KINDS[table.opType])(a, b)
    y = _binary(table.opType, a, b)
    return ops.RELU(y) if table.activationType and y.dtype == F32 else y


def _binary(name: str, a: Value, b: Value) -> Value:
    if name in ("MOD", "FLOORMOD"):
        return ops.Binary("mod" if (name == "MOD") != (a.dtype == F32) else "fmod")(a, b)
    if name == "LOGICALOR":
        return ops.Binary("or")(as_bool(a), as_bool(b))
    if name == "MUL_SILU":
        return a * ops.Unary("silu")(b)
    kind, a = choose(_KINDS, name, "the binary op"), _without_broadcast(a, b)
    if kind in ("min", "max") and a.dtype == F32 and isinstance(b, Const) and b.rank == 0:
        return (ops.Clip(low=b.items[0]) if kind == "max" else ops.Clip(high=b.items[0]))(a)
    if kind == "max" and b.op == ops.Unary("neg") and b.inputs[0] is a:
        return ops.Unary("abs")(a)
    first, second = was_bool(a), was_bool(b)
    if first and a.dtype == I32:
        if second and b.dtype == I32 and kind in _LOGIC.values():
            return ops.Binary(flipped(_LOGIC)[kind])(first, second)
        if kind in ("eq", "ne") and is_number(b, 0) and b.rank <= a.rank:
            return first if kind == "ne" else ops.Unary("not")(first)
    y = ops.Binary(kind)(a, b)
    if kind == "mul" and b.op == ops.Unary("sigmoid") and b.inputs[0] is a:
        return ops.Unary("silu")(a)
    if kind == "mul" and b.op == ops.Unary("sigmoid") and b.inputs[0].op == y.op and a.dtype == F32:
        return next((ops.Unary(form)(a) for form in GELUS if same(y, gelu(form, a))), y)
    return y


@rules.raises("Eltwise")
def raise_eltwise(site: Site, *terms: Value) -> Value:
    table = site.table(t.Eltwise)
    if table.coeff is not None and table.coeff.size:
        if table.coeff.tolist() != [1, 0]:
            raise UnsupportedError("Eltwise with coefficients")
        return terms[0]
    return functools.reduce(ops.Binary(choose(_ELTWISE, table.type, "the Eltwise type")), terms)


@rules.raises("SpatialProduct")
def raise_spatial_product(site: Site, x: Value, mask: Value) -> Value:
    return x * mask


@rules.lowers(ops.Select)
def lower_select(op: ops.Select, out: Target, condition: Value, a: Value, b: Value) -> Value:
    """Stock broadcasts `b` only when it must also broadcast `a`, so `b` is brought to `a`'s size first."""
    return out("Select", None, condition, a, _broadcast_against(b, a))


@rules.raises("Select")
def raise_select(site: Site, condition: Value, a: Value, b: Value) -> Value:
    site.gives = site.tags[1]
    b = _without_broadcast(b, a)
    condition = as_bool(condition)
    if a.dtype == I32 and condition.op in _EXTREMES and all(map(same, condition.inputs, (a, b))):
        return ops.Binary(_EXTREMES[condition.op])(a, b)
    y = ops.Select()(condition, a, b)
    return _spelled(y) or y


def _spelled(y: Value) -> Value | None:
    """The float mod or the function of `SPELLED` whose lowering ends in the Select `y`, if there is one."""
    if y.dtype != F32 or not isinstance(y.op, ops.Select) or not isinstance(y.inputs[0].op, ops.Binary):
        return None
    tested = y.inputs[0].inputs[0]
    if not tested.inputs or tested.inputs[0].dtype != F32:
        return None
    x = tested.inputs[0]
    if x.op == ops.Binary("fmod") and same(y, _float_mod(*x.inputs)):
        return ops.Binary("mod")(*x.inputs)
    return next((ops.Unary(kind)(x) for kind, spell in SPELLED.items() if same(y, spell(x))), None)


def _along(op: ops.PerChannel, x: Value, vector: Value) -> Value:
    return vector.reshape(-1, *[1] * (x.rank - op.axis - 1))


def _is_native(op: ops.PerChannel, x: Value, *vectors: Value) -> bool:
    return op.axis == 1 and x.rank in (3, 4) and all(vector.fixed for vector in vectors)


@rules.lowers(ops.ChannelAffine)
def lower_affine(op: ops.ChannelAffine, out: Target, x: Value, scale: Value, bias: Value) -> Value:
    if not _is_native(op, x, scale, bias):
        return x * _along(op, x, scale) + _along(op, x, bias)
    table = t.Scale(channels=scale.type.sizes[0], scaleData=constant(scale), biasData=constant(bias))
    return out("Scale", table, x, layouts=PACKED)


@rules.raises("Scale")
def raise_scale(site: Site, x: Value) -> Value:
    table = site.table(t.Scale)
    scale = sized(table.scaleData, np.size(table.scaleData))  # type: ignore[arg-type]
    bias = np.zeros_like(scale) if table.biasData is None else sized(table.biasData, scale.size)
    return site.channels_first(x, lambda x: ops.ChannelAffine(1)(x, scale, bias))


@rules.lowers(ops.PRelu)
def lower_prelu(op: ops.PRelu, out: Target, x: Value, slope: Value) -> Value:
    if not _is_native(op, x, slope):
        return ops.Select()(ops.Binary("lt")(x, 0.0), x * _along(op, x, slope), x)
    return out("PReLU", t.PRelu(slopeCount=slope.type.sizes[0], slope=constant(slope)), x, layouts=PACKED)


@rules.raises("PReLU")
def raise_prelu(site: Site, x: Value) -> Value:
    table = site.table(t.PRelu)
    slope = sized(table.slope, table.slopeCount)
    return ops.LeakyRelu(slope.item())(x) if slope.size == 1 else ops.PRelu(1)(x, slope)


@rules.raises("ZerosLike")
def raise_zeros_like(site: Site, x: Value) -> Value:
    return build.full([ops.Shape()(x)], 0, x.dtype)
