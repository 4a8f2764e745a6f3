"""Element-wise ops, movement and reductions. What holds of the CPU's kernels in any backend is imported."""

import numpy as np
import pytest

from mnnconv.ir import F32, I8, I32, I64, U8, Const, build, ops
from mnnconv.runtime.gpu import copying
from tests.runtime.cpu import harness
from tests.runtime.cpu.harness import interleaved, trace
from tests.runtime.cpu.test_elementwise import (  # noqa: F401
    FUNCTIONS,
    INTEGERS,
    SPECIAL,
    test_a_result_replaces_only_an_operand_that_is_no_longer_needed,
    test_broadcasting,
    test_casts,
    test_float_operations_on_special_values,
    test_integers_and_booleans,
    test_operands_in_any_layout,
    test_parameters_per_channel,
    test_powers,
    test_select,
)
from tests.runtime.cpu.test_movement import (  # noqa: F401
    test_a_channel_shuffle_is_one_copy,
    test_an_index_out_of_range_is_an_error,
    test_chains_of_views,
    test_gather,
    test_outputs_are_fresh_arrays,
    test_pad,
    test_tile,
    test_transposes,
)
from tests.runtime.cpu.test_reduction import (  # noqa: F401
    test_a_long_sum_stays_accurate,
    test_extremes_keep_nan,
    test_layer_norm,
    test_reduce_over_any_axes,
    test_softmax,
)
from tests.support import randn


def test_functions_are_right_for_each_element(backend):
    """OpenCL allows its functions five units in the last place, and 16 for erf, which GELU multiplies by x."""
    x = np.concatenate([SPECIAL, np.linspace(-12, 12, 1001), np.geomspace(1e-6, 80, 500)], dtype=F32)
    graph = trace(lambda x: [op(x) for op in FUNCTIONS], x)
    for op, actual, expected in zip(FUNCTIONS, backend.compile(graph).run([x]), graph.eval([x]), strict=True):
        floor = 1e-6 if op in map(ops.Unary, ["gelu", "gelu_tanh", "hardswish"]) else 2e-38
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=floor, err_msg=str(op))


def test_large_inputs_and_outputs_are_copied_in_shares(backends, monkeypatch):
    monkeypatch.setattr(copying, "MIN_SHARE_BYTES", 64)
    monkeypatch.setattr(copying, "_most_threads", lambda: 3)
    harness.check(backends("desktop"), lambda x: x + 1.0, randn(5, 7, 11))


def test_more_integer_operations(check):
    check(lambda x: [ops.Unary("abs")(x), ops.Unary("sign")(x), ops.Binary("sqdiff")(x, 5)], INTEGERS)
    check(lambda x: [(x.astype(I32) * 2).astype(I64), x.astype(F32)], np.array([-5, 0, 2**30 - 1], I64))


@pytest.mark.parametrize("dtype", [I8, U8, I32], ids=str)
def test_quantizing_and_back(check, dtype):
    scales, zeros = np.array([0.02, 0.5, 0.013], F32), np.array([0, 9, 100], dtype)
    x = np.append(randn(3, 50), np.full((3, 1), 1.25, F32), 1)
    for op, parameters in [({}, (scales[0], zeros[1])), ({"axis": 0}, (scales, zeros))]:

        def both(x, op=op, parameters=parameters):
            return [q := ops.Quantize(**op)(x, *parameters), ops.Dequantize(**op)(q, *parameters)]

        check(both, x)


def test_quantized_weights_are_unpacked_once(check):
    def layer(x):
        w = ops.Dequantize(0)(Const((randn(6, 9) * 30).astype(I8)), np.abs(randn(6)), np.zeros(6, I8))
        return ops.Dense()(x, w, randn(6))

    (step,) = check(layer, randn(2, 9))
    assert step.startswith("gemm")


@pytest.mark.parametrize(("kind", "count_pads"), [("max", False), ("average", False), ("average", True)])
@pytest.mark.parametrize(
    ("shape", "window", "stride", "dilation", "pads", "ceil"),
    [
        ((2, 9, 10, 13), (3, 3), 2, 1, ((1, 1), (1, 1)), True),
        ((1, 7, 8, 3), (2, 3), 1, 2, "same_upper", False),
        ((1, 5, 5, 16), (2, 2), 2, 1, ((0, 0), (0, 1)), True),
        ((2, 11, 5), (4,), 3, 1, ((2, 1),), False),
    ],
    ids=str,
)
def test_pool(check, kind, count_pads, shape, window, stride, dilation, pads, ceil):
    axes = {"strides": (stride,) * len(window), "dilations": (dilation,) * len(window), "pads": pads}
    op = ops.Pool(kind=kind, window=window, ceil=ceil, count_pads=count_pads, **axes)
    x = randn(*shape)
    x.flat[17] = np.nan
    check(interleaved(op), x)
    check(lambda x: ops.RELU(op(x) + 0.5), np.moveaxis(x, -1, 1))


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize(
    ("shape", "target"), [((2, 19, 4, 5), [2.0, 2.0]), ((1, 1, 9, 7), [4, 15]), ((2, 3, 6), [11])], ids=str
)
def test_resize(check, mode, shape, target):
    check(lambda x: [ops.Resize(mode, where)(x, target) for where in ("half_pixel", "align_corners")], randn(*shape))


@pytest.mark.parametrize("groups", [1, 3, 18])
def test_group_norm(check, groups):
    op = ops.GroupNorm(groups, 1e-3)
    check(op, 3 + randn(2, 18, 5, 7))
    check(interleaved(op), 3 + randn(2, 9, 18))
    check(op, randn(2, 18))


def test_a_reduction_is_right_for_every_size_of_team(backend, check, monkeypatch):
    monkeypatch.setattr(backend.context, "tuning", "wide")
    for rank in range(9):
        monkeypatch.setattr(backend.context.choices, "best", lambda key, options, _, i=rank: options[i % len(options)])
        check(lambda x: [build.reduce("sum", x, [0]), ops.Softmax(1)(x), ops.ArgReduce(1)(x)], randn(37, 300))
