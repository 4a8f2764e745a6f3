"""softmax(q @ k * scale + mask) @ v as one kernel."""

from __future__ import annotations

import math
from functools import partial

from mnnconv.ir import Node
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.flow import Flow, Step
from mnnconv.runtime.cpu.loops import nest
from mnnconv.runtime.cpu.script import FUNCTION_COST
from mnnconv.runtime.planning import attention
from mnnconv.runtime.planning.tensor import merge_axes
from mnnconv.runtime.planning.views import adjacent, factor

BLOCK_ROWS = 48


def match(flow: Flow, node: Node) -> Step | None:
    found = attention.match(flow, node)
    return Step(found.nodes, partial(_emit, found)) if found else None


def _emit(found: attention.Attention, b: Builder) -> str:
    *batch, queries, keys = found.scores.types[0].sizes
    q, k, v = adjacent(b, factor(b, found.scores, 0)), factor(b, found.scores, 1), factor(b, found.weighting, 1)
    q, k, v = (x.broadcast((*batch, *x.shape[-2:])) for x in (q, k, v))
    mask = None
    if found.mask:
        mask = b[found.mask]
        mask = adjacent(b, mask.broadcast((*mask.shape[:-1], keys))).broadcast((*batch, queries, keys))
    # With the heads inside the queries, the usual transpose and reshape that follow are free.
    order = (*range(q.rank - 3), q.rank - 2, q.rank - 3, q.rank - 1) if q.rank > 3 else None
    y = b.dense_output(found.weighting.output, order)

    views = {"q": q, "k": k, "v": v, "y": y, **({"mask": mask} if mask else {})}
    loops = merge_axes(batch, *(x.strides[:-2] for x in views.values()))
    loop_nest, strides, entries = nest(loops, *(f"{name}_strides" for name in views))
    depth, width, padded = q.shape[-1], v.shape[-1], b.machine.padded
    blocks = math.ceil(queries / BLOCK_ROWS)
    b.call(
        "attention",
        entries * blocks,
        entries * queries * b.machine.vectors(keys) * (depth + width + FUNCTION_COST),
        scratch=4 * ((depth + BLOCK_ROWS) * padded(keys) + keys * padded(width) + BLOCK_ROWS),
        queries=queries,
        keys=keys,
        depth=depth,
        width=width,
        blocks=blocks,
        scale=found.scale,
        zero_nans=found.zero_nans,
        k_column=k.strides[-1],
        v_column=v.strides[-1],
        batch=loop_nest,
        **views,
        **{f"{name}_row": x.strides[-2] for name, x in views.items()},
        **strides,
    )
    return "attention"
