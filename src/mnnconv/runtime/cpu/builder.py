"""The state of one graph's translation: where each value lives, and which weights must be prepared."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from mnnconv.ir import BOOL, Const, Node, Value, ops
from mnnconv.runtime.cpu.flow import Flow
from mnnconv.runtime.cpu.memory import Prepared, allocate
from mnnconv.runtime.cpu.script import ALIGNMENT, Script
from mnnconv.runtime.cpu.tensor import Tensor


class Builder(Script):
    """The script of a run. `setup` is the script that runs once, ahead of it, to prepare the weights."""

    def __init__(self, flow: Flow, prepared: Prepared) -> None:
        super().__init__(flow.machine)
        self.setup = Script(flow.machine)
        self._flow = flow
        self._tensors: dict[Value, Tensor] = {}
        self._prepared = prepared
        self._preparing: dict[tuple[Const, Hashable], Tensor] = {}

    def __getitem__(self, value: Value) -> Tensor:
        if isinstance(value, Const) and value not in self._tensors:
            self._tensors[value] = Tensor.of(value.array, value)
        return self._tensors[value]

    def __setitem__(self, value: Value, tensor: Tensor) -> None:
        self._tensors[value] = tensor

    def __contains__(self, value: Value) -> bool:
        return value in self._tensors

    def dense_output(self, value: Value, order: Sequence[int] | None = None) -> Tensor:
        """Give a value a buffer of its own."""
        self[value] = Tensor.empty(value.type.sizes, order, 4 if value.dtype == BOOL else value.dtype.itemsize)
        return self[value]

    def output(self, value: Value, order: Sequence[int]) -> Tensor:
        """Give a value a place with its axes in `order`, in which rows of the innermost axis may be further apart.

        If the value goes into a concatenation, that place is its part of the result, so nothing is copied.
        """
        chain = [value]
        while chain[-1] not in self and (concat := self._concat_of(chain[-1])):
            chain.append(concat.output)
        outer = chain.pop()
        if outer not in self:
            self.dense_output(outer, order)
        for inner in reversed(chain):
            part = self.part_of(outer, outer.inputs.index(inner))
            rows = part.transpose(order)
            if rows.contiguous or (rows.shape[-1] > 1 and rows.pitch):
                self[inner] = part
            else:
                self.dense_output(inner, order)
            outer = inner
        return self[value]

    def _concat_of(self, value: Value) -> Node | None:
        return next((node for node in self._flow.readers[value] if isinstance(node.op, ops.Concat)), None)

    def part_of(self, joined: Value, index: int) -> Tensor:
        """Where the input at `index` lies in the result of a concatenation."""
        assert isinstance(joined.op, ops.Concat)
        axis = joined.op.axis
        start = sum(x.shape[axis] or 0 for x in joined.inputs[:index])
        return self[joined].slice(axis, start, start + joined.inputs[index].type.sizes[axis])

    def prepare(
        self, sources: Sequence[Tensor], form: Hashable, size: int, fill: Callable[[Script, Tensor], object]
    ) -> Tensor:
        """A vector of `size` four-byte elements that `fill` computes from `sources`, in the way that `form` names.

        From constants it is computed once for all plans of the model, and otherwise in each run.
        """
        result = Tensor.empty((size,))
        origins = [x.buffer.origin for x in sources if x.buffer.origin]
        if len(origins) < len(sources):
            fill(self, result)
            return result
        key = (form, *((how, x.offset, x.shape, x.strides) for (_, how), x in zip(origins, sources, strict=True)))
        origin = result.buffer.origin = origins[0][0], key
        result.buffer.array = self._prepared.get(origin[0], {}).get(key)
        if result.buffer.array is not None:
            return result
        if origin not in self._preparing:
            self._preparing[origin] = result
            fill(self.setup, result)
        return self._preparing[origin]

    def run_setup(self, run: Callable[[Script], None]) -> None:
        """Prepare the new weights. They lie in one block in the order of use, so prefetching runs on into the next."""
        buffers = [tensor.buffer for tensor in self._preparing.values()]
        block = allocate(sum(buffer.size + -buffer.size % ALIGNMENT for buffer in buffers))
        arrays = []
        for buffer in buffers:
            buffer.array, block = block[: buffer.size], block[buffer.size + -buffer.size % ALIGNMENT :]
            arrays.append(buffer.array)
        run(self.setup)
        for (constant, key), array in zip(self._preparing, arrays, strict=True):
            self._prepared.setdefault(constant, {})[key] = array
