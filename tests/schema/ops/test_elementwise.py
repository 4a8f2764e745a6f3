import itertools
from typing import get_args

import numpy as np
import pytest

from mnnconv import schema
from mnnconv.ir import BOOL, DTYPES, F32, I8, I32, I64, U8, Const, ops
from mnnconv.schema.ops.pointwise import gelu
from tests.schema.cases import check, graph_of, ints, round_trip
from tests.support import check_graph, randn, stock, targets

WIDE = np.array([0, 1e-6, 1e-3, 0.3, 0.5, 1, 1.5, 2.5, 3, 4.2, 7, 20, 80], F32)
WIDE = np.concatenate([WIDE, -WIDE])


@pytest.mark.parametrize("kind", [kind for kind in get_args(ops.UnaryKind) if kind != "not"])
def test_unary_is_right_element_by_element(kind, tmp_path):
    if kind in ("rsqrt", "reciprocal"):
        targets.active.remove(("3.0.0", "high"))  # its x86 wheel gives NaN for a division by zero
    graph = graph_of(ops.Unary(kind), WIDE)
    check_graph(graph, {"x0": WIDE})
    schema.write(graph, tmp_path / "m.mnn", source="ONNX")
    absolute = {"expm1": 0, "log1p": 0}.get(kind, 1e-6)
    np.testing.assert_allclose(
        stock().run(tmp_path / "m.mnn", {"x0": WIDE})["y0"], graph.eval([WIDE])[0], 1e-4, absolute
    )
    assert round_trip(graph)[1] == ["Unary"]


def test_saturating_functions_take_huge_arguments():
    x = np.array([-1e30, -1e4, -200, 200, 1e4, 1e30], F32)
    kinds = ["tanh", "sigmoid", "erf", "softplus", "silu", "gelu", "gelu_tanh", "hardswish", "round", "floor", "atan"]
    check(lambda x: [ops.Unary(kind)(x) / ops.Binary("max")(x, 1.0) for kind in kinds], x, unknown=False)


@pytest.mark.parametrize(
    "op",
    [
        ops.RELU,
        ops.RELU6,
        ops.Clip(-1, 2),
        ops.Clip(high=1),
        ops.Clip(-0.5),
        ops.Clip(2, 1),
        *map(ops.LeakyRelu, (0.1, 2, -1)),
        ops.Elu(0.7),
    ],
    ids=str,
)
def test_activations(op):
    check(op, randn(2, 3, 5) * 4)
    check(op, np.array([-3e38 if op == ops.RELU else -np.inf, np.inf, -1, 1] * 5, F32), unknown=False)


@pytest.mark.parametrize("dtype", [F32, I32, I64, I8, U8, BOOL], ids=str)
def test_every_binary_op(dtype):
    def operands(seed, *shape):
        x = randn(*shape, seed=seed) * 3 if dtype == F32 else ints(*shape, low=-100, high=100, seed=seed)
        return (x > 0 if dtype == BOOL else np.where(x == 0, 1, x)).astype(dtype)

    def every(a, b):
        for kind in get_args(ops.BinaryKind):
            if dtype == BOOL and kind not in ("and", "or", "xor", "min", "max", "eq", "ne", "lt", "le", "gt", "ge"):
                continue
            if kind in (("and", "or", "xor", "shl", "shr") if dtype == F32 else ("atan2",)):
                continue
            yield ops.Binary(kind)(a, b % 4 if kind in ("pow", "shl", "shr") and dtype != F32 else b)

    check(lambda a, b: list(every(a, b)), operands(0, 3, 1, 9), operands(1, 4, 9), unknown=False)


def test_integer_ops_keep_every_bit():
    a = np.array([2**24 + 1, -(2**30) - 1, 2**30 + 3, 7, -7, 16777217, 5, 9, 2**24 + 1], I32)
    b = np.array([2**24, 3, -5, -2, 2, 16777216, 5, 9, 1], I32)
    kinds = ["add", "sub", "div", "floordiv", "mod", "fmod", "min", "max", "eq", "ne", "lt", "le", "gt", "ge"]
    unary = ["abs", "neg", "sign", "not"]
    check(lambda a, b: [*(ops.Binary(k)(a, b) for k in kinds), *(ops.Unary(k)(a) for k in unary)], a, b, unknown=False)


def test_integer_products_keep_every_bit():
    a, b = np.array([2**24 + 1, 46341, -46339, 2**31 - 1, -7], I32), np.array([127, 46339, 46337, 1, 300_000_007], I32)
    check(lambda a, b: [a * b, ops.Binary("sqdiff")(a % 40_000, 1)], a, b)


def test_finding_nans():
    check(lambda x: [ops.Binary("ne")(x, x), ops.Binary("eq")(x, x)], np.array([np.nan, -1, 0, 2] * 3, F32))


def test_comparisons_of_negative_numbers_zeros_and_nans():
    targets.active.remove(("3.0.0", "high"))  # its x86 wheel finds a NaN equal to anything
    a, b = (np.array(v, F32) for v in ([-1, -2, -0.0, 0, np.nan, 1, np.nan], [-2, -1, 0, -0.0, 1, np.nan, np.nan]))
    check(
        lambda a, b: [ops.Binary(k)(a, c) for k in ("lt", "le", "gt", "ge", "eq", "ne") for c in (b, 0.0, -1.0)], a, b
    )


def test_shifts_by_any_amount():
    a, b = np.array([-77, 77] * 4, I32), np.array([0, 3, 31, 31, 32, 40, -1, -1], I32)
    check(lambda a, b: [ops.Binary("shl")(a, b), ops.Binary("shr")(a, b)], a, b)


def test_float_division_at_its_edges():
    a, b = np.array([1, 1e8, -1e8, 5, -5, 0, 6, -6], F32), np.array([0.1, 3, 3, -2, 2, -3, 3, 3], F32)
    check(lambda a, b: [ops.Binary(kind)(a, b) for kind in ("floordiv", "mod", "fmod")], a, b, tolerance=1e-7)
    assert round_trip(graph_of(ops.Binary("mod"), a, b))[1] == ["Binary"]


def test_powers_of_negative_bases():
    check(ops.Binary("pow"), np.array([-2, -2, -0.5, 0, 0, -3], F32), np.array([2, 3, -2, 0, 2, 0.5], F32))
    check(ops.Binary("pow"), np.array([2, -1, 1, -3], I32), np.array([-1, -3, -2, 3], I32))


SHAPES = [(), (1,), (3,), (2, 1, 3), (1, 2, 1), (2, 1, 3, 1, 2, 1), (1, 2, 1, 2, 1, 3)]


@pytest.mark.parametrize("first", SHAPES, ids=str)
def test_broadcasting(first):
    arrays = [randn(*first), *(randn(*shape, seed=1) for shape in SHAPES)]
    check(lambda a, *rest: [y for b in rest for y in (a - b, ops.Binary("lt")(b, a), ops.RELU(a + b))], *arrays)


@pytest.mark.parametrize("shapes", list(itertools.product([(), (3,), (2, 1), (2, 3)], repeat=2)), ids=str)
def test_select_broadcasts_each_operand(shapes):
    conditions = [randn(*shape, seed=2) > 0 for shape in [(), (2, 1), (2, 3)]]
    check(
        lambda a, b, *cs: [ops.Select()(c, a, b) for c in cs], randn(*shapes[0]), randn(*shapes[1], seed=1), *conditions
    )


def test_a_mask_of_infinities_reaches_softmax():
    mask = np.array([[0, -np.inf, 0, np.finfo(F32).min]], F32)
    check(
        lambda x, m: [ops.Softmax(1)(x + m), ops.Softmax(1)(ops.Select()(m.astype(BOOL), -np.inf, x))],
        randn(3, 4),
        mask,
    )


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_casts(dtype):
    x = np.array([0, -0.0, 1, 2.7, 100, 0.4, 127, 3, 9], F32).astype(dtype)
    check(lambda x: [x.astype(other) for other in DTYPES], x, unknown=False)


def test_casts_between_integers_wrap():
    check(
        lambda x: [x.astype(I8), x.astype(U8), x.astype(U8).astype(I8), x.astype(I8).astype(U8)],
        ints(20, low=-300, high=300),
    )


@pytest.mark.parametrize(
    ("shape", "axis"), [((2, 5), 1), ((2, 5, 3), 1), ((2, 5, 3, 2), 1), ((2, 3, 2, 5), 3), ((2, 5, 1, 2, 3), 1)]
)
def test_per_channel_ops(shape, axis):
    def both(x, v):
        vectors = [v, Const(randn(5, seed=3))]
        return [y for v in vectors for y in (ops.ChannelAffine(axis)(x, v, randn(5)), ops.PRelu(axis)(x, v))]

    check(both, randn(*shape), randn(5, seed=1))


def test_logic_comes_back_as_logic():
    def logic(a, b):
        return ops.Select()(ops.Unary("not")(ops.Binary("and")(ops.Binary("lt")(a, b), ops.Binary("gt")(a, 0.0))), a, b)

    check(logic, randn(9), randn(9, seed=1))
    assert "Cast" not in round_trip(graph_of(logic, randn(9), randn(9)))[1]


@pytest.mark.parametrize("dtype", [I8, U8])
def test_quantize_and_dequantize(dtype):
    def both(x):
        scale, zero = np.array([0.5, 0.25, 0.01], F32), np.array([3, 0, 100], dtype)
        q = ops.Quantize(1)(x, scale, zero)
        return q, ops.Dequantize(1)(q, scale, zero)

    check(both, ints(4, 3, 2, low=-40, high=40).astype(F32) / 8)


def test_the_exact_gelu_stays_exact_in_stock(tmp_path):
    x = np.linspace(-9, 9, 4001, dtype=F32)
    graph = graph_of(ops.Unary("gelu"), x)
    schema.write(graph, tmp_path / "m.mnn", source="ONNX")
    np.testing.assert_allclose(stock().run(tmp_path / "m.mnn", {"x0": x})["y0"], graph.eval([x])[0], 3e-7, 1e-6)


@pytest.mark.parametrize("kind", ["gelu", "gelu_tanh"])
def test_gelu_as_it_is_written_survives_float16(kind):
    x = np.linspace(-300, 300, 60001).astype(np.float16)
    graph = graph_of(lambda x: gelu(kind, x), x.astype(F32))
    arrays = {graph.inputs[0]: x}
    with np.errstate(over="ignore"):
        for node in graph.nodes:
            operands = (v.array if v.fixed else arrays[v] for v in node.inputs)
            arrays[node.output] = node.op.eval(*(a.astype(np.float16).astype(F32) for a in operands))
    np.testing.assert_allclose(arrays[graph.results[0]], ops.Unary(kind).eval(x.astype(F32)), 2e-3, 1e-3)


def test_the_absolute_value_of_nan_is_not_finite():
    check(lambda x: ops.Binary("lt")(ops.Unary("abs")(x), np.inf), np.array([np.nan, -np.inf, -1, -0.0] * 3, F32))
