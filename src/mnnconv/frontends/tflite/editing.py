"""Changes to a file's tables that let LiteRT be compared with: pinned noise, and variables that can be set and read."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from mnnconv.frontends.tflite.model import TFLiteTensor
from mnnconv.frontends.tflite.variables import Key
from mnnconv.ir import noise
from mnnconv.ir.ops.random import Distribution

_DISTRIBUTIONS: dict[str, Distribution] = {"RANDOM_UNIFORM": "uniform", "RANDOM_STANDARD_NORMAL": "normal"}
RANDOM_OPS = (*_DISTRIBUTIONS, "MULTINOMIAL")


class Editor:
    """Makes tensors and operators for one subgraph. New operators gather until `take` hands them out."""

    def __init__(self, schema: Any, model: Any, graph: Any) -> None:
        self._schema, self._model, self._graph = schema, model, graph
        self._made: list[Any] = []

    def take(self) -> list[Any]:
        made, self._made = self._made, []
        return made

    def tensor(self, kind: str, shape: Any = ()) -> int:
        name = f"mnnconv/{len(self._graph.tensors)}"
        self._graph.tensors.append(self._schema.TensorT(list(shape), getattr(self._schema.TensorType, kind), name=name))
        return len(self._graph.tensors) - 1

    def constant(self, array: np.ndarray) -> int:
        index = self.tensor(array.dtype.name.upper(), array.shape)
        self._graph.tensors[index].buffer = len(self._model.buffers)
        self._model.buffers.append(self._schema.BufferT(np.frombuffer(array.tobytes(), np.uint8)))
        return index

    def integers(self, items: Any) -> int:
        return self.constant(np.array(items, np.int32))

    def op(self, kind: str, inputs: list[int], result: str | int | None, options: str = "", **fields: Any) -> int:
        """`result` is a tensor, or the type of a new one. `options` names the table that takes `fields`."""
        schema, code = self._schema, getattr(self._schema.BuiltinOperator, kind)
        outputs = [] if result is None else [self.tensor(result) if isinstance(result, str) else result]
        self._model.operatorCodes.append(schema.OperatorCodeT(min(code, 127), None, 1, code))
        operator = schema.OperatorT(len(self._model.operatorCodes) - 1, inputs, outputs)
        if options:
            operator.builtinOptions = getattr(schema, f"{options}OptionsT")(**fields)
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, f"{options}Options")
        self._made.append(operator)
        return outputs[0] if outputs else -1

    def handle(self, key: Key) -> int:
        return self.op("VAR_HANDLE", [], "RESOURCE", "VarHandle", container=key[0], sharedName=key[1])

    def read(self, key: Key, like: TFLiteTensor) -> int:
        """A variable's present value."""
        return self.op("READ_VARIABLE", [self.handle(key)], like.type)

    def assign(self, key: Key, like: TFLiteTensor, shape: tuple[int, ...]) -> int:
        """A new tensor, whose value the variable gets."""
        index = self.tensor(like.type, shape)
        self.op("ASSIGN_VARIABLE", [self.handle(key), index], None)
        return index

    def pin(self, kind: str, operator: Any) -> None:
        """The operators that give a random one's result from the pinned noise of `ir/noise.py`."""
        inputs, (result,) = list(map(int, operator.inputs)), map(int, operator.outputs)
        if kind in _DISTRIBUTIONS:
            self._pinned(_DISTRIBUTIONS[kind], self.op("CAST", inputs, "INT32"), result)
            return
        # A class is the first at which the running sum of the probabilities exceeds a uniform number.
        logits, samples = inputs
        one = self.integers([1])
        sizes = self.op("SHAPE", [logits], "INT32", "Shape", outType=self._schema.TensorType.INT32)
        batch = self.op("GATHER", [sizes, self.integers([0])], "INT32", "Gather")
        count = self.op("RESHAPE", [samples, one], "INT32")
        shape = self.op("CONCATENATION", [batch, count, one], "INT32", "Concatenation")
        probabilities = self.op("SOFTMAX", [logits], "FLOAT32", "Softmax", beta=1.0)
        sums = self.op("CUMSUM", [probabilities, self.integers(1)], "FLOAT32", "Cumsum")
        rows = self.op("EXPAND_DIMS", [sums, self.integers(1)], "FLOAT32")
        beyond = self.op("GREATER", [rows, self._pinned("uniform", shape, "FLOAT32")], "BOOL")
        self.op("ARG_MAX", [beyond, self.integers(2)], result, "ArgMax", outputType=self._graph.tensors[result].type)

    def _pinned(self, kind: Distribution, shape: int, result: str | int) -> int:
        minus_one = self.integers(-1)
        count = self.op("REDUCE_PROD", [shape, self.integers(0)], "INT32", "Reducer")
        from_end = self.op("RANGE", [self.op("ADD", [count, minus_one], "INT32", "Add"), minus_one, minus_one], "INT32")
        positions = self.op("FLOOR_MOD", [from_end, self.integers(noise.PERIOD)], "INT32")
        numbers = self.op("GATHER", [self.constant(noise.table(kind)), positions], "FLOAT32", "Gather")
        return self.op("RESHAPE", [numbers, shape], result)

    def spare(self, index: int) -> int:
        """A new tensor like another, to take a result that must not overwrite what is fed."""
        self._graph.tensors.append(copy.copy(self._graph.tensors[index]))
        return len(self._graph.tensors) - 1
