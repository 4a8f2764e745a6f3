"""A loaded model."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.typing import ArrayLike

from mnnconv import schema
from mnnconv.errors import UnsupportedError, UsageError
from mnnconv.files import PathLike
from mnnconv.ir import ShapeError
from mnnconv.ir.packed import unpack_weights
from mnnconv.ir.types import show
from mnnconv.runtime import backends
from mnnconv.runtime.backend import Timing
from mnnconv.runtime.branches import Branch, Callback
from mnnconv.runtime.executor import Executor
from mnnconv.runtime.options import BackendName, MemoryKind, Precision, SessionOptions, Tuning
from mnnconv.runtime.plan import Fallbacks


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output of a model. A size of None depends on the run."""

    dtype: np.dtype
    shape: tuple[int | None, ...]


class Session:
    """Runs an `.mnn` file. Threads may share one; their runs take turns.

    `backend` is "cpu", "opencl", or "reference" for plain NumPy. The first run plans the model, and so does the
    first at other input shapes. Most further shapes reuse that plan.

    The keyword options are for "opencl":

    - `device`: a number from `mnnconv devices`, "gpu", "cpu" or a part of a name. By default a GPU is preferred.
    - `precision`: "float", or "half" to store tensors in 16 bits.
    - `memory`: "buffer", "image", or "auto" for what suits the device.
    - `tuning`: how many ways to run each kernel are timed ahead of the first run: "none", "fast" or "wide".
    - `fallback`: whether an op that the device lacks may run on the CPU. If not, it is an `UnsupportedError`.
    - `cache`: the folder for compiled and tuned kernels. By default it is MNNCONV_CACHE, or the user's cache.
    """

    def __init__(
        self,
        path: PathLike,
        backend: BackendName = "cpu",
        threads: int = 1,
        *,
        device: int | str | None = None,
        precision: Precision = "float",
        memory: MemoryKind = "auto",
        tuning: Tuning = "fast",
        fallback: bool = True,
        cache: PathLike | None = None,
    ) -> None:
        options = SessionOptions(
            backend=backend,
            threads=threads,
            device=device,
            precision=precision,
            memory=memory,
            tuning=tuning,
            fallback=fallback,
            cache=cache,
        )
        chosen = backends.create(options)
        try:
            graph = unpack_weights(schema.read(path).graph)
        except MemoryError as error:
            raise _out_of_memory(f"load {path}", error) from None
        self._whole = Branch(graph, partial(Executor, backends=chosen, fallbacks=Fallbacks(fallback)))
        self._lock = threading.Lock()
        self.inputs = {x.name: TensorInfo(x.dtype, x.shape) for x in graph.inputs}
        self.outputs = {name: TensorInfo(y.dtype, y.shape) for name, y in graph.outputs.items()}
        _sessions.add(self)

    def run(
        self,
        inputs: Mapping[str, ArrayLike],
        *,
        outputs: Sequence[str] | None = None,
        before: Callback | None = None,
        after: Callback | None = None,
    ) -> dict[str, np.ndarray]:
        """The outputs by name, as the source model would give them.

        With `outputs`, which may name inner tensors, only what they need is run, and only those inputs are required.
        `before` and `after` are called with a `Step` around each op. If one returns False, the run stops, and gives
        the outputs that it had computed.
        """
        branch = self._whole
        if outputs is not None:
            with self._lock:
                branch = branch.part(outputs)
        arrays = self._arranged(branch, inputs)
        if before or after:
            try:
                return branch.step_through(arrays, self._run, before, after)
            except MemoryError as error:
                raise _out_of_memory("run the model op by op", error) from None
        return dict(zip(branch.graph.outputs, self._run(branch.executor, arrays), strict=True))

    def profile(self, inputs: Mapping[str, ArrayLike]) -> list[Timing]:
        """Run once, and time each step."""
        timings: list[Timing] = []
        self._run(self._whole.executor, self._arranged(self._whole, inputs), timings)
        return timings

    @staticmethod
    def _arranged(branch: Branch, inputs: Mapping[str, ArrayLike]) -> list[np.ndarray]:
        try:
            return branch.arranged(inputs)
        except MemoryError as error:
            raise _out_of_memory("convert the inputs", error) from None

    def _run(
        self, executor: Executor, arrays: Sequence[np.ndarray], timings: list[Timing] | None = None
    ) -> list[np.ndarray]:
        try:
            with self._lock:
                return executor.run(arrays, timings)
        except ShapeError as error:
            raise UsageError(f"the model cannot run on these inputs ({_shown(executor, arrays)}): {error}") from None
        except MemoryError as error:
            raise _out_of_memory(f"run the model on these inputs ({_shown(executor, arrays)})", error) from None


def _shown(executor: Executor, arrays: Sequence[np.ndarray]) -> str:
    return ", ".join(f"{x.name!r} {show(array.shape)}" for x, array in zip(executor.graph.inputs, arrays, strict=True))


def _out_of_memory(task: str, error: MemoryError) -> UnsupportedError:
    return UnsupportedError(f"there is not enough memory to {task}" + (f": {error}" if str(error) else ""))


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _unlock_sessions() -> None:
    """A forked child has none of the threads that might hold a lock."""
    for session in _sessions:
        session._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_sessions)
