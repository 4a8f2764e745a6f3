"""The sizes and settings of a decoder-only transformer, whichever family it comes from."""

from __future__ import annotations

from dataclasses import dataclass

from mnnconv.ir import ops


@dataclass(frozen=True)
class Rope:
    """Rotary embedding. Element i of a head pairs with i + len(frequencies), and later elements are not rotated."""

    #: Radians for each position.
    frequencies: tuple[float, ...]
    #: Multiplies the rotated elements of both queries and keys.
    magnitude: float = 1.0
    #: LongRoPE: a pass that reaches the position `long_from` uses these frequencies for all its tokens.
    long_frequencies: tuple[float, ...] | None = None
    long_from: int = 0


@dataclass(frozen=True)
class LayerKind:
    rope: Rope
    #: How many positions a token sees, itself included. None is all before it.
    window: int | None = None


@dataclass(frozen=True)
class Architecture:
    """Attention scores are divided by sqrt(head_size). A family's other scale is part of `Rope.magnitude`."""

    family: str
    vocabulary: int
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_size: int
    activation: ops.UnaryKind
    layers: tuple[LayerKind, ...]
    #: The most positions that the model was made for.
    context: int
    #: Soft caps: x becomes cap * tanh(x / cap).
    attention_cap: float | None = None
    logit_cap: float | None = None
    #: Whether the embeddings are the weights of the output layer.
    tied: bool = False

    @property
    def window(self) -> int | None:
        """The window of the layers that have one."""
        return next((kind.window for kind in self.layers if kind.window), None)

    @property
    def weight_count(self) -> int:
        """The elements of all matrices."""
        attention = 2 * (self.heads + self.kv_heads) * self.head_size
        ends = self.vocabulary * (1 if self.tied else 2)
        return self.hidden * (len(self.layers) * (attention + 3 * self.intermediate) + ends)
