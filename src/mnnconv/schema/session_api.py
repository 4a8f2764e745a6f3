"""Whether stock's Session API can run a file. It settles every shape before it sees the values of the inputs."""

from __future__ import annotations

from collections import Counter
from contextlib import suppress

from mnnconv.ir import Graph, Node, ShapeError, Type, ops, specialize
from mnnconv.schema import tables as t

_MODULE_ONLY = {
    "If": "a conditional",
    "While": "a loop",
    "Where": "the positions of non-zero elements",
    "NonMaxSuppressionV2": "non-maximum suppression",
    "Unique": "unique elements",
    "Segment": "a segment reduction",
    "MoE": "a mixture of experts",
}

#: The inputs whose values an op needs in order to know its output's shape, or which elements to move.
_SHAPING = {
    **dict.fromkeys(["Fill", "RandomNormal", "RandomUniform", "TensorArray"], (0,)),
    **dict.fromkeys(["BroadcastTo", "Col2Im", "CumSum", "ExpandDims", "Interp", "Interp3D", "OneHot", "Padding"], (1,)),
    **dict.fromkeys(["Reduction", "Reshape", "Reverse", "ReverseSequence", "Slice", "Squeeze", "Stft", "Tile"], (1,)),
    **dict.fromkeys(["Transpose", "Unsqueeze", "TensorArrayRead", "TensorArrayWrite", "TensorArrayGather"], (1,)),
    **dict.fromkeys(["TensorArrayScatter", "TensorArrayInsert", "TensorArrayErase"], (1,)),
    **dict.fromkeys(["CosineSimilarity", "GatherV2", "GridSample", "LinSpace", "ScatterNd", "TensorArraySplit"], (2,)),
    **dict.fromkeys(["BatchToSpaceND", "SliceTf", "SpaceToBatchND", "TopKV2"], (1, 2)),
    "CropAndResize": (3,),
    "Range": (0, 1, 2),
    "SetDiff1D": (0, 1),
    "StridedSlice": (1, 2, 3, 4),
}
READ_ONLY_SHAPES = frozenset({"Shape", "Size", "Rank", "ZerosLike", "PriorBox"})


def module_reasons(net: t.Net) -> tuple[str, ...]:
    """Each reason once, with the first op that has it; none if the Session API will do."""
    varying: set[int] = set()  # the tensors that depend on the values of an input
    padded = _padded(net)
    reasons: dict[str, str] = {}
    for op in net.oplists:
        shaping = _SHAPING.get(op.type, ())
        if isinstance(op.main, t.Convolution2D) and op.main.common and op.main.common.hasOutputShape:
            shaping = (len(op.inputIndexes) - 1,)
        filled = op.type == "NonMaxSuppressionV2" and padded.issuperset(op.outputIndexes)
        if op.type in _MODULE_ONLY and not isinstance(op.main, t.LoopParam) and not filled:
            reasons.setdefault(_MODULE_ONLY[op.type], op.name or op.type)
        elif any(index in varying for i, index in enumerate(op.inputIndexes) if i in shaping):
            reasons.setdefault("a shape that depends on the values of an input", op.name or op.type)
        elif op.type == "Input" and net.tensorName[op.outputIndexes[0]] in net.outputName:
            reasons.setdefault("an input that is also an output", op.name or op.type)  # a Session reuses its memory
        if op.type == "Input" or (op.type not in READ_ONLY_SHAPES and not varying.isdisjoint(op.inputIndexes)):
            varying.update(op.outputIndexes)
    return tuple(f"{reason} (op {name!r})" for reason, name in reasons.items())


def start_reasons(graph: Graph) -> tuple[str, ...]:
    """A Session starts at a batch of one if no other size is unknown, and can crash if a tensor is then empty."""
    if any(None in x.shape[1:] for x in graph.inputs) or not (cut := next(filter(_cuts_unknown, graph.nodes), None)):
        return ()
    types = [Type(x.dtype, tuple(1 if n is None else n for n in x.shape)) for x in graph.inputs]
    with suppress(ShapeError):
        if all(result.size != 0 for node in specialize(graph, types).nodes for result in node.types):
            return ()
    return (f"a slice that needs a batch of more than one (op {cut.name!r})",)


def _cuts_unknown(node: Node) -> bool:
    return isinstance(node.op, ops.Slice) and any(node.inputs[0].shape[axis] is None for axis in node.op.axes)


def _padded(net: t.Net) -> set[int]:
    """The tensors whose only reader appends -1s. The Session API fills a suppression's result up with the same."""
    readers = Counter(index for op in net.oplists for index in op.inputIndexes)
    fills = {
        index
        for op in net.oplists
        if isinstance(blob := op.main, t.Blob) and len(blob.dims) == 1 and blob.int32s is not None
        if (blob.int32s == -1).all()
        for index in op.outputIndexes
    }
    pairs = (op.inputIndexes for op in net.oplists if op.type == "Concat" and len(op.inputIndexes) == 2)
    return {first for first, second in pairs if second in fills and readers[first] == 1}
