"""The commonest causes of wrong numbers lie outside the model: the layout and the preprocessing of its input."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping

import numpy as np

from mnnconv.ir import channels_first, channels_last
from mnnconv.metrics.comparison import FLOAT_REL_L2

Arrays = Mapping[str, np.ndarray]

_IMAGENET_MEAN, _IMAGENET_STD = np.array([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]], np.float32)
_SCALINGS: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "divided by 255": lambda x: x / 255,
    "multiplied by 255": lambda x: x * 255,
    "mapped from [0, 255] to [-1, 1]": lambda x: x / 127.5 - 1,
    "mapped from [-1, 1] to [0, 255]": lambda x: (x + 1) * 127.5,
    "mapped from [0, 1] to [-1, 1]": lambda x: x * 2 - 1,
    "mapped from [-1, 1] to [0, 1]": lambda x: (x + 1) / 2,
}
# How much smoother a picture must be in the other layout. Noise is the same in both.
_SMOOTHER = 1.5
_SMALLEST_SIDE = 16


def preprocessing(feeds: Arrays, passes: Callable[[Arrays], bool]) -> Iterator[str]:
    """The usual change to one image, if there is one, with which the model `passes`."""
    for name, array in feeds.items():
        if (axis := _channel_axis(array)) is not None:
            for change, changed in _changes(array, axis):
                if passes({**feeds, name: changed}):
                    yield f"the outputs are right if input {name!r} is first {change}"
                    return


def transposed(name: str, actual: np.ndarray | None, expected: np.ndarray | None) -> Iterator[str]:
    """The transpose, if there is one, that makes a failed output right."""
    if actual is not None and expected is not None and actual.size == expected.size and actual.ndim > 2:
        for perm in channels_last(actual.ndim), channels_first(actual.ndim):
            error = actual.transpose(perm).ravel().astype(float) - expected.ravel()
            if np.linalg.norm(error) <= FLOAT_REL_L2 * np.linalg.norm(expected.ravel().astype(float)):
                yield f"output {name!r} is right if it is transposed by {perm}"
                return


def reshaped(feeds: Arrays) -> Iterator[str]:
    """A picture that was reshaped where it should have been transposed gives both sides the same nonsense."""
    for name, array in feeds.items():
        axis = _channel_axis(array)
        if axis is None or array.shape[axis] == 1 or sorted(array.shape[1:])[1] < _SMALLEST_SIDE:
            continue
        if _roughness(array, axis) > _SMOOTHER * _roughness(_reread(array, axis), axis):
            taken, held = _layouts(axis)
            yield f"input {name!r} must be {taken}, but looks like a picture in {held} order; transpose it, not reshape"


def _channel_axis(array: np.ndarray) -> int | None:
    if array.ndim != 4 or array.dtype.kind not in "fu":
        return None
    return next((axis for counts in ((3,), (1, 4)) for axis in (1, 3) if array.shape[axis] in counts), None)


def _layouts(axis: int) -> tuple[str, str]:
    """The layout of an image with its channels at `axis`, and the other layout."""
    return ("N,C,H,W", "N,H,W,C") if axis == 1 else ("N,H,W,C", "N,C,H,W")


def _reread(array: np.ndarray, axis: int) -> np.ndarray:
    """The image that `array` holds if its numbers are in the order of the other layout."""
    there, back = (channels_last(4), channels_first(4)) if axis == 1 else (channels_first(4), channels_last(4))
    return array.reshape(array.transpose(there).shape).transpose(back)


def _roughness(image: np.ndarray, axis: int) -> float:
    planes = np.moveaxis(image, axis, 1).astype(float)
    return float(sum(np.abs(np.diff(planes, axis=along)).mean() for along in (2, 3)))


def _changes(array: np.ndarray, axis: int) -> Iterator[tuple[str, np.ndarray]]:
    taken, held = _layouts(axis)
    if array.shape[axis] > 1:
        yield f"read in {held} order and transposed to {taken}", _reread(array, axis)
    orders = {"": array}
    if array.shape[axis] == 3:
        orders["swapped between RGB and BGR, and "] = swapped = np.flip(array, axis)
        yield "swapped between RGB and BGR", swapped
    if array.dtype.kind != "f":
        return
    for order, image in orders.items():
        yield from ((order + change, scaled(image)) for change, scaled in _SCALINGS.items())
        if array.shape[axis] == 3:
            mean, std = (x.reshape((3, 1, 1) if axis == 1 else 3) for x in (_IMAGENET_MEAN, _IMAGENET_STD))
            yield f"{order}normalised with ImageNet's mean and deviation", (image - mean) / std
            yield f"{order}divided by 255 and normalised as for ImageNet", (image / 255 - mean) / std
