"""Normalisations."""

from __future__ import annotations

from mnnconv.errors import UnsupportedError
from mnnconv.ir import ShapeError, Value, build, constant, inverse, normal_axis, ops
from mnnconv.schema import tables as t
from mnnconv.schema.blobs import sized
from mnnconv.schema.ops.language import raise_packed_norm
from mnnconv.schema.rules import PACKED, Rules, Site, Target, integers

rules = Rules()

MAX_LRN_SIZE = 255


@rules.lowers(ops.LayerNorm)
def lower_layer_norm(op: ops.LayerNorm, out: Target, x: Value, *affine: Value) -> Value:
    if not all(v.fixed for v in affine):
        return op(x) * affine[0] + affine[1]
    table = t.LayerNorm(axis=tuple(range(op.axis - x.rank, 0)), epsilon=op.epsilon, useRMSNorm=op.rms)
    if affine:
        table.gamma, table.beta = map(constant, affine)
    return out("LayerNorm", table, x)


@rules.lowers(ops.GroupNorm)
def lower_group_norm(op: ops.GroupNorm, out: Target, x: Value) -> Value:
    if op.groups == 1:
        return ops.LayerNorm(1, op.epsilon)(x)
    return out("LayerNorm", t.LayerNorm(axis=(-1,), epsilon=op.epsilon, group=op.groups), x)


@rules.raises("LayerNorm")
def raise_layer_norm(site: Site, x: Value, addend: Value | None = None) -> Value | list[Value]:
    table = site.table(t.LayerNorm)
    if site.op.defaultDimentionFormat == "NC4HW4":
        return raise_packed_norm(table, x, addend)
    if addend:
        raise ShapeError("it has two inputs")
    affine = [v for v in (table.gamma, table.beta) if v is not None and v.size]
    if table.group > 1:
        if len(affine) == 2 or table.useRMSNorm:
            raise UnsupportedError("a grouped layer normalisation with its own scale")
        if x.rank > 1 and (x.shape[1] or 0) % table.group == 0:
            return ops.GroupNorm(table.group, table.epsilon)(x)
        return ops.GroupNorm(table.group, table.epsilon)(x.reshape(0, -1)).reshape(*x.dims())
    axes = sorted(normal_axis(axis, x.rank) for axis in table.axis)
    order = [*(axis for axis in range(x.rank) if axis not in axes), *axes]
    x, first = x.transpose(order), x.rank - len(axes)
    inner = x.shape[first:]
    op = ops.LayerNorm(first, table.epsilon, table.useRMSNorm)
    if len(affine) < 2:
        y = op(x)
    elif inner.count(None) > 1:
        y = op(x.reshape(*[0] * first, -1), *affine).reshape(ops.Shape()(x))
    else:
        y = op(x, *(v.reshape([n or -1 for n in inner]) for v in affine))
    return y.transpose(inverse(order))


@rules.lowers(ops.LRN)
def lower_lrn(op: ops.LRN, out: Target, x: Value) -> Value:
    if x.rank != 4 or op.size % 2 == 0 or op.size > MAX_LRN_SIZE:
        return op.expand(x)
    return out("LRN", t.LRN(localSize=op.size, alpha=op.alpha, beta=op.beta, bias=op.bias), x, layouts=PACKED)


@rules.raises("LRN")
def raise_lrn(site: Site, x: Value) -> Value:
    table = site.table(t.LRN)
    size, alpha, beta, bias = table.localSize, float(table.alpha), float(table.beta), float(table.bias)
    if not 0 < size <= MAX_LRN_SIZE:
        raise ShapeError(f"its size is {size}")
    if table.regionType == 0:
        return ops.LRN(size, alpha, beta, bias)(x)
    pads = ((size // 2, (size - 1) // 2),) * 2
    mean = ops.Pool(kind="average", window=(size, size), strides=(1, 1), dilations=(1, 1), pads=pads, count_pads=True)
    return x * ops.Binary("pow")(mean(x * x) * alpha + bias, -beta)


@rules.raises("Normalize")
def raise_normalize(site: Site, x: Value) -> Value:
    table = site.table(t.Normalize)
    squares = build.reduce("sum", x * x, range(1, x.rank) if table.acrossSpatial else [1], keepdims=True)
    scale = sized(table.scale, 1 if table.channelShared else x.dim(1), *[1] * (x.rank - 2))
    return x * ops.Unary("rsqrt")(squares + float(table.eps)) * scale


@rules.raises("CosineSimilarity")
def raise_cosine(site: Site, a: Value, b: Value, axis: Value) -> Value:
    def total(x: Value) -> Value:
        return build.reduce("sum", x, integers(axis, "an axis"))

    return total(a * b) * ops.Unary("rsqrt")(total(a * a) * total(b * b) + 1e-8)
