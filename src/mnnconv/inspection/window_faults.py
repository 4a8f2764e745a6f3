"""The convolutions and pools that a backend of stock MNN 3.6.1 accepts and then computes wrongly."""

from __future__ import annotations

from dataclasses import dataclass

from mnnconv.inspection.faults import Finding, possible
from mnnconv.inspection.file_ops import FileOp
from mnnconv.ir import Dim
from mnnconv.schema import packing
from mnnconv.schema import tables as t

_LANES = 4


@dataclass(frozen=True)
class _Axis:
    """One spatial axis of a window. `pads` is None for SAME padding that depends on an unknown size."""

    size: Dim
    extent: int
    stride: int
    pads: tuple[int, int] | None

    @property
    def is_padded(self) -> bool:
        return self.pads != (0, 0)


def _same_pads(size: Dim, extent: int, stride: int) -> tuple[int, int] | None:
    if size is None and stride > 1 and extent > 1:
        return None
    total = max(extent - 1 - ((size or 1) - 1) % stride, 0)
    return total // 2, total - total // 2


def _axes(op: FileOp, table: t.Pool | t.Convolution2DCommon, mode: str, dilations: tuple[int, int]) -> list[_Axis]:
    starts = ends = (table.padY, table.padX)
    if len(table.pads) == 4:
        starts, ends = (table.pads[0], table.pads[1]), (table.pads[2], table.pads[3])
    axes = []
    for i, (kernel, stride) in enumerate([(table.kernelY, table.strideY), (table.kernelX, table.strideX)]):
        size, extent = op.size(2 + i), (kernel - 1) * dilations[i] + 1
        explicit = (0, 0) if mode == "VALID" else (starts[i], ends[i])
        axes.append(_Axis(size, extent, stride, _same_pads(size, extent, stride) if mode == "SAME" else explicit))
    return axes


def _pool(op: FileOp) -> t.Pool | None:
    return op.op.main if isinstance(op.op.main, t.Pool) and not op.op.main.isGlobal else None


def _pool_axes(op: FileOp) -> list[_Axis]:
    """Empty unless the op is a pool with a window."""
    table = _pool(op)
    return _axes(op, table, table.padType, (1, 1)) if table else []


def _convolution(op: FileOp, prefix: str) -> t.Convolution2DCommon | None:
    return op.op.main.common if isinstance(op.op.main, t.Convolution2D) and op.kernel.startswith(prefix) else None


def _convolution_axes(op: FileOp) -> list[_Axis]:
    common = _convolution(op, "Convolution")
    return _axes(op, common, common.padMode, (common.dilateY, common.dilateX)) if common else []


def _counts_padding(op: FileOp) -> bool | None:
    """Whether an average counts its padding on the CPU. None unless the op is an average with padding."""
    table = _pool(op)
    if table is None or table.type != "AVEPOOL" or not any(axis.is_padded for axis in _pool_axes(op)):
        return None
    if table.countType == "DEFAULT":
        return table.padType == "CAFFE" and not table.pads
    return table.countType == "INCLUDE_PADDING"


def uncounted_padding(op: FileOp) -> Finding | None:
    return Finding("leaves the padding out of its average") if _counts_padding(op) else None


def counted_overhang(op: FileOp) -> Finding | None:
    table = _pool(op)
    overhangs = any(axis.pads and axis.pads[1] > axis.pads[0] for axis in _pool_axes(op))
    if table and _counts_padding(op) and (overhangs or table.ceilModel):
        return Finding("miscounts a last window that overhangs the padding", certain=overhangs)
    return None


def qnn_count_type(op: FileOp) -> Finding | None:
    """QNN counts the padding whenever the op states a type of counting, even the one that leaves it out."""
    table, wanted = _pool(op), _counts_padding(op)
    if table is None or wanted is None or wanted == (table.countType != "DEFAULT"):
        return None
    return Finding("leaves the padding out of its average" if wanted else "counts the padding in its average")


def shrunk_window(op: FileOp) -> Finding | None:
    reason = "shrinks a window that is larger than the image"
    padded = [axis for axis in _pool_axes(op) if axis.pads and axis.pads[0]]
    if any(axis.size is not None and axis.extent > axis.size for axis in padded):
        return Finding(reason)
    return possible(reason) if any(axis.size is None and axis.extent > 3 for axis in padded) else None


def ignored_same(op: FileOp) -> Finding | None:
    table, axes = _pool(op), _pool_axes(op)
    if table is None or table.padType != "SAME":
        return None
    if any(axis.pads and axis.pads[0] for axis in axes):
        return Finding("ignores SAME padding")
    return possible("ignores SAME padding") if any(axis.pads is None and axis.extent > 2 for axis in axes) else None


def odd_cell_first(op: FileOp) -> Finding | None:
    pool, convolution = _pool(op), _convolution(op, "Convolution")
    if not ((pool and pool.padType == "SAME") or (convolution and convolution.padMode == "SAME")):
        return None
    reason, pads = "puts the odd cell of SAME padding at the start", [axis.pads for axis in _pool_axes(op)]
    pads += [axis.pads for axis in _convolution_axes(op)]
    if any(pair and pair[0] != pair[1] for pair in pads):
        return Finding(reason)
    return possible(reason) if None in pads else None


def coreml_pool_padding(op: FileOp) -> Finding | None:
    """CoreML pads with a layer of zeros. Without padding it keeps a last window that overhangs the image."""
    table, axes = _pool(op), _pool_axes(op)
    if table is None or table.padType != "CAFFE":
        return None
    if not any(axis.is_padded for axis in axes):
        overhangs = any(axis.size is not None and (axis.size - axis.extent) % axis.stride for axis in axes)
        return Finding("rounds the size of its result up") if overhangs and not table.ceilModel else None
    if table.type == "MAXPOOL":
        return possible("pads with zeros, which are wrong among negative values")
    return None if _counts_padding(op) else Finding("counts the padding in its average")


def ignored_end_padding(op: FileOp) -> Finding | None:
    common = _convolution(op, "Convolution")
    longer_end = any(axis.pads and axis.pads[1] > axis.pads[0] for axis in _convolution_axes(op))
    wrong = common and common.padMode == "CAFFE" and longer_end
    return Finding("cannot pad more at the end than at the start") if wrong else None


def ignored_dilation(op: FileOp) -> Finding | None:
    common = _convolution(op, "Deconvolution")
    return Finding("ignores its dilation") if common and max(common.dilateY, common.dilateX) > 1 else None


def ragged_quantized_weights(op: FileOp) -> Finding | None:
    table = op.op.main
    if op.kernel != "Convolution" or not isinstance(table, t.Convolution2D) or not table.common:
        return None
    quantized = table.quanParameter and table.quanParameter.type != packing.HALF
    pointwise = all((axis.extent, axis.stride, axis.pads) == (1, 1, (0, 0)) for axis in _convolution_axes(op))
    if quantized and pointwise and (op.size(1) or 0) % _LANES:
        return Finding("fails on quantized 1x1 weights unless the input channels are a multiple of 4")
    return None
