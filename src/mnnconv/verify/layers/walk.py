"""Going through a file layer by layer, feeding each the source's own tensors, so that no error is inherited."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from mnnconv.ir import Graph, Value, ancestors, ops
from mnnconv.runtime.backend import Backend
from mnnconv.runtime.partition import heavy
from mnnconv.verify import metrics
from mnnconv.verify.layers.matching import Match
from mnnconv.verify.layers.pieces import Distance, Noise, Piece

# How many times the effect of one other rounding a layer's error may be. Errors and effects both scatter.
_MARGIN = 3
# Frameworks compute a sigmoid or a softmax to about this, absolutely.
_APPROXIMATION = 5e-7
# Two correct int8 engines may round an element to neighbouring steps.
_STEPS = 1.5
_LOOKAHEAD = 4


@dataclass(frozen=True)
class Trial:
    """A piece of the file, run on `inputs`, and the source's piece that ends at the tensor that it came nearest to."""

    piece: Piece
    inputs: Mapping[Value, np.ndarray]
    source: Piece
    match: Match
    error: Distance
    fault: bool


class Walk:
    """An error up to `floor` needs no explanation. `settled` holds the matches that have been used as inputs."""

    def __init__(
        self,
        graph: Graph,
        matches: Mapping[Value, Sequence[Match]],
        backends: Sequence[Backend],
        noise: Noise,
        floor: float,
    ) -> None:
        self.graph, self.matches, self.backends, self.noise, self.floor = graph, matches, backends, noise, floor
        self.settled: dict[Value, Match] = {}
        self._sources: set[Value] = set()

    def trials(self, ours: Mapping[Value, np.ndarray]) -> Iterator[Trial]:
        """`ours` are the inputs and the matched values in a run of the whole graph."""
        known = {x: ours[x] for x in self.graph.inputs}
        for y in self.matches:
            trial = self.trial(y, known)
            if trial.fault and y not in self.graph.results and self._only_shares_a_name(trial, known):
                continue
            fits = trial.match.shape == ours[y].shape or not y.type.static
            known[y] = trial.match.expected if fits else ours[y]
            self.settled[y] = trial.match
            self._sources.add(trial.match.value)
            yield trial

    def trial(self, y: Value, known: Mapping[Value, np.ndarray], backends: Sequence[Backend] | None = None) -> Trial:
        piece = Piece.ending_at(y, known)
        inputs = {x: known[x] for x in piece.reads}
        result = piece.run(inputs, self.backends if backends is None else backends)
        errors = {match: Distance.between(result, match.expected) for match in self.matches[y]}
        match = min(errors, key=errors.__getitem__)
        source, error = Piece.ending_at(match.value, self._sources), errors[match]
        fault = not self.allows(source, match, error)
        if fault and result is not None and error != Distance() and not quantized(source):
            moved = Distance.between(piece.run(inputs, self.backends, self.noise), result)
            fault = error.rel_l2 > _MARGIN * moved.rel_l2
        return Trial(piece, inputs, source, match, error, fault)

    def allows(self, source: Piece, match: Match, error: Distance) -> bool:
        """Whether the source's framework may itself be that far from the exact answer."""
        if error.rel_l2 <= self.floor or (error.max_error <= _APPROXIMATION and not heavy(source.nodes)):
            return True
        if not quantized(source):
            return False
        roundings = sum(isinstance(node.op, ops.Quantize) for node in source.nodes)
        if match.step and error.max_error <= _STEPS * match.step * max(roundings, 1):
            return True
        return not (match.step and roundings == 1) and error.rel_l2 <= metrics.QUANTIZED_REL_L2

    def _only_shares_a_name(self, trial: Trial, known: dict[Value, np.ndarray]) -> bool:
        """A converter may give a source's name to other numbers. What follows then does better on the file's own."""
        y = trial.piece.result
        for later in itertools.islice(self._after(y), _LOOKAHEAD):
            own, fed = self.trial(later, known), self.trial(later, ChainMap({y: trial.match.expected}, known))
            if not own.fault and own.error.rel_l2 < fed.error.rel_l2 / 2:
                return True
            if not fed.fault:
                break
        return False

    def _after(self, y: Value) -> Iterator[Value]:
        reached = {y}
        for node in self.graph.nodes:
            if not reached.isdisjoint(node.inputs):
                reached.update(outputs := node.outputs)
                yield from (later for later in outputs if later in self.matches)


def quantized(piece: Piece) -> bool:
    """Whether it rounds its activations or its weights to integers."""
    weights = ancestors([x for node in piece.nodes for x in node.inputs if x.fixed])
    return any(isinstance(node.op, ops.Quantize | ops.Dequantize) for node in (*piece.nodes, *weights))
