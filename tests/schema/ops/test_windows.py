import itertools
from typing import get_args

import numpy as np
import pytest

from mnnconv.ir import F32, I32, ops
from tests.schema.cases import check, graph_of, round_trip
from tests.support import randn


def pick(rng, options):
    return options[rng.integers(len(options))]


def window(rng, count, same=True):
    def numbers(*options):
        return tuple(pick(rng, options) for _ in range(count))

    pads = tuple(zip(numbers(0, 0, 1, 2), numbers(0, 0, 1, 2), strict=True))
    pads = pick(rng, [pads, pads, tuple((a, a) for a, _ in pads), *["same_upper", "same_lower"] * same])
    dilations = numbers(1, 2) if rng.random() < 0.3 else (1,) * count
    return (
        numbers(1, 2, 3, 3),
        numbers(5, 6, 7, 9),
        {"strides": numbers(1, 1, 2, 2, 4), "dilations": dilations, "pads": pads},
    )


@pytest.mark.parametrize("seed", range(45))
def test_convolutions(seed):
    rng = np.random.default_rng(seed)
    kernel, sizes, attributes = window(rng, [2, 2, 2, 1, 3][seed % 5])
    groups, inputs, outputs = pick(rng, [(1, 3, 5), (1, 9, 1), (1, 1, 4), (2, 3, 2), (5, 1, 1), (3, 1, 2), (3, 2, 1)])
    op = ops.Conv(groups=groups, act=pick(rng, [None, ops.RELU, ops.RELU6, ops.Clip(-1, 1)]), **attributes)
    x, w, bias = (
        randn(pick(rng, [1, 2]), groups * inputs, *sizes),
        randn(groups * outputs, inputs, *kernel),
        randn(groups * outputs),
    )
    check(lambda x: op(x, w, bias), x, unknown=(0, 2, 3, 4))
    if seed % 2:
        check(op, x, w, bias, unknown=False)


@pytest.mark.parametrize("seed", range(40))
def test_transposed_convolutions(seed):
    rng = np.random.default_rng(seed)
    kernel, sizes, attributes = window(rng, [2, 2, 2, 1, 3][seed % 5], same=False)
    groups, inputs, outputs = pick(rng, [(1, 3, 5), (1, 9, 1), (1, 1, 1), (2, 3, 2), (5, 1, 1), (3, 1, 2)])
    extra = tuple(int(rng.integers(stride)) for stride in attributes["strides"])
    op = ops.ConvTranspose(groups=groups, output_pads=extra, act=pick(rng, [None, ops.RELU, ops.RELU6]), **attributes)
    x, w, bias = (
        randn(pick(rng, [1, 2]), groups * inputs, *sizes),
        randn(groups * inputs, outputs, *kernel),
        randn(groups * outputs),
    )
    check(lambda x: op(x, w, bias), x, unknown=(0, 2, 3, 4))
    if seed % 2:
        check(op, x, w, bias, unknown=False)


@pytest.mark.parametrize("seed", range(60))
def test_pooling(seed):
    rng = np.random.default_rng(seed)
    kernel, sizes, attributes = window(rng, [2, 2, 2, 1, 3][seed % 5])
    if not isinstance(pads := attributes["pads"], str):
        attributes["pads"] = tuple((min(a, k - 1), min(b, k - 1)) for (a, b), k in zip(pads, kernel, strict=True))
    kinds = [("max", False), ("average", False), ("average", True)]
    pools = [
        ops.Pool(kind=kind, window=kernel, ceil=seed % 2 == 1, count_pads=count, **attributes) for kind, count in kinds
    ]
    check(lambda x: [pool(x) for pool in pools], randn(2, 3, *sizes))


def test_a_window_that_overhangs_the_whole_image():
    pools = [
        ops.Pool(kind=kind, window=(3, 3), strides=(2, 2), dilations=(1, 1), pads=((0, 0), (0, 0)), ceil=True)
        for kind in ("max", "average")
    ]
    check(lambda x: [pool(x) for pool in pools], randn(1, 3, 2, 2))


@pytest.mark.parametrize("coordinates", get_args(ops.Coordinates))
@pytest.mark.parametrize(
    ("mode", "rounding"), [("linear", "floor"), ("cubic", "floor"), *(("nearest", r) for r in get_args(ops.Rounding))]
)
def test_resizing(coordinates, mode, rounding):
    op = ops.Resize(mode, coordinates, rounding)
    targets = [np.array(t, I32) for t in [(12, 21), (4, 1), (9, 5)]] + [np.array(t, F32) for t in [(2, 3), (0.6, 1.7)]]
    check(lambda x: [op(x, target) for target in targets], randn(2, 3, 6, 7))
    check(lambda x, like: op(x, ops.Shape()(like)), randn(1, 2, 4, 6), randn(6, 9))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
def test_resizing_lines_and_volumes_and_by_inputs(mode):
    op = ops.Resize(mode, "half_pixel", "half_down", cubic_a=-0.5)
    check(lambda x: [op(x, [9]), op(x, [1.5])], randn(2, 3, 5))
    check(lambda x: [op(x, [4, 3, 7]), op(x, [2.0, 1.0, 0.5])], randn(1, 2, 3, 4, 5))
    check(
        lambda x, a, b: [op(x, a), op(x, b)],
        randn(1, 2, 4, 6),
        np.array([7, 5]),
        np.array([1.5, 0.8], F32),
        unknown=False,
    )


@pytest.mark.parametrize("unknown", [False, True])
def test_common_resizes_stay_one_op(unknown):
    for op in (
        ops.Resize("nearest", "asymmetric"),
        ops.Resize("linear", "half_pixel"),
        ops.Resize("nearest", "tf_half_pixel"),
    ):
        kinds, raised = round_trip(graph_of(lambda x, op=op: op(x, [2.0, 3.0]), randn(1, 2, 4, 6), unknown=unknown))
        assert (kinds["Interp"], raised) == (1, ["Resize"])


@pytest.mark.parametrize(
    ("mode", "padding"), list(itertools.product(["nearest", "linear"], ["zeros", "border", "reflection"]))
)
def test_grid_sampling(mode, padding):
    grid = randn(2, 5, 6, 2) * 1.5
    grid[0, 0] = [(-1, -1), (1, 1), (0, 0), (-0.5, 0.5), (0.5, -1), (1, 0)]
    check(
        lambda x, grid: [ops.GridSample(mode, padding, align)(x, grid) for align in (False, True)],
        randn(2, 3, 4, 4),
        grid,
    )
