"""Sequences and optional values, which are resolved at conversion.

A sequence of known length is a list of values. One of unknown length is `Stacked`, or the `Pieces` of a tensor.
An optional value is what it holds, or `NOTHING`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.onnx.ops.table import known, translates
from mnnconv.ir import I32, I64, Const, Value, as_value, build, normal_axis, ops
from mnnconv.ir.types import require

NOTHING = object()


@dataclass(frozen=True)
class Stacked:
    """The tensors of a sequence, along a first axis. Unless it is `uniform`, they are not sure to share a shape.

    Then `joined`, if there is one, concatenates them along an axis of theirs without stacking them.
    """

    tensor: Value
    uniform: bool = True
    joined: Callable[[int], Value] | None = None

    def checked(self) -> Value:
        if not self.uniform:
            raise UnsupportedError("a sequence of unknown length, of tensors whose shapes may differ")
        return self.tensor


@dataclass(frozen=True)
class Pieces:
    """`tensor` cut along `axis` into an unknown number of pieces, whose lengths are the vector `lengths`."""

    tensor: Value
    axis: int
    lengths: Value

    def at(self, position: Value) -> Value:
        match self.lengths:
            case Value(op=ops.Broadcast(), inputs=[Const(each), _]) if each.size == 1:  # which keeps the size known
                return build.take(self.tensor, position * each.item() + build.arange(each.item()), self.axis)
        lengths = self.lengths.astype(I32)
        end = build.take(ops.CumSum(0)(lengths), position)
        return self.tensor.slice(self.axis, end - build.take(lengths, position), end)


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
    if isinstance(sequence, Pieces):
        return as_value(sequence.lengths.dim(0)).astype(I64)
    return as_value(sequence.tensor.dim(0) if isinstance(sequence, Stacked) else len(_listed(sequence))).astype(I64)


@translates("SequenceAt")
def sequence_at(sequence: Any, position: Value) -> Value:
    if isinstance(sequence, Stacked):
        return build.take(sequence.checked(), position.reshape())
    if isinstance(sequence, Pieces):
        return sequence.at(position.reshape())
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
        return Pieces(x, axis, split) if split.shape[0] is None else build.split(x, axis, build.elements(split))
    (each,) = split.items if split else [1]
    require(each is None or each > 0, "the pieces must not be empty")
    if split and (each is None or (each > 1 and x.shape[axis] is None)):
        step = split.astype(I32)
        return Pieces(x, axis, ops.Binary("min")(x.dim(axis) - ops.Range()(0, x.dim(axis), step), step))
    kept = keepdims or split is not None
    if x.shape[axis] is None and each == 1:
        stack = x.transpose([axis, *(other for other in range(x.rank) if other != axis)])
        return Stacked(stack.unsqueeze(axis + 1) if kept else stack)
    pieces = [x.slice(axis, start, start + each) for start in range(0, x.dim(axis), each)]
    return pieces if kept else [piece.squeeze(axis) for piece in pieces]


@translates("ConcatFromSequence")
def concat_from_sequence(sequence: Any, *, axis: int, new_axis: int = 0) -> Value:
    if isinstance(sequence, Pieces) and not new_axis and normal_axis(axis, sequence.tensor.rank) == sequence.axis:
        return sequence.tensor
    if not isinstance(sequence, Stacked):
        require(_listed(sequence), "the sequence is empty")
        return (build.stack if new_axis else build.concat)(sequence, axis)
    if sequence.joined and not (sequence.uniform or new_axis):
        return sequence.joined(normal_axis(axis, sequence.tensor.rank - 1))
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
