"""Building the pipeline of each shader. wgpu keeps none on disk, but the drivers do."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

from mnnconv.errors import UnsupportedError
from mnnconv.runtime.cpu.machine import usable_cores
from mnnconv.runtime.gpu.cache import Cache
from mnnconv.runtime.gpu.device import Device
from mnnconv.runtime.gpu.driver import Call, Kernel, Refusal, build_failure, local_memory_refusal
from mnnconv.runtime.gpu.webgpu import shaders
from mnnconv.runtime.gpu.webgpu.native import DriverError, ffi, lib, string, wgpu
from mnnconv.runtime.gpu.webgpu.queue import Queue
from mnnconv.runtime.gpu.wgsl.module import Shader

log = logging.getLogger(__name__)

_NO_CHECKS = 0
_ENTRY_POINT = ffi.from_buffer(b"main")


class Pipeline(NamedTuple):
    handle: Any
    layout: Any  # of its bind group


class Compiler:
    def __init__(self, device: Device, queue: Queue, cache: Cache) -> None:
        self._device, self._queue, self._cache = device, queue, cache
        self._pipelines: dict[str, Pipeline | Refusal] = {}  # or why there is none, by the shader's source

    def shader(self, call: Call) -> Shader:
        """wgpu lets a buffer that a dispatch writes be bound again only as writable."""
        shader = shaders.assemble(*call.kernel, frozenset(), self._device, call.stated, self._cache)
        buffers = call.arguments
        written = [buffers.get(name) for name, writable in shader.bindings if writable]
        aliased = frozenset(name for name, writable in shader.bindings if not writable and buffers[name] in written)
        return shaders.assemble(*call.kernel, aliased, self._device, call.stated, self._cache) if aliased else shader

    def pipeline(self, shader: Shader) -> Pipeline:
        """That of a shader which is loaded."""
        pipeline = self._pipelines[shader.source]
        assert isinstance(pipeline, Pipeline)
        return pipeline

    def load(self, calls: Sequence[Call]) -> dict[Kernel, Refusal]:
        """Make pipelines ready, several at once where threads may. Gives the kernels that cannot run."""
        refused, needed = {}, []
        for call in calls:
            try:
                needed.append((call.kernel, self.shader(call)))
            except UnsupportedError as error:
                refused[call.kernel] = Refusal(str(error))
        missing = {shader.source: (kernel, shader) for kernel, shader in needed if shader.source not in self._pipelines}
        with ThreadPoolExecutor(usable_cores()) as threads:
            each = map if self._queue.lock else threads.map
            self._pipelines.update(zip(missing, each(lambda job: self._attempt(*job), missing.values()), strict=True))
        outcomes = ((kernel, self._pipelines[shader.source]) for kernel, shader in needed)
        return refused | {kernel: outcome for kernel, outcome in outcomes if isinstance(outcome, Refusal)}

    def _attempt(self, kernel: Kernel, shader: Shader) -> Pipeline | Refusal:
        if refusal := local_memory_refusal(self._device, kernel, shader.local_memory):
            return refusal
        log.info("Compiling kernels for %s", self._device.name)
        try:
            return self._built(shader)
        except DriverError as error:
            return build_failure(self._device.name, str(kernel), error.args[0])

    def _built(self, shader: Shader) -> Pipeline:
        device, layout = self._queue.device, self._layout(shader)
        layouts = ffi.new("WGPUBindGroupLayout[]", [layout])
        descriptor = ffi.new("WGPUPipelineLayoutDescriptor *", {"bindGroupLayoutCount": 1, "bindGroupLayouts": layouts})
        whole = self._queue.owned(lib.wgpuDeviceCreatePipelineLayout(device, descriptor), "PipelineLayout")
        module = self._module(shader.source)
        compute = {"module": module, "entryPoint": string(_ENTRY_POINT)}
        descriptor = ffi.new("WGPUComputePipelineDescriptor *", {"layout": whole, "compute": compute})
        return Pipeline(
            self._queue.owned(lib.wgpuDeviceCreateComputePipeline(device, descriptor), "ComputePipeline"), layout
        )

    def _module(self, source: str) -> Any:
        """The kernels stay in bounds and their loops end, so wgpu is told to add no checks for either."""
        code = ffi.from_buffer(source.encode())
        wgsl = ffi.new("WGPUShaderSourceWGSL *", {"chain": {"sType": lib.WGPUSType_ShaderSourceWGSL}})
        wgsl.code = string(code)
        descriptor = ffi.new("WGPUShaderModuleDescriptor *", {"nextInChain": ffi.addressof(wgsl.chain)})
        module = lib.wgpuDeviceCreateShaderModuleTrusted(self._queue.device, descriptor, _NO_CHECKS)
        return self._queue.owned(module, "ShaderModule")

    def _layout(self, shader: Shader) -> Any:
        written = [binding.writable for binding in shader.bindings] + [True] * len(self._queue.fences)
        entries = ffi.new("WGPUBindGroupLayoutEntry[]", 1 + len(written))
        for index, entry in enumerate(entries):
            entry.binding, entry.visibility = index, wgpu.ShaderStage.COMPUTE
        entries[0].buffer.type, entries[0].buffer.minBindingSize = lib.WGPUBufferBindingType_Uniform, shader.size
        kinds = {True: lib.WGPUBufferBindingType_Storage, False: lib.WGPUBufferBindingType_ReadOnlyStorage}
        for index, writable in enumerate(written, 1):
            entries[index].buffer.type = kinds[writable]
        descriptor = ffi.new("WGPUBindGroupLayoutDescriptor *", {"entryCount": len(entries), "entries": entries})
        return self._queue.owned(lib.wgpuDeviceCreateBindGroupLayout(self._queue.device, descriptor), "BindGroupLayout")
