"""The OpenCL backend against PyTorch on an NVIDIA GPU: `python -m benchmarks.gpu [NETWORK...]`.

Batch 1, float32 with TF32 off, from arrays on the host to arrays on the host. The networks have seeded random weights.
The engines take turns in one process, and each must agree with PyTorch. Start-up is timed in processes of its own.
"""

import multiprocessing
import os
import statistics
import sys
import tempfile
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import mnnconv
from benchmarks import networks
from benchmarks.race import header, row

NAMES = ("mobilenet_v2", "resnet50", "bert_base")
VARIANTS = {
    "default": {},
    "tuning none": {"tuning": "none"},
    "tuning wide": {"tuning": "wide"},
    "image": {"memory": "image"},
    "half": {"precision": "half"},
}
# Short turns, because the cost of a launch drifts with the host's other work.
ROUNDS, RUNS = 60, 10


def module(name):
    import torch

    from benchmarks import architectures

    torch.manual_seed(0)
    if name != "bert_base":
        return architectures.randomized(getattr(architectures, name)(), torch.randn(4, 3, 224, 224))
    import transformers

    class Encoder(torch.nn.Module):
        """Given a mask of four axes, the model does not look at it on the host, which a CUDA graph forbids."""

        def __init__(self):
            super().__init__()
            self.model = transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False)

        def forward(self, ids, mask, types):
            return self.model(
                input_ids=ids, attention_mask=(1.0 - mask[:, None, None, :]) * -1e9, token_type_ids=types
            )[0]

    return Encoder().eval()


def converted(name, net):
    import torch

    path, feeds = networks.FOLDER / f"gpu_{name}.mnn", networks.inputs(name)
    if not path.exists():
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            example, source = tuple(map(torch.from_numpy, feeds.values())), f"{folder}/{name}.onnx"
            torch.onnx.export(net, example, source, input_names=list(feeds), opset_version=17, dynamo=False)
            mnnconv.convert(source, path)
    return path


def ours(path, **options):
    session = mnnconv.Session(path, backend="opencl", fallback=False, **options)
    return lambda feeds: next(iter(session.run(feeds).values()))


def pytorch(net, example, graphed):
    """With pinned memory at both ends, and with cuDNN's own tuning."""
    import torch

    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
    torch.backends.cudnn.benchmark = True
    torch.set_grad_enabled(False)
    net, staging = net.cuda(), [torch.from_numpy(array).pin_memory() for array in example.values()]
    inputs, graph = [tensor.cuda() for tensor in staging], torch.cuda.CUDAGraph()
    for _ in range(3):
        result = net(*inputs)
    if graphed:
        with torch.cuda.graph(graph):
            result = net(*inputs)
    output = result.cpu().pin_memory()

    def run(feeds):
        for array, pinned, tensor in zip(feeds.values(), staging, inputs, strict=True):
            pinned.numpy()[...] = array
            tensor.copy_(pinned, non_blocking=True)
        if graphed:
            graph.replay()
        return output.copy_(result if graphed else net(*inputs)).numpy().copy()

    return run


def milliseconds(engines, feeds):
    """The median of each."""
    expected = engines["PyTorch eager"](feeds)
    for name, run in engines.items():
        error = np.linalg.norm(run(feeds) - expected) / np.linalg.norm(expected)
        print(f"{name}: relative L2 {error:.2g}", file=sys.stderr)
        if not error <= (5e-2 if name == "half" else 1e-3):
            raise SystemExit(f"{name} differs from PyTorch")
    times = {name: [] for name in engines}
    for _ in range(ROUNDS):
        for name, run in engines.items():
            for _ in range(RUNS):
                start = time.perf_counter()
                run(feeds)
                times[name].append(time.perf_counter() - start)
    return {name: 1000 * statistics.median(samples) for name, samples in times.items()}


def first_result(name, path, cache):
    """Seconds from the file to an answer, once the driver's context exists. The driver's cache goes with ours."""
    os.environ["CUDA_CACHE_PATH"] = f"{cache}/driver"
    from mnnconv.runtime.gpu.opencl import devices

    devices.context(devices.choose(devices.listed(), None))
    feeds, start = networks.inputs(name), time.perf_counter()
    ours(path, cache=cache)(feeds)
    return time.perf_counter() - start


def start_up(name, path):
    """Cold, and then cached."""
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as cache, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        return [pool.submit(first_result, name, path, cache).result() for _ in range(2)]


def main(names):
    import torch

    print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}; milliseconds, and seconds for start-up\n")
    header("network", "PyTorch eager", "CUDA graph", *VARIANTS, "default / graph", "cold start", "cached start")
    for name in names:
        net, feeds = module(name), networks.inputs(name)
        path = converted(name, net)
        engines = {"PyTorch eager": pytorch(net, feeds, False), "CUDA graph": pytorch(net, feeds, True)}
        engines |= {variant: ours(path, **options) for variant, options in VARIANTS.items()}
        times = milliseconds(engines, feeds)
        row(name, *times.values(), times["default"] / times["CUDA graph"], *start_up(name, path))


if __name__ == "__main__":
    main(sys.argv[1:] or NAMES)
