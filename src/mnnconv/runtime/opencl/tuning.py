"""Timing the ways to do one thing against each other."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from typing import Any

from mnnconv.kernels import _opencl
from mnnconv.runtime.opencl.commands import Command, Launch, bind, share
from mnnconv.runtime.opencl.devices import cl
from mnnconv.runtime.opencl.memory import Pool
from mnnconv.runtime.opencl.workshop import Workshop

# What a launch costs beyond the time that its event shows.
LAUNCH_SECONDS = 1e-6
# After a first run each, those within this factor of the best run this many times more.
CLOSE, REPEATS = 2.0, 5
_MISFITS = (cl.status_code.INVALID_WORK_GROUP_SIZE, cl.status_code.OUT_OF_RESOURCES)


def seconds_of(event: Any) -> float:
    return (event.profile.end - event.profile.start) * 1e-9


def measure(shop: Workshop, trials: Sequence[Sequence[Launch]]) -> list[float]:
    """The least time of each trial, or infinity if the device cannot run it.

    They run on zeros in memory of their own, so no weight is prepared for a way that loses.
    """
    launches = [launch for trial in trials for launch in trial]
    places = share(Pool(shop.device), launches, {})
    shop.queue.finish()
    for memory in {place.memory for place in places.values()}:
        cl.enqueue_fill_buffer(shop.timed_queue, memory.buffer, bytes(4), 0, memory.size)
    commands = iter(bind(shop, launches, places))
    bound = [list(itertools.islice(commands, len(trial))) for trial in trials]
    first = [_fastest(shop, trial, 2) for trial in bound]
    limit = CLOSE * min(first)
    return [min(t, _fastest(shop, trial, REPEATS)) if t < limit else t for t, trial in zip(first, bound, strict=True)]


def _fastest(shop: Workshop, commands: Sequence[Command], runs: int) -> float:
    try:
        events = [[command.enqueue(shop.timed_queue) for command in commands] for _ in range(runs)]
    except _opencl.DriverError as error:
        if error.args[0] not in _MISFITS:
            raise
        return math.inf
    finally:
        shop.timed_queue.finish()
    return min(sum(seconds_of(event) + LAUNCH_SECONDS for event in run) for run in events)
