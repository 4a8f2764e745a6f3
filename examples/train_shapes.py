"""Train a small convolutional network to tell four drawn shapes apart, and save it as ONNX.

    python examples/train_shapes.py FOLDER

writes FOLDER/shapes.onnx, and FOLDER/samples.npy with 200 images that it did not train on. It needs NumPy alone.
"""

import sys
from itertools import pairwise
from pathlib import Path

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view
from onnx import TensorProto, helper, numpy_helper

SHAPES = ("disc", "square", "cross", "ring")
SIZE = 32
WIDTHS = (1, 16, 32, 32)  # three 3x3 convolutions of stride 2, then an average and a dense layer
STEPS = 600


def draw(count, rng):
    """Noisy images [count, 1, SIZE, SIZE] of one shape each, at any place, size and angle, and their labels."""
    labels = rng.integers(len(SHAPES), size=count)
    ranges = [(11, 21), (11, 21), (6, 10), (0, np.pi)]
    row, column, radius, angle = (rng.uniform(low, high, (count, 1, 1)) for low, high in ranges)
    y, x = np.mgrid[:SIZE, :SIZE]
    z = ((x - column) + 1j * (y - row)) * np.exp(1j * angle) / radius
    long, short = np.maximum(abs(z.real), abs(z.imag)), np.minimum(abs(z.real), abs(z.imag))
    masks = np.stack([abs(z) < 1, long < 0.85, (long < 1) & (short < 0.3), (abs(z) < 1) & (abs(z) > 0.6)])
    images = masks[labels, np.arange(count)] + rng.normal(0, 0.1, (count, SIZE, SIZE))
    return images[:, None].astype(np.float32), labels


def forward(weights, images):
    """Class probabilities, and what `gradients` needs of each layer."""
    x, layers = images.transpose(0, 2, 3, 1), []
    for w, b in zip(weights[:-2:2], weights[1:-2:2], strict=True):
        patches = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))[:, ::2, ::2]
        x = np.maximum(np.tensordot(patches, w, [(3, 4, 5), (1, 2, 3)]) + b, 0)
        layers.append((patches, x, w))
    logits = x.mean((1, 2)) @ weights[-2].T + weights[-1]
    e = np.exp(logits - logits.max(1, keepdims=True))
    return e / e.sum(1, keepdims=True), layers


def gradients(weights, images, labels):
    """Of the mean cross-entropy."""
    probabilities, layers = forward(weights, images)
    d = (probabilities - np.eye(len(SHAPES), dtype=np.float32)[labels]) / len(labels)
    last = layers[-1][1]
    result = [d.T @ last.mean((1, 2)), d.sum(0)]
    d = (d @ weights[-2])[:, None, None] / (last.shape[1] * last.shape[2])
    for patches, output, w in reversed(layers):
        d = d * (output > 0)
        result[:0] = [np.tensordot(d, patches, [(0, 1, 2), (0, 1, 2)]), d.sum((0, 1, 2))]
        side = 2 * d.shape[1]
        padded = np.zeros((len(d), side + 2, side + 2, w.shape[1]), np.float32)
        for i, j in np.ndindex(3, 3):
            padded[:, i : i + side : 2, j : j + side : 2] += d @ w[:, :, i, j]
        d = padded[:, 1:-1, 1:-1]
    return result


def untrained(rng):
    weights = []
    for shape in [*((o, i, 3, 3) for i, o in pairwise(WIDTHS)), (len(SHAPES), WIDTHS[-1])]:
        scale = np.sqrt(2 / np.prod(shape[1:]))
        weights += [rng.normal(0, scale, shape).astype(np.float32), np.zeros(shape[0], np.float32)]
    return weights


def train(rng):
    """Adam, with a learning rate that falls to zero."""
    weights = untrained(rng)
    moments = [(np.zeros_like(w), np.zeros_like(w)) for w in weights]
    for step in range(1, STEPS + 1):
        for w, g, (mean, square) in zip(weights, gradients(weights, *draw(32, rng)), moments, strict=True):
            mean += 0.1 * (g - mean)
            square += 0.01 * (g * g - square)
            w -= 0.015 * (1 - step / STEPS) * mean / (1 - 0.9**step) / (np.sqrt(square / (1 - 0.99**step)) + 1e-8)
    return weights


def export(weights):
    nodes, x = [], "image"
    for i in range(len(WIDTHS) - 1):
        parameters = [f"w{2 * i}", f"w{2 * i + 1}"]
        nodes.append(helper.make_node("Conv", [x, *parameters], [f"c{i}"], f"conv{i}", strides=[2, 2], pads=[1] * 4))
        nodes.append(helper.make_node("Relu", [f"c{i}"], [x := f"r{i}"], f"relu{i}"))
    nodes += [
        helper.make_node("GlobalAveragePool", [x], ["pooled"], "pool"),
        helper.make_node("Flatten", ["pooled"], ["features"], "flatten"),
        helper.make_node("Gemm", ["features", "w6", "w7"], ["logits"], "dense", transB=1),
        helper.make_node("Softmax", ["logits"], ["probabilities"], "softmax"),
    ]
    graph = helper.make_graph(
        nodes,
        "shapes",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, ["batch", 1, SIZE, SIZE])],
        [helper.make_tensor_value_info("probabilities", TensorProto.FLOAT, ["batch", len(SHAPES)])],
        [numpy_helper.from_array(w, f"w{i}") for i, w in enumerate(weights)],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


def main(folder):
    rng = np.random.default_rng(0)
    weights = train(rng)
    images, labels = draw(200, rng)
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(export(weights), folder / "shapes.onnx")
    np.save(folder / "samples.npy", images)
    accuracy = np.mean(forward(weights, images)[0].argmax(1) == labels)
    print(f"Trained {folder / 'shapes.onnx'}: {accuracy:.1%} right on {len(labels)} new images")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
