"""The JSON configuration of stock's quantizer, as our settings."""

from __future__ import annotations

import json
import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mnnconv.errors import InvalidModelError, UsageError, suggestion
from mnnconv.files import read_text
from mnnconv.quantize.settings import Images, Quantization

log = logging.getLogger(__name__)

_FORMATS = {"RGB": "rgb", "BGR": "bgr", "GRAY": "grey", "RGBA": "rgba", "BGRA": "bgra"}
# ADMM minimises the squared error, and a moving average of extremes forgets the rare ones.
_METHODS = {"KL": "kl", "ADMM": "mse", "EMA": "percentile"}
_COMPENSATES = {"MAX_ABS": False, "ADMM": True}
_IDLE = {
    "batch_size": "samples run one at a time",
    "winogradOpt": "stock chooses its own kernels for the file",
    "debug": "the report lists the worst layers, and --json all of them",
    "model": "the model is named on the command line",
}
#: Messages about the data name these flags of `quantize`, which `mnnquant` does not take.
_KEYS_FOR_FLAGS = {
    "--mean": '"mean"',
    "--std": 'its reciprocal as "normal"',
    "--size": '"height" and "width"',
}
_IMAGE_KEYS = ("format", "width", "height", "mean", "normal", "center_crop_h", "center_crop_w")
_KEYS = (
    *_IDLE, *_IMAGE_KEYS, "path", "used_image_num", "used_sample_num", "input_type", "inputs", "quant_bits",
    "feature_quantize_method", "weight_quantize_method", "feature_clamp_value", "weight_clamp_value",
    "skip_quant_op_names",
)  # fmt: skip


def with_keys(message: str) -> str:
    """`message`, and what stands in the configuration for each flag that it names."""
    keys = [f"for {flag} give {key}" for flag, key in _KEYS_FOR_FLAGS.items() if flag in message]
    return f"{message}; in the configuration, {', and '.join(keys)}" if keys else message


def read(path: Path) -> Quantization:
    try:
        document = json.loads(read_text(path))
    except (ValueError, RecursionError) as error:
        raise InvalidModelError(f"{path} is not valid JSON: {error}") from None
    try:
        if not isinstance(document, dict):
            raise UsageError('it must be an object, such as {"path": "images", "format": "RGB"}')
        return _Config(document).settings(path.parent)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


class _Config:
    def __init__(self, document: Mapping[str, Any]) -> None:
        self.document = document
        for key in document:
            if key not in _KEYS:
                log.warning("the configuration's key %r is unknown, and changes nothing%s", key, suggestion(key, _KEYS))
            elif key in _IDLE and document[key]:
                log.warning("the configuration's %r changes nothing: %s", key, _IDLE[key])

    def settings(self, folder: Path) -> Quantization:
        bits = self._get("quant_bits", int, 8)
        if not 2 <= bits <= 8:
            raise UsageError(f"quant_bits must be 2 to 8, not {bits}")
        activation_limit = self._get("feature_clamp_value", int, 127)
        return Quantization(
            data=self._data(folder),
            images=self._images() if self._choice("input_type", {"image": True, "sequence": False}, True) else Images(),
            samples=self._get("used_image_num", int, 0) or self._get("used_sample_num", int, 0) or None,
            method=self._choice("feature_quantize_method", _METHODS, Quantization.method),
            compensate=self._choice("weight_quantize_method", _COMPENSATES, True),
            skip=self._list("skip_quant_op_names", str, ()),
            weight_limit=min(self._get("weight_clamp_value", int, 127), 2 ** (bits - 1) - 1),
            activation_limit=None if activation_limit == 127 else activation_limit,
        )

    def _size(self) -> tuple[int, int] | None:
        """A shape among `inputs` overrules the height and the width."""
        for entry in self._list("inputs", dict, ()):
            shape = [_typed("a shape", n, int) for n in _typed("a shape", entry.get("shape"), list)]
            if len(shape) == 4:
                return (shape[2], shape[3]) if shape[1] <= shape[3] else (shape[1], shape[2])
        height, width = self._get("height", int, 0), self._get("width", int, 0)
        return (height, width) if height or width else None

    def _data(self, folder: Path) -> Path:
        """Stock looks from the working directory. What is not there may be beside the configuration."""
        if not (text := self._get("path", str, "")):
            raise UsageError('it needs a "path" to the calibration data')
        path = Path(text).expanduser()
        return folder / path if not path.exists() and (folder / path).exists() else path

    def _images(self) -> Images:
        format = self._choice("format", _FORMATS, "bgr")
        # Stock reads up to four numbers, and ignores those that the format has no channel for.
        channels = 1 if format == "grey" else len(format)
        return Images(
            mean=self._list("mean", float, ())[:channels] or None,
            scale=self._list("normal", float, ())[:channels] or None,
            format=format,
            size=self._size(),
            crop=(self._get("center_crop_h", float, 1.0), self._get("center_crop_w", float, 1.0)),
        )

    def _get(self, key: str, kind: type, default: Any) -> Any:
        return _typed(key, self.document[key], kind) if key in self.document else default

    def _list(self, key: str, kind: type, default: Any) -> tuple[Any, ...]:
        return tuple(_typed(key, item, kind) for item in self._get(key, list, None) or default)

    def _choice(self, key: str, choices: Mapping[str, Any], default: Any) -> Any:
        if key not in self.document:
            return default
        name = self._get(key, str, "")
        for choice, meaning in choices.items():
            if choice.lower() == name.lower():
                return meaning
        raise UsageError(f"{key} must be one of {', '.join(choices)}, not {name!r}")


def _typed(key: str, value: Any, kind: type) -> Any:
    if kind in (int, float) and type(value) in (int, float) and abs(value) < 2**31 and kind(value) == value:
        return kind(value)
    if kind in (int, float) or not isinstance(value, kind):
        wanted = {int: "a whole number", float: "a number", str: "text", list: "a list", dict: "an object"}[kind]
        raise UsageError(f"{key} needs {wanted}, not {json.dumps(value)[:60]}")
    return value
