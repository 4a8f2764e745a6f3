"""What the programs of one model share on their device."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from mnnconv.errors import UnsupportedError, UsageError
from mnnconv.ir import F32
from mnnconv.runtime.gpu import drivers
from mnnconv.runtime.gpu.cache import Cache
from mnnconv.runtime.gpu.choices import Choices
from mnnconv.runtime.gpu.device import Device, require_first_process
from mnnconv.runtime.gpu.driver import Kernel, Memory, Refusal, RefusedError, aligned, failure
from mnnconv.runtime.gpu.memory import Pool
from mnnconv.runtime.options import SessionOptions
from mnnconv.runtime.planning.weights import WeightCache

F16 = np.dtype("float16")


class DeviceContext:
    def __init__(self, device: Device, options: SessionOptions) -> None:
        if options.memory == "image" and not device.largest_image:
            raise UsageError(f"{device.name} has no image memory; use buffer or auto")
        self.device = device
        self.tuning = options.tuning
        self.float_dtype = F16 if options.precision == "half" else F32  # of the floats that kernels store
        self.images = options.memory == "image"
        identity = (device.backend, device.platform, device.name, device.version, device.driver, str(device.units))
        cache = Cache(options.cache, identity)
        self.driver = drivers.connect(device, cache)
        self.choices = Choices(cache)
        self.refused: dict[Kernel, Refusal] = {}
        self.launched: set[Kernel] = set()
        self.pool = Pool()
        self.weights: WeightCache[Memory] = WeightCache()

    @contextmanager
    def reported(self) -> Iterator[None]:
        """Every use of the driver lies within this."""
        require_first_process()
        with self.driver.reported():
            try:
                yield
            except RefusedError as error:
                raise UnsupportedError(error.args[1].reason) from None

    def allocate(self, size: int) -> Memory:
        device, size = self.device, aligned(max(size, 1))
        if size > device.largest_buffer:
            sizes = f"{size:,} bytes are needed in one piece, and it allows {device.largest_buffer:,}"
            raise UnsupportedError(failure(device.name, sizes, exhausted=True))
        return self.driver.allocate(size)

    def upload(self, array: np.ndarray) -> Memory:
        """A new buffer with the contents of a dense array."""
        memory = self.allocate(array.nbytes)
        self.driver.write(memory, array)
        return memory

    def key(self, problem: str) -> str:
        """A problem's name among the tuned choices."""
        memory = "image" if self.images else "buffer"
        return f"{problem} {self.tuning} {self.float_dtype} {memory} {self.device.largest_group}"
