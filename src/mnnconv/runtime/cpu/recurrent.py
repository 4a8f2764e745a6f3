"""RNN, LSTM and GRU: one product for the inputs of all steps, then one kernel that walks through them."""

from __future__ import annotations

from typing import Any

from mnnconv.ir import Node, ops
from mnnconv.ir.symbolic import ceil_div, clamp
from mnnconv.runtime.cpu import gemm, packing
from mnnconv.runtime.cpu.builder import Builder
from mnnconv.runtime.cpu.epilogue import NO_EPILOGUE, Epilogue
from mnnconv.runtime.planning.layout import adjacent, dense, dense_copy
from mnnconv.runtime.planning.view import View

# Fewer rows than this are not worth a thread: the time goes into reading the weights.
MIN_BLOCK_ROWS = 4


def recurrent(node: Node, b: Builder) -> str:
    op = node.op
    assert isinstance(op, ops.Recurrent)
    x, w, r, bias, *rest = (b[value] for value in node.inputs)
    (steps, batch, _), (directions, width, size) = x.shape, r.shape

    gates = View.empty((steps, batch, directions, width))
    per_direction = adjacent(b, x).broadcast((directions, *x.shape))
    post = Epilogue({**NO_EPILOGUE.fields, "bias": dense(b, bias)})
    gemm.multiply(b, per_direction, packing.pack(b, w.move(1, -1), 1), gates.move(2, 0), post, grouped=True)

    def matrix(name: str, start: int, end: int) -> dict[str, Any]:
        packed = packing.pack(b, r.slice(1, start, end).move(1, -1), 1)
        streamed = 4 * width * size > b.machine.cache
        return {name: packed.layout.arguments(packed.data, streamed), f"{name}_stride": packed.layout.size}

    if isinstance(op, ops.GRU):
        kind = "gru_reset_last" if op.linear_before_reset else "gru_reset_first"
        second_bias = dense(b, rest.pop(0))
        weights = matrix("r", 0, 2 * size) | matrix("candidate", 2 * size, width)
        weights |= {"bias": second_bias, "candidate_bias": second_bias.slice(1, 2 * size, None)}
    else:
        kind, weights = "lstm" if isinstance(op, ops.LSTM) else "rnn", matrix("r", 0, width)

    sequence, *finals = node.outputs
    states = [dense_copy(b, initial) for initial in rest]
    for final, state in zip(finals, states, strict=True):
        b[final] = state
    blocks = clamp(batch // MIN_BLOCK_ROWS, 1, ceil_div(b.machine.threads, directions))
    b.call(
        "recurrent",
        directions * blocks,
        gates.size * size // b.machine.lanes,
        scratch=4 * ceil_div(batch, blocks) * size,
        kind=kind,
        steps=steps,
        batch=batch,
        directions=directions,
        size=size,
        width=width,
        blocks=blocks,
        gates=gates,
        y=b.dense_output(sequence),
        **dict(zip("hc", states, strict=False)),
        **weights,
    )
    return type(op).__name__.lower()
