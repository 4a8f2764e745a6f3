"""A 3 x 3 depthwise convolution and the pointwise one after it, as one kernel where that is faster."""

from __future__ import annotations

from functools import partial

from mnnconv.ir import Node, ops
from mnnconv.runtime.opencl import convolution, quads, tiles
from mnnconv.runtime.opencl.builder import Builder
from mnnconv.runtime.opencl.epilogue import Epilogue, in_epilogue, layer_step
from mnnconv.runtime.opencl.script import Script
from mnnconv.runtime.opencl.windows import sliding
from mnnconv.runtime.planning.flow import Flow, Step
from mnnconv.runtime.planning.layer import Layer, follow
from mnnconv.runtime.planning.tensor import Tensor

TAPS = 9


def match(flow: Flow, node: Node) -> Step[Builder] | None:
    if not isinstance(node.op, ops.Conv) or node.inputs[1].shape != (node.op.groups, 1, 3, 3):
        return None
    first = follow(flow, node)
    reader = flow.sole_reader(first.output)
    if not (in_epilogue(first.function) and reader and _pointwise(reader) and reader.inputs[0] is first.output):
        return None
    step = layer_step(follow(flow, reader, channels=1, residual=True), partial(_emit, first))
    return Step([*first.nodes, *step.nodes], step.emit)


def _pointwise(node: Node) -> bool:
    op = node.op
    single = isinstance(op, ops.Conv) and op.groups == 1 and op.strides == node.inputs[1].shape[2:] == (1, 1)
    return single and node.output.shape[2:] == node.inputs[0].shape[2:]


def _emit(first: Layer, second: Layer, b: Builder) -> str:
    (source, filters, filter_bias), (_, weights, bias) = first.node.inputs, second.node.inputs
    op, mixing = first.node.op, second.node.op
    assert isinstance(op, ops.Conv)
    assert isinstance(mixing, ops.Conv)
    x, y = quads.readable(b, b[source].move(1, -1)), b.quad_output(second.output, 1)
    between, post = Epilogue.of(b, first, filter_bias, channels=1), Epilogue.of(b, second, bias, channels=1)
    names = {}

    def emit(script: Script, way: str) -> None:
        if way == "apart":
            middle = quads.empty((*y.shape[:-1], x.shape[-1]), y.itemsize)
            convolution.depthwise(script, op, x, b[filters], middle, between)
            names[way] = f", then {convolution.grouped(script, mixing, middle, b[weights], y, post)}"
            return
        window = sliding(op, x, (3, 3)) | {"y_size": y.shape[1:3], "taps": _taps(script, b[filters], b[filter_bias])}
        window |= {f"taps_{name}": value for name, value in between.activation.items()}
        cut = convolution.product(script, x.unsqueeze(0), b[weights], y, post, window)
        names[way] = f" within pointwise {cut}"

    ways = [*["in one kernel"] * tiles.staging(b.shop.device), "apart"]
    return first.describe("depthwise") + names[b.choose(f"depthwise and pointwise {x.shape} {y.shape}", ways, emit)]


def _taps(script: Script, filters: Tensor, bias: Tensor) -> Tensor:
    """A row for each tap, and then the bias."""
    table = quads.empty((TAPS + 1, bias.size), 4)

    def fill(target: Script) -> None:
        target.copy(filters.move(0, -1), table.slice(0, 0, TAPS).split(0, 1, 3, 3))
        target.copy(bias, table.slice(0, TAPS, None))

    return script.prepare([filters, bias], "separable", table, fill)
