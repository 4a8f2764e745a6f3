"""Our GPU backends against PyTorch's CUDA graphs on an NVIDIA GPU: `python -m benchmarks.gpu [NETWORK...]`.

Each run goes from a float32 array on the host to one on the host. The engines take turns, and each must agree with
PyTorch on the CPU. It needs timm, onnx and a CUDA build of PyTorch.

Each network has a process for PyTorch and for each of our backends, as OpenCL has launched at half its speed beside
Vulkan. They export, compile and capture at the same time, which takes most of the work, and then have the machine in
turn, to tune our kernels and to measure.
"""

import argparse
import multiprocessing
import os
import statistics
import sys
import tempfile
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import numpy as np

import mnnconv
from benchmarks import gpu_networks
from benchmarks.race import header, in_new_process, row

GRAPHS = ("graph", "graph half")
ENGINES = {
    "opencl": {"backend": "opencl"},
    "opencl half": {"backend": "opencl", "precision": "half"},
    "vulkan": {"backend": "vulkan"},
    "vulkan half": {"backend": "vulkan", "precision": "half"},
}
TITLES = {
    "graph": "CUDA graph",
    "opencl": "OpenCL",
    "vulkan": "Vulkan",
    "graph half": "CUDA graph 16",
    "opencl half": "OpenCL 16",
    "vulkan half": "Vulkan 16",
}
FLOAT_TOLERANCE, HALF_TOLERANCE = 1e-3, 5e-2
# The cost of a launch drifts with the host's other work, so turns are short, but outlast the card's change of context.
ROUNDS, TURN = 6, 0.04

_engines = {}  # those that this process serves


def ours(path, **options):
    session = mnnconv.Session(path, fallback=False, **options)
    return lambda x: next(iter(session.run({"x": x}).values()))


def cuda_graph(net, example, half):
    """With pinned memory at both ends and cuDNN's own tuning: in float32 without TF32, or in float16, channels last."""
    import torch

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    form = {"dtype": torch.float16, "memory_format": torch.channels_last} if half else {"dtype": torch.float32}
    net, pinned = net.to(**form), torch.from_numpy(example).pin_memory()
    x, graph = pinned.cuda(), torch.cuda.CUDAGraph()
    net(x.to(**form))
    with torch.cuda.graph(graph):
        y = net(x.to(**form)).float()
    output = y.cpu().pin_memory()

    def run(array, _alive=net):
        pinned.numpy()[...] = array
        x.copy_(pinned, non_blocking=True)
        graph.replay()
        return output.copy_(y).numpy().copy()

    return run


def prepare(name, batch, engine):
    """Capture a graph, or fill the cache with most of our programs."""
    import torch

    x, _ = gpu_networks.sample(name, batch)
    if engine in GRAPHS:
        net = torch.load(gpu_networks.module_path(name, batch), "cuda", weights_only=False)
        _engines[engine] = cuda_graph(net, x, "half" in engine)
    else:
        ours(gpu_networks.path(name, batch), **ENGINES[engine] | {"tuning": "none"})(x)


def first_error(name, batch, engine):
    """The relative L2 error of a first run, in which ours tune."""
    x, expected = gpu_networks.sample(name, batch)
    if engine not in GRAPHS:
        _engines[engine] = ours(gpu_networks.path(name, batch), **ENGINES[engine])
    return float(np.linalg.norm(_engines[engine](x)[:1] - expected) / np.linalg.norm(expected))


def take_turn(name, batch, engine):
    """The seconds of each run."""
    (x, _), run = gpu_networks.sample(name, batch), _engines[engine]
    run(x)
    seconds, end = [], time.perf_counter() + TURN
    while (start := time.perf_counter()) < end:
        run(x)
        seconds.append(time.perf_counter() - start)
    return seconds


def results_of(jobs, engines):
    """Yields each (network, batch) of `jobs` with the median time and the error of each engine."""
    import timm  # noqa: F401  # once, ahead of the forks

    fork = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(len(jobs), fork) as pool:
        list(pool.map(gpu_networks.export, *zip(*jobs, strict=True)))
    with ExitStack() as stack:
        workers = defaultdict(lambda: stack.enter_context(ProcessPoolExecutor(1, fork)))

        def submit(function, job, engine):
            return workers[job, engine.removesuffix(" half")].submit(function, *job, engine)

        for future in [submit(prepare, job, engine) for job in jobs for engine in engines]:
            future.result()
        for job in jobs:
            errors = {engine: submit(first_error, job, engine).result() for engine in engines}
            seconds = defaultdict(list)
            for engine in engines * ROUNDS:
                seconds[engine] += submit(take_turn, job, engine).result()
            times = {engine: 1000 * statistics.median(samples) for engine, samples in seconds.items()}
            yield job, {"milliseconds": times, "errors": errors}


def disagreements(errors):
    """The engines that are wrong. A network may lose more than usual in float16, but no more than twice PyTorch's."""
    half_tolerance = max(HALF_TOLERANCE, 2 * errors.get("graph half", 0))
    return [
        name for name, error in errors.items() if not error <= (half_tolerance if "half" in name else FLOAT_TOLERANCE)
    ]


def first_result(name, backend, cache):
    """Seconds from the file to an answer, in a process that has not used the GPU. NVIDIA's caches go with ours."""
    os.environ["CUDA_CACHE_PATH"] = os.environ["__GL_SHADER_DISK_CACHE_PATH"] = cache
    (x, _), start = gpu_networks.sample(name), time.perf_counter()
    ours(gpu_networks.path(name), backend=backend, cache=cache)(x)
    return time.perf_counter() - start


def print_starts(name, backends):
    header(f"Start of {gpu_networks.TITLES.get(name, name)}", "Cold, s", "Cached, s")
    for backend in backends:
        with tempfile.TemporaryDirectory() as cache:
            row(TITLES[backend], *(in_new_process(first_result, name, backend, cache) for _ in range(2)))


def print_times(title, times, engines, ratios):
    """`times` has milliseconds by network and engine. Each of `ratios` is a pair of engines."""
    shown = [engine for engine in engines if engine in next(iter(times.values()))]
    ratios = [pair for pair in ratios if set(pair) <= set(shown)]
    header(title, *(f"{TITLES[engine]}, ms" for engine in shown), *(f"{TITLES[a]} / {TITLES[b]}" for a, b in ratios))
    lines = {
        name: [*(own[engine] for engine in shown), *(own[a] / own[b] for a, b in ratios)] for name, own in times.items()
    }
    for name, cells in lines.items():
        row(gpu_networks.TITLES.get(name, name), *cells)
    row("Geometric mean", *map(statistics.geometric_mean, zip(*lines.values(), strict=True)))
    print()


def print_results(results):
    for batch in dict.fromkeys(batch for _, batch in results):
        times = {name: result["milliseconds"] for (name, size), result in results.items() if size == batch}
        if batch > 1:
            print_times(f"Batch {batch}", times, TITLES, [("opencl", "opencl half"), ("vulkan", "vulkan half")])
            continue
        for title, suffix in (("Float32", ""), ("Float16", " half")):
            graph, opencl, vulkan = (engine + suffix for engine in ("graph", "opencl", "vulkan"))
            print_times(title, times, (graph, opencl, vulkan), [(graph, opencl), (graph, vulkan), (vulkan, opencl)])
    errors = [result["errors"] for result in results.values()]
    header("Relative L2 error", "Median", "Largest")
    for engine in errors[0]:
        row(TITLES[engine], *(f"{pick(own[engine] for own in errors):.1e}" for pick in (statistics.median, max)))
    print()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("networks", nargs="*", help="names in timm")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, gpu_networks.LARGE_BATCH])
    parser.add_argument("--engines", nargs="+", choices=list(TITLES), default=list(TITLES))
    options = parser.parse_args()
    jobs = [
        (name, batch)
        for batch in options.batches
        for name in options.networks or (gpu_networks.NAMES if batch == 1 else gpu_networks.LARGE_BATCH_NAMES)
    ]
    results = {}
    for job, result in results_of(jobs, options.engines):
        print(*job, result, file=sys.stderr, flush=True)
        results[job] = result
    import torch

    print(f"{torch.cuda.get_device_name()}, beside PyTorch {torch.__version__}.\n")
    print_results(results)
    if 1 in options.batches:
        print_starts(jobs[0][0], [backend for backend in ("opencl", "vulkan") if backend in options.engines])
    if wrong := [(*job, engine) for job, result in results.items() for engine in disagreements(result["errors"])]:
        raise SystemExit(f"these differ from PyTorch: {wrong}")


if __name__ == "__main__":
    main()
