"""Arrays in NumPy's files. Tensor names hold any character, and pickled objects are never loaded."""

from __future__ import annotations

import threading
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np

from mnnconv.errors import InvalidModelError, UsageError
from mnnconv.files import reading, writing
from mnnconv.system import mapping_a_file

_NPY = b"\x93NUMPY"
_DAMAGE = (ValueError, EOFError, KeyError, NotImplementedError, SyntaxError, TokenError, zipfile.BadZipFile, zlib.error)
# NumPy parses a header with `ast`, which in Python 3.11 can raise a SystemError if two threads are in it.
_PARSING = threading.Lock()


def load(path: Path) -> np.ndarray | dict[str, np.ndarray]:
    """The array of an `.npy` file, or the arrays of an `.npz` file by name."""
    with reading(path) as file, undamaged(path):
        head = file.read(len(_NPY))
        file.seek(0)
        if head == _NPY:
            return _read(file)
        if not head.startswith(b"PK"):
            raise InvalidModelError(f"{path} is not an .npy or .npz file; write one with numpy.save or numpy.savez")
        with zipfile.ZipFile(file) as archive:
            names = [name for name in archive.namelist() if name.endswith(".npy")]
            return {name.removesuffix(".npy"): _read(archive.open(name)) for name in names}


def mapped(path: Path, origin: Path) -> np.ndarray:
    """The array of an `.npy` file, which is read only where it is touched. Errors name `origin`."""
    with reading(path), undamaged(origin), mapping_a_file(), _PARSING:
        return np.lib.format.open_memmap(path, "r")


def save(path: Path, arrays: Mapping[str, np.ndarray]) -> None:
    """Write an `.npz` file, or an `.npy` file if `path` is named so. The same arrays give the same bytes."""
    if path.suffix == ".npy" and len(arrays) != 1:
        raise UsageError(f"an .npy file holds one array, and there are {len(arrays)}; name an .npz file")
    with writing(path) as file:
        if path.suffix == ".npy":
            np.save(file, next(iter(arrays.values())))
            return
        with zipfile.ZipFile(file, "w") as archive:
            for name, array in arrays.items():
                with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)


def _read(file: IO[bytes]) -> np.ndarray:
    with _PARSING:
        array = np.lib.format.read_array(file, allow_pickle=False)
    return array.astype(array.dtype.newbyteorder("="), copy=False)


@contextmanager
def undamaged(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:  # a ValueError too, but no damage
        raise
    except (*_DAMAGE, MemoryError) as error:
        if "pickle" in str(error) or "Python objects" in str(error):
            raise InvalidModelError(f"{path} holds Python objects; save plain arrays of numbers") from None
        raise InvalidModelError(f"{path} is damaged or cut short ({error}); save it again") from None
