"""softmax(q @ k * scale + mask) @ v, as one kernel or as two products around a softmax."""

from __future__ import annotations

import math
from functools import partial

from mnnconv.ir import Node
from mnnconv.runtime.opencl import gemm, quads
from mnnconv.runtime.opencl.builder import Builder
from mnnconv.runtime.opencl.devices import Device
from mnnconv.runtime.opencl.reduction import in_precision, over_rows
from mnnconv.runtime.opencl.script import Script, divide_up, loops
from mnnconv.runtime.planning import attention
from mnnconv.runtime.planning.flow import Flow, Step
from mnnconv.runtime.planning.tensor import Tensor
from mnnconv.runtime.planning.views import factor

TEAM, BLOCK = 16, 64  # as in attention.cl
QUERIES = 16


def match(flow: Flow, node: Node) -> Step[Builder] | None:
    found = attention.match(flow, node)
    if found and math.prod(node.types[0].sizes[:-2]) <= gemm.MAX_ENTRIES:
        return Step(found.nodes, partial(_emit, found))
    return None


def _emit(found: attention.Attention, b: Builder) -> str:
    q, k, v = factor(b, found.scores, 0), factor(b, found.scores, 1), factor(b, found.weighting, 1)
    shape, result = found.scores.types[0].sizes, found.weighting.output
    mask = in_precision(b, b[found.mask]).broadcast(shape) if found.mask else None
    # With the heads inside the queries, the usual transpose and reshape that follow are free.
    if q.rank > 3 and v.shape[-1] % 4 == 0:
        y = b.dense_output(result, (*range(q.rank - 3), q.rank - 2, q.rank - 3, q.rank - 1))
    else:
        y = b.quad_output(result, q.rank - 1)

    def emit(script: Script, way: str) -> None:
        if way == "in one kernel":
            _fused(script, {"q": q, "k": k.move(-2, -1), "v": v}, mask, y, found)
            return
        scores, weights = quads.empty(shape, y.itemsize), quads.empty(shape, y.itemsize)
        gemm.multiply(script, q, k, scores)
        over_rows(script, "softmax", scores, weights, mask, factor=found.scale, zero_nans=found.zero_nans)
        gemm.multiply(script, weights, v, y)

    ways = [*["in one kernel"] * _fits(b.shop.device, q.shape[-1], v.shape[-1]), "by two products"]
    return f"attention {b.choose(f'attention {shape} {q.shape[-1]} {v.shape[-1]}', ways, emit)}"


def _fits(device: Device, depth: int, width: int) -> bool:
    local = 16 * ((QUERIES + BLOCK) * (depth // 4 | 1) + BLOCK * divide_up(width, 4)) + 20 * QUERIES * TEAM
    room = device.fast_local_memory and local <= device.local_memory and device.largest_group >= QUERIES * TEAM
    return room and depth % 4 == 0


def _fused(
    script: Script, inputs: dict[str, Tensor], mask: Tensor | None, y: Tensor, found: attention.Attention
) -> None:
    """Each of `inputs` has a row for each query or key."""
    *batch, queries, width = y.shape
    views = {name: quads.readable(script, x).broadcast((*batch, *x.shape[-2:])) for name, x in inputs.items()}
    views |= {"y": y, **({"mask": mask} if mask else {})}
    keys, depth = inputs["k"].shape[-2:]
    script.launch(
        "attention.attend",
        (divide_up(queries, QUERIES) * QUERIES * TEAM, math.prod(batch)),
        QUERIES * TEAM,
        [f"QUERIES={QUERIES}", f"DEPTH={depth // 4}", f"WIDTH={divide_up(width, 4)}"],
        queries=queries,
        keys=keys,
        factor=found.scale,
        zero_nans=found.zero_nans,
        mask_step=mask.strides[-1] if mask else 0,
        **views,
        **{f"{name}_pitch": x.strides[-2] for name, x in views.items()},
        **loops(batch, "batch", **{name: x.strides[:-2] for name, x in views.items()}),
    )
