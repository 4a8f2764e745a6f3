"""Random ops. A seed is ignored: the standard names no generator, so no two runtimes agree on what it gives."""

from __future__ import annotations

from collections.abc import Sequence

from mnnconv.errors import InvalidModelError
from mnnconv.frontends.onnx.ops.table import translates
from mnnconv.frontends.onnx.tensors import dtype_of
from mnnconv.frontends.recipes import random
from mnnconv.ir import BOOL, F32, I32, Const, Value, build, ops


def _require_floats(dtype: int | None, like: Value | None = None) -> None:
    if (dtype_of(dtype) if dtype else like.dtype if like else F32) != F32:
        raise InvalidModelError("it can give only floats")


@translates("RandomUniform", ignores=["seed"])
def uniform(*, shape: Sequence[int], low: float = 0, high: float = 1, dtype: int | None = None) -> Value:
    _require_floats(dtype)
    return random.uniform(Const(list(shape)), low, high)


@translates("RandomUniformLike", ignores=["seed"])
def uniform_like(x: Value, *, low: float = 0, high: float = 1, dtype: int | None = None) -> Value:
    _require_floats(dtype, x)
    return random.uniform(ops.Shape()(x), low, high)


@translates("RandomNormal", ignores=["seed"])
def normal(*, shape: Sequence[int], mean: float = 0, scale: float = 1, dtype: int | None = None) -> Value:
    _require_floats(dtype)
    return random.normal(Const(list(shape)), mean, scale)


@translates("RandomNormalLike", ignores=["seed"])
def normal_like(x: Value, *, mean: float = 0, scale: float = 1, dtype: int | None = None) -> Value:
    _require_floats(dtype, x)
    return random.normal(ops.Shape()(x), mean, scale)


@translates("Bernoulli", ignores=["seed"])
def bernoulli(probability: Value, *, dtype: int | None = None) -> Value:
    return random.bernoulli(probability).astype(dtype_of(dtype) if dtype else F32)


@translates("Multinomial", ignores=["seed"])
def multinomial(logits: Value, *, sample_size: int = 1, dtype: int | None = None) -> Value:
    return random.categorical(ops.Softmax(1)(logits), sample_size).astype(dtype_of(dtype) if dtype else I32)


@translates("Dropout", ignores=("ratio", "seed"))
def dropout(x: Value, ratio: Value | None = None, training: Value | None = None, *, opset: int) -> tuple[Value, Value]:
    """Before opset 12 the ratio is an attribute, and the op is never active at inference."""
    if training is None or training.items == (False,):
        return x, build.full(x.dims(), 1, BOOL if opset >= 10 else x.dtype)
    return random.dropout(x, ops.Select()(training.reshape(), 0.5 if ratio is None else ratio.reshape(), 0.0))
