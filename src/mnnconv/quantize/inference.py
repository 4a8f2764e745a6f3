"""Running graphs over the samples, each core on a sample of its own."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np

from mnnconv import progress
from mnnconv.data.samples import Sample
from mnnconv.errors import UsageError
from mnnconv.ir import Graph, ShapeError, Type, Value, noise, replay
from mnnconv.parallel import ordered_map
from mnnconv.runtime import backends
from mnnconv.runtime.cpu.machine import usable_cores
from mnnconv.runtime.executor import Executor
from mnnconv.runtime.options import SessionOptions

T = TypeVar("T")
R = TypeVar("R")

_MAX_THREADS = 8
# Each worker plans the graph and holds its weights and results. It needs this many runs to be worth the planning, and
# all workers together hold this many numbers at most. Cores that get no worker share the kernels of the others.
_RUNS_OF_A_WORKER, _ELEMENTS_OF_ALL_WORKERS = 8, 1 << 28


def counted(items: Sequence[T], doing: str, costs: Sequence[int] | None = None) -> Iterator[T]:
    """`items`, with a message on the time left now and then. `costs` are in proportion to their times."""
    costs = costs or [1] * len(items)
    report, done, total = progress.reporter(), 0, sum(costs)
    for item, cost in zip(items, costs, strict=True):
        if doing:
            report(doing, done, total)
        yield item
        done += cost


@dataclass(frozen=True)
class Runner:
    samples: Sequence[Sample]
    threads: int | None = None

    @property
    def cores(self) -> int:
        return self.threads or min(usable_cores(), _MAX_THREADS)

    def executor(self, graph: Graph) -> Executor:
        """Random ops give pinned noise, so that the difference between two graphs is their loss alone."""
        return Executor(noise.pin(graph), backends.create(SessionOptions(threads=self.cores)))

    def each(self, function: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """`function` of each item, on all cores."""
        return list(ordered_map(function, items, self.cores))

    def stream(self, graph: Graph, tensors: Sequence[Value], doing: str = "") -> Iterator[list[np.ndarray]]:
        """The arrays of `tensors` for each sample."""
        return self.summaries(graph, tensors, lambda _, arrays: arrays, doing)

    def summaries(
        self, graph: Graph, tensors: Sequence[Value], summarize: Callable[[int, list[np.ndarray]], R], doing: str = ""
    ) -> Iterator[R]:
        """`summarize` of each sample's number and its arrays of `tensors`, in order. It is called on all cores."""
        if not self.samples:
            return iter(())

        def work(executor: Executor, number: int) -> R:
            return summarize(number, run(executor, self.samples[number]))

        watching = Graph.positional(graph.inputs, tensors)
        elements = 0
        if self._workers(len(self.samples), 0) > 1:
            elements = _elements(watching, specialized(watching, self.samples[0]))
        return self._run(watching, work, counted(range(len(self.samples)), doing), len(self.samples), elements)

    def results(self, graph: Graph, inputs: Sequence[Sequence[np.ndarray]]) -> list[list[np.ndarray]]:
        """The outputs for each list of arrays, all of which are in memory."""
        return list(self._run(graph, Executor.run, inputs, len(inputs), _elements(graph, {})))

    def _workers(self, runs: int, elements: int) -> int:
        return max(min(self.cores, runs // _RUNS_OF_A_WORKER, _ELEMENTS_OF_ALL_WORKERS // max(elements, 1)), 1)

    def _run(
        self, graph: Graph, work: Callable[[Executor, T], R], items: Iterable[T], runs: int, elements: int
    ) -> Iterator[R]:
        workers, own = self._workers(runs, elements), threading.local()
        share = replace(self, threads=self.cores // workers)

        def work_on(item: T) -> R:
            if not hasattr(own, "executor"):
                own.executor = share.executor(graph)
            return work(own.executor, item)

        return ordered_map(work_on, items, workers)


def _elements(graph: Graph, static: dict[Value, Value]) -> int:
    """Of the constants and the results."""
    constants = {x for node in graph.all_nodes() for x in node.inputs if x.fixed}
    return sum(static.get(x, x).type.size or 0 for x in (*constants, *graph.results))


def run(executor: Executor, sample: Sample) -> list[np.ndarray]:
    with _naming(sample):
        return executor.run(sample.read())


def specialized(graph: Graph, sample: Sample) -> dict[Value, Value]:
    """What each value of `graph` becomes for the shapes of `sample`, which tells its size."""
    mapping = {x: Value(Type.of(array)) for x, array in zip(graph.inputs, sample.read(), strict=True)}
    with _naming(sample):
        replay(graph.nodes, mapping)
    return mapping


@contextmanager
def _naming(sample: Sample) -> Iterator[None]:
    try:
        yield
    except ShapeError as error:
        raise UsageError(f"the model cannot run on {sample.origin}: {error}") from None
