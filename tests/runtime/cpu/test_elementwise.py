import itertools

import numpy as np
import pytest

from mnnconv.ir import BOOL, F32, I8, I32, U8, ops
from mnnconv.ir.ops.elementwise import BINARY, COMPARISONS, UNARY
from tests.runtime.cpu.harness import trace
from tests.support import randn

SPECIAL = np.array(
    [0, -0.0, 0.5, -0.5, 1, -1, 1.5, 2.5, -3, 1e-20, 88.5, 100, -200, 1e10, np.inf, -np.inf, np.nan], F32
)
INTEGERS = np.array([0, 1, -1, 2, 7, -7, 100, 2**31 - 1, -(2**31)], I32)
FUNCTIONS = [*(ops.Unary(kind) for kind in UNARY if kind != "not"), ops.Clip(-1, 2), ops.LeakyRelu(0.1), ops.Elu(1.3)]


def test_functions_are_right_for_each_element(backend):
    x = np.concatenate([SPECIAL, np.linspace(-12, 12, 1001), np.geomspace(1e-6, 80, 500)], dtype=F32)
    graph = trace(lambda x: [op(x) for op in FUNCTIONS], x)
    for op, actual, expected in zip(FUNCTIONS, backend.compile(graph).run([x]), graph.eval([x]), strict=True):
        # These three multiply x by a factor that is good to about 1e-7, however small that factor is.
        floor = 1e-6 if op in map(ops.Unary, ["gelu", "gelu_tanh", "hardswish"]) else 2e-38
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=floor, err_msg=str(op))


def test_float_operations_on_special_values(backend):
    a, b = np.append(SPECIAL, randn(20))[:, None], np.append(SPECIAL, randn(20, seed=1))
    kinds = [kind for kind in BINARY if kind not in ("and", "or", "xor", "shl", "shr")]
    graph = trace(lambda a, b: [ops.Binary(kind)(a, b) for kind in kinds], a, b)
    for kind, actual, expected in zip(kinds, backend.compile(graph).run([a, b]), graph.eval([a, b]), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=2e-38, err_msg=kind)


def test_powers(check):
    check(lambda x: [ops.Binary("pow")(x, p) for p in (2.0, -1.0, 3.0, -0.75)], 1 + np.abs(randn(3, 40)))
    check(lambda x: [ops.Unary("tanh")(ops.Binary("pow")(x, p)) for p in (2.0, 3.0, 0.5)], randn(3, 40))


def test_integers_and_booleans(check):
    logical = ["and", "or", "xor", "min", "max", *sorted(COMPARISONS)]
    arithmetic = ["add", "sub", "mul", "div", "floordiv", "mod", "fmod"]
    check(lambda a, b: [ops.Binary(kind)(a, b) for kind in logical + arithmetic], INTEGERS[:, None], INTEGERS)
    check(lambda x: [ops.Unary(kind)(x) for kind in ("not", "neg", "square")], INTEGERS)
    a, b = randn(5, 19) > 0, randn(19) > 0
    check(lambda a, b: [ops.Unary("not")(a), *(ops.Binary(kind)(a, b) for kind in logical)], a, b)


@pytest.mark.parametrize("dtype", [F32, I32, BOOL], ids=str)
def test_select(check, dtype):
    a, b = (randn(3, 1, 21) * 2).astype(dtype), (randn(4, 1) * 2).astype(dtype)
    check(ops.Select(), randn(4, 21) > 0, a, b)
    check(lambda a: ops.Select()(randn(4, 21) > 0, a, b), a)


def test_casts(check):
    dtypes = [F32, I32, BOOL, I8, U8]
    for source in dtypes:
        x = np.clip(np.abs(randn(7, 9)) * 40 - 5, 0, 127).astype(source)
        check(lambda x: [x.transpose((1, 0)).astype(dtype) for dtype in dtypes], x)
    check(lambda x: [x.astype(I32), x.astype(BOOL)], np.array([-2.7, -0.3, 0.3, 1e9], F32))
    check(lambda x, y: [x.astype(F32), y.astype(F32)], np.array([-128, 127], I8), np.array([255, 128], U8))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((), ()),
        ((5000,), ()),
        ((2, 3, 4, 21), (3, 1, 1)),
        ((4, 1, 5), (1, 300, 1)),
        ((700, 3), (3,)),
        ((128, 2), (2,)),
        ((700, 3), (700, 1)),
        ((2, 1) * 4, (1, 2) * 4),
    ],
    ids=str,
)
def test_broadcasting(check, a, b):
    check(lambda a, b: [a - b, b / a], randn(*a), randn(*b, seed=1))


def test_operands_in_any_layout(check):
    for perm in itertools.permutations(range(3)):
        b = randn(5, 18, 7, seed=1).transpose(np.argsort(perm))
        check(lambda a, b, perm=perm: b.transpose(perm) * a.slice(2, None, None, -2), randn(5, 18, 14), b)


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_parameters_per_channel(check, axis):
    x = randn(3, 19, 17)
    scale, shift = randn(x.shape[axis]), randn(x.shape[axis], seed=1)
    assert check(lambda x: ops.RELU(ops.ChannelAffine(axis)(x, scale, shift)), x) == ["element-wise + relu"]
    check(ops.PRelu(axis), x, scale)


def test_a_result_replaces_only_an_operand_that_is_no_longer_needed(check):
    def graph(x):
        a = x * 2.0
        b = a + 1.0
        c = b * b.transpose((1, 0))
        return (c - c.slice(0, 0, 1)) * a + 3.0

    check(graph, randn(40, 40))
