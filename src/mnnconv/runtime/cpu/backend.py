"""From a static graph to a program: one C call over one arena."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from mnnconv.ir import BOOL, U8, Graph, Node, ShapeError, Value, ops
from mnnconv.kernels import _cpu
from mnnconv.memory import allocate
from mnnconv.runtime.backend import Routine, Timing, flops
from mnnconv.runtime.cpu import int8, ranking, registry
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.elementwise import narrow, widen
from mnnconv.runtime.cpu.flow import Flow
from mnnconv.runtime.cpu.machine import Machine, usable_cores
from mnnconv.runtime.cpu.memory import Arenas, Prepared
from mnnconv.runtime.cpu.script import Script
from mnnconv.runtime.planning.tensor import Tensor
from mnnconv.runtime.planning.views import relaid

_log = logging.getLogger(__name__)


class CpuBackend:
    """The plans of one model. They share its threads, its packed weights and its arena."""

    name = "cpu"

    def __init__(self, threads: int = 1, isa: str | None = None) -> None:
        if threads > 1 and threads > (cores := usable_cores()):
            _log.warning("using %d of the %d threads asked for, as this process may use no more cores", cores, threads)
            threads = cores
        self.machine = Machine.detect(threads, isa)
        self.pool = _cpu.Pool(threads)
        self.arenas = Arenas()
        self._prepared: Prepared = WeakKeyDictionary()

    def supports(self, node: Node) -> bool:
        return registry.supports(node)

    def routine(self, node: Node) -> Routine | None:
        if not isinstance(node.op, ops.NonMaxSuppression):
            return None
        return Routine("suppress", self.name, partial(ranking.suppress, self.machine, self._run_once))

    def compile(self, graph: Graph) -> CpuProgram:
        graph = int8.in_bytes(graph, self.machine)
        flow = Flow(graph, self.machine)
        steps = flow.steps(registry.step_from)
        b = Builder(flow, self.machine, self._prepared)
        for slot, x in enumerate(graph.inputs, 1):
            _bind_input(b, x, slot)
        spans = [_Span((), "from bool", len(b.commands))]
        for step in steps:
            spans.append(_Span(step.nodes, step.emit(b), len(b.commands)))
        for slot, y in enumerate(graph.results, 1 + len(graph.inputs)):
            _bind_output(b, y, slot)
        spans.append(_Span((), "copy to the outputs", len(b.commands)))
        b.run_setup(self._run_once)
        return CpuProgram(self, b, graph, spans)

    def _run_once(self, script: Script) -> None:
        calls, size = script.link()
        _cpu.Commands(calls).run(self.pool, [allocate(size)])


def _bind_input(b: Builder, x: Value, slot: int) -> None:
    tensor = Tensor.empty(x.type.sizes, itemsize=x.dtype.itemsize)
    tensor.buffer.slot = slot
    b[x] = widen(b, tensor, U8) if x.dtype == BOOL else tensor


def _bind_output(b: Builder, y: Value, slot: int) -> None:
    """A result that fills its buffer in row-major order is computed straight into the output array."""
    tensor = narrow(b, b[y]) if y.dtype == BOOL else b[y]
    buffer = tensor.buffer
    if buffer.origin or not (buffer.temporary and tensor.contiguous and buffer.size == tensor.size * tensor.itemsize):
        tensor = relaid(b, tensor)
    tensor.buffer.slot = slot


class _Span(NamedTuple):
    """A step's nodes, how it runs, and where its commands end."""

    nodes: Sequence[Node]
    description: str
    end: int


class CpuProgram:
    def __init__(self, backend: CpuBackend, script: Script, graph: Graph, spans: list[_Span]) -> None:
        calls, self.arena_size = script.link()
        self._commands = _cpu.Commands(calls)
        self._pool, self._arenas = backend.pool, backend.arenas
        self._inputs = [(x.type.sizes, x.dtype, True) for x in graph.inputs]
        self._outputs = [(y.type.sizes, y.dtype) for y in graph.results]
        self._spans = spans

    def run(self, inputs: Sequence[np.ndarray], timings: list[Timing] | None = None) -> list[np.ndarray]:
        if [(x.shape, x.dtype, x.flags.c_contiguous) for x in inputs] != self._inputs:
            raise ShapeError("the inputs are not those that the program was compiled for")
        outputs = [np.empty(*output) for output in self._outputs]
        seconds = None if timings is None else np.zeros(self._spans[-1].end)
        arena = self._arenas.take(self.arena_size)
        failed = self._commands.run(self._pool, [arena, *inputs, *outputs], seconds)
        self._arenas.give_back(arena)
        if failed is not None:
            node = next(span for span in self._spans if span.end > failed).nodes[0]
            raise ShapeError(f"node {node.name!r}: an index is out of range for {node.inputs[0].type}")
        if timings is not None and seconds is not None:
            timings += self._timings(seconds)
        return outputs

    def _timings(self, seconds: np.ndarray) -> list[Timing]:
        """Steps that only make views are left out."""
        timings, start = [], 0
        for span in self._spans:
            if span.end > start:
                nodes = span.nodes
                name, op = (nodes[0].name, type(nodes[0].op).__name__) if nodes else ("", "Copy")
                shape = nodes[-1].types[0].sizes if nodes else ()
                time = float(seconds[start : span.end].sum())
                timings.append(Timing(name, op, span.description, "cpu", shape, sum(map(flops, nodes)), time))
            start = span.end
        return timings
