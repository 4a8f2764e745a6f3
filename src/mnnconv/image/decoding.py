"""Image files as arrays."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import numpy as np

from mnnconv.errors import InvalidModelError
from mnnconv.files import PathLike, reading

if TYPE_CHECKING:
    from PIL import Image, ImageFile

# Pillow knows more, but some of its readers start other programs.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM")
# Cameras store 10, 12 or 14 bits in 16-bit files without saying so. Scaled to 8 bits, those stay below this level.
_LEAST_PEAK = 64
_CURE = "scale it to 8 bits, or save the model's input as .npy"


def read(path: PathLike, *, alpha: bool = False) -> np.ndarray:
    """An image as uint8 [height, width, 3] in RGB order, turned upright as its EXIF data says.

    With `alpha` it has a fourth channel; without, any transparency is dropped. Deeper pixels are scaled to 8 bits, and
    refused if the file leaves their range in doubt.
    """
    from PIL import Image, ImageOps, UnidentifiedImageError

    with reading(path) as file:
        try:
            opened = Image.open(file, formats=_FORMATS)
            deep = _has_16_bits(opened)
            pixels = np.asarray(_in_8_bits(ImageOps.exif_transpose(opened)).convert("RGBA"))
            if deep and pixels[..., :3].max() < _LEAST_PEAK:
                raise ValueError(f"it uses 14 or fewer of its 16 bits, so it would be nearly black; {_CURE}")
            return pixels[..., : 4 if alpha else 3].copy()
        except UnidentifiedImageError:
            reason = f"it is none of {', '.join(_FORMATS)}, or its pixels are of a kind that cannot be decoded"
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            reason = str(error)
    raise InvalidModelError(f"cannot read {os.fspath(path)} as an image: {reason}")


def is_image(path: PathLike) -> bool:
    """By the file's header alone."""
    from PIL import Image

    try:
        with Image.open(path, formats=_FORMATS):
            return True
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError):
        return False


def _has_16_bits(picture: ImageFile.ImageFile) -> bool:
    """Pillow drops the low byte of colours as it decodes, so only the arguments of its decoder tell."""
    colour = picture.format in ("PNG", "TIFF") and any(";16" in str(tile[3]) for tile in picture.tile)
    return colour or picture.mode.startswith("I")


def _in_8_bits(picture: Image.Image) -> Image.Image:
    """`convert` would clip grey levels of 16 bits, and truncate floats."""
    from PIL import Image

    if picture.mode != "F" and not picture.mode.startswith("I"):
        return picture
    levels = np.asarray(picture)
    low, high = levels.min(), levels.max()
    if picture.mode != "F" and low >= 0 and high < 1 << 16:
        return Image.fromarray((levels >> 8).astype(np.uint8))
    if picture.mode == "F" and low >= 0 and (high <= 1 or _LEAST_PEAK <= high <= 255):
        return Image.fromarray(np.rint(levels * 255 if high <= 1 else levels).astype(np.uint8))
    raise ValueError(f"its values span {low:g} to {high:g}, which is no usual range of pixels; {_CURE}")
