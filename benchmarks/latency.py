"""Float latency beside onnxruntime, OpenVINO, LiteRT, ncnn and stock MNN, after checking that all agree."""

import argparse
import json
import statistics
import tempfile
from importlib.metadata import version
from pathlib import Path

import mnnconv
from benchmarks import engines, floor, networks, peer_files
from benchmarks.race import header, machine, race, row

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


def contenders(name, threads, folder, options):
    source, file = networks.path(name), folder / f"{name}.mnn"
    if not file.exists():
        mnnconv.convert(source, file)
    chosen = {"onnxruntime": (engines.onnxruntime, source, threads), "OpenVINO": (engines.openvino, source, threads)}
    if not options.no_mobile:
        chosen["LiteRT"] = (engines.litert, peer_files.tflite(name), threads)
        chosen["ncnn"] = (engines.ncnn, peer_files.ncnn(name), threads)
    if not options.no_stock:
        theirs = folder / f"{name}.stock.mnn"
        if not theirs.exists():
            engines.convert_with_stock(source, theirs)
        chosen["stock MNN"] = (engines.stock, theirs, threads)
        chosen["our file in stock"] = (engines.stock, file, threads)
    chosen["mnnconv"] = (engines.ours, file, threads)
    if options.isa:
        chosen[f"mnnconv, {options.isa}"] = (engines.ours, file, threads, options.isa)
    return chosen


def lead(times):
    """Our speed over that of the fastest peer."""
    return min(times[peer] for peer in PEERS if peer in times) / times["mnnconv"]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=HEADLINE, help=f"of {', '.join(networks.NAMES)}; or: others")
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    parser.add_argument("--seconds", type=float, default=2.0, help="timed, for each engine and network")
    parser.add_argument("--isa", help="also run with this instruction set forced, such as avx2")
    parser.add_argument("--no-stock", action="store_true")
    parser.add_argument("--no-mobile", action="store_true", help="leave out LiteRT and ncnn")
    parser.add_argument("--json", type=Path, help="save the medians here, with what `benchmarks.publish` needs")
    options = parser.parse_args(arguments)
    names = [name for asked in options.networks for name in (OTHERS if asked == "others" else [asked])]
    results, flops = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for threads in options.threads:
            print(f"\nMedian ms, float32, batch 1, {threads} thread(s), {machine()}\n")
            table = results[threads] = {}
            for name in names:
                racing = contenders(name, threads, Path(folder), options)
                # Stock's own conversion may be wrong, as it is for BERT-base, and ncnn's MobileBERT is.
                excused = ["stock MNN", "ncnn"] if name == "mobilebert" else ["stock MNN"]
                times = table[name] = race(racing, networks.inputs(name), seconds=options.seconds, excused=excused)
                flops[name] = floor.product_flops(Path(folder) / f"{name}.mnn", networks.inputs(name))
                if len(table) == 1:
                    header("network", *times, "speed over the fastest peer")
                row(name, *times.values(), lead(times))
            print(f"\nGeometric mean: {statistics.geometric_mean(map(lead, table.values())):.2f}")
    if options.json:
        versions = {peer: version(package) for peer, package in PEERS.items() if peer in times}
        facts = {"machine": machine(), "peak": floor.peak_gflops(), "versions": versions, "flops": flops}
        options.json.write_text(json.dumps({**facts, "times": results}, indent=1))


if __name__ == "__main__":
    main()
