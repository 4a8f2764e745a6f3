"""Keeping the buffers of a session's state on an accelerator, so that a run sends and fetches none of them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from mnnconv.runtime.accelerator import Accelerator
from mnnconv.runtime.backend import Timing
from mnnconv.runtime.executor import Executor

#: For how many shapes of the buffers the device's memory and the plans are kept.
MAX_SHAPES = 8


class _Copies(NamedTuple):
    """The place of each buffer by its position among the inputs, and the executor whose plans use those."""

    places: Mapping[int, Any]
    executor: Executor


class ResidentBuffers:
    """Runs a graph whose inputs at `positions` are buffers, by way of their copies on the device.

    A buffer is sent when a run is first given it. What runs append reaches it only through `write_back`.
    """

    def __init__(self, device: Accelerator, executor_for: Callable[..., Executor], positions: Sequence[int]) -> None:
        self._device, self._executor_for, self._positions = device, executor_for, positions
        self._by_shapes: dict[tuple[tuple[int, ...], ...], _Copies] = {}
        self._sent: dict[int, tuple[np.ndarray, Any]] = {}

    def run(self, arrays: Sequence[np.ndarray], timings: list[Timing] | None = None) -> list[np.ndarray]:
        places, executor = self._copies_of(arrays)
        if any(i not in self._sent or self._sent[i][0] is not arrays[i] for i in places):
            self.write_back()
            self._sent = {}
            for i, place in places.items():
                self._device.send(arrays[i], place)
            self._sent = {i: (arrays[i], place) for i, place in places.items()}
        return executor.run(arrays, timings)

    def write_back(self) -> None:
        """Bring the buffers of the last run up to date."""
        for array, place in self._sent.values():
            self._device.fetch(place, array)

    def _copies_of(self, arrays: Sequence[np.ndarray]) -> _Copies:
        shapes = tuple(arrays[i].shape for i in self._positions)
        if not (copies := self._by_shapes.pop(shapes, None)):
            places = {i: self._device.reserve(arrays[i].nbytes) for i in self._positions}
            copies = _Copies(places, self._executor_for(resident=places))
        self._by_shapes[shapes] = copies
        if len(self._by_shapes) > MAX_SHAPES:
            del self._by_shapes[next(iter(self._by_shapes))]
        return copies
