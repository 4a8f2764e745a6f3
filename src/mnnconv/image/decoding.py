"""Image files as arrays."""

from __future__ import annotations

import os

import numpy as np

from mnnconv.errors import InvalidModelError
from mnnconv.files import PathLike, reading

# Pillow knows more, but some of its readers start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")


def read(path: PathLike, *, alpha: bool = False) -> np.ndarray:
    """An image as uint8 [height, width, 3] in RGB order, turned upright as its EXIF data says.

    With `alpha` it has a fourth channel; without, any transparency is dropped.
    """
    from PIL import Image, ImageOps, UnidentifiedImageError

    with reading(path) as file:
        try:
            picture = ImageOps.exif_transpose(Image.open(file, formats=_FORMATS))
            if picture.mode.startswith("I"):  # 16-bit grey, which `convert` would clip
                picture = Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
            return np.asarray(picture.convert("RGBA"))[..., : 4 if alpha else 3].copy()
        except UnidentifiedImageError:
            reason = f"it is none of {', '.join(_FORMATS)}"
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            reason = str(error)
    raise InvalidModelError(f"cannot read {os.fspath(path)} as an image: {reason}")
