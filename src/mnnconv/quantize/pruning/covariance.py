"""The mean and the covariance of the channels that each layer reads."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from mnnconv.errors import UsageError
from mnnconv.ir import F32, Graph, Node
from mnnconv.passes.channels.tracing import channel_axis
from mnnconv.quantize.inference import Runner
from mnnconv.quantize.layer_inputs import random_positions

_MAX_ROWS = 1 << 15
# A layer with more inputs, as after flattening, is taken to have independent ones.
_MAX_CORRELATED = 4096
# Correlations in few rows are partly chance. They are trusted by half when there are this many rows for each input.
_SHRINKAGE = 0.5
# Each variance grows by this share of their mean, for inputs that the samples hardly used.
_DAMPING = 1e-3


class Covariance:
    def __init__(self, inputs: int) -> None:
        self.is_diagonal = inputs > _MAX_CORRELATED
        self._origin = np.zeros(inputs, F32)  # near the mean, so that float32 keeps a small variance
        self._sums, self._rows = np.zeros(inputs), 0
        self._products = np.zeros(inputs if self.is_diagonal else (inputs, inputs), F32)

    def add(self, rows: np.ndarray) -> None:
        if not self._rows and len(rows):
            self._origin = rows.mean(0)
        rows = rows - self._origin
        self._products += np.square(rows).sum(0) if self.is_diagonal else rows.T @ rows
        self._sums += rows.sum(0)
        self._rows += len(rows)

    @property
    def mean(self) -> np.ndarray:
        return self._origin + self._sums / max(self._rows, 1)

    def estimate(self) -> np.ndarray:
        """The covariance to expect of other data, which is positive definite. If `is_diagonal`, the variances."""
        products, offset = self._products.astype(float) / max(self._rows, 1), self._sums / max(self._rows, 1)
        variances = np.maximum((products if self.is_diagonal else products.diagonal()) - offset**2, 0)
        variances += _DAMPING * variances.mean() or 1.0
        if self.is_diagonal:
            return variances
        matrix = (products - np.outer(offset, offset)) * (self._rows / (self._rows + _SHRINKAGE * len(offset)))
        np.fill_diagonal(matrix, variances)
        return matrix


def measure(graph: Graph, layers: Sequence[Node], runner: Runner) -> dict[Node, Covariance]:
    """Each position of a layer's input is a row. Layers that read the same tensor share their covariance."""
    axes = {layer.inputs[0]: channel_axis(layer) for layer in layers}
    found = {x: Covariance(x.dim(axis)) for x, axis in axes.items()}
    rng, most = np.random.default_rng(0), math.ceil(_MAX_ROWS / len(runner.samples))
    streams = runner.stream(graph, list(axes), "Measuring channels")
    for sample, arrays in zip(runner.samples, streams, strict=True):
        for (x, axis), array in zip(axes.items(), arrays, strict=True):
            places = np.moveaxis(array, axis, -1)[None]
            rows = places[random_positions(places.shape[:-1], most, rng)]
            if not np.isfinite(rows).all():
                raise UsageError(f"the float model gives NaN or infinity on {sample.origin}; check its preprocessing")
            found[x].add(rows)
    return {layer: found[layer.inputs[0]] for layer in layers}
