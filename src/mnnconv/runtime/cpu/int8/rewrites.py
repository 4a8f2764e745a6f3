"""Rewrites that keep tensors in bytes. None changes a result.

A Quantize moves up and a Dequantize moves down, past ops that only pick elements. What lies between the two and
computes each element from one byte becomes a table; that includes a change of scale, or of sign.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from mnnconv import passes
from mnnconv.ir import I8, U8, Const, Graph, Node, Value, ancestors, constant, ops, replay, rewrite
from mnnconv.runtime.cpu.int8.operands import byte_type, is_bytes, is_rounding
from mnnconv.runtime.cpu.int8.ops import Lookup, MaxPool
from mnnconv.runtime.cpu.int8.patterns import as_quantization_op
from mnnconv.runtime.cpu.int8.pooling import can_pool
from mnnconv.runtime.cpu.machine import Machine
from mnnconv.schema.int8.grid import Grid
from mnnconv.schema.int8.movement import REARRANGING, moves

_EVERY_BYTE = np.arange(256, dtype=U8)
_MAX_HOIST = 16  # ops that a Quantize moves past, which bounds the recursion


def in_bytes(graph: Graph, machine: Machine) -> Graph:
    """Every Quantize and Dequantize of an activation gets the kind of byte that the machine multiplies."""
    if not any(isinstance(node.op, ops.Quantize | ops.Dequantize) for node in graph.nodes):
        return graph
    plain = rewrite(graph, _recognised)
    if plain is not graph:  # a file may have rounded one tensor in both ways
        plain = passes.tidy(plain)
    return rewrite(plain, partial(_rule, byte_type(machine)))


def _recognised(node: Node) -> Value | None:
    y = as_quantization_op(node.outputs[0])
    return y and _restated(y, I8, ops.Quantize())


def _restated(y: Value, byte: np.dtype, quantize: Callable[[Value, Value, Value], Value]) -> Value:
    """The result of a Quantize or a Dequantize, by way of one for the dtype `byte`."""
    x, scale, zero = y.inputs
    parameters = Const(np.float32(scale.items[0])), Const(_as(byte, np.array(zero.items[0], zero.dtype)))
    if is_bytes(y):
        return ops.Dequantize()(_converted(x, byte), *parameters)
    return _converted(quantize(x, *parameters), y.dtype)


def _rule(byte: np.dtype, node: Node) -> Value | None:
    if is_rounding(node) or is_bytes(node.outputs[0]):
        return _restated(node.output, byte, lambda x, scale, zero: _hoisted(x, partial(_quantized, scale, zero)))
    data = node.inputs[node.op.data]
    if not data or not all(map(is_bytes, data)) or len({Grid.of(x) for x in data}) > 1:
        return None
    integers = _on_integers(node, [x.inputs[0] for x in data], data[0].inputs[2])
    return integers and ops.Dequantize()(integers, *data[0].inputs[1:])


def _on_integers(node: Node, integers: list[Value], zero: Value) -> Value | None:
    if isinstance(node.op, ops.Pool) and node.op.kind == "max" and can_pool(node):
        return MaxPool(node.op)(*integers)
    if not moves(node):
        return None
    others = node.inputs[len(integers) :]
    return node.op(*integers, *((others[0], zero) if isinstance(node.op, ops.Pad) else others))


def _as(dtype: np.dtype, integers: np.ndarray) -> np.ndarray:
    """Convert between int8 and uint8 by shifting the range by 128."""
    return integers if integers.dtype == dtype else np.asarray(integers.view(U8) ^ np.uint8(128)).view(dtype)


def _converted(q: Value, dtype: np.dtype) -> Value:
    if q.dtype == dtype:
        return q
    table = _as(dtype, _EVERY_BYTE.view(q.dtype))
    return _hoisted(q, lambda source: _looked_up(source, table))


def _hoisted(x: Value, function: Callable[[Value], Value], reach: int = _MAX_HOIST) -> Value:
    """An element-wise `function` of `x`, applied ahead of the ops that only arrange the elements of `x`."""
    if not reach or not isinstance(x.op, (*REARRANGING, ops.Concat)) or x.uses > 1:
        return function(x)
    data = x.inputs[x.op.data]
    if any(part.fixed for part in data):
        return function(x)
    return x.op(*(_hoisted(part, function, reach - 1) for part in data), *x.inputs[len(data) :])


def _looked_up(q: Value, table: np.ndarray) -> Value:
    if isinstance(q.op, Lookup):
        q, table = q.inputs[0], table[np.asarray(constant(q.inputs[1])).view(U8)]
    unchanged = table.dtype == q.dtype and np.array_equal(table.view(U8), _EVERY_BYTE)
    return q if unchanged else Lookup()(q, table)


def _quantized(scale: Value, zero: Value, x: Value) -> Value:
    """Quantize `x`. It becomes a table look-up if `x` comes from one tensor of bytes by element-wise ops."""
    y = ops.Quantize()(x, scale, zero)
    nodes = list(ancestors([x], lambda value: not _is_elementwise(value)))
    operands = (node.inputs[:1] if isinstance(node.op, Lookup) else node.inputs for node in nodes)
    inputs = {value for values in operands for value in values if value.node not in nodes}
    tensors = [value for value in inputs if not (isinstance(value, Const) and value.array.size == 1)]
    if len(tensors) != 1 or (q := tensors[0]).dtype not in (I8, U8) or q.shape != x.shape or not y.node:
        return y
    mapping: dict[Value, Value] = {q: Const(_EVERY_BYTE.view(q.dtype))}
    replay([*nodes, y.node], mapping)
    return _looked_up(q, np.ravel(np.asarray(constant(mapping[y]))))


def _is_elementwise(x: Value) -> bool:
    """Whether a table can take over the op that makes `x`. It stops at any other op that gives bytes."""
    arithmetic = x.op is not None and x.op.elementwise and x.dtype not in (I8, U8)
    return arithmetic or is_bytes(x) or isinstance(x.op, Lookup)
