"""The options that say how a source is read, and what the converted file is to be like."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from mnnconv.frontends.formats import FORMATS
from mnnconv.pipeline.options import parsers
from mnnconv.pipeline.options.base import Options
from mnnconv.pipeline.options.kinds import File, Integer, Names, Shapes, Switch, Text, Value

if TYPE_CHECKING:
    from mnnconv.pipeline.stages import ConversionSettings


class SourceOptions(Options, section="Files"):
    framework: Text[str | None] = Text(
        "-f --framework",
        "The source's format: ONNX, TORCH, TF, TFLITE, CAFFE, MNN or JSON; detected by default.",
        metavar="NAME",
        offers=tuple(FORMATS),
    )
    prototxt: File[Path | None] = File("--prototxt", "A Caffe source's network, if it is not beside the weights.")


class ModelOptions(SourceOptions, section="The graph"):
    signature: Text[str | None] = Text(
        "--signature", "The signature of a TFLite model or a SavedModel that has several.", metavar="NAME"
    )
    input_name: Names = Names(
        "--inputName", "Start at these tensors, separated by commas. They may be inner ones.", aliases="--input-name"
    )
    output_name: Names = Names(
        "--outputName", "End at these tensors, separated by commas. They may be inner ones.", aliases="--output-name"
    )
    input_shape: Shapes = Shapes(
        "--inputShape",
        "Fix an input's shape, as in image:1,224,224,3; -1 leaves a size open.",
        aliases="--input-shape --shape",
    )
    input_config_file: File[Path | None] = File(
        "--inputConfigFile", "Fix the input shapes from a file in stock's form."
    )
    batch: Integer[int | None] = Integer("--batch", "Fix the first size of each input that leaves it open.")
    save_static_model: Switch = Switch("--saveStaticModel", "Fail unless every input size is fixed.")
    keep_input_format: Switch = Switch(
        "--keepInputFormat", "With 0, images enter as NC4HW4, in N,C,H,W order.", default=True
    )
    optimize_level: Integer[int] = Integer(
        "--optimizeLevel", "0 fuses nothing; 1 by default.", least=0, most=2, default=1
    )
    optimize_prefer: Integer[int] = Integer(
        "--optimizePrefer",
        "Copy a shared weight for speed: 0 a few times (the default), 1 never, 2 freely.",
        least=0,
        most=2,
        default=0,
    )
    detect_sparse_speed_up: Switch = Switch(
        "--detectSparseSpeedUp", "Store weights that are mostly zeros in stock's sparse form."
    )
    target_version: Value[tuple[int, ...] | None] = Value(
        "--targetVersion",
        "The oldest release of MNN that must run the file, from 3.0 on.",
        parsers.release,
        metavar="RELEASE",
    )
    biz_code: Text[str | None] = Text("--bizCode", "A label to store in the file, verbatim.")
    auth_code: Text[str] = Text("--authCode", "An authentication code to store in the file.", default="")
    save_external_data: Switch = Switch(
        "--saveExternalData", "Put the weights in <output>.weight; the default past 2 GB.", section="Files"
    )

    inputs: Names = input_name.synonym()
    outputs: Names = output_name.synonym()
    shapes: Shapes = input_shape.synonym()
    external_weights: Switch = save_external_data.synonym()

    def conversion(self) -> ConversionSettings:
        from mnnconv.frontends.selection import Selection
        from mnnconv.pipeline.stages import ConversionSettings
        from mnnconv.schema.releases import Release

        shapes = parsers.input_config(self.input_config_file) if self.input_config_file else {}
        shapes.update(self.input_shape)
        return ConversionSettings(
            framework=self.framework,
            selection=Selection(self.input_name, self.output_name, shapes, self.batch, self.prototxt, self.signature),
            optimize_level=self.optimize_level,
            optimize_prefer=self.optimize_prefer,
            keep_input_format=self.keep_input_format,
            static=self.save_static_model,
            release=Release(*self.target_version) if self.target_version else None,
            biz_code=self.biz_code,
            auth_code=self.auth_code,
            external_weights=self.stated.get("save_external_data"),
            sparse=self.detect_sparse_speed_up,
        )
