"""wgpu-native's C interface, which the wgpu package loads along with its headers.

The package's own classes cost ten times as much for each call, and cannot turn off the checks inside shaders.
"""

from __future__ import annotations

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import wgpu
from wgpu.backends.wgpu_native import ffi, lib

from mnnconv.kernels import _webgpu

__all__ = ["DriverError", "address", "check", "ffi", "lib", "on_error", "own_errors", "owned", "string", "text", "wgpu"]


class DriverError(Exception):
    """Its arguments are wgpu's message, and whether memory ran out."""


class _Errors(threading.local):
    first: DriverError | None = None


_errors = _Errors()


def address(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


_webgpu.connect(lambda name: address(ffi.addressof(lib, name)))


def text(view: Any) -> str:
    """The text of a WGPUStringView."""
    return ffi.unpack(view.data, view.length).decode(errors="replace") if view.data else ""


def string(data: Any) -> dict[str, Any]:
    """A WGPUStringView of a buffer of characters, which must outlive it."""
    return {"data": data, "length": len(data)}


def _note_error(_device: Any, kind: int, message: Any, *_: Any) -> None:
    """wgpu calls this on the thread whose call failed, and then returns an invalid object."""
    _errors.first = _errors.first or DriverError(text(message), kind == lib.WGPUErrorType_OutOfMemory)


on_error = ffi.callback("WGPUUncapturedErrorCallback", _note_error)


def check() -> None:
    """Raise this thread's first error since the last check. wgpu aborts if an invalid object reaches its queue."""
    if error := _errors.first:
        _errors.first = None
        raise error


@contextmanager
def own_errors() -> Iterator[None]:
    """For work that may come between another call and its check."""
    pending, _errors.first = _errors.first, None
    try:
        yield
    finally:
        _errors.first = pending


def owned(handle: Any, kind: str, lock: object = None) -> Any:
    """A new object, checked, that is released when it is dropped. A forked child leaves it to its parent."""
    handle = ffi.gc(handle, partial(_webgpu.release_in, os.getpid(), getattr(lib, f"wgpu{kind}Release"), lock))
    check()
    return handle
