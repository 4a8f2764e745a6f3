"""What a new shape costs beyond its run, and memory over 2,000 shapes: `python -m benchmarks.binding`."""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import mnnconv
from benchmarks import engines, networks, streams
from benchmarks.race import header, in_new_process, resident_megabytes, row

BOUND_SHAPES = 20
CHECKPOINTS = (500, 1000, 1500, 2000)


def binding_costs(name, file):
    """The plans made, their milliseconds, and the microseconds to bind a shape: after another, and after a run."""
    session, planning, after_a_run, seen = mnnconv.Session(file), [], [], []
    executor = session._whole.executor

    def seconds_to_plan(shapes):
        start = time.perf_counter()
        executor.plan(shapes)
        return time.perf_counter() - start

    def run(feeds):
        seen.append([feeds[name].shape for name in session.inputs])
        plans, seconds = executor.plans_made, seconds_to_plan(seen[-1])
        (planning if executor.plans_made > plans else after_a_run).append(seconds)
        return list(session.run(feeds).values())

    for _ in itertools.islice(streams.timed_runs(name, run), 1 + BOUND_SHAPES):
        pass
    in_a_row = map(seconds_to_plan, seen * 5)
    return len(planning), 1e3 * sum(planning), 1e6 * statistics.median(in_a_row), 1e6 * statistics.median(after_a_run)


def small_photos():
    """The smallest batches of photos with sides of 64 pixels or more, in a random order."""
    shapes = itertools.product(range(1, 60), [3], range(64, 2048, 32), range(64, 2048, 32))
    return np.random.default_rng(0).permutation(sorted(shapes, key=np.prod)[: CHECKPOINTS[-1]])


def memory(engine, path):
    """The megabytes that running has added, after each of the CHECKPOINTS."""
    shapes, run = small_photos(), engine(path, 1)
    pixels, before, added = np.ones(shapes.prod(1).max(), np.float32), resident_megabytes(), []
    for count, shape in enumerate(shapes, 1):
        run({"input": pixels[: shape.prod()].reshape(shape)})
        if count in CHECKPOINTS:
            added.append(resident_megabytes() - before)
    return added


def main():
    with tempfile.TemporaryDirectory() as folder:
        files = {name: streams.converted(name, Path(folder)) for name in streams.STREAMS}
        header("Stream", "Plans", "Planning, ms", "Binding a shape, µs", "Binding after a run, µs")
        for name, file in files.items():
            row(networks.TITLES[name], *in_new_process(binding_costs, name, file))
        header("YuNet: added MB after this many shapes", *CHECKPOINTS)
        row("mnnconv", *in_new_process(memory, engines.ours, files["yunet"]))
        row("onnxruntime", *in_new_process(memory, engines.onnxruntime, streams.source_of("yunet")))


if __name__ == "__main__":
    main()
