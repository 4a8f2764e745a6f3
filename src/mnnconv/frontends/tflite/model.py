"""A TFLite file as plain objects. Every index in them has been checked."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from mnnconv.frontends.selection import chosen_signature
from mnnconv.ir import Dims
from mnnconv.ir.types import require

#: The index of an optional input that is left out.
ABSENT = -1
#: The positions of the states among the inputs of each recurrent op. It updates them in place.
RECURRENT = {
    **dict.fromkeys(("LSTM", "UNIDIRECTIONAL_SEQUENCE_LSTM"), (18, 19)),
    **dict.fromkeys(("RNN", "UNIDIRECTIONAL_SEQUENCE_RNN"), (4,)),
    "SVDF": (4,),
    "BIDIRECTIONAL_SEQUENCE_LSTM": (35, 36, 37, 38),
    "BIDIRECTIONAL_SEQUENCE_RNN": (4, 8),
}


@dataclass(frozen=True, eq=False)
class Quantization:
    """real = (stored - zero) * scale, with one pair for the tensor or one for each position along `axis`."""

    scale: np.ndarray
    zero: np.ndarray
    axis: int | None

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Quantization)
            and np.array_equal(self.scale, other.scale)
            and np.array_equal(self.zero, other.zero)
        )


@dataclass(frozen=True)
class Blocks:
    """One scale for each run of `size` elements. `scales` and `zeros` are tensors of the same subgraph."""

    scales: int
    zeros: int
    size: int


@dataclass(frozen=True)
class Level:
    """One axis of a sparse tensor: `size` entries under each parent, or a list of them as in CSR."""

    size: int
    segments: np.ndarray | None = None
    indices: np.ndarray | None = None


@dataclass(frozen=True)
class Sparsity:
    """`levels` go in `order`. Axes past the tensor's rank run within blocks of the axes in `blocked`."""

    order: tuple[int, ...]
    blocked: tuple[int, ...]
    levels: tuple[Level, ...]


@dataclass(frozen=True)
class TFLiteTensor:
    name: str
    type: str
    shape: tuple[int, ...]
    signature: Dims
    data: np.ndarray | None  # bytes
    variable: bool
    quantization: Quantization | None
    blocks: Blocks | None
    sparsity: Sparsity | None
    unreadable: str  # why its numbers are beyond this reader, if they are


@dataclass(frozen=True)
class Operator:
    """`kind` is a builtin's name or a custom op's. A custom op's options are `custom`, still encoded."""

    kind: str
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    options: Mapping[str, Any] = field(default_factory=dict)
    custom: bytes = b""
    intermediates: tuple[int, ...] = ()  # tensors that only give the scales of an integer kernel's inner results

    @property
    def states(self) -> list[int]:
        return [self.inputs[position] for position in RECURRENT.get(self.kind, ()) if position < len(self.inputs)]


@dataclass(frozen=True)
class Subgraph:
    """Tensors have distinct names. Operators are in the order in which they run."""

    tensors: tuple[TFLiteTensor, ...]
    inputs: tuple[int, ...]
    outputs: tuple[int, ...]
    operators: tuple[Operator, ...]

    @cached_property
    def indices(self) -> dict[str, int]:
        return {tensor.name: index for index, tensor in enumerate(self.tensors)}

    @cached_property
    def states(self) -> dict[str, int]:
        """By name, the tensors that LiteRT keeps from one call to the next, and that the caller does not feed."""
        updated = [index for operator in self.operators for index in operator.states if index != ABSENT]
        return {self.tensors[i].name: i for i in updated if self.tensors[i].variable and i not in self.inputs}

    def between(
        self, inputs: Collection[int], outputs: Iterable[int], kept: Collection[int] = ()
    ) -> tuple[list[int], set[int]]:
        """The positions of the operators that lead from `inputs` to `outputs`, and every tensor that is needed.

        The operators at the positions `kept` run for their effect.
        """
        needed, positions = set(outputs), []
        for position in reversed(range(len(self.operators))):
            operator = self.operators[position]
            updates = any(index in needed and self.tensors[index].variable for index in operator.states)
            if (
                updates
                or position in kept
                or any(index in needed and index not in inputs for index in operator.outputs)
            ):
                positions.append(position)
                needed.update(operator.inputs)
        return positions[::-1], needed

    def ends(self, inputs: Iterable[str], outputs: Iterable[str]) -> tuple[list[int], list[int]]:
        """The inputs and outputs of the part between these names. Where none is named, they are the graph's own.

        A cut keeps those of the graph's inputs that it still needs, after the named ones.
        """
        fed, taken = ([self.indices[name] for name in dict.fromkeys(names)] for names in (inputs, outputs))
        if not fed and not taken:
            return list(dict.fromkeys(self.inputs)), list(self.outputs)
        taken = taken or list(self.outputs)
        _, needed = self.between(fed, taken)
        return list(dict.fromkeys([*fed, *(index for index in self.inputs if index in needed)])), taken


@dataclass(frozen=True)
class Model:
    subgraphs: tuple[Subgraph, ...]
    signatures: Mapping[str, int]  # the subgraph of each entry point

    def with_signature(self, name: str | None) -> Model:
        """The model with that signature's subgraph first. The one that was first goes last."""
        number = 0 if name is None else self.signatures[chosen_signature(name, self.signatures)]
        if number == 0:
            return self
        require(number < len(self.subgraphs), f"there is no subgraph {number}")
        moved = {number: 0, 0: len(self.subgraphs)}
        subgraphs = self.subgraphs[number], *self.subgraphs[1:], self.subgraphs[0]
        return Model(subgraphs, {key: moved.get(each, each) for key, each in self.signatures.items()})
