"""Scatters that take a maximum or a minimum, or add integers. Stock gets those wrong, so they are made of sorts.

What is left are plain scatters. On a GPU any of the writes to one cell may win, so no result depends on which does.
"""

from __future__ import annotations

from mnnconv.errors import UnsupportedError
from mnnconv.ir import I32, Value, build, ops
from mnnconv.schema.idioms import with_shape
from mnnconv.schema.ops.ranking import any_order

_PUT, _TAKE = ops.ScatterElements(0), ops.Gather(0, negative=False)
_SHL, _SHR, _AND, _OR = ops.Binary("shl"), ops.Binary("shr"), ops.Binary("and"), ops.Binary("or")

# A sort key holds one position among the updates, and all or half of another.
_SHORT_BITS = 15
_HALF_BITS = 10
# Of more updates than this, the maximum or minimum relies on the last write winning, as it does on the CPU.
_MAX_UPDATES = 1 << 2 * _HALF_BITS


def combined(combine: str, x: Value, cells: Value, updates: Value) -> Value:
    """`cells` has each update's position in the flattened `x`."""
    if combine == "mul":
        raise UnsupportedError("a scatter that multiplies integers")
    cells, updates, flat = cells.reshape(-1), updates.reshape(-1), x.reshape(-1)
    order = any_order(cells if combine == "add" else updates, largest=combine == "min")
    cells, updates = _TAKE(cells, order), _TAKE(updates, order)
    if combine == "add":
        return with_shape(flat + _totals(cells, updates, flat.dim(0)), *x.dims())
    winners = _TAKE(updates, _last_positions(cells, flat.dim(0)))
    return with_shape(ops.Binary("max" if combine == "max" else "min")(flat, _PUT(flat, cells, winners)), *x.dims())


def _last_of_runs(cells: Value, values: Value, size: int | Value) -> Value:
    """A table with the last value of each run of equal `cells`, and zero elsewhere. The others go to a spare cell."""
    following = build.pad(cells, [(0, 1)], fill=-1).slice(0, 1)
    targets = ops.Select()(ops.Binary("ne")(cells, following), cells, size)
    return _PUT(build.full([size + 1], 0, values.dtype), targets, values).slice(0, 0, -1)


def _totals(cells: Value, updates: Value, size: int | Value) -> Value:
    """Each of the sorted `cells` gains the running sum after its last update, less that before its first."""
    running = ops.CumSum(0)(updates)
    before = _last_of_runs(cells.slice(0, step=-1), (running - updates).slice(0, step=-1), size)
    return _last_of_runs(cells, running, size) - before


def _greatest_in_group(groups: Value, digits: Value, bits: int) -> Value:
    order = any_order(_OR(_SHL(groups, bits), digits), largest=False)
    return _TAKE(_last_of_runs(_TAKE(groups, order), _TAKE(digits, order), groups.dim(0)), groups)


def _last_positions(cells: Value, size: int | Value) -> Value:
    """For each of `cells`, the last position that has the same one."""
    (count,), own = cells.shape, build.arange(cells.dim(0))
    if count is not None and count > _MAX_UPDATES:
        return own
    groups = _TAKE(_PUT(build.full([size], 0, I32), cells, own), cells)  # whichever position wins names the group
    if count is not None and count <= 1 << _SHORT_BITS:
        return _greatest_in_group(groups, own, _SHORT_BITS)
    high, low = _SHR(own, _HALF_BITS), _AND(own, (1 << _HALF_BITS) - 1)
    highest = _greatest_in_group(groups, high, _HALF_BITS)
    lows = ops.Select()(ops.Binary("eq")(high, highest), low, 0)
    last = _OR(_SHL(highest, _HALF_BITS), _greatest_in_group(groups, lows, _HALF_BITS))
    return last if count else ops.Select()(ops.Binary("le")(cells.dim(0), _MAX_UPDATES), last, own)
