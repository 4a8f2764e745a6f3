"""How far an output is from the one expected, and whether that is too far."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

import numpy as np

from mnnconv.ir.types import show

FLOAT_REL_L2 = 1e-3
# Two correct int8 engines round differently, and a step of 1/255 spreads through the layers after it.
QUANTIZED_REL_L2 = 5e-2
_SMALLEST_PEAK = 1e-4


@dataclass(frozen=True)
class Tolerance:
    """The limits on each output; None is no limit. `peak` is stock's: max|error| over max|expected|."""

    rel_l2: float | None = FLOAT_REL_L2
    mse: float | None = None
    peak: float | None = None


@dataclass(frozen=True)
class Comparison:
    """`failure` is empty if the output passes. The figures are None where they cannot be computed."""

    name: str
    shape: tuple[int, ...] | None = None
    mse: float | None = None
    max_error: float | None = None
    rel_l2: float | None = None
    cosine: float | None = None
    failure: str = ""

    @property
    def passed(self) -> bool:
        return not self.failure


def compare(name: str, actual: np.ndarray | None, expected: np.ndarray | None, tolerance: Tolerance) -> Comparison:
    """A NaN always fails. An infinity passes where the expected value is the same one, as in a mask."""
    if actual is None:
        return Comparison(name, failure="the output is missing from the model")
    if expected is None:
        return Comparison(name, actual.shape, failure="the output is missing from the source")
    if failure := _incomparable(actual, expected):
        return Comparison(name, actual.shape, failure=failure)
    finite = np.isfinite(expected)
    wanted = expected[finite].astype(np.float64)
    result = _measure(name, actual[finite].astype(np.float64), wanted)
    return replace(result, shape=actual.shape, failure=_excess(result, np.abs(wanted).max(initial=0), tolerance))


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


def _measure(name: str, actual: np.ndarray, expected: np.ndarray) -> Comparison:
    """Against all zeros no error is relative to anything, so the root mean square stands in."""
    error = actual - expected
    mse = float(error @ error) / max(error.size, 1)
    norm, actual_norm = math.sqrt(expected @ expected), math.sqrt(actual @ actual)
    rel_l2 = math.sqrt(error @ error) / norm if norm else math.sqrt(mse)
    cosine = float(actual @ expected) / (norm * actual_norm) if norm and actual_norm else float(norm == actual_norm)
    return Comparison(name, None, mse, float(np.abs(error).max(initial=0)), rel_l2, min(cosine, 1.0))


def _excess(result: Comparison, largest: float, tolerance: Tolerance) -> str:
    peak = (result.max_error or 0) / max(largest, _SMALLEST_PEAK)
    gates = [
        ("relative L2", result.rel_l2 or 0, tolerance.rel_l2),
        ("MSE", result.mse or 0, tolerance.mse),
        ("largest error over largest value", peak, tolerance.peak),
    ]
    return "; ".join(
        f"{what} {value:.2e} is above {limit:g}" for what, value, limit in gates if limit is not None and value > limit
    )
