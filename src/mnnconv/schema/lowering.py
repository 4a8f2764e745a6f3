"""From an IR graph to the tables of a file. Only what the outputs need is lowered, so a rule can absorb its inputs."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from mnnconv.errors import Problem, UnsupportedError
from mnnconv.ir import BOOL, I32, I64, Composite, Const, Graph, Node, Value, named, ops
from mnnconv.schema import empty, float16, gpu, int8, integers, releases
from mnnconv.schema import tables as t
from mnnconv.schema.blobs import DATA_TYPES
from mnnconv.schema.emitter import Emitter, FileTensor
from mnnconv.schema.float16.counts import Counts
from mnnconv.schema.gpu.byte_tables import is_byte_lookup
from mnnconv.schema.ops import RULES
from mnnconv.schema.ops.quantization import as_stored_bytes
from mnnconv.schema.ops.random import space_draws
from mnnconv.schema.packed_constants import lower_packed
from mnnconv.schema.releases import Release
from mnnconv.schema.rules import Native, Target
from mnnconv.schema.selections import Selections

# Stock computes nothing in 8 bits; these ops only move or convert them.
_TAKE_BYTES = (
    ops.Cast,
    ops.Quantize,
    ops.Dequantize,
    ops.Shape,
    ops.Reshape,
    ops.Squeeze,
    ops.Unsqueeze,
    ops.Transpose,
    ops.Control,
)


def lower(
    graph: Graph,
    *,
    channels_last: bool,
    packed_inputs: Collection[str],
    weight_copies: int,
    release: Release | None,
    sparse: bool = False,
    saturate: bool = True,
) -> t.Net:
    """With `channels_last`, the inputs and outputs carry the NHWC tag.

    `release` is the oldest that is to run the file. Without one that is `OLDEST`, except for int8 weights with a zero
    point, whose older form is larger.
    """
    # Between rounded tensors, stock would take the table of sparse weights for one of integers.
    sparse = sparse and not any(isinstance(node.op, ops.Quantize) for node in graph.all_nodes())
    file = _File(weight_copies, release or releases.OLDEST, sparse)
    zero_points = release is None or release >= releases.WEIGHT_ZERO_POINTS
    graph = integers.prepare(space_draws(graph))
    graph = int8.islands(graph, weight_copies, zero_points=zero_points, saturate=saturate)
    main = _Lowering(graph, file).run(channels_last=channels_last, packed_inputs=packed_inputs)
    if file.problems:
        raise UnsupportedError(file.problems)
    net = t.Net(oplists=main.nodes, tensorName=main.tensors, outputName=list(graph.outputs), subgraphs=file.subgraphs)
    return int8.annotate(net)


@dataclass
class _File:
    """What the graphs of one file share."""

    weight_copies: int
    release: Release
    sparse: bool
    problems: list[Problem] = field(default_factory=list)
    subgraphs: list[t.SubGraphProto] = field(default_factory=list)
    numbers: Iterator[int] = field(default_factory=itertools.count)


class _Lowering:
    def __init__(self, graph: Graph, file: _File, *, in_loop: bool = False) -> None:
        self.graph = graph
        self.file = file
        self.uses = graph.use_counts()
        self.counts = Counts()
        self.ranges = integers.Ranges()
        self.selections = Selections()
        self.emitter = Emitter(in_loop=in_loop)
        self.tensors: dict[Value, FileTensor] = {}
        self.replaced: dict[Node, Sequence[Value]] = {}

    def run(self, *, channels_last: bool, packed_inputs: Collection[str] = (), prefix: str = "") -> t.SubGraphProto:
        """A subgraph has a `prefix`, after which its inputs and outputs are named."""
        graph, emitter = self.graph, self.emitter
        images = {node.inputs[0] for node in graph.nodes if isinstance(node.op, ops.Windowed)}
        inputs: dict[Value, FileTensor] = {}
        for i, x in enumerate(graph.inputs):
            tag = "NHWC" if channels_last and x.rank > 2 and x not in images else "NCHW"
            tag = "NC4HW4" if x.name in packed_inputs else tag
            inputs[x] = self.tensors[x] = emitter.input(f"{prefix}in{i}" if prefix else x.name, x.type, tag)
        for x in graph.inputs:
            if x.dtype == BOOL and not prefix:  # the Module API describes it as uint8, and takes what it is given
                self.tensors[x] = self._cast(inputs[x], I32)
        outputs = []
        for name, y in graph.outputs.items():
            try:
                passed = y in inputs and y.name == name and not prefix
                tensor = inputs[y] if passed else self._result(y, channels_last, declared=not prefix)
                outputs.append(emitter.output(f"{prefix}out{name}" if prefix else name, tensor).index)
            except UnsupportedError as error:
                self._refuse(error, name)
        indexes = [x.index for x in inputs.values()]
        return t.SubGraphProto(inputs=indexes, outputs=outputs, tensors=emitter.finish(), nodes=emitter.ops)

    def _result(self, y: Value, channels_last: bool, *, declared: bool) -> FileTensor:
        """With `declared`, an int64 or a bool goes through a cast that records its type."""
        if channels_last and y.rank > 2 and not isinstance(y.op, ops.Windowed):
            tensor = self.emitter.retagged(self._tensor(_as_conversion(y)), "NHWC")
        else:
            tensor = self.emitter.retagged(self._tensor(y), "NCHW")
        return self._cast(tensor, y.dtype) if declared and y.dtype in (I64, BOOL) else tensor

    def _cast(self, x: FileTensor, dtype: np.dtype) -> FileTensor:
        table = t.CastParam(srcT="DT_INT32", dstT=DATA_TYPES[dtype])
        return self.emitter.native(Native("Cast", table, (x.type,), ("unpacked",)), [x])[0]

    def _subgraph(self, owner: Node, graph: Graph) -> t.SubGraphProto:
        in_loop = self.emitter.in_loop or isinstance(owner.op, ops.Loop)
        name = f"subgraph{next(self.file.numbers)}"
        lowered = _Lowering(graph, self.file, in_loop=in_loop).run(channels_last=False, prefix=f"{name}/")
        lowered.name = name
        self.file.subgraphs.append(lowered)
        return lowered

    def _tensor(self, wanted: Value) -> FileTensor:
        """Emit whatever `wanted` depends on, without recursion."""
        stack = [wanted]
        while stack:
            x = stack.pop()
            node = x.node
            if x in self.tensors or node is None:
                continue
            native = isinstance(node.op, Native)
            needed = node.inputs if native else [self._replacement(node)[x.index]]
            if pending := [v for v in needed if v.node and v not in self.tensors]:
                stack += [x, *reversed(pending)]
            elif native:
                self._emit(node)
            else:
                self.tensors[x] = tensor = self._ready(needed[0], node.name)
                tensor.name = tensor.name or x.name
        return self._ready(wanted, wanted.name)

    def _ready(self, x: Value, reader: str) -> FileTensor:
        if x not in self.tensors and isinstance(x, Const):
            self.emitter.origin = x.name
            try:
                self.tensors[x] = self.emitter.constant(x.array)
            except UnsupportedError as error:
                self._refuse(error, reader)
                self.tensors[x] = self.emitter.constant(np.zeros((1,) * min(x.rank, 4), I32))
        return self.tensors[x]

    def _emit(self, node: Node) -> None:
        assert isinstance(node.op, Native)
        inputs = [self._ready(x, node.name) for x in node.inputs]
        self.emitter.origin = node.name
        try:
            outputs = self.emitter.native(node.op, inputs)
        except UnsupportedError as error:
            self._refuse(error, node.name)
            outputs = (self.emitter.constant(np.zeros((), I32)),) * len(node.types)
        for y, tensor in zip(node.outputs, outputs, strict=True):
            self.tensors[y], tensor.name = tensor, tensor.name or y.name

    def _replacement(self, node: Node) -> Sequence[Value]:
        if node not in self.replaced:
            file, subgraph = self.file, partial(self._subgraph, node)
            may_overflow = any(map(self.ranges.may_overflow, node.outputs))
            target = Target(
                node.types,
                self.uses,
                file.weight_copies,
                self.ranges,
                self.selections,
                may_overflow,
                subgraph,
                file.release,
                file.sparse,
            )
            with named(node.name):
                try:
                    result = _lower(node, target, self.counts)
                except UnsupportedError as error:
                    self._refuse(error, node.name)
                    result = target.all("Extra", None, *node.inputs)
            self.replaced[node] = [result] if isinstance(result, Value) else result
        return self.replaced[node]

    def _refuse(self, error: UnsupportedError, node: str) -> None:
        self.file.problems += [Problem(problem.reason, problem.node or node) for problem in error.problems]


def _lower(node: Node, target: Target, counts: Counts) -> Value | Sequence[Value]:
    op, inputs = node.op, node.inputs
    if all(result.static and result.size == 0 for result in node.types):
        return [Const(np.zeros(result.sizes, result.dtype)) for result in node.types]
    if any(x.type.size == 0 for x in inputs) and all(isinstance(x, Const) or _is_empty(x) for x in inputs):
        arrays = [x.array if isinstance(x, Const) else np.zeros(x.type.sizes, x.dtype) for x in inputs]
        return [Const(array) for array in op.compute(arrays)]
    if (unpacked := lower_packed(node)) is not None:
        return unpacked
    if not isinstance(op, _TAKE_BYTES) and not is_byte_lookup(node) and any(map(_is_bytes, inputs)):
        widened = op.apply(*((as_stored_bytes(x) or x).astype(I32) if _is_bytes(x) else x for x in inputs))
        return [y.astype(result.dtype) for y, result in zip(widened, node.types, strict=True)]
    if len(node.types) == 1 and (guarded := empty.safe_form(node.output, target.selections)):
        return guarded
    if len(node.types) == 1 and (safe := float16.safe_form(node.output, counts)):
        return safe
    if portable := gpu.safe_form(node, target):
        return portable
    if type(op) in RULES.lowerings:
        return RULES.lowerings[type(op)](op, target, *inputs)
    if isinstance(op, Composite):
        return op.expand(*inputs)
    raise UnsupportedError(f"{type(op).__name__} has no form in an MNN file")


def _is_empty(x: Value) -> bool:
    return x.type.static and x.type.size == 0


def _is_bytes(x: Value) -> bool:
    return x.dtype.kind in "iu" and x.dtype.itemsize == 1


def _as_conversion(y: Value) -> Value:
    """An output that was just transposed to N,H,W,C, as the layout conversion that does the same and tags it."""
    if y.node is None or y.op != ops.Transpose((0, 2, 3, 1)):
        return y
    with named(y.node.name):
        table = t.TensorConvertInfo(source="NC4HW4", dest="NHWC")
        return Native("ConvertTensor", table, (y.type,), ("first",), gives="NHWC")(y.inputs[0])
