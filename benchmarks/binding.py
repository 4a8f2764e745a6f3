"""What a new shape costs beyond its run, and memory over 2,000 shapes: `python -m benchmarks.binding`."""

import itertools
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np

import mnnconv
from benchmarks import engines, streams
from benchmarks.race import header, in_new_process, machine, resident_megabytes, row

BOUND_SHAPES = 20
CHECKPOINTS = (500, 1000, 1500, 2000)


def binding_costs(name, file):
    """The plans made, the milliseconds that they took, and the microseconds to bind a shape after a run of another."""
    session, planning, binding = mnnconv.Session(file), [], []
    executor = session._whole.executor

    def run(feeds):
        shapes, plans, start = [feeds[name].shape for name in session.inputs], executor.plans_made, time.perf_counter()
        executor.plan(shapes)
        (planning if executor.plans_made > plans else binding).append(time.perf_counter() - start)
        return list(session.run(feeds).values())

    for _ in itertools.islice(streams.timed_runs(name, run), 1 + BOUND_SHAPES):
        pass
    return len(planning), 1e3 * sum(planning), 1e6 * statistics.median(binding)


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
    print(f"\nOne thread, {machine()}\n")
    with tempfile.TemporaryDirectory() as folder:
        files = {name: streams.converted(name, Path(folder)) for name in streams.STREAMS}
        header("stream", "plans", "planning, ms", "binding a shape, µs")
        for name, file in files.items():
            row(name, *in_new_process(binding_costs, name, file))
        print()
        header("YuNet: added MB after this many shapes", *CHECKPOINTS)
        row("mnnconv", *in_new_process(memory, engines.ours, files["yunet"]))
        row("onnxruntime", *in_new_process(memory, engines.onnxruntime, streams.source_of("yunet")))


if __name__ == "__main__":
    main()
