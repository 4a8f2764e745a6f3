"""The folder that stock's engine loads, whether we wrote it or stock's exporter did."""

from __future__ import annotations

import json
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from mnnconv import schema
from mnnconv.errors import InvalidModelError, Problem, UnsupportedError
from mnnconv.files import PathLike, beside, native_path, read_text, weight_path
from mnnconv.llm.embeddings import EmbeddingTable
from mnnconv.llm.mtok.reading import Tokenizer, read_tokenizer
from mnnconv.llm.template import ChatTemplate
from mnnconv.schema import tables as t
from mnnconv.system import is_network_path

CONFIG, MODEL_CONFIG, MODEL, TOKENIZER = "config.json", "llm_config.json", "llm.mnn", "tokenizer.mtok"
EMBEDDINGS = "embeddings.bin"
#: What an export writes, or replaces of an earlier one. A folder does not load without the first.
FILES = (CONFIG, MODEL_CONFIG, MODEL, f"{MODEL}.weight", TOKENIZER, EMBEDDINGS, "embeddings_bf16.bin")

_NUMBERS = ("hidden_size", "attn_scale", "attn_logit_softcapping", "sliding_window")
_OTHER_KINDS = {
    "is_visual": "a model that takes pictures",
    "is_audio": "a model that takes sound",
    "has_talker": "a model that speaks",
    "is_mrope": "positions on several axes",
    "ple_embed_file": "embeddings for each layer",
}


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InvalidModelError(f"{path} is not JSON: {error}") from None
    if not isinstance(content, dict):
        raise InvalidModelError(f"{path} is not a JSON object")
    return content


class Folder:
    """`path` is the folder or its `config.json`. `config` has the keys of both JSON files."""

    def __init__(self, path: PathLike) -> None:
        path = native_path(path)
        self.config_path = path if path.suffix == ".json" and not path.is_dir() else path / CONFIG
        self.path = self.config_path.parent
        self.config = read_json(self.config_path)
        if "model_type" in self.config and not (self.path / MODEL_CONFIG).exists():
            raise InvalidModelError(f"{self.path} is a Hugging Face model; `mnnconv llm export` makes an MNN one of it")
        self.config |= read_json(self._file("llm_config", MODEL_CONFIG))
        if problems := [Problem(what) for key, what in _OTHER_KINDS.items() if self.config.get(key)]:
            raise UnsupportedError(problems)
        for key in _NUMBERS:
            if not isinstance(value := self.config.get(key) or 0, int | float) or value < 0:
                raise InvalidModelError(f"{MODEL_CONFIG}: {key} must be a positive number, not {value!r}")
        self.model_path = self._file("llm_model", MODEL)
        self.weights_path = weight_path(self.model_path)
        if self.config.get("llm_weight", f"{MODEL}.weight") != f"{self.config.get('llm_model', MODEL)}.weight":
            raise UnsupportedError("an llm_weight that is not named after its llm_model")
        self.tokenizer_path = self._file("tokenizer_file", "tokenizer.txt")

    def embed(self, ids: Any) -> np.ndarray:
        """Float32 [len(ids), H]."""
        return self._embeddings.rows(np.asarray(ids, np.int64))

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return read_tokenizer(self.tokenizer_path)

    def template(self) -> ChatTemplate | None:
        jinja = self.config.get("jinja", {})
        if not isinstance(jinja, dict) or not isinstance(context := jinja.get("context", {}), dict):
            raise InvalidModelError(f"jinja in {MODEL_CONFIG} and its context must be JSON objects")
        text = jinja.get("chat_template", self.tokenizer.template)
        variables = {"bos_token": self.tokenizer.bos, "eos_token": jinja.get("eos", self.tokenizer.eos)}
        return ChatTemplate(str(text), variables | context) if text else None

    @property
    def context(self) -> int | None:
        """The most tokens in a prompt and its answer, if the folder says. Those of stock's exporter do not."""
        return self.count("max_position_embeddings") or self.count("max_all_tokens")

    def count(self, key: str) -> int | None:
        if not isinstance(stated := self.config.get(key), int | None):
            raise InvalidModelError(f"{key} in {self.path} is not a whole number")
        return stated

    def vocabulary(self) -> int:
        return len(self._embeddings)

    def weight_bytes(self) -> int:
        return sum(path.stat().st_size for path in {self.weights_path, self._embeddings.path})

    def matrix_bits(self) -> float:
        """The bits that each weight of the linear layers takes, on average."""
        tables = (op.main for op in schema.load(self.model_path, weights=False).oplists)
        sizes = [table.common for table in tables if isinstance(table, t.Convolution2D) and table.common]
        return 8 * self.weights_path.stat().st_size / max(sum(n.inputCount * n.outputCount for n in sizes), 1)

    @cached_property
    def _embeddings(self) -> EmbeddingTable:
        layout = EmbeddingTable.layout_in(self.config)
        in_weights = layout is not None and layout.weight_offset > 0
        path = self.weights_path if in_weights else self._file("embedding_file", "embeddings_bf16.bin")
        return EmbeddingTable(path, self.config.get("hidden_size", 4096), layout)

    def _file(self, key: str, default: str) -> Path:
        name = str(self.config.get(key, default))
        if is_network_path(name) or not (self.path / name).exists():
            raise InvalidModelError(f"{self.path} has no {name}")
        return beside(self.config_path, name)
