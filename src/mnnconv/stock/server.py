"""The process in which stock MNN runs, so that its crashes and prints stay out of ours.

It is a script for any Python from 3.9 on, with NumPy 1 or 2, and imports nothing of mnnconv. Requests are pickled
(function, arguments) pairs on standard input; each reply is a pickled (succeeded, result or message) pair on what was
standard output. Both hold built-in types only, because NumPy 1 cannot unpickle the arrays of NumPy 2.
"""

from __future__ import annotations

import ctypes
import functools
import json
import os
import pickle
import platform
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
#: Stock's own tensors, by name.
Variables = dict[str, Any]
#: Each array as its dtype, shape and bytes.
Packed = dict[str, tuple[str, tuple[int, ...], bytes]]
#: A path, its inode and its change time, so that a replaced file is loaded again.
File = tuple[str, int, int]
#: Stock's `ScheduleConfig`.
Config = dict[str, int]

# Windows counts processor time in ticks of 16 ms, which is longer than most runs.
_processor_time = time.perf_counter if os.name == "nt" else time.process_time

#: It comes before the first reply.
GREETING = b"mnnconv is listening\n"

_PICKLE_PROTOCOL = 4
_CPU = 0


class Failure(Exception):
    pass


def packed(arrays: Arrays) -> Packed:
    return {name: (array.dtype.str, array.shape, array.tobytes()) for name, array in arrays.items()}


def unpacked(arrays: Packed) -> Arrays:
    return {name: np.frombuffer(data, dtype).reshape(shape).copy() for name, (dtype, shape, data) in arrays.items()}


class ModuleRunner:
    """A file loaded through stock's Module API."""

    def __init__(self, config: Config, path: str, outputs: tuple[str, ...] = ()) -> None:
        import MNN

        self._runtime = MNN.nn.create_runtime_manager((config,))
        try:
            self._module = MNN.nn.load_module_from_file(
                path, [], list(outputs), runtime_manager=self._runtime, shape_mutable=True
            )
        except SystemError:
            raise Failure("it cannot load the file") from None
        info = self._module.get_info()
        self.inputs = dict(zip(info["inputNames"], info["inputs"]))  # noqa: B905 - Python 3.9 has no `strict`
        self.outputs: list[str] = info["outputNames"]
        self._fed: list[Any] = []

    def feed(self, inputs: Arrays) -> None:
        from MNN import expr

        _require_inputs(self.inputs, inputs)
        self._fed.clear()
        for name, declared in self.inputs.items():
            variable = _variable(inputs[name], declared)
            self._fed.append(expr.convert(variable, expr.NC4HW4) if declared.data_format == expr.NC4HW4 else variable)

    def compute(self) -> Variables:
        results = self._module.forward(self._fed)
        if len(results) != len(self.outputs):
            raise Failure("it computed no outputs")
        return {name: _on_host(results[index]) for index, name in enumerate(self.outputs)}


class SessionRunner:
    """A file loaded through stock's Session API."""

    def __init__(self, config: Config, path: str, outputs: tuple[str, ...] = ()) -> None:
        import MNN

        declared = ModuleRunner({"backend": _CPU}, path)  # the Session API does not tell the order of the outputs
        self._inputs, self._outputs = declared.inputs, outputs or declared.outputs
        del declared
        self._net = MNN.Interpreter(path)
        self._session = self._net.createSession({**config, "saveTensors": tuple(outputs)})

    def feed(self, inputs: Arrays) -> None:
        import MNN

        _require_inputs(self._inputs, inputs)
        net, session = self._net, self._session
        tensors = {name: tensor for name, tensor in net.getSessionInputAll(session).items() if name in self._inputs}
        for name, tensor in tensors.items():
            net.resizeTensor(tensor, inputs[name].shape)
        net.resizeSession(session)
        for name, tensor in tensors.items():
            if inputs[name].size:
                variable = _variable(inputs[name], self._inputs[name])
                tensor.copyFrom(MNN.Tensor(variable))

    def compute(self) -> Variables:
        net, session = self._net, self._session
        if code := net.runSession(session):
            raise Failure(f"its Session API gave the error code {code}")
        return {name: _copy_to_host(net.getSessionOutput(session, name)) for name in self._outputs}


class LanguageModelRunner:
    """A folder loaded in stock's language-model engine. `overrides` is JSON, which replaces keys of its config."""

    def __init__(self, path: str, overrides: str) -> None:
        import MNN.llm

        self._engine = MNN.llm.create(path)._c_obj  # its wrapper drops what `load` and `generate` give
        self._engine.set_config(overrides)
        if not self._engine.load():
            raise Failure("its language-model engine cannot load the folder")

    def encode(self, text: str) -> list[int]:
        return self._engine.tokenizer_encode(text)

    def piece(self, token_id: int) -> str:
        return self._engine.tokenizer_decode(token_id)

    def render(self, messages: list[dict[str, str]]) -> str:
        return self._engine.apply_chat_template(messages)

    def logits(self, passes: list[list[int]]) -> bytes:
        """The float32 logits of every token, from an empty cache."""
        self._start(all_logits=True)
        return b"".join(_read(self._engine.forward(ids)).tobytes() for ids in passes)

    def generate(self, ids: list[int], count: int) -> list[int]:
        """The likeliest tokens, up to `count` or to a stop token."""
        self._start(all_logits=False)
        return self._engine.generate(ids, count)

    def time(self, ids: list[int], count: int) -> list[float]:
        """The seconds until the first token, and those for `count` more. Its own loop would end at a stop token."""
        self._start(all_logits=False)
        times = [time.perf_counter()]
        for _ in range(1 + count):
            ids = [int(_read(self._engine.forward(ids)).argmax())]
            times.append(time.perf_counter())
        return [times[1] - times[0], times[-1] - times[1]]

    def _start(self, *, all_logits: bool) -> None:
        self._engine.set_config(json.dumps({"all_logits": all_logits}))
        self._engine.reset()
        self._engine.generate_init()


_RUNNERS: dict[str, Any] = {"module": ModuleRunner, "session": SessionRunner}


def _require_inputs(declared: dict[str, Any], inputs: Arrays) -> None:
    if missing := [name for name in declared if name not in inputs]:
        raise Failure(f"no value was given for the input {missing[0]!r}")


def _variable(array: np.ndarray, declared: Any) -> Any:
    """`array` in a type that stock computes in, and in the declared input's layout or the plain form of it."""
    from MNN import expr

    name = "float32" if array.dtype.kind == "f" else array.dtype.name if array.dtype.name in _types() else "int32"
    layout = expr.NHWC if declared.data_format == expr.NHWC else expr.NCHW
    return _constant(array.astype(name, order="C"), layout, _types()[name])


def _constant(array: np.ndarray, layout: Any, dtype: Any) -> Any:
    """A copy of a dense array, made from its address. The binding would take `bytes` one Python integer at a time."""
    from MNN import expr

    return expr.const(array.ctypes.data, list(array.shape), layout, dtype)


def _types() -> dict[str, Any]:
    from MNN import expr

    return {"float32": expr.float, "int32": expr.int, "uint8": expr.uint8, "int8": expr.int8}


def _run(runner: Any, inputs: Arrays) -> Arrays:
    runner.feed(inputs)
    return {name: _read(variable) for name, variable in runner.compute().items()}


def _on_host(variable: Any) -> Any:
    """`variable` in a plain layout, and readable. For one on a GPU that means waiting for it."""
    from MNN import expr

    if variable is None or not variable.valid:
        raise Failure("it computed no value for an output")
    if 0 in variable.shape:
        return variable
    if variable.data_format == expr.NC4HW4:
        variable = expr.convert(variable, expr.NCHW)
    variable.read()
    return variable


def _read(variable: Any) -> np.ndarray:
    variable = _on_host(variable)
    if 0 in variable.shape:
        return np.zeros(variable.shape, next((name for name, t in _types().items() if t == variable.dtype), "int32"))
    return np.array(variable.read())  # a copy: the view dies with the variable


def _copy_to_host(tensor: Any) -> Any:
    import MNN
    from MNN import expr

    types = [(MNN.Halide_Type_Float, expr.float), (MNN.Halide_Type_Int, expr.int), (MNN.Halide_Type_Uint8, expr.uint8)]
    dtype = next((dtype for halide, dtype in types if halide is tensor.getDataType()), expr.int8)
    layout = expr.NHWC if tensor.getDimensionType() == MNN.Tensor_DimensionType_Tensorflow else expr.NCHW
    shape = list(tensor.getShape())
    host = _constant(np.zeros(shape, np.int32), layout, dtype)  # no dtype is wider
    if 0 not in shape:
        tensor.copyToHostTensor(MNN.Tensor(host))
    return host


@functools.lru_cache(maxsize=1)
def _runner(config: tuple[tuple[str, int], ...], file: File, api: str, outputs: tuple[str, ...]) -> Any:
    """The last file stays loaded, so that it is resized between runs as in an application."""
    return _RUNNERS[api](dict(config), file[0], outputs)


def run(config: Config, file: File, inputs: Packed, api: str, outputs: tuple[str, ...]) -> Packed:
    return packed(_run(_runner(tuple(config.items()), file, api, outputs), unpacked(inputs)))


@functools.lru_cache(maxsize=1)
def _language_model(file: File, overrides: str) -> LanguageModelRunner:
    return LanguageModelRunner(file[0], overrides)


def language_model(file: File, overrides: str, method: str, arguments: tuple[Any, ...]) -> Any:
    return getattr(_language_model(file, overrides), method)(*arguments)


def measure(
    config: Config, file: File, inputs: Packed, api: str, warmup: int, runs: int, seconds: float
) -> dict[str, Any]:
    """The inputs are fed once and the outputs stay in stock's memory, so that no run counts copies of ours."""
    _runner.cache_clear()
    arrays = unpacked(inputs)
    start = time.perf_counter()
    runner = _RUNNERS[api](config, file[0])
    loaded = time.perf_counter()
    runner.feed(arrays)
    runner.compute()
    first_run = time.perf_counter() - loaded
    for _ in range(warmup):
        runner.compute()
    wall: list[float] = []
    processor: list[float] = []
    deadline = time.perf_counter() + seconds
    while len(wall) < runs or time.perf_counter() < deadline:
        processor_start, wall_start = _processor_time(), time.perf_counter()
        runner.compute()
        wall.append(time.perf_counter() - wall_start)
        processor.append(_processor_time() - processor_start)
    return {"load": loaded - start, "first_run": first_run, "runs": wall, "processor": processor}


def probe(config: Config) -> dict[str, Any]:
    """Stock falls back to the CPU and to float32 without an error, so try the settings on a file of one addition."""
    import MNN
    from MNN import expr

    x = expr.placeholder([8], expr.NCHW, expr.float)
    y = x + x
    x.name, y.name = "x", "y"
    with tempfile.TemporaryDirectory() as folder:
        path = str(Path(folder) / "probe.mnn")
        expr.save([y], path, False)
        if os.name == "nt":  # stock writes it in text mode
            Path(path).write_bytes(Path(path).read_bytes().replace(b"\r\n", b"\n"))
        _, (has_backend,) = MNN.Interpreter.createRuntime((config,))
        almost_one = np.full(8, 1 + 2**-16, np.float32)  # float16 rounds it to 1
        float16 = has_backend and _run(ModuleRunner(config, path), {"x": almost_one})["y"][0] == 2
    return {
        "version": MNN.version(),
        "machine": platform.machine(),
        "has_backend": has_backend,
        "float16": bool(float16),
    }


def tool(name: str, arguments: list[str]) -> None:
    """Call the binding itself: the console scripts around it install an SDK and report their use."""
    import _tools

    getattr(_tools, name)([name, *arguments])


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    replies.write(GREETING)
    replies.flush()
    functions: dict[str, Any] = {"run": run, "measure": measure, "probe": probe, "tool": tool}
    functions["language_model"] = language_model
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = True, functions[function](*arguments)
        except Exception as error:
            reply = False, str(error)
        if os.name == "posix":  # on Windows stock has a C library of its own
            ctypes.CDLL(None).fflush(None)
        pickle.dump(reply, replies, _PICKLE_PROTOCOL)
        replies.flush()


if __name__ == "__main__":
    main()
