"""Tiny random Hugging Face folders, written without PyTorch, and their export without the checks."""

import functools
import json
from contextlib import contextmanager

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file, save_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers

from mnnconv.llm import probes
from mnnconv.llm.export import write_folder
from mnnconv.llm.source import open_source
from mnnconv.llm.source.checkpoint import tensor_shapes
from mnnconv.llm.source.config import read_config

CHAT_ML = (
    "{% for message in messages %}<|im_start|>{{ message['role'] }}\n{{ message['content'] }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
SPECIAL = ["<unk>", "<s>", "</s>", "<|im_start|>", "<|im_end|>"]
SIZES = {
    "vocab_size": 704,
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": 4,
    "pad_token_id": None,
}
#: The pattern of Llama 3 and Qwen, which differ in how many digits go together.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}%s| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def tokenizer(kind="smollm"):
    """A small tokenizer with the steps of "smollm", "llama3", "qwen", "llama2", "mistral" or "gemma"."""
    return Tokenizer.from_str(_trained(kind))


@functools.cache
def _trained(kind):
    corpus = [probes.prose(), *probes.AWKWARD_TEXTS[:7] * 3]
    result = _byte_level(kind, corpus) if kind in ("smollm", "llama3", "qwen") else _sentencepiece(kind, corpus)
    if kind not in ("smollm", "qwen"):
        result.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return result.to_str()


def _byte_level(kind, corpus):
    result = Tokenizer(models.BPE(ignore_merges=kind == "llama3"))
    if kind == "smollm":
        first = pre_tokenizers.Digits(individual_digits=True)
    else:
        first = pre_tokenizers.Split(Regex(_WORDS % ("{1,3}" if kind == "llama3" else "")), "isolated")
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=kind == "smollm")
    result.pre_tokenizer, result.decoder = pre_tokenizers.Sequence([first, to_bytes]), decoders.ByteLevel()
    if kind == "qwen":
        result.normalizer = normalizers.NFC()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=680, special_tokens=SPECIAL, initial_alphabet=alphabet, show_progress=False
    )
    result.train_from_iterator(corpus, trainer)
    return result


def _sentencepiece(kind, corpus):
    words = Tokenizer(models.BPE())
    words.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=680, special_tokens=SPECIAL + _BYTE_TOKENS, show_progress=False)
    words.train_from_iterator(corpus, trainer)
    learned = json.loads(words.to_str())["model"]
    merges = list(map(tuple, learned["merges"]))
    result = Tokenizer(models.BPE(learned["vocab"], merges, unk_token="<unk>", fuse_unk=True, byte_fallback=True))
    result.add_special_tokens(SPECIAL)
    if kind == "mistral":
        result.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    elif kind == "gemma":
        result.normalizer = normalizers.Replace(" ", "▁")
        result.pre_tokenizer = pre_tokenizers.Split(" ", "merged_with_previous")
    else:
        result.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    result.decoder = decoders.Sequence(steps if kind == "gemma" else [*steps, decoders.Strip(" ", 1, 0)])
    return result


def write_source(folder, family="llama", *, words=None, template=CHAT_ML, seed=0, **config):
    """`config` overrides keys of config.json, and `words` is a tokenizer. The weights are bfloat16."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps({"model_type": family, **SIZES, **config}))
    settings = {"bos_token": "<s>", "eos_token": "<|im_end|>", "chat_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (words or tokenizer()).save(str(folder / "tokenizer.json"))
    read, random, tensors = read_config(folder), np.random.default_rng(seed), {}
    for name, shape in tensor_shapes(read).items():
        values = random.standard_normal(shape, np.float32)
        if len(shape) == 2:
            values *= shape[1] ** -0.5
        else:
            values = 0.2 * values + ("norm" in name and not read.family.gemma)
        if name != "lm_head.weight":
            tensors[f"model.{name}"] = values.astype(ml_dtypes.bfloat16)
        elif not read.architecture.tied:
            tensors[name] = values.astype(ml_dtypes.bfloat16)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    return folder


def write_unrounded(source, folder):
    """Export a source's weights as they are."""
    opened = open_source(source)
    write_folder(folder, opened, opened.model.converted(lambda matrix: matrix, lambda *_: None))
    return folder


@contextmanager
def edit_tensors(source):
    tensors = load_file(source / "model.safetensors")
    yield tensors
    save_file(tensors, source / "model.safetensors", {"format": "pt"})


def transformers_model(source):
    """The oracle, in float32."""
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32, attn_implementation="eager")
