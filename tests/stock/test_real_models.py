"""The real float models on emulated Arm. `--targets=every` adds the slow ones and the second core."""

import itertools

import mnnconv
from mnnconv.frontends.selection import Selection
from mnnconv.metrics.comparison import FLOAT16_REL_L2, FLOAT_REL_L2
from mnnconv.verification import sources
from mnnconv.verification.float16.diagnosis import simulate
from tests.support import assert_close, manifest, manifest_inputs, stock

#: These take seconds under emulation; the others take minutes.
QUICK = {
    "caffe_lpr_finemapping", "caffe_lpr_segmentation", "caffe_mtcnn_pnet", "caffe_mtcnn_rnet", "mnn_lpr_cls_fp16_v220",
    "mnn_lpr_head_v220", "onnx_gtcrn", "onnx_silero_vad", "onnx_yunet_dynamic", "tf_fsrcnn_x2", "tf_kws_ds_cnn",
    "tf_kws_gru", "tf_mnist_lstm_unrolled", "tflite_blazeface_fp16", "tflite_mnist_lstm", "tflite_resnet8_float",
}  # fmt: skip
#: With these inputs float16 itself spoils the outputs, in the way that the simulation names.
SPOILED_BY_FLOAT16 = {"onnx_sinet": "drift", "tf_mtcnn_full": "drift"}
HOURS = 4 * 3600


def pytest_generate_tests(metafunc):
    every = metafunc.config.getoption("--targets") == "every"
    entries = [entry for entry in manifest(quantized=False) if every or entry.id in QUICK or entry.values[0] is None]
    metafunc.parametrize("entry", entries)
    metafunc.parametrize("cores", [("neoverse-n1", "max") if every else ("neoverse-n1",)], ids="+".join)


def test_a_float_model_at_both_precisions(entry, cores, tmp_path, monkeypatch):
    inputs, path = manifest_inputs(entry), tmp_path / "model.mnn"
    outputs = entry.get("outputs", ())
    expected = sources.run(
        entry["framework"], entry["file"], inputs, outputs, Selection(prototxt=entry.get("prototxt"))
    )
    selected = {"inputs": list(inputs)} if entry["framework"] == "TF" else {}
    mnnconv.convert(entry["file"], path, outputs=list(expected), **selected)
    for core, precision in itertools.product(cores, ("high", "low")):
        if precision == "low" and entry["name"] in SPOILED_BY_FLOAT16:
            assert simulate(path, inputs).culprit.cause == SPOILED_BY_FLOAT16[entry["name"]]
            continue
        monkeypatch.setattr(stock(core, precision), "timeout", HOURS)
        results = stock(core, precision).run(path, inputs)
        for name, array in expected.items():
            limit = FLOAT16_REL_L2 if precision == "low" else FLOAT_REL_L2
            assert_close(results[name], array, limit, f"{core}, {precision}: {name}")
