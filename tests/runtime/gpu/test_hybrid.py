"""Graphs that need both the device and the CPU."""

import numpy as np
import pytest

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.ir import I8, I32, Const, build, loop, ops
from mnnconv.runtime.cpu import CpuBackend
from mnnconv.runtime.executor import Executor
from mnnconv.runtime.options import GPU_BACKENDS
from mnnconv.runtime.plan import Fallbacks
from tests.runtime.cpu.harness import trace
from tests.support import assert_close, randn

LACKING = ops.CumSum(1)


def dense(x, seed):
    return ops.Dense()(x, randn(8, 8, seed=seed), randn(8))


@pytest.fixture
def executor(backends):
    return lambda graph, allowed=True: Executor(graph, [backends("desktop"), CpuBackend()], Fallbacks(allowed))


def steps_of(executor, *arrays):
    """Checks the results of a plain and of a profiled run. Gives (op, whether on the device) for each step."""
    timings = []
    for results in executor.run(arrays), executor.run(arrays, timings):
        for actual, expected in zip(results, executor.graph.eval(arrays), strict=True):
            assert_close(actual, expected, 2e-6)
    return [(step.op, step.backend in GPU_BACKENDS) for step in timings if step.op != "Copy"]


def test_a_fallback_is_named_once_in_a_notice_and_in_each_profile(executor, api, caplog):
    graph = trace(lambda x: dense(LACKING(dense(LACKING(dense(x, 1)), 2)), 3), randn(2, 8))
    assert steps_of(executor(graph), randn(2, 8)) == [("Dense", True), ("CumSum", False)] * 2 + [("Dense", True)]
    assert [r.message for r in caplog.records if r.levelname == "WARNING"] == [
        f"CumSum will run on the CPU rather than on {api}"
    ]


def test_without_fallback_each_lacking_op_is_an_error(executor):
    graph = trace(lambda x: ops.TopK(1).apply(LACKING(dense(x, 1)) * 2.0, 3), randn(2, 8))
    with pytest.raises(UnsupportedError) as caught:
        executor(graph, allowed=False).run([randn(2, 8)])
    assert [problem.reason.split()[0] for problem in caught.value.problems] == ["CumSum", "TopK"]


def test_a_loop_runs_its_body_on_the_device_and_is_no_fallback(executor):
    graph = trace(lambda x: loop(2, True, [x], lambda i, a: (True, [dense(a, 1)], [])), randn(2, 8))
    assert steps_of(executor(graph, allowed=False), randn(2, 8)) == [("Dense", True)] * 2


def test_light_work_between_fallbacks_stays_on_the_cpu(executor):
    graph = trace(lambda x: LACKING(-LACKING(dense(x, 1))) + 1.0, randn(2, 8))
    assert [on_device for _, on_device in steps_of(executor(graph), randn(2, 8))] == [True] + [False] * 4


def test_quantized_weights_are_unpacked_where_they_are_used(executor):
    def network(x):
        w = ops.Dequantize()(Const((randn(1, 4, 8) * 20).astype(I8)), np.float32(0.01), np.int8(0))
        return ops.RNN().apply(dense(x, 1), w, randn(1, 4, 4), randn(1, 4), randn(1, 2, 4))

    steps = steps_of(executor(trace(network, randn(3, 2, 8))), randn(3, 2, 8))
    assert [op for op, on_device in steps if on_device] == ["Dense"]


def test_the_cpu_works_while_an_independent_branch_runs_and_that_branch_stays_on_the_device(executor, monkeypatch):
    def network(x):
        stem = dense(x, 1)
        return dense(LACKING(stem) + dense(ops.RELU(dense(stem, 2)), 3), 4)

    hybrid, events = executor(trace(network, randn(2, 8))), []
    steps_of(hybrid, randn(2, 8))
    stem, branch, fallback, head = hybrid.plan([(2, 8)])._programs
    assert [(len(piece.sent), len(piece.fetched)) for piece in (stem, branch, head)] == [(1, 1), (0, 0), (1, 1)]

    def record(label, program, method):
        real = getattr(program, method)
        monkeypatch.setattr(program, method, lambda *arguments: events.append(f"{method} {label}") or real(*arguments))

    record("fallback", fallback, "run")
    for label, piece in {"stem": stem, "branch": branch}.items():
        record(label, piece.program, "start")
        record(label, piece.program, "finish")
    hybrid.run([randn(2, 8)])
    assert events == ["start stem", "start branch", "finish stem", "run fallback", "finish branch"]


def test_an_error_on_the_cpu_leaves_no_trace_in_the_next_run(executor):
    def network(x, i):
        return dense(build.take(x, i), 1), ops.GatherElements(0)(x, i.reshape(2, 1))

    x, good = randn(3, 8), np.array([2, 0], I32)
    hybrid = executor(trace(network, x, good))
    with pytest.raises(InvalidModelError):
        hybrid.run([x, good + 5])
    steps_of(hybrid, x, good)
