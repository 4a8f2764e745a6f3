"""Matrix products, and convolutions as such."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

from mnnconv.ir import F32
from mnnconv.ir.symbolic import ceil_div, hint, round_up
from mnnconv.runtime.gpu import mma, tiles, vec4
from mnnconv.runtime.gpu.epilogue import Epilogue
from mnnconv.runtime.gpu.script import Script, loops
from mnnconv.runtime.planning.view import View

# gemm.cl finds a tap by dividing floats, and the last two dimensions of a range are short on some devices.
MAX_DEPTH, MAX_COLUMNS, MAX_ENTRIES = 1 << 21, 1 << 19, 1 << 15
# The macros of the kernels, each with the argument that calls for it.
_FEATURES = {"SEPARABLE": "taps", "PROLOGUE": "ahead", "NORMALIZED": "epsilon"}


def multiply(script: Script, x: View, w: View, y: View, post: Epilogue | None = None, **prologue: Any) -> str:
    """y = post(x @ w), where the axes before the last two broadcast. Returns how it is cut."""
    x = vec4.readable(script, x)
    x = x.broadcast((*y.shape[:-1], x.shape[-1]))
    window = {"x_spacing": (0, 0, x.strides[-2]), "x_size": (1, 1), "window": (1, 1), **prologue}
    return slide(script, x, w, y, post or Epilogue(), window)


def slide(script: Script, x: View, w: View, y: View, post: Epilogue, window: dict[str, Any]) -> str:
    """A product whose rows are windows of `x`, which is readable and starts with the batch axes of `y`.

    Vectors of the epilogue may have a row for each entry of the batch. With `taps` in `window`, it is separable,
    with `ahead` it has a prologue, and with `epsilon` that starts with a layer norm.
    """
    *batch, rows, columns = y.shape
    w = vec4.readable(script, w).broadcast((*batch, *w.shape[-2:]))
    residual = post.residual and vec4.readable(script, post.residual)
    views = {"x": x, "w": w, "y": y, "residual": residual or y}
    nest = loops(batch, "batch", **{name: view.strides[: len(batch)] for name, view in views.items()})
    reading = {"x": x, "w": w, "channels": x.shape[-1], "w_pitch": w.strides[-2], "depth": w.shape[-2], **window}
    reading |= {name: nest.pop(name) for name in ("x_strides", "w_strides")}
    writing = {"rows": rows, "columns": columns, "y": y, "y_pitch": y.strides[-2], **nest, **post.arguments(script)}
    if residual:
        writing |= {"residual": residual, "residual_pitch": residual.strides[-2]}
    if any(vector.rank > 1 for vector in post.vectors.values()):
        writing["bias_stride"] = vec4.padded(columns)
    features = tuple(name for name, key in _FEATURES.items() if key in window)
    size = tiles.Size(math.prod(batch), rows, ceil_div(columns, 4), ceil_div(w.shape[-2], 4), features)
    kernel = "separable" if size.separable else "gemm"

    def emit(target: Script, tiling: tiles.Tiling) -> None:
        tile, parts = tiling.tile, ceil_div(size.depth, tiling.part)
        if hint(parts) == 1:  # the one part grows with a symbolic depth, such as the length of a cache
            tiling, parts = tiles.Tiling(tile, round_up(size.depth, tile.turn)), 1
        down, *others = tiling.groups(size)
        sums = View.empty((parts * vec4.count(y), 4)) if parts > 1 else y
        items, defines = (down * tile.items, *others), [*tile.defines, *features]
        arguments = reading | writing | {"parts": parts, "part_vec4s": tiling.part, "y": sums}
        if isinstance(tile, mma.WarpTile):
            chunk = mma.chunk(x.shape[-1], x, w)
            arguments["x_spacing"] = [mma.pitch(stride, chunk) for stride in window["x_spacing"]]
            arguments["w_pitch"] = mma.pitch(w.strides[-2], chunk)
            target.launch("mma.gemm", items, tile.items, [*defines, f"CHUNK={chunk}"], **arguments)
        else:
            target.launch(f"gemm.{kernel}", items, tile.items, defines, **arguments)
        if parts > 1:
            count = vec4.count(y)
            target.launch("gemm.combine", (count,), target.groups[0], count=count, partial=sums, parts=parts, **writing)

    context = script.context
    problem = f"{kernel} {size.entries}x{rows}x{size.columns}x{size.depth} {window['window']} {window.get('stride')}"
    tilings = partial(tiles.tilings, context.device, size=size.at_present(), half=context.float_dtype != F32)
    tiling = script.choose(
        " ".join([problem, *features]), tilings(context.tuning), emit, spares=partial(tilings, "wide")
    )
    parts = ceil_div(hint(size.depth), tiling.part)
    units = " on matrix units" if isinstance(tiling.tile, mma.WarpTile) else " in halves" * tiling.tile.halves
    return f"{tiling.tile.rows}x{4 * tiling.tile.vec4s}{units}" + (f" in {parts} parts" if parts > 1 else "")
