"""PyTorch's mutable tensors, over the IR's immutable values."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.pytorch.ops.spectral import Complex
from mnnconv.frontends.pytorch.writes import write_through


@dataclass(frozen=True)
class View:
    """How a tensor is taken from its base. Views with equal keys take the same elements."""

    key: object
    take: Callable[[Any], Any] = field(compare=False)


class Tensor:
    """It holds a `Value` or a `Complex`. A view writes through to its base, and is taken anew when that has changed."""

    def __init__(self, value: Any, origin: tuple[Tensor, View] | None = None) -> None:
        self._value, self._origin = value, origin
        self._seen = origin[0].read() if origin else None

    def read(self) -> Any:
        if self._origin:
            base, view = self._origin
            if (current := base.read()) is not self._seen:
                self._value, self._seen = view.take(current), current
        return self._value

    def write(self, value: Any) -> None:
        if self._origin:
            base, view = self._origin
            if isinstance(value, Complex) or isinstance(base.read(), Complex):
                raise UnsupportedError("writing to a view of a complex tensor, or to a complex view, is not supported")
            base.write(write_through(base.read(), view.take, value))
            self._seen = base.read()
        self._value = value

    def coincides(self, other: object) -> bool:
        """Whether both are the same elements in memory, as in the copy that ends `x[i] += 1`."""
        if isinstance(other, Tensor) and self._origin and other._origin:
            return self._origin[1] == other._origin[1] and self._origin[0].coincides(other._origin[0])
        return self is other


def current(x: Any) -> Any:
    """What a tensor holds now. Any other argument stands for itself."""
    return x.read() if isinstance(x, Tensor) else x
