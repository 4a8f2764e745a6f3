"""Copies on the host, to and from the memory that a device reaches. For a large batch, one core takes longer over
them than the device over the whole network."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor
from functools import cache

import numpy as np

from mnnconv.runtime.cpu.machine import usable_cores

# A smaller share is not worth waking a thread for, and more threads only wait for the memory.
MIN_SHARE_BYTES, MAX_THREADS = 2 << 20, 8


@cache
def _most_threads() -> int:
    return min(usable_cores(), MAX_THREADS)


@cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(MAX_THREADS - 1, "mnnconv-copy")


def copy_into(target: np.ndarray, source: np.ndarray) -> np.ndarray:
    """Fill and return `target`, which is dense and has the shape of `source`."""
    if target.nbytes < 2 * MIN_SHARE_BYTES or not source.flags.c_contiguous:
        target[...] = source
        return target
    count = min(target.nbytes // MIN_SHARE_BYTES, _most_threads())
    own, *others = zip(*(np.array_split(x.reshape(-1), count) for x in (target, source)), strict=True)
    started = [_helpers().submit(np.copyto, *share) for share in others]
    np.copyto(*own)
    for copy in started:
        copy.result()
    return target
