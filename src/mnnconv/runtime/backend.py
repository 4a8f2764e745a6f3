"""What a backend gives the planner: it says which nodes it can run, and compiles static graphs of them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from mnnconv.ir import Graph, Node, ops
from mnnconv.runtime.binding import Binding
from mnnconv.runtime.block_dense import BlockDense


@dataclass(frozen=True)
class Timing:
    """One step of a profiled run. A fused step has the name of its main node and the FLOPs of all."""

    name: str
    op: str
    kernel: str  # how it ran, such as "winograd 4x4 + add + relu"
    backend: str
    shape: tuple[int, ...]
    flops: int
    seconds: float


class Program(Protocol):
    def run(self, inputs: Sequence[np.ndarray], timings: list[Timing] | None = None) -> list[np.ndarray]:
        """Inputs are C-contiguous and of the graph's types; outputs are fresh arrays. Never called concurrently.

        With `timings`, it times each step and appends it there.
        """

    def bind(self, binding: Binding) -> None:
        """Give the graph's symbolic sizes their values for the runs that follow."""


class Backend(Protocol):
    name: str

    def supports(self, node: Node) -> bool:
        """Every input and output of `node` has a static, non-empty shape. A symbolic size counts as static."""

    def compile(self, graph: Graph) -> Program:
        """`graph` is static and holds supported nodes only. If it has symbolic sizes, bind the program before a run.

        A constant is the same `Const` object in every graph planned from one model, so work on it can be cached.
        """


class EagerKernel(NamedTuple):
    """A kernel that needs no plan: it computes a node's one result from arrays of any shape that the op admits."""

    kernel: str
    backend: str
    compute: Callable[..., np.ndarray]


@runtime_checkable
class EagerBackend(Protocol):
    """A backend with kernels that replace NumPy for some ops whose output shapes depend on the data."""

    def eager_kernel(self, node: Node) -> EagerKernel | None: ...


def flops(node: Node) -> int:
    """The floating-point operations of a static node by the direct method; a multiply-add counts two."""
    inputs, output = [x.type.size or 0 for x in node.inputs], node.types[0].size or 0
    match node.op:
        case ops.Conv() | ops.Dense():
            return 2 * output * math.prod(node.inputs[1].type.sizes[1:])
        case BlockDense(panels):
            return 2 * output * panels.depth
        case ops.ConvTranspose():
            return 2 * inputs[0] * math.prod(node.inputs[1].type.sizes[1:])
        case ops.MatMul(transpose_a=transposed):
            return 2 * output * (node.inputs[0].shape[-2 if transposed else -1] or 0)
        case ops.Attention():
            (*_, keys, depth), width = node.inputs[1].type.sizes, node.types[0].sizes[-1]
            scores = output // width * keys if width else 0
            return scores * (2 * depth + 2 * width + 1)
        case ops.Rotary():
            return 3 * output
        case ops.Recurrent():
            return 2 * inputs[0] // (node.inputs[1].shape[2] or 1) * (inputs[1] + inputs[2])
        case ops.Pool(window=window):
            return output * math.prod(window)
        case ops.Reduce() | ops.Softmax() | ops.LayerNorm() | ops.GroupNorm() | ops.PerChannel():
            return inputs[0]
    return output if node.op.elementwise else 0
