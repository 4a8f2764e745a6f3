"""Our GPU backends against PyTorch's CUDA graphs on an NVIDIA GPU: `python -m benchmarks.gpu [NETWORK...]`.

Each run goes from a float32 array on the host to one on the host. The engines take turns in one process, and each
must agree with PyTorch on the CPU. It needs timm, onnx and a CUDA build of PyTorch.

There are three stages, which `--stages` picks from. "export" and "compile" use all cores and keep their results on
disk; "time" tunes and measures, and should have the machine to itself.
"""

import argparse
import copy
import json
import multiprocessing
import os
import statistics
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

import mnnconv
from benchmarks import gpu_networks
from benchmarks.race import header, row

GRAPHS = ("graph", "graph half")
ENGINES = {
    "opencl": {"backend": "opencl"},
    "opencl half": {"backend": "opencl", "precision": "half"},
    "vulkan": {"backend": "vulkan"},
    "vulkan half": {"backend": "vulkan", "precision": "half"},
}
FLOAT_TOLERANCE, HALF_TOLERANCE = 1e-3, 5e-2
# Short turns, because the cost of a launch drifts with the host's other work.
ROUNDS, TURN = 12, 0.006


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
    net, pinned = copy.deepcopy(net).to(**form), torch.from_numpy(example).pin_memory()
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


def milliseconds(engines, x):
    """The median of each."""
    times = {name: [] for name in engines}
    for _ in range(ROUNDS):
        for name, run in engines.items():
            end = time.perf_counter() + TURN
            while (start := time.perf_counter()) < end:
                run(x)
                times[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(samples) for name, samples in times.items()}


def measure(name, batch, engine_names, tuning):
    """The time and the relative L2 error of each engine."""
    x, expected = gpu_networks.sample(name, batch)
    path = gpu_networks.path(name, batch)
    engines = {engine: ours(path, tuning=tuning, **ENGINES[engine]) for engine in engine_names if engine in ENGINES}
    if graphs := [engine for engine in engine_names if engine in GRAPHS]:
        import torch

        net = torch.load(gpu_networks.module_path(name, batch), "cuda", weights_only=False)
        engines = {engine: cuda_graph(net, x, "half" in engine) for engine in graphs} | engines
    errors = {}
    for engine, run in engines.items():
        errors[engine] = float(np.linalg.norm(run(x)[:1] - expected) / np.linalg.norm(expected))
    return {"milliseconds": milliseconds(engines, x), "errors": errors}


def disagreements(errors):
    """The engines that are wrong. A network may lose more than usual in float16, but no more than twice PyTorch's."""
    half_tolerance = max(HALF_TOLERANCE, 2 * errors.get("graph half", 0))
    return [
        name for name, error in errors.items() if not error <= (half_tolerance if "half" in name else FLOAT_TOLERANCE)
    ]


def compile_kernels(name, batch, engine):
    """Fills the cache with most of the programs. It tunes nothing, as other processes use the device."""
    x, _ = gpu_networks.sample(name, batch)
    ours(gpu_networks.path(name, batch), tuning="none", **ENGINES[engine])(x)


def in_parallel(function, jobs, method):
    workers = min(len(jobs), len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(workers, multiprocessing.get_context(method)) as pool:
        for future in [pool.submit(function, *job) for job in jobs]:
            future.result()


def export(jobs):
    if missing := [job for job in jobs if not gpu_networks.path(*job).exists()]:
        import timm  # noqa: F401  # once, ahead of the forks

        in_parallel(gpu_networks.export, missing, "fork")


def time_all(jobs, engine_names, tuning):
    """Prints a table as it goes, and gives the results by network and batch."""
    results = {}
    header("network", "batch", *engine_names)
    for name, batch in jobs:
        result = results[f"{name} {batch}"] = measure(name, batch, engine_names, tuning)
        row(name, batch, *(result["milliseconds"][engine] for engine in engine_names))
        for engine in disagreements(result["errors"]):
            print(f"{engine} differs from PyTorch: relative L2 {result['errors'][engine]:.2g}", file=sys.stderr)
    for batch in dict.fromkeys(batch for _, batch in jobs):
        times = [results[f"{name} {batch}"]["milliseconds"] for name, size in jobs if size == batch]
        row("geometric mean", batch, *(statistics.geometric_mean(t[engine] for t in times) for engine in engine_names))
    return results


def main():
    stages, engines = ["export", "compile", "time"], [*GRAPHS, *ENGINES]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("networks", nargs="*", help="names in timm")
    parser.add_argument("--batches", nargs="+", type=int, default=[1, gpu_networks.LARGE_BATCH])
    parser.add_argument("--stages", nargs="+", choices=stages, default=stages)
    parser.add_argument("--engines", nargs="+", choices=engines, default=engines)
    parser.add_argument("--tuning", default="fast")
    parser.add_argument("--json", type=Path, help="a file for the results")
    options = parser.parse_args()
    jobs = [
        (name, batch)
        for batch in options.batches
        for name in options.networks or (gpu_networks.NAMES if batch == 1 else gpu_networks.LARGE_BATCH_NAMES)
    ]
    if "export" in options.stages:
        export(jobs)
    if "compile" in options.stages:
        plans = [(*job, engine) for job in jobs for engine in options.engines if engine in ENGINES]
        in_parallel(compile_kernels, plans, "spawn")
    if "time" in options.stages:
        results = time_all(jobs, options.engines, options.tuning)
        if options.json:
            options.json.write_text(json.dumps(results, indent=1))
        if any(disagreements(result["errors"]) for result in results.values()):
            raise SystemExit("an engine differs from PyTorch")


if __name__ == "__main__":
    main()
