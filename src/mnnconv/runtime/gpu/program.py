"""Running a compiled graph: one copy to the device, the launches, one copy back, and one wait."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mnnconv.ir import I32, Node, Type
from mnnconv.runtime.backend import Timing, flops
from mnnconv.runtime.gpu.commands import Command
from mnnconv.runtime.gpu.context import DeviceContext
from mnnconv.runtime.gpu.memory import Place
from mnnconv.runtime.gpu.opencl.devices import reported, require_first_process
from mnnconv.runtime.gpu.opencl.memory import Memory, aligned
from mnnconv.runtime.gpu.opencl.queue import Event, Queue
from mnnconv.runtime.planning.compiler import Span, index_error

FAULT = Type(I32, (1,))
# After how many launches the queue may be flushed, where 0 leaves that to the driver. Some wait for it to start.
_FLUSHES, _FLUSH_TRIALS = (0, 8, 32), 5


class Block:
    """Tensors side by side on the device. The first `mirrored` also have a copy on the host, and travel as one."""

    def __init__(self, context: DeviceContext, types: Sequence[Type], mirrored: int) -> None:
        sizes = [(t.size or 0) * t.dtype.itemsize for t in types]
        offsets = [0, *np.cumsum([aligned(size) for size in sizes], dtype=int).tolist()]
        self.memory = Memory(context.device, max(offsets[-1], 1))
        self.places = [Place(self.memory, offset) for offset in offsets[:-1]]
        self.mirror = context.queue.pinned(max(offsets[mirrored], 1))
        self.mirror[:] = 0
        spans = zip(types[:mirrored], offsets, sizes, strict=False)
        self.arrays = [self.mirror[start : start + size].view(t.dtype).reshape(t.sizes) for t, start, size in spans]
        self.send(context.queue).wait()

    def send(self, queue: Queue) -> Event:
        return queue.write(self.memory, self.mirror)

    def fetch(self, queue: Queue) -> Event:
        return queue.read(self.memory, self.mirror)


@dataclass(eq=False)
class GpuProgram:
    """The first tensor of `outputs` is the fault: 0, or which of `gathers`, from 1, met an index out of range."""

    context: DeviceContext
    commands: Sequence[Command]
    spans: Sequence[Span]
    gathers: Sequence[Node]
    inputs: Block
    outputs: Block
    places: Sequence[Place]
    flush: int = 0
    _pending: tuple[Event, ...] = ()  # the transfers of the run in progress

    def run(self, inputs: Sequence[np.ndarray], timings: list[Timing] | None = None) -> list[np.ndarray]:
        self.start(inputs, timings)
        return self.finish()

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
            raise index_error(self.gathers[fault - 1])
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
            timings.append(span.timing("opencl", sum(event.seconds for event in events[span.start : span.end])))
        return [*timings, Timing("", "Copy", "to the host", "opencl", (), 0, self._pending[-1].seconds)]

    def tune_flushing(self) -> None:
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
            work = sum(flops(node) for span in self.spans for node in span.nodes)
            self.flush = self.context.choices.best(
                self.context.key(f"flush {len(self.commands)} {work}"), options, measure
            )
