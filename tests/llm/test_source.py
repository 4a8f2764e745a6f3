"""Reading a Hugging Face folder: its shards, its adapter, and what is refused."""

import json

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from mnnconv.errors import InvalidModelError, UnsupportedError, UsageError
from mnnconv.llm import reference
from mnnconv.llm.source import open_source
from tests.support import assert_close, randn
from tests.support.llm import edit_tensors, transformers_model, write_source

IDS = np.arange(10, 22)[None]


def logits(folder, lora=None):
    return reference.logits(open_source(folder, lora).model, IDS)


def edit_config(source, **changes):
    path = source / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_the_shards_that_transformers_saves(tmp_path):
    source = write_source(tmp_path, "qwen2", tie_word_embeddings=True)
    expected, model = logits(source), transformers_model(source)
    (source / "model.safetensors").unlink()
    model.save_pretrained(source, max_shard_size="100KB")
    shards = sorted(source.glob("model-*.safetensors"))
    assert len(shards) > 2
    np.testing.assert_array_equal(logits(source), expected)
    shards[-1].write_bytes(shards[-1].read_bytes()[:-9])
    with pytest.raises(InvalidModelError, match=shards[-1].name):
        open_source(source)


def test_json_as_windows_saves_it(tmp_path):
    source = write_source(tmp_path)
    expected = open_source(source).model.architecture
    (source / "config.json").write_text((source / "config.json").read_text(), "utf-16")
    assert open_source(source).model.architecture == expected


@pytest.mark.parametrize(
    ("changes", "error", "named"),
    [
        ({"model_type": "mixtral"}, UnsupportedError, "mixtral"),
        ({"architectures": ["LlamaForSequenceClassification"]}, UnsupportedError, "SequenceClassification"),
        ({"quantization_config": {"quant_method": "awq"}}, UnsupportedError, "awq"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, UnsupportedError, "dynamic"),
        ({"rope_scaling": {"type": "default", "mrope_section": [2, 3, 3]}}, UnsupportedError, "mrope_section"),
        ({"rope_interleaved": True}, UnsupportedError, "rope_interleaved"),
        ({"partial_rotary_factor": 0.5}, UnsupportedError, "partial_rotary_factor"),
        ({"sliding_window": 8}, UnsupportedError, "sliding_window"),
        ({"is_causal": False}, UnsupportedError, "is_causal"),
        ({"use_bidirectional_attention": True}, UnsupportedError, "use_bidirectional_attention"),
        ({"hidden_act": "relu2"}, UnsupportedError, "relu2"),
        ({"num_hidden_layers": 1}, UnsupportedError, "layers.1."),
        ({"num_hidden_layers": 3}, InvalidModelError, "layers.2."),
        ({"attention_bias": True}, InvalidModelError, "q_proj.bias"),
        ({"intermediate_size": 96}, InvalidModelError, "gate_proj"),
        ({"hidden_size": "64"}, InvalidModelError, "hidden_size"),
        ({"num_key_value_heads": 3}, InvalidModelError, "3 heads"),
    ],
)
def test_a_configuration_that_cannot_be_honoured_is_named(changes, error, named, tmp_path):
    edit_config(write_source(tmp_path), **changes)
    with pytest.raises(error, match=named):
        open_source(tmp_path)


def test_an_unknown_key_is_told_of(tmp_path, caplog):
    open_source(write_source(tmp_path, trained_by="someone", torch_dtype="bfloat16", rope_interleaved=False))
    assert {record.args[1] for record in caplog.records} == {"trained_by"}


def test_a_weight_that_is_not_a_number(tmp_path):
    with edit_tensors(write_source(tmp_path)) as tensors:
        tensors["model.layers.1.mlp.up_proj.weight"][3, 3] = np.nan
    with pytest.raises(InvalidModelError, match=r"layers\.1\.mlp\.up_proj"):
        logits(tmp_path)


def test_pickled_weights_are_not_opened(tmp_path):
    (write_source(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UnsupportedError, match="safetensors"):
        open_source(tmp_path)


def write_adapter(folder, tensors, **config):
    folder.mkdir()
    settings = {"peft_type": "LORA", "r": 4, "lora_alpha": 12, "init_lora_weights": True, "fan_in_fan_out": False}
    (folder / "adapter_config.json").write_text(json.dumps(settings | config))
    save_file(
        {f"base_model.model.{name}": array for name, array in tensors.items()}, folder / "adapter_model.safetensors"
    )
    return folder


@pytest.mark.parametrize(
    ("config", "scales"), [({}, (3, 3)), ({"use_rslora": True, "alpha_pattern": {"qkv_proj": 2}}, (1, 6))]
)
def test_an_adapter_adds_its_low_rank_branches(config, scales, tmp_path):
    """The oracle runs each branch beside its layer, unmerged."""
    import torch

    source = write_source(tmp_path / "source", "phi3", tie_word_embeddings=True)
    model, tensors = transformers_model(source), {"model.norm.weight": randn(64)}
    model.model.norm.weight.data = torch.tensor(tensors["model.norm.weight"])
    for name, scale in zip(("model.layers.1.self_attn.qkv_proj", "lm_head"), scales, strict=True):
        layer = model.get_submodule(name)
        a, b = randn(4, 64) / 8, randn(layer.out_features, 4) / 8
        tensors |= {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b}
        layer.register_forward_hook(
            lambda _, x, y, a=a, b=b, s=scale: y + x[0] @ torch.tensor(a.T) @ torch.tensor(b.T) * s
        )
    a, b = randn(4, 704) / 8, randn(64, 4) / 8
    tensors |= {"model.embed_tokens.lora_embedding_A": a, "model.embed_tokens.lora_embedding_B": b}
    model.model.embed_tokens.register_forward_hook(lambda _, x, y: y + torch.tensor(a.T[x[0]] @ b.T) * scales[1])
    adapter = write_adapter(tmp_path / "adapter", tensors, **config)
    assert_close(logits(source, adapter), model(torch.tensor(IDS)).logits.detach().numpy())
    assert not open_source(source, adapter).model.architecture.tied


def test_dora_gives_each_row_its_length(tmp_path):
    source, name = write_source(tmp_path / "source"), "model.layers.0.mlp.up_proj"
    a, b, lengths = randn(4, 64), randn(128, 4), 1 + randn(128) ** 2
    tensors = {f"{name}.lora_A.weight": a, f"{name}.lora_B.weight": b, f"{name}.lora_magnitude_vector": lengths}
    merged = open_source(source, write_adapter(tmp_path / "adapter", tensors, use_dora=True)).model.layer(0).up.weights
    direction = load_file(source / "model.safetensors")[f"{name}.weight"].astype(np.float32) + 3 * b @ a
    assert_close(merged, direction / np.linalg.norm(direction, axis=1, keepdims=True) * lengths[:, None])


@pytest.mark.parametrize(
    ("config", "module", "error", "named"),
    [
        ({"peft_type": "IA3"}, "up_proj", UnsupportedError, "IA3"),
        ({"init_lora_weights": "pissa"}, "up_proj", UnsupportedError, "pissa"),
        ({"layer_replication": [[0, 2]]}, "up_proj", UnsupportedError, "layer_replication"),
        ({}, "fc1", UnsupportedError, "fc1"),
        ({}, "down_proj", InvalidModelError, "another model"),
    ],
)
def test_an_adapter_that_cannot_be_merged(config, module, error, named, tmp_path):
    name = f"model.layers.0.mlp.{module}"
    tensors = {f"{name}.lora_A.weight": randn(4, 64), f"{name}.lora_B.weight": randn(128, 4)}
    adapter = write_adapter(tmp_path / "adapter", tensors, **config)
    with pytest.raises(error, match=named):
        logits(write_source(tmp_path / "source"), adapter)
    with pytest.raises(UsageError, match="--lora"):
        open_source(adapter)
