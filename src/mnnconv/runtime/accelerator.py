"""What a backend with its own memory and queue gives the planner, beyond `Backend`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeGuard

import numpy as np

from mnnconv.ir import Graph
from mnnconv.runtime.backend import Backend, Timing
from mnnconv.runtime.binding import Binding


class QueuedProgram(Protocol):
    """Programs run in the order in which they are started, while the caller does other work."""

    #: Where each output lies on the device, until the next start.
    places: Sequence[Any]

    def start(self, inputs: Sequence[np.ndarray], timings: list[Timing] | None = None) -> None:
        """`inputs` are those that are not on the device already."""

    def bind(self, binding: Binding) -> None:
        """Give the graph's symbolic sizes their values for the runs that follow."""

    def finish(self) -> list[np.ndarray]:
        """Wait, and give the outputs that were to be fetched."""


class Accelerator(Backend, Protocol):
    def compile_queued(self, graph: Graph, held: Mapping[int, Any], fetched: Sequence[int]) -> QueuedProgram:
        """`held` has the places of the inputs that earlier programs made; `fetched` lists the outputs to copy back."""

    def reserve(self, size: int) -> Any:
        """A place on the device for `size` bytes that outlive a run."""

    def send(self, array: np.ndarray, place: Any) -> None:
        """Copy a dense array to a reserved place, and wait."""

    def fetch(self, place: Any, array: np.ndarray) -> None:
        """Fill a dense array from a reserved place, once the programs that were started have ended."""


def is_accelerator(backend: Backend | None) -> TypeGuard[Accelerator]:
    """`isinstance` with a protocol takes as long as planning a layer."""
    return hasattr(backend, "compile_queued")
