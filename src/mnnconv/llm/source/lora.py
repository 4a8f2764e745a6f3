"""Merging a LoRA adapter, as PEFT saves one, into the tensors of its base model."""

from __future__ import annotations

import math
import re
from pathlib import Path

import numpy as np

from mnnconv.errors import InvalidModelError, Problem, UnsupportedError
from mnnconv.llm.source.settings import Settings
from mnnconv.llm.source.tensors import Tensors

CONFIG = "adapter_config.json"

# What says where the adapter applies, which its tensors say too, and what is about training.
_WITHOUT_EFFECT = (
    "auto_mapping", "base_model_name_or_path", "bias", "ensure_weight_tying", "eva_config", "exclude_modules",
    "inference_mode", "layers_pattern", "layers_to_transform", "lora_bias", "lora_dropout", "megatron_core",
    "modules_to_save", "peft_version", "qalora_group_size", "revision", "target_modules", "task_type", "use_dora",
    "r", "rank_pattern",
)  # fmt: skip
_PART = re.compile(r"(.+)\.(lora_(?:[AB]\.weight|B\.bias|embedding_[AB]|magnitude_vector))(?:\.weight)?")


class Adapter:
    """A weight W becomes W + B @ A * alpha / rank. With DoRA, each row of that is then brought to a given length."""

    def __init__(self, folder: Path, base: Tensors) -> None:
        self._base = base
        config = Settings.read(folder / CONFIG)
        self._alpha = config.number("lora_alpha", 8)
        self._alphas = Settings(config.get("alpha_pattern") or {}, "alpha_pattern")
        self._patterns = list(self._alphas.unread())
        self._root_of_rank = bool(config.get("use_rslora"))
        _check_settings(config)
        self._tensors = Tensors([folder / "adapter_model.safetensors"])
        #: For each module the names of its parts, and for each tensor that was trained whole its name here.
        self._parts: dict[str, dict[str, str]] = {}
        self._whole: dict[str, str] = {}
        for name in self._tensors.shapes:
            if match := _PART.fullmatch(name):
                self._parts.setdefault(match[1], {})[match[2]] = name
            else:
                self._whole[name.replace(".base_layer.", ".")] = name
        self.changed = {*self._whole, *(f"{module}.weight" for module in self._parts)}
        self.changed |= {f"{module}.bias" for module, parts in self._parts.items() if "lora_B.bias" in parts}

    def shape(self, name: str) -> tuple[int, ...] | None:
        return self._tensors.shapes[self._whole[name]] if name in self._whole else None

    def read(self, name: str, base_name: str) -> np.ndarray:
        """`base_name` differs from `name` for an output layer that the base model ties to its embeddings."""
        array = self._tensors.read(self._whole[name]) if name in self._whole else self._base.read(base_name)
        module, _, kind = name.rpartition(".")
        parts = {part: self._tensors.read(key) for part, key in self._parts.get(module, {}).items()}
        if not parts:
            return array
        is_table = "lora_embedding_A" in parts
        a, b = (parts.get(f"lora_embedding_{side}" if is_table else f"lora_{side}.weight") for side in "AB")
        if a is None or b is None or a.ndim != 2 or b.ndim != 2 or not 0 < len(a) == b.shape[1]:
            raise InvalidModelError(f"the adapter's matrices A and B for {module!r} are missing or do not fit")
        scale = self._alpha_of(module) / (math.sqrt(len(a)) if self._root_of_rank else len(a))
        if kind == "bias":
            return array + parts.get("lora_B.bias", 0) * scale
        merged = array.T if is_table else array
        lengths = parts.get("lora_magnitude_vector")
        if merged.shape != (len(b), a.shape[1]) or (lengths is not None and lengths.size != len(b)):
            raise InvalidModelError(f"the adapter does not fit {name!r}, so it was made for another model")
        merged += (b * scale) @ a
        if lengths is not None:
            merged *= lengths.reshape(-1, 1) / np.linalg.norm(merged, axis=1, keepdims=True)
        return array

    def _alpha_of(self, module: str) -> float:
        for pattern in self._patterns:
            try:
                if re.fullmatch(rf"(.*\.)?({pattern})", module if module == "lm_head" else f"model.{module}"):
                    return self._alphas.number(pattern)
            except re.error as error:
                raise InvalidModelError(f"alpha_pattern has the bad pattern {pattern!r}: {error}") from None
        return self._alpha


def _check_settings(config: Settings) -> None:
    problems = []
    if (kind := config.get("peft_type", "LORA")) != "LORA":
        raise UnsupportedError(f"an adapter of the type {kind}")
    if (start := config.get("init_lora_weights", True)) not in (True, False, "gaussian", "eva", "orthogonal"):
        problems.append(Problem(f"{CONFIG}: init_lora_weights {start!r}, which changes the base model too"))
    config.skip(_WITHOUT_EFFECT)
    if problems := problems + [Problem(f"{CONFIG}: {key}") for key in config.unread()]:
        raise UnsupportedError(problems)
