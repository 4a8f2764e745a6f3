"""Running a graph: a plan for each set of input shapes, made on first use and kept."""

from __future__ import annotations

import logging
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from mnnconv import passes
from mnnconv.errors import Problem, UnsupportedError
from mnnconv.ir import Graph, Node, Type, Value, specialize
from mnnconv.ir.packed import unpack_weights
from mnnconv.memory import collector_paused
from mnnconv.runtime.accelerator import Accelerator, QueuedProgram
from mnnconv.runtime.backend import Backend, EagerBackend, Program, Timing
from mnnconv.runtime.host import HostProgram, read
from mnnconv.runtime.partition import Piece, assign, computes, expand_composites, heavy, partition

log = logging.getLogger(__name__)

MAX_PLANS = 16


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


class Executor:
    """Nodes run on the first of `backends` that supports them, and through NumPy if none does. Not thread-safe.

    Only the first may be an accelerator.
    """

    def __init__(self, graph: Graph, backends: Sequence[Backend], fallbacks: Fallbacks | None = None) -> None:
        self.graph = unpack_weights(graph)
        self.backends = backends
        self._fallbacks = fallbacks or Fallbacks()
        self._plans: dict[tuple[tuple[int, ...], ...], Plan] = {}

    def plan(self, shapes: Sequence[tuple[int, ...]]) -> Plan:
        key = tuple(shapes)
        if (plan := self._plans.pop(key, None)) is None:
            with collector_paused(), np.errstate(all="ignore"):
                plan = Plan(self._specialized(key), self.backends, self._fallbacks)
        self._plans[key] = plan  # a dict keeps its order, so the first is the least recently used
        if len(self._plans) > MAX_PLANS:
            del self._plans[next(iter(self._plans))]
        return plan

    def run(self, arrays: Sequence[np.ndarray], timings: list[Timing] | None = None) -> list[np.ndarray]:
        """The outputs, each of which owns its memory."""
        rest: Executor | None = self
        results = list(arrays)
        while rest is not None:
            plan = rest.plan([array.shape for array in results])
            results, rest = plan.run(results, timings), plan.rest
        return results

    def _specialized(self, shapes: Sequence[tuple[int, ...]]) -> Graph:
        graph = self.graph
        types = [Type(x.dtype, shape) for x, shape in zip(graph.inputs, shapes, strict=True)]
        if types != [x.type for x in graph.inputs]:
            graph = specialize(graph, types)
        return passes.tidy(expand_composites(graph, self.backends), recognise=bool(self.backends))


class _Queued(NamedTuple):
    """A piece on an accelerator, with those of its values that travel. The others stay on the device."""

    program: QueuedProgram
    sent: Sequence[Value]
    fetched: Sequence[Value]


class Plan:
    """Compiled pieces, started in order. If there is a `rest`, `run` gives its inputs and it gives the outputs.

    The CPU waits for a piece on an accelerator only once it needs one of its results.
    """

    def __init__(self, graph: Graph, backends: Sequence[Backend], fallbacks: Fallbacks) -> None:
        self._inputs = graph.inputs
        self._backends = backends
        self._fallbacks = fallbacks
        self.pieces, rest = partition(graph, backends)
        self._results = graph.results
        self.rest: Executor | None = None
        # Light work on a few boxes or indices is not planned for each new shape: NumPy finishes it sooner.
        if rest and (heavy(rest.graph.nodes) or not fallbacks.allowed):
            self.rest, self._results = Executor(rest.graph, backends, fallbacks), rest.reads
        elif rest:
            self.pieces.append(rest)
        self._programs = self._compile_all()
        fresh = {y for piece in self.pieces if piece.backend for y in piece.makes}
        self._borrowed = [i for i, y in enumerate(self._results) if y not in fresh or y in self._results[:i]]

    def run(self, inputs: Sequence[np.ndarray], timings: list[Timing] | None) -> list[np.ndarray]:
        arrays = dict(zip(self._inputs, inputs, strict=True))
        running: list[_Queued] = []
        for piece, program in zip(self.pieces, self._programs, strict=True):
            if isinstance(program, _Queued):
                program.program.start([arrays[x] for x in program.sent], timings)
                running.append(program)
                continue
            while running and any(x not in arrays for x in piece.reads):
                _collect(running.pop(0), arrays)
            arguments = [np.asarray(arrays[x], order="C") for x in piece.reads]
            arrays.update(zip(piece.makes, program.run(arguments, timings), strict=True))
        for program in running:
            _collect(program, arrays)
        results = read(self._results, arrays)
        if self.rest is None:
            for i in self._borrowed:
                results[i] = np.array(results[i], order="C")
        return results

    def _compile_all(self) -> list[Program | _Queued]:
        device = self._backends[0] if self._backends else None
        if not isinstance(device, Accelerator):
            return [self._compile(piece) for piece in self.pieces]
        on_cpu = [piece for piece in self.pieces if piece.backend is not device]
        nodes = [node for piece in on_cpu for node in piece.graph.nodes]
        self._fallbacks.report(device, [node for node in nodes if assign(node, [device]) is None])
        wanted = {*self._results, *(x for piece in on_cpu for x in piece.reads)}
        places: dict[Value, Any] = {}

        def queue(piece: Piece) -> _Queued:
            held = {i: places[x] for i, x in enumerate(piece.reads) if x in places}
            fetched = [i for i, y in enumerate(piece.makes) if y in wanted]
            program = device.compile_queued(piece.graph, held, fetched)
            sent = [x for x in piece.reads if x not in places]
            places.update(zip(piece.makes, program.places, strict=True))
            return _Queued(program, sent, [piece.makes[i] for i in fetched])

        return [queue(piece) if piece.backend is device else self._compile(piece) for piece in self.pieces]

    def _compile(self, piece: Piece) -> Program:
        if piece.backend:
            return piece.backend.compile(piece.graph)
        subgraphs = [graph for node in piece.graph.nodes for graph in node.op.subgraphs]
        executors = {graph: Executor(graph, self._backends, self._fallbacks) for graph in subgraphs}
        eager = next((backend for backend in self._backends if isinstance(backend, EagerBackend)), None)
        return HostProgram(piece.graph, lambda graph, arrays, timings: executors[graph].run(arrays, timings), eager)


def _collect(queued: _Queued, arrays: dict[Value, np.ndarray]) -> None:
    arrays.update(zip(queued.fetched, queued.program.finish(), strict=True))
