"""The options of `mnnconv llm chat` and `mnnconv llm bench`."""

from __future__ import annotations

from pathlib import Path
from typing import Any, get_args

from mnnconv.errors import UsageError
from mnnconv.pipeline.options.base import Options
from mnnconv.pipeline.options.kinds import File, Integer, Text, Value
from mnnconv.pipeline.options.stock import StockOptions
from mnnconv.runtime.options import Activations


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise UsageError(f"{text!r} is not a number") from None


def _number_option(flag: str, help: str) -> Value[float | None]:
    return Value(flag, help, _number, metavar="X")


class _FolderOptions(Options, section="Runtime"):
    folder: File[Path] = File("DIR", required=True)
    threads: Integer[int | None] = Integer("-t --threads", "How many threads compute; by default the cores, up to 4.")
    activations: Text[Activations | None] = Text(
        "--activations",
        "int8 multiplies packed weights as integers, and float expands them. By default, as the folder's memory says.",
        choices=get_args(Activations),
    )


class _SamplingOptions(Options, section="Sampling"):
    """Each is by default as the folder's configuration has it."""

    temperature: Value[float | None] = _number_option(
        "--temperature", "Higher is more varied; 0 is the likeliest token."
    )
    top_k: Integer[int | None] = Integer("--top-k", "Choose among so many tokens; 0 for all.", least=0)
    top_p: Value[float | None] = _number_option("--top-p", "Choose among the likeliest tokens that have this chance.")
    min_p: Value[float | None] = _number_option(
        "--min-p", "Leave out tokens below this share of the likeliest's chance."
    )
    repetition_penalty: Value[float | None] = _number_option("--repetition-penalty", "Above 1, it discourages repeats.")
    seed: Integer[int | None] = Integer("--seed", "Makes the sampling repeatable.", least=0)

    def sampling(self) -> dict[str, Any]:
        return {key: value for key, value in self.stated.items() if key in _SamplingOptions.declared}


class LlmChatOptions(_FolderOptions, _SamplingOptions, section="Chat"):
    prompt: Text[str | None] = Text("--prompt", "Answer this, and exit.")
    system: Text[str | None] = Text("--system", "The system message.")
    max_tokens: Integer[int | None] = Integer("--max-tokens", "The longest answer; by default the folder's, or 512.")


class LlmBenchOptions(_FolderOptions, StockOptions, section="Timing"):
    prompt_tokens: Integer[int] = Integer("--prompt-tokens", "The length of the prompt; 512 by default.", default=512)
    new_tokens: Integer[int] = Integer("--new-tokens", "How many tokens to decode; 128 by default.", default=128)
    runs: Integer[int] = Integer("--runs", "How many runs to time; 3 by default.", default=3)
