"""Walks the operators of a subgraph and applies their translations."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import numpy as np

from mnnconv.errors import InvalidModelError, UnsupportedError
from mnnconv.frontends.registry import ProblemCollector
from mnnconv.frontends.tflite import storage
from mnnconv.frontends.tflite.cells import Recurrence
from mnnconv.frontends.tflite.constants import constant_of
from mnnconv.frontends.tflite.integer_lstm import IntegerLstm
from mnnconv.frontends.tflite.model import ABSENT, RECURRENT, Model, Operator, Subgraph, TFLiteTensor
from mnnconv.frontends.tflite.storage import Complex
from mnnconv.frontends.tflite.table import translates
from mnnconv.frontends.tflite.variables import ASSIGN, READ, Variables
from mnnconv.ir import I32, I64, Const, Type, Value, build
from mnnconv.ir.types import require

MAX_NESTING = 16

#: Ops that see what a quantized tensor stores, and give what it is to store.
_RAW = {"CAST", "IF", "RANK", "SHAPE", "STABLEHLO_COMPOSITE", "WHILE", READ, ASSIGN}
#: Ops that copy elements of their first input, and take no notice of its scale.
_COPYING = {"EXPAND_DIMS", "GATHER", "GATHER_ND", "RESHAPE", "SLICE", "SQUEEZE", "STRIDED_SLICE", "TILE", "TRANSPOSE"}
#: Ops whose plain 16-bit results can overflow.
_WRAPPING = {"ADD", "ADD_N", "CAST", "MUL", "NEG", "SUB", "SUM"}
_COMPLEX = {"CAST", "COMPLEX_ABS", "IMAG", "REAL"}
#: Ops that can pair integer weights with float activations.
_HYBRID = {"CONV_2D", "DEPTHWISE_CONV_2D", "EMBEDDING_LOOKUP", "FULLY_CONNECTED", *RECURRENT}


class Translator:
    """What the subgraphs of one model share."""

    def __init__(self, model: Model, *, is_initializer: bool = False) -> None:
        self.model = model
        self._is_initializer = is_initializer
        self.collector = ProblemCollector()
        self.resources = Variables(model)
        #: What the resource variables store, once they have been read or assigned.
        self.variables: dict[int, Value] = {}
        self.assigned: set[int] = set()
        #: The real numbers in the main graph's variable tensors, as the recurrent ops so far have left them.
        self.states: dict[int, Value] = {}
        self.takes_single_steps = False  # whether a recurrent op has a sequence of one step
        self._active: list[int] = []
        self._constants: dict[tuple[int, int], Value] = {}

    def held(self, variable: int) -> Value:
        """What a resource variable stores now."""
        return self.variables.get(variable) or self.initial(variable)

    def initial(self, variable: int) -> Value:
        """What it stores after the model's initializers have run; zeros if they leave it out."""
        if variable in self._initialized:
            return self._initialized[variable]
        tensor = self.resources.contents(variable)
        if tensor is None or variable not in self.resources.changed | self.resources.changed_elsewhere:
            raise InvalidModelError("it reads a variable that nothing assigns")
        return storage.stored(tensor, build.full(tensor.shape, 0, storage.real_dtype(tensor)))

    @cached_property
    def _initialized(self) -> dict[int, Value]:
        if self._is_initializer:
            return {}
        translator = Translator(self.model, is_initializer=True)
        translator.collector = self.collector
        for number in self.resources.initializers:
            translator.run(number, {}, ())
        return translator.variables

    def subgraph(self, number: int) -> Subgraph:
        require(0 <= number < len(self.model.subgraphs), f"there is no subgraph {number}")
        return self.model.subgraphs[number]

    def call(self, number: int, arguments: Sequence[Value]) -> list[Value]:
        """The outputs of a subgraph, as its tensors store them."""
        graph = self.subgraph(number)
        require(len(arguments) == len(graph.inputs), f"subgraph {number} takes {len(graph.inputs)} inputs")
        return self.run(number, dict(zip(graph.inputs, arguments, strict=True)), graph.outputs)

    def run(self, number: int, inputs: Mapping[int, Value], outputs: Sequence[int]) -> list[Value]:
        """Translates the operators that `outputs` need, and the assignments that matter."""
        require(number not in self._active and len(self._active) < MAX_NESTING, f"subgraph {number} calls itself")
        graph = self.subgraph(number)
        frame = _Frame(self, number, inputs)
        self._active.append(number)
        try:
            for position in self.resources.needed(number, inputs, outputs):
                frame.step(graph.operators[position])
        finally:
            self._active.pop()
        if any(index in frame.lost or isinstance(frame.values.get(index), Complex) for index in outputs):
            raise UnsupportedError(self.collector.problems or "a complex output")
        return [frame.stored(index) for index in outputs]

    def constant(self, number: int, index: int) -> Value:
        """Decoded once, however often a loop's body is traced."""
        if (number, index) not in self._constants:
            graph = self.model.subgraphs[number]
            self._constants[number, index] = constant_of(graph.tensors[index], graph)
        return self._constants[number, index]


class _Frame:
    """The tensors of one use of a subgraph."""

    def __init__(self, translator: Translator, number: int, inputs: Mapping[int, Value]) -> None:
        self.translator, self.number = translator, number
        self.tensors = translator.subgraph(number).tensors
        self.inputs = inputs
        self.values: dict[int, Any] = dict(inputs)
        self.reals: dict[int, Value] = {}
        self.lost: set[int] = set()  # results of unsupported nodes for which nothing can stand in
        self.states = translator.states if number == 0 else {}

    def step(self, operator: Operator) -> None:
        collector = self.translator.collector
        name = self.tensors[operator.outputs[0]].name if operator.outputs else operator.kind
        try:
            with collector.node(name, operator.kind), np.errstate(all="ignore"):
                _check(operator)
                if self.lost.isdisjoint(operator.inputs):
                    self._translate(operator)
        except InvalidModelError:
            if not collector.problems:  # otherwise a stand-in may be to blame
                raise
        for index in operator.outputs:
            if index not in self.values:
                self._stand_in(index)

    def _stand_in(self, index: int) -> None:
        """Lets the nodes after an unsupported one be examined too."""
        tensor = self.tensors[index]
        self.lost.add(index)
        with suppress(UnsupportedError):
            self.values[index] = Value(Type(storage.inner_dtype(tensor), tensor.signature))
            self.lost.remove(index)

    def _translate(self, operator: Operator) -> None:
        outputs = [self.tensors[index] for index in operator.outputs]
        raw = operator.kind in _RAW or self._rescales_by_copying(operator)
        try:
            inputs = [self._operand(index, operator, raw) for index in operator.inputs]
            results = self._apply(operator, inputs, outputs)
            require(len(results) == len(outputs), f"it has {len(outputs)} outputs instead of {len(results)}")
            for index, result in zip(operator.outputs, results, strict=True):
                if index not in self.inputs:
                    self._write(index, result, raw, wraps=operator.kind in _WRAPPING)
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
            raise InvalidModelError(f"its inputs or options do not fit it ({error})") from error

    def _rescales_by_copying(self, operator: Operator) -> bool:
        if operator.kind not in _COPYING or not operator.inputs or not operator.outputs:
            return False
        source, target = self.tensors[operator.inputs[0]], self.tensors[operator.outputs[0]]
        return source.type == target.type and source.quantization != target.quantization

    def _apply(self, operator: Operator, inputs: list[Any], outputs: Sequence[TFLiteTensor]) -> Sequence[Any]:
        if operator.kind not in _COMPLEX and any(isinstance(x, Complex) for x in inputs):
            if operator.kind not in _COPYING:
                raise UnsupportedError(f"{operator.kind}: complex numbers are not supported")
            return [Complex(*(self._apply(operator, [part, *inputs[1:]], outputs)[0] for part in inputs[0]))]
        context = {"count": len(outputs), "custom": operator.custom, "translator": self.translator}
        if operator.kind == "CAST":
            context["dtype"] = None if outputs[0].type == "COMPLEX64" else storage.edge_dtype(outputs[0])
        if operator.kind == "SVDF":
            context["memory"] = self.tensors[operator.states[0]]
        if operator.kind.endswith("LSTM") and not operator.options.get("kernel_type"):
            context["integer"] = IntegerLstm.of(operator, self.tensors)
        result = translates.translate(operator.kind, inputs, operator.options, **context)
        if isinstance(result, Recurrence):
            pairs = zip(operator.states, result.states, strict=True)
            self.states.update((index, y) for index, y in pairs if self.tensors[index].variable)
            self.translator.takes_single_steps |= result.steps == 1
            return result.outputs
        return [result] if isinstance(result, Value | Complex) else result

    def _operand(self, index: int, operator: Operator, raw: bool) -> Any:
        if index == ABSENT:
            return None
        tensor = self.tensors[index]
        if index in self.states and not raw:
            return self.states[index]
        if tensor.variable and index not in self.values and index not in self.states:
            if self.number != 0:
                raise UnsupportedError("a recurrent state that is kept inside a loop, a branch or a composite op")
            return build.full(tensor.shape, 0, storage.real_dtype(tensor))
        x = self.stored(index)
        if raw or tensor.quantization is None:
            return x
        if tensor.type == "UINT8" and isinstance(x, Const) and self._is_hybrid(operator):
            return storage.hybrid(tensor, x)
        if index not in self.reals:
            self.reals[index] = storage.real(tensor, x)
        return self.reals[index]

    def _is_hybrid(self, operator: Operator) -> bool:
        return operator.kind in _HYBRID and self.tensors[operator.outputs[0]].type == "FLOAT32"

    def stored(self, index: int) -> Any:
        tensor = self.tensors[index]
        if index in self.states:
            return storage.stored(tensor, self.states[index])
        if index in self.values:
            return self.values[index]
        if tensor.unreadable:
            raise UnsupportedError(f"{tensor.unreadable} (tensor {tensor.name!r})")
        is_constant = tensor.data is not None or tensor.sparsity or math.prod(tensor.shape) == 0
        require(is_constant, f"nothing gives a value to the tensor {tensor.name!r}")
        return self.translator.constant(self.number, index)

    def _write(self, index: int, result: Value | Complex, raw: bool, *, wraps: bool) -> None:
        tensor = self.tensors[index]
        self.reals.pop(index, None)
        if isinstance(result, Value):
            result = storage.wrapped(tensor, result) if wraps else result
            if result.dtype in (I32, I64):  # counts and positions, to which some converters attach a scale
                self.reals[index] = result
            result = result.astype(storage.inner_dtype(tensor)) if raw else storage.stored(tensor, result)
            result.name = result.name or tensor.name
        self.values[index] = result


def _check(operator: Operator) -> None:
    if operator.kind.startswith("Flex") and operator.kind not in translates:
        raise UnsupportedError(f"op {operator.kind} runs in TensorFlow itself; convert the TensorFlow model instead")
    translates.check(operator.kind, operator.options)
