"""Merges GRU and LSTM cells that arrive as many small nodes.

Each cell first becomes the native op over one time step. Steps that hand their states on, in a row or round a loop,
then become one op over the sequence.
"""

from __future__ import annotations

from collections.abc import Sequence

from mnnconv.ir import Graph, ops, rewrite
from mnnconv.passes.cells import chains, loops, sequences, steps, trip_count
from mnnconv.passes.driver import Rule, report, run

_LOOPS = (trip_count.count_trips, trip_count.stack_writes, loops.loop_to_sequence)


def merge(graph: Graph, simplify: Sequence[Rule]) -> Graph:
    """`simplify` clears away the reshapes that each stage leaves between steps."""
    merged = steps.replace_cells(graph)
    had_cells = merged is not graph
    if not any(isinstance(node.op, ops.Recurrent) for node in merged.all_nodes()):
        return graph
    report("cells to steps", graph, merged)
    merged = run(merged, simplify)
    joined = chains.join_steps(merged)
    report("steps to sequences", merged, joined)
    joined = run(joined, (*simplify, *_LOOPS, sequences.join_pieces, sequences.fold_projection))
    return rewrite(joined, steps.broadcast_batches) if had_cells else joined
