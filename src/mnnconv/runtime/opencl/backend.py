"""From a static graph to a program on an OpenCL device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mnnconv.ir import BOOL, Graph, Node, Value
from mnnconv.runtime.opencl import commands, devices, gemm, quads, registry, tuning
from mnnconv.runtime.opencl.builder import Builder
from mnnconv.runtime.opencl.memory import Place
from mnnconv.runtime.opencl.program import FAULT, Block, OpenClProgram, Span
from mnnconv.runtime.opencl.script import Script
from mnnconv.runtime.opencl.workshop import Workshop
from mnnconv.runtime.options import SessionOptions
from mnnconv.runtime.planning.flow import Flow
from mnnconv.runtime.planning.tensor import Tensor

# The product that decides between buffers and images, a pointwise layer of a small network, and the gain that images
# must show, since they are under limits that buffers are not.
_PROBE_ROWS, _PROBE_CHANNELS, _IMAGE_GAIN = 784, 128, 1.1


class OpenClBackend:
    """The plans of one model. They share its programs, its weights on the device and its working memory."""

    name = "opencl"

    def __init__(self, options: SessionOptions) -> None:
        self.device = devices.choose(devices.listed(), options.device)
        with devices.reported(self.device):
            self.shop = Workshop(self.device, options)
            if options.memory == "auto":
                self.shop.images = _prefers_images(self.shop)

    def supports(self, node: Node) -> bool:
        return registry.supports(node)

    def compile(self, graph: Graph) -> OpenClProgram:
        return self.compile_queued(graph, {}, range(len(graph.results)))

    def compile_queued(self, graph: Graph, held: Mapping[int, Place], fetched: Sequence[int]) -> OpenClProgram:
        devices.require_first_process()
        with devices.reported(self.device):
            program = _translate(self.shop, graph, held, fetched)
            program.tune_flushing()
            self.shop.queue.finish()
        self.shop.choices.save()
        return program


def _translate(shop: Workshop, graph: Graph, held: Mapping[int, Place], fetched: Sequence[int]) -> OpenClProgram:
    sent = [i for i in range(len(graph.inputs)) if i not in held]
    order = [*fetched, *(i for i in range(len(graph.results)) if i not in fetched)]
    inputs = Block(shop, [graph.inputs[i].type for i in sent], len(sent))
    outputs = Block(shop, [FAULT, *(graph.results[i].type for i in order)], 1 + len(fetched))
    places = [outputs.places[1 + order.index(i)] for i in range(len(order))]

    flow = Flow(graph)
    b = Builder(shop, flow)
    b.places[b.fault.buffer] = outputs.places[0]
    for i, place in (*held.items(), *zip(sent, inputs.places, strict=True)):
        _bind_input(b, graph.inputs[i], place)
    spans = [Span((), "from bool", len(b.launches))]
    for step in flow.steps(registry.step_from):
        spans.append(Span(step.nodes, step.emit(b), len(b.launches)))
    for y, place in zip(graph.results, places, strict=True):
        _bind_output(b, y, place)
    spans.append(Span((), "copy to the outputs", len(b.launches)))
    return OpenClProgram(shop, commands.link(shop, b.launches, b.places), spans, b.suspects, inputs, outputs, places)


def _plain(b: Builder, value: Value, place: Place) -> Tensor:
    """As NumPy would hold it."""
    tensor = Tensor.empty(value.type.sizes, None, value.dtype.itemsize)
    b.places[tensor.buffer] = place
    return tensor


def _bind_input(b: Builder, x: Value, place: Place) -> None:
    if x.dtype == BOOL:
        b.copy(_plain(b, x, place), b.dense_output(x))
    else:
        b[x] = _plain(b, x, place)


def _bind_output(b: Builder, y: Value, place: Place) -> None:
    """A result that is all of its buffer, as NumPy would hold it, is computed straight into its place."""
    tensor, buffer = b[y], b[y].buffer
    plain = tensor.contiguous and tensor.itemsize == y.dtype.itemsize and not tensor.offset
    if (
        plain
        and buffer.temporary
        and buffer not in b.places
        and buffer.size <= quads.padded(tensor.size) * tensor.itemsize
    ):
        b.places[buffer] = place
    else:
        b.copy(tensor, _plain(b, y, place))


def _prefers_images(shop: Workshop) -> bool:
    device = shop.device
    if not device.largest_image or device.advised_memory or shop.tuning == "none":
        return bool(device.largest_image) and device.advised_memory == "image"

    def seconds(images: bool) -> float:
        shop.images, script = images, Script(shop, {}, "setup")
        x, w, y = (
            quads.empty((rows, _PROBE_CHANNELS), shop.real) for rows in (_PROBE_ROWS, _PROBE_CHANNELS, _PROBE_ROWS)
        )
        gemm.multiply(script, x, w, y)
        return tuning.measure(shop, [script.launches])[0]

    def measure() -> list[float]:
        return [seconds(False), seconds(True) * _IMAGE_GAIN]

    return shop.choices.best(f"memory float{8 * shop.real}", ("buffer", "image"), measure) == "image"
