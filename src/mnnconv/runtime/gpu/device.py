"""What the planner may ask about a device, whichever driver found it."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from mnnconv.errors import UsageError
from mnnconv.runtime.options import GPU_BACKENDS

# Which memory the makers of phone GPUs advise, by a word of the device's name.
_ADVISED_MEMORY = {"adreno": "image", "mali": "buffer", "immortalis": "buffer"}
_first_process: list[int] = []


@dataclass(frozen=True, kw_only=True)
class Device:
    backend: str  # one of GPU_BACKENDS
    index: int  # among the devices of its backend
    name: str
    kind: str  # "gpu", "cpu" or "accelerator"
    platform: str
    version: str
    driver: str
    units: int  # a guess where the driver does not say
    memory: int  # 0 where the driver does not say
    integrated: bool  # shares the host's memory
    largest_buffer: int
    largest_image: int = 0  # in vec4s; 0 without images
    largest_group: int
    most_groups: int  # on the second or the third axis of a launch; the first takes any number
    most_buffers: int  # that one kernel is given
    local_memory: int
    fast_local_memory: bool
    exact_division: bool = False
    cuts_loops: bool = False  # ends a shader's loops after a number of turns
    half_arithmetic: bool = False
    matrix_units: bool = False  # those that ptx.cl reaches
    handle: Any = field(repr=False, compare=False)

    @property
    def advised_memory(self) -> str | None:
        return next((memory for word, memory in _ADVISED_MEMORY.items() if word in self.name.lower()), None)


def choose(devices: Sequence[Device], wanted: int | str | None) -> Device:
    """Choose by number, kind or part of the name. Of several, a discrete GPU comes first, then any GPU."""
    text = "" if wanted is None else str(wanted).lower()
    if text.isdecimal():
        matching = [device for device in devices if device.index == int(text)]
    elif text in ("gpu", "cpu", "accelerator"):
        matching = [device for device in devices if device.kind == text]
    else:
        matching = [device for device in devices if text in device.name.lower() or text in device.platform.lower()]
    if not matching:
        known = ", ".join(f"{device.index} ({device.name})" for device in devices)
        raise UsageError(f"no {GPU_BACKENDS[devices[0].backend]} device matches {wanted!r}; choose from {known}")
    return min(matching, key=lambda device: (device.kind != "gpu", device.kind == "cpu", device.integrated))


def require_first_process() -> None:
    """A driver's threads do not survive a fork, so a child that used it would hang."""
    if not _first_process:
        _first_process.append(os.getpid())
    if _first_process[0] != os.getpid():
        raise UsageError("a GPU cannot be used in a process forked after its first use; start workers with 'spawn'")
