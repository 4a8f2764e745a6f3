"""Shapes that change from run to run: few plans serve them all, and each gives the NumPy meaning."""

import gc
import random
import tracemalloc

import numpy as np
import pytest

from mnnconv.ir import F32, I8, I32, Graph, ShapeError, Type, Value, branch, build, loop, ops
from mnnconv.runtime.cpu import CpuBackend
from mnnconv.runtime.executor import MAX_PLANS, Executor
from tests.runtime.cpu import test_random_networks as fixed
from tests.runtime.cpu.int8.graphs import random_bytes
from tests.runtime.streams import check_stream, dynamic, image_shapes, int8_network, network
from tests.support import randn

SEEDS_PER_TARGET = 3


@pytest.fixture
def seeds(request):
    """Each build of the kernels gets other networks."""
    return random.Random(request.node.name).sample(range(1000), SEEDS_PER_TARGET)


def test_random_networks_on_random_shapes(backend, seeds):
    for seed in seeds:
        channels = random.Random(seed).choice([3, 17, 32, 8])
        graph = dynamic(lambda x, seed=seed: network(seed, x), (None, channels, None, None))
        check_stream(graph, [backend], [[randn(*shape)] for shape in image_shapes(seed, channels, 12, 16)], 2e-4)


@pytest.mark.parametrize("seed", range(4))
def test_random_int8_networks_on_random_shapes(seed):
    channels = [3, 17, 64, 8][seed]
    graph = dynamic(lambda q: int8_network(seed, q), (None, channels, None, None), dtype=I8)
    check_stream(graph, [CpuBackend(2)], [[random_bytes(*shape)] for shape in image_shapes(seed, channels, 15, 20)], 0)


def conv(x, outputs, kernel, stride=1, groups=1, pads="same_upper"):
    op = ops.Conv(strides=(stride, stride), dilations=(1, 1), pads=pads, groups=groups, act=ops.RELU)
    return op(x, fixed.weights(random.Random(0), outputs, x.shape[1] // groups, kernel, kernel), randn(outputs))


def pyramid(x):
    fine = conv(conv(conv(x, 16, 3, stride=2), 16, 3, groups=16), 32, 1)
    pool = ops.Pool(kind="average", window=(3, 3), strides=(2, 2), dilations=(1, 1), pads="same_upper")
    coarse = conv(pool(conv(fine, 32, 3, stride=2, pads=((1, 1), (1, 1)))), 32, 1)
    merged = fine + ops.Resize("linear", "half_pixel")(coarse, build.vector(fine.dim(2), fine.dim(3)))
    return [conv(merged, 2, 1), build.reduce("mean", coarse, [2, 3])]


@pytest.mark.parametrize("threads", [1, 3])
def test_images_of_any_parity_share_a_plan(threads):
    sizes = [(50, 50), (41, 48), *((random.Random(i).randint(36, 60), 36 + i) for i in range(24))]
    feeds = [[randn(1, 3, *size)] for size in sizes]
    assert check_stream(dynamic(pyramid, (None, 3, None, None)), [CpuBackend(threads)], feeds, 1e-4).plans_made == 1


def decoder(x, past_keys, past_values):
    """A step of a language model, as exporters spell it. It has 4 heads of 8 features, which share 2 of keys."""
    batch, length, past = x.dim(0), x.dim(1), past_keys.dim(2)
    positions = build.arange(length) + past
    angles = positions.astype(F32).unsqueeze(1) * randn(8)

    def heads(count, seed):
        y = ops.Dense()(x, randn(count * 8, 32, seed=seed) / 6, randn(count * 8))
        return y.reshape(batch, length, count, 8).transpose((0, 2, 1, 3))

    def rotated(y):
        return ops.Rotary().expand(y, ops.Unary("cos")(angles), ops.Unary("sin")(angles))

    keys, values = build.concat([past_keys, rotated(heads(2, 1))], 2), build.concat([past_values, heads(2, 2)], 2)
    mask = ops.Select()(ops.Binary("le")(build.arange(past + length), positions.unsqueeze(1)), 0.0, -np.inf)
    y = ops.Attention(0.35, group=2).expand(rotated(heads(4, 3)), keys, values, mask)
    return [y.transpose((0, 2, 1, 3)).reshape(batch, length, -1), keys, values]


DECODER = dynamic(decoder, (None, None, 32), (None, 2, None, 8), (None, 2, None, 8))


def step(past, length=1):
    return [randn(1, length, 32, seed=past), randn(1, 2, past, 8, seed=1), randn(1, 2, past, 8, seed=2)]


def test_a_growing_cache_needs_one_plan_and_is_profiled_at_its_own_size():
    executor = check_stream(DECODER, [CpuBackend()], [step(0, 5), *map(step, range(5, 70))])
    assert executor.plans_made == 2
    timings = []
    executor.run(step(100), timings)
    (attention,) = (timing for timing in timings if timing.op == "Attention")
    assert (attention.shape, attention.flops) == ((1, 4, 1, 8), 4 * 101 * 33)
    assert [timing.kernel for timing in timings].count("rotary") == 2
    assert {timing.backend for timing in timings} == {"cpu"}


def test_memory_stays_flat_over_two_thousand_shapes():
    executor = Executor(DECODER, [CpuBackend()])
    shapes = [(past, length) for past in range(2, 52) for length in range(2, 42)]
    for shape in [shapes[-1], shapes[-2], *shapes[::50]]:
        executor.run(step(*shape))
    plans = executor.plans_made
    x, cache = randn(1, 42, 32), randn(1, 2, 52, 8)
    tracemalloc.start()
    for past, length in shapes:
        executor.run([x[:, :length], cache[:, :, :past], cache[:, :, :past]])
    gc.collect()
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert executor.plans_made <= plans + 2
    assert kept < 400_000


def test_the_same_shape_gives_the_same_bits_whatever_ran_between():
    executor = Executor(dynamic(pyramid, (None, 3, None, None)), [CpuBackend()])
    images = [randn(1, 3, side, side + 3) for side in (20, 40, 200, 9, 100)]
    first = [executor.run([image])[0] for image in images]
    for image, expected in zip(images[::-1], first[::-1], strict=True):
        np.testing.assert_array_equal(executor.run([image])[0], expected)


def spy_on_compiles(monkeypatch):
    graphs, compile_graph = [], CpuBackend.compile
    monkeypatch.setattr(CpuBackend, "compile", lambda self, graph: graphs.append(graph) or compile_graph(self, graph))
    return graphs


def test_what_follows_a_shape_that_depends_on_values_is_bound_late_too(monkeypatch):
    def selected(x):
        rows = build.take(x, ops.NonZero()(ops.Binary("gt")(build.take(x, 0, axis=1), 0)).squeeze(1))
        y = ops.Dense()(rows, randn(6, 3), randn(6))
        return [ops.Tile()(y, build.vector(1, x.dim(0))), build.vector(x.dim(0) * 2)]

    compiled = spy_on_compiles(monkeypatch)
    check_stream(dynamic(selected, (None, 3)), [CpuBackend()], [[randn(n, 3, seed=n)] for n in range(20, 50)])
    assert len(compiled) <= 4


def test_a_resize_to_a_size_that_is_fed_runs_in_a_kernel_with_one_plan(monkeypatch):
    x, size = Value(Type(F32, (1, 20, 9, 9)), "x"), Value(Type(I32, (2,)), "size")
    graph = Graph([x, size], {"y": ops.Resize("linear", "half_pixel")(x, size) * 2})
    compiled, timings = spy_on_compiles(monkeypatch), []
    feeds = [[randn(1, 20, 9, 9), np.array([n, 30 - n], I32)] for n in range(8, 22)]
    executor = check_stream(graph, [CpuBackend()], feeds)
    executor.run(feeds[0], timings)
    assert (len(compiled), timings[0].kernel) == (1, "linear resize")
    with pytest.raises(ShapeError, match="cannot resize"):
        executor.run([randn(1, 20, 9, 9), np.array([0, 5], I32)])


def test_a_loop_that_grows_a_tensor_plans_its_body_once(monkeypatch):
    def grown(x):
        def body(i, rows):
            return True, [build.concat([rows, ops.Dense()(rows.slice(0, -1, None), randn(4, 4) / 2, randn(4))], 0)], []

        return loop(30, True, [x], body)

    compiled = spy_on_compiles(monkeypatch)
    check_stream(dynamic(grown, (None, 4)), [CpuBackend()], [[randn(3, 4)]])
    assert len(compiled) == 1


def test_a_slice_from_a_computed_start_needs_one_plan():
    graph = dynamic(lambda x: x.slice(0, x.dim(0) // 2, None) * 2, (None, 32))
    assert check_stream(graph, [CpuBackend()], [[randn(n, 32)] for n in range(8, 30)]).plans_made == 1


def test_a_branch_on_a_size_has_a_plan_for_each_side():
    def chosen(x):
        return branch(ops.Binary("gt")(x.dim(0), 10), lambda: [x * 2], lambda: [x.slice(0, 1, None)])

    feeds = [[randn(n)] for n in (5, 6, 11, 10, 30, 7, 12)]
    assert check_stream(dynamic(chosen, (None,)), [CpuBackend()], feeds).plans_made == 3


def test_shapes_that_do_not_fit_are_refused_after_others_were_served():
    graph = dynamic(lambda a, b: (a + b).reshape(-1, 4), (None,), (None,))
    sizes = [(8, 8), (12, 12), (16, 12), (16, 1), (18, 18), (20, 20), (0, 0)]
    executor = check_stream(graph, [CpuBackend()], [[randn(a), randn(b)] for a, b in sizes])
    with pytest.raises(ShapeError, match=r"cannot reshape \[22\]"):
        executor.run([randn(22), randn(22)])


def test_an_index_out_of_range_names_the_present_size():
    graph = dynamic(lambda x, positions: build.take(x, positions), (None,), (2,), dtype=I32)
    executor = Executor(graph, [CpuBackend()])
    for size in (9, 8):
        executor.run([np.arange(size, dtype=I32), np.array([0, 7], I32)])
    with pytest.raises(ShapeError, match=r"out of range for int32\[5\]"):
        executor.run([np.arange(5, dtype=I32), np.array([0, 7], I32)])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x + ops.Range()(0.0, x.dim(2).astype(F32) / 2, 0.5),
        lambda x: ops.Resize("linear", "half_pixel")(x, build.vector(50.5 / x.dim(2).astype(F32))),
        lambda x: ops.Resize("cubic", "asymmetric")(x, build.vector(x.dim(2).astype(F32) / 7)),
    ],
)
def test_floats_that_are_computed_from_sizes_are_bound_late(function):
    feeds = [[randn(1, 3, n)] for n in range(20, 40)]
    assert check_stream(dynamic(function, (1, 3, None)), [CpuBackend()], feeds).plans_made == 2


def test_a_scale_that_is_computed_from_sizes_is_checked_for_each_shape():
    graph = dynamic(
        lambda x: ops.Resize("linear", "half_pixel")(x, build.vector(9 - x.dim(2).astype(F32))), (1, 3, None)
    )
    executor = check_stream(graph, [CpuBackend()], [[randn(1, 3, n)] for n in (5, 6, 7, 9, 12, 4)])
    with pytest.raises(ShapeError, match="cannot resize by -1"):
        executor.run([randn(1, 3, 10)])


@pytest.mark.parametrize("coordinates", ["asymmetric", "tf_half_pixel", "half_pixel"])
@pytest.mark.parametrize("scale", [2.0, 3.0, 0.75, 1.3])
def test_a_constant_scale_serves_every_size(coordinates, scale):
    graph = dynamic(lambda x: ops.Resize("nearest", coordinates)(x, [scale]), (1, 16, None))
    executor = check_stream(graph, [CpuBackend()], [[randn(1, 16, n)] for n in range(30, 10, -1)], 0)
    assert executor.plans_made == 1
    check_stream(graph, [CpuBackend()], [[randn(1, 16, n)] for n in (300, 1200, 1201, 5000)], 0)


def test_the_first_plan_is_static_only_if_that_folds_a_tensor():
    def with_positions(x):
        return x + ops.Unary("sin")(build.arange(x.dim(1), F32))

    for function, kinds in (with_positions, (1, 0)), (lambda x: (x * 2).reshape(x.dim(1), x.dim(0)), (0, 1)):
        executor = check_stream(dynamic(function, (None, None)), [CpuBackend()], [[randn(4, 20)]])
        assert (len(executor._static), len(executor._symbolic)) == kinds


def test_a_size_that_planning_pins_is_still_right_and_few_plans_are_kept():
    def stretched(x):
        return ops.Pool(kind="max", window=(50,), strides=(1,), dilations=(1,), pads=((0, 0),), allow_oversize=True)(x)

    executor = check_stream(dynamic(stretched, (1, 2, None)), [CpuBackend()], [[randn(1, 2, n)] for n in range(2, 40)])
    assert len(executor._symbolic) == MAX_PLANS
