"""The ways in which a random graph grows. Each step adds a few nodes, and gives the tensors that others may read.

Steps keep away from poles, and from jumps on rounded numbers, where right answers could differ by any amount.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto, helper

from fuzzing.builder import Builder, Rejected, Traced

Step = Callable[[Builder], Traced | list[Traced]]

STEPS: list[Step] = []
FAR = 2**63 - 1
ACTIVATIONS = (
    "Relu", "Relu", "Relu", "Clip", "Clip", "PRelu", "LeakyRelu", "Elu", "Celu", "Selu", "Sigmoid", "HardSigmoid",
    "HardSwish", "Tanh", "Softplus", "Softsign", "Mish", "Gelu", "Erf", "Exp", "Sin", "Cos", "Atan", "Sinh", "Cosh",
    "Asinh", "Abs", "Neg", "Sqrt", "Log", "Reciprocal",
)  # fmt: skip


def step(weight: int = 1, into: list[Step] = STEPS):
    """Register a step. It is drawn in proportion to its `weight`."""

    def register(function):
        into.extend([function] * weight)
        return function

    return register


def _image(b: Builder) -> Traced:
    return b.pick(lambda x: x.rank >= 3 and x.shape[1])


def any_tensor(b: Builder, rank: int = 1) -> Traced:
    return b.pick(lambda x: x.rank >= rank, b.rng.choice(("f", "f", "fi", "fib")))


def random_axis(b: Builder, x: Traced) -> int:
    return b.rng.randrange(-x.rank, x.rank)


def random_axes(b: Builder, x: Traced) -> list[int]:
    return [axis - b.rng.choice((0, x.rank)) for axis in b.rng.sample(range(x.rank), b.rng.randint(1, x.rank))]


def _other_operand(b: Builder, x: Traced, exact: bool = False) -> Traced | np.ndarray:
    """Something that broadcasts with `x`."""

    def suits(y: Traced) -> bool:
        fits = all(m == n or 1 in (m, n) for m, n in zip(x.shape[::-1], y.shape[::-1], strict=False))
        return fits and y is not x and y.dtype == x.dtype and (y.exact or not exact)

    if b.rng.random() < 0.6 and any(map(suits, b.tensors)):
        return b.pick(suits, x.dtype.kind)
    shape = [n if n and b.rng.random() < 0.5 else 1 for n in x.shape[b.rng.randint(0, x.rank) :]]
    return b.random(*shape) if x.dtype.kind == "f" else b.integers(-4, 5, *shape).astype(x.dtype)


def _window(b: Builder, x: Traced, dilated: bool = True) -> dict:
    """onnxruntime pads dilated windows by another rule than the standard's, so those get explicit pads."""
    count, choices = x.rank - 2, b.rng.choices
    kernel = choices((1, 2, 3, 3, 5), k=count) if b.rng.random() < 0.5 else choices((1, 3)) * count
    fields = {"kernel_shape": kernel, "strides": choices((1, 1, 1, 2, 3), k=count)}
    if b.rng.random() < 0.2 and all(k >= s for k, s in zip(kernel, fields["strides"], strict=True)):
        return fields | {"auto_pad": b.rng.choice(("SAME_UPPER", "SAME_LOWER", "VALID"))}
    fields["pads"] = [b.rng.randrange(k) for k in kernel * 2] if b.rng.random() < 0.5 else [k // 2 for k in kernel * 2]
    return fields | ({"dilations": choices((1, 2), k=count)} if dilated and b.rng.random() < 0.25 else {})


@step(6)
def convolution(b):
    x = _image(b)
    fields, channels = _window(b, x), x.shape[1]
    group = b.rng.choice((1, 1, channels, math.gcd(channels, 6)))
    outputs = group * b.rng.choice((1, 1, 2) if group == channels > 1 else (1, 3, 4, 8, 17))
    transposed = b.rng.random() < 0.25
    directions = (channels, outputs // group) if transposed else (outputs, channels // group)
    w = b.random(
        *directions, *fields["kernel_shape"], scale=(channels // group * math.prod(fields["kernel_shape"])) ** -0.5
    )
    if transposed and "pads" in fields:
        fields["output_padding"] = [b.rng.randrange(stride) for stride in fields["strides"]]
    bias = b.rng.choice(([], [b.random(outputs)]))
    return b("ConvTranspose" if transposed else "Conv", x, w, *bias, group=group, **fields)


@step(3)
def pooling(b):
    x, op = b.pick(lambda x: x.rank >= 3), b.rng.choice(("MaxPool", "AveragePool", "MaxPool", "AveragePool", "LpPool"))
    if b.rng.random() < 0.2:
        return b(f"Global{op}", x)
    fields = _window(b, x, dilated=op == "MaxPool")
    if "pads" in fields:
        fields["ceil_mode"] = b.rng.randrange(2)
    # For a window that overhangs the whole input, what onnxruntime counts depends on the opset.
    fits = all(k <= n for k, n in zip(fields["kernel_shape"], x.smallest_shape[2:], strict=True))
    if op == "LpPool" and not fits:
        raise Rejected
    if op == "AveragePool":
        fields["count_include_pad"] = b.rng.randrange(2) if fits else 0
    return b(op, x, **fields)


@step(3)
def normalization(b):
    op = b.rng.choice(
        ("BatchNormalization", "BatchNormalization", "InstanceNormalization", "LayerNormalization", "LRN")
    )
    if op == "LayerNormalization":
        x = b.pick(lambda x: x.rank and x.shape[-1])
        sizes = x.shape[-b.rng.choice((1, 1, 2) if None not in x.shape[-2:] else (1,)) :]
        return b(op, x, b.random(*sizes), b.random(*sizes), axis=-len(sizes), epsilon=0.02)
    x = _image(b)
    if op == "LRN":
        return b(op, x, size=b.rng.choice((1, 3, 5)), alpha=0.3, bias=1.5)
    scale, bias, mean, variance = b.random(4, x.shape[1])
    return b(op, x, scale, bias, *((mean, variance + 1.5) if op == "BatchNormalization" else ()), epsilon=0.02)


@step(6)
def activation(b):
    x, op = b.pick(), b.rng.choice(ACTIVATIONS)
    if op == "Clip":
        return b(op, x, *b.rng.choice(((0.0, 6.0), (None, 0.4), (-0.3, None), (-0.5, 0.7))))
    if op == "PRelu":
        return b(op, x, _other_operand(b, x))
    if op in ("Sqrt", "Log", "Reciprocal"):
        return b(op, b("Add", b("Abs", x), 0.5))
    return b(op, x, **({"alpha": b.rng.choice((0.1, 0.5, 1.5))} if op in ("LeakyRelu", "Elu", "HardSigmoid") else {}))


@step(6)
def arithmetic(b):
    x, op = (
        b.pick(),
        b.rng.choice(["Add", "Add", "Add", "Mul", "Mul", "Sub", "Div", "Min", "Max", "Pow", "Mean", "Sum"]),
    )
    if op == "Pow":
        return b(op, x, b.rng.choice((2.0, 3.0))) if b.rng.random() < 0.5 else b(op, b("Add", b("Abs", x), 0.5), -0.7)
    if op == "Div":
        return b(op, _other_operand(b, x), b("Add", b("Abs", x), 0.5)) if b.rng.random() < 0.5 else b(op, x, -1.7)
    return b(op, *b.rng.sample([x, _other_operand(b, x)], 2))


@step()
def spelled_out(b):
    """The patterns that passes look for, and near misses."""
    x = b.pick(lambda x: x.rank)
    match b.rng.randrange(4):
        case 0:
            return b("Mul", x, b(b.rng.choice(("Sigmoid", "HardSigmoid")), x))
        case 1:
            return b("Div", b("Mul", x, b("Clip", b("Add", x, 3.0), 0.0, b.rng.choice((6.0, 5.0)))), 6.0)
        case 2:
            return b("Mul", b("Mul", x, b("Add", b("Erf", b("Div", x, b.rng.choice((2**0.5, 1.5)))), 1.0)), 0.5)
    axes = random_axes(b, x)
    centred = b("Sub", x, b("ReduceMean", x, axes))
    variance = b("ReduceMean", b("Pow", centred, 2.0), b.rng.choice((axes, axes, [-1])))
    return b("Div", centred, b("Sqrt", b("Add", variance, 0.02)))


@step(3)
def product(b):
    x = b.pick(lambda x: x.rank)
    depth, count = x.shape[-1], b.rng.choice((1, 3, 8, 19))
    if x.rank >= 2 and (depth is None or b.rng.random() < 0.25):
        scores = b("MatMul", x, b("Transpose", x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2]))
        return b("MatMul", b("Softmax", b("Mul", scores, 0.25), axis=-1), x) if b.rng.random() < 0.5 else scores
    if depth is None:
        raise Rejected
    w = b.random(depth, count, scale=depth**-0.5)
    if x.rank == 2 and b.rng.random() < 0.6:
        flipped = b.rng.randrange(2)
        return b("Gemm", x, w.T if flipped else w, b.random(count), transB=flipped, alpha=b.rng.choice((1.0, 0.5)))
    if b.rng.random() < 0.2:
        return b("Einsum", x, w, equation=b.rng.choice(("...i,ij->...j", "...i,ij->j...", "...i,ij->...i")))
    return b("MatMul", x, b.rng.choice((w, w, w, w[:, 0], w[None])))


@step(3)
def reduction(b):
    x, op = (
        b.pick(lambda x: x.rank),
        b.rng.choice(["Mean", "Mean", "Sum", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSumExp"]),
    )
    return b(f"Reduce{op}", b("Tanh", x) if op == "Prod" else x, random_axes(b, x), keepdims=b.rng.randrange(2))


@step(2)
def along_an_axis(b):
    x, op = b.pick(lambda x: x.rank), b.rng.choice(("Softmax", "Softmax", "LogSoftmax", "CumSum"))
    if op == "CumSum":
        return b(op, x, random_axis(b, x), exclusive=b.rng.randrange(2), reverse=b.rng.randrange(2))
    return b(op, x, axis=random_axis(b, x))


@step(3)
def jump(b):
    x, flag = b.pick(lambda x: x.exact and x.rank, "fi"), b.rng.randrange(2)
    match b.rng.randrange(6):
        case 0:
            return b(b.rng.choice(("Floor", "Ceil", "Round", "Sign")), x)
        case 1:
            op = b.rng.choice(("ArgMax", "ArgMin"))
            return b(op, x, axis=random_axis(b, x), keepdims=flag, select_last_index=b.rng.randrange(2))
        case 2:
            axis = random_axis(b, x)
            return b("TopK", x, [b.rng.randint(1, x.smallest_shape[axis])], axis=axis, largest=flag, outputs=2)
        case 3:
            return b("Cast", x, to=b.rng.choice((TensorProto.INT32, TensorProto.INT64, TensorProto.BOOL)))
    return b(b.rng.choice(("Less", "Greater", "Equal", "LessOrEqual", "GreaterOrEqual")), x, _other_operand(b, x, True))


@step(3)
def discrete(b):
    x = b.pick(kinds="ib")
    if b.rng.random() < 0.3:
        return b("Cast", x, to=TensorProto.FLOAT)
    if x.dtype == bool:
        if b.rng.random() < 0.5:
            return b("Where", x, *b.rng.sample([b.pick(), b.random()], 2))
        return b(b.rng.choice(("And", "Or", "Xor")), b("Not", x), _other_operand(b, x))
    op = b.rng.choice(("Add", "Sub", "Mul", "Min", "Max", "Div", "Mod"))
    return b(op, x, x.dtype.type(b.rng.choice((-3, 2, 5))) if op in ("Div", "Mod") else _other_operand(b, x))


@step(4)
def transpose(b):
    x = any_tensor(b, 2)
    first, last = [0, x.rank - 1, *range(1, x.rank - 1)], [0, *range(2, x.rank), 1]
    return b("Transpose", x, perm=b.rng.choice((first, last, b.rng.sample(range(x.rank), x.rank))))


@step(4)
def reshape(b):
    x = any_tensor(b)
    axis = b.rng.randrange(x.rank)
    match b.rng.randrange(6):
        case 0:
            return b("Flatten", x, axis=axis)
        case 1:
            return b("Unsqueeze", x, [b.rng.randint(-x.rank - 1, x.rank)])
        case 2 if 1 in x.shape:
            return b("Squeeze", x, [x.shape.index(1)])
        case 3:
            return b("Reshape", x, [*[0] * axis, -1])
    middle = b.rng.choice(([-1], [-1, 1], [2, -1], [-1, 3]))
    head, tail = b("Shape", x, end=axis + 1), b("Shape", x, start=b.rng.randrange(axis, x.rank))
    return b("Reshape", x, b("Concat", *b.rng.choice(((head, middle), (middle, tail))), axis=0))


@step()
def sizes(b):
    x = any_tensor(b)
    size = b("Gather", b("Shape", x), random_axis(b, x))
    match b.rng.randrange(4):
        case 0:
            return b("Range", 0, size, b.rng.choice((1, 2)))
        case 1:
            return b("Div", b.pick(), b("Cast", size, to=TensorProto.FLOAT))
        case 2:
            return b("Expand", b.pick(), b("Shape", x))
    return b("Slice", x, [0], b("Unsqueeze", b("Div", b("Add", size, 1), 2), [0]), [random_axis(b, x)])


@step(3)
def cut(b):
    x = any_tensor(b)
    if b.rng.random() < 0.3:
        return b("Split", x, axis=random_axis(b, x), num_outputs=2, outputs=2)
    axes = random_axes(b, x)[:2]
    ways = ((0, FAR, 2), (1, FAR, 1), (0, -1, 1), (-2, FAR, 1), (1, 4, 1), (-1, -FAR, -1), (5, 0, -2), (0, 1, 1))
    starts, ends, steps = zip(*b.rng.choices(ways, k=len(axes)), strict=True)
    return b("Slice", x, starts, ends, axes, steps)


@step(3)
def join(b):
    x = any_tensor(b)
    axis = b.rng.randrange(x.rank)
    if b.rng.random() < 0.25:
        return b("Tile", x, b.rng.choices((1, 1, 2, 3), k=x.rank))

    def suits(y: Traced) -> bool:
        return y.rank == x.rank and y.shape[:axis] + y.shape[axis + 1 :] == x.shape[:axis] + x.shape[axis + 1 :]

    return b("Concat", x, *(b.pick(suits, x.dtype.kind) for _ in range(b.rng.randint(1, 2))), axis=axis)


@step(2)
def pad(b):
    x, mode = b.pick(lambda x: x.rank, "fi"), b.rng.choice(("constant", "constant", "reflect", "edge", "wrap"))
    axes = list(range(2, x.rank)) if x.rank > 2 and b.rng.random() < 0.5 else random_axes(b, x)
    narrowest = -1 if mode == "constant" else 0
    widths = [b.rng.randint(narrowest, min(2, x.smallest_shape[axis] - 1)) for axis in axes * 2]
    return b("Pad", x, widths, x.dtype.type(b.rng.choice((0, 0, 2))), axes, mode=mode)


@step(3)
def index(b):
    x = any_tensor(b)
    axis, shape = random_axis(b, x), b.rng.choice(((), (1,), (3,), (2, 2)))
    size = x.smallest_shape[axis]
    match b.rng.randrange(6):
        case 0:
            return b("GatherElements", x, b.integers(-size, size, *x.smallest_shape), axis=axis)
        case 1:
            return b("GatherND", x, np.stack([b.integers(-n, n, *shape) for n in x.smallest_shape[:2]], -1))
        case 2:
            row = b.integers(0, x.smallest_shape[0], 1, 1)
            return b("ScatterND", x, row, b("Gather", x, [-1]), reduction=b.rng.choice(("none", "max")))
        case 3:
            return b("Gather", x, b.input([b.integers(-size, size, *shape) for _ in x.arrays]), axis=axis)
    return b("Gather", x, b.integers(-size, size, *shape), axis=axis)


def resize_attributes(b: Builder) -> dict[str, str]:
    mode = b.rng.choice(("nearest", "nearest", "linear", "linear", "cubic"))
    coordinates = b.rng.choice(("half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel"))
    if (mode, coordinates) == ("nearest", "align_corners"):
        raise Rejected  # positions that are meant to be whole are rounded first, to either side
    rounding = b.rng.choice(("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"))
    return {"mode": mode, "coordinate_transformation_mode": coordinates, "nearest_mode": rounding}


@step(2)
def resize(b):
    x, attributes = b.pick(lambda x: x.rank in (3, 4)), resize_attributes(b)
    if attributes["mode"] == "nearest" or b.rng.random() < 0.5:
        return b("Resize", x, None, [1.0, 1.0, *b.rng.choices((0.5, 1.0, 2.0, 2.0, 4.0), k=x.rank - 2)], **attributes)
    target = b("Concat", b("Shape", x, end=2), b.integers(1, 12, x.rank - 2), axis=0)
    return b("Resize", x, None, None, target, **attributes)


@step()
def rearrange(b):
    x = b.pick(lambda x: x.rank == 4)
    match b.rng.randrange(4):
        case 0:
            return b("DepthToSpace", x, blocksize=2, mode=b.rng.choice(("DCR", "CRD")))
        case 1:
            return b("SpaceToDepth", x, blocksize=2)
        case 2:
            return b("Trilu", x, b.rng.randint(-2, 2), upper=b.rng.randrange(2))
    grid = b.input([b.random(len(array), 3, 4, 2, scale=1.2) for array in x.arrays])
    padding = b.rng.choice(("zeros", "border", "reflection"))
    return b("GridSample", x, grid, padding_mode=padding, align_corners=b.rng.randrange(2))


@step()
def recurrent(b):
    x, (op, gates) = b.pick(lambda x: x.rank == 3 and x.shape[2]), b.rng.choice((("RNN", 1), ("GRU", 3), ("LSTM", 4)))
    hidden, direction = b.rng.choice((1, 4, 7)), b.rng.choice(("forward", "reverse", "bidirectional"))
    directions = 2 if direction == "bidirectional" else 1
    w, r = (b.random(directions, gates * hidden, depth, scale=depth**-0.5) for depth in (x.shape[2], hidden))
    fields = {"linear_before_reset": b.rng.randrange(2)} if op == "GRU" else {}
    return b(
        op,
        x,
        w,
        r,
        b.random(directions, 2 * gates * hidden),
        hidden_size=hidden,
        direction=direction,
        outputs=2,
        **fields,
    )


@step()
def control(b):
    """If or Loop, with bodies that read a tensor from outside."""
    x, tag = b.pick(), f"s{len(b.nodes)}"

    def value(name, kind=TensorProto.FLOAT, shape=None):
        return helper.make_tensor_value_info(f"{tag}{name}", kind, shape)

    def node(op, inputs, output):
        return helper.make_node(op, [name if name == x.name else f"{tag}{name}" for name in inputs], [f"{tag}{output}"])

    if b.rng.random() < 0.5:
        then, otherwise = (helper.make_graph([node(op, [x.name], op)], op, [], [value(op)]) for op in ("Tanh", "Abs"))
        return b("If", b.input([np.array(True), np.array(False)]), reads=[x], then_branch=then, else_branch=otherwise)
    nodes = [node("Identity", ["go"], "on"), node("Tanh", ["v"], "w"), node("Add", ["w", x.name], "next")]
    inputs = [value("i", TensorProto.INT64, ()), value("go", TensorProto.BOOL, ()), value("v")]
    body = helper.make_graph(nodes, "body", inputs, [value("on", TensorProto.BOOL, ()), value("next"), value("w")])
    trips = b.rng.choice((2, b.input([np.array(3), np.array(1)])))
    return b("Loop", trips, True, x, body=body, outputs=2)
