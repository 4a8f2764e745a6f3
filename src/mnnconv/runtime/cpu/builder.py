"""The state of one graph's translation: where each value lives, and which weights must be prepared."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence

from mnnconv.ir import Const
from mnnconv.memory import ALIGNMENT, allocate
from mnnconv.runtime.cpu.machine import Machine
from mnnconv.runtime.cpu.memory import Prepared
from mnnconv.runtime.cpu.script import Script
from mnnconv.runtime.planning.flow import Flow
from mnnconv.runtime.planning.tensor import Buffer, Tensor
from mnnconv.runtime.planning.views import Views


class Builder(Script, Views):
    """The script of a run. `setup` is the script that runs once, ahead of it, to prepare the weights."""

    def __init__(self, flow: Flow, machine: Machine, prepared: Prepared) -> None:
        Script.__init__(self, machine)
        Views.__init__(self, flow)
        self.setup = Script(machine)
        self._prepared = prepared
        self._preparing: dict[tuple[Const, Hashable], Tensor] = {}

    def prepare(
        self, sources: Sequence[Tensor], form: Hashable, size: int, fill: Callable[[Script, Tensor], object]
    ) -> Tensor:
        """A vector of `size` four-byte elements that `fill` computes from `sources`, in the way that `form` names.

        From constants it is computed once for all plans of the model, and otherwise in each run.
        """
        result = Tensor(Buffer(4 * size), (size,), (1,))
        origins = [x.buffer.origin for x in sources if x.buffer.origin]
        if len(origins) < len(sources):
            fill(self, result)
            return result
        key = (form, *[(how, x.offset, x.shape, x.strides) for (_, how), x in zip(origins, sources, strict=True)])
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
