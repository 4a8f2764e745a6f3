"""How long a file takes to load and to run in stock MNN, which is what users ship."""

from __future__ import annotations

import importlib.util
import logging
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from mnnconv.benchmark.timing import Benchmark, Latency, minimum_effort
from mnnconv.stock.client import Stock
from mnnconv.stock.settings import Level, StockSettings

log = logging.getLogger(__name__)


def benchmark_in_stock(
    path: Path, inputs: Mapping[str, np.ndarray], settings: StockSettings, *, runs: int | None = None, warmup: int = 3
) -> Benchmark:
    """Time the file through the Module API, which runs every file. The clock is read in stock's own process."""
    min_runs, min_seconds = minimum_effort(runs)
    with Stock(settings) as stock:
        build = stock.build()
        log.info("Timing %s in stock MNN %s", path, build.version)
        times = stock.time(path, inputs, warmup=warmup, runs=min_runs, seconds=min_seconds)
    shapes = {name: array.shape for name, array in inputs.items()}
    latency, memory = Latency.of(times.runs), settings.memory or "normal"
    return Benchmark(shapes, times.load, times.first_run, latency, stock=build, stock_memory=memory)


def stock_latency(
    path: Path, inputs: Mapping[str, np.ndarray], *, runs: int | None = None, memory: Level = "normal"
) -> Latency | None:
    """The time on one core in the installed MNN package, or None if there is none.

    It is processor time, so that other work on the machine does not pass for a gain or a loss.
    """
    if importlib.util.find_spec("MNN") is None:
        return None
    min_runs, min_seconds = minimum_effort(runs)
    log.info("Timing %s in stock MNN", path)
    with Stock(StockSettings(memory=memory)) as stock:
        return Latency.of(stock.time(path, inputs, warmup=1, runs=min_runs, seconds=min_seconds).processor)
