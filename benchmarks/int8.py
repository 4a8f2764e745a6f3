"""Int8 latency beside our float path, onnxruntime and OpenVINO, after checking that each is near the float result.

The peers run a QDQ model from onnxruntime's quantizer, in the form that both run fastest: uint8 activations, and int8
weights with a scale for each channel. We run that same model, and the file that our own quantizer makes.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np

import mnnconv
from benchmarks import engines, networks
from benchmarks.race import header, race, row

HEADLINE = ("mobilenet_v1", "mobilenet_v2", "resnet50")
COLUMNS = ("onnxruntime", "OpenVINO", "mnnconv", "Speed over the faster peer", "Own file", "Its speed over float")
SAMPLES = 10
TOLERANCE = 0.25  # relative L2 from float; networks with random weights amplify rounding


def samples(name):
    return [networks.inputs(name, seed=seed) for seed in range(1, 1 + SAMPLES)]


def quantize_for_peers(name, target):
    from onnxruntime import quantization

    class Reader(quantization.CalibrationDataReader):
        remaining = iter(samples(name))

        def get_next(self):
            return next(self.remaining, None)

    unsigned = quantization.QuantType.QUInt8
    quantization.quant_pre_process(networks.path(name), target, skip_symbolic_shape=True)
    quantization.quantize_static(target, target, Reader(), per_channel=True, activation_type=unsigned)


def quantize(name, target):
    with tempfile.TemporaryDirectory() as folder:
        for i, sample in enumerate(samples(name)):
            np.savez(Path(folder) / f"{i}.npz", **sample)
        mnnconv.quantize_model(networks.path(name), target, data=folder, scheme="static")


def files(name, folder):
    """The float file, the QDQ model, its conversion, and our quantizer's file."""
    makers = {
        "float.mnn": lambda target: mnnconv.convert(networks.path(name), target),
        "qdq.onnx": lambda target: quantize_for_peers(name, target),
        "qdq.mnn": lambda target: mnnconv.convert(target.with_suffix(".onnx"), target),
        "int8.mnn": lambda target: quantize(name, target),
    }
    for suffix, make in makers.items():
        if not (target := folder / f"{name}_{suffix}").exists():
            make(target)
        yield target


def contenders(name, threads, folder, isas):
    exact, qdq, converted, own = files(name, folder)
    return {
        "mnnconv, float": (engines.ours, exact, threads),
        "onnxruntime": (engines.onnxruntime, qdq, threads),
        "OpenVINO": (engines.openvino, qdq, threads),
        "mnnconv": (engines.ours, converted, threads),
        "mnnconv, own file": (engines.ours, own, threads),
        **{f"mnnconv, {isa}": (engines.ours, converted, threads, isa) for isa in isas},
    }


def compare(names, threads, folder, options):
    for name in names:
        racing = contenders(name, threads, folder, options.isa)
        times = race(racing, networks.inputs(name), seconds=options.seconds, tolerance=TOLERANCE)
        ours, own, peers = times["mnnconv"], times["mnnconv, own file"], (times["onnxruntime"], times["OpenVINO"])
        if options.isa:
            row(networks.TITLES[name], threads, *(times[f"mnnconv, {isa}"] / ours for isa in options.isa))
        else:
            row(networks.TITLES[name], threads, *peers, ours, min(peers) / ours, own, times["mnnconv, float"] / own)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=HEADLINE, help=f"of {', '.join(networks.NAMES)}")
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    parser.add_argument("--seconds", type=float, default=2.0, help="timed, for each engine and network")
    parser.add_argument("--isa", nargs="+", default=[], help="give the time with each of these sets, over the fastest")
    parser.add_argument("--keep", type=Path, help="keep the models in this folder, and use those that are there")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        header("Network", "Threads", *([f"`{isa}`" for isa in options.isa] or COLUMNS))
        for threads in options.threads:
            compare(options.networks, threads, folder, options)


if __name__ == "__main__":
    main()
