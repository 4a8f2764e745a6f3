"""From a model's graph to one that the C kernels run alone, or the reasons why there is none."""

from __future__ import annotations

from collections.abc import Iterator

from mnnconv import passes
from mnnconv.errors import Problem, UnsupportedError
from mnnconv.ir import I32, I64, Graph, Node, Type, Value, inline, ops, rewrite
from mnnconv.runtime.backend import Backend
from mnnconv.runtime.partition import assign, computed_size, expand_composites
from mnnconv.runtime.standalone.rewrites import with_kernels

_CUT = (
    "a compiled model runs without Python; cut it at the tensors before or after such nodes, with "
    "`mnnconv convert --outputName` or `--inputName`, and do their work in the app"
)
_FIX_SHAPES = "the loop of a recurrent layer may become one op if its source is converted with --inputShape"


def for_kernels(graph: Graph, backend: Backend) -> Graph:
    """`graph`, whose input shapes are fixed, as a session plans it. Its int64 inputs and outputs become int32."""
    caches = [node for node in graph.nodes if isinstance(node.op, ops.CachedAttention)]
    _refuse([Problem("Attention keeps a cache from run to run", node.name) for node in caches], ())

    def replace(node: Node) -> Value | None:
        static = all(x.type.static for x in (*node.inputs, *node.outputs))
        return with_kernels(node) if static and not assign(node, [backend]) else None

    graph = passes.tidy(expand_composites(_in_int32(graph), [backend]), recognise=True)
    graph = rewrite(graph, replace)
    has_loop = any(isinstance(node.op, ops.Loop) for node in graph.nodes)
    _refuse(list(_problems(graph, backend)), (_CUT, _FIX_SHAPES) if has_loop else (_CUT,))
    return graph


def _in_int32(graph: Graph) -> Graph:
    """A file computes in int32, and only its interface may be int64."""
    inputs = [Value(Type(I32 if x.dtype == I64 else x.dtype, x.shape), x.name) for x in graph.inputs]
    results = inline(graph, [narrow.astype(x.dtype) for narrow, x in zip(inputs, graph.inputs, strict=True)])
    return Graph.positional(inputs, [y.astype(I32) if y.dtype == I64 else y for y in results])


def _problems(graph: Graph, backend: Backend) -> Iterator[Problem]:
    """What follows an unknown shape cannot be judged, so it is not listed."""
    for node in graph.nodes:
        if not all(x.type.static for x in node.inputs) or assign(node, [backend]):
            continue
        op = type(node.op).__name__
        if isinstance(node.op, ops.Control):
            yield Problem(f"{op} is control flow", node.name)
        elif isinstance(node.op, ops.Random):
            yield Problem("Random keeps the state of a generator", node.name)
        elif computed_size(node) or not all(t.static for t in node.types):
            yield Problem(f"{op} gives a shape that depends on values", node.name)
        else:
            title = f"{op} {node.op.kind}" if isinstance(node.op, ops.Unary | ops.Binary | ops.Reduce) else op
            operands = ", ".join(str(x.type) for x in node.inputs)
            yield Problem(f"{title} has no C kernel: its inputs are {operands or 'none'}", node.name)


def _refuse(problems: list[Problem], remedies: tuple[str, ...]) -> None:
    if problems:
        error = UnsupportedError(problems)
        error.remedies = remedies
        raise error
