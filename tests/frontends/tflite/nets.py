"""Small TFLite files written with the schema's object API, and LiteRT's answers for them."""

import tempfile
from dataclasses import dataclass, field
from pathlib import Path

import flatbuffers
import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from mnnconv.frontends import tflite
from mnnconv.frontends.selection import Selection
from tests.support import check_model, randn

SAME, VALID = 0, 1
NONE, RELU, RELU1, RELU6, TANH = range(5)


@dataclass
class T:
    """A tensor. Its `array` is a constant unless it is `fed`; without one it is a result or a variable."""

    array: np.ndarray | None = None
    fed: bool = False
    type: str = ""
    shape: tuple | None = None
    signature: tuple | None = None
    scale: object = None
    zero: object = 0
    axis: int = 0
    name: str = ""
    extra: dict = field(default_factory=dict)


def tensor(data):
    """Python's numbers become int32 or float32."""
    if isinstance(data, np.ndarray | np.generic):
        return np.asarray(data)
    array = np.asarray(data)
    return array.astype({"f": np.float32, "b": bool}.get(array.dtype.kind, np.int32))


def fed(data, **fields):
    return T(tensor(data), fed=True, **fields)


def x(*shape, seed=0, **fields):
    return fed(randn(*shape, seed=seed), **fields)


def integers(*shape, low=-9, high=9, dtype=np.int32, seed=0):
    return np.asarray(np.random.default_rng([seed, *shape]).integers(low, high, shape, endpoint=True), dtype)


def variable(*shape):
    return T(shape=shape, extra={"isVariable": True})


def options(kind, **fields):
    return getattr(schema, f"{kind}OptionsT")(**fields)


class Net:
    """A subgraph under construction. Tensors are their indices."""

    def __init__(self, parent=None):
        self.model = parent.model if parent else schema.ModelT(3, [], [], buffers=[schema.BufferT()])
        self.graph = schema.SubGraphT([], [], [], [])
        self.number = len(self.model.subgraphs)
        self.model.subgraphs.append(self.graph)
        self.feeds = {}

    def add(self, spec):
        spec = spec if isinstance(spec, T) else T(tensor(spec))
        index, array = len(self.graph.tensors), spec.array
        kind = spec.type or ("float32" if array is None else array.dtype.name)
        shape = spec.shape if spec.shape is not None else () if array is None else array.shape
        entry = schema.TensorT(
            shape=list(shape),
            type=getattr(schema.TensorType, kind.upper()),
            name=spec.name or f"t{index}",
            shapeSignature=spec.signature,
            **spec.extra,
        )
        if spec.scale is not None:
            scale = np.atleast_1d(np.float32(spec.scale))
            zero = np.full(scale.shape, spec.zero, np.int64)
            entry.quantization = schema.QuantizationParametersT(
                scale=scale, zeroPoint=zero, quantizedDimension=spec.axis
            )
        if spec.fed:
            self.graph.inputs.append(index)
            self.feeds[entry.name] = array
        elif array is not None:
            entry.buffer = len(self.model.buffers)
            self.model.buffers.append(schema.BufferT(np.frombuffer(array.tobytes(), np.uint8)))
        self.graph.tensors.append(entry)
        return Index(index)

    def op(self, kind, *inputs, opts=None, out="float32", custom=None, version=1):
        """`out` is a type's name or a `T`, or a list of them."""
        code = getattr(schema.BuiltinOperator, kind, schema.BuiltinOperator.CUSTOM)
        is_custom = code == schema.BuiltinOperator.CUSTOM
        self.model.operatorCodes.append(
            schema.OperatorCodeT(min(code, 127), kind if is_custom else None, version, code)
        )
        indices = [-1 if i is None else i if isinstance(i, Index) else self.add(i) for i in inputs]
        results = [self.add(T(type=o) if isinstance(o, str) else o) for o in (out if isinstance(out, list) else [out])]
        operator = schema.OperatorT(len(self.model.operatorCodes) - 1, indices, results)
        if opts is not None:
            name = type(opts).__name__[:-1]
            suffix = "" if hasattr(schema.BuiltinOptions, name) else "2"
            setattr(operator, f"builtinOptions{suffix}", opts)
            setattr(operator, f"builtinOptions{suffix}Type", getattr(getattr(schema, f"BuiltinOptions{suffix}"), name))
        if custom is not None:
            operator.customOptions = np.frombuffer(bytes(custom), np.uint8)
        self.graph.operators.append(operator)
        return results if isinstance(out, list) else results[0]

    def gives(self, *outputs):
        self.graph.outputs = list(outputs)
        return self

    def data(self):
        builder = flatbuffers.Builder(1024)
        builder.Finish(self.model.Pack(builder), b"TFL3")
        return bytes(builder.Output())

    def save(self, folder):
        path = Path(folder) / "model.tflite"
        path.write_bytes(self.data())
        return path

    def load(self, **selection):
        with tempfile.TemporaryDirectory() as folder:
            return tflite.load(self.save(folder), Selection(**selection))


class Index(int):
    """Tells a tensor from a constant."""


def single(kind, *inputs, **settings):
    net = Net()
    results = net.op(kind, *inputs, **settings)
    return net.gives(*(results if isinstance(results, list) else [results]))


def case(kind, *inputs, **settings):
    """A model of one op, as a test's parameter."""
    return pytest.param(single(kind, *inputs, **settings), id=kind)


def litert(net, feeds):
    """The answer of LiteRT's own kernels, which work out the shapes that these files leave undeclared."""
    resolver = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    interpreter = Interpreter(model_content=net.data(), experimental_op_resolver_type=resolver)
    for detail in interpreter.get_input_details():
        interpreter.resize_tensor_input(detail["index"], np.int32(feeds[detail["name"]].shape))
    interpreter.allocate_tensors()
    for detail in interpreter.get_input_details():
        interpreter.set_tensor(detail["index"], feeds[detail["name"]])
    interpreter.invoke()
    return {d["name"]: np.asarray(interpreter.get_tensor(d["index"])) for d in interpreter.get_output_details()}


def check(net, *more_feeds, expected=None, tolerance=1e-4):
    """The converted model gives LiteRT's answer in our runtime and in stock MNN, on its own feeds and any others."""
    feeds = [net.feeds, *(net.feeds | other for other in more_feeds)]
    expected = [litert(net, each) for each in feeds] if expected is None else [expected]
    with tempfile.TemporaryDirectory() as folder:
        check_model(net.save(folder), feeds, expected, tolerance)


def kinds(graph):
    return [type(node.op).__name__ for node in graph.all_nodes()]
