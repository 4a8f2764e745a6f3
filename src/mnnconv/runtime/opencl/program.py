"""Running a compiled graph: one copy to the device, the launches, one copy back, and one wait."""

from __future__ import annotations

import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mnnconv.ir import I32, Node, ShapeError, Type
from mnnconv.kernels import _opencl
from mnnconv.runtime.backend import Timing, flops
from mnnconv.runtime.opencl.commands import Command
from mnnconv.runtime.opencl.devices import cl, reported, require_first_process
from mnnconv.runtime.opencl.memory import Memory, Place, aligned, pinned
from mnnconv.runtime.opencl.workshop import Workshop

FAULT = Type(I32, (1,))
# After how many launches the queue may be flushed, where 0 leaves that to the driver. Some wait for it to start.
_FLUSHES, _FLUSH_TRIALS = (0, 8, 32), 5


class Block:
    """Tensors side by side on the device. The first `mirrored` also have a copy on the host, and travel as one."""

    def __init__(self, shop: Workshop, types: Sequence[Type], mirrored: int) -> None:
        sizes = [(t.size or 0) * t.dtype.itemsize for t in types]
        offsets = [0, *np.cumsum([aligned(size) for size in sizes], dtype=int).tolist()]
        self.memory = Memory(shop.device, max(offsets[-1], 1))
        self.places = [Place(self.memory, offset) for offset in offsets[:-1]]
        self.mirror = pinned(shop.device, shop.queue, max(offsets[mirrored], 1))
        self.mirror[:] = 0
        spans = zip(types[:mirrored], offsets, sizes, strict=False)
        self.arrays = [self.mirror[start : start + size].view(t.dtype).reshape(t.sizes) for t, start, size in spans]
        self.send(shop.queue).wait()

    def send(self, queue: Any) -> Any:
        return cl.enqueue_copy(queue, self.memory.buffer, self.mirror, is_blocking=False)

    def fetch(self, queue: Any) -> Any:
        return cl.enqueue_copy(queue, self.mirror, self.memory.buffer, is_blocking=False)


@dataclass(frozen=True, slots=True)
class Span:
    """A step's nodes, how it runs, and where its commands end."""

    nodes: Sequence[Node]
    description: str
    end: int


@dataclass(eq=False)
class OpenClProgram:
    """The first tensor of `outputs` is the fault: 0, or which of `suspects`, from 1, met an index out of range."""

    shop: Workshop
    commands: Sequence[Command]
    spans: Sequence[Span]
    suspects: Sequence[Node]
    inputs: Block
    outputs: Block
    places: Sequence[Place]
    flush: int = 0
    _pending: tuple[Any, ...] = ()  # pyopencl waits for a transfer when its event is dropped

    def run(self, inputs: Sequence[np.ndarray], timings: list[Timing] | None = None) -> list[np.ndarray]:
        self.start(inputs, timings)
        return self.finish()

    def start(self, inputs: Sequence[np.ndarray], timings: list[Timing] | None = None) -> None:
        require_first_process()
        with reported(self.shop.device):
            self._wait()  # for a run that an error elsewhere left behind
            for mirror, array in zip(self.inputs.arrays, inputs, strict=True):
                mirror[...] = array
            if timings is None:
                self._enqueue()
            else:
                timings += self._profile()

    def finish(self) -> list[np.ndarray]:
        with reported(self.shop.device):
            fault = self._wait()
        if fault:
            node = self.suspects[fault - 1]
            raise ShapeError(f"node {node.name!r}: an index is out of range for {node.inputs[0].type}")
        return [array.copy() for array in self.outputs.arrays[1:]]

    def _enqueue(self) -> None:
        queue = self.shop.queue
        sent = self.inputs.send(queue)
        _opencl.replay([command.kernel for command in self.commands], queue.int_ptr, self.flush)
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
            cl.enqueue_fill_buffer(self.shop.queue, self.outputs.memory.buffer, bytes(4), 0, 4)
        return fault

    def _profile(self) -> list[Timing]:
        """Steps that only make views are left out."""
        queue = self.shop.timed_queue
        self.shop.queue.finish()
        sent = self.inputs.send(queue)
        events = [command.enqueue(queue) for command in self.commands]
        self._pending = sent, self.outputs.fetch(queue)
        queue.finish()
        timings, start = [Timing("", "Copy", "to the device", "opencl", (), 0, _seconds_of(sent))], 0
        for span in self.spans:
            if span.end > start:
                nodes, seconds = span.nodes, sum(map(_seconds_of, events[start : span.end]))
                name, op = (nodes[0].name, type(nodes[0].op).__name__) if nodes else ("", "Copy")
                images = any(command.reads_images for command in self.commands[start : span.end])
                kernel, shape = span.description + " (image)" * images, nodes[-1].types[0].sizes if nodes else ()
                timings.append(Timing(name, op, kernel, "opencl", shape, sum(map(flops, nodes)), seconds))
            start = span.end
        return [*timings, Timing("", "Copy", "to the host", "opencl", (), 0, _seconds_of(self._pending[-1]))]

    def tune_flushing(self) -> None:
        """By the clock, on whatever the inputs' memory holds."""

        def seconds(flush: int) -> float:
            self.flush, start = flush, time.perf_counter()
            self._enqueue()
            self._wait()
            return time.perf_counter() - start

        def measure() -> list[float]:
            rounds = [[seconds(flush) for flush in options] for _ in range(_FLUSH_TRIALS)]
            return [min(column) for column in zip(*rounds, strict=True)]

        options = [flush for flush in _FLUSHES if flush < len(self.commands)]
        if len(options) > 1 and self.shop.tuning != "none" and self.shop.device.kind != "cpu":
            work = sum(flops(node) for span in self.spans for node in span.nodes)
            self.flush = self.shop.choices.best(self.shop.key(f"flush {len(self.commands)} {work}"), options, measure)


def _seconds_of(event: Any) -> float:
    return (event.profile.end - event.profile.start) * 1e-9
