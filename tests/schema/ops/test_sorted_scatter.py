"""Scatters that combine by sorting."""

import numpy as np
import pytest

from mnnconv import schema
from mnnconv.ir import F32, I32, ops
from mnnconv.schema.ops import sorted_scatter
from tests.schema.cases import check, graph_of, ints
from tests.support import assert_close

KINDS = [("max", F32), ("min", F32), ("max", I32), ("min", I32), ("add", I32)]


def arrays(count, dtype, cells=50):
    return ints(cells).astype(dtype), ints(count, low=0, high=cells - 5), ints(count, low=-999, high=999).astype(dtype)


@pytest.mark.parametrize(("combine", "dtype"), KINDS)
def test_more_updates_than_one_digit_counts(combine, dtype):
    check(ops.ScatterElements(0, combine), *arrays(2500, dtype))


@pytest.mark.parametrize("unknown", [False, True])
@pytest.mark.parametrize("count", [1, 300, 40000])
@pytest.mark.parametrize(("combine", "dtype"), KINDS)
def test_the_order_of_writes_does_not_matter(combine, dtype, count, unknown, tmp_path, monkeypatch):
    def in_any_order(self, x, indices, updates):
        order, y = np.random.default_rng(0).permutation(len(indices)), x.copy()
        y[indices[order]] = updates[order]
        return y

    op, given = ops.ScatterElements(0, combine), arrays(count, dtype, cells=count // 4 + 9)
    expected = op.eval(*given)
    schema.write(graph_of(op, *given, unknown=unknown), tmp_path / "model.mnn", source="ONNX")
    monkeypatch.setattr(ops.ScatterElements, "eval", in_any_order)
    (found,) = schema.read(tmp_path / "model.mnn").graph.eval(given)
    assert_close(found, expected, 0)


def test_more_updates_than_the_keys_hold(monkeypatch):
    monkeypatch.setattr(sorted_scatter, "_MAX_UPDATES", 20)
    check(ops.ScatterElements(0, "max"), *arrays(300, F32))
