"""Write a seeded .caffemodel for a prototxt that has none.

    python -m benchmarks.caffe_weights resnet50.prototxt resnet50.caffemodel

Plain random weights let activations vanish or explode, and then every comparison passes. So the net is run on one
sample of noise in [-1, 1] as its weights are drawn: each filter is scaled to give a top of about unit size, and each
BatchNorm gets the statistics of its bottom.
"""

from __future__ import annotations

import argparse
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from mnnconv import files
from mnnconv.frontends.caffe import layers
from mnnconv.frontends.caffe.net import Net
from mnnconv.frontends.caffe.weights import MESSAGES, Blobs
from mnnconv.ir import Const, constant


class DrawnBlobs(Blobs):
    """Makes each blob when the layer asks for it."""

    def __init__(self, kind: str, bottom: np.ndarray | None, rng: np.random.Generator) -> None:
        super().__init__([], "the generator")
        self.kind, self.bottom, self.rng = kind, bottom, rng

    def take(self, *shape):
        self.arrays.append(np.asarray(self._draw(shape, len(self.arrays)), np.float32))
        return super().take(*shape)

    def _draw(self, shape, index):
        if self.kind == "BatchNorm":
            return self._statistics()[index].reshape(shape)
        if self.kind in ("Scale", "Normalize") and index == 0:
            return 1 + self._noise(shape, 0.2)
        if self.kind == "Scale":  # with half of each ReLU's cells off, ResNet-50 magnifies rounding errors 50 times
            return 0.75 + self._noise(shape, 0.2)
        if len(shape) < 2 or self.bottom is None:
            return self._noise(shape, 0.2)
        return self._noise(shape, (math.prod(shape[1:]) * (float(np.mean(self.bottom**2)) or 1)) ** -0.5)

    def _noise(self, shape, deviation):
        noise = self.rng.random(shape, np.float32)
        noise -= 0.5
        noise *= deviation * math.sqrt(12)
        return noise

    def _statistics(self):
        """Sums with a weight of 2. A few cells say little, so the mean leans to 0 and the variance to the whole's."""
        x, axes = self.bottom, (0, *range(2, self.bottom.ndim))
        return [2 * x.sum(axes) / (x.size / x.shape[1] + 4), x.var(axes) + np.mean(x**2), np.array(2)]


def draw(prototxt: Path, seed: int = 0, inputs: Mapping[str, np.ndarray] | None = None) -> dict[str, list[np.ndarray]]:
    """The blobs of each layer. `inputs` replaces the noise."""
    rng, net = np.random.default_rng(seed), Net(prototxt)
    values, weights = {}, {}
    for layer in net.layers:
        bottoms = [values[blob] for blob in layer.bottoms]
        blobs = DrawnBlobs(layer.type, bottoms[0].array if bottoms else None, rng)
        fed = layer in net.sources
        for top, value in zip(layer.tops, layers.translate(layer, bottoms, blobs, fed=fed), strict=True):
            if fed:
                values[top] = Const(inputs[top.name] if inputs else rng.uniform(-1, 1, (1, *value.shape[1:])))
            else:
                values[top] = Const(constant(value))
        weights[layer.name] = blobs.arrays
    return weights


def save(weights: Mapping[str, Sequence[np.ndarray]], caffemodel: Path) -> None:
    net = MESSAGES["NetParameter"]()
    for name, arrays in weights.items():
        layer = net.layer.add(name=name)
        for array in arrays:
            layer.blobs.add(data=[np.asarray(array, "<f4").tobytes()], shape={"dim": np.shape(array) or (1,)})
    with files.writing(caffemodel) as file:
        file.write(net.SerializeToString())


def write(prototxt: Path, caffemodel: Path, seed: int = 0) -> None:
    save(draw(prototxt, seed), caffemodel)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("prototxt", type=Path)
    parser.add_argument("caffemodel", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    write(**vars(parser.parse_args()))
