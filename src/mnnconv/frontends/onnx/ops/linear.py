"""Matrix products."""

from __future__ import annotations

import functools

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.onnx.ops.table import translates
from mnnconv.frontends.recipes import matrices
from mnnconv.frontends.recipes.axes import known_size
from mnnconv.frontends.recipes.einsum import einsum
from mnnconv.ir import F32, Value, build, ops
from mnnconv.ir.types import require

# The expansion of a determinant of this size has about a thousand products.
MAX_DETERMINANT = 8


matmul = translates("MatMul")(matrices.matmul)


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
    opset: int = 1,
) -> Value:
    require(
        b.rank == 2 and (a.rank == 2 or (a.rank and opset >= 29)), f"Gemm takes matrices, not {a.type} and {b.type}"
    )
    if a.dtype == F32 and a.rank > 1:
        y = ops.MatMul(bool(transA), bool(transB))(a, b)
    else:
        y = matmul(transposed(a) if transA else a, transposed(b) if transB else b)
    y = scaled(y, alpha)
    return (y if c is None or beta == 0 else y + scaled(c, beta).astype(y.dtype)).astype(a.dtype)


def transposed(x: Value) -> Value:
    return x.transpose((*range(x.rank - 2), -1, -2)) if x.rank > 1 else x


def scaled(x: Value, factor: float) -> Value:
    return x if factor == 1 else x.astype(F32) * factor


@translates("Einsum")
def einsum_(*operands: Value, equation: str) -> Value:
    return einsum(equation, operands)


@translates("Det")
def determinant(x: Value) -> Value:
    """Laplace's expansion, with each minor computed once."""
    size = known_size(x, -1, "the size of the matrices")
    require(x.shape[-2] in (None, size), "the matrices must be square")
    if size > MAX_DETERMINANT:
        raise UnsupportedError(f"matrices larger than {MAX_DETERMINANT} by {MAX_DETERMINANT} are not supported")
    cells = [[build.take(build.take(x, row, -2), column, -1) for column in range(size)] for row in range(size)]

    @functools.cache
    def minor(columns: tuple[int, ...]) -> Value:
        row = cells[size - len(columns)]
        if len(columns) == 1:
            return row[columns[0]]
        terms = [row[column] * minor(columns[:i] + columns[i + 1 :]) for i, column in enumerate(columns)]
        return sum(terms[2::2], terms[0]) - sum(terms[3::2], terms[1])

    return minor(tuple(range(size)))
