"""Constants, shapes, and the ops that rearrange a whole tensor."""

from __future__ import annotations

from mnnconv.ir import F32, I32, Const, Value, as_value, build, channels_first, channels_last, normal_axis, ops
from mnnconv.schema import tables as t
from mnnconv.schema.blobs import from_blob
from mnnconv.schema.idioms import is_size, is_zero, reshaped
from mnnconv.schema.ops.checks import as_assertion
from mnnconv.schema.ops.convolution import as_grouped
from mnnconv.schema.rules import ANY, Layout, Native, Rules, Site, Target, choose, integers, transposed

rules = Rules()

_NO_OTHER_UNIT_AXIS = ops.Assert("a squeeze without axes meets a dynamic size of 1, which changes its result's rank")


@rules.raises("Const", "TrainableParam")
def raise_const(site: Site) -> Value:
    blob = site.table(t.Blob)
    site.gives = blob.dataFormat
    return Const(from_blob(blob))


@rules.raises("Identity")
def raise_identity(site: Site, *inputs: Value) -> tuple[Value, ...]:
    site.gives = site.tags
    return inputs


@rules.raises("ConvertTensor")
def raise_convert(site: Site, x: Value) -> Value:
    before = site.tags[0]
    after = site.gives = site.table(t.TensorConvertInfo).dest
    if x.rank <= 2 or (before == "NHWC") == (after == "NHWC"):
        return x
    return transposed(x, channels_first(x.rank) if before == "NHWC" else channels_last(x.rank))


@rules.lowers(ops.Shape)
def lower_shape(op: ops.Shape, out: Target, x: Value) -> Value:
    return Native("Shape", None, out.types, ANY, gives="NCHW")(x)


@rules.raises("Shape")
def raise_shape(site: Site, x: Value) -> Value:
    table, shape = site.table(t.ShapeParam), ops.Shape()(x)
    site.gives = site.op.defaultDimentionFormat
    if site.tags[0] == "NC4HW4" and site.gives == "NHWC" and x.rank == 4:
        shape = build.take(shape, [0, 2, 3, 1])
    return shape.slice(0, table.start if table.hasStart else None, table.end if table.hasEnd else None)


@rules.raises("Size", "Rank")
def raise_size(site: Site, x: Value) -> Value:
    site.gives = site.op.defaultDimentionFormat
    return as_value(build.volume(x.dims()) if site.op.type == "Size" else x.rank)


@rules.lowers(ops.Reshape)
def lower_reshape(op: ops.Reshape, out: Target, x: Value, shape: Value) -> Value:
    if not out.type.shape:
        return x.squeeze(*range(x.rank))  # an empty list of dims cannot be stored
    dims = shape.items
    if None not in dims and not (op.allow_zero and 0 in dims):
        return out("Reshape", t.Reshape(dims=dims), x)
    return out("Reshape", t.Reshape(), x, shape, layouts=("NCHW", "NHWC" if op.allow_zero else "NCHW"))


@rules.raises("Reshape")
def raise_reshape(site: Site, x: Value, shape: Value | None = None) -> Value:
    """A 0 copies the input's size, unless the shape is a tensor tagged NHWC."""
    if shape and (assertion := as_assertion(x, shape)):
        return assertion
    table = site.table(t.Reshape)
    order = table.dimType if site.op.main else "NHWC"
    literal = shape is not None and site.tags[1] == "NHWC"
    target = Const(list(table.dims)) if shape is None else shape.reshape(-1)
    if x.op == _NO_OTHER_UNIT_AXIS and None not in target.items and 0 not in target.items:
        x = x.inputs[0]  # this reshape gives the same result whichever axes the squeeze dropped
    if site.tags[0] != "NC4HW4" or order != "NHWC" or x.rank != 4:
        return reshaped(x, target, allow_zero=literal)
    if shape is None:
        target = build.take(target, [0, 2, 3, 1])
    return transposed(reshaped(transposed(x, (0, 2, 3, 1)), target, allow_zero=literal), (0, 3, 1, 2))


@rules.raises("Flatten")
def raise_flatten(site: Site, x: Value) -> Value:
    table = site.table(t.Flatten)
    axis = table.axis + x.rank if table.axis < 0 else table.axis
    if table.endAxis:
        return x.reshape(*x.dims()[:axis], -1, *x.dims()[normal_axis(table.endAxis, x.rank) + 1 :])
    inner = x.shape[axis:]
    return x.reshape(build.volume(x.dims()[:axis]), -1) if None in inner else x.reshape(-1, build.volume(inner))


@rules.lowers(ops.Squeeze, ops.Unsqueeze)
def lower_squeeze(op: ops.Squeeze | ops.Unsqueeze, out: Target, x: Value) -> Value:
    # Dropping or adding a last axis behind the channels leaves the packed form as it is.
    last = op.axes == (3,) and max(x.rank, len(out.type.shape)) == 4
    layouts: tuple[Layout, ...] = ("first",) if last else ()
    if not x.type.static and set(x.shape) <= {1, None}:
        # On a resize stock keeps this op's old strides, and loses the element of a tensor that has shrunk to one.
        # It computes them anew if the input is a view.
        x = Native("Identity", None, (x.type,), layouts)(x)
    return out(type(op).__name__, t.SqueezeParam(squeezeDims=sorted(op.axes)), x, layouts=layouts)


@rules.raises("Squeeze", "Unsqueeze")
def raise_squeeze(site: Site, x: Value, given: Value | None = None) -> Value:
    axes = site.table(t.SqueezeParam).squeezeDims or (integers(given, "axes") if given else ())
    if site.op.type == "Unsqueeze":
        y = x.unsqueeze(*axes)
    elif axes:
        y = x.squeeze(*axes)
    else:
        return _squeeze_unit_axes(site, x)
    undone = {type(x.op), type(y.op)} == {ops.Squeeze, ops.Unsqueeze} and vars(x.op) == vars(y.op)
    return x.inputs[0] if undone else y


def _squeeze_unit_axes(site: Site, x: Value) -> Value:
    """Ranks are static, so this must decide whether the dynamic sizes are 1. A run fails where that was wrong.

    They are taken to be 1 if the op may be a reshape to a scalar, which files of the NCHW format write this way.
    """
    may_be_scalar = set(x.shape) <= {1, None} and site.op.defaultDimentionFormat == "NCHW"
    if may_be_scalar or set(x.shape) == {None}:
        return x.squeeze(*range(x.rank))
    y = x.squeeze(*(axis for axis, size in enumerate(x.shape) if size == 1))
    if y.type.static:
        return y
    return _NO_OTHER_UNIT_AXIS(y, build.reduce("min", ops.Binary("ne")(ops.Shape()(y), 1)))


@rules.raises("ExpandDims")
def raise_expand_dims(site: Site, x: Value, axis: Value | None = None) -> Value:
    return x.unsqueeze(*(integers(axis, "an axis") if axis else [site.table(t.ExpandDims).axis]))


@rules.lowers(ops.Transpose)
def lower_transpose(op: ops.Transpose, out: Target, x: Value) -> Value:
    return out("Permute", t.Permute(dims=tuple(op.perm)), x)


@rules.raises("Permute")
def raise_permute(site: Site, x: Value) -> Value:
    return transposed(x, site.table(t.Permute).dims or range(x.rank)[::-1])


@rules.raises("Transpose")
def raise_transpose(site: Site, x: Value, perm: Value) -> Value:
    return transposed(x, integers(perm, "a permutation"))


@rules.lowers(ops.Concat)
def lower_concat(op: ops.Concat, out: Target, *parts: Value) -> Value:
    return out("Concat", t.Axis(axis=op.axis), *parts, layouts=ANY * len(parts))


@rules.raises("Concat")
def raise_concat(site: Site, *parts: Value) -> Value:
    if site.table(t.Axis).axis == 1 and (grouped := as_grouped(parts)):
        return grouped
    rank = max(x.rank for x in parts)
    kept = [x for x in parts if x.rank == rank or x.type.size != 0]
    axis = site.table(t.Axis).axis
    if axis == 1 and len(parts) == 2 and min(x.rank for x in parts) > 2 and is_zero(parts[1]) and parts[1].shape[1]:
        return build.pad(parts[0], [(0, 0), (0, parts[1].shape[1])])  # see `spare_lanes`
    return build.concat([x if x.rank else x.unsqueeze(0) for x in kept], axis)


@rules.raises("Pack")
def raise_pack(site: Site, *parts: Value) -> Value:
    if len({x.rank for x in parts}) > 1 and all(x.type.size == 1 for x in parts):
        parts = tuple(x.reshape(*[1] * parts[0].rank) for x in parts)
    return build.stack(parts, site.table(t.PackParam).axis)


@rules.raises("Unpack")
def raise_unpack(site: Site, x: Value) -> list[Value]:
    return [build.take(x, i, site.table(t.Axis).axis) for i in range(len(site.op.outputIndexes))]


@rules.lowers(ops.Broadcast)
def lower_broadcast(op: ops.Broadcast, out: Target, x: Value, shape: Value) -> Value:
    return out("BroadcastTo", None, x, shape)


@rules.raises("BroadcastTo")
def raise_broadcast(site: Site, x: Value, shape: Value) -> Value:
    if isinstance(site.op.main, t.Axis) and site.op.main.axis:  # the input's axes come first
        x = x.unsqueeze(*range(x.rank, len(shape.items)))
    return ops.Broadcast()(x, shape.reshape(-1))


@rules.raises("Fill")
def raise_fill(site: Site, shape: Value, fill: Value) -> Value:
    site.gives = site.tags[1]
    return ops.Broadcast()(fill.reshape(), shape.reshape(-1))


@rules.lowers(ops.Tile)
def lower_tile(op: ops.Tile, out: Target, x: Value, repeats: Value) -> Value:
    return out("Tile", None, x, repeats)


@rules.raises("Tile")
def raise_tile(site: Site, x: Value, repeats: Value) -> Value:
    return ops.Tile()(x, repeats.reshape(-1))


@rules.lowers(ops.Range)
def lower_range(op: ops.Range, out: Target, start: Value, limit: Value, step: Value) -> Value:
    """Stock takes the distance between the bounds, whichever way the step points, and adds up a float step."""
    if start.dtype == F32:
        count = ops.Unary("ceil")((limit - start) / step).astype(I32)
        return start + build.arange(count, F32) * step
    if isinstance(step, Const):
        if step.array < 0 or start.items != (0,) or not is_size(limit):
            limit = ops.Binary("max" if step.array > 0 else "min")(limit, start)
    else:
        toward_limit = ops.Binary("eq")(ops.Binary("gt")(limit, start), ops.Binary("gt")(step, 0))
        limit = ops.Select()(toward_limit, limit, start)
    return out("Range", None, start, limit, step)


@rules.raises("Range")
def raise_range(site: Site, *bounds: Value) -> Value:
    return ops.Range()(*(x.reshape() for x in bounds))


@rules.raises("LinSpace")
def raise_linspace(site: Site, start: Value, stop: Value, count: Value) -> Value:
    steps = ops.Binary("max")(count.reshape() - 1, 1).astype(F32)
    return start.reshape() + build.arange(count.reshape(), F32) * ((stop - start).reshape() / steps)


@rules.lowers(ops.DepthToSpace, ops.SpaceToDepth)
def lower_depth_space(op: ops.DepthToSpace | ops.SpaceToDepth, out: Target, x: Value) -> Value:
    if isinstance(op, ops.SpaceToDepth) and x.shape[2] in (None, op.block):
        return op.expand(x)  # stock garbles a result of one row when it merges this op with a change of layout
    mode = op.mode.upper() if isinstance(op, ops.DepthToSpace) else "DCR"
    return out(type(op).__name__, t.DepthSpaceParam(blockSize=op.block, mode=mode), x)


@rules.raises("DepthToSpace", "SpaceToDepth")
def raise_depth_space(site: Site, x: Value) -> Value:
    table = site.table(t.DepthSpaceParam)
    if site.op.type == "SpaceToDepth":
        return site.channels_first(x, choose({"DCR": ops.SpaceToDepth(table.blockSize)}, table.mode, "the order"))
    return site.channels_first(x, ops.DepthToSpace(table.blockSize, "crd" if table.mode == "CRD" else "dcr"))


@rules.raises("SpaceToBatchND", "BatchToSpaceND")
def raise_space_batch(site: Site, x: Value, *given: Value) -> Value:
    table = site.table(t.SpaceBatch)
    block, margins = given or (Const(from_blob(table.blockShape)), Const(from_blob(table.padding)))
    kind = ops.SpaceToBatch if site.op.type == "SpaceToBatchND" else ops.BatchToSpace
    sizes = integers(block, "a block shape")
    whole = x.rank - 2 - len(sizes)
    op = kind((*sizes, *[1] * whole))
    margins = build.pad(margins.reshape(-1, 2), [(0, whole)])
    if site.tags[0] != "NHWC":
        return op(x, margins)
    return transposed(op(transposed(x, channels_first(x.rank)), margins), channels_last(x.rank))
