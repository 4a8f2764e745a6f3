"""Noticing that Mesa's llvmpipe has cut a shader's loops short, which would otherwise be a wrong result."""

from __future__ import annotations

import numpy as np

from mnnconv.runtime.gpu.driver import ALIGNMENT
from mnnconv.runtime.gpu.webgpu.memory import STORAGE, Buffer, Staging
from mnnconv.runtime.gpu.webgpu.native import DriverError
from mnnconv.runtime.gpu.webgpu.queue import Queue


class LoopWatch:
    """Shaders set the first word of `flag`."""

    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self.flag = Buffer(queue.buffer(ALIGNMENT, STORAGE), ALIGNMENT)
        self._mirror = Staging(queue, self.flag, ALIGNMENT, sent=False)

    def check(self) -> None:
        """Raises if the flag is set, and clears it."""
        self._mirror.unmap()
        self._queue.submit(self._queue.encode([self._mirror.copy]))
        if self._mirror.view()[0]:
            self._queue.write(self.flag.handle, np.zeros(1, np.uint32))
            raise DriverError("it ends a loop after 65,535 turns, and a layer needs more; use another backend", False)
