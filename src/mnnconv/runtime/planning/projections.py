"""Layers that read the same input, such as attention's Q, K and V projections, merged into one product.

Their weights lie side by side, and each layer's result is a slice of the whole.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeVar

from mnnconv.ir import Const, Node, ops
from mnnconv.runtime.planning.dataflow import Dataflow
from mnnconv.runtime.planning.fusion import fuse_product
from mnnconv.runtime.planning.layout import Copier, ViewTable
from mnnconv.runtime.planning.view import View

Flow = TypeVar("Flow", bound=Dataflow)


def _is_plain_dense(flow: Dataflow, node: Node) -> bool:
    return isinstance(node.op, ops.Dense) and not fuse_product(flow, node).stages


def siblings(flow: Flow, node: Node, merges: Callable[[Flow, Node], bool] = _is_plain_dense) -> list[Node]:
    """The readers of the input of `node` that have constant weights and that `merges` accepts.

    By default those are dense layers with no epilogue.
    """
    readers = flow.readers[node.inputs[0]]
    if len(readers) < 2:
        return []
    free = (other for other in readers if other not in flow.taken)
    return [other for other in free if all(isinstance(x, Const) for x in other.inputs[1:]) and merges(flow, other)]


def join(script: Copier, parts: Sequence[View], whole: View, axis: int) -> None:
    """Copy `parts` into `whole`, one after the other along `axis`."""
    for part, place in zip(parts, whole.sections(axis, [part.shape[axis] for part in parts]), strict=True):
        script.copy(part, place)


def bind_results(b: ViewTable, nodes: Sequence[Node], y: View, axis: int = -1) -> None:
    for node, part in zip(nodes, y.sections(axis, [node.types[0].sizes[axis] for node in nodes]), strict=True):
        b[node.output] = part
