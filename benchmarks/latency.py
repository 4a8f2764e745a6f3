"""Latency beside onnxruntime, OpenVINO, LiteRT, ncnn and stock MNN, after checking that all agree."""

import argparse
import math
import statistics
import tempfile
from importlib.metadata import version
from pathlib import Path

import mnnconv
from benchmarks import engines, floor, networks, peer_files
from benchmarks.race import header, race, row
from mnnconv.runtime.cpu import half_format

HEADLINE = ("mobilenet_v1", "mobilenet_v2", "resnet50", "bert_base", "mobilebert")
OTHERS = ("efficientnet_b0", "shufflenet_v2", "inception_v1", "unet")
# The peers and their packages.
PEERS = {
    "OpenVINO": "openvino",
    "onnxruntime": "onnxruntime",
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


def _threads(count):
    return "1 thread" if count == 1 else f"{count} threads"


def compare_floats(names, threads, folder, options, peak):
    """Gives the times by network and engine. `peak` is a core's GFLOP/s."""
    table = {}
    for name in names:
        # Stock's own conversion may be wrong, as it is for BERT-base, and ncnn's MobileBERT is.
        excused = ["stock MNN", "ncnn"] if name == "mobilebert" else ["stock MNN"]
        racing, inputs = contenders(name, threads, folder, options), networks.inputs(name)
        times = table[name] = race(racing, inputs, seconds=options.seconds, excused=excused)
        shown = [engine for engine in ("mnnconv", *PEERS) if engine in times]
        if len(table) == 1:
            header(_threads(threads), *shown, "Speed over the fastest peer", "Floor", "Share of the floor")
        least = floor.product_flops(converted(name, folder), inputs) / (1e6 * peak * threads)
        row(networks.TITLES[name], *map(times.get, shown), lead(times), least, f"{least / times['mnnconv']:.0%}")
    mean = statistics.geometric_mean(map(lead, table.values()))
    row("**Geometric mean**", *[""] * len(shown), f"**{mean:.2f}**", "", "")
    return table


def print_beside_stock(table, isa):
    ours, title = (f"mnnconv, {isa}", f"Our speed on `{isa}`") if isa else ("mnnconv", "Our speed")
    header("Against stock MNN", title, "Our file's time in stock")
    for name, times in table.items():
        row(networks.TITLES[name], times["stock MNN"] / times[ours], times["our file in stock"] / times["stock MNN"])


def compare_halves(names, threads, folder, options):
    """Beside OpenVINO in the same format. Errors are relative L2, against onnxruntime in float32."""
    ratios, theirs = [], OPENVINO_TYPES[half_format()]
    header(f"{half_format()}, {_threads(threads)}", "OpenVINO, ms", "Ours, ms", "Speed", "Its error", "Ours", "Ratio")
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
        figures = times["OpenVINO"], times["mnnconv"], speed, *(f"{value:.1e}" for value in errors.values()), error
        row(networks.TITLES[name], *figures)
    speed, error = map(statistics.geometric_mean, zip(*ratios, strict=True))
    row("**Geometric mean**", "", "", f"**{speed:.2f}**", "", "", f"**{error:.2f}**")


def print_floats(names, folder, options):
    peak = floor.peak_gflops()
    for threads in options.threads:
        table = compare_floats(names, threads, folder, options, peak)
        if threads == 1 and not options.no_stock:
            print_beside_stock(table, options.isa)
    raced = [f"{peer} {version(package)}" for peer, package in PEERS.items() if peer in table[names[0]]]
    print(f"\nThe peers are {', '.join(raced)}. A core peaks at {peak:.0f} GFLOP/s.")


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
    options = parser.parse_args(arguments)
    names = [name for asked in options.networks for name in (OTHERS if asked == "others" else [asked])]
    half = options.precision == "half"
    if half and options.isa:
        parser.error("--isa is for float precision")
    if half and not half_format():
        parser.error("this processor has no half precision")
    with tempfile.TemporaryDirectory() as temporary:
        folder = options.files or Path(temporary)
        if half:
            for threads in options.threads:
                compare_halves(names, threads, folder, options)
        else:
            print_floats(names, folder, options)


if __name__ == "__main__":
    main()
