"""Timing engines against each other. Each has its own process, and they take turns so that noise falls on all."""

import multiprocessing
import os
import platform
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np

TURN = 0.15  # seconds that an engine runs before the next one does
PAUSE = 0.05  # lets the last engine's spinning threads fall asleep


def race(contenders, inputs, *, seconds=2.0, tolerance=1e-3, excused=(), errors=None):
    """Median milliseconds by name. `contenders` maps names to (engine, *arguments).

    `inputs` is one dict for all, or a function from a name to one. Unless `tolerance` is None, every contender must
    agree with the first within that relative L2 error; one in `excused` is reported and still timed. A dict of
    `errors` receives the error of each.
    """
    with ExitStack() as stack:
        pipes, outputs = {}, {}
        for name, contender in contenders.items():
            pipes[name] = stack.enter_context(_worker(contender, inputs(name) if callable(inputs) else inputs))
            outputs[name] = pipes[name].recv()
        if tolerance is not None:
            _check_agreement(outputs, tolerance, excused, {} if errors is None else errors)
        times = {name: [] for name in pipes}
        for _ in range(max(3, round(seconds / TURN))):
            for name, pipe in pipes.items():
                time.sleep(PAUSE)
                pipe.send(TURN)
                times[name].append(1000 * statistics.median(pipe.recv()))
    return paired_medians(times)


def paired_medians(times):
    """The median of each contender's turns, after every round is brought to the pace of the median round.

    A shared host switches between speeds. Plain medians could then be a fast turn of one and a slow turn of another.
    """
    turns = np.array(list(times.values()))
    pace = np.exp(np.log(turns).mean(0))
    return dict(zip(times, (np.median(turns / pace, 1) * np.median(pace)).tolist(), strict=True))


def _check_agreement(outputs, tolerance, excused, errors):
    (first, expected), *others = outputs.items()
    for name, results in others:
        for want, got in zip(expected, results, strict=True):
            error = np.linalg.norm(got - want) / np.linalg.norm(want)
            errors[name] = max(errors.get(name, 0.0), float(error))
            if got.shape != want.shape or not error <= tolerance:
                complaint = f"{name} differs from {first}: relative L2 {error:.2g}"
                if name not in excused:
                    raise SystemExit(complaint)
                print(complaint, file=sys.stderr)


@contextmanager
def _worker(contender, inputs):
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    process = context.Process(target=_serve, args=(far, contender, inputs))
    process.start()
    far.close()
    try:
        yield near
    finally:
        process.kill()
        process.join()


def _serve(pipe, contender, inputs):
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    engine, *arguments = contender
    run = engine(*arguments)
    run(inputs)
    pipe.send(run(inputs))
    while True:
        turn, samples = pipe.recv(), []
        run(inputs)  # the others have emptied the caches
        while sum(samples) < turn:
            start = time.perf_counter()
            run(inputs)
            samples.append(time.perf_counter() - start)
        pipe.send(samples)


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def resident_megabytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def machine():
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in lines)}
    # A virtual machine's name is vague.
    family = f" (family {facts['cpu family']}, model {facts['model']})" if "cpu family" in facts else ""
    return f"{facts.get('model name', platform.machine())}{family}, {os.cpu_count()} cores"


def number(value):
    """With three significant digits, or as a whole number from 100 on."""
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def row(*cells):
    """One line of a Markdown table."""
    print("|", " | ".join(number(cell) if isinstance(cell, float) else str(cell) for cell in cells), "|", flush=True)


def header(*titles):
    """Starts a table, after the empty line that Markdown needs."""
    print()
    row(*titles)
    print("|---" * len(titles) + "|")
