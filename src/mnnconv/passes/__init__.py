"""Rewrites that keep a graph's meaning: folding, fusion, layout, and the merging of recurrent cells."""

from __future__ import annotations

from mnnconv.ir import Graph, ops
from mnnconv.passes import (
    activations,
    algebra,
    attention,
    cells,
    dense,
    fusion,
    integer_products,
    late_norms,
    layout,
    norms,
    quantized,
    random,
    rotary,
    shapes,
    windows,
)
from mnnconv.passes.branches import merge_branches
from mnnconv.passes.driver import report, run
from mnnconv.passes.fixed_nms import fuse_fixed_size_nms
from mnnconv.passes.float16_range import fit_float16

__all__ = ["delay_norms", "merge_branches", "optimize", "tidy"]

_SIMPLIFY = (
    *shapes.RULES,
    *algebra.RULES,
    *quantized.RULES,
    *random.RULES,
    *integer_products.RULES,
    dense.matmul_to_dense,
    dense.unflatten_dense,
)
_FINISH = (
    *_SIMPLIFY,
    *shapes.AFTER_LAYOUT,
    dense.permute_dense_weights,
    windows.fold_space_to_batch,
    integer_products.split_integer_sums,
)
_RECOGNISE = (*_SIMPLIFY, *activations.RULES, norms.find_normalisation)
_FUSE = (windows.fold_pad, norms.ungroup_channels)
_TIDY = (
    *shapes.RULES,
    *shapes.AFTER_LAYOUT,
    dense.pointwise_conv_to_dense,
    dense.unflatten_dense,
    fuse_fixed_size_nms,
)


def optimize(graph: Graph, *, level: int = 1, keep_float16: bool = True, rescale: bool = True) -> Graph:
    """The graph to write to a file. Level 0 folds, removes duplicates and settles the layout, but fuses nothing
    and keeps every tensor at its own scale.

    Without `keep_float16`, scales fold into float16 weights too, which suits weights that are to be rounded anew.
    Without `rescale`, no tensor is scaled to fit float16's range.
    """
    graph = run(graph, _SIMPLIFY)
    if level:
        graph = cells.merge(run(graph, _RECOGNISE), _SIMPLIFY)
    settled = layout.settle(graph)
    report("layout", graph, settled)
    if not level:
        return run(settled, _FINISH)
    folds = fusion.RULES_KEEPING_FLOAT16 if keep_float16 else fusion.RULES
    fused = run(settled, (*_FINISH, *folds, *_FUSE))
    return fit_float16(fused) if rescale else fused


def tidy(graph: Graph, *, recognise: bool = False) -> Graph:
    """A quick clean-up of a graph that was read from a file or specialised. It copies no weight.

    With `recognise`, it also finds the composite ops that backends have kernels for: attention and rotary embedding.
    """
    return run(graph, (*_TIDY, *attention.RULES, *rotary.RULES) if recognise else _TIDY, sweeps=2)


def delay_norms(graph: Graph) -> Graph:
    """For a backend whose layer norm reads rows from any layout, and writes them in order."""
    has_norms = any(isinstance(node.op, ops.LayerNorm) for node in graph.nodes)
    return run(graph, late_norms.RULES, sweeps=1) if has_norms else graph
