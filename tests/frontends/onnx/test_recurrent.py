import numpy as np
import pytest

from mnnconv.ir import ops
from tests.frontends.onnx.models import Fixed, check_op, single, translated
from tests.support import randn

GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
STEPS, BATCH, FEATURES, SIZE = 4, 3, 5, 2


def layer(op, direction, *, lengths=None, states=False, peepholes=False):
    """The arguments of `check_op`."""
    count, rows, kinds = 1 + (direction == "bidirectional"), GATES[op] * SIZE, 1 + (op == "LSTM")
    weights = [Fixed(randn(count, *shape)) for shape in ((rows, FEATURES), (rows, SIZE), (2 * rows,))]
    initial = [randn(count, BATCH, SIZE, seed=i) if states else None for i in range(kinds)]
    inputs = [op, randn(STEPS, BATCH, FEATURES), *weights, lengths, *initial]
    settings = {"hidden_size": SIZE, "direction": direction, "outputs": 1 + kinds, "unknown": (0, 1)}
    return [*inputs, Fixed(randn(count, 3 * SIZE))] if peepholes else inputs, settings


@pytest.mark.parametrize("op", GATES)
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    "given", [{}, {"states": True, "lengths": np.array([4, 1, 3], np.int32)}], ids=["plain", "ragged"]
)
def test_usual_cells_are_native(op, direction, given):
    inputs, settings = layer(op, direction, **given)
    check_op(*inputs, **settings)
    graph = translated(single(*inputs, **settings)[0], outputs=["y0", "y1"])
    assert any(isinstance(node.op, ops.Recurrent) for node in graph.nodes)
    assert not any(isinstance(node.op, ops.Loop) for node in graph.nodes)


@pytest.mark.parametrize(
    ("op", "attributes"),
    [
        ("RNN", {"activations": ["Relu", "Tanh"]}),
        ("RNN", {"clip": 0.5}),
        ("GRU", {"linear_before_reset": 1}),
        ("GRU", {"linear_before_reset": 1, "clip": 0.7}),
        (
            "GRU",
            {
                "activations": ["HardSigmoid", "Softsign"] * 2,
                "activation_alpha": [0.3, 0.1],
                "activation_beta": [0.5, 0.4],
            },
        ),
        ("LSTM", {"clip": 0.6}),
        ("LSTM", {"input_forget": 1}),
        ("LSTM", {"activations": ["Sigmoid", "LeakyRelu", "Elu"] * 2, "activation_alpha": [0.1, 0.2, 0.3, 0.4]}),
    ],
    ids=str,
)
def test_other_cells(op, attributes):
    inputs, settings = layer(op, "bidirectional", states=True)
    check_op(*inputs, **settings, **attributes)


def test_peepholes_and_an_empty_sequence():
    inputs, settings = layer(
        "LSTM", "bidirectional", states=True, peepholes=True, lengths=np.array([2, 0, 4], np.int32)
    )
    check_op(*inputs, **settings)
