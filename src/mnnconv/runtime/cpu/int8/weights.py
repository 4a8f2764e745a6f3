"""A layer's integer weights as quads, and the numbers that scale its sums."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from mnnconv.ir import F32, I8, I32, U8, Const, Value, ops
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.int8.operands import QuantizedInput
from mnnconv.runtime.cpu.packing import Panels
from mnnconv.runtime.cpu.script import Script
from mnnconv.runtime.planning.view import View

QUAD, OCTET = 4, 8
MAX_DEPTH = 1 << 15  # so that a sum of products of two differences of bytes fits in 32 bits


@dataclass(frozen=True)
class Weights:
    """Dequantized bytes, with at most one scale for each output. Those lie along `axis`."""

    integers: Const
    scale: Const
    zero: Const
    axis: int

    @staticmethod
    def of(w: Value, axis: int) -> Weights | None:
        match w.op, w.inputs:
            case ops.Dequantize(along), [Const() as q, Const() as scale, Const() as zero] if along in (None, axis):
                if q.dtype in (I8, U8) and q.array.size <= MAX_DEPTH * q.array.shape[axis]:
                    return Weights(q, scale, zero, axis)
        return None

    @property
    def symmetric(self) -> bool:
        return self.integers.dtype == I8 and not self.zero.array.any()

    def steps(self) -> np.ndarray:
        """The distance of each from its zero point, with the outputs first."""
        q = np.moveaxis(self.integers.array, self.axis, 0)
        return q if self.symmetric else q.astype(np.int16) - self.zero.array.reshape(-1, *[1] * (q.ndim - 1))

    def pack(
        self,
        b: Builder,
        form: Hashable,
        arrange: Callable[[np.ndarray], np.ndarray],
        depth: int,
        panels: Callable[[int], Panels],
        whole: bool = False,
        wide: bool = False,
        unit: int = QUAD,
    ) -> tuple[Panels, View, np.ndarray]:
        """The layout, which `panels` gives for a depth; the packed weights; and which quad of the input each meets.

        `arrange`, which `form` names, turns `steps` into [groups, columns, runs, the taps of a run]. The runs are cut
        into `depth` quads in all, to which `_quads` may add some. If `wide`, each is stored as two pairs of int16.
        With a `unit` of OCTET, octets take the place of quads.
        """

        @cache
        def quads() -> tuple[np.ndarray, np.ndarray]:
            return _quads(arrange(self.steps()), whole, unit)

        def fill(script: Script, data: View) -> None:
            words = (quads()[0].astype(np.int16) if wide else quads()[0]).view(I32)
            if unit == OCTET:
                words = _by_octets(words, b.machine.lanes)
            replace(layout, columns=words.shape[1]).fill(script, View.of(words).move(1, -1), data, batch_rank=1)

        places = np.arange(depth) if self.symmetric else quads()[1]
        layout = panels(2 * len(places) if wide or unit == OCTET else len(places))
        size = self.integers.array.shape[self.axis] // layout.columns * layout.size
        return layout, b.prepare([b[self.integers], b[self.zero]], (form, self.axis), size, fill, I32), places

    def scaling(self, b: Builder, x: QuantizedInput, bias: np.ndarray | float, step: float) -> dict[str, View]:
        """A C `scaling` for results that count in steps of `step`."""
        outputs = self.integers.array.shape[self.axis]
        pitch = b.machine.padded(outputs) + b.machine.lanes
        factors = np.zeros((2, pitch), F32)
        with np.errstate(over="ignore"):
            factors[0, :outputs], factors[1, :outputs] = self.scale.array * np.float64(x.scale / step), bias / step

        def fill(script: Script, data: View) -> None:
            start = np.zeros(pitch, I32)
            if x.zero:
                start[:outputs] = -x.zero * self.steps().reshape(outputs, -1).sum(1, I32)
            script.copy(View.of(np.append(start, factors.view(I32))), data)

        form = ("scaling", self.axis, x.zero, factors.tobytes())
        data = b.prepare([b[self.integers], b[self.zero]], form, 3 * pitch, fill, I32)
        return {name: data.slice(0, i * pitch, None) for i, name in enumerate(("start", "scale", "offset"))}


def _by_octets(quads: np.ndarray, lanes: int) -> np.ndarray:
    """[groups, columns, quads] with the columns padded to vectors, and in the order that `convolve.c` gives octets."""
    groups, columns, depth = quads.shape
    padded = np.pad(quads, [(0, 0), (0, -columns % lanes), (0, 0)])
    split = padded.reshape(groups, -1, 2, lanes // 2, depth // 2, 2)  # vector, half of it, column; octet, quad
    return split.transpose(0, 1, 3, 5, 4, 2).reshape(padded.shape)


def _quads(runs: np.ndarray, whole: bool, unit: int) -> tuple[np.ndarray, np.ndarray]:
    """[groups, columns, the bytes of the quads], and which quad of the input each meets.

    Steps from a zero point may not fit in a byte. A quad that has such a one comes again, with what is left of it;
    if `whole`, all the others come again too.
    """
    *outer, length = runs.shape
    if length % unit:
        runs = np.pad(runs, [(0, 0)] * len(outer) + [(0, -length % unit)])
    left = runs.reshape(*outer[:2], -1, unit)
    parts, places = [], [np.arange(left.shape[2])]
    while left.dtype != I8 and left.size:
        parts.append(left.clip(-128, 127).astype(I8))
        left = left - parts[-1]
        again = left.any((0, 1, 3)) | (whole and left.any())
        left = left[:, :, again]
        places.append(places[-1][again])
    joined = np.ascontiguousarray(np.concatenate(parts, 2) if parts else left)
    return joined.reshape(*outer[:2], -1), np.concatenate(places)
