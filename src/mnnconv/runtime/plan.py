"""A plan: the compiled pieces of a graph, which start one after another."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from mnnconv.errors import Problem, UnsupportedError
from mnnconv.ir import Graph, LateConst, Node, Value
from mnnconv.runtime.accelerator import QueuedProgram, is_accelerator
from mnnconv.runtime.backend import Backend, EagerBackend, Program, Timing
from mnnconv.runtime.binding import Binding
from mnnconv.runtime.host import HostProgram, read
from mnnconv.runtime.partition import Partition, Piece, assign, computed_size, computes, heavy

log = logging.getLogger(__name__)


class Fallbacks:
    """What happens when an accelerator lacks an op: an error, or one notice for each kind."""

    def __init__(self, allowed: bool = True) -> None:
        self.allowed = allowed
        self._told: set[str] = set()

    def report(self, device: Backend, nodes: Iterable[Node]) -> None:
        lacking = [(type(node.op).__name__, node.name) for node in nodes if computes(node)]
        if lacking and not self.allowed:
            reason = f"would run on the CPU rather than on {device.name}, and fallback is off"
            raise UnsupportedError(Problem(f"{op} {reason}", name) for op, name in lacking)
        if news := {op for op, _ in lacking} - self._told:
            self._told |= news
            log.warning("%s will run on the CPU rather than on %s", ", ".join(sorted(news)), device.name)


class NotResidentError(Exception):
    """An input that lies on the accelerator alone is needed on the host."""


class Runner(Protocol):
    """What a plan needs of the executor that it belongs to."""

    backends: Sequence[Backend]
    fallbacks: Fallbacks
    resident: Mapping[int, Any]

    def nested(self, graph: Graph) -> Runner:
        """An executor for a subgraph."""

    def following(self, graph: Graph, size_inputs: Collection[int]) -> Runner:
        """An executor for the part of the graph that waits for shapes."""

    def run(self, arrays: Sequence[np.ndarray], timings: list[Timing] | None = None) -> list[np.ndarray]: ...


class _Queued(NamedTuple):
    """A piece on an accelerator, with those of its values that travel. The others stay on the device."""

    program: QueuedProgram
    sent: Sequence[Value]
    fetched: Sequence[Value]


class Plan:
    """Compiled pieces, started in order. If there is a `rest`, `run` gives its inputs and it gives the outputs.

    The CPU waits for a piece on an accelerator only once it needs one of its results.
    """

    def __init__(self, parts: Partition, owner: Runner) -> None:
        self._inputs, self.pieces, self._results = parts.inputs, list(parts.pieces), parts.results
        self.rest: Runner | None = None
        # Light work on a few boxes or indices is not planned: NumPy finishes it sooner.
        if (rest := parts.rest) and (heavy(rest.graph.nodes) or not owner.fallbacks.allowed):
            self.rest, self._results = owner.following(rest.graph, _size_inputs(rest)), rest.reads
        elif rest:
            self.pieces.append(rest)
        self._programs = self._compile_all(owner)
        fresh = {y for piece in self.pieces if piece.backend for y in piece.makes}
        self._borrowed = [i for i, y in enumerate(self._results) if y not in fresh or y in self._results[:i]]
        needed = [*self._results, *(x for piece in self.pieces for x in piece.reads)]
        self._late = [x for x in needed if isinstance(x, LateConst)]
        self._late_arrays: dict[Value, np.ndarray] = {}

    def bind(self, binding: Binding) -> None:
        """Give the symbolic sizes their values for the runs that follow."""
        self._late_arrays = {x: binding(x.contents) for x in self._late}
        for program in self._programs:
            (program.program if isinstance(program, _Queued) else program).bind(binding)

    def run(self, inputs: Sequence[np.ndarray], timings: list[Timing] | None) -> list[np.ndarray]:
        arrays = dict(zip(self._inputs, inputs, strict=True)) | self._late_arrays
        running: list[_Queued] = []
        for piece, program in zip(self.pieces, self._programs, strict=True):
            if isinstance(program, _Queued):
                program.program.start([arrays[x] for x in program.sent], timings)
                running.append(program)
                continue
            while running and any(x not in arrays for x in piece.reads):
                _collect(running.pop(0), arrays)
            arguments = [np.asarray(array, order="C") for array in read(piece.reads, arrays)]
            arrays.update(zip(piece.makes, program.run(arguments, timings), strict=True))
        for program in running:
            _collect(program, arrays)
        results = read(self._results, arrays)
        if self.rest is None:
            for i in self._borrowed:
                results[i] = np.array(results[i], order="C")
        return results

    def _compile_all(self, owner: Runner) -> list[Program | _Queued]:
        device = owner.backends[0] if owner.backends else None
        if not is_accelerator(device):
            return [_compile(piece, owner) for piece in self.pieces]
        on_cpu = [piece for piece in self.pieces if piece.backend is not device]
        wanted = {*self._results, *(x for piece in on_cpu for x in piece.reads)}
        places: dict[Value, Any] = {self._inputs[i]: place for i, place in owner.resident.items()}
        if not wanted.isdisjoint(places):
            raise NotResidentError
        nodes = [node for piece in on_cpu for node in piece.graph.nodes]
        owner.fallbacks.report(device, [node for node in nodes if assign(node, [device]) is None])

        def queue(piece: Piece) -> _Queued:
            held = {i: places[x] for i, x in enumerate(piece.reads) if x in places}
            fetched = [i for i, y in enumerate(piece.makes) if y in wanted]
            program = device.compile_queued(piece.graph, held, fetched)
            sent = [x for x in piece.reads if x not in places]
            places.update(zip(piece.makes, program.places, strict=True))
            return _Queued(program, sent, [piece.makes[i] for i in fetched])

        return [queue(piece) if piece.backend is device else _compile(piece, owner) for piece in self.pieces]


def _size_inputs(rest: Piece) -> list[int]:
    targets = set(map(computed_size, rest.graph.nodes))
    pairs = enumerate(zip(rest.reads, rest.graph.inputs, strict=True))
    return [i for i, (x, own) in pairs if own in targets or (isinstance(x, LateConst) and x.elements is not None)]


def _compile(piece: Piece, owner: Runner) -> Program:
    if piece.backend:
        return piece.backend.compile(piece.graph)
    executors = {graph: owner.nested(graph) for node in piece.graph.nodes for graph in node.op.subgraphs}
    eager = next((backend for backend in owner.backends if isinstance(backend, EagerBackend)), None)
    return HostProgram(piece.graph, lambda graph, arrays, timings: executors[graph].run(arrays, timings), eager)


def _collect(queued: _Queued, arrays: dict[Value, np.ndarray]) -> None:
    arrays.update(zip(queued.fetched, queued.program.finish(), strict=True))
