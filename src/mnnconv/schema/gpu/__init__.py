"""Forms of ops that stay right on stock's OpenCL, Vulkan, Metal and NNAPI backends.

Those backends accept some ops that they compute wrongly. Each form here means the same as its op and avoids the fault.
`safe_form` gives it for the writer, and `plain_form` turns it back into the op for the reader. A safe form is lowered
like any other graph, so no rule may match its own result.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from mnnconv.ir import Node, Value
from mnnconv.schema.gpu import batched_lstm, deconvolution, elementwise, pools, rows, stacks

__all__ = ["plain_form", "safe_form"]

_SAFE_FORMS = (
    elementwise.clip_as_extremes,
    elementwise.leaky_relu_as_prelu,
    elementwise.power_of_magnitude,
    elementwise.float_fmod_of_magnitudes,
    elementwise.integer_fmod_from_mod,
    elementwise.floordiv_from_div,
    pools.padded_average,
    pools.padded_maximum,
    pools.rescaled_average,
    pools.unsame_pool,
    rows.layer_norm_of_rows,
    rows.reduction_in_place,
    rows.forward_cumsum,
    deconvolution.undilated,
)
_PLAIN_FORMS = (
    elementwise.plain_clip,
    elementwise.plain_power,
    elementwise.plain_fmod,
    elementwise.plain_floordiv,
    pools.plain_padded_pool,
    pools.plain_rescaled_average,
    rows.plain_layer_norm,
    rows.plain_reduction,
    rows.plain_cumsum,
    rows.plain_top_k,
    stacks.plain_entry,
    stacks.plain_stack,
    batched_lstm.plain_sequences,
)


def safe_form(node: Node, uses: Counter[Value]) -> Value | Sequence[Value] | None:
    """None if `node` needs no other form. Stock computes what depends on constants alone on the CPU."""
    if node.outputs[0].fixed:
        return None
    if len(node.outputs) > 1:
        return batched_lstm.as_one_sequence(node, uses)
    return next(filter(None, (form(node.output) for form in _SAFE_FORMS)), None)


def plain_form(y: Value) -> Value:
    """`y`, or the op of which it is the safe form. Its inputs must be in their plain forms already."""
    if y.fixed:
        return y
    return next(filter(None, (form(y) for form in _PLAIN_FORMS)), y)
