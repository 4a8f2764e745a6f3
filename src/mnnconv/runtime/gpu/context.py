"""What the programs of one model share on their device."""

from __future__ import annotations

import numpy as np

from mnnconv.errors import UsageError
from mnnconv.ir import F32
from mnnconv.runtime.gpu.cache import Cache
from mnnconv.runtime.gpu.choices import Choices
from mnnconv.runtime.gpu.memory import Pool
from mnnconv.runtime.gpu.opencl.compiler import Compiler
from mnnconv.runtime.gpu.opencl.devices import Device
from mnnconv.runtime.gpu.opencl.memory import Memory
from mnnconv.runtime.gpu.opencl.queue import Queue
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
        self.queue = Queue(device)
        self.timed_queue = Queue(device, profiling=True)
        cache = Cache(options.cache, (device.platform, device.name, device.version, device.driver, str(device.units)))
        self.compiler = Compiler(device, cache)
        self.choices = Choices(cache)
        self.pool = Pool(device)
        self.weights: WeightCache[Memory] = WeightCache()

    def key(self, problem: str) -> str:
        """A problem's name among the tuned choices."""
        return f"{problem} {self.tuning} {self.float_dtype} {'image' if self.images else 'buffer'}"
