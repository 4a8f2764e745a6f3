"""Compiles a graph into a program that runs in one C call over one arena."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from functools import partial

import numpy as np

from mnnconv.ir import Graph, Node, ShapeError, ops
from mnnconv.kernels import _cpu
from mnnconv.memory import allocate
from mnnconv.runtime.backend import EagerKernel, Timing
from mnnconv.runtime.binding import STATIC, Binding, Shapes, has_symbols
from mnnconv.runtime.cpu import int8, ranking
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.dataflow import Dataflow
from mnnconv.runtime.cpu.machine import Machine, usable_cores
from mnnconv.runtime.cpu.memory import Arenas
from mnnconv.runtime.cpu.registry import REGISTRY
from mnnconv.runtime.cpu.script import Script
from mnnconv.runtime.planning.compiler import Span, emit_graph, index_error
from mnnconv.runtime.planning.weights import WeightCache

_log = logging.getLogger(__name__)


class CpuBackend:
    """The plans of one model. They share its threads, its packed weights and its arena.

    `fixed_shapes` says that the model leaves no size open, so that the weights can be packed for one plan alone.
    """

    name = "cpu"

    def __init__(
        self, threads: int = 1, isa: str | None = None, half: bool = False, fixed_shapes: bool = False
    ) -> None:
        if threads > 1 and threads > (cores := usable_cores()):
            _log.warning("using %d of the %d threads asked for, as this process may use no more cores", cores, threads)
            threads = cores
        self.machine = Machine.detect(threads, isa, half)
        self.fixed_shapes = fixed_shapes
        self.pool = _cpu.Pool(threads)
        self.arenas = Arenas()
        self._weights: WeightCache[np.ndarray] = WeightCache()

    def supports(self, node: Node) -> bool:
        return REGISTRY.supports(node)

    def eager_kernel(self, node: Node) -> EagerKernel | None:
        if not isinstance(node.op, ops.NonMaxSuppression):
            return None
        return EagerKernel("suppress", self.name, partial(ranking.suppress, self.machine, self._run_once))

    def compile(self, graph: Graph) -> CpuProgram:
        script, spans = self.script_for(graph, self.machine)
        return CpuProgram(self, script, graph, spans)

    def script_for(self, graph: Graph, target: Machine) -> tuple[Script, list[Span]]:
        """The commands of a run on `target`, with their weights prepared here. A backend serves only one target."""
        flow = Dataflow(int8.in_bytes(graph, target), target)
        b = Builder(flow, target, self.machine, self._weights, self.fixed_shapes)
        spans = emit_graph(flow, REGISTRY, b)
        b.run_setup(self._run_once)
        return b, spans

    def _run_once(self, script: Script) -> None:
        linked = script.link()
        _cpu.Commands(linked.calls).run(self.pool, [allocate(linked.arena_size)])


class CpuProgram:
    def __init__(self, backend: CpuBackend, script: Script, graph: Graph, spans: list[Span]) -> None:
        self._linked = script.link(1 + len(graph.inputs) + len(graph.results))
        self._commands = _cpu.Commands(self._linked.calls)
        self._linked.calls.clear()
        self._command_count = len(script.commands)
        self._pool, self._arenas = backend.pool, backend.arenas
        self._spans = spans
        self._input_shapes, self._output_shapes = (
            Shapes([x.shape for x in graph.inputs]),
            Shapes([y.shape for y in graph.results]),
        )
        self._input_layouts = [(x.dtype, True) for x in graph.inputs]
        self._output_dtypes = [y.dtype for y in graph.results]
        if not has_symbols(graph):
            self._resolve(STATIC)

    def bind(self, binding: Binding) -> None:
        self._commands.bind(binding.registers)
        self._resolve(binding)

    def _resolve(self, binding: Binding) -> None:
        self._binding = binding
        self.arena_size: int = binding(self._linked.arena_size)
        self._tables = [binding(table) for table in self._linked.tables]
        self._inputs = list(zip(binding.shapes(self._input_shapes), self._input_layouts, strict=True))
        self._outputs = list(zip(binding.shapes(self._output_shapes), self._output_dtypes, strict=True))

    def run(self, inputs: Sequence[np.ndarray], timings: list[Timing] | None = None) -> list[np.ndarray]:
        if [(x.shape, (x.dtype, x.flags.c_contiguous)) for x in inputs] != self._inputs:
            raise ShapeError("the inputs are not those that the program was compiled for")
        outputs = [np.empty(*output) for output in self._outputs]
        seconds = None if timings is None else np.zeros(self._command_count)
        arena = self._arenas.take(self.arena_size)
        failed = self._commands.run(self._pool, [arena, *inputs, *outputs, *self._tables], seconds)
        self._arenas.give_back(arena)
        if failed is not None:
            raise index_error(self._binding.node(next(span for span in self._spans if span.end > failed).nodes[0]))
        if timings is not None and seconds is not None:
            for span in self._spans:
                timings.append(span.timing("cpu", float(seconds[span.start : span.end].sum()), self._binding))
        return outputs
