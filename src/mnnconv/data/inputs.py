"""What to feed a model: the arrays, constants, ranges and shapes that the user gave, and guesses for the rest."""

from __future__ import annotations

import logging
import math
import zlib
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from mnnconv import image
from mnnconv.data import arrays, synthetic
from mnnconv.data.images import Preprocessor
from mnnconv.data.preprocessing import Images
from mnnconv.errors import UsageError, suggestion
from mnnconv.ir import INT_MAX, Dims, Graph, ShapeError, Type, Value, specialize
from mnnconv.ir.types import show
from mnnconv.runtime.feeds import arrange

log = logging.getLogger(__name__)

_IMAGES = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm")


@dataclass(frozen=True)
class Inputs:
    """The name "" stands for the only input; in `ranges`, for every float input; in `files`, also for an `.npz`."""

    files: Sequence[tuple[str, Path]] = ()
    ranges: Mapping[str, tuple[float, float]] = field(default_factory=dict)
    shapes: Mapping[str, Dims] = field(default_factory=dict)
    seed: int = 0
    images: Images = field(default_factory=Images)  # how an image among `files` becomes an array
    #: Arrays from Python, beside those in `files`.
    arrays: Mapping[str, np.ndarray] = field(default_factory=dict)

    @property
    def are_stated(self) -> bool:
        """Whether the user has said anything about the values."""
        return bool(self.files or self.arrays or self.ranges)

    def stated_shapes(self) -> dict[str, Dims]:
        """Those of `shapes` and of the given arrays, by whatever names they were given."""
        given = dict(self.arrays)
        for name, path in self.files:
            loaded = {} if is_image(path) else arrays.load(path)
            given |= loaded if isinstance(loaded, dict) else {name: loaded}
        return {name: np.shape(array) for name, array in given.items()} | dict(self.shapes)

    def make(self, graph: Graph, floats: synthetic.Bounds = synthetic.FLOAT_RANGES[0]) -> dict[str, np.ndarray]:
        """An array for each input of `graph`, in its dtype. `floats` is the range of those that have none."""
        inputs = {x.name: x for x in graph.inputs}
        given = self._load(inputs)
        given = dict(zip(given, arrange([inputs[name] for name in given], given), strict=True))
        for name in filter(None, self.ranges):
            _resolve(name, inputs)
        shapes = synthetic.guess_shapes(graph, self._known_shapes(inputs, given))
        return {n: given[n] if n in given else self._random(graph, x, shapes[n], floats) for n, x in inputs.items()}

    def narrow(self, graph: Graph) -> Graph:
        """`graph` at `shapes`, and at the sizes that other inputs can take from them. The rest stay unknown."""
        known = self._known_shapes({x.name: x for x in graph.inputs}, {})
        if not known:
            return graph
        types = [Type(x.dtype, known.get(x.name, x.shape)) for x in graph.inputs]
        with suppress(ShapeError):
            return specialize(graph, [Type(t.dtype, synthetic.borrowed(t.shape, [*known.values()])) for t in types])
        try:
            return specialize(graph, types)
        except ShapeError as error:
            raise UsageError(f"the model cannot run at these shapes: {error}") from None

    def _load(self, names: Mapping[str, Value]) -> dict[str, np.ndarray]:
        given = {_resolve(name, names): array for name, array in self.arrays.items()}
        for name, path in self.files:
            loaded = self._picture(path, name, names) if is_image(path) else arrays.load(path)
            for key, array in _named(loaded, name, names, path).items():
                if _resolve(key, names) in given:
                    raise UsageError(f"input {_resolve(key, names)!r} is given twice")
                given[_resolve(key, names)] = array
        if self.images != Images() and not any(is_image(path) for _, path in self.files):
            raise UsageError("the preprocessing flags apply only to an image, and no input is one")
        rest = [name for name in names if name not in given and name not in self.ranges]
        if given and rest:
            log.warning("no array was given for %s, so random values are used", ", ".join(map(repr, rest)))
        return given

    def _picture(self, path: Path, name: str, inputs: Mapping[str, Value]) -> np.ndarray:
        """Sizes that the model and the flags leave open are the image's own."""
        x = inputs[_resolve(name, inputs)]
        x = Value(Type(x.dtype, self._known_shapes(inputs, {}).get(x.name, x.shape)), x.name)
        settings = self.images
        if not settings.size and x.shape[1:].count(None) > 1:
            height, width = image.read(path).shape[:2]
            settings = replace(settings, size=(height, width))
        if x.dtype.kind == "f" and not settings.is_stated:
            log.warning("pixels go in as 0 to 255; if the model expects them normalised, give --mean and --std")
        return Preprocessor([x], settings)(path)[x.name]

    def _known_shapes(self, inputs: Mapping[str, Value], given: Mapping[str, np.ndarray]) -> dict[str, Dims]:
        known: dict[str, Dims] = {name: array.shape for name, array in given.items()}
        for key, shape in self.shapes.items():
            x = inputs[_resolve(key, inputs)]
            declared = known.get(x.name, x.shape)
            pairs = list(zip(declared, shape, strict=False))
            if len(shape) != x.rank or any(None not in pair and pair[0] != pair[1] for pair in pairs):
                raise UsageError(f"input {x.name!r} is {show(declared)}, so it cannot be {show(shape)}")
            known[x.name] = tuple(a if b is None else b for a, b in pairs)
        return known

    def _random(self, graph: Graph, x: Value, shape: tuple[int, ...], floats: synthetic.Bounds) -> np.ndarray:
        """Each input has its own stream, so that giving one does not change the others."""
        if math.prod(shape) > INT_MAX:
            raise UsageError(f"input {x.name!r} would be {show(shape)}, which is too large for MNN")
        rng = np.random.default_rng([self.seed, zlib.crc32(x.name.encode(errors="replace"))])
        general = self.ranges.get("") if x.dtype.kind == "f" or len(graph.inputs) == 1 else None
        if bounds := self.ranges.get(x.name, general):
            return synthetic.uniform(x.dtype, shape, bounds, rng)
        guess = synthetic.guess_values(graph, x, shape, floats, rng)
        if not shape:  # a scalar is a setting, and a wrong one can make a model do nothing, or run for hours
            log.warning("input %r is taken to be %s; --range NAME:VALUE sets it", x.name, guess)
        return guess


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _IMAGES


def _named(
    loaded: np.ndarray | dict[str, np.ndarray], name: str, names: Collection[str], path: Path
) -> dict[str, np.ndarray]:
    if isinstance(loaded, np.ndarray):
        return {name: loaded}
    if len(loaded) == 1 and (name or len(names) == 1):
        return {name: next(iter(loaded.values()))}
    if name in loaded:
        return {name: loaded[name]}
    if name or not loaded:
        raise UsageError(f"{path} has no array{f' named {name!r}' if name else 's'}")
    if list(loaded) == [f"arr_{i}" for i in range(len(names))]:  # `numpy.savez` without names
        return dict(zip(names, loaded.values(), strict=True))
    return loaded


def _resolve(name: str, names: Collection[str]) -> str:
    if name in names:
        return name
    listed = ", ".join(map(repr, names)) or "none"
    if name:
        raise UsageError(f"the model has no input {name!r}{suggestion(name, names) or f'; it takes {listed}'}")
    if len(names) != 1:
        raise UsageError(f"the model's inputs are {listed}, so say which one each file or shape is for")
    return next(iter(names))
