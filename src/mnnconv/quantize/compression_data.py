"""The samples of weight compression: some that the weights are fitted to, and others that the loss is measured on."""

from __future__ import annotations

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from mnnconv.data.natural import Distortion, is_colour_picture, natural_samples
from mnnconv.data.samples import Sample, spread
from mnnconv.data.screening import representative_samples
from mnnconv.ir import Graph, Node
from mnnconv.quantize.inference import Runner, specialized
from mnnconv.quantize.layer_inputs import LayerInputs, gather
from mnnconv.quantize.settings import Compression
from mnnconv.runtime.backend import flops

log = logging.getLogger(__name__)

#: The work that the search may take, in floating-point operations: some 10 s of one core. It is counted and not timed,
#: so that the same command gives the same file.
SEARCH_WORK = 6e11
# The samples for each purpose take this share of it at most.
_SHARE_OF_A_PASS = 0.1
# For each purpose, at most this many samples are run, and no fewer than the second figure however large the model is.
_USER_SAMPLES, _FEWEST_USER_SAMPLES = 100, 20
_SYNTHETIC_SAMPLES, _FEWEST_SYNTHETIC_SAMPLES = 12, 2
# What it costs to store an element of a result, and to compare one of an output.
_WORK_OF_A_RESULT, _WORK_OF_AN_OUTPUT = 30, 3000
# The range of synthetic samples is a guess. So what they show of a layer's inputs is checked on a few faint ones, and
# the loss of weights that were fitted to them is measured in other ranges, where it does not flatter them.
_FAINT = (Distortion(1 / 16),) * 2
_BOTH_SIGNS = (Distortion(), Distortion(-1))
_OTHER_RANGES = (Distortion(0.5), Distortion(1, 0.25), Distortion(1.5), Distortion(1, -0.25))
# Synthetic pictures have about the correlations of photographs in rows up to this length. Longer ones also take long.
_LONGEST_SYNTHETIC_ROW = 256


@dataclass(frozen=True)
class CompressionData:
    fitted: list[Sample]
    measured: list[Sample]
    #: Only synthetic data has them.
    faint: list[Sample] = field(default_factory=list)
    #: Of a layer whose inputs are correlated on real data as they are on these samples.
    longest_row: float = math.inf
    #: Of running the model once and comparing its outputs.
    sample_work: float = 1.0

    def layer_inputs(self, graph: Graph, spans: Mapping[Node, int], *, centred: bool) -> dict[Node, LayerInputs]:
        """What these layers meet, without those where that depends on the guessed range of synthetic samples.

        A bias that is corrected for far larger inputs than the real ones would ruin the model.
        """
        found = gather(graph, spans, self.fitted, Runner([]), centred=centred)
        if not self.faint:
            return found
        faint = gather(graph, dict.fromkeys(found, 1), self.faint, Runner([]), centred=True)
        return {layer: found[layer] for layer in faint if _has_a_similar_mean(found[layer], faint[layer])}


def _has_a_similar_mean(usual: LayerInputs, faint: LayerInputs) -> bool:
    """Whether the faint inputs are off the usual mean by no more than their own size."""
    mean = faint.mean().astype(float)
    return bool(np.square(usual.mean() - mean).sum() <= (np.square(mean) + faint.variance()).sum())


def compression_data(graph: Graph, settings: Compression, scratch: Path, *, fits: bool) -> CompressionData:
    """`fits` is whether the weights are to be fitted."""
    data = _users_data(graph, settings.data, settings, scratch, fits) if settings.data else _synthetic_data(graph, fits)
    work = _work_of_a_sample(graph, data.measured[0])
    fewest = _FEWEST_USER_SAMPLES if settings.data else _FEWEST_SYNTHETIC_SAMPLES
    count = max(int(_SHARE_OF_A_PASS * SEARCH_WORK / work), fewest)
    if settings.data:
        return replace(data, fitted=spread(data.fitted, count), measured=spread(data.measured, count), sample_work=work)
    return replace(data, fitted=data.fitted[: count // 2 * 2], measured=data.measured[:count], sample_work=work)


def _users_data(graph: Graph, path: Path, settings: Compression, scratch: Path, fits: bool) -> CompressionData:
    limit = _USER_SAMPLES * (2 if fits else 1)
    samples = representative_samples(path, graph, settings.images, limit, scratch, Runner([]).cores).samples
    if not fits:
        return CompressionData([], samples)
    if len(samples) == 1:
        log.warning("the only sample both fits the weights and measures their loss, so the report is optimistic")
    return CompressionData(samples[1::2] or samples, samples[::2])


def _synthetic_data(graph: Graph, fits: bool) -> CompressionData:
    """Nothing tells the mean of inputs that are no pictures, so they are fitted with both signs.

    Random tokens have other means than text, and biases that were fitted to them cost MiniLM a tenth more error.
    """
    make = natural_samples(graph, Runner([]).executor)

    def samples(distortions: Sequence[Distortion], first: int = 0) -> list[Sample]:
        return [make(first + i, distortions[i % len(distortions)]) for i in range(_SYNTHETIC_SAMPLES)]

    usual = samples([Distortion()])
    arrays = usual[0].read()
    pictures = any(is_colour_picture(array.shape) for array in arrays)
    tokens = not pictures and any(array.dtype.kind in "iu" and array.size > 1 for array in arrays)
    if tokens or not fits:
        return CompressionData([], usual)
    return CompressionData(
        fitted=usual if pictures else samples(_BOTH_SIGNS),
        measured=samples(_OTHER_RANGES, _SYNTHETIC_SAMPLES),
        faint=samples(_FAINT, 2 * _SYNTHETIC_SAMPLES)[: len(_FAINT)],
        longest_row=_LONGEST_SYNTHETIC_ROW if pictures else 0,
    )


def _work_of_a_sample(graph: Graph, sample: Sample) -> float:
    static = specialized(graph, sample)
    at_these_shapes = (static.get(node.output, node.output).node for node in graph.nodes if node.types)
    nodes = [node for node in at_these_shapes if node and node.output.type.static and not node.output.fixed]
    computed = sum(flops(node) + _WORK_OF_A_RESULT * (node.output.type.size or 0) for node in nodes)
    return 1 + computed + _WORK_OF_AN_OUTPUT * sum(static.get(y, y).type.size or 0 for y in graph.results)
