"""The table of embeddings, which stock's engine reads from disk by itself, outside the graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from mnnconv.errors import InvalidModelError, UnsupportedError, UsageError
from mnnconv.files import reading
from mnnconv.ir import F32, U8
from mnnconv.ir.packed import PackedWeights, fits_float16
from mnnconv.llm.weights import Matrix
from mnnconv.schema import tables as t

_ALPHA_TYPES: dict[str, np.dtype] = {"fp16": np.dtype("<f2"), "fp32": np.dtype("<f4")}
_CHUNK_ROWS = 4096


@dataclass(frozen=True)
class Layout:
    """`tie_embeddings` in `llm_config.json`. A table without one is bfloat16, and one of 16 bits is float16.

    Otherwise codes u are followed by alpha, which has for each block a scale, or an offset and a scale. A weight is
    (u - 2 ** (bits - 1)) * scale + offset. A `weight_offset` of 0 means a file of its own.
    """

    weight_offset: int
    alpha_offset: int
    alpha_size: int
    quant_bit: int
    quant_block: int
    alpha_dtype: str = "fp32"


def shared_layout(head: t.Convolution2D) -> Layout | None:
    """Where the embeddings lie among the external weights of the output layer, if the engine can read them there."""
    packed, common = head.quanParameter, head.common
    assert common
    if packed is None:
        return None
    start, code_bytes, alpha_bytes = head.external[:3]
    count, end = common.outputCount * common.inputCount, start + code_bytes
    if not alpha_bytes:
        return Layout(start, end, 0, 16, 0) if start else None
    if packed.aMaxOrBits not in (4, 8) or (packed.readType and packed.aMin != 1):
        return None
    kind = "fp16" if packed.scaleStorage == "FP16" else "fp32"
    blocks = packed.readType or alpha_bytes // _ALPHA_TYPES[kind].itemsize
    return Layout(end - count * packed.aMaxOrBits // 8, end, alpha_bytes, packed.aMaxOrBits, count // blocks, kind)


def write_table(table: Matrix, file: BinaryIO) -> Layout | None:
    """Floats become bfloat16 if that is exact, and otherwise float16."""
    if isinstance(table, PackedWeights):
        return _write_packed(table, file)
    chunks = [np.ascontiguousarray(table[row : row + _CHUNK_ROWS]) for row in range(0, len(table), _CHUNK_ROWS)]
    exact = not any(chunk.view("<u2")[:, ::2].any() for chunk in chunks)
    for chunk in chunks:
        file.write((chunk.view("<u2")[:, 1::2] if exact else chunk.astype("<f2")).tobytes())
    return None if exact else Layout(0, file.tell(), 0, 16, 0)


def _write_packed(table: PackedWeights, file: BinaryIO) -> Layout:
    block = min(table.block[1], table.shape[1])
    if table.bits not in (4, 8) or table.block[0] != 1 or table.shape[1] % block or block % 2:
        raise UnsupportedError(f"embeddings of {table.bits} bits in blocks of {table.block}")
    codes = table.integers.view(U8) + np.uint8(1 << (table.bits - 1))
    code_bytes = file.write((codes if table.bits == 8 else codes[:, ::2] << 4 | codes[:, 1::2]).tobytes())
    alpha = np.stack([table.offset, table.scale], -1).astype(F32)
    kind = "fp16" if fits_float16(alpha) else "fp32"
    return Layout(0, code_bytes, file.write(alpha.astype(_ALPHA_TYPES[kind]).tobytes()), table.bits, block, kind)


class EmbeddingTable:
    def __init__(self, path: Path, width: int, layout: Layout | None) -> None:
        self.path, self._layout = path, layout
        with reading(path) as file:
            try:
                self._map(np.asarray(np.memmap(file, U8, "r")), width)
            except (ValueError, TypeError, ArithmeticError):
                raise InvalidModelError(f"{path} does not hold the embeddings that llm_config.json describes") from None

    @staticmethod
    def layout_in(config: Mapping[str, Any]) -> Layout | None:
        """Older exporters list the numbers, with a sixth that is 1 for float16."""
        if (given := config.get("tie_embeddings")) is None:
            return None
        try:
            if isinstance(given, list):
                numbers, halves = given[:5], any(given[5:6])
            else:
                numbers = [given.get(name, 0) for name in list(Layout.__annotations__)[:5]]
                halves = given.get("alpha_dtype") == "fp16"
            start, end, alpha_size, bits, block = map(int, numbers)
            return Layout(start, end, alpha_size, bits, block, "fp16" if halves else "fp32")
        except (AttributeError, TypeError, ValueError):
            raise InvalidModelError("tie_embeddings in llm_config.json is not a record of numbers") from None

    def _map(self, data: np.ndarray, width: int) -> None:
        layout = self._layout
        if layout is None:
            self._rows = data.view("<u2").reshape(-1, width)
            return
        if layout.quant_bit not in (4, 8, 16):
            raise UnsupportedError(f"embeddings of {layout.quant_bit} bits")
        codes = data[layout.weight_offset : layout.alpha_offset or None]
        if layout.quant_bit == 16:
            self._rows = codes[: codes.size - codes.size % (2 * width)].view("<f2").reshape(-1, width)
            return
        self._rows = codes.reshape(-1, width * layout.quant_bit // 8)
        alpha = data[layout.alpha_offset :][: layout.alpha_size].view(_ALPHA_TYPES[layout.alpha_dtype])
        self._alpha = alpha.reshape(len(self._rows), width // (layout.quant_block or width), -1)

    def __len__(self) -> int:
        return len(self._rows)

    def rows(self, ids: np.ndarray) -> np.ndarray:
        if ids.size and not 0 <= ids.min() <= ids.max() < len(self._rows):
            raise UsageError(f"token ids must be from 0 to {len(self._rows) - 1}")
        stored, layout = self._rows[ids], self._layout
        if layout is None:
            return (stored.astype(np.uint32) << 16).view(F32)
        if layout.quant_bit == 16:
            return stored.astype(F32)
        codes = stored if layout.quant_bit == 8 else np.stack([stored >> 4, stored & 15], -1)
        alpha = self._alpha[ids].astype(F32)
        weights = (codes.reshape(*alpha.shape[:2], -1).astype(F32) - (1 << (layout.quant_bit - 1))) * alpha[..., -1:]
        return (weights + alpha[..., :1] if alpha.shape[2] == 2 else weights).reshape(len(ids), -1)
