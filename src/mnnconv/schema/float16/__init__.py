"""Forms of ops that stay right when stock computes in float16, as it does at low precision on Arm and on GPUs.

Each form means the same as its op in float32. `safe_form` gives it for the writer, and `plain_form` turns it back
into the op for the reader. A safe form is lowered like any other graph, so no rule may match its own result.
"""

from __future__ import annotations

from mnnconv.ir import F32, Value, ops
from mnnconv.schema.float16 import averages, epsilons, factors, fallback, saturation, squares
from mnnconv.schema.float16.counts import Counts
from mnnconv.schema.idioms import first_form

__all__ = ["plain_form", "safe_form"]

_SAFE_FORMS = (
    averages.staged_mean,
    averages.staged_pool,
    epsilons.surviving_epsilon,
    epsilons.exact_log_of_epsilon,
    factors.split_factor,
    factors.rescaled_weights,
    saturation.exact_reciprocal,
    saturation.finite_scores,
    squares.rescaled_root,
    squares.rescaled_lrn,
)
_plain = first_form(
    {
        averages.plain_mean: ops.Reduce,
        averages.plain_pool: ops.Pool,
        epsilons.plain_epsilon: (ops.Binary, ops.Clip),
        epsilons.plain_log: ops.Select,
        factors.plain_scaled_integers: ops.Binary,
        factors.plain_factor: ops.Binary,
        factors.plain_weights: (ops.Conv, ops.ConvTranspose, ops.ChannelAffine),
        saturation.unsaturated: ops.Binary,
        squares.plain_root: ops.Binary,
        squares.plain_lrn: ops.Binary,
    }
)


def safe_form(y: Value, counts: Counts) -> Value | None:
    """None if `y` needs no other form. Stock computes what depends on constants alone in float32."""
    if y.dtype != F32 or y.fixed:
        return None
    if y.op == ops.RELU:  # it would be fused with the arithmetic before it, which then escapes the rules
        before = safe_form(y.inputs[0], counts) if isinstance(y.inputs[0].op, ops.Binary) else None
        return ops.RELU(before) if before else None
    return factors.scaled_integers(y, counts) or next(filter(None, (form(y) for form in _SAFE_FORMS)), None)


def plain_form(y: Value) -> Value:
    """`y`, or the op of which it is the safe form. Its inputs must be in their plain forms already."""
    if isinstance(y.op, ops.Binary):
        y = fallback.without_neutral_op(y)
    if y.dtype != F32 or y.fixed:
        return y
    if y.op == ops.RELU and isinstance(y.inputs[0].op, ops.Binary):
        before = plain_form(y.inputs[0])
        return y if before is y.inputs[0] else ops.RELU(before)
    return _plain(y)
