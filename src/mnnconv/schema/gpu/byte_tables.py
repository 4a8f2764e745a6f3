"""Tables of bytes, such as quantized embeddings, held four to an int32.

The Module API moves every constant that a run reads to the GPU, and Vulkan's image build copies bytes as if they were
words. A row is cut into quarters, and the lowest byte of its words holds the first.
"""

from __future__ import annotations

import numpy as np

from mnnconv.ir import I8, I32, U8, Const, Node, Value, named, ops
from mnnconv.schema.idioms import same, source_through

_SHL, _SHR, _AND = ops.Binary("shl"), ops.Binary("shr"), ops.Binary("and")
_SHIFTS = np.array([[0], [8], [16], [24]], I32)


def is_byte_lookup(node: Node) -> bool:
    """Whether a node picks rows from a constant of bytes, which then takes no more memory than in the source."""
    if not isinstance(node.op, ops.Gather) or node.op.axis or not isinstance(table := node.inputs[0], Const):
        return False
    return table.dtype in (I8, U8) and table.rank > 1 and node.inputs[1].dtype.itemsize > 1


def lookup_of_words(y: Value) -> Value | None:
    assert y.node
    if not is_byte_lookup(y.node):
        return None
    table, ids = y.inputs
    assert isinstance(table, Const)
    rows = table.array.reshape(len(table.array), -1)
    length = rows.shape[1]
    quarters = np.pad(rows, [(0, 0), (0, -length % 4)]).reshape(len(rows), 4, -1)
    words = np.ascontiguousarray(quarters.transpose(0, 2, 1)).view(I32)[..., 0]
    picked = _bytes_of(y.node.op(words, ids), table.dtype)
    picked = picked.slice(-1, 0, length) if length % 4 else picked
    return picked if table.rank == 2 else picked.reshape(*[0] * ids.rank, *table.type.sizes[1:])


def _bytes_of(words: Value, dtype: np.dtype) -> Value:
    repeated = words.unsqueeze(words.rank - 1)
    quarters = _SHR(_SHL(repeated, 24 - _SHIFTS), 24) if dtype == I8 else _AND(_SHR(repeated, _SHIFTS), 255)
    return quarters.reshape(*[0] * (words.rank - 1), 4 * words.dim(-1)).astype(dtype)


def plain_lookup(y: Value) -> Value | None:
    """The lookup of whole words' bytes. What crops and reshapes its rows stays."""
    if y.dtype not in (I8, U8):
        return None
    match picked := source_through(y.inputs[0], ops.Reshape, ops.Binary, ops.Binary, ops.Unsqueeze):
        case Value(op=ops.Gather(0) as op, node=Node(name=name), inputs=[Const() as words, ids]):
            if words.dtype == I32 and words.rank == 2 and same(y, _bytes_of(picked, y.dtype)):
                quarters = np.ascontiguousarray(words.array)[..., None].view(y.dtype).transpose(0, 2, 1)
                with named(name):
                    return op(quarters.reshape(len(quarters), -1), ids)
    return None
