"""Building programs for one device, or loading them from the cache."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from mnnconv.errors import UnsupportedError
from mnnconv.runtime.cpu.machine import usable_cores
from mnnconv.runtime.gpu.cache import Cache, digest
from mnnconv.runtime.gpu.opencl import sources
from mnnconv.runtime.gpu.opencl.devices import Device, cl, context

log = logging.getLogger(__name__)

_SHOWN_LINES = 8


@dataclass(frozen=True)
class Variant:
    """A source file with its macros, each as NAME or NAME=value."""

    file: str
    defines: tuple[str, ...] = ()


class Compiler:
    """It works below pyopencl's `Program`, which keeps a second cache and turns a driver's remarks into warnings."""

    def __init__(self, device: Device, cache: Cache) -> None:
        self._device = device
        self._cache = cache
        self._programs: dict[Variant, Any] = {}

    def load(self, variants: Iterable[Variant]) -> None:
        """Make programs ready, several at once."""
        if missing := [variant for variant in dict.fromkeys(variants) if variant not in self._programs]:
            with ThreadPoolExecutor(usable_cores()) as threads:
                programs = threads.map(lambda variant: self._cached(variant) or self._built(variant), missing)
                self._programs.update(zip(missing, programs, strict=True))

    def handle(self, variant: Variant) -> int:
        """The driver's handle of a program that is loaded."""
        return self._programs[variant].int_ptr

    def _options(self, variant: Variant) -> bytes:
        exact = variant.file == "elementwise" and self._device.exact_division  # rounding after a division depends on it
        return b"-cl-std=CL1.2 -cl-fp32-correctly-rounded-divide-sqrt" if exact else b"-cl-std=CL1.2"

    def _source(self, variant: Variant) -> str:
        macros = "".join(f"#define {define.replace('=', ' ', 1)}\n" for define in variant.defines)
        return macros + sources.text(variant.file)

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
            lines = [f"the driver of {self._device.name} could not build {variant.file}.cl:"]
            raise UnsupportedError("\n  ".join(lines + said.splitlines()[:_SHOWN_LINES])) from None
        self._cache.write(self._entry(variant), bytes(program.get_info(cl.program_info.BINARIES)[0]))
        return program
