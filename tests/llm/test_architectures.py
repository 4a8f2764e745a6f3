"""Every family against transformers: in our runtime and in stock's engine, in one pass and with the cache."""

import json

import numpy as np
import pytest

from mnnconv import schema
from mnnconv.errors import UnsupportedError
from mnnconv.ir import I32, Graph, Type, Value
from mnnconv.llm import reference
from mnnconv.llm.architecture import Rope
from mnnconv.llm.export import write_folder
from mnnconv.llm.folder import Folder
from mnnconv.llm.preparation import in_float16, prepared
from mnnconv.llm.rotation import angles
from mnnconv.llm.source import open_source
from mnnconv.llm.verification.engines import OwnEngine, StockEngine
from tests.support import stock
from tests.support.commands import mnnconv
from tests.support.llm import edit_tensors, transformers_model, write_source, write_unrounded
from tests.support.targets import settings

# Stock's attention takes keys in blocks of 64, so the windows here hide a whole block.
IDS = np.random.default_rng(0).integers(0, 700, 100)
STEPS = 3
FACTORS = {"short_factor": [1, 1.1, 1.3, 1.5, 2, 2.2], "long_factor": [1.5, 2, 3, 5, 8, 9]}
LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 64}
YARN = {"factor": 4.0, "original_max_position_embeddings": 1024}
CASES = {
    "llama 2": (
        "llama",
        {"num_key_value_heads": None, "head_dim": None, "rope_scaling": {"type": "linear", "factor": 3.0}},
    ),
    "llama 3": (
        "llama",
        {"rope_theta": 5e5, "rope_scaling": {"rope_type": "llama3", **LLAMA3}, "tie_word_embeddings": True},
    ),
    "odd sizes and biases": (
        "llama",
        {"hidden_size": 54, "intermediate_size": 70, "num_attention_heads": 3, "num_key_value_heads": 1, "head_dim": 18}
        | {"vocab_size": 701, "attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
    ),
    "smollm 3": ("smollm3", {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 9}),
    "mistral": ("mistral", {"sliding_window": 20, "head_dim": 24}),
    "qwen 2": ("qwen2", {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}),
    "qwen 2.5": ("qwen2", {"sliding_window": 20, "max_window_layers": 0, "rope_scaling": {"type": "yarn", **YARN}}),
    "qwen 3": (
        "qwen3",
        {"head_dim": 32, "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e3, "beta_fast": 8, **YARN}},
    ),
    "gemma 2": (
        "gemma2",
        {
            "sliding_window": 20,
            "query_pre_attn_scalar": 9,
            "final_logit_softcapping": 2.0,
            "attn_logit_softcapping": None,
        },
    ),
    "gemma 3": (
        "gemma3_text",
        {"sliding_window": 20, "sliding_window_pattern": 2, "query_pre_attn_scalar": 24, "rope_local_base_freq": 50.0}
        | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "phi-3": ("phi3", {"sliding_window": 33}),
    "phi-3 short": (
        "phi3",
        {
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 128,
            "rope_scaling": {"type": "longrope", **FACTORS},
        },
    ),
    "phi-3 long": (
        "phi3",
        {
            "partial_rotary_factor": 0.75,
            "original_max_position_embeddings": 32,
            "rope_scaling": {"type": "su", **FACTORS},
        },
    ),
}


def expected_logits(source, ids=IDS):
    import torch

    with torch.no_grad():
        return transformers_model(source)(torch.tensor(ids[None])).logits[0].numpy()


def export_in_float16(source, folder, bits=16):
    opened = open_source(source)
    write_folder(folder, opened, prepared(opened, bits, 1).converted(in_float16, lambda *_: None))
    return Folder(folder)


def error(actual, expected):
    return np.abs(actual - expected).max()


@pytest.mark.parametrize("case", CASES)
def test_a_family_gives_the_logits_of_transformers(case, tmp_path):
    family, config = CASES[case]
    source = write_source(tmp_path / "source", family, **config)
    expected = expected_logits(source)
    assert error(reference.logits(open_source(source).model, IDS[None])[0], expected) < 1e-4
    folder = export_in_float16(source, tmp_path / "out")
    for engine in OwnEngine(folder), StockEngine(folder, stock()):
        assert error(engine.logits(IDS, STEPS), expected) < 1e-3, engine.name
    generated = stock().language_model(folder.config_path, "generate", IDS.tolist(), STEPS)
    assert generated == expected_logits(source, np.append(IDS, generated[:-1]))[-STEPS:].argmax(1).tolist()


@pytest.mark.parametrize("case", CASES)
def test_the_configuration_that_transformers_writes_means_the_same(case, tmp_path):
    from transformers import AutoConfig

    family, config = CASES[case]
    source = write_source(tmp_path, family, **config)
    before = open_source(source).model.architecture
    AutoConfig.from_pretrained(source).save_pretrained(source)
    assert "rope_parameters" in json.loads((source / "config.json").read_text())
    assert open_source(source).model.architecture == before


def test_the_attention_cap_is_applied_by_our_runtime_and_refused_for_stock_where_it_matters(tmp_path):
    config = {"sliding_window": 20, "query_pre_attn_scalar": 4, "attn_logit_softcapping": 1.5}
    source = write_source(tmp_path / "source", "gemma2", **config)
    expected = expected_logits(source)
    assert error(reference.logits(open_source(source).model, IDS[None])[0], expected) < 1e-4
    assert error(OwnEngine(Folder(write_unrounded(source, tmp_path / "out"))).logits(IDS, STEPS), expected) < 1e-4
    with pytest.raises(UnsupportedError, match=r"attn_logit_softcapping.*KL divergence"):
        export_in_float16(source, tmp_path / "refused", bits=4)


def test_an_attention_cap_that_hardly_matters_is_measured_and_told(tmp_path, caplog):
    source = write_source(tmp_path / "source", "gemma2")
    folder = export_in_float16(source, tmp_path / "out")
    assert "attn_logit_softcapping" in caplog.text
    assert error(StockEngine(folder, stock()).logits(IDS, STEPS), expected_logits(source)) < 1e-3


def test_gemma_3_with_a_vision_tower_gives_its_text_model(tmp_path):
    source = write_source(tmp_path, *CASES["gemma 3"][:1], **CASES["gemma 3"][1])
    expected = reference.logits(open_source(source).model, IDS[None])
    text = json.loads((source / "config.json").read_text())
    outer = {"model_type": "gemma3", "architectures": ["Gemma3ForConditionalGeneration"], "text_config": text}
    (source / "config.json").write_text(json.dumps(outer))
    with edit_tensors(source) as tensors:
        for name in list(tensors):
            tensors[f"language_model.{name}"] = tensors.pop(name)
        tensors["vision_tower.vision_model.post_layernorm.bias"] = np.zeros(4, np.float32)
    np.testing.assert_array_equal(reference.logits(open_source(source).model, IDS[None]), expected)


@pytest.mark.parametrize(
    ("case", "gains"),
    [
        ("mistral", {"embed_tokens": 2**14, "v_proj": 2**12, "o_proj": 8, "up_proj": 2**15}),
        ("gemma 3", {"post_attention_layernorm": 2**18, "v_proj": 2**15, "up_proj": 2**15, "down_proj": 8}),
    ],
)
@pytest.mark.usefixtures("without_pairs")
def test_activations_beyond_float16_are_scaled_into_it_exactly(case, gains, tmp_path):
    family, config = CASES[case]
    source = write_source(tmp_path / "source", family, **config)
    with edit_tensors(source) as tensors:
        for name, array in tensors.items():
            array *= next((gain for part, gain in gains.items() if part in name), 1)
    opened, expected = open_source(source), expected_logits(source)
    unscaled, scaled = (reference.logits(model, IDS[None]) for model in (opened.model, prepared(opened, 16, 1)))
    np.testing.assert_array_equal(scaled, unscaled)
    arm = stock("neoverse-n1", "low")
    plain = StockEngine(Folder(write_unrounded(source, tmp_path / "plain")), arm)
    assert not error(plain.logits(IDS[:8]), expected[:8]) < 1
    assert error(StockEngine(export_in_float16(source, tmp_path / "out"), arm).logits(IDS, STEPS), expected) < 0.1


def test_far_positions_are_rotated_rightly_in_float16(tmp_path):
    """With position * frequency in float16 they would be off by radians."""
    rope, far = Rope((1.0, 0.3, 1e-3, 1e-6)), np.array([0, 127, 128, 2049, 16384, 131071, 2**21 - 1], np.int32)
    positions = Value(Type(I32, (None,)), "positions")
    graph = Graph([positions], dict(zip(("cos", "sin"), angles(rope, positions), strict=True)))
    schema.write(graph, tmp_path / "angles.mnn", source="TORCH")
    radians = far[:, None] * np.tile(rope.frequencies, 2)
    for engine, tolerance in (stock(), 1e-6), (stock("neoverse-n1", "low"), 3e-3):
        results = engine.run(tmp_path / "angles.mnn", {"positions": far})
        assert error(results["cos"], np.cos(radians)) < tolerance
        assert error(results["sin"], np.sin(radians)) < tolerance


def test_heads_that_do_not_fill_a_pack_work_with_packed_weights_in_float16(tmp_path):
    source = write_source(tmp_path / "source", **CASES["odd sizes and biases"][1])
    arm = ("--stock-python", *settings("neoverse-n1").python, "--stock-precision", "low")
    ran = mnnconv("llm", "export", source, "-o", tmp_path / "out", "--bits", 8, "--tokens", 30, "-t", 1, *arm)
    assert ran.code == 0, ran
