"""From the bytes of a TFLite file to a `Model`.

FlatBuffers' accessors trust the file. A read past its end raises one of several built-in errors, which become one
`InvalidModelError`; what would merely take too long or allocate too much is stopped by a budget.
"""

from __future__ import annotations

import functools
import os
import re
import struct
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np
import tflite
from flatbuffers.number_types import Int32Flags

from mnnconv.errors import InvalidModelError
from mnnconv.files import PathLike, read_bytes
from mnnconv.frontends.tflite.model import (
    ABSENT,
    Blocks,
    Level,
    Model,
    Operator,
    Quantization,
    Sparsity,
    Subgraph,
    TFLiteTensor,
)
from mnnconv.ir.limits import MAX_RANK

MAX_NAME = 1 << 16
_BLOCKWISE = 2  # a member of the QuantizationDetails union that the `tflite` package lacks


def _names(enum: type) -> dict[int, str]:
    return {number: name for name, number in vars(enum).items() if not name.startswith("_")}


_OPS = _names(tflite.BuiltinOperator)
_TYPES = {19: "INT2", 20: "UINT4", 21: "FLOAT8_E4M3FN", 22: "FLOAT8_E5M2"} | _names(tflite.TensorType)
_OPTIONS, _MORE_OPTIONS = _names(tflite.BuiltinOptions), _names(tflite.BuiltinOptions2)
_INDEX_VECTORS = _names(tflite.SparseIndexVector)


def read(path: PathLike) -> Model:
    data = read_bytes(path)
    if not tflite.Model.ModelBufferHasIdentifier(data, 0):
        raise InvalidModelError(f"{os.fspath(path)} is not a TFLite model")
    try:
        return _Reader(data).model()
    except (struct.error, LookupError, OverflowError, TypeError, ValueError):
        raise InvalidModelError(f"{os.fspath(path)} is damaged or cut short; download or export it again") from None


def _expect(condition: object) -> None:
    if not condition:
        raise ValueError


def _array(vector: np.ndarray | int) -> np.ndarray:
    """The accessors give 0 for a vector that is absent."""
    return vector if isinstance(vector, np.ndarray) else np.zeros(0, np.int32)


@functools.cache
def _slots(kind: str) -> int:
    """How many fields the schema that we read with gives a table, deprecated ones included."""
    counts: list[int] = []
    getattr(tflite, f"{kind}Start")(SimpleNamespace(StartObject=counts.append))
    return counts[0]


@functools.cache
def _accessors(kind: str) -> dict[str, str]:
    """The method that reads each field of a table, by the field's name in the schema."""
    methods = vars(getattr(tflite, kind))
    fields = [name for name in methods if hasattr(tflite, f"{kind}Add{name}")]
    return {
        re.sub("(?<!^)(?=[A-Z])", "_", name).lower(): f"{name}AsNumpy" if f"{name}AsNumpy" in methods else name
        for name in fields
    }


class _Reader:
    def __init__(self, data: bytes) -> None:
        self.data = data
        # Each thing read takes up bytes of its own, unless damage makes many offsets lead to the same place.
        self.budget = 2 * len(data)
        self.root = tflite.Model.GetRootAs(data)
        self.buffers = [self.buffer(table) for table in self.tables(self.root.Buffers, self.root.BuffersLength())]
        codes = self.tables(self.root.OperatorCodes, self.root.OperatorCodesLength())
        self.kinds = [self.kind(table) for table in codes]

    def spend(self, amount: int) -> None:
        self.budget -= amount
        _expect(self.budget >= 0)

    def tables(self, get: Callable[[int], Any], count: int) -> Iterator[Any]:
        self.spend(8 * count)
        for index in range(count):
            table = get(index)
            self.vtable(table)
            yield table

    def vtable(self, table: Any) -> tuple[int, ...]:
        """Where each field lies in the table; 0 for one that is absent."""
        start = table._tab.Pos - struct.unpack_from("<i", self.data, table._tab.Pos)[0]
        (size,) = struct.unpack_from("<H", self.data, start)
        _expect(start >= 0 and 4 <= size <= 256 and size % 2 == 0)
        return struct.unpack_from(f"<{size // 2 - 2}H", self.data, start + 4)

    def newer_fields(self, table: Any) -> list[int]:
        """The fields that a later schema added, and that this table sets."""
        known = _slots(type(table).__name__)
        return [slot for slot, offset in enumerate(self.vtable(table)) if offset and slot >= known]

    def integers(self, vector: np.ndarray | int) -> tuple[int, ...]:
        array = _array(vector)
        self.spend(array.size)
        return tuple(array.tolist())

    def indices(self, vector: np.ndarray | int, count: int, least: int = 0) -> tuple[int, ...]:
        indices = self.integers(vector)
        _expect(all(least <= index < count for index in indices))
        return indices

    def text(self, data: bytes | None) -> str:
        self.spend(len(data or b"") // 4)
        _expect(len(data or b"") <= MAX_NAME)
        return (data or b"").decode("utf-8", "replace")

    def model(self) -> Model:
        subgraphs = tuple(map(self.subgraph, self.tables(self.root.Subgraphs, self.root.SubgraphsLength())))
        _expect(subgraphs and subgraphs[0].outputs)
        entries = self.tables(self.root.SignatureDefs, self.root.SignatureDefsLength())
        return Model(subgraphs, {self.text(entry.SignatureKey()): entry.SubgraphIndex() for entry in entries})

    def buffer(self, table: Any) -> np.ndarray | None:
        """An offset above 1 places the bytes after the FlatBuffer, which cannot itself pass 2 GB."""
        if table.Offset() > 1:
            return np.frombuffer(self.data, np.uint8, table.Size(), table.Offset())
        return table.DataAsNumpy() if table.DataLength() else None

    def kind(self, table: Any) -> str:
        code = max(table.BuiltinCode(), table.DeprecatedBuiltinCode())
        if code == tflite.BuiltinOperator.CUSTOM:
            return self.text(table.CustomCode())
        return _OPS.get(code, f"builtin {code}")

    def subgraph(self, table: Any) -> Subgraph:
        count, taken = table.TensorsLength(), set[str]()
        tensors = []
        for index, entry in enumerate(self.tables(table.Tensors, count)):
            name = self.text(entry.Name()) or f"tensor_{index}"
            while name in taken:
                name += f"_{index}"
            taken.add(name)
            tensors.append(self.tensor(entry, name, count))
        operators = [self.operator(entry, count) for entry in self.tables(table.Operators, table.OperatorsLength())]
        inputs, outputs = self.indices(table.InputsAsNumpy(), count), self.indices(table.OutputsAsNumpy(), count)
        return Subgraph(tuple(tensors), inputs, outputs, tuple(operators))

    def tensor(self, table: Any, name: str, count: int) -> TFLiteTensor:
        shape = self.indices(table.ShapeAsNumpy(), 1 << 31, -1)
        signature = self.indices(table.ShapeSignatureAsNumpy(), 1 << 31, -1) or shape
        _expect(max(len(shape), len(signature)) <= MAX_RANK)
        kind = _TYPES.get(table.Type(), f"type {table.Type()}")
        parameters, sparsity = table.Quantization(), table.Sparsity()
        details = parameters.DetailsType() if parameters else 0
        _expect(not details or parameters.Details() is not None)
        unreadable = "weights in a separate file" if self.newer_fields(table) else ""
        if details and (details != _BLOCKWISE or len(self.vtable(SimpleNamespace(_tab=parameters.Details()))) > 3):
            unreadable = "a quantization scheme that is neither affine nor by blocks along the last axis"
        return TFLiteTensor(
            name=name,
            type=kind,
            shape=shape,
            signature=tuple(None if size < 0 else size for size in signature),
            data=self.buffers[table.Buffer()] if table.Buffer() else None,
            variable=table.IsVariable(),
            quantization=self.quantization(parameters, shape) if parameters and "INT" in kind else None,
            blocks=self.blocks(parameters.Details(), count) if details == _BLOCKWISE and not unreadable else None,
            sparsity=self.sparsity(sparsity) if sparsity else None,
            unreadable=unreadable,
        )

    def quantization(self, table: Any, shape: tuple[int, ...]) -> Quantization | None:
        scale, zero = _array(table.ScaleAsNumpy()), _array(table.ZeroPointAsNumpy())
        self.spend(scale.size)
        _expect(np.isfinite(scale).all())
        if not scale.any():
            return None
        zero = np.broadcast_to(zero if zero.size else 0, scale.shape)
        if scale.size == 1:
            return Quantization(scale.reshape(()), zero.reshape(()), None)
        # Early converters gave a depthwise bias the axis of its weights.
        axis = 0 if len(shape) == 1 else table.QuantizedDimension()
        _expect(axis >= 0 and shape[axis] == scale.size)
        return Quantization(scale, zero, axis)

    def blocks(self, table: Any, count: int) -> Blocks:
        blocks = Blocks(*(table.GetSlot(4 + 2 * slot, 0, Int32Flags) for slot in range(3)))
        _expect(0 <= blocks.scales < count and ABSENT <= blocks.zeros < count and blocks.size > 0)
        return blocks

    def sparsity(self, table: Any) -> Sparsity:
        levels = tuple(map(self.level, self.tables(table.DimMetadata, table.DimMetadataLength())))
        return Sparsity(self.integers(table.TraversalOrderAsNumpy()), self.integers(table.BlockMapAsNumpy()), levels)

    def level(self, table: Any) -> Level:
        if table.Format() == tflite.DimensionType.DENSE:
            return Level(table.DenseSize())
        vectors = (table.ArraySegmentsType(), table.ArraySegments()), (table.ArrayIndicesType(), table.ArrayIndices())
        return Level(0, *(_array(self.member(_INDEX_VECTORS[kind], at).ValuesAsNumpy()) for kind, at in vectors))

    def member(self, kind: str, position: Any) -> Any:
        """The table in a union."""
        _expect(position is not None and hasattr(tflite, kind))
        table = getattr(tflite, kind)()
        table.Init(position.Bytes, position.Pos)
        return table

    def operator(self, table: Any, count: int) -> Operator:
        options = self.options(_OPTIONS, table.BuiltinOptionsType(), table.BuiltinOptions())
        options |= self.options(_MORE_OPTIONS, table.BuiltinOptions2Type(), table.BuiltinOptions2())
        custom = _array(table.CustomOptionsAsNumpy())
        if table.LargeCustomOptionsOffset() > 1:
            custom = np.frombuffer(
                self.data, np.uint8, table.LargeCustomOptionsSize(), table.LargeCustomOptionsOffset()
            )
        self.spend(custom.size)
        inputs = self.indices(table.InputsAsNumpy(), count, ABSENT)
        outputs = self.indices(table.OutputsAsNumpy(), count)
        intermediates = self.indices(table.IntermediatesAsNumpy(), count)
        return Operator(self.kinds[table.OpcodeIndex()], inputs, outputs, options, custom.tobytes(), intermediates)

    def options(self, kinds: dict[int, str], kind: int, position: Any) -> dict[str, Any]:
        """Every field, by its name in the schema. One that the schema lacks goes by its number, so it is refused."""
        if not kind or position is None:
            return {}
        if kind not in kinds:
            return {f"options of kind {kind}": True}
        table = self.member(kinds[kind], position)
        options: dict[str, Any] = {f"field {slot}": True for slot in self.newer_fields(table)}
        for name, method in _accessors(kinds[kind]).items():
            value = getattr(table, method)()
            options[name] = self.integers(value) if method.endswith("AsNumpy") else value
        return options
