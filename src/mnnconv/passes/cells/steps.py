"""Replaces each spelled-out cell by the native op over one time step."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import numpy as np

from mnnconv.ir import F32, Const, Graph, Node, Value, build, named, ops, replay, sizes
from mnnconv.passes.cells.patterns import TANH, Cell, match_cell

_ZERO = np.zeros((), F32)


def replace_cells(graph: Graph) -> Graph:
    if not any(node.op == TANH for node in graph.all_nodes()):
        return graph
    # An LSTM is made where its `c` was, as that comes before its `h` and needs the same inputs.
    cells = {cell.results[-1].node: cell for node in graph.nodes if (cell := match_cell(node.output))}
    matrices = _Matrices()
    mapping: dict[Value, Value] = {}
    for node in graph.nodes:
        with named(node.name):
            if cell := cells.get(node):
                record_replacements(mapping, cell.results, _step(cell, mapping, matrices))
            elif (op := node.op.map_subgraphs(replace_cells)) is not node.op:
                record_replacements(mapping, node.outputs, op.apply(*(mapping.get(x, x) for x in node.inputs)))
            elif node.output not in mapping:
                replay([node], mapping)
    return Graph(graph.inputs, {name: mapping.get(y, y) for name, y in graph.outputs.items()}) if mapping else graph


def record_replacements(mapping: dict[Value, Value], old: Sequence[Value], new: Sequence[Value]) -> None:
    for before, after in zip(old, new, strict=True):
        mapping[before] = after
        after.name = after.name or before.name


def initial_state(state: Value, x: Value, width: int) -> Value:
    """`state` as [1, batch, width] for the sequence `x`."""
    if state.rank != 2 or state.shape[1] != width or (state.shape[0] == 1 and x.shape[1] != 1):
        state = ops.Broadcast()(state, build.vector(x.dim(1), width))
    return state.unsqueeze(0)


def broadcast_batches(node: Node) -> Sequence[Value] | None:
    """A spelled-out cell broadcasts a batch of one, and the native op does not: expand batches that may differ."""
    op = node.op
    if not isinstance(op, ops.Recurrent):
        return None
    x, parameters, states = node.inputs[0], node.inputs[1 : -op.states], node.inputs[-op.states :]
    others = [state for state in states if sizes.dims(state)[1] != sizes.dims(x)[1]]
    if not others:
        return None
    for state in others:
        x = _with_batch_of(state, x)
    return op.apply(x, *parameters, *(_with_batch_of(x, state) for state in states))


def _with_batch_of(other: Value, x: Value) -> Value:
    return ops.Broadcast()(x, build.vector(1, other.dim(1), 1))


def _step(cell: Cell, mapping: dict[Value, Value], matrices: _Matrices) -> list[Value]:
    width = len(cell.gates[0].bias)
    x = build.concat([mapping.get(source, source) for source in cell.sources], 1).unsqueeze(0)
    w, r = matrices.of(cell, cell.sources), matrices.of(cell, [cell.h])
    biases = [np.concatenate([gate.bias for gate in cell.gates])[None]]
    if cell.negate_first:
        biases[0][:, :width] *= -1
    if cell.recurrent_bias is not None:
        biases.append(np.concatenate([np.zeros(2 * width), cell.recurrent_bias])[None])
    states = [cell.h or Const(_ZERO), *([cell.c] if cell.c else [])]
    initial = [initial_state(mapping.get(state, state), x, width) for state in states]
    _, *finals = cell.op.apply(x, w, r, *biases, *initial)
    return [state.squeeze(0) for state in finals]


class _Matrices:
    """Joins the gates' weights, once for all the steps that share them."""

    def __init__(self) -> None:
        # The blocks are kept too, so that no other array can get the addresses that serve as keys.
        self.joined: dict[Hashable, tuple[Const, object]] = {}

    def of(self, cell: Cell, sources: Sequence[Value | None]) -> Const:
        width = len(cell.gates[0].bias)
        columns = {x: (x.shape[1] or 0) if x else width for x in sources}
        blank = {x: np.broadcast_to(_ZERO, (width, columns[x])) for x in sources}
        blocks = [[gate.terms.get(x, blank[x]) if x else blank[x] for x in sources] for gate in cell.gates]
        key = cell.negate_first, *((b.ctypes.data, b.shape, b.strides) for row in blocks for b in row)
        if key not in self.joined:
            matrix = np.block(blocks)
            if cell.negate_first:
                matrix[:width] *= -1
            self.joined[key] = Const(matrix[None]), blocks
        return self.joined[key][0]
