"""From `config.json`, as transformers 4 or 5 writes it, to an `Architecture`."""

from __future__ import annotations

import logging
import re
from dataclasses import dataclass, replace
from pathlib import Path

from mnnconv.errors import InvalidModelError, Problem, UnsupportedError
from mnnconv.ir import ops
from mnnconv.llm.architecture import Architecture, LayerKind, Rope
from mnnconv.llm.source.families import FAMILIES, Family
from mnnconv.llm.source.rope import read_rope
from mnnconv.llm.source.settings import Settings

log = logging.getLogger(__name__)

_MAX_LAYERS = 1024
_ACTIVATIONS: dict[str, ops.UnaryKind] = {
    "silu": "silu",
    "swish": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
# Keys about training, storage, tokens and tools.
_WITHOUT_EFFECT = re.compile(
    r"_name_or_path|_?attn_implementation.*|_commit_hash|auto_map|(torch_)?dtype|transformers.*|unsloth.*|use_cache"
    r"|cache_implementation|initializer_range|pretraining_tp|is_llama_config|.*dropout|.*pdrop|.*_token_id|id2label"
    r"|label2id|output_.*|return_dict|tokenizer_class|gradient_checkpointing|max_(seq(uence)?_)?length|chunk_size.*"
)
# An unknown key with one of these words asks for other maths than the family has.
_ABOUT_MATHS = re.compile(
    r"rope|rotary|window|cap|scal|mult|factor|norm|bias|expert|moe|att(entio)?n|layer|quant|clip|alibi|head|act|dim"
    r"|embed|parallel|logit|residual|causal|sparse|qk"
)


@dataclass(frozen=True)
class Config:
    architecture: Architecture
    family: Family
    epsilon: float
    #: The linear layers that have a bias.
    biased: frozenset[str]
    stop_ids: tuple[int, ...]


def read_config(folder: Path) -> Config:
    outer = Settings.read(folder / "config.json")
    config = _text_model(outer)
    name = config.get("model_type")
    if not isinstance(name, str) or name not in FAMILIES:
        raise UnsupportedError(f"the architecture {name!r}; those supported are {', '.join(FAMILIES)}")
    family = FAMILIES[name]
    config.defaults = dict(family.defaults)
    optional = (names for key, names in family.bias_keys.items() if config.get(key))
    biased = frozenset(family.biased).union(*optional)
    stop_ids = token_ids(outer, "eos_token_id") + token_ids(config, "eos_token_id")
    result = Config(_architecture(config, name, family), family, config.number("rms_norm_eps"), biased, stop_ids)
    _check_the_rest(config, name, family)
    return result


def token_ids(settings: Settings, key: str) -> tuple[int, ...]:
    value = settings.get(key)
    ids = value if isinstance(value, list) else [] if value is None else [value]
    if not all(isinstance(n, int) for n in ids):
        raise InvalidModelError(f"{settings.where}: {key} must be a token id or a list of them, not {value!r}")
    return tuple(n for n in ids if n >= 0)


def _text_model(outer: Settings) -> Settings:
    for name in outer.get("architectures") or ():
        if not str(name).endswith(("ForCausalLM", "ForConditionalGeneration")):
            raise UnsupportedError(f"the architecture {name}, which does not generate text")
    if quantization := outer.get("quantization_config"):
        method = Settings(quantization, "quantization_config").get("quant_method", "an unknown method")
        raise UnsupportedError(f"weights that are already quantized, by {method}; export the float model")
    if outer.get("model_type") != "gemma3":
        return outer
    text = outer.get("text_config")
    tied = {"tie_word_embeddings": outer.get("tie_word_embeddings")} if "tie_word_embeddings" in outer else {}
    return Settings({"model_type": "gemma3_text"} | text | tied if isinstance(text, dict) else text, "text_config")


def _architecture(config: Settings, name: str, family: Family) -> Architecture:
    hidden, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads, head_size = config.count("num_key_value_heads", heads), config.count("head_dim", hidden // heads)
    if heads % kv_heads:
        raise InvalidModelError(f"{config.where}: {heads} heads cannot share {kv_heads} heads of keys")
    activation = str(config.get("hidden_activation" if family.gemma else "hidden_act", "silu"))
    if activation not in _ACTIVATIONS:
        raise UnsupportedError(f"the activation {activation!r}")
    return Architecture(
        family=name,
        vocabulary=config.count("vocab_size"),
        hidden=hidden,
        intermediate=config.count("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        activation=_ACTIVATIONS[activation],
        layers=_layers(config, family, head_size),
        context=config.count("max_position_embeddings"),
        attention_cap=config.optional("attn_logit_softcapping") if name == "gemma2" else None,
        logit_cap=config.optional("final_logit_softcapping") if family.gemma else None,
        tied=bool(config.get("tie_word_embeddings")),
    )


def _layers(config: Settings, family: Family, head_size: int) -> tuple[LayerKind, ...]:
    count = config.count("num_hidden_layers")
    if count > _MAX_LAYERS:
        raise UnsupportedError(f"{count:,} layers; the limit is {_MAX_LAYERS:,}")
    sliding = family.sliding(config, count)
    has_window = family.sliding is not Family.sliding and config.get("sliding_window") is not None
    window = config.count("sliding_window") if has_window else None
    ropes = {slides: _rope(config, family, head_size, slides) for slides in (False, True)}
    unrotated = Rope((0.0,) * (head_size // 2))
    return tuple(
        LayerKind(ropes[slides] if rotates else unrotated, window if slides else None)
        for slides, rotates in zip(sliding, family.rotating(config, count), strict=True)
    )


def _rope(config: Settings, family: Family, head_size: int, sliding: bool) -> Rope:
    """Transformers 5 has all in `rope_parameters`. Before, that was `rope_scaling`, and theta stood beside it."""
    old, new = config.get("rope_scaling") or {}, config.get("rope_parameters") or {}
    if not isinstance(old, dict) or not isinstance(new, dict):
        raise InvalidModelError(f"{config.where}: rope_scaling and rope_parameters must be JSON objects")
    given, theta = old or new, config.get("rope_theta")
    if "rope_local_base_freq" in family.defaults:
        if not new.keys() <= {"sliding_attention", "full_attention"}:
            raise UnsupportedError(f"{config.where}: rope_parameters that are not given for each type of layer")
        given = (new.get("sliding_attention") or {}) if sliding else (new.get("full_attention") or {}) | old
        theta = config.get("rope_local_base_freq") if sliding else theta
    if original := config.get("original_max_position_embeddings"):
        given = given | {"original_max_position_embeddings": original}
    beside = {"rope_theta": theta, "partial_rotary_factor": config.get("partial_rotary_factor")}
    parameters = Settings(given, "rope_scaling" if old else "rope_parameters", beside)
    kind = str(parameters.get("rope_type", parameters.get("type", "default")))
    if family.phi and kind in ("su", "yarn"):
        kind = "longrope"
    share = parameters.number("partial_rotary_factor", 1)
    if share > 1 or (share < 1 and not family.phi):
        raise UnsupportedError(f"a partial_rotary_factor of {share:g} in this architecture")
    rope = read_rope(parameters, kind, int(head_size * share), config.count("max_position_embeddings"))
    if family.gemma:  # its scores are divided by the root of this scalar, and not by that of the head's size
        return replace(rope, magnitude=rope.magnitude * (head_size / config.number("query_pre_attn_scalar")) ** 0.25)
    return rope


def _check_the_rest(config: Settings, name: str, family: Family) -> None:
    problems = [] if config.get("is_causal", True) else [Problem(f"{config.where}: is_causal false")]
    config.skip([*family.unused, "architectures"])
    for key in config.unread():
        if _WITHOUT_EFFECT.fullmatch(key):
            continue
        if _ABOUT_MATHS.search(key):
            problems.append(Problem(f"{config.where}: {key} in a {name} model"))
        else:
            log.warning("%s: %r is no setting of a %s model, and has no effect", config.where, key, name)
    if problems:
        raise UnsupportedError(problems)
