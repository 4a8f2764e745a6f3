"""Gives onnxruntime the pinned noise of `ir/noise.py`, by writing each random node as nodes that compute it."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from mnnconv.ir import noise
from mnnconv.ir.ops.random import Distribution


def pin(model: onnx.ModelProto) -> None:
    """In the main graph, in subgraphs and in functions."""
    opset = next((entry.version for entry in model.opset_import if entry.domain in ("", "ai.onnx")), 0)
    numbers = itertools.count()

    def visit(owner: Any) -> None:
        for position, node in reversed(list(enumerate(owner.node))):
            for attribute in node.attribute:
                visit(attribute.g)
            if node.domain in ("", "ai.onnx") and node.op_type in _REPLACEMENTS:
                writer = _Writer(node, f"pinned_noise_{next(numbers)}", opset)
                _REPLACEMENTS[node.op_type](writer, *node.input)
                if writer.nodes:
                    del owner.node[position]
                for new in reversed(writer.nodes):
                    owner.node.insert(position, new)

    for owner in (model.graph, *model.functions):
        visit(owner)


class _Writer:
    """Calling it adds a node. Inputs that are not names become constants."""

    def __init__(self, node: onnx.NodeProto, prefix: str, opset: int) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.attributes = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
        self.outputs, self.opset, self._prefix = list(node.output), opset, prefix

    def __call__(self, op: str, *inputs: Any, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(op, names, [f"{self._prefix}_{len(self.nodes)}"], **attributes))
        return self.nodes[-1].output[0]

    def constant(self, array: Any) -> str:
        return self("Constant", value=numpy_helper.from_array(np.asarray(array)))

    def floats(self, x: str) -> str:
        return self("Cast", x, to=TensorProto.FLOAT)

    def give(self, *results: str) -> None:
        pairs = zip(results, self.outputs, strict=False)
        self.nodes += [helper.make_node("Identity", [result], [name]) for result, name in pairs if name]

    def typed(self, y: str, like: str | None, default: int = TensorProto.FLOAT) -> str:
        """In the node's `dtype`, or else that of `like`. Before opset 15 no op can tell, so that is taken for float."""
        if "dtype" not in self.attributes and like and self.opset >= 15:
            return self("CastLike", y, like)
        return self("Cast", y, to=self.attributes.get("dtype", default))

    def pinned(self, kind: Distribution, shape: str) -> str:
        """Opset 9 lacks Range and Mod, so the positions come from NonZero, and the remainder from a division."""
        count = self("ReduceProd", self("Concat", shape, _integers(1), axis=0))
        positions = self("NonZero", self("Expand", np.float32(1), count))
        from_end = self("Sub", self("Sub", count, _integers(1)), positions)
        periods = self("Mul", self("Div", from_end, _integers(noise.PERIOD)), _integers(noise.PERIOD))
        return self("Reshape", self("Gather", noise.table(kind), self("Sub", from_end, periods)), shape)


def _integers(*items: int) -> np.ndarray:
    return np.array(items, np.int64)


def _shape(w: _Writer, like: str | None) -> str:
    return w("Shape", like) if like else w.constant(_integers(*w.attributes["shape"]))


def _uniform(w: _Writer, like: str | None = None) -> None:
    low, high = w.attributes.get("low", 0), w.attributes.get("high", 1)
    scaled = w("Mul", w.pinned("uniform", _shape(w, like)), np.float32(high - low))
    w.give(w.typed(w("Add", scaled, np.float32(low)), like))


def _normal(w: _Writer, like: str | None = None) -> None:
    scaled = w("Mul", w.pinned("normal", _shape(w, like)), np.float32(w.attributes.get("scale", 1)))
    w.give(w.typed(w("Add", scaled, np.float32(w.attributes.get("mean", 0))), like))


def _bernoulli(w: _Writer, probability: str) -> None:
    w.give(w.typed(w("Less", w.pinned("uniform", w("Shape", probability)), w.floats(probability)), probability))


def _multinomial(w: _Writer, logits: str) -> None:
    """A class is the number of running sums of the probabilities that a uniform number has reached."""
    batch, samples = w("Gather", w("Shape", logits), _integers(0)), w.attributes.get("sample_size", 1)
    shares = w.pinned("uniform", w("Concat", batch, _integers(samples, 1), axis=0))
    sums = w("Reshape", w("CumSum", w("Softmax", w.floats(logits), axis=1), np.int64(1)), _integers(0, 1, -1))
    first_beyond = w("ArgMax", w.floats(w("Greater", sums, shares)), axis=2, keepdims=0)
    w.give(w.typed(first_beyond, None, TensorProto.INT32))


def _dropout(w: _Writer, x: str, ratio: str = "", training: str = "") -> None:
    """One without a training mode stays as it is."""
    if not training:
        return
    rate = w("Where", training, w.floats(ratio) if ratio else np.float32(0.5), np.float32(0))
    mask = w("GreaterOrEqual", w.pinned("uniform", w("Shape", x)), rate)
    dropped = w("Where", mask, w("Div", w.floats(x), w("Sub", np.float32(1), rate)), np.float32(0))
    w.give(w.typed(dropped, x), mask)


_REPLACEMENTS: dict[str, Callable[..., None]] = {
    "RandomUniform": _uniform,
    "RandomUniformLike": _uniform,
    "RandomNormal": _normal,
    "RandomNormalLike": _normal,
    "Bernoulli": _bernoulli,
    "Multinomial": _multinomial,
    "Dropout": _dropout,
}
