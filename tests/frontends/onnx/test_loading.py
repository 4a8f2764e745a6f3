"""Files, the edges of the graph, and what is said of a model that cannot be converted."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import mnnconv
from mnnconv.errors import InvalidModelError, MnnconvError, UnsupportedError, UsageError
from mnnconv.frontends.onnx import load, supported_ops
from mnnconv.ir import F32, I64, Type
from tests.frontends.onnx.models import check, parse, reference, saved, single, translated
from tests.support import assert_close, check_file, check_model, randn

CHAIN = """g (float[n,3] x, float[4] shift) => (float[n,4] y) {
    [dense] a = MatMul(x, w)
    [add] b = Add(a, shift)
    [rank] c = ArgMax <axis = 1> (b)
    [scale] d = Cast <to = 1> (c)
    [last] y = Mul(b, d)
}"""
INTEGERS = [f"{sign}INT{bits}" for sign in ("", "U") for bits in (4, 8, 16, 32)]
FEEDS = {"x": randn(2, 3), "shift": randn(4)}


@pytest.fixture
def model():
    return parse(CHAIN, w=randn(3, 4))


def edges(graph):
    return {x.name: x.type for x in graph.inputs}, list(graph.outputs)


def test_supported_ops_include_those_with_a_body():
    assert {"Conv", "Attention", "ImageScaler", "com.microsoft.FusedConv"} <= set(supported_ops())


def test_nodes_in_any_order(model):
    nodes = list(model.graph.node)
    del model.graph.node[:]
    model.graph.node.extend(nodes[::-1])
    check(model, FEEDS)


def test_values_keep_their_names(model):
    graph = translated(model)
    assert {"a", "b", "c", "d", "y"} <= {node.output.name for node in graph.nodes}
    assert {node.name for node in graph.nodes} == {"dense", "add", "rank", "scale", "last"}


def test_initializer_that_is_listed_as_an_input(model):
    model.graph.input.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, [3, 4]))
    assert [x.name for x in translated(model).inputs] == ["x", "shift"]


def test_sparse_initializer():
    model = parse("g (float[2,3] x) => (float[2,3] y) { y = Add(x, w) }")
    values, positions = numpy_helper.from_array(randn(2), "w"), numpy_helper.from_array(np.array([[0, 1], [1, 2]]))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(values, positions, [2, 3]))
    check(model, {"x": randn(2, 3)})


@pytest.mark.parametrize(("kind", "dtype"), [("float16", np.float16), ("double", np.float64)])
def test_other_floats_become_float32(kind, dtype, caplog):
    model = parse(f"g ({kind}[2,3] x) => ({kind}[2,4] y) {{ y = MatMul(x, w) }}", w=randn(3, 4).astype(dtype))
    x = randn(2, 3).astype(dtype)
    with saved(model) as path:
        check_model(path, [{"x": x.astype(F32)}], reference(path, [{"x": x}]), 1e-3)
    assert f"{np.dtype(dtype)} tensors become float32" in caplog.text


@pytest.mark.parametrize("raw", [False, True])
@pytest.mark.parametrize("kind", ["FLOAT", "DOUBLE", "FLOAT16", "BFLOAT16", "BOOL", "INT64", *INTEGERS])
def test_each_way_to_store_a_tensor(kind, raw):
    code = TensorProto.DataType.Value(kind)
    array = np.array([[0, 1, 7 if kind.startswith("U") else -7]]).astype(helper.tensor_dtype_to_np_dtype(code))
    tensor = (
        numpy_helper.from_array(array, "w") if raw else helper.make_tensor("w", code, [1, 3], array.ravel().tolist())
    )
    model = parse("g () => (float[1,3] y) { y = Cast <to = 1> (w) }")
    model.graph.initializer.append(tensor)
    np.testing.assert_array_equal(translated(model).outputs["y"].array, array.astype(F32), strict=True)


def test_usual_models_do_not_import_the_onnx_package(model):
    code = "import sys, mnnconv.frontends.onnx as frontend; frontend.load(sys.argv[1]); sys.exit('onnx' in sys.modules)"
    with saved(model) as path:
        assert subprocess.run([sys.executable, "-c", code, path], check=False).returncode == 0


def test_long_chain_needs_no_recursion():
    model = parse("g (float[2] t0) => (float[2] t5000) { }")
    model.graph.node.extend(helper.make_node("Neg", [f"t{i}"], [f"t{i + 1}"]) for i in range(5000))
    assert len(translated(model).nodes) == 5000


class TestSelection:
    def test_inner_output_drops_unused_inputs(self, model):
        assert edges(translated(model, outputs=["a"])) == ({"x": Type(F32, (None, 3))}, ["a"])

    def test_inner_inputs_get_the_types_that_the_model_gives_them(self, model):
        inputs, _ = edges(translated(model, inputs=["c", "b"]))
        assert list(inputs.items()) == [("c", Type(I64, (None, 1))), ("b", Type(F32, (None, 4)))]

    def test_node_stands_for_its_outputs(self, model):
        inputs, outputs = edges(translated(model, inputs=["dense"], outputs=["add"], shapes={"dense": (5, 4)}))
        assert (list(inputs), inputs["a"].shape, outputs) == (["a", "shift"], (5, 4), ["b"])

    def test_cut_model_computes_its_part(self, model):
        with saved(model) as path:
            feeds = {"a": randn(2, 4), "shift": randn(4)}
            converted = mnnconv.convert(path, path.with_suffix(".mnn"), inputs=["a"], outputs=["b"])
            check_file(converted.path, feeds, {"b": feeds["a"] + feeds["shift"]})

    def test_unsupported_part_can_be_cut_off(self, model):
        model.graph.node[0].op_type = "Mystery"
        with pytest.raises(UnsupportedError, match="--inputShape"):
            translated(model, inputs=["a"])
        assert translated(model, inputs=["a"], shapes={"a": (2, 4)}).outputs["y"].shape == (2, 4)

    def test_batch(self, model):
        assert translated(model, batch=7).outputs["y"].shape == (7, 4)

    @pytest.mark.parametrize(
        ("selection", "message"),
        [
            ({"outputs": ["shfit"]}, "did you mean 'shift'"),
            ({"inputs": ["d"], "outputs": ["b"]}, "no output depends on 'd'"),
            ({"shapes": {"b": (1, 4)}}, "the inputs are 'x', 'shift'"),
            ({"shapes": {"x": (3,)}}, r"is \[\?,3\]"),
        ],
    )
    def test_mistakes(self, model, selection, message):
        with pytest.raises(UsageError, match=message):
            translated(model, **selection)


class TestExternalData:
    @pytest.fixture
    def path(self, model, tmp_path):
        (tmp_path / "model").mkdir()
        path = tmp_path / "model" / "model.onnx"
        onnx.save(model, path, save_as_external_data=True, location="weights.bin", size_threshold=0)
        return path

    def test_is_read(self, path):
        check(path, FEEDS)

    def test_missing(self, path):
        path.with_name("weights.bin").unlink()
        with pytest.raises(InvalidModelError, match=r"'weights\.bin', which is not beside the model"):
            load(path)

    def test_cut(self, path):
        path.with_name("weights.bin").write_bytes(bytes(10))
        with pytest.raises(InvalidModelError, match="cut short"):
            load(path)

    @pytest.mark.parametrize("how", ["relative", "absolute", "link"])
    def test_outside_the_folder(self, path, tmp_path, how):
        outside = path.with_name("weights.bin").rename(tmp_path / "weights.bin")
        path.with_name("link.bin").symlink_to(outside)
        model = onnx.load(path, load_external_data=False)
        locations = {"relative": "../weights.bin", "absolute": str(outside), "link": "link.bin"}
        model.graph.initializer[0].external_data[0].value = locations[how]
        path.write_bytes(model.SerializeToString())
        with pytest.raises(InvalidModelError, match="outside the model's folder"):
            load(path)

    def test_model_and_weights_linked_into_one_store(self, path, tmp_path):
        """As in Hugging Face's cache."""
        (tmp_path / "blobs").mkdir()
        for i, file in enumerate([path, path.with_name("weights.bin")]):
            file.symlink_to(file.rename(tmp_path / "blobs" / str(i)))
        assert_close(load(path).nodes[0].inputs[1].array, randn(3, 4))


class TestInvalid:
    def test_every_cut_of_a_file(self, model, tmp_path):
        data, path = model.SerializeToString(), tmp_path / "cut.onnx"
        for length in range(data.index(model.opset_import[0].SerializeToString(), -60)):
            path.write_bytes(data[:length])
            with pytest.raises(InvalidModelError, match=r"cut\.onnx.*cut short"):
                load(path)

    def test_damaged_bytes_give_no_other_exception(self, tmp_path):
        model, _ = single("Conv", randn(1, 1, 3, 3), [[[[1.0]]]], pads=[1] * 4, strides=[1, 2], auto_pad="NOTSET")
        data, path, refused = model.SerializeToString(), tmp_path / "damaged.onnx", 0
        for position in range(len(data)):
            for byte in (0, 7, 255):
                path.write_bytes(data[:position] + bytes([byte]) + data[position + 1 :])
                try:
                    load(path)
                except MnnconvError:
                    refused += 1
        assert refused > len(data)

    @pytest.mark.parametrize(
        ("nodes", "message"),
        [
            ("y = Add(x, z)", "nothing computes the tensor 'z'"),
            ("a = Add(x, y) y = Relu(a)", "cycle"),
            ("y = Relu(x) y = Neg(x)", "two nodes compute"),
            ("[join] y = Concat <axis = 5> (x, x)", r"node 'join' \(Concat\): axis 5"),
            ("y = Concat(x, x)", "axis"),
            ('y = Add("", x)', "input 0 is missing"),
            ("y = Transpose <perm = 0.5> (x)", "'perm' has the wrong type"),
            ("a, y = Relu(x)", "more outputs"),
            ("y = local.Again(x)", "calls itself"),
        ],
    )
    def test_graphs(self, nodes, message):
        again = '<domain: "local", opset_import: ["local" : 1]> Again (x) => (y) { y = local.Again(x) }'
        with pytest.raises(InvalidModelError, match=message) as caught:
            translated(parse(f"g (float[2] x) => (float[2] y) {{ {nodes} }} {again}"))
        assert len(str(caught.value)) < 200


class TestUnsupported:
    def test_everything_is_listed_at_once(self):
        model = parse("""g (float[1,1,2,2] x, bool c) => (float[] y) <float[4] s = {1, 1, 2, 2}> {
            [first] a = Mystery(x)
            [second] b = Relu <colour = 3> (a)
            [third] d = If(c) <
                then_branch = t () => (float[] u) { [inner] u = local.Enigma(b) },
                else_branch = f () => (float[] v) { [text] v = StringSplit(x) }>
            [fourth] e = Resize <mode = "lanczos"> (d, , s)
            [fifth] y = Mystery(e)
            [unused] z = Riddle(x)
        }""")
        with pytest.raises(UnsupportedError) as caught:
            translated(model)
        assert {(problem.node, problem.reason) for problem in caught.value.problems} == {
            ("first", "op Mystery is not supported"),
            ("second", "Relu: attribute 'colour' is not supported"),
            ("inner", "op local.Enigma is not supported"),
            ("text", "op StringSplit is not supported"),
            ("fourth", "Resize: mode 'lanczos' is not supported"),
            ("fifth", "op Mystery is not supported"),
        }

    @pytest.mark.parametrize(
        ("text", "opset", "message"),
        [
            ("g (string[2] x) => (string[2] y) { y = Identity(x) }", 18, "tensors of string"),
            ("g (float[2] x) => (uint64[2] y) { y = Cast <to = 13> (x) }", 18, "tensors of uint64"),
            ("g (float[] x) => (float[] y) { y = Relu(x) }", 18, "--inputShape"),
            ("g (float[2] x) => (seq(float[2]) y) { y = SequenceConstruct(x) }", 18, "output must be a tensor"),
            ("g (float[2] x, int64[n] a) => (float[] y) { y = Unsqueeze(x, a) }", 18, "known only at run time"),
            ("g (float[2] x) => (float[2] y) { y = Add(x, x) }", 6, "version_converter"),
            ("g (float[2] x) => (float[2] y) { y = Add(x, x) }", 999, "opset 999 is newer"),
        ],
    )
    def test_reasons(self, text, opset, message):
        with pytest.raises(UnsupportedError, match=message):
            translated(parse(text, opset))
