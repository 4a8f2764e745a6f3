"""A 3 x 3 depthwise convolution and the pointwise one after it, as one kernel where that is faster."""

from __future__ import annotations

from functools import partial

from mnnconv.ir import F32, Node, ops
from mnnconv.runtime.gpu import convolution, depthwise, tiles, vec4
from mnnconv.runtime.gpu.builder import Builder
from mnnconv.runtime.gpu.epilogue import Epilogue, layer_step
from mnnconv.runtime.gpu.formula import is_activation
from mnnconv.runtime.gpu.script import Script
from mnnconv.runtime.gpu.windows import sliding
from mnnconv.runtime.planning.dataflow import Dataflow, Step
from mnnconv.runtime.planning.fusion import FusedOp, fuse_epilogue
from mnnconv.runtime.planning.view import View

TAPS = 9


def match(flow: Dataflow, node: Node) -> Step[Builder] | None:
    if not isinstance(node.op, ops.Conv) or node.inputs[1].shape != (node.op.groups, 1, 3, 3):
        return None
    first = fuse_epilogue(flow, node)
    reader = flow.sole_reader(first.output)
    if not (is_activation(first.function) and reader and _pointwise(reader) and reader.inputs[0] is first.output):
        return None
    step = layer_step(fuse_epilogue(flow, reader, channels=1, residual=True), partial(_emit, first))
    return Step([*first.nodes, *step.nodes], step.emit)


def _pointwise(node: Node) -> bool:
    op = node.op
    single = isinstance(op, ops.Conv) and op.groups == 1 and op.strides == node.inputs[1].shape[2:] == (1, 1)
    return single and node.output.shape[2:] == node.inputs[0].shape[2:]


def _emit(first: FusedOp, second: FusedOp, b: Builder) -> str:
    (source, filters, filter_bias), (_, weights, bias) = first.node.inputs, second.node.inputs
    op, mixing = first.node.op, second.node.op
    assert isinstance(op, ops.Conv)
    assert isinstance(mixing, ops.Conv)
    x, y = vec4.readable(b, b[source].move(1, -1)), b.vec4_output(second.output, 1)
    between, post = Epilogue.of(b, first, filter_bias, channels=1), Epilogue.of(b, second, bias, channels=1)
    names = {}

    def emit(script: Script, way: str) -> None:
        if way == "in two kernels":
            middle = vec4.empty((*y.shape[:-1], x.shape[-1]), y.dtype)
            depthwise.convolve(script, op, x, b[filters], middle, between)
            names[way] = f", then {convolution.grouped(script, mixing, middle, b[weights], y, post)}"
            return
        window = sliding(op, x, (3, 3)) | {"y_size": y.shape[1:3], "taps": _taps(script, b[filters], b[filter_bias])}
        window |= {f"taps_{name}": value for name, value in between.activation.items()}
        tiling = convolution.product(script, x.unsqueeze(0), b[weights], y, post, window)
        names[way] = f" within pointwise {tiling}"

    ways = ["in one kernel", "in two kernels"] if tiles.staging(b.context.device) else ["in two kernels"]
    return first.describe("depthwise") + names[b.choose(f"depthwise and pointwise {x.shape} {y.shape}", ways, emit)]


def _taps(script: Script, filters: View, bias: View) -> View:
    """A row for each tap, and then the bias."""
    table = vec4.empty((TAPS + 1, bias.size), F32)

    def fill(target: Script) -> None:
        target.copy(filters.move(0, -1), table.slice(0, 0, TAPS).split(0, 1, 3, 3))
        target.copy(bias, table.slice(0, TAPS, None))

    return script.prepare([filters, bias], "separable", table, fill)
