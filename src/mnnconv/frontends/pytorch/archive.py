"""The zip archive that `torch.export.save` writes. Only its JSON and its raw tensors are read.

`torch.export.load` would run code from the file: it unpickles the sample inputs and some weights, evaluates sizes with
`sympify`, imports the modules that a structure names, compiles names and guards as Python, and loads compiled models.
"""

from __future__ import annotations

import json
import math
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.files import PathLike, reading
from mnnconv.frontends.pytorch.program import Meta, hints
from mnnconv.ir import F32, limits

# PyTorch compresses nothing, but a user may have zipped the archive again. Its JSON then shrinks by up to this.
_MAX_COMPRESSION = 100
_PAYLOADS = {"weights": "data/weights/{}_weights_config.json", "constants": "data/constants/{}_constants_config.json"}
_OLD_RELEASE = (
    "{} was saved by PyTorch 2.8 or older, which pickles the weights, and no pickle is read; export it with PyTorch "
    "2.9 or later. If you trust the file, torch.export.save(torch.export.load(old), new) renews it"
)


class Archive:
    def __init__(self, path: PathLike, zipped: zipfile.ZipFile) -> None:
        self.path, self._zip = path, zipped
        # All records lie in one folder, which is named after the file as it was first saved.
        self._records = {info.filename.partition("/")[2]: info for info in zipped.infolist()}
        if "serialized_exported_program.json" in zipped.namelist():
            raise UnsupportedError(_OLD_RELEASE.format(path))
        self._model = self._model_name()
        if _PAYLOADS["weights"].format(self._model) not in self._records:
            raise UnsupportedError(_OLD_RELEASE.format(path))
        if "byteorder" in self._records and self._read("byteorder") != b"little":
            raise UnsupportedError(f"{path} was saved on a big-endian machine")
        self._storages: dict[str, bytes] = {}

    def _model_name(self) -> str:
        names = [name[7:-5] for name in self._records if name.startswith("models/") and name.endswith(".json")]
        if len(names) == 1 or "model" in names:
            return names[0] if len(names) == 1 else "model"
        if names:
            raise UnsupportedError(f"{self.path} holds the programs {', '.join(map(repr, names))}; save each by itself")
        raise UnsupportedError(
            f"{self.path} holds no exported program, as when AOTInductor compiled it; save it with torch.export.save"
        )

    def program(self) -> Any:
        return json.loads(self._read(f"models/{self._model}.json"))

    def payloads(self) -> dict[str, Any]:
        """The description of each weight and constant, by name. Its `record` is where its bytes are."""
        found = {}
        for folder, pattern in _PAYLOADS.items():
            for name, payload in json.loads(self._read(pattern.format(self._model)))["config"].items():
                found[name] = {**payload, "record": f"data/{folder}/{payload['path_name']}"}
        return found

    def tensor(self, name: str, record: str, meta: Meta) -> np.ndarray:
        """Tensors may share a record, and lie in it with any strides."""
        if record not in self._storages:
            self._storages[record] = self._read(record)
        data, shape, dtype = self._storages[record], meta.type.sizes, _stored_dtype(meta)
        if not math.prod(shape):
            return _widened(np.zeros(shape, dtype), meta)
        if not data:
            raise InvalidModelError(f"{self.path} has no data for {name!r}; was the model on the meta device?")
        limits.check_folded(math.prod(shape), len(data))
        offset, *strides = (n * dtype.itemsize for n in hints([meta.offset, *meta.strides]))
        last = offset + sum(stride * (n - 1) for stride, n in zip(strides, shape, strict=True))
        if min(0, offset, *strides, *shape) < 0 or last + dtype.itemsize > len(data):
            raise InvalidModelError(f"the tensor {name!r} reaches beyond its data in {self.path}")
        return _widened(np.ndarray(shape, dtype, data, offset, strides), meta)

    def _read(self, record: str) -> bytes:
        if record not in self._records:
            raise InvalidModelError(f"{self.path} lacks its record {record!r}")
        info = self._records[record]
        limits.check_folded(info.file_size, info.compress_size * _MAX_COMPRESSION)
        return self._zip.read(info)


def _stored_dtype(meta: Meta) -> np.dtype:
    return np.dtype({"bfloat16": "uint16", "bool": "uint8"}.get(meta.dtype, meta.dtype))


def _widened(array: np.ndarray, meta: Meta) -> np.ndarray:
    if meta.dtype == "bfloat16":
        return np.asarray(array.astype(np.uint32, order="C") << 16).view(F32)
    return array.astype(np.complex64 if meta.is_complex else meta.type.dtype, order="C", copy=False)


@contextmanager
def opened(path: PathLike) -> Iterator[Archive]:
    try:
        with reading(path) as file, zipfile.ZipFile(file) as zipped:
            yield Archive(path, zipped)
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, ValueError) as error:
        raise InvalidModelError(f"{path} is not a whole .pt2 archive ({error}); export or download it again") from None
