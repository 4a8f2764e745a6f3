"""The blobs of a .caffemodel. Forks give the same field numbers to different parameters, so nothing else is read."""

from __future__ import annotations

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from mnnconv import files
from mnnconv.errors import InvalidModelError
from mnnconv.frontends.caffe.net import CaffeLayer
from mnnconv.frontends.protos import Messages
from mnnconv.ir import F32, Dim, Type
from mnnconv.ir.types import show

# Packed floats have the wire form of bytes. Describing them so hands them to NumPy in one piece.
MESSAGES = Messages("""
message NetParameter { repeated V1Layer layers = 2; repeated CaffeLayer layer = 100; }
message CaffeLayer { string name = 1; string type = 2; repeated Blob blobs = 7; }
message V1Layer { V0Layer layer = 1; string name = 4; repeated Blob blobs = 6; }
message V0Layer { string name = 1; repeated Blob blobs = 50; }
message Shape { repeated int64 dim = 1; }
message Blob {
  int32 num = 1; int32 channels = 2; int32 height = 3; int32 width = 4;
  repeated bytes data = 5;
  Shape shape = 7;
}
message Numbers { repeated float data = 5; repeated double double_data = 8; }
""")

Weights = dict[str, list[list[np.ndarray]]]


def read(path: files.PathLike) -> Weights:
    """For each name, the blobs of each layer that has that name and has weights."""
    net = MESSAGES.read_binary("NetParameter", path)
    layers = [*net.layer, *(old.layer if old.HasField("layer") else old for old in net.layers)]
    if not layers:
        raise InvalidModelError(f"{os.fspath(path)} is not a Caffe model: it has no layers")
    weights: Weights = defaultdict(list)
    for layer in layers:
        if layer.blobs:
            weights[layer.name].append(
                [_array(blob, f"{os.fspath(path)}: layer {layer.name!r}") for blob in layer.blobs]
            )
    return dict(weights)


def _array(blob: Any, owner: str) -> np.ndarray:
    legacy = (blob.num, blob.channels, blob.height, blob.width)
    shape = legacy if any(legacy) else tuple(blob.shape.dim)
    data = b"".join(blob.data)
    if data:
        values = np.frombuffer(data, "<f4", len(data) // 4)
    else:
        numbers = MESSAGES["Numbers"].FromString(blob.SerializeToString())
        values = np.array(numbers.double_data or numbers.data, F32)
    if values.size != math.prod(shape) or min(shape, default=0) < 0:
        raise InvalidModelError(f"{owner} has {values.size} numbers in a blob of shape {show(shape)}")
    return values.reshape(shape)


def assign(layers: Iterable[CaffeLayer], weights: Weights) -> dict[CaffeLayer, list[np.ndarray]]:
    """Layers find their blobs by their own name, in order if it repeats, or else by the names of shared weights."""
    left = {name: iter(lists) for name, lists in weights.items()}
    found = {layer: next(left.get(layer.name, iter(())), []) for layer in layers if layer.type != "Input"}
    shared = {name: array for layer in found for name, array in zip(layer.shared, found[layer], strict=False) if name}
    return {layer: arrays or [shared[n] for n in layer.shared if n in shared] for layer, arrays in found.items()}


class Blobs:
    """One layer's weights, handed out in order and checked against the shapes that the prototxt implies."""

    def __init__(self, arrays: Sequence[np.ndarray], origin: str) -> None:
        self.arrays = arrays
        self._origin = origin
        self._taken = 0

    def take(self, *shape: Dim) -> np.ndarray:
        """Old files give every blob four axes, so leading ones do not count; nor do any ones in a vector."""
        if self._taken == len(self.arrays):
            has = f"only {self._taken} of its blobs" if self._taken else "no weights for it"
            raise InvalidModelError(f"{self._origin} has {has}")
        array = self.arrays[self._taken]
        sizes = (1,) * len(shape) + (array.squeeze() if len(shape) == 1 else array).shape
        sizes = sizes[len(sizes) - len(shape) :]
        if math.prod(sizes) != array.size or not Type(F32, shape).admits(sizes):
            raise InvalidModelError(
                f"the prototxt needs blob {self._taken} to be {show(shape)}, but {self._origin} has {show(array.shape)}"
            )
        self._taken += 1
        return array.reshape(sizes)

    def bias(self, size: int, present: bool) -> np.ndarray:
        return self.take(size) if present else np.zeros(size, F32)

    def check_all_taken(self) -> None:
        if self._taken < len(self.arrays):
            counts = f"{self._taken} of its blobs, but {self._origin} has {len(self.arrays)}"
            raise InvalidModelError(f"the prototxt uses {counts}")
