"""A loaded model."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial

import numpy as np
from numpy.typing import ArrayLike

from mnnconv import schema
from mnnconv.errors import MnnconvError, UnsupportedError, UsageError
from mnnconv.files import PathLike
from mnnconv.ir import ShapeError
from mnnconv.ir.types import show
from mnnconv.memory import collector_paused
from mnnconv.runtime import backends
from mnnconv.runtime.backend import Timing
from mnnconv.runtime.branches import Branch, Callback
from mnnconv.runtime.executor import Executor
from mnnconv.runtime.options import Activations, BackendName, MemoryKind, Precision, SessionOptions, Tuning
from mnnconv.runtime.plan import Fallbacks
from mnnconv.runtime.state import State
from mnnconv.schema import batches


@dataclass(frozen=True)
class TensorInfo:
    """An input or an output of a model. A size of None depends on the run."""

    dtype: np.dtype
    shape: tuple[int | None, ...]


class Session:
    """Runs an `.mnn` file. Threads may share one; their runs take turns.

    `backend` is "cpu"; "opencl", "vulkan", "metal" or "opengl" on a GPU; or "reference" for plain NumPy. The first run
    plans the model, and so does the first at other input shapes. Most further shapes reuse that plan.

    `state` maps inputs to the outputs that feed them in the next run, as in `{"past": "present"}`. The session keeps
    those tensors, so they are not among its `inputs` and `outputs`.

    With `precision="half"`, "cpu" multiplies in bfloat16 or float16, and raises a `UsageError` on a processor that has
    neither. A GPU stores its tensors in float16.

    With `activations="int8"`, a dense layer with packed weights keeps them packed and multiplies them as integers. Its
    input is then rounded to int8, block by block. This is for "cpu".

    The other keyword options are for GPUs:

    - `device`: a number from `mnnconv devices`, "gpu", "cpu" or a part of a name. By default a GPU is preferred.
    - `memory`: "buffer", "image" with "opencl", or "auto" for what suits the device.
    - `tuning`: how many ways to run each kernel are timed ahead of the first run: "none", "fast" or "wide".
    - `fallback`: whether an op that the device lacks may run on the CPU. If not, it is an `UnsupportedError`.
    - `cache`: the folder for compiled and tuned kernels. By default it is MNNCONV_CACHE, or the user's cache.
    """

    @collector_paused()
    def __init__(
        self,
        path: PathLike,
        backend: BackendName = "cpu",
        threads: int = 1,
        *,
        activations: Activations = "float",
        device: int | str | None = None,
        precision: Precision = "float",
        memory: MemoryKind = "auto",
        tuning: Tuning = "fast",
        fallback: bool = True,
        cache: PathLike | None = None,
        state: Mapping[str, str] | None = None,
    ) -> None:
        options = SessionOptions(
            backend=backend,
            threads=threads,
            activations=activations,
            device=device,
            precision=precision,
            memory=memory,
            tuning=tuning,
            fallback=fallback,
            cache=cache,
        )
        try:
            net = schema.load(path)
            graph = backends.with_usable_weights(schema.graph_of(net, path), options)
        except MemoryError as error:
            raise _out_of_memory(f"load {path}", error) from None
        chosen = backends.create(options, fixed_shapes=all(x.type.static for x in graph.inputs))
        executor_for = partial(Executor, backends=chosen, fallbacks=Fallbacks(fallback))
        self._whole = Branch(graph, executor_for)

        @lru_cache(maxsize=1)
        def resized(names: frozenset[str]) -> Branch:
            opened = schema.graph_of(batches.opened(net, names), path)
            return Branch(backends.with_usable_weights(opened, options), executor_for)

        #: Whether the inputs may have another batch than the stored one, as in stock.
        self.resizes_batch = batches.is_resizable(net)
        self._resized = resized if self.resizes_batch else None
        if not isinstance(state, Mapping | None):
            raise UsageError("state must be a dict from the name of an input to that of the output that feeds it")
        self._state = State(graph, state, executor_for) if state else None
        self._lock = threading.Lock()
        interface = self._state or graph
        self.inputs = {x.name: TensorInfo(x.dtype, x.shape) for x in interface.inputs}
        self.outputs = {name: TensorInfo(y.dtype, y.shape) for name, y in interface.outputs.items()}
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

        A session with a `state` also takes the inputs of that, which then replace what it has kept.
        """
        try:
            if self._state:
                if outputs is not None or before or after:
                    raise UsageError("outputs, before and after cannot be used in a session with a state")
                return self._run_with_state(self._state, inputs)
            branch = self._branch_for(inputs)
            if outputs is not None:
                with self._lock:
                    branch = branch.part(outputs)
            arrays = branch.arranged(inputs)
            if before or after:
                return branch.step_through(arrays, self._run, before, after)
            return dict(zip(branch.graph.outputs, self._run(branch.executor, arrays), strict=True))
        except MemoryError as error:
            raise _out_of_memory("run the model", error) from None

    def profile(self, inputs: Mapping[str, ArrayLike]) -> list[Timing]:
        """Run once, and time each step. The state stays as it was."""
        timings: list[Timing] = []
        try:
            if self._state:
                self._run_with_state(self._state, inputs, timings)
            else:
                branch = self._branch_for(inputs)
                self._run(branch.executor, branch.arranged(inputs), timings)
        except MemoryError as error:
            raise _out_of_memory("run the model", error) from None
        return timings

    def get_state(self) -> dict[str, np.ndarray]:
        """A copy of the state, by the names of its inputs. Passing it to `run` goes on from there."""
        with self._lock:
            return self._state.arrays() if self._state else {}

    def reset_state(self) -> None:
        """Start again from zeros, and from empty caches."""
        with self._lock:
            if self._state:
                self._state.reset()

    def _branch_for(self, inputs: Mapping[str, ArrayLike]) -> Branch:
        """The model as it is stored; or with its batch open, if the inputs have another and stock would resize it."""
        if self._resized and isinstance(inputs, Mapping):
            stored = {name: x.shape for name, x in self.inputs.items()}
            if names := batches.outgrown(stored, {name: np.shape(x) for name, x in inputs.items()}):
                return self._resized(names)
        return self._whole

    def _run(
        self, executor: Executor, arrays: Sequence[np.ndarray], timings: list[Timing] | None = None
    ) -> list[np.ndarray]:
        try:
            with self._lock:
                return executor.run(arrays, timings)
        except (ShapeError, MemoryError) as error:
            raise _failure(error, [x.name for x in executor.graph.inputs], arrays) from None

    def _run_with_state(
        self, state: State, inputs: Mapping[str, ArrayLike], timings: list[Timing] | None = None
    ) -> dict[str, np.ndarray]:
        given = state.arranged(inputs)
        try:
            with self._lock:
                return state.run(given, timings)
        except (ShapeError, MemoryError) as error:
            raise _failure(error, given, given.values(), " and its state") from None


def _failure(error: Exception, names: Iterable[str], arrays: Iterable[np.ndarray], also: str = "") -> MnnconvError:
    shapes = ", ".join(f"{name!r} {show(array.shape)}" for name, array in zip(names, arrays, strict=True))
    if isinstance(error, MemoryError):
        return _out_of_memory(f"run the model on these inputs ({shapes}){also}", error)
    return UsageError(f"the model cannot run on these inputs ({shapes}){also}: {error}")


def _out_of_memory(task: str, error: MemoryError) -> UnsupportedError:
    return UnsupportedError(f"there is not enough memory to {task}" + (f": {error}" if str(error) else ""))


_sessions: weakref.WeakSet[Session] = weakref.WeakSet()


def _unlock_sessions() -> None:
    """A forked child has none of the threads that might hold a lock."""
    for session in _sessions:
        session._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_unlock_sessions)
