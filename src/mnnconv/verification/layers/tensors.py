"""The tensors of a file beside those of its source, fetched as the comparison reaches them."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from mnnconv.ir import Value
from mnnconv.verification.layers.batches import BatchedRun, frontier, kept
from mnnconv.verification.layers.counterparts import Claim, Match
from mnnconv.verification.oracle import Original

log = logging.getLogger(__name__)


class MatchedTensors:
    """The source goes on from its own tensors of earlier batches, so all of them belong to one run."""

    def __init__(self, ours: BatchedRun, claims: Mapping[Value, Sequence[Claim]], original: Original) -> None:
        self.ours = ours
        self.batches = ours.batches(list(claims))
        self._claims, self._original = claims, original
        self._unfetched = enumerate(self.batches, 1)
        self._matches: dict[Value, list[Match]] = {}
        self._theirs: dict[Value, tuple[str, np.ndarray]] = {}  # by the value in the source's graph

    def matches(self, y: Value) -> list[Match]:
        """Empty if the framework has no tensor that fits."""
        while y not in self._matches:
            number, batch = next(self._unfetched)
            log.info("Comparing %d layers: batch %d of %d", len(self._claims), number, len(self.batches))
            self._fetch(batch)
        return self._matches[y]

    def source_values(self, values: Iterable[Value]) -> list[Value]:
        return [claim.value for y in values for claim in self._claims[y]]

    def release(self, remaining: Sequence[Value]) -> None:
        self.ours.release(remaining)
        self._matches = kept(self._matches, set(remaining))
        self._theirs = kept(self._theirs, frontier(self.source_values(remaining), self._theirs))

    def _fetch(self, batch: Sequence[Value]) -> None:
        wanted = {claim.name: claim.value for y in batch for claim in self._claims[y]}
        arrays = dict(self._theirs[x] for x in frontier(wanted.values(), self._theirs))
        if names := [name for name in wanted if name not in arrays]:
            arrays |= self._original.run(names, arrays)
        self._theirs |= {x: (name, arrays[name]) for name, x in wanted.items() if name in arrays}
        self.ours.compute(batch)
        for y in batch:
            shape = self.ours.held[y].shape
            claims = [claim for claim in self._claims[y] if claim.name in arrays]
            self._matches[y] = [match for claim in claims for match in claim.matches(arrays[claim.name], y, shape)]
