"""The rounding that stock's low-memory mode does at run time, as ops, so that its error can be measured.

A layer with integer weights and no static ranges rounds each row of its unfolded input to integers from -127 to 127,
with a scale of that row's own. A row is a token, or the channels under a window.
"""

from __future__ import annotations

from mnnconv.ir import Const, Graph, Node, Value, named, ops, replay
from mnnconv.quantize.placement import Readers, is_depthwise, readers_of

_LARGEST = 127
_LEAST_PEAK = 1e-20


def rounded_at_run_time(graph: Graph) -> Graph:
    """`graph` with the inputs of its dynamic layers rounded."""
    readers = readers_of(graph)
    mapping: dict[Value, Value] = {}
    for node in graph.nodes:
        if _is_dynamic(node, readers):
            x, *parameters = (mapping.get(x, x) for x in node.inputs)
            with named(node.name):
                mapping[node.output] = node.op(_rounded(node, x), *parameters)
        else:
            replay([node], mapping)
    return Graph(graph.inputs, {name: mapping.get(y, y) for name, y in graph.outputs.items()})


def _is_dynamic(node: Node, readers: Readers) -> bool:
    if not isinstance(node.op, ops.Conv | ops.Dense) or is_depthwise(node):
        return False
    x, w, _ = node.inputs
    is_static = isinstance(x.op, ops.Dequantize) and _is_quantized(node.output, readers)
    return w.fixed and not isinstance(w, Const) and not is_static


def _is_quantized(y: Value, readers: Readers) -> bool:
    if len(readers[y]) != 1 or (reader := readers[y][0]) is None:
        return False
    if isinstance(reader.op, ops.Clip):
        return _is_quantized(reader.output, readers)
    return isinstance(reader.op, ops.Quantize)


def _rounded(layer: Node, x: Value) -> Value:
    """An element is in several windows, each with a scale. The window that is centred on it stands for them."""
    axis = x.rank - 1 if isinstance(layer.op, ops.Dense) else 1
    peaks = ops.Reduce("max", (axis,), keepdims=True)(ops.Unary("abs")(x))
    window = layer.inputs[1].type.sizes[2:]
    if set(window) - {1}:
        ones, pads = (1,) * len(window), tuple((size // 2, (size - 1) // 2) for size in window)
        peaks = ops.Pool(kind="max", window=window, strides=ones, dilations=ones, pads=pads)(peaks)
    scale = ops.Binary("max")(peaks, _LEAST_PEAK) * (1 / _LARGEST)
    return ops.Unary("round")(x / scale) * scale
