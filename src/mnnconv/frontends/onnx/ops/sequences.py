"""Sequences and optional values, which are resolved at conversion.

A sequence of known length is a list of values. One of unknown length is `Stacked`, if its tensors share a shape.
An optional value is what it holds, or `NOTHING`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.onnx.ops.shape import entries
from mnnconv.frontends.onnx.ops.table import known, known_size, translates
from mnnconv.ir import I64, Const, Value, as_value, build, normal_axis
from mnnconv.ir.types import require

NOTHING = object()


@dataclass(frozen=True)
class Stacked:
    """The tensors of a sequence, along a first axis. Unless it is `uniform`, they are not sure to share a shape."""

    tensor: Value
    uniform: bool = True

    def checked(self) -> Value:
        if not self.uniform:
            raise UnsupportedError("a sequence of unknown length, of tensors whose shapes may differ")
        return self.tensor


@dataclass(frozen=True)
class Growing:
    """In the body of a loop: a sequence from earlier iterations, and what this one has appended to it."""

    slot: int
    appended: tuple[Value, ...] = ()


def _listed(sequence: Any) -> list[Value]:
    if not isinstance(sequence, list):
        raise UnsupportedError("the length of the sequence must be known at conversion")
    return list(sequence)


def _position(position: Value, count: int, last: int) -> int:
    (index,) = known(position, "the position")
    require(-count <= index <= last, f"position {index} is outside a sequence of {count}")
    return index


@translates("SequenceEmpty", ignores=("dtype",))
def sequence_empty() -> list[Value]:
    return []


@translates("SequenceConstruct")
def sequence_construct(*tensors: Value) -> list[Value]:
    return list(tensors)


@translates("SequenceLength")
def sequence_length(sequence: Any) -> Value:
    return as_value(sequence.tensor.dim(0) if isinstance(sequence, Stacked) else len(_listed(sequence))).astype(I64)


@translates("SequenceAt")
def sequence_at(sequence: Any, position: Value) -> Value:
    if isinstance(sequence, Stacked):
        return build.take(sequence.checked(), position.reshape())
    tensors = _listed(sequence)
    if not position.fixed and len({x.type for x in tensors}) == 1 and tensors[0].type.static:
        return build.take(build.stack(tensors, 0), position.reshape())
    return tensors[_position(position, len(tensors), len(tensors) - 1)]


@translates("SequenceInsert")
def sequence_insert(sequence: Any, tensor: Value, position: Value | None = None) -> Any:
    if isinstance(sequence, Growing) and position is None:
        return Growing(sequence.slot, (*sequence.appended, tensor))
    tensors = _listed(sequence)
    tensors.insert(len(tensors) if position is None else _position(position, len(tensors), len(tensors)), tensor)
    return tensors


@translates("SequenceErase")
def sequence_erase(sequence: Any, position: Value | None = None) -> list[Value]:
    tensors = _listed(sequence)
    del tensors[_position(position or Const(-1), len(tensors), len(tensors) - 1)]
    return tensors


@translates("SequenceMap")
def sequence_map(first: Any, *others: Any, body: Callable[..., list[Value]], slots: int) -> tuple[list[Value], ...]:
    arguments = [[x] * len(_listed(first)) if isinstance(x, Value) else _listed(x) for x in (first, *others)]
    rows = [body(*row) for row in zip(*arguments, strict=True)]
    return tuple([row[slot] for row in rows] for slot in range(slots))


@translates("SplitToSequence")
def split_to_sequence(x: Value, split: Value | None = None, *, axis: int = 0, keepdims: int = 1) -> Any:
    axis = normal_axis(axis, x.rank)
    if split is not None and split.rank == 1:
        return build.split(x, axis, entries(split))
    (each,) = known(split or [1], "the length of the pieces")
    require(each > 0, "the pieces must not be empty")
    kept = keepdims or split is not None
    if x.shape[axis] is None and each == 1:
        stack = x.transpose([axis, *(other for other in range(x.rank) if other != axis)])
        return Stacked(stack.unsqueeze(axis + 1) if kept else stack)
    pieces = [
        x.slice(axis, start, start + each) for start in range(0, known_size(x, axis, "the size of the axis"), each)
    ]
    return pieces if kept else [piece.squeeze(axis) for piece in pieces]


@translates("ConcatFromSequence")
def concat_from_sequence(sequence: Any, *, axis: int, new_axis: int = 0) -> Value:
    if not isinstance(sequence, Stacked):
        require(_listed(sequence), "the sequence is empty")
        return (build.stack if new_axis else build.concat)(sequence, axis)
    x = sequence.tensor if new_axis else sequence.checked()  # stacking needs equal shapes in the source too
    axis = normal_axis(axis, x.rank if new_axis else x.rank - 1)
    y = x.transpose([*range(1, axis + 1), 0, *range(axis + 1, x.rank)])
    return y if new_axis else y.reshape(*[0] * axis, -1, *y.dims()[axis + 2 :])


@translates("Optional", ignores=("type",))
def optional(x: Any = NOTHING) -> Any:
    return x


@translates("OptionalHasElement")
def optional_has_element(x: Any = NOTHING) -> Value:
    return Const(np.array(x is not NOTHING))


@translates("OptionalGetElement")
def optional_get_element(x: Any) -> Any:
    require(x is not NOTHING, "the optional value is empty")
    return x
