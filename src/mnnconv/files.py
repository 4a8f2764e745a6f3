"""Reading and writing files so that a failure is one clear line and loses nothing."""

from __future__ import annotations

import glob
import io
import os
import secrets
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from mnnconv import system
from mnnconv.errors import InvalidModelError

PathLike = str | os.PathLike[str]

# What editors save in: Unicode, or Windows' code page for Chinese, Japanese, Cyrillic or Western text. A wider choice
# makes short files ambiguous.
_ENCODINGS = (
    "ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32",
    "gb18030", "cp932", "cp1251", "cp1252",
)  # fmt: skip


@contextmanager
def reading(path: PathLike) -> Iterator[BinaryIO]:
    try:
        with native_path(path).open("rb") as file:
            yield file
    except OSError as error:
        raise InvalidModelError(f"cannot read {os.fspath(path)}: {error.strerror or error}") from None


def beside(model: PathLike, name: str) -> Path:
    """The file of weights that a model names, which must be a plain file in or under the model's folder.

    In a cache, a model and its weights are both links into one store, which then is the model's folder too.
    """
    path = Path(model).parent / native_path(name)
    folders = Path(os.path.realpath(Path(model).parent)), Path(os.path.realpath(model)).parent
    is_local = "\0" not in name and not system.is_network_path(name)
    if not (is_local and any(map(Path(os.path.realpath(path)).is_relative_to, folders))):
        raise InvalidModelError(f"the weight file {name!r} is outside the model's folder")
    if not os.path.isfile(path):  # noqa: PTH113, as Path.is_file raises for a name that is too long
        raise InvalidModelError(f"cannot read the weight file {name!r}, which is not beside the model")
    return path


def weight_path(model: PathLike) -> Path:
    """Where MNN keeps the external weights of a model. Those of a linked model may lie beside its target."""
    named = Path(f"{os.fspath(model)}.weight")
    if os.path.islink(model) and not named.exists():  # noqa: PTH114
        return Path(f"{os.path.realpath(model)}.weight")
    return named


def stored_size(path: Path) -> int:
    """The bytes to ship: the file and its external weights."""
    with reading(path):
        return sum(file.stat().st_size for file in (path, weight_path(path)) if file.exists())


def native_path(name: PathLike) -> Path:
    """A path that can be opened: under an ASCII locale Python cannot encode other names, which are UTF-8 on disk."""
    if sys.getfilesystemencoding() == "ascii":
        return Path(os.fsdecode(os.fspath(name).encode("utf-8", "surrogateescape")))
    return Path(name)


def files_under(path: Path) -> list[Path]:
    """The file at `path`, or the files in that folder that are not hidden. Links are followed, each folder once."""
    if not path.is_dir():
        return [path] if path.is_file() else []
    found, seen = [], set()
    for parent, folders, names in os.walk(path, followlinks=True):
        real = os.path.realpath(parent)
        if real in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        found += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(file for file in found if file.is_file())


def read_bytes(path: PathLike) -> bytes:
    with reading(path) as file:
        return file.read()


def read_text(path: PathLike) -> str:
    return decode_text(read_bytes(path))


def decode_text(data: bytes) -> str:
    """Text in the encoding that it was saved in, with any line ending."""
    import chardet  # here, as most commands read no text

    encoding = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)["encoding"]
    return io.TextIOWrapper(io.BytesIO(data), encoding or "utf-8", "replace").read()


@contextmanager
def draft_of(path: PathLike) -> Iterator[Path]:
    """Where to write the next version of `path`: in a hidden folder beside it, which is removed after the block.

    The folder is locked while it is in use. Those that are not were left by killed processes, and are removed too.
    """
    target = Path(os.path.realpath(path))
    prefix = f".{target.name[:48]}."
    folder = target.with_name(f"{prefix}{secrets.token_hex(4)}.tmp")
    try:
        if target.exists() and not target.is_file():
            raise InvalidModelError(f"cannot write {os.fspath(path)}: it is not a regular file")
        target.parent.mkdir(parents=True, exist_ok=True)
        _remove_stale_drafts(target.parent, prefix)
        folder.mkdir()
        with system.locked(folder):
            yield folder / target.name
    except OSError as error:
        raise InvalidModelError(f"cannot write {os.fspath(path)}: {error.strerror or error}") from None
    finally:
        shutil.rmtree(folder, ignore_errors=True)


def _remove_stale_drafts(folder: Path, prefix: str) -> None:
    for entry in folder.glob(f"{glob.escape(prefix)}{'[0-9a-f]' * 8}.tmp*"):
        with system.locked(entry) as held:
            abandoned = held
        with suppress(OSError):
            if abandoned and entry.is_dir():
                shutil.rmtree(entry)
            elif abandoned:
                entry.unlink()


def replace_file(draft: Path, target: Path) -> None:
    """Rename `draft` to `target`, which keeps its permissions."""
    if target.exists():
        shutil.copymode(target, draft)
    draft.replace(target)


@contextmanager
def staged(path: PathLike) -> Iterator[Path]:
    """A temporary path that replaces `path` if the block succeeds. A link is written through."""
    with draft_of(path) as draft:
        yield draft
        replace_file(draft, Path(os.path.realpath(path)))


@contextmanager
def writing(path: PathLike) -> Iterator[BinaryIO]:
    """A file that appears at `path` whole, or not at all."""
    with staged(path) as temporary, temporary.open("xb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
