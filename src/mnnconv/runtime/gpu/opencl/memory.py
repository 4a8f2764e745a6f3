"""Buffers on a device."""

from __future__ import annotations

from typing import Any

from mnnconv.errors import UnsupportedError
from mnnconv.runtime.gpu.opencl.devices import Device, cl, context

# Sizes and offsets are multiples of this, so a vec4 that starts in a tensor ends in its memory.
ALIGNMENT = 256


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Memory:
    """An OpenCL buffer."""

    def __init__(self, device: Device, size: int) -> None:
        self.size = aligned(size)
        if self.size > device.largest_buffer:
            sizes = f"{size:,} bytes are needed in one piece, and it allows {device.largest_buffer:,}"
            raise UnsupportedError(f"{device.name} has too little memory for this model: {sizes}")
        self._context = context(device)
        self.buffer = cl.Buffer(self._context, cl.mem_flags.READ_WRITE, self.size)
        self._images: dict[int, Any] = {}

    def image(self, itemsize: int) -> Any:
        """The same memory as a one-dimensional image of vec4s."""
        if itemsize not in self._images:
            channels = cl.channel_type.HALF_FLOAT if itemsize == 2 else cl.channel_type.FLOAT
            vec4, shape = cl.ImageFormat(cl.channel_order.RGBA, channels), (self.size // (4 * itemsize),)
            flags = cl.mem_flags.READ_ONLY
            self._images[itemsize] = cl.create_image(self._context, flags, vec4, shape, buffer=self.buffer)
        return self._images[itemsize]
