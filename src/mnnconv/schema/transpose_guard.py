"""Transposes that stock takes for a change of layout.

It merges a transpose with the reshapes and the conversion to or from NC4HW4 beside it. If the result keeps one axis
of the batch's size, and swaps two that have the sizes of the channels and the area in either order, it runs the
conversion between NC4HW4 and NHWC instead, whichever axes those are.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

from mnnconv.ir import Dims, Perm
from mnnconv.ir.types import product

_MAX_UNKNOWN = 4


def is_mistaken(packed: Dims, view: Dims, perm: Perm) -> bool:
    """Whether that can happen to `perm` of a packed tensor that is seen as `view`, for any of its unknown sizes."""
    if len(packed) < 3:
        return False
    if view.count(None) > _MAX_UNKNOWN:
        return True
    telling = {1, 2, 3, *filter(None, (*packed, *view))}
    if packed.count(None) == view.count(None) == 1:  # a reshape may have moved data across the unknown axis
        telling |= {_known(view[start:end]) for start, end in itertools.combinations(range(len(view) + 1), 2)}
        telling |= {max(n * _known(packed) // _known(view), 1) for n in telling}
    for sizes in itertools.product(*(telling if n is None else [n] for n in view)):
        wanted = _roles(packed, view, sizes)
        # Whether axes on either side of one of size 1 move as one depends on the direction, so both are tried.
        for roles in (*_misread(sizes, perm), *_misread(*_without_units(sizes, perm))):
            if all(n in (None, m) for n, m in zip(wanted, roles, strict=True)):
                return True
    return False


def _known(dims: Dims) -> int:
    return math.prod(filter(None, dims))


def _roles(packed: Dims, view: Dims, sizes: Sequence[int]) -> Dims:
    """The packed tensor's (batch, channels, area) when `view` has these sizes."""
    if packed.count(None) == 1:
        packed = tuple(math.prod(sizes) // _known(packed) if n is None else n for n in packed)
    batch = sizes[0] if packed[0] is view[0] is None else packed[0]
    channels = sizes[1] if packed[1] is None and view[:2] == packed[:2] else packed[1]
    return batch, channels, product(packed[2:])


def _without_units(sizes: Sequence[int], perm: Perm) -> tuple[list[int], Perm]:
    kept = [axis for axis, n in enumerate(sizes) if n != 1]
    return [sizes[axis] for axis in kept], tuple(kept.index(axis) for axis in perm if axis in kept)


def _misread(sizes: Sequence[int], perm: Perm) -> list[tuple[int, int, int]]:
    """Each (batch, channels, area) for which the transpose is mistaken."""
    runs: list[list[int]] = []  # axes that stay adjacent move as one
    for axis in perm:
        if sizes[axis] != 1:
            runs += [] if runs and runs[-1][-1] == axis - 1 else [[]]
            runs[-1].append(axis)
    if not 2 <= len(runs) <= 3 or runs[-1] == max(runs):
        return []
    swapped = runs[-1], max(runs)  # the innermost of the result, and of the input
    kept = [axis for run in runs if run not in swapped for axis in run]
    batch, first, last = (math.prod(sizes[axis] for axis in run) for run in (kept, *swapped))
    if kept and not kept == runs[0] == min(runs):
        return [(batch, first, last), (batch, last, first)]
    return [] if first == last else [(batch, last, first)]  # the other order really is a change of layout
