"""The op list of one graph of a file: it gives each op its inputs in the layouts that it needs, and names everything.

NC4HW4 is entered where an op needs it and kept through the ops that take any layout. NHWC exists only at the edges of
TensorFlow's and TFLite's models. No conversion here reorders dims, apart from the one that stands for a transpose.
"""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.ir import F32, I32, INT_MAX, Type, inverse
from mnnconv.schema import tables as t
from mnnconv.schema.blobs import DATA_TYPES, MAX_RANK, to_blob
from mnnconv.schema.float16 import fallback
from mnnconv.schema.rules import CHOICES, Layout, Native
from mnnconv.schema.transpose_guard import is_mistaken

# Constants up to this many elements are shared by content.
_SMALL = 64
_VIEWS = ("Reshape", "Squeeze", "Unsqueeze", "ConvertTensor", "Identity")
# A node's name goes to its main op: the last one that is not of these types, else the last of the least helping type.
_HELPING = {
    **dict.fromkeys(["BinaryOp", "UnaryOp", "Select", "Concat", "StridedSlice", "BroadcastTo"], 1),
    **dict.fromkeys(["Reshape", "Shape", "Squeeze", "Unsqueeze", "Cast", "ConvertTensor", "Identity", "Const"], 2),
}


@dataclass(eq=False)
class FileTensor:
    index: int
    type: Type
    tag: str
    op: t.Op
    name: str = ""  # the source's name for it, if it has one

    @property
    def rank(self) -> int:
        return len(self.type.shape)


class Emitter:
    def __init__(self, *, in_loop: bool = False) -> None:
        self.in_loop = in_loop
        self.ops: list[t.Op] = []
        self.tensors: list[FileTensor] = []
        self.origin = ""  # the node that the next ops stand for
        self._made: dict[Any, tuple[FileTensor, ...]] = {}
        self._edges: dict[FileTensor, str] = {}

    def input(self, name: str, type: Type, tag: str) -> FileTensor:
        dims = [-1 if n is None else n for n in type.shape]
        self.origin = name
        (tensor,) = self._append(
            "Input", t.Input(dims=dims, dtype=DATA_TYPES[type.dtype], dformat=tag), (), [type], tag
        )
        self._edges[tensor] = name
        return tensor

    def output(self, name: str, tensor: FileTensor) -> FileTensor:
        """A tensor has one name, so one that is already an input or an output is copied."""
        if self._edges.get(tensor) != name:
            if name in self._edges.values():
                raise UnsupportedError(f"an input and a different output that are both named {name!r}")
            if tensor in self._edges or tensor.op.type == "Const":
                (tensor,) = self._append("Identity", None, [tensor], [tensor.type], tensor.tag)
            self._edges[tensor] = name
        return tensor

    def constant(self, array: np.ndarray) -> FileTensor:
        if not array.size:  # Vulkan's image build crashes as it loads an empty Const
            parts = [self.constant(np.array(array.shape, I32)), self.constant(np.zeros((), array.dtype))]
            return self._emit("Fill", None, parts, [Type.of(array)], "NCHW")[0]
        if array.size > _SMALL:
            return self._append("Const", to_blob(array), (), [Type.of(array)], "NCHW")[0]
        key = array.dtype, array.shape, array.tobytes()
        if key not in self._made:
            self._made[key] = self._append("Const", to_blob(array), (), [Type.of(array)], "NCHW")
        return self._made[key][0]

    def native(self, op: Native, inputs: Sequence[FileTensor]) -> tuple[FileTensor, ...]:
        first = inputs[0] if inputs else None
        if first and first.tag == "NHWC" and isinstance(op.table, t.Permute) and op.table.dims == (0, 3, 1, 2):
            return (self._convert(first, "NC4HW4" if first.type.dtype == F32 else "NCHW", op.results[0]),)
        laid = _settle(op.layouts, inputs)
        inputs = [self.retagged(x, tag) for x, tag in zip(inputs, laid + ["NCHW"] * len(inputs), strict=False)]
        if isinstance(op.table, t.Permute) and self._mistaken_after_unpacking(inputs[0], op.table):
            inputs = [self._computed(inputs[0])]
        if op.type == "Padding" and inputs[0].tag != "NC4HW4" and self._pads_end_of_packed(op.table, inputs):
            inputs[0] = self._computed(inputs[0])
        tag = op.gives or (max(inputs[: len(laid)], key=lambda x: x.rank).tag if laid else "NCHW")
        if op.type == "BinaryOp" and op.results[0].dtype != F32 and inputs[0].type.dtype == F32:
            inputs = self._rounded_alike(inputs)
        if self.in_loop:
            return self._emit_in_loop(op, inputs, tag)
        return self._emit(op.type, op.table, inputs, op.results, tag)

    def retagged(self, x: FileTensor, tag: str) -> FileTensor:
        """The same dims and elements under another tag.

        Converting to or from NHWC moves the channels, except in a matrix, so the tensor passes through that form.
        """
        if x.tag == tag:
            return x
        if {x.tag, tag} == {"NHWC", "NC4HW4"}:
            return self.retagged(self.retagged(x, "NCHW"), tag)
        if tag == "NC4HW4" and self._mistaken_before_packing(x):
            x = self._computed(x)
        if x.tag == "NC4HW4" and (pad := self._viewed(x).op).type == "Padding":
            operands = [self.tensors[index] for index in pad.inputIndexes]
            x = self._computed(x) if self._pads_end_of_packed(pad.main, operands) else x
        if "NHWC" not in (x.tag, tag) or x.rank == 2:
            return self._convert(x, tag, x.type)
        row = Type(x.type.dtype, (1, x.type.size))
        (flat,) = self._emit("Reshape", t.Reshape(dims=(1, -1)), [x], [row], x.tag)
        flat = self._convert(flat, tag, row)
        if all(x.type.shape[1:]):
            dims = (-1, *(n or 0 for n in x.type.shape[1:]))
            return self._emit("Reshape", t.Reshape(dims=dims), [flat], [x.type], tag)[0]
        (shape,) = self._emit("Shape", None, [x], [Type(I32, (x.rank,))], "NCHW")
        literal = self.retagged(shape, "NHWC")  # so that a 0 in it means 0
        return self._emit("Reshape", t.Reshape(), [flat, literal], [x.type], tag)[0]

    def finish(self) -> list[str]:
        """Make every name unique, and give those of the tensors."""
        self._unshare_constants()
        op_names = _Names()
        for op in sorted(self.ops, key=_claim_to_name):
            op.name = op_names.claim(op.name or op.type)
        names = _Names()
        chosen = {tensor: names.claim(name) for tensor, name in self._edges.items()}
        for tensor in sorted(self.tensors, key=lambda x: not x.name):
            if tensor not in chosen:
                chosen[tensor] = names.claim(tensor.name or f"{tensor.op.name}/{tensor.op.type}")
        return [chosen[tensor] for tensor in self.tensors]

    def _rounded_alike(self, operands: Sequence[FileTensor]) -> list[FileTensor]:
        """The operands of a comparison, with a product by 1 after one that may still be in float32."""
        if not fallback.may_be_rounded_unalike([x.op.type for x in operands]):
            return list(operands)
        return [self._computed(x) if fallback.gives_float32(x.op.type) else x for x in operands]

    def _emit_in_loop(self, op: Native, inputs: Sequence[FileTensor], tag: str) -> tuple[FileTensor, ...]:
        """An op between the neutral ops that `fallback` explains."""
        inputs = list(inputs)
        in_float32 = fallback.runs_in_float32(op.type, op.results)
        for i, x in enumerate(inputs):
            if x.op.type == "Const":
                continue
            if in_float32 and x.type.dtype == F32:
                inputs[i] = self._neutral(x)
                if op.type == "NonMaxSuppressionV2":  # it is a part by itself
                    inputs[i] = self._float32_copy(inputs[i])
            elif fallback.INTEGER_INPUTS.get(op.type) == i and op.results[0].dtype == F32:
                inputs[i] = self._neutral(x)
        outputs = list(self._emit(op.type, op.table, inputs, op.results, tag))
        for i, y in enumerate(outputs):
            is_stack = op.type == "While" and i >= len(inputs) - 2  # the results after the carried ones
            if y.type.dtype == F32 and is_stack:
                outputs[i] = self._neutral(self._float32_copy(y))
            elif y.type.dtype == F32 and in_float32 and not fallback.is_float32_copy(op.table):
                outputs[i] = self._neutral(y)
        return tuple(outputs)

    def _neutral(self, x: FileTensor) -> FileTensor:
        """A new op that gives `x` again: on the float16 backend for floats, and on the float32 one for integers."""
        if x.type.dtype == F32:
            table, operand = t.BinaryOp(opType="MUL"), np.ones((), F32)
        else:
            table, operand = t.BinaryOp(opType="ADD", T="DT_INT32"), np.zeros((), I32)
        return self._append("BinaryOp", table, [x, self.constant(operand)], [x.type], x.tag)[0]

    def _float32_copy(self, x: FileTensor) -> FileTensor:
        return self._append("Cast", fallback.float32_copy(), [x], [x.type], x.tag)[0]

    def _unshare_constants(self) -> None:
        """Give each op that runs in float32 its own copy of the float constants that other ops read too."""
        readers = Counter(index for op in self.ops for index in set(op.inputIndexes))
        emitted, self.ops = self.ops, []
        for op in emitted:
            if fallback.runs_in_float32(op.type, [self.tensors[index].type for index in op.outputIndexes]):
                for x in (self.tensors[index] for index in dict.fromkeys(op.inputIndexes)):
                    if x.op.type == "Const" and x.type.dtype == F32 and readers[x.index] > 1:
                        readers[x.index] -= 1
                        self.origin = x.op.name or ""
                        (own,) = self._append("Const", copy(x.op.main), (), [x.type], x.tag)
                        op.inputIndexes = [own.index if index == x.index else index for index in op.inputIndexes]
            self.ops.append(op)

    def _viewed(self, x: FileTensor) -> FileTensor:
        """The tensor that `x` only reshapes or retags."""
        while x.op.type in _VIEWS:
            x = self.tensors[x.op.inputIndexes[0]]
        return x

    def _transposed(self, x: FileTensor) -> FileTensor | None:
        """The tensor that `x` is a transpose of, reshapes aside."""
        op = self._viewed(x).op
        return self._viewed(self.tensors[op.inputIndexes[0]]) if isinstance(op.main, t.Permute) else None

    def _mistaken_after_unpacking(self, x: FileTensor, table: t.Permute) -> bool:
        """Stock merges a row of transposes into one that we do not work out, so a row is always broken up."""
        if earlier := self._transposed(x):
            return earlier.tag == "NC4HW4"
        source = self._viewed(x)
        return source.tag == "NC4HW4" and is_mistaken(source.type.shape, x.type.shape, tuple(table.dims))

    def _mistaken_before_packing(self, x: FileTensor) -> bool:
        source, earlier = self._viewed(x), self._transposed(x)
        if source.op.type == "StridedSlice":  # it may copy whole packs, though a reshape has cut across them
            whole = self.tensors[source.op.inputIndexes[0]]
            return (origin := self._viewed(whole)).tag == "NC4HW4" and origin.type.shape != whole.type.shape
        if not earlier or not isinstance(table := source.op.main, t.Permute):
            return False
        return bool(self._transposed(earlier)) or is_mistaken(x.type.shape, source.type.shape, inverse(table.dims))

    def _pads_end_of_packed(self, table: t.Table | None, operands: Sequence[FileTensor]) -> bool:
        """Whether a Padding may only put zeros after the last element of a packed tensor.

        MNN 3.0 to 3.2 merge that with an unpacking into the unpacking alone, and never write the zeros.
        """
        x, widths, *fill = operands
        if fill or not isinstance(table, t.PadParam) or table.mode != "CONSTANT" or self._viewed(x).tag != "NC4HW4":
            return False
        if not isinstance(blob := widths.op.main, t.Blob):
            return True
        before, after = np.reshape(np.asarray(blob.int32s), (-1, 2)).T
        return not before.any() and all(size in (1, None) for size in x.type.shape[: np.flatnonzero(after)[-1]])

    def _computed(self, x: FileTensor) -> FileTensor:
        """`x` times one, so that stock cannot merge what comes before with what comes after."""
        one = self.constant(np.ones((), F32))
        return self._emit("BinaryOp", t.BinaryOp(opType="MUL"), [x, one], [x.type], x.tag)[0]

    def _convert(self, x: FileTensor, tag: str, result: Type) -> FileTensor:
        return self._emit("ConvertTensor", t.TensorConvertInfo(source=x.tag, dest=tag), [x], [result], tag)[0]

    def _emit(
        self, kind: str, table: t.Table | None, inputs: Sequence[FileTensor], results: Sequence[Type], tag: str
    ) -> tuple[FileTensor, ...]:
        """Add an op, unless the same one is there already and draws no random numbers."""
        values = vars(table).values() if table else ()
        if isinstance(table, t.RandomUniform) or any(isinstance(value, np.ndarray | t.Table) for value in values):
            return self._append(kind, table, inputs, results, tag)
        key = kind, repr(table), len(results), *inputs
        if key not in self._made:
            self._made[key] = self._append(kind, table, inputs, results, tag)
        return self._made[key]

    def _append(
        self, kind: str, table: t.Table | None, inputs: Sequence[FileTensor], results: Sequence[Type], tag: str
    ) -> tuple[FileTensor, ...]:
        for result in results:
            if len(result.shape) > MAX_RANK or (result.size or 0) > INT_MAX:
                raise UnsupportedError(f"a tensor of more than {MAX_RANK} axes or {INT_MAX:,} elements")
        indexes = list(range(len(self.tensors), len(self.tensors) + len(results)))
        op = t.Op(type=kind, main=table, name=self.origin, outputIndexes=indexes, defaultDimentionFormat="NCHW")
        op.inputIndexes = [x.index for x in inputs]
        if kind == "LayerNorm" and tag == "NC4HW4":  # so it stays packed, and normalises the channels
            op.defaultDimentionFormat = tag
        outputs = tuple(FileTensor(index, result, tag, op) for index, result in zip(indexes, results, strict=True))
        self.ops.append(op)
        self.tensors += outputs
        return outputs


def _claim_to_name(op: t.Op) -> tuple[int, int]:
    """An input keeps its name, and so does an op that a run checks, as its error gives the name."""
    priority = -1 if _is_checked(op.main) else _HELPING.get(op.type, 0)
    return -2 if op.type == "Input" else priority, -max(op.outputIndexes, default=0)


def _is_checked(table: t.Table | None) -> bool:
    match table:
        case (
            t.BinaryOp(T="DT_INT64")
            | t.ReductionParam(dType="DT_INT64")
            | t.CastParam(srcT="DT_FLOAT", dstT="DT_INT64")
        ):
            return True
    return False


def _settle(layouts: Sequence[Layout], inputs: Sequence[FileTensor]) -> list[str]:
    """The tag for each input that has a layout. Inputs that are broadcast from a lower rank stay plain."""
    pairs = list(zip(inputs, layouts, strict=False))
    rank = max((x.rank for x, layout in pairs if layout in CHOICES), default=0)
    tags = {
        x.tag if x.tag in CHOICES[layout] else "NCHW" for x, layout in pairs if layout in CHOICES and x.rank == rank
    }
    agreed = "NC4HW4" if "NC4HW4" in tags else "NHWC" if tags == {"NHWC"} else "NCHW"
    return [layout if layout not in CHOICES else agreed if x.rank == rank else "NCHW" for x, layout in pairs]


class _Names:
    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._suffixes: dict[str, Iterator[int]] = {}

    def claim(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            name = f"{wanted}#{next(self._suffixes.setdefault(wanted, itertools.count(2)))}"
        self._taken.add(name)
        return name
