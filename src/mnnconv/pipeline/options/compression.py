"""The options that store weights in fewer bits."""

from __future__ import annotations

from pathlib import Path

from mnnconv.pipeline.options.kinds import File, Integer, Switch
from mnnconv.pipeline.options.quantization import AccuracyOptions
from mnnconv.quantize.settings import Compression


class CompressionOptions(AccuracyOptions, section="Smaller weights"):
    fp16: Switch = Switch("--fp16", "Store weights as 16-bit floats.")
    weight_quant_bits: Integer[int | None] = Integer(
        "--weightQuantBits", "Store weights as integers of 2 to 8 bits.", least=0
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

    def compression(self) -> Compression:
        """Stock's scripts say "none" with 0 bits, and "the whole channel" with a block of 0 or -1."""
        return Compression(
            fp16=self.fp16,
            bits=self.weight_quant_bits or None,
            asymmetric=self.weight_quant_asymmetric,
            block=None if self.weight_quant_block in (0, -1) else self.weight_quant_block,
            hqq=self.hqq,
            params_file=self.compression_params_file,
            data=self.data,
            images=self.images(),
            min_agreement=self.min_agreement,
            min_sqnr=self.min_sqnr,
        )
