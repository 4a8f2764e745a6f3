"""A trained module converts to an int8 file that rounds where, and as, its fake quantization did."""

import numpy as np
import pytest
import torch
from torch import nn
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e

import mnnconv
from mnnconv import schema
from mnnconv.errors import UsageError
from mnnconv.ir.names import scale_of
from tests.support import randn
from tests.support.checks import stock
from tests.support.int8 import int8_ops

SHAPE = (2, 3, 8, 8)


class Network(nn.Module):
    """Its last layer only copies the last tensor that is rounded, since an output never is."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True))
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8), nn.ReLU6(), nn.Conv2d(8, 8, 1))
        self.side = nn.Sequential(nn.Conv2d(8, 4, 1), nn.SiLU())
        self.hidden = nn.Sequential(nn.Flatten(), nn.Linear(192, 16), nn.BatchNorm1d(16), nn.ReLU())
        self.copy = nn.Linear(16, 16, bias=False)
        nn.init.eye_(self.copy.weight).requires_grad_(False)

    def forward(self, x):
        x = nn.functional.max_pool2d(self.stem(x), 2)
        y = self.block(x)
        y += x
        y = y.relu()
        return self.copy(self.hidden(torch.cat([y, self.side(y)], 1)))


def export(module):
    return torch.export.export(module, (torch.zeros(SHAPE),), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))


def scales(module):
    return {name: p.detach().exp() for name, p in module.named_parameters() if name.endswith("log_scale")}


@pytest.fixture(scope="module")
def model():
    torch.manual_seed(0)
    network = Network()
    for _ in range(20):  # the batch norms' statistics
        network(torch.randn(16, *SHAPE[1:]))
    return network.eval()


@pytest.fixture(scope="module")
def program(model):
    return export(model)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("training") / "samples.npy"
    np.save(path, randn(24, *SHAPE[1:]))
    return path


def test_the_file_is_within_a_step_of_the_trained_module(model, program, data, tmp_path):
    x, before = torch.from_numpy(randn(16, *SHAPE[1:], seed=1)), {k: v.clone() for k, v in model.state_dict().items()}
    prepared = mnnconv.prepare_qat(program, data=data, skip="copy")
    exact, calibrated = model(x).detach(), scales(prepared)
    assert 0 < (prepared(x) - exact).norm() < 0.1 * exact.norm()
    optimizer = torch.optim.Adam(prepared.parameters(), 0.003)
    for _ in range(5):
        optimizer.zero_grad()
        (prepared(x) - 1.5 * exact).square().mean().backward()
        optimizer.step()
    assert not any(torch.equal(scale, calibrated[name]) for name, scale in scales(prepared).items())
    assert all(torch.equal(tensor, before[name]) for name, tensor in model.state_dict().items())

    learned = sorted(scale.item() for scale in scales(prepared).values() if scale.numel() == 1)
    expected = prepared(x).detach().numpy()
    step = np.diff(np.unique(expected)).min()
    assert step == pytest.approx(min(learned, key=lambda scale: abs(scale - step)), 1e-3)
    path = mnnconv.convert(export(convert_pt2e(prepared)), tmp_path / "trained.mnn").path
    net = schema.load(path)
    exponents = {entry.quantInfo.scale: 0 for entry in net.extraTensorDescribe}
    for entry in net.extraTensorDescribe:
        exponents[entry.quantInfo.scale] += scale_of(net.tensorName[entry.index])[1]
    assert sorted(scale * 2**exponent for scale, exponent in exponents.items()) == pytest.approx(learned)
    for results in mnnconv.Session(path).run({"x": x.numpy()}), stock().run(path, {"x": x.numpy()}):
        assert np.abs(results["output"] - expected).max() <= 1.001 * step

    mnnconv.quantize_model(
        program, tmp_path / "quantized.mnn", data=data, skip="copy", scheme="static", spare=False, equalize=False
    )
    assert structure(path) == structure(tmp_path / "quantized.mnn")


def structure(path):
    """The ops of a file and its int8 layers. Clips are left out, as a trained file has more, to saturate on a GPU."""
    kinds = [op.type for op in schema.load(path).oplists if op.type not in ("Const", "ReLU", "ReLU6")]
    return kinds, [kind for kind in int8_ops(path) if kind.startswith(("Convolution", "UnaryOp", "Concat"))]


def test_skipped_layers_are_not_rounded(program, data):
    prepared = mnnconv.prepare_qat(program, data=data, skip="stem*,block*,copy")
    assert sorted(scale.numel() for scale in scales(prepared).values() if scale.numel() > 1) == [4, 16]


def test_training_needs_a_program_and_data(model, program, data):
    with pytest.raises(UsageError, match="needs data"):
        mnnconv.prepare_qat(program)
    with pytest.raises(UsageError, match="not an exported program"):
        mnnconv.prepare_qat(model, data=data)
    with pytest.raises(UsageError, match="not a path"):
        mnnconv.prepare_qat("model.pt2", data=data)
