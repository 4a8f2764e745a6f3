"""The layers of an exported PyTorch module: their operands, and the batch norms that fold into them."""

from __future__ import annotations

import operator
from typing import NamedTuple

import torch
from torch import fx
from torch.nn.utils.fusion import fuse_conv_bn_weights

aten = torch.ops.aten


class Operands(NamedTuple):
    """The positions of an op's input and of its weights, and the axis of the weights that gets the scales."""

    input: int
    weights: int
    axis: int


_WITH_BIAS = (aten.conv1d, aten.conv2d, aten.linear)
_OPERANDS = {
    **dict.fromkeys((*_WITH_BIAS, aten.convolution), Operands(0, 1, 0)),
    **dict.fromkeys((aten.matmul, aten.mm), Operands(0, 1, 1)),
    aten.addmm: Operands(1, 2, 1),
    aten.embedding: Operands(1, 0, 0),
}


def _op(node: fx.Node) -> object:
    return getattr(node.target, "overloadpacket", None)


def stored(module: fx.GraphModule, node: object) -> torch.Tensor | None:
    """The parameter or the buffer that a node stands for."""
    if not isinstance(node, fx.Node) or node.op != "get_attr":
        return None
    return operator.attrgetter(node.target)(module)


def operands(module: fx.GraphModule, node: fx.Node) -> Operands | None:
    """None unless the node is a layer that reads its weights straight from the module."""
    found = _OPERANDS.get(_op(node))
    if found is None or (weights := stored(module, node.args[found.weights])) is None:
        return None
    return found if weights.dtype == torch.float32 and (not found.axis or weights.ndim == 2) else None


def layer_behind(module: fx.GraphModule, node: fx.Node) -> tuple[fx.Node, Operands] | None:
    """The nearest layer from whose result, and from stored tensors alone, `node` is computed."""
    while not (found := operands(module, node)):
        tensors = [x for x in node.all_input_nodes if x.op != "get_attr" and torch.is_tensor(x.meta.get("val"))]
        if len(tensors) != 1:
            return None
        (node,) = tensors
    return node, found


def fold_batch_norms(module: fx.GraphModule) -> dict[str, fx.Node]:
    """Fold each into the layer before it, as a file has it. Gives the layer that now stands for each norm's name."""
    folded = {}
    for norm in module.graph.find_nodes(op="call_function", target=aten.batch_norm.default):
        layer, *vectors, _, _, epsilon, _ = norm.args
        if _op(layer) not in _WITH_BIAS or not operands(module, layer) or len(layer.users) > 1:
            continue
        weights, bias = layer.args[1], layer.args[2] if len(layer.args) > 2 else None
        if len(weights.users) > 1 or (_op(layer) is aten.linear and layer.meta["val"].ndim > 2):
            continue
        if any(x is not None and stored(module, x) is None for x in (bias, *vectors)):
            continue
        gamma, beta, mean, variance = (stored(module, x) for x in vectors)
        fused = fuse_conv_bn_weights(
            stored(module, weights), stored(module, bias), mean, variance, epsilon, gamma, beta
        )
        owner, _, name = weights.target.rpartition(".")
        setattr(module.get_submodule(owner), name, fused[0])
        module.get_submodule(owner).register_parameter(f"{name}_bias", fused[1])
        with module.graph.inserting_before(layer):
            layer.args = (*layer.args[:2], module.graph.get_attr(f"{weights.target}_bias"), *layer.args[3:])
        folded[norm.name] = layer
        norm.replace_all_uses_with(layer)
        module.graph.erase_node(norm)
    module.recompile()
    return folded
