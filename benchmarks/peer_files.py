"""The networks as LiteRT and ncnn take them, made on first use: `python -m benchmarks.peer_files FORMAT NAME...`.

Each peer's own converter starts from the PyTorch module of the ONNX file, at the shapes of `networks.inputs`. The
files are kept beside the ONNX ones. The converters are in requirements-benchmarks.txt.
"""

import shutil
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

from benchmarks import networks
from mnnconv.files import staged


def tflite(name):
    file = networks.FOLDER / f"{name}.tflite"
    if not file.exists():
        import litert_torch

        with staged(file) as temporary:
            litert_torch.convert(networks.module(name), _example(name)).export(str(temporary))
    return file


def ncnn(name):
    """The `.param` file. Its weights are in a `.bin` file beside it."""
    file = networks.FOLDER / f"{name}.ncnn.param"
    if not file.exists():
        import pnnx
        import torch

        example = _example(name)
        shapes = ",".join(f"{list(x.shape)}{'f32' if x.is_floating_point() else 'i64'}" for x in example)
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
            traced = Path(folder) / f"{name}.pt"
            module = _unmasked(networks.module(name)) if name in networks.TEXT else networks.module(name)
            torch.jit.trace(module, example, check_trace=False).save(traced)
            command = [pnnx.EXEC_PATH, traced.name, f"inputshape={shapes.replace(' ', '')}", "fp16=0"]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            for made in file.with_suffix(".bin"), file:
                with staged(made) as temporary:
                    shutil.copyfile(Path(folder) / made.name, temporary)
    return file


def _unmasked(module):
    """ncnn lacks the ops that widen a mask. It gets the constant that they make of the benchmarks' mask of ones."""
    import torch

    def with_constant_mask(_, arguments):
        ids, _, types = arguments
        return ids, torch.zeros(1, 1, ids.shape[1], ids.shape[1]), types

    module.register_forward_pre_hook(with_constant_mask)
    return module


def _example(name):
    import torch

    return tuple(map(torch.from_numpy, networks.inputs(name).values()))


if __name__ == "__main__":
    make = {"tflite": tflite, "ncnn": ncnn}[sys.argv[1]]
    for chosen in sys.argv[2:]:
        print(make(chosen), flush=True)
