"""The one rule that keeps a job from destroying files. It is checked before any work is done.

An output never replaces a file that the job reads or writes otherwise, nor a model or weight file of another kind.
"""

from __future__ import annotations

import hashlib
import os
import re
import zipfile
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from mnnconv.errors import InvalidModelError, UsageError
from mnnconv.files import files_under, reading, weight_path
from mnnconv.frontends.detect import ForeignModelError, detect
from mnnconv.frontends.formats import FORMATS
from mnnconv.staging import backup_folder

_HEAD = 4096


@dataclass(frozen=True)
class Kind:
    """A kind of file, as a message names it."""

    title: str
    suffixes: tuple[str, ...] = ()


MODEL = Kind("an MNN model", (".mnn",))
WEIGHTS = Kind("a file of weights", (".weight",))
MODEL_JSON = Kind("an MNN model in JSON", (".json",))
LAYER_SETTINGS = Kind("a file of compression settings", (".json",))
REFERENCE = Kind("a saved reference", (".npz",))
ARRAYS = Kind("a file of NumPy arrays", (".npy", ".npz"))
PAGE = Kind("an HTML report", (".html", ".htm"))
JUNIT = Kind("a JUnit report", (".xml",))
REPRODUCER = Kind("a reproducer")

_IN_FOLDER = Kind("a file of a job's folder")
_TEXT = Kind("text")
_BINARY = Kind("binary data, perhaps weights")
_MODEL_SUFFIXES = {
    suffix: record
    for record in FORMATS.values()
    for suffix in (*record.suffixes, *record.companion_suffixes)
    if suffix != ".json"  # most JSON files are no models
}


@dataclass(frozen=True)
class Output:
    """`role` is its name in a message, such as "the output" or "--html". `replaces` is an input that it may replace."""

    path: Path
    kind: Kind
    role: str
    replaces: Path | None = None


@dataclass(frozen=True)
class FileUse:
    """What some work reads and writes. A folder among `reads` stands for the files in it."""

    reads: tuple[Path, ...] = ()
    writes: tuple[Output, ...] = ()

    def __add__(self, other: FileUse) -> FileUse:
        return FileUse(self.reads + other.reads, self.writes + other.writes)


NO_FILES = FileUse()


class ClobberError(UsageError):
    """Writing an output would lose a file."""


def model_outputs(path: Path, *, replaces: Path | None = None) -> list[Output]:
    """A model and its weights, which are replaced or removed with it. A linked model has them under two names."""
    weights = dict.fromkeys([weight_path(path), weight_path(os.path.realpath(path))])
    old_weights = replaces and weight_path(replaces)
    companions = [Output(file, WEIGHTS, "the output's weights", old_weights) for file in weights]
    return [Output(path, MODEL, "the output", replaces), *companions]


def protect(files: FileUse) -> None:
    """Raise `ClobberError` if one of the outputs may not be written."""
    for first, second in combinations(files.writes, 2):
        if first.role != second.role and _same(first.path, second.path):
            raise ClobberError(f"{second.role} would replace {first.role}: both would be written to {second.path}")
    for output in files.writes:
        _check_not_read(output, files.reads)
        _check_kind(output)


def protect_folder(folder: Path, names: Sequence[str], sign: str, files: FileUse) -> None:
    """For a job that writes `names` in `folder`. It may replace them only beside `sign`, which marks its own work."""
    present = [name for name in names if os.path.lexists(folder / name)]
    if present and sign not in present and not backup_folder(folder).exists():
        raise ClobberError(
            f"the output would replace {folder / present[0]}, which no export wrote; choose another folder"
        )
    _protect_in(folder, names, files)


def protect_listed_folder(folder: Path, digests: Mapping[str, Collection[str | None]], files: FileUse) -> None:
    """For a job that writes or removes these names in `folder`. What is there must have one of its SHA-256 digests."""
    _protect_in(folder, digests, files)
    for name, known in digests.items():
        path = folder / name
        subfolders = (folder / parent for parent in Path(name).parents[:-1])
        in_the_way = [each for each in subfolders if each.is_symlink() or each.is_file()]
        if os.path.lexists(path) and (path.is_symlink() or not path.is_file() or _sha256(path) not in known):
            in_the_way.append(path)
        if in_the_way:
            raise ClobberError(
                f"the output would replace {in_the_way[0]}, which is not as mnnconv wrote it; "
                "choose another folder, or remove that"
            )


def _protect_in(folder: Path, names: Collection[str], files: FileUse) -> None:
    if folder.exists() and not folder.is_dir():
        raise ClobberError(f"the output must be a folder, but {folder} is a file")
    protect(files + FileUse(writes=tuple(Output(folder / name, _IN_FOLDER, "the output") for name in names)))


def _sha256(path: Path) -> str:
    with reading(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]


def is_earlier_output(path: Path, kind: Kind) -> bool:
    """Whether `path` can be written without knowing what the job reads: all that it may hold is an older `kind`."""
    found = _kind_of(path)
    return found in (None, kind) or (found is _TEXT and path.suffix.lower() in kind.suffixes)


def _same(first: Path, second: Path) -> bool:
    """Through links, and on disks that ignore case. Neither file need exist."""
    try:
        return first.samefile(second)
    except OSError:
        return os.path.realpath(first) == os.path.realpath(second)


def _check_not_read(output: Output, inputs: Sequence[Path]) -> None:
    if output.replaces and _same(output.path, output.replaces):
        return
    for path in inputs:
        if os.path.isdir(path):  # noqa: PTH112
            # A model or a report that an earlier run left among the samples is not one of them.
            left_there = output.kind is WEIGHTS or (output.kind is not ARRAYS and _kind_of(output.path) is output.kind)
            read = not left_there and any(_same(output.path, file) for file in files_under(path))
        else:
            read = _same(output.path, path)
        if read:
            raise ClobberError(f"{output.role} would replace {output.path}, which is an input; choose another name")


def _check_kind(output: Output) -> None:
    if output.kind in (WEIGHTS, REPRODUCER, _IN_FOLDER):  # their names are ours, and their content may be anything
        return
    found = _kind_of(output.path)
    damaged = found is _BINARY and output.path.suffix.lower() in output.kind.suffixes
    if found and found not in (output.kind, _TEXT) and not damaged:
        raise ClobberError(
            f"{output.role} would replace {output.path}, which is {found.title}; choose another name, or remove it"
        )


def _kind_of(path: Path) -> Kind | None:
    """What a file holds, by its content and then by its name. None if it is empty, or there is no such file."""
    if not os.path.isfile(path):  # noqa: PTH113, as Path.is_file raises for a name that is too long
        return None
    with reading(path) as file:
        head = file.read(_HEAD)
    if not head:
        return None
    if kind := _report_or_arrays(path, head):
        return kind
    try:
        key = detect(path)
    except ForeignModelError as error:
        return Kind(error.what)
    except InvalidModelError:
        record = _MODEL_SUFFIXES.get(path.suffix.lower())
        if record is None:
            return _BINARY if re.search(rb"[\x00-\x08\x0e-\x1a]", head) else _TEXT
        key = record.key
    if key == "MNN":
        return WEIGHTS if path.suffix.lower() in WEIGHTS.suffixes else MODEL
    return MODEL_JSON if key == "JSON" else Kind(f"a model's file in {FORMATS[key].title} format")


def _report_or_arrays(path: Path, head: bytes) -> Kind | None:
    if re.match(rb"(?i)\s*<!doctype html", head):
        return PAGE
    if re.match(rb"(<\?xml[^>]*>)?\s*<testsuite", head):
        return JUNIT
    if head.startswith(b"\x93NUMPY"):
        return ARRAYS
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except (zipfile.BadZipFile, NotImplementedError, ValueError, OSError):
        return None
    if "mnnconv_reference.npy" in names:
        return REFERENCE
    return ARRAYS if all(name.endswith(".npy") for name in names) else None
