"""Calls as dispatches with their bind groups.

A command buffer runs only once, and recording one takes about as long as a small network runs. So while sizes stay
the same, the next run is recorded as the device works on this one.
"""

from __future__ import annotations

import weakref
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mnnconv.runtime.gpu.device import Device
from mnnconv.runtime.gpu.driver import ALIGNMENT, Call
from mnnconv.runtime.gpu.webgpu.ahead import RunAhead
from mnnconv.runtime.gpu.webgpu.compiler import Compiler
from mnnconv.runtime.gpu.webgpu.loops import LoopWatch
from mnnconv.runtime.gpu.webgpu.memory import Buffer, Staging
from mnnconv.runtime.gpu.webgpu.native import address, ffi, lib, wgpu
from mnnconv.runtime.gpu.webgpu.parameters import Parameters
from mnnconv.runtime.gpu.webgpu.passes import Pass, Stopwatch
from mnnconv.runtime.gpu.webgpu.queue import Queue, Step
from mnnconv.runtime.gpu.wgsl.module import CUT_SHORT, Shader

# A run that was not recorded ahead is submitted in parts of this many dispatches, so that the device starts early.
_PART = 32
# Recording ahead starts once so many runs in a row have had the same sizes, since a wrong guess costs time.
_STREAK = 3


class Dispatches:
    def __init__(
        self, device: Device, queue: Queue, compiler: Compiler, stopwatch: Stopwatch, calls: Sequence[Call]
    ) -> None:
        self._device, self._queue, self._stopwatch, self._calls = device, queue, stopwatch, calls
        shaders = [compiler.shader(call) for call in calls]
        self._pipelines = [compiler.pipeline(shader) for shader in shaders]
        self._parameters = Parameters(calls, shaders)
        size = max(self._parameters.words.nbytes, ALIGNMENT)
        self._uniforms = Buffer(queue.buffer(size, wgpu.BufferUsage.UNIFORM | wgpu.BufferUsage.COPY_DST), size)
        self._watch = LoopWatch(queue) if device.cuts_loops else None
        self._bind_groups = [self._bind_group(index, shader) for index, shader in enumerate(shaders)]
        self._table = np.zeros((len(calls), 5), np.uint64)  # as `record` takes it
        self._table[:, 0] = [address(pipeline.handle) for pipeline in self._pipelines]
        self._table[:, 1] = [address(group) for group in self._bind_groups]
        self._last_sizes: object = None
        self._parameters_sent = False
        self._streak = 0
        self._ahead = RunAhead(queue, self._uniforms)
        weakref.finalize(self, self._ahead.close).atexit = False
        self._outputs: Staging | None = None
        if not self._parameters.late:
            self._send_parameters()

    def _bind_group(self, index: int, shader: Shader) -> Any:
        start = self._parameters.starts[index]
        listed = [{"binding": 0, "buffer": self._uniforms.handle, "offset": start, "size": shader.size}]
        buffers = {**self._calls[index].arguments, CUT_SHORT: self._watch and self._watch.flag}
        for number, binding in enumerate(shader.bindings, 1):
            buffer = buffers[binding.name]
            assert isinstance(buffer, Buffer)
            listed.append({"binding": number, "buffer": buffer.handle, "size": buffer.size})
        listed += [{"binding": len(listed), "buffer": fence, "size": ALIGNMENT} for fence in self._queue.fences]
        entries = ffi.new("WGPUBindGroupEntry[]", listed)
        fields = {"layout": self._pipelines[index].layout, "entryCount": len(listed), "entries": entries}
        descriptor = ffi.new("WGPUBindGroupDescriptor *", fields)
        return self._queue.owned(lib.wgpuDeviceCreateBindGroup(self._queue.device, descriptor), "BindGroup")

    def _send_parameters(self) -> None:
        self._table[:, 2:] = self._parameters.grids(self._device.most_groups)
        self._queue.write(self._uniforms.handle, self._parameters.words)
        self._parameters_sent = True

    def bind(self, registers: array[int]) -> None:
        if self._parameters.late:
            self._parameters.bind(registers)
            self._send_parameters()

    def launch(self) -> None:
        self._queue.submit(self._queue.encode([_pass(self._table)]))

    def seconds(self, repeats: int) -> float:
        """Recording is left out, since a run hides it."""
        return self._stopwatch.run([_pass(np.tile(self._table, (repeats, 1)))])[0] / repeats

    def start(self, inputs: Any, outputs: Any, flush: int) -> None:
        sizes, ahead = (self._table.tobytes(), inputs.length, outputs.length), self._ahead
        self._streak = self._streak + 1 if sizes == self._last_sizes else 1
        self._last_sizes, self._outputs = sizes, outputs
        if ahead.command_buffer and ahead.sizes != sizes:
            self._parameters_sent = False  # first, in case this is interrupted
            ahead.discard()
        if not self._parameters_sent:
            self._send_parameters()
        if ahead.command_buffer:
            ahead.submit()
        else:
            inputs.unmap()
            outputs.unmap()
            for command_buffer in self._recorded(inputs, outputs, flush or _PART):
                self._queue.submit(command_buffer)
        inputs.map()
        outputs.map()
        if self._streak >= _STREAK:
            ahead.sizes, ahead.mirrors = sizes, (inputs, outputs)
            ahead.command_buffer = self._queue.encode([inputs.copy, _pass(self._table), outputs.copy])

    def _recorded(self, inputs: Staging, outputs: Staging, part: int) -> Iterator[Any]:
        """The command buffers of a run, with `part` dispatches each."""
        starts = range(0, len(self._table), part)
        parts: list[list[Step]] = [[_pass(self._table[at : at + part])] for at in starts] or [[]]
        parts[0].insert(0, inputs.copy)
        parts[-1].append(outputs.copy)
        return map(self._queue.encode, parts)

    def profile(self, inputs: Any, outputs: Any) -> list[float]:
        inputs.unmap()
        outputs.unmap()
        return self._stopwatch.run([inputs.copy, *map(_pass, self._table), outputs.copy])

    def wait(self) -> None:
        if self._outputs:
            self._outputs.view()
        if self._watch:
            self._watch.check()


def _pass(rows: np.ndarray) -> Pass:
    return Pass(rows.tobytes())
