"""What a program has besides ops: names, changes in place, state, control flow, dynamic sizes and precisions."""

import collections
import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim

import mnnconv
from mnnconv import UnsupportedError, UsageError
from mnnconv.frontends import pytorch
from mnnconv.frontends.pytorch import oracle
from mnnconv.frontends.selection import Selection
from mnnconv.ir import noise, ops
from tests.frontends.pytorch.programs import arrays, check_cases, exported, tensor
from tests.support import assert_close, assert_same_distribution, check_model, stock

X = tensor(2, 4)


def test_inputs_and_outputs_have_the_names_of_arguments_and_keys(export):
    def forward(Image, batch, scale, flag=True, *, mask):
        y = Image * scale + batch["ids"][1]
        return {"logits": y, "extra": (y * mask, None, 3), "mask": mask}

    path = export(forward, X, {"ids": [X + 1, X + 2]}, 2.0, True, mask=X + 3)
    inputs = arrays({"Image": X, "batch_ids_0": X + 1, "batch_ids_1": X + 2, "mask": X + 3})
    y = X * 2 + X + 2
    check_model(path, inputs, arrays({"logits": y, "extra_0": y * (X + 3), "extra_2": 3, "output_mask": X + 3}))


def test_a_program_object_may_return_what_pytorch_cannot_save(tmp_path):
    Pair = collections.namedtuple("Pair", "low high")
    program = exported(lambda x: Pair(x - 1, x + 1), X)
    assert check_model(program, arrays({"x": X}), arrays({"low": X - 1, "high": X + 1})).framework == "TORCH"
    assert program.module()(X).high.equal(X + 1)
    with pytest.raises(UsageError, match=r"(?s)a Linear is not an exported program.*torch\.export\.export"):
        mnnconv.convert(nn.Linear(2, 2), tmp_path / "model.mnn")


def _assigned(x):
    y = x.clone()
    row = y[0]
    y[:, 1] += 1
    y[..., 2:] = y[..., 2:].sigmoid() * x[..., :2]
    y[:, ::2].mul_(3)
    y.t()[1].neg_()
    y.view(-1)[1:3] = 7
    y.chunk(2, 1)[1].relu_()
    y.diagonal().fill_(5)
    y[y > 6] = -1
    return y, row


def _copies_stay_apart(x):
    y = x + 1
    flat, same, wide, turned = y.t().reshape(-1), y.float(), y.double(), y.t().contiguous()
    for z in flat, same, wide, turned:
        z.add_(1)
    return y, flat, wide.float(), turned


def _filled_in(x):
    y = torch.zeros(x.shape[0], 6)
    with torch.no_grad():
        y[:, 1:5] = x
    y[-1].unsqueeze_(0).sub_(2)
    torch.mul(x[:, 0], 2, out=y[:, 5].clone())
    return y


def test_changes_in_place_show_through_every_view():
    cases = {"assigned": _assigned, "copies": _copies_stay_apart, "filled": _filled_in}
    check_cases(cases, {"x": X}, {"x": tensor(3, 4)})


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("history", torch.zeros(3, 4))
        self.register_buffer("level", torch.full((4,), 2.0))
        self.register_buffer("gain", tensor(4))

    def forward(self, x, position):
        self.history.index_copy_(0, position, x[:1])
        self.level[1:].mul_(0.5)
        x.mul_(self.gain.reshape(2, 2).t().reshape(4).add_(1))
        return self.history.sum(0) + self.level


@pytest.mark.parametrize("functional", [False, True])
def test_changed_buffers_and_inputs_become_state(tmp_path, functional, caplog):
    model = Stream()
    program = exported(copy.deepcopy(model), X.clone(), torch.tensor([0]))
    torch.export.save(program.run_decompositions({}) if functional else program, tmp_path / "model.pt2")
    samples, expected = [], []
    for step in range(2):
        x, position = X + step, torch.tensor([step])
        samples.append(
            copy.deepcopy(arrays({"x": x, "position": position, "history": model.history, "level": model.level}))
        )
        results = {"output": model(x, position), "x/next": x, "history/next": model.history, "level/next": model.level}
        expected.append(copy.deepcopy(arrays(results | {"level/initial": torch.full((4,), 2.0)})))
    check_model(tmp_path / "model.pt2", samples, expected)
    assert "'level/initial'" in caplog.text
    found = oracle.run(tmp_path / "model.pt2", samples[1], list(expected[1]), Selection())
    for name, array in expected[1].items():
        assert_close(found[name], array)


def _controlled(x, n):
    y = torch.cond(x.sum() > 0, lambda a: a * x.shape[0], lambda a: a.cos(), (x,))
    count, z = torch.while_loop(
        lambda i, a: i < n, lambda i, a: (i + 1, a * 0.5 + x), (torch.zeros((), dtype=torch.long), y)
    )
    length = count.item()
    torch._check(length >= 0)
    torch._check(length <= 3)
    return {"z": z, "head": z[:, : length + 1]}


def test_control_flow_and_sizes_that_depend_on_data(export):
    path = export(_controlled, X, torch.tensor(2), dynamic_shapes=({0: Dim.DYNAMIC}, None))
    samples, expected = [], []
    for x, n in (X.abs(), 3), (-tensor(3, 4).abs(), 0):
        z = x * len(x) if x.sum() > 0 else x.cos()
        for _ in range(n):
            z = z * 0.5 + x
        samples.append(arrays({"x": x, "n": n}))
        expected.append(arrays({"z": z, "head": z[:, : n + 1]}))
        assert_close(oracle.run(path, samples[-1], ["head"], Selection())["head"], expected[-1]["head"])
    check_model(path, samples, expected)


def test_scan_and_map(export):
    from torch._higher_order_ops import map as map_rows
    from torch._higher_order_ops import scan

    def forward(x):
        total, steps = scan(lambda total, row: (total + row, total * row), torch.ones(4), x)
        return total, steps, map_rows(lambda row, y: row.cos() + y, x, total)

    total, path = 1 + X.sum(0), export(forward, X)
    steps = torch.stack([X[0], (1 + X[0]) * X[1]])
    expected = arrays({"output_0": total, "output_1": steps, "output_2": X.cos() + total})
    check_model(path, arrays({"x": X}), expected)
    for name, array in oracle.run(path, arrays({"x": X}), list(expected), Selection()).items():
        assert_close(array, expected[name])


def test_an_integer_argument_may_be_dynamic(export):
    path = export(lambda x, n: x * n + torch.arange(n).sum(), X, 3, dynamic_shapes=(None, Dim.DYNAMIC))
    check_model(path, arrays({"x": X, "n": 5}), arrays({"output": X * 5 + 10}))


def test_sizes_that_the_program_does_not_hold_for_are_errors(export, tmp_path):
    def forward(x, y):
        return (x + 1 if x.shape[1] % 4 == 0 else x), y * 2

    sizes = {0: Dim("batch", max=4), 1: Dim.AUTO}, {0: 2 * Dim("half", min=3, max=9)}
    path = export(forward, tensor(2, 8), tensor(8), dynamic_shapes=sizes)
    x, y = tensor(1, 12), tensor(6)
    check_model(path, arrays({"x": x, "y": y}), arrays({"output_0": x + 1, "output_1": y * 2}))
    session = mnnconv.Session(mnnconv.convert(path, tmp_path / "model.mnn").path)
    for shapes, words in [
        ({"x": (5, 4), "y": (6,)}, "axis 0 of 'x' of at most 4"),
        ({"x": (2, 5), "y": (6,)}, r"x.shape\[1\] % 4"),
        ({"x": (2, 4), "y": (7,)}, "multiple of 2"),
        ({"x": (2, 4), "y": (4,)}, "at least 6"),
    ]:
        with pytest.raises(mnnconv.MnnconvError, match=words):
            session.run({name: np.ones(shape, "f4") for name, shape in shapes.items()})
        with pytest.raises(UsageError, match=words):
            pytorch.load(path, Selection(shapes=shapes))
    assert mnnconv.verify(tmp_path / "model.mnn", simulate_float16=True).passed  # at sizes that it finds


def test_a_fixed_size_cannot_be_changed(export):
    with pytest.raises(UsageError, match=r"exported as \[2,4\], so it cannot be \[4,4\].*dynamic_shapes"):
        pytorch.load(export(lambda x: x.view(2, -1), X), Selection(shapes={"x": (4, 4)}))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_other_floats_become_float32(export, dtype, caplog):
    model = nn.Linear(4, 3).to(dtype)
    model.weight = nn.Parameter(tensor(5, 3).to(dtype)[1:].t())  # at an offset, and transposed
    path = export(model, X.to(dtype))
    expected = arrays({"output": model.float()(X)})
    check_model(path, arrays({"input": X}), expected)
    assert_close(oracle.run(path, arrays({"input": X}), ["output"], Selection())["output"], expected["output"])
    assert "become float32" in caplog.text


def test_a_cast_from_half_precision_is_a_copy(export):
    path, inputs = export(lambda x: x.float().mul_(2) + x, X.half()), arrays({"x": X})
    check_model(path, inputs, arrays({"output": 3 * X}))
    assert_close(oracle.run(path, inputs, ["output"], Selection())["output"], 3 * X)


def test_a_model_in_training_mode_is_refused(export):
    with pytest.raises(UnsupportedError, match=r"call model\.eval\(\)") as refusal:
        pytorch.load(export(nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.5), nn.Dropout(0.0)), X))
    assert [problem.node for problem in refusal.value.problems] == ["0/batch_norm", "1"]


def test_every_unsupported_op_is_listed_and_a_cut_avoids_them(export):
    path = export(lambda x: torch.linalg.inv(x.relu().lgamma() @ x.t()).to(torch.float8_e5m2), X)
    with pytest.raises(UnsupportedError, match=r"(?s)aten\.lgamma.*aten\.linalg_inv.*float8_e5m2"):
        pytorch.load(path)
    check_model(path, arrays({"x": X}), arrays({"relu": X.relu()}), outputs=["relu"])


def test_a_refusal_says_where_to_cut(export, tmp_path):
    with pytest.raises(UnsupportedError, match=r"use --outputName tanh$"):
        mnnconv.convert(export(lambda x: x.relu().tanh().lgamma(), X), tmp_path / "m.mnn")


def test_layers_stay_whole(export):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.lstm = nn.LayerNorm(4), nn.LSTM(4, 4)

        def forward(self, x):
            y = F.gelu(self.lstm(self.norm(x))[0])
            return F.scaled_dot_product_attention(y, y, y, x[..., :3] > 0)

    from mnnconv import passes

    graph = passes.tidy(passes.optimize(pytorch.load(export(Model(), tensor(2, 3, 4)))), recognise=True)
    assert {ops.LayerNorm, ops.LSTM, ops.Attention} <= {type(node.op) for node in graph.nodes}
    assert ops.Unary("gelu") in [node.op for node in graph.nodes]


def _noises(x):
    weights = torch.tensor([0.1, 0.2, 0.3, 0.4]).expand(x.shape[0], 4)
    return {
        "rand": torch.rand(x.shape),
        "randn": torch.randn_like(x),
        "uniform": torch.empty_like(x).uniform_(-2, 3),
        "normal": torch.normal(x + 1, 2.0),
        "normal_": torch.empty_like(x).normal_(1, 0.5),
        "randint": torch.randint(3, 9, x.shape),
        "bernoulli": torch.bernoulli(x + 0.3),
        "exponential": torch.empty_like(x).exponential_(2),
        "randperm": torch.randperm(200),
        "with_replacement": torch.multinomial(weights, 3, replacement=True),
        "without": torch.multinomial(weights, 2),
    }


def test_random_ops_have_pytorchs_distributions_and_share_pinned_noise(export, tmp_path):
    x = torch.zeros(4000)
    path, inputs = export(_noises, x), arrays({"x": x})
    torch.manual_seed(0)
    theirs = arrays(_noises(x))
    mnnconv.convert(path, tmp_path / "model.mnn")
    for results in mnnconv.Session(tmp_path / "model.mnn").run(inputs), stock().run(tmp_path / "model.mnn", inputs):
        for name, array in theirs.items():
            assert_same_distribution(results[name], array)
    graph = noise.pin(pytorch.load(path))
    expected = oracle.run(path, inputs, list(graph.outputs), Selection())
    for name, array in zip(graph.outputs, graph.eval([inputs["x"]]), strict=True):
        assert_close(array, expected[name], label=name)
