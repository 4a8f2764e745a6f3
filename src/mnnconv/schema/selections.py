"""Which axes a selection may leave empty: a mask, a suppression, or a slice whose bounds are computed from values."""

from __future__ import annotations

from mnnconv.ir import Node, Value, ancestors, ops
from mnnconv.schema.idioms import depends_on_shapes_alone


def lacks_known_entry(x: Value, axis: int) -> bool:
    """Whether the shapes leave it open that an axis has no entries."""
    return x.shape[axis] is None and not (x.op == ops.Concat(axis) and any(part.shape[axis] for part in x.inputs))


class Selections:
    """An axis that is dynamic only through the shapes of the inputs is taken to have entries, which saves copies."""

    def __init__(self) -> None:
        self._selected: dict[Node, bool] = {}

    def may_empty(self, x: Value, *axes: int) -> bool:
        if not any(lacks_known_entry(x, axis) for axis in axes):
            return False
        for node in ancestors([x], stop=lambda value: value.node in self._selected or _passes_no_size(value)):
            self._selected[node] = _selects(node) or any(map(self._follows_selection, node.inputs))
        return self._follows_selection(x)

    def _follows_selection(self, x: Value) -> bool:
        return x.node is not None and not _passes_no_size(x) and self._selected[x.node]


def _passes_no_size(x: Value) -> bool:
    """Whether a tensor has a fixed shape and is no list of sizes."""
    return x.type.static and not (x.dtype.kind == "i" and x.rank <= 1)


def _selects(node: Node) -> bool:
    """Whether the size of its result depends on values."""
    if isinstance(node.op, ops.NonZero | ops.NonMaxSuppression | ops.Range):
        return not all(map(depends_on_shapes_alone, node.inputs))
    if isinstance(node.op, ops.Slice | ops.TopK):
        return not all(map(depends_on_shapes_alone, node.inputs[1:]))
    return isinstance(node.op, ops.Control)
