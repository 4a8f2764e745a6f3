"""Squeeze-and-excite in two launches, of which the first may be the depthwise convolution ahead of it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import partial
from typing import Any

from mnnconv.ir import Node, Value, ops
from mnnconv.ir.symbolic import ceil_div, hint, round_up
from mnnconv.passes.operands import RESHAPES
from mnnconv.runtime.gpu import gemm, vec4
from mnnconv.runtime.gpu.builder import Builder
from mnnconv.runtime.gpu.depthwise import Depthwise, is_depthwise, name_of
from mnnconv.runtime.gpu.epilogue import Epilogue, layer_step
from mnnconv.runtime.gpu.formula import is_activation
from mnnconv.runtime.gpu.script import Script
from mnnconv.runtime.gpu.windows import image
from mnnconv.runtime.planning.dataflow import Dataflow, Step
from mnnconv.runtime.planning.fusion import FusedOp, fuse_epilogue
from mnnconv.runtime.planning.layout import padded
from mnnconv.runtime.planning.view import View

CHUNK = 8  # as in squeeze.cl
MAX_HIDDEN = 1024  # every work-group sums all parts of the hidden layer
_GROUPS = (256, 128, 64, 32, 16, 8, 4, 2, 1)
_TRIED_GROUPS = {"none": 1, "fast": 2, "wide": 3}


@dataclass(frozen=True)
class _Block:
    """`gated` is x * gate(hidden(mean(x))). `channels` is an axis of `x`."""

    nodes: list[Node]
    x: Value
    channels: int
    hidden: FusedOp
    gate: FusedOp
    gated: FusedOp


def match(flow: Dataflow, node: Node) -> Step[Builder] | None:
    if is_depthwise(node):
        ahead = fuse_epilogue(flow, node, channels=1)
        readers = flow.readers[ahead.output]
        private = len(readers) == 2 and ahead.output not in flow.results and is_activation(ahead.function)
        block = _block(flow, readers[0]) if private else None
        if not block or block.channels != 1:
            return None
    elif block := _block(flow, node):
        ahead = None
    else:
        return None
    step = layer_step(block.gated, partial(_emit, ahead, block))
    return Step([*(ahead.nodes if ahead else ()), *block.nodes], step.emit)


def _block(flow: Dataflow, mean: Node) -> _Block | None:
    x = mean.inputs[0]
    if not (isinstance(mean.op, ops.Reduce) and mean.op.kind == "mean" and x.rank in (3, 4)):
        return None
    kept = [axis for axis in range(x.rank) if axis not in mean.op.axes]
    if kept not in ([0, 1], [0, x.rank - 1]) or x.type.sizes[0] > gemm.MAX_ENTRIES:
        return None
    nodes, layers, width = [mean], list[FusedOp](), x.type.sizes[kept[1]]
    while (reader := flow.sole_reader(nodes[-1].output)) and reader.inputs[0] is nodes[-1].output:
        if isinstance(reader.op, RESHAPES):
            nodes.append(reader)
        elif len(layers) < 2 and _is_dense(reader, width):
            layers.append(fuse_epilogue(flow, reader))
            nodes += layers[-1].nodes
            width = reader.inputs[1].type.sizes[0]
        else:
            break
    gate, gate_shape = nodes[-1].output, tuple(n if axis in kept else 1 for axis, n in enumerate(x.shape))
    if len(layers) < 2 or not reader or reader.op != ops.Binary("mul") or set(reader.inputs) != {x, gate}:
        return None
    plain = all(is_activation(layer.function) for layer in layers)
    if not plain or gate.shape != gate_shape or layers[0].node.inputs[1].type.sizes[0] > MAX_HIDDEN:
        return None
    gated = fuse_epilogue(flow, reader, kept[1], residual=True)
    return _Block(nodes + gated.nodes, x, kept[1], layers[0], layers[1], gated)


def _is_dense(node: Node, width: int) -> bool:
    """Whether a node is a dense layer over rows of `width` neighbouring elements."""
    if isinstance(node.op, ops.Conv):
        spatial = (*node.inputs[0].shape[2:], *node.inputs[1].shape[2:], *node.output.shape[2:])
        return node.op.groups == 1 and node.inputs[1].shape[1] == width and set(spatial) == {1} and _unpadded(node.op)
    return isinstance(node.op, ops.Dense) and node.inputs[1].shape[1] == width


def _unpadded(op: ops.Conv) -> bool:
    return isinstance(op.pads, str) or not any(map(any, op.pads))


def _emit(ahead: FusedOp | None, block: _Block, gated: FusedOp, b: Builder) -> str:
    depthwise = _depthwise(b, ahead) if ahead else None
    x = vec4.rows(b, image(b[block.x].move(block.channels, -1)))
    y = image(b.vec4_output(gated.output, block.channels))
    first = _in_vec4s(b, b[block.hidden.node.inputs[1]].transpose((0, 1)))
    second = vec4.copied(b, b[block.gate.node.inputs[1]].transpose((1, 0)), y.dtype)
    (images, lines, width, channels), hidden = x.shape, first.shape[1]
    reading = {"channels": channels, "pixels": lines * width, "x": x, "x_pitch": x.pitch}
    exciting = Epilogue.of(b, gated, channels=block.channels).for_image(b, y) | reading
    exciting |= _activation(b, "hidden", block.hidden) | _activation(b, "gate", block.gate)

    def emit(script: Script, option: tuple[int, int]) -> None:
        (group, pixels), defines = option, [f"GROUP={option[0]}"]
        chunks = ceil_div(channels, 4 * min(CHUNK, group))
        bands = _bands(script, group, lines * ceil_div(width, pixels), chunks * images)
        parts = View.empty((images, chunks * bands, vec4.padded(hidden)))
        items, squeezing = (bands * group, chunks, images), {"bands": bands, "weights": first, "partial": parts}
        if depthwise:
            fused = [*defines, *depthwise.defines(pixels)]
            script.launch("depthwise.squeezing", items, group, fused, hidden=hidden, **squeezing, **depthwise.arguments)
        else:
            script.launch("excitation.squeeze", items, group, defines, hidden=hidden, **squeezing, **reading)
        bands = _bands(script, group, lines * width, chunks * images)
        layers = {"hidden": hidden, "parts": parts.shape[1], "partial": parts, "weights": second, "bands": bands}
        script.launch("excitation.excite", (bands * group, chunks, images), group, defines, **layers, **exciting)

    device = b.context.device
    groups = [n for n in _GROUPS if n <= device.largest_group and n * vec4.FLOAT_BYTES <= device.local_memory]
    options = [(group, pixels) for group in groups for pixels in (depthwise.pixels if depthwise else (1,))]
    tried = [option for option in options if option[0] in groups[: _TRIED_GROUPS[b.context.tuning]]]
    b.choose(f"excite {x.shape} {hidden} {depthwise and depthwise.problem}", tried, emit, lambda: options)
    return (f"{ahead.describe(name_of(b[ahead.node.inputs[1]]))}, " if ahead else "") + "squeeze and excite"


def _depthwise(b: Builder, layer: FusedOp) -> Depthwise:
    op, (source, weights, bias) = layer.node.op, layer.node.inputs
    assert isinstance(op, ops.Conv)
    x, y = image(b[source].move(1, -1)), image(b.vec4_output(layer.output, 1))
    return Depthwise.of(b, op, x, b[weights], y, Epilogue.of(b, layer, bias, channels=1))


def _in_vec4s(script: Script, w: View) -> View:
    """Weights of [hidden, channels] as squeeze.cl reads them."""
    hidden, channels = w.shape
    vec4s = round_up(ceil_div(channels, 4), CHUNK)
    packed = View.empty((vec4s, hidden, 4), None, script.context.float_dtype)

    def fill(target: Script) -> None:
        rows = padded(target, w, [(0, 0), (0, 4 * vec4s - channels)])
        target.copy(rows.split(1, vec4s, 4).move(1, 0), packed)

    return script.prepare([w], "squeeze", packed, fill)


def _activation(b: Builder, name: str, layer: FusedOp) -> dict[str, Any]:
    arguments = Epilogue.of(b, layer).activation | {"bias": vec4.vector(b, b[layer.node.inputs[2]])}
    return {f"{name}_{key}": value for key, value in arguments.items()}


def _bands(script: Script, group: int, turns: int, slices: int) -> int:
    """Into how many bands to cut the `turns` of each of `slices` chunks. Each band repeats the work on the gate."""
    most, units = ceil_div(hint(turns), max(group // CHUNK, 1)), script.context.device.units
    return min(most, math.ceil(2 * units / hint(slices)))
