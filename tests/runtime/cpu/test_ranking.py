import numpy as np
import pytest

from mnnconv.ir import F32, ops
from mnnconv.ir.ops.fixed_nms import FixedSizeNMS
from mnnconv.runtime.cpu import CpuBackend
from mnnconv.runtime.executor import Executor
from tests.runtime.cpu.harness import trace
from tests.support import randn


@pytest.mark.parametrize("largest", [True, False])
def test_top_k_keeps_the_order_of_equals_and_puts_nan_last(check, largest):
    x = np.round(randn(3, 131, 2) * 4)
    x[0, 5:9, 0], x[1, :, 1] = [np.nan, np.inf, -np.inf, -np.nan], np.nan
    for axis, k in [(1, 1), (1, 7), (1, 131), (0, 2), (2, 1)]:
        steps = check(lambda x, axis=axis, k=k: ops.TopK(axis, largest).apply(x, k), x, tolerance=0)
        assert steps == ["top k"]


@pytest.mark.parametrize(
    ("count", "limit", "iou", "least"),
    [
        (150, 1000, 0.5, -np.inf),
        (150, 17, 0.25, 0),
        (40, 40, 0, 0.5),
        (9, 5, -1, 0),
        (9, 5, 1, 9),
        (9, -1, 1, 0),
        (0, 5, 1, 0),
    ],
)
def test_suppression(backend, count, limit, iou, least):
    """Whole numbers make boxes that are empty or equal, overlaps that meet the threshold exactly, and equal scores."""
    boxes, scores = np.round(randn(2, count, 4) * 3), np.round(randn(2, 3, count) * 8) / 8
    boxes[:, 3:4, 1] = scores[:, :, 5:6] = np.nan
    arrays = [boxes, scores, np.array(limit, np.int32), np.array(iou, F32), np.array(least, F32)]
    graph = trace(ops.NonMaxSuppression(), *arrays)
    np.testing.assert_array_equal(
        backend.eager_kernel(graph.nodes[0]).compute(*arrays), graph.eval(arrays)[0], strict=True
    )


@pytest.mark.parametrize("count", [3, 70])
def test_suppression_of_a_fixed_size(check, count):
    check(FixedSizeNMS(count, 0.3, -0.5), randn(50, 4), randn(50), tolerance=0)


@pytest.mark.parametrize(("filler", "planned"), [(-1, True), (0, False)])
def test_suppression_that_is_filled_up_is_part_of_the_plan(filler, planned):
    def detect(boxes, scores):
        rows = ops.NonMaxSuppression()(boxes, scores, 40, 0.3, 0.0)
        filled = ops.Concat(0)(ops.Gather(1)(rows, 2), np.full(40, filler, np.int32))
        return ops.Gather(0)(filled, np.arange(40, dtype=np.int32))

    arrays, timings = [randn(1, 50, 4), randn(1, 1, 50)], []
    graph = trace(detect, *arrays)
    np.testing.assert_array_equal(Executor(graph, [CpuBackend()]).run(arrays, timings)[0], graph.eval(arrays)[0])
    assert all(timing.backend == "cpu" for timing in timings) == planned


def test_suppression_of_a_varying_number_of_boxes_runs_in_its_kernel():
    def detect(boxes, scores):
        likely = ops.NonZero()(ops.Binary("gt")(scores, 0.0)).reshape(-1)
        chosen = ops.Gather(0)(boxes, likely).unsqueeze(0), ops.Gather(0)(scores, likely).unsqueeze(0, 1)
        return ops.NonMaxSuppression()(*chosen, 10, 0.3, 0.0)

    arrays, timings = [randn(50, 4), randn(50)], []
    graph = trace(detect, *arrays)
    np.testing.assert_array_equal(Executor(graph, [CpuBackend()]).run(arrays, timings)[0], graph.eval(arrays)[0])
    assert (timings[-1].kernel, timings[-1].backend) == ("suppress", "cpu")
