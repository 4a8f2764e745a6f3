"""The cosines and sines of rotary embedding, in a form that stays right in float16.

Float16 cannot hold a position beyond 2048, and position * frequency is off by half a radian long before that. So each
base-128 digit of the position looks its angle up in a table, and the angles are added as rotations.
"""

from __future__ import annotations

import numpy as np

from mnnconv.ir import I32, Const, Value, build, ops
from mnnconv.llm.architecture import Rope

_BASE = 128
_DIGITS = 3


def angles(rope: Rope, positions: Value) -> tuple[Value, Value]:
    """The cosines and the sines for int32 positions [S]. Each is [S, rotated width], with its two halves equal."""
    frequencies = np.array([rope.frequencies, *filter(None, [rope.long_frequencies])])
    first_row: Value | None = None
    if rope.long_frequencies:
        is_long = ops.Binary("ge")(build.reduce("max", positions, keepdims=True), rope.long_from)
        first_row = is_long.astype(I32) * _BASE

    def look_up(place: int, magnitude: float = 1) -> list[Value]:
        steps = np.arange(_BASE) * float(_BASE**place)
        radians = (frequencies[:, None, :] * steps[:, None]).reshape(-1, len(rope.frequencies))
        digit = (positions / _BASE**place if place else positions) % _BASE  # integers stay so
        rows = digit + first_row if first_row else digit
        return [ops.Gather(0, negative=False)(Const(f(radians) * magnitude), rows) for f in (np.cos, np.sin)]

    cos, sin = look_up(0, rope.magnitude)
    for place in range(1, _DIGITS):
        more_cos, more_sin = look_up(place)
        cos, sin = cos * more_cos - sin * more_sin, sin * more_cos + cos * more_sin
    return build.concat([cos, cos], 1), build.concat([sin, sin], 1)
