"""Timing the ways to do one thing against each other.

Each is launched many times in a row, as the time of a single launch would blur kernels of a few microseconds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from mnnconv.ir.symbolic import hint
from mnnconv.runtime.gpu.commands import Launch, make_calls, share
from mnnconv.runtime.gpu.context import DeviceContext
from mnnconv.runtime.gpu.driver import Commands, RefusedError
from mnnconv.runtime.gpu.memory import Pool

# After two single runs each, those within CLOSE times the best get ROUNDS turns of about TURN seconds. A run that
# takes LONG seconds needs no more.
CLOSE, ROUNDS, TURN, LONG = 2.0, 3, 4e-4, 1e-2
# The most promising come first, so at the default level no more are tried once one run of each adds up to this.
PATIENCE = 0.2
SHORTEST = 1e-6  # a coarse timer may read no time at all


def measure(context: DeviceContext, trials: Sequence[Sequence[Launch]]) -> list[float]:
    """The least time of each trial, or infinity if it was not tried or the device cannot run it.

    They run on zeros in memory of their own, so no weight is prepared for a way that loses.
    """
    launches = [launch for trial in trials for launch in trial]
    places = share(context, Pool(), launches, {}, hint)
    for memory in {place.memory for place in places.values()}:
        context.driver.clear(memory, memory.size)
    calls = [make_calls(context, trial, places, trial=True) for trial in trials]
    context.refused |= context.driver.build([call for trial in calls for call in trial])
    runnable = [i for i, trial in enumerate(calls) if not any(call.kernel in context.refused for call in trial)]
    bound = {i: context.driver.commands(calls[i]) for i in runnable}
    times, spent = [math.inf] * len(trials), 0.0
    for i, trial in bound.items():
        if spent < PATIENCE or context.tuning == "wide":
            times[i] = min(_seconds(trial, 1) for _ in range(2))
            spent += times[i] if math.isfinite(times[i]) else 0
    if math.isinf(min(times)):
        return times
    close = [i for i, seconds in enumerate(times) if seconds < min(CLOSE * min(times), LONG)]
    repeats = math.ceil(TURN / min(times))

    def take_turns(order: list[int]) -> None:
        for i in order:
            times[i] = min(times[i], _seconds(bound[i], repeats))

    take_turns(close * ROUNDS)
    if 0 in close and (winner := times.index(min(times))):  # a rematch, as the winner may have been lucky
        take_turns([0, winner] * 2 * ROUNDS)
    return times


def _seconds(commands: Commands, repeats: int) -> float:
    try:
        return max(commands.seconds(repeats), SHORTEST)
    except RefusedError:
        return math.inf
