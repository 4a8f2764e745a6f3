"""Full-size networks as ONNX files, exported on first use: `python -m benchmarks.networks [NAME...]`.

They are kept in `build/networks`, or in the folder that MNNCONV_NETWORKS names. Pretrained weights come from
Hugging Face; the other networks have seeded random ones.
"""

import os
import sys
import warnings
from pathlib import Path

import numpy as np

from mnnconv.files import staged

FOLDER = Path(os.environ.get("MNNCONV_NETWORKS", Path(__file__).parents[1] / "build" / "networks"))

RANDOM = (
    "mobilenet_v1", "mobilenet_v2", "resnet50", "efficientnet_b0", "shufflenet_v2", "inception_v1", "unet", "yolo",
)  # fmt: skip
PRETRAINED_RESNETS = {"resnet18_pretrained": "timm/resnet18.a1_in1k", "resnet50_pretrained": "timm/resnet50.a1_in1k"}
TEXT = {
    "bert_base": "google-bert/bert-base-uncased",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "mobilebert": None,
}
#: The class in transformers, and the pretrained model. DETR needs timm.
VISION = {
    "vit": ("AutoModelForImageClassification", "google/vit-base-patch16-224"),
    "dinov2": ("AutoModel", "facebook/dinov2-small"),
    "detr": ("AutoModelForObjectDetection", "facebook/detr-resnet-50"),
}
SIDES = {"yolo": 320, "detr": 320}
# The sizes of SmolLM2-135M. Its weights here are random.
DECODER = {
    "vocab_size": 49152,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_hidden_layers": 30,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "tie_word_embeddings": True,
}
CACHES = [f"{layer}.{kind}" for layer in range(DECODER["num_hidden_layers"]) for kind in ("key", "value")]
NAMES = (*RANDOM, *PRETRAINED_RESNETS, *TEXT, *VISION)
TITLES = {
    "mobilenet_v1": "MobileNetV1",
    "mobilenet_v2": "MobileNetV2",
    "resnet50": "ResNet-50",
    "efficientnet_b0": "EfficientNet-B0",
    "shufflenet_v2": "ShuffleNetV2",
    "inception_v1": "Inception v1",
    "unet": "U-Net",
    "yolo": "YOLOv8n's shape",
    "resnet18_pretrained": "ResNet-18",
    "resnet50_pretrained": "ResNet-50",
    "bert_base": "BERT-base",
    "minilm": "MiniLM",
    "mobilebert": "MobileBERT",
    "vit": "ViT-base",
    "dinov2": "DINOv2-small",
    "detr": "DETR ResNet-50",
    # Of the shared data, and of `_export_decoder`.
    "mobilenet": "MobileNetV1 0.25",
    "yunet": "YuNet",
    "smollm2": "Decoder",
}


def path(name):
    """The network's file. Text models take any batch and length; the others take one image, of 224 or `SIDES`."""
    file = FOLDER / f"{name}.onnx"
    if file.exists():
        return file
    if name == "smollm2":
        _export_decoder(file)
    else:
        _export(name, file)
    return file


def inputs(name, batch=1, length=128, seed=0):
    """Seeded inputs. In a batch of texts, each row after the first ends in more padding."""
    rng = np.random.default_rng(seed)
    if name not in TEXT:
        side = SIDES.get(name, 224)
        return {"input": rng.standard_normal((batch, 3, side, side), np.float32)}
    mask = np.arange(length) < np.linspace(length, length // 2 + 1, batch)[:, None]
    return {
        "input_ids": rng.integers(1000, 30000, (batch, length)) * mask,
        "attention_mask": mask.astype(np.int64),
        "token_type_ids": np.zeros((batch, length), np.int64),
    }


def decoder_inputs(past, length, cache=None, batch=1):
    """For `length` tokens after `past` others. Without a `cache`, that of those is zeros."""
    shape = (batch, DECODER["num_key_value_heads"], past, DECODER["hidden_size"] // DECODER["num_attention_heads"])
    cache = cache or [np.zeros(shape, np.float32) for _ in CACHES]
    return {
        "input_ids": np.random.default_rng(past).integers(DECODER["vocab_size"], size=(batch, length)),
        "attention_mask": np.ones((batch, past + length), np.int64),
        "position_ids": np.tile(np.arange(past, past + length), (batch, 1)),
        **{f"past.{name}": array for name, array in zip(CACHES, cache, strict=True)},
    }


def _export_decoder(file):
    """One step of a language model, with its cache of keys and values as inputs and outputs."""
    import torch
    import transformers

    torch.manual_seed(0)

    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**DECODER))

        def forward(self, ids, mask, positions, *past):
            cache = transformers.DynamicCache()
            for layer, (keys, values) in enumerate(zip(past[::2], past[1::2], strict=True)):
                cache.update(keys, values, layer)
            result = self.model(ids, attention_mask=mask, position_ids=positions, past_key_values=cache, use_cache=True)
            return result.logits, *(x for layer in result.past_key_values.layers for x in (layer.keys, layer.values))

    example = {name: torch.from_numpy(array) for name, array in decoder_inputs(5, 4, batch=2).items()}
    outputs = ["logits", *(f"present.{name}" for name in CACHES)]
    dynamic = {name: [0, 2] if "." in name else [0, 1] for name in [*example, *outputs]}
    with staged(file) as temporary, warnings.catch_warnings(action="ignore"):
        names = {"input_names": list(example), "output_names": outputs, "dynamic_axes": dynamic}
        torch.onnx.export(Step().eval(), tuple(example.values()), temporary, opset_version=17, dynamo=False, **names)


def module(name):
    """The network in PyTorch, with the weights of its file. It takes its inputs in the order of `inputs`."""
    import torch

    torch.manual_seed(0)
    return (_transformer(name, list(inputs(name))) if name in (*TEXT, *VISION) else _convolutional(name)).eval()


def _export(name, file):
    import torch

    example = {key: torch.from_numpy(array) for key, array in inputs(name, 2 if name in TEXT else 1, 16).items()}
    dynamic = {key: {0: "batch", 1: "length"} for key in [*example, "output"]} if name in TEXT else None
    with staged(file) as temporary, warnings.catch_warnings(action="ignore"):
        outputs = ["logits", "boxes"] if name == "detr" else ["output"]
        names = {"input_names": list(example), "output_names": outputs, "dynamic_axes": dynamic}
        torch.onnx.export(module(name), tuple(example.values()), temporary, opset_version=17, dynamo=False, **names)


def _convolutional(name):
    import torch

    from benchmarks import architectures

    net = getattr(architectures, name.removesuffix("_pretrained"))()
    if name in RANDOM:
        return architectures.randomized(net, torch.randn(4, 3, 224, 224))
    from huggingface_hub import hf_hub_download
    from safetensors.torch import load_file

    net.load_state_dict(load_file(hf_hub_download(PRETRAINED_RESNETS[name], "model.safetensors")))
    return net


def _transformer(name, input_names):
    import torch
    import transformers

    # The default attention exports an IsNaN, which stock MNN cannot convert, so the networks that race it avoid that.
    attention = {"attn_implementation": "eager"} if name in ("bert_base", "mobilebert") else {}
    if name in VISION:
        kind, repository = VISION[name]
        model = getattr(transformers, kind).from_pretrained(repository)
        input_names = ["pixel_values"]
    elif TEXT[name]:
        model = transformers.AutoModel.from_pretrained(TEXT[name], **attention)
    else:
        model = transformers.MobileBertModel(transformers.MobileBertConfig(initializer_range=0.04, **attention))

    class MainOutputs(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *arguments):
            result = self.model(**dict(zip(input_names, arguments, strict=True)))
            return (result.logits, result.pred_boxes) if name == "detr" else result[0]

    return MainOutputs()


if __name__ == "__main__":
    for chosen in sys.argv[1:] or NAMES:
        print(path(chosen))
