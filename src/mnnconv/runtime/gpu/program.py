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
from mnnconv.runtime.gpu.commands import Command, Tables
from mnnconv.runtime.gpu.context import DeviceContext
from mnnconv.runtime.gpu.memory import Place, capacity
from mnnconv.runtime.gpu.opencl.devices import reported, require_first_process
from mnnconv.runtime.gpu.opencl.memory import Memory, aligned
from mnnconv.runtime.gpu.opencl.queue import Event, Queue, bind_kernels
from mnnconv.runtime.planning.compiler import Span, index_error

FAULT = Type(I32, (1,))
# After how many launches the queue may be flushed, where 0 leaves that to the driver. Some wait for it to start.
_FLUSHES, _FLUSH_TRIALS = (0, 8, 32), 5


class Block:
    """Tensors side by side on the device. The first `mirrored` also have a copy on the host, and travel as one."""

    def __init__(self, context: DeviceContext, types: Sequence[Type], mirrored: int) -> None:
        self._types, self._offsets = types[:mirrored], [0]
        for t in types:
            self._offsets.append(self._offsets[-1] + aligned(math.prod(t.sizes) * t.dtype.itemsize))
        whole, travelling = (max(capacity(context.device, self._offsets[i]), 1) for i in (-1, mirrored))
        self.memory = Memory(context.device, max(whole, travelling))
        self.places = [Place(self.memory, offset) for offset in self._offsets[:-1]]
        self._pinned = self._mirror = context.queue.pinned(travelling)
        self._pinned[:] = 0
        self.arrays: list[np.ndarray] = []
        self.send(context.queue).wait()

    def bind(self, binding: Binding) -> None:
        *starts, end = binding(tuple(self._offsets[: len(self._types) + 1]))
        self._mirror = self._pinned[: max(end, 1)]
        spans = zip(self._types, starts, strict=True)
        self.arrays = [np.ndarray(binding(t.shape), t.dtype, self._mirror, start) for t, start in spans]

    def send(self, queue: Queue) -> Event:
        return queue.write(self.memory, self._mirror)

    def fetch(self, queue: Queue) -> Event:
        return queue.read(self.memory, self._mirror)


@dataclass(eq=False)
class GpuProgram:
    """The first tensor of `outputs` is the fault: 0, or which of `gathers`, from 1, met an index out of range."""

    context: DeviceContext
    commands: Sequence[Command]
    tables: Tables
    spans: Sequence[Span]
    gathers: Sequence[Node]
    inputs: Block
    outputs: Block
    places: Sequence[Place]
    flush: int = 0
    _binding: Binding | None = None
    _pending: tuple[Event, ...] = ()  # the transfers of the run in progress

    def run(self, inputs: Sequence[np.ndarray], timings: list[Timing] | None = None) -> list[np.ndarray]:
        self.start(inputs, timings)
        return self.finish()

    def bind(self, binding: Binding) -> None:
        """The first time, this also tunes the flushing, which takes whole runs."""
        require_first_process()
        with reported(self.context.device):
            self._wait()  # for a run that an error elsewhere left behind
            self.inputs.bind(binding)
            self.outputs.bind(binding)
            bind_kernels([command.kernel for command in self.commands], binding.registers)
            writes = [self.context.queue.write(memory, binding(table)) for table, memory in self.tables.items()]
            for write in writes:
                write.wait()
            first, self._binding = self._binding is None, binding
            if first:
                self._tune_flushing(binding)

    def start(self, inputs: Sequence[np.ndarray], timings: list[Timing] | None = None) -> None:
        require_first_process()
        with reported(self.context.device):
            self._wait()  # for a run that an error elsewhere left behind
            for mirror, array in zip(self.inputs.arrays, inputs, strict=True):
                mirror[...] = array
            if timings is None:
                self._enqueue()
            else:
                timings += self._profile()

    def finish(self) -> list[np.ndarray]:
        with reported(self.context.device):
            fault = self._wait()
        if fault:
            raise index_error((self._binding or STATIC).node(self.gathers[fault - 1]))
        return [array.copy() for array in self.outputs.arrays[1:]]

    def _enqueue(self) -> None:
        queue = self.context.queue
        sent = self.inputs.send(queue)
        queue.replay([command.kernel for command in self.commands], self.flush)
        self._pending = sent, self.outputs.fetch(queue)
        queue.flush()

    def _wait(self) -> int:
        """Returns the fault, and clears it."""
        if not self._pending:
            return 0
        self._pending[-1].wait()
        self._pending = ()
        fault = int(self.outputs.arrays[0][0])
        if fault:
            self.context.queue.clear(self.outputs.memory, 4)
        return fault

    def _profile(self) -> list[Timing]:
        queue = self.context.timed_queue
        self.context.queue.finish()
        sent = self.inputs.send(queue)
        events = [queue.launch(command.kernel) for command in self.commands]
        self._pending = sent, self.outputs.fetch(queue)
        queue.finish()
        timings = [Timing("", "Copy", "to the device", "opencl", (), 0, sent.seconds)]
        for span in self.spans:
            if any(command.reads_images for command in self.commands[span.start : span.end]):
                span = span._replace(description=f"{span.description} (image)")
            seconds = sum(event.seconds for event in events[span.start : span.end])
            timings.append(span.timing("opencl", seconds, self._binding or STATIC))
        return [*timings, Timing("", "Copy", "to the host", "opencl", (), 0, self._pending[-1].seconds)]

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

        options = [flush for flush in _FLUSHES if flush < len(self.commands)]
        if len(options) > 1 and self.context.tuning != "none" and self.context.device.kind != "cpu":
            work = sum(flops(binding.node(node)) for span in self.spans for node in span.nodes)
            choices = self.context.choices
            self.flush = choices.best(self.context.key(f"flush {len(self.commands)} {work}"), options, measure)
            choices.save()
