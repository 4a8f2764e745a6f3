"""Running a compiled graph: one copy to the device, the launches, one copy back, and one wait."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mnnconv.ir import I32, Node, Type
from mnnconv.runtime.backend import Timing, flops
from mnnconv.runtime.binding import STATIC, Binding
from mnnconv.runtime.gpu.commands import Tables
from mnnconv.runtime.gpu.context import DeviceContext
from mnnconv.runtime.gpu.copying import copy_into
from mnnconv.runtime.gpu.driver import Call, aligned
from mnnconv.runtime.gpu.memory import Place, capacity
from mnnconv.runtime.planning.compiler import Span, index_error

FAULT = Type(I32, (1,))
_FLUSH_TRIALS = 5


class Block:
    """Tensors side by side on the device. The first `mirrored` also have a copy on the host, and travel as one."""

    def __init__(self, context: DeviceContext, types: Sequence[Type], mirrored: int, sent: bool) -> None:
        self._types, self._offsets = types[:mirrored], [0]
        for t in types:
            self._offsets.append(self._offsets[-1] + aligned(math.prod(t.sizes) * t.dtype.itemsize))
        whole, travelling = (max(capacity(context.device, self._offsets[i]), 4) for i in (-1, mirrored))
        self.memory = context.allocate(max(whole, travelling))
        self.places = [Place(self.memory, offset) for offset in self._offsets[:-1]]
        self.mirror = context.driver.mirror(self.memory, aligned(travelling), sent)
        context.driver.clear(self.memory, aligned(travelling))
        self._spans: list[tuple[tuple[int, ...], np.dtype, int]] = []
        self._viewed: np.ndarray | None = None
        self._arrays: list[np.ndarray] = []

    def bind(self, binding: Binding) -> None:
        *starts, end = binding(tuple(self._offsets[: len(self._types) + 1]))
        self.mirror.length, self._viewed = max(end, 4), None
        self._spans = [(binding(t.shape), t.dtype, start) for t, start in zip(self._types, starts, strict=True)]

    def arrays(self) -> list[np.ndarray]:
        """The host's copies, while no run is in progress."""
        if (view := self.mirror.view()) is not self._viewed:
            self._arrays = [np.ndarray(shape, dtype, view, start) for shape, dtype, start in self._spans]
            self._viewed = view
        return self._arrays


@dataclass(eq=False)
class GpuProgram:
    """The first tensor of `outputs` is the fault: 0, or which of `gathers`, from 1, met an index out of range."""

    context: DeviceContext
    calls: Sequence[Call]
    tables: Tables
    spans: Sequence[Span]
    gathers: Sequence[Node]
    inputs: Block
    outputs: Block
    places: Sequence[Place]
    flush: int = 0
    _binding: Binding | None = None
    _running: bool = False

    def __post_init__(self) -> None:
        self._commands = self.context.driver.commands(self.calls)

    def run(self, inputs: Sequence[np.ndarray], timings: list[Timing] | None = None) -> list[np.ndarray]:
        self.start(inputs, timings)
        return self.finish()

    def bind(self, binding: Binding) -> None:
        """The first time, this also tunes the flushing, which takes whole runs."""
        with self.context.reported():
            self._wait()  # for a run that an error elsewhere left behind
            self.inputs.bind(binding)
            self.outputs.bind(binding)
            self._commands.bind(binding.registers)
            for table, memory in self.tables.items():
                self.context.driver.write(memory, binding(table))
            first, self._binding = self._binding is None, binding
            if first:
                self._tune_flushing(binding)

    def start(self, inputs: Sequence[np.ndarray], timings: list[Timing] | None = None) -> None:
        with self.context.reported():
            self._wait()  # for a run that an error elsewhere left behind
            for mirror, array in zip(self.inputs.arrays(), inputs, strict=True):
                copy_into(mirror, array)
            if timings is None:
                self._enqueue()
            else:
                timings += self._profile()

    def finish(self) -> list[np.ndarray]:
        with self.context.reported():
            fault = self._wait()
            outputs = [copy_into(np.empty_like(array), array) for array in self.outputs.arrays()[1:]]
        if fault:
            raise index_error((self._binding or STATIC).node(self.gathers[fault - 1]))
        return outputs

    def _enqueue(self) -> None:
        self._commands.start(self.inputs.mirror, self.outputs.mirror, self.flush)
        self._running = True

    def _wait(self) -> int:
        """Returns the fault, and clears it."""
        if not self._running:
            return 0
        self._commands.wait()
        fault = int(self.outputs.arrays()[0][0])
        if fault:
            self.context.driver.clear(self.outputs.memory, 4)
        self._running = False
        return fault

    def _profile(self) -> list[Timing]:
        backend = self.context.device.backend
        sending, *seconds, fetching = self._commands.profile(self.inputs.mirror, self.outputs.mirror)
        self._running = True
        timings = [Timing("", "Copy", "to the device", backend, (), 0, sending)]
        for span in self.spans:
            if any("IMAGE" in call.kernel.variant.defines for call in self.calls[span.start : span.end]):
                span = span._replace(description=f"{span.description} (image)")
            timings.append(span.timing(backend, sum(seconds[span.start : span.end]), self._binding or STATIC))
        return [*timings, Timing("", "Copy", "to the host", backend, (), 0, fetching)]

    def _tune_flushing(self, binding: Binding) -> None:
        """Choose how often to flush the queue, by timing whole runs on whatever the inputs' memory holds."""

        def seconds(flush: int) -> float:
            self.flush, start = flush, time.perf_counter()
            self._enqueue()
            self._wait()
            return time.perf_counter() - start

        def measure() -> list[float]:
            rounds = [[seconds(flush) for flush in options] for _ in range(_FLUSH_TRIALS)]
            return [min(column) for column in zip(*rounds, strict=True)]

        options = [flush for flush in self.context.driver.flushes if flush < len(self.calls)]
        if len(options) > 1 and self.context.tuning != "none" and self.context.device.kind != "cpu":
            work = sum(flops(binding.node(node)) for span in self.spans for node in span.nodes)
            choices = self.context.choices
            self.flush = choices.best(self.context.key(f"flush {len(self.calls)} {work}"), options, measure)
            choices.save()
