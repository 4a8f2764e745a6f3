"""The figures of an int8 model that need its written file."""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path

from mnnconv.benchmark.stock_timing import stock_latency
from mnnconv.files import stored_size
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
    sample = quantized.held_back[-1]
    feeds = {x.name: array for x, array in zip(sample.inputs, sample.read(), strict=True)}
    runs = min(max(round(_SECONDS / report.float_seconds), _LEAST_RUNS), _MOST_RUNS)

    def seconds(file: Path, memory: Level) -> float | None:
        latency = stock_latency(file, feeds, runs=runs, memory=memory)
        return None if latency is None else latency.fastest

    try:
        return replace(
            report,
            stock_float_seconds=seconds(quantized.float_file, "normal"),
            stock_int8_seconds=seconds(path, report.stock_memory),
            stock_normal_memory_seconds=seconds(path, "normal") if report.stock_memory == "low" else None,
        )
    except StockError as error:
        log.warning("the model could not be timed: %s", error)
        return report
