"""Turning a model's float weights into blocks of integers that change its predictions little.

1. `calibration` gives the tokens, which by default the model writes itself.
2. `survey` finds how sensitive each matrix is, and `formats` gives the most sensitive ones more bits.
3. The float model runs over the tokens a layer at a time. `costs` sums up each matrix's inputs, `balancing` scales its
   columns, and `quantize.block_rounding` rounds it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mnnconv.data.samples import spread
from mnnconv.ir import Graph
from mnnconv.llm import reference
from mnnconv.llm.architecture import Architecture
from mnnconv.llm.quantization import balancing
from mnnconv.llm.quantization.calibration import Calibration
from mnnconv.llm.quantization.costs import Directions
from mnnconv.llm.quantization.formats import Request
from mnnconv.llm.quantization.survey import normalized, survey
from mnnconv.llm.source import Source
from mnnconv.llm.weights import Ends, Layer, Model
from mnnconv.progress import Progress
from mnnconv.runtime import backends
from mnnconv.runtime.executor import Executor
from mnnconv.runtime.options import SessionOptions

# The survey takes the first half of one sequence in so many.
_SURVEYED = 4
# The time for one weight: to write a token, to survey one, to gather one's inputs, and to be rounded.
_WRITING, _SURVEYING, _GATHERING, _ROUNDING = 2, 15, 4, {4: 25_000, 8: 10_000}


def quantize(
    source: Source, model: Model, *, bits: int, block: int | None, text: str | None, threads: int, progress: Progress
) -> Iterator[tuple[int, Layer] | Ends]:
    """The layers in turn, and then the ends. `model` is that of `source`, or computes the same."""
    architecture, calibration = model.architecture, Calibration(source, model, text)
    depth, work = len(architecture.layers), _Work.of(architecture, calibration, bits, progress)

    sequences = calibration.sequences(threads, lambda count: work.add("writing calibration text", count * work.token))
    few = np.array(spread(list(sequences), max(len(sequences) // _SURVEYED, 1)))[:, : sequences.shape[1] // 2]
    found = survey(model, few, Request(bits, block), threads, lambda: work.add("weighing the layers", work.survey))

    batches = _embedded(model.ends(), calibration.batches(sequences))
    for index in range(depth):
        work.add(f"rounding layer {index + 1} of {depth}", work.layer if index else 0)
        layer = model.layer(index)
        inputs = _advance(architecture, index, layer, batches, threads)
        problems = balancing.layer_problems(architecture, layer, inputs, found.sensitivities[index])
        yield index, balancing.rounded_layer(architecture, layer, problems, found.formats[index])

    work.add("rounding the embeddings", work.layer)
    ends, head_inputs = model.ends(), Directions(architecture.hidden)
    while batches:
        head_inputs.add(normalized(ends, batches.pop()))
    problems = balancing.ends_problems(ends, head_inputs, found.lookups, found.sensitivities[None])
    ends = balancing.rounded_ends(ends, problems, found.formats[None])
    yield ends


def _embedded(ends: Ends, batches: list[np.ndarray]) -> list[np.ndarray]:
    return [reference.embed(ends, ids) for ids in batches]


def _advance(
    architecture: Architecture, index: int, layer: Layer, batches: list[np.ndarray], threads: int
) -> dict[str, Directions]:
    """Replace each batch by the layer's output for it, and sum up what the layer's matrices read."""
    inputs = {name: Directions(layer.linears()[name].weights.shape[1]) for name in balancing.READERS}
    cpu, planned = backends.create(SessionOptions(threads=threads)), None
    for number, states in enumerate(batches):
        if states.shape != planned:
            x, block = reference.whole_block(architecture, index, layer, planned := states.shape)
            executor = Executor(Graph.positional([x], [block.output, *map(block.inputs.__getitem__, inputs)]), cpu)
        batches[number], *arrays = executor.run([states])
        for directions, array in zip(inputs.values(), arrays, strict=True):
            directions.add(array)
    return inputs


@dataclass
class _Work:
    """What it takes to write a token, to survey a layer and to round one, and the whole."""

    token: int
    survey: int
    layer: int
    total: int
    progress: Progress
    done: int = 0

    @staticmethod
    def of(architecture: Architecture, calibration: Calibration, bits: int, progress: Progress) -> _Work:
        depth, weights = len(architecture.layers), architecture.weight_count
        ends = architecture.vocabulary * architecture.hidden * (1 if architecture.tied else 2)
        token, survey = _WRITING * weights, _SURVEYING * weights * calibration.tokens // (2 * _SURVEYED * depth)
        layer = (weights - ends) // depth * (_GATHERING * calibration.tokens + _ROUNDING[bits])
        total = token * calibration.unwritten + depth * (survey + layer) + ends * _ROUNDING[bits]
        return _Work(token, survey, layer, total, progress)

    def add(self, doing: str, amount: int) -> None:
        self.done += amount
        self.progress(doing, self.done, self.total)
