"""The networks of `benchmarks.gpu`: one from each of fourteen families in timm, with seeded random weights."""

import tempfile
import warnings
from functools import partial

import numpy as np

import mnnconv
from benchmarks.networks import FOLDER
from mnnconv.files import writing

TITLES = {
    "resnet50": "ResNet-50",
    "convnext_tiny": "ConvNeXt-T",
    "vit_small_patch16_224": "ViT-S",
    "densenet121": "DenseNet-121",
    "mobilenetv3_large_100": "MobileNetV3-L",
    "efficientnet_b0": "EfficientNet-B0",
    "regnety_016": "RegNetY-1.6GF",
    "resnext50_32x4d": "ResNeXt-50",
    "swin_tiny_patch4_window7_224": "Swin-T",
    "inception_v3": "Inception v3",
    "mixer_s16_224": "MLP-Mixer-S",
    "mobilevit_s": "MobileViT-S",
    "ghostnet_100": "GhostNet",
    "repvgg_a2": "RepVGG-A2",
}
NAMES = tuple(TITLES)
LARGE_BATCH, LARGE_BATCH_NAMES = 32, NAMES[:4]


def path(name, batch=1):
    """The `.mnn` file. Its input is "x"."""
    return FOLDER / "timm" / f"{name}.{batch}.mnn"


def module_path(name, batch=1):
    """The pickled PyTorch module."""
    return path(name, batch).with_suffix(".pt")


def sample(name, batch=1):
    """An input, and PyTorch's float32 answer to its first image."""
    with np.load(path(name, batch).with_suffix(".npz")) as arrays:
        return arrays["x"], arrays["y"]


def export(name, batch=1):
    """Write the network's three files, unless they exist. The `.mnn` file appears last."""
    if path(name, batch).exists():
        return
    import timm
    import torch

    from benchmarks.pytorch_zoo import Architecture, image

    torch.set_num_threads(1)
    side = timm.get_pretrained_cfg(name).input_size[-1]
    net = Architecture("vision", partial(timm.create_model, name), partial(image, "x"), (side,)).model()
    x = torch.randn(batch, 3, side, side)
    path(name, batch).parent.mkdir(parents=True, exist_ok=True)
    with torch.no_grad(), writing(path(name, batch).with_suffix(".npz")) as file:
        np.savez(file, x=x.numpy(), y=net(x[:1]).numpy())
    torch.save(net, module_path(name, batch))
    with tempfile.TemporaryDirectory() as folder, torch.no_grad(), warnings.catch_warnings(action="ignore"):
        source = f"{folder}/{name}.onnx"
        torch.onnx.export(net, (x,), source, input_names=["x"], opset_version=17, dynamo=False)
        mnnconv.convert(source, path(name, batch))
