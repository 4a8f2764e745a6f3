"""int16, uint16 and uint32 over their whole ranges. A file holds them as int32."""

import numpy as np
import pytest

import mnnconv
from mnnconv.errors import UnsupportedError, UsageError
from tests.frontends.onnx.models import integers, parse, reference, saved, translated
from tests.support import check_model, randn

COMMON = """
    sum = Add(a, b)
    difference = Sub(a, b)
    product = Mul(a, b)
    quotient = Div(a, b)
    remainder = Mod(a, b)
    inverted = BitwiseNot(a)
    less = Less(sum, b)
    same = Equal(a, b)
    joined = Concat <axis = 0> (a, product)
    doubled = Add(joined, joined)
    real = Cast <to = 1> (difference)
    signed = Cast <to = 6> (a)
    wide = Add(signed, signed)
    back = CastLike(wide, a)
    short = Cast <to = 5> (a)
"""
UNSIGNED = """
    left = BitShift <direction = "LEFT"> (a, n)
    right = BitShift <direction = "RIGHT"> (a, n)
    largest = Max(a, b)
"""


def as_int32(arrays):
    return {k: x.astype(np.int32) if x.dtype.name in ("int16", "uint16", "uint32") else x for k, x in arrays.items()}


def check(model, feeds):
    with saved(model) as path:
        check_model(path, as_int32(feeds), as_int32(reference(path, [feeds])[0]))


@pytest.mark.parametrize("kind", ["int16", "uint16", "uint32"])
def test_arithmetic_wraps(kind):
    limits = np.iinfo(kind)
    a, b = (integers(40, low=limits.min, high=limits.max, dtype=kind, seed=i) for i in range(2))
    b[:20] = np.arange(1, 21)
    lines = (COMMON + UNSIGNED * (kind == "uint32")).split("\n")
    names = [line.split()[0] for line in lines if line.strip()]
    model = parse(f"g ({kind}[40] a, {kind}[40] b, {kind}[40] n) => ({', '.join(names)}) {{ {' '.join(lines)} }}")
    check(model, {"a": a, "b": b, "n": integers(40, low=0, high=31, dtype=kind)})


def test_casts_from_floats_and_sixteen_bit_quantization():
    model = parse(
        """g (float[3] x, float[30] y, uint16 zero) => (a, b, q, c) <float scale = {0.00005}> {
        a = Cast <to = 12> (x)
        b = Cast <to = 1> (a)
        q = QuantizeLinear(y, scale, zero)
        c = DequantizeLinear(q, scale, zero)
    }""",
        21,
    )
    check(model, {"x": np.float32([7.9, 2e9, 4e9]), "y": randn(30), "zero": np.array(30000, np.uint16)})


def test_a_uint32_beyond_int32_cannot_become_an_int64(tmp_path):
    with saved(parse("g (uint32[2] x) => (int64[2] y) { y = Cast <to = 7> (x) }")) as source:
        session = mnnconv.Session(mnnconv.convert(source, tmp_path / "m.mnn", verify=True).path)
    assert session.run({"x": np.int32([5, 2**31 - 1])})["y"].tolist() == [5, 2**31 - 1]
    with pytest.raises(UsageError, match="does not fit"):
        session.run({"x": np.uint32([5, 2**31]).view(np.int32)})


def test_an_op_that_would_misread_the_bits_is_refused():
    with pytest.raises(UnsupportedError, match="ReduceMean: tensors of uint32"):
        translated(parse("g (uint32[2] x) => (y) { y = ReduceMean(x) }"))
