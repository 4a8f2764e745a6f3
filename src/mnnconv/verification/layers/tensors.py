"""The tensors of a file beside those of its source, fetched as the comparison reaches them."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from mnnconv.ir import Value
from mnnconv.verification.layers.batches import BatchedRun, frontier, kept
from mnnconv.verification.layers.counterparts import Candidate, Match
from mnnconv.verification.oracle import Original

log = logging.getLogger(__name__)


class MatchedTensors:
    """The source goes on from its own tensors of earlier batches, so all of them belong to one run."""

    def __init__(self, ours: BatchedRun, candidates: Mapping[Value, Sequence[Candidate]], original: Original) -> None:
        self.ours = ours
        self.batches = ours.batches(list(candidates))
        self._candidates, self._original = candidates, original
        self._unfetched = enumerate(self.batches, 1)
        self._matches: dict[Value, list[Match]] = {}
        self._theirs: dict[Value, tuple[str, np.ndarray]] = {}  # by the value in the source's graph

    def matches(self, y: Value) -> list[Match]:
        """Empty if the framework has no tensor that fits."""
        while y not in self._matches:
            number, batch = next(self._unfetched)
            log.info("Comparing %d layers: batch %d of %d", len(self._candidates), number, len(self.batches))
            self._fetch(batch)
        return self._matches[y]

    def source_values(self, values: Iterable[Value]) -> list[Value]:
        return [candidate.value for y in values for candidate in self._candidates[y]]

    def release(self, remaining: Sequence[Value]) -> None:
        self.ours.release(remaining)
        self._matches = kept(self._matches, set(remaining))
        self._theirs = kept(self._theirs, frontier(self.source_values(remaining), self._theirs))

    def _fetch(self, batch: Sequence[Value]) -> None:
        wanted = {candidate.name: candidate.value for y in batch for candidate in self._candidates[y]}
        arrays = dict(self._theirs[x] for x in frontier(wanted.values(), self._theirs))
        if names := [name for name in wanted if name not in arrays]:
            arrays |= self._original.run(names, arrays)
        self._theirs |= {x: (name, arrays[name]) for name, x in wanted.items() if name in arrays}
        self.ours.compute(batch)
        for y in batch:
            shape = self.ours.held[y].shape
            candidates = [candidate for candidate in self._candidates[y] if candidate.name in arrays]
            self._matches[y] = [
                match for candidate in candidates for match in candidate.matches(arrays[candidate.name], y, shape)
            ]
