"""The one plan of a project, for a processor that need not be this one."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from mnnconv.errors import UnsupportedError, UsageError
from mnnconv.ir import I64, Graph, ShapeError, Type
from mnnconv.ir.symbolic import round_up
from mnnconv.kernels import calls
from mnnconv.memory import ALIGNMENT, collector_paused
from mnnconv.runtime.backends import with_usable_weights
from mnnconv.runtime.cpu import CpuBackend, Machine, half_format, instruction_sets
from mnnconv.runtime.planning.compiler import Span
from mnnconv.runtime.standalone.encoding import Regions, encode
from mnnconv.runtime.standalone.graphs import for_kernels
from mnnconv.runtime.standalone.target import FEATURES, NATIVE, Target

# Code reaches its constants by 32-bit offsets, and the rest of the app needs some of that range too.
MAX_WEIGHT_BYTES = 2_000_000_000


class Tensor(NamedTuple):
    name: str
    type: Type

    @property
    def dtype(self) -> np.dtype:
        return self.type.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.type.sizes

    @property
    def elements(self) -> int:
        return self.type.size or 0

    @property
    def bytes(self) -> int:
        return self.elements * self.dtype.itemsize


@dataclass(frozen=True)
class Plan:
    """A run's buffers are the arena, the inputs, the outputs and then the weights.

    The kernels see an int64 tensor as a copy in int32, which lies in the arena at its `narrow_offsets`.
    """

    isa: str
    machine: Machine
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    kernels: Sequence[calls.Kernel]
    commands: Sequence[np.ndarray]  # encoded, with their places in `kernels`
    spans: Sequence[Span]
    weights: Sequence[bytes | memoryview]  # the parts of one buffer
    arena_size: int
    narrow_offsets: Sequence[int]  # for each input, and then each output

    @property
    def weight_size(self) -> int:
        return sum(map(len, self.weights))


class _Weights:
    """Arrays side by side in the order of use, so that prefetching runs on into the next."""

    def __init__(self, buffer: int) -> None:
        self.parts: list[bytes | memoryview] = []
        self._buffer, self._regions, self._starts = buffer, Regions(), [0]

    def locate(self, target: np.ndarray | int, offset: int) -> tuple[int, int]:
        if isinstance(target, int):
            return target, offset
        number, first = self._regions.locate(target)
        if number == len(self._starts) - 1:
            contents = self._regions.contents[number]
            padding = bytes(-len(contents) % ALIGNMENT)
            self.parts += contents, padding
            self._starts.append(self._starts[-1] + len(contents) + len(padding))
        return self._buffer, self._starts[number] + first + offset


@collector_paused()
def make_plan(graph: Graph, target: Target) -> Plan:
    """The inputs of `graph` have fixed shapes."""
    isa, machine = _machine(target)
    host = CpuBackend(isa=instruction_sets()[0], fixed_shapes=True)
    try:
        with np.errstate(all="ignore"):
            planned = for_kernels(with_usable_weights(graph, target.session), host)
            script, spans = host.script_for(planned, machine)
    except ShapeError as error:
        raise UsageError(f"the model cannot run at these shapes: {error}") from None
    inputs = [Tensor(x.name, x.type) for x in graph.inputs]
    declared = zip(graph.outputs.items(), planned.results, strict=True)
    outputs = [Tensor(name, Type(y.dtype, result.shape)) for (name, y), result in declared]

    linked, weights = script.link(), _Weights(1 + len(inputs) + len(outputs))
    kernels = list(dict.fromkeys(call.kernel for call in linked.calls))
    commands = [encode(call, kernels.index(call.kernel), weights.locate) for call in linked.calls]
    copies = (round_up(x.bytes // 2, ALIGNMENT) if x.dtype == I64 else 0 for x in (*inputs, *outputs))
    *offsets, arena_size = accumulate(copies, initial=linked.arena_size)
    plan = Plan(isa, machine, inputs, outputs, kernels, commands, spans, weights.parts, arena_size, offsets)
    if plan.weight_size > MAX_WEIGHT_BYTES:
        raise UnsupportedError(
            f"the packed weights take {plan.weight_size / 1e9:.1f} GB, and a program can hold "
            f"{MAX_WEIGHT_BYTES / 1e9:.0f} GB; quantize the model, or use --precision half"
        )
    return plan


def _machine(target: Target) -> tuple[str, Machine]:
    threads, half = target.session.threads, target.session.precision == "half"
    if target.isa != NATIVE:
        if half and f"half_{calls.isa_of('float', target.isa)}" not in FEATURES:
            raise UsageError(f"{target.isa} has no half precision; that takes one of the avx512 or neon sets")
        return target.isa, Machine.typical(target.isa, threads, half)
    if half and not half_format():
        raise UsageError("this processor has no half precision; name one that has with --isa, such as neon or avx512")
    return calls.chosen_isa("int8"), Machine.detect(threads, half=half)
