"""Float latency beside onnxruntime, OpenVINO and stock MNN, after checking that all agree."""

import argparse
import json
import statistics
import tempfile
from pathlib import Path

import mnnconv
from benchmarks import engines, networks
from benchmarks.race import header, machine, race, row

HEADLINE = ("mobilenet_v1", "mobilenet_v2", "resnet50", "bert_base", "mobilebert")
OTHERS = ("efficientnet_b0", "shufflenet_v2", "inception_v1", "unet")
PEERS = ("onnxruntime", "OpenVINO", "stock MNN")


def contenders(name, threads, folder, options):
    source, file = networks.path(name), folder / f"{name}.mnn"
    if not file.exists():
        mnnconv.convert(source, file)
    chosen = {"onnxruntime": (engines.onnxruntime, source, threads), "OpenVINO": (engines.openvino, source, threads)}
    if not options.no_stock:
        chosen["stock MNN"] = (engines.stock, engines.convert_with_stock(source, folder / "stock.mnn"), threads)
        chosen["our file in stock"] = (engines.stock, file, threads)
    chosen["mnnconv"] = (engines.ours, file, threads)
    if options.isa:
        chosen[f"mnnconv, {options.isa}"] = (engines.ours, file, threads, options.isa)
    return chosen


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=HEADLINE, help=f"of {', '.join(networks.NAMES)}; or: others")
    parser.add_argument("--threads", type=int, nargs="+", default=[1])
    parser.add_argument("--seconds", type=float, default=2.0, help="timed, for each engine and network")
    parser.add_argument("--isa", help="also run with this instruction set forced, such as avx2")
    parser.add_argument("--no-stock", action="store_true")
    parser.add_argument("--json", type=Path, help="save the medians here")
    options = parser.parse_args()
    names = [name for asked in options.networks for name in (OTHERS if asked == "others" else [asked])]
    results = {}
    with tempfile.TemporaryDirectory() as folder:
        for threads in options.threads:
            print(f"\nMedian ms, float32, batch 1, {threads} thread(s), {machine()}\n")
            table, ratios = results.setdefault(threads, {}), []
            for name in names:
                racing = contenders(name, threads, Path(folder), options)
                # Stock's own conversion may be wrong, as it is for BERT-base; our file in stock may not.
                times = table[name] = race(
                    racing, networks.inputs(name), seconds=options.seconds, excused=["stock MNN"]
                )
                ratios.append(min(times[peer] for peer in PEERS if peer in times) / times["mnnconv"])
                if len(table) == 1:
                    header("network", *times, "speed over the fastest peer")
                row(name, *times.values(), ratios[-1])
            print(f"\nGeometric mean: {statistics.geometric_mean(ratios):.2f}")
    if options.json:
        options.json.write_text(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
