"""The flags of stock's converter that mnnconv has no use for. Each gets a note, or is refused with the reason."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import click

from mnnconv.cli.options import Values
from mnnconv.cli.parsing import Option, Parsed, Switch
from mnnconv.cli.terminal import Terminal
from mnnconv.errors import UnsupportedError, UsageError

FORMAT_VERSION = "3.6.1"


@dataclass(frozen=True)
class Flag:
    """`type` is None for a switch. A value for which `idle` holds asks for what mnnconv does anyway."""

    name: str
    reason: str
    type: click.ParamType | None = None
    idle: Callable[[Any], bool] = lambda value: not value
    refused: bool = False

    def option(self) -> Option:
        if self.type is None:
            return Switch([self.name, self.key], hidden=True, default=None)
        return Option([self.name, self.key], hidden=True, type=self.type, default=None)

    @property
    def key(self) -> str:
        return self.name.removeprefix("--").lower()


def _release(text: str) -> tuple[int, ...]:
    try:
        return tuple(map(int, text.split(".")))
    except ValueError:
        raise UsageError(f"{text!r} is not a release of MNN, such as 3.6") from None


_FUSION = "attention is fused when mnnconv loads a file, and is written as ordinary ops"
FLAGS = [
    Flag("--alignDenormalizedValue", "weights are stored as the source has them"),
    Flag("--allowCustomOp", "an op that mnnconv does not know is always an error"),
    Flag("--benchmarkModel", "the weights are always written"),
    Flag("--convertMatmulToConv", "the form of each matrix product is chosen for it", idle=bool),
    Flag("--detectSparseSpeedUp", "weights are stored dense"),
    Flag("--groupConvNative", "each grouped convolution is written in a form that stock MNN computes rightly"),
    Flag("--splitBlockQuant", "a convolution is never split by its blocks"),
    Flag("--testconfig", "the check runs on the CPU, in float32", click.STRING),
    Flag("--transformerFuse", _FUSION),
    Flag("--transformerFuseC4", _FUSION),
    Flag("--useGeluApproximation", "GELU keeps the form that the source gives it"),
    Flag("--useOriginRNNImpl", "each recurrent layer is written in a form that stock MNN computes rightly"),
    Flag("--weightQuantScaleBit", "scales are stored in 32 bits", click.Choice([16, 32]), lambda bits: bits == 32),
    Flag("--customOpLibs", "custom TorchScript ops cannot be loaded; export to ONNX", click.STRING, refused=True),
    Flag("--forTraining", "mnnconv writes models for inference only", refused=True),
    Flag(
        "--targetVersion",
        f"files are checked against MNN {FORMAT_VERSION} only; leave the flag out, and test the file in the older "
        "release with `mnnconv verify --stock`",
        Parsed(_release, "release"),
        lambda release: release >= (3, 6),
        refused=True,
    ),
]


def review(values: Values, terminal: Terminal) -> None:
    for flag in FLAGS:
        value = getattr(values, flag.key)
        if value is None or flag.idle(value):
            continue
        if flag.refused:
            raise UnsupportedError(f"{flag.name} is not supported: {flag.reason}")
        terminal.notice(f"{flag.name} changes nothing: {flag.reason}")
