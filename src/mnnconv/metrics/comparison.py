"""How far an output is from the one expected, and whether that is too far."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from mnnconv.ir.types import show
from mnnconv.metrics.meter import ErrorMeter, PartError
from mnnconv.metrics.parts import Partition

FLOAT_REL_L2 = 1e-3
# Two correct int8 engines round differently, and a step of 1/255 spreads through the layers after it.
QUANTIZED_REL_L2 = 5e-2
# Float16 rounds each layer by about 1e-3, and moves some int8 activations to the next step.
FLOAT16_REL_L2, QUANTIZED_FLOAT16_REL_L2 = 5e-2, 0.15


@dataclass(frozen=True)
class Tolerance:
    """The limits on each output; None is no limit. `peak` is stock's: max|error| over max|expected|."""

    rel_l2: float | None = FLOAT_REL_L2
    mse: float | None = None
    peak: float | None = None
    #: Tighter limits on the relative L2 of single outputs, by name.
    by_output: Mapping[str, float] = field(default_factory=dict)

    def for_output(self, name: str) -> Tolerance:
        return Tolerance(self.by_output.get(name, self.rel_l2), self.mse, self.peak)


@dataclass(frozen=True)
class Comparison:
    """`failure` is empty if the output passes. The figures are None where they cannot be computed.

    `rel_l2` is that of the worst `part`, which is empty for the whole output. The other figures are of the whole.
    """

    name: str
    shape: tuple[int, ...] | None = None
    mse: float | None = None
    max_error: float | None = None
    rel_l2: float | None = None
    cosine: float | None = None
    failure: str = ""
    part: str = ""

    @property
    def passed(self) -> bool:
        return not self.failure


def compare(
    name: str,
    actual: np.ndarray | None,
    expected: np.ndarray | None,
    tolerance: Tolerance,
    partition: Partition | None = None,
    quantized: bool = False,
) -> Comparison:
    """A NaN always fails. An infinity passes where the expected value is the same one, as in a mask."""
    return compare_runs(name, [(actual, expected, partition)], tolerance, quantized)


def compare_runs(
    name: str,
    runs: Sequence[tuple[np.ndarray | None, np.ndarray | None, Partition | None]],
    tolerance: Tolerance,
    quantized: bool = False,
) -> Comparison:
    """The error over all of `runs`, each of which is the actual array, the expected one and its partition.

    A run with another shape than expected, as when a detector finds one more object, counts as all zeros. If every
    run has another shape, the output fails.
    """
    meter = ErrorMeter(quantized)
    shape, wrong_shape = None, ""
    cosines = []
    for actual, expected, partition in runs:
        if actual is None:
            return Comparison(name, failure="the output is missing from the model")
        shape = actual.shape
        if expected is None:
            return Comparison(name, shape, failure="the output is missing from the source")
        failure = _incomparable(actual, expected)
        if shape != expected.shape:
            wrong_shape = failure
        elif failure:
            return Comparison(name, shape, failure=failure)
        else:
            cosines.append(_cosine(actual, expected))
        meter.add(actual, expected, partition)
    if not cosines:
        return Comparison(name, shape, failure=wrong_shape)
    worst, mse = meter.worst(), meter.whole.rms_error**2
    return Comparison(
        name,
        shape,
        mse=mse,
        max_error=float(meter.whole.max_error),
        rel_l2=worst.rel_l2,
        cosine=sum(cosines) / len(runs),
        failure="; ".join(_excesses(meter.errors(), mse, tolerance.for_output(name))),
        part=worst.part,
    )


def _incomparable(actual: np.ndarray, expected: np.ndarray) -> str:
    if actual.shape != expected.shape:
        hint = "; the axes are in another order" if sorted(actual.shape) == sorted(expected.shape) else ""
        return f"the shape is {show(actual.shape)}, but should be {show(expected.shape)}{hint}"
    if np.isnan(expected).any():
        return "the source itself gives NaN on these inputs; supply realistic ones with --input"
    if count := np.isnan(actual).sum():
        return f"{count} of {actual.size} values are NaN"
    if count := ((np.isinf(actual) | np.isinf(expected)) & (actual != expected)).sum():
        return f"{count} of {actual.size} values are infinite on one side only"
    return ""


def _cosine(actual: np.ndarray, expected: np.ndarray) -> float:
    finite = np.isfinite(expected)
    actual, expected = actual[finite].astype(float), expected[finite].astype(float)
    norm, actual_norm = math.sqrt(expected @ expected), math.sqrt(actual @ actual)
    if not (norm and actual_norm):
        return float(norm == actual_norm)
    return min(float(actual @ expected) / (norm * actual_norm), 1.0)


def _excesses(errors: Sequence[PartError], mse: float, tolerance: Tolerance) -> Iterator[str]:
    by_norm = max(errors, key=lambda error: error.rel_l2)
    by_peak = max(errors, key=lambda error: error.peak_error)
    gates = [
        ("relative L2", by_norm.rel_l2, tolerance.rel_l2, by_norm.part),
        ("MSE", mse, tolerance.mse, ""),
        ("largest error over largest value", by_peak.peak_error, tolerance.peak, by_peak.part),
    ]
    for measure, value, limit, part in gates:
        if limit is not None and value > limit:
            where = f" in its part {part}" if part else ""
            yield f"{measure} {value:.2e} is above {limit:g}{where}"
