"""The outputs that a model should give, and the comparison of any run with them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from mnnconv import schema
from mnnconv.data.reference import Disagreement, Reference
from mnnconv.errors import UsageError
from mnnconv.metrics.comparison import FLOAT_REL_L2, Comparison, Tolerance, compare, compare_runs
from mnnconv.metrics.parts import OutputParts, Partition
from mnnconv.verification import hints, oracle

Arrays = Mapping[str, np.ndarray]
Runner = Callable[[Arrays], Arrays]


class Expectation:
    """One reference or several, with their inputs in the model's layout as `feeds`."""

    def __init__(self, model: schema.Model, references: Sequence[Reference]) -> None:
        self.references, self.first = references, references[0]
        self.feeds = [oracle.in_model_layout(model, reference.inputs) for reference in references]
        self._model, self._parts = model, OutputParts(model.graph)
        # Text may have few decimals, which rounds the numbers as a quantization scale does.
        self._quantized = self.first.quantized or not self.first.shaped

    def compare(self, run: Runner, tolerance: Tolerance) -> tuple[Comparison, ...]:
        """Each output of `run`, over all the references."""
        runs: dict[str, list[tuple[np.ndarray | None, np.ndarray | None, Partition | None]]] = defaultdict(list)
        for reference, feeds in zip(self.references, self.feeds, strict=True):
            results = run(feeds)
            partitions = self._partitions(feeds)
            for name in self.first.outputs:
                actual = results.get(name)
                runs[name].append((actual, reference.expected(name, actual), partitions.get(name)))
        return tuple(compare_runs(name, runs[name], tolerance, self._quantized) for name in runs)

    def disagreements(self, source: oracle.Source, thorough: bool) -> Iterator[Disagreement]:
        """Of the source with itself, on the first reference. Unless `thorough`, only one other mode is tried."""
        partitions = self._partitions(self.feeds[0])
        for variant, results in oracle.run_variants(self._model, source, self.first):
            for name, actual in results.items():
                expected = self.first.outputs.get(name)
                if expected is not None and not np.isnan(expected).any():
                    found = compare(name, actual, expected, Tolerance(), partitions.get(name), self._quantized)
                    yield Disagreement(name, variant, found.rel_l2, found.part)
            if not thorough:
                return

    def hints(self, run: Runner, outputs: Sequence[Comparison], tolerance: Tolerance) -> Iterator[str]:
        """Mistakes in layout or preprocessing that explain `outputs`, which `run` gave on the only reference."""

        def passes(changed: Arrays) -> bool:
            with suppress(UsageError):
                return all(output.passed for output in self.compare(lambda _: run(changed), tolerance))
            return False

        (feeds,) = self.feeds
        yield from hints.reshaped(feeds)
        # No such mistake does as little harm as rounding.
        wrong = [y.name for y in outputs if not y.passed and (y.rel_l2 is None or y.rel_l2 >= FLOAT_REL_L2)]
        if wrong:
            results = run(feeds)
            for name in wrong:
                yield from hints.transposed(name, results.get(name), self.first.outputs[name])
            yield from hints.preprocessing(feeds, passes)

    def _partitions(self, feeds: Arrays) -> dict[str, Partition]:
        return self._parts.at([feeds[x.name].shape for x in self._model.graph.inputs])
