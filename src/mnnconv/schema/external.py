"""Weights in a file beside the model. A table's `external` is an offset there, then the sizes of consecutive parts."""

from __future__ import annotations

import os
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import BinaryIO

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


def read_whole(path: PathLike) -> memoryview:
    """Into huge pages a large file is read in half the time that `bytes` takes."""
    with reading(path) as file:
        data = allocate(os.fstat(file.fileno()).st_size).data
        count = file.readinto(data)  # type: ignore[attr-defined]
        rest = file.read()  # all of a pipe, which has no size
    return memoryview(bytes(data[:count]) + rest) if rest else data[:count].toreadonly()


def store(net: t.Net, file: BinaryIO) -> str:
    """Move the large arrays of `net` to `file`, and give its checksum."""
    offset = crc = 0
    for op in _ops(net):
        parts = _parts(op.main)
        arrays = [getattr(table, name) for table, name in parts]
        sizes = [0 if array is None else array.nbytes for array in arrays]
        if sum(sizes) < _LEAST_BYTES:
            continue
        vars(op.main)["external"] = [offset, *sizes]
        for (table, name), array in zip(parts, arrays, strict=True):
            if array is not None:
                data = np.ascontiguousarray(array).data
                crc = zlib.crc32(data, crc)
                offset += file.write(data)
                setattr(table, name, None)
        padding = bytes(-offset % 4)
        crc = zlib.crc32(padding, crc)
        offset += file.write(padding)
    return _checksum(offset, crc)


def load(net: t.Net, model: PathLike, checksum: str | None) -> None:
    """Put the external arrays of `net` back in its tables, as views of the weight file."""
    weights = weight_path(model)
    holder = weights.with_suffix("")  # the model, or the file that it links to
    files: dict[Path, memoryview] = {}
    for op in _ops(net):
        external: Sequence[int] = getattr(op.main, "external", ())
        if len(external) < 2:
            continue
        path = beside(holder, op.externalPath or weights.name)
        if path not in files:
            files[path] = data = read_whole(path)
            if checksum not in (None, _checksum(len(data), zlib.crc32(data) if checksum else 0)):
                raise InvalidModelError(f"{path} is not the weight file that was written with this model")
        offset, *sizes = external
        if min(external) < 0 or sum(external) > len(files[path]):
            raise InvalidModelError(f"{path} is too short for the weights of op {op.name!r}")
        for (table, name), size in zip(_parts(op.main), sizes, strict=False):
            if size:
                kind = next(field.kind for field in fields(type(table)) if field.name == name)
                assert isinstance(kind, Array)
                array = np.frombuffer(files[path], kind.dtype, size // kind.dtype.itemsize, offset)
                setattr(table, name, np.require(array, requirements="A"))
            offset += size
        vars(op.main)["external"] = ()
        op.externalPath = None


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
