"""Products and parts of matrices."""

from __future__ import annotations

from mnnconv.ir import F32, Value, build, ops
from mnnconv.ir.types import require


def matmul(a: Value, b: Value) -> Value:
    """NumPy's `matmul`."""
    require(a.rank and b.rank, "a matrix product takes no scalar")
    if b.rank == 1:
        return matmul(a, b.unsqueeze(1)).squeeze(-1)
    if a.rank == 1:
        return matmul(a.unsqueeze(0), b).squeeze(-2)
    if a.dtype != F32:
        # Summed as integers, since float32 is exact only up to 2**24.
        return build.reduce("sum", a.unsqueeze(-1) * b.unsqueeze(-3), [-2])
    return ops.MatMul()(a, b)


def diagonals(x: Value) -> Value:
    """For the matrices in the last two axes, each cell's column less its row."""
    return build.arange(x.dim(-1)) - build.arange(x.dim(-2)).unsqueeze(1)
