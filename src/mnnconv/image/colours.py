"""Each conversion between pixel formats as an affine map of the channels that the kernel reads."""

from __future__ import annotations

import numpy as np

#: The channels of each format, in order. "l" is grey. NV12 and NV21 store "u" and "v" once for each 2x2 block.
FORMATS = {"rgb": "rgb", "bgr": "bgr", "rgba": "rgba", "bgra": "bgra", "grey": "l", "nv12": "yuv", "nv21": "yvu"}

# Weights of red, green and blue, and an offset: ITU-R BT.601.
_FROM_RGB = {
    "r": (1, 0, 0, 0),
    "g": (0, 1, 0, 0),
    "b": (0, 0, 1, 0),
    "a": (0, 0, 0, 255),
    "l": (0.299, 0.587, 0.114, 0),
    "y": (0.257, 0.504, 0.098, 16),
    "u": (-0.148, -0.291, 0.439, 128),
    "v": (0.439, -0.368, -0.071, 128),
}


def subsampled(format: str) -> bool:
    return "y" in FORMATS[format]


def conversion(source: str, target: str) -> tuple[str, np.ndarray]:
    """The kernel's encoding, and a row for each of `target`'s channels: four weights, then an offset."""
    read, wanted, encoding = FORMATS[source], FORMATS[target], "packed"
    if subsampled(source):
        if "r" in wanted:
            read, encoding = "rgb", source
        else:
            wanted, encoding = wanted.replace("l", "y"), "planes"
    rows = np.zeros((len(wanted), 5))
    for row, channel in zip(rows, wanted, strict=True):
        if channel in read:
            row[read.index(channel)] = 1
            continue
        *weights, row[4] = _FROM_RGB[channel]
        for primary, weight in zip("rgb", weights, strict=True):
            row[read.index(primary if primary in read else "l")] += weight
    return encoding, rows
