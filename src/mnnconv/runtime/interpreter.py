"""`Session` under the names that users of stock MNN know."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from mnnconv.errors import UsageError
from mnnconv.files import PathLike, reading
from mnnconv.ir import Type, Value
from mnnconv.runtime.feeds import arrange
from mnnconv.runtime.session import Session, TensorInfo


class Tensor:
    """An input or an output of a session, in the source model's layout. It stays valid from run to run."""

    def __init__(self, name: str, info: TensorInfo, any_batch: bool = False) -> None:
        self.name = name
        self.dtype = info.dtype
        self._declared = info.shape
        self._admitted = (None, *info.shape[1:]) if any_batch and info.shape else info.shape
        self._array: np.ndarray | None = None

    @property
    def shape(self) -> tuple[int | None, ...]:
        """That of its contents; until it has any, None stands for each size that the model leaves open."""
        return self._declared if self._array is None else self._array.shape

    def copy_from(self, array: ArrayLike | Tensor) -> None:
        """Open sizes follow the array, so nothing needs resizing."""
        (fitted,) = arrange([Value(Type(self.dtype, self._admitted), self.name)], {self.name: array})
        self._array = fitted.copy()

    def numpy(self) -> np.ndarray:
        """A copy of the contents."""
        if self._array is None:
            raise UsageError(f"{self.name!r} holds nothing yet; copy_from fills an input, and run_session the outputs")
        return self._array.copy()

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)


@dataclass(frozen=True)
class Handle:
    """What `create_session` returns. It is only for passing back."""

    _session: Session
    _inputs: Mapping[str, Tensor]
    _outputs: Mapping[str, Tensor]


class Interpreter:
    """An `.mnn` file. Each of its sessions has tensors of its own."""

    def __init__(self, path: PathLike) -> None:
        with reading(path):
            self._path = Path(path).absolute()

    def create_session(self, **options: Any) -> Handle:
        """Load the model. The options are those of `Session`, such as `backend` and `threads`."""
        session = Session(self._path, **options)
        return Handle(session, _tensors(session.inputs, session.resizes_batch), _tensors(session.outputs))

    def get_session_input(self, session: Handle, name: str | None = None) -> Tensor:
        """`name` may be left out if there is one input."""
        return _pick(session._inputs, name, "input")

    def get_session_output(self, session: Handle, name: str | None = None) -> Tensor:
        """`name` may be left out if there is one output."""
        return _pick(session._outputs, name, "output")

    def run_session(self, session: Handle) -> None:
        """Compute the outputs from what was copied into the inputs."""
        feeds = {name: x._array for name, x in session._inputs.items() if x._array is not None}
        for name, array in session._session.run(feeds).items():
            session._outputs[name]._array = array


def _tensors(infos: Mapping[str, TensorInfo], any_batch: bool = False) -> dict[str, Tensor]:
    return {name: Tensor(name, info, any_batch) for name, info in infos.items()}


def _pick(tensors: Mapping[str, Tensor], name: str | None, side: str) -> Tensor:
    if name is None and len(tensors) == 1:
        return next(iter(tensors.values()))
    if name is None or name not in tensors:
        problem = f"say which {side}" if name is None else f"there is no {side} {name!r}"
        raise UsageError(f"{problem}; the model has {', '.join(map(repr, tensors)) or 'none'}")
    return tensors[name]
