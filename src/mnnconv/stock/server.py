"""The process in which stock MNN runs, so that its crashes and prints stay out of ours.

It is a script, and imports nothing of mnnconv. Requests are pickled (function, arguments) pairs on standard input;
each reply is a pickled (succeeded, result or message) pair on what was standard output.
"""

from __future__ import annotations

import ctypes
import functools
import os
import pickle
import sys
from typing import Any

import numpy as np

Arrays = dict[str, np.ndarray]
#: A path and what tells its versions apart. The last file stays loaded, so it is resized as in an application.
File = tuple[str, int, int]


class Failure(Exception):
    pass


@functools.lru_cache(maxsize=1)
def _load(file: File) -> tuple[Any, dict[str, Any]]:
    import MNN

    try:
        module = MNN.nn.load_module_from_file(file[0], [], [], shape_mutable=True)
    except SystemError:
        raise Failure("it cannot load the file") from None
    return module, module.get_info()


@functools.lru_cache(maxsize=1)
def _open_session(file: File) -> tuple[Any, Any]:
    import MNN

    net = MNN.Interpreter(file[0])
    return net, net.createSession({"numThread": 1})


def _variable(array: np.ndarray, declared: Any) -> Any:
    """`array` in a type that stock computes in, and in the declared input's layout or the plain form of it."""
    from MNN import expr

    name = "float32" if array.dtype.kind == "f" else array.dtype.name if array.dtype.name in _types() else "int32"
    layout = expr.NHWC if declared.data_format == expr.NHWC else expr.NCHW
    return expr.const(array.astype(name).tobytes(), list(array.shape), layout, _types()[name])


def _types() -> dict[str, Any]:
    from MNN import expr

    return {"float32": expr.float, "int32": expr.int, "uint8": expr.uint8, "int8": expr.int8}


def _read(variable: Any) -> np.ndarray:
    from MNN import expr

    if variable is None or not variable.valid:
        raise Failure("it computed no value for an output")
    if 0 in variable.shape:
        return np.zeros(variable.shape, next((name for name, t in _types().items() if t == variable.dtype), "int32"))
    if variable.data_format == expr.NC4HW4:
        variable = expr.convert(variable, expr.NCHW)
    return np.array(variable.read())  # a copy: the view dies with the variable


def _declared_inputs(info: dict[str, Any], inputs: Arrays) -> dict[str, Any]:
    if missing := [name for name in info["inputNames"] if name not in inputs]:
        raise Failure(f"no value was given for the input {missing[0]!r}")
    return dict(zip(info["inputNames"], info["inputs"], strict=True))


def module(file: File, inputs: Arrays) -> Arrays:
    from MNN import expr

    net, info = _load(file)
    fed = []
    for name, declared in _declared_inputs(info, inputs).items():
        variable = _variable(inputs[name], declared)
        fed.append(expr.convert(variable, expr.NC4HW4) if declared.data_format == expr.NC4HW4 else variable)
    outputs = net.forward(fed)
    if len(outputs) != len(info["outputNames"]):
        raise Failure("it computed no outputs")
    return dict(zip(info["outputNames"], map(_read, outputs), strict=True))


def session(file: File, inputs: Arrays) -> Arrays:
    import MNN

    info = _load(file)[1]  # the Session API does not tell the order of the outputs
    declared = _declared_inputs(info, inputs)
    net, run = _open_session(file)
    tensors = {name: tensor for name, tensor in net.getSessionInputAll(run).items() if name in declared}
    for name, tensor in tensors.items():
        net.resizeTensor(tensor, inputs[name].shape)
    net.resizeSession(run)
    for name, tensor in tensors.items():
        if inputs[name].size:
            variable = _variable(inputs[name], declared[name])
            tensor.copyFrom(MNN.Tensor(variable))
    if code := net.runSession(run):
        raise Failure(f"its Session API gave the error code {code}")
    return {name: _read_tensor(net.getSessionOutput(run, name)) for name in info["outputNames"]}


def _read_tensor(tensor: Any) -> np.ndarray:
    import MNN
    from MNN import expr

    types = [(MNN.Halide_Type_Float, expr.float), (MNN.Halide_Type_Int, expr.int), (MNN.Halide_Type_Uint8, expr.uint8)]
    dtype = next((dtype for halide, dtype in types if halide is tensor.getDataType()), expr.int8)
    layout = expr.NHWC if tensor.getDimensionType() == MNN.Tensor_DimensionType_Tensorflow else expr.NCHW
    shape = list(tensor.getShape())
    host = expr.const(bytes(4 * int(np.prod(shape))), shape, layout, dtype)
    if 0 not in shape:
        tensor.copyToHostTensor(MNN.Tensor(host))
    return _read(host)


def tool(name: str, arguments: list[str]) -> None:
    """Call the binding itself: the console scripts around it install an SDK and report their use."""
    import _tools

    getattr(_tools, name)([name, *arguments])


def main() -> None:
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    functions: dict[str, Any] = {"module": module, "session": session, "tool": tool}
    while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
        function, arguments = pickle.load(sys.stdin.buffer)
        try:
            reply = True, functions[function](*arguments)
        except Exception as error:
            reply = False, str(error)
        if os.name == "posix":
            ctypes.CDLL(None).fflush(None)
        pickle.dump(reply, replies)
        replies.flush()


if __name__ == "__main__":
    main()
