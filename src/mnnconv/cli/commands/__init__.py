"""One module for each command, named after it, with a `command`. A module is imported only when its command runs."""

COMMANDS = {
    "convert": "Convert an ONNX, PyTorch, TensorFlow, TFLite or Caffe model to .mnn.",
    "quantize": "Quantize a model to int8, calibrated on your data.",
    "prune": "Remove channels, heads and hidden units, and refit the rest on your data.",
    "verify": "Check that an .mnn file gives its source's answer.",
    "bench": "Measure load time, latency and memory.",
    "run": "Run an .mnn file, and show or save its outputs.",
    "compile": "Write an .mnn file as a C project that runs without Python.",
    "inspect": "Show the inputs, outputs and ops of an .mnn file.",
    "devices": "List the CPU's features and each GPU backend's devices.",
    "llm": "Export, verify and run language models.",
    "build": "Convert, quantize and verify the models that a TOML file lists.",
    "completion": "Print the script that completes commands in bash, zsh or fish.",
    "restore": "Put back mnnconvert and mnnquant after MNN's package took them.",
}
