"""The table of translations, and what those share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, ClassVar, TypeVar

from mnnconv.errors import UnsupportedError
from mnnconv.frontends.registry import Registry
from mnnconv.ir import Value, constant, limits

T = TypeVar("T")

#: Attributes that restate the types or the number of an op's inputs.
RESTATED = (
    "N", "SrcT", "T", "TI", "Taxis", "Tblock_shape", "Tcond", "Tcrops", "Tidx", "Tin", "Tindex", "Tindices", "Tk",
    "Tlen", "Tnumsegments", "Tout", "Tpaddings", "Tparams", "Tperm", "Tsegmentids", "Tshape", "Tshift", "Tdim",
    "Tmultiples", "T_threshold", "U", "Index", "shape_type",
)  # fmt: skip

translates = Registry(ignores=RESTATED)


class Symbolic:
    """A tensor that the IR has no type for. It lasts only until one of its own `ops` turns it into plain ones."""

    ops: ClassVar[Registry]
    what: ClassVar[str]


def plain(x: Any) -> Value:
    if isinstance(x, Symbolic):
        raise UnsupportedError(f"{x.what} cannot be a result here")
    return x


def numbers(x: Value, what: str) -> list[Any]:
    """The elements of a parameter that the IR takes as an attribute."""
    array = constant(x)
    if array is None:
        raise UnsupportedError(f"{what} must be known at conversion")
    return limits.listed(array, what)


def number(x: Value, what: str) -> Any:
    (item,) = numbers(x, what)
    return item


def choose(options: Mapping[str, T], key: str, attribute: str) -> T:
    if key not in options:
        raise UnsupportedError(f"{attribute} {key!r} is not supported")
    return options[key]
