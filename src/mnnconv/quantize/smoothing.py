"""Smoothing the inputs of dynamic dense layers (SmoothQuant).

A scale for each token deals with outlier tokens. Outlier channels would still set every token's scale, so they are
divided by factors, and the weights that read them are multiplied. A layer norm divides for free; anywhere else it takes
a multiplication, which must earn its time.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np

from mnnconv.data.samples import spread
from mnnconv.ir import F32, Const, Graph, Node, Value, constant, named, ops, replay
from mnnconv.quantize.inference import Runner
from mnnconv.quantize.placement import readers_of

_SAMPLES, _ROWS_OF_A_SAMPLE = 16, 64
# How much of the channels' unevenness moves into the weights.
_STRENGTHS = (0.3, 0.5, 0.7)
_MAX_FACTOR = 64.0
# How many times less noise a layer must make, to be changed for free, and to get a multiplication.
_LEAST_GAIN, _LEAST_GAIN_FOR_AN_OP = 1.1, 2.0


def smooth(graph: Graph, layers: Collection[Node], runner: Runner) -> Graph:
    """The same function, with more even channels at the inputs of the dense ones among `layers`."""
    readers = readers_of(graph)
    groups: dict[Value, list[Node]] = {}
    for node in layers:
        if isinstance(node.op, ops.Dense) and len(readers[node.inputs[1]]) == 1:
            groups.setdefault(node.inputs[0], []).append(node)
    norms = {x for x, group in groups.items() if _is_affine_norm(x) and set(readers[x]) == set(group)}
    factors: dict[Value, np.ndarray] = {}
    for (x, group), (peaks, rows) in zip(groups.items(), _observed(graph, list(groups), runner), strict=True):
        w = np.abs(np.concatenate([np.asarray(constant(node.inputs[1])) for node in group]))
        if (found := _factors(peaks, rows, w, _LEAST_GAIN if x in norms else _LEAST_GAIN_FOR_AN_OP)) is not None:
            factors[x] = found
    mapping: dict[Value, Value] = {}
    divided: dict[Value, Value] = {}
    for node in graph.nodes:
        with named(node.name):
            if isinstance(node.op, ops.LayerNorm) and node.output in norms and node.output in factors:
                affine = (np.asarray(constant(v)) / factors[node.output] for v in node.inputs[1:])
                divided[node.output] = node.op(mapping.get(node.inputs[0], node.inputs[0]), *affine)
                replay([node], mapping)  # for what reads its shape
            elif isinstance(node.op, ops.Dense) and (x := node.inputs[0]) in factors and node in groups[x]:
                if x not in divided:
                    divided[x] = mapping.get(x, x) * (1 / factors[x])
                mapping[node.output] = node.op(divided[x], constant(node.inputs[1]) * factors[x], node.inputs[2])
                mapping[node.output].name = node.output.name
            else:
                replay([node], mapping)
    return Graph(graph.inputs, {name: mapping.get(y, y) for name, y in graph.outputs.items()})


def _is_affine_norm(x: Value) -> bool:
    is_norm = isinstance(x.op, ops.LayerNorm) and x.op.axis == x.rank - 1
    return is_norm and [isinstance(v, Const) for v in x.inputs[1:]] == [True, True]


def _observed(graph: Graph, tensors: Sequence[Value], runner: Runner) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each tensor, its channels' peaks in half of the samples, and the magnitudes of some rows of the others.

    After a ReLU, a channel can be silent in many samples and strong in the next, which only other samples show.
    """
    if not tensors:
        return []
    rng, samples = np.random.default_rng(0), spread(runner.samples, _SAMPLES)
    peaks = [np.zeros(1, F32) for _ in tensors]
    kept: list[list[np.ndarray]] = [[] for _ in tensors]
    for number, arrays in enumerate(replace(runner, samples=samples).stream(graph, tensors, "Finding outliers")):
        for i, array in enumerate(arrays):
            rows = np.abs(array.reshape(-1, array.shape[-1]))
            if number % 2 == 0:
                peaks[i] = np.maximum(peaks[i], rows.max(0, initial=0))
            if number % 2 or len(samples) == 1:
                kept[i].append(rows[rng.permutation(len(rows))[:_ROWS_OF_A_SAMPLE]])
    return list(zip(peaks, map(np.concatenate, kept), strict=True))


def _factors(peaks: np.ndarray, inputs: np.ndarray, weights: np.ndarray, least_gain: float) -> np.ndarray | None:
    """What to divide each channel by, or None if no choice makes the noise `least_gain` times less.

    All three are magnitudes. No channel is made larger, as a faint one may be strong in other data.
    """
    if not all(array.any() and np.isfinite(array).all() for array in (peaks, inputs, weights)):
        return None
    input_power, weight_power = np.square(inputs).mean(0), np.square(weights).sum(0)

    def noise(factors: np.ndarray) -> float:
        """Each side's step is set by the peak of its row, and its errors are multiplied by the other side."""
        of_inputs = np.square((inputs / factors).max(1)).mean() * (weight_power @ factors**2)
        of_weights = np.square((weights * factors).max(1)).sum() * (input_power @ factors**-2)
        return float(of_inputs + of_weights)

    excess = np.maximum(peaks / np.median(peaks[peaks > 0]), 1)
    weight_peaks = weights.max(0)
    room = np.median(weight_peaks[weight_peaks > 0]) / np.maximum(weight_peaks, 1e-6 * weight_peaks.max())
    trials = (np.minimum(excess**strength * room ** (1 - strength), excess) for strength in _STRENGTHS)
    best = min((trial.clip(1, _MAX_FACTOR) for trial in trials), key=noise)
    return np.asarray(best, F32) if least_gain * noise(best) < noise(np.ones_like(best)) else None
