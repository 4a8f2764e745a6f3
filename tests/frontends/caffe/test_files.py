"""The generations of Caffe's formats, train prototxts, cutting, and what is said about files that are wrong."""

import numpy as np
import pytest

import mnnconv
from benchmarks import caffe_weights
from mnnconv.errors import InvalidModelError, UnsupportedError, UsageError
from mnnconv.frontends.caffe import load, supported_ops
from mnnconv.frontends.caffe import oracle as opencv
from mnnconv.frontends.protos import Messages
from mnnconv.frontends.selection import Selection
from tests.support import assert_close, check_file, check_model, randn
from tests.support.caffe import check, layer, write

X = randn(1, 3, 4, 4)
CONV = layer("Convolution", "convolution_param { num_output: 2 kernel_size: 3 }", tops="conv")
NET = (
    CONV
    + layer("ReLU", "", "conv", "conv", name="relu")
    + layer("InnerProduct", "inner_product_param { num_output: 5 }", "conv", "fc")
    + layer("Softmax", "", "fc", "prob")
)


@pytest.fixture
def model(tmp_path):
    return write(tmp_path, NET, {"x": X})[0]


def edit(model, old, new):
    path = model.with_suffix(".prototxt")
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


def test_v1_layers_and_old_blob_dims(tmp_path):
    old = Messages("""
    message Net { repeated Layer layers = 2; }
    message Layer { string name = 4; int32 type = 5; repeated Blob blobs = 6; }
    message Blob { int32 num = 1; int32 channels = 2; int32 height = 3; int32 width = 4; repeated float data = 5; }
    """)["Net"]()
    for name, kind, shapes in [("conv", 4, [(2, 3, 3, 3), (1, 1, 1, 2)]), ("fc", 14, [(1, 1, 5, 8), (1, 1, 1, 5)])]:
        blobs = [dict(zip(["num", "channels", "height", "width"], s, strict=True), data=randn(*s).flat) for s in shapes]
        old.layers.add(name=name, type=kind, blobs=blobs)
    model = tmp_path / "old.caffemodel"
    model.write_bytes(old.SerializeToString())
    model.with_suffix(".prototxt").write_text("""
    input: "x" input_dim: 1 input_dim: 3 input_dim: 4 input_dim: 4
    layers { name: "conv" type: CONVOLUTION bottom: "x" top: "conv" blobs_lr: 1 weight_decay: 1 param: "w"
             convolution_param { num_output: 2 kernel_size: 3 } }
    layers { name: "tanh" type: TANH bottom: "conv" top: "conv" }
    layers { name: "fc" type: INNER_PRODUCT bottom: "conv" top: "fc" inner_product_param { num_output: 5 } }
    """)
    w = randn(2, 3, 3, 3)
    conv = np.einsum("chwij,ocij->ohw", np.lib.stride_tricks.sliding_window_view(X[0], (3, 3), (1, 2)), w)
    fc = np.tanh(conv + randn(1, 1, 1, 2).reshape(2, 1, 1)).reshape(1, 8) @ randn(1, 1, 5, 8)[0, 0].T
    expected = {"fc": fc + randn(1, 1, 1, 5)[0, 0]}
    check_model(model, {"x": X}, expected)
    assert_close(opencv.run(model, {"x": X}, ["fc"], Selection())["fc"], expected["fc"])


@pytest.mark.parametrize("numbers", [b"\x2d" + np.float32(3).tobytes(), b"\x42\x08" + np.float64(3).tobytes()])
def test_unpacked_floats_and_doubles(tmp_path, numbers):
    raw = Messages("message Net { repeated Layer layer = 100; } message Layer { string name = 1; bytes blob = 7; }")
    model, _ = write(tmp_path, layer("Scale", "scale_param { num_axes: 0 }"), {"x": X})
    model.write_bytes(raw["Net"](layer=[{"name": "y", "blob": numbers}]).SerializeToString())
    check_model(model, {"x": X}, {"y": 3 * X})


def test_every_spelling_of_the_text_format(tmp_path):
    text = """layer: < name: 'y'; type: "Po" "wer", bottom: ['x'] top: "y" # a comment }
              power_param: { scale: 2.f shift: -1e0 power: 1 } >"""
    check(tmp_path, text, (2, 3), lambda x: 2 * x - 1)


def test_weights_are_found_by_shared_names_and_by_order(tmp_path):
    text = layer("Scale", 'param { name: "w" }', tops="a", name="twin") + layer("Scale", "", "a", "b", name="twin")
    text += layer("Scale", 'param { name: "w" }', "b")
    model, _ = write(tmp_path, text, {"x": X}, {"twin": [np.full(3, 2)]})
    first = model.read_bytes()
    caffe_weights.save({"twin": [np.full(3, 5)]}, model)
    model.write_bytes(first + model.read_bytes())
    check_model(model, {"x": X}, {"y": 20 * X})


def test_a_train_prototxt_gives_its_test_phase(model, caplog):
    expected = opencv.run(model, {"x": X}, ["fc"], Selection())
    data = 'data_param {{ source: "db" batch_size: 64 }} transform_param {{ {} }} include {{ phase: {} }}'
    model.with_suffix(".prototxt").write_text(
        layer("Data", data.format("crop_size: 9", "TRAIN"), "", "x label")
        + layer("Data", data.format("crop_size: 4 mean_value: 128 scale: 0.5", "TEST"), "", "x label")
        + layer("Noise", "exclude { phase: TEST }", "x", "x", name="noise")
        + layer("Flatten", "", "label", "truth")
        + NET.rpartition("layer")[0]
        + layer("Accuracy", "accuracy_param { top_k: 2 }", "fc truth", "accuracy")
        + layer("SoftmaxWithLoss", "loss_weight: 1", "fc truth", "loss")
    )
    assert [(x.name, x.shape) for x in load(model, Selection()).inputs] == [("x", (1, 3, 4, 4))]
    assert load(model, Selection(batch=2)).inputs[0].shape == (2, 3, 4, 4)
    assert "subtract the mean [128.0], then multiply by 0.5" in caplog.text
    assert "'accuracy', 'loss' are left out" in caplog.text
    check_model(model, {"x": X}, expected)
    assert_close(opencv.run(model, {"x": X}, ["fc"], Selection())["fc"], expected["fc"])


def test_stages_and_levels_choose_layers(tmp_path):
    rules = [
        'include { stage: "a" }',
        'include { not_stage: "a" }',
        "include { min_level: 2 }",
        "exclude { max_level: 0 }",
    ]
    text = "".join(layer("ReLU", rule, tops=f"y{i}") for i, rule in enumerate(rules))
    model, _ = write(tmp_path, 'state { stage: "a" level: 1 }' + text, {"x": X})
    assert list(load(model, Selection()).outputs) == ["y0", "y3"]


def test_a_blobs_name_means_its_last_contents(model):
    expected = opencv.run(model, {"x": X}, ["conv", "relu", "fc"], Selection())
    assert expected["conv"].min() == 0
    check_model(model, {"x": X}, expected, outputs=list(expected))


def test_an_input_changed_in_place_keeps_its_name(tmp_path):
    check(tmp_path, layer("AbsVal", "", "x", "x", name="y"), (2, 3), abs)


@pytest.mark.parametrize("shapes", [{}, {"conv": (3, 2, 2, 2)}])
def test_cutting_at_an_inner_blob(tmp_path, shapes):
    model, weights = write(tmp_path, NET, {"x": X})
    inputs = {"conv": randn(*shapes.get("conv", (1, 2, 2, 2)))}
    expected = {"fc": inputs["conv"].reshape(-1, 8) @ weights["fc"][0].T + weights["fc"][1]}
    mnnconv.convert(model, tmp_path / "net.mnn", inputs=["conv"], outputs=["fc"], shapes=shapes)
    check_file(tmp_path / "net.mnn", inputs, expected)
    assert_close(opencv.run(model, inputs, ["fc", "absent"], Selection())["fc"], expected["fc"])


def test_cutting_passes_by_an_unsupported_layer(model):
    edit(model, '"Softmax"', '"Novel"')
    assert list(load(model, Selection(outputs=["fc"])).outputs) == ["fc"]


def test_dynamic_sizes(tmp_path):
    text = CONV + layer("Pooling", "pooling_param { kernel_size: 2 stride: 2 }", "conv", "pool")
    model, _ = write(tmp_path, text + layer("Flatten", "", "pool"), {"x": X})
    inputs = [{"x": randn(*shape)} for shape in [(1, 3, 7, 8), (2, 3, 10, 5)]]
    expected = [opencv.run(model, feeds, ["y"], Selection()) for feeds in inputs]
    check_model(model, inputs, expected, shapes={"x": (None, 3, None, None)})


@pytest.mark.parametrize(
    ("selection", "message"),
    [
        (Selection(outputs=["porb"]), "did you mean 'prob'"),
        (Selection(inputs=["fc"], outputs=["conv"]), "do not depend on the input 'fc'"),
        (Selection(shapes={"fc": (1, 5)}), "a shape was given for 'fc'"),
        (Selection(shapes={"x": (1, 5)}), r"cannot be \[1,5\]"),
    ],
)
def test_a_wrong_selection(model, selection, message):
    with pytest.raises(UsageError, match=message):
        load(model, selection)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("num_output: 2", "num_output: 4", r"'conv'.*\[4,3,3,3\], but net.caffemodel has \[2,3,3,3\]"),
        ("kernel_size: 3", "kernel_h: 1 kernel_w: 9", r"'conv'.*\[2,3,1,9\]"),
        ("[1, 3, 4, 4]", "[1, 3, 5, 5]", r"'fc'.*\[5,18\]"),
        ("num_output: 5", "num_output: 5 bias_term: false", "'fc'.*uses 1 of its blobs"),
        ('name: "fc"', 'name: "fc2"', "'fc2'.*has no weights for it"),
        ("num_output: 2", "num_output: two", "'conv'.*num_output must be of type int"),
        ("num_output: 2", "num_output: 2 num_output: 2", "'conv'.*given 2 times"),
        ("num_output: 2", "num_output: 2 group: 0", "'conv'.*0 groups"),
        ("kernel_size: 3", "", "'conv'.*no kernel size"),
        ("kernel_size: 3", "kernel_size { }", "must not be a block"),
        ('bottom: "fc"', 'bottom: "fc1"', "'prob' reads 'fc1'.*did you mean 'fc'"),
        ('top: "prob"', 'top: "prob" top: "more"', "2 tops for 1"),
        ('type: "Softmax"', "", "'prob' has no type"),
        ("kernel_size: 3 }", "kernel_size: 3", r'net.prototxt .*line \d+: Expected "}"'),
        ("kernel_size: 3", "kernel_size:", "line 2: Expected a value"),
    ],
)
def test_a_wrong_prototxt_names_the_place(model, old, new, message):
    edit(model, old, new)
    with pytest.raises(InvalidModelError, match=message):
        load(model, Selection())


def test_all_that_is_unsupported_is_listed_at_once(model):
    edit(model, '"ReLU"', '"Novel"')
    edit(model, "num_output: 2", "num_output: 2 bits: 4")
    edit(model, '"Softmax"', '"Softmax" quantization_param { bits: 8 }')
    with pytest.raises(UnsupportedError) as raised:
        load(model, Selection())
    assert [(p.node, p.reason) for p in raised.value.problems] == [
        ("conv", "Convolution: attribute 'bits' is not supported"),
        ("relu", "op Novel is not supported"),
        ("prob", "Softmax: attribute 'quantization_param' is not supported"),
    ]


@pytest.mark.parametrize(
    ("kind", "parameters", "message"),
    [
        ("Pooling", "pooling_param { kernel_size: 1 stride: 2 }", "wholly outside"),
        ("Pooling", "pooling_param { kernel_size: 2 pool: MEDIAN }", "'MEDIAN'"),
        ("Reshape", "reshape_param { shape { dims: 1 } }", "'dims' of shape"),
    ],
)
def test_what_has_no_faithful_answer_is_refused(tmp_path, kind, parameters, message):
    model, _ = write(tmp_path, layer(kind, parameters), {"x": X}, {"y": []})
    with pytest.raises(UnsupportedError, match=message):
        load(model, Selection())


def test_a_block_that_caffe_would_not_read_is_pointed_out(tmp_path, caplog):
    check(tmp_path, layer("AbsVal", "power_param { scale: 2 }"), (2, 3), abs)
    assert "does not read power_param" in caplog.text


def test_weights_cut_short(model):
    model.write_bytes(model.read_bytes()[:-20])
    with pytest.raises(InvalidModelError, match="cut short"):
        load(model, Selection())


def test_either_file_finds_the_other(model):
    folder = model.parent
    (folder / "solver.prototxt").write_text('net: "train.prototxt"')
    (folder / "other_deploy.prototxt").write_text('input: "x"' + CONV.replace('"conv"', '"other"'))
    (folder / "train.prototxt").write_text('input: "x"' + CONV)
    deploy = model.with_suffix(".prototxt").rename(folder / "deploy.prototxt")
    assert list(load(model, Selection()).outputs) == list(load(deploy, Selection()).outputs) == ["prob"]
    assert list(load(model, Selection(prototxt=folder / "train.prototxt")).outputs) == ["conv"]
    with pytest.raises(InvalidModelError, match="it is a solver"):
        load(folder / "solver.prototxt", Selection())


def test_a_choice_of_partners_is_left_to_the_user(model):
    prototxt = model.with_suffix(".prototxt").rename(model.with_name("a.prototxt"))
    model.with_name("b.prototxt").write_text(prototxt.read_text())
    with pytest.raises(UsageError, match=r"a\.prototxt or b\.prototxt"):
        load(model, Selection())
    model.with_name("more.caffemodel").write_bytes(model.read_bytes())
    with pytest.raises(UsageError, match=r"more\.caffemodel or net\.caffemodel"):
        load(prototxt, Selection())


def test_a_missing_partner(model):
    alone = model.parent / "apart" / "net.caffemodel"
    alone.parent.mkdir()
    model.rename(alone)
    with pytest.raises(UsageError, match="--prototxt"):
        load(alone, Selection())
    with pytest.raises(InvalidModelError, match=r"'conv'.*no \.caffemodel"):
        load(model.with_suffix(".prototxt"), Selection())


def test_the_list_of_layers():
    assert {"Convolution", "DetectionOutput", "LSTM", "ShuffleChannel"} < set(supported_ops())
    assert len(supported_ops()) >= 58
