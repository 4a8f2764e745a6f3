"""Each engine as a function from (model file, threads) to a function from named inputs to a list of outputs.

They are called in a process of their own, so each imports only its own library.
"""

import importlib
import os
import subprocess
import sys

import numpy as np


def ours(path, threads, isa=None, backend="cpu", precision="float"):
    if isa:
        os.environ["MNNCONV_ISA"] = isa
    import mnnconv

    session = mnnconv.Session(path, backend=backend, threads=threads, precision=precision)
    return lambda inputs: list(session.run(inputs).values())


def onnxruntime(path, threads):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    session = ort.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    return lambda inputs: session.run(None, inputs)


def openvino(path, threads, precision="f32"):
    sys.modules["openvino_telemetry"] = None  # its import fails, so nothing is reported even if it is installed
    import openvino as ov

    requests = []

    def run(inputs):
        if not requests:  # compiled for the shapes in use, which is its fastest form
            model = ov.Core().read_model(path)
            model.reshape({name: array.shape for name, array in inputs.items()})
            config = {"INFERENCE_PRECISION_HINT": precision, "INFERENCE_NUM_THREADS": threads, "NUM_STREAMS": 1}
            compiled = ov.Core().compile_model(model, "CPU", config)
            if compiled.get_property("INFERENCE_PRECISION_HINT") != getattr(ov.Type, precision):
                raise SystemExit(f"OpenVINO does not compute in {precision} on this processor")
            requests.append(compiled.create_infer_request())
        return list(requests[0].infer(inputs, share_inputs=True).values())

    return run


def litert(path, threads):
    """It takes the inputs in the order of their names in the file, which its converter numbers."""
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(str(path), num_threads=threads)
    interpreter.allocate_tensors()
    slots = sorted(interpreter.get_input_details(), key=lambda detail: detail["name"])
    outputs = [detail["index"] for detail in interpreter.get_output_details()]

    def run(inputs):
        for slot, array in zip(slots, inputs.values(), strict=True):
            interpreter.set_tensor(slot["index"], array.astype(slot["dtype"], copy=False))
        interpreter.invoke()
        return [interpreter.get_tensor(index) for index in outputs]

    return run


def ncnn(path, threads):
    """`path` is the `.param` file. ncnn has no batch axis, and is held to float32."""
    import ncnn

    net = ncnn.Net()
    net.opt.num_threads = threads
    for option in "use_fp16_packed", "use_fp16_storage", "use_fp16_arithmetic", "use_bf16_storage":
        setattr(net.opt, option, False)
    if net.load_param(str(path)) or net.load_model(str(path.with_suffix(".bin"))):
        raise SystemExit(f"ncnn cannot load {path}")
    outputs = [name for name in net.output_names() if name.startswith("out")]  # it also lists unread inputs

    def run(inputs):
        arrays = [array[0] if array.dtype == np.float32 else array[0].astype(np.int32) for array in inputs.values()]
        with net.create_extractor() as extractor:
            for i, array in enumerate(arrays):
                extractor.input(f"in{i}", ncnn.Mat(array))
            return [np.array(extractor.extract(name)[1])[None] for name in outputs]

    return run


def stock(path, threads):
    """Stock MNN's wheel through its Module API, for files whose inputs are tagged NCHW."""
    import MNN

    manager = MNN.nn.create_runtime_manager(({"backend": 0, "numThread": threads, "precision": "normal"},))
    modules = []

    def run(inputs):
        if not modules:
            modules.append(MNN.nn.load_module_from_file(str(path), list(inputs), [], runtime_manager=manager))
        expr, feeds = MNN.expr, []
        for array in inputs.values():
            data, dtype = (array, expr.float) if array.dtype == np.float32 else (array.astype(np.int32), expr.int)
            feeds.append(expr.const(data, array.shape, expr.NCHW, dtype))
        results = [expr.convert(y, expr.NCHW) for y in modules[0].forward(feeds)]
        return [np.array(y.read()) for y in results]

    return run


def preload(engine):
    """Import the library of `ours`, `onnxruntime` or `litert`, so that the time to load a model leaves that out."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    modules = {
        ours: ["mnnconv.runtime.cpu", "mnnconv.runtime.session"],
        onnxruntime: ["onnxruntime"],
        litert: ["ai_edge_litert.interpreter"],
    }
    for module in modules[engine]:
        importlib.import_module(module)


def stock_converter(source, target, framework="ONNX"):
    """The command that converts with stock MNN. It calls the binding, as its console script reports usage."""
    code = "import sys, _tools; _tools.mnnconvert(sys.argv)"
    return [sys.executable, "-c", code, "-f", framework, "--modelFile", str(source), "--MNNModel", str(target)]


def convert_with_stock(source, target):
    target.unlink(missing_ok=True)
    printed = subprocess.run(stock_converter(source, target), check=True, capture_output=True, text=True).stdout
    if not target.exists():  # its exit status says nothing
        raise SystemExit(f"stock MNN could not convert {source}:\n{printed}")
    return target
