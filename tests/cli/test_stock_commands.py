import json
import re
from pathlib import Path

import pytest

from mnnconv import Session, schema
from mnnconv.cli.commands.convert import mnnconvert as command
from mnnconv.cli.stock_flags import StockFlags
from mnnconv.frontends import onnx as onnx_frontend
from mnnconv.frontends.selection import Selection
from mnnconv.verification import sources
from tests.support import assert_close, randn, stock
from tests.support.commands import mnnconv, mnnconvert, save_dense, save_onnx, save_testdir

CONVERT = ["-f", "ONNX", "--modelFile", "net.onnx", "--MNNModel", "net.mnn"]
ENCODINGS = [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
IMAGE = {"image": randn(1, 3, 6, 4)}
DOCS = Path(__file__).parents[2] / "docs"


@pytest.fixture
def answer(source):
    return sources.run("ONNX", source, IMAGE, ["scores", "features"], Selection())


def test_every_flag_of_stock_is_known_and_documented():
    flags = set(re.findall(r"(?m)^ {2}(?:-\w,| {3}) (--\w+)", stock().tool("mnnconvert", ["--help"])))
    assert len(flags) > 35
    assert flags - {name for param in command.params for name in param.opts} == {"--help"}
    assert flags <= set(re.findall(r"`(--\w+)", (DOCS / "mnnconvert.md").read_text()))


@pytest.mark.parametrize(
    "arguments",
    [
        "--framework onnx --modelFile net.onnx --MNNFile out.mnn",
        "--framework=ONNX --modelFile=net.onnx --MNNModel=out.mnn",
        "-fONNX --modelFile net.onnx --MNNModel out.mnn --keepInputFormat True --saveExternalData=0",
        "--keepInputFormat --modelFile net.onnx --MNNModel out.mnn --forTraining false --fp16=0",
        "--keepInputFormat net.onnx -o out.mnn --optimizeLevel 2 --targetVersion 3.6 --convertMatmulToConv 1",
    ],
)
def test_spellings(model, arguments):
    ran = mnnconvert(*arguments.split())
    assert (ran.code, ran.err) == (0, "")
    assert ran.out.endswith("Converted Success!\n")
    assert Path("out.mnn").read_bytes() == model.read_bytes()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--modelfile x", "did you mean --modelFile?"),
        ("--optimize_level 1", "did you mean --optimizeLevel?"),
        ("-framework ONNX", "did you mean --framework?"),
        ("--zzz", "--help lists them"),
        ("--saveExternalData=maybe", "takes true or false"),
        ("--bizCode --info", "--bizCode needs a value"),
        ("--saveStaticModel", "'image' is [?,3,?,?]"),
    ],
)
def test_wrong_flags(source, flags, words):
    assert mnnconvert(*CONVERT, *flags.split()).failed(2, words)
    assert not Path("net.mnn").exists()


@pytest.mark.parametrize("option", StockFlags.declared.values(), ids=StockFlags.declared)
def test_a_flag_with_no_use_is_never_silent(model, option):
    (flag,) = option.flags
    values = {"--convertMatmulToConv": "0", "--weightQuantScaleBit": "16"}
    ran = mnnconvert(*CONVERT[:-1], "out.mnn", flag, values.get(flag, "1"))
    if flag in ("--customOpLibs", "--forTraining"):
        assert ran.failed(4, flag, option.help)
    else:
        assert ran.err == f"note: {flag} changes nothing: {option.help}\n"
        assert Path("out.mnn").read_bytes() == model.read_bytes()


@pytest.mark.parametrize("code", ['{"mean": [0.5, 1], "名": "a=b"}', "--not-a-flag", "true"])
def test_the_biz_code_is_verbatim_and_survives_a_rewrite(source, code):
    assert mnnconvert(*CONVERT, "--bizCode", code).code == 0
    assert mnnconvert("-f", "MNN", "--modelFile", "net.mnn", "--MNNModel", "net.mnn").code == 0
    assert schema.read("net.mnn").biz_code == code


@pytest.mark.parametrize("name", ["lpr_cls_fp16_v220.mnn", "ultraface_slim_int8_2019.mnn"])
def test_a_new_label_leaves_the_ops_and_weights_as_they_are(shared, name):
    original = shared / "models" / "mnn" / name
    ran = mnnconvert("-f", "MNN", "--modelFile", original, "--MNNModel", "net.mnn", "--bizCode", "new", "--info")
    assert "Model bizCode: new" in ran.out
    before, after = schema.load(original), schema.load("net.mnn")
    before.bizCode = "new"
    assert schema.encode(before) == schema.encode(after)


def test_as_in_stock_the_output_must_be_named(source):
    assert mnnconvert(*CONVERT[:4]).failed(2, "--MNNModel")


def test_dump_pass_shows_what_changed(source):
    assert re.search(r"\d+ -> \d+ nodes", mnnconvert(*CONVERT, "--dumpPass").err)
    assert mnnconvert(*CONVERT).err == ""


def test_flags_apply_to_json_too(model):
    mnnconvert("--modelFile", model, "--JsonFile", "net.json")
    ran = mnnconvert(
        "-f", "JSON", "--modelFile", "net.json", "-o", "new.mnn", "--bizCode", "new", "--batch", 2, "--json"
    )
    assert (ran.json["framework"], ran.json["inputs"][0]["shape"][0]) == ("JSON", 2)
    assert schema.read("new.mnn").biz_code == "new"


def test_the_auth_code_is_stored(source):
    assert mnnconvert(*CONVERT, "--authCode", "key").code == 0
    assert schema.load("net.mnn").extraInfo.name == "key"


def test_level_zero_leaves_the_activation_apart(source):
    for level, separate in (0, True), (1, False):
        mnnconvert(*CONVERT, "--optimizeLevel", level)
        assert any(op.type == "ReLU" for op in schema.load("net.mnn").oplists) == separate


def test_preferring_size_stores_a_shared_weight_once():
    text = "net (float[1,64] x) => (float[1,64] y) { a = MatMul(x, w)\n b = Tanh(a)\n y = MatMul(b, w) }"
    save_onnx(Path("net.onnx"), text, w=randn(64, 64) / 8)
    sizes = [mnnconvert(*CONVERT, "--optimizePrefer", n, "--verify", "--json").json["size_bytes"] for n in (1, 2)]
    assert [size // (64 * 64 * 4) for size in sizes] == [1, 2]


def test_a_batch_that_the_model_fixes_gets_a_note():
    save_onnx(Path("net.onnx"), "net (float[2,3] x) => (float[2,3] y) { y = Relu(x) }")
    assert "batch size 4 is not used" in mnnconvert(*CONVERT, "--batch", 4).err
    assert Session("net.mnn").inputs["x"].shape == (2, 3)


@pytest.mark.parametrize(("encoding", "newline"), ENCODINGS)
def test_input_config_file(source, encoding, newline):
    text = "input_size = 1 # one\ninput_names = image\ninput_dims = 1x3x8x6\n"
    Path("config.txt").write_text(text, encoding, newline=newline)
    assert mnnconvert(*CONVERT, "--saveStaticModel", "--inputConfigFile", "config.txt").code == 0
    assert Session("net.mnn").inputs["image"].shape == (1, 3, 8, 6)


def test_info_is_what_stock_prints(source):
    mnnconvert(*CONVERT, "--inputShape", "image:-1,3,8,6", "--outputName", "scores")
    arguments = ["-f", "MNN", "--modelFile", "net.mnn", "--info"]
    theirs = stock().tool("mnnconvert", arguments)
    assert mnnconvert(*arguments).out.split() == theirs[theirs.index("Model default") :].split()


def test_op_lists_the_registry():
    supported = list(onnx_frontend.supported_ops())
    assert mnnconvert("-f", "ONNX", "--OP").out.splitlines() == [*supported, f"Total: {len(supported)}"]
    assert list(mnnconv("convert", "--OP", "--json").json["ops"]) == ["ONNX", "TORCH", "TF", "TFLITE", "CAFFE"]


@pytest.mark.parametrize(("encoding", "newline"), ENCODINGS)
def test_a_testdir_passes(answer, encoding, newline):
    save_testdir(Path("测试 data"), IMAGE, answer, encoding, newline)
    ran = mnnconvert(*CONVERT, "--testdir", "测试 data")
    assert (ran.code, ran.out.splitlines()[-2:]) == (0, ["Converted Success!", "TEST_SUCCESS"])
    assert mnnconv("verify", "net.mnn", "--testdir", "测试 data").code == 0


def test_the_threshold_is_a_share_of_the_largest_value(answer):
    answer["scores"][0, 0] += 0.02 * answer["scores"].max()
    save_testdir(Path("data"), IMAGE, answer)
    ran = mnnconvert(*CONVERT, "--testdir", "data")
    assert (ran.code, ran.out.splitlines()[-1], Path("net.mnn").exists()) == (1, "TESTERROR", False)
    assert mnnconvert(*CONVERT, "--testdir", "data", "--thredhold", "0.03").code == 0


def test_a_testdir_cannot_pass_by_lacking_data(answer):
    save_testdir(Path("data"), IMAGE, answer)
    Path("data/scores.txt").rename("data/0.txt")
    assert mnnconvert(*CONVERT, "--testdir", "data").code == 0
    Path("data/0.txt").write_text("0.2 0.2")
    assert mnnconvert(*CONVERT, "--testdir", "data").code == 1
    Path("data/0.txt").unlink()
    assert mnnconvert(*CONVERT, "--testdir", "data").failed(3, "scores.txt")
    Path("data/image.txt").write_text("1 2 3")
    assert mnnconvert(*CONVERT, "--testdir", "data").failed(3, "3 numbers, which do not fill [1,3,6,4]")
    Path("data/input.json").write_text('{"inputs": [{"name": "image", "shape": [1,3,2,2], "value": 1}], "outputs": 1}')
    assert mnnconvert(*CONVERT, "--testdir", "data").failed(3, "must look like")


@pytest.mark.parametrize(("dump", "load"), [("ours", "stock"), ("stock", "ours"), ("ours", "ours")])
def test_json_round_trips_with_stock(model, answer, dump, load):
    tools = {"ours": lambda *a: mnnconvert(*a), "stock": lambda *a: stock().tool("mnnconvert", a)}
    tools[dump]("-f", "MNN", "--modelFile", model, "--JsonFile", "net.json")
    assert json.loads(Path("net.json").read_text())["outputName"] == ["scores", "features"]
    tools[load]("-f", "JSON", "--modelFile", "net.json", "--MNNModel", "back.mnn")
    for results in Session("back.mnn").run(IMAGE), stock().run("back.mnn", IMAGE):
        assert_close(results["scores"], answer["scores"])


@pytest.mark.parametrize(("encoding", "newline"), ENCODINGS)
def test_json_as_editors_save_it(model, encoding, newline):
    mnnconvert("--modelFile", model, "--JsonFile", "net.json")
    Path("saved.json").write_text(Path("net.json").read_text(), encoding, newline=newline)
    assert mnnconv("convert", "saved.json").code == 0
    assert Path("saved.mnn").read_bytes() == model.read_bytes()


@pytest.mark.parametrize(
    ("flags", "share"),
    [
        ("--fp16 FP16", 0.6),
        ("--weightQuantBits=8 --weightQuantAsymmetric False --weightQuantBlock -1", 0.4),
        ("--weightQuantBits 6 --weightQuantBlock 32 --hqq", 0.4),
    ],
)
def test_compression_shrinks_the_file_and_passes_its_check(flags, share):
    save_dense(Path("net.onnx"))
    whole = mnnconvert(*CONVERT, "--weightQuantBits", 0, "--json").json["size_bytes"]
    result = mnnconvert(*CONVERT, *flags.split(), "--verify", "--stock", "--json").json
    assert result["passed"]
    assert result["compression"]["bytes_after"] == result["size_bytes"] < share * whole


def test_a_severe_loss_is_not_written():
    save_dense(Path("net.onnx"))
    assert mnnconvert(*CONVERT, "--weightQuantBits", 2, "--verify").code == 1
    assert not Path("net.mnn").exists()
