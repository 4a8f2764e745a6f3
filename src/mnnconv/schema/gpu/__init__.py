"""Forms of ops that stay right on stock's OpenCL, Vulkan, Metal and NNAPI backends.

Those backends accept some ops that they compute wrongly. Each form here means the same as its op and avoids the fault.
`safe_form` gives it for the writer, and `plain_form` turns it back into the op for the reader. A safe form is lowered
like any other graph, so no rule may match its own result.
"""

from __future__ import annotations

from collections.abc import Sequence

from mnnconv.ir import Node, Value, ops
from mnnconv.schema.gpu import (
    batched_lstm,
    byte_tables,
    deconvolution,
    elementwise,
    extremes,
    long_rows,
    pieces,
    pools,
    recurrence,
    rows,
    running_sums,
    stacks,
)
from mnnconv.schema.idioms import first_form
from mnnconv.schema.rules import Target

__all__ = ["plain_form", "safe_form"]

_SAFE_FORMS = (
    elementwise.clip_as_extremes,
    elementwise.leaky_relu_as_prelu,
    elementwise.power_of_magnitude,
    elementwise.float_fmod_of_magnitudes,
    elementwise.integer_fmod_from_mod,
    elementwise.floordiv_from_div,
    elementwise.affine_as_depthwise,
    extremes.logic_by_counting,
    extremes.first_extreme,
    pools.padded_average,
    pools.unpadded_average,
    pools.padded_maximum,
    pools.rescaled_average,
    pools.unsame_pool,
    rows.layer_norm_of_rows,
    rows.reduction_in_place,
    rows.softmax_of_rows,
    running_sums.forward_cumsum,
    running_sums.longer_cumsum,
    pieces.in_pieces,
    deconvolution.undilated,
    byte_tables.lookup_of_words,
)
_plain = first_form(
    {
        elementwise.plain_clip: ops.Clip,
        elementwise.plain_power: ops.Binary,
        elementwise.plain_fmod: (ops.Binary, ops.Select),
        elementwise.plain_mod: ops.Select,
        elementwise.plain_floordiv: ops.Binary,
        elementwise.plain_affine: ops.Conv,
        extremes.plain_extreme: ops.Binary,
        pools.plain_padded_pool: ops.Pool,
        pools.plain_rescaled_average: ops.Binary,
        rows.plain_layer_norm: ops.Reshape,
        rows.plain_reduction: (ops.Squeeze, ops.Reshape),
        rows.plain_top_k: ops.Reshape,
        running_sums.plain_cumsum: ops.Slice,
        running_sums.plain_length: ops.Slice,
        pieces.plain_whole: ops.Concat,
        stacks.plain_entry: (ops.Binary, ops.Select),
        stacks.plain_stack: ops.Squeeze,
        byte_tables.plain_lookup: ops.Cast,
        batched_lstm.plain_sequences: ops.Slice,
        recurrence.plain_batch: ops.Concat,
        rows.plain_sorted_rows: ops.Concat,
        long_rows.plain_values: ops.TopK,
    }
)


def safe_form(node: Node, out: Target) -> Value | Sequence[Value] | None:
    """None if `node` needs no other form. Stock computes what depends on constants alone on the CPU."""
    if node.outputs[0].fixed:
        return None
    if len(node.outputs) > 1:
        return (
            recurrence.one_step_as_cell(node)
            or recurrence.rnn_by_direction(node)
            or batched_lstm.as_one_sequence(node, out.uses)
        )
    for by_range in (extremes.extreme_by_digits, elementwise.mod_of_complement):
        if result := by_range(node.output, out.ranges):
            return result
    return next(filter(None, (form(node.output) for form in _SAFE_FORMS)), None)


def plain_form(y: Value) -> Value:
    """`y`, or the op of which it is the safe form. Its inputs must be in their plain forms already."""
    return y if y.fixed else _plain(y)
