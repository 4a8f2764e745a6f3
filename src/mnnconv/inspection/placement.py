"""Which ops of a file stock MNN would send from a backend back to the CPU, and which it would get wrong there."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from mnnconv import schema
from mnnconv.inspection.backends import COPIES, LOOP, Backend
from mnnconv.inspection.file_ops import FileOp, run_time_ops
from mnnconv.inspection.files import graphs
from mnnconv.ir import Value
from mnnconv.schema import tables as t
from mnnconv.schema.raising import output_indexes, tensor_types


@dataclass(frozen=True)
class Fallback:
    name: str
    op: str
    reason: str
    #: Neither the backend nor the CPU builds the op, so the model does not run at all.
    fatal: bool = False

    @property
    def verdict(self) -> str:
        return "cannot be built" if self.fatal else "on the CPU"


@dataclass(frozen=True)
class WrongOp:
    """An op that the backend accepts and computes wrongly."""

    name: str
    op: str
    reason: str
    #: False if that depends on the values of an input, or on a size that is unknown.
    certain: bool

    @property
    def verdict(self) -> str:
        return "wrong" if self.certain else "may be wrong"


@dataclass(frozen=True)
class Placement:
    backend: str
    #: Whether we have run files on this backend, and not only read its source.
    tested: bool
    #: The ops that run each time. Constants and arithmetic on shapes are computed ahead, and do not count.
    ops: int
    #: Those of them that only move data.
    copies: int
    fallbacks: tuple[Fallback, ...]
    #: The tensors that are copied between the device and the CPU, apart from the model's inputs and outputs.
    handovers: int
    wrong: tuple[WrongOp, ...]

    @property
    def fails(self) -> bool:
        return any(fallback.fatal for fallback in self.fallbacks)


def place(path: Path, inputs: Sequence[Value], backends: Sequence[Backend]) -> list[Placement]:
    """`inputs` are those of the file, with all the sizes that are known. An op in a subgraph counts once."""
    net = schema.load(path)
    _declare_shapes(net, inputs)
    types = tensor_types(net)
    main, *subgraphs = graphs(net)
    main.outputs = output_indexes(net)
    by_graph = [list(run_time_ops(graph, types.get(graph.name or "", {}), subgraphs)) for graph in (main, *subgraphs)]
    return [_place(by_graph, backend) for backend in backends]


def _declare_shapes(net: t.Net, inputs: Sequence[Value]) -> None:
    dims = {x.name: tuple(-1 if size is None else size for size in x.shape) for x in inputs}
    for op in net.oplists:
        if isinstance(op.main, t.Input):
            op.main.dims = dims.get(net.tensorName[op.outputIndexes[0]], op.main.dims)


def _place(by_graph: Sequence[Sequence[FileOp]], backend: Backend) -> Placement:
    fallbacks: list[Fallback] = []
    wrong: list[WrongOp] = []
    count = copies = handovers = 0
    for file_ops in by_graph:
        on_cpu: dict[int, bool] = {}
        crossing: set[int] = set()
        for file_op in file_ops:
            op = file_op.op
            if isinstance(op.main, t.IfParam | t.WhileParam):  # they only call subgraphs
                wrong += _wrong(file_op, backend, on_device=True)
                continue
            fallback = _fallback(file_op, backend)
            if fallback:
                fallbacks.append(fallback)
            wrong += _wrong(file_op, backend, on_device=not fallback)
            is_on_cpu = fallback is not None
            crossing.update(index for index in op.inputIndexes if on_cpu.get(index, is_on_cpu) != is_on_cpu)
            on_cpu.update(dict.fromkeys(op.outputIndexes, is_on_cpu))
            count += 1
            if op.type in COPIES:
                copies += 1
        handovers += len(crossing)
    return Placement(backend.title, backend.tested, count, copies, tuple(fallbacks), handovers, tuple(wrong))


def _wrong(op: FileOp, backend: Backend, *, on_device: bool) -> list[WrongOp]:
    faults = [*backend.faults, *backend.early_faults] if on_device else backend.early_faults
    findings = filter(None, (fault(op) for fault in faults))
    return [WrongOp(op.op.name or "", op.kernel, *finding) for finding in findings]


def _fallback(op: FileOp, backend: Backend) -> Fallback | None:
    name = op.op.name or ""
    if missing := [kernel for kernel in backend.kernels_for(op) if kernel not in backend.kernels]:
        kernel = next(filter(backend.fails_on, missing), missing[0])
        reason = f"no kernel for the {'loop' if kernel == LOOP else kernel} that it becomes"
        return Fallback(name, op.kernel, "no kernel" if kernel == op.kernel else reason, backend.fails_on(kernel))
    if limit := next(filter(None, (limit(op) for limit in backend.limits)), None):
        return Fallback(name, op.kernel, f"not with {limit}")
    return None
