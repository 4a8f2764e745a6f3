"""int64 gives the exact value, an error that names the node, or a refusal. Stock computes it in 32 bits."""

import numpy as np
import pytest

import mnnconv
from mnnconv import schema
from mnnconv.errors import UnsupportedError, UsageError
from mnnconv.ir import ops
from mnnconv.stock.client import StockError
from tests.frontends.onnx.models import check, integers, parse, saved
from tests.support import randn, stock
from tests.support.checks import BACKENDS

IDS = np.int64([0, 1, 2147, 2148, 70000, 2**20 - 1, -5, -(2**20), 2**31 - 1, -(2**31)])
SMALL_IDS = IDS[:8]


def model(nodes, inputs="int64[n] a", output="int64[?]", **constants):
    return parse(f"g ({inputs}) => ({output} y) {{ {nodes} }}", **{k: np.asarray(v) for k, v in constants.items()})


def converted(source, folder):
    with saved(source) as path:
        return mnnconv.convert(path, folder / "m.mnn").path


def test_hashed_lookup():
    lookup = model(
        "p = Mul(a, k) i = Mod(p, m) y = Gather(t, i)", output="float[?,2]", k=1000003, m=1009, t=randn(1009, 2)
    )
    assert not check(lookup, {"a": IDS}).module_reasons


@pytest.mark.parametrize("fmod", [0, 1])
@pytest.mark.parametrize("modulus", [1009, 46349, -1000003, 1_000_000_007, 2**31 - 1, 2**19])
def test_product_by_a_modulus(modulus, fmod):
    ids = np.concatenate([IDS, integers(300, low=-(2**31), high=2**31 - 1)]) // (1 << 12 if fmod else 1)
    # onnxruntime takes fmod in double precision, so the product stays below 2**53 there.
    check(model(f"p = Mul(a, k) y = Mod <fmod = {fmod}> (p, m)", k=2654435761, m=modulus), {"a": ids})


def test_product_of_inputs_by_a_modulus_that_is_an_input():
    a, b = (integers(500, low=-(2**31), high=2**31 - 1, seed=seed) for seed in (0, 1))
    m = integers(500, low=1, high=2**31 - 1) >> integers(500, low=0, high=30) | 1
    source = model("p = Mul(a, b) s = Add(p, k) y = Mod(s, m)", "int64[n] a, int64[n] b, int64[n] m", k=2**40 + 3)
    check(source, {"a": a, "b": b, "m": m}, {"a": a, "b": b, "m": -m})


HASHES = {
    "linear congruence": ("p = Mul(a, k) s = Add(p, c) y = Mod(s, m)", {"k": 1103515245, "c": 12345, "m": 2**31}),
    "mask": ("p = Mul(a, k) y = BitwiseAnd(p, m)", {"k": 6364136223846793005, "m": 2**30 - 1}),
    "xor": ("p = Mul(a, k) q = Mul(a, a) x = BitwiseXor(p, q) y = Mod(x, m)", {"k": 2654435761, "m": 2**19}),
    "spelled out": ("p = Mul(a, k) q = Div(p, m) r = Mul(q, m) y = Sub(p, r)", {"k": 1000003, "m": 1009}),
    "square": ("p = Pow(a, k) n = Neg(p) y = Mod(n, m)", {"k": 2, "m": 999983}),
    "several moduli": (
        "u = Unsqueeze(a, one) p = Mul(u, k) r = Mod(p, m) y = Reshape(r, flat)",
        {"one": [1], "flat": [-1], "k": [1000003, 31], "m": [1009, 1_000_000_007]},
    ),
    "polynomial": (
        "u = Reshape(a, rows) p = Mul(u, k) s = ReduceSum <keepdims = 0> (p, one) y = Mod(s, m)",
        {"rows": [-1, 4], "one": [1], "k": [31**5, 31**4, 31**3, 1], "m": 1_000_000_007},
    ),
}


@pytest.mark.parametrize(("nodes", "constants"), HASHES.values(), ids=HASHES)
def test_hashes_are_exact(nodes, constants):
    check(model(nodes, **constants), {"a": SMALL_IDS})


def test_a_hash_that_would_wrap_in_the_source_fails(tmp_path):
    source = model("p = Mul(a, k) s = Add(p, a) q = Mul(s, k) [hash] y = Mod(q, m)", k=1000003, m=1009)
    check(source, {"a": SMALL_IDS})
    path = converted(source, tmp_path)
    with pytest.raises(UsageError, match=r"node 'hash[#\d]*': this remainder is exact only for operands from"):
        mnnconv.Session(path).run({"a": IDS})
    with pytest.raises(StockError):
        stock().run(path, {"a": IDS})


BIG = 2**31 - 1
OVERFLOWS = {
    "Mul(a, a)": ([46340, -3], [70000, 1]),
    "Add(a, a)": ([2**30 - 1, -(2**30)], [2**30, 0]),
    "Sub(a, two)": ([2 - 2**31, 0], [-BIG, 0]),
    "Neg(a)": ([BIG, -BIG], [-(2**31), 0]),
    "Abs(a)": ([BIG, -BIG], [-(2**31), 0]),
    "Pow(a, two)": ([46340, -3], [70000, 1]),
    "Pow(two, a)": ([30, 0], [64, 0]),
    "CumSum(a, zero)": ([2**30, 2**30 - 1, -5], [2**30, 2**30, -5]),
    "CumSum <exclusive = 1, reverse = 1> (a, zero)": ([-5, 2**30, 2**30 - 1], [-5, 2**30, 2**30]),
    "ReduceSum(a)": ([BIG, BIG, -BIG], [BIG, 1]),
    "ReduceProd(a)": ([46340, 46340], [65536] * 4),
    "ReduceSumSquare(a)": ([30000, 30000], [40000, 40000]),
    "MatMul(a, a)": ([30000, 30000], [40000, 40000]),
    'Einsum <equation = "i,i->"> (a, a)': ([30000, 30000], [40000, 40000]),
    'ScatterElements <reduction = "add"> (a, first, ones)': ([BIG - 2, 0], [BIG - 1, 0]),
}


@pytest.mark.parametrize(("node", "fitting", "too_large"), [(k, *v) for k, v in OVERFLOWS.items()], ids=OVERFLOWS)
def test_a_result_is_exact_or_an_error(node, fitting, too_large, tmp_path):
    source = model(f"[culprit] y = {node}", output="int64[]", two=2, zero=0, first=[0, 0], ones=[1, 1])
    check(source, {"a": np.int64(fitting)})
    path = converted(source, tmp_path)
    again = mnnconv.convert(path, tmp_path / "again.mnn", optimize_level=2).path
    for session in (*(mnnconv.Session(path, backend) for backend in BACKENDS), mnnconv.Session(again)):
        with pytest.raises(UsageError, match=r"node 'culprit(#\d+)?': its int64 result .* does not fit"):
            session.run({"a": too_large})


@pytest.mark.parametrize("number", [3e9, -3e9, 2.0**31, 1e30, np.inf, np.nan])
def test_a_cast_is_exact_or_an_error(number, tmp_path):
    source = model("[culprit] y = Cast <to = 7> (a)", "float[n] a")
    check(source, {"a": np.float32([-(2**31), 2**31 - 128, -1.9, 1.9])})
    with pytest.raises(UsageError, match="node 'culprit': its int64 result"):
        mnnconv.Session(converted(source, tmp_path)).run({"a": [1.0, number]})


def test_an_undefined_cast_that_is_discarded_is_no_error():
    """T5's buckets of relative positions take the logarithm of a distance of 0."""
    nodes = """f = Cast <to = 1> (a) l = Log(f) i = Cast <to = 7> (l) s = Add(i, near) far = Min(s, last)
        small = Less(a, near) y = Where(small, a, far)"""
    check(model(nodes, near=8, last=15), {"a": np.int64([0, 3, 8, 100, 10**6])})


def test_an_integer_to_a_float_power_is_exact():
    check(
        model("y = Pow(a, e)", "int64[n] a, float[n] e"), {"a": np.int64([5001, 9, 2]), "e": np.float32([2, 0.5, -1])}
    )


def test_arithmetic_on_sizes_is_exact_and_is_settled_by_the_plan(tmp_path):
    source = model("s = Shape(a) y = Mul(s, s)", "bool[n] a")
    check(source, {"a": np.zeros(4099, bool)})
    session = mnnconv.Session(converted(source, tmp_path))
    assert not [step for step in session.profile({"a": np.zeros(5, bool)}) if "Binary" in step.op]
    with pytest.raises(UsageError, match="4900000000 does not fit"):
        session.run({"a": np.zeros(70000, bool)})


def test_a_result_that_is_proven_to_fit_is_not_checked(tmp_path):
    source = model("c = Clip(a, zero, k) p = Mul(c, k) y = Add(p, c)", zero=0, k=30000)
    check(source, {"a": IDS})
    assert not any(
        isinstance(node.op, ops.CheckedBinary) for node in schema.read(converted(source, tmp_path)).graph.nodes
    )


@pytest.mark.parametrize("nodes", ["y = Mul(a, k)", "y = Mul(a, a)", "s = Add(a, a) y = Sub(s, k)"])
def test_int32_wraps_as_in_the_source(nodes):
    check(model(nodes, "int32[n] a", "int32[n]", k=np.int32(1000003)), {"a": IDS.astype(np.int32)})


REFUSED = [
    "[culprit] y = Mul(a, k)",
    "s = Add(a, k) u = Unsqueeze(s, one) [culprit] p = Mul(k, u) y = Div(p, k)",
    "p = Mul(a, fifty) [culprit] y = Mul(p, fifty)",
    "[culprit] p = Mul(a, k) r = Mod(p, fifty) y = Max(p, r)",
]


@pytest.mark.parametrize("nodes", REFUSED)
def test_a_factor_that_ids_overflow_is_refused(nodes, tmp_path):
    with pytest.raises(UnsupportedError, match=r"overflows for inputs below 2\^20.*\(node 'culprit'\)"):
        converted(model(nodes, output="int64[]", k=2049, fifty=50, one=[1]), tmp_path)


ORDINARY = {
    "the largest factor": "k = Constant <value_int = 2048> () y = Mul(a, k)",
    "a size": "s = Shape(a) y = Mul(s, big)",
    "positions": "p = NonZero(a) y = Mul(p, big)",
    "a count": "s = CumSum(a, zero) d = ReduceSum(s) y = Mul(d, hop)",
    "a flat index": "p = Mul(a, big) i = Add(p, a) y = Gather(table, i)",
    "a number of samples": "n = ReduceMax(a) c = Mul(n, big) y = Slice(table, first, c)",
    "an attention mask": "m = Sub(one, a) p = Mul(m, big) u = Unsqueeze(p, first) "
    "f = Cast <to = 1> (u) y = Cast <to = 7> (f)",
}


@pytest.mark.parametrize("nodes", ORDINARY.values(), ids=ORDINARY)
def test_ordinary_arithmetic_is_not_refused(nodes):
    constants = {"big": 10000, "hop": 320, "zero": 0, "one": 1, "first": [0], "table": np.arange(20000)}
    check(model(nodes, output="int64[]", **constants), {"a": np.int64([1, 0, 1])})


def test_constants_beyond_int32(tmp_path):
    check(model("y = Min(a, k)", k=3 * 10**9), {"a": IDS})
    check(model("c = Cast <to = 6> (k) w = Cast <to = 7> (c) y = Max(a, w)", k=2**63 - 1), {"a": IDS})
    for nodes in ("y = Max(a, k)", "y = Add(a, k)", "y = Clip(a, k)"):
        with pytest.raises(UnsupportedError, match="does not fit in int32"):
            converted(model(nodes, k=2**63 - 1), tmp_path)
