"""The options that store weights in fewer bits."""

from __future__ import annotations

from pathlib import Path

from mnnconv.pipeline.options.kinds import File, Integer, IntegerOrAuto, Switch
from mnnconv.pipeline.options.quantization import AccuracyOptions
from mnnconv.quantize.settings import Compression


class CompressionOptions(AccuracyOptions, section="Smaller weights"):
    fp16: Switch = Switch("--fp16", "Store weights as 16-bit floats.")
    weight_quant_bits: IntegerOrAuto = IntegerOrAuto(
        "--weightQuantBits", "Store weights as integers of 2 to 8 bits; auto picks each layer's to fit --max-size."
    )
    weight_quant_asymmetric: Switch = Switch(
        "--weightQuantAsymmetric", "Give each scale an offset; on by default.", default=True
    )
    weight_quant_block: Integer[int | None] = Integer(
        "--weightQuantBlock", "Give every N input channels a scale of their own.", least=-1
    )
    hqq: Switch = Switch("--hqq", "Fit the offsets by half-quadratic optimisation.")
    compression_params_file: File[Path | None] = File(
        "--compressionParamsFile", "Settings for each layer, in stock's JSON."
    )

    def compression(self, max_bytes: int | None) -> Compression:
        """Stock's scripts say "none" with 0 bits, and "the whole channel" with a block of 0 or -1."""
        return Compression(
            fp16=self.fp16,
            bits=None if self.weight_quant_bits == "auto" else self.weight_quant_bits or None,
            max_bytes=max_bytes,
            fit_size=self.weight_quant_bits == "auto",
            asymmetric=self.weight_quant_asymmetric,
            block=None if self.weight_quant_block in (0, -1) else self.weight_quant_block,
            hqq=self.hqq,
            params_file=self.compression_params_file,
            equalize=self.equalize,
            bias_correction=self.bias_correction,
            compensate=self.compensate,
            data=self.data,
            images=self.images(),
            min_agreement=self.min_agreement,
            min_sqnr=self.min_sqnr,
        )
