"""The PyTorch frontend, for programs from `torch.export`.

`reader` reads the archive, `translate` walks its nodes, and `ops` holds the meaning of the core ATen set and of the
layers that are kept whole. PyTorch is imported only to decompose another op, and by the oracle.
"""

from pathlib import Path

from mnnconv.frontends.pytorch.loader import load, outline
from mnnconv.frontends.pytorch.ops import translates
from mnnconv.frontends.pytorch.ops.spectral import translates_complex
from mnnconv.frontends.selection import Selection

__all__ = ["files_read", "load", "outline", "supported_ops"]


def files_read(path: Path, selection: Selection) -> list[Path]:
    return [path]


def supported_ops() -> list[str]:
    """Without their overloads. Any other op converts if PyTorch decomposes it into these."""
    return sorted({".".join(name.split(".")[:2]) for name in (*translates.names(), *translates_complex.names())})
