"""The type of an input, from what its node declares or else from the nodes that read it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mnnconv.frontends.tensorflow.nodes import CONDITIONALS, PASS_THROUGH, Node, Ref
from mnnconv.ir import Dims

_COMPARISONS = frozenset({"Equal", "NotEqual", "Less", "LessEqual", "Greater", "GreaterEqual", "IsNan", "IsFinite"})
# The outputs of decoders and audio features, at which graphs are usually cut.
_FIXED: dict[str, tuple[str, Dims]] = {
    "AudioSpectrogram": ("float", (None, None, None)),
    "Mfcc": ("float", (None, None, None)),
    "DecodeWav": ("float", (None, None)),
    "DecodeJpeg": ("uint8", (None, None, None)),
    "DecodePng": ("uint8", (None, None, None)),
    "ResizeBilinear": ("float", (None, None, None, None)),
}
_ARITHMETIC = frozenset({"Add", "AddV2", "Sub", "Mul", "Div", "RealDiv", "Maximum", "Minimum", "GreaterEqual"})
_KEEP_RANK = PASS_THROUGH - {"Switch", "Enter"} | {"Cast", "BiasAdd", "Relu", "Relu6", "Tanh", "Sigmoid", "LogicalNot"}
_TAKE_IMAGES = frozenset({
    "Conv2D", "DepthwiseConv2dNative", "MaxPool", "AvgPool", "FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3",
    "ResizeBilinear", "ResizeNearestNeighbor", "ResizeBicubic", "SpaceToDepth", "DepthToSpace", "LRN", "CropAndResize",
})  # fmt: skip


def declared_dtype(node: Node, output: int) -> str:
    attributes = node.attributes
    for key in ("output_types", "component_types", "Tout"):
        if isinstance(types := attributes.get(key), tuple) and output < len(types):
            return str(types[output])
    if node.op in _COMPARISONS or node.op.startswith("Logical"):
        return "bool"
    if node.op in _FIXED:
        return _FIXED[node.op][0]
    keys = ("dtype", "DstT", "out_type", "output_type", "Tparams", "T")
    return next((str(attributes[key]) for key in keys if key in attributes), "float")


def declared_shape(node: Node, output: int) -> Dims | None:
    attributes = node.attributes
    shapes = [attributes.get("shape")] if node.op.startswith("Placeholder") else []
    for key in ("output_shapes", "_output_shapes"):
        if isinstance(listed := attributes.get(key), tuple):
            shapes += listed[output : output + 1]
    if node.op in _FIXED and output == 0:
        shapes.append(_FIXED[node.op][1])
    valid = (s for s in shapes if isinstance(s, tuple) and all(size is None or isinstance(size, int) for size in s))
    return next(valid, None)


def guessed_shape(ref: Ref, nodes: Mapping[str, Node], readers: Mapping[str, Sequence[Node]]) -> Dims | None:
    """Follows a tensor through ops that keep its rank, to the first that demands one."""
    pending, seen = [(ref, True)], {ref}
    for current, intact in pending:  # intact: it still has the input's channels
        for reader in readers.get(current.node, ()):
            if current not in reader.inputs:
                continue
            others = [_source(other, nodes) for other in reader.inputs if other != current]
            if (shape := _demanded(reader, reader.inputs.index(current), others, nodes, intact)) is not None:
                return shape
            constant = all(other.op == "Const" for other in others)
            pads = reader.op in ("Pad", "PadV2", "MirrorPad")
            keeps = reader.op in _KEEP_RANK or reader.op in _ARITHMETIC or pads
            if keeps and constant and Ref(reader.name) not in seen:
                seen.add(Ref(reader.name))
                pending.append((Ref(reader.name), intact and not pads))
    return None


def _demanded(reader: Node, position: int, others: list[Node], nodes: Mapping[str, Node], intact: bool) -> Dims | None:
    if reader.op == "Switch" and (position == 1 or not others):
        return ()
    if reader.op in _ARITHMETIC and any(_is_noise(other, nodes) for other in others):  # a rate of dropout
        return ()
    if reader.op == "MatMul":
        return (None, None)
    if position > 0:
        return None
    if reader.op in CONDITIONALS:
        return ()
    if reader.op in _TAKE_IMAGES:
        convolves = intact and "Conv" in reader.op and others and others[0].op == "Const"
        kernel: Dims = getattr(others[0].attributes.get("value"), "shape", ()) if convolves else ()
        channels = kernel[2] if len(kernel) == 4 else None
        first = reader.attributes.get("data_format") == "NCHW"
        return (None, channels, None, None) if first else (None, None, None, channels)
    return (None,) * 5 if reader.op == "Conv3D" else None


def _source(ref: Ref, nodes: Mapping[str, Node]) -> Node:
    node = nodes[ref.node]
    return nodes[node.inputs[0].node] if node.op == "Identity" and node.inputs else node


def _is_noise(node: Node, nodes: Mapping[str, Node]) -> bool:
    """`tf.random_uniform` is RandomUniform * (max - min) + min."""
    for _ in range(2):
        if node.op in _ARITHMETIC and node.inputs:
            node = nodes[node.inputs[0].node]
    return node.op == "RandomUniform"
