"""The tensors of safetensors files, read one at a time."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 - it gives NumPy the bfloat16 that safetensors asks for
import numpy as np
import safetensors

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.files import beside, reading
from mnnconv.ir import F32
from mnnconv.llm.source.settings import Settings

_WRAPPERS = re.compile(r"^((base_model|model|language_model)\.)+")
_FLOATS = ("BF16", "F16", "F32", "F64")


class _Entry(NamedTuple):
    path: Path
    key: str
    dtype: str
    shape: tuple[int, ...]


class Tensors:
    """A name is a file's key without the wrappers around the decoder, as in `layers.0.mlp.up_proj.weight`."""

    def __init__(self, paths: Iterable[Path]) -> None:
        self._entries: dict[str, _Entry] = {}
        for path in paths:
            with _opened(path) as file:
                for key in file.keys():  # noqa: SIM118 - it is no dict
                    view, name = file.get_slice(key), _WRAPPERS.sub("", key)
                    if name in self._entries:
                        raise InvalidModelError(f"{path} holds a second tensor for {name!r}")
                    self._entries[name] = _Entry(path, key, view.get_dtype(), tuple(view.get_shape()))
        self.shapes = {name: entry.shape for name, entry in self._entries.items()}

    @staticmethod
    def of_model(folder: Path) -> Tensors:
        single, index = folder / "model.safetensors", folder / "model.safetensors.index.json"
        if single.exists():
            return Tensors([single])
        if index.exists():
            shards = Settings(Settings.read(index).get("weight_map"), f"the weight_map of {index.name}").unread()
            return Tensors(beside(index, name) for name in sorted(set(map(str, shards.values()))))
        if other := next((path for pattern in ("*.bin", "*.pth", "*.gguf") for path in folder.glob(pattern)), None):
            raise UnsupportedError(f"weights in {other.name}; save the model as safetensors")
        raise InvalidModelError(f"{folder} has neither {single.name} nor {index.name}")

    def read(self, name: str) -> np.ndarray:
        """As float32. The file is opened for each tensor, as the pages of an open one would stay in memory."""
        entry = self._entries[name]
        if entry.dtype not in _FLOATS:
            raise UnsupportedError(f"the tensor {entry.key!r} of type {entry.dtype}")
        with _opened(entry.path) as file:
            stored = file.get_tensor(entry.key)
        array = stored.astype(F32, copy=False)
        if array.size and not np.isfinite([array.min(), array.max()]).all():
            raise InvalidModelError(f"the tensor {entry.key!r} holds NaN or infinity")
        return array


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with reading(path), safetensors.safe_open(path, "numpy") as file:
            yield file
    except safetensors.SafetensorError as error:
        raise InvalidModelError(f"{path} is no safetensors file, or is cut short: {error}") from None
