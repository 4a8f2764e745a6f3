"""The options that say what a model is fed: files, random values, and how an image is preprocessed."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from mnnconv.data.preprocessing import FORMATS, Images
from mnnconv.errors import UsageError
from mnnconv.pipeline.options import parsers
from mnnconv.pipeline.options.base import Options
from mnnconv.pipeline.options.kinds import InputFiles, Integer, Ranges, Shapes, Text, Value

if TYPE_CHECKING:
    from mnnconv.data.inputs import Inputs

_Numbers = tuple[float, ...] | None


class ImageOptions(Options, section="Images go in as (pixel - mean) / std, with pixels from 0 to 255"):
    mean: Value[_Numbers] = Value(
        "--mean", "One number, or one for each channel; 0 by default.", parsers.numbers, metavar="N[,N,N]"
    )
    std: Value[_Numbers] = Value("--std", "The same; 1 by default.", parsers.numbers, metavar="N[,N,N]")
    scale: Value[_Numbers] = Value(
        "--scale",
        "In place of --std, its reciprocal, as in 1/255.",
        parsers.numbers,
        aliases="--normal",
        metavar="N[,N,N]",
    )
    format: Text[str | None] = Text("--format", "The channels; rgb or grey by default.", choices=FORMATS)
    size: Value[tuple[int, int] | None] = Value(
        "--size", "Height and width, where the model leaves them open.", parsers.image_size, metavar="H,W"
    )
    crop: Value[tuple[float, float]] = Value(
        "--crop",
        "The share of each side to keep about the centre, as in 0.875.",
        parsers.crop,
        default=Images.crop,
        metavar="SHARE",
    )

    def images(self) -> Images:
        mean, std = self.spelling("mean"), self.spelling("std")
        if self.std and self.scale:
            raise UsageError(f"give {std} or {self.spelling('scale')}, not both")
        if self.std and not all(self.std):
            raise UsageError(f"{std} cannot be 0")
        scale = tuple(1 / number for number in self.std) if self.std else self.scale
        if self.mean and scale and 0 < max(self.mean) < 1 and max(scale) > 1:
            raise UsageError(f"{mean} and {std} are for pixels from 0 to 255, so multiply both by 255")
        return Images(
            mean=self.mean,
            scale=scale,
            format=self.format,
            size=self.size,
            crop=self.crop,
        )


class InputOptions(ImageOptions, section="Inputs"):
    input: InputFiles = InputFiles(
        "-i --input",
        "An .npy file, an .npz file of arrays by name, or an image. Repeat it for several; the rest are random.",
        aliases="--inputs",
    )
    image: InputFiles = InputFiles("--image", "An image, which is resized to its input and put in its layout.")
    range: Ranges = Ranges(
        "--range", "The range of random values, as in 0,255. One number makes a constant, as in rate:16000."
    )
    seed: Integer[int] = Integer("--seed", "The seed of random values.", least=0, most=2**64 - 1, default=0)

    def model_inputs(self, shapes: Mapping[str, parsers.Dims] | None = None, of_data: Images | None = None) -> Inputs:
        """`of_data` is the preprocessing of a job's data, if it has any. It also serves an input that has none."""
        from mnnconv.data.inputs import Inputs, is_image

        if not all(isinstance(item, Path) for _, item in self.image):
            raise UsageError("image takes files; pass an array that is ready for the model as input")
        files = tuple((name, item) for name, item in (*self.input, *self.image) if isinstance(item, Path))
        arrays = {name: item for name, item in self.input if not isinstance(item, Path)}
        images = self.images()
        if of_data is None:
            self.require_an_image()
        elif not any(is_image(path) for _, path in files):
            images = Images()
        elif images == Images():
            images = of_data
        return Inputs(files, dict(self.range), dict(shapes or {}), self.seed, images, arrays)

    def require_an_image(self) -> None:
        """Preprocessing with nothing to apply to is refused, as the user may think that it changes the model."""
        unused = self.changed(*ImageOptions.declared)
        if unused and not (self.input or self.image):
            raise UsageError(f"{unused[0]} applies only to an {self.spelling('image')}, and does not change the model")


class ShapedInputOptions(InputOptions, section="Inputs"):
    """The inputs of a file that is converted already, and may have dynamic shapes."""

    input_shape: Shapes = Shapes(
        "--inputShape", "Sizes for a dynamic input, as in image:1,3,224,224.", aliases="--input-shape --shape"
    )
    shapes: Shapes = input_shape.synonym()

    def shaped_inputs(self) -> Inputs:
        return self.model_inputs(self.input_shape)
