"""An image file as a model's input, in the layout and at the size that the model declares."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from mnnconv import image
from mnnconv.data.preprocessing import Images
from mnnconv.errors import UsageError
from mnnconv.ir import F32, Value
from mnnconv.ir.types import show

_CHANNELS = {"grey": 1, "rgb": 3, "rgba": 4, "bgr": 3, "bgra": 4}


class Preprocessor:
    def __init__(self, inputs: Sequence[Value], settings: Images) -> None:
        if len(inputs) > 1:
            names = ", ".join(repr(x.name) for x in inputs)
            raise UsageError(f"images feed one input, but the model takes {names}; save samples by name as .npz")
        self.x, self.settings = inputs[0], settings
        self.layout, channels, declared = self._layout()
        self.format = settings.format or next(name for name, count in _CHANNELS.items() if count == channels)
        if _CHANNELS[self.format] != channels:
            raise UsageError(f"{self._described()}, which has no room for {self.format} images")
        self.mean, self.scale = settings.mean or (0.0,), settings.scale or (1.0,)
        if {len(self.mean), len(self.scale)} - {1, channels}:
            raise UsageError(f"the mean and the scale need one number, or one for each of the {channels} channels")
        self.size = self._size(declared)

    def __call__(self, file: Path) -> dict[str, np.ndarray]:
        settings, alpha = self.settings, _CHANNELS[self.format] == 4
        pixels = image.read(file, alpha=alpha)
        height, width = (max(int(n * share), 1) for n, share in zip(pixels.shape, settings.crop, strict=False))
        batch = image.transform(
            pixels,
            source="rgba" if alpha else "rgb",
            target=self.format,
            size=self.size,
            crop=((pixels.shape[1] - width) // 2, (pixels.shape[0] - height) // 2, width, height),
            mean=self.mean if len(self.mean) > 1 else self.mean[0],
            scale=self.scale if len(self.scale) > 1 else self.scale[0],
            layout=self.layout,
        )
        if self.x.dtype != F32:
            batch = np.rint(batch).astype(np.int32)
        return {self.x.name: batch[0] if self.x.rank == 3 else batch.repeat(self.x.shape[0] or 1, 0)}

    def _described(self) -> str:
        return f"input {self.x.name!r} is {show(self.x.shape)}"

    def _layout(self) -> tuple[str, int, Sequence[int | None]]:
        """The layout, the number of channels, and the height and width."""
        if self.x.rank in (3, 4):
            first, middle, last = self.x.shape[-3:]
            options = [("nchw", first, (middle, last)), ("nhwc", last, (first, middle))]
            for count in (3, 1, 4):
                for layout, channels, size in options:
                    if channels == count:
                        return layout, count, size
        raise UsageError(f"{self._described()}, which is no image; give samples as .npy or .npz files")

    def _size(self, declared: Sequence[int | None]) -> tuple[int, int]:
        height, width = self.settings.size or declared
        if height is None or width is None:
            raise UsageError(f"{self._described()}; give the images' size, as in --size 224,224")
        if declared[0] not in (None, height) or declared[1] not in (None, width):
            raise UsageError(f"{self._described()}, so images cannot be {height} by {width}")
        return height, width
