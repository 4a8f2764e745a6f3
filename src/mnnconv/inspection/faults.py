"""The ops that a backend of stock MNN 3.6.1 accepts and then computes wrongly. `window_faults.py` has more.

Each function is one fault. `backends.py` says which backends have it, and `schema/gpu/` avoids most of them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from mnnconv.inspection.file_ops import FileOp, kernel_name
from mnnconv.ir import F32, I8, U8, Dim
from mnnconv.schema import tables as t
from mnnconv.schema.gpu.long_rows import GPU_EXACT_K, GPU_EXACT_ROW
from mnnconv.schema.gpu.pieces import MAX_ROWS, count_rows
from mnnconv.schema.gpu.rows import IMAGE_RANK


class Finding(NamedTuple):
    """It is not `certain` if it depends on the values of an input, or on a size that is unknown."""

    reason: str
    certain: bool = True


Fault = Callable[[FileOp], Finding | None]

_COMPARISONS = tuple(f"BinaryOp {name}" for name in ("GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL"))
_LINEAR, _CUBIC = 2, 3
# A phone's tallest image, with four pixels of a transposed convolution's input to a line.
_MAX_DECONVOLUTION_PIXELS = 4 * 16384


def possible(reason: str) -> Finding:
    return Finding(reason, certain=False)


def _if_batched(batch: Dim, reason: str) -> Finding | None:
    return None if batch == 1 else Finding(reason, certain=batch is not None)


def _may_be_negative(op: FileOp, index: int) -> bool:
    """Our files write a magnitude as the maximum of `x` and `-x`."""
    if (array := op.constant(index)) is not None:
        return bool((array < 0).any())
    unsigned = ("BinaryOp MAXIMUM", "UnaryOp ABS", "UnaryOp SQUARE", "UnaryOp EXP", "ReLU6", "ArgMax", "ArgMin")
    return op.produced_by(index) not in unsigned


def _on_signed(kernel: str, *, floats: bool, reason: str) -> Fault:
    def fault(op: FileOp) -> Finding | None:
        applies = op.kernel == kernel and (op.first.dtype == F32) == floats
        return possible(reason) if applies and (_may_be_negative(op, 0) or _may_be_negative(op, 1)) else None

    return fault


_FLOORED = "gives the remainder the divisor's sign, and the CPU the dividend's"
float_mod = _on_signed("BinaryOp MOD", floats=True, reason=_FLOORED)
integer_floormod = _on_signed("BinaryOp FLOORMOD", floats=False, reason=_FLOORED)
integer_mod = _on_signed("BinaryOp MOD", floats=False, reason="is undefined for negative integers")


def missing_integer_shader(op: FileOp) -> Finding | None:
    lacking = op.kernel in ("BinaryOp FLOORDIV", "BinaryOp FLOORMOD", "BinaryOp POW")
    return Finding("crashes on integers") if lacking and op.first.dtype != F32 else None


def negative_base(op: FileOp) -> Finding | None:
    if op.kernel != "BinaryOp POW" or op.first.dtype != F32 or not _may_be_negative(op, 0):
        return None
    exponent = op.constant(1)
    is_whole = exponent is None or bool((exponent % 1 == 0).any())
    return possible("gives NaN for a negative base") if is_whole else None


def small_logarithm(op: FileOp) -> Finding | None:
    """The logarithm of a sum is usually that of a softmax's denominator, which is at least 1."""
    risky = op.kernel == "UnaryOp LOG" and op.produced_by(0) != "Reduction SUM"
    return possible("takes an input below 1e-7 for 1e-7") if risky else None


def small_rsqrt(op: FileOp) -> Finding | None:
    return possible("takes an input below 1e-6 for 1e-6") if op.kernel == "UnaryOp RSQRT" else None


def swapped_constant(op: FileOp) -> Finding | None:
    first = op.constant(0) if op.kernel in ("BinaryOp SUB", *_COMPARISONS) else None
    return Finding("takes a constant first operand for the second") if first is not None and first.size == 1 else None


def ignored_relu(op: FileOp) -> Finding | None:
    fused = isinstance(op.op.main, t.BinaryOp) and op.op.main.activationType
    return Finding("ignores its fused ReLU") if fused else None


def extra_operand(op: FileOp) -> Finding | None:
    without_activation = (*_COMPARISONS, *(f"BinaryOp {name}" for name in ("MAXIMUM", "MINIMUM", "POW", "EQUAL")))
    reason = "is given an activation, which NNAPI's op does not take, so the model may not build"
    return possible(reason) if op.kernel in without_activation else None


def ignored_slope(op: FileOp) -> Finding | None:
    return Finding("ignores its slope") if isinstance(op.op.main, t.Relu) and op.op.main.slope else None


def _clip_bounds(op: FileOp) -> tuple[float, float]:
    table = op.op.main
    return (float(table.minValue), float(table.maxValue)) if isinstance(table, t.Relu6) else (0, 6)


def ignored_bounds(op: FileOp) -> Finding | None:
    return Finding("clips to 0 and 6 whatever its bounds are") if _clip_bounds(op) != (0, 6) else None


def rounded_bounds(op: FileOp) -> Finding | None:
    exact = all(math.isclose(round(bound, 6), bound, rel_tol=1e-3) for bound in _clip_bounds(op))
    return None if exact else Finding("rounds its bounds to six decimals")


def _axes(op: FileOp, listed: Sequence[int]) -> list[int]:
    return sorted(axis % op.rank for axis in listed) if op.rank else []


def image_reduction(op: FileOp) -> Finding | None:
    if not isinstance(table := op.op.main, t.ReductionParam) or len(table.dim) != 1 or op.rank < 3:
        return None
    (axis,) = _axes(op, table.dim)
    width = IMAGE_RANK - 1
    shares_width = any(op.size(other) != 1 for other in range(width, op.rank) if other != axis)
    if axis >= width and shares_width:
        return Finding("cannot reduce a late axis of a tensor of more than 4 axes")
    return Finding("misplaces its result when it drops an axis") if not table.keepDims and axis < op.rank - 1 else None


def integer_extreme(op: FileOp) -> Finding | None:
    wrong = op.kernel in ("Reduction MAXIMUM", "Reduction MINIMUM") and op.first.dtype != F32
    return possible("starts from an undefined value on integers") if wrong else None


def tied_extreme(op: FileOp) -> Finding | None:
    """Fewer than four values are searched in order."""
    if not isinstance(table := op.op.main, t.ArgMax) or op.size(table.axis) in (1, 2, 3):
        return None
    return possible("picks any of equal values, and the CPU the first")


def image_softmax(op: FileOp) -> Finding | None:
    if op.kernel != "Softmax" or not isinstance(table := op.op.main, t.Axis):
        return None
    width = IMAGE_RANK - 1
    wrong = _axes(op, [table.axis]) == [width] and any(op.size(axis) != 1 for axis in range(IMAGE_RANK, op.rank))
    return Finding("gives garbage along the fourth axis of a tensor of more than 4") if wrong else None


def early_reduction(op: FileOp) -> Finding | None:
    table = op.op.main
    is_early = isinstance(table, t.ReductionParam) and len(table.dim) == 1 and _axes(op, table.dim) < [op.rank - 3]
    return Finding("reduces only one of the last three axes") if is_early else None


def image_layer_norm(op: FileOp) -> Finding | None:
    if not isinstance(table := op.op.main, t.LayerNorm):
        return None
    first_axis = op.rank - len(table.axis)
    if first_axis >= IMAGE_RANK or (first_axis == 0 and op.rank > 1 and op.size(0) != 1):
        return Finding("has no kernel for these axes, and gives garbage")
    channels = op.size(1) if op.rank > 1 else op.size(0)
    by_channel = first_axis <= 1 and channels != 1 and table.gamma is not None
    return Finding("misreads its scale and bias across the channels") if by_channel else None


def plain_layer_norm_only(op: FileOp) -> Finding | None:
    special = isinstance(table := op.op.main, t.LayerNorm) and (table.useRMSNorm or table.group > 1)
    return Finding("computes a layer norm in place of an RMS or a group norm") if special else None


def unpadded_scale(op: FileOp) -> Finding | None:
    """The vectors of a Scale are read beyond their end. Drivers that compute on the CPU let that pass."""
    if not isinstance(table := op.op.main, t.Scale):
        return None
    length = sum(table.external[1:2]) // F32.itemsize if table.scaleData is None else len(table.scaleData)
    return Finding("gives zeros in the channels after the last whole four") if length % 4 else None


def reversed_cumsum(op: FileOp) -> Finding | None:
    return Finding("gets a reversed sum wrong") if isinstance(op.op.main, t.CumSum) and op.op.main.reverse else None


def short_cumsum(op: FileOp) -> Finding | None:
    axis = op.integer(1) if op.kernel == "CumSum" else None
    return possible("gives garbage along an axis of size 2") if axis is not None and op.size(axis) == 2 else None


def _top_k_axis(op: FileOp) -> int:
    axis = op.integer(2)
    return op.rank - 1 if axis is None else axis % max(op.rank, 1)


def approximate_top_k(op: FileOp) -> Finding | None:
    if op.kernel != "TopKV2":
        return None
    length, k = op.size(_top_k_axis(op)), op.integer(1)
    if (length is not None and length <= GPU_EXACT_ROW) or (k is not None and k <= GPU_EXACT_K):
        return None
    if k is not None and k > GPU_EXACT_ROW:
        return Finding(f"finds no more than {GPU_EXACT_ROW} values")
    return possible(f"can miss values when it picks more than {GPU_EXACT_K} of more than {GPU_EXACT_ROW}")


def too_many_rows(op: FileOp) -> Finding | None:
    match op.op.main:
        case t.ReductionParam(dim=listed) if len(listed):
            axes = _axes(op, listed)
        case t.Axis(axis=axis) if op.kernel == "Softmax":
            axes = _axes(op, [axis])
        case _ if op.kernel == "TopKV2":
            axes = [_top_k_axis(op)]
        case _:
            return None
    too_many = count_rows(op.first.shape, axes) > MAX_ROWS
    return possible(f"gives garbage for more than {MAX_ROWS} rows on many devices") if too_many else None


def integer_top_k(op: FileOp) -> Finding | None:
    """Our own sort keys end in an OR that puts them where floats have the same order."""
    has_keys = op.origin is not None and kernel_name(op.origin) == "BinaryOp BITWISE_OR"
    wrong = op.kernel == "TopKV2" and op.first.dtype != F32 and not has_keys
    return possible("sorts the bits of integers as floats") if wrong else None


def top_k_of_tensor(op: FileOp) -> Finding | None:
    wrong = op.kernel == "TopKV2" and op.rank > 2 and _top_k_axis(op) == op.rank - 1
    return Finding("misreads a tensor of more than 2 axes") if wrong else None


def constant_axis(op: FileOp) -> Finding | None:
    """It is safe if the constant also gives another op's shape."""
    position = {"GatherElements": 2, "ScatterElements": 3}.get(op.kernel)
    on_device = position is not None and op.produced_by(position) == "Const"
    return possible("crashes if stock has moved its constant axis to the GPU") if on_device else None


def constant_bytes(op: FileOp) -> Finding | None:
    if op.kernel not in ("Gather", "GatherV2"):
        return None
    wrong = any(array is not None and array.dtype in (I8, U8) for array in map(op.constant, range(len(op.inputs))))
    return possible("reads a table of bytes that the Module API has spoilt") if wrong else None


def batched_recurrence(op: FileOp) -> Finding | None:
    recurrent = op.kernel in ("LSTM", "RNN") and len(op.inputs) > 3
    return _if_batched(op.size(1), "is right only for a batch of 1") if recurrent else None


def backward_rnn(op: FileOp) -> Finding | None:
    both = op.kernel == "RNN" and len(op.inputs) > 3 and op.inputs[1].shape[0] == 2
    return Finding("gets the backward direction wrong", op.size(0) is not None) if both and op.size(0) != 1 else None


def last_cell_state(op: FileOp) -> Finding | None:
    steps = op.size(0)
    applies = op.kernel == "LSTM" and any(op.used[2:]) and steps != 1
    return Finding("gives a wrong last cell state after more than one step", steps is not None) if applies else None


def recurrent_bias(op: FileOp) -> Finding | None:
    if op.kernel not in ("LSTM", "RNN") or len(op.inputs) <= 3:
        return None
    bias = op.constant(3)
    return Finding("adds the first element of its bias to every gate") if bias is None or bias.any() else None


def stale_loop(op: FileOp) -> Finding | None:
    """ONNX's form of a loop. Our files carry a counter, and stack each result through an op that only the CPU has."""
    if op.body is None or not isinstance(op.op.main, t.WhileParam) or op.op.main.cond_graph is not None:
        return None
    if any(op.body.inputs[0] in inner.inputIndexes for inner in op.body.nodes):
        return possible("copies its iteration number to the GPU only once")
    stacked = set(op.body.outputs[len(op.inputs) - 1 :])
    producers = [kernel_name(inner) for inner in op.body.nodes if stacked.intersection(inner.outputIndexes)]
    return (
        possible("stacks its first result again and again")
        if set(producers) - {"MatrixBandPart", "BinaryOp LEFTSHIFT"}
        else None
    )


def cubic_resize(op: FileOp) -> Finding | None:
    is_cubic = isinstance(op.op.main, t.Interp) and op.op.main.resizeType == _CUBIC
    return Finding("takes the nearest pixel in place of cubic interpolation") if is_cubic else None


def _coordinates(table: t.Interp) -> str:
    """The mode that the CPU uses: `ctm`, or the two flags of older files."""
    if table.ctm == "NotSet":
        return "HalfPixels" if table.halfPixelCenters else "AlignCorners" if table.alignCorners else "Asymmetric"
    return "HalfPixels" if table.ctm == "PytorchHalfPixels" else table.ctm


def _linear_resize(mode_on_device: Callable[[t.Interp], str]) -> Fault:
    def fault(op: FileOp) -> Finding | None:
        if not isinstance(table := op.op.main, t.Interp) or table.resizeType != _LINEAR:
            return None
        wanted, used = _coordinates(table), mode_on_device(table)
        return None if wanted == used else Finding(f"samples with {used} coordinates in place of {wanted}")

    return fault


def _mode_of_flags(align_corners: bool, half_pixel: bool) -> str:
    return "AlignCorners" if align_corners else "HalfPixels" if half_pixel else "Asymmetric"


nnapi_resize = _linear_resize(lambda table: _mode_of_flags(table.alignCorners, not table.halfPixelCenters))
qnn_resize = _linear_resize(lambda table: _mode_of_flags(table.alignCorners, table.halfPixelCenters))
coreml_resize = _linear_resize(lambda table: _mode_of_flags(table.ctm == "AlignCorners", False))


def volume_sample(op: FileOp) -> Finding | None:
    return Finding("takes a volume for an image") if op.kernel == "GridSample" and op.rank > IMAGE_RANK else None


def zero_padding_only(op: FileOp) -> Finding | None:
    mode = op.op.main.mode if isinstance(op.op.main, t.PadParam) else "CONSTANT"
    special = op.kernel == "Padding" and (mode != "CONSTANT" or len(op.inputs) > 2)
    return Finding("pads with zeros whatever its mode and its value are") if special else None


def batched_depthwise_deconvolution(op: FileOp) -> Finding | None:
    applies = op.kernel == "DeconvolutionDepthwise"
    return _if_batched(op.size(0), "computes only the first image of a batch") if applies else None


def large_deconvolution(op: FileOp) -> Finding | None:
    too_large = op.kernel == "Deconvolution" and count_rows(op.first.shape, [1]) > _MAX_DECONVOLUTION_PIXELS
    reason = f"needs a larger image than many devices have for more than {_MAX_DECONVOLUTION_PIXELS} input pixels"
    return possible(reason) if too_large else None
