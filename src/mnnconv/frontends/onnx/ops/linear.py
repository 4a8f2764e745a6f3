"""Matrix products."""

from __future__ import annotations

from mnnconv.frontends.onnx.ops.table import translates
from mnnconv.ir import F32, Value, build, ops
from mnnconv.ir.types import require


@translates("MatMul")
def matmul(a: Value, b: Value) -> Value:
    require(a.rank and b.rank, "a matrix product takes no scalar")
    if b.rank == 1:
        return matmul(a, b.unsqueeze(1)).squeeze(-1)
    if a.rank == 1:
        return matmul(a.unsqueeze(0), b).squeeze(-2)
    if a.dtype != F32:
        # Summed as integers, since float32 is exact only up to 2**24.
        return build.reduce("sum", a.unsqueeze(-1) * b.unsqueeze(-3), [-2])
    return ops.MatMul()(a, b)


@translates("Gemm")
def gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    require(a.rank == b.rank == 2, f"Gemm takes matrices, not {a.type} and {b.type}")
    if a.dtype == F32:
        y = ops.MatMul(bool(transA), bool(transB))(a, b)
    else:
        y = matmul(a.transpose((1, 0)) if transA else a, b.transpose((1, 0)) if transB else b)
    y = scaled(y, alpha)
    return (y if c is None or beta == 0 else y + scaled(c, beta).astype(y.dtype)).astype(a.dtype)


def scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else x.astype(F32) * factor
