"""A layer norm ahead of a product, which applies it as it reads its rows. That saves a launch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mnnconv.ir import F32, Node, ops
from mnnconv.ir.symbolic import hint
from mnnconv.runtime.gpu import norms, reduction, tiles, vec4
from mnnconv.runtime.gpu.builder import Builder
from mnnconv.runtime.gpu.script import Script
from mnnconv.runtime.planning.view import View

# Each work-group along the columns repeats the norm, which costs more than a launch beyond so many multiplications.
# Fewer rows than MIN_ROWS need a tile that stages nothing.
MAX_WORK, MIN_ROWS = 1 << 29, 8


def with_norm(b: Builder, norm: Node, columns: int, emit: Callable[[Script, View, dict[str, Any]], str]) -> str:
    """Emit a product over the result of `norm`. `emit` gets its rows and its `PROLOGUE_PARAMETERS`."""
    op, (x, *affine), names = norm.op, (b[value] for value in norm.inputs), {}
    assert isinstance(op, ops.LayerNorm)
    if not _may_join(b, x, columns):
        first = norms.layer_norm(norm, b)
        return f"{first}, then {emit(b, b[norm.output], {})}"
    table = vec4.stacked(b, affine) if affine else View.of(np.repeat(np.array([1, 0], F32), x.shape[-1]))
    settings: dict[str, Any] = {"rms": op.rms, "epsilon": op.epsilon}

    def emit_way(script: Script, way: str) -> None:
        if way == "within":
            names[way] = "layer norm within " + emit(script, x, {"ahead": table, **settings})
            return
        rows = View.empty(x.shape, None, x.dtype)
        reduction.over_rows(script, "standardize", x, rows, affine=table, **settings)
        names[way] = f"layer norm, then {emit(script, rows, {})}"

    return names[b.choose(f"layer norm {x.shape} {columns}", ["within", "apart"], emit_way)]


def _may_join(b: Builder, x: View, columns: int) -> bool:
    """Rows that have yet to be computed are left to the norm's own kernel, which does that on the way."""
    length = int(x.shape[-1])
    readable = x.pitch and vec4.aligned(x) and x.dtype == b.context.float_dtype and length % 4 == 0
    pays = hint(x.size) >= MIN_ROWS * length and hint(x.size * columns) <= MAX_WORK
    return bool(readable and pays and tiles.staging(b.context.device) and not b.formula_of(x))
