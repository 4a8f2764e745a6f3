"""Matrix products. Constant weights go in a 1x1 convolution: only there does stock pack, compress or quantize them."""

from __future__ import annotations

import itertools
from typing import cast

from mnnconv.ir import Dims, Value, build, named, ops
from mnnconv.ir.packed import PackedWeights
from mnnconv.schema import tables as t
from mnnconv.schema.idioms import same, unreshaped
from mnnconv.schema.reshapes import with_leading_axes
from mnnconv.schema.rules import Rules, Site, Target
from mnnconv.schema.weights import BLOCK_MULTIPLE, as_groups, comes_from_integers

rules = Rules()

_UNIT = {"strides": (1, 1), "dilations": (1, 1), "pads": ((0, 0), (0, 0))}


@rules.lowers(ops.Dense)
def lower_dense(op: ops.Dense, out: Target, x: Value, w: Value, bias: Value) -> Value:
    outputs = w.dim(0)
    if out.embeds(w, bias) and (padded := _with_whole_blocks(op, x, w, bias)):
        return padded
    if not _as_convolution(out, w, bias):
        y = ops.MatMul(transpose_b=True)(x.unsqueeze(0) if x.rank == 1 else x, w) + bias
        y = y.squeeze(0) if x.rank == 1 else y
        return op.act(y) if op.act else y
    # Two layers with at most an activation between them stay packed.
    between = x.node if isinstance(x.op, ops.Unary | ops.Clip | ops.LeakyRelu) and out.sole(x) else None
    inner = x.inputs[0] if between else x
    first = inner.node if isinstance(inner.op, ops.Dense) and out.sole(inner) else None
    if first and _as_convolution(out, *first.inputs[1:]):
        x = first.inputs[0]
        with named(first.name):
            columns = _convolve(cast("ops.Dense", first.op), _columns(x, first.inputs[1]), *first.inputs[1:])
        if between:
            with named(between.name):
                columns = between.op(columns)
    else:
        columns = _columns(x, w)
    y, leading = _convolve(op, columns, w, bias), x.shape[:-1]
    if leading.count(None) > 1:
        return with_leading_axes(y, x, outputs, out.selections)
    return y.reshape(*([-1] if len(leading) == 1 else [-1 if n is None else n for n in leading]), outputs)


def _as_convolution(out: Target, w: Value, bias: Value) -> bool:
    """Packed weights that a convolution's table cannot hold keep their size as an operand of MatMul."""
    if not out.embeds(w, bias) or not w.type.size:
        return False
    if packed := PackedWeights.of(w):
        return as_groups(packed, w.dim(0)) is not None
    return not comes_from_integers(w)


def _with_whole_blocks(op: ops.Dense, x: Value, w: Value, bias: Value) -> Value | None:
    """A table's blocks are equal, so a short last block is filled up, and meets zeros."""
    packed = PackedWeights.of(w)
    if packed is None or packed.block[1] % BLOCK_MULTIPLE or not (missing := -w.dim(1) % packed.block[1]):
        return None
    widths = [(0, 0)] * (x.rank - 1) + [(0, missing)]
    return op(build.pad(x, widths), packed.with_block((1, packed.block[1])).padded().value(), bias)


def _columns(x: Value, w: Value) -> Value:
    if isinstance(x.op, ops.Reduce) and x.op.axes == (2, 3) and x.rank == 2:  # global pooling, which can stay packed
        return ops.Reduce(x.op.kind, x.op.axes, keepdims=True)(x.inputs[0])
    chain = unreshaped(x) if x.shape[:-1].count(None) <= 1 else [x]  # else `x` is needed for its shape anyway
    return next((v for v in chain if v.shape[1:] == (w.dim(1), 1, 1)), None) or chain[-1].reshape(-1, w.dim(1), 1, 1)


def _convolve(op: ops.Dense, columns: Value, w: Value, bias: Value) -> Value:
    return ops.Conv(act=op.act, **_UNIT)(columns, w.unsqueeze(2, 3), bias)  # type: ignore[arg-type]


def as_dense(op: ops.Conv, x: Value, w: Value, bias: Value) -> Value | None:
    """A 1x1 convolution of rows that were reshaped into 1x1 images, as the product that it stands for."""
    if x.shape[2:] != (1, 1) or w.shape[2:] != (1, 1) or op.groups > 1 or op.pads not in ("same_upper", _UNIT["pads"]):
        return None
    between = x.op if isinstance(x.op, ops.Pointwise) else None
    source = x.inputs[0] if between else x
    if isinstance(source.op, ops.Transpose) and source.op.perm == (0, 3, 1, 2):  # from N,1,1,C
        source = source.inputs[0]
    chain = unreshaped(source)
    if len(chain) == 1:
        return None
    inputs = w.dim(1)
    rows = next((v for v in reversed(chain[1:]) if v.shape[-1:] == (inputs,)), None) or chain[-1].reshape(-1, inputs)
    if between and x.node:
        with named(x.node.name):
            rows = between(rows)
    y = ops.Dense(op.act)(rows, w.squeeze(2, 3), bias)
    return y.reshape(-1, w.dim(0), 1, 1)


def _may_broadcast_partly(a: Dims, b: Dims) -> bool:
    """When its inputs change size, stock keeps the way it first found to step through the batch axes.

    That is wrong if an operand then repeats along some of them only.
    """
    return None in a + b and max(len(a), len(b)) > 1 and not set(a) <= {1} and not set(b) <= {1}


def _with_batch_of(x: Value, other: Value) -> Value:
    return ops.Broadcast()(x, build.vector(ops.Shape()(other).slice(0, 0, other.rank - 2), 1, 1))


def _before_batching(a: Value, b: Value) -> tuple[Value, Value]:
    """The operands without the broadcasts that `lower_matmul` adds."""
    for first, second in itertools.product(*([x.inputs[0], x] if x.op == ops.Broadcast() else [x] for x in (a, b))):
        if min(first.rank, second.rank) < 2 or (first, second) == (a, b):
            continue
        if same(a, _with_batch_of(first, second)) and same(b, _with_batch_of(second, first)):
            return first, second
    return a, b


@rules.lowers(ops.MatMul)
def lower_matmul(op: ops.MatMul, out: Target, a: Value, b: Value) -> Value:
    if _may_broadcast_partly(a.shape[:-2], b.shape[:-2]):
        a, b = _with_batch_of(a, b), _with_batch_of(b, a)
    return out("MatMul", t.MatMul(T="DT_FLOAT", transposeA=op.transpose_a, transposeB=op.transpose_b), a, b)


@rules.raises("MatMul", "BatchMatMul")
def raise_matmul(site: Site, a: Value, b: Value, bias: Value | None = None) -> Value:
    if isinstance(table := site.op.main, t.BatchMatMulParam):
        flip_a, flip_b = table.adjX, table.adjY
    else:
        flip_a, flip_b = site.table(t.MatMul).transposeA, site.table(t.MatMul).transposeB
    if b.fixed and b.rank == 2 and not flip_a:
        w = b if flip_b else b.transpose((1, 0))
        return ops.Dense()(a, w, ops.Broadcast()(bias.reshape(-1) if bias else 0.0, [w.dim(0)]))
    a, b = _before_batching(a, b)
    op = ops.MatMul(flip_a and a.rank > 1, flip_b and b.rank > 1)
    y = op(a.unsqueeze(0) if a.rank == 1 else a, b.unsqueeze(1) if b.rank == 1 else b)
    if a.rank == 1:
        y = y.squeeze(-2)
    if b.rank == 1:
        y = y.squeeze(-1)
    return y + bias if bias else y
