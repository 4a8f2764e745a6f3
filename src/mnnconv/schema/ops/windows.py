"""What convolution and pooling share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mnnconv.errors import UnsupportedError
from mnnconv.ir import Dim, Dims, Value, build, ops

# Far above any real kernel, stride or pad, and low enough that nothing sized by one is huge.
MAX_WINDOW = 1 << 16


def check_window(*numbers: int) -> None:
    if numbers and not 0 <= min(numbers) <= max(numbers) <= MAX_WINDOW:
        raise UnsupportedError(f"a kernel size, stride or pad that is not between 0 and {MAX_WINDOW}")


def settled_pads(op: ops.Windowed, sizes: Dims, kernel: Sequence[int]) -> tuple[tuple[int, int], ...] | None:
    """The explicit pads, unless they depend on a size that is unknown."""
    check_window(*kernel, *op.strides, *op.dilations, *(() if isinstance(op.pads, str) else map(max, op.pads)))
    axes = zip(sizes, op.strides, op.extents(kernel), strict=True)
    if isinstance(op.pads, str) and any(n is None and stride > 1 and extent > 1 for n, stride, extent in axes):
        return None
    return op.explicit_pads([n or 1 for n in sizes], kernel)


def end_pad(size: Dim, window: int, stride: int, pads: tuple[int, int], ceil: bool) -> int:
    """The end padding with which floor mode has the windows of the op's mode."""
    before, after = pads
    if not ceil:
        return after
    end = max(after - 1, min(after + stride - 1, window - 1))
    return end if size is None else max(end - (size + before + end - window) % stride, min(after, end))


def same_pads(op: ops.Windowed, x: Value, kernel: Sequence[int]) -> list[tuple[Any, Any]]:
    """The pads of "same_upper" or "same_lower", computed during the run."""
    pads = []
    for size, stride, extent in zip(x.dims()[2:], op.strides, op.extents(kernel), strict=True):
        total = ops.Binary("max")(extent - 1 - (size - 1) % stride, 0)
        less, more = total / 2, total - total / 2
        pads.append((less, more) if op.pads == "same_upper" else (more, less))
    return pads


def padded_for_same(op: ops.Windowed, x: Value, kernel: Sequence[int]) -> Value:
    return build.pad(x, [(0, 0), (0, 0), *same_pads(op, x, kernel)])
