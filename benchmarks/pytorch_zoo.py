"""Small members of well-known families, from timm, torchvision and transformers, with random weights."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import nn

VOCABULARY = 200


@dataclass(frozen=True)
class Architecture:
    """`inputs` gives the keyword arguments for a size. With two `sizes`, the axes that differ are dynamic."""

    domain: str
    build: Callable[[], nn.Module]
    inputs: Callable[[int], dict]
    sizes: tuple[int, ...]

    def model(self):
        """So that no activation vanishes, each layer keeps its input's scale and the norms' statistics are fitted."""
        torch.manual_seed(0)
        model = self.build().eval()
        norms = [module for module in model.modules() if isinstance(module, nn.modules.batchnorm._BatchNorm)]
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.min() == parameter.max():
                    parameter.add_(torch.empty_like(parameter).uniform_(0.05, 0.3))
            for module in model.modules():
                if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d):
                    module.weight.normal_(0, module.weight[0].numel() ** -0.5)
            for norm in norms:
                norm.momentum = None
                norm.train()
            if norms:
                samples = [self.inputs(self.sizes[0]) for _ in range(8)]
                model(**{name: torch.cat([sample[name] for sample in samples]) for name in samples[0]})
        return model.eval()

    def export(self, model):
        first, last = self.inputs(self.sizes[0]), self.inputs(self.sizes[-1])
        dynamic = {
            name: {axis: torch.export.Dim.DYNAMIC for axis in range(x.ndim) if x.shape[axis] != last[name].shape[axis]}
            for name, x in first.items()
        }
        return torch.export.export(model, (), first, dynamic_shapes=dynamic if len(self.sizes) > 1 else None)


def image(name, side):
    return {name: torch.randn(1, 3, side, side)}


def tokens(length):
    mask = (torch.arange(length) < length - 3).long()[None]
    return {"input_ids": torch.randint(3, VOCABULARY, (1, length)), "attention_mask": mask}


def token_pairs(length):
    return tokens(length) | {"decoder_input_ids": torch.randint(3, VOCABULARY, (1, length // 2))}


def waveform(length):
    return {"input_values": torch.randn(1, length)}


def timm(name, *sizes, **options):
    def build():
        import timm

        return timm.create_model(name, num_classes=100, **options)

    return Architecture("vision", build, partial(image, "x"), sizes or (64,))


def torchvision(name, argument="x", **options):
    def build():
        import torchvision

        return torchvision.models.get_model(name, weights=None, num_classes=21, **options)

    return Architecture("vision", build, partial(image, argument), (64,))


class Detector(nn.Module):
    """The network of a torchvision detector, without its resizing and its selection of boxes."""

    def __init__(self, name, **options):
        import torchvision

        super().__init__()
        self.net = torchvision.models.get_model(name, weights=None, weights_backbone=None, num_classes=5, **options)

    def forward(self, x):
        return self.net.head(list(self.net.backbone(x).values()))


class Regions(nn.Module):
    """The second stage of a detector in small, with each of torchvision's own ops."""

    def __init__(self):
        import torchvision

        super().__init__()
        self.stem, self.offsets, self.proposals = nn.Conv2d(3, 8, 8, 8), nn.Conv2d(8, 27, 1), nn.Conv2d(8, 5, 1)
        self.deformable = torchvision.ops.DeformConv2d(8, 8, 3, padding=1)

    def forward(self, x):
        from torchvision import ops

        features = self.stem(x)
        offsets, mask = self.offsets(features).split([18, 9], 1)
        features = self.deformable(features, offsets, mask.sigmoid())
        corner, size, scores = self.proposals(features).sigmoid()[0].flatten(1).t().split([2, 2, 1], 1)
        boxes = torch.cat([corner, corner + size], 1) * 32
        kept = torch.cat([ops.nms(boxes, scores[:, 0], 0.5), torch.arange(4)])[torch.arange(4)]
        regions = [boxes[kept]]
        return ops.roi_align(features, regions, 3, 1 / 8, aligned=True), ops.roi_pool(features, regions, 2, 1 / 8)


def detector(name, side, **options):
    return Architecture("detection", partial(Detector, name, **options), partial(image, "x"), (side,))


def transformers(domain, name, inputs, *sizes, **options):
    def build():
        import transformers

        kind = getattr(transformers, name)
        settings = {key: value(transformers) if callable(value) else value for key, value in options.items()}
        return kind(kind.config_class(**settings))

    return Architecture(domain, build, inputs, sizes)


ENCODER = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
TEXT = {**ENCODER, "vocab_size": VOCABULARY}
DECODER = {**TEXT, "num_key_value_heads": 2, "head_dim": 16, "use_cache": False}
SEQ2SEQ = {
    "d_model": 64, "encoder_layers": 1, "decoder_layers": 1, "encoder_attention_heads": 4,
    "decoder_attention_heads": 4, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128,
}  # fmt: skip
TOKEN_IDS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
SPEECH = {
    **ENCODER, "conv_dim": (32, 32, 32), "conv_stride": (5, 4, 4), "conv_kernel": (10, 8, 4),
    "num_conv_pos_embeddings": 16, "num_conv_pos_embedding_groups": 4,
}  # fmt: skip

text = partial(transformers, "text")
audio = partial(transformers, "audio")
pixels = partial(image, "pixel_values")


def small_resnet(library, stages):
    sizes = {"embedding_size": 16, "hidden_sizes": [16, 32, 48, 64], "depths": [1] * 4, "layer_type": "basic"}
    return library.ResNetConfig(out_indices=stages, **sizes)


ZOO = {
    "resnet": timm("resnet10t", 64, 96),
    "resnest": timm("resnest14d"),
    "efficientnet": timm("test_efficientnet"),
    "mobilenet_v4": timm("mobilenetv4_conv_small_035"),
    "lcnet": timm("lcnet_035"),
    "nfnet": timm("test_nfnet"),
    "convnext_v2": timm("convnextv2_atto", 64, 96, depths=(1, 1, 1, 1)),
    "vit": timm("vit_tiny_patch16_224", img_size=64, depth=2),
    "eva02": timm("eva02_tiny_patch14_224", 56, img_size=56, depth=2),
    "swin": timm("swin_tiny_patch4_window7_224", img_size=64, window_size=4, depths=(2, 2), num_heads=(3, 6)),
    "poolformer": timm("poolformerv2_s12"),
    "edgenext": timm("edgenext_xx_small", depths=(1, 2, 2, 2)),
    "efficientvit": timm("efficientvit_b0", depths=(1, 1, 1, 1, 1)),
    "xcit": timm("xcit_nano_12_p16_224", img_size=64, depth=2),
    "pvt_v2": timm("pvt_v2_b0", depths=(1, 1, 1, 1)),
    "mobilevit_v2": timm("mobilevitv2_050"),
    "squeezenet": torchvision("squeezenet1_1"),
    "shufflenet_v2": torchvision("shufflenet_v2_x0_5"),
    "mobilenet_v3": torchvision("mobilenet_v3_small"),
    "googlenet": torchvision("googlenet", aux_logits=False, init_weights=False),
    "lraspp": torchvision("lraspp_mobilenet_v3_large", "input", weights_backbone=None),
    "ssdlite": detector("ssdlite320_mobilenet_v3_large", 128),
    "regions": Architecture("detection", Regions, partial(image, "x"), (64,)),
    "segformer": transformers(
        "vision", "SegformerForSemanticSegmentation", pixels, 64, depths=[1] * 4, decoder_hidden_size=32
    ),
    "dinov2": transformers("vision", "Dinov2Model", pixels, 56, image_size=98, **ENCODER),
    "clip": transformers("vision", "CLIPVisionModel", pixels, 64, image_size=64, patch_size=16, **ENCODER),
    "yolos": transformers(
        "detection", "YolosForObjectDetection", pixels, 64, image_size=[96, 128], num_detection_tokens=10, **ENCODER
    ),
    "detr": transformers(
        "detection", "DetrForObjectDetection", pixels, 96,
        backbone_config=partial(small_resnet, stages=[4]), num_queries=10, **SEQ2SEQ,
    ),
    "deformable_detr": transformers(
        "detection", "DeformableDetrModel", pixels, 96,
        backbone_config=partial(small_resnet, stages=[3, 4]), num_feature_levels=2, num_queries=10, **SEQ2SEQ,
    ),
    "bert": text("BertModel", tokens, 16, 23, **TEXT),
    "roberta": text("RobertaForSequenceClassification", tokens, 16, **TEXT),
    "deberta_v2": text(
        "DebertaV2Model", tokens, 16, relative_attention=True, position_buckets=8, pos_att_type=["p2c", "c2p"], **TEXT
    ),
    "mpnet": text("MPNetModel", tokens, 16, **TEXT),
    "modernbert": text(
        "ModernBertModel", tokens, 16, local_attention=8, cls_token_id=1, sep_token_id=2, **TEXT | TOKEN_IDS
    ),
    "fnet": text("FNetModel", lambda length: {"input_ids": tokens(length)["input_ids"]}, 16, **TEXT),
    "gpt2": text("GPT2LMHeadModel", tokens, 16, n_embd=64, n_layer=2, n_head=4, **TOKEN_IDS),
    "llama": text("LlamaForCausalLM", tokens, 16, 23, **DECODER),
    "gemma3": text("Gemma3ForCausalLM", tokens, 16, sliding_window=8, **DECODER),
    "t5": text(
        "T5ForConditionalGeneration", token_pairs, 16, 22,
        d_model=64, d_kv=16, d_ff=128, num_layers=1, num_heads=4, **TOKEN_IDS,
    ),
    "bart": text("BartModel", token_pairs, 16, **SEQ2SEQ, **TOKEN_IDS),
    "mamba": text("MambaModel", tokens, 8, hidden_size=32, num_hidden_layers=1, state_size=4, **TOKEN_IDS),
    "wav2vec2": audio("Wav2Vec2ForCTC", waveform, 4000, 5003, **SPEECH),
    "wavlm": audio("WavLMModel", waveform, 4000, **SPEECH),
    "conformer": audio("Wav2Vec2ConformerModel", waveform, 4000, **SPEECH | {"num_hidden_layers": 1}),
    "whisper": audio(
        "WhisperForConditionalGeneration",
        lambda n: {"input_features": torch.randn(1, 80, n), "decoder_input_ids": torch.randint(VOCABULARY, (1, 6))},
        100, max_source_positions=50, decoder_start_token_id=1, **SEQ2SEQ, **TOKEN_IDS,
    ),
    "ast": audio(
        "ASTForAudioClassification", lambda n: {"input_values": torch.randn(1, n, 64)}, 64,
        max_length=64, num_mel_bins=64, **ENCODER,
    ),
    "hifigan": audio(
        "SpeechT5HifiGan", lambda n: {"spectrogram": torch.randn(1, n, 80)}, 12,
        upsample_initial_channel=64, upsample_rates=[4, 4], upsample_kernel_sizes=[8, 8], initializer_range=0.05,
        resblock_kernel_sizes=[3], resblock_dilation_sizes=[[1, 3]],
    ),
}  # fmt: skip
