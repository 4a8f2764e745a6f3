"""Runs a file layer by layer, each on the source's own tensors, so that no error is inherited."""

from __future__ import annotations

import itertools
from collections import ChainMap
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from mnnconv.ir import Value, ancestors, ops
from mnnconv.metrics import comparison
from mnnconv.metrics.moments import APPROXIMATION
from mnnconv.metrics.parts import tail_partitions
from mnnconv.runtime.backend import Backend
from mnnconv.runtime.partition import heavy
from mnnconv.verification.layers.batches import frontier, kept
from mnnconv.verification.layers.counterparts import Match, step_of
from mnnconv.verification.layers.distance import Distance
from mnnconv.verification.layers.noise import Noise
from mnnconv.verification.layers.pieces import Piece
from mnnconv.verification.layers.tensors import MatchedTensors

# A layer's error may be this many times what a random rounding of its numbers causes, as both vary by chance.
_MARGIN = 3
# Two correct int8 engines may round an element to neighbouring steps.
_STEPS = 1.5
# How many later layers are tried, to tell a fault from a tensor that only has a source's name.
_LOOKAHEAD = 4


@dataclass(frozen=True)
class Trial:
    """A piece of the file run on `inputs`. `match` is the source's nearest tensor, and `source` computes that."""

    piece: Piece
    inputs: Mapping[Value, np.ndarray]
    source: Piece
    match: Match
    error: Distance
    fault: bool


class Walk:
    """An error up to `floor` needs no explanation. `matched` holds the matches that later layers may read."""

    def __init__(self, tensors: MatchedTensors, noise: Noise, floor: float) -> None:
        self.graph, self.backends = tensors.ours.graph, tensors.ours.backends
        self.noise, self.floor = noise, floor
        self.matched: dict[Value, Match] = {}
        self._tensors = tensors
        self._partitions = tail_partitions(self.graph)
        self._known = dict(tensors.ours.held)  # what the layers are fed
        self._sources: set[Value] = set()
        self._fit_errors: dict[Value, float] = {}  # the error that is left in a tensor after fitting its gains

    def trials(self) -> Iterator[Trial]:
        batches = self._tensors.batches
        for number, batch in enumerate(batches):
            nearby = {y for group in batches[number : number + 2] for y in group}
            for y in filter(self._tensors.matches, batch):
                trial = self.trial(y, self._known)
                if trial.fault and y not in self.graph.results and self._only_shares_a_name(trial, nearby):
                    continue
                self._accept(y, trial)
                yield trial
            self._release([y for later in batches[number + 1 :] for y in later])

    def error_in_the_run(self, trial: Trial) -> Distance:
        y = trial.piece.result
        return Distance.between(self._tensors.ours.held[y], trial.match.expected, self._partitions.get(y))

    def _accept(self, y: Value, trial: Trial) -> None:
        ours = self._tensors.ours.held[y]
        fits = trial.match.shape == ours.shape or not y.type.static
        self._known[y] = trial.match.expected if fits else ours
        self.matched[y] = trial.match
        self._sources.add(trial.match.value)
        if trial.match.gains is not None and not trial.fault:
            self._fit_errors[y] = trial.error.rel_l2

    def _release(self, remaining: Sequence[Value]) -> None:
        self._tensors.release(remaining)
        self._known = kept(self._known, {*frontier(remaining, self._known), *self.graph.inputs})
        read = frontier(self._tensors.source_values(remaining), self._sources)
        self.matched = {y: match for y, match in self.matched.items() if y in self._known or match.value in read}

    def trial(self, y: Value, known: Mapping[Value, np.ndarray], backends: Sequence[Backend] | None = None) -> Trial:
        piece = Piece.ending_at(y, known)
        inputs = {x: known[x] for x in piece.reads}
        result = piece.run(inputs, self.backends if backends is None else backends)
        matches = self._tensors.matches(y)
        if any(match.gains is not None for match in matches):
            unclipped = piece.run(inputs, self.backends, replace(self.noise, strength=0))
            matches = [match.fitted(unclipped) for match in matches]
        errors = {match: Distance.between(result, match.expected, self._partitions.get(y)) for match in matches}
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
        if within_a_step(piece, error):
            return True
        disturbed = piece.run(inputs, self.backends, self.noise)
        moved = Distance.between(disturbed, result, self._partitions.get(piece.result)).rel_l2
        weights = [self.noise.weights.get(name, 0) for name in piece.names]
        return error.rel_l2 <= _MARGIN * max([moved, *weights, *(self._fit_errors.get(x, 0) for x in piece.reads)])

    def allows(self, source: Piece, match: Match, error: Distance) -> bool:
        """Whether the source's framework may itself be that far from the exact answer."""
        if error.rel_l2 <= self.floor or (error.max_error <= APPROXIMATION and not heavy(source.nodes)):
            return True
        if not quantized(source):
            return False
        roundings = sum(isinstance(node.op, ops.Quantize) for node in source.nodes)
        if match.step and error.max_error <= _STEPS * match.step * max(roundings, 1):
            return True
        if match.step and roundings == 1:  # that step is all that two engines may differ by
            return False
        return error.rel_l2 <= comparison.QUANTIZED_REL_L2

    def _only_shares_a_name(self, trial: Trial, nearby: Container[Value]) -> bool:
        """A converter may give a source's name to other numbers. Later layers are then right on the file's tensor."""
        y, known = trial.piece.result, self._known
        compared = (later for later in self._descendants(y) if later in nearby and self._tensors.matches(later))
        for later in itertools.islice(compared, _LOOKAHEAD):
            own, fed = self.trial(later, known), self.trial(later, ChainMap({y: trial.match.expected}, known))
            if not own.fault and own.error.rel_l2 < fed.error.rel_l2 / 2:
                return True
            if not fed.fault:
                break
        return False

    def _descendants(self, y: Value) -> Iterator[Value]:
        reached = {y}
        for node in self.graph.nodes:
            if not reached.isdisjoint(node.inputs):
                outputs = node.outputs
                reached.update(outputs)
                yield from outputs


def within_a_step(piece: Piece, error: Distance) -> bool:
    """Whether the last rounding to int8 in the piece explains the error."""
    steps = [step for node in piece.nodes if (step := step_of(node.output))]
    return bool(steps) and error.max_error <= _STEPS * steps[-1]


def quantized(piece: Piece) -> bool:
    """Whether it rounds its activations or its weights to integers."""
    weights = ancestors([x for node in piece.nodes for x in node.inputs if x.fixed])
    return any(isinstance(node.op, ops.Quantize | ops.Dequantize) for node in (*piece.nodes, *weights))
