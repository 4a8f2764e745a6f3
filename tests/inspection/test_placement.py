from typing import get_args

import pytest

from mnnconv.inspection.backends import TARGETS
from mnnconv.schema.tables import enums
from tests.support import randn
from tests.support.commands import mnnconv


def outcomes(found):
    return [([x["op"] for x in backend["fallbacks"]], backend["handovers"]) for backend in found["target"]["backends"]]


def test_the_lists_hold_only_names_that_the_format_has():
    kinds = {"": enums.OpType, "UnaryOp": enums.UnaryOpOperation, "BinaryOp": enums.BinaryOpOperation}
    kinds["Reduction"] = enums.ReductionType
    known = {f"{family} {name}".strip() for family, kind in kinds.items() for name in get_args(kind)[1].numbers}
    assert {kernel for backends in TARGETS.values() for backend in backends for kernel in backend.kernels} <= known


@pytest.mark.parametrize("target", TARGETS)
def test_a_plain_convolution_runs_everywhere(build, inspect, target):
    text = "net (float[1,4,8,8] x) => (float[1,4,6,6] y) { c = Conv(x, w) y = Sigmoid(c) }"
    path = build(text, w=randn(4, 4, 3, 3))
    assert outcomes(inspect(path, "--target", target)) == [([], 0)] * len(TARGETS[target])
    out = mnnconv("inspect", path, "--target", target).out
    assert "every op runs there" in out
    assert "not run on a device" in out


def test_neighbours_on_the_cpu_share_their_hand_overs(build, inspect):
    path = build("net (float[8] x) => (float[8] y) { a = Sin(x) b = Asin(a) c = Acos(b) y = Exp(c) }")
    assert outcomes(inspect(path, "--target", "opencl")) == [(["UnaryOp ASIN", "UnaryOp ACOS"], 2)] * 2
    assert outcomes(inspect(path, "--target", "metal")) == [([], 0)]
    assert (
        "2 of 4 ops would go back to the CPU, which makes 2 hand-overs"
        in mnnconv("inspect", path, "--target", "OpenCL").out
    )


def test_an_op_at_the_end_is_one_hand_over_and_modes_differ(build, inspect):
    path = build("net (float[2,8] x) => (int64[2,1] y) { a = Sin(x) y = ArgMax <axis = 1> (a) }")
    images, buffers = outcomes(inspect(path, "--target", "opencl"))
    assert ("ArgMax" in images[0], images[1] > 0, buffers) == (True, True, ([], 0))


def test_a_kernel_may_refuse_a_parameter(build, inspect):
    path = build("net (float[4,8] x) => (float[4,8] y) { a = Sin(x) y = Softmax <axis = 0> (a) }")
    (fallback,) = inspect(path, "--target", "opencl")["target"]["backends"][0]["fallbacks"]
    assert (fallback["op"], fallback["reason"]) == ("Softmax", "not with axis 0")


def test_a_scatter_is_a_loop(build, inspect):
    path = build("net (float[4] x, int64[1,1] i, float[1] u) => (float[4] y) { y = ScatterND(x, i, u) }")
    assert outcomes(inspect(path, "--target", "metal")) == [([], 0)]
    assert "ScatterNd" in outcomes(inspect(path, "--target", "vulkan"))[0][0]


def test_arithmetic_on_shapes_is_done_ahead(build, inspect):
    text = """net (float[N,M] x, float[K] z) => (float[N,M] y) {
        s = Shape(x)
        twice = Add(s, s)
        again = Sub(twice, s)
        y = Reshape(z, again)
    }"""
    assert outcomes(inspect(build(text), "--target", "vulkan")) == [([], 0)] * 2


def test_nnapi_fails_on_a_member_of_a_family_that_it_lacks(build, inspect):
    path = build("net (float[8] x) => (float[8] y) { y = Cos(x) }")
    assert inspect(path, "--target", "nnapi")["target"]["backends"][0]["fallbacks"][0]["fatal"]
    assert "does not load" in mnnconv("inspect", path, "--target", "nnapi").out
