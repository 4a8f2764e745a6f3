"""The flags of stock's converter that mnnconv has no use for. Each gets a note, or is refused with the reason.

The help of each is that reason, and its default is the value that asks for what mnnconv does anyway.
"""

from __future__ import annotations

from mnnconv.cli.command import HIDDEN
from mnnconv.cli.terminal import Terminal
from mnnconv.errors import UnsupportedError
from mnnconv.pipeline.options.base import Options
from mnnconv.pipeline.options.kinds import Switch, Text

FORMAT_VERSION = "3.6.1"

_FUSION = "attention is fused when mnnconv loads a file, and is written as ordinary ops"


class _Noted(Options, section=HIDDEN):
    align_denormalized_value: Switch = Switch("--alignDenormalizedValue", "weights are stored as the source has them")
    allow_custom_op: Switch = Switch("--allowCustomOp", "an op that mnnconv does not know is always an error")
    benchmark_model: Switch = Switch("--benchmarkModel", "the weights are always written")
    convert_matmul_to_conv: Switch = Switch(
        "--convertMatmulToConv", "the form of each matrix product is chosen for it", default=True
    )
    group_conv_native: Switch = Switch(
        "--groupConvNative", "each grouped convolution is written in a form that stock MNN computes rightly"
    )
    split_block_quant: Switch = Switch("--splitBlockQuant", "a convolution is never split by its blocks")
    testconfig: Text[str] = Text("--testconfig", "the check runs on the CPU, in float32", default="")
    transformer_fuse: Switch = Switch("--transformerFuse", _FUSION)
    transformer_fuse_c4: Switch = Switch("--transformerFuseC4", _FUSION)
    use_gelu_approximation: Switch = Switch("--useGeluApproximation", "GELU keeps the form that the source gives it")
    use_origin_rnn_impl: Switch = Switch(
        "--useOriginRNNImpl", "each recurrent layer is written in a form that stock MNN computes rightly"
    )
    weight_quant_scale_bit: Text[str] = Text(
        "--weightQuantScaleBit", "scales are stored in 32 bits", choices=("16", "32"), default="32"
    )


class _Refused(Options, section=HIDDEN):
    custom_op_libs: Text[str] = Text(
        "--customOpLibs", "custom ops cannot be loaded; export with torch.export", default=""
    )
    for_training: Switch = Switch("--forTraining", "mnnconv writes models for inference only")


class StockFlags(_Noted, _Refused, section=HIDDEN):
    def review_stock_flags(self, terminal: Terminal) -> None:
        for key, option in _Refused.declared.items():
            if self.changed(key):
                raise UnsupportedError(f"{self.spelling(key)} is not supported: {option.help}")
        for key, option in _Noted.declared.items():
            if self.changed(key):
                terminal.notice(f"{self.spelling(key)} changes nothing: {option.help}")
