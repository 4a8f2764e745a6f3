"""What sets each family of models apart, by the `model_type` of its configuration."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from mnnconv.errors import UnsupportedError
from mnnconv.llm.source.settings import Settings

ATTENTION = ("query", "key", "value", "output")
MLP = ("gate", "up", "down")
_ATTENTION_BIAS = {"attention_bias": ATTENTION}
_BOTH_BIASES = {"attention_bias": ATTENTION, "mlp_bias": MLP}
_SLIDING, _FULL = "sliding_attention", "full_attention"


def _no_layer(config: Settings, count: int) -> list[bool]:
    if any(_as_listed(config, [False] * count)):
        raise UnsupportedError(f"config.json: layer_types has {_SLIDING!r}, which this architecture lacks")
    return [False] * count


def _every_layer(config: Settings, count: int) -> list[bool]:
    return [True] * count


def _as_listed(config: Settings, otherwise: list[bool]) -> list[bool]:
    kinds = config.listed("layer_types", len(otherwise))
    if unknown := [kind for kind in kinds or () if kind not in (_SLIDING, _FULL)]:
        raise UnsupportedError(f"config.json: layer_types has {unknown[0]!r}")
    return otherwise if kinds is None else [kind == _SLIDING for kind in kinds]


def _if_enabled(config: Settings, sliding: list[bool]) -> list[bool]:
    enabled = bool(config.get("use_sliding_window"))
    return [enabled and slides for slides in _as_listed(config, sliding)]


def _mistral_layers(config: Settings, count: int) -> list[bool]:
    return _as_listed(config, [True] * count)


def _qwen_layers(config: Settings, count: int) -> list[bool]:
    first = config.count("max_window_layers") if config.get("max_window_layers") else 0
    return _if_enabled(config, [index >= first for index in range(count)])


def _gemma2_layers(config: Settings, count: int) -> list[bool]:
    return _as_listed(config, [index % 2 == 0 for index in range(count)])


def _gemma3_layers(config: Settings, count: int) -> list[bool]:
    period = config.count("sliding_window_pattern", 6)
    return _as_listed(config, [(index + 1) % period > 0 for index in range(count)])


def _smollm3_rotating(config: Settings, count: int) -> list[bool]:
    """Despite its name, `no_rope_layers` has a 1 for each layer that rotates."""
    period = config.count("no_rope_layer_interval", 4)
    listed = config.listed("no_rope_layers", count) or [(index + 1) % period for index in range(count)]
    return list(map(bool, listed))


def _smollm3_layers(config: Settings, count: int) -> list[bool]:
    return _if_enabled(config, [not rotates for rotates in _smollm3_rotating(config, count)])


@dataclass(frozen=True, kw_only=True)
class Family:
    #: What a configuration means when it leaves a key out.
    defaults: Mapping[str, Any]
    #: The linear layers that have a bias: always, and if a key is true.
    biased: tuple[str, ...] = ()
    bias_keys: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    #: Which layers have the sliding window, and which have rotary embedding.
    sliding: Callable[[Settings, int], list[bool]] = _no_layer
    rotating: Callable[[Settings, int], list[bool]] = _every_layer
    #: Whether each head of the queries and keys is normalised.
    head_norms: bool = False
    #: Gemma's ways: gammas are stored less 1, each branch ends in a norm, and embeddings and scores have their scales.
    gemma: bool = False
    #: Phi-3's ways: one tensor for queries, keys and values and one for gate and up, and heads rotated in part.
    phi: bool = False
    #: Keys of published configurations that the family's own code never reads.
    unused: tuple[str, ...] = ()


def _sizes(vocabulary: int, hidden: int, intermediate: int, layers: int, heads: int, context: int) -> dict[str, Any]:
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "intermediate_size": intermediate,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "max_position_embeddings": context,
        "rms_norm_eps": 1e-6,
        "rope_theta": 1e4,
    }


_QWEN = _sizes(151936, 4096, 22016, 32, 32, 32768) | {
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_GEMMA = {
    "num_key_value_heads": 4,
    "head_dim": 256,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
}

FAMILIES = {
    "llama": Family(defaults=_sizes(32000, 4096, 11008, 32, 32, 2048), bias_keys=_BOTH_BIASES),
    "mistral": Family(
        defaults=_sizes(32000, 4096, 14336, 32, 32, 131072) | {"num_key_value_heads": 8, "sliding_window": 4096},
        sliding=_mistral_layers,
    ),
    "smollm3": Family(
        defaults=_sizes(128256, 2048, 11008, 36, 16, 32768)
        | {"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": True},
        bias_keys=_BOTH_BIASES,
        sliding=_smollm3_layers,
        rotating=_smollm3_rotating,
        unused=("max_window_layers",),
    ),
    "qwen2": Family(defaults=_QWEN, biased=("query", "key", "value"), sliding=_qwen_layers),
    "qwen3": Family(
        defaults=_QWEN | {"head_dim": 128}, bias_keys=_ATTENTION_BIAS, sliding=_qwen_layers, head_norms=True
    ),
    "gemma2": Family(
        defaults=_sizes(256000, 2304, 9216, 26, 8, 8192)
        | _GEMMA
        | {"final_logit_softcapping": 30.0, "attn_logit_softcapping": 50.0},
        bias_keys=_ATTENTION_BIAS,
        sliding=_gemma2_layers,
        gemma=True,
        unused=("hidden_act", "sliding_window_size"),
    ),
    "gemma3_text": Family(
        defaults=_sizes(262208, 2304, 9216, 26, 8, 131072) | _GEMMA | {"rope_theta": 1e6, "rope_local_base_freq": 1e4},
        bias_keys=_ATTENTION_BIAS,
        sliding=_gemma3_layers,
        head_norms=True,
        gemma=True,
        unused=("hidden_act", "_sliding_window_pattern", "attn_logit_softcapping"),
    ),
    "phi3": Family(
        defaults=_sizes(32064, 3072, 8192, 32, 32, 4096)
        | {"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096},
        sliding=_every_layer,
        phi=True,
        unused=("full_attn_mod", "interpolate_factor"),
    ),
}
