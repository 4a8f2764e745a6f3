"""The figures of an int8 or a pruned model that need its written file."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mnnconv.benchmark.stock_timing import stock_latency
from mnnconv.data.samples import Sample
from mnnconv.files import stored_size
from mnnconv.quantize.pruning.pruner import Pruned
from mnnconv.quantize.pruning.report import PruningReport
from mnnconv.quantize.quantizer import Quantized
from mnnconv.quantize.report import Report
from mnnconv.stock.client import StockError
from mnnconv.stock.settings import Level

log = logging.getLogger(__name__)

# Each file is timed for about this long, within these numbers of runs.
_SECONDS, _LEAST_RUNS, _MOST_RUNS = 0.5, 3, 100


def report_of(quantized: Quantized, path: Path) -> Report:
    """The quantizer's report with the size of the file at `path`, and its time in stock MNN if that is installed."""
    report = replace(quantized.report, int8_bytes=stored_size(path))
    runs: list[tuple[Path, Level]] = [(quantized.float_file, "normal"), (path, report.stock_memory)]
    if report.stock_memory == "low":
        runs.append((path, "normal"))
    before, after, *normal = _stock_seconds(runs, quantized.held_back[-1], report.float_seconds)
    return replace(
        report,
        stock_float_seconds=before,
        stock_int8_seconds=after,
        stock_normal_memory_seconds=normal[0] if normal else None,
    )


def pruning_report(pruned: Pruned) -> PruningReport:
    """The pruner's report with the times in stock MNN, if that is installed."""
    runs: list[tuple[Path, Level]] = [(file, "normal") for file in pruned.files]
    before, after = _stock_seconds(runs, pruned.held_back[-1], pruned.report.seconds_before)
    return replace(pruned.report, stock_seconds_before=before, stock_seconds_after=after)


def _stock_seconds(runs: Sequence[tuple[Path, Level]], sample: Sample, expected: float) -> list[float | None]:
    """The fastest run of each file in its memory mode. A run takes about `expected` seconds."""
    feeds = {x.name: array for x, array in zip(sample.inputs, sample.read(), strict=True)}
    count = min(max(round(_SECONDS / expected), _LEAST_RUNS), _MOST_RUNS)
    try:
        latencies = [stock_latency(file, feeds, runs=count, memory=memory) for file, memory in runs]
    except StockError as error:
        log.warning("the model could not be timed: %s", error)
        return [None] * len(runs)
    return [latency.fastest if latency else None for latency in latencies]
