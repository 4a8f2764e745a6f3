"""All that the programs of one model share on their device."""

from __future__ import annotations

from collections.abc import Hashable
from weakref import WeakKeyDictionary

from mnnconv.errors import UsageError
from mnnconv.ir import Const
from mnnconv.runtime.opencl.cache import Cache
from mnnconv.runtime.opencl.choices import Choices
from mnnconv.runtime.opencl.compiler import Compiler
from mnnconv.runtime.opencl.devices import Device, cl, context
from mnnconv.runtime.opencl.memory import Memory, Pool
from mnnconv.runtime.options import SessionOptions


class Workshop:
    def __init__(self, device: Device, options: SessionOptions) -> None:
        if options.memory == "image" and not device.largest_image:
            raise UsageError(f"{device.name} has no image memory; use buffer or auto")
        self.device = device
        self.tuning = options.tuning
        self.real = 2 if options.precision == "half" else 4  # the bytes of a stored float
        self.images = options.memory == "image"
        self.queue = cl.CommandQueue(context(device))
        self.timed_queue = cl.CommandQueue(context(device), properties=cl.command_queue_properties.PROFILING_ENABLE)
        cache = Cache(options.cache, (device.platform, device.name, device.version, device.driver, str(device.units)))
        self.compiler = Compiler(device, cache)
        self.choices = Choices(cache)
        self.pool = Pool(device)
        #: For each constant that is still alive, the forms that it has on the device.
        self.constants: WeakKeyDictionary[Const, dict[Hashable, Memory]] = WeakKeyDictionary()

    def key(self, problem: str) -> str:
        """A problem's name among the tuned choices."""
        return f"{problem} {self.tuning} float{8 * self.real} {'image' if self.images else 'buffer'}"
