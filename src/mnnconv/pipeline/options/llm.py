"""The options of `mnnconv llm export` and `mnnconv llm verify`."""

from __future__ import annotations

import math
from dataclasses import replace
from pathlib import Path

from mnnconv.errors import UsageError
from mnnconv.pipeline.options.kinds import File, Integer, NewFile, Value
from mnnconv.pipeline.options.stock import StockOptions
from mnnconv.stock.settings import StockSettings


def _bits(text: str) -> int:
    if text not in ("4", "8", "16"):
        raise UsageError(f"it must be 4, 8 or 16, not {text!r}")
    return int(text)


def _block(text: str) -> int:
    if not text.isdecimal() or not int(text) or int(text) % 32:
        raise UsageError(f"it must be a multiple of 32, such as 32, 64 or 128, not {text!r}")
    return int(text)


def _divergence(text: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not 0 <= value < math.inf:
        raise UsageError(f"it must be a number of 0 or more, not {text!r}")
    return value


class LlmCheckOptions(StockOptions, section="Checks"):
    lora: File[Path | None] = File("--lora", "A LoRA adapter's folder, to merge into the source.", section="Source")
    text: File[Path | None] = File("--text", "A text file to compare predictions on, in place of the built-in one.")
    tokens: Integer[int | None] = Integer(
        "--tokens", "How many tokens to compare on; 512 by default, or 4096 of --text.", least=4
    )
    max_kl: Value[float | None] = Value(
        "--max-kl", "Fail above this KL divergence. By default only a broken model fails.", _divergence, metavar="NATS"
    )
    threads: Integer[int | None] = Integer("-t --threads", "How many threads compute; by default one for each core.")

    def engine_settings(self, threads: int) -> StockSettings | None:
        """Stock's engine keeps weights packed unless it is told otherwise."""
        if (settings := self.stock_settings()) is None:
            return None
        return replace(settings, memory=self.stock_memory or "low", threads=threads)


class LlmVerifyOptions(LlmCheckOptions, section="Source"):
    folder: File[Path] = File("DIR", required=True)
    against: File[Path] = File("--against", "The Hugging Face folder that it was exported from.", required=True)


class LlmExportOptions(LlmCheckOptions, section="Export"):
    source: File[Path] = File("SOURCE_FOLDER", required=True)
    output: NewFile[Path] = NewFile("-o --output", "The folder to write.", metavar="DIR", required=True)
    bits: Value[int] = Value(
        "--bits",
        "The width of the weights; 4 by default.",
        _bits,
        default=4,
        metavar="[4|8|16]",
        offers=("4", "8", "16"),
    )
    block: Value[int | None] = Value("--block", "How many weights share a scale.", _block, metavar="N")
    data: File[Path | None] = File("--data", "A text file to calibrate on; by default the model writes its own.")
