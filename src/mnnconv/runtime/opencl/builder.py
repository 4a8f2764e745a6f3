"""The state of one graph's translation: where each value lives."""

from __future__ import annotations

import numpy as np

from mnnconv.ir import BOOL, F32, Const, Node, Value
from mnnconv.runtime.opencl import quads
from mnnconv.runtime.opencl.script import Script
from mnnconv.runtime.opencl.workshop import Workshop
from mnnconv.runtime.planning.flow import Flow
from mnnconv.runtime.planning.tensor import Tensor
from mnnconv.runtime.planning.views import Views


class Builder(Script, Views):
    """Constants and inputs are in single precision even where the tensors that kernels make are halves."""

    def __init__(self, shop: Workshop, flow: Flow) -> None:
        Script.__init__(self, shop, {})
        Views.__init__(self, flow)
        #: A kernel that meets an index out of range writes here the position in `suspects`, from 1, of its node.
        self.fault = Tensor.empty((1,))
        self.suspects: list[Node] = []

    def __getitem__(self, value: Value) -> Tensor:
        if isinstance(value, Const) and value not in self:
            self[value] = Tensor.of(np.asarray(value.array, order="C"), value)
        return super().__getitem__(value)

    def itemsize(self, dtype: np.dtype) -> int:
        return self.shop.real if dtype == F32 else 4 if dtype == BOOL else dtype.itemsize

    def quad_output(self, value: Value, channels: int) -> Tensor:
        """Give a value a place in which whole quads can be written. It is returned with the axis of `channels` last."""
        shape = value.type.sizes
        order = [*(axis for axis in range(value.rank) if axis != channels), channels]
        if shape[channels] % 4 == 0 and quads.aligned(y := self.output(value, order).transpose(order)):
            return y
        y = quads.empty([shape[axis] for axis in order], self.shop.real)
        self[value] = y.move(-1, channels)
        return y
