"""Another batch than a file stores. Stock resizes a model to it, and its converter keeps files fit for that.

Ours are not: they fold every size that is fixed into constants.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping
from copy import copy

from mnnconv.ir import Dims
from mnnconv.schema import tables as t
from mnnconv.schema.raising import input_type


def is_resizable(net: t.Net) -> bool:
    """Stock's converter gives a file a UUID, or else is too old to name its version."""
    return bool(net.mnn_uuid) or not (net.extraInfo and net.extraInfo.version)


def outgrown(stored: Mapping[str, Dims], fed: Mapping[str, Dims]) -> frozenset[str]:
    """The inputs whose first size is a batch that those which are `fed` do not keep to.

    A name that is not an input's stands for the first input.
    """
    first = next(iter(stored.values()), ())
    pairs = ((stored.get(name, first), shape) for name, shape in fed.items())
    stale = {dims[0] for dims, shape in pairs if len(dims) == len(shape) > 0 and dims[0] not in (None, shape[0])}
    return frozenset(name for name, dims in stored.items() if dims and dims[0] in stale)


def opened(net: t.Net, names: Collection[str]) -> t.Net:
    """`net` with the first size of these inputs left open."""
    resized = copy(net)
    resized.oplists = list(net.oplists)
    for position, op in enumerate(net.oplists):
        if isinstance(op.main, t.Input) and net.tensorName[op.outputIndexes[0]] in names:
            resized.oplists[position], table = copy(op), copy(op.main)
            resized.oplists[position].main, table.dims = table, [-1, *table.dims[1:]]
    return resized


def for_batch(net: t.Net, fed: Mapping[str, Dims]) -> t.Net:
    """`net`, with its batch left open if it is resizable and is to be `fed` another."""
    if not fed or not is_resizable(net):
        return net
    inputs = ((net.tensorName[op.outputIndexes[0]], op.main) for op in net.oplists if isinstance(op.main, t.Input))
    return opened(net, outgrown({name: input_type(table).shape for name, table in inputs}, fed))
