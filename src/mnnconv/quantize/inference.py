"""Running graphs over the samples, one sample at a time."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from mnnconv.data.samples import Sample
from mnnconv.errors import UsageError
from mnnconv.ir import Graph, ShapeError, Type, Value, noise, replay
from mnnconv.runtime import backends
from mnnconv.runtime.executor import Executor
from mnnconv.runtime.options import SessionOptions

log = logging.getLogger(__name__)

T = TypeVar("T")
_PROGRESS_SECONDS = 2.0
_MAX_THREADS = 8


def counted(items: Sequence[T], doing: str) -> Iterator[T]:
    """`items`, with a progress message now and then."""
    due = 0.0
    for i, item in enumerate(items):
        if doing and time.monotonic() >= due:
            log.info("%s: %d of %d", doing, i + 1, len(items))
            due = time.monotonic() + _PROGRESS_SECONDS
        yield item


@dataclass(frozen=True)
class Runner:
    samples: Sequence[Sample]
    threads: int | None = None

    def executor(self, graph: Graph) -> Executor:
        """Random ops give pinned noise, so that the difference between two graphs is their loss alone."""
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        options = SessionOptions(threads=self.threads or min(cores, _MAX_THREADS))
        return Executor(noise.pin(graph), backends.create(options))

    def stream(self, graph: Graph, tensors: Sequence[Value], doing: str = "") -> Iterator[list[np.ndarray]]:
        """The arrays of `tensors` for each sample."""
        executor = self.executor(Graph.positional(graph.inputs, tensors))
        for sample in counted(self.samples, doing):
            yield run(executor, sample)


def run(executor: Executor, sample: Sample) -> list[np.ndarray]:
    try:
        return executor.run(sample.read())
    except ShapeError as error:
        raise UsageError(f"the model cannot run on {sample.origin}: {error}") from None


def specialized(graph: Graph, sample: Sample) -> dict[Value, Value]:
    """What each value of `graph` becomes for the shapes of `sample`, which tells its size."""
    mapping = {x: Value(Type.of(array)) for x, array in zip(graph.inputs, sample.read(), strict=True)}
    replay(graph.nodes, mapping)
    return mapping
