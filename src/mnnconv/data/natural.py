"""Synthetic samples with the statistics of real ones, for measuring a lossy conversion when the user gives no data.

White noise will not do. A trained network's first layers take differences between neighbours, so noise drives them
far harder than any photograph, and it has none of the flat areas and edges that later layers respond to.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from mnnconv.data import synthetic
from mnnconv.data.samples import Sample
from mnnconv.data.synthetic import Bounds, Shape
from mnnconv.errors import UsageError
from mnnconv.ir import F32, Graph, Node, Value, ops
from mnnconv.ir.names import scale_of
from mnnconv.runtime.executor import Executor

#: What black and white become in the usual ways to prepare an image. The last is for audio.
RANGES: tuple[Bounds, ...] = ((-1, 1), (0, 1), (-2, 2.5), (0, 255), (-120, 135), (-0.1, 0.1))

# On these pictures in the right range, the median channel of trained first layers had a spread of 0.1 to 0.7.
_USUAL_SPREAD = 0.25
_LEAVES = 300
_SMALLEST_IMAGE = 8
_LAYERS = (ops.Conv, ops.ConvTranspose, ops.Dense)


class Distortion(NamedTuple):
    """A change to the guessed range of float inputs: a factor, and a shift as a share of its width."""

    factor: float = 1.0
    shift: float = 0.0

    def of(self, bounds: Bounds) -> Bounds:
        low, high = bounds
        return self.factor * low + self.shift * (high - low), self.factor * high + self.shift * (high - low)


def natural_samples(graph: Graph, make_executor: Callable[[Graph], Executor]) -> Callable[[int, Distortion], Sample]:
    """What makes a sample from a seed. Raises `UsageError` if the model's sizes or settings cannot be guessed."""
    _check_settings(graph)
    shapes = _shapes(graph)

    def sample(bounds: Bounds, seed: int) -> Sample:
        return Sample(f"synthetic sample {seed}", graph.inputs, partial(_feeds, graph, shapes, bounds, seed))

    bounds = RANGES[0]
    if layers := _first_layers(graph):
        executor = make_executor(Graph.positional(graph.inputs, map(_before_activation, layers)))

        def misfit(bounds: Bounds) -> float:
            runs = [executor.run(sample(bounds, seed).read()) for seed in range(2)]
            return sum(_misfit(node, arrays) for node, *arrays in zip(layers, *runs, strict=True))

        bounds = min(RANGES, key=misfit)
    return lambda seed, distortion: sample(distortion.of(bounds), seed)


def _check_settings(graph: Graph) -> None:
    """A float scalar is a setting. If it decides a size or the length of a loop, a guess may run for hours."""
    origins = {x: x.name for x in graph.inputs if x.dtype == F32 and x.type.size == 1}
    for node in graph.nodes:
        if not (names := [origins[x] for x in node.inputs if x in origins]):
            continue
        counts = isinstance(node.op, ops.Cast) and node.output.dtype.kind == "i"
        if counts or isinstance(node.op, ops.Loop | ops.Range | ops.Resize):
            raise UsageError(f"input {names[0]!r} is a setting whose value cannot be guessed")
        small = (y for y in node.outputs if y.dtype == F32 and y.rank <= 1)  # it has not yet become data
        origins.update(dict.fromkeys(small, names[0]))


def _shapes(graph: Graph) -> dict[str, Shape]:
    """A decoder starts with an empty cache, so that its mask is as long as its ids."""
    caches = [x for x in graph.inputs if x.rank == 4 and x.shape[2] is None and re.search("(?i)past|cache", x.name)]
    if caches:
        with suppress(UsageError):
            return synthetic.guess_shapes(graph, {x.name: (x.shape[0] or 1, x.shape[1], 0, x.shape[3]) for x in caches})
    return synthetic.guess_shapes(graph, {})


def _first_layers(graph: Graph) -> list[Node]:
    """Those that read the float inputs with no other layer in between."""
    raw = {x for x in graph.inputs if x.dtype == F32 and x.rank}
    later: set[Value] = set()
    first = []
    for node in graph.nodes:
        if not later.isdisjoint(node.inputs):
            later.update(node.outputs)
        elif isinstance(node.op, _LAYERS) and node.inputs[0] in raw:
            first.append(node)
            later.update(node.outputs)
        elif not raw.isdisjoint(node.inputs) and not isinstance(node.op, ops.Shape):
            raw.update(node.outputs)
    return first


def _before_activation(layer: Node) -> Value:
    """At the source's own scale, which conversion may have lowered for float16."""
    assert isinstance(layer.op, _LAYERS)
    _, exponent = scale_of(layer.output.name)
    return replace(layer.op, act=None)(*layer.inputs) * 2.0**exponent


def _misfit(layer: Node, results: list[np.ndarray]) -> float:
    """How far a first layer's channels are from the spread that training leaves, and from a mean no larger."""
    axis = -1 if isinstance(layer.op, ops.Dense) else 1
    channels = np.concatenate([np.moveaxis(y, axis, 0).reshape(y.shape[axis], -1) for y in results], 1)
    if not channels.size:
        return 0.0
    if not np.isfinite(channels).all():
        return math.inf
    spread, mean = np.median(channels.std(1, dtype=float)), np.median(np.abs(channels.mean(1, dtype=float)))
    return abs(math.log(spread / _USUAL_SPREAD)) + math.log1p(mean / spread) / 2 if spread else math.inf


def _feeds(graph: Graph, shapes: dict[str, Shape], bounds: Bounds, seed: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(seed)
    return {x.name: _values(graph, x, shapes[x.name], bounds, rng) for x in graph.inputs}


def _values(graph: Graph, x: Value, shape: Shape, bounds: Bounds, rng: np.random.Generator) -> np.ndarray:
    if not shape or not math.prod(shape) or x.dtype.kind == "b":
        return synthetic.guess_values(graph, x, shape, bounds, rng)
    if re.search("(?i)mask", x.name) and len(shape) < 4:
        return np.ones(shape, x.dtype)
    if x.dtype == F32:
        return np.interp(_signal(shape, rng), (0, 1), bounds).astype(F32)
    if re.search("(?i)position", x.name):
        return np.broadcast_to(np.arange(shape[-1]), shape).astype(x.dtype)
    low, high = synthetic.integer_range(graph, x)
    if high - low == 255 and _channel_axis(shape) is not None:
        return np.rint(low + 255 * _signal(shape, rng)).astype(x.dtype)
    if low == 0 and high > 1000:  # a vocabulary: special tokens, then words from common to rare (Zipf's law)
        return np.exp(rng.uniform(math.log(high / 30), math.log(high), shape)).astype(x.dtype)
    return synthetic.uniform(x.dtype, shape, (low, high), rng)


def _channel_axis(shape: Shape) -> int | None:
    """-3 or -1, if the last three axes are those of an image."""
    for axis, plane in ((-3, shape[-2:]), (-1, shape[-3:-1])) if len(shape) >= 3 else ():
        if shape[axis] in (1, 3, 4) and min(plane) >= _SMALLEST_IMAGE:
            return axis
    return None


def is_colour_picture(shape: Shape) -> bool:
    """With one channel, it may as well be a spectrogram or a table."""
    return (axis := _channel_axis(shape)) is not None and shape[axis] > 1


def _signal(shape: Shape, rng: np.random.Generator) -> np.ndarray:
    """Numbers from 0 to 1: pictures where the shape is that of images, and otherwise pink noise."""
    axis = _channel_axis(shape)
    if axis is None:
        return np.clip(0.5 + 0.2 * _pink_noise(shape[-2:], math.prod(shape[:-2]), rng), 0, 1).reshape(shape)
    height, width = shape[-2:] if axis == -3 else shape[-3:-1]
    pictures = np.stack([picture(shape[axis], height, width, rng) for _ in range(math.prod(shape[:-3]))])
    return np.moveaxis(pictures, -3, axis).reshape(shape)


def picture(channels: int, height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """[channels, height, width] from 0 to 1, by the dead leaves model: ellipses of all sizes that cover each other.

    Each has a muted colour and its own amount of texture. That gives the edges, the flat areas and the 1/f spectrum
    of a photograph.
    """
    side = max(height, width)
    owner = np.zeros((height, width), np.intp)
    radii = side * np.exp(rng.uniform(math.log(0.01), math.log(0.15), _LEAVES)) * np.geomspace(4, 0.4, _LEAVES)
    for leaf, radius in enumerate(radii):
        y, x, angle, flatness = rng.uniform((0, 0, 0, 1), (height, width, math.pi, 4))
        rows = slice(max(int(y - radius), 0), min(int(y + radius) + 1, height))
        columns = slice(max(int(x - radius), 0), min(int(x + radius) + 1, width))
        dy, dx = np.arange(height)[rows, None] - y, np.arange(width)[columns] - x
        along, across = dy * math.cos(angle) + dx * math.sin(angle), dx * math.cos(angle) - dy * math.sin(angle)
        owner[rows, columns][along**2 + (flatness * across) ** 2 < radius**2] = leaf
    brightness = rng.normal(0.45, 0.08) + rng.normal(0, 0.17, _LEAVES)
    tint = rng.normal(0, 0.05, (channels, 1)) + rng.normal(0, 0.05, (channels, _LEAVES))
    roughness = rng.exponential(0.06, _LEAVES)
    shading, texture = _pink_noise((height, width), 2, rng)
    pixels = (brightness + tint)[:, owner] + 0.08 * shading + roughness[owner] * texture
    return np.clip(_blurred(pixels), 0, 1)


def _blurred(pixels: np.ndarray) -> np.ndarray:
    """As a lens softens edges: the mean of each 2x2 window."""
    padded = np.pad(pixels, [(0, 0), (0, 1), (0, 1)], "edge")
    rows = padded[:, 1:] + padded[:, :-1]
    return (rows[:, :, 1:] + rows[:, :, :-1]) / 4


def _pink_noise(shape: Shape, count: int, rng: np.random.Generator) -> np.ndarray:
    """`count` arrays of about unit variance, with the same power in each octave."""
    grids = np.meshgrid(*map(np.fft.fftfreq, shape), indexing="ij", sparse=True)
    frequency = np.sqrt(sum(grid**2 for grid in grids))
    dimensions = sum(size > 1 for size in shape)
    amplitude = np.maximum(frequency, 1 / max(shape)) ** (-dimensions / 2)
    axes = tuple(range(1, len(shape) + 1))
    spectrum = np.fft.fftn(rng.standard_normal((count, *shape)), axes=axes) * amplitude
    return np.fft.ifftn(spectrum, axes=axes).real / np.sqrt(np.mean(amplitude**2))
