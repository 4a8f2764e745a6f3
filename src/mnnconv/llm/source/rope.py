"""Rotary embedding from a configuration, with each kind of scaling whose frequencies a file can hold."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.llm.architecture import Rope
from mnnconv.llm.source.settings import Settings


class _Unscaled(NamedTuple):
    frequencies: np.ndarray
    theta: float
    #: The positions that the model has now, and had before its context was extended.
    context: int
    original_context: int


def read_rope(parameters: Settings, kind: str, width: int, context: int) -> Rope:
    """`width` counts the elements of a head that are rotated."""
    if kind not in _SCALINGS:
        why = ", whose frequencies change with every token" if kind == "dynamic" else ""
        raise UnsupportedError(f"the rope type {kind!r}{why}")
    if width < 2 or width % 2:
        raise UnsupportedError(f"rotary embedding of {width} elements")
    theta = parameters.number("rope_theta")
    original = parameters.count("original_max_position_embeddings", context)
    rope = _SCALINGS[kind](parameters, _Unscaled(theta ** -(np.arange(0, width, 2) / width), theta, context, original))
    if unread := parameters.unread():
        raise UnsupportedError(f"{parameters.where}: {', '.join(unread)} with the rope type {kind!r}")
    return rope


def _default(parameters: Settings, base: _Unscaled) -> Rope:
    return Rope(tuple(base.frequencies))


def _linear(parameters: Settings, base: _Unscaled) -> Rope:
    return Rope(tuple(base.frequencies / parameters.number("factor")))


def _blended(base: _Unscaled, factor: float, slowed: np.ndarray) -> tuple[float, ...]:
    """Each frequency is divided by `factor` where `slowed` is 1, and kept where it is 0."""
    share = np.clip(slowed, 0, 1)
    return tuple(base.frequencies * (1 - share + share / factor))


def _llama3(parameters: Settings, base: _Unscaled) -> Rope:
    """What turns often enough within the original context is kept."""
    low, high = parameters.number("low_freq_factor"), parameters.number("high_freq_factor")
    turns = base.frequencies * base.original_context / math.tau
    slowed = (high - turns) / (high - low) if high > low else (turns < low).astype(float)
    return Rope(_blended(base, parameters.number("factor"), slowed))


def _yarn(parameters: Settings, base: _Unscaled) -> Rope:
    """As Llama 3's, but the blend is linear in the index of the frequency."""
    count, factor = len(base.frequencies), parameters.number("factor", base.context / base.original_context)

    def index_with(turns: float) -> float:
        return count * math.log(base.original_context / (turns * math.tau), base.theta)

    first, last = index_with(parameters.number("beta_fast", 32)), index_with(parameters.number("beta_slow", 1))
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * count - 1)
    growth = 0.1 * max(math.log(factor), 0)
    above, below = parameters.get("mscale"), parameters.get("mscale_all_dim")
    magnitude = (1 + growth * above) / (1 + growth * below) if above and below else 1 + growth
    parameters.skip(["finetuned"])
    frequencies = _blended(base, factor, (np.arange(count) - first) / (last - first or 1e-3))
    return Rope(frequencies, parameters.number("attention_factor", magnitude))


def _longrope(parameters: Settings, base: _Unscaled) -> Rope:
    def divided(key: str) -> tuple[float, ...]:
        factors = parameters.listed(key, len(base.frequencies))
        if not factors or not all(isinstance(n, int | float) and n > 0 for n in factors):
            raise InvalidModelError(f"{parameters.where}: {key} must be a list of positive numbers")
        return tuple(base.frequencies / factors)

    factor = parameters.number("factor", base.context / base.original_context)
    magnitude = parameters.number("attention_factor", math.sqrt(1 + math.log(max(factor, 1), base.original_context)))
    return Rope(divided("short_factor"), magnitude, divided("long_factor"), base.original_context)


_SCALINGS: dict[str, Callable[[Settings, _Unscaled], Rope]] = {
    "default": _default,
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "longrope": _longrope,
}
