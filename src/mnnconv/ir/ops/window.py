"""Ops that slide a window over the axes after N and C: convolution and pooling, in any number of dimensions."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from mnnconv.ir.op import Op
from mnnconv.ir.ops.elementwise import Clip
from mnnconv.ir.symbolic import ceil_div, maximum
from mnnconv.ir.types import F32, Dim, Dims, Type, agree, require
from mnnconv.ir.value import Value

Pairs = tuple[tuple[int, int], ...]
#: (before, after) for each spatial axis; or enough to give ceil(size / stride), the odd cell last or first.
Pads = Pairs | Literal["same_upper", "same_lower"]


@dataclass(frozen=True, kw_only=True)
class Windowed(Op):
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: Pads

    def extents(self, kernel: Sequence[int]) -> tuple[int, ...]:
        """How many cells a dilated window spans."""
        return tuple([(k - 1) * d + 1 for k, d in zip(kernel, self.dilations, strict=True)])

    def explicit_pads(self, sizes: Sequence[int], kernel: Sequence[int]) -> Pairs:
        if not isinstance(self.pads, str):
            return self.pads
        spans = zip(sizes, self.strides, self.extents(kernel), strict=True)
        totals = [maximum((ceil_div(n, stride) - 1) * stride + extent - n, 0) for n, stride, extent in spans]
        return tuple((t // 2, t - t // 2) if self.pads == "same_upper" else (t - t // 2, t // 2) for t in totals)

    def _check(self, x: Value, kernel: Sequence[int]) -> None:
        count = len(kernel)
        require(x.dtype == F32, "{} needs floats, not {}", type(self).__name__, x.dtype)
        require(count and x.rank == count + 2, "a {}-D window does not fit an input of shape {}", count, x.shape)
        require(len(self.strides) == len(self.dilations) == count, "strides and dilations need one entry per axis")
        require(min(*kernel, *self.strides, *self.dilations) > 0, "kernel, strides and dilations must be positive")
        if not isinstance(self.pads, str):
            require(len(self.pads) == count and min(map(min, self.pads)) >= 0, "bad pads {}", self.pads)

    def _positions(self, sizes: Dims, kernel: Sequence[int], ceil: bool = False) -> Dims:
        result: list[Dim] = []
        for axis, n in enumerate(sizes):
            stride, extent = self.strides[axis], (kernel[axis] - 1) * self.dilations[axis] + 1
            if n is None or isinstance(self.pads, str):
                result.append(None if n is None else ceil_div(n, stride))
                continue
            before, after = self.pads[axis]
            count = (n + before + after - extent + (stride - 1 if ceil else 0)) // stride + 1
            require(count > 0, "a window of {} does not fit in {} cells", extent, n + before + after)
            result.append(count - 1 if ceil and (count - 1) * stride >= n + before else count)
        return tuple(result)

    def _taps(self, kernel: Sequence[int], counts: Sequence[int]) -> Iterator[tuple[tuple, tuple]]:
        """The index of each cell of the kernel, and of what it meets in a padded array at `counts` positions."""
        for cell in itertools.product(*map(range, kernel)):
            axes = zip(cell, self.dilations, self.strides, counts, strict=True)
            yield (..., *cell), (..., *(slice(k * d, k * d + n * s, s) for k, d, s, n in axes))


def _padded(x: np.ndarray, pads: Sequence[tuple[int, int]], fill: float = 0) -> np.ndarray:
    return np.pad(x, [*[(0, 0)] * (x.ndim - len(pads)), *pads], constant_values=fill)


def _finish(y: np.ndarray, bias: np.ndarray, act: Clip | None) -> np.ndarray:
    y = y + bias.reshape(-1, *[1] * (y.ndim - 2))
    return act.eval(y) if act else y


def _check_weights(w: Value, bias: Value, groups: int) -> None:
    require(w.dtype == bias.dtype == F32 and w.rank > 2 and bias.rank == 1, "bad weights or bias")
    require(groups > 0 and w.type.sizes[0] % groups == 0, "weights {} do not split into {} groups", w.shape, groups)


@dataclass(frozen=True, kw_only=True)
class Conv(Windowed):
    """(x [N,C,...], weights [O,C/groups,...], bias [O]), then `act`."""

    groups: int = 1
    act: Clip | None = None

    def infer(self, x: Value, w: Value, bias: Value) -> Type:
        _check_weights(w, bias, self.groups)
        outputs, per_group, *kernel = w.type.sizes
        self._check(x, kernel)
        agree("the channel counts of the input and the weights", x.shape[1], per_group * self.groups)
        agree("the channel counts of the weights and the bias", outputs, bias.shape[0])
        return Type(F32, (x.shape[0], outputs, *self._positions(x.shape[2:], kernel)))

    def eval(self, x: np.ndarray, w: np.ndarray, bias: np.ndarray) -> np.ndarray:
        batch, kernel = len(x), w.shape[2:]
        counts = Type(F32, self._positions(x.shape[2:], kernel)).sizes
        x = _padded(x, self.explicit_pads(x.shape[2:], kernel))
        grouped = w.reshape(self.groups, -1, *w.shape[1:])
        y = np.zeros((batch, self.groups, grouped.shape[1], math.prod(counts)), F32)
        for cell, index in self._taps(kernel, counts):
            tap = np.ascontiguousarray(grouped[cell])
            seen = x[index].reshape(batch, self.groups, w.shape[1], y.shape[3])
            y += tap * seen if w.shape[1] == 1 else tap @ seen
        return _finish(y.reshape(batch, len(w), *counts), bias, self.act)


@dataclass(frozen=True, kw_only=True)
class ConvTranspose(Windowed):
    """(x [N,C,...], weights [C,O/groups,...], bias [O]), then `act`.

    `pads` are cut from the full result and `output_pads` are added at its end.
    """

    pads: Pairs
    output_pads: tuple[int, ...]
    groups: int = 1
    act: Clip | None = None

    def infer(self, x: Value, w: Value, bias: Value) -> Type:
        _check_weights(w, bias, self.groups)
        channels, per_group, *kernel = w.type.sizes
        self._check(x, kernel)
        require(len(self.output_pads) == len(kernel) and min(self.output_pads) >= 0, "bad output padding")
        agree("the channel counts of the input and the weights", x.shape[1], channels)
        agree("the channel counts of the weights and the bias", per_group * self.groups, bias.shape[0])
        axes = zip(x.shape[2:], self.strides, self.extents(kernel), self.output_pads, self.pads, strict=True)
        sizes = [None if n is None else (n - 1) * s + e + extra - sum(cut) for n, s, e, extra, cut in axes]
        require(all(n is None or n > 0 for n in sizes), "the padding leaves no output")
        return Type(F32, (x.shape[0], per_group * self.groups, *sizes))

    def eval(self, x: np.ndarray, w: np.ndarray, bias: np.ndarray) -> np.ndarray:
        batch, counts, kernel = len(x), x.shape[2:], w.shape[2:]
        axes = zip(counts, self.strides, self.extents(kernel), self.output_pads, strict=True)
        y = np.zeros((batch, len(bias), *((n - 1) * s + e + extra for n, s, e, extra in axes)), F32)
        grouped = w.reshape(self.groups, -1, *w.shape[1:]).swapaxes(1, 2)
        x = x.reshape(batch, self.groups, len(w) // self.groups, math.prod(counts))
        for cell, index in self._taps(kernel, counts):
            y[index] += (np.ascontiguousarray(grouped[cell]) @ x).reshape(batch, len(bias), *counts)
        kept = (slice(before, n - after) for n, (before, after) in zip(y.shape[2:], self.pads, strict=True))
        return _finish(y[:, :, *kept], bias, self.act)


@dataclass(frozen=True, kw_only=True)
class Pool(Windowed):
    """With `ceil`, a last window may overhang the padding, unless it would start after the input's end.

    A maximum ignores padding. An average divides by the real cells; with `count_pads` also by the padded ones,
    but never by an overhang. Global pooling is `Reduce`.

    With `allow_oversize`, a window that is larger than the padded input gives one output. Once the sizes are known
    it becomes more padding, so no kernel has to handle it. It cannot be combined with `count_pads`.
    """

    kind: Literal["max", "average"]
    window: tuple[int, ...]
    ceil: bool = False
    count_pads: bool = False
    allow_oversize: bool = False

    def infer(self, x: Value) -> Type:
        self._check(x, self.window)
        return Type(F32, (*x.shape[:2], *self._counts(x.shape[2:])))

    def shortcut(self, x: Value) -> Value | None:
        if not self.allow_oversize or None in x.shape[2:]:
            return None
        plain, excess = replace(self, allow_oversize=False), self.excess(x.shape[2:])
        if isinstance(self.pads, str) or not any(excess):
            return plain(x)
        return replace(plain, pads=tuple((a, b + int(more)) for (a, b), more in zip(self.pads, excess, strict=True)))(x)

    def excess(self, sizes: Dims) -> list[int]:
        """By how many cells an oversized window is known to overhang on each axis."""
        if not self.allow_oversize or isinstance(self.pads, str):
            return [0] * len(sizes)
        axes = zip(sizes, self.extents(self.window), self.pads, strict=True)
        return [0 if n is None else max(extent - n - sum(pair), 0) for n, extent, pair in axes]

    def _counts(self, sizes: Dims) -> Dims:
        widened = tuple(n + more if n else n for n, more in zip(sizes, self.excess(sizes), strict=True))
        return self._positions(widened, self.window, self.ceil)

    def eval(self, x: np.ndarray) -> np.ndarray:
        counts = Type(F32, self._counts(x.shape[2:])).sizes
        pads = self.explicit_pads(x.shape[2:], self.window)
        overhang = [(0, stride + more) for stride, more in zip(self.strides, self.excess(x.shape[2:]), strict=True)]

        def pooled(cells: np.ndarray, combine: np.ufunc, neutral: float) -> np.ndarray:
            cells = _padded(cells, overhang, neutral)
            y = np.full((*cells.shape[: -len(counts)], *counts), neutral, F32)
            for _, index in self._taps(self.window, counts):
                combine(y, cells[index], out=y)
            return y

        if self.kind == "max":
            return pooled(_padded(x, pads, -np.inf), np.maximum, -np.inf)
        counted = _padded(np.ones(x.shape[2:], F32), pads, fill=1.0 if self.count_pads else 0.0)
        return pooled(_padded(x, pads), np.add, 0) / pooled(counted, np.add, 0)
