"""Files that stock's converter wrote, and ops that only it writes, give here what they give in stock."""

import functools

import numpy as np
import onnx
import onnx.parser
import pytest

import mnnconv
from mnnconv import schema
from mnnconv.errors import UnsupportedError, UsageError
from mnnconv.ir import F32, I32
from mnnconv.schema import tables as t
from mnnconv.schema.blobs import DATA_TYPES, to_blob
from mnnconv.stock.client import Stock
from tests.schema.cases import ints
from tests.support import assert_close, commands, manifest, manifest_inputs, randn, stock


def assert_as_in_stock(path, inputs, tolerance=1e-4):
    expected, results = stock().run(path, inputs), mnnconv.Session(path).run(inputs)
    assert list(results) == list(expected)
    for name, array in expected.items():
        assert_close(results[name], array, tolerance, name)


def convert(source, folder, framework, *flags):
    path = folder / "stock.mnn"
    Stock().tool("mnnconvert", ["-f", framework, "--modelFile", source, "--MNNModel", path, *flags])
    return path


@pytest.mark.parametrize("entry", manifest("MNN", quantized=False))
def test_real_files(entry):
    assert_as_in_stock(entry["file"], manifest_inputs(entry))


CONVERTED = {
    "onnx_gtcrn": [],
    "onnx_ultraface_slim": ["--saveExternalData"],
    "tf_fsrcnn_x2": [],
    "tf_kws_ds_cnn": ["--fp16"],
    "tflite_resnet8_float": [],
    "caffe_mtcnn_rnet": [],
}


@pytest.mark.parametrize("entry", [e for e in manifest() if e.values[0] is None or e.id in CONVERTED])
def test_real_conversions(entry, tmp_path):
    flags = [*CONVERTED[entry["name"]], *(["--prototxt", entry["prototxt"]] if "prototxt" in entry else [])]
    assert_as_in_stock(convert(entry["file"], tmp_path, entry["framework"], *flags), manifest_inputs(entry), 1e-3)


LSTM = """g (float[3,2,3] x) => (float[3,2,2,4] y, float[2,2,4] h, float[2,2,4] c) {
    y, h, c = LSTM <hidden_size=4, direction="bidirectional"> (x, w, r, b)
}"""
GRU = """g (float[3,2,3] x) => (float[3,1,2,4] y, float[1,2,4] h) {
    y, h = GRU <hidden_size=4, linear_before_reset=1> (x, gw, gr, gb)
}"""
LOOP = """g (float[3,2,3] x, int64 trips) => (float[3,2,3] z, float[N,2,3] s) {
    yes = Constant <value=bool {1}> ()
    z, s = Loop (trips, yes, x) <body = b (int64 i, bool c, float[3,2,3] v) => (bool d, float[3,2,3] u, float[2,3] e) {
        d = Identity (c)
        u = Tanh (v)
        e = Gather (v, i)
    }>
}"""
IF = """g (float[3,2,3] x, int64 trips) => (float[3,2,3] z) {
    flag = Cast <to=9> (trips)
    z = If (flag) <
        then_branch = a () => (float[3,2,3] p) { p = Tanh (x) }, else_branch = b () => (float[3,2,3] q) { q = Neg (x) }
    >
}"""


@pytest.mark.parametrize(
    ("text", "flags"),
    [(LSTM, []), (GRU, []), (LSTM, ["--useOriginRNNImpl"]), (GRU, ["--useOriginRNNImpl"]), (LOOP, []), (IF, [])],
    ids=["lstm as a loop", "gru as a loop", "lstm", "gru", "loop", "if"],
)
def test_recurrence_and_control_flow(text, flags, tmp_path):
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 17]>' + text)
    shapes = {"w": (2, 16, 3), "r": (2, 16, 4), "b": (2, 32), "gw": (1, 12, 3), "gr": (1, 12, 4), "gb": (1, 24)}
    used = [name for name in model.graph.node[0].input if name in shapes]
    model.graph.initializer.extend(onnx.numpy_helper.from_array(randn(*shapes[name]), name) for name in used)
    onnx.save(model, tmp_path / "m.onnx")
    inputs = {"x": randn(3, 2, 3), "trips": np.array(2, I32)}
    assert_as_in_stock(
        convert(tmp_path / "m.onnx", tmp_path, "ONNX", *flags), {x.name: inputs[x.name] for x in model.graph.input}
    )


class Net:
    """The tables of a graph, built op by op. An array among an op's inputs becomes a constant."""

    def __init__(self, prefix="t", tag="NCHW"):
        self.ops, self.names, self.feeds, self.prefix, self.tag = [], [], {}, prefix, tag

    def __call__(self, kind, table, *inputs, outputs=1):
        inputs = [x if isinstance(x, int) else self.const(x) for x in inputs]
        indexes = list(range(len(self.names), len(self.names) + outputs))
        self.names += [f"{self.prefix}{i}" for i in indexes]
        name = self.names[-1]
        self.ops.append(t.Op(type=kind, main=table, name=name, inputIndexes=inputs, outputIndexes=indexes))
        self.ops[-1].defaultDimentionFormat = self.tag
        return indexes[0] if outputs == 1 else indexes

    def const(self, data):
        array = np.asarray(data)
        blob = to_blob(array.astype(F32 if array.dtype.kind == "f" else I32))
        blob.dataFormat = self.tag
        return self("Const", blob)

    def input(self, array, tag=None):
        index = self("Input", t.Input(dims=array.shape, dtype=DATA_TYPES[array.dtype], dformat=tag or self.tag))
        self.feeds[self.names[index]] = array
        return index

    def packed(self, array):
        return self.input(array, "NC4HW4")

    def subgraph(self, outputs):
        inputs = [op.outputIndexes[0] for op in self.ops if op.type == "Input"]
        return t.SubGraphProto(name=self.prefix, inputs=inputs, outputs=outputs, tensors=self.names, nodes=self.ops)

    def save(self, folder, outputs=(), subgraphs=()):
        names = [self.names[i] for i in outputs]
        schema.save(
            t.Net(oplists=self.ops, tensorName=self.names, outputName=names, subgraphs=subgraphs), folder / "m.mnn"
        )
        return folder / "m.mnn"


def test_squeeze_without_axes_fails_where_its_rank_would_be_wrong(tmp_path):
    net, x = Net(tag="NHWC"), randn(2, 1, 3)
    squeezed = net("Squeeze", t.SqueezeParam(), net.input(x))
    net.ops[0].main.dims = (-1, 1, 3)
    path = net.save(tmp_path, [squeezed])
    assert_as_in_stock(path, {"t0": x})
    with pytest.raises(UsageError, match="node 't1': a squeeze without axes"):
        mnnconv.Session(path).run({"t0": x[:1]})
    reshaped = net("Reshape", t.Reshape(dims=(-1, 3)), squeezed)
    assert_as_in_stock(net.save(tmp_path, [reshaped]), {"t0": x[:1]})


def i32(value):
    return np.array(value, I32)


def conv_table(weights, outputs, **common):
    sizes = dict(zip(("kernelY", "kernelX"), weights.shape[2:], strict=True))
    common = t.Convolution2DCommon(outputCount=outputs, **sizes, **common)
    return t.Convolution2D(common=common, weight=weights, bias=randn(outputs))


def pool_table(kind, size, stride, **rest):
    return t.Pool(type=kind, kernelX=size, kernelY=size, strideX=stride, strideY=stride, **rest)


IMAGE = randn(2, 4, 5, 6)
STEPS = randn(2, 3, 1, 4)
WINDOW = t.Convolution2DCommon(kernelY=3, kernelX=2, strideY=2, pads=[1, 1, 1, 0])
OPS = {
    "ceil pools": lambda n: [
        n("Pooling", pool_table(kind, size, 2, padX=pad, padY=pad), n.packed(IMAGE))
        for kind in ("MAXPOOL", "AVEPOOL")
        for size, pad in ((2, 0), (2, 1), (3, 1), (7, 0))
    ],
    "same pool": lambda n: n("Pooling", pool_table("AVEPOOL", 3, 2, padType="SAME"), n.input(IMAGE, "NHWC")),
    "pool 3d": lambda n: n(
        "Pooling3D", t.Pool3D(kernels=[2, 2, 2], strides=[1, 2, 2], pads=[0, 0, 0]), n.packed(randn(1, 3, 3, 4, 4))
    ),
    "conv 3d": lambda n: n(
        "Convolution3D",
        t.Convolution3D(
            common=t.Convolution3DCommon(
                kernels=[2, 3, 1], strides=[1, 1, 2], dilates=[1, 1, 1], pads=[0, 1, 0], inputCount=3, outputCount=2
            ),
            weight=randn(2, 3, 2, 3, 1),
            bias=randn(2),
        ),
        n.packed(randn(1, 3, 3, 4, 4)),
    ),
    "same deconv": lambda n: n(
        "Deconvolution", conv_table(randn(4, 3, 3, 4), 3, strideX=2, strideY=2, padMode="SAME"), n.packed(IMAGE)
    ),
    "sized deconv": lambda n: n(
        "Deconvolution",
        conv_table(randn(4, 3, 3, 3), 3, strideX=2, strideY=2, padMode="SAME", hasOutputShape=True),
        n.packed(IMAGE),
        [2, 9, 12, 3],
    ),
    "old resizes": lambda n: [
        n("Resize", t.Resize(xScale=1.5, yScale=2), n.packed(IMAGE)),
        n("Interp", t.Interp(resizeType=2, widthScale=2, heightScale=2, alignCorners=True), n.packed(IMAGE)),
        n("Interp", t.Interp(resizeType=2, halfPixelCenters=True), n.input(IMAGE, "NHWC"), [7, 3]),
    ],
    "caffe norms": lambda n: [
        n("LRN", t.LRN(regionType=1, localSize=3, alpha=0.5, beta=0.75), n.packed(IMAGE)),
        n("Normalize", t.Normalize(eps=1e-6, scale=randn(4)), n.packed(IMAGE)),
        n("Normalize", t.Normalize(eps=1e-6, scale=randn(4), acrossSpatial=1), n.packed(IMAGE[:1])),
    ],
    "inner layer norm": lambda n: n(
        "LayerNorm", t.LayerNorm(axis=[1], epsilon=1e-3, gamma=randn(4), beta=randn(4, seed=1)), n.input(IMAGE)
    ),
    "caffe lstm": lambda n: n(
        "LSTM",
        t.LSTM(
            outputCount=5,
            weightSize=80,
            weightI=to_blob(randn(20, 4)),
            weightH=to_blob(randn(20, 5)),
            bias=to_blob(randn(20)),
        ),
        n.packed(STEPS[:1]),
    ),
    "activations": lambda n: [
        n("Selu", t.Selu(scale=1.05, alpha=1.67), x := n.input(IMAGE)),
        n("Threshold", t.ELU(alpha=0.5), x),
        n("UnaryOp", t.UnaryOp(opType="ERFC"), x),
        n("UnaryOp", t.UnaryOp(opType="ROUND"), n.input(np.arange(-6, 6, dtype=F32) / 2)),
        n("Eltwise", t.Eltwise(type="MAXIMUM"), x, n("TanH", None, x), n("Sigmoid", None, x)),
        n("ZerosLike", None, x),
    ],
    "eyes": lambda n: [
        n("EyeLike", None, x := n.input(IMAGE[0, 0]), [1]),
        n("EyeLike", None, x, [-2]),
        n("EyeLike", None, n.input(ints(2, 3, 3))),
    ],
    "patches": lambda n: [
        n("Im2Col", patches := t.Convolution2D(common=WINDOW), n.input(IMAGE)),
        n("Col2Im", patches, n.input(randn(2, 12, 18)), [5, 6]),
    ],
    "splits": lambda n: [
        n("Slice", t.Slice(axis=3, slicePoints=[1, 4]), x := n.input(IMAGE), outputs=3),
        n("Slice", t.Slice(axis=3, slicePoints=[1, -1, 2], sourceType="TENSORFLOW"), x, outputs=3),
        n("Slice", t.Slice(axis=-1, sourceType="ONNX"), x, outputs=2),
        n("Pack", t.PackParam(axis=1), *n("Unpack", t.Axis(axis=2), x, outputs=5)),
        n("SliceTf", None, x, [0, 1, 2, 0], [1, -1, 2, 3]),
        n("Crop", t.Crop(axis=2, offset=[1]), x, n.input(randn(1, 1, 3, 2))),
    ],
    "masked slices": lambda n: [
        n(
            "StridedSlice",
            t.StridedSliceParam(beginMask=1, endMask=4, shrinkAxisMask=2),
            x := n.input(IMAGE),
            [1, -1, 1],
            [2, 0, 0],
            [1, 1, 2],
        ),
        n("StridedSlice", t.StridedSliceParam(ellipsisMask=1), x, [0, 1], [0, 4], [1, 1]),
        n("StridedSlice", t.StridedSliceParam(newAxisMask=1), x, [0, 1], [0, 2], [1, 1]),
        n("StridedSlice", t.StridedSliceParam(), x, [0, 1], [1, 3], [1, 1], n.input(randn(1, 2, 5, 6))),
    ],
    "shapes": lambda n: [
        n("Flatten", t.Flatten(axis=2), x := n.input(IMAGE)),
        n("ExpandDims", t.ExpandDims(), x, i32(-1)),
        n("Reshape", t.Reshape(dims=[2, 3, -1, 2], dimType="NHWC"), n.packed(IMAGE)),
        n("Fill", None, n("Shape", t.ShapeParam(hasStart=True, start=2), x), n("Size", None, x)),
        n("Rank", None, x),
        n("LinSpace", None, 1.0, 2.0, i32(5)),
    ],
    "space and batch": lambda n: n(
        "BatchToSpaceND",
        t.SpaceBatch(blockShape=to_blob(i32([2, 2])), padding=to_blob(i32([[0, 0], [0, 0]]))),
        n("SpaceToBatchND", t.SpaceBatch(), n.packed(randn(2, 3, 4, 6)), [2, 2], [[0, 0], [0, 0]]),
    ),
    "indexing": lambda n: [
        n("OneHot", t.OneHotParam(axis=1), n.input(ints(2, 3, low=0, high=3)), i32(4), 2.0, -1.0),
        n("MatrixBandPart", None, x := n.input(IMAGE), i32(1), i32(-1)),
        n("ReverseSequence", t.ReverseSequenceParam(batchDim=0, seqDim=2), x, [3, 5]),
        n("Gather", t.Axis(axis=2), x, [4, 0]),
        n("ScatterNd", None, [[3], [0]], n.input(randn(2, 3)), [4, 3]),
    ],
    "products": lambda n: [
        n("MatMul", t.MatMul(), x := n.input(IMAGE), randn(6, 3), randn(3)),
        n("BatchMatMul", t.BatchMatMulParam(adjY=True), x, x),
        n("CosineSimilarity", None, x, n.input(randn(2, 4, 5, 6, seed=1)), i32(1)),
    ],
    "priors": lambda n: n(
        "PriorBox",
        t.PriorBox(
            minSizes=np.array([3, 5], F32),
            maxSizes=np.array([4, 9], F32),
            aspectRatios=np.array([2, 1], F32),
            flip=True,
            clip=True,
            variances=randn(4),
            offset=0.5,
            stepWidth=4,
        ),
        n.packed(IMAGE),
        n.packed(randn(1, 3, 20, 24)),
    ),
    "post-processing": lambda n: n(
        "DetectionPostProcess",
        t.DetectionPostProcessParam(
            maxDetections=4,
            maxClassesPerDetection=1,
            iouThreshold=0.4,
            numClasses=3,
            centerSizeEncoding=np.array([10, 10, 5, 5], F32),
        ),
        n.input(randn(1, 30, 4)),
        n.input(randn(1, 30, 4, seed=1)),
        np.abs(randn(30, 4)),
        outputs=4,
    ),
    "sequences": lambda n: sequence(n),
}


def sequence(n):
    table = functools.partial(t.TensorArray, axis=1)
    handle, empty = n("TensorArray", table(dynamic_size=True), i32(0), outputs=2)
    array = n("TensorArraySplit", table(), handle, n.input(IMAGE), [2, 2], empty)
    array = n("TensorArrayInsert", table(), handle, i32(2), n.input(randn(2, 2, 5, 6)), array)
    array = n("TensorArrayErase", table(), handle, i32(0), array)
    n("TensorArraySize", table(), handle, array)
    n("TensorArrayRead", table(), handle, i32(1), array)
    n("TensorArrayConcat", table(), handle, array)


@pytest.mark.parametrize("name", OPS)
def test_ops_that_only_stock_writes(name, tmp_path):
    net = Net()
    OPS[name](net)
    assert_as_in_stock(net.save(tmp_path), net.feeds)


VOLUMES = """g (float[1,2,4,3,3] x, float[1,3,4] m) => (float[1,2,4,3,3] y, float[3,4] eye, float[1,2000] noise) {
    c = Conv <kernel_shape = [3, 2, 2], pads = [1, 0, 0, 1, 0, 0], strides = [2, 1, 1]> (x, w)
    y = ConvTranspose <kernel_shape = [2, 2, 2], strides = [2, 1, 1]> (c, u)
    first = ReduceMax <axes = [0], keepdims = 0> (m)
    ones = EyeLike <k = 1> (first)
    eye = Mul(ones, first)
    flat = Flatten(m)
    wide = MatMul(flat, v)
    noise = RandomNormalLike <mean = 1.0, scale = 2.0> (wide)
}"""


@pytest.fixture(scope="module")
def volumes(tmp_path_factory):
    """A source, and what stock's converter makes of it."""
    folder = tmp_path_factory.mktemp("volumes")
    weights = {"w": randn(3, 2, 3, 2, 2), "u": randn(3, 2, 2, 2, 2), "v": randn(12, 2000)}
    source = commands.save_onnx(folder / "m.onnx", VOLUMES, **weights)
    return source, convert(source, folder, "ONNX")


def test_what_stock_makes_of_volumes_eyes_and_noise(volumes):
    source, path = volumes
    assert {"Im2Col", "Col2Im", "RandomNormal"} <= {op.type for op in schema.load(path).oplists}
    report = mnnconv.verify(path, source, stock=True)
    assert len(report.draws) == 2


def test_another_batch_than_the_stored_one(tmp_path):
    source = commands.save_net(tmp_path / "net.onnx", text=commands.NET.replace("N,", "1,").replace("H,W", "6,6"))
    path, feeds = convert(source, tmp_path, "ONNX"), {"image": randn(3, 3, 6, 6)}
    session, expected = mnnconv.Session(path), stock().run(path, feeds)
    for count in 1, 3, 2, 1:
        assert_close(session.run({"image": feeds["image"][:count]})["scores"], expected["scores"][:count])
    with pytest.raises(UsageError, match=r"must be \[.,3,6,6\], not \[3,3,6,5\]"):
        session.run({"image": randn(3, 3, 6, 5)})
    assert mnnconv.verify(path, source, input=feeds).passed
    assert commands.mnnconv("run", path, "--inputShape", "4,3,6,6", "--json").json["outputs"][0]["shape"][0] == 4
    resized = mnnconv.convert(path, tmp_path / "three.mnn", batch=3).path
    assert_close(mnnconv.Session(resized).run(feeds)["scores"], expected["scores"])
    with pytest.raises(UsageError, match=r"must be \[3,3,6,6\]"):  # our own files fold their sizes
        mnnconv.Session(resized).run({"image": feeds["image"][:1]})


def test_caffe_detection_output(tmp_path):
    net, corners = Net(), np.abs(randn(20, 2))
    priors = np.stack([np.concatenate([corners, corners + 0.5], 1), np.full((20, 4), 0.2, F32)]).reshape(1, 2, 80, 1)
    table = t.DetectionOutput(classCount=3, nmsThresholdold=0.3, keepTopK=7, confidenceThreshold=0.1)
    net("DetectionOutput", table, net.packed(randn(1, 80, 1, 1)), net.packed(randn(1, 60, 1, 1)), net.packed(priors))
    assert_as_in_stock(net.save(tmp_path), net.feeds)


def test_caffe_argmax(tmp_path):
    net = Net()
    net("ArgMax", t.ArgMax(axis=1, topK=1), net.packed(IMAGE))
    (result,) = mnnconv.Session(net.save(tmp_path)).run(net.feeds).values()
    assert_close(result, IMAGE.argmax(1, keepdims=True).astype(F32))


def test_tensorflow_loop_over_tensor_arrays(tmp_path):
    """total += x[i]; sums[i] = total"""
    array, scalar, rows = t.TensorArray(identical_element_shapes=True), i32(0), randn(4, 3)
    test = Net("test", "NHWC")
    holds = test("BinaryOp", t.BinaryOp(opType="LESS"), test.input(scalar), i32(4))
    body = Net("body", "NHWC")
    i, total, source, sums = (body.input(x) for x in (scalar, rows[0], rows, rows))
    total = body("BinaryOp", t.BinaryOp(), total, body("TensorArrayRead", array, source, i, source))
    results = [body("BinaryOp", t.BinaryOp(), i, i32(1)), total, body("TensorArrayWrite", array, sums, i, total, sums)]
    net = Net("main", "NHWC")
    handle, empty = net("TensorArray", array, i32(4), outputs=2)
    source = net("TensorArrayScatter", array, handle, np.arange(4), net.input(rows), empty)
    table = t.WhileParam(
        cond_graph="test",
        body_graph="body",
        aliases_inputs=[t.StringVec(data=names) for names in (["test0", "body0"], ["body1"], ["body2"], ["body3"])],
        aliases_updates=[
            t.StringVec(data=[body.names[results[k]], name])
            for k, name in ((0, "test0"), (0, "body0"), (1, "body1"), (2, "body3"))
        ],
        aliases_outputs=[body.names[k] for k in results[1:]],
    )
    total, sums = net("While", table, scalar, np.zeros(3, F32), source, empty, outputs=2)
    stacked = net("TensorArrayGather", t.TensorArray(element_shape=[3]), handle, np.arange(4), sums)
    path = net.save(tmp_path, [total, stacked], [test.subgraph([holds]), body.subgraph(results)])
    assert_close(mnnconv.Session(path).run(net.feeds)[net.names[stacked]], rows.cumsum(0))
    assert_as_in_stock(path, net.feeds)


def test_a_static_model_is_named_as_such(tmp_path):
    net = Net()
    net.input(IMAGE)
    schema.save(t.Net(oplists=net.ops, tensorName=net.names, usage="INFERENCE_STATIC"), tmp_path / "m.mnn")
    with pytest.raises(UnsupportedError, match="saveStaticModel"):
        schema.read(tmp_path / "m.mnn")
