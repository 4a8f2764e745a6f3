"""The commands on a PyTorch model, and whole architectures."""

import copy
import re
from collections import OrderedDict

import numpy as np
import pytest
import torch
from torch import nn

import mnnconv as api
from benchmarks.pytorch_zoo import ZOO
from mnnconv.frontends import pytorch
from tests.frontends.pytorch.programs import arrays, exported, saved, tensor
from tests.support import check_model
from tests.support.commands import mnnconv

IMAGE = tensor(1, 3, 12, 12)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm, self.act = nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.norm(self.conv(self.act(x)))
        y[:, :2] *= 2
        y += x
        return self.act(y)


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    layers = {"stem": nn.Conv2d(3, 8, 3), "block": Block(), "flat": nn.Flatten(), "head": nn.Linear(800, 5)}
    return nn.Sequential(OrderedDict(layers)).eval()


@pytest.fixture(scope="module")
def source(net, tmp_path_factory):
    return saved(tmp_path_factory.mktemp("net") / "net.pt2", net, IMAGE)


def test_layers_are_named_by_module_path(source):
    names = {node.name for node in pytorch.load(source).nodes}
    assert names >= {"stem", "block.act", "block.conv", "block.norm", "block/add", "block.act_1", "flat", "head"}


def test_a_graph_is_cut_at_modules(net, source):
    features = net.stem(IMAGE).detach()
    inputs, expected = arrays({"stem": features}), arrays({"block": net.block(features.clone())})
    check_model(source, inputs, expected, inputs=["stem"], outputs=["block"], verify=True)
    check_model(source, arrays({"input": IMAGE}), arrays({"stem": features}), outputs=["stem"], verify=True)
    check_model(
        source,
        arrays({"block.conv": features}),
        arrays({"block.norm": net.block.norm(features)}),
        inputs=["block.conv"],
        outputs=["block.norm"],
        verify=True,
    )
    with pytest.raises(api.UsageError, match="shares memory"):
        api.convert(source, source.with_name("cut.mnn"), inputs=["block/slice"])


def test_a_changed_layer_is_found_and_reproduced(net, source, tmp_path):
    changed = copy.deepcopy(net)
    changed.head.bias.data += 1
    model, folder = tmp_path / "net.mnn", tmp_path / "piece"
    assert mnnconv("convert", source, "-o", model, "--verify").code == 0
    assert mnnconv("verify", model, "--against", source, "--layers", "--stock").code == 0
    api.convert(exported(changed, IMAGE), model)
    ran = mnnconv("verify", model, "--against", source, "--layers", "--reproducer", folder)
    assert ran.code == 1
    assert re.search("First divergence: .*'head'", ran.out), ran.out
    assert b"oracle.py" not in (folder / "reproducer.pt2").read_bytes()
    piece = torch.export.load(folder / "reproducer.pt2")
    assert sum(x.numel() for x in piece.constants.values()) < 5000
    again = mnnconv(
        "verify",
        folder / "reproducer.mnn",
        "--against",
        folder / "reproducer.pt2",
        "--input",
        folder / "reproducer.npz",
    )
    assert again.code == 1, again


def test_quantize_build_and_inspect(source, tmp_path):
    np.save(tmp_path / "samples.npy", tensor(24, 3, 12, 12).numpy())
    ran = mnnconv("quantize", source, "-o", tmp_path / "int8.mnn", "--data", tmp_path / "samples.npy", "--json")
    assert ran.code == 0, ran
    assert "block.conv" in ran.out
    (tmp_path / "models.toml").write_text(f"[[model]]\nsource = '{source}'\noutput = 'built.mnn'\n")
    assert mnnconv("build", tmp_path / "models.toml").code == 0
    assert "TORCH" in mnnconv("inspect", tmp_path / "built.mnn", "--json").out


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["bert", "yolos"])
def test_an_architecture(name):
    """`make test-pytorch` runs them all."""
    architecture = ZOO[name]
    model = architecture.model()
    samples = [architecture.inputs(size) for size in architecture.sizes]
    with torch.no_grad():
        expected = [arrays(model(**sample)) for sample in samples]
    check_model(architecture.export(model), list(map(arrays, samples)), expected)
