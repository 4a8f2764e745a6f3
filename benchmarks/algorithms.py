"""Where Winograd's tiles, Strassen's method and pairs beat the direct product, and whether the planner picks right.

Each layer runs as it would in a large network: its input is in the cache, and its weights are not.
"""

import argparse
import math
import statistics
from dataclasses import replace
from unittest import mock

import numpy as np

from benchmarks.race import header, row
from mnnconv.ir import F32, Graph, Type, Value, ops
from mnnconv.runtime.cpu import CpuBackend, Machine, convolution, strassen, winograd

# (kernel, stride, channels, side of the input); a stride of -2 is a transposed convolution.
CONVOLUTIONS = [
    *((3, 1, channels, side) for channels, side in [(16, 56), (32, 56), (64, 56), (128, 28), (256, 14), (512, 7)]),
    (3, 1, 256, 4),
    *((kernel, 1, 64, 56) for kernel in (2, 4, 5, 7)),
    (3, 2, 128, 56),
    (4, -2, 128, 28),
]
# (rows, depth, columns)
PRODUCTS = [
    *((rows, 768, 768) for rows in (16, 32, 64, 128, 512)),
    *((128, size, size) for size in (64, 128, 256, 512)),
    (128, 768, 3072),
    (128, 3072, 768),
]
LAYERS = 4  # the first one is not timed: it brings the code and the scratch into the cache
CACHES = np.zeros(96 << 20, np.uint8)
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, F32)


def compile_layer(layer, x, fixed_shapes=True, **facts):
    """A few layers with weights of their own, each after a step that writes its input."""
    source, backend = Value(Type.of(x)), CpuBackend(fixed_shapes=fixed_shapes)
    backend.machine = replace(backend.machine, **facts)
    return backend.compile(Graph.positional([source], [layer(-source).slice(-1, 0, 1) for _ in range(LAYERS)]))


def race(programs, x, rounds):
    """For each program, by name: the layer's median seconds, how it ran, and its relative error against the first."""
    seconds, kernels, results = {name: [] for name in programs}, {}, {}
    for _ in range(rounds):
        for name, program in programs.items():
            CACHES[::64] += 1
            timings = []
            results[name] = program.run([x], timings)[0]
            seconds[name] += [timing.seconds for timing in timings[3 : 2 * LAYERS : 2]]
            kernels[name] = timings[1].kernel
    first = next(iter(results.values()))
    errors = {name: float(np.linalg.norm(y - first) / np.linalg.norm(first)) for name, y in results.items()}
    return {name: (statistics.median(seconds[name]), kernels[name], errors[name]) for name in programs}


def convolution_layer(kernel, stride, channels):
    w, bias = normal(channels, channels, kernel, kernel), normal(channels)
    if stride > 0:
        op = ops.Conv(strides=(stride, stride), dilations=(1, 1), pads="same_upper")
    else:
        op = ops.ConvTranspose(strides=(-stride, -stride), dilations=(1, 1), pads=((1, 1),) * 2, output_pads=(0, 0))
    return lambda x: op(x.transpose((0, 3, 1, 2)), w, bias).transpose((0, 2, 3, 1))


def with_tile(tile):
    """Make the planner take tiles of one size wherever it can; with None, the direct method."""

    def choose(machine, conv):
        return next((pair for pair in winograd.tilings(machine, conv) if max(t.tile for t in pair) == tile), None)

    return mock.patch.object(winograd, "choose", choose)


def compare_winograd(rounds):
    tiles = (4, 6, 8)
    header("Winograd", "Direct, ms", *(f"Gain, tile {tile}" for tile in tiles), "Chosen", "Gain", "Relative error")
    for kernel, stride, channels, side in CONVOLUTIONS:
        layer, x = convolution_layer(kernel, stride, channels), normal(1, side, side, channels)
        programs = {}
        for tile in (None, *tiles):
            with with_tile(tile), mock.patch.object(convolution, "MIN_SPLIT_GAIN", 0 if tile else math.inf):
                programs[tile] = compile_layer(layer, x)
        results = race(programs | {"chosen": compile_layer(layer, x)}, x, rounds)
        direct, (seconds, chosen, error) = results[None][0], results["chosen"]
        gains = [direct / results[tile][0] if "winograd" in results[tile][1] else "" for tile in tiles]
        kind = {1: "", 2: " stride 2", -2: " transposed"}[stride]
        title = f"{kernel}x{kernel}{kind}, {channels} channels, {side}x{side}"
        row(title, 1000 * direct, *gains, chosen, direct / seconds, f"{error:.0e}")


def compare_products(rounds):
    """Pairs need AVX-512."""
    header("Rows x depth x columns", "Direct, ms", "GFLOP/s", "Gain, Strassen", "Gain, pairs", "Chosen", "Its error")
    for rows, depth, columns in PRODUCTS:
        w, bias, x = normal(columns, depth), normal(columns), normal(rows, depth)

        def layer(x, w=w, bias=bias):
            return ops.Dense()(x, w, bias)

        programs = {}
        for name in ("direct", "strassen"):
            with mock.patch.object(strassen, "pays", return_value=name == "strassen"):
                programs[name] = compile_layer(layer, x, spare_adders=False)
        if Machine.detect().isa == "avx512":
            programs["pairs"] = compile_layer(layer, x, fixed_shapes=False, spare_adders=True)
        results = race(programs | {"chosen": compile_layer(layer, x)}, x, rounds)
        direct, (_, chosen, error) = results["direct"][0], results["chosen"]
        gains = [direct / results[name][0] if name in results else "" for name in ("strassen", "pairs")]
        speed = 2e-9 * rows * depth * columns / direct
        row(f"{rows} x {depth} x {columns}", 1000 * direct, speed, *gains, chosen, f"{error:.0e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    rounds = parser.parse_args().rounds
    print(f"With `{Machine.detect().isa}`.")
    compare_winograd(rounds)
    compare_products(rounds)


if __name__ == "__main__":
    main()
