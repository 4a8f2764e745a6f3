"""Reading a Hugging Face folder. No code from it is run."""

from __future__ import annotations

import logging
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers

from mnnconv.errors import InvalidModelError, UsageError
from mnnconv.files import PathLike, native_path
from mnnconv.llm.source import lora as adapters
from mnnconv.llm.source import text
from mnnconv.llm.source.checkpoint import read_model
from mnnconv.llm.source.config import read_config, token_ids
from mnnconv.llm.source.settings import Settings
from mnnconv.llm.template import ChatTemplate
from mnnconv.llm.weights import Model

__all__ = ["Source", "open_source"]

log = logging.getLogger(__name__)

_SAMPLING = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
_NOT_ABOUT_SAMPLING = re.compile(r"_.*|.*_token_id|transformers_version|.*cache.*|max_length|max_new_tokens|output_.*")


@dataclass(frozen=True)
class Source:
    model: Model
    tokenizer: tokenizers.Tokenizer
    template: ChatTemplate | None
    stop_ids: tuple[int, ...]
    #: What the tokenizer puts before a text. A rendered chat is encoded without them.
    prefix_ids: tuple[int, ...]
    #: `bos_token`, `eos_token` and the like.
    special_tokens: Mapping[str, str]
    #: The settings of `generation_config.json`, with `do_sample`.
    sampling: Mapping[str, Any]


def open_source(folder: PathLike, lora: PathLike | None = None) -> Source:
    """The adapter is `lora`, or else one in `folder`. If it has a tokenizer of its own, that is the model's."""
    folder = native_path(folder)
    if not folder.is_dir():
        raise InvalidModelError(f"{folder} is not a folder; a model must be downloaded first")
    adapter = native_path(lora) if lora is not None else folder if (folder / adapters.CONFIG).exists() else None
    if adapter == folder and not (folder / "config.json").exists():
        raise UsageError(f"{folder} holds only a LoRA adapter; give its base model's folder, and this one as --lora")
    config = read_config(folder)
    model = read_model(folder, config, adapter)
    text_folder = adapter if adapter and (adapter / "tokenizer.json").exists() else folder
    settings = Settings.read(text_folder / "tokenizer_config.json", required=False)
    tokenizer = text.read_tokenizer(text_folder, settings)
    special = text.special_tokens(text_folder, settings)
    template = text.read_template(text_folder, settings, special)
    generation = Settings.read(folder / "generation_config.json", required=False)
    eos = tokenizer.token_to_id(special["eos_token"]) if "eos_token" in special else None
    stops = [*(token_ids(generation, "eos_token_id") or config.stop_ids), *text.end_of_turn(tokenizer, template), eos]
    stop_ids = tuple(n for n in dict.fromkeys(stops) if n is not None)
    return Source(model, tokenizer, template, stop_ids, _prefix(tokenizer, folder), special, _sampling(generation))


def _prefix(tokenizer: tokenizers.Tokenizer, folder: Path) -> tuple[int, ...]:
    encoded = tokenizer.encode("a")
    if 0 not in encoded.sequence_ids:
        raise InvalidModelError(f"the tokenizer in {folder} has no token for the letter a")
    return tuple(encoded.ids[: encoded.sequence_ids.index(0)])


def _sampling(generation: Settings) -> dict[str, Any]:
    numbers = {key: value for key in _SAMPLING if isinstance(value := generation.get(key), int | float)}
    sampling = {"do_sample": bool(generation.get("do_sample")), **numbers}
    if others := [key for key in generation.unread() if not _NOT_ABOUT_SAMPLING.fullmatch(key)]:
        log.warning("%s: the exported sampler has no %s", generation.where, ", ".join(others))
    return sampling
