"""Compiles a graph into a program on a GPU."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from mnnconv import passes
from mnnconv.ir import Graph, Node
from mnnconv.ir.symbolic import estimate
from mnnconv.runtime.binding import STATIC, has_symbols
from mnnconv.runtime.gpu import commands, drivers, gemm, refusals, tuning, vec4
from mnnconv.runtime.gpu.builder import Builder
from mnnconv.runtime.gpu.context import DeviceContext
from mnnconv.runtime.gpu.device import choose
from mnnconv.runtime.gpu.memory import Place
from mnnconv.runtime.gpu.program import FAULT, Block, GpuProgram
from mnnconv.runtime.gpu.registry import REGISTRY
from mnnconv.runtime.gpu.script import Script
from mnnconv.runtime.options import SessionOptions
from mnnconv.runtime.planning.compiler import emit_steps
from mnnconv.runtime.planning.dataflow import Dataflow

# The product that decides between buffers and images, a pointwise layer of a small network, and the gain that images
# must show, since they are under limits that buffers are not.
_PROBE_ROWS, _PROBE_CHANNELS, _IMAGE_GAIN = 784, 128, 1.1


class GpuBackend:
    """The plans of one model. They share its programs, its weights on the device and its working memory."""

    def __init__(self, options: SessionOptions) -> None:
        self.name: str = options.backend
        self.device = choose(drivers.listed(options.backend), options.device)
        self.context = DeviceContext(self.device, options)
        if options.memory == "auto":
            with self.context.reported():
                self.context.images = _prefers_images(self.context)

    def supports(self, node: Node) -> bool:
        return REGISTRY.supports(node)

    def compile(self, graph: Graph) -> GpuProgram:
        return self.compile_queued(graph, {}, range(len(graph.results)))

    def compile_queued(self, graph: Graph, held: Mapping[int, Place], fetched: Sequence[int]) -> GpuProgram:
        with self.context.reported():
            program = refusals.avoiding(self.context, partial(_compile, self.context, graph, held, fetched))
            if not has_symbols(graph):
                program.bind(STATIC)
            self.context.driver.finish()
        self.context.choices.save()
        return program

    def reserve(self, size: int) -> Place:
        with self.context.reported():
            return Place(self.context.allocate(size))

    def send(self, array: np.ndarray, place: Place) -> None:
        if array.size:
            with self.context.reported():
                self.context.driver.write(place.memory, array)

    def fetch(self, place: Place, array: np.ndarray) -> None:
        if array.size:
            with self.context.reported():
                self.context.driver.read(place.memory, array)


def _compile(context: DeviceContext, graph: Graph, held: Mapping[int, Place], fetched: Sequence[int]) -> GpuProgram:
    estimate(sum(math.prod(x.type.sizes) for x in graph.inputs))  # the tuning holds for sizes near these
    sent = [i for i in range(len(graph.inputs)) if i not in held]
    order = [*fetched, *(i for i in range(len(graph.results)) if i not in fetched)]
    inputs = Block(context, [graph.inputs[i].type for i in sent], len(sent), sent=True)
    outputs = Block(context, [FAULT, *(graph.results[i].type for i in order)], 1 + len(fetched), sent=False)
    places = [outputs.places[1 + order.index(i)] for i in range(len(order))]

    sources = {**held, **dict(zip(sent, inputs.places, strict=True))}
    flow = Dataflow(passes.delay_norms(graph))
    b = Builder(context, flow, sources, places)
    b.places[b.fault.buffer] = outputs.places[0]
    spans = b.attributed(emit_steps(flow, REGISTRY, b))
    calls, tables = commands.link(context, b.launches, b.places)
    refusals.try_new_kernels(context, calls)
    context.driver.clear(outputs.memory, 4)  # the fault, which a gather may have set just now
    return GpuProgram(context, calls, tables, spans, b.gathers, inputs, outputs, places)


def _prefers_images(context: DeviceContext) -> bool:
    device = context.device
    if not device.largest_image or device.advised_memory or context.tuning == "none":
        return bool(device.largest_image) and device.advised_memory == "image"

    def seconds(images: bool) -> float:
        context.images, script = images, Script(context, {}, "setup")
        x, w, y = (
            vec4.empty((rows, _PROBE_CHANNELS), context.float_dtype)
            for rows in (_PROBE_ROWS, _PROBE_CHANNELS, _PROBE_ROWS)
        )
        gemm.multiply(script, x, w, y)
        return tuning.measure(context, [script.launches])[0]

    def measure() -> list[float]:
        return [seconds(False), seconds(True) * _IMAGE_GAIN]

    return context.choices.best(f"memory {context.float_dtype}", ("buffer", "image"), measure) == "image"
