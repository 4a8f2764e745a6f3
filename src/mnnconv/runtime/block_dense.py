"""A dense layer that multiplies packed weights as integers. The op exists only in the graphs that a session runs."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from mnnconv.ir import F32, U8, Op, Type, Value, ops
from mnnconv.ir.symbolic import round_up
from mnnconv.ir.types import agree

# As in kernels/cpu/blocks/.
PANEL, STREAMS, LEAST_PEAK = 32, 4, 1e-30


class Blocks(NamedTuple):
    """Weights as `(code - 2 ** (bits - 1)) * scale + offset`, with a scale and an offset for each [column, block].

    `codes` is [column, block, byte], and fills whole octets. At 4 bits, a byte has its first code in the high nibble.
    """

    codes: np.ndarray
    scale: np.ndarray
    offset: np.ndarray


@dataclass(frozen=True)
class Panels:
    """The layout that `block_layer` in kernels/cpu/blocks/dense.c describes. It is the same on every processor."""

    columns: int
    depth: int
    block: int
    bits: int
    half: bool
    offsets: bool

    @property
    def count(self) -> int:
        return -(-self.columns // PANEL)

    @property
    def blocks(self) -> int:
        return -(-self.depth // self.block)

    @property
    def octets(self) -> int:
        return -(-self.block // 8)

    @cached_property
    def size(self) -> int:
        """In bytes."""
        return self._parameter_bytes + round_up(self._entries, STREAMS) * PANEL * self.bits

    @property
    def _entries(self) -> int:
        return self.count * self.blocks * self.octets

    @property
    def _parameter_bytes(self) -> int:
        return self.count * self.blocks * (1 + self.offsets) * PANEL * (2 if self.half else 4)

    def _parts(self, data: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The parameters as [panel, block, kind, column], and the quads of codes as [turn, stream, part, column]."""
        parameters, codes = np.split(data, [self._parameter_bytes])
        parameters = parameters.view("<f2" if self.half else "<f4").reshape(self.count, self.blocks, -1, PANEL)
        return parameters, codes.view("<u4").reshape(STREAMS, -1, self.bits // 4, PANEL).swapaxes(0, 1)

    def pack(self, weights: Blocks, data: np.ndarray) -> None:
        """Write `weights` into `data`, which is `size` bytes."""
        parameters, streams = self._parts(data)
        for i, parameter in enumerate((weights.scale, weights.offset)[: 1 + self.offsets]):
            parameters[:, :, i] = self._by_panels(parameter)
        if self.bits == 4:
            parts = [weights.codes]
        else:
            pairs = weights.codes.view("<u2")
            parts = [pairs.astype(U8), (pairs >> 8).astype(U8)]
        for i, part in enumerate(parts):
            entries = self._by_panels(part.view("<u4")).reshape(-1, PANEL)
            for stream in range(STREAMS):
                dealt = entries[stream::STREAMS]
                streams[: len(dealt), stream, i] = dealt

    def _by_panels(self, array: np.ndarray) -> np.ndarray:
        """[column, ...] as [panel, ..., column]."""
        if missing := -self.columns % PANEL:
            array = np.concatenate([array, np.zeros((missing, *array.shape[1:]), array.dtype)])
        return np.moveaxis(array.reshape(self.count, PANEL, *array.shape[1:]), 1, -1)

    def floats(self, data: np.ndarray) -> np.ndarray:
        """The weights in `data`, as [column, depth]."""
        parameters, streams = self._parts(data)
        entries = streams.reshape(-1, *streams.shape[2:])[: self._entries]
        words = entries.reshape(self.count, self.blocks, self.octets, -1, PANEL)
        parameters, words = np.moveaxis(parameters, -1, 1), np.moveaxis(words, -1, 1)
        quads = np.ascontiguousarray(words)[..., None].view(U8)
        if self.bits == 4:
            quads = np.concatenate([quads >> 4, quads & 15], -2)
        codes = quads.mT.reshape(*parameters.shape[:3], -1)[..., : self.block]
        weights = (codes - F32.type(1 << (self.bits - 1))) * parameters[..., :1].astype(F32)
        if self.offsets:
            weights += parameters[..., 1:]
        return np.asarray(weights.reshape(self.count * PANEL, -1)[: self.columns, : self.depth])


@dataclass(frozen=True)
class BlockDense(Op):
    """(x [...,K], the bytes of `panels`, a bias for whole panels): a dense layer of x rounded to int8 by blocks."""

    panels: Panels
    act: ops.Clip | None = None

    def infer(self, x: Value, data: Value, bias: Value) -> Type:
        agree("the feature counts of the input and the weights", x.shape[-1], self.panels.depth)
        return Type(F32, (*x.shape[:-1], self.panels.columns))

    def eval(self, x: np.ndarray, data: np.ndarray, bias: np.ndarray) -> np.ndarray:
        panels = self.panels
        rounded = [_rounded(x[..., start : start + panels.block]) for start in range(0, panels.depth, panels.block)]
        return ops.Dense(self.act).eval(np.concatenate(rounded, -1), panels.floats(data), bias[: panels.columns])


def _rounded(block: np.ndarray) -> np.ndarray:
    peak = np.abs(block).max(-1, keepdims=True)
    factor = np.divide(127, peak, out=np.zeros_like(peak), where=peak > LEAST_PEAK)
    return np.asarray(np.rint(block * factor) * (peak / 127))
