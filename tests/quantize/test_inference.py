import itertools
import logging
import threading

import numpy as np
import pytest

from mnnconv.data.samples import Sample
from mnnconv.errors import UsageError
from mnnconv.ir import Graph, ops
from mnnconv.parallel import ordered_map
from mnnconv.quantize.inference import Runner, counted
from mnnconv.quantize.reconstruction import samples_that_fit
from tests.support import placeholders, randn


def model_and_samples(count, *shape):
    (x,) = placeholders({"x": randn(*shape)})
    samples = [Sample(f"sample {i}", [x], lambda i=i: {"x": np.full(shape, i, np.float32)}) for i in range(count)]
    return Graph([x], {"y": ops.RELU(x * 2)}), samples


def test_samples_run_side_by_side_and_come_in_order():
    graph, samples = model_and_samples(40, 1, 8)
    together = threading.Barrier(2, timeout=20)

    def summarize(number, arrays):
        together.wait()
        return number, arrays[0].max()

    assert list(Runner(samples, 2).summaries(graph, graph.results, summarize)) == [(i, 2 * i) for i in range(40)]


def test_a_workers_error_names_its_sample():
    graph, samples = model_and_samples(40, 1, 8)
    samples[25] = Sample("the odd one", graph.inputs, lambda: {"x": randn(1, 9)})
    with pytest.raises(UsageError, match="the odd one"):
        list(Runner(samples, 2).stream(graph, graph.results))


def test_workers_do_not_run_ahead_of_the_reader():
    numbers = itertools.count()
    assert next(ordered_map(abs, numbers, 2)) == 0
    assert next(numbers) == 3


def test_more_samples_take_no_more_memory():
    graph, samples = model_and_samples(3000, 1, 16, 32, 32)
    assert len(samples_that_fit(graph, Runner(samples))) == len(samples_that_fit(graph, Runner(samples[:100])))


def test_the_time_left_follows_the_costs(monkeypatch, caplog):
    clock = iter([0, 0, 30])
    monkeypatch.setattr("mnnconv.progress.time", type("Clock", (), {"monotonic": staticmethod(lambda: next(clock))}))
    with caplog.at_level(logging.INFO, "mnnconv"):
        assert list(counted("ab", "Fitting", [3, 1])) == ["a", "b"]
    assert caplog.messages == ["Fitting", "Fitting: 75%, about 10 s left"]
