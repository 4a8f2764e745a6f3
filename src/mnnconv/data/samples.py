"""Calibration data: images, NumPy files, or stock's folders of text. A sample is read only when it is asked for."""

from __future__ import annotations

import logging
import shutil
import zipfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from tempfile import NamedTemporaryFile
from types import EllipsisType
from typing import TypeVar

import numpy as np

from mnnconv import image
from mnnconv.data import arrays, testdir
from mnnconv.data.images import Preprocessor
from mnnconv.data.preprocessing import Images
from mnnconv.errors import InvalidModelError, MnnconvError, UsageError
from mnnconv.files import files_under, reading
from mnnconv.image.decoding import is_image
from mnnconv.ir import Graph, Value
from mnnconv.ir.types import show
from mnnconv.parallel import ordered_map
from mnnconv.runtime.feeds import arrange

log = logging.getLogger(__name__)

T = TypeVar("T")
_ARRAYS = (".npy", ".npz")
_MEANT_IMAGES = 10


@dataclass(frozen=True)
class Sample:
    """The inputs of one run."""

    origin: str
    inputs: Sequence[Value]
    load: Callable[[], Mapping[str, np.ndarray]]

    def read(self) -> list[np.ndarray]:
        feeds = self.load()
        try:
            result = arrange(self.inputs, feeds)
        except UsageError as error:
            raise UsageError(f"{self.origin}: {error}") from None
        if not all(np.isfinite(array).all() for array in result):
            raise UsageError(f"{self.origin} holds NaN or infinity")
        return result


@dataclass(frozen=True)
class Data:
    samples: list[Sample]
    #: How many files of a folder were of no use.
    skipped: int = 0
    #: Whether each sample is an image file, which its `origin` names.
    pictures: bool = False


def find_samples(path: Path, graph: Graph, images: Images, limit: int | None, scratch: Path, threads: int = 1) -> Data:
    """At most `limit` samples, spread evenly over all that there are. `scratch` must outlive them."""
    if not graph.inputs:
        raise UsageError("the model has no inputs, so there is nothing to calibrate")
    if not path.exists():
        raise InvalidModelError(f"cannot read {path}: there is no such file or folder")
    files = files_under(path) if path.is_dir() else [path]
    data = _choose(path, files, graph, images, limit, scratch, threads)
    if not data.pictures and images != Images():
        log.warning("the image options change nothing: the samples in %s are used as they are", path)
    if not data.samples:
        raise UsageError(f"{path} holds no samples")
    if data.skipped:
        log.warning("skipped %d stray or unreadable file%s in %s", data.skipped, "s" if data.skipped > 1 else "", path)
    return replace(data, samples=spread(data.samples, limit))


def _choose(
    path: Path, files: Sequence[Path], graph: Graph, images: Images, limit: int | None, scratch: Path, threads: int
) -> Data:
    """A folder may mix kinds of files. The kind that gives the most samples is used, and the others are strays.

    Images also win if there are enough of them and their preprocessing is stated, which shows that they are meant.
    """
    folders = [file.parent for file in files if file.name == "input.json"]
    stacks = [file for file in files if file.suffix.lower() in _ARRAYS]
    if not folders and not stacks:
        return _pictures(path, files, graph, images, limit, threads)
    stacked: list[Sample] = []
    unusable: list[MnnconvError] = []
    for file in stacks:
        try:
            stacked += _stacked(file, graph.inputs, scratch)
        except (UsageError, InvalidModelError) as error:
            unusable.append(error)
    takes_images = len(graph.inputs) == 1 and graph.inputs[0].rank in (3, 4)
    pictures = sum(map(is_image, files)) if takes_images else 0
    from_arrays = len(stacked) + len(unusable)
    if pictures > max(from_arrays, len(folders)) or (images.is_stated and pictures >= _MEANT_IMAGES):
        return _pictures(path, files, graph, images, limit, threads)
    if len(folders) >= from_arrays:
        samples = [Sample(str(one), graph.inputs, partial(testdir.read_inputs, one, graph)) for one in folders]
        return Data(samples, sum(set(folders).isdisjoint(file.parents) for file in files))
    if unusable:
        raise unusable[0]
    return Data(stacked, len(files) - len(stacks))


def spread(items: Sequence[T], limit: int | None) -> list[T]:
    """Not the first ones: data is often sorted by class."""
    count = min(limit or len(items), len(items))
    return [items[(2 * i + 1) * len(items) // (2 * count)] for i in range(count)]


def _pictures(path: Path, files: Sequence[Path], graph: Graph, images: Images, limit: int | None, threads: int) -> Data:
    """The files that decode, whatever their names. With a limit, only as many are tried as it takes."""
    order = dict.fromkeys([*spread(files, limit), *files])
    good: list[Path] = []
    skipped, reason = 0, "it is empty"
    for file, fault in zip(order, ordered_map(_why_unreadable, order, threads), strict=True):
        if fault:
            skipped += 1
            if is_image(file) or skipped == 1:  # why an image was refused says more than that a stray file is none
                reason = fault
        else:
            good.append(file)
        if len(good) == limit:
            break
    if not good:
        raise UsageError(f"{path} holds no images and no .npy or .npz samples: {reason}")
    prepare = Preprocessor(graph.inputs, images)
    samples = [Sample(str(file), graph.inputs, partial(prepare, file)) for file in sorted(good)]
    return Data(samples, skipped, pictures=True)


def _why_unreadable(file: Path) -> str:
    try:
        image.read(file)
    except InvalidModelError as error:
        return str(error)
    return ""


def _stacked(file: Path, inputs: Sequence[Value], scratch: Path) -> list[Sample]:
    """A file holds one sample, or many along its first axis."""
    stored = _members(file, inputs, scratch)
    shapes = {name: arrays.mapped(member, file).shape for name, member in stored.items()}
    indexes = {x.name: _indexes(file, x, shapes[x.name]) for x in inputs}
    counts = {len(found) for found in indexes.values()}
    if len(counts - {1}) > 1:
        listed = ", ".join(f"{len(found)} of {name!r}" for name, found in indexes.items())
        raise UsageError(f"{file} must hold as many samples of each input, but has {listed}")
    count = max(counts) if 0 not in counts else 0

    def load(i: int) -> dict[str, np.ndarray]:
        parts = {name: arrays.mapped(stored[name], file)[found[i % len(found)]] for name, found in indexes.items()}
        return {name: np.array(part, part.dtype.newbyteorder("="), order="C") for name, part in parts.items()}

    return [Sample(f"{file}, sample {i}" if count > 1 else str(file), inputs, partial(load, i)) for i in range(count)]


def _members(file: Path, inputs: Sequence[Value], scratch: Path) -> dict[str, Path]:
    """An `.npy` file for each input. An archive's are copied out, as they may be compressed."""
    wanted = [x.name for x in inputs]
    if not zipfile.is_zipfile(file):
        if len(wanted) > 1:
            raise UsageError(f"{file} is one array, but the model takes {_listed(wanted)}; save them by name as .npz")
        return {wanted[0]: file}
    members = {}
    with reading(file) as opened, arrays.undamaged(file), zipfile.ZipFile(opened) as archive:
        names = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if len(names) != 1 or len(wanted) != 1:
            if not set(wanted) <= set(names):
                raise UsageError(f"{file} holds {_listed(names)}, but the model takes {_listed(wanted)}")
            names = wanted
        for key, name in zip(wanted, names, strict=True):
            with archive.open(f"{name}.npy") as member, NamedTemporaryFile(dir=scratch, delete=False) as copy:
                shutil.copyfileobj(member, copy)
            members[key] = Path(copy.name)
    return members


def _indexes(file: Path, x: Value, shape: tuple[int, ...]) -> Sequence[int | slice | EllipsisType | None]:
    """How to cut an array into samples of `x`: along an extra first axis, or along its batch axis."""
    if shape and x.type.admits(shape[1:]):
        return range(shape[0])
    batch = (x.shape[0] or 1) if x.rank else 1
    if x.rank > 1 and len(shape) == x.rank and shape[0] >= batch and x.type.admits((batch, *shape[1:])):
        return [slice(start, start + batch) for start in range(0, shape[0] - batch + 1, batch)]
    if x.type.admits(shape):
        return [...]
    if x.type.admits((1, *shape)):
        return [None]
    hint = "; the axes are in another order" if sorted(shape[-3:]) == sorted(n or 0 for n in x.shape[-3:]) else ""
    raise UsageError(f"{file}: an array of shape {show(shape)} holds no samples of {x.name!r}, {show(x.shape)}{hint}")


def _listed(names: Sequence[str]) -> str:
    return ", ".join(map(repr, names)) or "nothing"
