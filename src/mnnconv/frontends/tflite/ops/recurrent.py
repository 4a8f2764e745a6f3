"""LSTM and RNN layers: a single step, a sequence, or a sequence in both directions. And the step of an SVDF."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.recipes.recurrence import recur
from mnnconv.frontends.tflite import storage
from mnnconv.frontends.tflite.cells import Cell, Gate, LstmCell, Native, Recurrence, RnnCell, activate_cell
from mnnconv.frontends.tflite.integer_lstm import IntegerLstm
from mnnconv.frontends.tflite.model import TFLiteTensor
from mnnconv.frontends.tflite.storage import folded
from mnnconv.frontends.tflite.table import NO_ACTIVATION, linear, translates
from mnnconv.ir import Const, Value, build
from mnnconv.ir.types import require

# Up to this many steps are written out, which spares the file a loop and so stock MNN's Module API.
MAX_UNROLLED = 64


def _run(x: Value, cells: Sequence[Cell]) -> Recurrence:
    """The outputs [T,B,H] of a forward cell and perhaps a backward one over x [T,B,I]."""
    natives = [native for cell in cells if (native := cell.native(x.shape[0]))]
    if len(natives) == len(cells) and len({native.weights[1].shape for native in natives}) == 1:
        return _run_natively(x, cells, natives)
    if len(cells) == 2:
        return _run_each_way(x, x, cells)
    return _run_stepwise(x, cells[0])


def _run_each_way(x: Value, backward_x: Value, cells: Sequence[Cell]) -> Recurrence:
    forward, backward = _run(x, cells[:1]), _run(backward_x.slice(0, step=-1), cells[1:])
    outputs = [*forward.outputs, backward.outputs[0].slice(0, step=-1)]
    return Recurrence(outputs, forward.states + backward.states, x.shape[0])


def _run_natively(x: Value, cells: Sequence[Cell], natives: Sequence[Native]) -> Recurrence:
    weights = [build.stack(parts, 0) for parts in zip(*(native.weights for native in natives), strict=True)]
    states = [build.stack(parts, 0) for parts in zip(*(_initial(cell, x) for cell in cells), strict=True)]
    y, *finals = natives[0].op.apply(x, *weights, *states)
    directions = range(len(cells))
    outputs = [y.slice(1, d, d + 1).squeeze(1) for d in directions]
    return Recurrence(
        outputs, [final.slice(0, d, d + 1).squeeze(0) for d in directions for final in finals], x.shape[0]
    )


def _run_stepwise(x: Value, cell: Cell) -> Recurrence:
    projected, states, steps = cell.project(x), _initial(cell, x), x.shape[0]
    if steps is not None and 0 < steps <= MAX_UNROLLED:
        outputs = []
        for t in range(steps):
            states = cell.step(projected.slice(0, t, t + 1).squeeze(0), *states)
            outputs.append(states[0])
        return Recurrence([build.stack(outputs, 0)], states, steps)
    y, *states = recur(cell.step, projected, states)
    return Recurrence([y], states, steps)


def _one_step(x: Value, cell: Cell) -> Recurrence:
    run = _run(x.unsqueeze(0), [cell])
    return run._replace(outputs=[run.outputs[0].squeeze(0)])


def _initial(cell: Cell, x: Value) -> list[Value]:
    return [_initial_rows(state, x.dim(1), size) for state, size in zip(cell.states, cell.sizes, strict=True)]


def _initial_rows(state: Value, batch: int | Value, size: int) -> Value:
    """A state of zeros follows the batch size, which the file may have fixed for it alone."""
    zeros = isinstance(state, Const) and not state.array.any()
    return build.full([batch, size], 0) if zeros else state.reshape(-1, size)


def _layer(
    x: Value, cells: Sequence[Cell], time_major: bool, backward_x: Value | None = None, merge: bool = False
) -> Recurrence:
    def swapped(sequence: Value) -> Value:
        require(sequence.rank == 3, f"{sequence.type} is not a batch of sequences")
        return sequence if time_major else sequence.transpose((1, 0, 2))

    run = _run(swapped(x), cells) if backward_x is None else _run_each_way(swapped(x), swapped(backward_x), cells)
    outputs = [build.concat(run.outputs, 2)] if merge else run.outputs
    return run._replace(outputs=[swapped(y) for y in outputs])


def _with_auxiliary(x: Value, auxiliary: Value | None) -> Value:
    """Concatenates an auxiliary input, or its weights, as further features."""
    return x if auxiliary is None else build.concat([folded(x), folded(auxiliary)], -1)


def _lstm_cell(
    tensors: Sequence[Any],
    states: Sequence[Value],
    options: tuple[int, float, float, IntegerLstm | None],
    norms: Sequence[Any] = (),
    auxiliary: Sequence[Any] = (),
) -> LstmCell:
    """`tensors` are four input weights, four recurrent weights, three peepholes, four biases and the projection."""
    peepholes = tensors[8], tensors[9], None, tensors[10]
    norms, auxiliary = norms or [None] * 4, auxiliary or [None] * 4

    def gate(i: int) -> Gate:
        return Gate(_with_auxiliary(tensors[i], auxiliary[i]), tensors[4 + i], tensors[11 + i], peepholes[i], norms[i])

    input_gate = None if tensors[0] is None else gate(0)
    return LstmCell(input_gate, gate(1), gate(2), gate(3), tensors[15], tensors[16], tuple(states), *options)


def _lone_lstm_cell(tensors: Sequence[Any], *options: Any) -> LstmCell:
    require(len(tensors) in (19, 23), "it needs 20 or 24 inputs")
    return _lstm_cell(tensors[:17], tensors[17:19], options, norms=tensors[19:])


@translates("LSTM")
def lstm(
    x: Value,
    *tensors: Any,
    fused_activation_function: int,
    cell_clip: float,
    proj_clip: float,
    kernel_type: int,
    integer: IntegerLstm | None = None,
) -> Recurrence:
    if kernel_type:
        raise UnsupportedError("the basic kernel is not supported")
    return _one_step(x, _lone_lstm_cell(tensors, fused_activation_function, cell_clip, proj_clip, integer))


# The rank of the recurrent weights says what `diagonal_recurrent_tensors` does.
@translates("UNIDIRECTIONAL_SEQUENCE_LSTM", ignores=("diagonal_recurrent_tensors",))
def sequence_lstm(
    x: Value,
    *tensors: Any,
    fused_activation_function: int,
    cell_clip: float,
    proj_clip: float,
    time_major: bool,
    integer: IntegerLstm | None,
) -> Recurrence:
    return _layer(x, [_lone_lstm_cell(tensors, fused_activation_function, cell_clip, proj_clip, integer)], time_major)


@translates("BIDIRECTIONAL_SEQUENCE_LSTM")
def bidirectional_lstm(
    x: Value,
    *tensors: Any,
    fused_activation_function: int,
    cell_clip: float,
    proj_clip: float,
    merge_outputs: bool,
    time_major: bool,
) -> Recurrence:
    """An auxiliary input that has no weights is the input of the backward direction."""
    require(len(tensors) == 47, "it needs 48 inputs")
    options, auxiliary = (fused_activation_function, cell_clip, proj_clip, None), tensors[38]
    cells = [
        _lstm_cell(tensors[:17], tensors[34:36], options, auxiliary=tensors[39:43]),
        _lstm_cell(tensors[17:34], tensors[36:38], options, auxiliary=tensors[43:]),
    ]
    if tensors[40] is None:
        return _layer(x, cells, time_major, auxiliary, merge_outputs)
    return _layer(_with_auxiliary(x, auxiliary), cells, time_major, merge=merge_outputs)


@translates("RNN")
def rnn(x: Value, w: Value, r: Value, bias: Value, h: Value, *, fused_activation_function: int) -> Recurrence:
    return _one_step(x, RnnCell(Gate(w, r, bias), (h,), fused_activation_function))


@translates("UNIDIRECTIONAL_SEQUENCE_RNN")
def sequence_rnn(
    x: Value, w: Value, r: Value, bias: Value, h: Value, *, fused_activation_function: int, time_major: bool
) -> Recurrence:
    return _layer(x, [RnnCell(Gate(w, r, bias), (h,), fused_activation_function)], time_major)


@translates("BIDIRECTIONAL_SEQUENCE_RNN")
def bidirectional_rnn(
    x: Value, *tensors: Any, fused_activation_function: int, merge_outputs: bool, time_major: bool
) -> Recurrence:
    """(w, r, bias, h) for each direction, then an auxiliary input and its two weights, as for the LSTM."""
    require(len(tensors) == 11, "it needs 12 inputs")
    auxiliary = tensors[8]
    cells = [
        RnnCell(Gate(_with_auxiliary(w, extra), r, bias), (h,), fused_activation_function)
        for (w, r, bias, h), extra in zip((tensors[:4], tensors[4:8]), tensors[9:], strict=True)
    ]
    if tensors[9] is None:  # LiteRT's batch-major kernel then reads `x` in both directions
        return _layer(x, cells, time_major, auxiliary if time_major else None, merge_outputs)
    return _layer(_with_auxiliary(x, auxiliary), cells, time_major, merge=merge_outputs)


@translates("SVDF")
def svdf(
    x: Value,
    features: Value,
    times: Value,
    bias: Value | None,
    state: Value,
    *,
    rank: int,
    fused_activation_function: int,
    memory: TFLiteTensor,
) -> Recurrence:
    """Each filter remembers its last few responses to `x` and weights them by `times`. A unit adds `rank` filters.

    The integer kernel applies no activation: it only saturates.
    """
    filters, length = times.type.sizes
    require(rank > 0 and filters % rank == 0, f"{filters} filters do not make units of rank {rank}")
    newest = storage.real(memory, storage.stored(memory, linear(x, features))).unsqueeze(2)
    remembered = _initial_rows(state, x.dim(0), filters * length).reshape(-1, filters, length)
    following = build.concat([remembered.slice(2, 1), newest], 2)
    y = build.reduce("sum", (following * folded(times)).reshape(-1, filters // rank, rank * length), [2])
    y = y if bias is None else y + bias
    activation = NO_ACTIVATION if memory.quantization else fused_activation_function
    return Recurrence([activate_cell(y, activation)], [following.reshape(-1, filters * length)], 1)
