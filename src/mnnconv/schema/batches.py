"""Another batch than a file stores. Stock resizes a model to it, and its converter keeps files fit for that.

Ours are not: they fold every size that is fixed into constants.
"""

from __future__ import annotations

from collections.abc import Mapping
from copy import copy

from mnnconv.ir import Dims
from mnnconv.schema import tables as t


def is_resizable(net: t.Net) -> bool:
    """Stock's converter gives a file a UUID, or else is too old to name its version."""
    return bool(net.mnn_uuid) or not (net.extraInfo and net.extraInfo.version)


def for_batch(net: t.Net, fed: Mapping[str, Dims]) -> t.Net:
    """`net` with its batch left open, if an input is to be `fed` with another. Otherwise `net` itself.

    A name that is not an input's stands for the first input. Every input that starts with that size has the batch.
    """
    inputs = {net.tensorName[op.outputIndexes[0]]: op.main for op in net.oplists if isinstance(op.main, t.Input)}
    if not inputs or not is_resizable(net):
        return net
    pairs = ((inputs.get(name, next(iter(inputs.values()))).dims, shape) for name, shape in fed.items())
    stale = {dims[0] for dims, shape in pairs if len(dims) == len(shape) > 0 and 0 <= dims[0] != shape[0]}
    if not stale:
        return net

    def opened(op: t.Op) -> t.Op:
        if not isinstance(op.main, t.Input) or stale.isdisjoint(op.main.dims[:1]):
            return op
        op, table = copy(op), copy(op.main)
        op.main, table.dims = table, [-1, *table.dims[1:]]
        return op

    resized = copy(net)
    resized.oplists = list(map(opened, net.oplists))
    return resized
