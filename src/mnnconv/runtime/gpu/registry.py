"""The ops that the GPU backend runs."""

from __future__ import annotations

from mnnconv.ir import BOOL, DTYPES, F32, I32, Op, ops
from mnnconv.runtime.gpu import attention, dense, elementwise, excitation, norms, reduction, separable, shuffles, vec4
from mnnconv.runtime.gpu.builder import Builder
from mnnconv.runtime.gpu.convolution import can_convolve, convolution
from mnnconv.runtime.gpu.images import sampling
from mnnconv.runtime.gpu.script import MAX_LOOPS
from mnnconv.runtime.gpu.windows import planar
from mnnconv.runtime.planning.append import Append, append
from mnnconv.runtime.planning.dataflow import Dataflow
from mnnconv.runtime.planning.registry import (
    ELEMENTWISE,
    Entry,
    Registry,
    constant_parameters,
    movement_entries,
    unfused,
)

FLOATS, WORDS = {F32}, {F32, I32, BOOL}

ENTRIES: dict[type[Op], Entry] = {
    **dict.fromkeys([ops.Conv, ops.ConvTranspose], Entry(convolution, FLOATS, can_convolve)),
    ops.Dense: Entry(dense.dense, FLOATS, dense.can_multiply),
    ops.MatMul: Entry(dense.matmul, FLOATS, dense.can_multiply),
    ops.Attention: Entry(unfused(attention.attention), FLOATS, attention.can_attend),
    ops.Rotary: Entry(unfused(attention.rotary)),
    ops.Pool: Entry(sampling, FLOATS, planar),
    ops.Resize: Entry(sampling, FLOATS, lambda node: planar(node) and constant_parameters(node)),
    ops.Reduce: Entry(unfused(reduction.reduce)),
    ops.ArgReduce: Entry(unfused(reduction.arg_reduce), FLOATS, reduction.can_rank),
    ops.Softmax: Entry(unfused(reduction.softmax)),
    ops.LayerNorm: Entry(unfused(norms.layer_norm)),
    ops.GroupNorm: Entry(unfused(norms.group_norm)),
    ops.Cast: Entry(unfused(elementwise.cast), DTYPES),
    **dict.fromkeys([ops.Quantize, ops.Dequantize], Entry(unfused(elementwise.quantization), DTYPES)),
    ops.Gather: Entry(unfused(elementwise.gather), DTYPES),
    **dict.fromkeys(ELEMENTWISE, Entry(elementwise.elementwise, WORDS, elementwise.can_compute)),
    Append: Entry(unfused(append)),
    **movement_entries(DTYPES, MAX_LOOPS),
}

REGISTRY: Registry[Dataflow, Builder] = Registry(
    entries=ENTRIES,
    fusions=[excitation.match, separable.match, dense.match_norm, shuffles.match],
    dtypes=DTYPES,
    max_rank=MAX_LOOPS,
    max_elements=vec4.MAX_ELEMENTS,
)
