"""Random quantized networks, in the form that the quantizer and the frontends give them.

Every tensor is rounded to a grid that fits its values for the network's one input, as after calibration.
"""

import numpy as np

from mnnconv.ir import Const, Graph, Type, Value, build, ops

_WINDOW = {"strides": (1, 1), "dilations": (1, 1), "pads": ((1, 1), (1, 1))}


class _Network:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        shape = (self.pick(1, 1, 2, 3), self.between(1, 20), self.between(1, 9), self.between(1, 9))
        self.data = self.rng.standard_normal(shape).astype(np.float32)
        self.input = Value(Type(self.data.dtype, (self.pick(shape[0], None), *shape[1:])), "x")
        self.tensors = []
        self.step = None

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def between(self, low, high):
        return int(self.rng.integers(low, high, endpoint=True))

    def rounded(self, x):
        (array,) = Graph([self.input], {"y": x}).eval([self.data])
        low, high = min(array.min(), 0), max(array.max(), 0.1)
        self.step = np.float32((high - low) / 255 * self.rng.uniform(0.9, 1.2))
        parameters = Const(self.step), Const(np.int8(np.clip(np.rint(-128 - low / self.step), -128, 127)))
        self.tensors.append(ops.Dequantize()(ops.Quantize()(x, *parameters), *parameters))
        return self.tensors[-1]

    def parameters(self, *shape):
        """Weights that keep the variance of their input, a few of them dead channels, and a bias."""
        integers = self.rng.integers(-127, 127, shape, np.int8, endpoint=True)
        scale = self.rng.uniform(0.5, 1.5, shape[0]) / 73 / np.sqrt(np.prod(shape[1:]))
        scale[self.rng.random(shape[0]) < 0.05] = 1e-10
        zero = np.full(shape[0], self.pick(0, 0, 0, 0, 0, 0, 0, self.between(-30, 30)), np.int8)
        return ops.Dequantize(0)(integers, scale, zero), self.rng.standard_normal(shape[0]) / 4

    def activation(self):
        return self.pick(None, None, ops.RELU, ops.RELU6)

    def conv(self, x, outputs=None, groups=1):
        kernel, stride, dilation = self.pick(1, 1, 3, 3, 2, 5), self.pick(1, 1, 1, 2), self.pick(1, 1, 1, 2)
        window = {"strides": (stride,) * 2, "dilations": (dilation,) * 2, "pads": "same_upper"}
        parameters = self.parameters(outputs or self.between(1, 36), x.shape[1] // groups, kernel, kernel)
        return ops.Conv(groups=groups, act=self.activation(), **window)(x, *parameters)

    def depthwise(self, x):
        return self.conv(x, x.shape[1] * self.pick(1, 1, 1, 2), groups=x.shape[1])

    def grouped(self, x):
        groups = next((n for n in (3, 2) if x.shape[1] % n == 0), 1)
        return self.conv(x, groups * self.between(1, 9), groups)

    def dense(self, x):
        rows = self.pick(x.reshape(0, -1), x.transpose((0, 2, 3, 1)))
        parameters = self.parameters(self.between(1, 36), np.prod(x.shape[1:]) if rows.rank == 2 else x.shape[1])
        y = ops.Dense(self.activation())(rows, *parameters)
        return y.unsqueeze(2, 3) if y.rank == 2 else y.transpose((0, 3, 1, 2))

    def arithmetic(self, x):
        y = ops.Binary(self.pick("add", "add", "sub", "mul"))(x, self.partner(x, slice(1, 4)))
        return self.pick(y, ops.RELU(y))

    def concat(self, x):
        return build.concat([x, self.partner(x, slice(2, 4))], 1)

    def partner(self, x, axes):
        """An earlier tensor with the sizes of `x` on `axes`, or else a new one."""
        earlier = [y for y in self.tensors if y is not x and y.shape[axes] == x.shape[axes]]
        if earlier:
            return self.pick(*earlier)
        return self.rounded(ops.Conv(**_WINDOW)(x, *self.parameters(x.shape[1], x.shape[1], 3, 3)))

    def move(self, x):
        start = self.between(0, x.shape[1] - 1)
        return self.pick(
            build.pad(x, [(0, 0), (self.pick(0, 0, 3), self.between(1, 9))]),
            build.pad(x, [(0, 0), (0, 0), (0, 1), (2, 1)]),
            x.slice(1, start, self.between(start + 1, x.shape[1])),
            x.slice(2, step=2),
            x.transpose(self.pick((0, 1, 3, 2), (0, 2, 1, 3))),
        )

    def in_float(self, x):
        return self.pick(
            ops.Pool(kind=self.pick("max", "average"), window=(3, 3), **_WINDOW)(x),
            ops.Resize(self.pick("nearest", "linear"), "asymmetric")(x, [x.shape[2] * 2, x.shape[3]]),
            ops.Unary(self.pick("sigmoid", "silu", "hardswish"))(x),
            ops.LeakyRelu(0.1)(x),
            x * self.rounded(ops.Unary("sigmoid")(ops.Reduce("mean", (2, 3), keepdims=True)(x))),
        )


def random_network(seed):
    """A graph from "x" to "y", its input, and the step of the grid that "y" is on."""
    net = _Network(seed)
    layers = (net.conv, net.conv, net.depthwise, net.grouped, net.dense)
    x = net.rounded(net.input)
    for _ in range(net.between(1, 4)):
        grid = x.inputs[1:]
        layer = net.pick(*layers, net.arithmetic, net.concat, net.move, net.in_float)
        y = layer(x)
        x = ops.Dequantize()(ops.Quantize()(y, *grid), *grid) if layer == net.move else net.rounded(y)
    y = net.rounded(net.pick(*layers)(x))
    return Graph([net.input], {"y": y}), net.data, float(net.step)
