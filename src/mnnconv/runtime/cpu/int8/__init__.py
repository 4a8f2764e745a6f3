"""Quantized graphs in integers: an op between a Dequantize and a Quantize reads bytes and writes bytes.

`in_bytes` rewrites a graph so that those three stand next to each other, and `match` makes one step of them.
"""

from mnnconv.runtime.cpu.int8.rewrites import in_bytes
from mnnconv.runtime.cpu.int8.steps import conversion, converts, match

__all__ = ["conversion", "converts", "in_bytes", "match"]
