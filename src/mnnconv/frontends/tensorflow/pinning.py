"""Gives TensorFlow the pinned noise of `ir/noise.py`, by making each random node a call of a function."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from mnnconv.frontends.recipes.random import TRIES, TRUNCATION
from mnnconv.ir import noise
from mnnconv.ir.ops.random import Distribution


def _pinned(tf: Any, kind: Distribution, shape: Any) -> Any:
    from_end = tf.range(tf.reduce_prod(shape) - 1, -1, -1)
    return tf.reshape(tf.gather(noise.table(kind), from_end % noise.PERIOD), shape)


def _uniform(tf: Any, shape: Any, *seeds: Any) -> Any:
    return _pinned(tf, "uniform", shape)


def _normal(tf: Any, shape: Any) -> Any:
    return _pinned(tf, "normal", shape)


def _truncated_normal(tf: Any, shape: Any) -> Any:
    first, *others = tf.unstack(_normal(tf, tf.concat([[TRIES], shape], 0)), TRIES)
    y = tf.clip_by_value(first, -TRUNCATION, TRUNCATION)
    for x in others:
        y = tf.where(tf.abs(x) < TRUNCATION, x, y)
    return y


def _integers(tf: Any, shape: Any, low: Any, high: Any) -> Any:
    return low + tf.cast(_uniform(tf, shape) * tf.cast(high - low, tf.float32), low.dtype)


def _multinomial(tf: Any, logits: Any, samples: Any) -> Any:
    sums = tf.cumsum(tf.nn.softmax(tf.cast(logits, tf.float32)), 1)
    return tf.searchsorted(sums, _uniform(tf, [tf.shape(logits)[0], samples]), "right")


_REPLACEMENTS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("RandomUniform", "StatelessRandomUniform", "StatelessRandomUniformV2"), _uniform),
    "RandomStandardNormal": _normal,
    "TruncatedNormal": _truncated_normal,
    "RandomUniformInt": _integers,
    "Multinomial": _multinomial,
}


def random_nodes(graph: Any) -> list[Any]:
    """Of a GraphDef and its functions."""
    nodes = [*graph.node, *(node for function in graph.library.function for node in function.node_def)]
    return [node for node in nodes if node.op in _REPLACEMENTS]


def pin(tf: Any, graph: Any) -> None:
    made: dict[tuple[Any, ...], str] = {}
    for node in random_nodes(graph):
        *inputs, output = _dtypes(tf, node)
        key = node.op, output, *inputs
        if key not in made:
            made[key] = f"PinnedNoise{len(made)}"
            graph.library.function.append(_function(tf, made[key], _REPLACEMENTS[node.op], inputs, output))
        node.op = made[key]
        node.attr.clear()


def _dtypes(tf: Any, node: Any) -> list[Any]:
    """Of its inputs and its output."""
    definition = tf.Graph().op_def_for_type(node.op)
    attributes = {each.name: each.default_value for each in definition.attr} | dict(node.attr)
    arguments = [*definition.input_arg, *definition.output_arg]
    return [tf.as_dtype(each.type or attributes[each.type_attr].type) for each in arguments]


def _function(tf: Any, name: str, compute: Callable[..., Any], inputs: list[Any], output: Any) -> Any:
    """Its result is called "output", as the op's is, which is how the nodes of a function refer to it."""
    traced = tf.function(lambda *tensors: tf.cast(compute(tf, *tensors), output), autograph=False)
    definition = traced.get_concrete_function(*(tf.TensorSpec(None, dtype) for dtype in inputs)).function_def
    function = type(definition)()
    function.CopyFrom(definition)
    (result,) = function.signature.output_arg
    function.ret["output"] = function.ret.pop(result.name)
    function.signature.name, result.name = name, "output"
    return function
