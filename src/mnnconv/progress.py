"""Messages on how far long work has come, and on the time that is left."""

from __future__ import annotations

import logging
import math
import time
from collections.abc import Callable

log = logging.getLogger(__name__)

#: It is told what is being done, and how much of all the work is done out of how much, in proportion to time.
Progress = Callable[[str, int, int], None]

_INTERVAL_SECONDS = 2.0
# The share of the work from which its pace tells the time left.
_SETTLED_PACE = 0.03


def reporter() -> Progress:
    """It estimates the time left from the pace since now."""
    start = due = time.monotonic()

    def report(doing: str, done: int, total: int) -> None:
        nonlocal due
        if (now := time.monotonic()) < due:
            return
        due = now + _INTERVAL_SECONDS
        if done <= _SETTLED_PACE * total:
            log.info("%s", doing)
            return
        seconds = (now - start) * (total - done) / done
        left = f"{math.ceil(seconds / 60)} min" if seconds > 100 else f"{5 * math.ceil(seconds / 5)} s"
        log.info("%s: %d%%, about %s left", doing, 100 * done // total, left)

    return report
