"""Weights in a file beside the model. A table's `external` is an offset there, then the sizes of consecutive parts."""

from __future__ import annotations

import mmap
import os
import zlib
from collections.abc import Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import BinaryIO, TypeVar

import numpy as np

from mnnconv.errors import InvalidModelError
from mnnconv.files import PathLike, beside, reading, weight_path
from mnnconv.memory import allocate
from mnnconv.schema import tables as t
from mnnconv.schema.blobs import PAYLOADS
from mnnconv.schema.tables.base import Array, fields

#: The metadata entry that ties a model to its weight file.
CHECKSUM_KEY = "mnnconv.weights"
# A table with fewer bytes than this keeps them.
_LEAST_BYTES = 4096

Part = tuple[t.Table, str]
T = TypeVar("T", bound=t.Table)


def read_whole(path: PathLike) -> memoryview:
    """Into huge pages a large file is read in half the time that `bytes` takes."""
    with reading(path) as file:
        data = allocate(os.fstat(file.fileno()).st_size).data
        count = file.readinto(data)  # type: ignore[attr-defined]
        rest = file.read()  # all of a pipe, which has no size
    return memoryview(bytes(data[:count]) + rest) if rest else data[:count].toreadonly()


class WeightFile:
    """Takes the arrays of one table after another."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._size = self._crc = 0

    @property
    def checksum(self) -> str:
        return _checksum(self._size, self._crc)

    def store(self, main: t.Table | None, least_bytes: int = 1) -> None:
        """Move the arrays of an op's table to the file, unless they are fewer bytes than `least_bytes`."""
        parts = _parts(main)
        arrays = [getattr(table, name) for table, name in parts]
        sizes = [0 if array is None else array.nbytes for array in arrays]
        if sum(sizes) < least_bytes:
            return
        vars(main)["external"] = [self._size, *sizes]
        for (table, name), array in zip(parts, arrays, strict=True):
            if array is not None:
                self._write(np.ascontiguousarray(array).data)
                setattr(table, name, None)
        self._write(bytes(-self._size % 4))

    def _write(self, data: bytes | memoryview) -> None:
        self._crc = zlib.crc32(data, self._crc)
        self._size += self._file.write(data)


def store(net: t.Net, file: BinaryIO) -> str:
    """Move the large arrays of `net` to `file`, and give its checksum."""
    weights = WeightFile(file)
    for op in _ops(net):
        if not getattr(op.main, "sparseParameter", None):  # stock's Vulkan backend takes external ones for integers
            weights.store(op.main, _LEAST_BYTES)
    return weights.checksum


def load(net: t.Net, model: PathLike, checksum: str | None, *, mapped: bool = False) -> None:
    """Put the external arrays of `net` back in its tables, as views of the weight file.

    A `mapped` file takes no memory of its own, but must not be written in place while they are in use.
    """
    stored_outside = [op for op in _ops(net) if len(getattr(op.main, "external", ())) > 1]
    if not stored_outside:
        return
    weights = weight_path(model)
    holder = weights.with_suffix("")  # the model, or the file that it links to
    files: dict[Path, memoryview] = {}
    for op in stored_outside:
        external: Sequence[int] = vars(op.main)["external"]
        path = beside(holder, op.externalPath or weights.name)
        if path not in files:
            files[path] = data = _map_whole(path) if mapped else read_whole(path)
            if checksum not in (None, _checksum(len(data), zlib.crc32(data) if checksum else 0)):
                raise InvalidModelError(f"{path} is not the weight file that was written with this model")
        offset, *sizes = external
        if min(external) < 0 or sum(external) > len(files[path]):
            raise InvalidModelError(f"{path} is too short for the weights of op {op.name!r}")
        for (table, name), size in zip(_parts(op.main), sizes, strict=False):
            if size:
                _fill(table, name, files[path][offset : offset + size])
            offset += size
        _default_bias(op.main)
        vars(op.main)["external"] = ()
        op.externalPath = None


def fetched(main: T, path: Path, only: str | None = None) -> T:
    """A copy of an op's table with its external arrays, or with the one that `only` names, read from `path`."""
    whole = deepcopy(main)
    offset, *sizes = vars(whole).pop("external")
    with reading(path) as file:
        if min(offset, *sizes) < 0 or offset + sum(sizes) > os.fstat(file.fileno()).st_size:
            raise InvalidModelError(f"{path} is too short for the model's weights")
        for (table, name), size in zip(_parts(whole), sizes, strict=False):
            if size and only in (None, name):
                file.seek(offset)
                _fill(table, name, file.read(size))
            offset += size
    _default_bias(whole)
    return whole


def _map_whole(path: Path) -> memoryview:
    with reading(path) as file:
        size = os.fstat(file.fileno()).st_size
        return memoryview(mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) if size else b"")


def _default_bias(table: t.Table | None) -> None:
    """External weights may come without a bias, which stock takes for zeros."""
    if isinstance(table, t.Convolution2D) and table.common and table.bias is None:
        table.bias = np.broadcast_to(np.float32(0), max(table.common.outputCount, 0))


def _fill(table: t.Table, name: str, data: bytes | memoryview) -> None:
    kind = next(field.kind for field in fields(type(table)) if field.name == name)
    assert isinstance(kind, Array)
    array = np.frombuffer(data, kind.dtype, len(data) // kind.dtype.itemsize)
    setattr(table, name, np.require(array, requirements="A"))


def _checksum(size: int, crc: int) -> str:
    return f"{size} bytes, CRC-32 {crc:08x}"


def _ops(net: t.Net) -> Iterator[t.Op]:
    yield from net.oplists
    for graph in net.subgraphs:
        yield from graph.nodes


def _parts(table: t.Table | None) -> list[Part]:
    match table:
        case t.Convolution2D(quanParameter=t.IDSTQuan() as packed):
            alpha = "alphaFp16" if packed.scaleStorage == "FP16" else "alpha"
            return [(packed, "buffer"), (packed, alpha), (table, "bias"), (packed, "index")]
        case t.Convolution2D() | t.Convolution3D():
            return [(table, "weight"), (table, "bias")]
        case t.Scale():
            return [(table, "scaleData"), (table, "biasData")]
        case t.LayerNorm() | t.GroupNorm():
            return [(table, "gamma"), (table, "beta")]
        case t.Blob() if table.dataType in PAYLOADS:
            return [(table, PAYLOADS[table.dataType][0])]
    return []
