"""Checking what a caller feeds against what a model takes."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from mnnconv.errors import UsageError
from mnnconv.ir import F32, I32, I64, Value, channels_first, channels_last
from mnnconv.ir.types import show


def arrange(inputs: Sequence[Value], feeds: Mapping[str, ArrayLike]) -> list[np.ndarray]:
    """`feeds` in the order and the dtypes of `inputs`."""
    names = {x.name: None for x in inputs}
    if not isinstance(feeds, Mapping):
        raise UsageError(f"inputs must be a dict from name to array; the model takes {_listed(names)}")
    if unknown := [name for name in feeds if name not in names]:
        raise UsageError(f"the model has no input {_listed(unknown)}; it takes {_listed(names)}")
    if missing := [name for name in names if name not in feeds]:
        raise UsageError(f"no value was given for input {_listed(missing)}")
    return [_fitted(x, np.asarray(feeds[x.name])) for x in inputs]


def overflow_message(name: str, value: object, stored: np.dtype = I32) -> str:
    return f"input {name!r} holds {value}, which does not fit in the model's {stored}"


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def _fitted(x: Value, array: np.ndarray) -> np.ndarray:
    if not x.type.admits(array.shape):
        raise UsageError(f"input {x.name!r} must be {show(x.shape)}, not {show(array.shape)}{_layout_hint(x, array)}")
    if array.dtype == x.dtype != I64:
        return array
    if array.dtype.kind not in ("fiub" if x.dtype == F32 else "iub"):
        raise UsageError(f"input {x.name!r} must be {x.dtype}, not {array.dtype}")
    stored = I32 if x.dtype == I64 else x.dtype  # an .mnn file has no 64-bit integers
    if stored != F32 and (lost := array.astype(stored) != array).any():
        raise UsageError(overflow_message(x.name, array[lost].flat[0], stored))
    return array.astype(x.dtype, copy=False)


def _layout_hint(x: Value, array: np.ndarray) -> str:
    if x.type.admits((1, *array.shape)):
        return "; add a batch axis"
    if array.ndim == x.rank > 2:
        for perm in channels_first(x.rank), channels_last(x.rank):
            if x.type.admits(array.transpose(perm).shape):
                return f"; its layout differs, so transpose it by {perm}"
    return ""
