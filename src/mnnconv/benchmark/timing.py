"""How long a model takes to load and to run, and where the time goes."""

from __future__ import annotations

import itertools
import logging
import statistics
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from mnnconv import schema
from mnnconv.benchmark.streams import DimRanges, shape_stream
from mnnconv.data.inputs import Inputs
from mnnconv.runtime.backend import Timing
from mnnconv.runtime.options import GPU_BACKENDS, SessionOptions
from mnnconv.runtime.session import Session
from mnnconv.stock.client import Build
from mnnconv.system import peak_memory

log = logging.getLogger(__name__)

_DEFAULT_SECONDS = 1.0
_DEFAULT_RUNS = 10
_PROFILED_RUNS = 15


@dataclass(frozen=True)
class Latency:
    """Wall-clock seconds of whole runs, including the copies of their inputs and outputs."""

    runs: int
    fastest: float
    median: float
    p90: float
    p99: float
    mean: float

    @staticmethod
    def of(times: Sequence[float]) -> Latency:
        fastest, median, p90, p99 = np.percentile(times, [0, 50, 90, 99]).tolist()
        return Latency(len(times), fastest, median, p90, p99, statistics.fmean(times))


@dataclass(frozen=True)
class Benchmark:
    """`first_run` includes planning and packing weights. `peak_memory` is the whole process's, Python included.

    `stock` is the build of stock MNN that ran the file, or None for mnnconv's runtime.
    """

    input_shapes: dict[str, tuple[int, ...]]
    load: float
    first_run: float
    latency: Latency
    peak_memory: int | None = None
    steps: list[Timing] = field(default_factory=list)
    device: str | None = None
    #: The results of `start_up`.
    starts: dict[str, float] = field(default_factory=dict)
    stock: Build | None = None
    stock_memory: str | None = None
    #: The ranges of sizes that the runs went through, if they did not all have `input_shapes`.
    ranges: Mapping[str, DimRanges] | None = None


def benchmark(
    path: Path,
    options: SessionOptions,
    inputs: Inputs,
    *,
    runs: int | None = None,
    warmup: int = 3,
    profiled: bool = False,
    ranges: Mapping[str, DimRanges] | None = None,
) -> Benchmark:
    """With `ranges`, each run has other shapes. The first run and the profile then have the first of them."""
    stream = _feeds(path, inputs, ranges)
    feeds = next(stream)
    log.info("Loading %s", path)
    start = time.perf_counter()
    session = Session(path, **vars(options))
    loaded = time.perf_counter()
    session.run(feeds)
    first_run = time.perf_counter() - loaded
    log.info("Timing")
    latency = measure_stream(session, stream, runs=runs, warmup=warmup)
    memory = peak_memory()
    steps = profile(session, feeds, min(latency.runs, _PROFILED_RUNS)) if profiled else []
    shapes = {name: array.shape for name, array in feeds.items()}
    del session  # free its device memory before `start_up` loads the model again
    starts = start_up(path, options, feeds) if profiled and options.backend in GPU_BACKENDS else {}
    device = _device_name(options)
    return Benchmark(shapes, loaded - start, first_run, latency, memory, steps, device, starts, ranges=ranges)


def _feeds(path: Path, inputs: Inputs, ranges: Mapping[str, DimRanges] | None) -> Iterator[dict[str, np.ndarray]]:
    graph = schema.read_graph(path, inputs.stated_shapes())
    if not ranges:
        return itertools.repeat(inputs.make(graph))
    return (replace(inputs, shapes=shapes).make(graph) for shapes in shape_stream(ranges, inputs.seed))


def _device_name(options: SessionOptions) -> str | None:
    if options.backend not in GPU_BACKENDS:
        return None
    from mnnconv.runtime.gpu import device, drivers

    return device.choose(drivers.listed(options.backend), options.device).name


def start_up(path: Path, options: SessionOptions, inputs: Mapping[str, np.ndarray]) -> dict[str, float]:
    """Seconds from the file to the first result on a GPU: "cold", with an empty cache, and then "cached"."""
    log.info("Timing the start from an empty cache")
    seconds = {}
    with tempfile.TemporaryDirectory() as folder:
        for state in ("cold", "cached"):
            start = time.perf_counter()
            Session(path, **vars(replace(options, cache=folder))).run(inputs)
            seconds[state] = time.perf_counter() - start
    return seconds


def minimum_effort(runs: int | None) -> tuple[int, float]:
    """The runs and the seconds that timing takes at least: exactly `runs` if given, or else ten runs and a second."""
    return (runs, 0.0) if runs else (_DEFAULT_RUNS, _DEFAULT_SECONDS)


def measure(session: Session, inputs: Mapping[str, np.ndarray], *, runs: int | None = None, warmup: int = 3) -> Latency:
    return measure_stream(session, itertools.repeat(inputs), runs=runs, warmup=warmup)


def measure_stream(
    session: Session, stream: Iterator[Mapping[str, np.ndarray]], *, runs: int | None = None, warmup: int = 3
) -> Latency:
    """Each run takes the next inputs of `stream`. Making them is not timed."""
    for _ in range(warmup):
        session.run(next(stream))
    min_runs, min_seconds = minimum_effort(runs)
    times: list[float] = []
    deadline = time.perf_counter() + min_seconds
    while len(times) < min_runs or time.perf_counter() < deadline:
        inputs = next(stream)
        start = time.perf_counter()
        session.run(inputs)
        times.append(time.perf_counter() - start)
    return Latency.of(times)


def profile(session: Session, inputs: Mapping[str, np.ndarray], runs: int) -> list[Timing]:
    """Each step with its median time. The inputs are the same in every run, so the steps are too."""
    repeats = zip(*(session.profile(inputs) for _ in range(runs)), strict=True)
    return [replace(steps[0], seconds=statistics.median(step.seconds for step in steps)) for steps in repeats]
