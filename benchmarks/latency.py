"""Latency beside onnxruntime, OpenVINO, LiteRT, ncnn and stock MNN, after checking that all agree."""

import argparse
import json
import math
import statistics
import tempfile
from importlib.metadata import version
from pathlib import Path

import mnnconv
from benchmarks import engines, floor, networks, peer_files
from benchmarks.race import header, machine, race, row
from mnnconv.runtime.cpu import half_format

HEADLINE = ("mobilenet_v1", "mobilenet_v2", "resnet50", "bert_base", "mobilebert")
OTHERS = ("efficientnet_b0", "shufflenet_v2", "inception_v1", "unet")
# The peers and their packages.
PEERS = {
    "onnxruntime": "onnxruntime",
    "OpenVINO": "openvino",
    "LiteRT": "ai-edge-litert",
    "ncnn": "ncnn",
    "stock MNN": "MNN",
}
OPENVINO_TYPES = {"bfloat16": "bf16", "float16": "f16"}


def converted(name, folder):
    file = folder / f"{name}.mnn"
    if not file.exists():
        mnnconv.convert(networks.path(name), file)
    return file


def contenders(name, threads, folder, options):
    """Our file in stock, and a forced instruction set, race on one thread only."""
    source, file = networks.path(name), converted(name, folder)
    chosen = {"onnxruntime": (engines.onnxruntime, source, threads), "OpenVINO": (engines.openvino, source, threads)}
    if not options.no_mobile:
        chosen["LiteRT"] = (engines.litert, peer_files.tflite(name), threads)
        chosen["ncnn"] = (engines.ncnn, peer_files.ncnn(name), threads)
    if not options.no_stock:
        theirs = folder / f"{name}.stock.mnn"
        if not theirs.exists():
            engines.convert_with_stock(source, theirs)
        chosen["stock MNN"] = (engines.stock, theirs, threads)
    if not options.no_stock and threads == 1:
        chosen["our file in stock"] = (engines.stock, file, threads)
    chosen["mnnconv"] = (engines.ours, file, threads)
    if options.isa and threads == 1:
        chosen[f"mnnconv, {options.isa}"] = (engines.ours, file, threads, options.isa)
    return chosen


def lead(times):
    """Our speed over that of the fastest peer."""
    return min(times[peer] for peer in PEERS if peer in times) / times["mnnconv"]


def compare_floats(names, threads, folder, options):
    table = {}
    for name in names:
        # Stock's own conversion may be wrong, as it is for BERT-base, and ncnn's MobileBERT is.
        excused = ["stock MNN", "ncnn"] if name == "mobilebert" else ["stock MNN"]
        racing = contenders(name, threads, folder, options)
        times = table[name] = race(racing, networks.inputs(name), seconds=options.seconds, excused=excused)
        if len(table) == 1:
            header("network", *times, "speed over the fastest peer")
        row(name, *times.values(), lead(times))
    print(f"\nGeometric mean: {statistics.geometric_mean(map(lead, table.values())):.2f}")
    return table


def compare_halves(names, threads, folder, options):
    """Beside OpenVINO in the same format. Errors are relative L2, against onnxruntime in float32."""
    ratios, theirs = [], OPENVINO_TYPES[half_format()]
    header("network", "onnxruntime, float32", "OpenVINO", "mnnconv", "speed", "OpenVINO's error", "our error", "ratio")
    for name in names:
        racing = {
            "onnxruntime": (engines.onnxruntime, networks.path(name), threads),
            "OpenVINO": (engines.openvino, networks.path(name), threads, theirs),
            "mnnconv": (engines.ours, converted(name, folder), threads, None, "cpu", "half"),
        }
        errors = {}
        times = race(racing, networks.inputs(name), seconds=options.seconds, tolerance=math.inf, errors=errors)
        speed, error = times["OpenVINO"] / times["mnnconv"], errors["mnnconv"] / errors["OpenVINO"]
        ratios.append((speed, error))
        row(name, *times.values(), speed, *(f"{value:.1e}" for value in errors.values()), error)
    speed, error = map(statistics.geometric_mean, zip(*ratios, strict=True))
    print(f"\nGeometric means over OpenVINO: speed {speed:.2f}, error {error:.2f}")


def save(path, times, folder):
    raced = {engine for table in times.values() for medians in table.values() for engine in medians}
    names = {name for table in times.values() for name in table}
    facts = {
        "machine": machine(),
        "peak": floor.peak_gflops(),
        "versions": {peer: version(package) for peer, package in PEERS.items() if peer in raced},
        "flops": {name: floor.product_flops(converted(name, folder), networks.inputs(name)) for name in names},
    }
    path.write_text(json.dumps({**facts, "times": times}, indent=1))


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=HEADLINE, help=f"of {', '.join(networks.NAMES)}; or: others")
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    parser.add_argument("--seconds", type=float, default=2.0, help="timed, for each engine and network")
    parser.add_argument("--isa", help="also run with this instruction set forced, such as avx2")
    parser.add_argument("--precision", choices=["float", "half"], default="float", help="half races OpenVINO alone")
    parser.add_argument("--files", type=Path, help="keep the converted files in this folder, and use those in it")
    parser.add_argument("--no-stock", action="store_true")
    parser.add_argument("--no-mobile", action="store_true", help="leave out LiteRT and ncnn")
    parser.add_argument("--json", type=Path, help="save the medians here, with what `benchmarks.publish` needs")
    options = parser.parse_args(arguments)
    names = [name for asked in options.networks for name in (OTHERS if asked == "others" else [asked])]
    half = options.precision == "half"
    if half and (options.json or options.isa):
        parser.error("--json and --isa are for float precision")
    if half and not half_format():
        parser.error("this processor has no half precision")
    with tempfile.TemporaryDirectory() as temporary:
        folder, times = options.files or Path(temporary), {}
        for threads in options.threads:
            print(f"\nMedian ms, {half_format() if half else 'float32'}, batch 1, {threads} thread(s), {machine()}\n")
            times[threads] = (compare_halves if half else compare_floats)(names, threads, folder, options)
        if options.json:
            save(options.json, times, folder)


if __name__ == "__main__":
    main()
