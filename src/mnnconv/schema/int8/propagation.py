"""Reading annotations as stock does: which ops run in int8, and so which tensors are rounded."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from mnnconv.ir import F32, Const, Type, Value, constant, ops
from mnnconv.schema import packing
from mnnconv.schema import tables as t
from mnnconv.schema.blobs import sized
from mnnconv.schema.idioms import is_zero
from mnnconv.schema.int8.accumulator import bias_as_read
from mnnconv.schema.int8.grid import Grid
from mnnconv.schema.int8.layers import without_padding
from mnnconv.schema.int8.movement import REARRANGING
from mnnconv.schema.rules import Site, is_number
from mnnconv.schema.weights import Int8Weights, load_integers

_JOINING = frozenset({"Concat", "Pack"})
_MOVING = _JOINING | {
    "BatchToSpaceND", "BroadcastTo", "ConvertTensor", "Crop", "DepthToSpace", "ExpandDims", "Flatten", "Identity",
    "Padding", "Permute", "Reshape", "Slice", "SliceTf", "SpaceToBatchND", "SpaceToDepth", "Squeeze", "StridedSlice",
    "Tile", "Transpose", "Unpack", "Unsqueeze",
}  # fmt: skip
_PROPAGATING = _MOVING | {"ReLU", "ReLU6", "Pooling", "Interp", "CropAndResize", "ROIPooling"}
_CONVOLUTIONS = ("Convolution", "ConvolutionDepthwise")
_UNCONDITIONAL = frozenset({"BinaryOp", "Interp", "LayerNorm", "PReLU", "Scale", "Softmax"})


class Annotations:
    """Raises the ops of one graph. An int8 op becomes its float self, between rounded tensors."""

    def __init__(self, graph: t.SubGraphProto) -> None:
        entries = ((entry.index, Grid.read(entry.quantInfo)) for entry in graph.extraTensorDescribe if entry.quantInfo)
        self.grids = {index: grid for index, grid in entries if grid}
        #: The tensors that an int8 op computed, which are on their grids already.
        self.computed: set[int] = set()
        self._rounded: dict[int, Value] = {}
        if self.grids:
            self._propagate(
                [op for op in graph.nodes if op.type in _PROPAGATING and op.inputIndexes and op.outputIndexes]
            )

    def _propagate(self, propagating: Sequence[t.Op]) -> None:
        for op in propagating:
            if len(data := _data(op)) == 1 and data[0] in self.grids:
                for index in op.outputIndexes:
                    self.grids.setdefault(index, self.grids[data[0]])
        for op in reversed(propagating):
            for output in op.outputIndexes:
                for index in _data(op) if output in self.grids else ():
                    self.grids.setdefault(index, self.grids[output])

    def raised(self, raising: Callable[..., Any], site: Site, *inputs: Value) -> Any:
        op = site.op
        if self.grids and _is_fence(op, inputs):
            return inputs[0]
        if not self.grids:
            return raising(site, *inputs)
        if self._repeats_range(op):
            self.computed.update(op.outputIndexes)
            return inputs[0]
        if not self._runs_in_int8(op, inputs):
            return raising(site, *inputs, *(_parameters(site) if _keeps_integers(op, inputs) else ()))
        given = [self._input(index, x) for index, x in zip(_data(op), inputs, strict=False)]
        before, after = self.grids[op.inputIndexes[0]], self.grids[op.outputIndexes[0]]
        self.computed.update(op.outputIndexes)
        if op.type == "ReLU" and before.low >= before.zero:
            return given[0]
        if op.type in _MOVING:
            moved = raising(site, *given, *inputs[len(given) :])
            return (without_padding(moved) or moved) if op.type == "StridedSlice" else moved
        if op.type in _CONVOLUTIONS:
            return rounded_layer(raising(site, given[0], *_int8_parameters(site, before, after)), before, after)
        given = [_as_dequantized(x, self.grids[index]) for x, index in zip(given, op.inputIndexes, strict=False)]
        result = raising(site, *given, *inputs[len(given) :])
        if op.type == "Interp" and before.whole != after.whole:  # it keeps the integers, whatever they then mean
            result = (result / before.scale + float(before.zero - after.zero)) * after.scale
        if isinstance(op.main, t.Pool) and op.main.type == "AVEPOOL":  # it rounds down
            result = result - 0.499 * after.scale
        return after.rounded(result)

    def _repeats_range(self, op: t.Op) -> bool:
        """Whether `op` is a clip, written for the GPU backends, that its int8 input's range has done already."""
        if not isinstance(op.main, t.Relu6) or not self.computed.issuperset(op.inputIndexes) or not op.outputIndexes:
            return False
        grid, clip = self.grids[op.inputIndexes[0]], ops.Clip(op.main.minValue, op.main.maxValue)
        return grid.within(clip) == grid == self.grids.get(op.outputIndexes[0])

    def _runs_in_int8(self, op: t.Op, inputs: Sequence[Value]) -> bool:
        data = _data(op)
        if not data or not op.outputIndexes or not all(i in self.grids for i in (*data, *op.outputIndexes)):
            return False
        if any(x.dtype != F32 for x in inputs[: len(data)]):
            return False
        grids = [self.grids[index] for index in (*data, *op.outputIndexes)]
        match op.main:
            case t.Convolution2D(quanParameter=packed) if op.type in _CONVOLUTIONS:
                return len(inputs) == 1 and packing.has_integers(packed)
            case t.UnaryOp(opType=kind, tableInt8=table):
                return kind in ("ABS", "NEG", "SIGN") or (table is not None and table.size > 0)
            case t.BinaryOp():  # other broadcasts become loops, which run in float
                return inputs[0].shape == inputs[-1].shape or 1 in (x.type.size for x in inputs)
        if op.type == "ReLU":
            return grids[0] is grids[1] and not getattr(op.main, "slope", 0)
        if op.type in _MOVING or op.type == "Pooling":
            return len({grid.whole for grid in grids}) == 1
        return op.type in _UNCONDITIONAL

    def _input(self, index: int, x: Value) -> Value:
        if index in self.computed or (is_zero(x) and self.grids[index] == self.grids[index].whole):
            return x
        if index not in self._rounded:
            grid = self.grids[index]
            repeats_range = isinstance(x.op, ops.Clip) and grid.within(x.op) == grid
            self._rounded[index] = grid.rounded(x.inputs[0] if repeats_range else x)
        return self._rounded[index]


def rounded_layer(y: Value, before: Grid, after: Grid) -> Value:
    """A raised convolution with its Dequantize and Quantize next to it, inside any reshapes that raising added.

    The kernels read either activation flag as "start at zero", and take the upper end from the range alone.
    """
    if isinstance(y.op, REARRANGING):
        return y.op(rounded_layer(y.inputs[0], before, after), *y.inputs[1:])
    if not isinstance(y.op, ops.Conv | ops.Dense):
        return after.rounded(y)
    x, w, bias = y.inputs
    if not isinstance(w.op, ops.Dequantize) and (integers := Int8Weights.of(w, w.dim(0))):
        w = integers.value(w.type.sizes)
    act = (replace(after, low=after.zero).clip() or ops.RELU) if y.op.act else after.clip()
    return after.whole.rounded(replace(y.op, act=act)(_as_dequantized(x, before), w, bias))


def _as_dequantized(x: Value, grid: Grid) -> Value:
    """A tensor that is on `grid` already, in the form of a Dequantize, which our int8 kernels look for."""
    return x if isinstance(x.op, ops.Dequantize) else grid.whole.rounded(x)


def _data(op: t.Op) -> Sequence[int]:
    """The inputs that are tensors of numbers, and not shapes or axes."""
    return op.inputIndexes if op.type in _JOINING or op.type == "BinaryOp" else op.inputIndexes[:1]


def _is_fence(op: t.Op, inputs: Sequence[Value]) -> bool:
    product = isinstance(op.main, t.BinaryOp) and op.main.opType == "MUL" and not op.main.activationType
    return product and len(inputs) == 2 and inputs[1].type == Type(F32, ()) and is_number(inputs[1], 1)


def _keeps_integers(op: t.Op, inputs: Sequence[Value]) -> bool:
    """Whether a layer that stock computes in float is raised with integer weights.

    A runtime can multiply those by a quantized input, and a dense layer spends most of its time reading its weights.
    """
    if op.type not in _CONVOLUTIONS or len(inputs) != 1 or not isinstance(op.main, t.Convolution2D):
        return False
    (x,) = inputs
    return packing.has_integers(op.main.quanParameter) and (isinstance(x.op, ops.Dequantize) or x.shape[2:] == (1, 1))


def _parameters(site: Site) -> tuple[Value, Value]:
    table = site.table(t.Convolution2D)
    common = table.common or t.Convolution2DCommon()
    weights = load_integers(table, common.outputCount, (common.kernelY, common.kernelX))
    return weights, Const(sized(table.bias, common.outputCount))


def _int8_parameters(site: Site, before: Grid, after: Grid) -> tuple[Value, Value]:
    """A depthwise layer without `symmetricQuan` was written without the shift in its bias."""
    w, bias = _parameters(site)
    shifted = site.op.type == "ConvolutionDepthwise" and site.table(t.Convolution2D).symmetricQuan
    if shifted and (weights := Int8Weights.of(w, w.dim(0))):
        return w, Const(bias_as_read(np.asarray(constant(bias)), weights.scale, before, after))
    return w, bias
