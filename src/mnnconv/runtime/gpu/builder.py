"""The state of one graph's compilation: where each value lives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np

from mnnconv.ir import BOOL, F32, I32, Const, Node, Value, ops
from mnnconv.runtime.gpu import vec4
from mnnconv.runtime.gpu.context import DeviceContext
from mnnconv.runtime.gpu.memory import Place
from mnnconv.runtime.gpu.postponing import PostponingScript
from mnnconv.runtime.planning.dataflow import Dataflow
from mnnconv.runtime.planning.layout import ViewTable
from mnnconv.runtime.planning.view import View


class Builder(PostponingScript, ViewTable):
    """Constants and inputs are in single precision even where the tensors that kernels make are halves."""

    def __init__(
        self, context: DeviceContext, flow: Dataflow, inputs: Mapping[int, Place], outputs: Sequence[Place]
    ) -> None:
        """`inputs` and `outputs` say where the graph's lie on the device, in NumPy's layout."""
        PostponingScript.__init__(self, context, {})
        ViewTable.__init__(self, flow)
        self._inputs, self._outputs = inputs, outputs
        #: A kernel that meets an index out of range writes here the position in `gathers`, from 1, of its node.
        self.fault = View.empty((1,), dtype=I32)
        self.gathers: list[Node] = []

    @property
    def command_count(self) -> int:
        return len(self.launches)

    def bind_input(self, index: int, x: Value) -> None:
        view = self._row_major(x, self._inputs[index])
        if x.dtype == BOOL:
            self.copy(view, self.dense_output(x))
        else:
            self[x] = view

    def bind_output(self, index: int, y: Value) -> None:
        """A result that fills its buffer in NumPy's layout is computed straight into its place."""
        view, buffer = self[y], self[y].buffer
        as_numpy = view.contiguous and view.dtype == y.dtype and not view.offset
        fills_buffer = buffer.size <= vec4.padded(view.size) * view.itemsize
        if as_numpy and fills_buffer and buffer.temporary and buffer not in self.places:
            self.settle(view)
            self.places[buffer] = self._outputs[index]
        else:
            self.copy(view, self._row_major(y, self._outputs[index]))

    def _row_major(self, value: Value, place: Place) -> View:
        view = View.empty(value.type.sizes, None, value.dtype)
        self.places[view.buffer] = place
        return view

    def __getitem__(self, value: Value) -> View:
        if isinstance(value, Const) and value not in self:
            self[value] = View.of(np.asarray(value.array, order="C"), value)
        return super().__getitem__(value)

    def dense_output(self, value: Value, order: Sequence[int] | None = None) -> View:
        y = super().dense_output(value, order)
        self.may_postpone(value, y)
        return y

    def stored_dtype(self, dtype: np.dtype) -> np.dtype:
        return self.context.float_dtype if dtype == F32 else super().stored_dtype(dtype)

    def order_for_product(self, value: Value) -> Sequence[int] | None:
        """The order in memory that suits a value which is only transposed for a dense layer, as in MLP-Mixer."""
        match self._flow.readers[value]:
            case [Node(op=ops.Transpose(perm)) as transpose] if value not in self._flow.results:
                if all(isinstance(reader.op, ops.Dense) for reader in self._flow.readers[transpose.output]):
                    return perm
        return None

    def vec4_output(self, value: Value, channels: int) -> View:
        """Give a value a place in which whole vec4s can be written. It is returned with the axis of `channels` last."""
        shape = value.type.sizes
        order = [*(axis for axis in range(value.rank) if axis != channels), channels]
        if shape[channels] % 4 == 0 and vec4.aligned(y := self.output(value, order).transpose(order)):
            return y
        y = vec4.empty([shape[axis] for axis in order], self.context.float_dtype)
        self[value] = y.move(-1, channels)
        return y
