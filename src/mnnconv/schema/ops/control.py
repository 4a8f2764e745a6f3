"""Conditionals and loops."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.ir import BOOL, F32, I8, I32, U8, Const, Graph, ShapeError, Type, Value, branch, loop, ops
from mnnconv.ir.trace import Body
from mnnconv.schema import tables as t
from mnnconv.schema.blobs import from_blob
from mnnconv.schema.float16 import fallback
from mnnconv.schema.idioms import was_bool
from mnnconv.schema.ops.arrays import Unwritten, started
from mnnconv.schema.rules import Native, Rules, Site, Tagged, Target, is_number

rules = Rules()


def _names(graph: t.SubGraphProto, indexes: Sequence[int]) -> list[str]:
    return [graph.tensors[index] for index in indexes]


def _subgraph(site: Site, name: str | None) -> t.SubGraphProto:
    if name is None or name not in site.subgraphs:
        raise ShapeError(f"there is no subgraph {name!r}")
    return site.subgraphs[name]


def _holds(condition: Value) -> Value:
    return (was_bool(condition) or ops.Binary("gt")(condition, 0)).reshape()


@rules.lowers(ops.If)
def lower_if(op: ops.If, out: Target, condition: Value, *arguments: Value) -> tuple[Value, ...]:
    then, otherwise = map(out.subgraph, op.subgraphs)
    inputs = zip(_names(then, then.inputs), _names(otherwise, otherwise.inputs), strict=True)
    outputs = zip(_names(then, then.outputs), _names(otherwise, otherwise.outputs), strict=True)
    table = t.IfParam(
        then_graph=then.name,
        else_graph=otherwise.name,
        aliases_inputs=[t.StringVec(data=names) for names in [("condition",), *inputs]],
        aliases_outputs=[t.StringVec(data=names) for names in outputs],
    )
    return out.all("If", table, condition, *arguments)


@rules.raises("If")
def raise_if(site: Site, *inputs: Value) -> tuple[Value, ...]:
    table = site.table(t.IfParam)
    pairs = zip(inputs, site.tags, table.aliases_inputs, strict=False)
    fed = {name: Tagged(x, tag) for x, tag, names in pairs for name in names.data}

    def run(side: int) -> list[Value]:
        graph = _subgraph(site, table.else_graph if side else table.then_graph)
        results = site.call(graph, {name: fed[name] for name in _names(graph, graph.inputs) if name in fed})
        wanted = [names.data[side] for names in table.aliases_outputs] or _names(graph, graph.outputs)
        site.gives = [results[name].tag for name in wanted]
        return [results[name].value for name in wanted]

    return branch(_holds(inputs[0]), lambda: run(0), lambda: run(1))


def _stackable(entry: Value) -> Value:
    """Of entries that a GPU or the float16 backend holds, stock stacks the first one again and again.

    So an entry ends in an op that changes nothing and that only the CPU has. For floats that op needs a matrix.
    """
    if entry.dtype != F32:
        shift = t.BinaryOp(opType="LEFTSHIFT", T="DT_INT32")
        return entry if entry.dtype in (I8, U8) else Native("BinaryOp", shift, (entry.type,))(entry, 0)
    matrix = entry.unsqueeze(*_added_axes(entry)) if entry.rank < 2 else entry
    in_float32 = Native("Cast", fallback.float32_copy(), (matrix.type,))(matrix)
    return Native("MatrixBandPart", None, (matrix.type,))(in_float32, -1, -1)


def _added_axes(entry: Value) -> range:
    """The leading axes that `_stackable` gives an entry."""
    return range(2 - entry.rank if entry.dtype == F32 else 0)


def _stack_type(stack: Type, entry: Value) -> Type:
    return Type(stack.dtype, (stack.shape[0], *[1 for _ in _added_axes(entry)], *stack.shape[1:]))


def _without_added_axes(stack: Value, entry: Value) -> Value:
    axes = [axis + 1 for axis in _added_axes(entry)]
    return stack.squeeze(*axes) if axes else stack


@rules.lowers(ops.Loop)
def lower_loop(op: ops.Loop, out: Target, limit: Value, condition: Value, *arguments: Value) -> Sequence[Value]:
    """ONNX's form, in which the invariants are carried too. Stock cannot stack no entries, so that case is a branch.

    Stock copies its own iteration number to a GPU only once, so a body that reads it gets a carried counter instead.
    """
    iteration, *formals = op.body.inputs
    again, *results = op.body.results
    carried, entries = results[: op.carried], results[op.carried :]
    updates = [*carried, *formals[op.carried :]]
    if op.body.use_counts()[iteration]:
        formals, updates = [*formals, iteration], [*updates, iteration + 1]
        arguments = (*arguments, Const(np.zeros((), iteration.dtype)))
    unused = [Value(iteration.type), Value(Type(BOOL, ()))]
    body = Graph.positional([*unused, *formals], [again, *updates, *map(_stackable, entries)])
    stack_types = map(_stack_type, out.types[op.carried :], entries)
    types = (*out.types[: op.carried], *(x.type for x in arguments[op.carried :]), *stack_types)

    def run() -> list[Value]:
        native = Native("While", t.WhileParam(body_graph=out.subgraph(body).name), types)
        outputs = native.apply(limit, condition, *arguments)
        return [*outputs[: op.carried], *map(_without_added_axes, outputs[len(arguments) :], entries)]

    def skip() -> list[Value]:
        empty = [Const(np.zeros((0, *(n or 0 for n in y.shape)), y.dtype)) for y in entries]
        return [*arguments[: op.carried], *empty]

    return branch(ops.Binary("and")(ops.Binary("gt")(limit, 0), condition), run, skip) if entries else run()


@rules.raises("While")
def raise_while(site: Site, *inputs: Value) -> Sequence[Value]:
    if isinstance(site.op.main, t.LoopParam):
        raise UnsupportedError("a loop of raster commands")
    table = site.table(t.WhileParam)
    return _by_position(site, table, *inputs) if table.cond_graph is None else _by_name(site, table, inputs)


def _loop(limit: Value | None, condition: Value, initial: Sequence[Value], body: Body) -> Sequence[Value]:
    """A tensor array that enters unwritten takes the type of what a first pass through the body writes to it."""
    if any(isinstance(x.op, Unwritten) for x in initial):
        initial = list(map(started, initial, body(Const(0), *initial)[1]))
    return loop(limit, condition, initial, body)


def _is_counter(body: t.SubGraphProto, position: int, initial: Value) -> bool:
    """Whether a carried value starts at 0 and grows by 1, so that it equals the iteration number."""
    makers = {op.outputIndexes[0]: op for op in body.nodes if op.outputIndexes}
    update = makers.get(body.outputs[1 + position])
    if initial.type != Type(I32, ()) or not is_number(initial, 0) or update is None:
        return False
    match update:
        case t.Op(type="BinaryOp", main=t.BinaryOp(opType="ADD"), inputIndexes=[counter, step]):
            blob = makers[step].main if step in makers else None
            is_one = isinstance(blob, t.Blob) and from_blob(blob).tolist() == 1
            return is_one and counter == body.inputs[2 + position]
    return False


def _before_added_axes(entry: Value) -> tuple[Value, tuple[int, ...]]:
    """An entry without the axes that its last op adds, and where its stack has them."""
    if isinstance(entry.op, ops.Unsqueeze):
        return entry.inputs[0], tuple(axis + 1 for axis in entry.op.axes)
    return entry, ()


def _by_position(site: Site, table: t.WhileParam, limit: Value, condition: Value, *initial: Value) -> Sequence[Value]:
    """ONNX's form. A value that the body only hands on is not carried, which keeps weights constant."""
    graph = _subgraph(site, table.body_graph)
    inputs, outputs = _names(graph, graph.inputs), _names(graph, graph.outputs)
    copies = {
        op.outputIndexes[0]: op.inputIndexes[0] for op in graph.nodes if op.type == "Identity" and op.inputIndexes
    }
    ends = zip(graph.inputs[2:], graph.outputs[1:], strict=False)
    moving = [i for i, (first, last) in enumerate(ends) if first not in (last, copies.get(last))]
    tags = ["NCHW", *site.tags[1:]]
    counters = [i for i in moving if _is_counter(graph, i, initial[i])]
    used = {i for i, index in enumerate(site.op.outputIndexes) if index in site.used}
    moving = [i for i in moving if i in used or i not in counters]
    added_axes: list[tuple[int, ...]] = []

    def body(iteration: Value, *carried: Value) -> tuple[Value, list[Value], list[Value]]:
        current = dict(enumerate(initial)) | dict(zip(moving, carried, strict=True))
        current |= dict.fromkeys(counters, iteration)
        values = [iteration, condition, *current.values()]
        results = site.call(graph, dict(zip(inputs, map(Tagged, values, tags), strict=True)))
        again, *rest = (results[name] for name in outputs)
        site.gives = [y.tag for y in rest]
        entries = [_before_added_axes(y.value) for y in rest[len(initial) :]]
        added_axes[:] = [axes for _, axes in entries]
        return _holds(again.value), [rest[i].value for i in moving], [entry for entry, _ in entries]

    results = _loop(limit, _holds(condition), [initial[i] for i in moving], body)
    finals = dict(enumerate(initial)) | dict(zip(moving, results, strict=False))
    stacks = zip(results[len(moving) :], added_axes, strict=True)
    return [*finals.values(), *(stack.unsqueeze(*axes) if axes else stack for stack, axes in stacks)]


def _by_name(site: Site, table: t.WhileParam, inputs: Sequence[Value]) -> Sequence[Value]:
    """TensorFlow's form: a graph for the condition and one for the body, joined by the names of their tensors."""
    test, graph = _subgraph(site, table.cond_graph), _subgraph(site, table.body_graph)
    pairs = zip(inputs, site.tags, table.aliases_inputs, strict=False)
    start = {name: Tagged(x, tag) for x, tag, names in pairs for name in names.data}
    updates = {names.data[1]: names.data[0] for names in table.aliases_updates if names.data[1] in start}
    # Inputs that start as one value and take one update are one variable.
    variables: dict[tuple[Value, str], list[str]] = {}
    for name, source in updates.items():
        variables.setdefault((start[name].value, source), []).append(name)

    def state(values: Sequence[Value]) -> dict[str, Tagged]:
        named = zip(variables.values(), values, strict=True)
        return start | {name: Tagged(x, start[name].tag) for names, x in named for name in names}

    def run(graph: t.SubGraphProto, fed: dict[str, Tagged]) -> dict[str, Tagged]:
        return site.call(graph, {name: fed[name] for name in _names(graph, graph.inputs) if name in fed})

    def holds(values: Sequence[Value]) -> Value:
        return _holds(next(iter(run(test, state(values)).values())).value)

    def body(_: Value, *carried: Value) -> tuple[Value, list[Value], list[Value]]:
        results = run(graph, state(carried))
        following = [results[source].value for _, source in variables]
        return holds(following), following, []

    initial = [x for x, _ in variables]
    final = state(_loop(None, holds(initial), initial, body))
    final |= {source: final[name] for name, source in updates.items() if source not in final}
    if not all(name in final for name in table.aliases_outputs):
        raise UnsupportedError("a loop whose result is not one of its variables")
    site.gives = [final[name].tag for name in table.aliases_outputs]
    return [final[name].value for name in table.aliases_outputs]
