"""Which ops of a file stock MNN would run on a backend, and which it would send back to the CPU."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from mnnconv.inspection.backends import COPY, LOOP, Backend, Use
from mnnconv.inspection.files import graphs
from mnnconv.ir import F32, Graph, Type
from mnnconv.schema import tables as t
from mnnconv.schema.session_api import READ_ONLY_SHAPES


@dataclass(frozen=True)
class Fallback:
    name: str
    op: str
    reason: str
    #: The backend takes the op and then cannot build it, so the model does not run at all.
    fatal: bool = False


@dataclass(frozen=True)
class Placement:
    backend: str
    #: The ops that run each time. Constants and arithmetic on shapes are computed ahead, and do not count.
    ops: int
    #: Those of them that only move data.
    copies: int
    fallbacks: tuple[Fallback, ...]
    #: The tensors that are copied between the device and the CPU, apart from the model's inputs and outputs.
    handovers: int

    @property
    def fails(self) -> bool:
        return any(fallback.fatal for fallback in self.fallbacks)


def place(net: t.Net, graph: Graph, backend: Backend) -> Placement:
    """`graph` is the meaning of `net`, and tells the types of its tensors. An op in a subgraph counts once."""
    values = (x for node in graph.all_nodes() for x in (*node.inputs, *node.outputs))
    types = {x.name: x.type for x in values if x.name}
    fallbacks: list[Fallback] = []
    ops = copies = handovers = 0
    for part in graphs(net):
        on_cpu: dict[int, bool] = {}
        crossing: set[int] = set()
        for use in _running(part, types):
            fallback = _fallback(use, backend)
            cpu = fallback is not None
            crossing.update(index for index in use.op.inputIndexes if on_cpu.get(index, cpu) != cpu)
            on_cpu.update(dict.fromkeys(use.op.outputIndexes, cpu))
            fallbacks += [fallback] if fallback else []
            ops += 1
            copies += COPY in backend.kernels_for(use)
        handovers += len(crossing)
    return Placement(backend.title, ops, copies, tuple(fallbacks), handovers)


def _running(part: t.SubGraphProto, types: Mapping[str, Type]) -> Iterator[Use]:
    """The ops that depend on the values of an input. A branch or a loop only calls subgraphs, and is none of them.

    A tensor that the graph does not name, such as a change of layout, has the type of its op's first input.
    """
    known: dict[int, Type] = {}
    varying = set(part.inputs)
    for op in part.nodes:
        use = Use(op, [known.get(index, Type(F32, ())) for index in op.inputIndexes])
        known.update((index, types.get(part.tensors[index], use.first)) for index in op.outputIndexes)
        if op.type == "Input" or (op.type not in READ_ONLY_SHAPES and not varying.isdisjoint(op.inputIndexes)):
            varying.update(op.outputIndexes)
            if op.type != "Input" and not isinstance(op.main, t.IfParam | t.WhileParam):
                yield use


def _fallback(use: Use, backend: Backend) -> Fallback | None:
    name, kernels = use.op.name or "", backend.kernels_for(use)
    if missing := [kernel for kernel in kernels if kernel not in backend.kernels]:
        kernel = next(filter(backend.fails_on, missing), missing[0])
        if kernel.startswith(use.op.type):
            return Fallback(name, kernel, "no kernel", backend.fails_on(kernel))
        reason = f"no kernel for the {'loop' if kernel == LOOP else kernel} that it becomes"
        return Fallback(name, use.op.type, reason, backend.fails_on(kernel))
    if limit := next(filter(None, (limit(use) for limit in backend.limits)), None):
        return Fallback(name, kernels[0] if kernels[0].startswith(use.op.type) else use.op.type, f"not with {limit}")
    return None
