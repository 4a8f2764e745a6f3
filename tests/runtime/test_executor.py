import numpy as np

from mnnconv.ir import F32, Const, Graph, Type, Value, build, loop, ops
from mnnconv.ir.symbolic import hints
from mnnconv.runtime.executor import MAX_PLANS, Executor
from mnnconv.runtime.host import HostProgram
from tests.support import assert_close, randn


class Arithmetic:
    """A backend that knows few ops, and keeps the graphs that it was asked to compile."""

    name = "arithmetic"

    def __init__(self):
        self.compiled = []

    def supports(self, node):
        return isinstance(node.op, ops.Binary | ops.Dense | ops.Reshape | ops.Transpose)

    def compile(self, graph):
        self.compiled.append(graph)
        return HostProgram(graph, None)


def execute(graph, *feeds):
    backend = Arithmetic()
    executor = Executor(graph, [backend])
    for array in feeds:
        for result, expected in zip(executor.run([array]), graph.eval([array]), strict=True):
            assert_close(result, expected, 1e-6)
    return backend.compiled


def test_parallel_fallbacks_cost_one_cut():
    x = Value(Type(F32, (4,)), "x")
    y = ops.Unary("sin")(x + 1) * 2 + ops.Unary("cos")(x + 2) * 3
    assert [len(graph.nodes) for graph in execute(Graph([x], {"y": y}), randn(4))] == [2, 3]


def test_plans_have_no_shape_arithmetic_and_share_the_weights():
    x, weights = Value(Type(F32, (None, 6)), "x"), Const(randn(5, 3))
    graph = Graph([x], {"y": ops.Dense()(x.reshape(x.dim(0) * 2, 3), weights, randn(5))})
    backend = Arithmetic()
    executor = Executor(graph, [backend])
    for rows in (1, 2, 1, 9):
        executor.plan([(rows, 6)])
    assert [[type(node.op) for node in graph.nodes] for graph in backend.compiled] == [[ops.Reshape, ops.Dense]] * 2
    assert all(graph.nodes[1].inputs[1] is weights for graph in backend.compiled)


def test_only_the_least_recently_used_static_plan_is_dropped():
    x = Value(Type(F32, (None,)), "x")
    executor = Executor(Graph([x], {"y": x + 1}), [])
    for size in [*range(1, MAX_PLANS + 1), 1, 99, 1, 2]:
        executor.run([randn(size)])
    assert executor.plans_made == MAX_PLANS + 2


def test_heavy_work_after_a_value_dependent_shape_is_planned_once_that_is_known():
    x = Value(Type(F32, (5, 3)), "x")
    rows = build.take(x, ops.NonZero()(ops.Binary("gt")(build.take(x, 0, axis=1), 0)).squeeze(1))
    graph = Graph([x], {"y": ops.Dense()(rows, randn(2, 3), randn(2)), "x": x})
    compiled = execute(graph, np.ones((5, 3), F32), -np.ones((5, 3), F32), np.eye(5, 3, dtype=F32))
    dense = [node for piece in compiled for node in piece.nodes if isinstance(node.op, ops.Dense)]
    assert [hints(node.output.shape) for node in dense] == [(5, 2)]


def test_a_loop_body_is_compiled_once_and_a_composite_is_spelled_out():
    x = Value(Type(F32, (1, 4, 2, 2)), "x")
    (y,) = loop(5, True, [x], lambda i, a: (True, [a * a + 0.1], []))
    assert len(execute(Graph([x], {"y": ops.DepthToSpace(2)(y)}), randn(1, 4, 2, 2) / 4)) == 2


def test_outputs_share_no_memory_with_inputs_constants_or_each_other():
    x, fixed, array = Value(Type(F32, (3,)), "x"), Const(randn(3)), randn(3)
    y = x + 1
    outputs = {"input": x, "view": x.slice(0, 1), "constant": fixed, "y": y, "again": y}
    arrays = [array, fixed.array, *Executor(Graph([x], outputs), [Arithmetic()]).run([array])]
    assert not any(np.shares_memory(a, b) for i, a in enumerate(arrays) for b in arrays[:i])
