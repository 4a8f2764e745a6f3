"""The files that the manual's examples name, all tiny. An example that needs another file adds it here."""

import json
import shutil

import numpy as np
from PIL import Image

import mnnconv
from tests.support import commands, llm, randn

SIDE, WIDTH, CLASSES = 32, 32, 10
PHOTOS = 40
CLASSIFIER = f"""classifier (float[N,3,{SIDE},{SIDE}] input) => (float[N,{CLASSES}] logits) {{
    first = Conv <strides = [2,2]> (input, w1, b1)
    hidden = Relu(first)
    second = Conv <strides = [2,2]> (hidden, w2, b2)
    features = Relu(second)
    pooled = GlobalAveragePool(features)
    flat = Flatten(pooled)
    logits = MatMul(flat, dense)
}}"""
TEXT = """text (int64[N,L] ids, float[N,L] mask) => (float[N,L] scores) {
    embedded = Gather(table, ids)
    scores = Mul(embedded, mask)
}"""
DECODER = """decoder (int64[1,1] input_ids, float[1,T,8] past_keys, float[1,T,8] past_values)
        => (float[1,1,8] logits, float[1,U,8] keys, float[1,U,8] values) {
    x = Gather(table, input_ids)
    keys = Concat <axis = 1> (past_keys, x)
    values = Concat <axis = 1> (past_values, x)
    turned = Transpose <perm = [0,2,1]> (keys)
    scores = MatMul(x, turned)
    weights = Softmax(scores)
    logits = MatMul(weights, values)
}"""
CAFFE = 'layer { name: "y" type: "InnerProduct" bottom: "x" top: "y" inner_product_param { num_output: 4 } }'


def fill(folder):
    (folder / "models").mkdir()
    samples = _photos(folder)
    _onnx(folder)
    _tensorflow(folder)
    _caffe(folder)
    llm.write_source(folder / "SmolLM2")
    llm.write_unrounded(folder / "SmolLM2", folder / "smol")
    mnnconv.quantize_model(folder / "model.mnn", folder / "int8.mnn", data=folder / "samples.npz")
    sample = {"input": samples[:1]}
    commands.save_testdir(folder / "data", sample, mnnconv.Session(folder / "model.mnn").run(sample))
    (folder / "labels.txt").write_text("".join(f"class {number}\n" for number in range(CLASSES)))
    (folder / "config.json").write_text(json.dumps({"path": "photos", "mean": [127.5] * 3, "normal": [1 / 127.5] * 3}))


def _photos(folder):
    """Smooth patches of colour, as files and as the classifier's inputs."""
    (folder / "photos").mkdir()
    patches = np.random.default_rng(0).integers(0, 256, (PHOTOS, 4, 4, 3), np.uint8)
    photos = [Image.fromarray(patch).resize((SIDE, SIDE)) for patch in patches]
    for number, photo in enumerate(photos):
        photo.save(folder / "photos" / f"{number}.jpg")
    photos[0].save(folder / "photo.jpg")
    samples = np.stack(photos).transpose(0, 3, 1, 2).astype(np.float32) / 127.5 - 1
    np.savez(folder / "samples.npz", input=samples)
    np.save(folder / "sample.npy", samples[:1])
    return samples


def _onnx(folder):
    weights = {"w1": randn(WIDTH, 3, 3, 3) / 5, "w2": randn(WIDTH, WIDTH, 3, 3) / 17, "dense": randn(WIDTH, CLASSES)}
    commands.save_onnx(folder / "model.onnx", CLASSIFIER, b1=randn(WIDTH), b2=randn(WIDTH, seed=1), **weights)
    commands.save_onnx(folder / "text.onnx", TEXT, table=randn(100))
    commands.save_onnx(folder / "decoder.onnx", DECODER, table=randn(100, 8))
    commands.save_net(folder / "models" / "detector.onnx")
    for source in [*folder.glob("*.onnx"), folder / "models" / "detector.onnx"]:
        mnnconv.convert(source, folder / f"{source.stem}.mnn")
    np.save(folder / "ids.npy", np.arange(6)[None])
    np.save(folder / "mask.npy", np.ones((1, 6), np.float32))


def _tensorflow(folder):
    import tensorflow as tf

    def classifier(image):
        features = tf.nn.relu(tf.nn.conv2d(image, randn(3, 3, 3, 8) / 5, 2, "SAME") + randn(8))
        return tf.identity(tf.reduce_mean(features, (1, 2)) @ tf.constant(randn(8, CLASSES)), "logits")

    def keywords(wav):
        frames = tf.reshape(wav, (1, 25, 10), "Mfcc")
        return tf.nn.softmax(tf.reduce_mean(frames, 1), name="labels_softmax")

    for file, network, name, shape in (
        ("model.pb", classifier, "image", (None, None, None, 3)),
        ("kws.pb", keywords, "wav", (1, 250)),
    ):
        with tf.Graph().as_default() as graph:
            network(tf.compat.v1.placeholder(tf.float32, shape, name))
        (folder / file).write_bytes(graph.as_graph_def().SerializeToString())
    traced = tf.function(classifier, autograph=False).get_concrete_function(tf.TensorSpec((1, SIDE, SIDE, 3)))
    (folder / "model.tflite").write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([traced]).convert())
    shutil.copy(folder / "model.tflite", folder / "models" / "classifier.tflite")
    shutil.copy(folder / "kws.pb", folder / "models")
    # Stock MNN gives this reference, which spares a second process with TensorFlow.
    converted = mnnconv.convert(folder / "kws.pb", folder / "kws.mnn").path
    mnnconv.verify(converted, converted, save_reference=folder / "models" / "kws.npz")


def _caffe(folder):
    from tests.support import caffe

    caffe.write(folder, CAFFE, {"x": randn(1, 8)})
    shutil.copy(folder / "net.prototxt", folder / "deploy.prototxt")
