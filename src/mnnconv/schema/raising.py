"""From the tables of a file to an IR graph that computes what stock's Module API would."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mnnconv.errors import InvalidModelError, Problem, UnsupportedError
from mnnconv.ir import BOOL, I64, Const, Graph, ShapeError, Type, Value, named
from mnnconv.schema import float16, gpu, int8
from mnnconv.schema import tables as t
from mnnconv.schema.blobs import MAX_RANK, computed_dtype, declared_dtype
from mnnconv.schema.idioms import as_bool
from mnnconv.schema.ops import RULES
from mnnconv.schema.rules import Site, Tagged

MAX_NESTING = 16
# Subgraphs are raised anew at each use, so nesting multiplies the work. It may reach this many times the file's ops.
MAX_REPEATS = 64

_HELD_AS_INT32 = frozenset({BOOL, I64})
_KEEP_RANK = frozenset({"ConvertTensor", "Cast", "Identity", "BinaryOp", "UnaryOp", "Padding", "Scale", "Permute"})

# What parameters that fit no real op cause in the code that trusts them.
_MALFORMED = (ShapeError, ArithmeticError, LookupError, TypeError, ValueError)


def raise_net(net: t.Net, *, as_written: bool = False) -> tuple[Graph, dict[str, str]]:
    """The graph, and the layout tag of each output. `as_written` keeps the forms that avoid a backend's faults."""
    return _raise_net(net, _Raising(net, as_written))


def tensor_types(net: t.Net) -> dict[str, dict[int, Type]]:
    """The type of each tensor that the outputs need, by the name of its subgraph ("" for the main graph) and index."""
    raising = _Raising(net, as_written=True)
    _raise_net(net, raising)
    return raising.types


def _raise_net(net: t.Net, raising: _Raising) -> tuple[Graph, dict[str, str]]:
    if net.usage != "INFERENCE":
        raise UnsupportedError(f"a model saved for {net.usage}; convert it without --saveStaticModel or --forTraining")
    check_indexes(net)
    inputs, fed, images = [], {}, _images(net)
    for op in net.oplists:
        if op.type == "Input":
            name = net.tensorName[op.outputIndexes[0]]
            declared = op.main if isinstance(op.main, t.Input) else t.Input()
            image = not declared.dims and op.outputIndexes[0] in images
            inputs.append(x := Value(input_type(declared, image=image), name))
            fed[name] = Tagged(x.astype(computed_dtype(x.dtype)), declared.dformat)
    main = t.SubGraphProto(nodes=net.oplists, tensors=net.tensorName, outputs=output_indexes(net))
    main.extraTensorDescribe = net.extraTensorDescribe
    with np.errstate(all="ignore"):
        results = raising.call(main, fed)
    makers = {net.tensorName[index]: op for op in net.oplists for index in op.outputIndexes}
    for name, op in makers.items():
        if op.type == "Identity" and op.inputIndexes:
            makers[name] = makers.get(net.tensorName[op.inputIndexes[0]], op)
    given = {x.name: x for x in inputs}
    outputs = {name: given.get(name) or _declared(y.value, makers[name]) for name, y in results.items()}
    return Graph(inputs, outputs), {name: y.tag for name, y in results.items()}


def _images(net: t.Net) -> set[int]:
    """The tensors that reach an op on images with their rank unchanged. An input of unknown rank has no dims."""
    images: set[int] = set()
    for op in reversed(net.oplists):
        on_images = isinstance(op.main, (t.Convolution2D, t.Pool, t.Interp))
        if on_images or (op.type in _KEEP_RANK and not images.isdisjoint(op.outputIndexes)):
            images.update(op.inputIndexes[:1])
    return images


def input_type(declared: t.Input, *, image: bool = False) -> Type:
    if len(declared.dims) > MAX_RANK:
        raise InvalidModelError(f"an input has {len(declared.dims)} axes")
    return Type(
        declared_dtype(declared.dtype), tuple(n if n >= 0 else None for n in ([-1] * 4 if image else declared.dims))
    )


def output_indexes(net: t.Net) -> list[int]:
    """The output tensors that the file names; if it names none, the tensors that no op reads."""
    made = {index for op in net.oplists for index in op.outputIndexes}
    if not net.outputName:
        return sorted(made - {index for op in net.oplists for index in op.inputIndexes})
    indexes = {net.tensorName[index]: index for index in sorted(made)}
    if missing := [name for name in net.outputName if name not in indexes]:
        raise InvalidModelError(f"no op computes the output {missing[0]!r}")
    return [indexes[name] for name in net.outputName]


def check_indexes(net: t.Net) -> None:
    if not net.oplists or not net.tensorName:
        raise InvalidModelError("not an MNN model: it has no ops")
    for graph in (t.SubGraphProto(nodes=net.oplists, tensors=net.tensorName), *net.subgraphs):
        used = [*graph.inputs, *graph.outputs]
        for op in graph.nodes:
            used += [*op.inputIndexes, *op.outputIndexes]
            if op.type == "Input" and len(op.outputIndexes) != 1:
                raise InvalidModelError(f"the input {op.name!r} is not one tensor")
        if used and not 0 <= min(used) <= max(used) < len(graph.tensors):
            raise InvalidModelError("an op refers to a tensor that the file does not have")


def _declared(y: Value, maker: t.Op) -> Value:
    """An output that is cast to int64 or bool has that type, though stock holds it as int32."""
    kind = maker.main.dstT if isinstance(maker.main, t.CastParam) else None
    return as_bool(y) if kind == "DT_BOOL" else y.astype(I64) if kind == "DT_INT64" else y


class _Raising:
    def __init__(self, net: t.Net, as_written: bool) -> None:
        self.as_written = as_written
        self.subgraphs = {graph.name or "": graph for graph in net.subgraphs}
        self.steps_left = MAX_REPEATS * (len(net.oplists) + sum(len(graph.nodes) for graph in net.subgraphs))
        self.depth = 0
        self.types: dict[str, dict[int, Type]] = {}

    def call(self, graph: t.SubGraphProto, fed: Mapping[str, Tagged]) -> dict[str, Tagged]:
        if self.depth > MAX_NESTING or self.steps_left < 0:
            raise InvalidModelError("its subgraphs contain themselves, or are nested too deeply")
        self.depth += 1
        try:
            return self._raise_graph(graph, fed)
        finally:
            self.depth -= 1

    def _raise_graph(self, graph: t.SubGraphProto, fed: Mapping[str, Tagged]) -> dict[str, Tagged]:
        """A tensor is None if it comes from an op that cannot be read; the ops after it are still checked by type."""
        tensors: dict[int, Tagged | None] = {i: fed[name] for i, name in enumerate(graph.tensors) if name in fed}
        problems: list[Problem] = []
        annotations = int8.Annotations(graph)
        needed = list(_needed(graph, set(tensors)))
        used = {*graph.outputs, *(index for op in needed for index in op.inputIndexes)}
        for op in needed:
            self.steps_left -= 1
            try:
                inputs = list(filter(None, map(tensors.__getitem__, op.inputIndexes)))
            except KeyError as missing:
                name = graph.tensors[missing.args[0]]
                raise InvalidModelError(f"op {op.name!r} reads {name!r} before it is computed") from None
            results: Sequence[Tagged | None] = [None] * len(op.outputIndexes)
            try:
                if op.type not in RULES.raisings:
                    raise UnsupportedError(f"the MNN op {_kind(op)}")
                if len(inputs) == len(op.inputIndexes):
                    results = self._raise_op(op, inputs, graph.tensors, used, annotations)
            except UnsupportedError as error:
                problems += [Problem(problem.reason, problem.node or op.name or "") for problem in error.problems]
            tensors.update(zip(op.outputIndexes, results, strict=False))
        if problems:
            raise UnsupportedError(problems)
        self.types[graph.name or ""] = {index: x.value.type for index, x in tensors.items() if x}
        outputs = {graph.tensors[index]: y for index in graph.outputs if (y := tensors.get(index))}
        if len(outputs) < len(set(graph.outputs)) or not outputs:
            raise InvalidModelError("an output is computed by no op")
        return outputs

    def _raise_op(
        self, op: t.Op, inputs: Sequence[Tagged], names: Sequence[str], used: set[int], annotations: int8.Annotations
    ) -> list[Tagged]:
        site = Site(op, [x.tag for x in inputs], self.subgraphs, self.call, used)
        try:
            with named(op.name or ""):
                result = annotations.raised(RULES.raisings[op.type], site, *[x.value for x in inputs])
                values = list(map(self._as_held, [result] if isinstance(result, Value) else result))
            if len(values) < len(op.outputIndexes):
                raise ShapeError(f"it has {len(op.outputIndexes)} outputs")
        except _MALFORMED as error:
            reason = error if isinstance(error, ShapeError) else "its inputs and parameters do not fit it"
            raise InvalidModelError(f"{op.type} op {op.name!r}: {reason}") from error
        for index, y in zip(op.outputIndexes, values, strict=False):
            if not y.name and (y.node or isinstance(y, Const)):
                y.name = names[index]
        gives = site.gives or (site.tags[0] if inputs else "NCHW")
        tags = [gives] * len(values) if isinstance(gives, str) else gives
        return list(map(Tagged, values, tags))

    def _as_held(self, y: Value) -> Value:
        if not self.as_written:
            y = float16.plain_form(gpu.plain_form(y))
        return y.astype(computed_dtype(BOOL)) if y.dtype in _HELD_AS_INT32 else y


def _needed(graph: t.SubGraphProto, fed: set[int]) -> Iterator[t.Op]:
    wanted = set(graph.outputs) - fed
    needed = []
    for op in reversed(graph.nodes):
        if op.type != "Input" and not wanted.isdisjoint(op.outputIndexes):
            wanted |= set(op.inputIndexes) - fed
            needed.append(op)
    return reversed(needed)


def _kind(op: t.Op) -> str:
    return f"{op.type} ({op.main.type})" if isinstance(op.main, t.Extra | t.Plugin) and op.main.type else op.type
