"""An ONNX graph that grows node by node. onnxruntime computes each node at once, for two sets of inputs."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from random import Random

import numpy as np
import onnx
from onnx import helper, numpy_helper

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
import onnxruntime

MAX_SIZE, MAX_RANK, MAX_MAGNITUDE = 6000, 5, 200
# These give the same bits in every runtime, if their inputs are the same.
EXACT = (
    "Abs", "And", "ArgMax", "ArgMin", "Cast", "Ceil", "Clip", "Concat", "DepthToSpace", "Equal", "Expand", "Flatten",
    "Floor", "Gather", "GatherElements", "GatherND", "GlobalMaxPool", "Greater", "GreaterOrEqual", "Less",
    "LessOrEqual", "Max", "MaxPool", "Min", "Neg", "Not", "Or", "Pad", "ReduceMax", "ReduceMin", "Relu", "Reshape",
    "Round", "ScatterElements", "ScatterND", "Shape", "Sign", "Slice", "SpaceToDepth", "Split", "Squeeze", "Tile",
    "TopK", "Transpose", "Trilu", "Unsqueeze", "Where", "Xor",
)  # fmt: skip


class Rejected(Exception):
    """The node does not suit its inputs."""


@dataclass(frozen=True, eq=False)
class Traced:
    """A tensor of the graph, with its value in each run.

    An `exact` one has no rounding error, so a discontinuous op such as Floor or ArgMax may read it.
    """

    name: str
    arrays: tuple[np.ndarray, ...]
    exact: bool = True

    @property
    def shape(self) -> tuple[int | None, ...]:
        """A size that differs between the runs is None."""
        return tuple(
            sizes[0] if len(set(sizes)) == 1 else None for sizes in zip(*(x.shape for x in self.arrays), strict=True)
        )

    @property
    def smallest_shape(self) -> tuple[int, ...]:
        return tuple(map(min, zip(*(x.shape for x in self.arrays), strict=True)))

    @property
    def rank(self) -> int:
        return self.arrays[0].ndim

    @property
    def dtype(self) -> np.dtype:
        return self.arrays[0].dtype

    def declared(self) -> onnx.ValueInfoProto:
        return helper.make_tensor_value_info(self.name, helper.np_dtype_to_tensor_dtype(self.dtype), self.shape)


class Builder:
    def __init__(self, rng: Random) -> None:
        self.rng, self._numbers = rng, np.random.default_rng(rng.getrandbits(32))
        self.opset = rng.choice((18, 19, 20, 21))
        self.inputs: list[Traced] = []
        self.tensors: list[Traced] = []  # those that later nodes may pick
        self.nodes: list[onnx.NodeProto] = []
        self._largest: float = MAX_MAGNITUDE
        self._constants: dict[str, list[onnx.TensorProto]] = {}  # by the name of the node that reads them

    @contextmanager
    def large_numbers(self) -> Iterator[None]:
        """Inside, the results of nodes may have any magnitude."""
        self._largest = math.inf
        try:
            yield
        finally:
            self._largest = MAX_MAGNITUDE

    def random(self, *shape: int, scale: float = 1.0) -> np.ndarray:
        return np.asarray(self._numbers.uniform(-scale, scale, shape), np.float32)

    def integers(self, low: int, high: int, *shape: int) -> np.ndarray:
        return np.asarray(self._numbers.integers(low, high, shape))

    def input(self, arrays: Sequence[np.ndarray]) -> Traced:
        self.inputs.append(Traced(f"x{len(self.inputs)}", tuple(arrays)))
        return self.inputs[-1]

    def pick(self, suits: Callable[[Traced], object] = lambda x: True, kinds: str = "f") -> Traced:
        """Mostly a recent tensor, so that chains form."""
        found = [x for x in self.tensors if x.dtype.kind in kinds and suits(x)]
        if not found:
            raise Rejected
        return found[-1] if self.rng.random() < 0.7 else self.rng.choice(found)

    def __call__(
        self, op: str, /, *operands: object, outputs: int = 1, reads: Sequence[Traced] = (), **attributes: object
    ):
        """Add a node. An operand that is neither a tensor nor None becomes a constant. Subgraphs may use `reads`."""
        names = [f"t{len(self.nodes)}_{i}" for i in range(outputs)]
        fed = list(dict.fromkeys(x for x in (*operands, *reads) if isinstance(x, Traced)))
        constant_names = ["" if x is None else f"{names[0]}_{i}" for i, x in enumerate(operands)]
        inputs = [x.name if isinstance(x, Traced) else name for x, name in zip(operands, constant_names, strict=True)]
        constants = [
            _constant(x, name) for x, name in zip(operands, inputs, strict=True) if name and not isinstance(x, Traced)
        ]
        node = helper.make_node(op, inputs, names, f"{op}_{len(self.nodes)}", **attributes)
        runs = _evaluate(self._model([node], fed, names, constants), fed)
        exact = all(x.exact for x in fed) and (op in EXACT or runs[0][0].dtype.kind != "f")
        results = [
            Traced(name, arrays, exact or op == "Shape")
            for name, arrays in zip(names, zip(*runs, strict=True), strict=True)
        ]
        if not all(_within_limits(y, self._largest) for y in results):
            raise Rejected
        self.nodes.append(node)
        self._constants[node.name] = constants
        return results[0] if outputs == 1 else results

    def model(self, outputs: Sequence[Traced]) -> onnx.ModelProto:
        constants = [constant for node in self.nodes for constant in self._constants[node.name]]
        return self._model(self.nodes, self.inputs, [y.name for y in outputs], constants)

    def _model(self, nodes, inputs, outputs, constants) -> onnx.ModelProto:
        results = [onnx.ValueInfoProto(name=name) for name in outputs]
        graph = helper.make_graph(nodes, "random", [x.declared() for x in inputs], results, constants)
        return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", self.opset)])


def _constant(data: object, name: str) -> onnx.TensorProto:
    array = np.asarray(data)
    return numpy_helper.from_array(array.astype(np.float32) if array.dtype.kind == "f" else array, name)


def _evaluate(model: onnx.ModelProto, inputs: Sequence[Traced]) -> list[list[np.ndarray]]:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level, options.enable_cpu_mem_arena = 1, 4, False
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, providers=["CPUExecutionProvider"])
        return [session.run(None, {x.name: x.arrays[run] for x in inputs}) for run in range(2)]
    except Exception as error:  # its errors have no common base
        raise Rejected from error


def _within_limits(y: Traced, largest: float) -> bool:
    return all(0 < x.size <= MAX_SIZE and x.ndim == y.rank <= MAX_RANK and np.abs(x).max() <= largest for x in y.arrays)
