"""Dense layers that read the same input, such as attention's Q, K and V projections, merged into one product.

Their weights lie side by side, and each layer's result is a slice of the whole.
"""

from __future__ import annotations

from collections.abc import Sequence

from mnnconv.ir import Const, Node, ops
from mnnconv.runtime.planning.dataflow import Dataflow
from mnnconv.runtime.planning.fusion import fuse_product
from mnnconv.runtime.planning.layout import Copier, ViewTable
from mnnconv.runtime.planning.view import View


def siblings(flow: Dataflow, node: Node) -> list[Node]:
    """The mergeable readers of the input of `node`: dense layers with constant weights and no epilogue."""
    readers = flow.readers[node.inputs[0]]
    if len(readers) < 2:
        return []
    return [other for other in readers if other not in flow.taken and _is_plain(flow, other)]


def _is_plain(flow: Dataflow, node: Node) -> bool:
    constant = isinstance(node.op, ops.Dense) and all(isinstance(x, Const) for x in node.inputs[1:])
    return constant and not fuse_product(flow, node).stages


def join(script: Copier, parts: Sequence[View], whole: View, axis: int) -> None:
    """Copy `parts` into `whole`, one after the other along `axis`."""
    for part, place in zip(parts, whole.sections(axis, [part.shape[axis] for part in parts]), strict=True):
        script.copy(part, place)


def bind_results(b: ViewTable, nodes: Sequence[Node], y: View) -> None:
    for node, part in zip(nodes, y.sections(-1, [node.types[0].sizes[-1] for node in nodes]), strict=True):
        b[node.output] = part
