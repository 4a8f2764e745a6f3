"""The state of one graph's compilation: where each value lives, and which weights must be prepared."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from mnnconv.ir import BOOL, F32, U8, Value
from mnnconv.memory import ALIGNMENT, allocate
from mnnconv.runtime.cpu.arithmetic import narrow, widen
from mnnconv.runtime.cpu.machine import Machine
from mnnconv.runtime.cpu.script import Script
from mnnconv.runtime.planning.dataflow import Dataflow
from mnnconv.runtime.planning.layout import ViewTable, dense_copy
from mnnconv.runtime.planning.view import Origin, View
from mnnconv.runtime.planning.weights import WeightCache, origin_of


class Builder(Script, ViewTable):
    """The script of a run. `setup` is the script that runs once, ahead of it, to prepare the weights.

    The setup runs on `host`, which differs from `machine` if the plan is for another processor. So what fills the
    weights takes their layout from `machine`, and not from the script that it is given.

    A run's buffers are the arena, then the inputs, then the outputs.
    """

    def __init__(
        self, flow: Dataflow, machine: Machine, host: Machine, weights: WeightCache[np.ndarray], fixed_shapes: bool
    ) -> None:
        Script.__init__(self, machine)
        ViewTable.__init__(self, flow)
        self.setup = Script(host)
        self.fixed_shapes = fixed_shapes
        self._weights = weights
        self._preparing: dict[Origin, View] = {}

    @property
    def command_count(self) -> int:
        return len(self.commands)

    def bind_input(self, index: int, x: Value) -> None:
        view = View.empty(x.type.sizes, dtype=x.dtype)
        view.buffer.slot = 1 + index
        self[x] = widen(self, view.reinterpret(U8)) if x.dtype == BOOL else view

    def bind_output(self, index: int, y: Value) -> None:
        """A result that fills its buffer in row-major order is computed straight into the output array."""
        view = narrow(self, self[y], U8) if y.dtype == BOOL else self[y]
        buffer = view.buffer
        if buffer.origin or not (buffer.temporary and view.contiguous and buffer.size == view.size * view.itemsize):
            view = dense_copy(self, view)
        view.buffer.slot = 1 + len(self._flow.graph.inputs) + index

    def prepare(
        self,
        sources: Sequence[View],
        form: Hashable,
        size: int,
        fill: Callable[[Script, View], object],
        dtype: np.dtype = F32,
    ) -> View:
        """A vector of `size` elements that `fill` computes from `sources`, in the way that `form` names.

        From constants it is computed once for all plans of the model, and otherwise in each run.
        """
        result = View.empty((size,), dtype=dtype)
        origin = result.buffer.origin = origin_of(sources, form)
        if origin is None:
            fill(self, result)
            return result
        result.buffer.array = self._weights.get(origin)
        if result.buffer.array is not None:
            return result
        if origin not in self._preparing:
            self._preparing[origin] = result
            fill(self.setup, result)
        return self._preparing[origin]

    def run_setup(self, run: Callable[[Script], None]) -> None:
        """Prepare the new weights. They lie in one block in the order of use, so prefetching runs on into the next."""
        buffers = [view.buffer for view in self._preparing.values()]
        block = allocate(sum(buffer.size + -buffer.size % ALIGNMENT for buffer in buffers))
        arrays = []
        for buffer in buffers:
            buffer.array, block = block[: buffer.size], block[buffer.size + -buffer.size % ALIGNMENT :]
            arrays.append(buffer.array)
        run(self.setup)
        for origin, array in zip(self._preparing, arrays, strict=True):
            self._weights.put(origin, array)
