"""Several ops in one launch: formulas, prologues, shuffles, and squeeze-and-excite."""

import numpy as np
import pytest

from mnnconv.ir import build, ops
from mnnconv.runtime.gpu import commands, excitation, script
from tests.runtime.cpu import harness
from tests.runtime.cpu.harness import interleaved, trace
from tests.runtime.cpu.test_convolution import (
    conv,
    test_growing_concatenations_share_one_buffer,  # noqa: F401
)
from tests.runtime.streams import check_stream, dynamic
from tests.support import randn


@pytest.fixture
def launches(backends):
    """Checks a function as a desktop GPU runs it, and gives the kernels that it launches."""

    def run(function, *arrays, precision="float"):
        backend = backends("desktop", precision)
        harness.check(backend, function, *arrays, tolerance=4e-6 if precision == "float" else 3e-3)
        return [call.kernel.name for call in backend.compile(trace(function, *arrays)).calls]

    return run


def affine(x, axis=1):
    return ops.ChannelAffine(axis)(x, randn(x.shape[axis]), randn(x.shape[axis], seed=1))


@pytest.mark.parametrize(("width", "precision"), [(8, "float"), (7, "float"), (8, "half")])
def test_a_chain_is_one_launch(launches, width, precision):
    def chain(x, y):
        gate = ops.Unary("sigmoid")(y * 0.5).transpose((1, 0, 2))
        return ops.Unary("sqrt")(ops.Clip(0.5, 2.0)(affine(x, 2) * gate - x))

    assert launches(chain, randn(3, 5, width), randn(5, 3, 1), precision=precision) == ["evaluate"]


def test_a_large_operation_goes_by_vec4s(launches, monkeypatch):
    monkeypatch.setattr(script, "_LARGE", 1)
    assert launches(lambda x, y: x + y, randn(3, 5, 8), randn(5, 1)) == ["evaluate"]
    assert launches(lambda x, y: x.slice(2, 1, 5) + y, randn(3, 5, 8), randn(5, 1)) == ["map"]


def test_a_chain_with_too_many_tensors_is_cut(launches):
    assert len(launches(lambda *xs: sum(xs[1:], xs[0]), *randn(9, 3, 4))) == 2


def test_rounding_sees_a_rounded_operand(launches):
    assert launches(lambda x: ops.Unary("floor")(x * x) + 1.0, randn(9)) == ["map", "map"]


@pytest.mark.parametrize("seed", range(40))
def test_a_result_that_waits_is_read_right_through_any_views(launches, seed):
    """Each formula is a copy or the same sum, so that few programs serve all seeds."""

    def rearranged(x, y):
        rng, x = np.random.default_rng(seed), x + y
        for _ in range(4):
            x = x.transpose(rng.permutation(x.rank).tolist())
            axis = int(rng.integers(x.rank))
            if x.shape[axis] > 2 and rng.random() < 0.3:
                x = x.slice(axis, *[(1, None, 1), (0, -1, 2), (None, None, -1)][rng.integers(3)])
            sizes = [n for n in (2, 3, 4, 6) if x.type.size % n == 0]
            x = x.reshape(int(rng.choice(sizes or [1])), -1)
            x = x.reshape(0, 2, -1) if x.shape[1] % 2 == 0 else x
        return x

    launches(rearranged, randn(4, 6, 6), randn(6, 1, seed=1))


def test_unfolding_patches_is_one_copy(launches):
    def unfold(x):
        x = x.transpose((2, 0, 1)).reshape(15, 2, 4, 2).transpose((0, 2, 1, 3))
        return x.reshape(5, 12, 4).transpose((2, 1, 0))

    assert launches(unfold, randn(6, 8, 5)) == ["map"]


def roll(x, axis, shift):
    return build.concat([x.slice(axis, shift, None), x.slice(axis, 0, shift)], axis)


@pytest.mark.parametrize("channels", [8, 5])
def test_shifted_windows_are_one_read(launches, channels):
    def windows(x):
        return roll(roll(x, 1, 1), 2, 2).reshape(2, 2, 3, 3, 3, channels).transpose((0, 1, 3, 2, 4, 5))

    assert launches(windows, randn(2, 6, 9, channels)) == ["evaluate"]


def test_a_roll_whose_parts_are_read_again_is_copied(launches):
    def halves(x):
        first, second = x.slice(1, 0, 2), x.slice(1, 2, None)
        return [build.concat([second, first], 1), first]

    assert "evaluate" not in launches(halves, randn(3, 5))


@pytest.mark.parametrize("precision", ["float", "half"])
def test_a_residual_sum_joins_its_layer_norm(launches, precision):
    def block(x, y):
        total = x + roll(y, 1, 2)
        return ops.LayerNorm(2, 1e-5)(total, *randn(2, 21)) * total

    assert launches(block, randn(2, 5, 21), randn(2, 5, 21, seed=1), precision=precision) == ["standardize", "map"]


def test_reductions_and_softmax_compute_their_rows(launches):
    def normalised(x):
        return ops.Softmax(0)(x / ops.Unary("sqrt")(build.reduce("sum", x * x, [1], keepdims=True)))

    assert launches(normalised, randn(7, 13)) == ["reduce", "softmax"]


def test_a_part_of_a_result_is_not_taken_for_the_whole(launches):
    def both(x):
        y = x * x
        return [build.reduce("sum", y.slice(1, 0, 5), [1]), y]

    assert launches(both, randn(7, 13)) == ["map", "reduce"]


def test_a_profile_has_a_late_launch_under_its_own_step(check):
    assert check(lambda x: [(y := x * x).transpose((1, 0)), ops.ArgReduce(1)(y)], randn(4, 5))[0] == "element-wise"


@pytest.mark.parametrize(
    ("ahead", "options"),
    [
        (lambda x: ops.RELU(affine(x)), {"kernel": (1, 1)}),
        (lambda x: ops.Unary("silu")(affine(x)), {"kernel": (3, 3), "stride": 2}),
        (lambda x: ops.Unary("sigmoid")(x), {"kernel": (2, 3), "dilation": 2}),
        (lambda x: x + randn(7, 1, 1), {"kernel": (3, 3)}),
        (lambda x: x * 3.0, {"kernel": (1, 1), "pads": ((1, 0), (0, 2))}),
    ],
    ids=["norm and relu", "norm and silu", "function", "shift", "scale"],
)
def test_a_convolution_applies_what_lies_ahead_to_the_image_and_not_its_margins(check, ahead, options):
    x = randn(2, 5, 6, 8)
    x[..., 7] = np.nan
    (step,) = check(interleaved(lambda x: conv(ahead(x.slice(1, 0, 7)), 8, **options)), x)
    assert ", after " in step


def test_two_layers_share_a_prologue(launches):
    def block(x):
        x = ops.RELU(affine(x, 2))
        return [ops.RELU(ops.Dense()(x, randn(n, 12), randn(n))) for n in (4, 8)]

    assert launches(block, randn(2, 5, 12)) == ["gemm", "gemm"]


def excited(x, hidden=5):
    mean = build.reduce("mean", x, range(2, x.rank), keepdims=True)
    ones = (1,) * (x.rank - 2)
    return x * ops.Clip(0.0, 1.0)(conv(ops.Unary("silu")(conv(mean, hidden, ones)), x.shape[1], ones))


@pytest.mark.parametrize(("shape", "hidden"), [((2, 37, 9, 11), 5), ((1, 70, 3), 290), ((1, 1, 1, 1), 1)], ids=str)
def test_squeeze_and_excite(check, shape, hidden):
    steps = check(lambda x: ops.RELU(excited(x, hidden) + x), randn(*shape))
    assert steps == ["squeeze and excite + add + relu"]


def test_squeeze_and_excite_in_small_work_groups(launches, monkeypatch):
    monkeypatch.setattr(excitation, "_GROUPS", (4,))
    assert launches(interleaved(lambda x: excited(x, 37)), randn(2, 3, 5, 20)) == ["squeeze", "excite"]


def test_squeeze_and_excite_by_dense_layers_over_the_last_axis(launches):
    def block(x):
        hidden = ops.Dense(act=ops.RELU)(build.reduce("mean", x, [1]), randn(3, 12), randn(3))
        return ops.Unary("sigmoid")(ops.Dense()(hidden, randn(12, 3), randn(12))).unsqueeze(1) * x

    assert launches(block, randn(2, 7, 12)) == ["squeeze", "excite"]


@pytest.mark.parametrize("precision", ["float", "half"])
def test_a_depthwise_convolution_squeezes_its_results(launches, precision):
    def block(x):
        return excited(ops.Unary("silu")(conv(x, 38, (3, 3), stride=2, groups=38)))

    assert launches(block, randn(2, 38, 21, 17), precision=precision)[1:3] == ["squeezing", "excite"]


def test_a_depthwise_result_that_is_read_again_stays_a_step(check):
    steps = check(lambda x: [excited(y := conv(x, 6, (3, 3), groups=6)), y], randn(1, 6, 4, 5))
    assert steps[1:] == ["squeeze and excite"]


@pytest.mark.parametrize("kernel", [(7, 7), (1, 11)], ids=str)
def test_wide_depthwise_windows(launches, kernel):
    kernels = launches(lambda x: conv(x, 6, kernel, groups=6), randn(2, 6, 9, 10))
    assert ("sliced" in kernels) == (kernel[0] > 1)


@pytest.mark.parametrize(
    ("inputs", "outputs", "options"), [(4, 4, {}), (8, 4, {"stride": 2}), (4, 8, {"dilation": 2})], ids=str
)
def test_narrow_groups(check, inputs, outputs, options):
    (step,) = check(lambda x: conv(x, 3 * outputs, (3, 3), groups=3, **options), randn(2, 3 * inputs, 7, 9))
    assert step.startswith("narrow groups")


def test_a_norm_does_the_copying_into_windows(launches):
    def block(x):
        y = ops.LayerNorm(3, 1e-5)(x, *randn(2, 8))
        windows = [z.reshape(1, 2, 3, 2, 3, 8).transpose((0, 1, 3, 2, 4, 5)) for z in (roll(y, 1, 1), norm(x))]
        return [ops.Dense()(z, randn(4, 8), randn(4)) for z in windows]

    norm = ops.LayerNorm(3, 1e-3, rms=True)
    assert sorted(launches(block, randn(1, 6, 6, 8))) == ["gemm"] * 2 + ["standardize"] * 2


def test_a_norm_is_written_for_a_dense_layer_over_the_tokens(launches):
    def mix(x):
        return ops.Dense()(ops.LayerNorm(2, 1e-5)(x).transpose((0, 2, 1)), randn(4, 8), randn(4))

    assert launches(mix, randn(2, 8, 7)) == ["standardize", "gemm"]


@pytest.mark.parametrize("precision", ["float", "half"])
def test_long_rows_are_normalised_in_pieces(launches, precision):
    def block(x):
        return ops.Unary("silu")(affine(ops.GroupNorm(2, 1e-5)(x * x + 2.0)))

    kernels = launches(interleaved(block), randn(2, 5, 7, 12), precision=precision)
    assert kernels == ["moments", "join_moments", "evaluate"]
    whole = launches(lambda x: ops.LayerNorm(0, 1e-5)(x, *randn(2, 70, 61)), 3 + randn(70, 61), precision=precision)
    assert whole[-3:] == kernels


def test_fusions_serve_other_shapes_with_the_same_plan(backends, monkeypatch):
    def network(x):
        x = excited(conv(conv(x, 8, (1, 1)), 8, (3, 3), groups=8))
        x = conv(ops.RELU(affine(build.concat([x, conv(x, 4, (1, 1))], 1))), 8, (1, 1)) * x
        tokens = x.transpose((0, 2, 3, 1)).reshape(0, -1, 8)
        return ops.LayerNorm(2, 1e-5)(tokens + 1.0)

    launched, link = [], commands.link
    monkeypatch.setattr(commands, "link", lambda *args: launched.append([x.kernel for x in args[1]]) or link(*args))
    feeds = [[randn(*shape)] for shape in [(2, 3, 9, 8), (2, 3, 10, 7), (3, 3, 8, 9), (2, 3, 13, 11), (2, 3, 7, 6)]]
    assert check_stream(dynamic(network, (None, 3, None, None)), [backends("desktop")], feeds, 2e-5).plans_made == 2
    static, symbolic = (kernels for kernels in launched if "standardize" in kernels)
    assert static == symbolic
    assert static[-5:] == ["squeezing", "excite", "gemm", "gemm", "standardize"]
