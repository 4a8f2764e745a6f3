"""Reading frozen graphs: both encodings, every way to store a tensor, and files that are wrong."""

import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorflow.python.framework import op_def_registry

from mnnconv.errors import InvalidModelError, MnnconvError, UnsupportedError
from mnnconv.frontends.selection import Selection
from mnnconv.frontends.tensorflow import load, supported_ops
from mnnconv.frontends.tensorflow.graphdef import OUTPUT_NAMES
from mnnconv.frontends.tensorflow.ops import TABLES
from mnnconv.verification import sources
from tests.frontends.tensorflow.nets import raw, v1
from tests.support import check_model

INPUT = """node { name: "x" op: "Placeholder" attr { key: "dtype" value { type: DT_FLOAT } }
                  attr { key: "shape" value { shape { dim { size: 2 } } } } }\n"""


def from_text(tmp_path, text):
    path = tmp_path / "model.pbtxt"
    path.write_text(text)
    return load(path, Selection())


def build_varied(net):
    x = net.floats(1, 4, 4, 2)
    y = tf.nn.max_pool2d(tf.nn.conv2d(x, net.weights(2, 2, 2, 2), 1, "SAME"), 2, 2, "VALID")
    y = tf.scan(tf.add, tf.reshape(y, [4, 2])[::-1])
    net.expect(tf.cond(y[0, 0] > 0, lambda: tf.pad(y, [[0, 1], [0, 0]]), lambda: tf.concat(tf.split(y, 2), 0)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_text(flow, tmp_path, encoding):
    build_varied(flow)
    path = tmp_path / "model.pbtxt"
    path.write_text(f"# a comment\n{flow.graph.as_graph_def(add_shapes=True)}", encoding)
    check_model(path, flow.feeds, sources.run("TF", path, flow.feeds, flow.outputs, Selection()), outputs=flow.outputs)


def test_a_frozen_graph_needs_no_tensorflow(static):
    build_varied(static)
    script = "import sys, mnnconv; mnnconv.convert(*sys.argv[1:]); sys.exit('tensorflow' in sys.modules)"
    subprocess.run([sys.executable, "-c", script, static.save(), static.path.with_suffix(".mnn")], check=True)


def test_every_type_of_constant(static):
    names = [
        "float16",
        "bfloat16",
        "float32",
        "float64",
        "int8",
        "uint8",
        "int16",
        "uint16",
        "int32",
        "uint32",
        "int64",
    ]
    for dtype in map(tf.as_dtype, names):
        values = np.array([[1, 2, 100], [3, 3, 3]]) * (1 if dtype.is_unsigned else -1)
        stored = [tf.constant(values, dtype), tf.constant(values[0, 1], dtype), tf.constant(7, dtype, (2, 2))]
        static.expect([tf.cast(x, tf.float32) * static.given(1.0) for x in stored])
    static.expect(tf.constant([True, False]) & static.given(True))
    static.check()


def test_a_short_list_of_elements_repeats_its_last(tmp_path):
    def constant(elements):
        tensor = f"dtype: DT_INT32 tensor_shape {{ dim {{ size: 4 }} }} {elements}"
        text = f'node {{ name: "c" op: "Const" attr {{ key: "value" value {{ tensor {{ {tensor} }} }} }} }}'
        return from_text(tmp_path, text + 'node { name: "y" op: "Identity" input: "c" }').eval([])[0].tolist()

    assert constant("int_val: [5, 6]") == [5, 6, 6, 6]
    assert constant("") == [0, 0, 0, 0]
    with pytest.raises(InvalidModelError, match=r"'c' \(Const\): a tensor of 4 elements holds 3 bytes"):
        constant('tensor_content: "abc"')


def test_everything_unsupported_is_listed_at_once(static):
    x = static.floats(1, 4, 4, 2)
    y = tf.math.lgamma(tf.math.digamma(x, "first"), "second")
    y = raw.Tanh(x=y, name="odd")
    static.expect(y, tf.math.digamma(x, "third"), tf.linalg.diag(x, k=1, name="off"), tf.cast(x, tf.int16, "narrow"))
    graph = static.graph.as_graph_def()
    next(node for node in graph.node if node.name == "odd").attr["fast"].b = True
    static.path.write_bytes(graph.SerializeToString())
    with pytest.raises(UnsupportedError) as caught:
        load(static.path, Selection())
    assert {problem.node: problem.reason for problem in caught.value.problems} == {
        "first": "op Digamma is not supported",
        "second": "op Lgamma is not supported",
        "third": "op Digamma is not supported",
        "odd": "Tanh: attribute 'fast' is not supported",
        "off": "MatrixDiagV3: a diagonal other than the main one",
        "narrow": "Cast: int16 tensors are not supported",
    }


def test_a_graph_that_is_not_frozen(static):
    static.expect(static.floats(2) * v1.Variable([1.0, 2.0], name="weights"))
    with pytest.raises(UnsupportedError, match=r"not frozen.*'weights'"):
        static.load()


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ('node { name: "y" op: "Neg" input: "gone" }', "cut short: node 'y' reads 'gone'"),
        ('node { name: "x" op: "Neg" input: "x" }', "two nodes are named 'x'"),
        ('node { name: "a" op: "Add" input: ["x", "a"] } node { name: "y" op: "Neg" input: "a" }', "depends on itself"),
        ('node { name: "y" op: "Add" input: "x" }', r"node 'y' \(Add\)"),
        ('node { name: "y" op: "LeakyRelu" input: "x" attr { key: "alpha" value { s: "a" } } }', r"node 'y'"),
        ('node { name: "y" op: "MatMul" input: ["x", "x"] }', "node 'y' .MatMul.: a matrix product needs"),
        ('node { name: "y" op: "PartitionedCall" attr { key: "f" value { func { name: "g" } } } }', "function 'g'"),
        ('node { name: "y" op: ', "not a text GraphDef"),
        ("", "computes nothing"),
    ],
)
def test_invalid_graphs(tmp_path, nodes, message):
    with pytest.raises(InvalidModelError, match=message):
        from_text(tmp_path, INPUT + nodes)


def test_damage_is_always_one_of_our_errors(flow):
    build_varied(flow)
    content = flow.save().read_bytes()
    flow.path.write_bytes(content[:300])
    with pytest.raises(InvalidModelError, match="cut short"):
        load(flow.path, Selection())

    @settings(max_examples=150)
    @given(st.integers(0, len(content) - 1), st.integers(1, 255))
    def flip(position, bits):
        flow.path.write_bytes(content[:position] + bytes([content[position] ^ bits]) + content[position + 1 :])
        try:
            outcome = load(flow.path, Selection()).outputs
        except MnnconvError as error:
            outcome = str(error)
        assert outcome

    flip()


def test_a_long_chain(tmp_path):
    graph = v1.GraphDef()
    graph.node.add(name="n0", op="Placeholder").attr["shape"].shape.dim.add(size=2)
    for i in range(50_000):
        graph.node.add(name=f"n{i + 1}", op="Neg" if i % 10 == 0 else "Identity", input=[f"n{i}"])
    (tmp_path / "chain.pb").write_bytes(graph.SerializeToString())
    converted = load(tmp_path / "chain.pb", Selection())
    assert (len(converted.nodes), list(converted.outputs)) == (5000, ["n50000"])


def test_the_tables_agree_with_tensorflows_definitions():
    """Each op exists; each attribute is taken or knowingly ignored, and has TensorFlow's default."""
    assert len(supported_ops()) >= 130
    assert [name for name in supported_ops() if op_def_registry.get(name) is None] == []
    for table in TABLES:
        for name in table.names():
            definition = op_def_registry.get(name)
            table.check(name, [attribute.name for attribute in definition.attr])
            parameters = table._translations[name].signature.parameters
            for attribute in definition.attr:
                kind = attribute.default_value.WhichOneof("value")
                if kind in ("i", "f", "b") and attribute.name in parameters:
                    default = parameters[attribute.name].default
                    assert default == pytest.approx(getattr(attribute.default_value, kind)), (name, attribute.name)
            outputs = [output.name for output in definition.output_arg]
            assert len(outputs) == 1 or OUTPUT_NAMES[name][: len(outputs)] == outputs
