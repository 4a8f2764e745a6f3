"""Caffe models in OpenCV's reader, since Caffe itself can no longer be installed.

OpenCV addresses layers and not blobs, and cannot cut a net. So it is given a prototxt of just the layers that are
needed, in which every blob has a name of its own. Where OpenCV has other defaults or spellings than Caffe, the
prototxt is explicit; where it would compute something else, there is no comparison.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from mnnconv import files
from mnnconv.errors import UsageError
from mnnconv.extras import install_extra
from mnnconv.frontends.caffe import prototxt, weights
from mnnconv.frontends.caffe.files import locate
from mnnconv.frontends.caffe.layers.table import is_training, translate
from mnnconv.frontends.caffe.net import Blob, CaffeLayer, Net
from mnnconv.frontends.caffe.prototxt import Block, Quoted, field
from mnnconv.frontends.caffe.unrolling import STATES, Unroller, state_names
from mnnconv.frontends.oracles import SourceError, require
from mnnconv.frontends.selection import Selection
from mnnconv.frontends.state import next_name
from mnnconv.frontends.subgraph import OUTPUT, Cut
from mnnconv.ir import Const, Graph, noise

_TYPES = {
    "DepthwiseConv": "ConvolutionDepthwise",
    "DepthwiseConvolution": "ConvolutionDepthwise",
    "CuDNNGroupedConvolutionForward": "Convolution",
    "CuDNNLRNCrossChannel": "LRN",
}
_DEFAULTS: dict[str, dict[str, Block]] = {
    "LRN": {"lrn_param": {"alpha": ["1"]}},
    "Pooling": {"pooling_param": {"pool": ["MAX"]}},
    "PriorBox": {"prior_box_param": {"clip": ["false"], "flip": ["true"], "variance": ["0.1"]}},
    "DetectionOutput": {
        "detection_output_param": {
            "share_location": ["true"],
            "background_label_id": ["0"],
            "code_type": ["CORNER"],
            "nms_param": [{"nms_threshold": ["0.3"]}],
        }
    },
}
_WEIGHTED = ("BatchNorm", "Convolution", "ConvolutionDepthwise", "Deconvolution", "InnerProduct", "Normalize", "PReLU")
_SPELLINGS = {"concat_dim": "axis", "slice_dim": "axis"}
#: Fields that OpenCV ignores or misreads, each with the one value that does no harm.
_MISREAD: dict[str, dict[str, float]] = {
    "InnerProduct": {"transpose": False},
    "Log": {"base": -1.0, "scale": 1.0, "shift": 0.0},
    "LRN": {"k": 1.0},
    "ReLU6": {"negative_slope": 0.0, "threshold": 6.0},
    "Swish": {"beta": 1.0},
    "Pooling": {"avg_include_pad": True},
    "PriorBox": {"img_size": 0, "img_h": 0, "img_w": 0},
}


def run(
    path: Path, inputs: Mapping[str, np.ndarray], outputs: Sequence[str], selection: Selection
) -> dict[str, np.ndarray]:
    """An output that the model does not have is left out of the result."""
    cv2 = require("cv2", "caffe")
    if not hasattr(cv2.dnn, "readNetFromCaffe"):
        raise UsageError(
            f"OpenCV {cv2.__version__} cannot read Caffe models; `{install_extra('caffe')}` gets one that can"
        )
    definition, model = locate(path, selection.prototxt)
    net = Net(definition)
    stored = weights.read(model) if model else {}
    fed_states, next_states = _expose_states(net, inputs)
    Selection(inputs=list(inputs)).check_names(net.names | fed_states)
    known = net.outputs() | net.names | next_states
    wanted = {name: known[name] for name in outputs if name in known}
    if not wanted:
        return {}
    fed = {(net.names | fed_states)[name]: np.ascontiguousarray(array, np.float32) for name, array in inputs.items()}
    for layer in net.needed(wanted.values(), given=fed):
        if layer not in net.sources and _is_random(layer):
            bottoms = _forward(cv2, net, model, stored, fed, layer.bottoms) if layer.bottoms else []
            fed = dict(zip(layer.tops, _with_pinned_noise(layer, bottoms), strict=True)) | fed
    return dict(zip(wanted, _forward(cv2, net, model, stored, fed, list(wanted.values())), strict=True))


def _is_random(layer: CaffeLayer) -> bool:
    """Whether it may draw random numbers, which OpenCV never does."""
    sampling = field(field(layer.fields, "dropout_param", dict, {}), "sample_weights_test", bool, False)
    return layer.type == "DummyData" or (layer.type == "Dropout" and (sampling or is_training(layer)))


def _with_pinned_noise(layer: CaffeLayer, bottoms: Sequence[np.ndarray]) -> list[np.ndarray]:
    """The tops of such a layer, by our own reading of it."""
    tops = translate(layer, list(map(Const, bottoms)), weights.Blobs([], ""))
    return noise.pin(Graph.positional((), tops)).eval([])


def _forward(
    cv2: Any, net: Net, model: Path | None, stored: weights.Weights, fed: Mapping[Blob, np.ndarray], wanted: list[Blob]
) -> list[np.ndarray]:
    layers = net.needed(wanted, given=fed)
    read = {*wanted, *(blob for layer in layers for blob in layer.bottoms)}
    fed = {blob: array for blob, array in fed.items() if blob in read}  # OpenCV fails on an input that nothing reads
    unroller = Unroller(weights.assign(net.layers, stored), fed)
    text = prototxt.text(_cut(net, fed, wanted, unroller)).encode()
    _check_weights(layers, stored)
    # Protobuf messages that follow one another are read as one.
    blobs = (files.read_bytes(model) if model else b"") + _caffemodel(unroller.weights)
    buffers = [np.frombuffer(blobs, np.uint8)] if blobs else []
    runner = cv2.dnn.readNetFromCaffe(np.frombuffer(text, np.uint8), *buffers)
    runner.enableFusion(False)
    runner.enableWinograd(False)
    for i, array in enumerate(fed.values()):
        runner.setInput(cv2.Mat(array, wrap_channels=False), f"input/{i}")
    return list(map(np.array, runner.forward([f"output/{i}" for i in range(len(wanted))])))


def extract(path: Path, cut: Cut) -> Path:
    """The layers stay in Caffe's own terms. The prototxt goes beside the weights."""
    definition, model = locate(path, cut.selection.prototxt)
    net = Net(definition)
    result = (net.outputs() | net.names)[cut.output]
    offered = {net.names[name]: name for name in cut.inputs}
    layers = net.needed([result], given=offered)
    used = {x: offered[x] for layer in layers for x in layer.bottoms if x in offered}
    fed = {x: Quoted(cut.renamed[name]) for x, name in used.items()}
    tops = {top: Quoted(f"{top.name}/{i}") for i, layer in enumerate(layers) for top in layer.tops}
    tops[result] = Quoted(OUTPUT)
    root = _inputs(list(fed.values()), [cut.inputs[name].sizes for name in used.values()])
    root["layer"] = [
        _layer(layer.name, layer.type, [(tops | fed)[x] for x in layer.bottoms], [tops[y] for y in layer.tops])
        | layer.fields
        for layer in layers
    ]
    cut.save(".prototxt", prototxt.text(root).encode())
    stored = weights.assign(net.layers, weights.read(model) if model else {})
    message = weights.MESSAGES["NetParameter"]()
    for layer in layers:
        blobs = message.layer.add(name=layer.name, type=layer.type).blobs
        for array in stored[layer]:
            blobs.add(data=[cut.weights(array).astype("<f4").tobytes()], shape={"dim": array.shape})
    return cut.save(".caffemodel", message.SerializeToString())


def _inputs(names: list[Quoted], shapes: Iterable[tuple[int, ...]]) -> Block:
    return {"input": names, "input_shape": [{"dim": list(shape)} for shape in shapes]}


def _layer(name: str, kind: str, bottoms: list[Quoted], tops: list[Quoted]) -> Block:
    return {"name": [Quoted(name)], "type": [Quoted(kind)], "bottom": bottoms, "top": tops}


def _expose_states(net: Net, inputs: Collection[str]) -> tuple[dict[str, Blob], dict[str, Blob]]:
    """Give a recurrent layer whose states are among the inputs the bottoms and tops of `expose_hidden`."""
    fed, following = {}, {}
    for layer in net.layers:
        names = state_names(layer)
        if names and all(name in inputs for name in names):
            for name in names:
                fed[name], following[next_name(name)] = Blob(name), Blob(next_name(name))
                layer.bottoms.append(fed[name])
                layer.tops.append(following[next_name(name)])
    return fed, following


def _caffemodel(layers: Mapping[str, Sequence[np.ndarray]]) -> bytes:
    message = weights.MESSAGES["NetParameter"]()
    for name, arrays in layers.items():
        blobs = message.layer.add(name=name).blobs
        for array in arrays:
            blobs.add(data=[array.astype("<f4").tobytes()], shape={"dim": array.shape})
    return bytes(message.SerializeToString())


def _check_weights(layers: Sequence[CaffeLayer], stored: weights.Weights) -> None:
    """OpenCV crashes on a layer that lacks its weights."""
    for layer in layers:
        if _TYPES.get(layer.type, layer.type) in _WEIGHTED and layer.name not in stored:
            raise SourceError(f"OpenCV cannot run the layer {layer.name!r}, since no weights have its name")


def _cut(net: Net, fed: Mapping[Blob, np.ndarray], outputs: Sequence[Blob], unroller: Unroller) -> Block:
    names = {blob: Quoted(f"input/{i}") for i, blob in enumerate(fed)}
    root = _inputs(list(names.values()), [x.shape for x in fed.values()])
    layers = []
    for i, source in enumerate(net.needed(outputs, given=fed)):
        if source in net.sources:
            missing = [top.name for top in source.tops if top not in fed]
            raise UsageError(f"the source model also needs the input {', '.join(map(repr, missing))}")
        bottoms = [names[x] for x in source.bottoms]
        if source.type in STATES:
            steps, tops = unroller.unroll(source, bottoms)
            layers += steps
        else:
            tops = [Quoted(f"blob/{i}/{j}") for j in range(len(source.tops))]
            kind = _TYPES.get(source.type, source.type)
            layers.append(_layer(source.name, kind, bottoms, tops) | _parameters(source, kind))
        names = dict(zip(source.tops, tops, strict=True)) | names
    layers += [_layer(f"output/{i}", "Identity", [names[y]], [Quoted(f"output/{i}")]) for i, y in enumerate(outputs)]
    return root | {"layer": layers}


def _parameters(source: CaffeLayer, kind: str) -> Block:
    defaults = _DEFAULTS.get(kind, {})
    blocks = {}
    for name in {*defaults, *(key for key in source.fields if key.endswith("_param"))}:
        given = defaults.get(name, {}) | field(source.fields, name, dict, {})
        if misread := _misread(kind, given, len(source.bottoms)):
            raise SourceError(f"OpenCV does not follow Caffe for {misread} in the {kind} layer {source.name!r}")
        block = {_SPELLINGS.get(key, key): values for key, values in given.items()}
        if block.pop("round_mode", None) in (["FLOOR"], ["1"]):
            block["ceil_mode"] = ["false"]
        blocks[name] = [block]
    return blocks


def _misread(kind: str, block: Block, bottoms: int) -> str | None:
    if kind == "DetectionOutput" and bottoms == 5:
        return "RefineDet's bottoms"
    if kind == "Scale" and bottoms == 2 and field(block, "bias_term", bool):
        return "a bias beside a second bottom"
    harmless = _MISREAD.get(kind, {})
    return next((key for key, value in harmless.items() if field(block, key, type(value), value) != value), None)
