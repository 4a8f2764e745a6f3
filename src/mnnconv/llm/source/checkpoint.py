"""A `Model` from the tensors of a checkpoint, which must be exactly those that its configuration calls for."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.ir import F32
from mnnconv.llm.source.config import Config
from mnnconv.llm.source.lora import Adapter
from mnnconv.llm.source.tensors import Tensors
from mnnconv.llm.weights import Ends, Layer, Linear, Model, Norm

_EMBEDDINGS, _HEAD = "embed_tokens.weight", "lm_head.weight"
# Frequencies that old releases saved, and the half of Gemma 3 that looks at pictures.
_NOT_NEEDED = re.compile(r".*rotary_emb\.inv_freq|(vision_tower|multi_modal_projector)\..*")


def read_model(folder: Path, config: Config, lora: Path | None) -> Model:
    checkpoint = _Checkpoint(folder, config, lora)
    return Model(checkpoint.architecture, checkpoint.layer, checkpoint.ends)


def _linear_modules(config: Config) -> dict[str, dict[str, tuple[int, int]]]:
    """For each module of a layer, the linear layers that it stacks, with their shapes."""
    a = config.architecture
    queries, keys = a.heads * a.head_size, a.kv_heads * a.head_size
    attention = {"query": (queries, a.hidden), "key": (keys, a.hidden), "value": (keys, a.hidden)}
    mlp = {"gate": (a.intermediate, a.hidden), "up": (a.intermediate, a.hidden)}
    if config.family.phi:
        modules = {"self_attn.qkv_proj": attention, "mlp.gate_up_proj": mlp}
    else:
        modules = {f"self_attn.{name[0]}_proj": {name: shape} for name, shape in attention.items()}
        modules |= {f"mlp.{name}_proj": {name: shape} for name, shape in mlp.items()}
    return modules | {
        "self_attn.o_proj": {"output": (a.hidden, queries)},
        "mlp.down_proj": {"down": (a.hidden, a.intermediate)},
    }


def _norm_modules(config: Config) -> dict[str, str]:
    modules = {"input_layernorm": "attention_norm", "post_attention_layernorm": "mlp_norm"}
    if config.family.gemma:
        modules |= {
            "post_attention_layernorm": "attention_output_norm",
            "pre_feedforward_layernorm": "mlp_norm",
            "post_feedforward_layernorm": "mlp_output_norm",
        }
    if config.family.head_norms:
        modules |= {"self_attn.q_norm": "query_norm", "self_attn.k_norm": "key_norm"}
    return modules


def tensor_shapes(config: Config) -> dict[str, tuple[int, ...]]:
    a = config.architecture
    layer: dict[str, tuple[int, ...]] = {}
    for module, parts in _linear_modules(config).items():
        rows, columns = zip(*parts.values(), strict=True)
        layer[f"{module}.weight"] = sum(rows), columns[0]
        if config.biased.issuperset(parts):
            layer[f"{module}.bias"] = (sum(rows),)
    for module in _norm_modules(config):
        layer[f"{module}.weight"] = (a.head_size if module.startswith("self_attn") else a.hidden,)
    layers = {f"layers.{index}.{name}": shape for index in range(len(a.layers)) for name, shape in layer.items()}
    table = a.vocabulary, a.hidden
    return {_EMBEDDINGS: table, **layers, "norm.weight": (a.hidden,), _HEAD: table}


class _Checkpoint:
    def __init__(self, folder: Path, config: Config, lora: Path | None) -> None:
        self._config = config
        self._tensors = tensors = Tensors.of_model(folder)
        self._adapter = Adapter(lora, tensors) if lora else None
        tied = config.architecture.tied
        absent = {_HEAD: _EMBEDDINGS, _EMBEDDINGS: _HEAD} if tied else {}
        self._aliases = {name: other for name, other in absent.items() if name not in tensors.shapes}
        self._check_tensors()
        # As in transformers, two tables that differ stay apart, whatever the configuration says.
        changed = self._adapter.changed if self._adapter else set()
        if tied and (not self._aliases or changed & {_EMBEDDINGS, _HEAD}):
            tied = np.array_equal(self._read(_EMBEDDINGS), self._read(_HEAD))
        self.architecture = replace(config.architecture, tied=tied)

    def layer(self, index: int) -> Layer:
        prefix = f"layers.{index}"
        norms = {name: self._norm(f"{prefix}.{module}") for module, name in _norm_modules(self._config).items()}
        linears = {}
        for module, parts in _linear_modules(self._config).items():
            weights = self._read(f"{prefix}.{module}.weight")
            bias = self._read(f"{prefix}.{module}.bias") if self._config.biased.issuperset(parts) else None
            start = 0
            for name, (count, _) in parts.items():
                rows = slice(start, start := start + count)
                linears[name] = Linear(weights[rows], None if bias is None else bias[rows])
        return Layer(**norms, **linears)  # type: ignore[arg-type]

    def ends(self) -> Ends:
        hidden = self.architecture.hidden
        return Ends(
            embeddings=None if self.architecture.tied else self._read(_EMBEDDINGS),
            scale=np.full(hidden, math.sqrt(hidden) if self._config.family.gemma else 1, F32),
            norm=self._norm("norm"),
            head=Linear(self._read(_HEAD)),
        )

    def _norm(self, module: str) -> Norm:
        gamma = self._read(f"{module}.weight")
        return Norm(gamma + 1 if self._config.family.gemma else gamma, self._config.epsilon)

    def _read(self, name: str) -> np.ndarray:
        stored = self._aliases.get(name, name)
        return self._adapter.read(name, stored) if self._adapter else self._tensors.read(stored)

    def _check_tensors(self) -> None:
        expected, found = tensor_shapes(self._config), self._tensors.shapes
        for name, shape in expected.items():
            if (stored := found.get(self._aliases.get(name, name))) is None:
                raise InvalidModelError(f"the checkpoint lacks the tensor {name!r}, which config.json calls for")
            for actual in stored, self._adapter.shape(name) if self._adapter else None:
                if actual not in (None, shape):
                    raise InvalidModelError(f"the tensor {name!r} has the shape {actual}, but config.json says {shape}")
        for owner, names in ("checkpoint", found), ("adapter", self._adapter.changed if self._adapter else ()):
            if extra := sorted(name for name in names if name not in expected and not _NOT_NEEDED.fullmatch(name)):
                more = f" and {len(extra) - 1} more" if len(extra) > 1 else ""
                family = self._config.architecture.family
                raise UnsupportedError(f"the {owner}'s tensor {extra[0]!r}{more}, for which this {family} has no place")
