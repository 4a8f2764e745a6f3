import shlex
from pathlib import Path

import numpy as np
import pytest

from mnnconv import convert, loader, quantize_model
from mnnconv.frontends.detect import detect
from mnnconv.frontends.selection import Selection
from mnnconv.ir import constant, ops, rewrite
from mnnconv.runtime.executor import Executor
from mnnconv.stock.client import Stock
from tests.support import randn
from tests.support.commands import mnnconv, save_onnx
from tests.verification.layers import nets

FLOAT = [nets.onnx, nets.tensorflow, nets.litert, nets.opencv]
HERE = Path()


def converted(build, change=0.0, *flags):
    """`net.mnn`, and its source after the change."""
    assert mnnconv("convert", build(HERE, nets.weights()), "-o", "net.mnn", *flags).code == 0
    return build(HERE, nets.weights(change))


def layers(source, *flags, code):
    ran = mnnconv("verify", "net.mnn", "--against", source, "--layers", "--json", *flags)
    assert ran.code == code, ran
    return ran.json


def statuses(result):
    return {layer["node"]: layer["status"] for layer in result["layers"]}


def faults(result):
    return [node for node, status in statuses(result).items() if status == "fault"]


def blame(result):
    return result["first_divergence"]["node"], result["first_divergence"]["cause"]


def weights_of(path):
    graph = loader.load_graph(Path(path), detect(Path(path)), Selection())
    return [constant(node.inputs[1]) for node in graph.nodes if isinstance(node.op, ops.Conv)]


@pytest.mark.parametrize("build", [*FLOAT, nets.litert_int8])
def test_one_changed_weight_is_found_and_reproduced(build):
    result = layers(converted(build), code=0)
    assert (list(statuses(result)), result["first_divergence"]) == (list(nets.NAMES), None)

    result = layers(build(HERE, nets.weights(0.3)), "--reproducer", "bug", code=1)
    assert blame(result) == ("middle", "file")
    assert faults(result) == ["middle"]
    assert result["reproducer"]["fails"]
    (kept,) = weights_of(result["reproducer"]["source"])
    np.testing.assert_allclose(kept, nets.weights(0.3)["middle"], atol=0.0026)  # half a step of int8
    assert b"last" not in Path(result["reproducer"]["source"]).read_bytes()


@pytest.mark.parametrize("build", [*FLOAT, nets.litert_int8])
def test_random_weights_keep_the_models_own_out_of_the_reproducer(build):
    result = layers(converted(build, 0.3), "--reproducer", "bug", "--random-weights", code=1)
    for side in "model", "source":
        (drawn,) = weights_of(result["reproducer"][side])
        assert abs(np.corrcoef(drawn.ravel(), nets.weights()["middle"].ravel())[0, 1]) < 0.2
    assert not result["reproducer"]["fails"]  # the fault was in the weights


def test_the_text_names_the_fused_nodes_and_a_command_that_works():
    ran = mnnconv("verify", "net.mnn", "--against", converted(nets.onnx, 0.3), "--reproducer", "a bug")
    assert "First divergence: 'middle' (Conv), at the tensor 'b'" in ran.out
    assert "as one with 'normal', 'b'" in ran.out
    assert "Passed" not in ran.out
    again = mnnconv(*shlex.split(ran.out.splitlines()[-1])[1:])
    assert (ran.code, again.code, "First divergence: 'middle'" in again.out) == (1, 1, True)


def test_a_reproducer_takes_the_tensors_that_only_lend_their_shape():
    def saved(seed):
        text = (
            "net (float[N,4] x) => (float[N,4] y) { a = Exp(x)\n s = Shape(x)\n r = Reshape(a, s)\n y = MatMul(r, w) }"
        )
        return save_onnx(HERE / "net.onnx", text, w=randn(4, 4, seed=seed))

    convert(saved(0), "net.mnn")
    piece = layers(saved(1), "--reproducer", "bug", code=1)["reproducer"]
    assert piece["fails"]
    assert len(np.load(piece["inputs"])) == 2


def test_a_fault_that_the_outputs_hide_fails_unless_the_limit_allows_it():
    source = converted(nets.onnx, 0.004)
    assert mnnconv("verify", "net.mnn", "--against", source).code == 0
    assert faults(layers(source, code=1)) == ["middle"]
    assert layers(source, "--max-rel-l2", "1e-2", code=0)["first_divergence"] is None


def test_a_changed_weight_that_these_inputs_hide_is_found():
    def saved(w):
        return save_onnx(HERE / "net.onnx", "net (float[1,8] x) => (float[1,6] y) { y = MatMul(x, w) }", w=w)

    np.save("x.npy", np.float32([range(8)]))
    w = np.arange(1, 49, dtype=np.float32).reshape(8, 6)
    convert(saved(w), "net.mnn")
    w[0, 2] = -5
    first = layers(saved(w), "--input", "x.npy", code=1)["first_divergence"]
    assert (first["node"], first["own_rel_l2"]) == ("y", 0)
    assert first["explanation"] == "1 of its 48 weights differs: the file has 3 where the source gives -5"


@pytest.mark.parametrize("build", [*FLOAT, nets.litert_int8])
def test_a_layer_with_all_new_weights_is_found_by_its_results(build):
    converted(build)
    result = layers(build(HERE, nets.weights() | {"middle": nets.weights()["middle"] * 1.1}), code=1)
    assert (blame(result), faults(result)) == (("middle", "file"), ["middle"])


def test_an_input_in_another_layout_is_followed():
    source = converted(nets.litert, 0, "--keepInputFormat", "false")
    changed = nets.weights() | {"first": nets.weights(0.3)["middle"]}
    result = layers(nets.litert(source.parent, changed), "--reproducer", "bug", code=1)
    assert (faults(result), result["reproducer"]["fails"]) == (["first"], True)


def test_rounding_that_grows_is_no_fault():
    steps = "\n".join(f"m{i} = MatMul(s{i}, w)\n s{i + 1} = Sin(m{i})" for i in range(12))
    text = f"net (float[4,32] s0) => (float[4,32] s12) {{ {steps} }}"
    convert(source := save_onnx(HERE / "chaos.onnx", text, w=randn(32, 32)), "net.mnn")
    result = layers(source, code=1)
    assert (faults(result), result["first_divergence"]["cause"]) == ([], "rounding")
    assert result["layers"][-1]["status"] == "inherited"


@pytest.mark.parametrize(("flags", "cause"), [(["--fp16"], "rounding"), (["--weightQuantBits", "4"], "quantization")])
def test_compressed_weights_are_no_fault_but_hide_none(flags, cause):
    result = layers(converted(nets.onnx, 0, *flags), "--max-rel-l2", "1e-4", code=1)
    assert (set(statuses(result).values()), blame(result)) == ({"rounding"}, ("first", cause))
    assert faults(layers(nets.onnx(HERE, nets.weights(8)), code=1)) == ["middle"]


def test_int8_loses_without_a_fault_even_where_it_clips():
    np.save("samples.npy", np.random.default_rng(0).uniform(-1, 1, (16, 12, 12, 12)).astype(np.float32))
    quantize_model(source := nets.onnx(HERE, nets.weights()), "net.mnn", data="samples.npy")
    for flags in [], ["--range", "-4,4"]:
        result = layers(source, *flags, code=1)
        assert (faults(result), result["first_divergence"]["cause"]) == ([], "quantization")
        assert list(statuses(result)) == list(nets.NAMES)
    result = layers(nets.onnx(HERE, nets.weights(2)), "--reproducer", "bug", code=1)
    assert (blame(result), result["reproducer"]["fails"]) == (("middle", "file"), True)


@pytest.mark.parametrize(("build", "framework"), [(nets.onnx, "ONNX"), (nets.litert, "TFLITE")])
def test_stocks_files_are_followed(build, framework):
    with Stock() as stock:
        source = build(HERE, nets.weights())
        stock.tool("mnnconvert", ["-f", framework, "--modelFile", source, "--MNNModel", "net.mnn"])
    result = layers(build(HERE, nets.weights(0.3)), "--reproducer", "bug", "--outputName", "last", code=1)
    assert blame(result) == ("middle", "file")


def test_a_tensor_that_only_shares_its_name_is_passed_over():
    source, weights = nets.onnx(HERE, nets.weights()), nets.weights()
    weights |= {"first": weights["first"] * 2, "middle": weights["middle"] / 2}
    Path("other").mkdir()
    convert(nets.onnx(Path("other"), weights), "net.mnn")
    result = layers(source, code=0)
    assert [layer["tensor"] for layer in result["layers"]] == ["b", "last"]


def test_another_shape_is_a_fault():
    def pooled(side):
        text = f"net (float[1,2,8,8] x) => (float[1,2,1,1] y) {{ p = MaxPool <kernel_shape = [{side},{side}]> (x)"
        return save_onnx(HERE / "net.onnx", text + "\n e = Exp(p)\n y = GlobalAveragePool(e) }")

    convert(pooled(2), "net.mnn")
    first = layers(pooled(3), code=1)["first_divergence"]
    assert (first["node"], first["explanation"]) == ("p", "the file makes it [1,2,7,7], and the source [1,2,6,6]")


def test_a_wrong_kernel_is_blamed_on_the_backend(monkeypatch):
    source, run = converted(nets.onnx), Executor.run

    def wrong(executor, *arguments):
        return [y + np.float32(bool(executor.backends)) for y in run(executor, *arguments)]

    monkeypatch.setattr(Executor, "run", wrong)
    assert blame(layers(source, code=1)) == ("first", "backend")


def test_a_wrong_reading_is_blamed_on_the_translation(monkeypatch):
    load = loader.load_graph

    def misread(node):
        return ops.Unary("abs")(node.inputs[0]) if node.name == "a" else None

    monkeypatch.setattr(loader, "load_graph", lambda *arguments: rewrite(load(*arguments), misread))
    result = layers(converted(nets.onnx), "--reproducer", "bug", "--random-weights", code=1)
    assert (blame(result), result["reproducer"]["fails"]) == (("a", "translation"), True)


def test_an_mnn_file_can_be_the_source():
    convert(converted(nets.litert, 0.3), "other.mnn")
    assert blame(layers("other.mnn", code=1)) == ("middle", "file")
    assert mnnconv("verify", "net.mnn", "-a", "other.mnn", "--reproducer", "bug").failed(2, "not an .mnn file")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (["--reference", "r.npz", "--layers"], "--layers applies only with --against"),
        (["-a", "net.onnx", "--random-weights"], "only with --reproducer"),
        (["-a", "reproducer.onnx", "--reproducer", "."], "would replace"),
    ],
)
def test_wrong_usage(flags, words):
    converted(nets.onnx).rename("reproducer.onnx")
    assert mnnconv("verify", "net.mnn", *flags).failed(2, words)


def test_an_old_int8_file_names_integers_where_its_source_has_floats(shared):
    model, source = shared / "models/mnn/ultraface_slim_int8_2019.mnn", shared / "models/onnx/ultraface_slim.onnx"
    result = mnnconv("verify", model, "--against", source, "--layers", "--json").json
    assert [layer["status"] for layer in result["layers"][:3]] == ["rounding"] * 3


@pytest.mark.parametrize("name", ["onnx/resnet8_qdq.onnx", "tflite/vww_int8.tflite", "caffe/mtcnn_rnet.caffemodel"])
def test_real_models_pass_layer_by_layer(shared, name):
    convert(shared / "models" / name, "net.mnn")
    assert len(layers(shared / "models" / name, code=0)["layers"]) > 8
