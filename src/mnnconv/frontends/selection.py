"""Which part of a source graph to take, and at what shapes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from mnnconv.errors import UsageError, suggestion
from mnnconv.ir.types import Dims, show


@dataclass(frozen=True)
class Selection:
    """Empty `inputs` or `outputs` mean the model's own; both may name inner tensors. `batch` fills an unknown one."""

    inputs: Sequence[str] = ()
    outputs: Sequence[str] = ()
    shapes: Mapping[str, Dims] = field(default_factory=dict)
    batch: int | None = None
    prototxt: Path | None = None
    #: The entry point, in a format that can have several.
    signature: str | None = None

    def check_names(self, known: Collection[str]) -> None:
        for name in (*self.inputs, *self.outputs, *self.shapes):
            if name not in known:
                raise UsageError(f"the model has no tensor {name!r}{suggestion(name, known)}")

    def check_shapes_used(self, inputs: Collection[str]) -> None:
        """A shape given for something that did not become an input would otherwise be ignored."""
        for name in self.shapes:
            if name not in inputs:
                raise UsageError(f"a shape was given for {name!r}, but the inputs are {', '.join(map(repr, inputs))}")

    def shape_of(self, name: str, declared: Dims | None) -> Dims | None:
        """The shape that an input is to have; None if nothing gives its rank."""
        if name in self.shapes:
            shape = self.shapes[name]
            if declared is not None and len(shape) != len(declared):
                raise UsageError(f"input {name!r} is {show(declared)}, so it cannot be {show(shape)}")
            return shape
        if self.batch is not None and declared and declared[0] is None:
            return (self.batch, *declared[1:])
        return declared


def chosen_signature(name: str, known: Collection[str]) -> str:
    if name not in known:
        raise UsageError(f"the model has no signature {name!r}; it has {', '.join(map(repr, known)) or 'none'}")
    return name
