"""Going through a file layer by layer, feeding each the source's own tensors, so that no error is inherited."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mnnconv.ir import Graph, Value, ancestors, ops
from mnnconv.metrics import comparison
from mnnconv.runtime.backend import Backend
from mnnconv.runtime.partition import heavy
from mnnconv.verification.layers.counterparts import Match, step_of
from mnnconv.verification.layers.pieces import Distance, Noise, Piece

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
        self._doubts: dict[Value, float] = {}  # a tensor with fitted gains is only as sure as their fit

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
            if trial.match.gains is not None and not trial.fault:
                self._doubts[y] = trial.error.rel_l2
            yield trial

    def trial(self, y: Value, known: Mapping[Value, np.ndarray], backends: Sequence[Backend] | None = None) -> Trial:
        piece = Piece.ending_at(y, known)
        inputs = {x: known[x] for x in piece.reads}
        result = piece.run(inputs, self.backends if backends is None else backends)
        matches = self.matches[y]
        if any(match.gains is not None for match in matches):
            unclipped = piece.run(inputs, self.backends, replace(self.noise, strength=0))
            matches = [match.fitted(unclipped) for match in matches]
        errors = {match: Distance.between(result, match.expected) for match in matches}
        match = min(errors, key=errors.__getitem__)
        source, error = Piece.ending_at(match.value, self._sources), errors[match]
        explained = self.allows(source, match, error) or (
            not quantized(source) and self._within_precision(piece, inputs, result, error)
        )
        return Trial(piece, inputs, source, match, error, not explained)

    def _within_precision(
        self, piece: Piece, inputs: Mapping[Value, np.ndarray], result: np.ndarray | None, error: Distance
    ) -> bool:
        """Whether the file's way of storing numbers may put it that far from the exact answer."""
        if error == Distance():
            return False
        last_step = next(filter(None, (step_of(node.output) for node in reversed(piece.nodes))), 0)
        if error.max_error <= _STEPS * last_step:
            return True
        moved = Distance.between(piece.run(inputs, self.backends, self.noise), result).rel_l2
        weights = [self.noise.weights.get(name, 0) for name in piece.names]
        return error.rel_l2 <= _MARGIN * max([moved, *weights, *(self._doubts.get(x, 0) for x in piece.reads)])

    def allows(self, source: Piece, match: Match, error: Distance) -> bool:
        """Whether the source's framework may itself be that far from the exact answer."""
        if error.rel_l2 <= self.floor or (error.max_error <= _APPROXIMATION and not heavy(source.nodes)):
            return True
        if not quantized(source):
            return False
        roundings = sum(isinstance(node.op, ops.Quantize) for node in source.nodes)
        if match.step and error.max_error <= _STEPS * match.step * max(roundings, 1):
            return True
        return not (match.step and roundings == 1) and error.rel_l2 <= comparison.QUANTIZED_REL_L2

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
