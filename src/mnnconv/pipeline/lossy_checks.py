"""How a job checks a model that it has shrunk: on the user's samples, and not on random inputs.

Quantization scales fit the calibration data, so a right int8 model is wrong on inputs of another range.
"""

from __future__ import annotations

import logging
from dataclasses import replace
from pathlib import Path

from mnnconv.data.samples import spread
from mnnconv.data.screening import representative_samples
from mnnconv.ir import F32, Graph, Value, ancestors, ops
from mnnconv.quantize.pruning.pruner import Pruned
from mnnconv.quantize.quantizer import Quantized
from mnnconv.quantize.report import OutputReport
from mnnconv.quantize.settings import Compression
from mnnconv.verification.check import Check

log = logging.getLogger(__name__)

# The source framework loads the model anew for each sample.
_MOST_SAMPLES = 20
# The limit on relative L2 is a multiple of the loss that quantization measured, which leaves room for fewer samples
# and for another engine's rounding. Right classifiers lose 0.03 to 0.06, and YuNet's faint object scores 0.37.
_MARGIN, _LOWEST_LIMIT, _HIGHEST_LIMIT = 2, 0.2, 0.5


def for_calibrated(check: Check, shrunk: Quantized | Pruned, *, has_target: bool) -> Check:
    """`check` with the inputs and the limit that suit `shrunk`, where the user has not chosen them."""
    if check.testdir:  # it has a limit of its own
        return check
    if _would_draw_inputs(check):
        check = replace(check, samples=spread(shrunk.held_back, _MOST_SAMPLES))
    if check.max_rel_l2 is None and (check.source or check.reference):
        limits = {output.name: _limit(output, shrunk, has_target) for output in shrunk.report.outputs}
        loosest = max(limits.values())
        tighter = {name: limit for name, limit in limits.items() if limit < loosest}
        check = replace(check, max_rel_l2=loosest, max_rel_l2_by_output=tighter)
    return check


def for_compression(check: Check, graph: Graph, settings: Compression, scratch: Path) -> Check:
    """`check` on the data that the loss of weight compression was measured on, if the user gave any."""
    if not (settings.data and _would_draw_inputs(check)):
        return check
    found = representative_samples(settings.data, graph, settings.images, _MOST_SAMPLES, scratch)
    return replace(check, samples=found.samples)


def _would_draw_inputs(check: Check) -> bool:
    """Whether it runs the source on random inputs that the user has not chosen."""
    return check.source is not None and not check.inputs.are_stated


def _limit(output: OutputReport, shrunk: Quantized | Pruned, has_target: bool) -> float:
    """It exceeds `_HIGHEST_LIMIT` only for a loss that met the user's own target, or for labels and selected boxes.

    One changed label is a large error by relative L2, so the quantizer judges such outputs by the scores behind them.
    """
    limit = max(round(_MARGIN * output.rel_l2, 2), _LOWEST_LIMIT)
    if limit <= _HIGHEST_LIMIT:
        return limit
    if shrunk.report.passed and (has_target or _is_discrete(shrunk.graph.outputs[output.name])):
        log.warning("shrinking changes %s by %.0f%%, so its check is loose", output.subject, 100 * output.rel_l2)
        return limit
    return _HIGHEST_LIMIT


def _is_discrete(output: Value) -> bool:
    """Whether it depends on a choice among computed floats, such as ArgMax, TopK, NMS or a threshold."""
    return any(
        any(y.dtype != F32 for y in node.outputs) and any(x.dtype == F32 and not x.fixed for x in node.inputs)
        for node in ancestors([output])
        if not isinstance(node.op, ops.Shape | ops.Quantize)
    )
