"""Running a large model a part at a time, to bound memory.

An executor holds its weights twice more: expanded to floats, and laid out for its kernels. So the graph is cut into
stages with few weights each, and a stage is run on several samples and dropped before the next is planned.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby, islice

import numpy as np

from mnnconv.ir import Graph, Node, Type, Value, constant, replay, specialize
from mnnconv.runtime.executor import Executor

Arrays = list[np.ndarray]
MakeExecutor = Callable[[Graph], Executor]

_WEIGHTS_IN_A_STAGE = 1 << 23
# The tensors between two stages are held for this many samples.
_SAMPLES_AT_ONCE = 10


def run_in_stages(graph: Graph, samples: Iterable[Arrays], make_executor: MakeExecutor) -> Iterator[Arrays]:
    """The results for each list of inputs."""
    if len(_stages(graph)) <= 1:
        yield from map(make_executor(graph).run, samples)
        return
    for static, batch in _batches(graph, samples):
        found = {(number, index): array for number, index, array in _run_batch(static, batch, make_executor)}
        for number in range(len(batch)):
            yield [found.pop((number, index)) for index in range(len(graph.results))]


def watch_in_stages(
    graph: Graph, samples: Iterable[Arrays], make_executor: MakeExecutor
) -> Iterator[tuple[int, np.ndarray]]:
    """Each result's index and its array for each sample, as soon as it is made, so that they need not all be held."""
    if len(_stages(graph)) <= 1:
        yield from chain.from_iterable(map(enumerate, run_in_stages(graph, samples, make_executor)))
        return
    for static, batch in _batches(graph, samples):
        yield from ((index, array) for _, index, array in _run_batch(static, batch, make_executor))


def _batches(graph: Graph, samples: Iterable[Arrays]) -> Iterator[tuple[Graph, list[Arrays]]]:
    """With its shapes known, a graph's shape arithmetic folds, and only tensors of data pass from stage to stage."""
    for types, alike in groupby(samples, lambda arrays: list(map(Type.of, arrays))):
        static = specialize(graph, types)
        while batch := list(islice(alike, _SAMPLES_AT_ONCE)):
            yield static, batch


def _stages(graph: Graph) -> list[list[Node]]:
    stages: list[list[Node]] = []
    weights = 0
    for node in graph.nodes:
        if all(x.fixed for x in node.inputs):
            continue
        size = sum(x.type.size or 0 for x in node.inputs if x.fixed)
        if not stages or (size and weights + size > _WEIGHTS_IN_A_STAGE):
            stages.append([])
            weights = 0
        stages[-1].append(node)
        weights += size
    return stages


def _run_batch(
    graph: Graph, batch: Sequence[Arrays], make_executor: MakeExecutor
) -> Iterator[tuple[int, int, np.ndarray]]:
    """The number of a sample, the index of a result, and its array."""
    stages, results = _stages(graph), list(enumerate(graph.results))
    last_read = {x: i for i, nodes in enumerate(stages) for node in nodes for x in node.inputs}
    tensors = [dict(zip(graph.inputs, arrays, strict=True)) for arrays in batch]
    for number, known in enumerate(tensors):
        yield from ((number, index, np.asarray(constant(y))) for index, y in results if y.fixed)
        yield from ((number, index, known[y]) for index, y in results if y in known)
    wanted = set(graph.results)
    for i, nodes in enumerate(stages):
        reads = list(dict.fromkeys(x for node in nodes for x in node.inputs if x in tensors[0]))
        makes = [y for node in nodes for y in node.outputs if y in wanted or last_read.get(y, i) > i]
        mapping = {x: Value(x.type) for x in reads}
        replay(nodes, mapping)
        executor = make_executor(Graph.positional([mapping[x] for x in reads], [mapping[y] for y in makes]))
        for number, known in enumerate(tensors):
            made = dict(zip(makes, executor.run([known[x] for x in reads]), strict=True))
            yield from ((number, index, made[y]) for index, y in results if y in made and not y.fixed)
            tensors[number] = {x: array for x, array in (known | made).items() if last_read.get(x, i) > i}
        del executor
