"""The samples that a model is calibrated on, and those that are held back to measure its loss."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

from mnnconv.data.samples import Sample, spread
from mnnconv.data.screening import representative_samples
from mnnconv.errors import UsageError
from mnnconv.ir import Graph
from mnnconv.quantize.inference import Runner
from mnnconv.quantize.settings import Calibration

log = logging.getLogger(__name__)

# The share of the samples that is held back: for the report alone, and for a target.
_HELD_BACK, _HELD_BACK_FOR_TARGET, _MOST_HELD_BACK = 0.2, 0.3, 500
_FEWEST_TO_SPLIT = 10


@dataclass(frozen=True)
class CalibrationData:
    """With very few samples, `held_back` is `calibration` itself. `skipped` counts the files that were of no use."""

    calibration: list[Sample]
    held_back: list[Sample]
    skipped: int


def calibration_data(graph: Graph, settings: Calibration, scratch: Path) -> CalibrationData:
    """The folder `scratch` must outlive the samples."""
    cores = Runner([], settings.threads).cores
    found = representative_samples(settings.data, graph, settings.images, settings.samples, scratch, cores)
    if settings.validation:
        validation = representative_samples(settings.validation, graph, settings.images, None, scratch, cores)
        return CalibrationData(found.samples, validation.samples, found.skipped)
    return CalibrationData(*_split(found.samples, settings.has_target), found.skipped)


def _split(samples: list[Sample], has_target: bool) -> tuple[list[Sample], list[Sample]]:
    if len(samples) < _FEWEST_TO_SPLIT:
        if has_target:
            raise UsageError(
                f"a target is judged on samples held back from calibration, which takes {_FEWEST_TO_SPLIT} or more; "
                f"there are {len(samples)}"
            )
        log.warning("with fewer than %d samples, ranges are rough and the report is optimistic", _FEWEST_TO_SPLIT)
        return samples, samples
    share = _HELD_BACK_FOR_TARGET if has_target else _HELD_BACK
    held = dict.fromkeys(spread(samples, min(round(share * len(samples)), _MOST_HELD_BACK)))
    return [sample for sample in samples if sample not in held], list(held)
