"""Quantization as one call."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mnnconv.conversion import Recipe
from mnnconv.errors import CheckError
from mnnconv.files import PathLike
from mnnconv.pipeline.job import Job, run
from mnnconv.quantize.report import Report
from mnnconv.quantize.settings import Images, Quantization


def quantize_model(
    source: PathLike,
    target: PathLike,
    *,
    data: PathLike,
    mean: float | Sequence[float] = 0.0,
    scale: float | Sequence[float] = 1.0,
    format: str | None = None,
    size: tuple[int, int] | None = None,
    samples: int | None = None,
    validation: PathLike | None = None,
    method: str = Quantization.method,
    skip: Sequence[str] = (),
    min_agreement: float | None = None,
    min_sqnr: float | None = None,
) -> Report:
    """Write the model at `source`, an `.mnn` file or any that `convert` takes, to `target` in int8.

    `data` is a folder of images, which go in as `(pixel - mean) * scale`, or `.npy` or `.npz` samples. A missed
    target raises `CheckError`. Any failure leaves `target` as it was.
    """
    settings = Quantization(
        data=Path(data),
        images=Images(mean=_numbers(mean), scale=_numbers(scale), format=format, size=size),
        samples=samples,
        validation=Path(validation) if validation else None,
        method=method,
        skip=(skip,) if isinstance(skip, str) else tuple(skip),
        min_agreement=min_agreement,
        min_sqnr=min_sqnr,
    )
    report = run(Job(Recipe(Path(source)), Path(target), quantization=settings)).quantization
    assert report
    if not report.passed:
        raise CheckError(f"the accuracy target cannot be met: {report.failure}")
    return report


def _numbers(given: float | Sequence[float]) -> tuple[float, ...]:
    return tuple(np.ravel(given).astype(float).tolist())
