"""One pass forward and one back over a few sequences, to learn how much each matrix matters."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from mnnconv.ir import Graph, Type, Value
from mnnconv.llm import reference
from mnnconv.llm.blocks import rms_norm
from mnnconv.llm.quantization import balancing
from mnnconv.llm.quantization.costs import Directions, Sensitivity, squared_norms
from mnnconv.llm.quantization.formats import Place, Request, allocate
from mnnconv.llm.quantization.generation import sample
from mnnconv.llm.weights import Ends, Layer, Model, Norm
from mnnconv.quantize.bit_allocation import Choice
from mnnconv.quantize.gradients import gradients
from mnnconv.quantize.weight_formats import Format


@dataclass(frozen=True)
class Findings:
    """By layer, or None for the ends, and then by the name of the matrix."""

    sensitivities: dict[int | None, dict[str, Sensitivity]]
    formats: dict[int | None, dict[str, Format]]
    #: Of the gradients at the rows of the embeddings.
    lookups: Directions


def survey(model: Model, ids: np.ndarray, request: Request, threads: int, finished: Callable[[], None]) -> Findings:
    """`finished` is called after each layer's way back. The layers' inputs wait for that in a temporary file."""
    walk, depth = _Walk(model, request, threads), len(model.architecture.layers)
    with tempfile.TemporaryFile() as file:
        states, starts = reference.embed(model.ends(), ids), []
        for index in range(depth):
            starts.append(file.tell())
            np.save(file, states)
            x, block = reference.whole_block(model.architecture, index, model.layer(index), states.shape)
            (states,) = reference.run(Graph.positional([x], [block.output]), [states], threads)
        gradient, head_inputs = walk.back_through_head(states)
        for index in reversed(range(depth)):
            file.seek(starts[index])
            gradient = walk.back_through_layer(index, np.load(file), gradient)
            finished()
    lookups = walk.back_through_embeddings(ids, gradient, head_inputs)
    formats: dict[int | None, dict[str, Format]] = {}
    for (layer, name), format in allocate(model.architecture, walk.choices, walk.floats).items():
        formats.setdefault(layer, {})[name] = format
    return Findings(walk.sensitivities, formats, lookups)


def normalized(ends: Ends, states: np.ndarray) -> np.ndarray:
    """The inputs of the head."""
    x = Value(Type.of(states))
    return Graph.positional([x], [rms_norm(ends.norm, x)]).eval([states])[0]


@dataclass
class _Walk:
    model: Model
    request: Request
    threads: int
    sensitivities: dict[int | None, dict[str, Sensitivity]] = field(default_factory=dict)
    choices: dict[Place, list[Choice]] = field(default_factory=dict)
    #: How many numbers the files hold outside the matrices.
    floats: int = 0

    def back_through_head(self, states: np.ndarray) -> tuple[np.ndarray, Directions]:
        """The gradient at `states` of the log-likelihood of sampled tokens, and the head's inputs."""
        architecture, ends, random = self.model.architecture, self.model.ends(), np.random.default_rng(0)
        inputs = normalized(ends, states)
        at_inputs, costs, shares = np.empty_like(inputs), squared_norms(inputs), np.zeros(architecture.vocabulary)
        for index, sequence in enumerate(states):
            logits = reference.head_logits(architecture, ends, sequence)
            at_logits = np.exp(logits - logits.max(1, keepdims=True))
            at_logits /= -at_logits.sum(1, keepdims=True)
            at_logits[np.arange(len(logits)), sample(logits, random)] += 1
            if architecture.logit_cap:
                at_logits *= 1 - np.square(logits / architecture.logit_cap)
            at_inputs[index] = at_logits @ ends.head.weights
            shares += costs[index] @ np.square(at_logits)
            costs[index] *= squared_norms(at_logits)
        self.sensitivities[None] = {"head": Sensitivity.from_parts(costs, shares)}
        x, seed = Value(Type.of(states)), Value(Type.of(states))
        graph = Graph.positional([x, seed], [gradients(rms_norm(ends.norm, x), seed, [x])[x]])
        return graph.eval([states, at_inputs])[0], Directions.of(inputs)

    def back_through_layer(self, index: int, states: np.ndarray, gradient: np.ndarray) -> np.ndarray:
        architecture, layer = self.model.architecture, self.model.layer(index)
        x, block = reference.whole_block(architecture, index, layer, states.shape)
        seed = Value(x.type)
        found = gradients(block.output, seed, [x])
        outputs = {f"at {name}": found[y] for name, y in block.results.items()} | {"at input": found[x]}
        outputs |= {name: block.inputs[name] for name in balancing.READERS}
        results = reference.run(Graph([x, seed], outputs), [states, gradient], self.threads)
        arrays = dict(zip(outputs, results, strict=True))
        self.sensitivities[index] = sensitivities = {
            name: Sensitivity.of(arrays[first], arrays[f"at {name}"])
            for first, names in balancing.READERS.items()
            for name in names
        }
        inputs = {name: Directions.of(arrays[name]) for name in balancing.READERS}
        self._weigh(index, balancing.layer_problems(architecture, layer, inputs, sensitivities))
        self.floats += _floats(layer)
        return arrays["at input"]

    def back_through_embeddings(self, ids: np.ndarray, gradient: np.ndarray, head_inputs: Directions) -> Directions:
        ends = self.model.ends()
        at_rows = gradient * ends.scale
        costs, lookups = squared_norms(at_rows), Directions.of(at_rows)
        self.sensitivities[None]["embeddings"] = Sensitivity.from_parts(costs, np.bincount(ids.ravel(), costs.ravel()))
        self._weigh(None, balancing.ends_problems(ends, head_inputs, lookups, self.sensitivities[None]))
        self.floats += ends.scale.size + _floats(ends)
        return lookups

    def _weigh(self, layer: int | None, problems: balancing.Problems) -> None:
        for name, problem in problems:
            self.choices[layer, name] = problem.choices(self.request.formats(len(problem.scales)))


def _floats(part: Layer | Ends) -> int:
    """A norm is stored with a beta of zeros."""
    norms = sum(2 * norm.gamma.size for norm in vars(part).values() if isinstance(norm, Norm))
    return norms + sum(linear.bias.size for linear in vars(part).values() if getattr(linear, "bias", None) is not None)
