"""Where LiteRT's int8 LSTM rounds and saturates inside a step. The cell computes in floats, and does so too."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.tflite.model import Operator, Quantization, TFLiteTensor
from mnnconv.ir import F32, Value, ops

_INT16_LIMIT = 2.0**15
# Without layer normalisation, the sums of the gates are int16 with 12 fractional bits.
_GATE_SCALE = 2.0**-12
_INTERMEDIATES = 5


@dataclass(frozen=True)
class Grid:
    """The scale and the zero point of an int8 tensor."""

    scale: float
    zero: int

    @staticmethod
    def of(quantization: Quantization | None) -> Grid:
        if quantization is None or quantization.axis is not None:
            raise UnsupportedError("an integer LSTM needs one scale for each of its states and intermediate tensors")
        return Grid(quantization.scale.item(), quantization.zero.item())

    def integers(self, x: Value, limit: float = 128) -> Value:
        """What the tensor stores for `x`, as floats, saturated at ±`limit` or at the ends of int8."""
        return ops.Clip(-limit, min(limit, 127))(ops.Unary("floor")(x / self.scale + (self.zero + 0.5)))

    def reals(self, integers: Value) -> Value:
        return (integers - float(self.zero)) * self.scale


@dataclass(frozen=True)
class IntegerLstm:
    """`hidden` is the gated tanh of the cell state. `gate_limits` go in the order input, forget, cell, output."""

    hidden: Grid
    output_state: Grid
    cell_limit: float
    gate_limits: Sequence[float]

    @staticmethod
    def of(operator: Operator, tensors: Sequence[TFLiteTensor]) -> IntegerLstm | None:
        """None unless the LSTM's input is int8."""
        if tensors[operator.inputs[0]].type != "INT8":
            return None
        if len(operator.intermediates) != _INTERMEDIATES:
            raise UnsupportedError("an int8 LSTM is supported only with int16 gates, which need 5 intermediate tensors")
        output_state, cell_state = (Grid.of(tensors[index].quantization) for index in operator.states)
        *gates, hidden = (tensors[index].quantization for index in operator.intermediates)
        normalised = any(index >= 0 for index in operator.inputs[20:])
        scales = [Grid.of(gate).scale if normalised and gate else _GATE_SCALE for gate in gates]
        limits = [_INT16_LIMIT * scale for scale in scales]
        return IntegerLstm(Grid.of(hidden), output_state, _INT16_LIMIT * cell_state.scale, limits)

    def saturated_sums(self, sums: Value, gates: Sequence[int]) -> Value:
        """`sums` holds these gates side by side."""
        limits = [self.gate_limits[gate] for gate in gates]
        if len(set(limits)) == 1:
            return ops.Clip(-limits[0], limits[0])(sums)
        bounds = np.repeat(np.array(limits, F32), sums.dim(-1) // len(gates))
        return ops.Binary("max")(ops.Binary("min")(sums, bounds), -bounds)

    def unprojected(self, hidden: Value) -> Value:
        """The output state is a copy of the hidden tensor's bytes."""
        return self.output_state.reals(self.hidden.integers(hidden))

    def before_projection(self, hidden: Value) -> Value:
        """Here LiteRT negates the zero point, so the tensor saturates at the mirror image of its declared range."""
        mirrored = Grid(self.hidden.scale, -self.hidden.zero)
        return mirrored.reals(mirrored.integers(hidden))

    def after_projection(self, projected: Value, clip: float) -> Value:
        """LiteRT clips the stored integers, whatever their zero point."""
        limit = min(int(F32.type(clip) / F32.type(self.output_state.scale)), 127)
        return self.output_state.reals(self.output_state.integers(projected, limit if limit > 0 else 128))
