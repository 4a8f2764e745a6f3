"""What each framework's `extract(path, cut) -> Path` is to write: a piece of a model, in the model's own format."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from mnnconv import files
from mnnconv.frontends.selection import Selection
from mnnconv.ir import Type

STEM = "reproducer"
OUTPUT = "reproducer_output"
#: Constants up to this size are parameters, such as the factors of a resize, and not weights.
MAX_PARAMETER = 8


@dataclass(frozen=True)
class Cut:
    """The piece that computes `output`, there called `OUTPUT`. Those of `inputs` that it reaches are its inputs."""

    inputs: Mapping[str, Type]
    output: str
    selection: Selection
    folder: Path
    random_weights: bool = False

    @cached_property
    def renamed(self) -> dict[str, str]:
        """New names for the inputs, since not every tensor's name is valid for an input."""
        return {name: f"reproducer_input_{i}" for i, name in enumerate(self.inputs)}

    @cached_property
    def _rng(self) -> np.random.Generator:
        return np.random.default_rng(0)

    def weights(self, array: np.ndarray) -> np.ndarray:
        """A constant as it is to be written. Random ones keep the mean and the spread, and stay in the range."""
        is_weights = array.dtype.kind == "f" or array.dtype in (np.int8, np.uint8)
        if not (self.random_weights and is_weights and array.size > MAX_PARAMETER and np.isfinite(array).all()):
            return array
        low, high = float(array.min()), float(array.max())
        drawn = self._rng.normal(array.mean(dtype=float), array.std(dtype=float), array.shape)
        return np.where((low < drawn) & (drawn < high), drawn, array.mean(dtype=float)).astype(array.dtype)

    def save(self, suffix: str, content: bytes) -> Path:
        path = self.folder / f"{STEM}{suffix}"
        with files.writing(path) as file:
            file.write(content)
        return path
