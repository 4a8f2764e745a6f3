"""Running a graph, with the plans that its input shapes need.

A plan with symbolic sizes serves all shapes that pass its guards. The first shapes get a static plan instead if that
may be faster, as many models only ever meet one shape.
"""

from __future__ import annotations

import logging
from collections import Counter, deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mnnconv import passes
from mnnconv.ir import Graph, Type, Value, inline
from mnnconv.ir.late import computes_from_sizes
from mnnconv.ir.packed import unpack_weights
from mnnconv.ir.tape import Opcode, Tape, tape_of
from mnnconv.ir.value import from_sizes
from mnnconv.memory import collector_paused
from mnnconv.runtime.accelerator import is_accelerator
from mnnconv.runtime.backend import Backend, Timing
from mnnconv.runtime.binding import Binder, InputSizes
from mnnconv.runtime.partition import expand_composites, partition, partition_symbolic
from mnnconv.runtime.plan import Fallbacks, Plan

log = logging.getLogger(__name__)

#: How many static plans are kept, and how many symbolic ones.
MAX_PLANS = 16


@dataclass(eq=False)
class _SymbolicPlan:
    plan: Plan
    binder: Binder
    bound_to: InputSizes | None = None
    last_use: int = 0

    def bind(self, sizes: InputSizes) -> bool:
        """Whether the plan serves these sizes. If so, it is now ready to run on them."""
        if sizes != self.bound_to:
            if not (binding := self.binder.bind(sizes)):
                return False
            self.bound_to = None  # in case binding is interrupted
            self.plan.bind(binding)
            self.bound_to = sizes
        return True


class Executor:
    """Nodes run on the first of `backends` that supports them, and through NumPy if none does. Not thread-safe.

    Only the first may be an accelerator. `size_inputs` are the inputs whose elements are sizes, so that a plan
    depends on their values. `resident` has the places of the inputs that lie on the accelerator already.
    """

    def __init__(
        self,
        graph: Graph,
        backends: Sequence[Backend],
        fallbacks: Fallbacks | None = None,
        size_inputs: Collection[int] = (),
        resident: Mapping[int, Any] | None = None,
    ) -> None:
        self.graph = unpack_weights(graph)
        if backends:
            self.graph = passes.merge_branches(self.graph)
        self.backends = backends
        self.fallbacks = fallbacks or Fallbacks()
        self.resident = resident or {}
        self.plans_made = 0
        self._size_inputs = size_inputs
        self.binds_late = bool(backends)
        self._static: dict[InputSizes, Plan] = {}
        self._symbolic: list[_SymbolicPlan] = []
        self._planned_for: deque[InputSizes] = deque(maxlen=MAX_PLANS)
        self._uses = 0
        self._shapes_vary = bool(resident)  # those are caches, which grow

    def nested(self, graph: Graph) -> Executor:
        return Executor(graph, self.backends, self.fallbacks)

    def following(self, graph: Graph, size_inputs: Collection[int]) -> Executor:
        executor = Executor(graph, self.backends, self.fallbacks, size_inputs)
        executor._shapes_vary = True  # they depend on values, so another is to be expected
        return executor

    def run(self, arrays: Sequence[np.ndarray], timings: list[Timing] | None = None) -> list[np.ndarray]:
        """The outputs, each of which owns its memory."""
        results = list(arrays)
        executor: object = self
        while isinstance(executor, Executor):
            plan = executor.plan(executor._sizes_of(results))
            results, executor = plan.run(results, timings), plan.rest
        return results

    def _sizes_of(self, arrays: Sequence[np.ndarray]) -> list[tuple[int, ...]]:
        sizes = [array.shape for array in arrays]
        for i in self._size_inputs:
            sizes[i] = tuple(arrays[i].ravel().tolist())
        return sizes

    def plan(self, shapes: Sequence[tuple[int, ...]]) -> Plan:
        """A plan that is ready to run on inputs of these shapes."""
        sizes = tuple(shapes)
        if plan := self._kept(sizes):
            return plan
        self._planned_for.append(sizes)
        with collector_paused(), np.errstate(all="ignore"):
            symbolic = self.binds_late and (self._shapes_vary or not self._gains_from_static())
            plan = self._plan_symbolic(sizes) if symbolic else None
            plan = plan or self._plan_static(sizes)
        self.plans_made += 1
        self._shapes_vary = True
        return plan

    def _gains_from_static(self) -> bool:
        """A static plan folds what is computed from sizes alone, and on an accelerator it needs no spare memory."""
        if all(x.type.static for x in self.graph.inputs) or is_accelerator(self.backends[0]):
            return True
        return computes_from_sizes(self.graph, [self.graph.inputs[i] for i in self._size_inputs])

    def _kept(self, sizes: InputSizes) -> Plan | None:
        """Older plans are tried first, so that the same shapes keep getting the same plan, and the same rounding."""
        if plan := self._static.pop(sizes, None):
            self._static[sizes] = plan  # a dict keeps its order, so the first is the least recently used
            return plan
        for candidate in self._symbolic:
            if candidate.bind(sizes):
                self._uses += 1
                candidate.last_use = self._uses
                return candidate.plan
        return None

    def _plan_static(self, sizes: InputSizes) -> Plan:
        graph = passes.tidy(self._specialized(sizes), recognise=bool(self.backends))
        plan = self._static[sizes] = Plan(partition(graph, self.backends), self)
        if len(self._static) > MAX_PLANS:
            del self._static[next(iter(self._static))]
        return plan

    def _plan_symbolic(self, sizes: InputSizes) -> Plan | None:
        """None if no size is worth a symbol, or if the graph does something with a size that a symbol cannot do."""
        tape = Tape()
        symbols = self._symbols(tape, sizes)
        if not tape_of(symbols):
            return None
        try:
            plan = Plan(partition_symbolic(self._specialized(symbols), self.backends), self)
            made = _SymbolicPlan(plan, Binder(tape))
        except (TypeError, OverflowError) as error:
            log.debug("planning each shape by itself, as symbolic planning failed: %s", error)
            self.binds_late = False
            return None
        if len(self._symbolic) == MAX_PLANS:
            self._symbolic.remove(min(self._symbolic, key=lambda kept: kept.last_use))
        self._symbolic.append(made)
        return self._kept(sizes)

    def _symbols(self, tape: Tape, sizes: InputSizes) -> InputSizes:
        """A symbol for each size that the graph leaves open, unless it is 0 or 1, for which plans differ anyway.

        Sizes of different inputs that have been equal in all planned shapes share one, such as the lengths of tokens
        and of their mask. Those of one input do not, as a square picture is often followed by others.
        """
        shared: dict[tuple[tuple[int, ...], int], int] = {}
        symbols = []
        for i, (x, given) in enumerate(zip(self.graph.inputs, sizes, strict=True)):
            declared, row, met = x.items if i in self._size_inputs else x.shape, [], Counter[tuple[int, ...]]()
            for axis, n in enumerate(given):
                actual = tape.input(i, axis, n)
                if declared[axis] is None and n > 1:
                    history = tuple(planned[i][axis] for planned in self._planned_for)
                    met[history] += 1
                    n = shared.setdefault((history, met[history]), actual)
                row.append(n)
                if n is not actual:
                    tape.guard(Opcode.EQUAL, actual, n)
            symbols.append(tuple(row))
        return tuple(symbols)

    def _specialized(self, sizes: InputSizes) -> Graph:
        """The graph for these sizes, with its shape arithmetic folded away."""
        graph = self.graph
        if self._size_inputs or not all(x.type.static for x in graph.inputs) or sizes != _shapes(graph):
            inputs, arguments = [], []
            for i, (x, given) in enumerate(zip(graph.inputs, sizes, strict=True)):
                holds_sizes = i in self._size_inputs
                inputs.append(Value(x.type if holds_sizes else Type(x.dtype, given), x.name))
                arguments.append(from_sizes(given, x.type) if holds_sizes else inputs[-1])
            graph = Graph(inputs, dict(zip(graph.outputs, inline(graph, arguments), strict=True)))
        return expand_composites(graph, self.backends)


def _shapes(graph: Graph) -> InputSizes:
    return tuple(x.type.sizes for x in graph.inputs)
