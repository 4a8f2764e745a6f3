"""Epilogue fusion: the element-wise nodes after a node, which its kernel applies before it stores a result."""

from __future__ import annotations

from dataclasses import dataclass, field

from mnnconv.ir import F32, Const, Node, Op, Value, ops
from mnnconv.runtime.block_dense import BlockDense
from mnnconv.runtime.planning.dataflow import Dataflow

NO_CLIP = ops.Clip()
_CLIP_NAMES = {ops.RELU: "relu", ops.RELU6: "relu6"}


@dataclass
class FusedOp:
    """output = function(prelu(clip(node + residual) * scale + shift)), where each stage may be absent."""

    nodes: list[Node]
    output: Value
    residual: Value | None = None
    clip: ops.Clip = NO_CLIP
    affine: tuple[Value, ...] = ()
    slope: Value | None = None
    function: str = "identity"
    alpha: float = 0
    stages: list[str] = field(default_factory=list)

    @property
    def node(self) -> Node:
        return self.nodes[0]

    def describe(self, kernel: str) -> str:
        return " + ".join([kernel, *self.stages])


def function_of(op: Op) -> tuple[str, float] | None:
    """The name and the parameter under which the kernels know a function of floats."""
    match op:
        case ops.Unary(kind):
            return kind, 0
        case ops.LeakyRelu(slope):
            return "leaky_relu", slope
        case ops.Elu(alpha):
            return "elu", alpha
    return None


def fuse_epilogue(flow: Dataflow, node: Node, channels: int | None = None, residual: bool = False) -> FusedOp:
    """`node` with the stages that follow it. Those with a parameter per channel are fused only along `channels`."""
    layer = FusedOp([node], node.output)
    if layer.output.dtype != F32:
        return layer

    def take(stage: str) -> Node | None:
        assert reader is not None
        layer.nodes.append(reader)
        layer.stages.append(stage)
        layer.output = reader.output
        return flow.sole_reader(layer.output)

    reader = flow.sole_reader(layer.output)
    if act := getattr(node.op, "act", None):
        layer.clip = act
        layer.stages.append(_clip_name(act))
    else:
        if residual and reader and (after := _after_regrouping(flow, layer, reader)):
            layer.nodes.append(reader)
            layer.output, channels, reader = reader.output, reader.output.rank - 1, after
        if residual and reader and reader.op == ops.Binary("add") and reader.types[0] == layer.output.type:
            (layer.residual,) = (x for x in reader.inputs if x is not layer.output)
            reader = take("add")
        if reader and isinstance(reader.op, ops.Clip):
            layer.clip = reader.op
            reader = take(_clip_name(reader.op))
    if reader and _per_channel(reader, ops.ChannelAffine, channels):
        layer.affine = reader.inputs[1:]
        reader = take("scale")
    if reader and _per_channel(reader, ops.PRelu, channels):
        layer.slope = reader.inputs[1]
        reader = take("prelu")
    if reader and (function := function_of(reader.op)):
        layer.function, layer.alpha = function
        take(layer.function)
    return layer


def fuse_product(flow: Dataflow, node: Node) -> FusedOp:
    """`fuse_epilogue` for a dense layer or a matrix product, whose channels are last."""
    return fuse_epilogue(flow, node, len(node.types[0].shape) - 1, residual=True)


def _after_regrouping(flow: Dataflow, layer: FusedOp, reader: Node) -> Node | None:
    """The addition after `reader`, if that only regroups the rows of a dense layer's result."""
    regroups = isinstance(reader.op, ops.Reshape) and reader.output.shape[-1:] == layer.output.shape[-1:]
    after = flow.sole_reader(reader.output) if regroups and isinstance(layer.node.op, ops.Dense | BlockDense) else None
    return after if after and after.op == ops.Binary("add") else None


def _per_channel(node: Node, kind: type[ops.PerChannel], axis: int | None) -> bool:
    return isinstance(node.op, kind) and node.op.axis == axis and all(isinstance(x, Const) for x in node.inputs[1:])


def _clip_name(clip: ops.Clip) -> str:
    return _CLIP_NAMES.get(clip, "clip")
