import math

import numpy as np
import pytest

from tests.frontends.tflite.nets import RELU, RELU1, RELU6, case, check, fed, integers, options, single, x
from tests.support import randn

POSITIVE = np.abs(randn(2, 5)) + 0.1
FLAGS, OTHER_FLAGS = randn(2, 3, 4) > 0, randn(3, 1) > 0
NONZERO = np.int32([3, -4, 5, -2])
ANY_FLOAT = "ABS CEIL COS ELU EXP FLOOR HARD_SWISH LOGISTIC LOG_SOFTMAX NEG RELU RELU6 RELU_0_TO_1 RELU_N1_TO_1 SIGN"
COMPARISONS = ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"]
SHAPES = [((5,), ()), ((2, 1), (3,)), ((2, 3, 4), (3, 1)), ((1, 3, 2, 4), (4,)), ((2, 1, 3, 1, 2), (2, 1, 4, 2))]


@pytest.mark.parametrize(
    "net",
    [
        *(case(kind, fed(randn(2, 3, 4) * 4)) for kind in [*ANY_FLOAT.split(), "SIN", "SQUARE", "TANH", "ZEROS_LIKE"]),
        *(case(kind, fed(POSITIVE)) for kind in ("LOG", "RSQRT", "SQRT")),
        *(case(kind, fed(integers(7)), out="int32") for kind in ("ABS", "NEG", "SIGN")),
        case("ROUND", fed([-2.5, -1.5, -0.5, 0.4, 0.5, 1.5, 2.5, 2.6])),
        case("LOGICAL_NOT", fed(FLAGS), out="bool"),
        case("LOG_SOFTMAX", fed([[0.0, -200.0, 5.0]])),
        case("LEAKY_RELU", x(3, 4), opts=options("LeakyRelu", alpha=0.3)),
        *(case("GELU", x(3, 40), opts=options("Gelu", approximate=flag)) for flag in (False, True)),
        *(case("PRELU", x(2, 3, 4, 5), randn(*shape)) for shape in [(1, 1, 5), (1,), (3, 4, 5), (3, 1, 1)]),
        case("PRELU", x(2, 5), x(5)),
        *(case("SOFTMAX", x(*[3] * rank), opts=options("Softmax", beta=rank / 2)) for rank in range(1, 6)),
        *(case("L2_NORMALIZATION", x(*shape), opts=options("L2Norm")) for shape in [(5,), (1, 2, 3, 4)]),
        case("L2_NORMALIZATION", fed([[0.0, 0.0], [3e-8, 0.0]]), opts=options("L2Norm")),
        case("FAKE_QUANT", x(50), opts=options("FakeQuant", min=-1.03, max=1.4, numBits=8)),
        case("FAKE_QUANT", x(50), opts=options("FakeQuant", min=0.2, max=1.4, numBits=3)),
        *(case("CAST", fed([-2.7, 0.0, 0.5, 3.9]), out=kind) for kind in ("int32", "int64", "bool", "int8")),
        *(case("CAST", fed(integers(6, low=0, dtype=kind))) for kind in ("int32", "int64", "uint8", "int8", "bool")),
    ],
)
def test_unary(net):
    check(net)


def test_flex_erf():
    net = single("FlexErf", x(9))
    check(net, expected={"t1": np.float32([math.erf(value) for value in net.feeds["t0"]])})


@pytest.mark.parametrize(
    "net",
    [
        *(case("SUB", x(*a), x(*b, seed=1), opts=options("Sub")) for a, b in SHAPES),
        *(case("MUL", randn(*b), x(*a), opts=options("Mul", fusedActivationFunction=RELU1)) for a, b in SHAPES),
        case("ADD", x(2, 3), x(3), opts=options("Add", fusedActivationFunction=RELU)),
        case("ADD", fed(integers(9)), 3, opts=options("Add", fusedActivationFunction=RELU6), out="int32"),
        case("ADD", fed(integers(9, dtype="int64")), np.int64(3), opts=options("Add"), out="int64"),
        case("DIV", x(2, 5), fed(POSITIVE), opts=options("Div", fusedActivationFunction=RELU6)),
        case("DIV", fed(integers(5, 4)), fed(NONZERO), opts=options("Div"), out="int32"),
        *(case(kind, fed(integers(5, 4)), fed(NONZERO), out="int32") for kind in ("FLOOR_DIV", "FLOOR_MOD")),
        *(case(kind, x(5, 4), x(4)) for kind in ("FLOOR_DIV", "FLOOR_MOD", "MAXIMUM", "MINIMUM", "SQUARED_DIFFERENCE")),
        *(case(f"STABLEHLO_{kind}", x(5), x(5, seed=1)) for kind in ("ADD", "MAXIMUM", "MINIMUM", "MULTIPLY")),
        *(case(kind, fed(integers(9, 4, low=-4, high=5)), fed(NONZERO), out="bool") for kind in COMPARISONS),
        *(case(kind, x(5, 4), 0.2, out="bool") for kind in ("LESS", "GREATER_EQUAL")),
        *(case(kind, fed(FLAGS), fed(OTHER_FLAGS), out="bool") for kind in ("LOGICAL_AND", "LOGICAL_OR", "EQUAL")),
        case("POW", fed(POSITIVE), x(5)),
        case("ATAN2", x(9), x(9, seed=1)),
        case("BITWISE_XOR", fed(integers(4)), fed(NONZERO), out="int32"),
        case("RIGHT_SHIFT", fed([-77, 77, 5, 1024]), fed([2, 2, 0, 7]), out="int32"),
        case("ADD_N", x(2, 3), x(2, 3, seed=1), randn(2, 3, seed=2)),
        case("SELECT", fed([True, False]), x(2, 2), x(2, 2, seed=1)),
        case("SELECT", fed(FLAGS), x(2, 3, 4), x(2, 3, 4, seed=1)),
        case("SELECT_V2", fed(OTHER_FLAGS), x(2, 1, 4), 0.5),
    ],
)
def test_binary(net):
    check(net)


def reduction(kind, source, axes, keep=False, out="float32"):
    return case(kind, source, axes, opts=options("Reducer", keepDims=keep), out=out)


@pytest.mark.parametrize(
    "net",
    [
        *(
            reduction(kind, x(*shape), axes, keep)
            for kind in ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD")
            for shape, axes, keep in [((4,), 0, False), ((2, 3, 4, 5), [1, 2], True), ((2, 3, 2, 2, 3), [-1, 1], False)]
        ),
        reduction("MEAN", x(2, 3, 4, 5), [2, 1, 1]),
        reduction("MEAN", fed(integers(6, 3)), [1], out="int32"),
        reduction("SUM", x(2, 3), np.zeros(0, np.int32)),
        *(reduction(kind, fed(FLAGS), [0], out="bool") for kind in ("REDUCE_ANY", "REDUCE_ALL")),
        case("ARG_MAX", x(2, 3, 4), -1, opts=options("ArgMax", outputType=4), out="int64"),
        case("ARG_MAX", fed([1, 7, 7, 0]), [0], opts=options("ArgMax", outputType=2), out="int32"),
        case("ARG_MIN", x(2, 3, 4, 2), 1, opts=options("ArgMin", outputType=2), out="int32"),
        *(
            case("CUMSUM", x(2, 3, 4), axis, opts=options("Cumsum", exclusive=exclusive, reverse=reverse))
            for axis, exclusive, reverse in [(0, False, False), (1, True, False), (-1, False, True), (1, True, True)]
        ),
        case("TOPK_V2", x(2, 3, 7), 3, out=["float32", "int32"]),
        case("TOPK_V2", x(7), fed(2), out=["float32", "int32"]),
    ],
)
def test_reduction(net):
    check(net)
