"""Timing the ways to do one thing against each other.

Each is launched many times in a row and timed by the clock. That gives the device's time or the host's cost of
launching, whichever is longer, as in a real run. An event's own time would blur kernels of a few microseconds.
"""

from __future__ import annotations

import itertools
import math
import time
from collections.abc import Sequence

from mnnconv.kernels import _opencl
from mnnconv.runtime.opencl.commands import Command, Launch, bind, share
from mnnconv.runtime.opencl.devices import cl
from mnnconv.runtime.opencl.memory import Pool
from mnnconv.runtime.opencl.workshop import Workshop

# After two single runs each, those within CLOSE times the best get ROUNDS turns of about TURN seconds. A run that
# takes LONG seconds needs no more.
CLOSE, ROUNDS, TURN, LONG = 2.0, 3, 4e-4, 1e-2
# The most promising come first, so at the default level no more are tried once one run of each adds up to this.
PATIENCE = 0.2
_MISFITS = (cl.status_code.INVALID_WORK_GROUP_SIZE, cl.status_code.OUT_OF_RESOURCES)


def measure(shop: Workshop, trials: Sequence[Sequence[Launch]]) -> list[float]:
    """The least time of each trial, or infinity if it was not tried or the device cannot run it.

    They run on zeros in memory of their own, so no weight is prepared for a way that loses.
    """
    launches = [launch for trial in trials for launch in trial]
    places = share(Pool(shop.device), launches, {})
    for memory in {place.memory for place in places.values()}:
        cl.enqueue_fill_buffer(shop.queue, memory.buffer, bytes(4), 0, memory.size)
    commands = iter(bind(shop, launches, places))
    bound = [list(itertools.islice(commands, len(trial))) for trial in trials]
    times, spent = [math.inf] * len(bound), 0.0
    for i, trial in enumerate(bound):
        if spent < PATIENCE or shop.tuning == "wide":
            times[i] = min(_seconds(shop, trial, 1) for _ in range(2))
            spent += times[i] if math.isfinite(times[i]) else 0
    close = [i for i, seconds in enumerate(times) if seconds < min(CLOSE * min(times), LONG)]
    repeats = math.ceil(TURN / min(times))

    def take_turns(order: list[int]) -> None:
        for i in order:
            times[i] = min(times[i], _seconds(shop, bound[i], repeats))

    take_turns(close * ROUNDS)
    if 0 in close and (winner := times.index(min(times))):  # among many equals, one was lucky
        take_turns([0, winner] * 2 * ROUNDS)
    return times


def _seconds(shop: Workshop, commands: Sequence[Command], repeats: int) -> float:
    kernels, start = [command.kernel for command in commands] * repeats, time.perf_counter()
    try:
        _opencl.replay(kernels, shop.queue.int_ptr, 0)
    except _opencl.DriverError as error:
        if error.args[0] not in _MISFITS:
            raise
        return math.inf
    finally:
        shop.queue.finish()
    return (time.perf_counter() - start) / repeats
