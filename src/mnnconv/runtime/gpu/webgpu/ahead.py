"""A run that is recorded before it is asked for."""

from __future__ import annotations

import os
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from mnnconv.runtime.gpu.webgpu.memory import Buffer, Staging
from mnnconv.runtime.gpu.webgpu.native import DriverError, own_errors
from mnnconv.runtime.gpu.webgpu.queue import Queue


@dataclass
class RunAhead:
    """Its command buffer must be submitted in the end: wgpu-native frees no other, nor the buffers that it uses."""

    queue: Queue
    uniforms: Buffer
    command_buffer: Any = None
    sizes: object = None  # all that the command buffer depends on
    mirrors: tuple[Staging, ...] = ()
    process: int = field(default_factory=os.getpid)

    def submit(self) -> None:
        for mirror in self.mirrors:
            mirror.unmap()
        command_buffer, self.command_buffer = self.command_buffer, None
        self.queue.submit(command_buffer)

    def discard(self) -> None:
        """Submit it with all parameters zero. Its shaders then find that they have no work-groups, and return."""
        self.queue.write(self.uniforms.handle, np.zeros(self.uniforms.size, np.uint8))
        self.submit()

    def close(self) -> None:
        """The garbage collector may call this at any point, also in a forked child."""
        if self.command_buffer and os.getpid() == self.process:
            with self.queue.turn(), own_errors(), suppress(DriverError):
                self.discard()
                self.queue.finish()
