"""One small network in each framework: the convolutions `first`, `middle` and `last`, with ReLUs between them."""

import numpy as np

from tests.frontends.tflite import nets as tflite
from tests.support import caffe, randn
from tests.support.commands import save_onnx

NAMES = ("first", "middle", "last")
SIDE = CHANNELS = 12  # equal, so that no shape tells the layout


def weights(change=0.0):
    """Each is O,I,H,W. `change` is added to one weight of the middle layer."""
    drawn = {name: randn(CHANNELS, CHANNELS, 3, 3, seed=seed) / 8 for seed, name in enumerate(NAMES)}
    drawn["middle"][5, 2, 1, 1] += change
    return drawn


def onnx(folder, weights):
    text = """net (float[N,12,12,12] x) => (float[N,12,12,12] last) {
        first = Conv <pads = [1,1,1,1]> (x, first_w)
        a = Relu(first)
        middle = Conv <pads = [1,1,1,1]> (a, middle_w)
        normal = BatchNormalization(middle, gain, shift, shift, gain)
        b = Relu(normal)
        last = Conv <pads = [1,1,1,1]> (b, last_w)
    }"""
    norm = {"gain": 1 + np.abs(randn(CHANNELS)), "shift": randn(CHANNELS) / 4}
    return save_onnx(folder / "net.onnx", text, **{f"{name}_w": w for name, w in weights.items()}, **norm)


def tensorflow(folder, weights):
    def node(name, op, inputs=(), **attributes):
        fields = [f'input: "{x}"' for x in inputs]
        fields += [f'attr {{ key: "{key}" value {{ {value} }} }}' for key, value in attributes.items()]
        return f'node {{ name: "{name}" op: "{op}" {" ".join(fields)} }}\n'

    def dims(shape):
        return " ".join(f"dim {{ size: {size} }}" for size in shape)

    real, x = "type: DT_FLOAT", "x"
    text = node(x, "Placeholder", dtype=real, shape=f"shape {{ {dims((1, SIDE, SIDE, CHANNELS))} }}")
    for name, w in weights.items():
        w = w.transpose(2, 3, 1, 0)
        tensor = f"tensor {{ dtype: DT_FLOAT tensor_shape {{ {dims(w.shape)} }} float_val: {w.ravel().tolist()} }}"
        text += node(f"{name}/w", "Const", dtype=real, value=tensor)
        text += node(name, "Conv2D", [x, f"{name}/w"], T=real, strides="list { i: [1,1,1,1] }", padding='s: "SAME"')
        text += node(x := f"{name}/Relu", "Relu", [name], T=real)
    (folder / "net.pbtxt").write_text(text)
    return folder / "net.pbtxt"


def litert(folder, weights, int8=False):
    net, shape = tflite.Net(), (1, SIDE, SIDE, CHANNELS)
    grid = {"type": "int8", "scale": 0.03, "zero": -20} if int8 else {}
    x = net.add(tflite.fed(np.zeros(shape, np.int8 if int8 else np.float32), name="x", **grid))
    for name, w in weights.items():
        w, bias = w.transpose(0, 2, 3, 1), np.zeros(CHANNELS, np.float32)
        if int8:
            w = tflite.T(np.rint(w / 0.005).astype(np.int8), scale=0.005)
            bias = tflite.T(bias.astype(np.int32), scale=0.005 * 0.03)
        options = tflite.options("Conv2D", strideH=1, strideW=1, fusedActivationFunction=tflite.RELU)
        x = net.op("CONV_2D", x, w, bias, opts=options, out=tflite.T(name=name, shape=shape, **grid))
    return net.gives(x).save(folder)


def litert_int8(folder, weights):
    return litert(folder, weights, int8=True)


def opencv(folder, weights):
    text, x = "", "x"
    for name in weights:
        parameters = "convolution_param { num_output: 12 kernel_size: 3 pad: 1 bias_term: false }"
        text += caffe.layer("Convolution", parameters, x, name) + caffe.layer("ReLU", "", name, name, f"{name}/relu")
        x = name
    inputs = {"x": np.zeros((1, CHANNELS, SIDE, SIDE))}
    return caffe.write(folder, text, inputs, {name: [w] for name, w in weights.items()})[0]
