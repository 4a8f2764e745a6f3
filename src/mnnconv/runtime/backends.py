"""The backends that a user can name."""

from __future__ import annotations

from mnnconv.ir import Graph
from mnnconv.ir.packed import unpack_weights
from mnnconv.runtime.backend import Backend
from mnnconv.runtime.options import SessionOptions


def create(options: SessionOptions | None = None, fixed_shapes: bool = False) -> list[Backend]:
    """The backends that `options` stand for, in order of preference. The reference needs none: NumPy runs it all."""
    options = options or SessionOptions()
    if options.backend == "reference":
        return []
    from mnnconv.runtime.cpu import CpuBackend

    if options.backend == "cpu":
        return [CpuBackend(options.threads, half=options.precision == "half", fixed_shapes=fixed_shapes)]
    from mnnconv.runtime.gpu.backend import GpuBackend

    return [GpuBackend(options), CpuBackend(options.threads)]


def with_usable_weights(graph: Graph, options: SessionOptions) -> Graph:
    """`graph` with its packed weights as the backends of `options` multiply them: as floats, or as they are."""
    if options.activations == "float":
        return unpack_weights(graph)
    from mnnconv.runtime.cpu.blocks import with_block_layers

    return with_block_layers(graph)
