"""Tests each random op of a file by itself: do the numbers that a runtime draws for it have its distribution?"""

from __future__ import annotations

import math
import tempfile
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from statistics import NormalDist

import numpy as np

from mnnconv import schema
from mnnconv.ir import F32, Const, constant
from mnnconv.ir.ops.random import Distribution
from mnnconv.schema import pinning
from mnnconv.schema.ops.random import DISTRIBUTIONS, from_standard

Runtime = Callable[[Path, Mapping[str, np.ndarray]], Mapping[str, np.ndarray]]

SAMPLES = 1 << 16
_FALSE_ALARMS = 1e-9
#: A right generator is further off than this in that share of all tests, by the Dvoretzky-Kiefer-Wolfowitz inequality.
LIMIT = math.sqrt(math.log(2 / _FALSE_ALARMS) / (2 * SAMPLES))


@dataclass(frozen=True)
class Draw:
    """`ops` have the same parameters. `distance` is Kolmogorov's: the largest gap between distribution functions."""

    ops: tuple[str, ...]
    distribution: Distribution
    runtime: str
    distance: float

    @property
    def passed(self) -> bool:
        return self.distance <= LIMIT

    def __str__(self) -> str:
        more = f" and {len(self.ops) - 1} more" if len(self.ops) > 1 else ""
        return (
            f"the numbers of {self.ops[0]!r}{more} are{'' if self.passed else ' not'} {self.distribution} in "
            f"{self.runtime}: Kolmogorov distance {self.distance:.4f}, limit {LIMIT:.4f}"
        )


def draws(path: Path, runtimes: Mapping[str, Runtime]) -> Iterator[Draw]:
    alike: dict[tuple[str, str], list[schema.tables.Op]] = {}
    for op in pinning.random_ops(schema.load(path, weights=False)):
        alike.setdefault((op.type, repr(op.main)), []).append(op)
    for group in alike.values():
        op, names = group[0], tuple(each.name or each.type for each in group)
        kind = DISTRIBUTIONS[op.type]
        expected = np.asarray(constant(from_standard(op, Const(_quantiles(kind)))))
        with tempfile.TemporaryDirectory(prefix="mnnconv-") as folder:
            alone = Path(folder) / "random.mnn"
            pinning.save_alone(op, SAMPLES, alone)
            for name, run in runtimes.items():
                drawn = run(alone, {"like": np.zeros(SAMPLES, F32)})["noise"]
                yield Draw(names, kind, name, kolmogorov_distance(drawn, expected))


@cache
def _quantiles(kind: Distribution) -> np.ndarray:
    shares = (np.arange(SAMPLES) + 0.5) / SAMPLES
    return np.array(shares if kind == "uniform" else list(map(NormalDist().inv_cdf, shares.tolist())), F32)


def kolmogorov_distance(a: np.ndarray, b: np.ndarray) -> float:
    samples = [np.sort(x, axis=None) for x in (a, b)]
    first, second = (np.searchsorted(x, np.concatenate(samples), "right") / x.size for x in samples)
    return float(np.abs(first - second).max())
