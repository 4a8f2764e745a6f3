"""What the planner needs of a driver. Transfers and launches reach the device in the order of the calls."""

from __future__ import annotations

from array import array
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

from mnnconv.runtime.gpu.device import Device

# Sizes and offsets are multiples of this, so a vec4 that starts in a tensor ends in its memory.
ALIGNMENT = 256
_SHOWN_LINES = 8


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def failure(device: str, cause: str, exhausted: bool) -> str:
    return f"{device} {'has too little memory for this model' if exhausted else 'failed'}: {cause}"


class Memory(Protocol):
    """A buffer on the device. It is freed when it is dropped, and the launches that use it have ended."""

    size: int


class Mirror(Protocol):
    """The host's copy of the start of a buffer, in memory that the device reaches directly."""

    #: How many of its bytes travel.
    length: int

    def view(self) -> np.ndarray:
        """All its bytes. They may be used until commands start with it, and are at first zeros."""


@dataclass(frozen=True)
class Variant:
    """A source file with its macros, each as NAME or NAME=value."""

    file: str
    defines: tuple[str, ...] = ()


class Kernel(NamedTuple):
    """A function of a variant, for work-groups of `group` items."""

    variant: Variant
    name: str
    group: int

    def __str__(self) -> str:
        return f"{self.variant.file}.{self.name}"


class Refusal(NamedTuple):
    """Why a device cannot run a kernel. Where its size is the cause, work-groups of `smaller_group` items may do."""

    reason: str
    smaller_group: int = 0


def build_failure(device: str, file: str, log: str) -> Refusal:
    lines = [f"the driver of {device} could not build {file}:", *log.strip().splitlines()[:_SHOWN_LINES]]
    return Refusal("\n  ".join(lines))


def local_memory_refusal(device: Device, kernel: Kernel, needed: int) -> Refusal | None:
    if needed <= device.local_memory:
        return None
    reason = f"{kernel} needs {needed:,} bytes of local memory, and {device.name} has {device.local_memory:,}"
    return Refusal(reason, kernel.group // 2)


class RefusedError(Exception):
    """Its arguments are a kernel that was to be launched, and its `Refusal`."""


@dataclass(frozen=True, slots=True)
class Call:
    """A kernel over a range of one to three axes, the first in whole work-groups.

    It has an argument for each parameter, in order: a buffer or None, a number's bytes, or the lanes of a vector of
    int32. A lane or one of `items` that has a `register` gets its value when the commands are bound.
    `stated` has the arguments as the launch gave them, for a driver that compiles some of them in.
    """

    kernel: Kernel
    items: Sequence[int]
    arguments: Mapping[str, Memory | bytes | list[int] | None]
    stated: Mapping[str, Any]


class Commands(Protocol):
    """Calls that are ready to be launched, again and again. They keep their buffers alive."""

    def bind(self, registers: array[int]) -> None:
        """Set the arguments and the ranges that come from these 64-bit registers."""

    def launch(self) -> None:
        """Launch them all."""

    def seconds(self, repeats: int) -> float:
        """Launch them all so many times in a row, and wait. Gives what each time adds to a run."""

    def start(self, inputs: Mirror, outputs: Mirror, flush: int) -> None:
        """Send, launch and fetch. The device gets its work in parts of `flush` launches; 0 leaves that open."""

    def profile(self, inputs: Mirror, outputs: Mirror) -> list[float]:
        """As `start`, and gives the seconds of the sending, of each call and of the fetching."""

    def wait(self) -> None:
        """Wait for what `start` began."""


class Driver(Protocol):
    """One model's use of a device."""

    #: Whether a kernel that `build` accepts may still be refused when it is launched.
    refuses_launches: bool
    #: The values of `flush` that are worth timing, the default first.
    flushes: tuple[int, ...]

    def reported(self) -> AbstractContextManager[None]:
        """Within it, the driver's failures become our errors. All other methods need it."""

    def allocate(self, size: int) -> Memory:
        """`size` is aligned, and within the device's limit."""

    def mirror(self, memory: Memory, size: int, sent: bool) -> Mirror:
        """For bytes that are `sent` to the device, or else fetched from it."""

    def write(self, memory: Memory, array: np.ndarray) -> None:
        """Copy a dense array to the start of a buffer. The array is free once this returns."""

    def read(self, memory: Memory, array: np.ndarray) -> None:
        """Fill a dense array from the start of a buffer, and wait."""

    def clear(self, memory: Memory, size: int) -> None:
        """Zero the first `size` bytes, a multiple of four."""

    def build(self, calls: Sequence[Call]) -> dict[Kernel, Refusal]:
        """Make their kernels ready, several at once. Gives those that the device cannot run."""

    def commands(self, calls: Sequence[Call]) -> Commands:
        """Their kernels have been built."""

    def finish(self) -> None:
        """Wait until the device has done all."""
