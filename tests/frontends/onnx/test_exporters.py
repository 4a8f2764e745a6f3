"""Tiny random networks through both of PyTorch's exporters, with dynamic sizes."""

import warnings

import numpy as np
import pytest
import torch
import transformers

from tests.frontends.onnx.models import check, integers
from tests.support import randn

SIZES = {
    "vocab_size": 50,
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "initializer_range": 0.3,
}
CONFIGS = {
    "bert": lambda: transformers.BertConfig(**SIZES, intermediate_size=24),
    "mobilebert": lambda: transformers.MobileBertConfig(
        **SIZES, intermediate_size=24, embedding_size=8, intra_bottleneck_size=8, num_feedforward_networks=2
    ),
    "gpt2": lambda: transformers.GPT2Config(**SIZES, use_cache=False, bos_token_id=0, eos_token_id=0),
}


class Encoder(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.model = transformers.AutoModel.from_config(config)

    def forward(self, tokens, mask):
        return self.model(input_ids=tokens, attention_mask=mask)[0]


class Medley(torch.nn.Module):
    """Idioms that export to long runs of shape ops."""

    def __init__(self):
        super().__init__()
        self.conv, self.norm = torch.nn.Conv2d(3, 8, 3, 2, 1), torch.nn.GroupNorm(2, 8)

    def forward(self, x):
        functional = torch.nn.functional
        a, b = self.norm(self.conv(functional.pad(x, (1, 1, 2, 0), "reflect"))).chunk(2, 1)
        y = functional.interpolate(a * functional.hardswish(b), x.shape[2:], mode="bilinear")
        y = functional.pixel_shuffle(torch.roll(y, 1, 3).flip(2), 2)
        y[:, :, 0] = 1
        return y.masked_fill(y < -1, -9.0).flatten(2).log_softmax(-1).repeat(1, 2, 1)


def export(net, feeds, dynamic, path, dynamo, opset=18):
    arguments = tuple(map(torch.from_numpy, feeds.values()))
    if dynamo:
        sizes = {"dynamic_shapes": [dict.fromkeys(dynamic, torch.export.Dim.DYNAMIC)] * len(feeds), "verbose": False}
    else:
        sizes = {"dynamic_axes": dict.fromkeys(feeds, dynamic)}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            net.eval(), arguments, path, input_names=list(feeds), dynamo=dynamo, opset_version=opset, **sizes
        )
    return path


def text(batch, length):
    mask = np.arange(length) < np.linspace(length, length // 2 + 1, batch)[:, None]
    return {"tokens": integers(batch, length, low=0, high=49), "mask": mask.astype(np.int64)}


@pytest.mark.parametrize(
    ("name", "dynamo", "opset"),
    [*((name, dynamo, 18) for name in CONFIGS for dynamo in (False, True)), ("bert", False, 14), ("bert", True, 23)],
)
def test_transformers(name, dynamo, opset, tmp_path):
    torch.manual_seed(0)
    path = export(Encoder(CONFIGS[name]()), text(2, 6), {0: "batch", 1: "length"}, tmp_path / "net.onnx", dynamo, opset)
    check(path, text(1, 3), text(3, 11), tolerance=1e-3)


@pytest.mark.parametrize("dynamo", [False, True])
def test_image_idioms(dynamo, tmp_path):
    torch.manual_seed(0)
    path = export(Medley(), {"x": randn(2, 3, 8, 10)}, {0: "n", 2: "h", 3: "w"}, tmp_path / "net.onnx", dynamo)
    check(path, {"x": randn(1, 3, 6, 7)}, {"x": randn(3, 3, 9, 12)})
