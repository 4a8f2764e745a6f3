"""Measure float latency, then rewrite its tables in docs/performance.md and its chart, docs/latency.svg."""

import argparse
import io
import json
import statistics
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks import chart, latency
from benchmarks.race import header, row
from mnnconv.kernels import _cpu

ROOT = Path(__file__).parents[1]
START, END = "<!-- written by benchmarks.publish -->\n", "<!-- end -->\n"
MEASURE = [*latency.HEADLINE, "others", "--threads", "1", "2", "--isa", "avx2"]
ENGINES = tuple(chart.COLOURS)
TITLES = {
    "mobilenet_v1": "MobileNetV1",
    "mobilenet_v2": "MobileNetV2",
    "resnet50": "ResNet-50",
    "bert_base": "BERT-base",
    "mobilebert": "MobileBERT",
    "efficientnet_b0": "EfficientNet-B0",
    "shufflenet_v2": "ShuffleNetV2",
    "inception_v1": "Inception v1",
    "unet": "U-Net",
}


def print_peers(results, threads):
    table = results["times"][threads]
    header(_threads(threads), *ENGINES, "Speed over the fastest peer", "Floor", "Share of the floor")
    for names in latency.HEADLINE, latency.OTHERS:
        for name in names:
            times, floor = table[name], results["flops"][name] / (1e6 * results["peak"] * int(threads))
            share = f"{floor / times['mnnconv']:.0%}"
            row(TITLES[name], *(times.get(engine, "") for engine in ENGINES), latency.lead(times), floor, share)
        mean = statistics.geometric_mean(latency.lead(table[name]) for name in names)
        row("**Geometric mean**", *[""] * len(ENGINES), f"**{mean:.2f}**", "", "")


def print_stock(table):
    header(
        _threads("1"), "stock MNN", "mnnconv on AVX2", "Speed over stock", "Our file in stock", "Time over stock's file"
    )
    for name in latency.HEADLINE:
        stock, ours, file = (table[name][engine] for engine in ("stock MNN", "mnnconv, avx2", "our file in stock"))
        row(TITLES[name], stock, ours, stock / ours, file, file / stock)


def _threads(count):
    return "1 thread" if count == "1" else f"{count} threads"


def section(results):
    with redirect_stdout(io.StringIO()) as text:
        print(f"Median milliseconds on {results['machine']}, where a core peaks at {results['peak']:.0f} GFLOP/s.")
        print(f"The peers are {', '.join(f'{peer} {version}' for peer, version in results['versions'].items())}.")
        for threads in results["times"]:
            print()
            print_peers(results, threads)
        print("\nBeside stock MNN's wheel, which uses AVX2: with that forced on us, and with our file in it.\n")
        print_stock(results["times"]["1"])
        size = Path(_cpu.__file__).stat().st_size / 1e6
        print(f"\nThe native library takes {size:.1f} MB: all kernels, for every instruction set.")
    return text.getvalue()


def merged(files):
    """The results of runs that each took some of the networks, or of the numbers of threads."""
    results, *others = (json.loads(file.read_text()) for file in files)
    for other in others:
        results["peak"] = max(results["peak"], other["peak"])
        results["versions"] |= other["versions"]
        results["flops"] |= other["flops"]
        for threads, table in other["times"].items():
            results["times"].setdefault(threads, {}).update(table)
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("json", nargs="*", type=Path, help=f"saved by: benchmarks.latency {' '.join(MEASURE)} --json")
    saved = parser.parse_args().json
    if not saved:
        saved = [ROOT / "build" / "latency.json"]
        saved[0].parent.mkdir(exist_ok=True)
        latency.main([*MEASURE, "--json", str(saved[0])])
    results, page = merged(saved), ROOT / "docs" / "performance.md"
    before, rest = page.read_text().split(START)
    page.write_text(before + START + section(results) + rest[rest.index(END) :])
    panels = {
        _threads(threads): {TITLES[name]: table[name] for name in latency.HEADLINE}
        for threads, table in results["times"].items()
    }
    title = f"Float latency on {results['machine']}; shorter is better"
    page.with_name("latency.svg").write_text(chart.draw(title, panels))


if __name__ == "__main__":
    main()
