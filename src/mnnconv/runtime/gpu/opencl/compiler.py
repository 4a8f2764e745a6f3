"""Building programs for one device, or loading them from the cache."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

from mnnconv.kernels import _opencl
from mnnconv.runtime.cpu.machine import usable_cores
from mnnconv.runtime.gpu import sources
from mnnconv.runtime.gpu.cache import Cache, digest
from mnnconv.runtime.gpu.device import Device
from mnnconv.runtime.gpu.driver import Kernel, Refusal, Variant, build_failure, local_memory_refusal
from mnnconv.runtime.gpu.opencl.devices import cl, context
from mnnconv.runtime.gpu.opencl.packing import with_packed_numbers

log = logging.getLogger(__name__)


class Compiler:
    """It works below pyopencl's `Program`, which keeps a second cache and turns a driver's remarks into warnings."""

    def __init__(self, device: Device, cache: Cache) -> None:
        self._device = device
        self._cache = cache
        self._programs: dict[Variant, Any] = {}  # or why there is none
        self._refusals: dict[Kernel, Refusal | None] = {}

    def load(self, kernels: Sequence[Kernel]) -> dict[Kernel, Refusal]:
        """Make programs ready, several at once. Gives the kernels that cannot run."""
        if missing := list(dict.fromkeys(kernel.variant for kernel in kernels if kernel.variant not in self._programs)):
            with ThreadPoolExecutor(usable_cores()) as threads:
                programs = threads.map(lambda variant: self._cached(variant) or self._built(variant), missing)
                self._programs.update(zip(missing, programs, strict=True))
        self._refusals |= {kernel: self._refusal(kernel) for kernel in set(kernels) - self._refusals.keys()}
        return {kernel: refusal for kernel in kernels if (refusal := self._refusals[kernel])}

    def _refusal(self, kernel: Kernel) -> Refusal | None:
        """A kernel that needs many registers has a lower limit than its device."""
        program, device = self._programs[kernel.variant], self._device
        if isinstance(program, Refusal):
            return program
        group, local_memory = _opencl.needs(program.int_ptr, kernel.name.encode(), device.handle.int_ptr)
        if kernel.group > group:
            return Refusal(f"{device.name} cannot run {kernel} in work-groups of {kernel.group} items", group)
        return local_memory_refusal(device, kernel, local_memory)

    def handle(self, variant: Variant) -> int:
        """The driver's handle of a program that is loaded."""
        return self._programs[variant].int_ptr

    def _options(self, variant: Variant) -> bytes:
        exact = variant.file in sources.EXACT and self._device.exact_division
        return b"-cl-std=CL1.2 -cl-fp32-correctly-rounded-divide-sqrt" if exact else b"-cl-std=CL1.2"

    def _source(self, variant: Variant) -> str:
        return sources.macros(variant) + with_packed_numbers(variant.file, sources.text(variant.file))

    def _entry(self, variant: Variant) -> str:
        return f"{variant.file}-{digest(self._source(variant), self._options(variant).decode())}.bin"

    def _cached(self, variant: Variant) -> Any:
        if binary := self._cache.read(self._entry(variant)):
            with suppress(cl.Error):  # a driver may refuse what another build of itself made
                program = cl._cl._Program(context(self._device), [self._device.handle], [binary])
                program._build(options=self._options(variant), devices=None)
                return program
        return None

    def _built(self, variant: Variant) -> Any:
        log.info("Compiling kernels for %s", self._device.name)
        program = cl._cl._Program(context(self._device), self._source(variant))
        try:
            program._build(options=self._options(variant), devices=None)
        except cl.Error as error:
            said = program.get_build_info(self._device.handle, cl.program_build_info.LOG).strip() or str(error)
            return build_failure(self._device.name, f"{variant.file}.cl", said)
        self._cache.write(self._entry(variant), bytes(program.get_info(cl.program_info.BINARIES)[0]))
        return program
