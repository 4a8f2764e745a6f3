"""State between runs: inputs that a session feeds from the outputs of the run before.

Where the output is the input with more entries appended, as in a cache of keys and values, the state is a buffer with
room to spare. A run is given the buffer and its valid length, and writes only the new entries. On an accelerator the
buffers stay in its memory.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from mnnconv.errors import UsageError, suggestion
from mnnconv.ir import I32, Graph, Node, ShapeError, Type, Value, constant, named, ops, replay
from mnnconv.ir.states import initial_name
from mnnconv.ir.types import show, with_dim
from mnnconv.runtime.accelerator import is_accelerator
from mnnconv.runtime.backend import Timing
from mnnconv.runtime.executor import Executor
from mnnconv.runtime.feeds import arrange
from mnnconv.runtime.plan import NotResidentError
from mnnconv.runtime.planning.append import Append, BufferFullError
from mnnconv.runtime.resident import ResidentBuffers

MIN_CAPACITY = 200


@dataclass(frozen=True)
class _Link:
    """An input and the output that feeds it. `axis` is the one that the output extends, if it only does that."""

    input: Value
    output: str
    axis: int | None
    #: The value that the file gives it for the first run, if it gives one.
    start: np.ndarray | None

    def initial(self) -> np.ndarray:
        """`start`, or zeros. A size that the model leaves open is then 0 along `axis`, and otherwise 1."""
        if self.start is not None:
            return self.start
        shape = [1 if n is None else n for n in self.input.shape]
        if self.axis is not None:
            shape[self.axis] = 0
        return np.zeros(shape, self.input.dtype)


@dataclass(frozen=True)
class _Stored:
    """An array. If it has an `axis`, only the first `length` entries along that are valid."""

    array: np.ndarray
    axis: int | None = None
    length: int = 0

    @property
    def valid(self) -> np.ndarray:
        return self.array if self.axis is None else self.array[*(slice(None),) * self.axis, : self.length]

    def with_room(self, added: int) -> _Stored:
        """If `added` more entries do not fit, a copy with the room doubled until they do."""
        if self.axis is None or self.length + added < self.array.shape[self.axis]:
            return self
        capacity = MIN_CAPACITY << ((self.length + added) // MIN_CAPACITY).bit_length()
        shape = Type(self.array.dtype, with_dim(self.array.shape, self.axis, capacity)).sizes
        larger = replace(self, array=np.zeros(shape, self.array.dtype))
        larger.valid[...] = self.valid
        return larger


class State:
    """Runs a graph whose inputs in `links` come from the outputs that they are mapped to. Not thread-safe."""

    def __init__(self, graph: Graph, links: Mapping[str, str], executor_for: Callable[..., Executor]) -> None:
        self._links = {name: _link(graph, name, output) for name, output in links.items()}
        if len(set(links.values())) < len(links):
            raise UsageError("state: each output can feed only one input")
        self._graph, self._executor_for = graph, executor_for
        self.inputs = [x for x in graph.inputs if x.name not in links]
        self.outputs = {name: y for name, y in graph.outputs.items() if name not in links.values()}
        self._grow_in_place([link for link in self._links.values() if link.axis is not None])
        self.reset()

    def _grow_in_place(self, links: list[_Link]) -> None:
        inputs = self._graph.inputs
        lengths = range(len(inputs), len(inputs) + len(links))
        executor_for = partial(self._executor_for, _appending(self._graph, links), size_inputs=lengths)
        self._growing, executor = links, executor_for()
        self._executor: Executor | ResidentBuffers = executor
        if links and executor.backends and is_accelerator(device := executor.backends[0]):
            self._executor = ResidentBuffers(device, executor_for, [inputs.index(link.input) for link in links])

    def reset(self) -> None:
        self._stored = {name: self._store(link, link.initial()) for name, link in self._links.items()}

    def arrays(self) -> dict[str, np.ndarray]:
        self._write_back()
        return {name: stored.valid.copy() for name, stored in self._stored.items()}

    def arranged(self, feeds: Mapping[str, ArrayLike]) -> dict[str, np.ndarray]:
        """Checked arrays for the other inputs, and for each input of the state that `feeds` sets."""
        setting = [link.input for name, link in self._links.items() if isinstance(feeds, Mapping) and name in feeds]
        inputs = [*self.inputs, *setting]
        return {x.name: array for x, array in zip(inputs, arrange(inputs, feeds), strict=True)}

    def run(self, given: Mapping[str, np.ndarray], timings: list[Timing] | None = None) -> dict[str, np.ndarray]:
        """The other outputs. A run that is timed, or that fails, leaves the state as it was."""
        stored = self._stored | {
            name: self._store(link, given[name]) for name, link in self._links.items() if name in given
        }
        while True:
            arrays = [stored[x.name].array if x.name in stored else given[x.name] for x in self._graph.inputs]
            lengths = [np.array(stored[link.input.name].length, I32) for link in self._growing]
            try:
                results = dict(zip(self._graph.outputs, self._executor.run([*arrays, *lengths], timings), strict=True))
                break
            except NotResidentError:  # the buffers would have to travel, and the valid entries alone are fewer
                kept = self.arrays()
                self._grow_in_place([])
                self._stored = {name: _Stored(array) for name, array in kept.items()}
                return self.run(given, timings)
            except BufferFullError as full:
                self._write_back()
                stored = {name: state.with_room(full.added) for name, state in stored.items()}
                if timings:
                    timings.clear()
        following = {
            name: self._next(link, stored[name], results.pop(link.output)) for name, link in self._links.items()
        }
        if timings is None:
            self._stored = following
        return results

    def _write_back(self) -> None:
        if isinstance(self._executor, ResidentBuffers):
            self._executor.write_back()

    def _store(self, link: _Link, array: np.ndarray) -> _Stored:
        """A copy that the session owns."""
        if link.axis is None or not self._growing:
            return _Stored(array.copy())
        return _Stored(array, link.axis, array.shape[link.axis]).with_room(0)

    @staticmethod
    def _next(link: _Link, stored: _Stored, result: np.ndarray) -> _Stored:
        """`result` is the new length of a buffer, or else the new state."""
        if stored.axis is not None:
            return _Stored(stored.array, stored.axis, int(result))
        if not link.input.type.admits(result.shape):
            raise ShapeError(f"output {link.output!r} is {show(result.shape)}, so it cannot feed {link.input.name!r}")
        return _Stored(result)


def _link(graph: Graph, name: str, output: str) -> _Link:
    inputs = {x.name: x for x in graph.inputs}
    for side, wanted, known in ("input", name, inputs), ("output", output, graph.outputs):
        if wanted not in known:
            raise UsageError(f"state: the model has no {side} {wanted!r}{suggestion(str(wanted), known)}")
    x, y = inputs[name], graph.outputs[output]
    sizes_fit = x.rank == y.rank and all(
        None in pair or pair[0] == pair[1] for pair in zip(x.shape, y.shape, strict=True)
    )
    if x.dtype != y.dtype or not sizes_fit:
        raise UsageError(f"state: output {output!r} is {y.type}, so it cannot feed input {name!r}, which is {x.type}")
    start = constant(graph.outputs[initial_name(name)]) if initial_name(name) in graph.outputs else None
    if isinstance(y.op, ops.Concat) and len(y.inputs) == 2 and y.inputs[0] is x and x.shape[y.op.axis] is None:
        return _Link(x, output, y.op.axis, start)
    return _Link(x, output, None, start)


def _appending(graph: Graph, links: list[_Link]) -> Graph:
    """The graph with a buffer for each link's input and the new length for its output. The lengths are extra inputs."""
    if not links:
        return graph
    buffers = {link.input: Value(link.input.type, link.input.name) for link in links}
    lengths = {link.input: Value(Type(I32, ()), f"{link.input.name} length") for link in links}
    by_concat: dict[Node | None, _Link] = {graph.outputs[link.output].node: link for link in links}
    mapping = {link.input: buffers[link.input].slice(link.axis or 0, 0, lengths[link.input]) for link in links}
    new_lengths = {}
    for node in graph.nodes:
        if not (link := by_concat.get(node)):
            replay([node], mapping)
            continue
        x, new = node.inputs
        with named(node.name):
            appended = Append(link.axis or 0).apply(buffers[x], lengths[x], mapping.get(new, new))
        mapping[node.output], new_lengths[link.output] = appended
    outputs = {name: mapping.get(y, y) for name, y in graph.outputs.items()} | new_lengths
    return Graph([*(buffers.get(x, x) for x in graph.inputs), *lengths.values()], outputs)
