"""Every lowering, and every type of op that the writer has, runs on the targets. A new one needs a case here."""

import ast
from pathlib import Path

import numpy as np
import pytest

from mnnconv import schema
from mnnconv.ir import F32, I8, I32, Const, branch, build, loop, ops
from mnnconv.ir.ops.fixed_nms import FixedSizeNMS
from mnnconv.schema import lowering
from mnnconv.schema.ops import RULES, language
from mnnconv.schema.tables import RoPEParam
from tests.schema.cases import check, graph_of, ints
from tests.support import randn, targets

X, POSITIONS = randn(2, 4, 4, 4), ints(2, 2, low=-2, high=1)
WINDOW = {"strides": (1, 1), "dilations": (1, 1), "pads": ((1, 1), (1, 1))}
POSITIVE = ops.Binary("gt")
# The calls that take the type of a new op as their first argument. `Extra` stands for an op that is refused.
EMITTING = {"out", "out.all", "Native", "_native", "self._emit", "self._append"}


def matrix(x):
    return x.reshape(-1, 4)


def recurrence(op):
    rows = op.gates * 3
    weights = [randn(1, rows, 4), randn(1, rows, 3), *(randn(1, rows, seed=i) for i in range(op.biases))]
    return lambda x, _: op.apply(x.reshape(4, 8, 4), *weights, *[randn(1, 8, 3)] * op.states)


def convolutions(x, _):
    full, depthwise, bias = randn(4, 4, 3, 3), randn(4, 1, 3, 3), randn(4)
    return [
        op(x, w, bias)
        for groups, w in ((1, full), (4, depthwise))
        for op in (ops.Conv(groups=groups, **WINDOW), ops.ConvTranspose(groups=groups, output_pads=(0, 0), **WINDOW))
    ]


def suppression(x, _):
    boxes, scores = matrix(x).slice(0, 0, 8), build.take(matrix(x), 0, 1).slice(0, 8, 16)
    kept = ops.NonMaxSuppression()(boxes.unsqueeze(0), scores.unsqueeze(0, 1), 5, 0.2, 0.0)
    return kept, FixedSizeNMS(4, 0.2, 0.0)(boxes, scores)


def quantization(x, _):
    scale, zero = np.float32(0.25), np.zeros((), I8)
    return ops.Dequantize()(ops.Quantize()(x, scale, zero), scale, zero)


def control(x, _):
    flag = POSITIVE(build.reduce("sum", x), 0.0)
    return [
        *branch(flag, lambda: [x * 2.0], lambda: [-x]),
        *loop(3, True, [x], lambda i, y: (True, [y + 1.0], [y])),
        ops.Assert("it is not a number")(x, POSITIVE(build.reduce("max", x), -100.0)),
    ]


def language_model_ops(x, _):
    tokens, angles = language.columns(x * 0.5, 32), np.tile(randn(4, 8), 2)
    table = RoPEParam(rope_cut_head_dim=16, num_head=2, kv_num_head=2, head_dim=16)
    q, k = language.rope(table, tokens, tokens, Const(np.cos(angles)), Const(np.sin(angles)))
    return ops.CachedAttention(0)(q, k, x.reshape(1, 4, 2, 16))


CASES = {
    "pointwise": lambda x, _: [op(x) for op in (ops.Unary("tanh"), ops.RELU6, ops.LeakyRelu(0.1), ops.Elu(1.0))],
    "arithmetic": lambda x, _: [ops.Select()(POSITIVE(x, 0.0), x, x * x), x, x],
    "others": lambda x, _: [ops.RELU(x), x.slice(2, step=-1), x.slice(1, 0, 0)],
    "channels": lambda x, _: [ops.ChannelAffine(1)(x, randn(4), randn(4)), ops.PRelu(1)(x, randn(4))],
    "integers": lambda x, i: [
        i.astype(F32),
        ops.CheckedBinary("mul")(i, i),
        ops.CheckedReduce("sum", (0,))(i),
        ops.CheckedCast(I32)(x) + 1,
    ],
    "convolutions": convolutions,
    "products": lambda x, _: [ops.Dense()(x, randn(3, 4), randn(3)), ops.MatMul()(x, x)],
    "pooling": lambda x, _: ops.Pool(kind="average", window=(3, 3), **WINDOW)(x),
    "norms": lambda x, _: [op(x) for op in (ops.LayerNorm(3, 1e-5), ops.GroupNorm(2, 1e-5), ops.LRN(3, 0.1, 0.75))],
    "axes": lambda x, _: [build.reduce("sum", x, [1]), ops.Softmax(3)(x), ops.CumSum(2)(x)],
    "rankings": lambda x, _: [ops.ArgReduce(1, "max")(x), ops.ArgReduce(1, "min")(x), *ops.TopK(3).apply(x, 2)],
    "gathers": lambda x, i: [
        ops.Gather(1)(x, i),
        ops.GatherElements(1)(matrix(x).slice(0, 0, 2), i),
        ops.GatherND()(x, i),
        ops.NonZero()(i),
    ],
    "scatters": lambda x, i: [
        ops.ScatterElements(1, "add")(matrix(x).slice(0, 0, 2), i, Const(randn(2, 2))),
        ops.ScatterND("add")(matrix(x), i, Const(randn(2))),
    ],
    "sampling": lambda x, _: [
        ops.Resize("linear", "half_pixel")(x, [2.0, 2.0]),
        ops.GridSample()(x, x.slice(3, 0, 2)),
    ],
    "shapes": lambda x, _: [
        x.unsqueeze(0).transpose((1, 0, 4, 2, 3)).squeeze(1),
        build.concat([x, x.slice(1, step=-2)], 1),
        build.pad(x, [(0, 0), (0, 0), (1, 2)], "reflect"),
        ops.Tile()(x, [1, 2, 1, 1]),
        ops.Broadcast()(build.arange(x.dim(0)).unsqueeze(1, 2, 3), ops.Shape()(x)),
        ops.DepthToSpace(2)(x),
        ops.SpaceToDepth(2)(x),
    ],
    **{type(op).__name__: recurrence(op) for op in (ops.RNN(), ops.LSTM(), ops.GRU())},
    "suppression": suppression,
    "quantization": quantization,
    "control": control,
    "random": lambda x, _: [POSITIVE(ops.Random(kind)(ops.Shape()(x)), -100.0) for kind in ("uniform", "normal")],
}
# The older releases' wheels lack these ops. tests/llm runs them in stock's engine, on x86 and on Arm.
ENGINE_CASES = {"language": language_model_ops}


@pytest.mark.parametrize("name", CASES)
def test_on_the_targets(name):
    assert set(targets.USUAL_TARGETS) <= set(targets.active)
    check(CASES[name], X, POSITIONS, unknown=(0,) if name == "shapes" else False)


def op_types_in_the_writer():
    trees = (ast.parse(path.read_text()) for path in Path(schema.__file__).parent.rglob("*.py"))
    calls = (node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Call))
    first_arguments = (call.args[0] for call in calls if call.args and ast.unparse(call.func) in EMITTING)
    texts = (node.value for first in first_arguments for node in ast.walk(first) if isinstance(node, ast.Constant))
    return {text for text in texts if isinstance(text, str) and text[:1].isupper()}


def test_the_cases_cover_the_writer(tmp_path, monkeypatch):
    lowered, written, lower = set(), set(), lowering._lower

    def recording(node, *others):
        lowered.add(type(node.op))
        return lower(node, *others)

    monkeypatch.setattr(lowering, "_lower", recording)
    for name, function in (CASES | ENGINE_CASES).items():
        graph = graph_of(function, X, POSITIONS, unknown=(0,) if name == "shapes" else False)
        schema.write(graph, tmp_path / "m.mnn", source="ONNX")
        net = schema.load(tmp_path / "m.mnn")
        written |= {op.type for op in net.oplists} | {op.type for body in net.subgraphs for op in body.nodes}
    assert set(RULES.lowerings) - lowered == set()
    assert len(op_types_in_the_writer()) > 40
    assert op_types_in_the_writer() - written == set()
