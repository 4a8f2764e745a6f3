"""What a verification finds."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Literal

from mnnconv.data.reference import Disagreement
from mnnconv.metrics.comparison import FLOAT_REL_L2, Comparison, Tolerance
from mnnconv.verification.distributions import Draw
from mnnconv.verification.float16.diagnosis import Simulation
from mnnconv.verification.layers.findings import Layers

# A disagreement of at least this share of an output's error is of the same order.
_SAME_ORDER = 0.2


@dataclass(frozen=True)
class Run:
    """The outputs from one runtime, or the `failure` that kept it from giving any."""

    runtime: str
    tolerance: Tolerance
    outputs: tuple[Comparison, ...] = ()
    failure: str = ""

    @property
    def passed(self) -> bool:
        return not self.failure and all(output.passed for output in self.outputs)


@dataclass(frozen=True)
class Gate:
    name: Literal["size", "latency"]  # in bytes; the median, in seconds
    value: float
    limit: float

    @property
    def passed(self) -> bool:
        return self.value <= self.limit


@dataclass(frozen=True)
class Report:
    """`origin` is what gave the expected outputs. `hints` point to mistakes in layout or preprocessing.

    The first of `runs` is in our runtime, and `tolerance` is its. `stock_layers` explains a failed run in stock.
    """

    origin: str = ""
    tolerance: Tolerance | None = None
    input_shapes: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    runs: tuple[Run, ...] = ()
    gates: tuple[Gate, ...] = ()
    layers: Layers | None = None
    hints: tuple[str, ...] = ()
    #: How many held-back samples were compared; 0 for one set of inputs.
    samples: int = 0
    disagreements: tuple[Disagreement, ...] = ()
    stock_layers: Layers | None = None
    float16: Simulation | None = None
    #: The tests of the model's random ops. If it has any, all else was run with pinned noise.
    draws: tuple[Draw, ...] = ()

    @property
    def passed(self) -> bool:
        return all(part.passed for part in (*self.runs, *self.draws, *self.gates, self.layers, self.float16) if part)

    @property
    def worst_rel_l2(self) -> float | None:
        return max((c.rel_l2 for run in self.runs for c in run.outputs if c.rel_l2 is not None), default=None)

    def wrong_numbers(self) -> Iterator[str]:
        """Every failure but those of the gates."""
        for run in self.runs:
            where = f" in {run.runtime}" if len(self.runs) > 1 else ""
            if run.failure:
                yield f"{run.runtime}: {run.failure}"
            yield from (f"{output.name!r}{where}: {output.failure}" for output in run.outputs if not output.passed)
        yield from (str(draw) for draw in self.draws if not draw.passed)
        if self.layers and not self.layers.passed:
            yield self.layers.failure
        if self.float16:
            yield from self.float16.failures()

    @property
    def cautions(self) -> dict[str, str]:
        """For each output on which the source differs from itself beyond the limit, or about as much as the file."""
        worded = {}
        for found in sorted(filter(self._matters, self.disagreements), key=_size):
            how = "in its shape, or by a NaN" if found.rel_l2 is None else f"by a relative L2 of {found.rel_l2:.2e}"
            where = f" in its part {found.part}" if found.part else ""
            worded[found.output] = (
                f"{self.origin} disagrees with itself on {found.output!r} {how}{where} when it runs {found.variant}, "
                "so on these inputs the source has no closer answer than that"
            ) + ("" if self.layers or self.passed else "; --layers checks each layer by itself")
        return worded

    def _matters(self, found: Disagreement) -> bool:
        limit = self.tolerance.rel_l2 if self.tolerance else None
        if _size(found) > (FLOAT_REL_L2 if limit is None else limit):
            return True
        errors = [y.rel_l2 for y in self.runs[0].outputs if y.name == found.output and y.rel_l2 and not y.passed]
        return any(_size(found) > _SAME_ORDER * error for error in errors)


def _size(found: Disagreement) -> float:
    return float("inf") if found.rel_l2 is None else found.rel_l2
