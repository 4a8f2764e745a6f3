from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from mnnconv import Session, bench, convert
from mnnconv.benchmark.streams import shape_stream
from tests.support import randn
from tests.support.commands import mnnconv, save_onnx

SMALL = ["--inputShape", "image:1,3,8,8"]


@pytest.fixture
def quotient():
    text = "net (float[4] a, float[4] b) => (float[4] y) { y = Div(a, b) }"
    return convert(save_onnx(Path("net.onnx"), text, rename={"y": "out/y:0"}), "net.mnn").path


@pytest.mark.parametrize("command", ["run", "bench", "inspect"])
def test_a_source_model_is_sent_to_convert(source, command):
    assert mnnconv(command, source).failed(3, "mnnconv convert")


def test_run_saves_and_ranks(quotient):
    np.save("a.npy", [1.0, 8.0, 4.0, -2.0])
    ran = mnnconv("run", quotient, "-i", "a=a.npy", "--range", "b:2", "-o", "out.npz", "--top", "2", "--json")
    assert (ran.code, ran.err) == (0, "")
    assert ran.json["outputs"][0]["top"] == [{"index": 1, "value": 4}, {"index": 2, "value": 2}]
    assert np.load("out.npz")["out/y:0"].tolist() == ran.json["outputs"][0]["values"] == [0.5, 4, 2, -1]
    assert "0.5 4 2 -1" in mnnconv("run", quotient, "-i", "a=a.npy", "--range", "b:2", "-o", "out.npy").out
    assert np.load("out.npy").tolist() == [0.5, 4, 2, -1]


def test_run_gives_valid_json_for_infinities(quotient):
    np.savez("inputs.npz", a=[1.0, 0, -1, 2], b=[0.0, 0, 0, 1])
    assert mnnconv("run", quotient, "-i", "inputs.npz", "--json").json["outputs"][0]["values"] == [
        "inf",
        "nan",
        "-inf",
        2,
    ]


def test_run_says_when_inputs_are_random_or_wrong(model):
    assert "random" in mnnconv("run", model).err
    np.save("image.npy", randn(1, 8, 8, 3))
    assert mnnconv("run", model, "-i", "image.npy").failed(2, "transpose")
    assert mnnconv("run", model, "--range", "0,1", "-o", "out.npy").failed(2, "name an .npz file")


@pytest.fixture
def colours():
    """It gives the mean of each channel of a photograph."""
    Image.new("RGB", (20, 10), (10, 210, 110)).save("photo.png")
    text = "net (float[1,3,4,4] x) => (float[1,3,1,1] y) { y = GlobalAveragePool(x) }"
    return convert(save_onnx(Path("net.onnx"), text), "net.mnn").path


def test_run_names_the_classes_of_an_image(colours):
    Path("labels.txt").write_text("red\r\ngrün\r\nblue\r\n\r\n", "utf-16")
    flags = ["--image", "photo.png", "--mean", "10", "--std", "100", "--labels", "labels.txt"]
    assert mnnconv("run", colours, *flags, "--top", "2", "--json").json["outputs"][0]["top"] == [
        {"index": 1, "value": pytest.approx(2), "label": "grün"},
        {"index": 2, "value": pytest.approx(1), "label": "blue"},
    ]
    ranking = mnnconv("run", colours, *flags, "--format", "bgr").out.splitlines()[-3:]
    assert [line.split()[-1] for line in ranking] == ["grün", "red", "blue"]


def test_labels_and_preprocessing_must_fit(colours):
    Path("labels.txt").write_text("green\nblue\n")
    ran = mnnconv("run", colours, "--image", "photo.png", "--std", "2", "--labels", "labels.txt")
    assert ran.failed(2, "2 labels", "3 scores", "background")
    for command in ["run", colours], ["bench", colours], ["inspect", colours], ["convert", "net.onnx"]:
        assert mnnconv(*command, "--mean", "127.5").failed(2, "only to an --image")


def test_run_classifies_a_photograph(shared):
    path = convert(shared / "images/classifier/mobilenet_v1_0.25_224.tflite", "net.mnn").path
    photo = shared / "images/calibration/950_n07747607.jpg"
    ran = mnnconv("run", path, "--image", photo, "--mean", "127.5", "--std", "127.5", "--top", "5", "--json")
    assert 950 + 1 in [item["index"] for item in ran.json["outputs"][0]["top"]]


def test_bench(model):
    result = mnnconv("bench", model, *SMALL, "--runs", "7", "--threads", "2", "--profile", "--json").json
    assert (result["runs"], result["threads"], result["passed"]) == (7, 2, True)
    assert 0 < result["min_ms"] <= result["median_ms"] <= result["p90_ms"] <= result["p99_ms"]
    assert result["runs_per_second"] == pytest.approx(1000 / result["mean_ms"])
    assert result["load_ms"] > 0
    assert result["peak_memory_bytes"] > 1e7
    assert max(step["flops"] for step in result["profile"]) >= 2 * 4 * 8 * 8 * 27


def test_bench_shows_a_table_and_holds_gates(model):
    ran = mnnconv("bench", model, *SMALL, "-n", "3", "--profile", "--max-latency", "0.001us", "--max-size", "1GB")
    assert ran.code == 1
    for words in "GFLOP/s", "runs per second", "peak memory", "Passed: the size", "FAILED: the median latency":
        assert words in ran.out


def test_bench_repeats_no_shape_of_a_range_while_it_can(model, monkeypatch):
    seen, run = [], Session.run
    monkeypatch.setattr(Session, "run", lambda self, feeds: seen.append(feeds["image"].shape) or run(self, feeds))
    result = mnnconv("bench", model, "--inputShape", "image:1,3,8-10,8-16/4", "-n", "8", "--json").json
    assert sorted(seen[:9]) == [(1, 3, height, width) for height in (8, 9, 10) for width in (8, 12, 16)]
    assert seen[9:] == seen[:3]
    assert (result["runs"], result["ranges"]) == (8, {"image": "[1,3,8-10,8-16/4]"})
    assert result["inputs"][0]["shape"] == list(seen[0])
    assert bench(model, input_shape={"image": (1, 3, range(8, 11), 8)}, runs=2).ranges == {
        "image": (1, 3, range(8, 11), 8)
    }


def test_ranges_of_different_inputs_move_in_step():
    stream = shape_stream({"past": (1, range(4, 30)), "mask": (1, range(5, 31)), "other": (range(1, 3), None)})
    drawn = [next(stream) for _ in range(52)]
    assert all(shapes["mask"][1] == shapes["past"][1] + 1 for shapes in drawn)
    assert len({(shapes["past"], shapes["other"]) for shapes in drawn}) == 52


@pytest.mark.parametrize(
    ("command", "sizes", "words"),
    [
        ("bench", "1,3,9-8,8", "'9-8' is not a range"),
        ("bench", "1,3,8-9/0,8", "is not a range"),
        ("bench", "1,3,8-,8", "not a list of sizes"),
        ("bench", "1,3-4,8,8", "cannot be"),
        ("run", "1,3,8-9,8", "not a list of sizes"),
    ],
)
def test_ranges_that_cannot_be_used(model, command, sizes, words):
    assert mnnconv(command, model, "--inputShape", f"image:{sizes}", "-q").failed(2, words)


def test_inspect(model):
    result = mnnconv("inspect", model, "--json").json
    assert result["inputs"] == [{"name": "image", "dtype": "float32", "shape": [None, 3, None, None], "format": "NCHW"}]
    assert (result["source"], result["api"], result["flops"]) == ("ONNX", "session", None)
    assert 4 * 27 + 4 + 20 <= result["parameters"] <= 4 * 27 + 4 + 20 + 5  # the dense layer may gain a bias
    result = mnnconv("inspect", model, *SMALL, "--json").json
    assert result["outputs"][1]["shape"] == [1, 4, 8, 8]
    assert result["ops"][0]["flops"] == 2 * 4 * 8 * 8 * 27
    assert "Session or Module" in mnnconv("inspect", model).out
    assert "[1,4,8,8]" in mnnconv("inspect", model, "--ops", *SMALL).out
