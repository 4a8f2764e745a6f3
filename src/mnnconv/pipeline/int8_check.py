"""How a job checks the int8 model that it made.

Its quantization scales fit the calibration data and not random inputs, so it is compared on the held-back samples.
"""

from __future__ import annotations

import logging
from dataclasses import replace

from mnnconv.data.samples import spread
from mnnconv.ir import F32, Value, ancestors, ops
from mnnconv.quantize.quantizer import Quantized
from mnnconv.verification.check import Check

log = logging.getLogger(__name__)

#: The limit on the relative L2 error of an int8 model against its float source, over all the samples.
INT8_REL_L2 = 0.3
# The source framework loads the model anew for each sample.
_MOST_SAMPLES = 20
# The room above a measured loss, for fewer samples and for another engine's rounding.
_MARGIN = 1.5


def for_int8(check: Check, quantized: Quantized, *, has_target: bool) -> Check:
    """`check` with the inputs and the limit that suit `quantized`, where the user has not chosen them."""
    if check.testdir:  # it has a limit of its own
        return check
    if check.source and not (check.inputs.files or check.inputs.ranges):
        check = replace(check, samples=spread(quantized.held_back, _MOST_SAMPLES))
    if check.max_rel_l2 is None and (check.source or check.reference):
        check = replace(check, max_rel_l2=_limit(quantized, has_target))
    return check


def _limit(quantized: Quantized, has_target: bool) -> float:
    """A larger loss than `INT8_REL_L2` stands if it met the user's own target, or is that of labels or selected boxes.

    One changed label is a large error by relative L2, so the quantizer judges such outputs by the scores behind them.
    """
    outputs = quantized.graph.outputs
    accepted = [y for y in quantized.report.outputs if has_target or _is_discrete(outputs[y.name])]
    worst = max(accepted, key=lambda output: output.rel_l2, default=None)
    if worst is None or not quantized.report.passed or _MARGIN * worst.rel_l2 <= INT8_REL_L2:
        return INT8_REL_L2
    limit = round(_MARGIN * worst.rel_l2, 2)
    log.warning("quantization changes %s by %.0f%%, so the check allows %g", worst.subject, 100 * worst.rel_l2, limit)
    return limit


def _is_discrete(output: Value) -> bool:
    """Whether it depends on a choice among computed floats, such as ArgMax, TopK, NMS or a threshold."""
    return any(
        any(y.dtype != F32 for y in node.outputs) and any(x.dtype == F32 and not x.fixed for x in node.inputs)
        for node in ancestors([output])
        if not isinstance(node.op, ops.Shape | ops.Quantize)
    )
