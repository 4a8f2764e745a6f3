"""Keeps a model's activations within float16, in which stock computes on Arm and on GPUs.

The residual stream of SmolLM2 reaches 30,000, and that of Gemma 3 several times float16's largest number. Every reader
of the stream is an RMS norm, which gives the same for x * r if its epsilon is multiplied by r * r. So all that is added
to the stream can be scaled down, and so can the values and the gated product inside a branch. The factors are powers
of two, so in float32 no bit of the logits changes.
"""

from __future__ import annotations

import logging
import math
from dataclasses import dataclass, replace

import numpy as np

from mnnconv.errors import InvalidModelError
from mnnconv.ir import Graph
from mnnconv.llm import reference
from mnnconv.llm.weights import Ends, Layer, Linear, Model, Norm

log = logging.getLogger(__name__)

_FLOAT16_MAX = float(np.finfo(np.float16).max)
#: An eighth of float16's range, which leaves room for other texts and for partial sums.
PEAK = 8192
#: Stock's attention sums the values of all positions before it divides.
_VALUE_PEAK = 64


@dataclass(frozen=True)
class _Factors:
    value: float
    up: float


def with_headroom(model: Model, ids: np.ndarray, threads: int = 1) -> Model:
    """The same model, in which what can be scaled stays under `PEAK` on the sequences `ids` [B,S]."""
    states = reference.embed(model.ends(), ids)
    stream_peak, branches, count = _peak(states), [], len(model.architecture.layers)
    for index in range(count):
        log.info("measuring the activations of layer %d of %d", index + 1, count)
        layer = model.layer(index)
        x, block = reference.whole_block(model.architecture, index, layer, states.shape)
        watched = {**block.results, "gated": block.inputs["down"], "middle": block.middle, "stream": block.output}
        arrays = reference.run(Graph([x], watched), [states], threads)
        peaks, states = dict(zip(watched, map(_peak, arrays), strict=True)), arrays[-1]
        if not all(map(math.isfinite, peaks.values())):
            raise InvalidModelError(f"the float model overflows in layer {index}")
        for name in (name for name in ("query", "key", "gate") if peaks[name] > _FLOAT16_MAX):
            log.warning("the %s of layer %d exceeds float16, so the engine needs precision high", name, index)
        # A branch's result either meets a norm of its own, or is at most twice the peak of the stream.
        value_peak = max(peaks["value"] * PEAK / _VALUE_PEAK, peaks["output"] if layer.attention_output_norm else 0)
        up_peak = max(peaks["up"], peaks["gated"], peaks["down"] if layer.mlp_output_norm else 0)
        branches.append(_Factors(_factor(value_peak), _factor(up_peak)))
        stream_peak = max(stream_peak, peaks["middle"], peaks["stream"])
    stream = _factor(stream_peak)

    def ends() -> Ends:
        given = model.ends()
        return replace(given, scale=given.scale * stream, norm=_reading(given.norm, stream))

    return Model(model.architecture, lambda index: _rescaled(model.layer(index), branches[index], stream), ends)


def _peak(array: np.ndarray) -> float:
    return float(np.abs(array).max())


def _factor(peak: float) -> float:
    return 2.0 ** -math.ceil(math.log2(peak / PEAK)) if peak > PEAK else 1.0


def _reading(norm: Norm, factor: float) -> Norm:
    """The norm that gives the same for an input which is multiplied by `factor`."""
    return Norm(norm.gamma, norm.epsilon * factor * factor)


def _scaled(linear: Linear, before: float, after: float) -> Linear:
    """For an input that is multiplied by `before`, it gives the result times `after`."""
    assert isinstance(linear.weights, np.ndarray)
    weights = linear.weights if before == after else linear.weights * (after / before)
    return Linear(weights, None if linear.bias is None else linear.bias * after)


def _branch_end(linear: Linear, norm: Norm | None, inside: float, stream: float) -> tuple[Linear, Norm | None]:
    if norm is None:
        return _scaled(linear, inside, stream), None
    return _scaled(linear, inside, inside), replace(_reading(norm, inside), gamma=norm.gamma * stream)


def _rescaled(layer: Layer, factors: _Factors, stream: float) -> Layer:
    output, attention_output_norm = _branch_end(layer.output, layer.attention_output_norm, factors.value, stream)
    down, mlp_output_norm = _branch_end(layer.down, layer.mlp_output_norm, factors.up, stream)
    return replace(
        layer,
        attention_norm=_reading(layer.attention_norm, stream),
        value=_scaled(layer.value, 1, factors.value),
        output=output,
        attention_output_norm=attention_output_norm,
        mlp_norm=_reading(layer.mlp_norm, stream),
        up=_scaled(layer.up, 1, factors.up),
        down=down,
        mlp_output_norm=mlp_output_norm,
    )
