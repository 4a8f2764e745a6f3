"""Random ops in files. Stock restarts its generator for every op, so the writer has to keep the draws apart."""

import itertools

import numpy as np
import pytest

import mnnconv
from mnnconv import passes, schema
from mnnconv.errors import UnsupportedError
from mnnconv.ir import I32, Const, branch, build, constant, inline, loop, noise, ops
from mnnconv.schema.pinning import pinned_copy
from mnnconv.verification import distributions
from tests.schema.cases import graph_of
from tests.support import check_file, randn, stock, targets

UNIFORM, NORMAL = ops.Random("uniform"), ops.Random("normal")
X = randn(3, 300)


def draws(x):
    shape = ops.Shape()(x)
    return [x * 0.0 + y for y in (UNIFORM(shape), UNIFORM(shape), NORMAL(shape), NORMAL(shape), NORMAL(Const([])))]


def in_loops(x):
    def sometimes(i):
        return branch(ops.Binary("ge")(i, 0), lambda: [NORMAL(ops.Shape()(x))], lambda: [x])

    def inner(i, y):
        return True, [y], [loop(2, True, [], lambda j: (True, [], sometimes(j)))[0]]

    plain = loop(3, True, [x], lambda i, y: (True, [y], [y * 0.0 + NORMAL(ops.Shape()(x))]))[1]
    nested = loop(2, True, [x], inner)[1]
    return build.concat([plain, nested.reshape(4, 3, 300)], 0)


def runs(path):
    """The outputs from each runtime."""
    yield "mnnconv", mnnconv.Session(path).run({"x0": X})
    apis = ["module"] if schema.read(path).module_reasons else ["module", "session"]
    for target, api in itertools.product([(None, "high"), *targets.active], apis):
        yield (target, api), stock(*target).run(path, {"x0": X}, api=api)


def written(function, tmp_path, unknown=False):
    graph = passes.optimize(graph_of(function, X, unknown=unknown))
    schema.write(graph, tmp_path / "m.mnn", source="ONNX")
    return graph, tmp_path / "m.mnn"


def assert_independent(rows, where):
    correlations = np.corrcoef([row.ravel() for row in rows]) - np.eye(len(rows))
    assert np.abs(correlations).max() < 0.2, where  # six deviations


@pytest.mark.parametrize("unknown", [False, True])
def test_draws_are_independent(unknown, tmp_path):
    _, path = written(draws, tmp_path, unknown)
    for where, results in runs(path):
        *rows, scalar = results.values()
        assert_independent(rows, where)
        assert [row.std() for row in rows] == pytest.approx([12**-0.5, 12**-0.5, 1, 1], rel=0.15), where
        assert np.ptp(scalar) == 0, where


def test_each_iteration_draws_anew(tmp_path):
    _, path = written(in_loops, tmp_path)
    for where, results in runs(path):
        assert_independent(results["y0"], where)
        assert results["y0"].std() == pytest.approx(1, rel=0.1), where


@pytest.mark.parametrize(("function", "unknown"), [(draws, False), (draws, True), (in_loops, False)])
def test_a_pinned_copy_has_the_pinned_noise(function, unknown, tmp_path):
    graph, path = written(function, tmp_path, unknown)
    expected = dict(zip(graph.outputs, noise.pin(graph).eval([X]), strict=True))
    with pinned_copy(path) as pinned:
        check_file(pinned, {"x0": X}, expected)


def test_distributions_on_the_targets(tmp_path):
    _, path = written(draws, tmp_path)
    runtimes = {str(target): stock(*target).run for target in [(None, "high"), *targets.active]}
    found = list(distributions.draws(path, runtimes))
    assert len(found) == 2 * len(runtimes)
    assert [str(draw) for draw in found if not draw.passed] == []


def test_we_draw_anew_in_each_run_and_stock_does_not(tmp_path):
    _, path = written(draws, tmp_path)
    session = mnnconv.Session(path)
    assert_independent([session.run({"x0": X})["y0"] for _ in range(2)], "mnnconv")
    np.testing.assert_array_equal(*(stock().run(path, {"x0": X})["y0"] for _ in range(2)))


def test_random_numbers_are_never_constant_or_merged():
    def looped():
        return loop(2, True, [], lambda i: (True, [], [UNIFORM(Const([2]))]))[0]

    assert constant(UNIFORM(Const([2])) + 1.0) is None
    assert constant(looped()) is None
    once = graph_of(lambda x: looped(), X)
    twice = graph_of(lambda x: inline(once, [x])[0] - looped(), X)
    assert sum(isinstance(node.op, ops.Random) for node in passes.optimize(twice).all_nodes()) == 2


def test_an_endless_inner_loop_is_refused(tmp_path):
    def endless(i):
        step = lambda j, n: (ops.Binary("lt")(n, 3), [n + (UNIFORM(Const([])) * 2.0).astype(I32)], [])  # noqa: E731
        return True, [], loop(None, True, [i], step)

    with pytest.raises(UnsupportedError, match="no constant limit"):
        written(lambda x: loop(2, True, [], endless), tmp_path)


def test_pinned_noise_never_changes():
    """Saved references depend on it."""
    assert (noise.table("uniform")[:3] * 2048).tolist() == [1855, 55, 155]
    assert noise.table("normal")[:2].tolist() == pytest.approx([0.8817173, 0.7616163])
