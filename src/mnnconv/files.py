"""Reading and writing files so that a failure is one clear line and loses nothing."""

from __future__ import annotations

import codecs
import os
import secrets
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mnnconv.errors import InvalidModelError

PathLike = str | os.PathLike[str]

# UTF-32's little-endian mark starts with UTF-16's, so it is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@contextmanager
def reading(path: PathLike) -> Iterator[BinaryIO]:
    try:
        with Path(path).open("rb") as file:
            yield file
    except OSError as error:
        raise InvalidModelError(f"cannot read {os.fspath(path)}: {error.strerror or error}") from None


def beside(model: PathLike, name: str) -> Path:
    """The file of weights that a model names, which must be a plain file in or under the model's folder.

    In a cache, a model and its weights are both links into one store, which then is the model's folder too.
    """
    path = Path(model).parent / name
    folders = Path(os.path.realpath(Path(model).parent)), Path(os.path.realpath(model)).parent
    if "\0" in name or not any(map(Path(os.path.realpath(path)).is_relative_to, folders)):
        raise InvalidModelError(f"the weight file {name!r} is outside the model's folder")
    if not os.path.isfile(path):  # noqa: PTH113, as Path.is_file raises for a name that is too long
        raise InvalidModelError(f"cannot read the weight file {name!r}, which is not beside the model")
    return path


def read_bytes(path: PathLike) -> bytes:
    with reading(path) as file:
        return file.read()


def read_text(path: PathLike) -> str:
    return decode_text(read_bytes(path))


def decode_text(data: bytes) -> str:
    """Text as editors save it: UTF-8, -16 or -32, with or without a byte-order mark, with any line ending.

    Bytes of a legacy encoding, usually in a comment, become U+FFFD.
    """
    encoding = next((name for mark, name in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and data[:2].count(0) == 1:
        encoding = "utf-16-le" if data[0] else "utf-16-be"
    return data.decode(encoding, "replace").replace("\r\n", "\n").replace("\r", "\n")


@contextmanager
def staged(path: PathLike) -> Iterator[Path]:
    """A temporary path that replaces `path` if the block succeeds, and is removed if it does not.

    A link is written through, and a replaced file keeps its permissions.
    """
    target = Path(os.path.realpath(path))
    temporary = target.with_name(f".{target.name[:64]}.{secrets.token_hex(4)}.tmp")
    try:
        if target.exists() and not target.is_file():
            raise InvalidModelError(f"cannot write {os.fspath(path)}: it is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        if target.exists():
            temporary.chmod(stat.S_IMODE(target.stat().st_mode))
        temporary.replace(target)
    except OSError as error:
        raise InvalidModelError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from None
    finally:
        with suppress(OSError):
            temporary.unlink()


@contextmanager
def writing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that appears at `path` whole, or not at all."""
    with staged(path) as temporary, temporary.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
