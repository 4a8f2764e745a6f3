"""TensorFlow's strided slice: NumPy's basic indexing, encoded as three vectors and five bit masks."""

from __future__ import annotations

from mnnconv.errors import UnsupportedError
from mnnconv.ir import INT_MAX, Value, build, ops
from mnnconv.ir.types import require


def strided_slice(
    x: Value,
    begin: Value,
    end: Value,
    strides: Value,
    *,
    begin_mask: int = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
) -> Value:
    """Bit i of a mask speaks of entry i of the vectors. `begin` and `end` may be known only at run time."""
    require(begin.rank == 1 and begin.shape == end.shape == strides.shape, "begin, end and strides do not fit")
    steps, starts, ends = strides.items, entries(begin), entries(end)
    if None in steps:
        raise UnsupportedError("strides that are known only at run time")
    ellipses = [i for i in range(len(steps)) if ellipsis_mask >> i & 1]
    skipped = x.rank - sum(not (ellipsis_mask | new_axis_mask) >> i & 1 for i in range(len(steps)))
    require(len(ellipses) <= 1 and skipped >= 0, f"the slice does not fit rank {x.rank}")

    cuts: dict[int, tuple[int | Value, int | Value, int]] = {}
    picks: dict[int, int | Value] = {}
    added: list[int] = []
    axis = 0
    for i, step in enumerate(steps):
        if i in ellipses:
            axis += skipped
        elif new_axis_mask >> i & 1:
            added.append(axis - len(picks) + len(added))
        elif shrink_axis_mask >> i & 1:
            picks[axis] = starts[i]
            axis += 1
        else:
            first, last = (0, INT_MAX) if step > 0 else (-1, -INT_MAX)
            if not (begin_mask & end_mask) >> i & 1 or step != 1:
                cuts[axis] = (first if begin_mask >> i & 1 else starts[i], last if end_mask >> i & 1 else ends[i], step)
            axis += 1
    return _index(x, cuts, picks).unsqueeze(*added)


def entries(vector: Value) -> list[int | Value]:
    """Each element of an integer vector: an int within int32's range where it is known, else a scalar value."""
    require(vector.rank == 1 and vector.dtype.kind in "iu", f"expected a vector of integers, not {vector.type}")
    return [x if isinstance(x, Value) else max(-INT_MAX, min(x, INT_MAX)) for x in build.elements(vector)]


def _index(x: Value, cuts: dict[int, tuple[int | Value, int | Value, int]], picks: dict[int, int | Value]) -> Value:
    """A known position is a slice of one element; one found at run time is a gather."""
    known = {axis: at for axis, at in picks.items() if isinstance(at, int)}
    every = dict(sorted({**cuts, **{axis: (at, at + 1 or INT_MAX, 1) for axis, at in known.items()}}.items()))
    if every:
        starts, ends, steps = zip(*every.values(), strict=True)
        x = ops.Slice(tuple(every), steps)(x, build.vector(*starts), build.vector(*ends))
    x = x.squeeze(*known)
    for axis in sorted(picks.keys() - known.keys(), reverse=True):
        x = build.take(x, picks[axis], axis - sum(other < axis for other in known))
    return x


def slice_by_size(x: Value, begin: Value, size: Value) -> Value:
    """TensorFlow's `Slice`: a size of -1 takes the rest of its axis."""
    require(begin.shape == size.shape == (x.rank,), "a slice needs a start and a size for each axis")
    cuts: dict[int, tuple[int | Value, int | Value, int]] = {}
    for axis, (start, count) in enumerate(zip(entries(begin), entries(size), strict=True)):
        if isinstance(count, Value):
            cuts[axis] = (start, ops.Select()(ops.Binary("lt")(count, 0), INT_MAX, start + count), 1)
        elif start != 0 or count not in (-1, x.shape[axis]):
            cuts[axis] = (start, INT_MAX if count == -1 else start + count, 1)
    return _index(x, cuts, {})
