"""What a user can ask of quantization and compression. It imports nothing heavy, as the commands' help needs it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mnnconv.data.preprocessing import FORMATS, Images
from mnnconv.errors import UsageError

__all__ = ["FORMATS", "METHODS", "SCHEMES", "Calibration", "Compression", "Images", "Pruning", "Quantization"]

METHODS = ("mse", "minmax", "percentile", "kl")
SCHEMES = ("auto", "static", "dynamic", "weights")


def _require(condition: object, message: str) -> None:
    if not condition:
        raise UsageError(message)


def _require_share(agreement: float | None) -> None:
    _require(agreement is None or 0 < agreement <= 1, f"an agreement is a share, such as 0.95, not {agreement}")


@dataclass(frozen=True, kw_only=True)
class Compression:
    """Smaller weights with float activations. `params_file` is stock's JSON with settings for each layer."""

    fp16: bool = False
    bits: int | None = None
    #: The largest file that further bits may make. With `fit_size`, each layer's bits are chosen to fill it.
    max_bytes: int | None = None
    fit_size: bool = False
    asymmetric: bool = True
    #: How many input channels share a scale; None for all of them.
    block: int | None = None
    hqq: bool = False
    params_file: Path | None = None
    equalize: bool = True
    bias_correction: bool = True
    compensate: bool = True
    #: Samples to fit the weights to and to measure the loss on, as for `Quantization`; None for synthetic ones.
    data: Path | None = None
    images: Images = field(default_factory=Images)
    #: Limits that replace the default one. A `min_sqnr` of 0 or less is no limit.
    min_agreement: float | None = None
    min_sqnr: float | None = None
    #: Whether the file is then checked against a tolerance that the user has set, which replaces the default limit too.
    checked: bool = False

    def __post_init__(self) -> None:
        _require(self.bits is None or 2 <= self.bits <= 8, f"weights can have 2 to 8 bits, not {self.bits}")
        _require(
            self.block is None or (self.block > 0 and self.block % 16 == 0),
            f"the block size must be a multiple of 16, not {self.block}",
        )
        _require(
            self.bits or self.fit_size or self.params_file or not (self.block or self.hqq),
            "--weightQuantBlock and --hqq need --weightQuantBits",
        )
        _require(self.max_bytes or not self.fit_size, "--weightQuantBits auto needs the size to fit, with --max-size")
        _require(self.asymmetric or not self.hqq, "--hqq fits an offset, so it needs asymmetric weights")
        _require(self.min_agreement is None or self.data, "--min-agreement needs real samples; give them with --data")
        _require_share(self.min_agreement)

    @property
    def has_limit(self) -> bool:
        return self.min_agreement is not None or self.min_sqnr is not None

    @property
    def accepts_any_loss(self) -> bool:
        return self.min_agreement is None and self.min_sqnr is not None and self.min_sqnr <= 0

    @property
    def wanted(self) -> bool:
        return bool(self.fp16 or self.bits or self.fit_size or self.params_file)

    @property
    def fits_weights(self) -> bool:
        return self.equalize or self.bias_correction or self.compensate


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """What a model is fitted to and judged on. `data` is a folder of images or samples, or an .npy or .npz file."""

    data: Path
    images: Images = field(default_factory=Images)
    #: How many samples to use at most.
    samples: int | None = None
    #: Samples to judge the result on. By default some of `data` are held back.
    validation: Path | None = None
    #: Names of layers to leave as they are, or shell patterns.
    skip: Sequence[str] = ()
    min_agreement: float | None = None
    min_sqnr: float | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        _require(self.samples is None or self.samples > 0, "the number of samples must be positive")
        _require_share(self.min_agreement)

    @property
    def has_target(self) -> bool:
        return self.min_agreement is not None or self.min_sqnr is not None


@dataclass(frozen=True, kw_only=True)
class Pruning(Calibration):
    """Fewer channels, heads and hidden units."""

    #: The share of the arithmetic to keep; None for as little as the target allows.
    flops: float | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(
            self.flops is None or 0 < self.flops < 1,
            f"the FLOPs to keep are a share below 1, such as 0.8, not {self.flops}",
        )


@dataclass(frozen=True, kw_only=True)
class Quantization(Calibration):
    """Int8 weights and activations."""

    #: How the layers compute; "auto" chooses for each by its cost and its error.
    scheme: str = SCHEMES[0]
    method: str = METHODS[0]
    bias_correction: bool = True
    equalize: bool = True
    compensate: bool = True
    #: Without a target, leave in float the few cheap layers that make most of the error, if there are any.
    spare: bool = True
    #: The largest magnitude of a weight's integer.
    weight_limit: int = 127
    #: The same for activations, which makes them symmetric; None for all 256 levels and a zero point.
    activation_limit: int | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        _require(self.scheme in SCHEMES, f"unknown scheme {self.scheme!r}; choose from {', '.join(SCHEMES)}")
        _require(self.method in METHODS, f"unknown method {self.method!r}; choose from {', '.join(METHODS)}")
        for limit in (self.weight_limit, self.activation_limit):
            _require(limit is None or 1 <= limit <= 127, f"the largest integer must be 1 to 127, not {limit}")
