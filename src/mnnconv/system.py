"""What differs between Linux, macOS and Windows."""

from __future__ import annotations

import errno
import mmap
import os
import re
import shlex
import shutil
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout, suppress
from pathlib import Path
from typing import TextIO

WINDOWS = sys.platform == "win32"

_FIRST_WINDOWS_FAULT = 0xC0000000
_ERROR_NOT_ENOUGH_MEMORY = 8
_ENABLE_VIRTUAL_TERMINAL_PROCESSING = 4


def anonymous_memory(size: int) -> mmap.mmap:
    """Zeroed pages, which a forked child does not share."""
    if sys.platform == "win32":
        return mmap.mmap(-1, size)
    return mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)


def prefer_huge_pages(pages: mmap.mmap, start: int, size: int) -> None:
    if sys.platform == "linux":
        with suppress(OSError):  # a kernel without them
            pages.madvise(mmap.MADV_HUGEPAGE, start, size)


@contextmanager
def mapping_a_file() -> Iterator[None]:
    """Raise `ValueError` for a map that is longer than its file, which Windows reports as a lack of memory."""
    try:
        yield
    except OSError as error:
        if getattr(error, "winerror", None) == _ERROR_NOT_ENOUGH_MEMORY:
            raise ValueError("mmap length is greater than file size") from None
        raise


def peak_memory() -> int:
    """The peak resident set size of this process, in bytes."""
    if sys.platform == "win32":
        import ctypes

        counters = (ctypes.c_size_t * 9)()  # PROCESS_MEMORY_COUNTERS, whose second word is PeakWorkingSetSize
        this_process = ctypes.c_void_p(-1)
        ctypes.WinDLL("psapi").GetProcessMemoryInfo(this_process, counters, ctypes.sizeof(counters))
        return counters[1]
    status = Path("/proc/self/status")  # Linux's `ru_maxrss` would count the parent's memory before `exec`
    if status.exists() and (found := re.search(rb"VmHWM:\s*(\d+) kB", status.read_bytes())):
        return int(found[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def crash_reason(code: int) -> str | None:
    """What ended a child that has this return code, or None if it exited by itself."""
    if code >= _FIRST_WINDOWS_FAULT:
        return f"exception 0x{code:X}"
    return signal.strsignal(-code) if code < 0 else None


def imported_function(extension: str, name: str, *, windows_library: str) -> int:
    """The address of a function in a library that the extension module at this path has loaded.

    Windows does not search what a module links to, so there the library is named.
    """
    import ctypes

    return ctypes.cast(ctypes.CDLL(windows_library if WINDOWS else extension)[name], ctypes.c_void_p).value or 0


def cache_folder() -> Path:
    variable, usual = ("LOCALAPPDATA", "AppData/Local") if WINDOWS else ("XDG_CACHE_HOME", ".cache")
    return Path(os.environ.get(variable) or Path.home() / usual)


def is_network_path(name: str) -> bool:
    """Windows contacts the host in such a path, with the user's credentials, even to see if the file exists."""
    return WINDOWS and re.match(r"[\\/][\\/?]", name) is not None


def fits_code_page(name: str) -> bool:
    """Whether a library that does not use Windows' Unicode functions can open a file of this name."""
    return not WINDOWS or name.encode("mbcs", "replace").decode("mbcs") == name


@contextmanager
def locked(folder: Path) -> Iterator[bool]:
    """Hold a folder's advisory lock, which ends with the process. It gives False where that cannot be had."""
    with ExitStack() as stack:
        try:
            if sys.platform == "win32":  # the lock is a file that exists only while it is open
                stack.callback(os.close, os.open(folder / ".mnnconv-lock", os.O_CREAT | os.O_EXCL | os.O_TEMPORARY))
            else:
                import fcntl

                descriptor = os.open(folder, os.O_RDONLY | os.O_NONBLOCK)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            held = True
        except OSError:
            held = False
        yield held


def quote(word: str) -> str:
    """One word of a command that the user may paste. On Windows, neither cmd nor PowerShell runs any of it."""
    if not WINDOWS:
        return shlex.quote(word)
    if re.fullmatch(r"[\w+=:./\\-]+", word):
        return word
    return '"' + re.sub("[`$\u201c-\u201e]", r"`\g<0>", word).replace('"', '""') + '"'


def join_command(words: Iterable[str | os.PathLike[str]]) -> str:
    return " ".join(quote(os.fspath(word)) for word in words)


def split_command(text: str) -> list[str]:
    """Split at spaces outside quotes. On Windows a backslash is part of a path, and escapes nothing."""
    words = shlex.shlex(text, posix=True)
    words.whitespace_split, words.commenters, words.escape = True, "", "" if WINDOWS else "\\"
    return list(words)


def as_typed(program: str) -> str:
    """A program's bare name if PATH leads to it, or else its path. A link is another program, as in a venv."""
    name = Path(program).name.removesuffix(".exe")
    found = shutil.which(name)
    return name if found and Path(found).absolute() == Path(program).absolute() else program


def obeys_escapes(stream: TextIO) -> bool:
    """Whether `stream` is a terminal that takes ANSI escapes. A Windows console has to be told to."""
    if not stream.isatty():
        return False
    if sys.platform == "win32":
        import ctypes
        import msvcrt

        api, mode = ctypes.WinDLL("kernel32"), ctypes.c_uint32()
        try:
            handle = ctypes.c_void_p(msvcrt.get_osfhandle(stream.fileno()))
        except OSError:  # an editor's console
            return False
        is_console = api.GetConsoleMode(handle, ctypes.byref(mode))
        return bool(is_console and api.SetConsoleMode(handle, mode.value | _ENABLE_VIRTUAL_TERMINAL_PROCESSING))
    return True


@contextmanager
def writing_to_pipe() -> Iterator[None]:
    """Raise `BrokenPipeError` for a reader that has left, which Windows reports as an invalid argument."""
    try:
        yield
    except OSError as error:
        if WINDOWS and error.errno == errno.EINVAL:
            raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE)) from None
        raise


@contextmanager
def plain_streams() -> Iterator[None]:
    """For while descriptors 1 and 2 are redirected: Python's streams for a Windows console can write to no file."""
    with ExitStack() as stack:
        for descriptor, stream, redirect in (1, sys.stdout, redirect_stdout), (2, sys.stderr, redirect_stderr):
            if WINDOWS and stream.isatty():  # it is never closed, as a logger may keep it
                stack.enter_context(redirect(open(descriptor, "w", 1, "utf-8", "replace", closefd=False)))  # noqa: SIM115
        yield
